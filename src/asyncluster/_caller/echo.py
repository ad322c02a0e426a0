"""Showing the output of this process's actors on its own ``sys.stdout`` or ``sys.stderr``.

A terminal or a pipe may block for as long as it likes, so the I/O thread leaves the writing to a
thread that exists only while there is something to write.
"""

import _thread
import asyncio
import atexit
import contextlib
import os
import sys
import threading
import time
from collections import deque
from collections.abc import Callable
from typing import Final

from asyncluster._caller.membership import Echo
from asyncluster._runtime import forks
from asyncluster._runtime.lock import locked
from asyncluster._wire import messages as m
from asyncluster._wire.addresses import tidy
from asyncluster._wire.observing import Output

ECHO_VARIABLE = "ASYNCLUSTER_ECHO"
STDERR: Final = "stderr"
MAX_UNWRITTEN_CHARACTERS = 4 << 20
_POLL_SECONDS = 0.002
_FORK_SECONDS = 1.0

# Set in a job, whose own output is its log and nothing else: it tells its creator of its actors.
relay: Callable[[m.Message], object] | None = None


def choice(given: Echo | None) -> Echo:
    if given is None:
        text = tidy(os.environ.get(ECHO_VARIABLE, "")).lower()
        return STDERR if text == STDERR else text not in ("0", "false", "no", "off")
    if not (isinstance(given, bool) or given == STDERR):
        raise TypeError(f"echo must be True, False or 'stderr', not {given!r}")
    return given


def label(request: m.Create) -> str:
    title = request.name or request.ref.class_name
    if gang := request.ref.gang:
        title = f"{gang.name or title}[{gang.rank}]"
    return f"{title if title.isprintable() else ascii(title)} {request.ref.job_id[:8]}"


def show(output: Output, *, to_stderr: bool) -> None:
    if relay:
        relay(output)
    else:
        _printer.to_stderr = to_stderr
        _printer.add(output.text)


async def shown() -> None:
    """Wait until all that has arrived is written."""
    while _printer.is_busy:
        await asyncio.sleep(_POLL_SECONDS)


class _Printer:
    def __init__(self) -> None:
        self.is_busy = False  # for as long as the thread runs
        self.writing = threading.RLock()
        self.closed = self.to_stderr = False
        self._queue: deque[str] = deque()
        self._size = self._dropped = 0

    def add(self, text: str) -> None:
        if not self.closed and self._append(text):
            try:
                # Jupyter would tie a `threading.Thread` to the cell that connected, not the running one.
                _thread.start_new_thread(self._drain, ())
            except RuntimeError:  # the interpreter is shutting down
                self._drain()

    @locked
    def _append(self, text: str) -> bool:
        """Returns whether a thread has to be started."""
        self._queue.append(text)
        self._size += len(text)
        while self._size > MAX_UNWRITTEN_CHARACTERS:
            oldest = self._queue.popleft()
            self._size -= len(oldest)
            self._dropped += oldest.count("\n")
        was_busy, self.is_busy = self.is_busy, True
        return not was_busy

    @locked
    def _take(self) -> str:
        text = "".join(self._queue)
        if self._dropped:
            text = f"[{self._dropped:,} lines from actors not shown; see `asyncluster logs`]\n{text}"
        self._queue.clear()
        self._size = self._dropped = 0
        self.is_busy = bool(text)
        return text

    def _drain(self) -> None:
        while text := self._take():
            with self.writing, contextlib.suppress(Exception):  # it may be closed, None, or anything at all
                stream = sys.stderr if self.to_stderr else sys.stdout
                encoding = getattr(stream, "encoding", None) or "utf-8"
                stream.write(text.encode(encoding, "replace").decode(encoding))
                stream.flush()


_printer = _Printer()


@atexit.register
def _finish() -> None:
    """A thread that is cut off while it holds the lock of ``sys.stdout`` would abort the interpreter."""
    _printer.closed = True
    while _printer.is_busy:
        time.sleep(_POLL_SECONDS)


def _pause_for_fork() -> None:
    """Nor may a child inherit that lock held."""
    _printer.writing.acquire(timeout=_FORK_SECONDS)


def _resume_after_fork() -> None:
    with contextlib.suppress(RuntimeError):  # the pause timed out, or this is the child
        _printer.writing.release()


@forks.in_child
def _forget_in_child() -> None:
    global _printer, relay
    _printer, relay = _Printer(), None


forks.around(_pause_for_fork, _resume_after_fork)
