"""`send`: checking a request, splitting it over servers, and making one outcome of their answers."""

import asyncio
import os
import socket
import time
from collections.abc import Iterable
from dataclasses import dataclass
from datetime import timedelta
from typing import Any, Self

from asyncluster._runtime import checks, io_thread
from asyncluster._serialization.failures import decode_failure
from asyncluster._serialization.values import Encoded
from asyncluster._wire.messages import Goodbye, Message
from asyncluster._wire.peer import Received
from asyncluster._wire.tokens import TlsFolder
from asyncluster.errors import NotConnectedError
from asyncluster.paramserver import _named, _protocol
from asyncluster.paramserver._connections import RemoteServer, connect
from asyncluster.paramserver._protocol import (
    PACKED,
    Send,
    SendDropped,
    SendEnded,
    SendFailed,
    SendResult,
    WithdrawSend,
)

CONFIRM_SECONDS = 1.0  # for a server to say whether it had used gradients that are being withdrawn


async def send(
    endpoints: str | Iterable[str],
    values: _named.Named | None = None,
    get: Iterable[str] | None = None,
    *,
    timeout: float | timedelta | None = None,
    token: str | None = None,
    tls: TlsFolder = None,
) -> dict[str, Any]:
    """Send ``values`` by name to a tensor server, and return the names in ``get``, by default all.

    To a server with an optimizer, the values are gradients, and the result is the parameters after
    the step. With no values it only reads. Given several endpoints, each name goes to the server
    that holds it. Cancelling, or passing ``timeout`` seconds, withdraws what has not been used yet.
    """
    with Exchange(endpoints, values, get, timeout, token, tls) as exchange:
        await io_thread.run(exchange.connect())
        exchange.post()
        await io_thread.run(exchange.collect())
        return exchange.result()


@dataclass
class _Part:
    """One server's share of a send."""

    server: RemoteServer
    number: int
    answer: asyncio.Future[Received]
    sent: bool = False

    def outcome(self) -> Message | None:
        """Return the server's answer, or its last word, or None for neither yet."""
        return self.answer.result().message if self.answer.done() and not self.answer.cancelled() else None

    def encode(self, values: dict[str, Any] | None) -> Encoded:
        if values is None:
            return None, ()
        pieces = self.server.packing.pack(values)
        return (PACKED, pieces) if pieces else _named.encode(values)

    def withdraw(self) -> None:
        if self.sent and not self.answer.done():
            self.server.peer.send(WithdrawSend(self.number))


class Exchange:
    """One send, in either face. The coroutines run on the I/O thread.

    The rest runs on the sender's thread, which owns the values and their CUDA stream, and where
    their size holds nobody else up.
    """

    def __init__(
        self, endpoints: Any, values: Any, get: Any, timeout: Any, token: str | None, tls: TlsFolder
    ) -> None:
        several = isinstance(endpoints, Iterable) and not isinstance(endpoints, str | bytes)
        self._addresses = list(map(_protocol.parse_endpoint, endpoints if several else [endpoints]))
        if not self._addresses or len(set(self._addresses)) < len(self._addresses):
            raise ValueError(f"send needs one endpoint or several different ones, not {endpoints!r}")
        self._values = {} if values is None else _named.as_dict("values", values)
        self._get = None if get is None else _as_names(get)
        self._timeout = checks.seconds("timeout", timeout)
        self._began = time.monotonic()
        self._credentials = _protocol.choose_credentials(token, tls)
        self._parts: list[_Part] = []
        self._trains = False
        self._failed: _Part | None = None  # the first to do so

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, *exc_info: object) -> None:
        if kind or not all(part.sent for part in self._parts):
            for part in self._parts:
                part.withdraw()
            io_thread.call_soon(self._forget)

    def _forget(self) -> None:
        for part in self._parts:
            part.answer.cancel()

    def _seconds_left(self) -> float | None:
        return None if self._timeout is None else max(0, self._began + self._timeout - time.monotonic())

    async def connect(self) -> None:
        for address in self._addresses:
            try:
                async with asyncio.timeout(self._seconds_left()):
                    server = await connect(address, self._credentials)
            except TimeoutError:
                raise TimeoutError(
                    f"cannot reach {address} in {self._timeout:g} s; nothing was sent"
                ) from None
            self._parts.append(_Part(server, *server.peer.expect(SendEnded)))

    def check_may_block(self) -> None:
        if any(part.server.home == _protocol.this_thread() for part in self._parts):
            raise RuntimeError(
                "a blocking send was made on the thread that runs its server, and could never be "
                "answered; await asyncluster.paramserver.send, or move the call into asyncio.to_thread"
            )

    def post(self) -> None:
        """Send every part, having checked all of them: a mistake reaches no server."""
        shares = [(part, get, part.encode(values)) for part, values, get in self._split()]
        if any(part.answer.done() for part, *_ in shares):  # a server has gone already
            return
        who = f"process {os.getpid()} on {socket.gethostname()}"
        for part, get, (payload, buffers) in shares:
            part.sent = True
            part.server.peer.send(
                Send(get, who, payload), buffers, number=part.number, joined=payload == PACKED
            )

    def _split(self) -> list[tuple[_Part, dict[str, Any] | None, tuple[str, ...] | None]]:
        owners: dict[str, _Part] = {}
        for part in self._parts:
            if part.server.specs is None:
                if len(self._parts) > 1:
                    raise ValueError(
                        f"{part.server.address} runs a function and holds no names; send to it alone"
                    )
                return [(part, self._values, self._get)]
            if not owners.keys().isdisjoint(part.server.specs):
                name = next(name for name in part.server.specs if name in owners)
                raise ValueError(
                    f"both {owners[name].server.address} and {part.server.address} hold {name!r}; "
                    "give each parameter to one server"
                )
            owners.update(dict.fromkeys(part.server.specs, part))
        holder = f"the tensor server at {' with '.join(map(str, self._addresses))}"
        _named.check_names([*self._values, *(self._get or ())], owners, holder)
        self._trains = bool(self._values)
        shares: list[tuple[_Part, dict[str, Any] | None, tuple[str, ...] | None]] = []
        for part in self._parts:
            specs = part.server.specs or {}
            get = None if self._get is None else tuple(name for name in self._get if name in specs)
            # A server for which there are no gradients is sent none, as its round needs this sender too.
            gradients = {
                name: _named.fit_gradient(name, gradient, specs[name])
                for name, gradient in self._values.items()
                if gradient is not None and name in specs
            }
            shares.append((part, gradients if self._trains else None, get))
        return shares

    async def collect(self) -> None:
        """Wait for every result, the first failure or the timeout."""
        while True:
            self._failed = next(
                (p for p in self._parts if not isinstance(p.outcome(), SendResult | None)), None
            )
            pending = [part.answer for part in self._parts if part.sent and not part.answer.done()]
            if not pending:
                return
            if self._failed:
                break
            left = self._seconds_left()
            if not (await asyncio.wait(pending, timeout=left, return_when=asyncio.FIRST_COMPLETED))[0]:
                break
        if self._trains:
            for part in self._parts:
                part.withdraw()
            await asyncio.wait(pending, timeout=CONFIRM_SECONDS)

    def result(self) -> dict[str, Any]:
        if unfinished := [part for part in self._parts if not isinstance(part.outcome(), SendResult)]:
            error = self._error(self._failed or unfinished[0])
            if self._trains and len(self._parts) > 1:
                for part in self._parts:
                    error.add_note(f"{part.server.address}: {_fate(part)}")
            raise error
        found: dict[str, Any] = {}
        for part in self._parts:
            received: Any = part.answer.result()
            found |= _named.decode(received.message.content, received.buffers, "in this process")
        return found if self._get is None else {name: found[name] for name in self._get}

    def _error(self, part: _Part) -> Exception:
        server = f"the tensor server at {part.server.address}"
        fate = f"; {_fate(part)}" if self._trains else ""
        match part.outcome():
            case SendFailed(failure):
                return decode_failure(failure, part.answer.result().buffers, awaited=True)
            case Goodbye(deliberate=True):
                return NotConnectedError(f"{server} shut down before it could answer{fate}")
            case Goodbye(reason):
                return NotConnectedError(f"lost {server}: {reason}{fate}")
            case SendDropped(reason):
                return TimeoutError(f"timed out waiting for {server}: {reason}{fate}")
        return TimeoutError(f"{server} did not answer in {self._timeout:g} s{fate}")


def _fate(part: _Part) -> str:
    match part.outcome() if part.sent else SendDropped(""):
        case SendDropped() | Goodbye(deliberate=True):
            return "the gradients were not applied"
        case SendResult():
            return "the gradients were applied"
        case SendFailed():
            return "the step failed"
    return "the gradients may have been applied"


def _as_names(get: Any) -> tuple[str, ...]:
    names = tuple(get) if isinstance(get, Iterable) and not isinstance(get, str) else (get,)
    if not all(isinstance(name, str) for name in names):
        raise TypeError(f"get must be a list of names, not {get!r}")
    return names
