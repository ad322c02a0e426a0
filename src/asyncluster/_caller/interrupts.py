"""Keeping signal handlers out of the few lines that move a connection's bytes.

A `KeyboardInterrupt` between a ``recv`` and the use of its result would lose part of the stream,
and with it every call on that connection. And a handler that calls the actor, to save its state
say, needs the connection to be free.
"""

import _signal  # type: ignore[import-not-found]  # `signal` adds enum conversions that cost microseconds
import threading
from collections.abc import Callable
from typing import Any

_SIGNALS = [getattr(_signal, f"SIG{name}") for name in ("INT", "TERM", "HUP", "ALRM", "USR1", "USR2")]


class InterruptGuard:
    """Within ``with``, the usual signals' Python handlers run only inside `wait`, or else on leaving."""

    def __init__(self) -> None:
        self._handlers: dict[int, Any] = {}
        self._deferred: dict[int, Any] = {}  # frames, by signal
        self._immediate = False

    def __enter__(self) -> "InterruptGuard":
        if threading.get_ident() == threading.main_thread().ident:
            try:
                for number in _SIGNALS:
                    if callable(handler := _signal.getsignal(number)):
                        self._handlers[number] = handler
                        _signal.signal(number, self._intercept)
            except BaseException:  # from a handler that had not been replaced yet
                self.__exit__()
                raise
        return self

    def __exit__(self, *exc_info: object) -> None:
        try:
            for number, handler in reversed(self._handlers.items()):
                if _signal.getsignal(number) == self._intercept:  # unless a handler has installed another
                    _signal.signal(number, handler)
        finally:
            self._immediate = True
        if self._deferred:
            self._run_deferred()

    def wait(self, function: Callable[[int], object], milliseconds: int) -> None:
        """Call ``function``, which only waits, and so may be interrupted."""
        try:
            self._immediate = True
            self._run_deferred()
            function(milliseconds)
        finally:
            self._immediate = False

    def _intercept(self, number: int, frame: Any) -> None:
        if self._immediate:
            self._handlers[number](number, frame)
        else:
            self._deferred[number] = frame

    def _run_deferred(self) -> None:
        if self._deferred:
            number, frame = self._deferred.popitem()
            try:
                self._handlers[number](number, frame)
            finally:
                self._run_deferred()
