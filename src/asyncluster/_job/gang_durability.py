"""`Durability` for a gang's member. Only calls to the whole gang count, and they say when to save."""

import itertools
import time
from collections.abc import Callable, Coroutine, Sequence
from typing import Any

import msgpack

from asyncluster._caller.membership import Membership
from asyncluster._job import state
from asyncluster._job.caller import Caller, Request
from asyncluster._job.circle import Circle
from asyncluster._job.durability import Durability
from asyncluster._job.gang_checkpoints import GangCheckpoints
from asyncluster._job.restoring import Restorer
from asyncluster._job.saved_replies import CHANGING, Replies
from asyncluster._wire import calls
from asyncluster._wire import ganging as g
from asyncluster._wire import messages as m
from asyncluster.errors import StoreError


class _GangReplies(Replies[Caller]):
    is_for_gang = False  # the call that is being answered

    def count(self, operation: int, *, is_committing: bool) -> bool:
        counts = self.is_for_gang and operation in CHANGING
        self.changes += counts
        return counts and self.holds_replies


class GangDurability(Durability):
    replies: _GangReplies
    checkpoints: GangCheckpoints

    def __init__(
        self, start: m.Start, membership: Membership, report: Callable[[m.AboutJob], object], circle: Circle
    ) -> None:
        super().__init__(start, membership, report)
        self.replies = _GangReplies(
            start.request.spec.checkpoint_calls, retry_calls=start.request.ref.retry_calls
        )
        self.checkpoints = GangCheckpoints(circle, start, membership, self.replies, report, self.warn)
        self.is_active, self._circle = True, circle
        self._instance: object = None
        self._last_call = ""
        self._heres = itertools.count(1)

    def restore(self, instance: object) -> None:
        self._instance = instance
        self._first_sha1 = _GangRestorer(self.checkpoints).restore(instance)
        self._ask_about_callers()

    def start_clock(self) -> None:
        pass

    def before_failing(self) -> None:
        self._circle.wait_until_whole()

    def reply(self, request: Request, outcome: int, payload: object, buffers: Sequence[memoryview]) -> None:
        mark, saves = (request.extras or {}).get(calls.GANG, ("", False))
        self.replies.is_for_gang = bool(mark)
        super().reply(request, outcome, payload, buffers)
        if mark and request.operation in CHANGING:
            self._last_call = mark
        if saves:
            self.checkpoints.key, self.replies.is_due = f"after {mark}", True
            super().between_calls(self._instance, may_wait=False)
            self.replies.is_due = False

    def checkpoint_here(self, instance: object, call: tuple[int, ...]) -> None:
        self.checkpoints.key = f"here {next(self._heres)}"
        super().checkpoint_here(instance, call)

    def checkpoint_on_request(self, instance: object, request: Request) -> Coroutine[Any, Any, str]:
        assert request.extras
        self.checkpoints.key = f"at {request.extras[calls.GANG][0]}"
        return super().checkpoint_on_request(instance, request)

    def between_calls(self, instance: object, *, may_wait: bool) -> None:
        if self._is_ending:
            super().between_calls(instance, may_wait=may_wait)

    def finish(self, instance: object, *, is_moving: bool) -> StoreError | None:
        self.checkpoints.key = f"last {self._last_call} {next(self._heres)}"
        try:
            return super().finish(instance, is_moving=is_moving)
        finally:
            self._instance = None
            self.checkpoints.leave()

    def warn(self, text: str) -> None:
        if not self._circle.rank:  # which hears of every failure
            super().warn(text)


class _GangRestorer(Restorer):
    """The leader decides from which checkpoint all begin."""

    _checkpoints: GangCheckpoints

    def restore(self, instance: object) -> str | None:
        checkpoints, circle = self._checkpoints, self._checkpoints.circle
        for rank, each in enumerate(() if circle.rank else self._decide()):
            circle.tell(rank, each)
        plan = checkpoints.resumption.result()
        if (sha1 := plan.sha1) is None:
            return None
        with state.standing_for(instance, checkpoints.relations, is_from_other_run=plan.is_from_other_run):
            saved = self._persist(lambda: checkpoints.store()._get_part(sha1, circle.rank, circle.size))
        state.restore(instance, saved)
        checkpoints.replies.load(msgpack.unpackb(plan.replies) if plan.replies else (), time.monotonic())
        if plan.must_save:  # by a restart, what it was given may be gone
            checkpoints.key = "first"
            return checkpoints.take(instance, is_patient=self._is_restart).result()
        return sha1

    def _decide(self) -> list[g.Resumption]:
        store, size = self._checkpoints.store, self._checkpoints.circle.size
        if self._is_restart and self._checkpoints.has_store and (sha1 := self._persist(self._claim)):
            saved: Any = self._saved_replies
            return [g.Resumption(sha1, saved is None, False, replies) for replies in saved or [b""] * size]
        if self._start.request.spec.restore and (ref := self._persist(self._find_given)):
            sha1 = self._persist(lambda: store().stat(ref)).sha1
            self._persist(lambda: store()._check_parts(ref, size))
            must_save = not self._resume(sha1) and bool(self._ref.max_restarts)
            return [g.Resumption(sha1, True, must_save)] * size
        return [g.Resumption(None)] * size
