"""Metaclasses and ``__init_subclass__``, as a copied class arrives.

They run again, for what they do to imported modules, such as entering the class in a library's registry.
A script's own hook has arrived with its registries and counters, which may show that class already.
"""

import contextlib
import copy
import weakref
from collections.abc import Iterable, Iterator
from types import FunctionType
from typing import Any

from cloudpickle import cloudpickle

tracker_id = cloudpickle._get_or_create_tracker_id  # by which cloudpickle too knows a class for the same

_seen: weakref.WeakKeyDictionary[type, set[str]] = weakref.WeakKeyDictionary()


def seen_by(cls: type) -> set[str]:
    """Return the classes for which a hook of this one has run."""
    if issubclass(cls, type):
        hooked = [each for each in _descendants(object) if type.__instancecheck__(cls, each)]
    else:
        hooked = _descendants(cls) if "__init_subclass__" in vars(cls) else []
    return {*map(tracker_id, hooked), *_seen.get(cls, ())}


def _descendants(cls: type) -> list[type]:
    found: dict[int, type] = {}
    waiting = [cls]
    while waiting:
        children: list[type] = type.__subclasses__(waiting.pop())
        new = {id(each): each for each in children if id(each) not in found}
        found |= new
        waiting += new.values()
    return list(found.values())


def note_seen(cls: type, seen: set[str]) -> None:
    if seen:
        _seen[cls] = seen


@contextlib.contextmanager
def not_counted_twice(arriving: str, parents: Iterable[type]) -> Iterator[None]:
    """Afterwards, put back the members and the globals of the hooks that had seen the ``arriving`` class."""
    hooked = {each for parent in parents for each in parent.__mro__ if arriving in _seen.get(each, ())}
    members = {cls: dict(vars(cls)) for cls in hooked}
    held = [getattr(each, "__func__", each) for cls in hooked for each in vars(cls).values()]
    spaces = {id(each.__globals__): each.__globals__ for each in held if _is_copied_function(each)}
    held += [each for space in spaces.values() for each in (space, *space.values())]
    containers: list[Any] = [each for each in held if type(each) in (list, dict, set)]
    copies = list(map(copy.copy, containers))
    yield
    for container, before in zip(containers, copies, strict=True):
        if len(container) != len(before):
            container.clear()
            (container.extend if type(container) is list else container.update)(before)
        elif type(container) is dict:
            container.update(before)
    for cls, saved in members.items():
        for name, member in saved.items():
            if vars(cls).get(name) is not member:
                type.__setattr__(cls, name, member)


def _is_copied_function(function: object) -> bool:
    return type(function) is FunctionType and "__spec__" not in function.__globals__
