"""The back end for a cluster's store: the operations run at the other end of a connection.

The connection belongs to the I/O thread, which outlives every caller's loop. Callers write their
requests themselves, and the I/O thread reads the replies.
"""

import asyncio
import concurrent.futures
import contextlib
import itertools
import os
import socket
import weakref
from collections.abc import Awaitable, Callable, Sequence
from typing import Any

from asyncluster._runtime import forks, io_thread
from asyncluster._wire.frames import ProtocolError
from asyncluster._wire.handshake import STORE_ROUTE as STORE_ROUTE
from asyncluster._wire.sockets import SILENCE_SECONDS
from asyncluster.errors import NotConnectedError, StoreError
from asyncluster.store import protocol
from asyncluster.store.api import SHA1Store
from asyncluster.store.backend import Reply
from asyncluster.store.records import Block

Dial = Callable[[], Awaitable[socket.socket]]


def remote_store(dial: Dial) -> SHA1Store:
    """Return the store that ``dial``, which is awaited on the I/O thread, connects to.

    It connects on first use, and again after a loss. Leaving ``async with``, or dropping it, hangs up.
    """
    return SHA1Store._over(RemoteBackend(dial))


class RemoteBackend:
    def __init__(self, dial: Dial) -> None:
        self._dial = dial
        self._forget()

    def __repr__(self) -> str:
        return "<the cluster's>"

    def __reduce__(self) -> tuple[Any, ...]:
        raise TypeError("the cluster's store cannot be sent; an actor has it as client.store")

    def _forget(self) -> None:
        self._pid = os.getpid()
        self._session: RemoteSession | None = None
        self._dialling = asyncio.Lock()

    async def session(self) -> "RemoteSession":
        if self._pid != os.getpid():
            forks.leave_alone(self._session, self._dialling)
            self._forget()
        session = self._session
        return session if session and not session.lost else await io_thread.run(self._connect())

    async def _connect(self) -> "RemoteSession":
        async with self._dialling:
            if not self._session or self._session.lost:
                try:
                    self._session = RemoteSession(await self._dial(), self)
                except OSError as error:
                    raise NotConnectedError(f"cannot reach the cluster's store: {error}") from None
            return self._session

    async def close(self) -> None:
        async def hang_up(session: RemoteSession) -> None:
            session.lose("it was closed in this process")

        if self._session and self._pid == os.getpid():
            await io_thread.run(hang_up(self._session))


class RemoteSession:
    """One connection. Made on the I/O thread; its `Session` methods are for any loop."""

    def __init__(self, sock: socket.socket, owner: RemoteBackend) -> None:
        self.lost: str | None = None
        self._connection = protocol.Line(forks.track(sock))
        self._numbers = itertools.count(1)
        self._pending: dict[int, concurrent.futures.Future[Reply]] = {}
        self._owner = weakref.ref(owner, self._dropped)
        self._pid = os.getpid()
        self._loop = asyncio.get_running_loop()
        self._connection.watch(self._loop, self._read)
        self._timer = self._loop.call_later(protocol.CHECK_SECONDS, self._check)

    async def call(self, operation: str, *args: Any, blocks: Sequence[Block] = ()) -> Reply:
        number = next(self._numbers)
        future = self._pending[number] = concurrent.futures.Future()
        try:
            if self.lost:  # checked after the future is listed, so that one of the two threads sees the other
                raise self._loss()
            self._connection.post(number, operation, args, blocks)
            return await asyncio.wrap_future(future)
        finally:
            del self._pending[number]

    async def read_cached(self, digests: Sequence[bytes]) -> None:
        return None

    async def abort(self, upload: int) -> None:
        self._connection.post(0, "abort", (upload,))

    def lose(self, reason: str) -> None:
        if not self.lost:
            self.lost = reason
            self._timer.cancel()
            self._connection.close()
            for future in self._pending.copy().values():
                _settle(future.set_exception, self._loss())

    def _loss(self) -> NotConnectedError:
        return NotConnectedError(
            f"lost the cluster's store ({self.lost}); the call took effect in full or not at all, "
            "and the next one connects again"
        )

    def _read(self) -> None:
        try:
            for number, error, result, blocks in map(protocol.parse, self._connection.receive()):
                if not (future := self._pending.get(number)):
                    continue  # cancelled
                if error:
                    _settle(future.set_exception, protocol.ERRORS.get(error, StoreError)(result))
                else:
                    _settle(future.set_result, Reply(result, blocks))
        except ProtocolError as error:
            self.lose(str(error))
        if self._connection.lost:
            self.lose(self._connection.lost)

    def _check(self) -> None:
        if self._connection.has_vanished():
            self.lose(f"its host has not answered for {SILENCE_SECONDS} s")
        else:
            self._timer = self._loop.call_later(protocol.CHECK_SECONDS, self._check)

    def _dropped(self, owner: object, getpid: Callable[[], int] = os.getpid) -> None:
        """This may run as the interpreter ends, when the module's globals are gone."""
        if not self.lost and self._pid == getpid():
            self._loop.call_soon_threadsafe(self.lose, "it was dropped")


def _settle(setter: Callable[[Any], None], outcome: object) -> None:
    with contextlib.suppress(concurrent.futures.InvalidStateError):  # cancelled just now
        setter(outcome)
