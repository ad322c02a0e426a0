"""A job from fork to exit: its worker's orders, the callers at its door, and how it ends."""

import asyncio
import atexit
import contextlib
import gc
import io
import os
import signal
import socket
import sys
from typing import TypeVar

import uvloop

from asyncluster import _forks, _processes
from asyncluster._caller import deadlock, session
from asyncluster._job import environment, script
from asyncluster._job.host import Ending, Host
from asyncluster._job.rehearsal import rehearse
from asyncluster._tasks import Tasks
from asyncluster._wire import messages as m
from asyncluster._wire import sockets
from asyncluster._wire.addresses import parse_address
from asyncluster._wire.frames import ProtocolError
from asyncluster._wire.peer import Peer

T = TypeVar("T")

EXIT_GRACE_SECONDS = 10.0  # for __exit__ and atexit handlers, when the actor is made to end
FAILURE_GRACE_SECONDS = 0.5  # for atexit handlers, while callers wait to hear of the failure


def warm_up() -> None:
    """Do once in the fork server what each job would otherwise do for itself."""
    uvloop.new_event_loop().close()
    rehearse()
    atexit.register(_flush_open_files)


def run_job(tag: int, control: int, door: int) -> None:
    """Host one actor. Ends by raising `SystemExit`, so that the interpreter shuts down as usual."""
    _processes.tag_self(tag)
    # A signal ends a job by name, at once, unless the actor installs a handler.
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    signal.pthread_sigmask(signal.SIG_SETMASK, ())
    environment.reseed()
    loop = uvloop.new_event_loop()
    job = _Job(tag, _adopt(control), _adopt(door), loop.create_future())
    loop.call_soon(job.begin)  # not a task, which the actor might cancel along with its own
    ending = job.run_until(job.ending)
    job.run_until(loop.create_task(job.wind_down(ending)))
    sys.exit(ending.code or 0)


def _adopt(descriptor: int) -> socket.socket:
    os.set_inheritable(descriptor, False)
    return _forks.track(socket.socket(fileno=descriptor))


def _flush_open_files() -> None:
    """A file in a reference cycle may be finalised after its descriptor, which loses its buffer."""
    for candidate in gc.get_objects():
        if issubclass(type(candidate), io.TextIOWrapper | io.BufferedWriter | io.BufferedRandom):
            with contextlib.suppress(OSError, ValueError):
                candidate.flush()


class _Job:
    def __init__(self, tag: int, control: socket.socket, door: socket.socket, ending: asyncio.Future[Ending]):
        self.ending = ending
        self._tag = tag
        self._control = control
        self._door = door
        self._host: Host | None = None
        self._tasks = Tasks()

    def begin(self) -> None:
        self._worker = Peer(self._control, self._receive, self._lose_worker)
        rehearse()
        self._worker.send(m.Ready(os.getpid()))

    def run_until(self, future: asyncio.Future[T]) -> T:
        loop = future.get_loop()
        future.add_done_callback(lambda _: loop.stop())
        while not future.done():
            try:
                loop.run_forever()
            except (SystemExit, KeyboardInterrupt) as error:  # from a task or callback of the actor's own
                if self._host:
                    self._host.exit_for(error)
        return future.result()

    def _receive(self, message: m.Message) -> None:
        match message:
            case m.Assignment():
                self._worker.send(m.Accepted())
                self._accept(message)
            case m.Cancel(_, caller, call_id) if self._host:
                self._host.cancel_for(caller, call_id)
            case m.End(_, cause):
                self._worker.send(m.Exiting(cause, EXIT_GRACE_SECONDS))
                if self._host:
                    self._host.abandon(Ending(cause))
            case _:
                raise ProtocolError(f"the worker sent {type(message).__name__}")

    def _lose_worker(self, goodbye: m.Goodbye) -> None:
        # The fork server does this too, but it may have been killed along with the worker.
        _processes.kill_tagged(self._tag.__eq__)
        _processes.kill_group(os.getpid())

    def _accept(self, assignment: m.Assignment) -> None:
        start = assignment.start
        try:
            environment.prepare(assignment)
        except (OSError, ValueError) as error:
            self._end(Ending(f"could not start on worker {assignment.worker_id}: {error}", code=1))
            return
        script.adopt()
        master = parse_address(assignment.master)
        session.inherit(session.Membership(master, assignment.token, start.spec.shipped, permanent=True))
        deadlock.hosted = deadlock.HostedActor(start.job_id, start.spec.max_concurrency)
        self._host = Host(start.class_name, assignment.worker_id, deadlock.hosted, self._end)
        asyncio.get_running_loop().add_reader(self._door.fileno(), self._open_door, self._host, assignment)

    def _open_door(self, host: Host, assignment: m.Assignment) -> None:
        with contextlib.suppress(BlockingIOError), _forks.lock:
            for descriptor in socket.recv_fds(self._door, 1, 1)[1]:
                sock = _adopt(descriptor)
                self._tasks.spawn(sockets.admit(sock, self._greet(sock, host, assignment)))

    async def _greet(self, sock: socket.socket, host: Host, assignment: m.Assignment) -> None:
        name = await sockets.authenticate(sock, assignment.token, assignment.start.job_id)
        sockets.keep_alive(sock, sockets.DATA_SILENCE_SECONDS)
        host.add_caller(name, sock)

    def _end(self, ending: Ending) -> None:
        if not self.ending.done():
            self.ending.set_result(ending)

    async def wind_down(self, ending: Ending) -> None:
        asyncio.get_running_loop().remove_reader(self._door.fileno())
        seconds = EXIT_GRACE_SECONDS if ending.code is None else FAILURE_GRACE_SECONDS
        self._worker.send(m.Exiting(ending.cause, seconds))
        # As `asyncio.run` would, so that the `finally` blocks of the actor's own tasks run.
        if others := asyncio.all_tasks() - {asyncio.current_task()}:
            for task in others:
                task.cancel()
            await asyncio.wait(others)
        await asyncio.get_running_loop().shutdown_asyncgens()
