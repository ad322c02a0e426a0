"""The process's helper thread: an event loop that runs whatever the user's threads are doing.

It talks to the master, opens connections, and moves the bytes that a busy thread left behind.
Small calls do not pass through it, and it runs no user code. It starts on first use, and afresh in a
forked child.

Nothing here uses a `concurrent.futures.Future`: Ctrl-C can leave the lock of one held for ever.
"""

from __future__ import annotations

import asyncio
import atexit
import contextlib
import queue
import threading
from collections.abc import Callable, Coroutine
from typing import Any, TypeVar

import uvloop

from asyncluster._runtime import forks, lock
from asyncluster._runtime.interrupts import deferred
from asyncluster._runtime.tasks import logger, wake
from asyncluster.errors import ResourceError

T = TypeVar("T")

_WAKE_SECONDS = 0.001

_loop: asyncio.AbstractEventLoop | None = None

# Loops that the cluster needs in order to answer; one entry for each server on them.
serving_loops: list[asyncio.AbstractEventLoop] = []


def loop() -> asyncio.AbstractEventLoop:
    """Raises `ResourceError` if the system has no thread for it."""
    return _loop or deferred(_start)


@lock.locked
def _start() -> asyncio.AbstractEventLoop:
    global _loop
    if _loop is None:
        created = uvloop.new_event_loop()
        try:
            threading.Thread(target=_run, args=[created], name="asyncluster-io", daemon=True).start()
        except RuntimeError as error:
            created.close()
            raise ResourceError(f"{error}; check this process's memory, and `ulimit -u`") from None
        serving_loops.append(_loop := created)
    return _loop


def _run(own_loop: asyncio.AbstractEventLoop) -> None:
    while True:
        try:
            own_loop.run_forever()
        except (SystemExit, KeyboardInterrupt):
            logger.exception("the process cannot be ended from asyncluster's I/O thread")


def is_current() -> bool:
    return _loop is not None and asyncio._get_running_loop() is _loop


def call_soon(callback: Callable[..., object], *args: object) -> None:
    loop().call_soon_threadsafe(callback, *args)


def wake_from_any_thread(future: asyncio.Future[None], *_: object) -> None:
    with contextlib.suppress(RuntimeError):  # its loop is closed
        future.get_loop().call_soon_threadsafe(wake, future)


class _Task:
    """A coroutine on this thread, as another thread holds it."""

    task: asyncio.Task[Any] | None = None

    def start(self, coroutine: Coroutine[Any, Any, Any], on_end: Callable[[object], object]) -> None:
        self.task = loop().create_task(coroutine)
        self.task.add_done_callback(on_end)

    def abandon(self) -> None:
        if self.task:
            self.task.cancel()
            self.task.add_done_callback(lambda task: task.cancelled() or task.exception())

    def result(self) -> Any:
        assert self.task
        try:
            return self.task.result()
        finally:
            self.task = None  # or a failure's traceback would hold it, and the callers' variables, in a cycle


async def run(coroutine: Coroutine[Any, Any, T]) -> T:
    """Await ``coroutine`` on the I/O thread from any loop. Cancellation passes through."""
    if is_current():
        return await coroutine
    task, ended = _Task(), asyncio.get_running_loop().create_future()
    try:
        check_not_nested(coroutine)
        call_soon(task.start, coroutine, lambda _: wake_from_any_thread(ended))
        await ended
    except BaseException:
        call_soon(task.abandon)
        raise
    return task.result()  # type: ignore[no-any-return]


def block(coroutine: Coroutine[Any, Any, T]) -> T:
    """Run ``coroutine`` on the I/O thread and wait for it. Ctrl-C cancels it."""
    task, ended = _Task(), queue.SimpleQueue[object]()
    try:
        check_may_block(coroutine)
        call_soon(task.start, coroutine, ended.put)
        ended.get()
    except BaseException:
        call_soon(task.abandon)
        raise
    return task.result()  # type: ignore[no-any-return]


def check_not_nested(unstarted: Coroutine[Any, Any, Any] | None = None) -> None:
    if lock.is_held():
        _refuse(
            unstarted,
            "by a finaliser or signal handler in the middle of another call",
            "use sync.wrap(actor, wait=False) there, and do not wait for the result",
        )


def check_may_block(unstarted: Coroutine[Any, Any, Any] | None = None) -> None:
    """Refuse to block a thread on which the answer depends."""
    if lock.is_held():
        check_not_nested(unstarted)
    running = asyncio._get_running_loop()
    if running is None or running not in serving_loops:
        return
    if running is _loop:
        place = "on asyncluster's I/O thread, by a finaliser or a logging handler"
        _refuse(unstarted, place, "use sync.wrap(actor, wait=False) there, and do not wait for the result")
    remedy = "use the async API (see sync.unwrap), or move the call into asyncio.to_thread"
    _refuse(unstarted, "on the event loop that runs the cluster", remedy)


def _refuse(unstarted: Coroutine[Any, Any, Any] | None, place: str, remedy: str) -> None:
    if unstarted:
        unstarted.close()
    raise RuntimeError(f"a blocking call was made {place}, and could never be answered; {remedy}")


@atexit.register
def _meet_finalisation() -> None:
    """Keep waking, so that finalisation ends this thread. Woken by a timer after it, uvloop would crash."""

    def wake_again() -> None:
        loop().call_later(_WAKE_SECONDS, wake_again)

    if _loop:
        call_soon(wake_again)


@forks.in_child
def _forget() -> None:
    global _loop
    forks.leave_alone(*serving_loops)
    serving_loops.clear()
    _loop = None
