"""A call to a whole gang. Its members take part in collectives, so either all of them get it or none.

- It is sent to all in one step, and so falls on the same side of every pause and restart.
- It stays pending with each member until all have answered. So after a restart it is sent again to all, or
  fails for all.
- It is never cancelled. If its caller gives up on it, it still runs, but is not sent again.
"""

from collections.abc import Sequence
from typing import Any

from asyncluster._caller import refs, tracing
from asyncluster._caller.fanout import Gathering, Part
from asyncluster._caller.handles import Handle
from asyncluster._caller.outcomes import CANCELLED, FAILED, FAILURES, GATHERED, Outcome
from asyncluster._caller.waiters import Call
from asyncluster._runtime import lock, steps
from asyncluster._serialization import values
from asyncluster._serialization.parcels import Parcel
from asyncluster._wire import calls
from asyncluster.errors import ResourceError


def is_gang(members: Sequence[Handle]) -> bool:
    """Whether these are all of one gang's members, in any order."""
    if not members or (gang := (first := members[0]._asyncluster_link).gang) is None:
        return False
    links = {member._asyncluster_link for member in members}
    assert first.ref.gang
    return len(members) == len(links) == first.ref.gang.size and all(link.gang is gang for link in links)


def _waiting_alike(requests: list[calls.Outgoing]) -> list[calls.Outgoing]:
    """Have every member's call wait for the refs that are arguments of any, and fail with them."""
    parcels = [each[2] if type(each[2]) is Parcel else Parcel(each[2], ()) for each in requests]
    awaited = [(None, ref) for ref in dict.fromkeys(ref for parcel in parcels for _, ref in parcel.needs)]
    if not awaited:
        return requests
    return [
        (*request[:2], Parcel(parcel.payload, parcel.held, [*awaited, *parcel.needs]), *request[3:])
        for request, parcel in zip(requests, parcels, strict=True)
    ]


class GangCall(Gathering):
    def __init__(
        self, group: object, face: str, members: Sequence[Handle], extras: calls.Extras = None
    ) -> None:
        super().__init__(group, face, members, extras)
        self._requests: list[calls.Outgoing] = []
        assert self._links[0].gang
        self._gang = self._links[0].gang

    def by_ref(self) -> list[refs.Ref]:
        """Before it is sent: have a ref for each member's result, in place of the future."""
        self._extras = {**(self._extras or {}), calls.BY_REF: True}
        self._call = _Refs(made := [refs.for_call(self, member) for member in self._members])
        return made

    def _send(self, request: calls.Outgoing, count: int) -> None:
        if tracing.is_on:
            request = tracing.stamped(request)
        if lock.is_held():  # so the step will be postponed
            request = (*request[:2], *values.frozen(request[2:4]), request[4])
        self._requests += [request] * count
        if len(self._requests) == len(self._members):
            steps.run(self._send_all)

    def _send_all(self) -> None:
        requests, self._requests = _waiting_alike(self._requests), []
        if (call := self._call) is None:
            return
        mark = next(self._gang.marks)
        self._gang.calls[self] = None
        for index, (link, request) in enumerate(zip(self._links, requests, strict=True)):
            self._parts.append(part := Part(self, index, self._members[index], call._home))
            pending = link.channel.pending
            try:
                pending.is_unlimited = index > 0
                link.channel.send_now(part, (*request[:4], {**(request[4] or {}), calls.GANG: mark}))
            except (ResourceError, MemoryError) as error:
                part._settle(FAILED, error, (), None)
            finally:
                pending.is_unlimited = False
            if self not in self._gang.calls:
                return
            if part._call_id in pending.waiters:
                pending.bound.add(part._call_id)

    def take(self, index: int, outcome: Outcome, reader: object) -> Call | None:
        if self not in self._gang.calls:
            return None
        link, is_first = self._links[index], self._outcomes[index] is None
        if not is_first and link.death:  # it has answered, and then been stopped
            return None
        self._missing -= is_first
        self._outcomes[index] = outcome
        call, outcomes, has_failed = self._call, self._outcomes, outcome[0] in FAILURES
        if not self._missing or self._parts[index]._call_id not in link.channel.pending.waiters:
            self._drop()
        if call is None or (self._missing and not has_failed):
            return None
        self._give_up()
        return call._settle(*(outcome if has_failed else (GATHERED, outcomes, ())), reader)  # type: ignore[no-any-return]

    def restart(self) -> None:
        """The members' links have restarted, and have kept it."""
        if self._call is None:
            self._drop()
        else:
            self._outcomes, self._missing = [None] * len(self._members), len(self._members)

    def _cancel(self) -> None:
        if type(call := self._call) is _Refs:
            steps.postpone(call._settle, CANCELLED, None, (), None)
        self._give_up()

    def _give_up(self) -> None:
        self._call = None
        if self in self._gang.calls:  # and may stay for good, which must not keep the gang
            self._group, self._members = None, [None] * len(self._members)  # type: ignore[list-item]
            for part in self._parts:
                part._handle = None

    def _drop(self) -> None:
        del self._gang.calls[self]
        parts, self._parts, self._outcomes = self._parts, [], []
        for part in parts:
            channel = self._links[part.index].channel
            channel.pending.cancel(part._call_id)  # without telling the member
            if channel.pending.held_back:
                steps.postpone(channel.passing.advance)


class _Refs:
    _home = None

    def __init__(self, made: list[refs.Ref]) -> None:
        self.refs = made

    def _settle(self, kind: int, payload: Any, buffers: Sequence[Any], reader: object) -> None:
        for index, ref in enumerate(self.refs):
            steps.run(ref._settle, *(payload[index] if kind == GATHERED else (kind, payload, buffers)), None)
