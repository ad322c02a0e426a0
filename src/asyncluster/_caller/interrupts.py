"""Keeping Ctrl-C out of the few lines that move a connection's bytes.

A `KeyboardInterrupt` between a ``recv`` and the use of its result would lose part of the stream,
and with it every call on that connection.
"""

import _signal  # type: ignore[import-not-found]  # `signal` wraps it in enum conversions that cost microseconds
import threading
from collections.abc import Callable
from typing import Any

_SIGINT = _signal.SIGINT


class InterruptGuard:
    """Within ``with``, SIGINT's handler runs only inside `wait`, or else on leaving."""

    _handler: Any = None
    _deferred: tuple[Any, ...] | None = None
    _waiting = False

    def __enter__(self) -> "InterruptGuard":
        if threading.get_ident() == threading.main_thread().ident:
            handler = _signal.getsignal(_SIGINT)
            if callable(handler):
                self._handler = handler
                _signal.signal(_SIGINT, self._intercept)
        return self

    def __exit__(self, *exc_info: object) -> None:
        if self._handler:
            installed = _signal.signal(_SIGINT, self._handler)
            if installed != self._intercept:  # the user's handler has put another in its place
                _signal.signal(_SIGINT, installed)
            if self._deferred:
                self._handler(*self._deferred)

    def wait(self, function: Callable[[], object]) -> None:
        """Call ``function``, which only waits, and so may be interrupted."""
        try:
            self._waiting = True
            if deferred := self._deferred:
                self._deferred = None
                self._handler(*deferred)
            function()
        finally:
            self._waiting = False

    def _intercept(self, *arguments: Any) -> None:
        if self._waiting:
            self._handler(*arguments)
        else:
            self._deferred = arguments
