"""This process's standing with the master, kept on the I/O thread.

Nothing is queued while there is no master. The session remembers what it has asked for about each
actor, and tells all of that to every master that it joins.
"""

import asyncio
import contextlib
import os
import secrets
import socket
import sys
from dataclasses import dataclass
from typing import Protocol, TypeVar

from asyncluster._caller import echo
from asyncluster._caller.membership import Membership, inherit, inherited
from asyncluster._caller.workers import Workers
from asyncluster._runtime import forks, io_thread, processes
from asyncluster._runtime.tasks import Tasks, logger, patiently
from asyncluster._wire import messages as m
from asyncluster._wire.addresses import Address
from asyncluster._wire.frames import ProtocolError
from asyncluster._wire.peer import Peer, ask_master_once
from asyncluster._wire.uplink import Uplink
from asyncluster.errors import ClusterError, NotConnectedError
from asyncluster.status import ClientInfo

A = TypeVar("A", bound=m.Answer)
Order = m.End | m.Withdraw | m.Retire

INHERITED_JOIN_SECONDS = 60.0  # the master may share a busy parent's loop
LEAVE_SECONDS = 20.0
_READER_CHECK_SECONDS = 0.5
_ASK_AGAIN_SECONDS = 0.1
_NEVER_CONNECTED = "this process is not connected to a cluster; call asyncluster.connect() first"


class Watcher(Protocol):
    """Told, on the I/O thread, what becomes of an actor."""

    worker_address: Address | None

    @property
    def pending_calls(self) -> int: ...
    def check_reader(self) -> None: ...
    def placed(self, address: Address, incarnation: m.Incarnation) -> None: ...
    def moving(self) -> None: ...
    def restarting(self, news: m.Restarting) -> None: ...
    def ended(self, message: m.Ended) -> None: ...
    def worker_lost(self, reason: str) -> None: ...
    def session_closed(self, reason: str) -> None: ...


@dataclass(slots=True)
class _Interest:
    """One actor. If this process created it, this lasts until its end, with or without a watcher."""

    watcher: Watcher | None
    request: m.Create | None
    incarnation: m.Incarnation | None = None  # the latest heard of
    address: Address | None = None  # None once that is over
    orders: tuple[Order, ...] = ()

    @property
    def lowest_epoch(self) -> int:
        return self.incarnation.epoch + (self.address is None) if self.incarnation else 0


class Session:
    """`order`, `send` and `watch` are for any thread; the rest runs on the I/O thread."""

    def __init__(self, membership: Membership, patience: float, *, waits: bool) -> None:
        self.membership = membership
        self.client_id = secrets.token_hex(16)
        self.tasks = Tasks()
        self.workers = Workers(membership, self.tasks, self._lose_worker)
        self.leaving = False
        self.abandoned_calls = 0
        self.failure: ClusterError | None = None
        self._lock = io_thread.shared_lock()
        self._uplink = Uplink(
            membership.address, membership.token, membership.master_timeout, self._receive, self._tell_user
        )
        self._master: Peer | None = None  # once it has been told all that came before
        self._interests: dict[str, _Interest] = {}
        self._bundle: m.CodeUpload | None = None
        self._changed = asyncio.Event()
        io_thread.call_soon(lambda: self.tasks.spawn(self._stay_joined(patience, waits)))

    @property
    def welcome(self) -> m.Welcome:
        return self._uplink.welcome

    @property
    def is_without_master(self) -> bool:
        return not self._uplink.is_up

    def send(self, message: m.Message) -> None:
        """Send what a later master can do without."""
        with self._lock:
            if self._master:
                self._master.send(message)

    def order(self, order: Order) -> None:
        with self._lock:
            if (interest := self._interests.get(order.job_id)) and order not in interest.orders:
                interest.orders += (order,)
            self.send(order)

    def watch(self, job_id: str, watcher: Watcher, request: m.Create | None = None) -> None:
        """With ``request``, create the actor too."""
        with self._lock:
            if self.failure:
                raise NotConnectedError(str(self.failure))
            interest = self._interests.setdefault(job_id, _Interest(None, request))
            interest.watcher = watcher
            self.send(request or m.Watch(job_id, interest.lowest_epoch))

    def unwatch(self, job_id: str, watcher: Watcher) -> None:
        with self._lock:
            if (interest := self._interests.get(job_id)) and interest.watcher is watcher:
                interest.watcher = None
                if not interest.request:
                    del self._interests[job_id]
                    self.send(m.Unwatch(job_id))

    async def joined(self) -> Peer:
        """Wait for as long as the master is waited for."""
        while not self.failure:
            if self._master and self._uplink.is_up and self.welcome.master_id:
                return self._master
            self._changed.clear()
            await self._changed.wait()
        raise type(self.failure)(str(self.failure))

    async def ask(self, question: m.Message, kind: type[A], *, waits: bool = True) -> A:
        """With ``waits``, a question that a master leaves unanswered is put to the next."""
        if not waits and self.is_without_master:
            raise NotConnectedError("the master is away")
        while True:
            master = await self.joined()
            try:
                return await master.ask(question, kind)
            except NotConnectedError:
                if not waits:
                    raise

    async def find_actor(self, question: m.ActorQuery) -> m.ActorReport:
        """A new master may not have heard of the actor yet."""
        while (report := await self.ask(question, m.ActorReport)).is_unsure and not report.info:
            await asyncio.sleep(_ASK_AGAIN_SECONDS)
        return report

    async def ship(self, bundle: m.CodeUpload) -> None:
        self._bundle = bundle
        if not (await self.ask(m.CodeOffer(bundle.digest), m.CodeReceipt)).held:
            await ask_master_once(self.membership.address, self.membership.token, bundle, m.CodeReceipt)

    async def leave(self) -> None:
        """End the actors that this process owns, wait for that, and hang up."""
        self.leaving = True
        try:
            if master := self._master:
                master.send(m.Leave())
                await patiently(LEAVE_SECONDS, master.wait_closed())
                if not (master.goodbye and master.goodbye.deliberate):
                    self._end_owned_without_master()
                await self.workers.flush_output()
        except TimeoutError:
            pass  # hanging up ends them too
        finally:
            self._close(NotConnectedError(_NEVER_CONNECTED))
            await self.tasks.close()
            if store := self.membership.store:
                await store.__aexit__()
        if self.abandoned_calls:
            logger.warning(
                "disconnected with %d calls unfinished; await or cancel them first", self.abandoned_calls
            )

    def _end_owned_without_master(self) -> None:
        for job_id, interest in list(self._interests.items()):
            if interest.request and not interest.request.detached and interest.address:
                order = m.End(job_id, "was ended because its creator disconnected", graceful=True)
                self.workers.tell(interest.address, order)

    def _watchers(self) -> list[tuple[str, Watcher]]:
        return [(job_id, each.watcher) for job_id, each in list(self._interests.items()) if each.watcher]

    def _lose_worker(self, address: Address, reason: str) -> None:
        for _, watcher in self._watchers():
            if watcher.worker_address == address:
                watcher.worker_lost(reason)

    async def _check_readers_forever(self) -> None:
        while True:
            await asyncio.sleep(_READER_CHECK_SECONDS)
            backlogs = {}
            for job_id, watcher in self._watchers():
                watcher.check_reader()
                if (count := watcher.pending_calls) and watcher.worker_address:
                    backlogs[watcher.worker_address, job_id] = count
            self.workers.report_backlogs(backlogs)

    # The master

    async def _stay_joined(self, patience: float, waits: bool) -> None:
        processes.raise_descriptor_limit()
        try:
            await self._uplink.join(
                self._introduce, seconds=self._uplink.timeout if waits else 0, patience=patience
            )
        except ClusterError as error:
            self._close(error)
            return
        self.membership.master_timeout, self.membership.has_store = (
            self._uplink.timeout,
            self.welcome.has_store,
        )
        self._changed.set()
        self.tasks.spawn(self._check_readers_forever())
        goodbye = await self._uplink.keep_up(self._introduce, self._joined_again)
        if not self.leaving:  # else `leave` closes the rest, once it has the last output
            self._close(NotConnectedError(goodbye.reason))

    def _introduce(self, master: Peer, previous_master: str) -> asyncio.Future[m.Welcome]:
        script = getattr(sys.modules["__main__"], "__file__", None) or "<interactive>"
        info = ClientInfo(
            client_id=self.client_id, hostname=socket.gethostname(), pid=os.getpid(), script=str(script)
        )
        digest = self.membership.shipped.digest if self.membership.shipped else None
        with self._lock:
            self._master = master
            welcome = master.ask(m.ClientHello(m.PYTHON_VERSION, info, digest, previous_master), m.Welcome)
            for job_id, interest in list(self._interests.items()):
                if interest.request:
                    master.send(m.Claim(interest.request, interest.incarnation, interest.address is None))
                for message in (m.Watch(job_id, interest.lowest_epoch), *interest.orders):
                    master.send(message)
        return welcome

    def _joined_again(self) -> None:
        async def ship_again(bundle: m.CodeUpload) -> None:
            with contextlib.suppress(ClusterError):  # then there will be another time
                await self.ship(bundle)

        self._changed.set()
        if self._bundle:
            self.tasks.spawn(ship_again(self._bundle))

    def _tell_user(self, text: str) -> None:
        if not (self.membership.permanent or self.leaving):  # an actor's log has only its own words
            logger.warning("asyncluster: %s", text)

    def _receive(self, message: m.Message) -> None:
        if isinstance(message, m.Notice):
            logger.warning("asyncluster: %s", message.text)
        elif not isinstance(message, m.Placed | m.Moving | m.Restarting | m.Ended):
            raise ProtocolError(f"the master sent {type(message).__name__}")
        elif interest := self._interests.get(message.job_id):
            self._hear_of(interest, message)

    def _hear_of(self, interest: _Interest, news: m.Message) -> None:
        watcher = interest.watcher
        match news:
            case m.Placed(job_id, host, port, incarnation) if incarnation.epoch >= interest.lowest_epoch:
                address = Address(host or self.membership.address.host, port)
                if interest.request and incarnation != interest.incarnation:
                    self.workers.follow_output(address, job_id, echo.label(interest.request))
                interest.incarnation, interest.address = incarnation, address
                for order in interest.orders:  # it may have come before this master knew the actor
                    self.send(order)
                if watcher:
                    watcher.placed(address, incarnation)
            case m.Moving() if watcher:
                watcher.moving()
            case m.Restarting(_, incarnation) if incarnation.epoch >= interest.lowest_epoch:
                interest.incarnation, interest.address = incarnation, None
                if watcher:
                    watcher.restarting(news)
            case m.Ended(job_id):
                with self._lock:
                    watcher = self._interests.pop(job_id, interest).watcher
                if watcher:
                    watcher.ended(news)

    def _close(self, failure: ClusterError) -> None:
        global _session, _last_failure
        with self._lock:
            if self.failure:
                return
            self.failure = failure
            watchers = self._watchers()
            self._interests.clear()
        with _lock:
            if _session is self:
                _session, _last_failure = None, str(failure)
                if not self.membership.permanent:
                    inherit(None)
        self._changed.set()
        self.tasks.cancel()
        self._uplink.close(m.Goodbye(str(failure), deliberate=self.leaving))
        self.workers.close()
        for _, watcher in watchers:
            watcher.session_closed("this process disconnected" if self.leaving else str(failure))


_lock = io_thread.shared_lock()
_session: Session | None = None
_last_failure = _NEVER_CONNECTED


def active() -> Session | None:
    return _session


def start(membership: Membership, patience: float, *, waits: bool = False) -> Session:
    """With ``waits``, a master that is absent now is waited for like one that is lost later."""
    global _session
    with _lock:
        inherit(membership)
        _session = Session(membership, patience, waits=waits)
        return _session


def current() -> Session:
    """Return this process's session, starting it if the cluster is an inherited one."""
    with _lock:
        if _session:
            return _session
        if membership := inherited():
            return start(membership, INHERITED_JOIN_SECONDS, waits=True)
        raise NotConnectedError(_last_failure)


def _forget_in_child() -> None:
    global _lock, _session
    forks.leave_alone(_session)
    _lock, _session = io_thread.shared_lock(), None


os.register_at_fork(after_in_child=_forget_in_child)
