"""The clock behind ``checkpoint_every=timedelta(...)``."""

import asyncio
from collections.abc import Callable

from asyncluster._runtime import io_thread

# A checkpoint is overdue when it is late by another period, within these bounds.
_MIN_LATE_SECONDS, _MAX_LATE_SECONDS = 1.0, 300.0


class Clock:
    """Calls ``ring`` on the job's loop. ``seconds_unsaved`` and ``warn`` are called on the I/O thread."""

    def __init__(
        self,
        period: float,
        ring: Callable[[], object],
        seconds_unsaved: Callable[[], float],
        warn: Callable[[str], object],
    ) -> None:
        self._period, self._ring, self._seconds_unsaved, self._warn = period, ring, seconds_unsaved, warn
        self._limit = period + min(max(period, _MIN_LATE_SECONDS), _MAX_LATE_SECONDS)

    def start(self, loop: asyncio.AbstractEventLoop) -> None:
        def tick() -> None:
            loop.call_later(self._period, tick)
            self._ring()

        loop.call_later(self._period, tick)
        io_thread.call_soon(self._check_overdue)  # there, since the loop is what would stand still

    def _check_overdue(self) -> None:
        if (waited := self._seconds_unsaved()) < self._limit:
            io_thread.loop().call_later(self._limit - waited, self._check_overdue)
        else:
            self._warn(
                f"has taken no checkpoint for {waited:.0f} s, since checkpoint_every waits for the "
                "running method to end; call asyncluster.checkpoint_here() inside a long method"
            )
