"""`wait` and `cancel`, which take refs and generators alike."""

from typing import Any

from asyncluster import Ref, sync
from asyncluster.compat.ray._generators import ObjectRefGenerator
from asyncluster.compat.ray._refs import ObjectRef, as_object_ref


def wait(
    ray_waitables: list[Any], *, num_returns: int = 1, timeout: float | None = None, fetch_local: bool = True
) -> tuple[list[Any], list[Any]]:
    """Return up to ``num_returns`` that are ready, and the others, each in the order given."""
    if not isinstance(ray_waitables, list):
        raise TypeError(f"wait takes a list of ObjectRefs, not {type(ray_waitables).__name__}")
    if not ray_waitables:
        return [], []
    refs = [each.ref if type(each) is ObjectRef else _ref_to_wait_for(each) for each in ray_waitables]
    if len({ref.id for ref in refs}) < len(refs):
        raise ValueError("wait takes a list in which no ObjectRef comes twice")
    if not 0 < num_returns <= len(refs):
        raise ValueError(f"num_returns must be from 1 to the {len(refs)} refs given, not {num_returns}")
    if timeout is not None and timeout < 0:
        raise ValueError(f"timeout must be 0 or more seconds, or None; not {timeout!r}")
    if all(ref.done() for ref in refs[:num_returns]):
        return ray_waitables[:num_returns], ray_waitables[num_returns:]
    chosen = {id(ref) for ref in sync.wait(refs, count=num_returns, timeout=timeout)[0][:num_returns]}
    ready: list[Any] = []
    others: list[Any] = []
    for given, ref in zip(ray_waitables, refs, strict=True):
        (ready if id(ref) in chosen else others).append(given)
    return ready, others


def _ref_to_wait_for(given: object) -> Ref:
    return given._ask() if isinstance(given, ObjectRefGenerator) else as_object_ref(given).ref


def cancel(ray_waitable: Any, *, force: bool = False, recursive: bool = True) -> None:
    """Cancel a task. A function that is running has its process killed, with or without ``force``."""
    is_generator = isinstance(ray_waitable, ObjectRefGenerator)
    target = ray_waitable.completed() if is_generator else as_object_ref(ray_waitable)
    if force and target._is_method:
        raise ValueError("force is for functions; to end an actor's running method by force, use ray.kill")
    (target._call or target.ref).cancel()
