"""``runtime_env``: variables, packages and an interpreter for any task, and folders for the whole job."""

import os
import socket
import sys
from collections.abc import Mapping
from dataclasses import dataclass
from types import ModuleType
from typing import Any, Self

from asyncluster.compat.ray._importing import describe_gap, not_covered_in

__all__ = ["RuntimeEnv"]

_FOR_TASKS = "env_vars", "pip", "uv", "py_executable"
_FOR_JOBS = "working_dir", "py_modules", "worker_process_setup_hook"
_IGNORED = "config", "excludes", "preload_modules"


class RuntimeEnv(dict[str, Any]):
    def __init__(self, **fields: Any) -> None:
        super().__init__({name: value for name, value in fields.items() if value is not None})

    def to_dict(self) -> dict[str, Any]:
        return dict(self)

    def env_vars(self) -> dict[str, str]:
        return dict(self.get("env_vars", {}))


def checked(given: Mapping[str, Any] | None, *, is_job: bool) -> dict[str, Any]:
    """Return the fields that have an effect."""
    if not isinstance(given, Mapping | None):
        raise TypeError(f"runtime_env must be a dict, not {given!r:.200}")
    fields = {name: value for name, value in (given or {}).items() if value and name not in _IGNORED}
    for name in fields:
        if name in _FOR_JOBS and not is_job:
            raise ValueError(f"runtime_env's {name} is for the whole job; give it to ray.init")
        if name not in _FOR_TASKS + _FOR_JOBS:
            raise NotImplementedError(describe_gap(f"runtime_env's {name}"))
    if not all(isinstance(text, str) for pair in dict(fields.get("env_vars", {})).items() for text in pair):
        raise TypeError("runtime_env's env_vars must map strings to strings")
    for name in fields.keys() & {"pip", "uv"}:
        packages = fields.pop(name)
        packages = packages.get("packages", []) if isinstance(packages, Mapping) else packages
        fields["pip"] = os.fspath(packages) if isinstance(packages, os.PathLike) else packages
    return fields


def merged(parent: Mapping[str, Any], child: Mapping[str, Any]) -> dict[str, Any]:
    variables = {**parent.get("env_vars", {}), **child.get("env_vars", {})}
    return {**parent, **child, **({"env_vars": variables} if variables else {})}


@dataclass(frozen=True)
class Folders:
    """``working_dir`` and ``py_modules``. On ``host`` they are used in place, and elsewhere as shipped."""

    host: str
    origin: str  # the script's working folder, or its copy, on that host. The others are relative to it.
    working_dir: str | None
    modules: tuple[str, ...]

    @classmethod
    def of(cls, fields: Mapping[str, Any]) -> Self:
        folder = fields.get("working_dir")
        modules = tuple(_local_path("py_modules", each) for each in fields.get("py_modules", ()))
        return cls(socket.gethostname(), os.getcwd(), folder and _local_path("working_dir", folder), modules)

    @property
    def files(self) -> list[str]:
        return [*self.modules, *filter(None, [self.working_dir])]

    def enter(self) -> "Folders":
        """In a task's process. Returns them as they are there."""
        host = socket.gethostname()
        origin = self.origin if host == self.host and os.path.isdir(self.origin) else os.getcwd()
        for module in reversed(self.modules):
            sys.path.insert(0, os.path.dirname(os.path.normpath(os.path.join(origin, module))))
        if self.working_dir:
            os.makedirs(folder := os.path.normpath(os.path.join(origin, self.working_dir)), exist_ok=True)
            os.chdir(folder)
            sys.path.insert(0, folder)
        return Folders(host, origin, self.working_dir, self.modules)


def _local_path(name: str, given: Any) -> str:
    if isinstance(given, ModuleType):
        given = next(iter(getattr(given, "__path__", ())), given.__file__)
    path: str = os.fspath(given)
    if "://" in path or path.endswith((".zip", ".whl", ".tar.gz")):
        raise NotImplementedError(describe_gap(f"an archive or a URI as {name}, such as {path!r},"))
    if not os.path.exists(path := os.path.expanduser(path)):
        raise ValueError(f"runtime_env's {name} names {path!r}, which does not exist")
    return os.path.relpath(path)


__getattr__ = not_covered_in(__name__)
