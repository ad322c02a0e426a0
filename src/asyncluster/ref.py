"""References to values that stay in the cluster."""

import concurrent.futures
from typing import Any

from asyncluster._caller import future_refs, refs
from asyncluster._caller.refs import Ref
from asyncluster._runtime.type_variables import T

__all__ = ["Ref", "as_ref", "put"]


def put(value: T, *, base: Ref | None = None) -> Ref[T]:
    """Return a `Ref` to ``value`` as it is now, so that many calls can use it although it is sent once.

    A large value goes to a worker meanwhile. It lives for as long as any process holds the ref.
    A machine that has the value of ``base``, such as the weights of a step ago, fetches only the difference.
    """
    if not (base is None or isinstance(base, Ref)):
        raise TypeError(f"base is the Ref that an earlier put returned, not a {type(base).__name__}")
    return refs.for_value(value, base=base)


def as_ref(future: concurrent.futures.Future[Any]) -> Ref[Any]:
    """Return a `Ref` that ends as ``future`` does. If its result is a ref, it ends as that one does."""
    if not isinstance(future, concurrent.futures.Future):
        raise TypeError(f"as_ref takes a concurrent.futures.Future, not {type(future).__name__}")
    return future_refs.FromFuture(future).ref
