"""The shell around `Replies`: what a durable actor does around its calls, and when it checkpoints."""

import asyncio
import concurrent.futures
import time
from collections.abc import Callable, Coroutine, Sequence
from typing import Any

from asyncluster._caller.membership import Membership
from asyncluster._job import unheard
from asyncluster._job.caller import Caller, Request
from asyncluster._job.checkpoints import Checkpoints
from asyncluster._job.clock import Clock
from asyncluster._job.restoring import Restorer
from asyncluster._job.saved_replies import CHANGING, CallerReplies, Replies
from asyncluster._runtime import io_thread
from asyncluster._serialization import failures, values
from asyncluster._wire import calls
from asyncluster._wire import messages as m
from asyncluster._wire.causes import Cause, Code, because
from asyncluster._wire.frames import encode
from asyncluster.errors import ResourceError, StoreError

MAX_KEPT_REPLY_BYTES = 64 << 20
LAST_CHECKPOINT_SECONDS = 8.0  # for a store that is full or away; an actor that is made to end has 10
_ASKING_SECONDS = 0.1, 10.0  # between questions about callers that have hung up: at first, and at most


def _describe(error: BaseException) -> str:
    return f"could not save a checkpoint: {values.describe(error)}"


class Durability:
    """``is_active`` says that it has to see every call. The callbacks are for the job's loop.

    ``wake`` asks for a call of `between_calls`, and ``give_up`` ends the job. ``report`` sends to the
    worker, from any thread.
    """

    wake: Callable[[], object]
    give_up: Callable[[Cause], object]

    def __init__(
        self, start: m.Start, membership: Membership, report: Callable[[m.AboutJob], object]
    ) -> None:
        ref, spec = start.request.ref, start.request.spec
        self.replies: Replies[Caller] = Replies(spec.checkpoint_calls, retry_calls=ref.retry_calls)
        self.checkpoints = Checkpoints(start, membership, self.replies, report, self.warn)
        self.is_active = bool(ref.resends or spec.checkpoint_calls or spec.checkpoint_seconds)
        self._loop = asyncio.get_running_loop()
        self._request, self._report = start.request, report
        self._has_saved_here = False
        self._is_failing = self._is_ending = self._is_copying = self._is_wake_due = False
        self._copy_error: BaseException | None = None
        self._last_saved = 0.0  # when a checkpoint was last copied or committed
        self._first_sha1: str | None = None
        self._progress: tuple[int, ...] | None = None
        self._asking: asyncio.TimerHandle | None = None

    @property
    def _saves_by_itself(self) -> bool:
        """Whether it takes checkpoints that no caller is waiting to hear of."""
        return self.is_active or self._has_saved_here or self._is_ending

    # Starting

    def restore(self, instance: object) -> None:
        self._first_sha1 = Restorer(self.checkpoints).restore(instance)
        self._ask_about_callers()

    def before_failing(self, error: BaseException) -> None:
        """An exception is about to be told to its caller."""

    def start_clock(self) -> None:
        def ring() -> None:
            self.replies.is_due = True
            self.wake()

        def seconds_unsaved() -> float:
            """For which a method has kept a checkpoint from being taken."""
            has_other_reason = self._is_copying or self._is_ending or self.checkpoints.is_busy
            return 0.0 if has_other_reason else time.monotonic() - self._last_saved

        if period := self._request.spec.checkpoint_seconds:
            self._last_saved = time.monotonic()
            Clock(period, ring, seconds_unsaved, self.warn).start(self._loop)

    # Replies

    def replay(self, request: Request) -> bool:
        """Answer a call that an earlier incarnation ran, and return whether it was one."""
        caller = request.caller
        if not (saved := caller.saved):
            return False
        if frame := saved.frames.get(request.call_id):
            caller.connection.send(frame)
            return True
        if saved.has_lost(request.call_id) and request.operation in CHANGING:
            reason = "may have run this call, but dropped its result when this process seemed to have gone"
            caller.reply(request.call_id, calls.REFUSED, reason)
            return True
        return False

    def reply(self, request: Request, outcome: int, payload: object, buffers: Sequence[memoryview]) -> None:
        caller, call_id = request.caller, request.call_id
        is_committing = request.operation == calls.GET and self.checkpoints.is_busy
        must_wait = self.replies.count(request.operation, is_committing=is_committing)
        saved = caller.saved if request.operation in CHANGING else None
        if not (must_wait or saved):
            caller.reply(call_id, outcome, payload, buffers)
            return
        if caller.saved and sum(map(len, buffers)) > MAX_KEPT_REPLY_BYTES:
            error = ResourceError(
                f"the call has run, but with retry_calls a result may take {MAX_KEPT_REPLY_BYTES >> 20} MiB; "
                "add it to client.store, and return its SHA-1"
            )
            outcome, (payload, buffers) = calls.RAISED, failures.encode_failure(error, "the actor")
        fields = outcome, call_id, payload, caller.reply_extras.pop(call_id, None)
        frame = b"".join([encode(fields, buffers), *buffers])
        if saved:
            saved.frames[call_id] = frame
            if saved.gone_since is not None and not self._asking:
                self._ask_about_callers()
        if must_wait:
            self.replies.held[caller][call_id] = frame
        else:
            caller.connection.send(frame)

    def lose_caller(self, saved: CallerReplies) -> None:
        saved.gone_since = time.monotonic()
        self._ask_about_callers()

    def _ask_about_callers(self, pause: float = _ASKING_SECONDS[0]) -> None:
        """The master answers only about those that have gone, and perhaps not yet."""
        if self._asking:
            self._asking.cancel()
            self._asking = None
        self.replies.drop((), time.monotonic())
        if awaited := self.replies.awaited_clients():
            self._report(m.CallersAwaited(self._request.ref.job_id, tuple(awaited)))
            self._asking = self._loop.call_later(
                pause, self._ask_about_callers, min(2 * pause, _ASKING_SECONDS[1])
            )

    # Checkpoints

    def between_calls(self, instance: object, *, may_wait: bool) -> None:
        """Checkpoint if it is time to. With ``may_wait``, calls go on piling up behind a running commit."""
        if self.replies.is_due and not (may_wait and self.checkpoints.is_busy):
            try:
                self.checkpoint(instance)
            except Exception as error:
                # Sending these again would only come to the same.
                for caller, frames in self.replies.held.items():
                    for call_id in frames:
                        caller.reply(call_id, calls.REFUSED, f"{_describe(error)}. This call is undone")
                self.replies.held.clear()
                self._failed(error)

    def checkpoint(
        self, instance: object, asker: concurrent.futures.Future[str] | None = None
    ) -> concurrent.futures.Future[str]:
        self._copy_error, self._is_copying = None, True
        held = self.replies.copied()

        def release(commit: concurrent.futures.Future[str]) -> None:
            if not commit.exception():
                for caller, frames in held.items():
                    if caller.held_failures:
                        caller.held_failures.difference_update(frames)
                    caller.connection.send(b"".join(frames.values()))

        try:
            commit = self.checkpoints.take(instance, is_patient=self._saves_by_itself, asker=asker)
        except BaseException as error:
            self._copy_error = error
            self.replies.held, self.replies.is_due = held, bool(held)
            raise
        finally:
            self._last_saved, self._is_copying = time.monotonic(), False
        commit.add_done_callback(release)
        commit.add_done_callback(self._committed)
        return commit

    def checkpoint_here(self, instance: object, call: tuple[int, ...]) -> None:
        """``call`` is the one that is running. It has made progress if the state differs from the first."""

        def report_progress(commit: concurrent.futures.Future[str]) -> None:
            if not commit.exception() and commit.result() != self._first_sha1 and call != self._progress:
                self._progress = call
                self._report(m.Saved(self._request.ref.job_id, call))

        if self._is_copying:
            raise RuntimeError(
                "checkpoint_here was called while the state was being copied; call it from a method"
            )
        self._has_saved_here = True
        try:
            self.checkpoint(instance).add_done_callback(report_progress)
        finally:
            self._copy_error = None  # the method has heard of it

    def checkpoint_on_request(self, instance: object) -> Coroutine[Any, Any, str]:
        """Copy the state now, and return a coroutine for the rest."""
        commit: concurrent.futures.Future[str] = concurrent.futures.Future()
        commit.set_running_or_notify_cancel()
        self.checkpoint(instance, commit)

        async def committed() -> str:
            return await asyncio.wrap_future(commit)

        return committed()

    def finish(self, instance: object, *, is_moving: bool) -> StoreError | None:
        """Before a graceful end: take what checkpoint is owed, and wait for it. Returns a lasting loss."""
        must_wait, self._is_ending = self._saves_by_itself, True
        if is_moving:  # it waits for the store until its worker kills it
            self.replies.is_due |= self.checkpoints.has_store
        else:
            is_wanted = self._request.has_lasting_checkpoints or self.replies.holds_replies
            self.checkpoints.patient_until = time.monotonic() + (LAST_CHECKPOINT_SECONDS if is_wanted else 0)
            if self._request.saves_last and (self.replies.changes or self._latest_error()):
                self.replies.is_due = True
        if not (self.replies.is_due or must_wait):
            return None
        self._is_failing &= not self.replies.is_due  # that the last one fails is news
        self.between_calls(instance, may_wait=False)
        self.checkpoints.seal()
        if error := self._latest_error():
            self._failed(error)
        if error and (
            self._request.saves_last or (self._request.has_lasting_checkpoints and self._has_saved_here)
        ):
            return StoreError(f"the actor has ended, but {_describe(error)}; all since its last one is lost")
        return None

    def _latest_error(self) -> BaseException | None:
        """Wait for the latest attempt at a checkpoint, and return why it failed."""
        commit_error = self.checkpoints.latest.exception() if self.checkpoints.latest else None
        return self._copy_error or commit_error

    def _committed(self, commit: concurrent.futures.Future[str]) -> None:
        """On the I/O thread, as a long method may be running."""
        self._last_saved = time.monotonic()
        if self._is_ending:
            return
        if (error := commit.exception()) and self._saves_by_itself:
            self._failed(error)
        else:
            self._is_failing = False
        if not self._is_wake_due:
            self._is_wake_due = True
            self._loop.call_soon_threadsafe(self._wake)

    def _wake(self) -> None:
        self._is_wake_due = False
        self.wake()

    def _failed(self, error: BaseException) -> None:
        if self.replies.holds_replies:  # which can now never be sent
            cause = because(Code.NOT_SAVED, values.describe(error))
            if io_thread.is_current():
                self._loop.call_soon_threadsafe(self.give_up, cause)
            else:
                self.give_up(cause)
        elif not self._is_failing:
            prospect = (
                "It is ending, and loses" if self._is_ending else "It goes on, and a restart would lose"
            )
            self.warn(f"{_describe(error)}. {prospect} all since its last one")
        self._is_failing = True

    def warn(self, text: str) -> None:
        """Tell the actor's users. A detached one may have none just now."""
        self._report(m.Trouble(self._request.ref.job_id, text))
        if self._request.detached:
            unheard.write(f"this actor {text}")
