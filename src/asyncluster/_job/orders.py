"""A job's link to its worker: the orders that it gets, and the callers at its door."""

import asyncio
import contextlib
import os
import socket

from asyncluster import _forks, _processes
from asyncluster._caller import deadlock, echo, session
from asyncluster._job import environment, inspection, script
from asyncluster._job.host import Ending, Host
from asyncluster._tasks import Tasks
from asyncluster._wire import messages as m
from asyncluster._wire import observing, sockets
from asyncluster._wire.addresses import parse_address
from asyncluster._wire.frames import ProtocolError
from asyncluster._wire.peer import Peer

EXIT_GRACE_SECONDS = 10.0  # for __exit__ and atexit handlers, when the actor is made to end
FAILURE_GRACE_SECONDS = 0.5  # for atexit handlers, while callers wait to hear of the failure


class Orders:
    """``host`` gets its result once the job has been assigned an actor."""

    def __init__(self, loop: asyncio.AbstractEventLoop, tag: int, control: int, door: int) -> None:
        self.host: asyncio.Future[Host] = loop.create_future()
        self._loop = loop
        self._tag = tag
        self._door = _adopt(door)
        self._tasks = Tasks()
        inspection.ignore_stack_signal()
        loop.call_soon(self._report, _adopt(control))

    def announce_exit(self, ending: Ending) -> None:
        self._loop.remove_reader(self._door.fileno())
        seconds = EXIT_GRACE_SECONDS if ending.code is None else FAILURE_GRACE_SECONDS
        self._worker.send(m.Exiting(ending.cause, seconds))

    def _report(self, control: socket.socket) -> None:
        self._worker = Peer(control, self._receive, self._lose_worker)
        self._worker.send(m.Ready(os.getpid()))

    def _receive(self, message: m.Message) -> None:
        match message:
            case m.Assignment():
                self._worker.send(m.Accepted())
                self._accept(message)
            case m.Cancel(_, caller, call_id):
                self.host.result().cancel_for(caller, call_id)
            case m.End(_, cause):
                self._worker.send(m.Exiting(cause, EXIT_GRACE_SECONDS))
                self.host.result().end(Ending(cause))
            case observing.StackQuery():
                self._worker.send(observing.Stack(inspection.describe_awaits(self.host.result().actor.tasks)))
            case _:
                raise ProtocolError(f"the worker sent {type(message).__name__}")

    def _lose_worker(self, goodbye: m.Goodbye) -> None:
        # The fork server does this too, but it may have been killed along with the worker.
        with contextlib.suppress(OSError):
            _processes.kill_tagged(self._tag.__eq__)
        _processes.kill_group(os.getpid())

    def _accept(self, assignment: m.Assignment) -> None:
        start = assignment.start
        deadlock.hosted = deadlock.HostedActor(start.job_id, start.spec.max_concurrency)
        host = Host(start.class_name, assignment.worker_id, deadlock.hosted)
        host.activity = inspection.expose(assignment.stem)
        self.host.set_result(host)
        try:
            environment.prepare(assignment)
        except (OSError, ValueError) as error:
            host.end(Ending(f"could not start on worker {assignment.worker_id}: {error}", code=1))
            return
        script.adopt()
        echo.relay = self._worker.send
        master = parse_address(assignment.master)
        session.inherit(session.Membership(master, assignment.token, start.spec.shipped, permanent=True))
        self._loop.add_reader(self._door.fileno(), self._open_door, host, assignment)

    def _open_door(self, host: Host, assignment: m.Assignment) -> None:
        with contextlib.suppress(BlockingIOError), _forks.lock:
            for descriptor in socket.recv_fds(self._door, 1, 1)[1]:
                sock = _adopt(descriptor)
                self._tasks.spawn(sockets.admit(sock, self._greet(sock, host, assignment)))

    async def _greet(self, sock: socket.socket, host: Host, assignment: m.Assignment) -> None:
        name = await sockets.authenticate(sock, assignment.token, assignment.start.job_id)
        sockets.keep_alive(sock, sockets.DATA_SILENCE_SECONDS)
        host.add_caller(name, sock)


def _adopt(descriptor: int) -> socket.socket:
    os.set_inheritable(descriptor, False)
    return _forks.track(socket.socket(fileno=descriptor))
