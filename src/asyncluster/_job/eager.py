"""Tasks whose first step runs at once, so that an ``async def`` method which never waits costs no turn.

Initialising a task and seeing it to its end costs more than all the rest of a call. So that is put off
until the coroutine has to wait, or does something with `asyncio.current_task`.
"""

import asyncio
import contextvars
import sys
from asyncio import _enter_task, _leave_task, _register_task
from collections.abc import Coroutine
from typing import Any

_NOTHING: Any = object()


class MethodTask(asyncio.Task[None]):
    __slots__ = ("parts", "steps")

    parts: tuple[Coroutine[Any, Any, None], asyncio.AbstractEventLoop, contextvars.Context]
    steps: "_Steps"


class _Uninitialised(MethodTask):
    """It becomes a `MethodTask` when anything is asked of it."""

    __slots__ = ()

    def __getattribute__(self, name: str) -> Any:
        return getattr(_initialise(self), name)

    def __repr__(self) -> str:
        return repr(_initialise(self))


def _initialise(task: MethodTask) -> MethodTask:
    if type(task) is _Uninitialised:
        task.__class__ = MethodTask  # type: ignore[assignment]
        coroutine, loop, context = task.parts
        task.steps = _Steps(coroutine)
        asyncio.Task.__init__(task, task.steps, loop=loop, context=context)  # type: ignore[arg-type]
    return task


def new_task() -> MethodTask:
    """Until `begin` has had it, it is only to be kept."""
    return _Uninitialised.__new__(_Uninitialised)


def begin(task: MethodTask, coroutine: Coroutine[Any, Any, None], loop: asyncio.AbstractEventLoop) -> bool:
    """Run the coroutine as ``task`` until it has to wait, and return whether it goes on."""
    holders, context = sys.getrefcount(task), contextvars.copy_context()
    task.parts = coroutine, loop, context
    _register_task(task)
    _enter_task(loop, task)
    try:
        awaited = context.run(next, coroutine.__await__(), _NOTHING)
    finally:
        _leave_task(loop, task)
    if awaited is not _NOTHING:
        # A bare yield asks for a turn. A task that is initialised only now begins after just that.
        if awaited is not None or type(task) is MethodTask:
            task.steps.hold(awaited)
        _initialise(task)
    elif sys.getrefcount(task) > holders:  # who are to see it end
        _initialise(task)
    return awaited is not _NOTHING


class _Steps:
    """To its task, this is the coroutine: it hands on what the first step waits for, and then the rest."""

    __slots__ = ("_awaited", "_coroutine")

    def __init__(self, coroutine: Coroutine[Any, Any, None]) -> None:
        self._coroutine: Any = coroutine
        self._awaited = _NOTHING

    def hold(self, awaited: Any) -> None:
        self._awaited = awaited
        if asyncio.isfuture(awaited):
            awaited._asyncio_future_blocking = False  # or nobody else could await it meanwhile

    def send(self, value: None) -> Any:
        awaited, self._awaited = self._awaited, _NOTHING
        if awaited is _NOTHING:
            if self._coroutine.cr_frame is None:
                raise StopIteration
            return self._coroutine.send(value)
        if asyncio.isfuture(awaited):
            awaited._asyncio_future_blocking = True
        return awaited

    def throw(self, error: BaseException) -> Any:
        if self._coroutine.cr_frame is None:
            raise error
        if asyncio.isfuture(self._awaited) and self._awaited.cancel(*error.args):  # as the task would have
            return self.send(None)
        self._awaited = _NOTHING
        return self._coroutine.throw(error)

    def close(self) -> None:
        self._coroutine.close()

    def __await__(self) -> Any:
        raise TypeError("await the task, not its coroutine")

    def __getattr__(self, name: str) -> Any:
        return getattr(self._coroutine, name)  # for those who inspect the task
