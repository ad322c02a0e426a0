"""What a durable actor does around its calls: noting replies, and deciding when to checkpoint.

With ``checkpoint_every=1`` and ``retry_calls``, a reply leaves only after a checkpoint that holds both
the call's effect and the reply. A call that is sent again then either finds its reply in the
ledger, or has left no trace.
"""

import asyncio
import concurrent.futures
from collections import defaultdict
from collections.abc import Callable, Coroutine, Sequence
from typing import Any

from asyncluster._caller.membership import Membership
from asyncluster._job.caller import Caller, Request
from asyncluster._job.checkpoints import Checkpoints
from asyncluster._job.saved_replies import SavedReplies
from asyncluster._serialization import failures, values
from asyncluster._wire import calls
from asyncluster._wire import messages as m
from asyncluster._wire.frames import encode
from asyncluster.errors import ResourceError, StoreError

MAX_KEPT_REPLY_BYTES = 64 << 20

_CHANGING = frozenset({calls.CALL, calls.SET, calls.NEXT})


def _describe(error: BaseException) -> str:
    return f"could not save a checkpoint: {values.describe(error)}"


class Durability:
    """``is_active`` says that it has to see every call. The callbacks are for the job's loop.

    ``wake`` asks for a call of `between_calls`; ``warn`` tells the actor's users; ``give_up`` ends the job.
    """

    wake: Callable[[], object]
    give_up: Callable[[str], object]

    def __init__(self, start: m.Start, membership: Membership, warn: Callable[[str], object]) -> None:
        ref, spec = start.request.ref, start.request.spec
        self.ledger = SavedReplies()
        self.checkpoints = Checkpoints(start, membership, self.ledger)
        self.is_active = bool(ref.resends or spec.checkpoint_calls or spec.checkpoint_seconds)
        self.has_store = start.has_store
        self._loop = asyncio.get_running_loop()
        self._warn = warn
        self._every_calls, self._every_seconds = spec.checkpoint_calls, spec.checkpoint_seconds
        self._outlives_actor = bool(start.request.name and (spec.checkpoint_calls or spec.checkpoint_seconds))
        self._holds_replies = ref.retry_calls and spec.checkpoint_calls == 1
        self._held: dict[Caller, dict[int, bytes]] = defaultdict(dict)
        self._changes = 0  # calls since the last copy
        self._is_due = False
        self._is_failing = False
        self._is_ending = False
        self._copy_error: BaseException | None = None
        self._latest: concurrent.futures.Future[str] | None = None

    def start_clock(self) -> None:
        def ring() -> None:
            self._is_due = True
            self.start_clock()
            self.wake()

        if self._every_seconds:
            self._loop.call_later(self._every_seconds, ring)

    def replay(self, request: Request) -> bool:
        """Answer a call that an earlier incarnation ran, and return whether it was one."""
        caller, (_, call_id, *_), _ = request
        if caller.book and (frame := caller.book.replies.get(call_id)):
            caller.connection.send(frame)
            return True
        return False

    def reply(self, request: Request, outcome: int, payload: object, buffers: Sequence[memoryview]) -> None:
        caller, (operation, call_id, *_), _ = request
        is_change = operation in _CHANGING
        if is_change:
            self._changes += 1
            self._is_due |= self._changes == self._every_calls
        # Even a read would show what a crash may yet undo.
        must_wait = self._holds_replies and (self._changes or self.checkpoints.is_busy)
        must_wait = must_wait and (is_change or operation == calls.GET)
        if not (must_wait or (is_change and caller.book)):
            caller.reply(call_id, outcome, payload, buffers)
            return
        if caller.book and sum(map(len, buffers)) > MAX_KEPT_REPLY_BYTES:
            error = ResourceError(
                f"the call has run, but with retry_calls a result may take {MAX_KEPT_REPLY_BYTES >> 20} MiB; "
                "add it to client.store, and return its SHA-1"
            )
            outcome, (payload, buffers) = calls.RAISED, failures.encode_failure(error, "the actor")
        frame = b"".join([encode((outcome, call_id, payload), buffers), *buffers])
        if is_change and caller.book:
            caller.book.replies[call_id] = frame
        if must_wait:
            self._held[caller][call_id] = frame
            self._is_due = True
        else:
            caller.connection.send(frame)

    def between_calls(self, instance: object, *, may_wait: bool) -> None:
        """Checkpoint if it is time to. With ``may_wait``, calls go on piling up behind a running commit."""
        if self._is_due and not (may_wait and self.checkpoints.is_busy):
            try:
                self.checkpoint(instance)
            except Exception as error:
                # Sending these again would only come to the same.
                for caller, frames in self._held.items():
                    for call_id in frames:
                        caller.reply(call_id, calls.REFUSED, f"{_describe(error)}. This call is undone")
                self._held.clear()
                self._failed(error)

    def checkpoint(self, instance: object) -> concurrent.futures.Future[str]:
        self._changes, self._is_due, self._copy_error = 0, False, None
        held, self._held = self._held, defaultdict(dict)

        def release(commit: concurrent.futures.Future[str]) -> None:
            if not commit.exception():
                for caller, frames in held.items():
                    caller.connection.send(b"".join(frames.values()))

        try:
            commit = self._latest = self.checkpoints.take(instance)
        except BaseException as error:
            self._copy_error = error
            self._held, self._is_due = held, bool(held)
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
            self._is_due |= self.has_store
        elif self._outlives_actor and (self._changes or self._latest_error()):
            self._is_due = True
        if not (self._is_due or self.is_active):
            return None
        self._is_ending = True
        self._is_failing &= not self._is_due  # that the last one fails is news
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
        if self._holds_replies:  # which can now never be sent
            self.give_up(text)
        elif not self._is_failing:
            outlook = "It is ending, and loses" if self._is_ending else "It goes on, and a restart would lose"
            self._warn(f"{text}. {outlook} all since its last one")
        self._is_failing = True
