"""Serves a folder's store to `cluster_store`. It handles blocks and records, and decodes no value.

The loop only moves frames: every operation runs on a thread. A connection is not read while it has
`MAX_REQUESTS` in hand, or replies that it is slow to take, which bounds the memory that it can cost.
"""

import asyncio
import os
import socket
from collections import deque
from collections.abc import Container
from typing import Self, cast

from asyncluster._runtime import io_thread
from asyncluster._runtime.tasks import Tasks, logger
from asyncluster._wire.peer import Peer, Received
from asyncluster.errors import StoreError
from asyncluster.store import protocol, threads
from asyncluster.store.api import SHA1Store
from asyncluster.store.local import LocalBackend
from asyncluster.store.operations import Operations

MAX_REQUESTS = 8
MAX_UNSENT_BYTES = 16 << 20


class StoreServer:
    """``store`` is the same store, for use in this process. `Operations` explains ``ended``.

    Unless it ``is_temporary``, a folder that goes is not begun again: it may only be unmounted.
    """

    def __init__(
        self, path: str | os.PathLike[str], ended: Container[int] = (), *, is_temporary: bool = False
    ) -> None:
        self._ended, self._is_temporary = ended, is_temporary
        self.store = SHA1Store(path)
        self._storage = cast(LocalBackend, self.store._backend).storage
        self._tasks = Tasks()
        self._callers: set[_Caller] = set()
        self._loop: asyncio.AbstractEventLoop | None = None

    async def __aenter__(self) -> Self:
        await self.start()
        return self

    async def __aexit__(self, *exc_info: object) -> None:
        await self.close()

    async def start(self) -> None:
        await self.store.__aenter__()
        self._storage.database.may_create = self._is_temporary
        try:
            await self.store._call("sweep")  # the uploads that a killed server was taking
        except StoreError as error:  # a master that is replaced while the disk is full must still start
            logger.warning("%s", error)
        self._loop = asyncio.get_running_loop()
        io_thread.serving_loops.append(self._loop)

    async def close(self) -> None:
        """Hang up on every caller, and wait until nothing is left of their uploads."""
        if self._loop in io_thread.serving_loops:
            io_thread.serving_loops.remove(self._loop)
        self._loop = None
        for caller in self._callers:
            caller.peer.close()
        await asyncio.gather(*[caller.ended.wait() for caller in self._callers])
        await self._tasks.close()
        await self.store.__aexit__()

    def adopt(self, sock: socket.socket) -> None:
        """Take over a non-blocking socket that has passed the token handshake."""
        if self._loop is None:
            sock.close()
            return
        caller = _Caller(sock, Operations(self._storage, trusted=False, ended=self._ended))
        self._callers.add(caller)
        self._tasks.spawn(self._serve(caller))

    async def _serve(self, caller: "_Caller") -> None:
        try:
            await caller.serve()
        finally:
            self._callers.remove(caller)
            caller.ended.set()


class _Caller:
    def __init__(self, sock: socket.socket, operations: Operations) -> None:
        self.ended = asyncio.Event()
        self.peer = Peer(sock, self._receive, max_buffer_bytes=protocol.MAX_FRAME_BYTES)
        self.peer.connection.on_drained = self._drained
        self._operations = operations
        self._loop = asyncio.get_running_loop()
        self._waiting: deque[tuple[Received, protocol.StoreRequest]] = deque()
        self._running: set[asyncio.Future[None]] = set()

    async def serve(self) -> None:
        try:
            await self.peer.wait_closed()
        finally:
            self.peer.close()
            self._operations.is_abandoned = True
            self._waiting.clear()
            if self._running:
                await asyncio.wait(self._running)
            await threads.to_the_end(self._operations.close)

    def _receive(self, received: Received) -> None:
        if not isinstance(received.message, protocol.StoreRequest):
            raise received.unexpected()
        self._waiting.append((received, received.message))
        self._advance()

    def _drained(self) -> None:
        if not self._loop.is_closed():
            self._loop.call_soon_threadsafe(self._advance)

    def _has_room(self) -> bool:
        return len(self._running) < MAX_REQUESTS and self.peer.connection.unsent < MAX_UNSENT_BYTES

    def _advance(self) -> None:
        while self._waiting and self._has_room() and not self.peer.goodbye:
            running = threads.disk.run(self._answer, *self._waiting.popleft())
            self._running.add(running)
            running.add_done_callback(self._answered)
        if self._waiting:
            self.peer.pause_reading()
        else:
            self.peer.resume_reading()

    def _answered(self, running: asyncio.Future[None]) -> None:
        self._running.remove(running)
        self._advance()

    def _answer(self, received: Received, request: protocol.StoreRequest) -> None:
        """Runs on a thread, and replies from there."""
        operation = request.operation
        try:
            if not hasattr(self._operations, f"do_{operation}"):
                raise StoreError(
                    f"the cluster's store cannot {operation!r}; upgrade asyncluster on the master"
                )
            blocks = protocol.join(request.heads, received.buffers, "in the master")
            result, found = self._operations.serve(operation, request.arguments, blocks)
            heads, buffers = protocol.split(found)
            received.answer(protocol.StoreReply(result, heads), buffers, owned=True)
        except StoreError as error:
            kind = protocol.ERRORS.index(type(error)) if type(error) in protocol.ERRORS else 0
            received.answer(protocol.StoreReply(str(error), error=kind, may_pass=error._may_pass))
        except Exception as error:
            logger.debug("the store refused a request", exc_info=True)
            received.answer(
                protocol.StoreReply(f"the cluster's store cannot {operation}: {error!r}", error=0)
            )
