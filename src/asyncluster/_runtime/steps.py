"""How a user's thread changes shared state: in a *step*, under the lock and with signal handlers deferred.

A step that is asked for in the middle of another is postponed. Postponed steps run before any later one.
"""

import functools
from collections import deque
from collections.abc import Callable
from typing import Any

from asyncluster._runtime import forks, io_thread, lock
from asyncluster._runtime.interrupts import are_harmless, deferred
from asyncluster._runtime.lock import is_held, locked

postponed: deque[Callable[[], object]] = deque()
forks.in_child(postponed.clear)


def run(step: Callable[..., object], *args: Any) -> None:
    """Run ``step`` now or soon. It is fit for any thread at any moment."""
    if is_held():
        postpone(step, *args)
    else:
        run_now(step, args)


def run_now(step: Callable[..., object], args: tuple[Any, ...]) -> None:
    """As `run`, for a thread that is known not to hold the lock."""
    if postponed:
        deferred(catch_up)
    if are_harmless():
        lock.call(step, args)
    else:
        deferred(lock.call, step, args)


def postpone(step: Callable[..., object], *args: Any) -> None:
    postponed.append(functools.partial(step, *args))
    io_thread.call_soon(catch_up)


@locked
def catch_up() -> None:
    for _ in range(len(postponed)):  # not those that are added meanwhile, which might never end
        try:
            postponed[0]()  # which stays meanwhile, so that no later call joins a batch ahead of it
        finally:
            postponed.popleft()
