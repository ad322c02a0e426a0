"""How a user's thread changes shared state: in a *step*, which is whole or has not begun.

A step runs under the lock, with signal handlers deferred. One that cannot have the lock, as in a
finaliser that has interrupted another, is postponed. Postponed steps run before any later one.
"""

import functools
from collections import deque
from collections.abc import Callable
from typing import Any

from asyncluster._runtime import forks, io_thread, lock
from asyncluster._runtime.interrupts import deferred
from asyncluster._runtime.lock import BUSY

postponed: deque[Callable[[], object]] = deque()
forks.in_child(postponed.clear)


def run(step: Callable[..., object], *args: Any) -> None:
    """Run ``step`` now or soon. It never waits for long, and so is fit for a finaliser."""
    if attempt(step, args) is BUSY:
        postpone(step, *args)


def attempt(step: Callable[..., Any], arguments: tuple[Any, ...]) -> Any:
    """Run ``step`` now, or return `BUSY`."""
    return deferred(lock.attempt, step, arguments) if catch_up() else BUSY


def catch_up() -> bool:
    """Run the postponed steps, and return whether that could be done."""
    return not postponed or deferred(lock.attempt, _run_postponed, ()) is not BUSY


def postpone(step: Callable[..., object], *args: Any) -> None:
    postponed.append(functools.partial(step, *args))
    io_thread.call_soon(_run_postponed)


@lock.locked
def _run_postponed() -> None:
    while postponed:
        postponed.popleft()()
