"""A job's link to its worker: the orders that it gets, and the callers' sockets that it is handed."""

import asyncio
import contextlib
import os
import socket
import time

from asyncluster._caller import deadlock, echo, holdings, tracing
from asyncluster._caller.membership import Membership, inherit
from asyncluster._code import bundle
from asyncluster._job import environment, inspection, script, signals
from asyncluster._job.circle import Circle
from asyncluster._job.durability import Durability
from asyncluster._job.gang_durability import GangDurability
from asyncluster._job.host import Ending, Host
from asyncluster._job.watch import Watch
from asyncluster._runtime import forks, io_thread, processes
from asyncluster._runtime.lock import locked
from asyncluster._runtime.tasks import Tasks
from asyncluster._wire import handshake, keeping, observing, sockets
from asyncluster._wire import messages as m
from asyncluster._wire.addresses import is_loopback, parse_address
from asyncluster._wire.buffers import NoRoom
from asyncluster._wire.causes import Cause, Code, because
from asyncluster._wire.forking import MEMBER
from asyncluster._wire.frames import MAX_BUFFER_BYTES
from asyncluster._wire.peer import Peer, Received
from asyncluster.status import Context

EXIT_GRACE_SECONDS = 10.0  # for __exit__ and atexit handlers, when the actor is made to end
FAILURE_GRACE_SECONDS = 0.5  # for atexit handlers, while callers wait to hear of the failure

_DELIVERY_SECONDS = 30.0


class WorkerControl:
    """``host`` gets its result once the job has been assigned an actor, and ``start`` says which."""

    start: m.Start

    def __init__(self, loop: asyncio.AbstractEventLoop, tag: int, control: int, handover: int) -> None:
        self.host: asyncio.Future[Host] = loop.create_future()
        self.is_told_to_end = False
        self.circle: Circle | None = None
        self._loop = loop
        self._tag = tag
        self._handover = forks.adopt(handover)
        self._tasks = Tasks()
        inspection.admit_worker(to_worker := forks.adopt(control))
        loop.call_soon(self._report, to_worker)

    def announce_exit(self, ending: Ending) -> None:
        self._loop.remove_reader(self._handover.fileno())
        seconds = EXIT_GRACE_SECONDS if ending.exit_code is None else FAILURE_GRACE_SECONDS
        self._worker.send(m.Exiting(ending.cause, seconds))

    def delivery_seconds(self, cause: Cause) -> float:
        """Return for how long the calls that it has made may hold up its end. Nobody has asked for that."""
        is_unasked = cause.code in (Code.DROPPED, Code.UNHELD, Code.STOPPED_ITSELF)
        return _DELIVERY_SECONDS if is_unasked and self.start.request.ref.is_counted else 0.0

    def stay_until_exit(self) -> None:
        """Keep the worker's socket open through the interpreter's shutdown, however long that takes."""
        os.dup(self._worker.connection.socket.fileno())

    def announce_construction(self) -> None:
        self._worker.send(m.Constructed(self.start.job_id))

    def _report(self, control: socket.socket) -> None:
        self._worker = Peer(control, self._receive, self._lose_worker, max_buffer_bytes=MAX_BUFFER_BYTES)
        self._worker.send(m.Ready(os.getpid()))

    def _receive(self, received: Received) -> None:
        match message := received.message:
            case m.Assignment():
                received.answer(m.Accepted())
                self._accept(message)
            case m.Cancel(_, caller, call_id):
                self.host.result().cancel_for(caller, call_id)
            case m.Relayed(_, caller, call_id, sizes):
                self.host.result().add_relayed(caller, call_id, NoRoom(sizes) or received.buffers)
            case m.CallersGone(_, client_ids):
                self.host.result().durability.replies.drop(client_ids, time.monotonic())
            case keeping.CatchUp():
                self.host.result().catch_up()
                holdings.once_noted(lambda: self._worker.send(message))
            case m.End(_, cause):
                self.is_told_to_end = True
                self._worker.send(m.Exiting(cause, EXIT_GRACE_SECONDS + self.delivery_seconds(cause)))
                self.host.result().end(Ending(cause))
            case m.Move(cause, deadline):
                # The second half of the time is for the checkpoint.
                self.host.result().move(Ending(cause), (deadline - time.monotonic()) / 2)
            case observing.StackQuery():
                received.answer(observing.Stack(inspection.describe_awaits(self.host.result().actor.tasks)))
            case _:
                raise received.unexpected()

    def _lose_worker(self, goodbye: m.Goodbye) -> None:
        # The fork server does this too, but it may have been killed along with the worker.
        with contextlib.suppress(OSError):
            processes.kill_tagged(self._tag.__eq__)
        processes.kill_group(os.getpid())

    def _accept(self, assignment: m.Assignment) -> None:
        start = self.start = assignment.start
        self._credentials = assignment.credentials
        spec, master = start.request.spec, parse_address(assignment.master)
        membership = Membership(
            master, self._credentials, spec.shipped, permanent=True, master_timeout=assignment.master_timeout
        )
        membership.namespace, membership.environment = spec.namespace, spec.environment
        membership.is_run = start.request.ref.kind == "run"
        if spec.is_frozen and spec.shipped:
            membership.frozen_cwd = bundle.copy_of_cwd(spec.shipped, assignment.import_paths)
        if assignment.worker_address:
            membership.own_worker = keeping.Place(
                assignment.worker_id, *parse_address(assignment.worker_address)
            )
        client_id = m.client_id_of(start.job_id, start.incarnation.epoch)
        deadlock.hosted = deadlock.HostedActor(
            start.job_id, spec.max_concurrency, client_id, spec.lease, _context(assignment), start.request.ref
        )
        if start.seat:
            self.circle = Circle(assignment, lambda cause: self._worker.send(m.Exiting(cause, 0)))
            durability: Durability = GangDurability(start, membership, self._worker.send, self.circle)
            self.circle.begin()
        else:
            durability = Durability(start, membership, self._worker.send)
        watch = Watch(spec.timeout, lambda seconds: self._worker.send(m.ShortestTimeout(seconds)))
        host = Host(start, assignment.worker_id, deadlock.hosted, durability, watch)
        host.activity = inspection.expose(assignment.stem)
        watch.cells = host.activity.cells
        inspection.allow_debugging(watch.paused)
        tracing.process = f"{echo.label(start.request)} on {assignment.worker_id}"
        self.host.set_result(host)
        try:
            environment.prepare(assignment)
        except (OSError, ValueError) as error:
            host.end(Ending(because(Code.NOT_STARTED, assignment.worker_id, error), 1))
            return
        if not membership.is_run:
            script.adopt()
            echo.relay = self._worker.send
        elif echo.ECHO_VARIABLE in spec.env:
            membership.echo = echo.choice(None)
        inherit(membership)
        if start.request.ref.max_restarts:
            signals.on_sigterm(lambda: io_thread.call_soon(self._worker.send, m.Moving(start.job_id)))
        self._loop.add_reader(self._handover.fileno(), self._take_callers, host, assignment)

    @locked  # so that no fork comes before the socket is known
    def _take_callers(self, host: Host, assignment: m.Assignment) -> None:
        if not host.calls.takes_callers:  # they wait, with their calls, for the next incarnation
            self._loop.remove_reader(self._handover.fileno())
            return
        with contextlib.suppress(BlockingIOError):
            whose, descriptors, _, _ = socket.recv_fds(self._handover, 1, 1)
            for sock in map(forks.adopt, descriptors):
                greeting = (
                    self._greet_member(sock) if whose == MEMBER else self._greet(sock, host, assignment)
                )
                self._tasks.spawn(sockets.admit(sock, greeting))

    async def _greet_member(self, sock: socket.socket) -> None:
        assert self.circle
        await sockets.authenticate(sock, self._credentials, self.circle.route)
        self.circle.admit(sock)

    async def _greet(self, sock: socket.socket, host: Host, assignment: m.Assignment) -> None:
        name = await sockets.authenticate(
            sock, self._credentials, handshake.route_of(assignment.start.job_id)
        )
        sockets.keep_alive(sock, sockets.DATA_SILENCE_SECONDS)
        host.add_caller(name, sock)


def _context(assignment: m.Assignment) -> Context:
    start, gang = assignment.start, assignment.start.request.ref.gang
    masters = parse_address(assignment.master).host
    return Context(
        job_id=start.job_id,
        worker=assignment.worker_id,
        host=assignment.host or (socket.gethostname() if is_loopback(masters) else masters),
        gpus=start.gpus,
        restarts=start.incarnation.restarts,
        rank=gang.rank if gang else 0,
        world_size=gang.size if gang else 1,
    )
