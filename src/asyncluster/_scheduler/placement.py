"""Which waiting actor goes to which worker, and why one cannot.

Actors are placed oldest first. One that does not fit claims what it lacks on the worker that is
closest to holding it, and no younger actor may take those resources there. So a large actor is not
starved by small ones, while one that waits for a GPU does not hold up those that need none.
"""

import heapq
from collections import Counter, OrderedDict
from collections.abc import Collection, Iterator

from asyncluster._scheduler.capacity import CPU, UNIT, Demand, describe_demand
from asyncluster._scheduler.records import ActorRecord, WorkerRecord

_MAX_LISTED = 5


class Waiting:
    """The actors without a worker, in one queue per demand: if its first does not fit, none does."""

    def __init__(self) -> None:
        self._queues: dict[Demand, OrderedDict[ActorRecord, None]] = {}

    def __iter__(self) -> Iterator[ActorRecord]:
        return iter([actor for queue in self._queues.values() for actor in queue])

    def add(self, actor: ActorRecord) -> None:
        self._queues.setdefault(actor.demand, OrderedDict())[actor] = None

    def remove(self, actor: ActorRecord) -> None:
        del self._queues[actor.demand][actor]
        if not self._queues[actor.demand]:
            del self._queues[actor.demand]

    def place(self, workers: Collection[WorkerRecord]) -> Iterator[tuple[ActorRecord, WorkerRecord]]:
        """Book each actor that can be placed now on a worker, and yield the two."""
        claimed: dict[WorkerRecord, set[str]] = {}
        firsts = sorted((self._first(demand).serial, demand) for demand in self._queues)
        while firsts:
            demand = heapq.heappop(firsts)[1]
            names = {name for name, _ in demand}
            able = [worker for worker in workers if not worker.leaving and worker.capacity.could_hold(demand)]
            fitting = [
                worker
                for worker in able
                if not worker.capacity.lacks(demand) and names.isdisjoint(claimed.get(worker, ()))
            ]
            if fitting:
                actor, worker = self._first(demand), min(fitting, key=lambda w: _preference(w, names))
                self.remove(actor)
                actor.worker, actor.gpus = worker, worker.capacity.book(demand)
                worker.actors[actor.job_id] = actor
                yield actor, worker
                if demand in self._queues:
                    heapq.heappush(firsts, (self._first(demand).serial, demand))
            elif able:
                closest = min(able, key=lambda w: _shortfall(w, demand))
                claimed.setdefault(closest, set()).update(closest.capacity.lacks(demand))

    def _first(self, demand: Demand) -> ActorRecord:
        return next(iter(self._queues[demand]))


def _preference(worker: WorkerRecord, needed: set[str]) -> tuple[int, int, int]:
    """Spare the workers that have something special, and otherwise spread the load."""
    unused = worker.capacity.total.keys() - needed - {CPU}
    return len(unused), -worker.capacity.free.get(CPU, 0), len(worker.actors)


def _shortfall(worker: WorkerRecord, demand: Demand) -> float:
    return sum(max(0, amount - worker.capacity.free.get(name, 0)) / amount for name, amount in demand)


def explain(demand: Demand, workers: Collection[WorkerRecord]) -> str:
    """Say what stands between ``demand`` and a worker."""
    needs = f"it needs {describe_demand(demand)}"
    if not workers:
        return f"{needs}, and no worker has joined; start one with `asyncluster worker`"
    able = [worker for worker in workers if worker.capacity.could_hold(demand)]
    if not able:
        most = {name: max(worker.capacity.total.get(name, 0) for worker in workers) for name, _ in demand}
        offers = ", ".join(f"{amount / UNIT:g} {name}" for name, amount in most.items())
        return (
            f"{needs}, and no worker has that (the most on any one: {offers}); ask for less or add a worker"
        )
    lacking = {worker: worker.capacity.lacks(demand) for worker in able}
    if not all(lacking.values()):
        return f"{needs}, and an earlier actor is waiting for the same resources"
    holders = Counter(
        (actor.request.ref.class_name, actor.creator.info.pid, actor.creator.info.hostname)
        for worker, names in lacking.items()
        for actor in worker.actors.values()
        if any(name in names for name, _ in actor.demand)
    )
    listed = [
        f"{n} x {cls} (of pid {pid} on {host})" for (cls, pid, host), n in holders.most_common(_MAX_LISTED)
    ]
    others = " and others" if len(holders) > _MAX_LISTED else ""
    return f"{needs}, held by {', '.join(listed)}{others}; stop some actors, ask for less or add a worker"
