"""Objects of Python and of common libraries that pickle refuses, or gets wrong."""

import dataclasses
import functools
import importlib
import operator
import sys
import typing
from types import ModuleType
from typing import Any

from asyncluster._serialization import typing_objects

_MIN_WASTE_BYTES = 1 << 10
_SENTINELS = {  # dataclasses compares these by identity
    type(getattr(dataclasses, name)): name for name in ("MISSING", "KW_ONLY", "_HAS_DEFAULT_FACTORY")
}


def reduce(obj: Any) -> Any:
    """Return NotImplemented for anything else."""
    kind = type(obj)
    if kind in _SENTINELS and obj is getattr(dataclasses, _SENTINELS[kind]):
        return getattr, (dataclasses, _SENTINELS[kind])
    if kind is typing.ForwardRef:
        return typing_objects.reduce_forward_reference(obj)
    if kind is typing.ParamSpecArgs or kind is typing.ParamSpecKwargs:
        return kind, (obj.__origin__,)
    if kind is functools.partialmethod:
        return kind, (obj.func,), vars(obj)
    if issubclass(kind, ModuleType):
        return NotImplemented if kind is ModuleType else _reduce_module(obj)
    if issubclass(kind, property) and hasattr(obj, "__dict__") and kind.__reduce__ is object.__reduce__:
        return _make_property, (kind, obj.fget, obj.fset, obj.fdel), vars(obj)
    if kind.__module__ == "pyarrow.lib" and isinstance(obj, sys.modules["pyarrow"].Array):
        return _reduce_arrow_array(obj)  # of which tables are made
    if kind.__module__ == "loguru._logger" and obj is (loguru := sys.modules["loguru"]).logger._core:
        return operator.attrgetter("logger._core"), (loguru,)  # its sinks are each process's own
    return NotImplemented


def _reduce_module(module: ModuleType) -> Any:
    """One of a class of its own, such as `torch.backends.cudnn`."""
    if sys.modules.get(name := module.__name__) is module:
        return importlib.import_module, (name,)
    parent, _, own_name = name.rpartition(".")
    if getattr(sys.modules.get(parent), own_name, None) is module:
        return getattr, (sys.modules[parent], own_name)
    return NotImplemented


def _make_property(kind: type[property], *accessors: Any) -> property:
    made = property.__new__(kind)
    property.__init__(made, *accessors)
    return made


def _reduce_arrow_array(array: Any) -> Any:
    """A slice is pickled with all the memory of the array that it is from."""
    if array.get_total_buffer_size() - array.nbytes < max(_MIN_WASTE_BYTES, array.nbytes // 8):
        return NotImplemented
    return sys.modules["pyarrow"].concat_arrays([array]).__reduce__()
