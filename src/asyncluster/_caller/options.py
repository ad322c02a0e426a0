"""The options of `remote_class` and `remote_function`."""

import dataclasses
import difflib
import math
import os
import re
from collections.abc import Callable, Mapping, Sequence
from datetime import timedelta
from typing import Any, ClassVar, Self

from asyncluster._caller import deadlock
from asyncluster._caller.handles import Handle, link_of
from asyncluster._caller.slots import Slot
from asyncluster._code.collect import MAX_REQUIREMENTS_BYTES
from asyncluster._runtime import checks
from asyncluster._runtime.sizes import parse_size
from asyncluster._wire import messages as m

IDLE_SECONDS = 0.75  # after which a lease is given back: by default, and whenever others are waiting
MAX_NAME_LENGTH = 256

_MIB = 1 << 20
_PACKAGES = "a list, as in ['numpy==1.26.4'], or the path of a requirements file"


@dataclasses.dataclass(frozen=True, kw_only=True)
class _Common:
    """Sizes are in bytes here."""

    _decorator: ClassVar[str]

    n_cpu: float = 1.0
    n_gpu: float = 0.0
    resources: dict[str, float] = dataclasses.field(default_factory=dict)
    max_memory: int | None = None
    env: dict[str, str] = dataclasses.field(default_factory=dict)
    placement_timeout: float | None = 300.0
    timeout: float | None = None
    on: tuple[str, ...] | None = None  # as in `m.Create`, and then the other slots that would do
    python: str | None = None
    packages: tuple[str, ...] | str | None = None  # a file is read when a process is asked for

    @property
    def site(self) -> dict[str, Any]:
        """The fields of `m.Create` that say where it runs."""
        return {"on": self.on[:2], "slot_choices": self.on[1:] if self.on[2:] else ()} if self.on else {}

    def updated(self, given: Mapping[str, Any]) -> Self:
        known = [field.name for field in dataclasses.fields(self)]
        for name in given:
            if name not in known:
                close = difflib.get_close_matches(name, known, n=1, cutoff=0.5)
                hint = f"did you mean {close[0]!r}?" if close else f"the options are {', '.join(known)}"
                hint = _INSTEAD[self._decorator].get(name) or _FOR_RAYS.get(name, hint)
                raise TypeError(f"{name!r} is not an option of {self._decorator}; {hint}")
        return dataclasses.replace(
            self, **{name: _READERS[name](name, value) for name, value in given.items()}
        )


@dataclasses.dataclass(frozen=True, kw_only=True)
class FunctionOptions(_Common):
    _decorator = "remote_function"

    retries: int = 0
    retry_on: tuple[type[BaseException], ...] = ()
    max_calls: int | None = None
    max_idle: float = IDLE_SECONDS

    def updated(self, given: Mapping[str, Any]) -> Self:
        options = super().updated(given)
        if given.get("retry_on") and not options.retries and "retries" not in given:
            raise ValueError("retry_on says which exceptions are worth a retry; say how many with retries=")
        return options


@dataclasses.dataclass(frozen=True, kw_only=True)
class Options(_Common):
    _decorator = "remote_class"

    max_concurrency: int = 1000
    name: str | None = None
    detached: bool = False
    counted: bool = False
    get_if_exists: bool = False
    prefetch: int = 1
    max_restarts: int = 0
    checkpoint_every: int | timedelta | None = None
    keep_checkpoints: int = 2
    restore: str | bool | None = None
    retry_calls: bool = False
    max_pending_calls: int = 100_000
    max_pending_bytes: int = 2 << 30

    def check_together(self) -> None:
        """For when an actor is created: until then, a later ``options`` may give what is lacking."""
        for option, is_set in ("restore", self.restore is True), ("get_if_exists", self.get_if_exists):
            if is_set and self.name is None:
                raise ValueError(f"{option}=True goes by the actor's name; give it one with name=")
        if self.counted and self.detached:
            raise ValueError(
                "a counted actor ends with its last handle, and a detached one stays; choose one"
            )
        may_save = self.checkpoint_every or self.max_restarts or self.restore is True
        if may_save and re.fullmatch("[0-9a-fA-F]{40}", self.name or ""):
            raise ValueError(
                f"checkpoints go under the actor's name, and {self.name!r} would pass for a SHA-1"
            )


def _gpus(name: str, value: Any) -> float:
    gpus = checks.amount(name, value)
    if gpus > 1 and not gpus.is_integer():
        raise ValueError(f"{name} must be a whole number, or a fraction of one device, not {value!r}")
    return gpus


def _environment(name: str, value: Any) -> dict[str, str]:
    if not isinstance(value, Mapping | None):
        raise TypeError(f"{name} must map variable names to strings, not {value!r}")
    for key, text in (value or {}).items():
        if not isinstance(key, str) or not isinstance(text, str):
            raise TypeError(f"{name} must map strings to strings; use str() on {key!r}: {text!r}")
        if not key or "=" in key or "\0" in key + text:
            raise ValueError(
                f"{key!r} cannot be set: a name is not empty and has no '=', and nothing has a NUL"
            )
    checks.size(name, [*(value or {}), *(value or {}).values()])
    return dict(value or {})


def check_name(name: str, value: Any) -> str:
    if not isinstance(value, str):
        raise TypeError(f"an actor's {name} must be a string, not {value!r}")
    if not 0 < len(value) <= MAX_NAME_LENGTH:
        raise ValueError(f"an actor's {name} must have 1 to {MAX_NAME_LENGTH} characters, not {len(value)}")
    return str(value)


def _flag(name: str, value: Any) -> bool:
    if not isinstance(value, bool):
        raise TypeError(f"{name} must be True or False, not {value!r}")
    return value


def _restarts(name: str, value: Any) -> int:
    return -1 if value in (-1, math.inf) else checks.count(f"{name} (or -1, for no limit)", value, minimum=0)


def _interval(name: str, value: Any) -> int | timedelta | None:
    if value is None or (isinstance(value, timedelta) and value > timedelta()):
        return value
    return checks.count(f"{name}, unless it is a positive timedelta,", value)


def _reference(name: str, value: Any) -> str | bool | None:
    if isinstance(value, bool):
        return value or None
    if value is not None and not (isinstance(value, str) and value):
        raise TypeError(f"{name} must be True, or a name or a SHA-1 in the cluster's store, not {value!r}")
    checks.size(name, [value or ""])
    return value


def _site(name: str, value: Any) -> tuple[str, ...] | None:
    slots = value if isinstance(value, Sequence) else [value]
    if slots and all(isinstance(each, Slot) for each in slots):
        return m.SLOT, *dict.fromkeys(each.slot_id for each in slots)
    if isinstance(value, Handle):
        return m.BESIDE, link_of(value).ref.job_id
    if isinstance(value, str) and 0 < len(value) <= MAX_NAME_LENGTH:
        return m.WORKER, str(value)
    if value is not None:
        raise TypeError(
            f"{name} takes one slot or several, a worker's id or an actor's handle, not {value!r:.200}"
        )
    return None


def check_python(name: str, value: Any) -> str | None:
    if not isinstance(value, str | os.PathLike | None):
        raise TypeError(f"{name} takes the path of an interpreter on the workers, not {value!r:.200}")
    checks.size(name, [text := os.fsdecode(value or "")])
    return None if value is None else text


def check_packages(name: str, value: Any) -> tuple[str, ...] | str | None:
    if value is None or isinstance(value, str | os.PathLike):
        return None if value is None else os.fsdecode(value)
    if not isinstance(value, list | tuple | set) or not all(isinstance(each, str) for each in value):
        raise TypeError(f"{name} takes {_PACKAGES}, not {value!r:.200}")
    checks.size(name, value)
    return tuple(sorted(value))


def read_requirements(packages: tuple[str, ...] | str) -> bytes:
    """A file goes to the installer as it is, whatever its encoding."""
    if isinstance(packages, tuple):
        return "\n".join(packages).encode()
    try:
        with open(os.path.expanduser(packages), "rb") as file:
            data = file.read(MAX_REQUIREMENTS_BYTES + 1)
    except OSError as error:
        remedy = (
            "; ship it with files= or `submit --files`, and name it by a relative path"
            if deadlock.hosted
            else ""
        )
        raise ValueError(
            f"packages takes {_PACKAGES}, and cannot read {packages!r}: {error.strerror}{remedy}"
        ) from None
    if len(data) > MAX_REQUIREMENTS_BYTES:
        raise ValueError(f"{packages!r} is past the limit of 1 MiB for a requirements file")
    return data


def _exception_types(name: str, value: Any) -> tuple[type[BaseException], ...]:
    kinds = tuple(value) if isinstance(value, tuple | list | set) else (value,)
    if not all(isinstance(kind, type) and issubclass(kind, BaseException) for kind in kinds):
        raise TypeError(f"{name} takes types of exceptions, as in (OSError, KeyError), not {value!r}")
    return kinds


_INSTEAD = {
    "remote_class": {
        **dict.fromkeys(
            ("max_task_retries", "max_retries", "retries"), "use retry_calls=True, with max_restarts"
        ),
        **dict.fromkeys(
            ("retry_exceptions", "retry_on"), "a method's exception goes to its caller, which may call again"
        ),
    },
    "remote_function": {
        **dict.fromkeys(("max_task_retries", "max_retries", "max_restarts", "retry_calls"), "use retries"),
        "retry_exceptions": "use retry_on, with retries",
        "num_returns": "return a tuple",
        "wait": "that is for sync.remote_function",
    },
}

_FOR_RAYS = {  # what to use in place of Ray's options
    "num_cpus": "use n_cpu",
    "num_gpus": "use n_gpu",
    "memory": "to limit it, use max_memory",
    "lifetime": "use detached=True",
    "namespace": "give it to connect()",
    "runtime_env": "use env, packages and python, and connect(files=, setup=) for the rest",
    "accelerator_type": "use resources, and give the workers those with --resources",
    "scheduling_strategy": "use on=, with a slot from reserve(), a worker's id or an actor",
    "placement_group": "use on=, with a slot from reserve()",
    "concurrency_groups": "`async def` methods run together, up to max_concurrency",
    "num_returns": "return a tuple, or yield the items",
}

_READERS: dict[str, Callable[[str, Any], Any]] = {
    "n_cpu": checks.amount,
    "n_gpu": _gpus,
    "resources": lambda _, value: checks.resources(value),
    "max_memory": lambda name, value: None if value is None else parse_size(name, value, _MIB),
    "env": _environment,
    "max_concurrency": checks.count,
    "placement_timeout": checks.seconds,
    "timeout": checks.timeout,
    "on": _site,
    "python": check_python,
    "packages": check_packages,
    "retries": _restarts,
    "retry_on": _exception_types,
    "max_calls": lambda name, value: None if value is None else checks.count(name, value),
    "name": lambda name, value: None if value is None else check_name(name, value),
    "detached": _flag,
    "counted": _flag,
    "max_idle": checks.amount,
    "get_if_exists": _flag,
    "prefetch": lambda name, value: checks.count(name, value, minimum=0),
    "max_restarts": _restarts,
    "checkpoint_every": _interval,
    "keep_checkpoints": checks.count,
    "restore": _reference,
    "retry_calls": _flag,
    "max_pending_calls": checks.count,
    "max_pending_bytes": parse_size,
}
