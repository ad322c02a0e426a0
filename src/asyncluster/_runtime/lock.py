"""The process's one lock. docs/design.md has the rule for concurrency that rests on it.

It guards all that the user's threads share with the I/O thread: calls, connections, the session and
shared memory. Code that holds it waits for nothing, takes no other lock and calls no user code.
"""

import functools
import threading
from collections.abc import Callable
from typing import Any, ParamSpec, TypeVar

P = ParamSpec("P")
T = TypeVar("T")

PATIENCE_SECONDS = 1.0
BUSY: Any = object()

LOCK: Any = threading.RLock()

# Outside our own code, true only in a finaliser or signal handler that has interrupted it.
is_held: Callable[[], bool] = LOCK._is_owned
acquire, release = LOCK.acquire, LOCK.release

# Neither of these uses `with`: in Python 3.14, Ctrl-C can land between its acquiring and its block.


def locked(function: Callable[P, T]) -> Callable[P, T]:
    """Have ``function`` run under the lock."""

    @functools.wraps(function)
    def under_lock(*args: P.args, **kwargs: P.kwargs) -> T:
        if is_held():
            return function(*args, **kwargs)
        try:
            acquire()
            return function(*args, **kwargs)
        finally:
            try:  # noqa: SIM105
                release()
            except RuntimeError:  # the wait for it was interrupted
                pass

    return under_lock


def attempt(function: Callable[..., T], arguments: tuple[Any, ...]) -> T:
    """Run ``function`` under the lock, or return `BUSY` where waiting for the lock might never end.

    That is so if this thread holds it further down its stack, and if another keeps it for long: that
    one may be in a finaliser that wants a lock of ours, such as a logging handler's.
    """
    if is_held():
        return BUSY  # type: ignore[no-any-return]
    try:
        return function(*arguments) if acquire(True, PATIENCE_SECONDS) else BUSY
    finally:
        try:  # noqa: SIM105
            release()
        except RuntimeError:
            pass
