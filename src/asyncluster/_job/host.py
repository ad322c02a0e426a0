"""The shell around `CallQueue`: it runs an actor's calls on the main thread, never two pieces at once.

Calls run straight from the callback that read them, in *slices*. A slice ends, and the loop gets a turn,
after `SLICE_SECONDS` or when an ``async def`` method has left the loop something to do. Within a slice,
replies share writes while the methods are quick, and after one that was not instant the next caller's
connection is checked for a cancellation.
"""

import asyncio
import contextvars
import functools
import os
import socket
from collections.abc import Callable, Coroutine, Sequence
from time import monotonic
from typing import Any, NamedTuple

from asyncluster._caller import holdings
from asyncluster._caller.deadlock import HostedActor, StopHere
from asyncluster._job import eager, inspection, invoking, refs, spans, unheard
from asyncluster._job.call_queue import Action, CallQueue, Phase
from asyncluster._job.caller import Caller, Failure, Request
from asyncluster._job.durability import Durability
from asyncluster._job.gang_durability import GangDurability, Verdict
from asyncluster._job.watch import Watch
from asyncluster._serialization import failures, values
from asyncluster._wire import calls
from asyncluster._wire import messages as m
from asyncluster._wire.activity import DEADLINE, ERRORS, SINCE, TASKS, Activity
from asyncluster._wire.causes import Cause, Code, because
from asyncluster._wire.frames import ProtocolError, encode
from asyncluster.errors import CallTimeoutError

SLICE_SECONDS = 0.001
QUICK_SECONDS = 0.0001  # a reply may share a write with that of a method that last took less
INSTANT_SECONDS = 0.00002  # about what a cancellation takes to get here
MAX_UNSENT_REPLY_BYTES = 256 << 20  # past it, a caller's calls wait until it has read its replies
_PURGE_SECONDS = 0.02
_PAUSING_SECONDS = 2.0  # for the callers of an actor that is moving to stop sending

_set_running_loop, _is_plain = asyncio._set_running_loop, values.is_plain
_CALL, _PLAIN, _STOP, _ONLY_BY_REF = calls.CALL, calls.PLAIN, calls.STOP, calls.ONLY_BY_REF


_is_coroutine_type: Callable[[type], bool] = functools.lru_cache(64)(Coroutine.__subclasscheck__)


class Ending(NamedTuple):
    cause: Cause
    exit_code: int | None = None  # None at a graceful end


class Host:
    """``creation`` gets the request to construct the actor, and ``ending`` the first reason to end it."""

    def __init__(
        self, start: m.Start, worker_id: str, actor: HostedActor, durability: Durability, watch: Watch
    ) -> None:
        self._loop = asyncio.get_running_loop()
        self.creation: asyncio.Future[Request] = self._loop.create_future()
        self.ending: asyncio.Future[Ending] = self._loop.create_future()
        self.calls: CallQueue[Caller] = CallQueue(actor.max_concurrency, start.incarnation)
        self.instance: Any = None
        self.actor = actor
        self.activity = Activity()
        self.durability, self.watch = durability, watch
        durability.wake, durability.give_up = self._run_later, lambda cause: self.end(Ending(cause, 1))
        self._gang = durability if isinstance(durability, GangDurability) else None
        if self._gang:
            self._gang.resume = self.calls.unpark
        self.place = f"on worker {worker_id}"
        self.context = contextvars.Context()  # one for all calls, as for a local object
        self._is_lease = bool(start.request.spec.lease)  # where every call is as if `ALONE`
        self._watches_all = bool(self._is_lease or durability.is_active or start.request.spec.timeout)
        self._prefix = "" if self._is_lease else f"{start.request.ref.title}."
        self._pid = os.getpid()
        self._task_starts: dict[asyncio.Task[None], tuple[Request, float]] = {}  # oldest first
        self._purge_timer: asyncio.TimerHandle | None = None
        self._move: Ending | None = None
        self._is_move_overdue = False
        self._is_slice_scheduled = False
        self._is_poll_scheduled = False
        self._clock = 0.0  # when the last call of this slice ended
        self._free_since = 0.0  # when any call last ended, or the constructor
        self._quick: dict[str, bool] = {}  # by method
        self._holding: list[Caller] = []  # whose replies wait to share a write
        self._checked: set[Caller] | None = None  # for cancellations, since a method that was not instant

    # Input

    def add_caller(self, name: bytes, sock: socket.socket) -> None:
        caller = self.calls.callers[name] = Caller(name, sock)
        caller.connection.on_broken = lambda: self._loop.call_soon_threadsafe(self._read_rest, caller)
        caller.connection.watch(self._loop, self.context.run, self._on_readable, caller)

    def cancel_for(self, name: bytes, call_id: int) -> None:
        if caller := self.calls.callers.get(name):
            self.calls.cancel(caller, call_id)
            self._act()

    def add_relayed(self, name: bytes, call_id: int, buffers: Sequence[Any]) -> None:
        if caller := self.calls.callers.get(name):
            self.calls.receive_relayed(caller, call_id, buffers)
            self._act()
            self._run_later()

    def catch_up(self) -> None:
        """Read all that callers have sent."""
        for caller in list(self.calls.callers.values()):
            self._read_rest(caller)

    def _add_values(self, request: Request) -> None:
        self.calls.receive_values(request)
        self._act()
        self._run_later()

    def _on_readable(self, caller: Caller) -> None:
        replies = caller.replies
        self._read(caller, False)
        if not self._is_slice_scheduled:
            self._run_slice()
        if caller.replies == replies:  # no write has been there to notice a reset: see `Connection.receive`
            self._read_rest(caller)
        elif (
            not (self._is_poll_scheduled or self._is_slice_scheduled or self.actor.tasks)
            and caller.polling.is_due()
        ):
            self._is_poll_scheduled = True
            self._loop.call_soon(self._poll_briefly, caller, context=self.context)

    def _poll_briefly(self, caller: Caller) -> None:
        """The loop has had its turn while the reply was on its way, so the next call waits for none."""
        self._is_poll_scheduled = False
        if not (self._is_slice_scheduled or caller.connection.lost) and caller.polling.spin(caller.poll):
            self._on_readable(caller)

    def _read_rest(self, caller: Caller) -> None:
        if self._read(caller, True):
            self._run_later()

    def _read(self, caller: Caller, thorough: bool) -> bool:
        """Queue what has arrived, and return whether that was anything."""
        connection, frames = caller.connection, []
        try:
            self.calls.receive(caller, frames := connection.receive(thorough))
            if self.calls.actions:
                self._act()
        except BaseException as error:  # the rest of the frames are gone, so nothing may follow them
            connection.close()
            self._act()  # the calls that came before still run, and need their receipt
            if not isinstance(error, ProtocolError | TypeError | ValueError):
                raise
        finally:
            if connection.lost and caller.name in self.calls.callers:
                self._lose(caller)
        return bool(frames)

    def _lose(self, caller: Caller) -> None:
        caller.connection.close()
        self.calls.lose(caller, caller.streams)
        caller.log_missed_failures()
        holdings.keep_briefly(caller.passed)
        if caller.saved:
            self.durability.lose_caller(caller.saved)
        self._run_later()

    def _act(self) -> None:
        while self.calls.actions:
            action, request = self.calls.actions.popleft()
            caller = request.caller
            if action is Action.TAKE_RECEIPT:
                if not caller.saved:
                    client_id = str((request.extras or {}).get(calls.CLIENT, ""))
                    caller.saved = self.durability.replies.open(request.name, client_id)
                    caller.number = calls.caller_number(request.name)
                caller.saved.acknowledge(request.call_id, request.payload)
            elif action is Action.SHARE_CLASS:
                caller.share_class(request.operation, request.payload)
            elif action is Action.HOLD:
                refs.hold(request)
            elif action is Action.RELEASE:
                caller.passed.pop(request.call_id, None)
            elif action is Action.FETCH:
                refs.fetch(request, self._loop, self._add_values)
            elif action is Action.CONSTRUCT:
                self.creation.set_result(request)
            elif action is Action.REFUSE:
                caller.reply(request.call_id, calls.REFUSED, None)
            elif action is Action.INTERRUPT:
                caller.interrupt(request.call_id)
            elif not self._purge_timer:
                self._purge_timer = self._loop.call_later(_PURGE_SECONDS, self._purge)

    def _purge(self) -> None:
        self._purge_timer = None
        self.calls.purge()
        self._act()
        self._run_later()

    # Running

    def _run_later(self) -> None:
        """Run a slice after the loop has polled its sockets: that happens between these two turns."""
        if not self._is_slice_scheduled:
            self._is_slice_scheduled = True
            self._loop.call_soon(self._loop.call_soon, self._run_scheduled)

    def _run_scheduled(self) -> None:
        self._is_slice_scheduled = False
        self.context.run(self._run_slice)

    def _run_slice(self) -> None:
        queue, activity, finished = self.calls, self.activity, 0
        if queue.is_moving and (self._is_move_overdue or queue.is_ready_to_move):
            self._finish(None)
        began = counted = self._clock = monotonic()
        self._checked = None
        if self._task_starts:
            self.watch.clear()
        _set_running_loop(None)  # hidden from plain methods, so that they may call asyncio.run
        try:
            while not self._is_slice_scheduled and (request := queue.take()) is not None:
                if self._prepare(request):
                    if request.name != activity.method:
                        activity.count(activity.row, finished, self._clock - counted)
                        activity.name(request.name)
                        finished, counted = 0, self._clock
                    finished += self._run(request)
                    if self._clock - began > SLICE_SECONDS:
                        self._run_later()
            if self._task_starts:
                self.watch.name_task(self._task_starts.values())
            if self.durability.is_active:
                self._checkpoint_after_slice()
        finally:
            _set_running_loop(self._loop)
            self.actor.blocked_callers = None
            activity.count(activity.row, finished, self._clock - counted)
            activity.cells[SINCE] = self._name_oldest_task() if self.actor.tasks else 0.0
        if self._holding:
            self._flush()
        if queue.has_finished:
            self.end(self._move if self._move and not queue.stop_requests else Ending(because(Code.STOPPED)))

    def _prepare(self, request: Request) -> bool:
        """Do what must not wait for this call, and return whether it is then to be run."""
        caller, durability = request.caller, self.durability
        if caller.connection.unsent > MAX_UNSENT_REPLY_BYTES:
            self._park(request)
            return False
        if (self._holding or durability.is_active) and not self._quick.get(request.name):
            self._flush()
            if durability.is_active:
                durability.between_calls(self.instance, may_wait=False)
                self._clock, self._checked = monotonic(), set()
        if self._checked is not None and caller not in self._checked:
            self._checked.add(caller)
            if caller.has_news():
                self._read(caller, True)
        if self._gang and (verdict := self._gang.turn_of(request)) is not Verdict.RUN:
            if verdict is Verdict.WAIT:
                self.calls.park(request)
                return False
            caller.cancelled.add(request.call_id)
        is_wanted = self.calls.start(request)
        if caller.fetched:
            self.calls.fetch_next(request)
            self._act()
        if not is_wanted:
            return False
        if request.operation == _STOP:
            self._finish(request)
            return False
        return not (durability.is_active and durability.replay(request))

    def _run(self, request: Request) -> bool:
        """Run a call, and return whether it has ended. If not, it goes on as a task."""
        name, has_extras = request.name, request.extras and request.extras != _ONLY_BY_REF
        is_watched = has_extras or self._watches_all
        self.actor.blocked_callers = request.blocked if has_extras else ()
        self.activity.cells[SINCE] = self._clock
        try:
            if request.operation == _CALL and type(request.payload) is tuple and not is_watched:
                result = getattr(self.instance, name)(*request.payload)  # the commonest, made short
            elif request.operation == calls.CHECKPOINT:
                result = self.durability.checkpoint_on_request(self.instance)
            elif is_watched:
                if not (self._is_lease and request.operation != _CALL):  # which only defines a function
                    self.watch.name(request)
                function, args, kwargs = invoking.prepare(self.instance, request, self.place)
                if request.extras and calls.TRACE in request.extras:
                    function, args = spans.timed, (request, self._free_since, function, *args)
                result = self.watch.call(request, function, args, kwargs)
            else:
                function, args, kwargs = invoking.prepare(self.instance, request, self.place)
                result = function(*args, **kwargs)
        except BaseException as error:
            self.fail(request, error)
        else:
            if _is_plain(result):
                self._reply_in_slice(request, _PLAIN, result, ())
            elif _is_coroutine_type(type(result)) and request.operation != calls.GET:
                if self._start_task(request, result):
                    return False
            else:
                self._succeed(request, result, self._reply_in_slice)
        if is_watched and not self.ending.done():  # else this call may be why
            self.watch.clear()
        began = self._clock
        self._clock = self._free_since = monotonic()
        self._quick[name] = (seconds := self._clock - began) < QUICK_SECONDS
        if seconds > INSTANT_SECONDS and self.calls.queue:
            self._checked = set()
        return True

    def _park(self, request: Request) -> None:
        caller = request.caller

        def unpark() -> None:
            caller.connection.on_drained = None
            self.calls.unpark(caller)
            self._run_later()

        self.calls.park(request)
        caller.connection.on_drained = lambda: self._loop.call_soon_threadsafe(unpark)
        if not caller.connection.unsent:  # the I/O thread was quicker
            unpark()

    def _start_task(self, request: Request, coroutine: Coroutine[Any, Any, Any]) -> bool:
        """Run it until it has to wait, and return whether it goes on."""
        request.buffers, request.payload = (), None  # the method may want to free its arguments
        loop, actor, tasks = self._loop, self.actor, request.caller.tasks
        _set_running_loop(loop)
        task = tasks[request.call_id] = eager.new_task()
        actor.tasks[task], actor.blocked_callers = request.blocked if request.extras else (), None
        (overrides := vars(loop))["call_soon"] = self._call_soon_after_slice
        try:
            goes_on = eager.begin(task, self._await_result(request, coroutine), loop)
        finally:
            overrides.pop("call_soon", None)
            _set_running_loop(None)
        if goes_on:
            self._task_starts[task] = request, self._clock
            self.activity.cells[TASKS] = self.calls.running = len(self._task_starts)
            task.add_done_callback(self._forget_task)
            self.watch.add_task(task, request)
            self._run_later()
        else:
            del tasks[request.call_id], actor.tasks[task]
        return goes_on

    def _call_soon_after_slice(self, *args: Any, **options: Any) -> asyncio.Handle:
        """A task that a method starts or wakes gets its turn before the next call."""
        vars(self._loop).pop("call_soon", None)
        self._run_later()
        return self._loop.call_soon(*args, **options)

    async def _await_result(self, request: Request, coroutine: Coroutine[Any, Any, Any]) -> None:
        try:
            result = await coroutine
        except BaseException as error:
            if not (self.ending.done() and isinstance(error, asyncio.CancelledError)):
                self.fail(request, self.watch.timeout_of(request.caller.tasks[request.call_id]) or error)
        else:
            if (task := request.caller.tasks[request.call_id]) in self._task_starts:  # it has waited
                if timeout := self.watch.timeout_of(task):
                    self.fail(request, timeout)
                else:
                    self._succeed(request, result, self._reply)
            elif self.watch.cells[DEADLINE] and (timeout := self.watch.overdue(request)):
                self.fail(request, timeout)
            elif _is_plain(result):
                self._reply_in_slice(request, _PLAIN, result, ())
            else:
                self._succeed(request, result, self._reply_in_slice)

    def _forget_task(self, task: asyncio.Task[None]) -> None:
        cells, (request, began) = self.activity.cells, self._task_starts.pop(task)
        del request.caller.tasks[request.call_id], self.actor.tasks[task]
        if not self.ending.done():
            self.watch.forget_task(task)
        self._free_since = monotonic()
        self.activity.count(self.activity.row_of(request.name), 1, self._free_since - began)
        cells[TASKS] = self.calls.running = len(self._task_starts)
        self._run_later()

    def _checkpoint_after_slice(self) -> None:
        is_between_calls = not (
            self._task_starts and self.actor.max_concurrency == 1
        )  # if it has such moments
        if self.calls.phase in (Phase.SERVING, Phase.FINISHING) and is_between_calls:
            self.durability.between_calls(self.instance, may_wait=True)

    def _checkpoint_here(self) -> None:
        self.durability.checkpoint_here(self.instance, self.watch.running_call)

    def _name_oldest_task(self) -> float:
        for request, since in self._task_starts.values():
            self.activity.name(request.name)
            return since
        return monotonic()

    # Replies

    def _succeed(self, request: Request, result: object, reply: Callable[..., None]) -> None:
        try:
            reply(request, *invoking.make_reply(request, result, not self._is_lease))
        except Exception as error:
            self.fail(request, error)

    def fail(self, request: Request, error: BaseException) -> None:
        if isinstance(error, SystemExit) or os.getpid() != self._pid:
            self.exit_for(error)
            return
        self.watch.cells[DEADLINE] = 0.0
        inspection.after_failure(error)
        self.durability.before_failing(error)
        caller, origin = request.caller, f"{self._prefix}{request.title} {self.place} (pid {self._pid})"
        _, payload, buffers = refs.prepare_reply(
            request, calls.RAISED, *failures.encode_failure(error, origin)
        )
        if caller.has_news():
            self._read_rest(caller)
        is_unheard = caller.has_given_up(request.call_id, is_expired=isinstance(error, CallTimeoutError))
        self._reply(request, calls.RAISED, payload, buffers)
        if not isinstance(error, asyncio.CancelledError):
            trace = failures.trace_of(payload)
            self.count_error(f"in {origin}:\n{trace}")
            self.activity.cells[self.activity.row_of(request.name) + ERRORS] += 1
            text = f"{origin} has failed, and its caller is no longer waiting:\n{trace}"
            if is_unheard:
                unheard.write(text)
            else:
                caller.failures.append(Failure(request.call_id, caller.replies, text))
                if request.call_id in self.durability.replies.held.get(caller, ()):
                    caller.held_failures.add(request.call_id)

    def count_error(self, text: str) -> None:
        self.activity.cells[ERRORS] += 1
        self.activity.note_failure(text)

    def _reply(self, request: Request, outcome: int, payload: object, buffers: Sequence[memoryview]) -> None:
        if self.durability.is_active:
            self.durability.reply(request, outcome, payload, buffers)
        else:
            request.caller.reply(request.call_id, outcome, payload, buffers)

    def _reply_in_slice(
        self, request: Request, outcome: int, payload: object, buffers: Sequence[Any]
    ) -> None:
        if self.durability.is_active:
            self.durability.reply(request, outcome, payload, buffers)
        elif (
            buffers
            or not self.calls.queue
            or self._is_lease
            or (request.extras and calls.ALONE in request.extras)
        ):
            request.caller.reply(request.call_id, outcome, payload, buffers)
        else:
            caller, call_id = request.caller, request.call_id
            extras = caller.reply_extras.pop(call_id, None) if caller.reply_extras else None
            if caller.connection.held.add(encode((outcome, call_id, payload, extras))):
                self._holding.append(caller)

    def _flush(self) -> None:
        for caller in self._holding:
            caller.connection.flush()
        self._holding.clear()

    # Opening and closing

    def open(self) -> None:
        """Begin to run calls on ``instance``."""
        del self.creation  # and with it the constructor's arguments
        self.calls.open()
        self._free_since = monotonic()
        self.actor.checkpoint = self._checkpoint_here
        self.durability.start_clock()
        self._run_later()

    def move(self, ending: Ending, seconds: float) -> None:
        """End once the callers have paused and their calls have run, or else after ``seconds``."""

        def stop_waiting() -> None:
            self._is_move_overdue = True
            self._run_later()

        self._move, self.calls.is_moving = ending, True
        self._run_later()
        self._loop.call_later(_PAUSING_SECONDS, stop_waiting)
        self._loop.call_later(seconds, self.end, ending)

    def _finish(self, stop_request: Request | None) -> None:
        if self.calls.phase is Phase.SERVING:  # all that has been sent by now still runs
            for caller in list(self.calls.callers.values()):
                self._read(caller, True)
        self.calls.finish(stop_request)

    def exit_for(self, error: BaseException) -> None:
        """End as a script would on ``error``: a `SystemExit`, or anything uncaught in a forked child."""
        status = error.code if isinstance(error, SystemExit) else failures.format_failure(error)
        code = status & 0xFF if isinstance(status, int) else 0 if status is None else 1
        if not isinstance(status, int | None):
            os.write(2, f"{status}\n".encode(errors="replace"))
        if os.getpid() != self._pid:
            os._exit(code)  # the loop and the sockets are the job's
        if isinstance(error, StopHere):
            self.end(Ending(because(Code.STOPPED_ITSELF)))
        else:
            self.end(Ending(because(Code.CALLED_EXIT, code), code))

    def end(self, ending: Ending) -> None:
        """Start no more calls."""
        if not self.ending.done():
            self.ending.set_result(ending)
            self.calls.end()
            self._flush()

    def drop_streams(self) -> None:
        """Have the generators' ``finally`` blocks run, before the actor's context is left."""
        for caller in self.calls.callers.values():
            caller.streams.clear()

    def has_delivered(self) -> bool:
        return all(caller.connection.is_delivered() for caller in self.calls.callers.values())
