"""Annotations, and the globals that those which are strings refer to."""

import ast
import contextlib
import functools
import sys
import typing
from collections.abc import Iterator
from types import FunctionType, GenericAlias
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
            for name in _names_in(text) if type(text) is str else ():
                if name in namespace and name not in found:
                    found[name] = namespace[name]
                    waiting.append(found[name])  # an alias may have strings of its own
    return found


@functools.lru_cache(1024)
def _names_in(text: str) -> list[str]:
    try:
        nodes: list[ast.AST] = [ast.parse(text.lstrip("*"), mode="eval")]
    except (SyntaxError, ValueError):
        return []
    names = []
    for node in nodes:
        if isinstance(node, ast.Name):
            names.append(node.id)
        elif isinstance(node, ast.Constant) and isinstance(node.value, str):
            names += _names_in(node.value)
        elif isinstance(node, ast.Subscript) and ast.unparse(node.value).endswith("Literal"):
            inner = [each for each in ast.walk(node) if isinstance(each, ast.Name)]
            names += [each.id for each in inner]
        else:
            nodes += ast.iter_child_nodes(node)
    return names
