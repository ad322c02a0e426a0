"""The process's one helper thread: an event loop that runs whatever the user's threads are doing.

It talks to the master, opens connections, and moves the bytes that a busy thread left behind.
Small calls do not pass through it. It starts on first use, and afresh in a forked child.
"""

from __future__ import annotations

import asyncio
import atexit
import concurrent.futures
import contextlib
import os
import threading
import weakref
from collections.abc import Callable, Coroutine
from typing import Any, TypeVar

import uvloop

from asyncluster._runtime import forks
from asyncluster._runtime.tasks import logger

T = TypeVar("T")

_NESTING_CHECK_SECONDS = 0.25
_WAKE_SECONDS = 0.001

_shared_locks: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()
_lock = threading.RLock()
_loop: asyncio.AbstractEventLoop | None = None

# Loops that the cluster needs in order to answer; one entry for each server on them.
serving_loops: list[asyncio.AbstractEventLoop] = []


def loop() -> asyncio.AbstractEventLoop:
    global _loop
    if _loop is None:
        with _lock:
            if _loop is None:
                created = uvloop.new_event_loop()
                threading.Thread(target=_run, args=[created], name="asyncluster-io", daemon=True).start()
                serving_loops.append(created)
                _loop = created
    return _loop


def _run(own_loop: asyncio.AbstractEventLoop) -> None:
    while True:
        try:
            own_loop.run_forever()
        except (SystemExit, KeyboardInterrupt):
            logger.exception("a future's callback cannot end the process from asyncluster's I/O thread")


def is_current() -> bool:
    return asyncio._get_running_loop() is loop()


def call_soon(callback: Callable[..., object], *args: object) -> None:
    loop().call_soon_threadsafe(callback, *args)


async def run(coroutine: Coroutine[Any, Any, T]) -> T:
    """Await ``coroutine`` on the I/O thread from any loop. Cancellation passes through."""
    if is_current():
        return await coroutine
    return await asyncio.wrap_future(asyncio.run_coroutine_threadsafe(coroutine, loop()))


def block(coroutine: Coroutine[Any, Any, T]) -> T:
    """Run ``coroutine`` on the I/O thread and wait for it. Ctrl-C cancels it."""
    try:
        check_may_block()
    except RuntimeError:
        coroutine.close()
        raise
    future = asyncio.run_coroutine_threadsafe(coroutine, loop())
    try:
        wait_for(future)
        return future.result()
    finally:
        future.cancel()


def shared_lock() -> threading.RLock:
    """Return a lock for state that this thread shares with the user's."""
    lock = threading.RLock()
    _shared_locks[id(lock)] = lock
    return lock


def wait_until(arrives: Callable[[float], object]) -> None:
    """Repeat ``arrives(timeout)``, a wait that may depend on this thread, until it returns true."""
    while not arrives(_NESTING_CHECK_SECONDS):
        if any((lock := known()) and lock._is_owned() for known in _shared_locks.valuerefs()):
            raise nested_call_error()


def wait_for(future: concurrent.futures.Future[Any]) -> None:
    def ends(timeout: float) -> bool:
        with contextlib.suppress(TimeoutError, concurrent.futures.CancelledError):
            concurrent.futures.Future.exception(future, timeout)  # an override would come back here
        return future.done()

    wait_until(ends)


def nested_call_error() -> RuntimeError:
    return RuntimeError(
        "a finaliser or signal handler made a blocking call in the middle of another call, and could never "
        "be answered; use sync.wrap(actor, wait=False) there, and do not wait for the result"
    )


def check_may_block() -> None:
    """Refuse to block a thread on which the answer depends."""
    running = asyncio._get_running_loop()
    if running is None or running not in serving_loops:
        return
    if running is _loop:
        raise RuntimeError(
            "a blocking call was made on asyncluster's I/O thread, probably in a future's callback, and "
            "could never be answered; hand the work to another thread"
        )
    raise RuntimeError(
        "a blocking call was made on the event loop that runs the cluster, and could never be answered; "
        "use the async API (see sync.unwrap), or move the call into asyncio.to_thread"
    )


@atexit.register
def _meet_finalisation() -> None:
    """Keep waking, so that finalisation ends this thread. Woken by a timer after it, uvloop would crash."""

    def wake_again() -> None:
        loop().call_later(_WAKE_SECONDS, wake_again)

    if _loop:
        call_soon(wake_again)


def _forget_in_child() -> None:
    global _lock, _loop
    forks.leave_alone(*serving_loops)
    serving_loops.clear()
    _shared_locks.clear()
    _lock, _loop = threading.RLock(), None


os.register_at_fork(after_in_child=_forget_in_child)
