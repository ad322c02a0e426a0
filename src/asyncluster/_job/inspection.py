"""What lets a worker, or a user with a debugger, see into a job, whatever the actor is doing."""

import _thread
import asyncio
import ctypes
import faulthandler
import os
import signal
import socket
import sys
from collections.abc import Callable, Iterable
from contextlib import AbstractContextManager
from typing import Any

from asyncluster._caller import deadlock
from asyncluster._caller.membership import inherited
from asyncluster._job import sampler
from asyncluster._wire.activity import Activity
from asyncluster._wire.debugging import PROFILE_SIGNAL
from asyncluster._wire.observing import ACTIVITY_SUFFIX, STACK_SIGNAL, STACK_SUFFIX
from asyncluster.errors import CallTimeoutError, RemoteError

_MAX_LISTED_AWAITS = 20
_PR_SET_PTRACER = 0x59616D61
_libc = ctypes.CDLL(None)

_pause: Callable[[], AbstractContextManager[None]]


def admit_worker(control: socket.socket) -> None:
    """Call it before the worker knows this process: by default its signals would kill it."""
    signal.signal(STACK_SIGNAL, signal.SIG_IGN)
    signal.signal(PROFILE_SIGNAL, signal.SIG_IGN)
    if sys.platform == "linux":  # Yama would keep the worker's py-spy out, as it is not our ancestor
        _libc.prctl(_PR_SET_PTRACER, control.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED), 0, 0, 0)


def allow_debugging(pause: Callable[[], AbstractContextManager[None]]) -> None:
    """``pause`` is entered for as long as a thread waits for the user."""
    global _pause
    _pause, sys.breakpointhook = pause, _stop


def _stop(*args: Any, **kwargs: Any) -> None:
    if os.environ.get("PYTHONBREAKPOINT") == "0":
        return
    if deadlock.hosted is None:
        raise RuntimeError("breakpoint() works in an actor's own process, and this is a child of one")
    from asyncluster._job import debugger

    debugger.stop_at(sys._getframe(1), _pause)


def after_failure(error: BaseException) -> None:
    """Stop where a call has raised, if the creator wants that. One from another call has stopped there."""
    is_own = isinstance(error, Exception) and not isinstance(error.__cause__, RemoteError)
    if is_own and (membership := inherited()) and membership.post_mortem:
        from bdb import BdbQuit

        from asyncluster._job import debugger

        if not isinstance(error, BdbQuit | CallTimeoutError | RemoteError):
            debugger.examine(error, _pause)


def expose(stem: str) -> Activity:
    """Make the files that the worker reads. An actor can do without them, as it must on a full disk."""
    signal.signal(PROFILE_SIGNAL, lambda *_: _thread.start_new_thread(sampler.sample, (stem,)))
    signal.siginterrupt(PROFILE_SIGNAL, False)
    try:
        # faulthandler writes from inside the signal handler, and so needs neither the GIL nor the loop.
        stack = os.open(stem + STACK_SUFFIX, os.O_WRONLY | os.O_CREAT | os.O_APPEND, 0o600)
        faulthandler.register(STACK_SIGNAL, stack, all_threads=True)
        return Activity(stem + ACTIVITY_SUFFIX)
    except OSError:
        return Activity()


def describe_awaits(tasks: Iterable[asyncio.Task[Any]]) -> str:
    """Say where each ``async def`` call is waiting. A thread's stack shows only the loop."""
    counts: dict[str, int] = {}
    for task in tasks:
        lines: list[str] = []
        waiter: Any = task.get_coro()
        while frame := getattr(waiter, "cr_frame", None):
            code = frame.f_code
            lines.insert(0, f'  File "{code.co_filename}", line {frame.f_lineno} in {code.co_name}\n')
            waiter = waiter.cr_await
        place = "".join(lines)
        counts[place] = counts.get(place, 0) + 1
    return "\n".join(
        f"{'1 call' if count == 1 else f'{count} calls'} awaiting (most recent call first):\n{place}"
        for place, count in list(counts.items())[:_MAX_LISTED_AWAITS]
    )
