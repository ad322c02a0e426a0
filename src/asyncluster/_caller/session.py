"""This process's standing with the master, kept on the I/O thread.

Nothing is queued while there is no master. The session remembers what it has asked for about each
actor, and tells all of that to every master that it joins.
"""

import asyncio
import contextlib
import math
import os
import secrets
import socket
import sys
import time
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, field
from typing import ClassVar, Protocol, TypeVar, cast

from msgspec.structs import replace

from asyncluster._caller import deadlock, echo
from asyncluster._caller.membership import Membership, inherit, inherited
from asyncluster._caller.workers import Workers
from asyncluster._runtime import callbacks, forks, io_thread, processes
from asyncluster._runtime.interrupts import deferred
from asyncluster._runtime.lock import locked
from asyncluster._runtime.tasks import Tasks, logger, patiently
from asyncluster._wire import messages as m
from asyncluster._wire.addresses import Address
from asyncluster._wire.causes import Code, because
from asyncluster._wire.frames import ProtocolError
from asyncluster._wire.peer import Peer, ask_master_once
from asyncluster._wire.sockets import is_within_machine
from asyncluster._wire.uplink import Uplink
from asyncluster.errors import ClusterError, NotConnectedError
from asyncluster.status import ClientInfo

A = TypeVar("A", bound=m.Answer)

INHERITED_JOIN_SECONDS = 60.0  # the master may share a busy parent's loop
LEAVE_SECONDS = 20.0
SLOW_ENDING_SECONDS = 5.0
_CHECK_SECONDS = 0.5
_ASK_AGAIN_SECONDS = 0.1
_NEVER_CONNECTED = "this process is not connected to a cluster; call asyncluster.connect() first"


class Watcher(Protocol):
    """Told, on the I/O thread, what becomes of an actor."""

    worker_address: Address | None

    def check(self) -> int: ...
    def placed(self, address: Address, news: m.Placed) -> None: ...
    def redirected(self, ref: m.ActorRef) -> None: ...
    def moving(self) -> None: ...
    def restarting(self, news: m.Restarting) -> None: ...
    def ended(self, message: m.Ended) -> None: ...
    def worker_lost(self, reason: str) -> None: ...
    def session_closed(self, reason: str) -> None: ...


class Part:
    """What a feature adds to a session. It is made when it is first needed, perhaps under the lock."""

    hears: ClassVar[tuple[type[m.Message], ...]] = ()

    def __init__(self, session: "Session") -> None:
        self.session = session

    def introduce(self) -> None:
        """Under the lock: tell a master that has just been joined all that it needs."""

    def hear(self, message: m.Message) -> None:
        pass

    def is_waiting(self) -> bool:
        """Whether it has calls that others are to run."""
        return False

    def has_work(self) -> bool:
        """Whether anything would be lost if the process ended now, as it is about to."""
        return False

    async def finish(self) -> None:
        """The process is about to leave."""

    def close(self, reason: str) -> None:
        """Under the lock: the session has ended."""


P = TypeVar("P", bound=Part)


@dataclass(slots=True)
class _Interest:
    """One actor. If this process created it, this lasts until its end, with or without watchers."""

    request: m.Create | None = None
    name: str | None = None  # while it is open which actor is meant: see `m.Watch`
    watchers: list[Watcher] = field(default_factory=list)
    incarnation: m.Incarnation | None = None  # the latest heard of
    address: Address | None = None  # None once that is over
    orders: tuple[m.Order, ...] = ()
    pinned: object = None  # the values that its constructor refers to, if that may run again
    awaited: m.ActorRef | None = None  # once somebody waits for its end
    explain_at: float = math.inf  # when to tell the user what holds that up

    @property
    def lowest_epoch(self) -> int:
        return self.incarnation.epoch + (self.address is None) if self.incarnation else 0


class Session:
    """The methods that take the lock are for any thread; the rest runs on the I/O thread."""

    def __init__(self, membership: Membership, patience: float, *, waits: bool) -> None:
        self.membership = membership
        self.client_id = deadlock.hosted.client_id if deadlock.hosted else secrets.token_hex(16)
        self.tasks = Tasks()
        self.workers = Workers(membership, self.tasks, self._lose_worker)
        self.leaving = False
        self.abandoned_calls = 0
        self.failure: ClusterError | None = None
        self._uplink = Uplink(
            membership.address,
            membership.credentials,
            membership.master_timeout,
            self._receive,
            self._tell_user,
        )
        self._master: Peer | None = None  # once it has been told all that came before
        self._interests: dict[str, _Interest] = {}
        self.parts: dict[type[Part], Part] = {}
        self._bundle: m.CodeUpload | None = None
        self._changed = asyncio.Event()
        io_thread.call_soon(lambda: self.tasks.spawn(self._stay_joined(patience, waits)))

    @property
    def welcome(self) -> m.Welcome:
        return self._uplink.welcome

    @property
    def is_without_master(self) -> bool:
        return not self._uplink.is_up

    @property
    def has_joined(self) -> bool:
        return self._master is not None

    @property
    def master(self) -> Peer | None:
        return self._master if self._uplink.is_up else None

    def part(self, kind: type[P]) -> P:
        return self.parts.get(kind) or deferred(self._add_part, kind)  # type: ignore[return-value]

    @locked
    def _add_part(self, kind: type[P]) -> Part:
        return self.parts.get(kind) or self.parts.setdefault(kind, kind(self))

    @locked
    def pin(self, job_id: str, pinned: object) -> None:
        if interest := self._interests.get(job_id):
            interest.pinned = pinned

    def is_watching(self, job_id: str) -> bool:
        return job_id in self._interests

    def owned_ids(self) -> list[str]:
        return [request.ref.job_id for request, _ in self._owned()]

    @locked
    def send(self, message: m.Message) -> None:
        """Send what a later master can do without."""
        if master := self._master:
            (master.send_soon if io_thread.is_current() else master.send)(message)

    @locked
    def order(self, order: m.Order) -> None:
        if (interest := self._interests.get(order.job_id)) and order not in interest.orders:
            interest.orders += (order,)
        self.send(order)

    @locked
    def watch(
        self, job_id: str, watcher: Watcher, request: m.Create | None = None, name: str | None = None
    ) -> None:
        """With ``request``, create the actor too."""
        if self.failure:
            raise NotConnectedError(str(self.failure))
        interest = self._interests.setdefault(job_id, _Interest(request, name))
        if watcher not in interest.watchers:
            interest.watchers.append(watcher)
        self.send(
            request if request and request.is_sent else m.Watch(job_id, interest.lowest_epoch, interest.name)
        )

    @locked
    def unwatch(self, job_id: str, watcher: Watcher) -> None:
        if (interest := self._interests.get(job_id)) and watcher in interest.watchers:
            interest.watchers.remove(watcher)
            if not (interest.request or interest.watchers):
                del self._interests[job_id]
                self.send(m.Unwatch(job_id))

    @locked
    def await_end(self, ref: m.ActorRef) -> None:
        if (interest := self._interests.get(ref.job_id)) and not interest.awaited:
            interest.awaited, interest.explain_at = ref, time.monotonic() + SLOW_ENDING_SECONDS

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
            await ask_master_once(self.membership.address, self.membership.credentials, bundle, m.CodeReceipt)

    async def leave(self) -> None:
        """End the actors that this process owns, wait for that, and hang up."""
        self.leaving = True
        try:
            for part in list(self.parts.values()):
                await part.finish()
            if master := self._master:
                master.send(m.Leave())
                for request, _ in self._owned():
                    self.await_end(request.ref)
                await patiently(LEAVE_SECONDS, master.wait_closed())
                if not (master.goodbye and master.goodbye.deliberate):
                    self._end_owned_without_master()
                await self.workers.flush_output()
        except TimeoutError:
            pass  # hanging up ends them too
        finally:
            self._close(NotConnectedError(_NEVER_CONNECTED))
            await self.tasks.close()
            await callbacks.users.all_begun()
            if store := self.membership.store:
                await store.__aexit__()
        if self.abandoned_calls:
            logger.warning(
                "disconnected with %d calls unfinished; await or cancel them first", self.abandoned_calls
            )

    def _owned(self) -> list[tuple[m.Create, Address | None]]:
        interests = list(self._interests.values())
        return [
            (each.request, each.address) for each in interests if each.request and not each.request.detached
        ]

    def _end_owned_without_master(self) -> None:
        for request, address in self._owned():
            if address:
                self.workers.tell(
                    address, m.End(request.ref.job_id, because(Code.CREATOR_LEFT), graceful=True)
                )

    def _watchers(self) -> list[tuple[str, Watcher]]:
        return [
            (job_id, watcher) for job_id, each in list(self._interests.items()) for watcher in each.watchers
        ]

    def _lose_worker(self, address: Address, reason: str) -> None:
        for _, watcher in self._watchers():
            if watcher.worker_address == address:
                watcher.worker_lost(reason)

    async def _check_forever(self) -> None:
        while True:
            await asyncio.sleep(_CHECK_SECONDS)
            backlogs = {}
            for job_id, watcher in self._watchers():
                if (count := watcher.check()) and watcher.worker_address:
                    backlogs[watcher.worker_address, job_id] = count
            self.workers.report_backlogs(backlogs)
            self._notice_slow_endings()

    def _notice_slow_endings(self) -> None:
        now = time.monotonic()
        slow = [each for each in list(self._interests.values()) if each.awaited and each.explain_at <= now]
        if slow:
            self.tasks.spawn(self._explain_wait(slow[0], len(slow) - 1))
        for interest in slow:
            interest.explain_at = math.inf

    async def _explain_wait(self, interest: _Interest, others: int) -> None:
        ref = interest.awaited
        assert ref
        doing = "is waiting for a worker"
        if interest.address:
            doing = await self.workers.describe_running(interest.address, ref.job_id)
        logger.warning(
            f"asyncluster: after {SLOW_ENDING_SECONDS:g} s, still waiting for %s to end: it %s. "
            "See where with `asyncluster stack %s`, or end it at once with kill(actor)",
            f"{ref} and {others} more" if others else ref,
            doing,
            ref.job_id[:8],
        )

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
        self.tasks.spawn(self._check_forever())
        goodbye = await self._uplink.keep_up(self._introduce, self._joined_again)
        if not self.leaving:  # else `leave` closes the rest, once it has the last output
            self._close(NotConnectedError(goodbye.reason))

    @locked
    def _introduce(self, master: Peer, previous_master: str) -> Awaitable[m.Welcome]:
        script = getattr(sys.modules["__main__"], "__file__", None) or "<interactive>"
        info = ClientInfo(
            client_id=self.client_id, hostname=socket.gethostname(), pid=os.getpid(), script=str(script)
        )
        digest = self.membership.shipped.digest if self.membership.shipped else None
        self._master = master
        is_job_beside_master = self.membership.permanent and is_within_machine(master.connection.socket)
        hello = m.ClientHello(m.PYTHON_VERSION, info, digest, previous_master, is_job_beside_master)
        welcome = master.ask(hello, m.Welcome)
        for job_id, interest in list(self._interests.items()):
            if interest.request and interest.request.is_sent:
                master.send(m.Claim(interest.request, interest.incarnation, interest.address is None))
            for message in (m.Watch(job_id, interest.lowest_epoch, interest.name), *interest.orders):
                master.send(message)
        for part in list(self.parts.values()):
            part.introduce()
        return welcome

    def _joined_again(self) -> None:
        async def ship_again(bundle: m.CodeUpload) -> None:
            with contextlib.suppress(ClusterError):  # then there will be another time
                await self.ship(bundle)

        self._changed.set()
        if self._bundle:
            self.tasks.spawn(ship_again(self._bundle))

    def _tell_user(self, text: str) -> None:
        if self.membership.is_script and not self.leaving:  # an actor's log has only its own words
            logger.warning("asyncluster: %s", text)

    def _receive(self, message: m.Message) -> None:
        if isinstance(message, m.Notice):
            logger.warning("asyncluster: %s", message.text)
        elif type(message) is m.Ping:
            self.send(message)
        elif isinstance(message, m.Placed | m.Moving | m.Restarting | m.Ended | m.Redirect):
            self._hear_of(message)
        elif part := next((each for each in list(self.parts.values()) if type(message) in each.hears), None):
            part.hear(message)
        else:
            raise ProtocolError(f"the master sent {type(message).__name__}")

    @locked
    def _hear_of(self, news: m.AboutJob) -> None:
        if (interest := self._interests.get(news.job_id)) is None:
            return
        watchers = list(interest.watchers)
        match news:
            case m.Placed(job_id, host, port, incarnation) if incarnation.epoch >= interest.lowest_epoch:
                address = Address(host or self.membership.address.host, port)
                if (
                    interest.request
                    and interest.request.ref.kind != "slot"
                    and incarnation != interest.incarnation
                ):
                    self.workers.follow(address, job_id, echo.label(interest.request))
                interest.incarnation, interest.address, interest.name = incarnation, address, None
                for order in interest.orders:  # it may have come before this master knew the actor
                    self.send(order)
                for watcher in watchers:
                    watcher.placed(address, news)
            case m.Moving():
                for watcher in watchers:
                    watcher.moving()
            case m.Restarting(_, incarnation) if incarnation.epoch >= interest.lowest_epoch:
                interest.incarnation, interest.address = incarnation, None
                for watcher in watchers:
                    watcher.restarting(news)
            case m.Ended(job_id):
                del self._interests[job_id]
                for watcher in watchers:
                    watcher.ended(news)
            case m.Redirect(job_id, ref) if interest.name:
                del self._interests[job_id]
                for watcher in watchers:
                    watcher.redirected(ref)
                    self.watch(ref.job_id, watcher)
                for order in interest.orders:
                    self.order(replace(order, job_id=ref.job_id))
            case m.Redirect(job_id):  # others have watched this id too, and only they went by name
                self.send(m.Watch(job_id, interest.lowest_epoch))

    @locked
    def _close(self, failure: ClusterError) -> None:
        global _session, _last_failure
        if self.failure:
            return
        self.failure = failure
        watchers = self._watchers()
        self._interests.clear()
        if _session is self:
            _session, _last_failure = None, str(failure)
            if not self.membership.permanent:
                inherit(None)
        self._changed.set()
        self.tasks.cancel()
        self._uplink.close(m.Goodbye(str(failure), deliberate=self.leaving))
        self.workers.close()
        reason = "this process disconnected" if self.leaving else str(failure)
        for part in list(self.parts.values()):
            part.close(reason)
        for _, watcher in watchers:
            watcher.session_closed(reason)


_session: Session | None = None
_last_failure = _NEVER_CONNECTED

on_start: list[Callable[[Session], object]] = []  # called under the lock


def active() -> Session | None:
    return _session


def existing(kind: type[P]) -> P | None:
    """Return that part of this process's session, without making either."""
    return cast("P | None", session.parts.get(kind)) if (session := _session) else None


@locked
def start(membership: Membership, patience: float, *, waits: bool = False) -> Session:
    """With ``waits``, a master that is absent now is waited for like one that is lost later."""
    global _session
    inherit(membership)
    _session = Session(membership, patience, waits=waits)
    for hook in on_start:
        hook(_session)
    return _session


def current() -> Session:
    """Return this process's session, starting it if the cluster is an inherited one."""
    return _session or deferred(_start_inherited)


@locked
def _start_inherited() -> Session:
    if not _session and (membership := inherited()):
        start(membership, INHERITED_JOIN_SECONDS, waits=True)
    if not _session:
        raise NotConnectedError(_last_failure)
    return _session


@forks.in_child
def _forget_in_child() -> None:
    global _session
    forks.leave_alone(_session)
    _session = None
