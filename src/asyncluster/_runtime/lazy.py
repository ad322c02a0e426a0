"""Public names whose modules load on first use, which keeps them out of every job's start."""

import importlib
from collections.abc import Callable
from typing import Any


def attributes(owner: str, **modules: str) -> Callable[[str], Any]:
    """Return a ``__getattr__`` for the module ``owner``, which finds each name in the module given."""

    def find(name: str) -> Any:
        if name not in modules:
            raise AttributeError(f"module {owner!r} has no attribute {name!r}")
        return getattr(importlib.import_module(modules[name]), name)

    return find
