"""The back end for a cluster's store: the operations run at the other end of a connection.

The connection belongs to the I/O thread, which outlives every caller's loop. Callers write their
requests themselves, and the I/O thread reads the replies.
"""

import asyncio
import os
import socket
import weakref
from collections.abc import Awaitable, Callable, Sequence
from typing import Any

from asyncluster._runtime import forks, io_thread
from asyncluster._wire import dialling
from asyncluster._wire.addresses import Address
from asyncluster._wire.messages import Goodbye
from asyncluster._wire.peer import Peer
from asyncluster._wire.tokens import Credentials
from asyncluster.errors import NotConnectedError, passing
from asyncluster.store import protocol
from asyncluster.store.api import SHA1Store
from asyncluster.store.backend import Reply
from asyncluster.store.records import Block

Dial = Callable[[], Awaitable[socket.socket]]


def cluster_store(address: Address, credentials: Credentials, patience: float) -> SHA1Store:
    """It connects on first use, and again after a loss. Leaving ``async with``, or dropping it, hangs up."""

    async def dial() -> socket.socket:
        try:
            return (await dialling.dial(address, credentials, dialling.STORE, patience))[0]
        except NotConnectedError as error:
            raise passing(error) from None

    return SHA1Store._over(RemoteBackend(dial))


class RemoteBackend:
    """``dial`` is awaited on the I/O thread."""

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
        return session if session and not session.peer.goodbye else await io_thread.run(self._connect())

    async def _connect(self) -> "RemoteSession":
        async with self._dialling:
            if not self._session or self._session.peer.goodbye:
                self._session = RemoteSession(await self._dial(), self)
            return self._session

    async def close(self) -> None:
        async def hang_up(peer: Peer) -> None:
            peer.close(Goodbye("it was closed in this process", deliberate=True))

        if self._session and self._pid == os.getpid():
            await io_thread.run(hang_up(self._session.peer))


class RemoteSession:
    """One connection. It is made on the I/O thread, and its `Session` methods are for any loop."""

    is_local = False

    def __init__(self, sock: socket.socket, owner: RemoteBackend) -> None:
        self.peer = Peer(sock, on_lost=lambda _: dropped.detach(), max_buffer_bytes=protocol.MAX_FRAME_BYTES)
        dropped = weakref.finalize(owner, _hang_up, self.peer, os.getpid())
        dropped.atexit = False

    async def call(self, operation: str, *args: Any, blocks: Sequence[Block] = ()) -> Reply:
        number, answered = self.peer.expect(protocol.StoreReply)
        heads, buffers = protocol.split(blocks)
        self.peer.send(protocol.StoreRequest(operation, args, heads), buffers, number=number, owned=True)
        received = await answered
        if not isinstance(reply := received.message, protocol.StoreReply):
            assert self.peer.goodbye
            outcome = "the call took effect in full or not at all, and the next one connects again"
            raise passing(
                NotConnectedError(f"lost the cluster's store ({self.peer.goodbye.reason}); {outcome}")
            )
        if reply.error is not None:
            error = protocol.ERRORS[reply.error](reply.result)
            raise passing(error) if reply.may_pass else error
        return Reply(reply.result, protocol.join(reply.heads, received.buffers, "in this process"))

    async def read_cached(self, digests: Sequence[bytes]) -> None:
        return None

    async def abort(self, upload: int) -> None:
        self.peer.send(protocol.StoreRequest("abort", (upload,)))


def _hang_up(peer: Peer, pid: int) -> None:
    if pid == os.getpid():
        io_thread.call_soon(peer.close)
