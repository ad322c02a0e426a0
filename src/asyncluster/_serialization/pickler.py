"""The pickler that the wire and the store share: classes, functions, methods and exceptions.

Each of the two adds only where the memory of arrays and tensors goes, and the store how things are named.
"""

import enum
from types import MethodType
from typing import Any

import cloudpickle

from asyncluster._serialization import definitions, enums, oddities


def is_ours(definition: object) -> bool:
    return str(getattr(definition, "__module__", "")).partition(".")[0] == "asyncluster"


class Pickler(cloudpickle.Pickler):  # type: ignore[misc]
    """Each method returns what ``__reduce__`` would, or NotImplemented for pickle's usual way."""

    def reducer_override(self, obj: Any) -> Any:
        return self.reduce_definition(obj) if definitions.is_definition(obj) else self.reduce_instance(obj)

    def reduce_definition(self, obj: Any) -> Any:
        return definitions.reduce_definition(obj, super().reducer_override)

    def is_copied(self, cls: type) -> bool:
        return not definitions.is_importable(cls)

    def reduce_instance(self, obj: Any) -> Any:
        kind = type(obj)
        if issubclass(kind, BaseException):
            return _reduce_exception(obj)
        if issubclass(kind, enum.Enum) and self.is_copied(kind):
            return enums.reduce_member(obj)
        if kind is definitions.ClassByName:
            return _identity, (obj.cls,)
        if kind is MethodType and is_ours(obj.__func__):  # a handle's, say, whose code need not travel
            return getattr, (obj.__self__, obj.__name__)
        return oddities.reduce(obj)


def _identity(value: object) -> object:
    return value


def set_attributes(obj: object, attributes: dict[str, Any]) -> None:
    for name, value in attributes.items():
        object.__setattr__(obj, name, value)


def _reduce_exception(error: BaseException) -> Any:
    """Rebuild an exception without its constructor, which rarely takes what ``args`` holds."""
    kind: Any = type(error)
    base = next(cls for cls in kind.__mro__ if cls.__module__ == "builtins")
    if kind is base or kind.__reduce__ is not base.__reduce__ or kind.__reduce_ex__ is not base.__reduce_ex__:
        return NotImplemented
    reduced: Any = error.__reduce__()
    state = dict(reduced[2] or {}) if len(reduced) > 2 else {}
    if isinstance(with_slots := object.__getstate__(error), tuple):
        state.update(with_slots[1])
    args = (error.message, error.exceptions) if isinstance(error, BaseExceptionGroup) else reduced[1]
    return _rebuild_exception, (kind, base, args), state or None, None, None, set_attributes


def _rebuild_exception(kind: Any, base: Any, args: tuple[Any, ...]) -> Any:
    try:
        error = base.__new__(kind, *args)
    except TypeError:  # an extension type, which only its own constructor can lay out
        return kind(*args)
    base.__init__(error, *args)
    return error
