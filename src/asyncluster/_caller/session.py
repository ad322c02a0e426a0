"""This process's connection to the master, kept on the I/O thread, and how children inherit it."""

import asyncio
import contextlib
import multiprocessing
import os
import secrets
import socket
import sys
from collections.abc import Sized
from dataclasses import dataclass
from typing import Protocol, TypeVar

from asyncluster import _forks, _io_thread, _processes
from asyncluster._caller import echo
from asyncluster._tasks import Tasks, logger, patiently
from asyncluster._wire import messages as m
from asyncluster._wire import observing, sockets
from asyncluster._wire.addresses import Address
from asyncluster._wire.frames import ProtocolError
from asyncluster._wire.peer import Peer
from asyncluster.errors import ClusterError, NotConnectedError
from asyncluster.status import ClientInfo

A = TypeVar("A", bound=m.Answer)

INHERITED_JOIN_SECONDS = 60.0  # the master may share a busy parent's loop
LEAVE_SECONDS = 20.0
FLUSH_SECONDS = 2.0
_READER_CHECK_SECONDS = 0.5
_NEVER_CONNECTED = "this process is not connected to a cluster; call asyncluster.connect() first"


@dataclass(eq=False)
class Membership:
    """What a process needs to join, and passes on to its children."""

    address: Address
    token: str
    shipped: m.ShippedCode | None = None
    ships: bool = True  # false for a cluster that a script started, where every worker sees its files
    permanent: bool = False  # an actor belongs to its cluster, whether or not it is connected
    echo: bool = True

    def __repr__(self) -> str:
        return f"<membership of {self.address}>"


class Watcher(Protocol):
    """Told, on the I/O thread, what becomes of an actor."""

    worker_address: Address | None

    @property
    def _pending(self) -> Sized: ...
    def check_reader(self) -> None: ...
    def placed(self, message: m.Placed) -> None: ...
    def ended(self, message: m.Ended) -> None: ...
    def worker_lost(self, reason: str) -> None: ...
    def session_closed(self, reason: str) -> None: ...


class Session:
    """`send` and `watch` are for any thread; the rest runs on the I/O thread."""

    def __init__(self, membership: Membership, patience: float) -> None:
        self.membership = membership
        self.client_id = secrets.token_hex(16)
        self.tasks = Tasks()
        self.leaving = False
        self.abandoned_calls = 0
        self.failure: ClusterError | None = None
        self.monitor_port: int | None = None
        self._patience = patience
        self._lock = _io_thread.shared_lock()
        self._master: Peer | None = None
        self._unsent: list[m.Message] = []
        self._watchers: dict[str, Watcher] = {}
        self._workers: dict[Address, asyncio.Task[Peer | None]] = {}
        self._labels: dict[str, str] = {}  # of the actors that this process created
        self._echoing: set[Address] = set()  # the workers that have been asked for output
        self._backlogs: dict[tuple[Address, str], int] = {}  # as the workers last heard them
        self._settled = asyncio.Event()  # joined, or failed to
        _io_thread.call_soon(lambda: self.tasks.spawn(self._join()))

    def send(self, message: m.Message) -> None:
        with self._lock:
            if self._master:
                self._master.send(message)
            else:
                self._unsent.append(message)

    def watch(self, job_id: str, watcher: Watcher, request: m.Watch | m.Create) -> None:
        with self._lock:
            if self.failure:
                raise NotConnectedError(str(self.failure))
            self._watchers[job_id] = watcher
            if isinstance(request, m.Create):
                self._labels[job_id] = echo.label(request)
            self.send(request)

    def unwatch(self, job_id: str, watcher: Watcher) -> None:
        with self._lock:
            if self._watchers.get(job_id) is watcher:
                del self._watchers[job_id]
                self._labels.pop(job_id, None)
                self.send(m.Unwatch(job_id))

    async def joined(self) -> Peer:
        await self._settled.wait()
        if self.failure or not self._master:
            raise type(self.failure or NotConnectedError())(str(self.failure))
        return self._master

    async def ask(self, question: m.Message, kind: type[A]) -> A:
        return await (await self.joined()).ask(question, kind)

    async def leave(self) -> None:
        """End the actors that this process owns, wait for that, and hang up."""
        self.leaving = True
        try:
            if self._master:
                self._master.send(m.Leave())
                await patiently(LEAVE_SECONDS, self._master.wait_closed())
                await self.flush_output()
        except TimeoutError:
            pass  # hanging up ends them too
        finally:
            self._close(NotConnectedError(_NEVER_CONNECTED))
            await self.tasks.close()
        if self.abandoned_calls:
            logger.warning(
                "disconnected with %d calls unfinished; await or cancel them first", self.abandoned_calls
            )

    async def flush_output(self) -> None:
        """Show what this process's actors have printed so far."""

        async def flush(dialling: asyncio.Task[Peer | None]) -> None:
            if worker := await asyncio.shield(dialling):
                await worker.ask(observing.Flush(), observing.Flushed)

        with contextlib.suppress(TimeoutError):
            flushes = [flush(task) for address, task in self._workers.items() if address in self._echoing]
            await patiently(FLUSH_SECONDS, asyncio.gather(*flushes, return_exceptions=True))
            await patiently(FLUSH_SECONDS, echo.shown())

    # Workers. A data connection cannot tell a busy job from a vanished host, since neither reads.
    # So each worker gets one connection that is always read, where the kernel's keep-alive can.

    def watch_worker(self, address: Address) -> None:
        if address not in self._workers:
            self._workers[address] = self.tasks.spawn(self._dial_worker(address))

    async def tell_worker(self, address: Address, message: m.Message) -> None:
        if (dialling := self._workers.get(address)) and (worker := await asyncio.shield(dialling)):
            worker.send(message)

    async def _dial_worker(self, address: Address) -> Peer | None:
        try:
            sock, _ = await sockets.dial(address, self.membership.token)
        except ClusterError as error:
            self._lose_worker(address, str(error))
            return None
        return Peer(sock, self._hear_worker, lambda goodbye: self._lose_worker(address, goodbye.reason))

    def _hear_worker(self, message: m.Message) -> None:
        if not isinstance(message, observing.Output):
            raise ProtocolError(f"a worker sent {type(message).__name__}")
        if self.membership.echo:
            echo.show(message)

    def _ask_for_output(self, job_id: str, address: Address | None) -> None:
        # A child of an actor has the actor's log for its output, and nowhere to relay to.
        wanted = self.membership.echo and (echo.relay or not self.membership.permanent)
        if wanted and address and (label := self._labels.get(job_id)):
            self._echoing.add(address)
            self.tasks.spawn(self.tell_worker(address, observing.Follow(job_id, label)))

    def _report_backlogs(self) -> None:
        """A busy job reads nothing, so only its callers know how many calls are waiting for it."""
        told, self._backlogs = (
            self._backlogs,
            {
                (watcher.worker_address, job_id): count
                for job_id, watcher in list(self._watchers.items())
                if (count := len(watcher._pending)) and watcher.worker_address
            },
        )
        news: dict[Address, dict[str, int]] = {}
        for (address, job_id), _ in told.items() ^ self._backlogs.items():
            news.setdefault(address, {})[job_id] = self._backlogs.get((address, job_id), 0)
        for address, calls in news.items():
            self.tasks.spawn(self.tell_worker(address, observing.Backlog(calls)))

    def _lose_worker(self, address: Address, reason: str) -> None:
        self._workers.pop(address, None)
        self._echoing.discard(address)
        for watcher in list(self._watchers.values()):
            if watcher.worker_address == address:
                watcher.worker_lost(reason)

    # The master

    async def _join(self) -> None:
        address, shipped = self.membership.address, self.membership.shipped
        script = getattr(sys.modules["__main__"], "__file__", None) or "<interactive>"
        info = ClientInfo(
            client_id=self.client_id, hostname=socket.gethostname(), pid=os.getpid(), script=str(script)
        )
        _processes.raise_descriptor_limit()
        try:
            sock = await sockets.dial_master(address, self.membership.token, patience=self._patience)
            master = Peer(sock, self._receive, self._lose_master)
            with self._lock:
                self._master = master
                hello = m.ClientHello(m.PYTHON_VERSION, info, shipped.digest if shipped else None)
                welcome = master.ask(hello, m.Welcome)
                for message in self._unsent:
                    master.send(message)
                self._unsent.clear()
            self.monitor_port = (await welcome).monitor_port
            self.tasks.spawn(self._check_readers_forever())
        except ClusterError as error:
            self._close(error)
        self._settled.set()

    async def _check_readers_forever(self) -> None:
        while True:
            await asyncio.sleep(_READER_CHECK_SECONDS)
            for watcher in list(self._watchers.values()):
                watcher.check_reader()
            self._report_backlogs()

    def _receive(self, message: m.Message) -> None:
        match message:
            case m.Placed(job_id):
                if watcher := self._watchers.get(job_id):
                    watcher.placed(message)
                    self._ask_for_output(job_id, watcher.worker_address)
            case m.Ended(job_id):
                self._labels.pop(job_id, None)
                if watcher := self._watchers.pop(job_id, None):
                    watcher.ended(message)
            case m.Notice(text):
                logger.warning("asyncluster: %s", text)
            case _:
                raise ProtocolError(f"the master sent {type(message).__name__}")

    def _lose_master(self, goodbye: m.Goodbye) -> None:
        if self.leaving:
            return  # `leave` closes the rest, once it has the last output
        what = "lost" if self._settled.is_set() else "cannot join"
        reason = f"{what} the master at {self.membership.address}: {goodbye.reason}"
        self._close(NotConnectedError(reason))

    def _close(self, failure: ClusterError) -> None:
        global _session, _last_failure
        with self._lock:
            if self.failure:
                return
            self.failure = failure
            watchers, self._watchers = self._watchers, {}
        with _lock:
            if _session is self:
                _session, _last_failure = None, str(failure)
                if not self.membership.permanent:
                    inherit(None)
        self._settled.set()
        self.tasks.cancel()
        workers = [task.result() for task in self._workers.values() if task.done() and not task.cancelled()]
        for peer in (self._master, *workers):
            if peer:
                peer.close(m.Goodbye(str(failure), deliberate=self.leaving))
        for watcher in watchers.values():
            watcher.session_closed("this process disconnected" if self.leaving else str(failure))


_lock = _io_thread.shared_lock()
_session: Session | None = None
_membership: Membership | None = None
_last_failure = _NEVER_CONNECTED


def inherit(membership: Membership | None) -> None:
    """Set the cluster that this process and its children join when they first need one."""
    global _membership
    _membership = membership
    # multiprocessing hands this on to its children under every start method, and to nobody else.
    multiprocessing.current_process()._config["asyncluster"] = membership  # type: ignore[attr-defined]


def inherited() -> Membership | None:
    config = multiprocessing.current_process()._config  # type: ignore[attr-defined]
    return _membership or config.get("asyncluster")


def active() -> Session | None:
    return _session


def start(membership: Membership, patience: float) -> Session:
    global _session
    with _lock:
        inherit(membership)
        _session = Session(membership, patience)
        return _session


def current() -> Session:
    """Return this process's session, starting it if the cluster is an inherited one."""
    with _lock:
        if _session:
            return _session
        if membership := inherited():
            return start(membership, INHERITED_JOIN_SECONDS)
        raise NotConnectedError(_last_failure)


def _forget_in_child() -> None:
    global _lock, _session
    _forks.leave_alone(_session)
    _lock, _session = _io_thread.shared_lock(), None


os.register_at_fork(after_in_child=_forget_in_child)
