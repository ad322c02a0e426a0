"""By-value pickling for what `functools` decorators make, which cloudpickle cannot send.

Each is made anew around the function that it wraps, so caches arrive empty.
"""

import functools
from collections.abc import Callable
from types import FunctionType
from typing import Any

_LruCache = type(functools.cache(len))
_DISPATCHER_CODE = functools.singledispatch(len).__code__  # type: ignore[attr-defined]

KINDS = (_LruCache, functools.cached_property, functools.singledispatchmethod)


def is_dispatcher(obj: Any) -> bool:
    return type(obj) is FunctionType and obj.__code__ is _DISPATCHER_CODE


def reduce_wrapper(obj: Any) -> tuple[Any, ...]:
    if isinstance(obj, functools.cached_property):
        return functools.cached_property, (obj.func,), {"attrname": obj.attrname}
    if isinstance(obj, functools.singledispatchmethod):
        return type(obj), (obj.func,), dict(obj.dispatcher.registry), None, None, _register
    if is_dispatcher(obj):
        return functools.singledispatch, (obj.__wrapped__,), dict(obj.registry), None, None, _register
    return _cache, (obj.__wrapped__, obj.cache_parameters())


def _cache(function: Callable[..., Any], parameters: dict[str, Any]) -> object:
    return functools.lru_cache(**parameters)(function)


def _register(dispatcher: Any, registry: dict[type, Any]) -> None:
    for kind, function in registry.items():
        dispatcher.register(kind, function)
