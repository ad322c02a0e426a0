"""Showing the output of this process's actors on its own ``sys.stdout``.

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
from collections import deque
from collections.abc import Callable

from asyncluster._wire import messages as m
from asyncluster._wire.addresses import tidy
from asyncluster._wire.observing import Output

ECHO_VARIABLE = "ASYNCLUSTER_ECHO"
MAX_UNWRITTEN_CHARACTERS = 4 << 20
_POLL_SECONDS = 0.002
_FORK_SECONDS = 1.0

# Set in a job, whose own output is its log and nothing else: it passes its actors' output to its creator.
relay: Callable[[Output], object] | None = None


def is_wanted(given: bool | None) -> bool:
    if given is None:
        return tidy(os.environ.get(ECHO_VARIABLE, "")).lower() not in ("0", "false", "no", "off")
    if not isinstance(given, bool):
        raise TypeError(f"echo must be True or False, not {given!r}")
    return given


def label(request: m.Create) -> str:
    title = request.name or request.ref.class_name
    return f"{title if title.isprintable() else ascii(title)} {request.ref.job_id[:8]}"


def show(output: Output) -> None:
    if relay:
        relay(output)
    else:
        _printer.add(output.text)


async def shown() -> None:
    """Wait until all that has arrived is written."""
    while _printer.busy.locked():
        await asyncio.sleep(_POLL_SECONDS)


class _Printer:
    def __init__(self) -> None:
        self.busy = threading.Lock()  # held for as long as the thread runs
        self.writing = threading.RLock()
        self.closed = False
        self._lock = threading.Lock()
        self._queue: deque[str] = deque()
        self._size = self._dropped = 0

    def add(self, text: str) -> None:
        with self._lock:
            if self.closed:
                return
            self._queue.append(text)
            self._size += len(text)
            while self._size > MAX_UNWRITTEN_CHARACTERS:
                oldest = self._queue.popleft()
                self._size -= len(oldest)
                self._dropped += oldest.count("\n")
            if not self.busy.acquire(blocking=False):
                return
        try:
            # Jupyter would tie a `threading.Thread` to the cell that connected, not the one that is running.
            _thread.start_new_thread(self._drain, ())
        except RuntimeError:  # the interpreter is shutting down
            self._drain()

    def _drain(self) -> None:
        while True:
            with self._lock:
                if not self._queue:
                    self.busy.release()
                    return
                text = "".join(self._queue)
                if self._dropped:
                    text = f"[{self._dropped:,} lines from actors not shown; see `asyncluster logs`]\n{text}"
                self._queue.clear()
                self._size = self._dropped = 0
            with self.writing, contextlib.suppress(Exception):  # it may be closed, None, or anything at all
                encoding = getattr(sys.stdout, "encoding", None) or "utf-8"
                sys.stdout.write(text.encode(encoding, "replace").decode(encoding))
                sys.stdout.flush()


_printer = _Printer()


@atexit.register
def _finish() -> None:
    """A thread that is cut off while it holds the lock of ``sys.stdout`` would abort the interpreter."""
    _printer.closed = True
    with _printer.busy:
        pass


def _pause_for_fork() -> None:
    """Nor may a child inherit that lock held."""
    _printer.writing.acquire(timeout=_FORK_SECONDS)


def _resume_after_fork() -> None:
    with contextlib.suppress(RuntimeError):  # the pause timed out
        _printer.writing.release()


def _forget_in_child() -> None:
    global _printer, relay
    _printer, relay = _Printer(), None


os.register_at_fork(
    before=_pause_for_fork, after_in_parent=_resume_after_fork, after_in_child=_forget_in_child
)
