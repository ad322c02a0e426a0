"""Running an actor's calls: in order, on the main thread, never two pieces of its code at once.

Calls run straight from the callback that read them. Between plain methods the loop gets a turn
whenever `SLICE_SECONDS` have passed, so a cancellation that came during a long method is seen
before the next call starts.
"""

import asyncio
import contextvars
import functools
import inspect
import os
import socket
from collections import deque
from collections.abc import Awaitable, Callable, Coroutine, Sequence
from dataclasses import dataclass
from time import monotonic
from types import BuiltinMethodType, MethodType, ModuleType
from typing import Any, cast

from asyncluster._caller.deadlock import HostedActor
from asyncluster._job.caller import Caller, Request
from asyncluster._tasks import Tasks
from asyncluster._wire import calls, failures, values

SLICE_SECONDS = 0.001
QUICK_SECONDS = 0.0001  # a reply may share a write with that of a method that last took less
_PURGE_SECONDS = 0.02
_LAST_REPLIES_SECONDS = 0.3  # for finished replies to leave, while other callers wait to hear of a failure

_set_running_loop, _is_plain = asyncio._set_running_loop, values.is_plain
_ORDINARY = frozenset({calls.CALL, calls.GET, calls.SET, calls.PING})
_CALL, _PLAIN = calls.CALL, calls.PLAIN


@dataclass(frozen=True)
class Ending:
    """``code`` is the exit code after a failure, and None at a graceful end."""

    cause: str
    code: int | None = None


def _is_bound_method(value: Any) -> bool:
    return type(value) in (MethodType, BuiltinMethodType) and not isinstance(
        value.__self__, ModuleType | None
    )


class Host:
    def __init__(self, class_name: str, worker_id: str, actor: HostedActor, on_end: Callable[[Ending], None]):
        self._class_name = class_name
        self._place = f"on worker {worker_id}"
        self._actor = actor
        self._on_end = on_end
        self._loop = asyncio.get_running_loop()
        self._pid = os.getpid()
        self._context = contextvars.Context()  # one for all calls, as for a local object
        self._callers: dict[bytes, Caller] = {}
        self._queue: deque[Request] = deque()
        self._holding: list[Caller] = []
        self._quick: dict[str, bool] = {}
        self._tasks = Tasks()
        self._instance: Any = None
        self._exit_context: Callable[[], object] | None = None
        self._purge_timer: asyncio.TimerHandle | None = None
        self._paused = False
        self._open = False  # to calls: from the end of the constructor until the actor's end begins
        self._stopping = False  # what is queued still runs, and nothing more is taken
        self._stop_requests: list[Request] = []
        self._ending = False

    # Input

    def add_caller(self, name: bytes, sock: socket.socket) -> None:
        caller = self._callers[name] = Caller(name, sock)
        caller.connection.on_broken = lambda: self._loop.call_soon_threadsafe(self._read_all, caller)
        caller.connection.watch(self._loop, self._context.run, self._on_readable, caller)

    def cancel_for(self, name: bytes, call_id: int) -> None:
        if caller := self._callers.get(name):
            caller.cancel(call_id)

    def _on_readable(self, caller: Caller) -> None:
        replies = caller.replies
        self._read(caller, False)
        if not self._paused:
            self._run_queue()
        if caller.replies == replies:  # no write has been there to notice a reset
            self._read_all(caller)
        elif not (self._paused or self._actor.tasks):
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
            if message[0] in _ORDINARY and not self._stopping:
                self._queue.append((caller, message, buffers))
            else:
                self._take_special((caller, message, buffers))
        if connection.lost:  # what it has already sent still runs
            connection.close()
            self._callers.pop(caller.name, None)
        return bool(frames)

    def _take_special(self, request: Request) -> None:
        caller, (operation, call_id, *_), _ = request
        if operation == calls.CANCEL:
            caller.cancel(call_id)
            if not self._purge_timer:
                self._purge_timer = self._loop.call_later(_PURGE_SECONDS, self._purge_cancelled)
        elif operation == calls.CREATE:
            self._loop.call_soon(self._construct, request, context=self._context)
        elif operation != calls.STOP:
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
        queue, actor, quick = self._queue, self._actor, self._quick
        begun = previous = monotonic()
        _set_running_loop(None)  # hidden from plain methods, so that they may call asyncio.run
        try:
            while queue and self._open and len(actor.tasks) < actor.max_concurrency:
                request = queue.popleft()
                caller, (operation, call_id, name, payload, blocked), buffers = request
                if (caller.parked or caller.connection.unsent) and caller.park(request, self._unpark):
                    continue
                caller.last_started = call_id
                if caller.cancelled and caller.take_cancelled(call_id):
                    continue
                if self._holding and not quick.get(name):
                    self._flush()
                actor.blocked_callers = blocked
                try:
                    if operation == _CALL and type(payload) is tuple:
                        result = getattr(self._instance, name)(*payload)
                    elif operation == calls.STOP:
                        self._begin_stop(request)
                        continue
                    else:
                        result = self._perform(operation, name, payload, buffers)
                except BaseException as error:
                    self._fail(request, error)
                else:
                    if not _is_plain(result):
                        if self._return_object(request, result):
                            break
                    elif not queue:
                        caller.reply(call_id, _PLAIN, result)
                    elif caller.hold_reply(call_id, result):
                        self._holding.append(caller)
                now = monotonic()
                quick[name] = now - previous < QUICK_SECONDS
                previous = now
                if now - begun > SLICE_SECONDS:
                    self._pause()
                    break
        finally:
            _set_running_loop(self._loop)
            actor.blocked_callers = None
        if self._holding:
            self._flush()
        if self._stopping and self._open and not (queue or actor.tasks):
            self._finish_stop()

    def _return_object(self, request: Request, result: object) -> bool:
        """Reply with ``result``, or else start it as a task and return True."""
        caller, (operation, call_id, *_), _ = request
        if operation == calls.CALL and issubclass(type(result), Coroutine):
            _set_running_loop(self._loop)
            self._start_task(request, cast(Coroutine[Any, Any, Any], result))
            return True
        if operation == calls.GET and _is_bound_method(result):
            caller.reply(call_id, calls.METHOD, None)
        else:
            self._succeed(request, result)
        return False

    def _perform(self, operation: int, name: str, payload: Any, buffers: Sequence[Any]) -> object:
        if operation == calls.PING:
            return None
        if operation == calls.GET:
            return getattr(self._instance, name)
        args, kwargs = (
            (payload, {}) if type(payload) is tuple else values.loads(payload, buffers, self._place)
        )
        if operation == calls.SET:
            setattr(self._instance, name, *args)
            return None
        return getattr(self._instance, name)(*args, **kwargs)

    def _pause(self) -> None:
        """Go on after the loop has polled its sockets: that happens between these two turns."""
        if not self._paused:
            self._paused = True
            self._loop.call_soon(self._loop.call_soon, self._resume)

    def _resume(self) -> None:
        self._paused = False
        self._context.run(self._run_queue)

    def _unpark(self, caller: Caller) -> None:
        self._queue.extendleft(reversed(caller.parked))
        caller.parked.clear()
        self._pause()

    def _start_task(self, request: Request, coroutine: Coroutine[Any, Any, Any]) -> None:
        caller, (_, call_id, _, _, blocked), _ = request

        async def run() -> None:
            try:
                result = await coroutine
            except BaseException as error:
                if self._open or not isinstance(error, asyncio.CancelledError):
                    self._fail(request, error)
            else:
                self._succeed(request, result)

        def forget(_: object) -> None:
            if asyncio.isfuture(coroutine):
                coroutine.cancel()
            else:
                coroutine.close()  # in case it was cancelled before it began
            del caller.tasks[call_id], self._actor.tasks[task]
            self._pause()

        task = caller.tasks[call_id] = self._tasks.spawn(run())
        self._actor.tasks[task] = blocked
        task.add_done_callback(forget)
        self._pause()  # it must begin before the next call does

    # Replies

    def _succeed(self, request: Request, result: object) -> None:
        caller, (_, call_id, *_), _ = request
        try:
            if values.is_plain(result):
                caller.reply(call_id, calls.PLAIN, result)
            else:
                caller.reply(call_id, calls.PICKLED, *values.dumps(result))
        except Exception as error:
            self._fail(request, error)

    def _fail(self, request: Request, error: BaseException) -> None:
        caller, (_, call_id, name, *_), _ = request
        if isinstance(error, SystemExit) or os.getpid() != self._pid:
            self.exit_for(error)
        else:
            origin = f"{self._class_name}.{name} {self._place} (pid {self._pid})"
            caller.reply(call_id, calls.RAISED, *failures.encode_failure(error, origin))

    def _flush(self) -> None:
        for caller in self._holding:
            caller.connection.flush()
        self._holding.clear()

    # The beginning and the end

    def _construct(self, request: Request) -> None:
        caller, (_, call_id, _, payload, blocked), buffers = request

        def build() -> object:
            (cls, *args), kwargs = values.loads(payload, buffers, self._place)
            self._instance = instance = cls(*args, **kwargs)
            for enter, leave in ("__aenter__", "__aexit__"), ("__enter__", "__exit__"):
                if hasattr(type(instance), enter) and hasattr(type(instance), leave):
                    self._exit_context = functools.partial(getattr(instance, leave), None, None, None)
                    entered = getattr(instance, enter)()
                    return entered if enter == "__aenter__" else None
            return None

        def built(error: BaseException | None) -> None:
            if error is None:
                caller.reply(call_id, calls.PLAIN, None)
                self._open = not self._ending
                self._pause()
            else:
                self._exit_context = None
                self._fail(request, error)
                self.abandon(Ending(f"failed in its constructor:\n{failures.format_failure(error)}", code=1))

        if not self._ending:
            self._run_hook(build, blocked, built)

    def _run_hook(
        self,
        hook: Callable[[], object],
        blocked: tuple[str, ...],
        then: Callable[[BaseException | None], None],
    ) -> None:
        """Run ``hook`` as a plain method is run, await what it returns if that is not None, and go on."""

        async def finish(awaitable: Awaitable[object]) -> None:
            try:
                await awaitable
            except BaseException as error:
                then(error)
            else:
                then(None)

        self._actor.blocked_callers = blocked
        _set_running_loop(None)
        try:
            try:
                outcome = hook()
            finally:
                _set_running_loop(self._loop)
                self._actor.blocked_callers = None
        except BaseException as error:
            then(error)
        else:
            if inspect.iscoroutine(outcome):
                self._actor.tasks[task := self._tasks.spawn(finish(outcome))] = blocked
                task.add_done_callback(self._actor.tasks.pop)
            else:
                then(None)

    def _begin_stop(self, request: Request) -> None:
        self._stop_requests.append(request)
        if not self._stopping:
            for caller in list(self._callers.values()):
                self._read(caller, True)
            self._stopping = True

    def _finish_stop(self) -> None:
        if not any(caller.parked for caller in self._callers.values()):
            self.abandon(Ending("was stopped"))

    def exit_for(self, error: BaseException) -> None:
        """End as a script would on ``error``: a `SystemExit`, or anything uncaught in a forked child."""
        status = error.code if isinstance(error, SystemExit) else failures.format_failure(error)
        code = status & 0xFF if isinstance(status, int) else 0 if status is None else 1
        if not isinstance(status, int | None):
            os.write(2, f"{status}\n".encode(errors="replace"))
        if os.getpid() != self._pid:
            os._exit(code)  # the loop and the sockets are the job's
        self.abandon(Ending(f"exited with code {code} (sys.exit was called)", code))

    def abandon(self, ending: Ending) -> None:
        """End without running what is still queued."""
        if self._ending:
            return
        self._ending, self._open = True, False
        self._queue.clear()
        self._flush()
        end = self._end_gracefully if ending.code is None else self._end_after_failure
        self._loop.call_soon(self._tasks.spawn, end(ending))

    async def _end_after_failure(self, ending: Ending) -> None:
        try:
            await asyncio.wait_for(self._deliver_replies(), _LAST_REPLIES_SECONDS)
        except TimeoutError:
            pass
        finally:
            self._on_end(ending)

    async def _deliver_replies(self) -> None:
        """Exiting would take with it the replies that the callers' kernels do not have yet."""
        while not all(caller.connection.is_delivered() for caller in self._callers.values()):
            await asyncio.sleep(SLICE_SECONDS)

    async def _end_gracefully(self, ending: Ending) -> None:
        if running := list(self._actor.tasks):
            for task in running:
                task.cancel()
            await asyncio.wait(running)
        if self._exit_context:
            left: asyncio.Future[BaseException | None] = self._loop.create_future()
            self._loop.call_soon(
                self._run_hook, self._exit_context, (), left.set_result, context=self._context
            )
            if error := await left:
                for request in self._stop_requests:
                    self._fail(request, error)
                ending = Ending(
                    f"{ending.cause}, and failed on the way out:\n{failures.format_failure(error)}"
                )
        await self._deliver_replies()
        self._instance = self._exit_context = None
        self._on_end(ending)
