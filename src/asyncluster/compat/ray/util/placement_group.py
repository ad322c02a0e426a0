from asyncluster.compat.ray import _options
from asyncluster.compat.ray._groups import (
    PlacementGroup,
    get_placement_group,
    placement_group,
    placement_group_table,
    remove_placement_group,
)
from asyncluster.compat.ray._importing import not_covered_in
from asyncluster.compat.ray._strategies import PlacementGroupSchedulingStrategy

__all__ = [
    "PlacementGroup",
    "PlacementGroupSchedulingStrategy",
    "get_current_placement_group",
    "get_placement_group",
    "placement_group",
    "placement_group_table",
    "remove_placement_group",
]


def get_current_placement_group() -> PlacementGroup | None:
    return _options.assigned().group


__getattr__ = not_covered_in(__name__)
