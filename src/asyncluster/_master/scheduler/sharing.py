"""Which leases are asked back, for the actors and other leases that are waiting.

An actor may have any lease's place. Clients share evenly, and one that has nothing gets a turn. Within one
client's work the same holds between pools, but a function never waits for the one that called it.
"""

import math
from collections import Counter
from collections.abc import Collection, Iterable

from asyncluster._master.scheduler.capacity import Demand
from asyncluster._master.scheduler.records import ActorRecord, Share, WorkerRecord

_MAX_WAITING_POOLS = 32  # that are looked at, for each demand

Reclaimed = dict[Share, tuple[int, set[ActorRecord]]]  # how many are wanted, and of which


def reclaim(queues: Iterable[Collection[ActorRecord]], workers: Iterable[WorkerRecord]) -> Reclaimed:
    """``queues`` has those who cannot be placed, by demand."""
    hosts = [worker for worker in workers if worker.leases and worker.is_open]
    reclaimed: Reclaimed = {}
    for queue in queues if hosts else ():
        demand = next(iter(queue)).demand
        able = [worker for worker in hosts if worker.capacity.could_hold(demand)]
        if any(not shortfall(worker, demand, _leaving(worker)) for worker in able):
            continue  # there will be room in a moment, and then this is asked again
        for waiter, waiting in _one_for_each_pool(queue):
            for lease, needed in _candidates(waiter, able):
                assert lease.share
                count, leases = reclaimed.get(lease.share, (0, set()))
                leases.add(lease)
                reclaimed[lease.share] = max(count, needed * min(waiting, _due(waiter, lease.share))), leases
    return reclaimed


def kept_idle(workers: Iterable[WorkerRecord]) -> Reclaimed:
    """Return the pools that keep idle leases for long, and so need to hear that anybody at all is waiting."""
    shares = {
        lease.share
        for worker in workers
        for lease in worker.leases
        if (terms := lease.request.spec.lease) and terms.is_kept_idle
    }
    return {share: (0, set(share.held)) for share in shares if share and share.held}


def shortfall(worker: WorkerRecord, demand: Demand, without: Iterable[ActorRecord] = ()) -> dict[str, int]:
    """Return what the worker would lack for ``demand`` if those leases were gone."""
    short = {
        name: amount - worker.capacity.free.get(name, 0) for name, amount in worker.capacity.binding(demand)
    }
    for lease in without:
        for name, amount in lease.booked:
            short[name] = short.get(name, 0) - amount
    return {name: amount for name, amount in short.items() if amount > 0}


def _leaving(worker: WorkerRecord) -> list[ActorRecord]:
    return [lease for lease in worker.leases if (lease.is_retired or lease.is_final) and not lease.is_lending]


def _one_for_each_pool(queue: Collection[ActorRecord]) -> list[tuple[ActorRecord, int]]:
    """Return a waiter, and for how many it stands."""
    if (first := next(iter(queue))).share is None:
        return [(first, len(queue))]
    counts = Counter(each.share for each in queue)
    waiters = sorted({each.share: each for each in queue}.values(), key=lambda each: each.rank)
    return [(each, counts[each.share]) for each in waiters[:_MAX_WAITING_POOLS]]


def _due(waiter: ActorRecord, holder: Share) -> int:
    """Return how many of the holder's leases the waiter's kind may have."""
    if (share := waiter.share) is None:
        return len(holder.held)
    if share.root is not holder.root:
        ours, theirs = len(share.root.running), len(holder.root.running)
    elif share is holder or share.depth < holder.depth:
        return 0
    else:
        ours, theirs = len(share.held), len(holder.held) if share.depth == holder.depth else 0
    return max((theirs - ours) // 2, not ours)


def _candidates(waiter: ActorRecord, workers: Iterable[WorkerRecord]) -> list[tuple[ActorRecord, int]]:
    """Return the leases that are in its way, each with how many of its like would have to go."""
    found: list[list[tuple[ActorRecord, int]]] = []
    for worker in workers:
        leaving = _leaving(worker)
        short = shortfall(worker, waiter.demand, leaving)
        leases = [
            (lease, max(math.ceil(short[name] / amount) for name, amount in useful))
            for lease in worker.leases
            if lease.share and lease in lease.share.held and _due(waiter, lease.share)
            if (useful := [(name, amount) for name, amount in lease.booked if amount and name in short])
        ]
        if leases and not shortfall(worker, waiter.demand, [*leaving, *(lease for lease, _ in leases)]):
            found.append(leases)
    # Room that takes several leases has to be made on one worker, which `placement` then keeps for it.
    single = [each for leases in found for each in leases if each[1] == 1]
    return single or min(found, key=lambda leases: max(needed for _, needed in leases), default=[])
