"""References to values that stay in the cluster."""

from asyncluster._caller import refs
from asyncluster._caller.refs import Ref

__all__ = ["Ref", "put"]


def put(value: object) -> Ref:
    """Return a `Ref` to ``value`` as it is now, so that many calls can use it although it is sent once.

    A large value goes to a worker meanwhile. It lives for as long as any process holds the ref.
    """
    return refs.for_value(value)
