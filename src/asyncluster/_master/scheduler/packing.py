"""Finding workers for all the members of a gang or a reservation at once.

Large members go first, each to the first place that has room. With members of very different shapes, that
can miss a way that exists.
"""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Sequence

from asyncluster._master.scheduler.capacity import CPU, GPU, Capacity, Demand, plain
from asyncluster._master.scheduler.records import WorkerRecord

Plan = dict[int, WorkerRecord]  # by position among the demands, in the order in which to book
Books = Callable[[WorkerRecord], Capacity]  # gives a copy to try things out in

_Machine = dict[WorkerRecord, Capacity]


def plan(
    demands: Sequence[Demand], placement: str, workers: Iterable[WorkerRecord], books: Books
) -> Plan | None:
    """Where CPUs are not rationed, members share them only if they have to, and then evenly."""
    names = {name for demand in demands for name, _ in demand}
    # As for single actors: spare the workers that have something special, and then take the emptiest.
    ranked = sorted(
        workers, key=lambda w: (len(w.capacity.offered - names - {CPU}), -w.capacity.free.get(CPU, 0))
    )
    largest_first = dict(sorted(enumerate(demands), key=lambda item: _size(item[1]), reverse=True))

    def attempt(way: str, books: Books) -> Plan | None:
        by_machine: dict[str, _Machine] = defaultdict(dict)
        for worker in ranked:
            by_machine[worker.machine][worker] = books(worker)
        found = _WAYS[way](largest_first, list(by_machine.values()))
        return found if len(found) == len(demands) else None

    found = attempt(placement, lambda worker: books(worker).rationed())
    if found or not any(worker.capacity.unrationed for worker in ranked):
        return found
    return (placement == "pack" and attempt("spread", books)) or attempt(placement, books)


def _size(demand: Demand) -> tuple[int, ...]:
    amounts = Counter({plain(name): amount for name, amount in demand})
    return amounts.pop(GPU, 0), amounts.total() - amounts[CPU], amounts[CPU]


def _room_for(demand: Demand, machine: _Machine) -> WorkerRecord | None:
    return next((worker for worker, books in machine.items() if not books.lacks(demand)), None)


def _fill(demands: dict[int, Demand], machine: _Machine) -> Plan:
    """Return as many as the machine would take. Its books are left as they are."""
    trial = {worker: books.copy() for worker, books in machine.items()}
    found: Plan = {}
    refused: set[Demand] = set()
    for index, demand in demands.items():
        if demand not in refused and (worker := _room_for(demand, trial)):
            trial[worker].book(demand)
            found[index] = worker
        else:
            refused.add(demand)
    return found


def _on_one_machine(demands: dict[int, Demand], machines: list[_Machine]) -> Plan:
    return next((found for each in machines if len(found := _fill(demands, each)) == len(demands)), {})


def _pack(demands: dict[int, Demand], machines: list[_Machine]) -> Plan:
    found = _on_one_machine(demands, machines)
    for machine in [] if found else sorted(machines, key=lambda each: -len(_fill(demands, each))):
        found |= _fill({index: each for index, each in demands.items() if index not in found}, machine)
    return found


def _spread(demands: dict[int, Demand], machines: list[_Machine]) -> Plan:
    found: Plan = {}
    counts = [0] * len(machines)
    for index, demand in demands.items():
        for number in sorted(range(len(machines)), key=counts.__getitem__):
            if worker := _room_for(demand, machines[number]):
                machines[number][worker].book(demand)
                found[index] = worker
                counts[number] += 1
                break
        else:
            break
    return found


def _one_per_machine(demands: dict[int, Demand], machines: list[_Machine]) -> Plan:
    """A member that finds all its machines taken has an earlier one, of another shape, move on."""
    able = {
        demand: {n: worker for n, each in enumerate(machines) if (worker := _room_for(demand, each))}
        for demand in set(demands.values())
    }
    taken: dict[int, int] = {}  # members, by machine

    def settle(index: int, tried: set[Demand]) -> bool:
        tried.add(demand := demands[index])
        number = next((n for n in able[demand] if n not in taken), None)
        if number is None:
            number = next(
                (n for n in able[demand] if demands[taken[n]] not in tried and settle(taken[n], tried)), None
            )
        if number is not None:
            taken[number] = index
        return number is not None

    if not all(settle(index, set()) for index in demands):
        return {}
    return {index: able[demands[index]][number] for number, index in taken.items()}


_WAYS = {
    "pack": _pack,
    "spread": _spread,
    "one_machine": _on_one_machine,
    "one_per_machine": _one_per_machine,
}
