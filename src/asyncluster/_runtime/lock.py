"""The process's one lock. docs/design.md has the rule for concurrency that rests on it.

It guards all that the user's threads share with the I/O thread: calls, connections, the session and
shared memory. Code that holds it waits for nothing, takes no other lock and calls no user code. Nor may
a finaliser run there, since that could wait for any lock, so automatic collection rests meanwhile.
"""

import functools
import gc
import threading
from collections.abc import Callable
from typing import Any, ParamSpec, TypeVar

P = ParamSpec("P")
T = TypeVar("T")

LOCK: Any = threading.RLock()

# Outside our own code, true only in what has interrupted it all the same, such as a rare signal's handler.
is_held: Callable[[], bool] = LOCK._is_owned


def call(function: Callable[..., T], args: tuple[Any, ...]) -> T:
    """Call ``function`` under the lock, which this thread does not hold yet."""
    was_collecting = False
    try:  # not `with`: in Python 3.14, Ctrl-C can land between its acquiring and its block
        LOCK.acquire()
        was_collecting = gc.isenabled()
        gc.disable()
        return function(*args)
    finally:
        try:
            if was_collecting:
                gc.enable()
        finally:
            try:  # noqa: SIM105
                LOCK.release()
            except RuntimeError:  # the wait for it was interrupted
                pass


def locked(function: Callable[P, T]) -> Callable[P, T]:
    """Have ``function`` run under the lock."""

    @functools.wraps(function)
    def under_lock(*args: P.args, **kwargs: P.kwargs) -> T:
        if is_held():
            return function(*args, **kwargs)
        return call(functools.partial(function, **kwargs) if kwargs else function, args)

    return under_lock
