"""One call to each of several actors, with one future for all the results."""

import asyncio
from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import Any

from asyncluster._caller.channel import RelayedBuffers
from asyncluster._caller.futures import new_call
from asyncluster._caller.handles import Handle
from asyncluster._caller.link import Link
from asyncluster._caller.outcomes import FAILED, FAILURES, GATHERED, Outcome
from asyncluster._caller.waiters import Call
from asyncluster._runtime import steps
from asyncluster._runtime.interrupts import deferred
from asyncluster._serialization import values
from asyncluster._wire import calls
from asyncluster._wire.addresses import Address
from asyncluster._wire.messages import ActorRef
from asyncluster.errors import SerializationError

MIN_RELAYED_BYTES = 32 << 10  # less is not worth the way round through the worker

Arguments = tuple[tuple[Any, ...], dict[str, Any]]


class Gathering:
    """The origin of a group's call. The first failure ends it, and cancels the members' calls."""

    def __init__(
        self, group: object, face: str, members: Sequence[Handle], extras: calls.Extras = None
    ) -> None:
        self._group, self._members, self._extras = group, members, extras
        self._links = [member._asyncluster_link for member in members]
        self.refs: Sequence[ActorRef] = [link.ref for link in self._links]
        self._call: Any = new_call(self, face, None)
        self._parts: list[Part] = []
        self._outcomes: list[Any] = [None] * len(members)
        self._missing = len(members)

    def handle(self, face: str) -> Any:
        return self._group

    def cancel(self, waiter: object = None) -> None:
        steps.run(self._cancel)

    def heed(self) -> None:
        for link in self._links:
            link.heed()

    def read_for(self, future: object, timeout: float | None) -> None:
        pass  # a thread reads only one connection

    def call_all(self, operation: int, name: str, arguments: Arguments) -> Any:
        """Send the same call to all. Its buffers are copied once for each machine."""
        return self._start(operation, name, [arguments], len(self._members))

    def call_each(self, name: str, arguments: Iterable[Arguments]) -> Any:
        return self._start(calls.CALL, name, arguments, 1)

    def _start(self, operation: int, name: str, arguments: Iterable[Arguments], count: int) -> Any:
        """Send each of the ``arguments`` to the next ``count`` members."""
        call, peers = self._call, [link.channel.peers[0] for link in self._links]
        try:
            for index, (args, kwargs) in enumerate(arguments):
                payload, buffers = values.encode_arguments(args, kwargs, peers[index : index + count])
                if count > 1 and buffers and sum(map(len, buffers)) >= MIN_RELAYED_BYTES:
                    deferred(self._broadcast, operation, name, payload, RelayedBuffers(buffers))
                else:
                    self._send((operation, name, payload, buffers, self._extras), count)
        except SerializationError as error:
            call._settle(FAILED, error, (), asyncio._get_running_loop())
            self.cancel()
        except BaseException:
            self.cancel()
            raise
        if not self._members:
            call._settle(calls.PLAIN, [], (), asyncio._get_running_loop())
        return call

    def _send(self, request: calls.Outgoing, count: int) -> None:
        for index in range(len(self._parts), len(self._parts) + count):
            if (call := self._call) is not None:
                self._parts.append(part := Part(self, index, self._members[index], call._home))
                self._links[index].channel.submit(part, request)

    def _broadcast(self, operation: int, name: str, payload: object, buffers: RelayedBuffers) -> None:
        by_worker: dict[Address | None, list[Link]] = defaultdict(list)
        for link in self._links:
            by_worker[link.relaying_worker()].append(link)
        relays = [links for address, links in by_worker.items() if address and len(links) > 1]
        buffers.call_ids = {link.channel: [] for links in relays for link in links}
        try:
            self._send((operation, name, payload, buffers, self._extras), len(self._links))
        finally:
            for links in relays:  # a job that has been told of the buffers waits for them
                Link.relay(links, buffers)

    def take(self, index: int, outcome: Outcome, reader: object) -> Call | None:
        """Under the lock: a member's call has ended."""
        if (call := self._call) is None:
            return None
        if outcome[0] in FAILURES:
            self._call = None
            for part in self._parts:  # those that have been sent, before anybody hears of the failure
                if part._call_id >= 0:
                    self._links[part.index].channel.withdraw(part)
            steps.postpone(self._cancel)  # the others, as this may be the middle of sending a batch
            return call._settle(*outcome, reader)  # type: ignore[no-any-return]
        self._outcomes[index] = outcome
        self._missing -= 1
        if self._missing:
            return None
        outcomes, self._call, self._parts, self._outcomes = self._outcomes, None, [], []
        return call._settle(GATHERED, outcomes, (), reader)  # type: ignore[no-any-return]

    def _cancel(self) -> None:
        parts, self._call, self._parts, self._outcomes = self._parts, None, [], []
        for part in parts:
            self._links[part.index].channel.withdraw(part)


class Part:
    """The waiter for one member's call."""

    __slots__ = ("_call_id", "_gathering", "_handle", "_home", "_size", "index")

    def __init__(self, gathering: Gathering, index: int, handle: object, home: Any) -> None:
        self._gathering, self.index, self._handle, self._home = gathering, index, handle, home
        self._call_id, self._size = -1, 0

    def _settle(self, kind: int, payload: Any, buffers: Sequence[Any], reader: object) -> Call | None:
        self._handle = None
        return self._gathering.take(self.index, (kind, payload, buffers), reader)
