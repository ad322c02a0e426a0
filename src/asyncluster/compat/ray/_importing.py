"""Making ``import ray`` mean this package, and refusing the parts of Ray that it lacks."""

import sys
from collections.abc import Callable
from typing import Any

import asyncluster

PACKAGE = __name__.rpartition(".")[0]


def describe_gap(what: str) -> str:
    return f"{what} is not covered by asyncluster's Ray layer; docs/migrating.md lists what is"


def not_covered_in(module: str) -> Callable[[str], Any]:
    """Return a ``__getattr__`` for one of our modules."""

    def refuse(name: str) -> Any:
        raise AttributeError(describe_gap(f"ray{module.removeprefix(PACKAGE)}.{name}"), name=name)

    return refuse


class _Refuser:
    """All that is covered is in `sys.modules`, so whatever is looked for is not."""

    @staticmethod
    def find_spec(name: str, path: object = None, target: object = None) -> None:
        for prefix in "ray.", f"{PACKAGE}.":
            if name.startswith(prefix):
                wanted = f"ray.{name.removeprefix(prefix)}"
                raise ModuleNotFoundError(describe_gap(wanted), name=wanted)


def install() -> None:
    """Make ``import ray`` mean this package: here, and in the actors and functions started from here."""
    package = sys.modules[PACKAGE]
    if sys.modules.get("ray") not in (None, package):
        raise RuntimeError(
            "Ray itself has been imported already; call install() before any import that brings it in, "
            "or start the script with `asyncluster run --ray`"
        )
    for name, module in list(sys.modules.items()):
        if f"{name}.".startswith(f"{PACKAGE}."):
            sys.modules[f"ray{name.removeprefix(PACKAGE)}"] = module
    sys.modules["ray.cloudpickle"] = package.cloudpickle
    if _Refuser not in sys.meta_path:
        sys.meta_path.insert(0, _Refuser)
    asyncluster.add_setup("import ray", install)
