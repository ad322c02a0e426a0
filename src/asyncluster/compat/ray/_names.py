"""Actors' names. ``learner`` in Ray's namespace ``rl`` is ``learner`` in asyncluster's ``rl``."""

from typing import Any

from asyncluster import sync
from asyncluster.compat.ray import _job
from asyncluster.compat.ray._handles import ActorHandle, handle_of


def in_full(name: str, namespace: str | None) -> str:
    if not (isinstance(name, str) and name):
        raise ValueError(f"an actor's name is a string that is not empty, unlike {name!r:.200}")
    root = "/" if _job.client().namespace else ""
    return f"{root}{_job.check_namespace(namespace) or _job.current().namespace}/{name}"


def find(full_name: str) -> Any:
    try:
        return sync.get_actor(full_name)
    except LookupError:
        return None


def get_actor(name: str, namespace: str | None = None) -> ActorHandle:
    """Return the Ray actor that has this name, or else the native one."""
    if (found := find(in_full(name, namespace))) is None and (namespace or (found := find(name)) is None):
        raise ValueError(
            f"no actor is named {name!r} in the namespace {namespace or _job.current().namespace!r}"
        )
    return handle_of(found)


def list_named_actors(all_namespaces: bool = False) -> list[Any]:
    own, found = _job.client().namespace, []
    for actor in _job.client().status().actors:
        if name := actor.name:
            full_name = name if not own else name[1:] if name.startswith("/") else f"{own}/{name}"
            namespace, _, name = full_name.partition("/") if "/" in full_name else ("", "", full_name)
            found.append({"name": name, "namespace": namespace})
    return (
        found
        if all_namespaces
        else [each["name"] for each in found if each["namespace"] == _job.current().namespace]
    )
