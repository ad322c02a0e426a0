"""Loading an actor's state as it starts: its own newest checkpoint, or else what ``restore=`` names.

A restart never begins afresh in place of a checkpoint that it cannot get. It waits for the store.
"""

import re
import time
from collections.abc import Awaitable, Callable, Iterable
from typing import Any, TypeVar

import msgpack

from asyncluster._job import state
from asyncluster._job.checkpoints import Checkpoints, Retries, is_master_away
from asyncluster._job.saved_replies import Dumped
from asyncluster._runtime import io_thread
from asyncluster.errors import CorruptObjectError, StoreError, UnknownObjectError, may_pass

T = TypeVar("T")

DAMAGE_SECONDS = 300.0  # for a store that seems damaged or exchanged, as one that is being remounted can


class _OtherStore(StoreError):
    """The store does not know of a checkpoint that it has acknowledged."""


class Restorer:
    def __init__(self, checkpoints: Checkpoints) -> None:
        self._checkpoints = checkpoints
        self._start, self._ref = checkpoints.start, checkpoints.start.request.ref
        self._is_restart = bool(self._start.incarnation.restarts or self._start.incarnation.has_checkpoint)
        self._saved_replies: Iterable[Dumped] | None = ()  # None if its last is still the one that it resumed

    def restore(self, instance: object) -> str | None:
        """Return the SHA-1 of the actor's last checkpoint, if it has one now."""
        checkpoints = self._checkpoints
        if self._is_restart and checkpoints.has_store and (sha1 := self._persist(self._claim)):
            try:
                saved = self._load(instance, sha1, is_from_other_run=self._saved_replies is None)
            except UnknownObjectError:
                raise StoreError(f"its last checkpoint, {sha1}, has been deleted from the store") from None
            state.restore(instance, saved)
            checkpoints.replies.load(self._saved_replies or (), time.monotonic())
            return sha1
        if self._start.request.spec.restore and (ref := self._persist(self._find_given)):
            state.restore(instance, self._load(instance, ref, is_from_other_run=True))
            if self._resume(ref):
                return ref
            if self._ref.max_restarts:  # by a restart, ``ref`` may be gone, or mean something else
                return checkpoints.take(instance, is_patient=self._is_restart).result()
        return None

    def _resume(self, sha1: str) -> bool:
        """An actor that only reads an earlier run's state leaves that run as it is."""
        request = self._start.request
        means_to_save = self._ref.max_restarts or request.saves_last or request.spec.restore is True
        if not (self._checkpoints.continues and means_to_save):
            return False
        try:
            return self._persist(lambda: self._checkpoints.resume(sha1))
        except StoreError as error:
            if self._ref.max_restarts or not may_pass(error):
                raise
            return False  # its first checkpoint will do the same

    async def _claim(self) -> str | None:
        """From here on, no earlier incarnation can commit: what is found now stays the newest."""
        name, incarnation = self._ref.checkpoint_name, self._start.incarnation
        sha1, note = await self._checkpoints.store()._claim(name, incarnation.epoch)
        job_id, dumped = msgpack.unpackb(note) if note else (None, ())
        if job_id == self._ref.job_id:  # and not another's that had the name before
            self._saved_replies = dumped
            return sha1
        if incarnation.has_checkpoint:
            raise _OtherStore(
                f"the last checkpoint under {name} is not the one that it saved; start the master with "
                "the store that it had before, and let no other cluster save under that name"
            )
        return None

    async def _find_given(self) -> str | None:
        """If that is a checkpoint under the actor's own name, it continues that run."""
        store, name, given = self._checkpoints.store(), self._ref.name, self._start.request.spec.restore
        if isinstance(given, str) and not (
            name and (given == name or re.fullmatch("[0-9a-fA-F]{40}", given))
        ):
            return given
        assert name
        sha1 = (await store.stat(given)).sha1 if isinstance(given, str) else None
        found, self._checkpoints.continues = await store._find_checkpoint(name, sha1)
        return sha1 or found

    def _load(self, instance: object, ref: str, *, is_from_other_run: bool) -> Any:
        with state.standing_for(instance, self._checkpoints.relations, is_from_other_run=is_from_other_run):
            return self._persist(lambda: self._checkpoints.store().get(ref, allow_pickle=True))

    def _persist(self, operation: Callable[[], Awaitable[T]]) -> T:
        """At the first start there is a creator to hear of an error, so only a master is waited for."""

        async def keep_trying() -> T:
            retries = Retries(
                lambda error: self._checkpoints.warn(f"cannot restart yet: {error}. It keeps trying")
            )
            deadline = None
            while True:
                began = time.monotonic()
                try:
                    return await operation()
                except Exception as error:
                    may_wait = may_pass(error)
                    if isinstance(error, CorruptObjectError | _OtherStore):
                        deadline = deadline or began + DAMAGE_SECONDS
                        may_wait = time.monotonic() < deadline
                    if not (is_master_away(error) or (may_wait and self._is_restart)):
                        raise
                    await retries.wait_after(error, time.monotonic() - began)

        return io_thread.block(keep_trying())
