"""Ray's options for a task or an actor, as asyncluster's; and what its process can learn of them."""

import base64
import functools
import os
import pickle
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import asyncluster
from asyncluster import Slot
from asyncluster.compat.ray import _groups, _job, _nodes, _returns, runtime_env
from asyncluster.compat.ray._groups import PlacementGroup
from asyncluster.compat.ray._importing import describe_gap
from asyncluster.compat.ray._strategies import (
    NodeAffinitySchedulingStrategy,
    PlacementGroupSchedulingStrategy,
)

_VARIABLE = "ASYNCLUSTER_RAY_TASK"
_COMMON = {
    *("num_cpus", "num_gpus", "resources", "memory", "name", "runtime_env", "scheduling_strategy"),
    *("placement_group", "placement_group_bundle_index", "placement_group_capture_child_tasks"),
}
_TUNING = {"object_store_memory", "enable_task_events", "allow_out_of_order_execution"}
_NOT_COVERED = {
    "accelerator_type",
    "label_selector",
    "fallback_strategy",
    "enable_tensor_transport",
    "tensor_transport",
}

OF_METHODS = {"num_returns", "max_task_retries", "retry_exceptions", "concurrency_group", "name"}
OF_FUNCTIONS = _COMMON | {"num_returns", "max_calls", "max_retries", "retry_exceptions"}
OF_ACTORS = _COMMON | {
    *("concurrency_groups", "get_if_exists", "lifetime", "max_concurrency", "max_pending_calls"),
    *("max_restarts", "max_task_retries", "namespace"),
}


def checked(given: Mapping[str, Any], known: set[str]) -> dict[str, Any]:
    """Return the options that have an effect."""
    for name, value in given.items():
        if name in _NOT_COVERED and value:
            raise NotImplementedError(describe_gap(f"the option {name}"))
        if not (name in known | _TUNING | _NOT_COVERED or name.startswith("_")):
            raise ValueError(f"{name!r} is not an option here; those are {', '.join(sorted(known))}")
    _returns.check(given.get("num_returns"))
    for name in "num_cpus", "num_gpus":
        if (given.get(name) or 0) < 0:
            raise ValueError(f"{name} must be 0 or more, not {given[name]!r}")
    if {"CPU", "GPU"} & set(given.get("resources") or ()):
        raise ValueError("ask for CPUs and GPUs with num_cpus and num_gpus, not in resources")
    return {name: value for name, value in given.items() if name in known}


def value(options: Mapping[str, Any], name: str, default: Any) -> Any:
    return default if options.get(name) is None else options[name]


def retried_types(options: Mapping[str, Any]) -> tuple[type[BaseException], ...]:
    kinds = options.get("retry_exceptions") or ()
    return (Exception,) if kinds is True else tuple(kinds)


@dataclass(frozen=True)
class Assigned:
    """What a task's process is told, in a variable of its environment."""

    resources: dict[str, float] = field(default_factory=dict)
    runtime_env: dict[str, Any] = field(default_factory=dict)  # what it has over the job's
    group_parts: tuple[Any, ...] = ()
    captures: bool = False  # its own tasks go into that group too
    actor_name: str | None = None

    @functools.cached_property
    def group(self) -> PlacementGroup | None:
        if not self.group_parts:
            return None
        group_id, bundles, strategy, name, slots = self.group_parts
        return PlacementGroup(group_id, bundles, strategy, name, asyncluster.put(slots))


@functools.cache
def assigned() -> Assigned:
    text = os.environ.get(_VARIABLE) if _job.context() else None
    return pickle.loads(base64.b64decode(text)) if text else Assigned()


@dataclass(frozen=True)
class Placing:
    """``sites`` are the values that ``on=`` may have, beside the ``native`` options."""

    native: dict[str, Any]
    sites: list[Slot] | list[str | None]
    demand: dict[str, float]
    group: PlacementGroup | None


def placing(options: Mapping[str, Any], default_cpus: float, actor_name: str | None = None) -> Placing:
    """It waits for a placement group that is not ready."""
    named = {"CPU": value(options, "num_cpus", default_cpus), "GPU": value(options, "num_gpus", 0)}
    wanted = {name: float(n) for name, n in (named | dict(value(options, "resources", {}))).items() if n}
    demand = {name: amount for name, amount in wanted.items() if not name.startswith(_nodes.NODE)}
    own = runtime_env.merged(
        assigned().runtime_env, runtime_env.checked(options.get("runtime_env"), is_job=False)
    )
    strategy, group = _strategy(options), None
    told = Assigned(wanted, own, actor_name=actor_name)
    sites: list[Slot] | list[str | None]
    if isinstance(strategy, PlacementGroupSchedulingStrategy) and (group := strategy.placement_group):
        sites = _groups.slots_for(group, strategy.placement_group_bundle_index, demand)
        parts = group.id, group.bundle_specs, group._strategy, group._name, group.slots()
        told = Assigned(wanted, own, parts, bool(strategy.placement_group_capture_child_tasks), actor_name)
    else:
        sites = [_worker_for(strategy, [name for name in wanted if name not in demand])]
    fields = runtime_env.merged(_job.current().runtime_env, own)
    variables = {name: os.path.expandvars(text) for name, text in fields.get("env_vars", {}).items()}
    native = {
        **_groups.as_need(demand),
        "env": {**variables, _VARIABLE: base64.b64encode(pickle.dumps(told)).decode()},
        "python": fields.get("py_executable"),
        "packages": fields.get("pip"),
        "placement_timeout": None,
    }
    return Placing(native, sites, demand, group)


def _strategy(options: Mapping[str, Any]) -> object:
    strategy, group = options.get("scheduling_strategy"), options.get("placement_group", "default")
    if isinstance(strategy, PlacementGroupSchedulingStrategy | NodeAffinitySchedulingStrategy):
        return strategy
    if strategy not in (None, "DEFAULT", "SPREAD"):
        raise NotImplementedError(describe_gap(f"the scheduling strategy {strategy!r:.200}"))
    if isinstance(group, PlacementGroup):
        index = value(options, "placement_group_bundle_index", -1)
        return PlacementGroupSchedulingStrategy(
            group, index, options.get("placement_group_capture_child_tasks")
        )
    if strategy is None and group == "default" and assigned().captures:
        return PlacementGroupSchedulingStrategy(assigned().group, -1, True)
    return None


def _worker_for(strategy: object, node_resources: list[str]) -> str | None:
    if isinstance(strategy, NodeAffinitySchedulingStrategy):
        is_there = not strategy.soft or any(each.worker_id == strategy.node_id for each in _nodes.workers())
        return strategy.node_id if is_there else None
    for name in node_resources:
        for worker in _nodes.workers():
            if name in (_nodes.HEAD, _nodes.NODE + _nodes.host_of(worker)):
                return worker.worker_id
        raise ValueError(f"no worker has the resource {name!r}; ray.nodes() lists what each has")
    return None
