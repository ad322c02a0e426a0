from asyncluster.compat.ray._importing import not_covered_in
from asyncluster.compat.ray._strategies import (
    NodeAffinitySchedulingStrategy,
    PlacementGroupSchedulingStrategy,
)

__all__ = ["NodeAffinitySchedulingStrategy", "PlacementGroupSchedulingStrategy"]
__getattr__ = not_covered_in(__name__)
