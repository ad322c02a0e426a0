"""This process's connections to tensor servers: one to each, shared by every thread and loop.

All of this runs on the I/O thread, which outlives the senders' loops and sees a server go even
while nobody is sending.
"""

import asyncio
import socket

from asyncluster._runtime import forks
from asyncluster._runtime.tasks import patiently, shielded, wake
from asyncluster._wire.addresses import Address
from asyncluster._wire.dialling import dial
from asyncluster._wire.frames import MAX_BUFFER_BYTES
from asyncluster._wire.peer import Peer, Received
from asyncluster._wire.tokens import Credentials
from asyncluster.errors import NotConnectedError
from asyncluster.paramserver._named import Spec
from asyncluster.paramserver._packing import Packing
from asyncluster.paramserver._protocol import SERVER, ServerHello

GREETING_SECONDS = 60.0  # generous, since the server's function may hold the GIL
IDLE_SECONDS = 60.0

_Key = tuple[Address, Credentials]


class RemoteServer:
    """``home`` is the thread that the server runs on, and ``specs`` its parameters, if it has any."""

    home: str
    specs: dict[str, Spec] | None
    packing: Packing

    def __init__(self, key: _Key, sock: socket.socket) -> None:
        self.address = key[0]
        self.was_used = True
        self._key = key
        self._loop = asyncio.get_running_loop()
        self.greeted: asyncio.Future[None] = self._loop.create_future()
        self.peer = Peer(sock, self._receive, self.close, max_buffer_bytes=MAX_BUFFER_BYTES)
        self._timer = self._loop.call_later(IDLE_SECONDS, self._close_if_idle)

    def _receive(self, received: Received) -> None:
        if not isinstance(hello := received.message, ServerHello):
            raise received.unexpected()
        self.home, self.specs, self.packing = hello.home, hello.specs, Packing(hello.specs or {})
        wake(self.greeted)

    def close(self, _: object = None) -> None:
        self.peer.close()
        self._timer.cancel()
        if _servers.get(self._key) is self:
            del _servers[self._key]
        wake(self.greeted)

    def _close_if_idle(self) -> None:
        if self.was_used or self.peer.expected:
            self.was_used = False
            self._timer = self._loop.call_later(IDLE_SECONDS, self._close_if_idle)
        else:
            self.close()


class _Dialling:
    """One attempt for all who want the same server. It ends when the last of them gives up."""

    def __init__(self, key: _Key) -> None:
        self._key = key
        self._task = asyncio.create_task(self._dial())
        self._waiters = 0

    async def join(self) -> RemoteServer:
        self._waiters += 1
        try:
            return await shielded(self._task)
        finally:
            self._waiters -= 1
            if (self._task.done() or not self._waiters) and _dialling.get(self._key) is self:
                del _dialling[self._key]
                self._task.cancel()

    async def _dial(self) -> RemoteServer:
        server = RemoteServer(self._key, (await dial(*self._key, SERVER, GREETING_SECONDS))[0])
        try:
            await patiently(GREETING_SECONDS, server.greeted)
        except TimeoutError:
            reason = "no answer came"
        except BaseException:
            server.close()
            raise
        else:
            if not server.peer.goodbye:
                _servers[self._key] = server
                return server
            reason = server.peer.goodbye.reason
        server.close()
        raise NotConnectedError(SERVER.unreachable(server.address, reason))


_servers: dict[_Key, RemoteServer] = {}
_dialling: dict[_Key, _Dialling] = {}


async def connect(address: Address, credentials: Credentials) -> RemoteServer:
    key = address, credentials
    if server := _servers.get(key):
        server.peer.read()  # the server may just have been replaced
        if not server.peer.goodbye:
            server.was_used = True
            return server
    if key not in _dialling:
        _dialling[key] = _Dialling(key)
    return await _dialling[key].join()


@forks.in_child
def _forget() -> None:
    forks.leave_alone(*_servers.values(), *_dialling.values())
    _servers.clear()
    _dialling.clear()
