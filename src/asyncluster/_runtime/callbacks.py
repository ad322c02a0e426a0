"""The thread that runs futures' callbacks, so that none of them can hold up a call.

They run one at a time and in order. But a thread that one callback has kept for `STUCK_SECONDS` is left
to it, and a new thread takes the others.
"""

import asyncio
import contextlib
import queue
from collections.abc import Callable

from asyncluster._runtime import forks, io_thread
from asyncluster._runtime.tasks import logger

STUCK_SECONDS = 1.0


class _Runner:
    def __init__(self) -> None:
        self.waiting: queue.SimpleQueue[Callable[[], object]] = queue.SimpleQueue()
        self.is_watched = False
        self._threads = 0  # that were ever started; only the last takes callbacks
        self._started = 0  # callbacks

    def watch(self, started_before: int | None = None) -> None:
        """On the I/O thread: see that a thread is taking the callbacks, for as long as any are waiting."""
        if started_before is None and self.is_watched:
            return
        self.is_watched = False  # before looking, so that whoever adds one after that comes here again
        if not self.waiting.empty():
            self.is_watched = True
            if not self._threads or self._started == started_before:
                with contextlib.suppress(RuntimeError):  # the system has no thread just now
                    io_thread.start_thread("asyncluster-callbacks", self._serve, self._threads + 1)
                    self._threads += 1
            io_thread.loop().call_later(STUCK_SECONDS, self.watch, self._started)

    def _serve(self, number: int) -> None:
        while number >= self._threads:
            self._call(self.waiting.get())

    def _call(self, callback: Callable[[], object]) -> None:
        self._started += 1
        try:
            callback()
        except BaseException:
            logger.exception("a future's callback failed")


_runner = _Runner()


def run(callback: Callable[[], object]) -> None:
    """For any thread, with or without the lock."""
    _runner.waiting.put(callback)
    if not _runner.is_watched:
        io_thread.call_soon(_runner.watch)


async def catch_up() -> None:
    """Wait until the callbacks that are due have begun."""
    if _runner.is_watched or not _runner.waiting.empty():
        reached = asyncio.get_running_loop().create_future()
        run(lambda: io_thread.wake_from_any_thread(reached))
        await reached


@forks.in_child
def _forget() -> None:
    global _runner
    forks.leave_alone(_runner)
    _runner = _Runner()
