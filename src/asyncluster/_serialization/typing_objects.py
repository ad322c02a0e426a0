"""Copying a script's type variables, new types and aliases. Like classes, each is built once in a process."""

import functools
import secrets
import typing
from collections.abc import Callable
from typing import Any

from asyncluster._serialization import annotations

_Alias: Any = getattr(typing, "TypeAliasType", None)
_VARIABLES = {typing.TypeVar: "", typing.TypeVarTuple: "*", typing.ParamSpec: "**"}
_OPTIONS = ("bound", "covariant", "contravariant", "infer_variance")

KINDS = frozenset(filter(None, [*_VARIABLES, typing.NewType, _Alias]))

# They are small, and not all can be referred to weakly.
_ids: dict[object, bytes] = {}
_objects: dict[bytes, Any] = {}
_late_values: dict[object, list[object]] = {}  # of the aliases that contain themselves


def reduce(obj: Any) -> tuple[Any, ...]:
    object_id = _ids.setdefault(obj, secrets.token_bytes(16))
    _objects[object_id] = obj
    kind, args, options = type(obj), [obj.__name__], {}
    if kind is typing.NewType:
        args.append(obj.__supertype__)
    elif kind is not _Alias:
        args += getattr(obj, "__constraints__", ())
        options = {name: value for name in _OPTIONS if (value := getattr(obj, f"__{name}__", None))}
        if hasattr(kind, "has_default") and obj.has_default():
            options["default"] = obj.__default__
    elif _contains_itself(obj):
        parameters = [_VARIABLES[type(each)] + each.__name__ for each in obj.__type_params__]
        args += obj.__module__, parameters
        arguments = object_id, obj.__module__, make_late_alias, args, options
        return find_or_make, arguments, [obj.__value__], None, None, fill_late_alias
    else:
        args.append(obj.__value__)
        options = {"type_params": obj.__type_params__}
    return find_or_make, (object_id, obj.__module__, kind, args, options)


def _contains_itself(alias: Any) -> bool:
    reached = [alias]
    for each in reached:
        for part in annotations.parts(each.__value__):
            if (inner := typing.get_origin(part) or part) is alias:
                return True
            if type(inner) is _Alias and inner not in reached:
                reached.append(inner)
    return False


def find_or_make(
    object_id: bytes, module: str, make: Callable[..., Any], args: list[Any], options: dict[str, Any]
) -> Any:
    if object_id not in _objects:
        # They take their module from the caller's globals.
        obj = eval("make(*args, **options)", {"__name__": module}, locals())
        _ids[_objects.setdefault(object_id, obj)] = object_id
    return _objects[object_id]


def make_late_alias(name: str, module: str, parameters: list[str]) -> Any:
    """Only the ``type`` statement makes an alias whose value can be given later."""
    namespace: dict[str, Any] = {"__name__": module, "__value__": []}
    brackets = f"[{', '.join(parameters)}]" if parameters else ""
    exec(f"type {name}{brackets} = __value__[0]", namespace)
    _late_values[namespace[name]] = namespace["__value__"]
    return namespace[name]


def fill_late_alias(alias: object, value: list[object]) -> None:
    _late_values.pop(alias, []).extend(value)


def reduce_forward_reference(reference: Any) -> tuple[Any, ...]:
    """Without what it has been evaluated to, and without all the globals that it was made among."""
    options = {"module": reference.__forward_module__, "is_class": reference.__forward_is_class__}
    if getattr(reference, "__owner__", None) is not None:
        options["owner"] = reference.__owner__
    names = getattr(reference, "__extra_names__", None)
    state = (None, {"__extra_names__": names}) if names else None
    return functools.partial(typing.ForwardRef, **options), (reference.__forward_arg__,), state
