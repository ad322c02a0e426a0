"""The shell around `Replies`: what a durable actor does around its calls, and when it checkpoints."""

import asyncio
import concurrent.futures
from collections.abc import Callable, Coroutine, Sequence
from typing import Any

from asyncluster._caller.membership import Membership
from asyncluster._job.caller import Caller, Request
from asyncluster._job.checkpoints import Checkpoints
from asyncluster._job.saved_replies import CHANGING, Replies
from asyncluster._serialization import failures, values
from asyncluster._wire import calls
from asyncluster._wire import messages as m
from asyncluster._wire.causes import Cause, Code, because
from asyncluster._wire.frames import encode
from asyncluster.errors import ResourceError, StoreError

MAX_KEPT_REPLY_BYTES = 64 << 20


def _describe(error: BaseException) -> str:
    return f"could not save a checkpoint: {values.describe(error)}"


class Durability:
    """``is_active`` says that it has to see every call. The callbacks are for the job's loop.

    ``wake`` asks for a call of `between_calls`; ``warn`` tells the actor's users; ``give_up`` ends the job.
    """

    wake: Callable[[], object]
    give_up: Callable[[Cause], object]

    def __init__(self, start: m.Start, membership: Membership, warn: Callable[[str], object]) -> None:
        ref, spec = start.request.ref, start.request.spec
        self.replies: Replies[Caller] = Replies(spec.checkpoint_calls, retry_calls=ref.retry_calls)
        self.checkpoints = Checkpoints(start, membership, self.replies)
        self.is_active = bool(ref.resends or spec.checkpoint_calls or spec.checkpoint_seconds)
        self.has_store = start.has_store
        self._loop = asyncio.get_running_loop()
        self._warn = warn
        self._every_seconds = spec.checkpoint_seconds
        self._outlives_actor = bool(start.request.name and (spec.checkpoint_calls or spec.checkpoint_seconds))
        self._is_failing = False
        self._is_ending = False
        self._copy_error: BaseException | None = None
        self._latest: concurrent.futures.Future[str] | None = None

    def start_clock(self) -> None:
        def ring() -> None:
            self.replies.is_due = True
            self.start_clock()
            self.wake()

        if self._every_seconds:
            self._loop.call_later(self._every_seconds, ring)

    def replay(self, request: Request) -> bool:
        """Answer a call that an earlier incarnation ran, and return whether it was one."""
        caller = request.caller
        if caller.saved and (frame := caller.saved.frames.get(request.call_id)):
            caller.connection.send(frame)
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
        frame = b"".join([encode((outcome, call_id, payload, None), buffers), *buffers])
        if saved:
            saved.frames[call_id] = frame
        if must_wait:
            self.replies.held[caller][call_id] = frame
        else:
            caller.connection.send(frame)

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

    def checkpoint(self, instance: object) -> concurrent.futures.Future[str]:
        self._copy_error = None
        held = self.replies.copied()

        def release(commit: concurrent.futures.Future[str]) -> None:
            if not commit.exception():
                for caller, frames in held.items():
                    caller.connection.send(b"".join(frames.values()))

        try:
            commit = self._latest = self.checkpoints.take(instance)
        except BaseException as error:
            self._copy_error = error
            self.replies.held, self.replies.is_due = held, bool(held)
            raise
        commit.add_done_callback(release)
        commit.add_done_callback(lambda _: self._loop.call_soon_threadsafe(self._committed, commit))
        return commit

    def checkpoint_on_request(self, instance: object) -> Coroutine[Any, Any, str]:
        """Copy the state now, and return a coroutine for the rest."""
        commit = self.checkpoint(instance)

        async def committed() -> str:
            return await asyncio.wrap_future(commit)

        return committed()

    def finish(self, instance: object, *, is_moving: bool) -> StoreError | None:
        """Before a graceful end: take what checkpoint is owed, and wait for it. Returns a lasting loss."""
        if is_moving:
            self.replies.is_due |= self.has_store
        elif self._outlives_actor and (self.replies.changes or self._latest_error()):
            self.replies.is_due = True
        if not (self.replies.is_due or self.is_active):
            return None
        self._is_ending = True
        self._is_failing &= not self.replies.is_due  # that the last one fails is news
        self.between_calls(instance, may_wait=False)
        if error := self._latest_error():
            self._failed(error)
        if error and self._outlives_actor:
            return StoreError(f"the actor has ended, but {_describe(error)}; all since its last one is lost")
        return None

    def _latest_error(self) -> BaseException | None:
        """Wait for the latest attempt at a checkpoint, and return why it failed."""
        commit_error = self._latest.exception() if self._latest else None
        return self._copy_error or commit_error

    def _committed(self, commit: concurrent.futures.Future[str]) -> None:
        if self._is_ending:
            return
        if (error := commit.exception()) and self.is_active:
            self._failed(error)
        else:
            self._is_failing = False
        self.wake()

    def _failed(self, error: BaseException) -> None:
        text = _describe(error)
        if self.replies.holds_replies:  # which can now never be sent
            self.give_up(because(Code.NOT_SAVED, values.describe(error)))
        elif not self._is_failing:
            outlook = "It is ending, and loses" if self._is_ending else "It goes on, and a restart would lose"
            self._warn(f"{text}. {outlook} all since its last one")
        self._is_failing = True
