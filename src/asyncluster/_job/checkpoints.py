"""An actor's checkpoints in the cluster's store: copied on the main thread, committed on the I/O thread.

One commit is under way at a time. Of the copies that are made meanwhile only the newest is kept,
and it answers for the others.
"""

from __future__ import annotations

import asyncio
import concurrent.futures
import contextlib
import time
from collections.abc import Awaitable, Callable
from typing import TYPE_CHECKING, Any, TypeVar

import msgpack

from asyncluster._caller.membership import Membership
from asyncluster._job import state
from asyncluster._job.saved_replies import Replies
from asyncluster._runtime import io_thread
from asyncluster._wire import messages as m
from asyncluster.errors import NotConnectedError, StoreError, UnknownObjectError

if TYPE_CHECKING:
    from asyncluster.store import SHA1Store

T = TypeVar("T")

KEPT_CHECKPOINTS = 2
MAX_SAVED_REPLY_BYTES = 96 << 20
_RETRY_SECONDS = 0.1


class Checkpoints:
    def __init__(self, start: m.Start, membership: Membership, replies: Replies[Any]) -> None:
        self._start, self._membership, self._replies = start, membership, replies
        self._name = start.request.name or m.CHECKPOINT_PREFIX + start.job_id
        self._epoch = start.incarnation.epoch
        self._latest: concurrent.futures.Future[str] | None = None
        # These three belong to the I/O thread.
        self._next: tuple[Any, bytes] | None = None
        self._promised: list[concurrent.futures.Future[str]] = []
        self._committing: asyncio.Task[None] | None = None
        self.children: list[Any] = []  # links to the actors that the constructor created

    @property
    def is_busy(self) -> bool:
        return self._latest is not None and not self._latest.done()

    def _store(self) -> SHA1Store:
        if not self._start.has_store:
            raise StoreError(
                "the cluster has no store to keep a checkpoint; start the master with --store DIR"
            )
        return self._membership.open_store()

    def restore(self, instance: object) -> None:
        """Load the newest checkpoint of this very actor, or else what ``restore=`` names."""
        ref = given = self._start.request.spec.restore
        if self._start.incarnation.restarts and self._start.has_store:
            # From here on, no earlier incarnation can commit: what is read now stays the newest.
            sha1, note = self._block(lambda: self._store()._claim(self._name, self._epoch))
            job_id, dumped = msgpack.unpackb(note) if note else (None, ())
            if job_id == self._start.job_id:  # and not another's that had the name before
                ref = sha1
                self._replies.load(dumped, time.monotonic())
        if ref is not None:
            try:
                with state.standing_for(instance, self.children):
                    saved = self._block(lambda: self._store().get(ref, allow_pickle=True))
            except UnknownObjectError:
                if ref is given:
                    raise
                raise StoreError(
                    f"its last checkpoint, {ref}, has been deleted or pruned from the store"
                ) from None
            state.restore(instance, saved)
            if ref is given and self._start.request.ref.max_restarts:
                self.take(instance).result()  # by a restart, ``given`` may be gone, or mean something else

    def take(self, instance: object) -> concurrent.futures.Future[str]:
        """Copy the state now, and return a future for the SHA-1 of it, or of a later one."""
        store, captured = self._store(), state.capture(instance)
        with state.standing_for(instance, self.children):
            copy = store._snapshot(captured)
        note = msgpack.packb((self._start.job_id, self._replies.dump()))
        if len(note) > MAX_SAVED_REPLY_BYTES:
            raise StoreError(
                f"with retry_calls, results that are on their way are saved too, and may take "
                f"{MAX_SAVED_REPLY_BYTES >> 20} MiB; return less, or have fewer calls in flight"
            )
        promise: concurrent.futures.Future[str] = concurrent.futures.Future()
        promise.set_running_or_notify_cancel()
        io_thread.call_soon(self._offer, copy, note, promise)
        self._latest = promise
        return promise

    def _offer(self, copy: Any, note: bytes, promise: concurrent.futures.Future[str]) -> None:
        self._next = copy, note
        self._promised.append(promise)
        self._committing = self._committing or asyncio.create_task(self._commit_all())

    async def _commit_all(self) -> None:
        while self._next:
            newest, self._next, promised, self._promised = self._next, None, self._promised, []
            outcome = await self._commit(*newest)
            del newest
            for promise in promised:
                if isinstance(outcome, str):
                    promise.set_result(outcome)
                else:
                    promise.set_exception(outcome)
        self._committing = None

    async def _commit(self, copy: Any, note: bytes) -> str | Exception:
        name, fence = self._name, (self._name, self._epoch)
        try:
            return await self._persist(
                lambda: self._store()._commit(copy, name=name, keep=KEPT_CHECKPOINTS, fence=fence, note=note)
            )
        except Exception as error:
            return error

    def _block(self, operation: Callable[[], Awaitable[T]]) -> T:
        return io_thread.block(self._persist(operation))

    async def _persist(self, operation: Callable[[], Awaitable[T]]) -> T:
        """Try for as long as the master is waited for."""
        for _ in range(int((self._membership.master_timeout or 0) / _RETRY_SECONDS)):
            with contextlib.suppress(NotConnectedError):
                return await operation()
            await asyncio.sleep(_RETRY_SECONDS)
        return await operation()
