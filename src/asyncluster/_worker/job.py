"""A job, as its worker sees it: a process to talk to, hand sockets to, and end."""

import asyncio
import contextlib
import math
import os
import socket
import time
from collections import deque
from collections.abc import Callable

from asyncluster._runtime import processes
from asyncluster._runtime.tasks import FairTimer
from asyncluster._wire import messages as m
from asyncluster._wire.causes import Cause, Code, because
from asyncluster._wire.debugging import Stop
from asyncluster._wire.keeping import CatchUp
from asyncluster._wire.observing import Output
from asyncluster._wire.peer import Peer, Received

BUSY_GRACE_SECONDS = 1.0  # for a job that is asked to end to finish its running method
_HANDOVER_RETRY_SECONDS = 0.05
_MAX_UNTOLD_STOPS = 100
_LOG_TAIL_BYTES = 2000
_LOG_TAIL_LINES = 10


class Job:
    """``cause`` is the first reason that anyone gave for ending it."""

    def __init__(
        self, tag: int, control: socket.socket, handover: socket.socket, on_change: Callable[[], object]
    ):
        self.tag = tag
        self.pid: int | None = None
        self.code: int | None = None
        self.cause: Cause | None = None
        self.was_too_slow = False  # to end by itself, and so was killed
        self.early_news: list[m.AboutJob] = []  # from before anyone was listening
        self.on_news: Callable[[m.AboutJob], object] = self.early_news.append
        self.ended = asyncio.Event()
        self.shortest_timeout = math.inf
        self.has_timeouts = asyncio.Event()
        self.control = Peer(control, self._receive, self._hung_up)
        self.on_output: Callable[[Output], object] = lambda _: None  # from the actors that it created
        self._creator: Peer | None = None
        self._untold_stops: deque[Stop] = deque(maxlen=_MAX_UNTOLD_STOPS)
        self._handover = handover
        self._on_change = on_change
        self._orphaned = False
        self._move_deadline: FairTimer | None = None
        self._deadline: FairTimer | None = None

    async def hand_over(self, sock: socket.socket, whose: bytes) -> None:
        """Give the job a caller's socket, and close our copy."""
        while True:
            try:
                socket.send_fds(self._handover, [whose], [sock.fileno()])
            except BlockingIOError:  # hundreds of callers are waiting for one method to end
                await asyncio.sleep(_HANDOVER_RETRY_SECONDS)
            else:
                sock.close()
                return

    def watch_stops(self, creator: Peer) -> None:
        self._creator = creator
        while self._untold_stops:
            creator.send(self._untold_stops.popleft())

    def tell_creator(self, stop: Stop) -> None:
        """Of this job, or of one that it has created."""
        if self._creator:
            self._creator.send(stop)
        else:
            self._untold_stops.append(stop)

    def end(self, request: m.End) -> None:
        if not request.graceful:
            self.kill(request.cause)
        elif self._deadline is None:
            self.control.send(request)
            self._kill_later(request.cause, BUSY_GRACE_SECONDS)

    def move(self, order: m.Move) -> None:
        if self._move_deadline:
            return
        self.control.send(order)
        cause = order.cause.then(Code.TOO_SLOW)
        self._move_deadline = FairTimer(order.deadline - time.monotonic(), lambda: self._cut_short(cause))

    def kill(self, cause: Cause | None = None) -> None:
        """Kill the job's process group. The rest of its descendants follow when it has exited."""
        self.cause = self.cause or cause
        if self.pid and not self.ended.is_set():
            processes.kill_group(self.pid)

    def orphan(self) -> None:
        """Its fork server has died, so no exit status will come: its socket closing has to do."""
        self._orphaned = True
        if self.control.goodbye:
            self.exited(None)

    def exited(self, code: int | None) -> None:
        if self.ended.is_set():
            return
        self.code = code
        self.control.read()  # its last words may say why
        if self.ended.is_set():
            return
        if code is None:  # else the fork server has seen to this
            self.kill()
            with contextlib.suppress(OSError):  # no descriptor to spare; it sweeps when the worker ends
                processes.kill_tagged(self.tag.__eq__)
        self.control.close()
        self._handover.close()
        for timer in filter(None, (self._deadline, self._move_deadline)):
            timer.cancel()
        self.ended.set()
        self._on_change()

    def _receive(self, received: Received) -> None:
        match message := received.message:
            case m.Ready(pid):
                self.pid = pid
                self._on_change()
            case m.Exiting(cause, seconds):
                self._kill_later(cause, seconds)
            case m.Constructed() | m.Trouble() | m.Moving() | m.Saved() | m.CallersAwaited() | CatchUp():
                self.on_news(message)
            case m.ShortestTimeout(seconds):
                self.shortest_timeout = seconds
                self.has_timeouts.set()
            case Output():
                self.on_output(message)
            case Stop():
                self.tell_creator(message)
            case _:
                raise received.unexpected()

    def _hung_up(self, goodbye: m.Goodbye) -> None:
        if self._orphaned or self.pid is None:
            self.exited(self.code)
        elif self._deadline is None:
            # Usually it has died, and its status is on the way. If not, it is of no more use.
            self._deadline = FairTimer(BUSY_GRACE_SECONDS, lambda: self.kill(because(Code.HUNG_UP)))

    def _kill_later(self, cause: Cause, seconds: float) -> None:
        self.cause = self.cause or cause
        if self._deadline:
            self._deadline.cancel()
        self._deadline = FairTimer(seconds, lambda: self._cut_short(cause))

    def _cut_short(self, cause: Cause) -> None:
        self.was_too_slow = True
        self.kill(cause)


def last_lines(path: str) -> str:
    """Return the end of a log, as a terminal would have shown it."""
    try:
        with open(path, "rb") as file:
            file.seek(max(0, os.fstat(file.fileno()).st_size - _LOG_TAIL_BYTES))
            text = file.read(_LOG_TAIL_BYTES).decode("utf-8", "replace")
    except OSError:
        return ""
    lines = [line.rstrip("\r").rpartition("\r")[2] for line in text.rstrip().split("\n")]
    return "\n".join(lines[-_LOG_TAIL_LINES:])
