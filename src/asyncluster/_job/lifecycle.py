"""A job from fork to exit: waiting, constructing its actor, serving it, and ending.

The steps are plain code that runs the loop, rather than a task. So the constructor and ``__exit__``
find no loop running, and an actor that cancels every task cannot cancel its own life.
"""

import asyncio
import atexit
import contextlib
import functools
import gc
import inspect
import io
import math
import os
import sys
import time
from collections.abc import Callable, Collection
from typing import Any, NoReturn

import uvloop

from asyncluster._caller import holdings, keeper, lending, link
from asyncluster._job import environment, functions, refs, runs, signals
from asyncluster._job.control import WorkerControl
from asyncluster._job.dry_run import dry_run
from asyncluster._job.host import Ending, Host
from asyncluster._job.unheard import Background
from asyncluster._runtime import processes
from asyncluster._runtime.tasks import wake
from asyncluster._serialization import failures, values
from asyncluster._wire import calls
from asyncluster._wire.activity import SINCE
from asyncluster._wire.causes import Code, Kind, because
from asyncluster.errors import may_pass

_LAST_REPLIES_SECONDS = 0.3  # for finished replies to leave, while other callers wait to hear of a failure
_POLL_SECONDS = 0.001


def warm_up() -> None:
    """Do once in the fork server what each job would otherwise do for itself."""
    with contextlib.closing(uvloop.new_event_loop()) as loop:
        loop.run_until_complete(dry_run())
    atexit.register(_flush_open_files)


def run_job(tag: int, control: int, handover: int) -> NoReturn:
    """Host one actor. Ends by raising `SystemExit`, so that the interpreter shuts down as usual."""
    processes.tag_self(tag)
    signals.reset()
    signals.exempt_children()
    environment.reseed()
    loop = uvloop.new_event_loop()
    loop.run_until_complete(dry_run())
    worker = WorkerControl(loop, tag, control, handover)
    life = _Life(loop, loop.run_until_complete(worker.host), worker)
    ending = life.live()
    worker.announce_exit(ending)
    life.clear_loop()
    sys.exit(ending.exit_code or 0)


def _flush_open_files() -> None:
    """A file in a reference cycle may be finalised after its descriptor, which loses its buffer."""
    for candidate in gc.get_objects():
        if issubclass(type(candidate), io.TextIOWrapper | io.BufferedWriter | io.BufferedRandom):
            with contextlib.suppress(OSError, ValueError):
                candidate.flush()


class _Life:
    def __init__(self, loop: asyncio.AbstractEventLoop, host: Host, worker: WorkerControl) -> None:
        self._worker = worker
        self._loop = loop
        self._host = host
        self._background = Background(loop, host.count_error)
        self._is_whole = False  # constructed and restored
        self._arguments: object = None  # the values that a constructor which may run again refers to
        self._leave_context: Callable[[], object] | None = None

    def live(self) -> Ending:
        host = self._host
        if self._worker.start.incarnation.waits_for_creator:
            self._run_until(host.creation, host.ending)
        if circle := self._worker.circle:
            self._run_until(met := asyncio.wrap_future(circle.met, loop=self._loop), host.ending)
            os.environ.update(met.result() | self._worker.start.request.spec.env if met.done() else {})
        if not host.ending.done():
            self._construct()
        if isinstance(host.instance, runs.Run) and not host.ending.done():
            self._wait_while(lambda: not host.has_delivered(), _LAST_REPLIES_SECONDS)
            self._worker.stay_until_exit()
            host.activity.begin(os.path.basename(host.instance.target))
            runs.execute(host.instance)
        self._run_until(host.ending)
        ending = host.ending.result()
        if circle and ending.exit_code is not None:
            circle.is_failing = True
        if ending.exit_code is None:
            self._cancel(host.actor.tasks)
            host.drop_streams()
            host.actor.checkpoint = None
            if self._worker.start.request.spec.lease:
                self._call(lambda: functions.linger(lambda: self._worker.is_told_to_end), ())
            elif self._is_whole:
                host.activity.begin("checkpoint")
                self._call(lambda: self._save(is_moving=ending.cause.kind is Kind.MOVED), ())
            host.activity.begin("__exit__")
            ending = self._leave(ending)
            host.activity.cells[SINCE] = 0.0
            self._wait_while(lending.has_undelivered_calls, self._worker.delivery_seconds(ending.cause))
        # Exiting would take with it the replies that the callers' kernels do not have yet, and values too.
        patience = math.inf if ending.exit_code is None else _LAST_REPLIES_SECONDS
        self._wait_while(lambda: keeper.is_giving() or not host.has_delivered(), patience)
        self._wait_while(holdings.is_reporting, min(patience, holdings.BRIEFLY_SECONDS))
        return ending

    def _wait_while(self, condition: Callable[[], bool], seconds: float) -> None:
        deadline = time.monotonic() + seconds
        while condition() and time.monotonic() < deadline:
            self._loop.call_later(_POLL_SECONDS, wake, pause := self._loop.create_future())
            self._run_until(pause)

    def clear_loop(self) -> None:
        """As `asyncio.run` would, so that the ``finally`` blocks of the actor's own tasks run."""
        self._cancel(asyncio.all_tasks(self._loop))
        self._run_until(self._loop.create_task(self._loop.shutdown_asyncgens()))
        self._background.flush()
        self._host.instance = self._leave_context = None  # its __del__ runs while modules are whole

    def _construct(self) -> None:
        host = self._host
        request = host.creation.result() if host.creation.done() else None
        blocked, relations = request.blocked if request else (), host.durability.checkpoints.relations

        def build() -> None:
            if kept := self._worker.start.request.spec.constructor:
                payload, buffers = values.unpack(kept)
            elif request:
                payload, buffers = request.payload, request.buffers
            _, cls, args, kwargs = values.loads(payload, buffers, host.place)
            self._arguments = holdings.listed() if kept else None
            args, kwargs = refs.constructor_arguments(args, kwargs)
            relations.given = link.listed()  # this process had none before
            host.instance = functions.Functions(host.place) if cls is None else cls(*args, **kwargs)

        host.activity.begin("__init__")
        try:
            host.actor.children = relations.children
            self._call(build, blocked)
            host.actor.children = None
            # Before entering, or what that opens would be replaced by what a dead process had open.
            self._call(lambda: host.durability.restore(host.instance), blocked)
            kind = type(host.instance)
            for enter, leave in ("__aenter__", "__aexit__"), ("__enter__", "__exit__"):
                if hasattr(kind, enter) and hasattr(kind, leave):
                    self._call(getattr(host.instance, enter), blocked, host.ending)
                    self._leave_context = functools.partial(getattr(host.instance, leave), None, None, None)
                    break
        except BaseException as error:
            if not host.ending.done():
                if request:
                    host.fail(request, error)
                else:
                    host.durability.before_failing(error)
                if may_pass(error) and not (incarnation := self._worker.start.incarnation).waits_for_creator:
                    if not (incarnation.cause and incarnation.cause.first_code is Code.STORE_AWAY):
                        host.durability.warn(f"cannot restart yet: {error}. It keeps trying")
                    host.end(Ending(because(Code.STORE_AWAY, error), 1))
                else:
                    host.end(Ending(because(Code.CONSTRUCTOR_FAILED, failures.format_failure(error)), 1))
        else:
            self._is_whole = True
            self._worker.announce_construction()
            if request:
                request.caller.reply(request.call_id, calls.PLAIN, None)
            host.open()

    def _save(self, *, is_moving: bool) -> None:
        host = self._host
        if loss := host.durability.finish(host.instance, is_moving=is_moving):
            for request in host.calls.stop_requests:
                host.fail(request, loss)

    def _leave(self, ending: Ending) -> Ending:
        try:
            if self._leave_context:
                self._call(self._leave_context, ())
        except BaseException as error:
            for request in self._host.calls.stop_requests:
                self._host.fail(request, error)
            return Ending(ending.cause.then(Code.EXIT_FAILED, failures.format_failure(error)))
        return ending

    def _call(
        self, hook: Callable[[], object], blocked: tuple[str, ...], *unless: asyncio.Future[Any]
    ) -> None:
        """Run ``hook`` as a method is run. If it is async, ``unless`` ending first cancels it."""
        actor, context = self._host.actor, self._host.context
        actor.blocked_callers = blocked
        try:
            outcome = context.run(hook)
        finally:
            actor.blocked_callers = None
        if inspect.iscoroutine(outcome):
            task = self._loop.create_task(outcome, context=context)
            actor.tasks[task] = blocked
            self._run_until(task, *unless)
            self._cancel([task])
            del actor.tasks[task]
            task.result()

    def _cancel(self, tasks: Collection[asyncio.Task[Any]]) -> None:
        for task in (running := list(tasks)):
            task.cancel()
        for task in running:
            self._run_until(task)

    def _run_until(self, *futures: asyncio.Future[Any]) -> None:
        """Run the loop until one of ``futures`` has ended."""
        for future in futures:
            if not future.done():
                future.add_done_callback(lambda _: self._loop.stop())
        while not any(future.done() for future in futures):
            try:
                self._loop.run_forever()
            except (SystemExit, KeyboardInterrupt) as error:  # from a task or callback of the actor's own
                self._host.exit_for(error)
