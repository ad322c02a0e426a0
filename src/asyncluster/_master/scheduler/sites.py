"""Actors that have to run in a slot or any of several, on one worker, or beside another actor."""

from collections import Counter

from asyncluster._master.scheduler.capacity import Demand, describe_demand, make_demand, mark
from asyncluster._master.scheduler.records import ActorRecord, WorkerRecord, demand_of
from asyncluster._master.scheduler.recovery import UNKNOWN_ACTOR_SECONDS, Recovery
from asyncluster._wire import messages as m
from asyncluster._wire.causes import Cause, Code, because

_MAX_LISTED = 8


class _Unfit(Exception):
    """The actor can never run where it should."""


class Sites(Recovery):
    def explain(self, actor: ActorRecord) -> str:
        return self._explain_site(actor) or super().explain(actor)

    def _explain_site(self, actor: ActorRecord) -> str:
        kind, target = actor.request.on or ("", "")
        is_away = kind == m.WORKER and target not in self._worker_ids
        return f"it has to run on worker {target}, which has gone" if is_away else ""

    def _release_held(self) -> None:
        """Those that wait for a worker are located anew if that has gone, or their neighbour has moved."""
        for actor in [*self.waiting, *(member for gang in self.waiting.gangs for member in gang.living)]:
            if actor.request.on and self._is_misled(actor, *actor.request.on):
                self._hold(actor, self._now)
        super()._release_held()

    def _is_misled(self, actor: ActorRecord, kind: str, target: str) -> bool:
        if actor.request.slot_choices:
            return self._best_slot(actor) != target
        if kind == m.BESIDE:
            other = self.actors.get(target)
            return bool(
                other and not (other.worker and mark("machine", other.worker.machine) in actor.demand)
            )
        return kind == m.WORKER and target not in self._worker_ids and not actor.restarts

    def _is_located(self, actor: ActorRecord) -> bool:
        """Whether its demand now says where it has to run. If not, it has ended, or is tried again soon."""
        if actor.request.on is None:
            return True
        if actor.request.slot_choices and (slot_id := self._best_slot(actor)):
            actor.choose_slot(slot_id)
        kind, target = actor.request.on
        try:
            find = {m.SLOT: self._in_slot, m.WORKER: self._on_worker, m.BESIDE: self._beside}[kind]
            is_located = find(actor, target)
        except _Unfit as problem:
            self._finish(actor, because(Code.NO_SITE, problem))
            return False
        self.held[actor] = self._now
        return is_located

    def _best_slot(self, actor: ActorRecord) -> str | None:
        """Return a choice that has room, else one that only leases fill, else any that is large enough."""
        actors, leases = (self.waiting.demanded(by_leases=each) for each in (False, True))
        if actor not in self.held:  # it is among those
            (leases if actor.share else actors).subtract(dict(actor.demand))
        best, best_room = None, -1
        for slot_id in actor.request.slot_id or "", *actor.request.slot_choices:
            slot, demand = self.actors.get(slot_id), demand_of(actor.request, slot_id)
            if slot and slot.worker and not slot.is_final and slot.worker.capacity.could_hold(demand):
                short = {name: n + actors[name] - slot.worker.capacity.free[name] for name, n in demand if n}
                if all(amount + leases[name] <= 0 for name, amount in short.items()):
                    return slot_id
                leased = sum((Counter(dict(lease.booked)) for lease in slot.worker.leases), Counter[str]())
                if (room := all(amount <= leased[name] for name, amount in short.items())) > best_room:
                    best, best_room = slot_id, room
        return best

    def _in_slot(self, actor: ActorRecord, slot_id: str) -> bool:
        if (slot := self._find(slot_id)) is None and self.is_recovering:
            return False
        if slot is None or slot.ended or slot.is_final:
            raise _Unfit(_describe_end(slot.ended.cause if slot and slot.ended else None))
        request, held = actor.request, dict(slot.demand)
        demand = make_demand(request.spec.n_cpu, request.n_gpu, request.resources)
        demand = tuple(
            (name, amount * (request.ref.gang.size if request.ref.gang else 1)) for name, amount in demand
        )
        if any(amount > held.get(name, 0) for name, amount in demand):
            raise _Unfit(
                f"it needs {describe_demand(demand)}, and its slot has only {describe_demand(slot.demand)}; "
                "ask for less, or reserve more"
            )
        return True

    def _on_worker(self, actor: ActorRecord, worker_id: str) -> bool:
        worker = self._worker_ids.get(worker_id)
        if worker is None and self.is_recovering:
            return False
        if worker is None and not actor.restarts:  # else it may come back
            known = ", ".join(list(self._worker_ids)[:_MAX_LISTED]) or "none"
            raise _Unfit(f"there is no worker {worker_id!r}; the cluster has {known}")
        actor.demand = _marked(actor.demand, mark(m.WORKER, worker_id))
        _check_fit(actor.demand, [worker] if worker else [])
        return True

    def _beside(self, actor: ActorRecord, job_id: str) -> bool:
        other = self._find(job_id)
        if other is None and (self.is_recovering or self._now - actor.created < UNKNOWN_ACTOR_SECONDS):
            return False
        if other is None or (other.ended and not (other.worker and actor.restarts)):
            raise _Unfit("the actor beside which it was to run has ended")
        if other.worker is None:
            if (limit := actor.request.placement_timeout) is not None and self._now - actor.created >= limit:
                raise _Unfit(f"the actor beside which it was to run has found no worker within {limit:g} s")
            return False
        actor.demand = _marked(actor.demand, mark("machine", machine := other.worker.machine))
        _check_fit(actor.demand, [worker for worker in self.workers.values() if worker.machine == machine])
        return True

    def _end(self, actor: ActorRecord, cause: Cause, *, graceful: bool) -> None:
        super()._end(actor, cause, graceful=graceful)
        self._turn_away_from(actor, cause)

    def _finish(self, actor: ActorRecord, cause: Cause, culprit: tuple[int, ...] | None = None) -> None:
        super()._finish(actor, cause, culprit)
        self._turn_away_from(actor, cause)

    def _turn_away_from(self, slot: ActorRecord, cause: Cause) -> None:
        """Those that are running in a slot are its worker's to end."""
        if slot.is_slot:
            for actor in [*self.waiting, *(gang.living[0] for gang in self.waiting.gangs if gang.living)]:
                if actor.request.slot_id != slot.job_id or actor.ended:
                    continue
                if actor.request.slot_choices:  # another may be left
                    self._hold(actor, self._now)
                else:
                    self._finish(actor, because(Code.NO_SITE, _describe_end(cause)))


def _check_fit(demand: Demand, workers: list[WorkerRecord]) -> None:
    if workers and not any(worker.capacity.could_hold(demand) for worker in workers):
        raise _Unfit(f"it needs {describe_demand(demand)}, which is more than that has; ask for less")


def _marked(demand: Demand, own: tuple[str, int]) -> Demand:
    kind = own[0].partition(" ")[0]
    return (*(each for each in demand if not each[0].startswith(kind)), own)


def _describe_end(cause: Cause | None) -> str:
    what = str(cause) if cause and cause.code is not Code.RELEASED else "has been released"
    return f"its slot {what}; reserve another"
