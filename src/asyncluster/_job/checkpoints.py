"""Saving an actor's checkpoints: copied on the main thread, committed on the I/O thread.

One commit is under way at a time. Of the copies that are made meanwhile only the newest is kept,
and it answers for the others. While the store cannot be used, that one is tried again and again.
"""

from __future__ import annotations

import asyncio
import concurrent.futures
import math
import time
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, NamedTuple

import msgpack

from asyncluster._caller.membership import Membership
from asyncluster._job import state
from asyncluster._job.saved_replies import Replies
from asyncluster._runtime import io_thread
from asyncluster._wire import messages as m
from asyncluster._wire.dialling import Refused
from asyncluster.errors import NotConnectedError, StoreError, may_pass

if TYPE_CHECKING:
    from asyncluster.store import SHA1Store
    from asyncluster.store.records import Checkpoint

MAX_SAVED_REPLY_BYTES = 96 << 20
_FIRST_PAUSE_SECONDS = 0.05
_MAX_PAUSE_SECONDS = 1.0


def is_master_away(error: Exception) -> bool:
    """That is always waited out: if no master comes, the worker ends this process."""
    return isinstance(error, NotConnectedError) and not isinstance(error, Refused)


class Retries:
    """The pauses between attempts that the store refuses. ``warn`` is told of the first refusal."""

    def __init__(self, warn: Callable[[Exception], object]) -> None:
        self._warn = warn
        self._pause = _FIRST_PAUSE_SECONDS
        self._has_warned = False

    async def wait_after(self, error: Exception, seconds_taken: float) -> None:
        """Each attempt at a large state fills the disk anew, so the pause is at least as long."""
        if is_master_away(error):
            await asyncio.sleep(2 * _FIRST_PAUSE_SECONDS)
            return
        if not self._has_warned:
            self._has_warned = True
            self._warn(error)
        await asyncio.sleep(max(self._pause, seconds_taken))
        self._pause = min(2 * self._pause, _MAX_PAUSE_SECONDS)


class Promise(NamedTuple):
    future: concurrent.futures.Future[str]
    is_patient: bool  # it waits for a store that is full or away


class Checkpoints:
    """``report`` sends to the worker, from any thread."""

    def __init__(
        self,
        start: m.Start,
        membership: Membership,
        replies: Replies[Any],
        report: Callable[[m.AboutJob], object],
        warn: Callable[[str], object],
    ) -> None:
        self.start, self.replies, self.warn = start, replies, warn
        self.relations = state.Relations(start.request.ref)
        self.continues = 0  # the owner of the checkpoints that it was restored from, until they are its own
        self.patient_until = math.inf
        self._membership, self._report = membership, report
        self.latest: concurrent.futures.Future[str] | None = None
        # These belong to the I/O thread.
        self._next: tuple[Any, bytes] | None = None
        self._promised: list[Promise] = []
        self._committing: asyncio.Task[None] | None = None
        self._has_reported = start.incarnation.has_checkpoint

    @property
    def is_busy(self) -> bool:
        return self.latest is not None and not self.latest.done()

    @property
    def has_store(self) -> bool:
        """Whether the cluster has one, or had one under an earlier master."""
        return self.start.has_store or self.start.incarnation.has_checkpoint

    def store(self) -> SHA1Store:
        if not self.has_store:
            raise StoreError(
                "the cluster has no store to keep a checkpoint; start the master with --store DIR"
            )
        return self._membership.open_store()

    def take(
        self, instance: object, *, is_patient: bool, asker: concurrent.futures.Future[str] | None = None
    ) -> concurrent.futures.Future[str]:
        """Copy the state now, and return a future for the SHA-1 of it, or of a later one.

        ``asker`` gets the same, but does not wait for a store that is full or away.
        """
        store, captured = self.store(), state.capture(instance)
        with state.standing_for(instance, self.relations):
            copy = store._snapshot(captured)
        if len(note := self._note()) > MAX_SAVED_REPLY_BYTES:
            raise StoreError(
                f"with retry_calls, results that are on their way are saved too, and may take "
                f"{MAX_SAVED_REPLY_BYTES >> 20} MiB; return less, or have fewer calls in flight"
            )
        future = self.latest = concurrent.futures.Future()
        future.set_running_or_notify_cancel()
        promises = [Promise(future, is_patient), *([Promise(asker, False)] if asker else [])]
        self._hand_over(copy, note, promises)
        return future

    def seal(self) -> None:
        """It will take no more."""

    def _note(self) -> bytes:
        return msgpack.packb((self.start.job_id, self.replies.dump(time.monotonic())))  # type: ignore[no-any-return]

    def _hand_over(self, copy: Any, note: bytes, promises: list[Promise]) -> None:
        io_thread.call_soon(self._offer, copy, note, promises)

    def _offer(self, copy: Any, note: bytes, promises: list[Promise]) -> None:
        self._next = copy, note
        self._promised += promises
        self._committing = self._committing or asyncio.create_task(self._commit_all())

    async def _commit_all(self) -> None:
        retries = None
        while self._next:
            newest, self._next, promised, self._promised = self._next, None, self._promised, []
            began = time.monotonic()
            outcome = await self._commit(*newest)
            if isinstance(outcome, str):
                retries = None
                for promise in promised:
                    promise.future.set_result(outcome)
            elif waiting := self._fail_impatient(promised, outcome):
                self._next, self._promised = self._next or newest, waiting + self._promised
                retries = retries or Retries(self._warn_of_retries)
                await retries.wait_after(outcome, time.monotonic() - began)
            del newest, outcome
        self._committing = None

    def _warn_of_retries(self, error: Exception) -> None:
        meanwhile = (
            "its replies wait"
            if self.replies.holds_replies
            else "a restart would lose all since its last one"
        )
        self.warn(f"could not save a checkpoint: {error}. It keeps trying, and meanwhile {meanwhile}")

    def _fail_impatient(self, promised: list[Promise], error: Exception) -> list[Promise]:
        """Return the others."""
        may_wait = may_pass(error) and time.monotonic() < self.patient_until
        waiting = []
        for promise in promised:
            if is_master_away(error) or (may_wait and promise.is_patient):
                waiting.append(promise)
            else:
                promise.future.set_exception(error)
        return waiting

    async def _commit(self, copy: Any, note: bytes) -> str | Exception:
        try:
            sha1 = await self.store()._commit(copy, self.start.request.ref.checkpoint_name, self._terms(note))
        except Exception as error:
            return error
        self._note_saved()
        return sha1

    async def resume(self, sha1: str) -> bool:
        """Have the checkpoint that it was restored from count as its own last. False if that has gone."""
        terms = self._terms(msgpack.packb((self.start.job_id, None)))
        if is_there := await self.store()._resume(self.start.request.ref.checkpoint_name, sha1, terms):
            self._note_saved()
        return is_there

    def _terms(self, note: bytes) -> Checkpoint:
        from asyncluster.store.records import Checkpoint

        ref, keep = self.start.request.ref, self.start.request.spec.keep_checkpoints
        return Checkpoint(ref.checkpoint_owner, self.start.incarnation.epoch, keep, note, self.continues)

    def _note_saved(self) -> None:
        if not self._has_reported:
            self._report(m.Saved(self.start.job_id))
        self.continues, self._has_reported = 0, True
