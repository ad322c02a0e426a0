"""The parts of ``ray.util`` that belong to Ray Core."""

from asyncluster.compat.ray._importing import not_covered_in
from asyncluster.compat.ray._names import list_named_actors
from asyncluster.compat.ray._nodes import get_node_ip_address
from asyncluster.compat.ray.util import actor_pool, queue, scheduling_strategies
from asyncluster.compat.ray.util.actor_pool import ActorPool
from asyncluster.compat.ray.util.placement_group import (
    get_current_placement_group,
    get_placement_group,
    placement_group,
    placement_group_table,
    remove_placement_group,
)

__all__ = [
    "ActorPool",
    "actor_pool",
    "get_current_placement_group",
    "get_node_ip_address",
    "get_placement_group",
    "list_named_actors",
    "placement_group",
    "placement_group_table",
    "queue",
    "remove_placement_group",
    "scheduling_strategies",
]
__getattr__ = not_covered_in(__name__)
