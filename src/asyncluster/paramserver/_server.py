"""The server's port, its connections and its life cycle."""

import asyncio
import socket
import time
from collections.abc import Callable, Mapping
from datetime import timedelta
from typing import Any

from asyncluster._runtime import checks, io_thread, processes
from asyncluster._runtime.service import Service
from asyncluster._runtime.tasks import shielded
from asyncluster._wire import handshake, sockets
from asyncluster._wire.addresses import reachable_here
from asyncluster._wire.frames import MAX_BUFFER_BYTES
from asyncluster._wire.message_codec import encode_message
from asyncluster._wire.messages import Goodbye
from asyncluster._wire.peer import Peer, Received
from asyncluster._wire.tokens import Credentials, TlsFolder
from asyncluster.paramserver import _named, _protocol
from asyncluster.paramserver._handlers import Function, Handler, Request, Rounds
from asyncluster.paramserver._parameters import Parameters
from asyncluster.paramserver._protocol import Send, ServerHello, WithdrawSend

STALL_SECONDS = 10.0  # at shutdown, a sender that takes none of its replies for this long is left
_DELIVERY_CHECK_SECONDS = 0.002


def listen_and_serve(
    endpoint: str,
    function: Callable[[dict[str, Any]], Any] | None = None,
    *,
    params: _named.Named | None = None,
    optimizer: Callable[[list[Any]], Any] | None = None,
    fan_in: int = 1,
    timeout: float | timedelta | None = None,
    token: str | None = None,
    tls: TlsFolder = None,
) -> "Server":
    """Serve at ``endpoint``, a ``HOST:PORT``, for the length of an ``async with`` block.

    Either ``function``, plain or async, turns the dict of each `send` into the dict that it returns.
    Or ``optimizer(list of parameters)`` makes what trains a copy of ``params``: one step on the mean
    of every ``fan_in`` sends. A round that is not full after ``timeout`` seconds fails its senders.
    """
    fan_in, seconds = checks.count("fan_in", fan_in), checks.seconds("timeout", timeout)
    if function is None:
        if params is None or optimizer is None:
            raise TypeError("listen_and_serve needs a function, or both params= and optimizer=")
        parameters = Parameters(params, optimizer)
        return Server(
            endpoint,
            _protocol.choose_credentials(token, tls),
            Rounds(parameters, fan_in, seconds),
            parameters,
        )
    if not callable(function):
        raise TypeError(f"function must be callable, not {type(function).__name__}; did you mean params=?")
    if params is not None or optimizer is not None or fan_in != 1 or seconds is not None:
        raise TypeError("params, optimizer, fan_in and timeout are for a server without a function")
    return Server(endpoint, _protocol.choose_credentials(token, tls), Function(function), None)


class Server(Service):
    """What `listen_and_serve` gives. Its properties and plain methods work from any thread."""

    def __init__(
        self, endpoint: str, credentials: Credentials, handler: Handler, parameters: Parameters | None
    ):
        super().__init__()
        self._bind_address = _protocol.parse_endpoint(endpoint)
        self._credentials = credentials
        self._handler = handler
        self._parameters = parameters
        self._listener: sockets.Listener | None = None
        self._peers: set[Peer] = set()
        self._closing = False

    @property
    def address(self) -> str:
        """``host:port`` at which this machine reaches the server."""
        if not self._listener:
            raise RuntimeError("the server has no address yet; enter it with `async with` or `with` first")
        return str(reachable_here(self._listener.address))

    @property
    def params(self) -> dict[str, Any]:
        """A copy of the parameters, taken between steps."""
        return self._trained().snapshot()

    @property
    def steps(self) -> int:
        """How many steps the optimizer has taken."""
        return self._trained().steps

    @property
    def optimizer(self) -> Any:
        """The optimizer itself, for a learning-rate schedule."""
        return self._trained().optimizer

    @property
    def waiting(self) -> list[str]:
        """The senders whose gradients wait for the next step, each as its process id and host."""
        return self._handler.waiting if isinstance(self._handler, Rounds) else []

    def state_dict(self) -> dict[str, Any]:
        """A copy of ``params``, ``steps`` and the optimizer's state, taken between steps."""
        return self._trained().state_dict()

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Go on from what `state_dict` gave."""
        self._trained().load_state_dict(state)

    def _trained(self) -> Parameters:
        if not self._parameters:
            raise AttributeError("a server that runs a function has no parameters or optimizer")
        return self._parameters

    async def _start(self) -> None:
        processes.raise_descriptor_limit()
        self._loop = asyncio.get_running_loop()
        specs = self._parameters.specs if self._parameters else None
        self._hello = encode_message(ServerHello(_protocol.this_thread(), specs))
        # Shielded, so that `_stop` always finds the listener that it has to close.
        self._listening = asyncio.create_task(io_thread.run(self._listen()))
        await shielded(self._listening)

    async def _listen(self) -> None:
        """Senders are let in on the I/O thread, so that a long step is not taken for a dead server."""
        self._listener = sockets.Listener(await sockets.bind(self._bind_address), self._greet)
        sockets.warn_if_exposed(self._listener.address, self._credentials)
        self._handler.origin = f"the tensor server at {self.address}"

    async def _greet(self, sock: socket.socket, route: str | None) -> None:
        if route != _protocol.ROUTE:
            raise handshake.no_such_job()
        await sockets.authenticate(sock, self._credentials, route)
        await asyncio.get_running_loop().sock_sendall(sock, sockets.sealed(sock, self._hello))
        self._loop.call_soon_threadsafe(self._adopt, sock)

    def _adopt(self, sock: socket.socket) -> None:
        peer: Peer = Peer(
            sock, self._receive, lambda _: self._forget(peer), max_buffer_bytes=MAX_BUFFER_BYTES
        )
        self._peers.add(peer)

    def _receive(self, received: Received) -> None:
        match received.message:
            case Send(get, who, payload) if received.number:
                if not self._closing:
                    request = Request(received.peer, received.number, get, who)
                    self._handler.take(request, payload, received.buffers)
            case WithdrawSend(number):
                self._handler.withdraw(received.peer, number)
            case _:
                raise received.unexpected()

    def _forget(self, peer: Peer) -> None:
        self._peers.discard(peer)
        self._handler.withdraw_all(peer)

    async def _stop(self) -> None:
        try:
            await asyncio.gather(self._listening, return_exceptions=True)
            if self._listener:
                await io_thread.run(self._listener.close())
            for peer in list(self._peers):
                peer.read()
            self._closing = True
            await self._handler.finish()
            for peer in self._peers:
                peer.send(Goodbye("it has shut down", deliberate=True))
            await self._deliver()
        finally:
            for peer in list(self._peers):
                peer.close()
                self._forget(peer)

    async def _deliver(self) -> None:
        """Wait until the replies have left, since closing would discard them."""
        unsent, deadline = -1, 0.0
        while late := [peer.connection for peer in self._peers if not peer.connection.is_delivered()]:
            if unsent != (unsent := sum(connection.unsent for connection in late)):
                deadline = time.monotonic() + STALL_SECONDS
            elif time.monotonic() > deadline:
                return
            await asyncio.sleep(_DELIVERY_CHECK_SECONDS)
