"""Saying what could not be pickled, where in the value it sits, and what to do about it."""

import contextlib
import inspect
import itertools
import reprlib
from collections import deque
from collections.abc import Iterator, Mapping
from functools import partial
from types import BuiltinMethodType, FunctionType, MappingProxyType, MethodType, ModuleType
from typing import Any, NamedTuple

from asyncluster._serialization import definitions

_MAX_SEARCHED = 200_000
_MAX_PATH_LENGTH = 300
_WRAPPERS = MethodType, BuiltinMethodType, classmethod, staticmethod, property, partial, BaseException


class _Place(NamedTuple):
    path: str  # an expression that leads to it
    user: str = ""  # the function among whose globals or closure that begins
    is_attribute: bool = False


def explain(culprit: object, roots: Mapping[str, object]) -> tuple[str, str]:
    """Return where ``culprit`` is among the named ``roots``, as the end of a sentence, and the remedy."""
    place = _search(culprit, roots) or _Place("")
    path = place.path if len(place.path) <= _MAX_PATH_LENGTH else f"{place.path[:_MAX_PATH_LENGTH]}..."
    where = f" at {path}" if path and path != "value" else ""
    if place.user:
        where += f", which {place.user} uses"
        remedy = "make it in the actor, where it is used, or import it from a module"
    elif hasattr(type(culprit), "__await__"):
        remedy = "await it, and send the result"
    elif isinstance(culprit, Iterator) and not hasattr(culprit, "fileno"):
        remedy = "send a list of its items"
    elif place.is_attribute:
        remedy = "make its holder in the actor, or give your class a __getstate__ that leaves it out"
    else:
        remedy = "send what it is made from, and make it at the other end"
    return where, remedy


def _search(culprit: object, roots: Mapping[str, object]) -> _Place | None:
    waiting = deque((_Place(name), value) for name, value in roots.items())
    seen: dict[int, object] = {}
    while waiting:
        place, value = waiting.popleft()
        if value is culprit:
            return place
        if id(value) not in seen and not isinstance(value, str | bytes | int | float | ModuleType):
            seen[id(value)] = value
            with contextlib.suppress(Exception):  # from the user's own methods
                waiting += itertools.islice(
                    _parts(place, value), max(0, _MAX_SEARCHED - len(seen) - len(waiting))
                )
    return None


def _parts(place: _Place, value: Any) -> Iterator[tuple[_Place, object]]:
    def within(step: str, *, is_attribute: bool = False) -> _Place:
        return _Place(place.path + step, place.user, is_attribute or place.is_attribute)

    if definitions.is_definition(value):
        if not definitions.is_importable(value):
            yield from _parts_of_definition(value)
        return
    if isinstance(value, _WRAPPERS):
        for name in ("__self__", "__func__", "fget", "fset", "func", "args", "keywords"):
            yield within(f".{name}"), getattr(value, name, None)
    elif isinstance(value, dict | MappingProxyType):
        for key, item in value.items():
            yield within(f"[{reprlib.repr(key)}]"), item
            yield within(".keys()"), key
    elif isinstance(value, list | tuple | deque | set | frozenset):
        yield from ((within(f"[{index}]"), item) for index, item in enumerate(value))
    for name in (*getattr(value, "__dict__", ()), *_slots(type(value))):
        yield within(f".{name}", is_attribute=True), _attribute(value, name)
    yield within(".__class__"), type(value)


def _slots(kind: type) -> list[str]:
    return [
        name for base in kind.__mro__ for name, each in vars(base).items() if inspect.ismemberdescriptor(each)
    ]


def _attribute(value: object, name: str) -> object:
    with contextlib.suppress(AttributeError):
        return object.__getattribute__(value, name)
    return None


def _parts_of_definition(definition: Any) -> Iterator[tuple[_Place, object]]:
    name = definitions.name_of(definition).rpartition("<locals>.")[2]
    if isinstance(definition, type):
        for each, member in vars(definition).items():
            yield _Place(f"{name}.{each}", f"the class {name}"), member
        yield from ((_Place(name), each) for each in (*definition.__bases__, type(definition)))
    elif type(definition) is FunctionType:
        code = definition.__code__
        for each in _global_names(code) & definition.__globals__.keys():
            yield _Place(f"the global {each}", name), definition.__globals__[each]
        for each, cell in zip(code.co_freevars, definition.__closure__ or (), strict=True):
            yield _Place(f"the variable {each}", name), cell.cell_contents
        for parameter in inspect.signature(definition, follow_wrapped=False).parameters.values():
            yield _Place(f"the default of {parameter.name}", name), parameter.default
    else:
        yield _Place(name), getattr(definition, "__wrapped__", None) or getattr(definition, "func", None)


def _global_names(code: Any) -> set[str]:
    return set(code.co_names).union(*(_global_names(each) for each in code.co_consts if inspect.iscode(each)))
