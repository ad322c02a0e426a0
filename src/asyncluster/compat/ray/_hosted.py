"""The native actor that holds the instance of a Ray actor, and runs its methods in Ray's three ways.

A method that returns anything but one value is called as ``name (num_returns)``.
"""

import asyncio
import atexit
import functools
import inspect
import os
import threading
from collections.abc import Callable, Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any

import asyncluster
from asyncluster.compat.ray import _returns

BUILT_IN: dict[str, Callable[..., Any]] = {
    "__ray_ready__": lambda instance: True,
    "__ray_terminate__": lambda instance: asyncluster.stop_here(),
    "__ray_call__": lambda instance, function, /, *args, **kwargs: function(instance, *args, **kwargs),
}
_ESCAPE = "self."  # before the names that mean something to asyncluster
_RESERVED = "state_dict", "load_state_dict"


def wire_name(name: str, returns: _returns.Returns = 1) -> str:
    escaped = _ESCAPE + name if name.startswith("__") or name in _RESERVED else name
    return escaped if returns == 1 else f"{escaped} ({returns})"


def parse(wire: str) -> tuple[str, _returns.Returns]:
    name, _, returns = wire.removeprefix(_ESCAPE).removesuffix(")").partition(" (")
    return name, int(returns) if returns.isdecimal() else returns or 1


@dataclass
class Plan:
    """``limits`` has the calls that may run at once in each concurrency group. The default one is None."""

    cls: type
    patches: dict[str, Callable[..., Any]]  # methods that the creator has assigned to it
    is_async: bool
    limits: dict[str | None, int]
    groups: dict[str, str]  # by method


class Hosted:
    """Each method is looked up once, and is then an attribute that costs a call nothing."""

    def __init__(self, plan: Plan, /, *args: Any, **kwargs: Any) -> None:
        for name, function in plan.patches.items():
            setattr(plan.cls, name, function)
        self._asyncluster_runner = _Runner(plan, functools.partial(plan.cls, *args, **kwargs))
        if not plan.is_async:
            self._asyncluster_runner.construct()

    async def __aenter__(self) -> None:
        self._asyncluster_runner.construct()  # an async actor's constructor finds the loop running

    async def __aexit__(self, *exc_info: object) -> None:
        if any(not thread.daemon for thread in threading.enumerate()[1:]):
            threading._register_atexit(_exit_at_once)  # type: ignore[attr-defined]
        if hook := getattr(self._asyncluster_runner.instance, "__ray_shutdown__", None):
            await _on_loop(hook)

    def __getattr__(self, wire: str) -> Callable[..., Any]:
        method = vars(self)[wire] = self._asyncluster_runner.method(*parse(wire))
        return method

    def __getstate__(self) -> None:
        """A Ray actor that moves starts again from its constructor."""

    def __setstate__(self, state: None) -> None:
        pass


def _exit_at_once() -> None:
    """Python would wait for the actor's threads, which would hold up the end of the script."""
    atexit._run_exitfuncs()
    os._exit(0)


class _Listed:
    """Lists a method on the class, for handles to see."""

    def __set_name__(self, owner: type, wire: str) -> None:
        self._wire = wire

    def __get__(self, hosted: Hosted | None, owner: type) -> Any:
        return self if hosted is None else hosted.__getattr__(self._wire)

    def __call__(self) -> None:
        raise TypeError("a Ray actor's method needs its instance")


def host_class(name: str, methods: Mapping[str, _returns.Returns]) -> type:
    return type(name, (Hosted,), {wire_name(*method): _Listed() for method in methods.items()})


class _Runner:
    def __init__(self, plan: Plan, make: Callable[[], object]) -> None:
        self._plan = plan
        self._make: Callable[[], object] | None = make
        self._turns = {group: asyncio.Semaphore(limit) for group, limit in plan.limits.items()}
        self._pools = {group: ThreadPoolExecutor(limit) for group, limit in plan.limits.items()}

    def construct(self) -> None:
        make, self._make = self._make, None
        if make:
            self.instance = make()

    def method(self, name: str, returns: _returns.Returns) -> Callable[..., Any]:
        plan, instance = self._plan, self.instance
        plain = functools.partial(BUILT_IN[name], instance) if name in BUILT_IN else getattr(instance, name)
        function, group = _returns.shaped(plain, returns), plan.groups.get(name)
        if plan.is_async:
            if len(plan.limits) > 1:
                return functools.partial(_in_turn, self._turns[group], function)
            return (
                function if inspect.iscoroutinefunction(function) else functools.partial(_on_loop, function)
            )
        if plan.limits == {None: 1}:
            return function
        return functools.partial(_on_thread, self._pools[group], function)


async def _on_loop(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    result = function(*args, **kwargs)
    return await result if inspect.iscoroutine(result) else result


async def _in_turn(
    turn: asyncio.Semaphore, function: Callable[..., Any], /, *args: Any, **kwargs: Any
) -> Any:
    async with turn:
        return await _on_loop(function, *args, **kwargs)


async def _on_thread(
    pool: ThreadPoolExecutor, function: Callable[..., Any], /, *args: Any, **kwargs: Any
) -> Any:
    def run() -> Any:
        try:
            return function(*args, **kwargs)
        except StopIteration as error:  # which no future can hold
            raise RuntimeError("the method raised StopIteration") from error

    return await asyncio.wrap_future(pool.submit(run))
