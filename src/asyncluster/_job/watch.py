"""Leaving word of the running call where the worker can read it, and ending calls at their timeout.

The page names the call that is running in a slice. Between slices it names the only task, or as a guess
the one that is due first. So a caller learns which call a crash belongs to, and which had not started.

The worker watches the deadline. It sends a signal, at which a plain method gets `Expired`, and kills the
job if that does not help. A task is cancelled by a timer of the job's own loop.
"""

import asyncio
import contextlib
import heapq
import itertools
import math
import signal
import traceback
from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass
from time import monotonic
from types import CoroutineType, FrameType
from typing import Any

from asyncluster._job.caller import Request
from asyncluster._runtime import interrupts, lock
from asyncluster._wire import calls
from asyncluster._wire.activity import (
    CALL,
    CALLER,
    DEADLINE,
    IS_GUESS,
    LAST_STARTED,
    PAUSES,
    TIMEOUT,
    Activity,
)
from asyncluster._wire.observing import DEADLINE_SIGNAL
from asyncluster.errors import CallTimeoutError

_TIMED = calls.CALL, calls.NEXT
_PAUSE_SECONDS = 0.1  # between looks at a task's deadline, while a thread is in the debugger
_UNBREAKABLE = lock.call.__code__, interrupts.deferred.__code__


class Expired(BaseException):
    """The call has run past its timeout."""


@dataclass(slots=True)
class _TimedTask:
    request: Request
    seconds: float
    deadline: float
    timer: asyncio.TimerHandle
    stack: str | None = None  # once it has been cancelled for its time


def _call(function: Callable[..., object], args: Any, kwargs: dict[str, Any]) -> object:
    """`Expired` is raised only above this frame."""
    return function(*args, **kwargs)


class Watch:
    """``timeout`` is the actor's own. ``announce`` tells the worker of one shorter than any before."""

    def __init__(self, timeout: float | None, announce: Callable[[float], object]) -> None:
        self.cells = Activity().cells
        self._default, self._announce = timeout or 0.0, announce
        self._shortest = math.inf
        self._stack: str | None = None  # of the plain method that has been sent `Expired`
        self._tasks: dict[asyncio.Task[None], _TimedTask] = {}
        self._due: list[tuple[float, int, asyncio.Task[None]]] = []  # a heap, in which ended ones may linger
        self._paused_since = 0.0
        self._serials = itertools.count()

    @property
    def running_call(self) -> tuple[int, ...]:
        cells = self.cells
        return (int(cells[CALLER]), int(cells[CALL])) if cells[CALL] and not cells[IS_GUESS] else ()

    def name(self, request: Request, *, is_guess: bool = False) -> None:
        cells, caller = self.cells, request.caller
        cells[CALLER], cells[LAST_STARTED], cells[IS_GUESS] = caller.number, caller.last_started, is_guess
        cells[CALL] = request.call_id

    def clear(self) -> None:
        self.cells[CALL] = self.cells[DEADLINE] = 0.0

    @contextlib.contextmanager
    def paused(self) -> Iterator[None]:
        """For any thread that waits for a debugger. Every deadline stands still meanwhile."""
        self._count_pause(1)
        try:
            yield
        finally:
            self._count_pause(-1)

    @lock.locked
    def _count_pause(self, change: int) -> None:
        cells, since, self._paused_since = self.cells, self._paused_since, monotonic()
        if cells[PAUSES]:
            seconds = self._paused_since - since
            for timed in list(self._tasks.values()):
                timed.deadline += seconds
            if cells[DEADLINE]:
                cells[DEADLINE] += seconds
        cells[PAUSES] += change

    def _is_over(self, deadline: float) -> bool:
        return deadline <= monotonic() and not self.cells[PAUSES]

    # Plain methods, and the first step of the others

    def call(self, request: Request, function: Callable[..., object], args: Any, kwargs: Any) -> object:
        seconds = request.extras.get(calls.TIMEOUT, self._default) if request.extras else self._default
        if not seconds or request.operation not in _TIMED:
            return function(*args, **kwargs)
        if seconds < self._shortest:
            if self._shortest == math.inf:
                signal.signal(DEADLINE_SIGNAL, self._interrupt)
            self._announce(seconds)
            self._shortest = seconds
        cells, result = self.cells, None
        cells[TIMEOUT], cells[DEADLINE] = seconds, monotonic() + seconds
        try:
            result = _call(function, args, kwargs)
        except BaseException:
            if self._stack is None:
                raise
        finally:
            if type(result) is not CoroutineType:
                cells[DEADLINE] = 0.0
        if self._stack is not None:  # whatever it has made of `Expired`
            stack, self._stack = self._stack, None
            raise _timeout_error(request, seconds, stack)
        return result

    def _interrupt(self, number: int, frame: FrameType | None) -> None:
        if self._stack is not None or not (self.cells[DEADLINE] and self._is_over(self.cells[DEADLINE])):
            return
        frames = []
        while frame and frame.f_code is not _call.__code__:
            if frame.f_code in _UNBREAKABLE:
                return
            frames.append(frame)
            frame = frame.f_back
        if frame:
            self._stack = _describe(frames[::-1])
            raise Expired

    # Tasks

    def add_task(self, task: asyncio.Task[None], request: Request) -> None:
        """The call whose first step has just run goes on."""
        if deadline := self.cells[DEADLINE]:
            timer = task.get_loop().call_later(deadline - monotonic(), self._expire, task)
            self._tasks[task] = _TimedTask(request, self.cells[TIMEOUT], deadline, timer)
            heapq.heappush(self._due, (deadline, next(self._serials), task))

    def forget_task(self, task: asyncio.Task[None]) -> None:
        self.clear()  # the next slice names another
        if timed := self._tasks.pop(task, None):
            timed.timer.cancel()
            if len(self._due) > 2 * len(self._tasks):
                self._due = sorted(entry for entry in self._due if entry[2] in self._tasks)

    def timeout_of(self, task: asyncio.Task[None]) -> CallTimeoutError | None:
        timed = self._tasks.get(task)
        if timed and (timed.stack is not None or self._is_over(timed.deadline)):
            return _timeout_error(timed.request, timed.seconds, timed.stack or "")
        return None

    def overdue(self, request: Request) -> CallTimeoutError | None:
        """For an ``async def`` that has ended in its first step, where nothing could cancel it."""
        return (
            _timeout_error(request, self.cells[TIMEOUT], "") if self._is_over(self.cells[DEADLINE]) else None
        )

    def name_task(self, running: Collection[tuple[Request, float]]) -> None:
        """At the end of a slice that leaves tasks running."""
        while self._due and self._due[0][2] not in self._tasks:
            heapq.heappop(self._due)
        if self._due:
            timed = self._tasks[self._due[0][2]]
            self.name(timed.request, is_guess=len(running) > 1)
            # A plain method may have kept the loop past the deadline, and the task is yet to be told.
            deadline = max(timed.deadline, monotonic()) if timed.stack is None else timed.deadline
            self.cells[TIMEOUT], self.cells[DEADLINE] = timed.seconds, deadline
        elif len(running) == 1:
            self.name(next(iter(running))[0])

    def _expire(self, task: asyncio.Task[None]) -> None:
        timed = self._tasks[task]
        if not self._is_over(timed.deadline):  # it has been put off
            seconds = _PAUSE_SECONDS if self.cells[PAUSES] else timed.deadline - monotonic()
            timed.timer = task.get_loop().call_later(seconds, self._expire, task)
            return
        timed.stack, timed.deadline = _describe(_awaiting(task)), monotonic()
        task.cancel()


def _awaiting(task: asyncio.Task[None]) -> Iterator[FrameType]:
    waiter: Any = task.get_coro()
    while frame := getattr(waiter, "cr_frame", None):
        yield frame
        waiter = waiter.cr_await


def _describe(frames: Any) -> str:
    theirs = [each for each in frames if not each.f_globals.get("__name__", "").startswith("asyncluster._")]
    return "".join(traceback.StackSummary.extract((each, each.f_lineno) for each in theirs).format())


def _timeout_error(request: Request, seconds: float, stack: str) -> CallTimeoutError:
    where = f". It stood at:\n{stack.rstrip()}" if stack else ""
    return CallTimeoutError(f"`{request.title}` ran past its timeout of {seconds:g} s{where}")
