"""How classes and functions travel: by name if the receiver can import them, and else as copies."""

import importlib
import marshal
import os
import sys
from collections.abc import Callable
from importlib.machinery import ModuleSpec
from types import CodeType, FunctionType
from typing import Any

import cloudpickle

from asyncluster._serialization import annotations, classes, identities, typing_objects, wrappers

# The attribute under which a decorated class or function keeps the plain one.
ORIGINAL = "__asyncluster_original__"

_SCRIPTS = "__main__", "__mp_main__"
_OTHER_KINDS = typing_objects.KINDS.union(wrappers.KINDS)
_HEAP_TYPE = 1 << 9  # in a class's flags

_adopted_main: dict[str, Any] | None = None


def adopt_main() -> dict[str, Any]:
    """From now on, enter what arrives from a script into this process's ``__main__``, and return that.

    Plain pickle looks there, so `multiprocessing` and `torch.save` then work in an actor too.
    """
    global _adopted_main
    _adopted_main = vars(sys.modules["__main__"])
    return _adopted_main


class ClassByName:
    """A decorated class or function, for plain pickle, which would find the decorator under its name."""

    def __init__(self, cls: Any) -> None:
        self.cls = cls

    def __reduce__(self) -> tuple[Any, ...]:
        return find_plain, (self.cls.__module__, self.cls.__qualname__)


def is_definition(obj: object) -> bool:
    kind = type(obj)
    return kind is FunctionType or issubclass(kind, type) or kind in _OTHER_KINDS


def reduce_definition(obj: Any, cloudpickle_reducer: Callable[[Any], Any]) -> Any:
    """NotImplemented means by name."""
    if is_importable(obj):
        is_decorated = (
            isinstance(obj, type | FunctionType) and _find(obj.__module__, obj.__qualname__) is not obj
        )
        return ClassByName(obj).__reduce__() if is_decorated else NotImplemented
    if type(obj) in typing_objects.KINDS:
        return typing_objects.reduce(obj)
    if wrappers.is_wrapper(obj):
        return wrappers.reduce_wrapper(obj)
    if type(obj) is FunctionType:
        return _reduce_function(obj, cloudpickle_reducer)
    if not obj.__flags__ & _HEAP_TYPE:  # a built-in one without a name, such as that of None
        return cloudpickle_reducer(obj)
    args, state = classes.split(obj)
    arguments = identities.id_of(obj), classes.make, args, obj.__qualname__
    return identities.find_or_make, arguments, (classes.fill, state), None, None, _fill_class


def _reduce_function(function: FunctionType, cloudpickle_reducer: Callable[[Any], Any]) -> Any:
    reduced = cloudpickle_reducer(annotations.with_evaluated(function))
    if reduced is NotImplemented:
        return reduced
    make, args, (attributes, slots), _, _, fill = reduced
    if parameters := getattr(function, "__type_params__", ()):
        slots["__type_params__"] = parameters
    return make, args, (fill, (attributes, slots)), None, None, _fill_function


def globals_for_inspection(definition: Any) -> dict[str, Any]:
    """Return the globals that a copy needs only so that `typing` and `inspect` tell the same of it."""
    if type(definition) is FunctionType:
        return annotations.globals_named(annotations.of(definition), definition.__globals__)
    if not (isinstance(definition, type) and definition.__module__ in _SCRIPTS):
        return {}
    namespace = vars(sys.modules.get(definition.__module__, sys.modules["__main__"]))
    return {"__file__": namespace.get("__file__")} | annotations.globals_named(
        annotations.of(definition), namespace
    )


def add_global(definition: Any, name: str, value: Any) -> None:
    """Take one of the `globals_for_inspection`."""
    namespace = definition.__globals__ if type(definition) is FunctionType else _adopted_main
    if namespace is None or name in namespace:
        return
    if name != "__file__":
        namespace[name] = value
    elif value and os.path.isfile(value):
        # Without the spec, multiprocessing would run that file in the children that it spawns.
        namespace.update(__file__=value, __spec__=ModuleSpec("__main__", None))


def reduce_code(code: CodeType) -> Any:
    """cloudpickle would drop the file name, and leave tracebacks pointing nowhere."""
    try:
        return marshal.loads, (marshal.dumps(code),)
    except ValueError:  # a constant that no compiler put there
        return NotImplemented


def is_importable(definition: Any) -> bool:
    """Whether another process can find it by its name."""
    module = definition.__module__
    # Under spawn the script is this module, which cloudpickle takes for one that can be imported.
    if module == "__mp_main__" == getattr(sys.modules.get("__mp_main__"), "__name__", None):
        cloudpickle.register_pickle_by_value(sys.modules["__mp_main__"])
    if module == "__main__" or not isinstance(module, str) or module not in sys.modules:
        return False
    by_value = cloudpickle.list_registry_pickle_by_value()
    if by_value and any(f"{module}.".startswith(f"{name}.") for name in by_value):
        return False
    return is_named(definition)


def name_of(definition: Any) -> str:
    return getattr(definition, "__qualname__", None) or getattr(definition, "__name__", "")


def is_named(definition: Any) -> bool:
    """Whether its name leads to it in this process, if need be through one of our decorators."""
    try:
        found = _find(definition.__module__, name_of(definition))
    except (AttributeError, ImportError):
        return False
    return found is definition or getattr(found, ORIGINAL, None) is definition


def find_plain(module: str, qualname: str) -> object:
    importlib.import_module(module)  # which waits if another thread is importing it
    found = _find(module, qualname)
    return getattr(found, ORIGINAL, found)


def _find(module: str, qualname: str) -> object:
    found: object = sys.modules.get(module)
    for name in qualname.split("."):
        found = getattr(found, name)
    return found


def _fill_class(cls: type, filling: tuple[Callable[[Any, Any], object], object]) -> None:
    if cls in identities.unfilled:
        fill, state = filling
        fill(cls, state)
        _adopt(cls)
        identities.unfilled.discard(cls)


def _fill_function(function: FunctionType, filling: tuple[Callable[[Any, Any], object], Any]) -> None:
    """The functions of one pickle share their globals, which `connect`'s ``setup`` may have set by now."""
    fill, state = filling
    used = state[1]["__globals__"]
    used.update({name: function.__globals__[name] for name in used.keys() & function.__globals__.keys()})
    fill(function, state)
    _adopt(function)


def _adopt(definition: Any) -> None:
    name = definition.__qualname__
    if _adopted_main is not None and definition.__module__ == "__main__" and "." not in name:
        _adopted_main.setdefault(name, definition)
