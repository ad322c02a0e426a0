"""Staying awake a moment for the peer's next frame.

Going to sleep and being woken, at both ends, is about a third of a small call's round trip. Each
wait in vain doubles the number of chances that are then passed up. So a peer that is slower than
`POLLING_SECONDS`, or that needs this very core, hardly pays for it, and an idle one not at all.
"""

import asyncio
from collections.abc import Callable, Container
from time import monotonic

POLLING_SECONDS = 0.00015
_MAX_BACK_OFF = 256


class Polling:
    def __init__(self) -> None:
        self._to_skip = 1
        self._back_off = 1

    def is_due(self) -> bool:
        """Whether to take this chance, with one of the other two methods."""
        if self._to_skip:
            self._to_skip -= 1
            return False
        return True

    def spin(self, poll: Callable[[int], object]) -> bool:
        """Hold this thread until ``poll(0)`` finds something, and return whether it did."""
        deadline = monotonic() + POLLING_SECONDS
        while not poll(0):
            if monotonic() > deadline:
                self._missed()
                return False
        self._back_off = self._back_off // 2 or 1
        return True

    def keep_turning(self, loop: asyncio.AbstractEventLoop, pending: Container[int], key: int) -> None:
        """Keep ``loop`` from sleeping while ``key`` is in ``pending``. It serves all else meanwhile."""
        loop.call_soon(self._turn, loop, pending, key, monotonic() + POLLING_SECONDS, 0)

    def _turn(
        self, loop: asyncio.AbstractEventLoop, pending: Container[int], key: int, deadline: float, polls: int
    ) -> None:
        if key in pending and monotonic() < deadline:
            loop.call_soon(self._turn, loop, pending, key, deadline, polls + 1)
        elif key in pending or polls < 2:  # with the reply there at the first poll, it would not have slept
            self._missed()
        else:
            self._back_off = self._back_off // 2 or 1

    def _missed(self) -> None:
        self._to_skip = self._back_off
        self._back_off = min(2 * self._back_off, _MAX_BACK_OFF)
