"""A *lease*: a job that runs one caller's functions, one call at a time. And a `Task`: one such call."""

from __future__ import annotations

import math
import time
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Protocol

from msgspec.structs import replace

from asyncluster._caller import echo
from asyncluster._caller.link import Link
from asyncluster._caller.outcomes import FAILURES, Outcome
from asyncluster._caller.waiters import Call, OnOutcome, Waiter
from asyncluster._runtime import steps
from asyncluster._runtime.lock import locked
from asyncluster._serialization import values
from asyncluster._wire import calls
from asyncluster._wire import messages as m
from asyncluster._wire.causes import Code, because
from asyncluster._wire.connection import Connection

_MAX_NAMED = 3  # functions in a lease's title


@dataclass(frozen=True, eq=False)
class Definition:
    """A function as it was at its first call. ``key`` is its attribute in the job."""

    key: str
    ref: m.ActorRef  # which stands for it in messages
    encoded: values.Encoded


class Owner(Protocol):
    def hand_in(self, task: Task) -> None: ...
    def hand_in_and_read(self, task: Task) -> None: ...
    def cancel(self, task: Task) -> None: ...
    def failed(self, task: Task, lease: Lease, outcome: Outcome) -> None: ...
    def refill(self, lease: Lease) -> None: ...
    def withdraw_from_use(self, lease: Lease) -> None: ...
    def forget(self, lease: Lease) -> None: ...


class Task:
    """The waiter on a lease's channel, and the origin of the user's ``call``, until that has ended."""

    __slots__ = (
        "_call_id",
        "_handle",
        "_home",
        "_size",
        "call",
        "definition",
        "is_unwanted",
        "lease",
        "pool",
        "request",
        "retries",
        "retry_on",
        "strikes",
    )

    call: Any
    request: calls.Outgoing
    _call_id: int
    _size: int
    _home: Any
    _handle: object

    def __init__(self, pool: Owner, definition: Definition, retries: int, retry_on: tuple[type, ...]) -> None:
        self.pool, self.definition, self.retries, self.retry_on = pool, definition, retries, retry_on
        self.lease: Lease | None = None
        self._handle = None
        self.is_unwanted = False  # it is cancelled if it comes back from its lease
        self.strikes = 0  # deaths of processes that had it, and are no call's fault

    @property
    def refs(self) -> Sequence[m.ActorRef]:
        return (self.definition.ref,)

    def handle(self, face: str) -> Any:
        return None

    def cancel(self, waiter: Waiter) -> None:
        steps.run(self.pool.cancel, self)

    def heed(self) -> None:
        if lease := self.lease:
            lease.channel.heed()

    def read_for(self, future: Any, timeout: float | None) -> None:
        if lease := self.lease:
            lease.channel.read_for(future, timeout)

    def _settle(self, kind: int, payload: Any, buffers: Sequence[Any], reader: object) -> Call | None:
        lease, self.lease = self.lease, None
        assert lease
        lease.answered += 1
        if kind in FAILURES and self.call is not None and (kind != calls.RAISED or self._is_judged):
            self.pool.failed(self, lease, (kind, payload, buffers))
            return None
        return self.finish(kind, payload, buffers, reader)

    @property
    def _is_judged(self) -> bool:
        """Whether its pool needs to know which exception it has raised."""
        return bool(self.retry_on) or calls.TIMEOUT in (self.request[4] or ())

    def finish(self, kind: int, payload: Any, buffers: Sequence[Any], reader: object = None) -> Call | None:
        call, self.call, self.request = self.call, None, NO_REQUEST
        return None if call is None else call._settle(kind, payload, buffers, reader)


NO_REQUEST: calls.Outgoing = calls.PING, "", (), (), None


class Lease(Link):
    """It has no handles. Its pool calls it under the lock."""

    def __init__(self, pool: Owner, request: m.Create, constructor: values.Encoded, calls_left: int) -> None:
        super().__init__(request.ref, lambda *_: None)
        self.request, self.calls_left = request, calls_left
        self.is_ready = self.is_closing = self.was_killed = False
        self.ready_at = self.progress_at = 0.0  # the latter is when it last answered, or ceased to be idle
        self.abandoned_at = math.inf  # when its oldest call was first found to be cancelled
        self.depth = 1  # how many calls it may have at once
        self.answered = 0  # since the last refill
        self.culprit: Sequence[int] | None = None
        self.has_struck = False
        self.defined: set[Definition] = set()
        self.waiters = self.channel.pending.waiters
        self._pool, self._names = pool, [request.ref.class_name]
        self.channel.after_reading = lambda: pool.refill(self)
        self.create(request, constructor, None)._mark_seen()

    @property
    def is_extra(self) -> bool:
        return bool(self.request.spec.lease and self.request.spec.lease.is_extra)

    @property
    def tasks(self) -> list[Task]:
        return [waiter for waiter in self.waiters.values() if type(waiter) is Task]

    def define(self, definition: Definition) -> None:
        if not self.defined:
            self._names.clear()
        self.defined.add(definition)
        self.channel.send_now(OnOutcome(bool), (calls.SET, definition.key, *definition.encoded, None))
        if (name := definition.ref.class_name) not in self._names:
            self._names = [*self._names, name][-_MAX_NAMED:]
            self._rename(", ".join(self._names))

    def _rename(self, title: str) -> None:
        if title != self.ref.class_name and (session := self._session) and (address := self.worker_address):
            self.ref = replace(self.ref, class_name=title)
            session.order(m.Rename(self.ref.job_id, title))
            session.workers.follow(address, self.ref.job_id, echo.label(replace(self.request, ref=self.ref)))

    def withdraw(self) -> None:
        """Give it up, unless it has been placed by now."""
        if self._session:
            self._session.order(m.Withdraw(self.ref.job_id))

    def give_back(self) -> None:
        if self._session:
            self._is_ending_it = True
            self._session.order(m.Retire(self.ref.job_id))
            self.channel.send_now(OnOutcome(bool), (calls.STOP, "__exit__", (), (), None))

    def kill(self) -> None:
        if self._session:
            self.was_killed = True
            self._session.order(m.End(self.ref.job_id, because(Code.GIVEN_UP), graceful=False))

    # What the link hears

    def _constructor_ended(self, outcome: Outcome) -> None:
        super()._constructor_ended(outcome)
        if outcome[0] == calls.PLAIN:
            self.is_ready, self.ready_at = True, time.monotonic()
        elif not self._creator:  # this process is not connected
            self._pool.forget(self)

    def connection_lost(self, connection: Connection) -> None:
        super().connection_lost(connection)
        self._pool.withdraw_from_use(self)

    @locked
    def worker_lost(self, reason: str) -> None:
        super().worker_lost(reason)
        self._pool.withdraw_from_use(self)

    @locked
    def moving(self) -> None:
        self.recall(self.tasks[1:])
        super().moving()
        self._pool.withdraw_from_use(self)

    @locked
    def _reset(self, make_error: Any, culprit: Sequence[int] | None = None) -> None:
        self.culprit, self.is_closing, self.channel.after_reading = culprit, True, None
        if self._session and not self.death:  # it cannot be reached, and would keep its CPUs
            self._session.order(m.End(self.ref.job_id, because(Code.GIVEN_UP), graceful=False))
        super()._reset(make_error, culprit)
        self._pool.forget(self)
