"""What lets a worker see into its job, whatever the actor is doing."""

import asyncio
import faulthandler
import os
import signal
from collections.abc import Iterable
from typing import Any

from asyncluster._wire.activity import Activity
from asyncluster._wire.observing import ACTIVITY_SUFFIX, STACK_SIGNAL, STACK_SUFFIX

_MAX_LISTED_AWAITS = 20


def ignore_stack_signal() -> None:
    """Call it before the worker knows this process: by default the signal would kill it."""
    signal.signal(STACK_SIGNAL, signal.SIG_IGN)


def expose(stem: str) -> Activity:
    """Make the files that the worker reads. An actor can do without them, as it must on a full disk."""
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
