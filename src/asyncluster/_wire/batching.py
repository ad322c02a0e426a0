"""Keeping things back so that they share a write, but never for long."""

import weakref
from collections.abc import Callable
from typing import Generic, TypeVar

from asyncluster._runtime import io_thread
from asyncluster.errors import ResourceError

T = TypeVar("T")

MAX_ITEMS = 128
MAX_HOLD_SECONDS = 0.002


class Batch(Generic[T]):
    """``flush`` takes the ``items`` out. It is called when they are many, and by the I/O thread in time."""

    def __init__(self, flush: Callable[[], object]) -> None:
        self.items: list[T] = []
        self._flush = weakref.WeakMethod(flush)  # or the owner would be in a cycle, and be freed late
        self._is_timer_set = False
        self._has_grown = False  # since the timer last went off

    def add(self, item: T) -> bool:
        """Returns whether it is the first. It takes no lock, and a signal handler may raise at any point."""
        items = self.items
        items.append(item)
        if (count := len(items)) == 1:
            self._has_grown = True
        if not self._is_timer_set:
            self._set_timer()
        if count >= MAX_ITEMS:
            self.flush()
        return count == 1

    def flush(self) -> None:
        if self.items and (flush := self._flush()):
            flush()

    def _set_timer(self) -> None:
        try:
            self._is_timer_set = True
            io_thread.call_soon(io_thread.loop().call_later, MAX_HOLD_SECONDS, self._flush_overdue)
        except BaseException as error:
            self._is_timer_set = False
            self.flush()
            if not isinstance(error, ResourceError):  # which says that there can be no I/O thread
                raise

    def _flush_overdue(self) -> None:
        if self._has_grown:  # `add` would only wake this thread once more, to set the timer again
            io_thread.loop().call_later(MAX_HOLD_SECONDS, self._flush_overdue)
        else:
            self._is_timer_set = False
        self._has_grown = False
        self.flush()
