"""Where a map's items go: to whichever of a group's actors has room, or to a function's pool."""

import contextlib
import time
from collections import Counter, deque
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Protocol

from asyncluster._caller import handles
from asyncluster._caller.handles import Handle
from asyncluster._caller.outcomes import died, loss_of
from asyncluster._caller.pending import MAX_KILLS, MAX_UNEXPLAINED_DEATHS, Loss
from asyncluster._caller.pool import MAX_REQUESTED
from asyncluster._runtime import steps
from asyncluster._serialization import values
from asyncluster._wire import calls
from asyncluster.errors import CallTimeoutError, ResourceError, SerializationError

MAX_QUEUED_BYTES = 256 << 20  # of a function's items that have been read, and wait for a process
LEAD = 64  # items for each process, or each of a group's calls in flight
SLOW_SECONDS = 0.2  # after which the items behind one go to an actor that is idle


@dataclass(slots=True)
class Item:
    index: int
    args: tuple[Any, ...]
    key: str = ""  # under which its result is kept
    encoded: values.Encoded | None = None  # as it was at first, for when it has to move
    suspicion: float = 0.0  # of killing actors, from those that it has left; at 1 it moves no more


class Dealer(Protocol):
    """``last_death`` is set once there is nowhere left for items to go."""

    last_death: BaseException | None
    lead: int  # how many items may be read behind one whose result is awaited, in order

    def has_room(self) -> bool: ...
    def send(self, item: Item) -> Any: ...

    def must_move(self, call: Any, item: Item, error: BaseException | None) -> bool:
        """The call has ended. Returns whether its item is to be sent again."""

    def review(self) -> list[Any]:
        """There is nothing else to do. Returns calls that it has cancelled, whose items are to move."""


class FunctionDealer:
    last_death: BaseException | None = None

    def __init__(self, function: Any) -> None:
        self._function = function
        self.lead = self._capacity = self._running = 0
        self._pool: Any = None

    def has_room(self) -> bool:
        if self._pool is None or not self._pool.is_current:
            self.review()
        if self._running >= 2 * self._capacity:  # some may be waiting for their arguments
            return False
        return len(self._pool.queue) < self._capacity and self._pool.queued_bytes < MAX_QUEUED_BYTES

    def send(self, item: Item) -> Any:
        self._running += 1
        return self._function._send(item.args, {}, self._function._extras, None)

    def must_move(self, call: Any, item: Item, error: BaseException | None) -> bool:
        self._running -= 1
        if isinstance(error, ResourceError) and error._is_unplaced:
            raise error  # or each further item would wait as long again
        return False

    def review(self) -> list[Any]:
        self._pool = self._function._current_pool()
        depths = self._pool.depths or [1]
        self._capacity = 2 * (MAX_REQUESTED + sum(depths))  # for the pool to stay busy, and to grow
        self.lead = LEAD * len(depths) + 8 * (sum(depths) - len(depths))
        return []


class GroupDealer:
    def __init__(self, members: Sequence[Handle], name: str, in_flight: int, extras: calls.Extras) -> None:
        links = [handles.link_of(member) for member in members]
        self.last_death: BaseException | None = None
        self._name, self._extras = name, {**(extras or {}), calls.ALONE: True}
        self._peers = [link.channel.peers[0] for link in links]
        self._may_rerun = all(link.ref.retry_calls for link in links)
        self._in_flight, self.lead = in_flight, LEAD * in_flight * len(members)
        self._room = deque(list(members) * in_flight)  # an entry for each further call
        self._running: dict[Any, tuple[Handle, Item]] = {}
        self._next_review = time.monotonic() + SLOW_SECONDS
        self._old: set[Any] = set()  # the calls that were running at the last review

    def has_room(self) -> bool:
        for _ in range(len(self._room)):
            if not self._room[0]._asyncluster_link.is_long_away:
                return True
            self._room.rotate(-1)
        return False

    def send(self, item: Item) -> Any:
        if item.encoded is None:
            with contextlib.suppress(SerializationError):  # its call will say so
                item.encoded = values.frozen(values.encode_arguments(item.args, {}, self._peers))
        member = self._room.popleft()
        call = handles.send_call(member, calls.CALL, self._name, item.args, {}, item.encoded, self._extras)
        self._running[call] = member, item
        return call

    def must_move(self, call: Any, item: Item, error: BaseException | None) -> bool:
        member, _ = self._running.pop(call)
        if error is None and not member._asyncluster_link.death:
            self._room.append(member)
            return False
        link, loss = handles.link_of(member), loss_of(error)
        is_refused = loss is Loss.NOT_RUN and not link.is_in_use
        if link.death or is_refused:  # it would answer at once, and so be dealt all that is left
            self._room = deque(each for each in self._room if each != member)
            self.last_death = None if self._room or self._running else error or died(link.ref, link.death)
        else:
            self._room.append(member)
        if loss is Loss.NOT_RUN:
            return True
        if link.death and loss and self._may_rerun and not isinstance(error, CallTimeoutError):
            item.suspicion += 1 / MAX_KILLS
            return item.suspicion < 1
        return False

    def review(self) -> list[Any]:
        if (now := time.monotonic()) < self._next_review:
            return []
        old, self._old, self._next_review = self._old, set(self._running), now + SLOW_SECONDS
        if self._in_flight in Counter(self._room).values():
            self._recall_stranded(old)
        return self._cancel_absent() if self._may_rerun else []

    def _recall_stranded(self, old: set[Any]) -> None:
        by_member: dict[Handle, list[Any]] = {}
        for call, (member, _) in self._running.items():
            by_member.setdefault(member, []).append(call)
        for member, (first, *rest) in by_member.items():
            if (link := handles.link_of(member)).is_long_away:
                steps.run(link.recall, [] if self._may_rerun else [first, *rest])
            elif first in old:
                steps.run(link.recall, rest)

    def _cancel_absent(self) -> list[Any]:
        """Take items away from actors that are waiting for somewhere to restart."""
        cancelled = []
        for call, (member, item) in list(self._running.items()):
            link = handles.link_of(member)
            suspicion = item.suspicion + max(
                link.channel.pending.suspicion_of(call._call_id), 1 / MAX_UNEXPLAINED_DEATHS
            )
            if link.is_long_away and suspicion < 1 and call.cancel():
                item.suspicion = suspicion
                del self._running[call]
                self._room.append(member)
                cancelled.append(call)
        return cancelled
