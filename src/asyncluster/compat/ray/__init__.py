"""Ray Core's API, on asyncluster's public one. docs/migrating.md says what is covered.

`install` makes ``import ray`` mean this package, as ``asyncluster run --ray`` does.
"""

from collections.abc import Callable
from typing import Any

import cloudpickle

from asyncluster.compat.ray import _private, actor, exceptions, runtime_context, runtime_env, util
from asyncluster.compat.ray._generators import ObjectRefGenerator
from asyncluster.compat.ray._importing import install, not_covered_in
from asyncluster.compat.ray._job import init, is_initialized, shutdown
from asyncluster.compat.ray._names import get_actor
from asyncluster.compat.ray._nodes import available_resources, cluster_resources, nodes
from asyncluster.compat.ray._refs import ObjectRef, get, put
from asyncluster.compat.ray._timeline import timeline
from asyncluster.compat.ray._waiting import cancel, wait
from asyncluster.compat.ray.actor import ActorClass, kill, method
from asyncluster.compat.ray.remote_function import RemoteFunction
from asyncluster.compat.ray.runtime_context import get_gpu_ids, get_runtime_context

__version__ = "2.61.0"  # of the Ray whose behaviour this follows

__all__ = [
    "ObjectRef",
    "ObjectRefGenerator",
    "_private",
    "actor",
    "available_resources",
    "cancel",
    "cloudpickle",
    "cluster_resources",
    "exceptions",
    "get",
    "get_actor",
    "get_gpu_ids",
    "get_runtime_context",
    "init",
    "install",
    "is_initialized",
    "kill",
    "method",
    "nodes",
    "put",
    "remote",
    "runtime_context",
    "runtime_env",
    "shutdown",
    "timeline",
    "util",
    "wait",
]


def remote(target: Callable[..., Any] | None = None, /, **options: Any) -> Any:
    """Decorate a class or a function, bare or with options."""

    def decorate(target: object) -> ActorClass | RemoteFunction:
        if isinstance(target, type):
            return ActorClass(target, options)
        if not callable(target) or isinstance(target, ActorClass | RemoteFunction):
            raise TypeError(
                f"ray.remote takes a plain function or class, and options by keyword; not {target!r}"
            )
        return RemoteFunction(target, options)

    return decorate if target is None else decorate(target)


__getattr__ = not_covered_in(__name__)
