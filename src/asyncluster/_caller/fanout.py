"""One call to each of several actors, with one future for all the results."""

import asyncio
from collections import defaultdict
from collections.abc import Sequence
from typing import Any

from asyncluster._caller import handles
from asyncluster._caller.channel import Parcel
from asyncluster._caller.handles import Handle
from asyncluster._caller.interrupts import InterruptGuard
from asyncluster._caller.link import Link
from asyncluster._caller.streams import discard
from asyncluster._caller.waiters import FAILED, new_call
from asyncluster._serialization import values
from asyncluster._wire import calls
from asyncluster._wire.addresses import Address
from asyncluster._wire.messages import ActorRef

MIN_RELAYED_BYTES = 32 << 10  # less is not worth the way round through the worker


def broadcast(members: Sequence[Handle], operation: int, name: str, encoded: values.Encoded) -> list[Any]:
    """Send the same call to all. Its buffers are copied once for this machine, and once for each other."""
    payload, buffers = encoded
    if sum(map(len, buffers)) < MIN_RELAYED_BYTES:
        return _send_to_each(members, operation, name, encoded)
    parcel = Parcel(buffers)
    by_worker: dict[Address | None, list[Link]] = defaultdict(list)
    for link in map(handles.link_of, members):
        by_worker[link.relaying_worker()].append(link)
    relays = [links for address, links in by_worker.items() if address and len(links) > 1]
    parcel.relayed = {link: [] for links in relays for link in links}
    with InterruptGuard():  # a job that has been told of a parcel waits for it
        try:
            return _send_to_each(members, operation, name, (payload, parcel))
        finally:
            for links in relays:
                Link.relay(links, parcel)


def _send_to_each(members: Sequence[Handle], operation: int, name: str, encoded: values.Encoded) -> list[Any]:
    sent: list[Any] = []
    try:
        for member in members:
            sent.append(handles.send_call(member, operation, name, (), {}, encoded))
    except BaseException:
        for call in sent:
            discard(call)
        raise
    return sent


class Gathering:
    """The origin of a group's call. The first failure ends it, and cancels the members' calls."""

    def __init__(self, group: object, face: str, members: Sequence[Handle], parts: list[Any]) -> None:
        self.refs: Sequence[ActorRef] = [handles.link_of(member).ref for member in members]
        self._group = group
        self._parts = parts
        self._left = set(parts)
        self._loop = asyncio._get_running_loop()
        self.call: Any = new_call(self, face, None)

    def start(self) -> Any:
        call = self.call
        for part in self._parts:
            part.add_done_callback(self._part_ended)
        if not self.refs:
            self._end(calls.PLAIN, [])
        return call

    def handle(self, face: str) -> Any:
        return self._group

    def cancel(self, waiter: object) -> None:
        parts, self._parts, self.call = self._parts, [], None
        self._left.clear()
        for part in parts:
            discard(part)

    def _part_ended(self, part: Any) -> None:
        if part.cancelled():
            return
        if (error := part.exception()) is not None:
            self._end(FAILED, error)
            return
        self._left.discard(part)
        if not self._left:
            self._end(calls.PLAIN, [each.result() for each in self._parts])

    def _end(self, outcome: int, payload: object) -> None:
        call, self.call = self.call, None
        if call is not None:
            if outcome == FAILED:
                self.cancel(call)
            self._parts = []
            call._deliver(outcome, payload, (), self._loop)
