"""The values of ``scheduling_strategy``."""

from dataclasses import dataclass

from asyncluster.compat.ray._groups import PlacementGroup


@dataclass
class PlacementGroupSchedulingStrategy:
    placement_group: PlacementGroup | None
    placement_group_bundle_index: int = -1
    placement_group_capture_child_tasks: bool | None = None


@dataclass
class NodeAffinitySchedulingStrategy:
    """``node_id`` is a worker's id. With ``soft``, any will do if that one is not in the cluster."""

    node_id: str
    soft: bool
    _spill_on_unavailable: bool = False
    _fail_on_unavailable: bool = False
