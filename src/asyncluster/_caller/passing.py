"""Refs on the caller's side of a connection: calls that wait for their arguments, and who holds what.

All of it runs under the lock.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any, Protocol

from asyncluster._caller import deadlock, holdings
from asyncluster._caller import session as sessions
from asyncluster._caller.futures import CallFuture
from asyncluster._caller.holdings import Holding
from asyncluster._caller.outcomes import Outcome, with_holdings
from asyncluster._caller.pending import PendingCalls
from asyncluster._caller.refs import Ref
from asyncluster._caller.waiters import Waiter
from asyncluster._runtime import steps
from asyncluster._serialization import values
from asyncluster._serialization.parcels import Parcel
from asyncluster._wire import calls
from asyncluster._wire.connection import Connection
from asyncluster._wire.frames import encode


def _needs(payload: object) -> Sequence[tuple[int | str | None, Ref]]:
    return payload.needs if type(payload) is Parcel else ()


def first_unfinished(payload: object) -> Ref | None:
    """Return an argument that the call has to wait for, unless an earlier one has failed."""
    for _, ref in _needs(payload):
        if ref._outcome is None:
            return ref
        if ref.has_failed:
            break
    return None


def first_failure(payload: object) -> Outcome | None:
    return next((ref._own_outcome() for _, ref in _needs(payload) if ref.has_failed), None)


def check_may_block(payload: object) -> None:
    deadlock.check_needs([ref for _, ref in _needs(payload)])


def note_needs(future: object, payload: object) -> None:
    """Tell a call that has to wait what for, in case a thread is going to block on it."""
    if isinstance(future, Ref | CallFuture):
        future._needs = [ref for _, ref in _needs(payload)]


def _complete(request: calls.Outgoing) -> tuple[calls.Outgoing, list[Holding]]:
    """Return the request as it is sent, and the values that it refers to."""
    operation, name, parcel, buffers, extras = request
    if type(parcel) is not Parcel:
        return request, []
    held, given, extras = list(parcel.held), [], dict(extras or {})
    for key, ref in (each for each in parcel.needs if each[0] is not None):
        kind, payload, its_buffers = ref._outcome
        given.append((key, kind, ref._held[0].tag if kind == calls.STORED else payload, its_buffers))
        held += ref._held
    if given:
        extras[calls.VALUES] = given
    if held:
        extras[calls.TAGS] = [holding.tag for holding in held]
    return (operation, name, parcel.payload, buffers, extras), held


class Writer(Protocol):
    connection: Connection | None

    def read_elsewhere(self) -> None: ...


class Passing:
    """``arriving`` has what replies that are on their way refer to, by call."""

    def __init__(self, pending: PendingCalls[Waiter], job_id: Callable[[], str], channel: Writer) -> None:
        self.arriving: dict[int, Sequence[Holding]] = {}
        self._pending, self._job_id, self._channel = pending, job_id, channel
        self._sent: dict[int, Sequence[Holding]] = {}  # until the job says `HELD`
        self._kept: dict[int, Sequence[Holding]] = {}  # of calls that will be sent, or may be again
        self._awaited: Ref | None = None

    @property
    def is_unsettled(self) -> bool:
        return bool(self._sent)

    # Requests

    def admit(self, waiter: Waiter, request: calls.Outgoing) -> tuple[calls.Outgoing, list[Holding]] | None:
        """Return what to send now. Otherwise the call has been held back, or has failed."""
        operation, name, payload, buffers, extras = request
        if self._pending.held_back or first_unfinished(payload):
            encoded = values.frozen((payload, buffers))
            self._pending.hold_back(waiter, (operation, name, *encoded, extras), values.size_of(encoded))
            note_needs(waiter, payload)
            self.advance()
        elif failure := first_failure(payload):
            steps.postpone(waiter._settle, *failure, None)
        else:
            return _complete(request)
        return None

    def note(self, call_id: int, held: Sequence[Holding], *, is_sent: bool) -> None:
        """Before the frame is written."""
        if session := sessions.active():
            session.part(holdings.Reports).passing_to(self._job_id())
        if is_sent:
            self._sent[call_id] = held
        if self._pending.resends or not is_sent:
            self._kept[call_id] = held

    def advance(self) -> None:
        """Send the calls that need be held back no longer."""
        pending = self._pending
        while pending.held_back:
            call_id, request = next(iter(pending.held_back.items()))
            if ref := first_unfinished(request[2]):
                if ref is not self._awaited:
                    self._awaited = ref
                    ref._watch(lambda _: steps.postpone(self.advance))
                return
            if failure := first_failure(request[2]):
                waiter = pending.waiters[call_id]
                pending.cancel(call_id)
                waiter._settle(*failure, None)
                continue
            request, held = _complete(request)
            head, connection = pending.release(request), self._channel.connection
            if held:
                self.note(call_id, held, is_sent=bool(head))
            if head and connection:
                connection.write(head, request[3])
                self._channel.read_elsewhere()
        self._awaited = None

    # Replies

    def hear(self, outcome: int, payload: Any, connection: Connection) -> None:
        if outcome == calls.HELD:
            self._sent.pop(payload, None)
            return
        call_id, tags = payload
        if call_id in self._pending.waiters:
            self.arriving[call_id] = holdings.find_all(tags)
        holdings.once_noted(
            functools.partial(connection.write, encode((calls.TAKEN, call_id, "", None, None)))
        )

    def attach_to(self, call_id: int, buffers: Sequence[Any]) -> Sequence[Any]:
        return with_holdings(buffers, held) if (held := self.arriving.pop(call_id, None)) else buffers

    # Connections

    def connected(self) -> None:
        self.sweep()
        self._sent.update(self._kept)
        if not self._pending.resends:
            self._kept.clear()

    def hung_up(self) -> None:
        sent, self._sent = self._sent, {}
        holdings.keep_briefly(sent)
        self.sweep()

    def sweep(self) -> None:
        """Let go of what belongs to calls that have ended."""
        for table in self._kept, self.arriving:
            for call_id in table.keys() - self._pending.waiters.keys() if table else ():
                del table[call_id]
        if not self._pending.held_back:
            self._awaited = None
