"""An actor's state: its ``state_dict()``, or else what pickle would take of it."""

import contextlib
import copyreg
from collections.abc import Iterator
from typing import Any

_instance: Any = None


def the_actor() -> Any:
    """Stands for the actor within its own state. Checkpoints name this function, so it must stay here."""
    return _instance


@contextlib.contextmanager
def standing_for(instance: Any) -> Iterator[None]:
    """Within the block, pickle keeps references to ``instance``, such as bound methods, as references."""
    global _instance
    _instance, kind = instance, type(instance)
    table: Any = copyreg.dispatch_table
    usual = table.get(kind)

    def reduce(other: Any) -> Any:
        if other is instance:
            return the_actor, ()
        return usual(other) if usual else other.__reduce_ex__(5)

    table[kind] = reduce
    try:
        yield
    finally:
        del table[kind]
        if usual:
            table[kind] = usual


def _has_state_dict(instance: object) -> bool:
    return hasattr(type(instance), "state_dict") and hasattr(type(instance), "load_state_dict")


def capture(instance: Any) -> Any:
    return instance.state_dict() if _has_state_dict(instance) else instance.__getstate__()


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
