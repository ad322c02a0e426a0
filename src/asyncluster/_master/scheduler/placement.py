"""Which waiting actor goes to which worker, and why one cannot.

Actors are placed oldest first, and those that restart before all others. One that does not fit claims
what it lacks on the worker that is closest to holding it, and no later actor may take those resources
there. So a large actor is not starved by small ones, while one that waits for a GPU does not hold up
those that need none.

Leases come after all actors, in the order of `ActorRecord.rank`. An actor's claim keeps them out only
where `sharing` can make room for it.

A gang takes its turn among the actors, and is placed whole or not at all. It claims nothing from actors,
as its members might need others to be placed; but while it restarts, its workers and any that join are
kept for a while.
"""

import heapq
import itertools
from collections import Counter, OrderedDict
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence

from asyncluster._master.scheduler import packing, sharing
from asyncluster._master.scheduler.capacity import CPU, UNIT, Capacity, Demand, describe_demand, plain
from asyncluster._master.scheduler.records import ActorRecord, Gang, Versions, WorkerRecord

_MAX_LISTED = 5
_SPARE_RANKINGS = 16  # kept for demands that nobody is waiting with

_Claims = dict[WorkerRecord, set[str]]  # the resources that are kept on each worker


class Waiting:
    """The actors without a worker, in one queue per demand: if its first does not fit, none does."""

    def __init__(self, workers: Mapping[int, WorkerRecord]) -> None:
        self._workers = workers
        self._queues: dict[Demand, OrderedDict[ActorRecord, None]] = {}
        self._rankings: OrderedDict[tuple[Demand, Versions], _Ranking] = OrderedDict()  # least recent first
        self.gangs: dict[Gang, list[ActorRecord]] = {}  # with the leases that are in their way
        self.kept: dict[Gang, set[WorkerRecord]] = {}  # for those that are restarting
        self.has_news = False  # since `place` last ran

    def __iter__(self) -> Iterator[ActorRecord]:
        return iter([actor for queue in self._queues.values() for actor in queue])

    def reclaim(self) -> sharing.Reclaimed:
        reclaimed = sharing.reclaim(self._queues.values(), self._workers.values()) if self._queues else {}
        for lease in itertools.chain.from_iterable(self.gangs.values()):
            if lease.share and lease in lease.share.held:
                leases = reclaimed.get(lease.share, (0, set()))[1] | {lease}
                reclaimed[lease.share] = len(leases), leases
        if self._queues or self.gangs:
            return sharing.kept_idle(self._workers.values()) | reclaimed
        return reclaimed

    def add(self, actor: ActorRecord) -> None:
        queue = self._queues.setdefault(actor.demand, OrderedDict())
        if actor.share:
            queue[actor], self.has_news = None, True
            return
        if actor.restarts:
            queue[actor] = None
            queue.move_to_end(actor, last=False)
        else:  # it may have been held back, and goes before those that came meanwhile
            younger = list(itertools.takewhile(lambda each: each.rank > actor.rank, reversed(queue)))
            queue[actor] = None
            for each in reversed(younger):
                queue.move_to_end(each)
        self.has_news |= self._first(actor.demand) is actor

    def remove(self, actor: ActorRecord) -> None:
        self.has_news = True
        del self._queues[actor.demand][actor]
        if not self._queues[actor.demand]:
            del self._queues[actor.demand]

    def welcome(self, worker: WorkerRecord) -> None:
        for workers in self.kept.values():  # it may be the replacement for one that the gang has lost
            workers.add(worker)
        self.reconsider(worker)

    def reconsider(self, worker: WorkerRecord) -> None:
        """The worker has come, gone, opened, closed or gained room."""
        self.has_news = True
        for ranking in self._rankings.values():
            ranking.changed.add(worker)
            if len(ranking.changed) > 2 * len(self._workers):  # it is not in use, and would keep lost workers
                ranking.reset()

    def place(self) -> Iterator[list[ActorRecord]]:
        """Book each actor or gang that can be placed now, and yield it."""
        kept_before = len(self.kept)
        from_actors: _Claims = {}
        for gang, workers in self.kept.items():
            for each in workers:
                from_actors.setdefault(each, set()).update(dict(each.capacity.binding(gang.living[0].demand)))
        from_leases = {worker: set(names) for worker, names in from_actors.items()}
        blocked: list[Demand] = []  # whose claims are worked out only if a younger actor could go first
        firsts: list[tuple[tuple[int, ...], Demand | Gang]] = [
            *((self._first(demand).rank, demand) for demand in self._queues),
            *((gang.living[0].rank, gang) for gang in self.gangs),
        ]
        heapq.heapify(firsts)
        while firsts:
            if isinstance(demand := heapq.heappop(firsts)[1], Gang):
                while blocked:
                    self._claim(blocked.pop(), from_actors, from_leases)
                if members := self._place_gang(demand, from_actors, from_leases):
                    yield members
                continue
            ranking, actor = self._ranking(demand), self._first(demand)
            claimed = from_leases if actor.share else from_actors
            worker = ranking.best(claimed)
            if worker and blocked:
                while blocked:
                    self._claim(blocked.pop(), from_actors, from_leases)
                worker = ranking.best(claimed)
            if worker is None:
                blocked.append(demand)
                continue
            self.remove(actor)
            actor.settle_on(worker)
            yield [actor]
            if demand in self._queues:
                heapq.heappush(firsts, (self._first(demand).rank, demand))
        self.has_news = kept_before != len(self.kept)  # what was kept for a gang is free for others now

    def _place_gang(self, gang: Gang, from_actors: _Claims, from_leases: _Claims) -> list[ActorRecord]:
        members, demands, placement = gang.living, gang.demands, gang.terms.placement
        names = {name for demand in demands for name, _ in demand}
        workers = [
            worker
            for worker in self._workers.values()
            if worker.is_open and (members[0].restarts or names.isdisjoint(from_actors.get(worker, ())))
        ]
        matching = [worker for worker in workers if not worker.differences(members[0].request.spec.imported)]
        choices = [matching, workers] if 0 < len(matching) < len(workers) else [workers]
        plans = (packing.plan(demands, placement, each, lambda w: w.capacity.copy()) for each in choices)
        if plan := next(filter(None, plans), None):
            del self.gangs[gang]
            if not gang.is_reservation:  # its members are all alike, and neighbours get consecutive ranks
                machines = list(dict.fromkeys(worker.machine for worker in plan.values()))
                plan = dict(enumerate(sorted(plan.values(), key=lambda each: machines.index(each.machine))))
            for index, worker in plan.items():
                members[index].settle_on(worker)
            return members
        has_leases = any(worker.leases for worker in workers)
        plan = packing.plan(demands, placement, workers, _without_leases) if has_leases else None
        self.gangs[gang] = []
        for worker, lacking in _lacking(plan or {}, demands).items():
            from_leases.setdefault(worker, set()).update(lacking)
            self.gangs[gang] += [
                lease for lease in worker.leases if not lacking.isdisjoint(dict(lease.booked))
            ]
        return []

    def _first(self, demand: Demand) -> ActorRecord:
        first = next(iter(self._queues[demand]))
        return min(self._queues[demand], key=lambda each: each.rank) if first.share else first

    def _ranking(self, demand: Demand) -> "_Ranking":
        """For the first that waits with this demand."""
        if (key := (demand, self._first(demand).request.spec.imported)) not in self._rankings:
            self._rankings[key] = _Ranking(*key, self._workers)
        self._rankings.move_to_end(key)
        if len(self._rankings) > _SPARE_RANKINGS + len(self._queues):
            self._rankings.popitem(last=False)
        return self._rankings[key]

    def _claim(self, demand: Demand, from_actors: _Claims, from_leases: _Claims) -> None:
        def distance(worker: WorkerRecord) -> tuple[bool, float, int]:
            return (
                bool(sharing.shortfall(worker, demand, worker.leases)),
                _shortfall(worker, demand),
                worker.peer,
            )

        if able := [worker for worker in self._ranking(demand).able if worker.is_open]:
            closest = min(able, key=distance)
            for claimed in (from_actors,) if distance(closest)[0] else (from_actors, from_leases):
                claimed.setdefault(closest, set()).update(closest.capacity.lacks(demand))


def _lacking(plan: packing.Plan, demands: Sequence[Demand]) -> _Claims:
    books = {worker: worker.capacity.copy() for worker in set(plan.values())}
    lacking: _Claims = {}
    for index, worker in plan.items():
        lacking.setdefault(worker, set()).update(books[worker].lacks(demands[index]))
        books[worker].book(demands[index])
    return lacking


def _without_leases(worker: WorkerRecord) -> Capacity:
    books = worker.capacity.copy()
    for lease in worker.leases:
        books.release(lease.booked, lease.gpus)
    return books


class _Ranking:
    """The workers that have room for one demand, in a heap, so that placing does not look at them all.

    An entry may flatter a worker that has since been booked, and is corrected when it comes to the top.
    """

    def __init__(self, demand: Demand, imported: Versions, workers: Mapping[int, WorkerRecord]) -> None:
        self._imported = imported
        self._demand, self._names, self._workers = demand, {name for name, _ in demand}, workers
        self.reset()

    def reset(self) -> None:
        self.changed = set(self._workers.values())
        self.able: set[WorkerRecord] = set()  # to hold the demand when empty
        self._heap: list[tuple[int, ...]] = []

    def best(self, claimed: Mapping[WorkerRecord, set[str]]) -> WorkerRecord | None:
        if len(self._heap) > 4 * len(self._workers):
            self.reset()
        while self.changed:
            self._enter(self.changed.pop())
        heap, passed_over = self._heap, []
        try:
            while heap:
                worker = self._workers.get(heap[0][-1])
                if worker is None or not self._has_room(worker):
                    heapq.heappop(heap)
                elif heap[0] != (entry := self._entry(worker)):
                    heapq.heapreplace(heap, entry)
                elif not self._names.isdisjoint(claimed.get(worker, ())):
                    passed_over.append(heapq.heappop(heap))
                else:
                    return worker
            return None
        finally:
            for entry in passed_over:
                heapq.heappush(heap, entry)

    def _enter(self, worker: WorkerRecord) -> None:
        if worker.leaving or not worker.capacity.could_hold(self._demand):
            self.able.discard(worker)
            return
        self.able.add(worker)
        if self._has_room(worker):
            heapq.heappush(self._heap, self._entry(worker))

    def _has_room(self, worker: WorkerRecord) -> bool:
        return worker.is_open and not worker.capacity.lacks(self._demand)

    def _entry(self, worker: WorkerRecord) -> tuple[int, ...]:
        """Match the creator's packages, spare workers that have something special, and spread the load."""
        unused = worker.capacity.offered - self._names - {CPU}
        differences = len(worker.differences(self._imported))
        return differences, len(unused), -worker.capacity.free.get(CPU, 0), len(worker.actors), worker.peer


def _shortfall(worker: WorkerRecord, demand: Demand) -> float:
    free = worker.capacity.free
    return sum(max(0, amount - free.get(name, 0)) / amount for name, amount in demand if amount)


def explain(demand: Demand, workers: Collection[WorkerRecord]) -> str:
    """Say what stands between ``demand`` and a worker."""
    needs = f"it needs {describe_demand(demand)}"
    if not workers:
        return f"{needs}, and no worker has joined; start one with `asyncluster worker`"
    able = [worker for worker in workers if worker.capacity.could_hold(demand)]
    if not able:
        most = {name: max(worker.capacity.total.get(name, 0) for worker in workers) for name, _ in demand}
        offers = ", ".join(f"{amount / UNIT:g} {plain(name)}" for name, amount in most.items() if plain(name))
        return (
            f"{needs}, and no worker has that (the most on any one: {offers}); ask for less or add a worker"
        )
    if all(worker.unfit for worker in able):
        return f"it {able[0].unfit}"
    lacking = {worker: worker.capacity.lacks(demand) for worker in able if not worker.unfit}
    if not all(lacking.values()):
        return f"{needs}, and an earlier actor is waiting for the same resources"
    return f"{needs}, {_describe_holders(lacking)}"


def explain_gang(gang: Gang, workers: Collection[WorkerRecord]) -> str:
    demands, placement = gang.demands, gang.terms.placement
    counts = Counter(demands).most_common(_MAX_LISTED)
    needs = f"it needs {' and '.join(f'{n} x ({describe_demand(demand)})' for demand, n in counts)}"
    needs += "" if placement in ("pack", "spread") else f", with placement={placement!r}"
    if not workers:
        return f"{needs}, and no worker has joined; start one with `asyncluster worker`"
    names = {name for demand in demands for name, _ in demand}
    if could_hold(gang, workers):
        return f"{needs}, {_describe_holders(dict.fromkeys(workers, names))}"
    totals = [
        (name, sum(w.capacity.total.get(name, 0) for w in workers)) for name in sorted(names) if plain(name)
    ]
    machines = len({worker.machine for worker in workers})
    return (
        f"{needs}, which the cluster could not hold even if it were empty: it has "
        f"{describe_demand(tuple(totals))} on {machines} machine{'s' * (machines > 1)}; "
        "ask for less or add a worker"
    )


def could_hold(gang: Gang, workers: Iterable[WorkerRecord]) -> bool:
    return bool(
        packing.plan(gang.demands, gang.terms.placement, workers, lambda w: w.capacity.copy(empty=True))
    )


def _describe_holders(lacking: Mapping[WorkerRecord, Collection[str]]) -> str:
    holders = Counter(
        (actor.request.ref.class_name, actor.creator.info.pid, actor.creator.info.hostname)
        for worker, names in lacking.items()
        for actor in worker.actors.values()
        if any(name in names for name, _ in actor.booked)
    )
    listed = [
        f"{n} x {cls} (of pid {pid} on {host})" for (cls, pid, host), n in holders.most_common(_MAX_LISTED)
    ]
    others = " and others" if len(holders) > _MAX_LISTED else ""
    if not listed:
        return "and no worker takes actors just now"
    advice = "release a reservation" if holders.most_common(1)[0][0][0] == "Slot" else "stop some actors"
    is_in_slot = any(plain(name) not in ("", name) for names in lacking.values() for name in names)
    more = "reserve more" if is_in_slot else "add a worker"
    return f"held by {', '.join(listed)}{others}; {advice}, ask for less or {more}"
