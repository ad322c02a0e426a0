"""Failures that no caller will hear of. They go into the actor's log, and count among its errors."""

import asyncio
import contextlib
import os
import threading
from collections.abc import Callable
from typing import Any

from asyncluster._serialization import failures

AWAIT_SECONDS = 1.0  # for somebody to look at a task that has failed
_MAX_CALLBACKS = 3


def write(text: str) -> None:
    with contextlib.suppress(OSError):
        os.write(2, f"asyncluster: {text}\n".encode(errors="replace"))


class _Task(asyncio.Task[Any]):
    """Remembers its callbacks, which lead to the futures that `asyncio.gather` and the like make over it."""

    callbacks: tuple[Callable[..., object], ...] = ()

    def add_done_callback(self, callback: Callable[..., object], /, **options: Any) -> None:
        self.callbacks = (*self.callbacks[-_MAX_CALLBACKS:], callback)
        super().add_done_callback(callback, **options)

    def take_collectors(self) -> list[asyncio.Future[Any]]:
        callbacks, self.callbacks, found = self.callbacks, (), []
        for callback in callbacks:
            if getattr(callback, "__module__", None) == "asyncio.tasks":
                for cell in getattr(callback, "__closure__", None) or ():
                    with contextlib.suppress(ValueError):  # it is empty
                        found.append(cell.cell_contents)
        return [each for each in found if asyncio.isfuture(each) and not isinstance(each, asyncio.Task)]


class Background:
    """Watches the actor's own tasks, callbacks and threads. ``count`` is given the traceback of each failure.

    asyncio reports a task's failure only when the task is dropped, and an actor usually keeps it.
    """

    def __init__(self, loop: asyncio.AbstractEventLoop, count: Callable[[str], object]) -> None:
        self._loop, self._count = loop, count
        self._failed: dict[_Task, list[asyncio.Future[Any]]] = {}  # with their collectors
        self._thread_hook, threading.excepthook = threading.excepthook, self._thread_failed
        loop.set_task_factory(self._new_task)
        loop.set_exception_handler(self._callback_failed)

    def flush(self) -> None:
        for task in list(self._failed):
            self._report(task)

    def _new_task(self, loop: asyncio.AbstractEventLoop, coroutine: Any, **options: Any) -> asyncio.Task[Any]:
        task = _Task(coroutine, loop=loop, **options)
        asyncio.Task.add_done_callback(task, self._task_ended)
        return task

    def _task_ended(self, task: _Task) -> None:
        if task._log_traceback:  # true from a failure until it is looked at
            self._failed[task] = task.take_collectors()
            self._loop.call_later(AWAIT_SECONDS, self._check, task)
        task.callbacks = ()

    def _check(self, task: _Task) -> None:
        if all(collector.done() for collector in self._failed.get(task, ())):
            self._report(task)
        else:
            self._loop.call_later(AWAIT_SECONDS, self._check, task)

    def _report(self, task: _Task) -> None:
        for future in (task, *self._failed.pop(task, ())):
            error = future.exception() if future._log_traceback else None
            if error and not isinstance(error, SystemExit | KeyboardInterrupt | asyncio.CancelledError):
                name = getattr(task.get_coro(), "__qualname__", task.get_name())
                trace = failures.format_failure(error)
                self._count(f"in the task {name}:\n{trace}")
                write(f"the task {name} has failed, and nothing has awaited it so far:\n{trace}")

    def _callback_failed(self, loop: asyncio.AbstractEventLoop, context: dict[str, Any]) -> None:
        if "exception" in context:
            self._count(f"in a callback:\n{failures.format_failure(context['exception'])}")
        loop.default_exception_handler(context)

    def _thread_failed(self, failure: threading.ExceptHookArgs) -> None:
        if failure.exc_value and failure.exc_type is not SystemExit:
            self._count(f"in a thread:\n{failures.format_failure(failure.exc_value)}")
        self._thread_hook(failure)
