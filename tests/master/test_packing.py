from types import SimpleNamespace

import pytest

from asyncluster._master.scheduler.capacity import Capacity, make_demand
from asyncluster._master.scheduler.packing import plan


class Worker(SimpleNamespace):
    __hash__ = object.__hash__


def machines_for(needs, placement, workers, ration_cpus=True):
    """Needs are CPUs and GPUs, and workers a machine's name with those."""
    records = [
        Worker(
            machine=name, capacity=Capacity(cpus, list(map(str, range(gpus))), {}, ration_cpus=ration_cpus)
        )
        for name, cpus, gpus in workers
    ]
    found = plan([make_demand(*need, {}) for need in needs], placement, records, lambda w: w.capacity.copy())
    assert all(worker.capacity.free == worker.capacity.total for worker in records)
    return found and "".join(found[index].machine for index in range(len(needs)))


THREE = [("a", 2, 0), ("b", 3, 0), ("c", 1, 0), ("c", 3, 0)]


@pytest.mark.parametrize(
    ("count", "placement", "expected"),
    [
        (4, "pack", "cccc"),
        (7, "pack", "bbbcccc"),
        (10, "pack", None),
        (4, "one_machine", "cccc"),
        (5, "one_machine", None),
        (6, "spread", "aabbcc"),
        (9, "spread", "aabbbcccc"),
        (3, "one_per_machine", "abc"),
        (4, "one_per_machine", None),
    ],
)
def test_each_placement(count, placement, expected):
    found = machines_for([(1, 0)] * count, placement, THREE)
    assert (found and "".join(sorted(found))) == expected


def test_machines_with_gpus_are_spared_and_large_members_go_first():
    assert machines_for([(1, 0)] * 2, "pack", [("g", 8, 1), ("a", 2, 0)]) == "aa"
    assert sorted(machines_for([(1, 0), (1, 0), (3, 0), (3, 0)], "pack", [("a", 4, 0), ("b", 4, 0)])) == [
        *"aabb"
    ]
    assert machines_for([(1, 0.6)] * 3, "pack", [("a", 4, 2)]) is None


@pytest.mark.parametrize(("count", "expected"), [(2, "aa"), (3, "aab"), (6, "aaabbb")])
def test_cpus_that_are_not_rationed_are_shared_last_and_evenly(count, expected):
    assert sorted(machines_for([(1, 0)] * count, "pack", [("a", 2, 0), ("b", 2, 0)], False)) == [*expected]


def test_one_for_each_machine_moves_an_earlier_member_on():
    assert machines_for([(1, 1), (4, 0)], "one_per_machine", [("a", 4, 1), ("b", 1, 1)]) == "ba"
