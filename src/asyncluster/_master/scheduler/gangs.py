"""Gangs and reservations. Each member has the record of an actor, and this keeps them in step.

Invariants, after every event:

- Members are placed all at once, with one epoch, and only when none has a process left or is missing.
- When one member's incarnation is over, all the others of its gang have been told to go, with its cause.
- When one of a gang's members has ended for good, so have the others, or they have been told to.
- Any one of a gang's members says all that a new master needs to know of the others.

A reservation's slots are only placed together. After that each lasts by itself.
"""

import math
from collections import defaultdict
from typing import Any

from msgspec.structs import replace

from asyncluster._master.scheduler import placement
from asyncluster._master.scheduler.records import ActorRecord, ClientRecord, Gang, WorkerRecord
from asyncluster._master.scheduler.recovery import MISSING_SECONDS
from asyncluster._master.scheduler.sites import Sites
from asyncluster._wire import messages as m
from asyncluster._wire.causes import Cause, Code, Kind, because
from asyncluster.status import GangInfo

KEEP_SECONDS = 60.0  # for which a restarting gang's workers, and those that join, are kept for it


class Gangs(Sites):
    def __init__(self, *args: Any, **options: Any) -> None:
        super().__init__(*args, **options)
        self.fixed = False  # no more workers will come
        self.gangs: dict[str, Gang] = {}
        self._changed: dict[Gang, None] = {}

    def explain(self, actor: ActorRecord) -> str:
        if actor.gang:
            return self._explain_site(actor) or placement.explain_gang(
                actor.gang, [w for w in self.workers.values() if not w.leaving]
            )
        return super().explain(actor)

    def describe_gang(self, gang: Gang) -> GangInfo:
        return gang.info(self.explain(gang.living[0]) if gang in self.waiting.gangs else None)

    # What happens to one member

    def _register(self, request: m.Create, creator: ClientRecord) -> ActorRecord:
        actor = super()._register(request, creator)
        if terms := request.ref.gang:
            gang = actor.gang = self.gangs.setdefault(terms.leader_id, Gang(terms, actor.is_slot))
            gang.members[terms.rank], self._changed[gang] = actor, None
            for rank in range(terms.size) if len(gang.members) == 1 and not actor.is_slot else ():
                if not self._find(terms.member_id(rank)):
                    self._register(replace(request, ref=request.ref.member(rank)), creator)
        return actor

    def _admit(self, actor: ActorRecord) -> None:
        if not self._is_located(actor):
            return
        if gang := actor.gang:
            self.held[actor], self._changed[gang] = math.inf, None
            gang.parked.add(actor)
        else:
            super()._admit(actor)

    def _take_out(self, actor: ActorRecord) -> None:
        super()._take_out(actor)
        if gang := actor.gang:
            gang.parked.discard(actor)
            self.waiting.has_news |= self.waiting.gangs.pop(gang, None) is not None
            self._changed[gang] = None

    def _incarnation_ended(self, actor: ActorRecord, news: m.Ended, host: WorkerRecord | None) -> None:
        if (gang := actor.gang) and not gang.is_reservation:
            gang.known.add(actor)
            if actor.epoch > gang.over:
                self._break(gang, actor, news.cause)
            elif gang.cause and gang.cause.kind is not Kind.ASKED and not actor.is_final:
                news = m.Ended(actor.job_id, gang.cause)
        super()._incarnation_ended(actor, news, host)

    def _break(self, gang: Gang, first: ActorRecord, cause: Cause) -> None:
        assert first.request.ref.gang
        gang.cause, gang.over = cause.then(Code.WITH_GANG, first.request.ref.gang.rank), first.epoch
        self._keep_workers(gang)

    def _keep_workers(self, gang: Gang) -> None:
        gang.kept_since = self._now
        self.waiting.kept.setdefault(gang, set()).update(each.worker for each in gang.living if each.worker)

    def _move_gang(self, first: ActorRecord) -> None:
        if (gang := first.gang) and not gang.is_moving:
            gang.is_moving = True
            self._keep_workers(gang)
            for member in gang.living:
                if member.worker and member is not first:
                    self._send(member.worker.peer, m.Moving(member.job_id))

    def _start(self, actors: list[ActorRecord], seats: Any = ()) -> None:
        if gang := actors[0].gang:
            gang.parked.clear()
            gang.is_moving = False
            self._stop_keeping(gang)
            for actor in actors:
                del self.held[actor]
                actors[0].continue_from(actor.incarnation())
            for actor in actors:
                actor.continue_from(actors[0].incarnation())
                assert actor.worker
                if actor.is_slot:
                    self.waiting.reconsider(actor.worker)
            seats = () if gang.is_reservation else _seats(actors)
        super()._start(actors, seats)

    # What that means for the others

    def _release_held(self) -> None:
        super()._release_held()
        for gang in [gang for gang in self.waiting.kept if self._now - gang.kept_since > KEEP_SECONDS]:
            self._stop_keeping(gang)
        self._changed.update(
            {gang: None for gang in self.gangs.values() if len(gang.members) < gang.terms.size}
        )

    def _align_gangs(self) -> None:
        while self._changed:
            self._align(gang := next(iter(self._changed)))
            del self._changed[gang]

    def _align(self, gang: Gang) -> None:
        if not gang.is_reservation:
            self._await_unreported(gang)
        for member in gang.living:
            is_due = not member.is_missing and self.held.get(member, math.inf) <= self._now
            if is_due and not self._must_wait_for_name(member):
                self._enqueue(member)
        if gang.is_reservation:
            self._give_up_on_remainder(gang)
        elif ended := [member for member in gang.members.values() if member.ended]:
            self._end_rest(gang, min(ended, key=lambda member: member.ended_at))
        else:
            self._stop_rest(gang)
        if len(gang.parked) == gang.terms.size and gang not in self.waiting.gangs:
            self._queue(gang)
        if not gang.living:
            self.gangs.pop(gang.terms.leader_id, None)
            self._stop_keeping(gang)

    def _stop_keeping(self, gang: Gang) -> None:
        self.waiting.has_news |= self.waiting.kept.pop(gang, None) is not None

    def _await_unreported(self, gang: Gang) -> None:
        """If an earlier master has started one member, it has started them all."""
        first = max(gang.members.values(), key=lambda member: (member.epoch, member.is_missing))
        for member in gang.living:
            if member.epoch < first.epoch and member not in gang.known:
                self._hold(member, math.inf)
                member.continue_from(first.incarnation())
                member.is_missing, member.is_between = True, first.is_between
                self._free_if_detached(member)
                self._take_name(member)

    def _give_up_on_remainder(self, gang: Gang) -> None:
        """Slots cannot be placed once some of the others have been, have ended, or have not come in time."""
        is_short = len(gang.members) < gang.terms.size
        if any(
            each.epoch or each.ended or (is_short and self._now - each.created > MISSING_SECONDS)
            for each in gang.members.values()
        ):
            for member in list(gang.parked):
                self._finish(member, because(Code.INCOMPLETE))

    def _end_rest(self, gang: Gang, first: ActorRecord) -> None:
        assert first.ended and first.request.ref.gang
        cause = first.ended.cause
        was_asked = cause.kind is Kind.ASKED
        if first.epoch and cause.code not in (Code.WITH_GANG, Code.RESTART_UNPLACED, Code.NO_RESTARTS_LEFT):
            cause = cause.then(Code.WITH_GANG, first.request.ref.gang.rank)
        for member in gang.living:
            is_ending = member.worker and (member.is_final or (was_asked and member.is_retired))
            if not is_ending:
                self._end(member, cause, graceful=was_asked)

    def _stop_rest(self, gang: Gang) -> None:
        running = [member for member in gang.living if member.worker]
        if not running:
            return
        newest = max(member.epoch for member in gang.living)
        is_partial = any(each.epoch < newest or not (each.worker or each.is_missing) for each in gang.living)
        if is_partial and gang.over < max(member.epoch for member in running):
            gang.cause, gang.over = because(Code.INCOMPLETE), newest
        for member in running:
            if member.epoch <= gang.over and gang.told.get(member) != member.epoch and gang.cause:
                assert member.worker
                gang.told[member] = member.epoch
                # Those that are moving too have the last checkpoint behind them, and are on their way out.
                is_graceful = gang.is_moving and gang.cause.kind is Kind.MOVED
                self._send(member.worker.peer, m.End(member.job_id, gang.cause, is_graceful))

    def _queue(self, gang: Gang) -> None:
        if self.fixed and not placement.could_hold(gang, self.workers.values()):
            cause = because(Code.UNPLACEABLE, self.explain(gang.living[0]))
            for member in gang.living:
                self._finish(member, cause)
        else:
            self.waiting.gangs[gang], self.waiting.has_news = [], True

    def _watch_from(self, client: ClientRecord, job_id: str, lowest_epoch: int, name: str | None) -> None:
        super()._watch_from(client, job_id, lowest_epoch, name)
        if (actor := self.actors.get(job_id)) and actor.gang and actor.is_missing:
            self._changed[actor.gang] = None  # the client may know that this incarnation is over

    def _adopt(self, worker: WorkerRecord, holding: m.Holding) -> None:
        super()._adopt(worker, holding)
        if (actor := self.actors.get(holding.start.job_id)) and actor.gang:
            actor.gang.told.pop(actor, None)  # its worker may have missed that


def _seats(members: list[ActorRecord]) -> list[m.Seat]:
    by_machine: dict[str, list[ActorRecord]] = defaultdict(list)
    for member in members:
        assert member.worker
        by_machine[member.worker.machine].append(member)
    assert members[0].worker
    leader = members[0].worker.hello
    return [
        m.Seat(
            leader.host, leader.port, local_rank, len(neighbours), machine_rank, _visible(member, neighbours)
        )
        for machine_rank, neighbours in enumerate(by_machine.values())
        for local_rank, member in enumerate(neighbours)
    ]


def _visible(member: ActorRecord, neighbours: list[ActorRecord]) -> tuple[str, ...]:
    """Each one's first GPU comes at its local rank. CUDA takes no device twice, and only one MIG instance."""
    gpus = [
        *(each.gpus[0] for each in neighbours if each.gpus),
        *(g for each in neighbours for g in each.gpus[1:]),
    ]
    is_possible = len(set(gpus)) == len(gpus) and not any(gpu.startswith("MIG-") for gpu in gpus)
    return tuple(gpus) if is_possible else member.gpus
