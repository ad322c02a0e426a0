"""The caller's core: one process's calls to one actor. It has no I/O, lock or clock.

::

    IDLE ─look─▶ WAITING ─placed─▶ DIALLING ─connected─▶ OPEN ─pause─▶ PAUSED
                    ▲                  └──────────────────┴──cut_off───┴─▶ CUT_OFF
                    └── restart, from any of these
    reset leads from anywhere back to IDLE, or to ENDED for good.

Invariants, after every method:

- Ids rise in the order in which calls are added, and frames are given out in that order.
- Frames of calls are given out only while OPEN. A call that is added at another time is *kept*.
- A call that waits for its arguments is *held back*, and so are all later ones. They have no frames yet.
- Every other pending call has been sent on the present connection, or is kept, or both. It is both only
  if it may be sent again: with ``retry_calls``, or because it changes nothing.
- A waiter leaves exactly once: through `answer`, `cancel`, `restart` or `reset`.
- A receipt never lets the actor forget the reply to a call that is still pending.
"""

import enum
from collections import OrderedDict
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Generic, Protocol, TypeVar

from asyncluster._wire import calls
from asyncluster._wire import messages as m
from asyncluster._wire.buffers import Broadcast, snapshot
from asyncluster._wire.causes import Code
from asyncluster._wire.frames import MAX_ITEMS, encode
from asyncluster.errors import ResourceError

MAX_KILLS = 3  # deaths of the actor while this very call was running
MAX_UNEXPLAINED_DEATHS = 12  # while it had been sent, and no single call is known to have been running

_HARMLESS = frozenset({calls.CREATE, calls.PING, calls.STOP})  # always admitted, and always sent again


class Phase(enum.Enum):
    IDLE = enum.auto()  # nobody is looking for the actor
    WAITING = enum.auto()  # for the master to say where it is
    DIALLING = enum.auto()
    OPEN = enum.auto()
    PAUSED = enum.auto()  # the actor is moving: it finishes what it has, and gets no more
    CUT_OFF = enum.auto()  # the connection has failed, and the master has yet to say why
    ENDED = enum.auto()


_OPEN = Phase.OPEN


class Loss(enum.Enum):
    """What is known of a call that has ended with its actor's process."""

    NOT_RUN = enum.auto()
    WAS_RUNNING = enum.auto()
    MAY_HAVE_RUN = enum.auto()
    KILLS_THE_ACTOR = enum.auto()


class Numbered(Protocol):
    _call_id: int
    _size: int  # what it counts for against max_pending_bytes


W = TypeVar("W", bound=Numbered)


@dataclass(slots=True)
class _Kept:
    frame: list[memoryview]
    operation: int
    suspicion: int = 0  # at `MAX_UNEXPLAINED_DEATHS` the call is given up


class PendingCalls(Generic[W]):
    """``new_id`` gives the name under which an actor with ``retry_calls`` saves this caller's replies."""

    def __init__(self, ref: m.ActorRef, new_id: Callable[[], str]) -> None:
        self.phase = Phase.IDLE
        self.incarnation: m.Incarnation | None = None  # the one being dialled or called
        self.waiters: OrderedDict[int, W] = OrderedDict()  # a dict is slow to find its oldest
        self.held_back: OrderedDict[int, calls.Outgoing] = OrderedDict()
        self.bound: set[int] = set()  # calls to a gang: see `answer`
        self.is_unlimited = False  # while a gang's call, which its first member has taken, is added
        self.last_id = 0
        self.size = 0
        self.resends = ref.resends
        self._ref, self._new_id, self._caller_id = ref, new_id, new_id()
        self._kept: dict[int, _Kept] = {}
        self._connection_number = -1  # by which the job knows a caller that does not resend
        self._definitions: list[bytes] = []  # frames that every connection begins with
        self._last_sent = 0  # while not OPEN: the last id that went to the present incarnation
        self._is_pause_due = False  # the actor began to move while it was being dialled
        self._ended: list[int] = []  # since the last receipt
        self._constructor_id = self.oversized_id = -1  # the latter is the one call that may be of any size
        self._largest = 0

    @property
    def oldest_id(self) -> int:
        return next(iter(self.waiters), self.last_id + 1)

    @property
    def has_only_constructor(self) -> bool:
        return self.waiters.keys() == {self._constructor_id}

    def has_room(self, count: int, size: int) -> bool:
        ref = self._ref
        return (
            len(self.waiters) + count <= ref.max_pending_calls and self.size + size <= ref.max_pending_bytes
        )

    def suspicion_of(self, call_id: int) -> float:
        """Return how far the call has come towards being given up for killing the actor, from 0 to 1."""
        return kept.suspicion / MAX_UNEXPLAINED_DEATHS if (kept := self._kept.get(call_id)) else 0.0

    # Calls

    def add(self, waiter: W, request: calls.Outgoing, unsent: int) -> bytes | None:
        """Return the call's frame without its buffers, or None if it has to wait for a connection.

        Raises `ResourceError` past the limits, of which one is on the connection's ``unsent`` bytes.
        If a signal handler raises in here, `cancel` puts things right.
        """
        operation, name, payload, buffers, extras = request
        ref, waiters = self._ref, self.waiters
        waiter._call_id = self.last_id = call_id = self.last_id + 1
        head = encode((operation, call_id, name, payload, extras), buffers)
        size = len(head) + sum(map(len, buffers)) if buffers else len(head)
        limit = ref.max_pending_bytes
        if self.size + size > limit or unsent > limit or len(waiters) >= ref.max_pending_calls:
            size = self._admit(operation, size, unsent)
        is_open = self.phase is _OPEN
        if not is_open or (ref.max_restarts and self._may_resend(operation)):
            self._keep(call_id, operation, head, buffers)
        waiter._size = size
        self.size += size
        waiters[call_id] = waiter
        return head if is_open else None

    def hold_back(self, waiter: W, request: calls.Outgoing, size: int) -> None:
        """As `add`, for a call that is to have its frame from `release`."""
        waiter._call_id = self.last_id = self.last_id + 1
        waiter._size = size if self.has_room(1, size) else self._admit(request[0], size, 0)
        self.size += waiter._size
        self.waiters[self.last_id], self.held_back[self.last_id] = waiter, request

    def release(self, request: calls.Outgoing) -> bytes | None:
        """The first call that is held back has become this request. Returns as `add` does."""
        call_id, _ = self.held_back.popitem(last=False)
        operation, name, payload, buffers, extras = request
        head = encode((operation, call_id, name, payload, extras), buffers)
        if self.phase is not _OPEN or self._may_resend(operation):
            self._keep(call_id, operation, head, buffers)
        return head if self.phase is _OPEN else None

    def _admit(self, operation: int, size: int, unsent: int) -> int:
        """Decide on a call that is near the limits. Returns how many bytes to count for it."""
        if operation in _HARMLESS or self.is_unlimited:
            return 0
        ref, limit = self._ref, self._ref.max_pending_bytes
        is_over = self.size + size > limit
        if len(self.waiters) - (self._constructor_id in self.waiters) >= ref.max_pending_calls:
            reached, option = f"{ref.max_pending_calls} calls", "max_pending_calls"
        # The bytes of a cancelled call are no longer pending, but still have to leave.
        elif (is_over and self.oversized_id in self.waiters) or unsent > limit + self._largest:
            reached, option = f"more than {limit} bytes of calls", "max_pending_bytes"
        elif is_over:
            self.oversized_id, self._largest = self.last_id, max(self._largest, size)
            return 0
        else:
            return size
        raise ResourceError(
            f"{ref} has {reached} pending from this process; wait for some, or raise {option}"
        )

    def _may_resend(self, operation: int) -> bool:
        return self.resends or (operation in _HARMLESS and bool(self._ref.max_restarts))

    def _keep(self, call_id: int, operation: int, head: bytes, buffers: Sequence[memoryview]) -> None:
        frame = [memoryview(head)]
        if buffers:
            frame.append(buffers.frozen if isinstance(buffers, Broadcast) else snapshot(buffers))
        if operation == calls.CREATE:
            self._constructor_id = call_id
        self._kept[call_id] = _Kept(frame, operation)

    def answer(self, call_id: int) -> W | None:
        """The call has ended. Returns its waiter, unless that has left already.

        One that is ``bound`` stays pending, and so is sent again or fails with those to the other members.
        """
        if self.bound and call_id in self.bound:
            return self.waiters[call_id]
        if self._kept and self._kept.pop(call_id, None) is not None and self.resends:
            self._ended.append(call_id)
        if (waiter := self.waiters.pop(call_id, None)) is not None:
            self.size -= waiter._size
        return waiter

    def cancel(self, call_id: int) -> bytes | None:
        """Returns the frame that tells the actor, if the call has been sent to it."""
        was_sent = self.was_sent(call_id)
        self.held_back.pop(call_id, None)
        self.bound.discard(call_id)
        if self.answer(call_id) is None or not was_sent:
            return None
        return encode((calls.CANCEL, call_id, "", None, None))

    def define(self, class_id: bytes, definition: bytes) -> bytes | None:
        """Later calls may name the class by its id. Returns the frame, if it is to be sent now."""
        self._definitions.append(frame := encode((calls.DEFINE, 0, "", (class_id, definition), None)))
        return frame if self.phase is _OPEN else None

    def receipt(self, extras: calls.Extras = None) -> bytes:
        """Return the frame that names this caller, and says which replies the actor may forget."""
        if not self.resends:
            return b""
        oldest = self.oldest_id
        ended, self._ended = [each for each in self._ended if each > oldest], []
        return encode((calls.RECEIPT, oldest, self._caller_id, ended[:MAX_ITEMS], extras))

    def was_sent(self, call_id: int) -> bool:
        return call_id not in self.held_back if self.phase is _OPEN else call_id <= self._last_sent

    def loss_of(self, call_id: int, running: Sequence[int] | None) -> Loss:
        """Return what has become of a call, if the job is or was ``running`` that `activity.Reading.call`."""
        if not self.was_sent(call_id):
            return Loss.NOT_RUN
        if running and self._is_ours(running, call_id):
            return Loss.WAS_RUNNING
        if running and self._is_ours(running, running[1]) and call_id > running[-1]:
            return Loss.NOT_RUN
        return Loss.MAY_HAVE_RUN

    # The actor

    def look(self) -> None:
        assert self.phase is Phase.IDLE
        self.phase = Phase.WAITING

    def redirect(self, ref: m.ActorRef) -> None:
        """The calls are for this actor instead, whose constructor is not ours to send."""
        assert self.phase is Phase.WAITING
        self._ref, self.resends = ref, ref.resends
        if self._constructor_id in self._kept:
            ping = encode((calls.PING, self._constructor_id, "", (), None))
            self._kept[self._constructor_id] = _Kept([memoryview(ping)], calls.PING)

    def placed(self, incarnation: m.Incarnation) -> bool:
        """Returns whether to dial it."""
        if self.phase is not Phase.WAITING:
            return False
        self.phase, self.incarnation, self._is_pause_due = Phase.DIALLING, incarnation, False
        return True

    def connected(self, client_id: str, name: bytes = b"\0") -> list[memoryview]:
        """Returns all that is to be sent first. ``name`` is the connection's, from its handshake."""
        assert self.phase is Phase.DIALLING and self.incarnation
        introduction = {calls.CLIENT: client_id, calls.EPOCH: self.incarnation.epoch}
        self.phase, self._connection_number = Phase.OPEN, calls.caller_number(name.hex())
        frames = [memoryview(frame) for frame in self._definitions]
        frames += [view for kept in self._kept.values() for view in kept.frame]
        self._kept = {key: kept for key, kept in self._kept.items() if self._may_resend(kept.operation)}
        first, last = self.receipt(introduction), self.pause() if self._is_pause_due else None
        return [view for view in (memoryview(first), *frames, memoryview(last or b"")) if view]

    def pause(self) -> bytes | None:
        """Returns the frame that tells the actor that no more calls will come."""
        if self.phase is not Phase.OPEN:
            self._is_pause_due = True
            return None
        self._stop_sending(Phase.PAUSED)
        return encode((calls.PAUSED, 0, "", None, None))

    def cut_off(self) -> None:
        if self.phase in (Phase.DIALLING, Phase.OPEN, Phase.PAUSED):
            self._stop_sending(Phase.CUT_OFF)

    def restart(self, news: m.Restarting) -> list[tuple[W, Loss]]:
        """The incarnation has ended, and no more of its replies will be read. Returns the calls that fail."""
        has_crashed = not self.incarnation or news.incarnation.crashes > self.incarnation.crashes
        has_timed_out = news.incarnation.cause and news.incarnation.cause.first_code is Code.TIMED_OUT
        losses = {}
        for call_id in filter(self.was_sent, self.waiters):
            loss = self.loss_of(call_id, news.culprit)
            if (kept := self._kept.get(call_id)) is None or (has_timed_out and loss is Loss.WAS_RUNNING):
                losses[call_id] = loss
            elif has_crashed and kept.operation not in _HARMLESS:
                if news.progress is not None and (not news.culprit or self._is_ours(news.progress, call_id)):
                    kept.suspicion = 0
                kept.suspicion += self._blame(call_id, news.culprit)
                if kept.suspicion >= MAX_UNEXPLAINED_DEATHS:
                    losses[call_id] = Loss.KILLS_THE_ACTOR
        self.phase, self.incarnation, self._last_sent = Phase.WAITING, None, 0
        self.bound -= losses.keys()
        return [(waiter, loss) for key, loss in losses.items() if (waiter := self.answer(key)) is not None]

    def _blame(self, call_id: int, culprit: Sequence[int] | None) -> int:
        if culprit is None:
            return 1
        return MAX_UNEXPLAINED_DEATHS // MAX_KILLS if self._is_ours(culprit, call_id) else 0

    def _is_ours(self, call: Sequence[int], call_id: int) -> bool:
        numbers = calls.caller_number(self._caller_id), self._connection_number
        return len(call) >= 2 and call[0] in numbers and call[1] == call_id

    def reset(self, *, has_ended: bool) -> tuple[list[W], bytes]:
        """Give up every call. Returns their waiters, and a last receipt for the connection."""
        self.bound.clear()
        waiters = list(self.waiters.values())
        self.waiters.clear()
        self.held_back.clear()
        self._kept, self.size, self._ended = {}, 0, []
        receipt, self._caller_id = self.receipt(), self._new_id()
        self.phase, self.incarnation, self._last_sent = Phase.ENDED if has_ended else Phase.IDLE, None, 0
        return waiters, receipt

    def _stop_sending(self, phase: Phase) -> None:
        if self.phase is _OPEN:
            self._last_sent = next(iter(self.held_back), self.last_id + 1) - 1
        self.phase = phase
