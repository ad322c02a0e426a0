"""Failures that no caller will hear of. They go into the actor's log, and count among its errors."""

import asyncio
import contextlib
import os
import threading
from collections.abc import Callable
from typing import Any

from asyncluster._serialization import failures

AWAIT_SECONDS = 1.0  # for somebody to look at a task that has failed


def log(headline: str, error: BaseException) -> None:
    write(f"{headline}:\n{failures.format_failure(error)}")


def write(text: str) -> None:
    with contextlib.suppress(OSError):
        os.write(2, f"asyncluster: {text}\n".encode(errors="replace"))


class Background:
    """Watches the actor's own tasks, callbacks and threads. ``count`` is told of each failure.

    asyncio reports a task's failure only when the task is dropped, and an actor usually keeps it.
    """

    def __init__(self, loop: asyncio.AbstractEventLoop, count: Callable[[], object]) -> None:
        self._loop, self._count = loop, count
        self._failed: set[asyncio.Future[Any]] = set()
        self._thread_hook, threading.excepthook = threading.excepthook, self._thread_failed
        loop.set_task_factory(self._new_task)
        loop.set_exception_handler(self._callback_failed)

    def flush(self) -> None:
        for task in list(self._failed):
            self._report(task)

    def _new_task(self, loop: asyncio.AbstractEventLoop, coroutine: Any, **options: Any) -> asyncio.Task[Any]:
        task: asyncio.Task[Any] = asyncio.Task(coroutine, loop=loop, **options)
        task.add_done_callback(self._task_ended)
        return task

    def _task_ended(self, task: asyncio.Future[Any]) -> None:
        if task._log_traceback:  # true from a failure until it is looked at
            self._failed.add(task)
            self._loop.call_later(AWAIT_SECONDS, self._report, task)

    def _report(self, task: Any) -> None:
        self._failed.discard(task)
        if task._log_traceback and isinstance(error := task.exception(), Exception):
            self._count()
            name = getattr(task.get_coro(), "__qualname__", task.get_name())
            log(f"the task {name} has failed, and nothing has awaited it so far", error)

    def _callback_failed(self, loop: asyncio.AbstractEventLoop, context: dict[str, Any]) -> None:
        if "exception" in context:
            self._count()
        loop.default_exception_handler(context)

    def _thread_failed(self, failure: threading.ExceptHookArgs) -> None:
        if failure.exc_type is not SystemExit:
            self._count()
        self._thread_hook(failure)
