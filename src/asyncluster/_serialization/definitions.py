"""How classes and functions travel.

Those that the receiver can import go by name. The others go by value, through cloudpickle, with
one change: a class is built once in each process and then left alone. cloudpickle would build it
again at each arrival, which fires ``__init_subclass__``, and overwrite the attributes and methods
of the class that the receiver already has.
"""

import importlib
import marshal
import secrets
import sys
import weakref
from collections.abc import Callable
from types import CodeType
from typing import Any

import cloudpickle

from asyncluster._serialization import wrappers

# The attribute under which a decorated class keeps the plain one.
ORIGINAL = "__asyncluster_original__"

_ids: weakref.WeakKeyDictionary[type, bytes] = weakref.WeakKeyDictionary()
_classes: weakref.WeakValueDictionary[bytes, type] = weakref.WeakValueDictionary()
_unfilled: weakref.WeakSet[type] = weakref.WeakSet()
_adopted_main: dict[str, Any] | None = None


def adopt_main() -> dict[str, Any]:
    """From now on, enter what arrives from a script into this process's ``__main__``, and return that.

    Plain pickle looks there, so `multiprocessing` and `torch.save` then work in an actor too.
    """
    global _adopted_main
    _adopted_main = vars(sys.modules["__main__"])
    return _adopted_main


class ClassByName:
    """A decorated class's plain one, for plain pickle, which would find the decorator under its name."""

    def __init__(self, cls: type) -> None:
        self.cls = cls

    def __reduce__(self) -> tuple[Any, ...]:
        return find_plain, (self.cls.__module__, self.cls.__qualname__)


def reduce_definition(obj: Any, cloudpickle_reducer: Callable[[Any], Any]) -> Any:
    """Reduce a class, a function or one of `wrappers.KINDS`. NotImplemented means by name."""
    # Under spawn the script is this module, which cloudpickle takes for one that can be imported.
    if obj.__module__ == "__mp_main__" == getattr(sys.modules.get("__mp_main__"), "__name__", None):
        cloudpickle.register_pickle_by_value(sys.modules["__mp_main__"])
    if type(obj) in wrappers.KINDS or wrappers.is_dispatcher(obj):
        return NotImplemented if _is_importable(obj) else wrappers.reduce_wrapper(obj)
    reduced = cloudpickle_reducer(obj)
    if reduced is NotImplemented or len(reduced) < 6:
        return reduced
    make, args, state, _, _, fill = reduced
    if not isinstance(obj, type):
        return make, args, (fill, state), None, None, _fill_function
    if _is_importable(obj):
        return ClassByName(obj).__reduce__()
    class_id = _ids.setdefault(obj, secrets.token_bytes(16))
    _classes[class_id] = obj
    arguments = class_id, make, args, obj.__qualname__
    return _find_or_make_class, arguments, (fill, state), None, None, _fill_class


def reduce_code(code: CodeType) -> Any:
    """cloudpickle would drop the file name, and leave tracebacks pointing nowhere."""
    try:
        return marshal.loads, (marshal.dumps(code),)
    except ValueError:  # a constant that no compiler put there
        return NotImplemented


def _is_importable(definition: Any) -> bool:
    """Whether another process can find it by its name."""
    module = definition.__module__
    by_value = cloudpickle.list_registry_pickle_by_value()
    if module == "__main__" or module not in sys.modules:
        return False
    if any(f"{module}.".startswith(f"{name}.") for name in by_value):
        return False
    return is_named(definition)


def is_named(definition: Any) -> bool:
    """Whether its name leads to it in this process, if need be through `remote_class`."""
    try:
        return find_plain(definition.__module__, definition.__qualname__) is definition
    except (AttributeError, ImportError):
        return False


def find_plain(module: str, qualname: str) -> object:
    found: object = importlib.import_module(module)
    for name in qualname.split("."):
        found = getattr(found, name)
    return getattr(found, ORIGINAL, found)


def _find_or_make_class(
    class_id: bytes, make: Callable[..., type], args: tuple[Any, ...], qualname: str | None = None
) -> type:
    cls = _classes.get(class_id)
    if cls is None:
        cls = make(*args)
        cls.__qualname__ = qualname or cls.__qualname__
        _unfilled.add(cls)
        _ids[cls], _classes[class_id] = class_id, cls
    return cls


def _fill_class(cls: type, filling: tuple[Callable[[Any, Any], object], object]) -> None:
    if cls in _unfilled:
        _fill_function(cls, filling)
        _unfilled.discard(cls)


def _fill_function(definition: Any, filling: tuple[Callable[[Any, Any], object], object]) -> None:
    fill, state = filling
    fill(definition, state)
    if (
        _adopted_main is not None
        and definition.__module__ == "__main__"
        and "." not in definition.__qualname__
    ):
        _adopted_main.setdefault(definition.__qualname__, definition)
