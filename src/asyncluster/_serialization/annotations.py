"""Annotations, and the globals that those which are strings refer to."""

import ast
import contextlib
import functools
import importlib
import sys
import typing
from collections.abc import Iterator
from types import FunctionType, GenericAlias, ModuleType
from typing import Any

LAZY = ("__annotate_func__", "__annotations_cache__")  # what a class has instead, from Python 3.14 on


def of(definition: Any) -> dict[str, Any]:
    """Names that are not defined, such as those imported only for type checkers, stay forward references."""
    if sys.version_info >= (3, 14):
        import annotationlib

        return annotationlib.get_annotations(definition, format=annotationlib.Format.FORWARDREF)
    found = (
        vars(definition).get("__annotations__")
        if isinstance(definition, type)
        else definition.__annotations__
    )
    return found if isinstance(found, dict) else {}


def with_evaluated(function: FunctionType) -> FunctionType:
    """Return the function, or a copy of it whose ``__annotations__`` can be read."""
    with contextlib.suppress(Exception):
        function.__annotations__  # noqa: B018
        return function
    copy = FunctionType(
        function.__code__, function.__globals__, None, function.__defaults__, function.__closure__
    )
    for name in ("__name__", "__qualname__", "__module__", "__doc__", "__kwdefaults__", "__dict__"):
        setattr(copy, name, getattr(function, name))
    copy.__annotations__ = of(function)
    return copy


def parts(annotation: object) -> Iterator[object]:
    """Yield it, and all that is nested in it."""
    yield annotation
    if isinstance(annotation, list):  # a Callable's parameters
        inner: Any = annotation
    else:
        inner = () if typing.get_origin(annotation) is typing.Literal else typing.get_args(annotation)
    for each in inner:
        if not isinstance(each, str) or isinstance(annotation, GenericAlias):
            yield from parts(each)


def globals_named(annotations: dict[str, Any], namespace: dict[str, Any]) -> dict[str, Any]:
    """Return what `typing.get_type_hints` would look up in ``namespace``."""
    found, waiting = {}, list(annotations.values())
    while waiting:
        for part in parts(waiting.pop()):
            text = part.__forward_arg__ if isinstance(part, typing.ForwardRef) else part
            for name, is_quoted in _names_in(text) if type(text) is str else ():
                if name in namespace and name not in found and (not is_quoted or _is_type(namespace[name])):
                    value = namespace[name]
                    found[name] = LazyModule(value.__name__) if type(value) is ModuleType else value
                    waiting.append(found[name])  # an alias may have strings of its own
    return found


def _is_type(value: object) -> bool:
    return isinstance(value, type | ModuleType) or type(value).__module__ in ("typing", "types")


@functools.lru_cache(1024)
def _names_in(text: str) -> list[tuple[str, bool]]:
    """Each comes with whether it is in a further string, which may be a mere label, as in a `Literal`."""
    try:
        nodes = list(ast.walk(ast.parse(text.lstrip("*"), mode="eval")))
    except (SyntaxError, ValueError):
        return []
    strings = [node.value for node in nodes if isinstance(node, ast.Constant) and isinstance(node.value, str)]
    quoted = [(name, True) for string in strings for name, _ in _names_in(string)]
    return [(node.id, False) for node in nodes if isinstance(node, ast.Name)] + quoted


class LazyModule(ModuleType):
    """Stands for a module that only annotations name, such as torch, which takes seconds to import."""

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__"):
            raise AttributeError(name)
        return getattr(importlib.import_module(self.__name__), name)

    def __reduce__(self) -> tuple[Any, ...]:
        return LazyModule, (self.__name__,)
