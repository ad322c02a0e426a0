"""What runs inside an actor: a wrapper that gives the user's object the surroundings of an xparl job.

A reply is the bare result if that is a plain scalar and there is nothing to add. Otherwise it is a
tuple: the result, the methods that instance attributes now shadow, and why the actor must end, if so.
"""

import atexit
import functools
import os
import shutil
import sys
import tempfile
import threading
import time
from collections.abc import Callable
from pathlib import Path, PurePosixPath
from typing import Any

from asyncluster._serialization.values import is_plain

RESERVED_PREFIX = "_xparl"
MARK_VARIABLE = "XPARL"
MEMORY_CHECK_SECONDS = 0.5

Reply = Any


class ReservedName(AssertionError):
    """Told apart from the user's own assertions, which arrive as `RemoteError`."""


def check_not_reserved(name: object) -> None:
    if isinstance(name, str) and name.startswith(RESERVED_PREFIX):
        raise ReservedName(f"names that start with {RESERVED_PREFIX} are reserved; rename {name!r}")


def is_inside_actor() -> bool:
    return os.environ.get(MARK_VARIABLE) == "True"


class Arrival:
    """Goes first among the constructor's arguments, so that it acts before the user's class is imported.

    ``place`` is the working folder's path within the bundle, or None if the job runs without one.
    """

    def __init__(self, place: str | None, import_paths: tuple[str, ...], max_memory: float | None) -> None:
        self._arguments = place, import_paths, max_memory

    def __reduce__(self) -> tuple[Any, ...]:
        return _arrive, self._arguments


def _arrive(place: str | None, import_paths: tuple[str, ...], max_memory: float | None) -> "_Budget | None":
    if place is not None:
        # The creator's own folders come second, for the packages that it imports and did not list.
        sys.path[:0] = [str(_move_to_own_copy(PurePosixPath(place))), *import_paths]
    threading._register_atexit(_abandon_threads)  # type: ignore[attr-defined]
    return None if max_memory is None else _Budget(max_memory)


def _move_to_own_copy(place: PurePosixPath) -> Path:
    """A worker's jobs share one bundle, whereas an xparl job may write in its folder as it likes."""
    here = Path.cwd()
    bundle = [here, *here.parents][len(place.parts)]
    copies = bundle.parent / "snapshots"  # in the worker's scratch folder, and so gone with it
    copies.mkdir(exist_ok=True)
    for name in os.listdir(copies):  # of jobs that were killed
        if not _is_running(int(name.partition("-")[0])):
            shutil.rmtree(copies / name, ignore_errors=True)
    pid = os.getpid()
    copy = tempfile.mkdtemp(prefix=f"{pid}-", dir=copies)
    atexit.register(lambda: shutil.rmtree(copy, ignore_errors=True) if os.getpid() == pid else None)
    shutil.copytree(bundle, copy, copy_function=shutil.copy, dirs_exist_ok=True)
    sys.path[:] = [path for path in sys.path if bundle.name not in path.split(os.sep)]  # a random name
    os.chdir(folder := Path(copy, place))
    os.environ["PWD"] = str(folder)
    return folder


def _is_running(pid: int) -> bool:
    try:
        os.kill(pid, 0)
    except OSError:
        return False
    return True


def _abandon_threads() -> None:
    """xparl never waited for an actor's threads, so scripts leave them running, and expect the CPU back."""
    if any(
        not thread.daemon and thread is not threading.current_thread() for thread in threading.enumerate()
    ):
        atexit._run_exitfuncs()
        os._exit(0)


class _Budget:
    """``max_memory``. A call is judged as it returns, and an idle actor by a thread."""

    def __init__(self, mebibytes: float) -> None:
        import psutil

        self.calling = threading.Lock()
        self._process = psutil.Process()
        self._mebibytes = mebibytes
        self._idle = self._process.memory_info().rss
        self._told = False

    def verdict(self) -> str | None:
        used = (self._process.memory_info().rss - self._idle) / 2**20
        if used <= self._mebibytes:
            return None
        self._told = True
        return (
            f"exceeded its max_memory of {self._mebibytes:g} MiB, using {used:.0f} MiB; "
            "raise the limit or use less"
        )

    def watch(self) -> None:
        while True:
            time.sleep(MEMORY_CHECK_SECONDS)
            with self.calling:
                if self._told:  # the caller ends the actor, once it has that reply
                    return
                if verdict := self.verdict():
                    os.write(2, f"This actor {verdict}\n".encode())
                    os._exit(1)


class Hosted:
    """Each decorated class gets a subclass of its own name, which is what errors and the dashboard show."""

    def __init__(
        self,
        budget: _Budget | None,
        cls: type,
        methods: frozenset[str],
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
    ) -> None:
        self._xparl_budget, self._xparl_methods = budget, methods
        self._xparl_object = cls(*args, **kwargs)
        for name in getattr(self._xparl_object, "__dict__", ()):
            check_not_reserved(name)

    def __getattr__(self, name: str) -> Callable[..., Reply]:
        if name.startswith(RESERVED_PREFIX):
            raise AttributeError(name)
        return functools.partial(self._xparl_run, getattr(self._xparl_object, name))

    def _xparl_ready(self) -> Reply:
        reply = self._xparl_run(lambda: None)
        if self._xparl_budget:
            threading.Thread(target=self._xparl_budget.watch, name="max_memory", daemon=True).start()
        return reply

    def _xparl_read(self, name: str) -> Reply:
        """The result is ``[value]``, or empty for a name that can only be called."""
        return self._xparl_run(_read, self._xparl_object, name)

    def _xparl_assign(self, name: str, value: object) -> Reply:
        return self._xparl_run(setattr, self._xparl_object, name, value)

    def _xparl_run(self, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Reply:
        if budget := self._xparl_budget:
            with budget.calling:
                result, verdict = function(*args, **kwargs), budget.verdict()
        else:
            result, verdict = function(*args, **kwargs), None
        shadowed = self._xparl_methods.intersection(getattr(self._xparl_object, "__dict__", ()))
        return (result, tuple(shadowed), verdict) if shadowed or verdict or not is_plain(result) else result


def _read(instance: object, name: str) -> list[Any]:
    if name in (attributes := getattr(instance, "__dict__", {})):
        return [attributes[name]]
    try:
        value = getattr(instance, name)
    except AttributeError:
        if isinstance(getattr(type(instance), name, None), property):
            raise
        return []  # as in xparl, it is calling a missing name that fails
    return [] if callable(value) else [value]
