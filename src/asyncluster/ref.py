"""References to values that stay in the cluster."""

from asyncluster._caller import refs
from asyncluster._caller.refs import Ref
from asyncluster._runtime.type_variables import T

__all__ = ["Ref", "put"]


def put(value: T, *, base: Ref | None = None) -> Ref[T]:
    """Return a `Ref` to ``value`` as it is now, so that many calls can use it although it is sent once.

    A large value goes to a worker meanwhile. It lives for as long as any process holds the ref.
    A machine that has the value of ``base``, such as the weights of a step ago, fetches only the difference.
    """
    if not (base is None or isinstance(base, Ref)):
        raise TypeError(f"base is the Ref that an earlier put returned, not a {type(base).__name__}")
    return refs.for_value(value, base=base)
