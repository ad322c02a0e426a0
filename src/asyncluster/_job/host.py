"""Running an actor's calls: in order, on the main thread, never two pieces of its code at once.

Calls run straight from the callback that read them. Between plain methods the loop gets a turn
whenever `SLICE_SECONDS` have passed. Within a slice, a call behind a method that took more
than `INSTANT_SECONDS` starts only after a look at its caller's connection for a cancellation.
"""

import asyncio
import contextvars
import os
import socket
from collections import deque
from collections.abc import Coroutine, Sequence
from time import monotonic
from types import BuiltinMethodType, MethodType, ModuleType
from typing import Any, cast

from asyncluster._caller.deadlock import HostedActor
from asyncluster._job import generators
from asyncluster._job.caller import ORDINARY, Caller, Request
from asyncluster._job.durability import Durability
from asyncluster._job.endings import Ending
from asyncluster._runtime.tasks import Tasks
from asyncluster._serialization import failures, values
from asyncluster._wire import calls
from asyncluster._wire import messages as m
from asyncluster._wire.activity import CALL, CALLER, CALLS, ERRORS, SECONDS, SINCE, TASKS, Activity
from asyncluster._wire.frames import encode

SLICE_SECONDS = 0.001
QUICK_SECONDS = 0.0001  # a reply may share a write with that of a method that last took less
INSTANT_SECONDS = 0.00001  # less than it takes to send a cancellation
_PURGE_SECONDS = 0.02
_PAUSING_SECONDS = 2.0  # for the callers of an actor that is moving to stop sending

_set_running_loop, _is_plain = asyncio._set_running_loop, values.is_plain
_CALL, _PLAIN = calls.CALL, calls.PLAIN


def _is_bound_method(value: Any) -> bool:
    return type(value) in (MethodType, BuiltinMethodType) and not isinstance(
        value.__self__, ModuleType | None
    )


class Host:
    """``creation`` gets the request to construct the actor, and ``ending`` the first reason to end it."""

    def __init__(self, class_name: str, worker_id: str, actor: HostedActor, durability: Durability) -> None:
        self._loop = asyncio.get_running_loop()
        self.creation: asyncio.Future[Request] = self._loop.create_future()
        self.ending: asyncio.Future[Ending] = self._loop.create_future()
        self.instance: Any = None
        self.actor = actor
        self.activity = Activity()
        self.durability = durability
        durability.wake, durability.give_up = self._pause, lambda cause: self.end(Ending(cause, 1, m.CRASHED))
        self._move: Ending | None = None
        self.place = f"on worker {worker_id}"
        self.context = contextvars.Context()  # one for all calls, as for a local object
        self.stop_requests: list[Request] = []
        self._class_name = class_name
        self._pid = os.getpid()
        self._callers: dict[bytes, Caller] = {}
        self._queue: deque[Request] = deque()
        self._holding: list[Caller] = []
        self._quick: dict[str, bool] = {}
        self._tasks = Tasks()
        self._task_starts: dict[asyncio.Task[None], tuple[Request, float]] = {}  # oldest first
        self._purge_timer: asyncio.TimerHandle | None = None
        self.is_created = False
        self._paused = False
        self._open = False  # to calls: from the end of the constructor until the actor's end begins
        self._stopping = False  # what is queued still runs, and nothing more is taken

    # Input

    def add_caller(self, name: bytes, sock: socket.socket) -> None:
        caller = self._callers[name] = Caller(name, sock)
        caller.connection.on_broken = lambda: self._loop.call_soon_threadsafe(self._read_all, caller)
        caller.connection.watch(self._loop, self.context.run, self._on_readable, caller)

    def cancel_for(self, name: bytes, call_id: int) -> None:
        if caller := self._callers.get(name):
            caller.cancel(call_id)

    def add_parcel(self, name: bytes, call_id: int, buffers: Sequence[Any]) -> None:
        if caller := self._callers.get(name):
            for request in caller.add_parcel(call_id, buffers):
                self._admit(request)
            self._pause()

    def _on_readable(self, caller: Caller) -> None:
        replies = caller.replies
        self._read(caller, False)
        if not self._paused:
            self._run_queue()
        if caller.replies == replies:  # no write has been there to notice a reset
            self._read_all(caller)
        elif not (self._paused or self.actor.tasks):
            caller.linger()

    def _read_all(self, caller: Caller) -> None:
        if self._read(caller, True):
            self._pause()

    def _read(self, caller: Caller, thorough: bool) -> bool:
        """Queue what has arrived, and return whether that was anything."""
        connection = caller.connection
        frames = connection.receive(thorough)
        for message, buffers in frames:
            if len(message) != 5 or not (
                type(message[0]) is type(message[1]) is int and type(message[2]) is str
            ):
                connection.close()
                break
            if message[0] in caller.direct and not self._stopping:
                self._queue.append((caller, message, buffers))
            elif message[0] == calls.CANCEL:
                caller.cancel(message[1])
                if not self._purge_timer:
                    self._purge_timer = self._loop.call_later(_PURGE_SECONDS, self._purge_cancelled)
            elif message[0] == calls.RECEIPT:
                caller.book = caller.book or self.durability.ledger.open(message[2])
                caller.book.acknowledge(message[1], message[3])
            else:
                for request in caller.in_order((caller, message, buffers)):
                    self._admit(request)
        if connection.lost and self._callers.pop(caller.name, None):  # what it has already sent still runs
            connection.close()
            if caller.book:
                self.durability.ledger.close(caller.book)
            for stream_id in caller.streams:
                self._queue.append((caller, (calls.CLOSE, -stream_id, "close", (stream_id,), ()), ()))
                self._pause()
        return bool(frames)

    def _admit(self, request: Request) -> None:
        caller, (operation, call_id, *_), _ = request
        if operation in ORDINARY and not self._stopping:
            self._queue.append(request)
        elif operation == calls.CREATE and not self.is_created:
            self.is_created = True
            self.creation.set_result(request)
        elif operation == calls.CREATE:  # an earlier incarnation's answer did not arrive
            self._admit((caller, (calls.PING, call_id, "", (), ()), ()))
        elif operation == calls.PAUSED:
            caller.has_paused = True
            if self._move and all(each.has_paused for each in self._callers.values()):
                self._loop.call_soon(self._stop_for_move)
        elif operation != calls.STOP:
            if self.stop_requests or not self._move:  # else the next incarnation may get it
                caller.reply(call_id, calls.REFUSED, None)
        elif not self._stopping:
            self._queue.append(request)

    def _purge_cancelled(self) -> None:
        """Free the arguments of cancelled calls that are still queued: their callers no longer count them."""
        self._purge_timer = None
        for queue in (self._queue, *(caller.parked for caller in self._callers.values())):
            kept = [request for request in queue if not request[0].take_cancelled(request[1][1])]
            queue.clear()
            queue.extend(kept)

    # Running

    def _run_queue(self) -> None:
        queue, actor, quick = self._queue, self.actor, self._quick
        activity, cells = self.activity, self.activity.cells
        begun = previous = monotonic()
        finished = 0
        heard: set[Caller] | None = None  # since the last method that took more than an instant
        durability = self.durability if self.durability.is_active else None
        _set_running_loop(None)  # hidden from plain methods, so that they may call asyncio.run
        try:
            while queue and self._open and len(actor.tasks) < actor.max_concurrency:
                request = queue.popleft()
                caller, (operation, call_id, name, payload, blocked), buffers = request
                if (caller.parked or caller.connection.unsent) and caller.park(request, self._unpark):
                    continue
                if (self._holding or durability) and not quick.get(name):
                    self._flush()  # or finished calls' replies would wait for this one
                    if durability:
                        durability.between_calls(self.instance, may_wait=False)
                        previous, heard = monotonic(), set()
                if heard is not None and caller not in heard:
                    heard.add(caller)
                    if caller.has_news():
                        self._read(caller, True)
                caller.last_started = call_id
                if caller.cancelled and caller.take_cancelled(call_id):
                    continue
                if durability:
                    if durability.replay(request):
                        continue
                    self._blame(request)
                actor.blocked_callers = blocked
                if name != activity.method:
                    activity.name(name)
                cells[SINCE] = previous
                try:
                    if operation == _CALL and type(payload) is tuple:
                        result = getattr(self.instance, name)(*payload)
                    elif operation == calls.STOP:
                        self._begin_stop(request)
                        continue
                    else:
                        result = self._perform(caller, operation, name, payload, buffers)
                except BaseException as error:
                    self.fail(request, error)
                else:
                    if durability or not _is_plain(result):
                        if self._return_object(request, result):
                            break
                    elif not queue:
                        caller.reply(call_id, _PLAIN, result)
                    elif caller.connection.hold(encode((_PLAIN, call_id, result))):
                        self._holding.append(caller)
                now = monotonic()
                quick[name] = (seconds := now - previous) < QUICK_SECONDS
                if queue and seconds > INSTANT_SECONDS:
                    heard = set()
                previous = now
                finished += 1
                if now - begun > SLICE_SECONDS:
                    self._pause()
                    break
            if durability and self._open:
                self._blame(
                    next(iter(self._task_starts.values()))[0] if len(self._task_starts) == 1 else None
                )
                if not (actor.tasks and actor.max_concurrency == 1):  # then there is a moment between calls
                    durability.between_calls(self.instance, may_wait=True)
        finally:
            _set_running_loop(self._loop)
            actor.blocked_callers = None
            cells[CALLS] += finished
            cells[SECONDS] += previous - begun
            cells[SINCE] = self._name_oldest_task() if actor.tasks else 0.0
        if self._holding:
            self._flush()
        if self._stopping and self._open and not (queue or actor.tasks):
            self._finish_stop()

    def _name_oldest_task(self) -> float:
        for request, since in self._task_starts.values():
            self.activity.name(request[1][2])
            return since
        return monotonic()

    def _blame(self, request: Request | None) -> None:
        """Leave word of which call is running, so that a crash is not held against the others."""
        cells = self.activity.cells
        if request and (book := request[0].book):
            cells[CALLER], cells[CALL] = calls.caller_number(book.caller_id), request[1][1]
        else:
            cells[CALL] = 0

    def _return_object(self, request: Request, result: object) -> bool:
        """Reply with ``result``, or else start it as a task and return True."""
        caller, (operation, call_id, *_), _ = request
        if operation != calls.GET and issubclass(type(result), Coroutine):
            _set_running_loop(self._loop)
            self._start_task(request, cast(Coroutine[Any, Any, Any], result))
            _set_running_loop(None)
            return True
        if operation == calls.GET and _is_bound_method(result):
            caller.reply(call_id, calls.METHOD, None)
        else:
            self._succeed(request, result)
        return False

    def _perform(
        self, caller: Caller, operation: int, name: str, payload: Any, buffers: Sequence[Any]
    ) -> object:
        if operation == calls.PING:
            return None
        if operation == calls.CHECKPOINT:
            return self.durability.checkpoint_on_request(self.instance)
        if operation == calls.NEXT:
            return caller.streams[payload[0]].next() if payload[0] in caller.streams else generators.LOST
        if operation == calls.CLOSE:
            return caller.streams.pop(payload[0]).close() if payload[0] in caller.streams else None
        if operation == calls.GET:
            return getattr(self.instance, name)
        args, kwargs = (payload, {}) if type(payload) is tuple else values.loads(payload, buffers, self.place)
        if operation == calls.SET:
            setattr(self.instance, name, *args)
            return None
        return getattr(self.instance, name)(*args, **kwargs)

    def _pause(self) -> None:
        """Go on after the loop has polled its sockets: that happens between these two turns."""
        if not self._paused:
            self._paused = True
            self._loop.call_soon(self._loop.call_soon, self._resume)

    def _resume(self) -> None:
        self._paused = False
        self.context.run(self._run_queue)

    def _unpark(self, caller: Caller) -> None:
        self._queue.extendleft(reversed(caller.parked))
        caller.parked.clear()
        self._pause()

    def _start_task(self, request: Request, coroutine: Coroutine[Any, Any, Any]) -> None:
        caller, (_, call_id, _, _, blocked), _ = request
        cells = self.activity.cells

        async def run() -> None:
            try:
                result = await coroutine
            except BaseException as error:
                if self._open or not isinstance(error, asyncio.CancelledError):
                    self.fail(request, error)
            else:
                self._succeed(request, result)

        def forget(_: object) -> None:
            if asyncio.isfuture(coroutine):
                coroutine.cancel()
            else:
                coroutine.close()  # in case it was cancelled before it began
            del caller.tasks[call_id], self.actor.tasks[task]
            cells[CALLS] += 1
            cells[SECONDS] += monotonic() - self._task_starts.pop(task)[1]
            cells[TASKS] = len(self._task_starts)
            self._pause()

        task = caller.tasks[call_id] = self._tasks.spawn(run())
        self.actor.tasks[task] = blocked
        self._task_starts[task] = (caller, request[1], ()), monotonic()
        cells[TASKS] = len(self._task_starts)
        task.add_done_callback(forget)
        self._pause()  # it must begin before the next call does

    # Replies

    def _succeed(self, request: Request, result: object) -> None:
        caller, (operation, call_id, name, *_), _ = request
        try:
            if values.is_plain(result):
                self._reply(request, calls.PLAIN, result)
            elif result is generators.EXHAUSTED:
                self._reply(request, calls.EXHAUSTED, None)
            elif result is generators.LOST:
                caller.reply(
                    call_id, calls.REFUSED, f"was restarted or cut off, which ended the stream from {name}"
                )
            elif operation == calls.CALL and isinstance(result, generators.KINDS):
                caller.streams[call_id] = generators.Source(result)
                self._reply(request, calls.STREAM, (call_id, name))
            else:
                self._reply(request, calls.PICKLED, *values.dumps(result))
        except Exception as error:
            self.fail(request, error)

    def fail(self, request: Request, error: BaseException) -> None:
        name = request[1][2]
        if isinstance(error, SystemExit) or os.getpid() != self._pid:
            self.exit_for(error)
        else:
            self.activity.cells[ERRORS] += not isinstance(error, asyncio.CancelledError)
            origin = f"{self._class_name}.{name} {self.place} (pid {self._pid})"
            self._reply(request, calls.RAISED, *failures.encode_failure(error, origin))

    def _reply(
        self, request: Request, outcome: int, payload: object, buffers: Sequence[memoryview] = ()
    ) -> None:
        if self.durability.is_active:
            self.durability.reply(request, outcome, payload, buffers)
        else:
            request[0].reply(request[1][1], outcome, payload, buffers)

    def _flush(self) -> None:
        for caller in self._holding:
            caller.connection.flush()
        self._holding.clear()

    # Opening and closing

    def open(self) -> None:
        """Begin to run calls on ``instance``."""
        del self.creation  # and with it the constructor's arguments
        self._open = not self.ending.done()
        self.durability.start_clock()
        self._pause()

    def _begin_stop(self, request: Request) -> None:
        self.stop_requests.append(request)
        self._take_no_more()

    def move(self, ending: Ending, seconds: float) -> None:
        """End once the callers have paused and their calls have run, or else after ``seconds``."""
        self._move = ending
        if all(caller.has_paused for caller in self._callers.values()):
            self._stop_for_move()
        self._loop.call_later(_PAUSING_SECONDS, self._stop_for_move)
        self._loop.call_later(seconds, self.end, ending)

    def _stop_for_move(self) -> None:
        if self._open:
            self._take_no_more()
            self._pause()
        elif not self.ending.done():  # it has yet to be constructed
            self._loop.call_later(_PURGE_SECONDS, self._stop_for_move)

    def _take_no_more(self) -> None:
        if not self._stopping:
            for caller in list(self._callers.values()):
                self._read(caller, True)
            self._stopping = True

    def _finish_stop(self) -> None:
        if not any(caller.parked for caller in self._callers.values()):
            self.end(self._move if self._move and not self.stop_requests else Ending("was stopped"))

    def exit_for(self, error: BaseException) -> None:
        """End as a script would on ``error``: a `SystemExit`, or anything uncaught in a forked child."""
        status = error.code if isinstance(error, SystemExit) else failures.format_failure(error)
        code = status & 0xFF if isinstance(status, int) else 0 if status is None else 1
        if not isinstance(status, int | None):
            os.write(2, f"{status}\n".encode(errors="replace"))
        if os.getpid() != self._pid:
            os._exit(code)  # the loop and the sockets are the job's
        self.end(Ending(f"exited with code {code} (sys.exit was called)", code, m.CRASHED))

    def end(self, ending: Ending) -> None:
        """Start no more calls."""
        if not self.ending.done():
            self.ending.set_result(ending)
            self._open = False
            self._queue.clear()
            self._flush()

    def drop_streams(self) -> None:
        """Have the generators' ``finally`` blocks run, before the actor's context is left."""
        for caller in self._callers.values():
            caller.streams.clear()

    def has_delivered(self) -> bool:
        return all(caller.connection.is_delivered() for caller in self._callers.values())
