"""What an actor asks for and what a worker has left. Amounts are integers, so that sums are exact."""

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


def describe_demand(demand: Demand) -> str:
    amounts = [f"{amount / UNIT:g} {name}" for name, amount in demand if name not in INTERNAL]
    return ", ".join(amounts) or "no resources"


class Capacity:
    """One worker's books. A demand for less than one GPU shares a device; any other takes whole ones."""

    def __init__(
        self, cpus: float, gpus: Sequence[str], resources: Mapping[str, float], *, ration_cpus: bool
    ):
        self.total = dict(make_demand(cpus, len(gpus), resources))
        self.total |= {LEASED: to_units(cpus), EXTRA: _EXTRA_PER_CORE * to_units(cpus)}
        self.free = dict(self.total)
        self.free_by_gpu = dict.fromkeys(gpus, UNIT)
        self._unrationed = () if ration_cpus else (CPU,)

    def could_hold(self, demand: Demand) -> bool:
        return all(amount <= self.total.get(name, 0) for name, amount in self.binding(demand))

    def binding(self, demand: Demand) -> Demand:
        """Return what has to be free for ``demand``. A lease that is larger than the cores runs alone."""
        return tuple(
            (name, min(amount, self.total[name]) if name in INTERNAL else amount)
            for name, amount in demand
            if amount and name not in self._unrationed
        )

    def lacks(self, demand: Demand) -> set[str]:
        """Return the resources of which too little is free."""
        return {
            name
            for name, amount in self.binding(demand)
            if amount > self.free.get(name, 0) or (name == GPU and not self._pick_gpus(amount))
        }

    @property
    def is_crowded(self) -> bool:
        """Whether the actors alone ask for more CPUs than there are."""
        return self.free.get(CPU, 0) + self.total[LEASED] - self.free[LEASED] < 0

    def book(self, demand: Demand, gpus: tuple[str, ...] = ()) -> tuple[str, ...]:
        """Take ``demand``, which must fit, and return the GPUs that it got, unless it has them already."""
        if self.free_by_gpu and not gpus:
            gpus = self._pick_gpus(dict(demand).get(GPU, 0))
        self._adjust(demand, gpus, -1)
        return gpus

    def release(self, demand: Demand, gpus: Sequence[str]) -> None:
        self._adjust(demand, gpus, +1)

    def _adjust(self, demand: Demand, gpus: Sequence[str], sign: int) -> None:
        for name, amount in demand:
            self.free[name] = self.free.get(name, 0) + sign * amount
        for gpu in gpus:
            self.free_by_gpu[gpu] += sign * min(dict(demand)[GPU], UNIT)

    def _pick_gpus(self, amount: int) -> tuple[str, ...]:
        # Fullest first, so that fractions gather on few devices and leave the others whole.
        fitting = [gpu for gpu, free in self.free_by_gpu.items() if free >= min(amount, UNIT)]
        fitting.sort(key=self.free_by_gpu.__getitem__)
        count = -(-amount // UNIT)
        return tuple(fitting[:count]) if len(fitting) >= count else ()
