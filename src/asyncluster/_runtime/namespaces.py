"""Namespaces. To the master and the store one is only a prefix: ``learner`` in ``rl`` is ``rl/learner``.

From inside a namespace, a name that begins with ``/`` is such a full one.
"""

import os
import re

VARIABLE = "ASYNCLUSTER_NAMESPACE"
MAX_LENGTH = 64


def check(namespace: object) -> str:
    if not isinstance(namespace, str):
        raise TypeError(f"namespace must be a string, not {namespace!r:.200}")
    if len(namespace) > MAX_LENGTH or "/" in namespace or not namespace.isprintable():
        raise ValueError(
            f"a namespace has up to {MAX_LENGTH} printable characters and no '/', unlike {namespace!r:.200}"
        )
    if namespace == "asyncluster":
        raise ValueError("the namespace 'asyncluster' is for the cluster's own checkpoints; choose another")
    return str(namespace)


def from_environment() -> str:
    return check(os.environ.get(VARIABLE, "").strip())


def full(namespace: str, name: str) -> str:
    if not namespace:
        return name
    return name[1:] if name.startswith("/") and name[1:] else f"{namespace}/{name}"


def full_ref(namespace: str, ref: str) -> str:
    """For what may be a SHA-1 as well."""
    return ref if re.fullmatch("[0-9a-fA-F]{40}", ref) else full(namespace, ref)


def as_seen(namespace: str, name: str) -> str:
    """The reverse of `full`."""
    if not namespace:
        return name
    short = name.removeprefix(f"{namespace}/")
    return short if short and full(namespace, short) == name else f"/{name}"
