"""An actor's state: its ``state_dict()``, or else what pickle would take of it."""

import contextlib
import copyreg
import inspect
from collections import deque
from collections.abc import Iterator, Sequence
from typing import Any

from asyncluster._caller import handles
from asyncluster._caller.link import Link
from asyncluster._wire.messages import ActorRef

_instance: Any = None
_children: Sequence[Link] = ()


def the_actor() -> Any:
    """Stands for the actor within its own state."""
    return _instance


def the_child(index: int, ref: ActorRef, face: str) -> Any:
    """Stands for an actor that the constructor created. That one has ended with its creator."""
    if index < len(_children) and _children[index].ref.class_name == ref.class_name:
        return _children[index].handle(face)
    return handles.handle_for(ref, face)


def _reduce_handle(link: Link, face: str) -> tuple[Any, ...]:
    if link in _children:
        return the_child, (_children.index(link), link.ref, face)
    return handles.handle_for, (link.ref, face)


@contextlib.contextmanager
def standing_for(instance: Any, children: Sequence[Link]) -> Iterator[None]:
    """Within the block, references to ``instance`` and ``children`` mean those of whoever loads them."""
    global _instance, _children
    _instance, _children, kind = instance, children, type(instance)
    table: Any = copyreg.dispatch_table
    usual = table.get(kind)

    def reduce(other: Any) -> Any:
        if other is instance:
            return the_actor, ()
        return usual(other) if usual else other.__reduce_ex__(5)

    table[kind], setting = reduce, handles.reduce_for_checkpoint.set(_reduce_handle)
    try:
        yield
    finally:
        _instance = None
        handles.reduce_for_checkpoint.reset(setting)
        del table[kind]
        if usual:
            table[kind] = usual


def _has_state_dict(instance: object) -> bool:
    methods = [getattr(type(instance), name, None) for name in ("state_dict", "load_state_dict")]
    if any(map(inspect.iscoroutinefunction, methods)):
        raise TypeError("state_dict and load_state_dict run between calls, and cannot be `async def`")
    return all(methods)


def capture(instance: Any) -> Any:
    if _has_state_dict(instance):
        return instance.state_dict()
    if isinstance(instance, list | dict | set | deque | bytearray) and not hasattr(instance, "__setstate__"):
        raise TypeError("the actor is itself a container; give its class state_dict and load_state_dict")
    return instance.__getstate__()


def restore(instance: Any, state: Any) -> None:
    kind: Any = type(instance)
    if _has_state_dict(instance):
        instance.load_state_dict(state)
    elif hasattr(kind, "__setstate__"):
        instance.__setstate__(state)
    else:
        attributes, slots = state if type(state) is tuple and len(state) == 2 else (state, None)
        if not (isinstance(attributes, dict | None) and isinstance(slots, dict | None)):
            raise TypeError(
                f"cannot restore a {type(state).__name__} into {kind.__name__}, which takes a dict of "
                "attributes; give the class state_dict and load_state_dict"
            )
        if kind.__getstate__ is object.__getstate__ and hasattr(instance, "__dict__"):
            vars(instance).clear()  # a __getstate__ may count on the constructor for what it leaves out
        if attributes:
            vars(instance).update(attributes)
        for name, value in (slots or {}).items():
            object.__setattr__(instance, name, value)
