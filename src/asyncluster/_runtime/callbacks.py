"""Threads for what follows the end of a call, so that none of it can hold up another call."""

import asyncio
import atexit
import contextlib
import queue
import threading
import time
from collections.abc import Callable

from asyncluster._runtime import forks, io_thread
from asyncluster._runtime.tasks import logger

STUCK_SECONDS = 1.0
_POLL_SECONDS = 0.002


class Runner:
    """Runs callbacks one at a time and in order, on a thread that it starts when it is first needed.

    But a thread that one callback has kept for `STUCK_SECONDS` is left to it, and a new one takes the others.
    """

    def __init__(self, name: str) -> None:
        self._name = name
        self._start_afresh()
        forks.in_child(self._start_afresh)

    def _start_afresh(self) -> None:
        forks.leave_alone(dict(vars(self)))
        self._waiting: queue.SimpleQueue[Callable[[], object]] = queue.SimpleQueue()
        self._unfinished: list[None] = []  # one for each callback that is waiting or running
        self._is_watched = False
        self._threads = 0  # that were ever started; only the last takes callbacks
        self._begun = 0

    def run(self, callback: Callable[[], object]) -> None:
        """For any thread, with or without the lock."""
        self._unfinished.append(None)
        self._waiting.put(callback)
        if not self._is_watched:
            io_thread.call_soon(self._watch)

    async def all_begun(self) -> None:
        if self._unfinished:
            reached = asyncio.get_running_loop().create_future()
            self.run(lambda: io_thread.wake_from_any_thread(reached))
            await reached

    def wait_for_those_before(self) -> None:
        """Block until the callbacks that are waiting now have run, or are stuck."""
        if self._unfinished and threading.current_thread().name != self._name:
            reached: queue.SimpleQueue[None] = queue.SimpleQueue()
            self.run(lambda: reached.put(None))
            with contextlib.suppress(queue.Empty):
                reached.get(timeout=None if self._threads else STUCK_SECONDS)

    def wait_until_idle(self) -> None:
        while self._unfinished:
            with contextlib.suppress(queue.Empty):
                if not self._threads:  # Python starts none as it ends
                    self._call(self._waiting.get_nowait())
            time.sleep(_POLL_SECONDS)

    def _watch(self, begun_before: int | None = None) -> None:
        """On the I/O thread: see that a thread is taking the callbacks, for as long as any are waiting."""
        if begun_before is None and self._is_watched:
            return
        self._is_watched = False  # before looking, so that whoever adds one after that comes here again
        if not self._waiting.empty():
            self._is_watched = True
            if not self._threads or self._begun == begun_before:
                with contextlib.suppress(RuntimeError):  # the system has no thread just now
                    number = self._threads + 1
                    threading.Thread(target=self._serve, args=[number], name=self._name, daemon=True).start()
                    self._threads = number
            io_thread.loop().call_later(STUCK_SECONDS, self._watch, self._begun)

    def _serve(self, number: int) -> None:
        while number >= self._threads:
            self._call(self._waiting.get())

    def _call(self, callback: Callable[[], object]) -> None:
        self._begun += 1
        try:
            callback()
        except BaseException:
            logger.exception("a future's callback failed")
        finally:
            self._unfinished.pop()


users = Runner("asyncluster-callbacks")
wakers = Runner("asyncluster-wakers")  # for `concurrent.futures.wait`, which must not wait for those

atexit.register(users.wait_until_idle)
