from asyncluster.compat.ray._importing import not_covered_in
from asyncluster.compat.ray._nodes import get_node_ip_address

__all__ = ["get_node_ip_address"]
__getattr__ = not_covered_in(__name__)
