"""The one private module of Ray's that many programs import."""

from asyncluster.compat.ray._importing import not_covered_in
from asyncluster.compat.ray._private import services

__all__ = ["services"]
__getattr__ = not_covered_in(__name__)
