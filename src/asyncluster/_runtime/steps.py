"""How a user's thread changes shared state: in a *step*, under the lock and with signal handlers deferred.

A step that is asked for in the middle of another is postponed. Postponed steps run before any later one.
"""

import functools
from collections import deque
from collections.abc import Callable
from typing import Any

from asyncluster._runtime import forks, io_thread
from asyncluster._runtime.interrupts import deferred
from asyncluster._runtime.lock import is_held, locked

postponed: deque[Callable[[], object]] = deque()
forks.in_child(postponed.clear)


def run(step: Callable[..., object], *args: Any) -> None:
    """Run ``step`` now or soon. It is fit for any thread at any moment."""
    if is_held():
        postpone(step, *args)
    else:
        deferred(run_locked, step, args)


def postpone(step: Callable[..., object], *args: Any) -> None:
    postponed.append(functools.partial(step, *args))
    io_thread.call_soon(catch_up)


@locked
def catch_up() -> None:
    for _ in range(len(postponed)):  # not those that are added meanwhile, which might never end
        postponed.popleft()()


@locked
def run_locked(step: Callable[..., object], args: tuple[Any, ...]) -> None:
    if postponed:
        catch_up()
    step(*args)
