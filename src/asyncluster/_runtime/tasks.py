"""Ownership of background tasks, and timeouts that are fair to the peer."""

import asyncio
import contextlib
import logging
from collections.abc import Awaitable, Callable, Coroutine, Iterator
from typing import Any, TypeVar

T = TypeVar("T")

logger = logging.getLogger("asyncluster")

_TIMER_STEPS = 10

_failing_duties: set[str] = set()


class Tasks:
    """Keeps tasks alive, reports their exceptions, and cancels them together."""

    def __init__(self) -> None:
        self._tasks: set[asyncio.Task[Any]] = set()

    def spawn(self, coroutine: Coroutine[Any, Any, T]) -> asyncio.Task[T]:
        # Not create_task: a loop's task factory is for the user's own tasks.
        task = asyncio.Task(coroutine, loop=asyncio.get_running_loop())
        self._tasks.add(task)
        task.add_done_callback(self._finished)
        return task

    def _finished(self, task: asyncio.Task[Any]) -> None:
        self._tasks.discard(task)
        if not task.cancelled() and (error := task.exception()):
            logger.error("a background task failed", exc_info=error)

    def cancel(self) -> None:
        for task in self._tasks:
            task.cancel()

    async def close(self) -> None:
        """Cancel every task and wait until all have ended."""
        while self._tasks:
            self.cancel()
            await asyncio.wait(self._tasks)


async def off_loop(function: Callable[[], T], *, to_the_end: bool = False) -> T:
    """`asyncio.to_thread`, but on this thread once the main one has returned and executors refuse work.

    With ``to_the_end``, cancellation waits for the thread, so that it writes nothing after a clean-up.
    """
    try:
        running = asyncio.get_running_loop().run_in_executor(None, function)
    except RuntimeError:
        return function()
    return await (wait_out(running) if to_the_end else running)


async def shielded(running: asyncio.Future[T]) -> T:
    """`asyncio.shield`, which since Python 3.14 logs a failure that comes after the wait was cancelled."""
    running.add_done_callback(lambda _: running.cancelled() or running.exception())
    await asyncio.wait([running])
    return running.result()


async def wait_out(running: asyncio.Future[T]) -> T:
    """Await ``running``. Cancellation, however often it comes, waits until that has ended."""
    try:
        await asyncio.wait([running])
    except asyncio.CancelledError:
        while not running.done():
            with contextlib.suppress(asyncio.CancelledError):
                await asyncio.wait([running])
        running.exception()  # nobody wants the outcome any more
        raise
    return running.result()


@contextlib.contextmanager
def one_round(duty: str) -> Iterator[None]:
    """One round of a recurring ``duty``, whose later rounds must outlive a shortage of descriptors.

    That shows as an `ImportError` where it meets the late import of an extension module.
    """
    try:
        yield
    except (OSError, ImportError) as error:
        if duty not in _failing_duties:
            _failing_duties.add(duty)
            logger.warning("cannot %s just now, and will keep trying: %s; see `ulimit -n`", duty, error)
    else:
        _failing_duties.discard(duty)


def wake(future: asyncio.Future[None]) -> None:
    if not future.done():
        future.set_result(None)


class FairTimer:
    """Calls back after ``seconds``, in which time that this loop stood still hardly counts.

    The wait is cut into steps, and a pause of any length uses up one of them. So a peer is not
    blamed for an answer that we were too busy to read.
    """

    def __init__(self, seconds: float, callback: Callable[[], object]) -> None:
        self._interval = seconds / _TIMER_STEPS
        self._callback = callback
        self._step(_TIMER_STEPS)

    def _step(self, left: int) -> None:
        if left:
            self._handle = asyncio.get_running_loop().call_later(self._interval, self._step, left - 1)
        else:
            self._callback()

    def cancel(self) -> None:
        self._handle.cancel()


async def patiently(seconds: float, awaitable: Awaitable[T]) -> T:
    """`asyncio.wait_for` on a `FairTimer`."""
    async with asyncio.timeout(None) as deadline:
        timer = FairTimer(seconds, lambda: deadline.reschedule(0))
        try:
            return await awaitable
        finally:
            timer.cancel()
