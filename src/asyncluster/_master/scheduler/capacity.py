"""What an actor asks for and what a worker has left. Amounts are integers, so that sums are exact."""

import copy
import functools
import math
from collections.abc import Mapping, Sequence

UNIT = 10_000  # one CPU, one GPU, or one of a custom resource
CPU, GPU = "CPU", "GPU"

# Leases book their CPUs under these names too, which no user can give.
LEASED = "cpu"  # which limits them to the cores, even where CPUs are not rationed
EXTRA = "Cpu"  # never lent, so that a map whose calls all wait does not start processes without end
INTERNAL = (LEASED, EXTRA)
_EXTRA_PER_CORE = 8

# What a slot holds becomes resources of its worker, named "CPU\0<slot id>" and so on. A *mark* is a resource
# that only one worker, machine or slot has, without limit, and its name begins with the same character.
_JOINT = "\0"
_PLENTY = 1 << 50

Demand = tuple[tuple[str, int], ...]  # sorted by resource; no zero amounts, but a lease always has `LEASED`


def to_units(amount: float) -> int:
    """Round down, so that three thirds fit into one, but never to nothing."""
    return max(1, math.floor(amount * UNIT + 1e-6)) if amount > 0 else 0


def make_demand(n_cpu: float, n_gpu: float, resources: Mapping[str, float]) -> Demand:
    return _make_demand(n_cpu, n_gpu, *resources.items())


@functools.lru_cache(maxsize=256)
def _make_demand(n_cpu: float, n_gpu: float, *resources: tuple[str, float]) -> Demand:
    amounts = dict(resources) | {CPU: n_cpu, GPU: n_gpu}
    return tuple(sorted((name, to_units(amount)) for name, amount in amounts.items() if amount > 0))


def for_lease(demand: Demand, *, is_extra: bool) -> Demand:
    cpus = dict(demand).get(CPU, 0)
    return (*demand, (LEASED, cpus), *([(EXTRA, cpus)] if is_extra and cpus else ()))


def mark(kind: str, name: str) -> tuple[str, int]:
    """Return the part of a demand that only that worker, machine or slot meets."""
    return f"{_JOINT}{kind} {name}", 1


def in_slot(demand: Demand, slot_id: str) -> Demand:
    """The slot has its CPUs already, so a lease in it takes none of the worker's cores."""
    amounts = ((name, 0) if name == LEASED else (name + _JOINT + slot_id, amount) for name, amount in demand)
    return (*amounts, mark("slot", slot_id))


def _offered_by(slot_id: str, demand: Demand) -> Demand:
    return in_slot((*demand, (EXTRA, _EXTRA_PER_CORE * dict(demand).get(CPU, 0))), slot_id)


def plain(name: str) -> str:
    """Return the name that users know a resource by, or nothing if they know none."""
    return "" if (base := name.partition(_JOINT)[0]) in INTERNAL else base


def describe_demand(demand: Demand) -> str:
    amounts = [f"{amount / UNIT:g} {plain(name)}" for name, amount in demand if plain(name)]
    marks = [name[1:] for name, _ in demand if name.startswith(_JOINT)]
    marks = [" in its slot" if each.startswith("slot") else f" on {each}" for each in marks]
    return (", ".join(amounts) or "no resources") + "".join(marks)


class Capacity:
    """One worker's books. A demand for less than one GPU shares a device; any other takes whole ones."""

    def __init__(
        self,
        cpus: float,
        gpus: Sequence[str],
        resources: Mapping[str, float],
        marks: Demand = (),
        *,
        ration_cpus: bool,
    ):
        self.total = dict(make_demand(cpus, len(gpus), resources))
        self.offered = set(self.total)  # the resources that users know
        self.total |= {LEASED: to_units(cpus), EXTRA: _EXTRA_PER_CORE * to_units(cpus)}
        self.total |= {name: _PLENTY for name, _ in marks}
        self.free = dict(self.total)
        self.devices = {GPU: dict.fromkeys(gpus, UNIT)}  # what is free of each, by the resource that it is in
        self.unrationed = () if ration_cpus else (CPU,)

    def copy(self, *, empty: bool = False) -> "Capacity":
        """Return books to try things out in; if ``empty``, as if nothing had been booked."""
        trial = copy.copy(self)
        trial.free = dict(self.total if empty else self.free)
        trial.devices = {
            name: dict.fromkeys(free, min(self.total.get(name, 0), UNIT)) if empty else dict(free)
            for name, free in self.devices.items()
        }
        return trial

    def rationed(self) -> "Capacity":
        """For a copy: have CPUs count."""
        self.unrationed = ()
        return self

    def open_slot(self, slot_id: str, demand: Demand, gpus: Sequence[str]) -> None:
        """Offer what a slot has booked to those that run in it."""
        *amounts, (own_mark, _) = _offered_by(slot_id, demand)
        for books in self.total, self.free:
            books.update([*amounts, (own_mark, _PLENTY)])
        self.devices[GPU + _JOINT + slot_id] = {gpu: min(dict(demand)[GPU], UNIT) for gpu in gpus}

    def close_slot(self, slot_id: str, demand: Demand) -> None:
        for name, _ in _offered_by(slot_id, demand):
            del self.total[name], self.free[name]
        del self.devices[GPU + _JOINT + slot_id]

    def could_hold(self, demand: Demand) -> bool:
        return all(amount <= self.total.get(name, 0) for name, amount in self.binding(demand))

    def binding(self, demand: Demand) -> Demand:
        """Return what has to be free for ``demand``. A lease that is larger than the cores runs alone."""
        return tuple(
            (name, min(amount, self.total[name]) if name in INTERNAL else amount)
            for name, amount in demand
            if amount and name not in self.unrationed
        )

    def lacks(self, demand: Demand) -> set[str]:
        """Return the resources of which too little is free."""
        return {
            name
            for name, amount in self.binding(demand)
            if amount > self.free.get(name, 0) or (name in self.devices and not self._pick_gpus(name, amount))
        }

    @property
    def is_crowded(self) -> bool:
        """Whether the actors alone ask for more CPUs than there are."""
        return self.free.get(CPU, 0) + self.total[LEASED] - self.free[LEASED] < 0

    def book(self, demand: Demand, gpus: tuple[str, ...] = ()) -> tuple[str, ...]:
        """Take ``demand``, which must fit, and return the GPUs that it got, unless it has them already."""
        for name, amount in demand:
            if name in self.devices and not gpus:
                gpus = self._pick_gpus(name, amount)
        self._adjust(demand, gpus, -1)
        return gpus

    def release(self, demand: Demand, gpus: Sequence[str]) -> None:
        self._adjust(demand, gpus, +1)

    def _adjust(self, demand: Demand, gpus: Sequence[str], sign: int) -> None:
        for name, amount in demand:
            if name in self.free or _JOINT not in name:  # else its slot has gone first
                self.free[name] = self.free.get(name, 0) + sign * amount
            for gpu in gpus if name in self.devices else ():
                self.devices[name][gpu] += sign * min(amount, UNIT)

    def _pick_gpus(self, name: str, amount: int) -> tuple[str, ...]:
        # Fullest first, so that fractions gather on few devices and leave the others whole.
        devices = self.devices[name]
        fitting = sorted(
            (gpu for gpu, free in devices.items() if free >= min(amount, UNIT)), key=devices.__getitem__
        )
        count = -(-amount // UNIT)
        return tuple(fitting[:count]) if len(fitting) >= count else ()
