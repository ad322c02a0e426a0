"""The job's core: which call runs next, and what becomes of the others. It has no I/O, lock or clock.

::

    STARTING ─open─▶ SERVING ─finish─▶ FINISHING        and `end` leads from anywhere to ENDED

Invariants, after every method:

- A caller's calls start in the order in which it sent them, each at most once, and none after its
  cancellation has arrived.
- No call is taken from a caller that would send it again: one that has reached this incarnation in place
  of an earlier one on the same worker, and has yet to hear of the restart.
- Calls start only while SERVING or FINISHING, and while fewer than ``max_concurrency`` are running.
- A call that has not started is in one place: with its caller behind a call whose buffers or values
  have yet to come (`Caller.incomplete`), in the queue, or set aside until its caller reads its replies
  (`Caller.parked`).
- Values are fetched for one call of a caller at a time, and for the next only once that has left the queue.
- All that arrived before `finish` runs. What comes later is refused if the actor is being stopped. If it
  is moving, that is dropped, and the caller knows whether the next incarnation gets it.
"""

import enum
import itertools
from collections import deque
from collections.abc import Callable, Iterable, Sequence
from typing import Any, Generic, TypeVar

import msgspec

from asyncluster._job.saved_replies import CallerReplies
from asyncluster._wire import calls
from asyncluster._wire.frames import Frame, ProtocolError
from asyncluster._wire.messages import Incarnation

_ORDINARY = frozenset(
    {calls.CALL, calls.GET, calls.SET, calls.PING, calls.NEXT, calls.CLOSE, calls.CHECKPOINT}
)


class Phase(enum.Enum):
    STARTING = enum.auto()  # until the constructor has returned
    SERVING = enum.auto()
    FINISHING = enum.auto()  # what is queued still runs, and nothing more is taken
    ENDED = enum.auto()


class Action(enum.Enum):
    """What the shell is to do about a request, other than running it."""

    CONSTRUCT = enum.auto()
    REFUSE = enum.auto()
    INTERRUPT = enum.auto()  # the call has started: cancel its task, or drop the generator that it returned
    PURGE_SOON = enum.auto()  # it has not: `purge` frees its arguments
    TAKE_RECEIPT = enum.auto()
    SHARE_CLASS = enum.auto()
    HOLD = enum.auto()  # the values that it refers to
    RELEASE = enum.auto()  # those that a reply referred to
    FETCH = enum.auto()  # those that are its arguments, and then call `receive_values`


class Caller:
    """One connection's part of the state."""

    def __init__(self, name: bytes) -> None:
        self.name = name
        self.fetched: Request[Any] | None = None  # whose values are on their way, or wait in the queue
        self.last_started = -1
        self.has_paused = False
        self.cancelled: set[int] = set()  # calls that have not started, and perhaps not even arrived
        self.incomplete: deque[Request[Any]] = deque()
        self.relayed: dict[int, Sequence[Any]] = {}  # buffers that have come before their turn
        self.parked: deque[Request[Any]] = deque()
        self.saved: CallerReplies | None = None  # if it sends calls again after a restart


C = TypeVar("C", bound=Caller)


class Request(msgspec.Struct, Generic[C]):
    """From ``operation`` to ``extras``, these are the fields that `calls` describes."""

    caller: C
    buffers: Sequence[Any]
    operation: int
    call_id: int
    name: str = ""
    payload: Any = None
    extras: calls.Extras = None
    lacks_values: bool = False
    held: Sequence[object] = ()

    @property
    def title(self) -> str:
        """Its name, without the number that sets a function apart from another of that name."""
        return self.name.partition(" (")[0]

    @property
    def blocked(self) -> tuple[str, ...]:
        return self.extras.get(calls.BLOCKED, ()) if self.extras else ()


class CallQueue(Generic[C]):
    """The shell takes ``actions`` out and performs them, after each method that takes input."""

    def __init__(self, max_concurrency: int, incarnation: Incarnation) -> None:
        self.phase = Phase.STARTING
        self.callers: dict[bytes, C] = {}
        self.queue: deque[Request[C]] = deque()
        self.actions: deque[tuple[Action, Request[C]]] = deque()
        self.stop_requests: list[Request[C]] = []
        self.running = 0  # calls that have started as tasks
        self.is_moving = False
        self._max_concurrency = max_concurrency
        self._epoch, self._has_constructor = incarnation.epoch, not incarnation.waits_for_creator
        self._takes_calls = True
        self._may_start = False

    # Input

    def receive(self, caller: C, frames: Iterable[Frame]) -> None:
        """Raises `ProtocolError` at a malformed frame. Those before it count."""
        for fields, buffers in frames:
            if len(fields) != 5:
                raise ProtocolError("a request does not have five fields")
            request = Request(caller, buffers, *fields)
            operation, extras = request.operation, request.extras
            if not (type(operation) is type(request.call_id) is int and type(request.name) is str) or (
                extras is not None and type(extras) is not dict
            ):
                raise ProtocolError("a request is malformed")
            if extras and calls.TAGS in extras:
                self.actions.append((Action.HOLD, request))
                request.lacks_values = any(each[1] == calls.STORED for each in extras.get(calls.VALUES, ()))
                caller.incomplete.append(request)
                self._admit_complete(caller)
            elif operation in _ORDINARY and self._takes_calls and not caller.incomplete:
                self.queue.append(request)
            elif operation == calls.CANCEL:
                self.cancel(caller, request.call_id)
            elif operation == calls.RECEIPT:
                if extras and extras.get(calls.EPOCH) != self._epoch:
                    raise ProtocolError("the caller means another incarnation")
                self.actions.append((Action.TAKE_RECEIPT, request))
            elif operation in (calls.DEFINE, calls.DEFINED):
                self.actions.append((Action.SHARE_CLASS, request))
            elif operation == calls.TAKEN:
                self.actions.append((Action.RELEASE, request))
            elif operation == calls.RECALL:
                self._recall(caller, set(request.payload))
            else:
                caller.incomplete.append(request)
                self._admit_complete(caller)

    def receive_relayed(self, caller: C, call_id: int, buffers: Sequence[Any]) -> None:
        caller.relayed[call_id] = buffers
        self._admit_complete(caller)

    def receive_values(self, request: Request[C]) -> None:
        request.lacks_values = False
        self._admit_complete(request.caller)

    def fetch_next(self, request: Request[C]) -> None:
        """Call it when a request with ``extras`` has left the queue."""
        if request.caller.fetched is request:
            request.caller.fetched = None
            self._admit_complete(request.caller)

    def cancel(self, caller: C, call_id: int) -> None:
        """The news may come twice, and before the call itself."""
        has_started = call_id <= caller.last_started
        if not has_started:
            caller.cancelled.add(call_id)
        action = Action.INTERRUPT if has_started else Action.PURGE_SOON
        self.actions.append((action, Request(caller, (), calls.CANCEL, call_id)))

    def purge(self) -> None:
        """Free the arguments of cancelled calls that are still queued: their callers no longer count them."""
        for queue in (self.queue, *(caller.parked for caller in self.callers.values())):
            self._remove(queue, _take_cancellation)

    def _recall(self, caller: C, call_ids: set[int]) -> None:
        def is_meant(request: Request[C]) -> bool:
            return request.caller is caller and request.call_id in call_ids

        for queue in (caller.incomplete, self.queue, caller.parked):
            self.actions.extend([(Action.REFUSE, request) for request in self._remove(queue, is_meant)])
        self._admit_complete(caller)

    def _remove(self, queue: deque[Request[C]], is_meant: Callable[[Request[C]], bool]) -> list[Request[C]]:
        removed: list[Request[C]] = []
        for _ in range(len(queue)):
            request = queue.popleft()
            (removed if is_meant(request) else queue).append(request)
        for request in removed:
            self.fetch_next(request)
        return removed

    def lose(self, caller: C, stream_ids: Iterable[int]) -> None:
        """What the caller has already sent still runs, and then its generators are closed."""
        del self.callers[caller.name]
        complete = itertools.takewhile(lambda request: request.operation != calls.RELAYED, caller.incomplete)
        caller.incomplete = deque(complete)
        self.unpark(caller)
        self.queue.extend([Request(caller, (), calls.CLOSE, -each, "close", (each,)) for each in stream_ids])

    def _admit_complete(self, caller: C) -> None:
        while caller.incomplete:
            request = caller.incomplete[0]
            if request.operation == calls.RELAYED:
                if request.call_id not in caller.relayed:
                    return
                request.operation, request.payload = request.payload
                request.buffers = caller.relayed.pop(request.call_id)
            if request.lacks_values and self._takes_calls:
                if caller.fetched is None:
                    caller.fetched = request
                    self.actions.append((Action.FETCH, request))
                return
            self._admit(caller.incomplete.popleft())

    def _admit(self, request: Request[C]) -> None:
        if request.operation == calls.CREATE:
            if not self._has_constructor:
                self._has_constructor = True
                self.actions.append((Action.CONSTRUCT, request))
                return
            request = Request(request.caller, (), calls.PING, request.call_id)  # the first answer was lost
        if request.operation == calls.PAUSED:
            request.caller.has_paused = True
        elif request.operation not in _ORDINARY and request.operation != calls.STOP:
            raise ProtocolError(f"there is no operation {request.operation}")
        elif self._takes_calls:
            self.queue.append(request)
        elif self.stop_requests and request.operation != calls.STOP:
            self.actions.append((Action.REFUSE, request))

    # Running

    def take(self) -> Request[C] | None:
        """Return the call whose turn it is. Give it to `start` or `park` before taking the next."""
        while self.queue and self._may_start and self.running < self._max_concurrency:
            request = self.queue.popleft()
            if not request.caller.parked:
                return request
            request.caller.parked.append(request)
        return None

    def start(self, request: Request[C]) -> bool:
        """Returns whether to run it, which is so unless it has been cancelled."""
        caller = request.caller
        caller.last_started = request.call_id
        return not (caller.cancelled and _take_cancellation(request))

    def park(self, request: Request[C]) -> None:
        """Set it aside, with all later calls of its caller, until `unpark`."""
        request.caller.parked.append(request)

    def unpark(self, caller: C) -> None:
        self.queue.extendleft(reversed(caller.parked))
        caller.parked.clear()

    # Opening and closing

    def open(self) -> None:
        if self.phase is Phase.STARTING:
            self.phase, self._may_start = Phase.SERVING, True

    @property
    def takes_callers(self) -> bool:
        """One that came during a move might not have heard of it, and send calls that are then dropped."""
        return not self.is_moving or self.phase is Phase.STARTING

    @property
    def is_ready_to_move(self) -> bool:
        """Whether every caller has said that it sends no more."""
        return self.is_moving and all(caller.has_paused for caller in self.callers.values())

    def finish(self, stop_request: Request[C] | None = None) -> None:
        """Take no more calls, because of that request or else because the actor is moving."""
        if stop_request:
            self.stop_requests.append(stop_request)
        if self.phase is Phase.SERVING:
            self.phase, self._takes_calls = Phase.FINISHING, False

    @property
    def has_finished(self) -> bool:
        if self._takes_calls or self.queue or self.running or self.phase is Phase.ENDED:
            return False
        return not any(caller.parked for caller in self.callers.values())

    def end(self) -> None:
        self.phase, self._takes_calls, self._may_start = Phase.ENDED, False, False
        self.queue.clear()


def _take_cancellation(request: Request[Any]) -> bool:
    cancelled = request.caller.cancelled
    found = request.call_id in cancelled
    cancelled.discard(request.call_id)
    return found
