"""Placement groups, which are reservations that are waited for in the background."""

import asyncio
import concurrent.futures
import functools
import os
import secrets
import threading
import weakref
from collections.abc import Mapping, Sequence
from typing import Any

import asyncluster
from asyncluster import Ref, Slot, sync
from asyncluster.compat.ray import _job, _nodes
from asyncluster.compat.ray._importing import describe_gap
from asyncluster.compat.ray._refs import ObjectRef, has_failed

Demand = Mapping[str, float]  # under Ray's names

_PLACEMENTS = {
    "PACK": "pack",
    "SPREAD": "spread",
    "STRICT_PACK": "one_machine",
    "STRICT_SPREAD": "one_per_machine",
}


class Id(str):
    """Ray's ids are objects that give their text."""

    def hex(self) -> str:
        return str(self)


def as_need(demand: Demand) -> dict[str, Any]:
    others = {name: amount for name, amount in demand.items() if name not in ("CPU", "GPU", "memory")}
    return {"n_cpu": demand.get("CPU", 0), "n_gpu": demand.get("GPU", 0), "resources": others}


class PlacementGroup:
    """``slots`` is a ref to the list of them, which any process can wait for."""

    def __init__(
        self, group_id: str, bundles: Sequence[Demand], strategy: str, name: str, slots: Ref
    ) -> None:
        self.id, self.bundle_specs = Id(group_id), [dict(bundle) for bundle in bundles]
        self._strategy, self._name, self._slots = strategy, name, slots

    def __repr__(self) -> str:
        return f"PlacementGroup({self.id})"

    def __eq__(self, other: object) -> bool:
        return self.id == other.id if isinstance(other, PlacementGroup) else NotImplemented

    def __hash__(self) -> int:
        return hash(self.id)

    @property
    def bundle_count(self) -> int:
        return len(self.bundle_specs)

    @property
    def is_empty(self) -> bool:
        return False

    def ready(self) -> ObjectRef:
        """Return a ref that gives the group once it is reserved."""
        outcome: concurrent.futures.Future[object] = concurrent.futures.Future()

        def finish(slots: Ref) -> None:
            if outcome.set_running_or_notify_cancel():
                outcome.set_result(slots if slots.has_failed else self)

        self._slots.add_done_callback(finish)
        return ObjectRef(asyncluster.as_ref(outcome))

    def wait(self, timeout_seconds: float = 30) -> bool:
        try:
            return not has_failed(self._slots, timeout_seconds)
        except TimeoutError:
            return False

    def slots(self) -> list[Slot]:
        """Wait until it is reserved, and return the native slots."""
        return list(ObjectRef(self._slots).result())


_made: "weakref.WeakKeyDictionary[_job.Job, dict[str, PlacementGroup]]" = weakref.WeakKeyDictionary()
_removed: set[str] = set()


def _own_groups() -> dict[str, PlacementGroup]:
    return _made.setdefault(_job.current(), {})


def _named(name: str) -> PlacementGroup | None:
    living = (each for each in list(_own_groups().values()) if each.id not in _removed)
    return next((each for each in living if name and each._name == name), None)


@functools.cache
def _background_loop(pid: int) -> asyncio.AbstractEventLoop:
    loop = asyncio.new_event_loop()
    threading.Thread(target=loop.run_forever, name="ray-placement-groups", daemon=True).start()
    return loop


def placement_group(
    bundles: Sequence[Demand],
    strategy: str | None = None,
    name: str = "",
    lifetime: str | None = None,
    **others: Any,
) -> PlacementGroup:
    """Begin to reserve the bundles, and return at once."""
    for option, value in {"lifetime": lifetime, **others}.items():
        if value and not option.startswith("_"):
            raise NotImplementedError(describe_gap(f"placement_group({option}=)"))
    if (strategy := strategy or "PACK") not in _PLACEMENTS:
        raise ValueError(f"strategy must be one of {', '.join(_PLACEMENTS)}, not {strategy!r}")
    if not (
        isinstance(bundles, list)
        and bundles
        and all(isinstance(b, dict) and any(b.values()) for b in bundles)
    ):
        raise ValueError(
            f"bundles is a list of dicts that each ask for something, as [{{'CPU': 1}}]; not {bundles!r:.200}"
        )
    if _named(name):
        raise ValueError(f"a placement group is named {name!r} already; remove it, or choose another name")
    if any(key.startswith(_nodes.NODE) for bundle in bundles for key in bundle) and len(_nodes.workers()) > 1:
        raise NotImplementedError(describe_gap("a bundle that names a node"))
    amounts = [{key: float(amount) for key, amount in bundle.items()} for bundle in bundles]
    needs = [as_need({key: each[key] for key in each if not key.startswith(_nodes.NODE)}) for each in amounts]

    async def reserve() -> list[Slot]:
        return list(await asyncluster.reserve(needs, placement=_PLACEMENTS[strategy], timeout=None))

    slots = asyncluster.as_ref(asyncio.run_coroutine_threadsafe(reserve(), _background_loop(os.getpid())))
    group = PlacementGroup(secrets.token_hex(16), amounts, strategy, name, slots)
    _own_groups()[group.id] = group
    return group


def remove_placement_group(placement_group: PlacementGroup) -> None:
    """Give it up, which ends what runs in it."""
    _removed.add(placement_group.id)
    placement_group._slots.cancel()
    if not has_failed(placement_group._slots):
        sync.Slots(placement_group.slots()).release()


def get_placement_group(placement_group_name: str) -> PlacementGroup:
    if group := _named(placement_group_name):
        return group
    raise ValueError(f"this process has made no placement group named {placement_group_name!r}")


def placement_group_table(placement_group: PlacementGroup | None = None) -> dict[str, Any]:
    if (group := placement_group) is None:
        return {key: placement_group_table(each) for key, each in list(_own_groups().items())}
    slots = group.slots() if group.id not in _removed and group.wait(0) else []
    return {
        "placement_group_id": group.id.hex(),
        "name": group._name,
        "strategy": group._strategy,
        "state": "REMOVED" if group.id in _removed else "CREATED" if slots else "PENDING",
        "bundles": dict(enumerate(group.bundle_specs)),
        "bundles_to_node_id": {
            index: slots[index].worker if slots else "" for index in range(group.bundle_count)
        },
    }


def slots_for(group: PlacementGroup, index: int, demand: Demand) -> list[Slot]:
    """Return the slots that could hold it."""
    if not -1 <= index < group.bundle_count:
        raise ValueError(
            f"the group has bundles 0 to {group.bundle_count - 1}, and -1 means any; not {index}"
        )
    fitting = [
        each
        for each in (range(group.bundle_count) if index == -1 else [index])
        if all(amount <= group.bundle_specs[each].get(name, 0) for name, amount in demand.items())
    ]
    if not fitting:
        where = group.bundle_specs if index == -1 else group.bundle_specs[index]
        raise ValueError(f"{dict(demand)} does not fit into {where}; ask for less, or reserve more")
    slots = group.slots()
    return [slots[each] for each in fitting]
