"""`Durability` for a gang's member. Only calls to the whole gang count, in the order of `gang_order`."""

import enum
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
from asyncluster._job.gang_order import Order
from asyncluster._job.restoring import Restorer
from asyncluster._job.saved_replies import CHANGING, Replies
from asyncluster._runtime import io_thread
from asyncluster._wire import calls
from asyncluster._wire import ganging as g
from asyncluster._wire import messages as m
from asyncluster.errors import StoreError


class Verdict(enum.Enum):
    RUN = enum.auto()
    WAIT = enum.auto()
    DROP = enum.auto()


def _mark_of(request: Request) -> tuple[str, int] | None:
    return request.extras.get(calls.GANG) if request.extras else None


class _GangReplies(Replies[Caller]):
    is_for_gang = False  # the call that is being answered

    def count(self, operation: int, *, is_committing: bool) -> bool:
        counts = self.is_for_gang and operation in CHANGING
        self.changes += counts
        return counts and self.holds_replies


class GangDurability(Durability):
    replies: _GangReplies
    checkpoints: GangCheckpoints
    resume: Callable[[Caller], object]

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
        self._order = Order(circle, lambda: self._loop.call_soon_threadsafe(self._wake_waiting))
        self._waiting: set[Caller] = set()
        self._running = 0  # calls to the gang that may change the state
        self._unsaved = 0  # those that have started since a checkpoint was due
        self._heres = self._timed = 0  # checkpoints: by `checkpoint_here` in this call, and by the clock
        self._is_save_due = self._has_failed = False

    def restore(self, instance: object) -> None:
        self._instance = instance
        self._first_sha1 = _GangRestorer(self.checkpoints).restore(instance)
        self._ask_about_callers()

    def start_clock(self) -> None:
        def ring() -> None:
            if self.replies.changes or self._running:
                self._order.ask_for_save()
            io_thread.loop().call_later(period or 0, ring)

        if (period := self._request.spec.checkpoint_seconds) and not self._circle.rank:
            io_thread.call_soon(io_thread.loop().call_later, period, ring)

    # Calls

    def turn_of(self, request: Request) -> Verdict:
        """If it has to wait, its caller is given to ``resume`` in time."""
        if not (mark := _mark_of(request)):
            return Verdict.RUN
        self.between_calls(self._instance, may_wait=False)
        if self._order.is_over:  # its caller hears of the stop or the move from the member that has finished
            return Verdict.DROP
        needs_quiet = self._is_save_due or request.operation == calls.CHECKPOINT
        if not (needs_quiet and self._running) and self._order.start(*mark):
            if self._waiting:  # it may be the last of its turn
                self._loop.call_soon(self._wake_waiting)
            return Verdict.RUN
        self._waiting.add(request.caller)
        return Verdict.WAIT

    def _wake_waiting(self) -> None:
        waiting, self._waiting = self._waiting, set()
        for caller in waiting:
            self.resume(caller)
        self.wake()

    def replay(self, request: Request) -> bool:
        if (
            not (is_replayed := super().replay(request))
            and _mark_of(request)
            and request.operation in CHANGING
        ):
            self._running, self._unsaved, self._heres = self._running + 1, self._unsaved + 1, 0
            self._is_save_due |= self._unsaved == self._request.spec.checkpoint_calls
        return is_replayed

    def before_failing(self, error: BaseException) -> None:
        self._circle.wait_until_whole(error)

    def reply(self, request: Request, outcome: int, payload: object, buffers: Sequence[memoryview]) -> None:
        self.replies.is_for_gang = bool(_mark_of(request))
        super().reply(request, outcome, payload, buffers)
        if self.replies.is_for_gang and request.operation in CHANGING:
            self._running, self._has_failed = self._running - 1, outcome == calls.RAISED
            self.between_calls(self._instance, may_wait=False)
            if self._waiting and not self._running:
                self._loop.call_soon(self._wake_waiting)

    # Checkpoints. Their keys say how many calls to the gang have started, which is the same for all.

    def between_calls(self, instance: object, *, may_wait: bool) -> None:
        """One that is due waits for the ``async def`` calls in progress, and holds back later ones."""
        if not self._is_ending:
            if not self._is_save_due and self._order.take_save():
                self._is_save_due, self._timed = True, self._timed + 1
            if self._running or not self._is_save_due:
                return
            self.checkpoints.key = f"after {self._order.count} {self._timed}"
            self.replies.is_due, self._is_save_due, self._unsaved = True, False, 0
        super().between_calls(instance, may_wait=False)
        self.replies.is_due = False

    def checkpoint_here(self, instance: object, call: tuple[int, ...]) -> None:
        self._heres += 1
        self.checkpoints.key = f"here {self._order.count} {self._heres}"
        super().checkpoint_here(instance, call)

    def checkpoint_on_request(self, instance: object) -> Coroutine[Any, Any, str]:
        self.checkpoints.key = f"at {self._order.count}"
        return super().checkpoint_on_request(instance)

    def finish(self, instance: object, *, is_moving: bool) -> StoreError | None:
        self._order.finish(has_failed=self._has_failed)
        self.checkpoints.key = f"last {self._order.count}"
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
