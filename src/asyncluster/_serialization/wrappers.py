"""Copying what `torch.compile` and the decorators of `functools` make, which cloudpickle cannot send.

Each is made anew around the function that it wraps, so caches arrive empty.
"""

import functools
from collections.abc import Callable
from types import FunctionType
from typing import Any

_LruCache = type(functools.cache(len))
_DISPATCHER_CODE = functools.singledispatch(len).__code__  # type: ignore[attr-defined]

KINDS = (_LruCache, functools.cached_property, functools.singledispatchmethod)


def is_wrapper(obj: Any) -> bool:
    return type(obj) in KINDS or (type(obj) is FunctionType and (_is_dispatcher(obj) or _is_compiled(obj)))


def _is_dispatcher(function: FunctionType) -> bool:
    return function.__code__ is _DISPATCHER_CODE


def _is_compiled(function: FunctionType) -> bool:
    is_torchs = function.__globals__.get("__name__") == "torch._dynamo.eval_frame"
    return is_torchs and hasattr(function, "__wrapped__") and "self" in function.__code__.co_freevars


def reduce_wrapper(obj: Any) -> tuple[Any, ...]:
    if isinstance(obj, functools.cached_property):
        return functools.cached_property, (obj.func,), {"attrname": obj.attrname}
    if isinstance(obj, functools.singledispatchmethod):
        return type(obj), (obj.func,), dict(obj.dispatcher.registry), None, None, _register
    if isinstance(obj, _LruCache):
        return _cache, (obj.__wrapped__, obj.cache_parameters())
    if _is_dispatcher(obj):
        return functools.singledispatch, (obj.__wrapped__,), dict(obj.registry), None, None, _register
    cells = dict(zip(obj.__code__.co_freevars, obj.__closure__, strict=True))
    compiler = cells["self"].cell_contents
    return _compile, (compiler, getattr(compiler, "fullgraph", False), obj.__wrapped__)


def _compile(compiler: Any, fullgraph: bool, function: Callable[..., Any]) -> object:
    compiler.fullgraph = fullgraph  # its pickle leaves that out
    return compiler(function)


def _cache(function: Callable[..., Any], parameters: dict[str, Any]) -> object:
    return functools.lru_cache(**parameters)(function)


def _register(dispatcher: Any, registry: dict[type, Any]) -> None:
    for kind, function in registry.items():
        dispatcher.register(kind, function)
