"""This process's relation to one actor: finding it, hearing of its end, and letting go of it.

There is one link for each living actor that the process has a handle to, and one handle for each
face. Apart from making calls and handles, everything here runs on the I/O thread.
"""

import asyncio
import contextlib
import os
import time
import weakref
from collections.abc import Callable, Sequence
from typing import Any

from asyncluster._caller import session as sessions
from asyncluster._caller import waiters
from asyncluster._caller.channel import Channel, Parcel, deliver
from asyncluster._caller.interrupts import InterruptGuard
from asyncluster._caller.session import Session
from asyncluster._caller.waiters import ABANDONED, FAILED, CallFuture, describe, died
from asyncluster._runtime import forks, io_thread
from asyncluster._runtime.tasks import patiently, wake
from asyncluster._serialization import values
from asyncluster._wire import calls, handshake, sockets
from asyncluster._wire import messages as m
from asyncluster._wire.addresses import Address, is_loopback
from asyncluster._wire.connection import Connection
from asyncluster.errors import ClusterError, NotConnectedError, ResourceError, StoreError

CAUSE_SECONDS = 2.0  # after a connection ends, for the master to say why
LONG_AWAY_SECONDS = 1.0
_MASTER_SECONDS = 10.0
_MASS_ENDING_SECONDS = 30.0
_HEARD_SECONDS = 1.5  # a worker that the master has heard this lately would have told it of a death
_ERRORS: dict[str, type[Exception]] = {
    m.UNPLACED: ResourceError,
    m.NAME_TAKEN: ValueError,
    m.NO_STORE: StoreError,
}

MakeHandle = Callable[["Link", str], Any]

_registry_lock = io_thread.shared_lock()
_links: dict[str, "Link"] = {}


def handle_for(ref: m.ActorRef, face: str, make_handle: MakeHandle) -> Any:
    with _registry_lock:
        link = _links.get(ref.job_id)
        if link is None:
            link = _links[ref.job_id] = Link(ref, make_handle)
        return link.handle(face)


class Link(Channel):
    """``constructed`` is set only in the creator. ``kept`` says that dropping the handles ends nothing."""

    def __init__(self, ref: m.ActorRef, make_handle: MakeHandle) -> None:
        self._make_handle = make_handle
        self._handles: dict[str, weakref.ref[Any]] = {}
        self._start_afresh(ref)

    def _start_afresh(self, ref: m.ActorRef) -> None:
        super().__init__(ref)
        self.refs: Sequence[m.ActorRef] = (ref,)
        self.constructed: CallFuture | None = None
        self.kept = True
        self.worker_address: Address | None = None
        self.death: m.Ended | None = None
        self._session: Session | None = None
        self._creator: Session | None = None  # outlasts being cut off from the actor
        self._task: asyncio.Task[None] | None = None  # dialling, or waiting for a cause
        self._caller_name = b""
        self._constructor_error: Exception | None = None
        self._ending_it = False
        self._incarnation: m.Incarnation | None = None  # the one at `worker_address`
        self._away_since: float | None = None
        self._mourners: list[asyncio.Future[None]] = []

    # Handles

    def handle(self, face: str) -> Any:
        with _registry_lock:
            handle = known() if (known := self._handles.get(face)) else None
            if handle is not None:
                return handle
            if not self.death and _links.get(self.ref.job_id) is not self:  # it has been let go
                return handle_for(self.ref, face, self._make_handle)
            handle = self._make_handle(self, face)
            self._handles[face] = weakref.ref(handle, self._handle_dropped)
            return handle

    def _handle_dropped(self, _: object) -> None:
        # The collector calls this on any thread, in the middle of anything, or as the process ends.
        with contextlib.suppress(Exception):
            io_thread.call_soon(self._let_go_if_unused)

    def _let_go_if_unused(self) -> None:
        job_id = self.ref.job_id
        with _registry_lock:
            if any(known() is not None for known in self._handles.values()):
                return
            if _links.get(job_id) is not self:
                if self.constructed:
                    self.constructed._log_if_unseen()
                return
            session = self._creator
            if session and self.constructed and not self.constructed.done():
                if not self.kept and not self.worker_address:
                    self._ending_it = True
                    session.order(m.Withdraw(job_id))
                return  # the constructor is a pending call too
            del _links[job_id]
            if session and not self.kept:
                session.order(
                    m.End(job_id, "was ended because its creator dropped the handle", graceful=True)
                )
            self._reset(lambda: died(self.ref, "was let go"))

    # Starting

    def create(self, request: m.Create, constructor: values.Encoded, blocked: tuple[str, ...]) -> CallFuture:
        self.kept = request.detached or request.name is not None
        with InterruptGuard(), self._lock:
            session = sessions.current()
            session.watch(self.ref.job_id, self, request)
            self._session = self._creator = session
            self.constructed = CallFuture(self, waiters.ASYNC, None)
            waiter = _OwnWaiter(self._constructor_ended)
            self.submit(waiter, calls.CREATE, "__init__", *constructor, blocked)
            self._constructor_id = waiter._call_id
            return self.constructed

    def _constructor_ended(self, outcome: int, payload: Any, buffers: Sequence[Any]) -> None:
        if outcome == calls.RAISED:
            # Raised once the job has ended, so that its name and resources are free by then.
            self._constructor_error = waiters.decode(
                self, waiters.ASYNC, outcome, payload, buffers, awaited=True
            )[1]
        elif outcome == calls.PLAIN and self.constructed:
            if session := self._session:
                session.send(m.Constructed(self.ref.job_id))
            self.constructed._deliver(outcome, None, (), None)
            io_thread.call_soon(self._let_go_if_unused)

    def _refusal(self) -> Exception | None:
        if self.death:
            if self.constructed:
                self.constructed._unseen_error = None  # this call brings the news
            return self._error_for(self.death)
        if self._session is None:
            try:
                session = sessions.current()
                session.watch(self.ref.job_id, self)
            except NotConnectedError as error:
                return error
            self._session = session
        return None

    @property
    def is_long_away(self) -> bool:
        """Whether the actor has been between incarnations for a while."""
        since = self._away_since
        return since is not None and time.monotonic() - since > LONG_AWAY_SECONDS

    def placed(self, address: Address, incarnation: m.Incarnation) -> None:
        if self._incarnation and incarnation.epoch > self._incarnation.epoch:
            self.restarting(m.Restarting(self.ref.job_id, incarnation, None))  # that news was lost
        with self._lock:
            session = self._session
        if session and not self.worker_address:
            self._incarnation, self.worker_address = incarnation, address
            session.workers.watch(address)
            self._task = session.tasks.spawn(self._dial(session, address))

    async def _dial(self, session: Session, address: Address) -> None:
        try:
            sock, self._caller_name = await sockets.dial(
                address, session.membership.token, job_id=handshake.route_of(self.ref.job_id)
            )
        except ClusterError as error:
            await self._await_cause(session, str(error))
        else:
            self._task = self._away_since = None
            sockets.keep_alive(sock, sockets.DATA_SILENCE_SECONDS)
            self._attach(Connection(sock, lock=self._lock))

    def _cancel_through_worker(self, call_id: int) -> None:
        session, address = self._session, self.worker_address
        if session and address:
            message = m.Cancel(self.ref.job_id, self._caller_name, call_id)
            io_thread.call_soon(session.workers.tell, address, message)

    def relaying_worker(self) -> Address | None:
        """Return the worker that can pass a broadcast on to the actor, unless there is a better way."""
        connection, session, address = self._connection, self._session, self.worker_address
        if self._is_nested() or not (connection and session and address) or connection.shares_memory():
            return None
        return address if session.workers.get(address) else None

    @staticmethod
    def relay(links: Sequence["Link"], parcel: Parcel) -> None:
        """Send ``parcel`` once, for the actors of one worker that have been told to expect it."""
        targets = tuple(
            m.CallAddress(link.ref.job_id, link._caller_name, call_id)
            for link in dict.fromkeys(links)
            for call_id in parcel.relayed[link]
        )
        for link in links if targets else ():  # some may have ended meanwhile
            session, address = link._session, link.worker_address
            if session and address and (worker := session.workers.get(address)):
                worker.send(m.Relay(targets), parcel)
                return

    # Losing touch

    def _connection_lost(self, connection: Connection) -> None:
        def report() -> None:
            if self._connection is connection:
                self.worker_lost(connection.lost or "the connection broke")

        io_thread.call_soon(report)

    def worker_lost(self, reason: str) -> None:
        if session := self._session:
            if self._task:
                self._task.cancel()
            self._task = session.tasks.spawn(self._await_cause(session, reason))

    def moving(self) -> None:
        self._pause()

    def restarting(self, news: m.Restarting) -> None:
        """The incarnation has ended. From here on, nothing that it sends is read."""
        if self._task:
            self._task.cancel()
        ended, self._incarnation, self.worker_address, self._task = self._incarnation, None, None, None
        self._away_since = self._away_since or time.monotonic()
        crashed = not ended or news.incarnation.crashes > ended.crashes
        replies, lost, deadly = self._await_next_incarnation(news.culprit, crashed=crashed)
        cause = news.incarnation.cause or "was replaced"
        for waiters_, remark in (
            (
                lost,
                "It is restarting. This call may have run, and is sent again only with retry_calls=True.",
            ),
            (
                deadly,
                "It is restarting. It has died too often during this call, which is not sent again.",
            ),
        ):
            replies += [(waiter, FAILED, died(self.ref, f"{cause}\n{remark}"), ()) for waiter in waiters_]
        deliver(replies, None)

    async def _await_cause(self, session: Session, reason: str) -> None:
        """Usually the actor has died, and the master's word cancels this. If not, we are cut off from it."""
        question = m.ActorQuery(self.ref.job_id, None)
        if self.ref.max_restarts:
            self._away_since = self._away_since or time.monotonic()
            while True:  # only the master can say whether it will be back, however long that takes
                await asyncio.sleep(CAUSE_SECONDS)
                report = await session.ask(question, m.ActorReport)
                is_settled = report.info and report.info.state != "restarting" and not report.is_unsure
                if is_settled and report.silence < _HEARD_SECONDS:
                    break
        else:
            with contextlib.suppress(ClusterError, TimeoutError):
                # The master may share a loop that is standing still; count from when it is heard.
                await patiently(_MASTER_SECONDS, session.ask(question, m.ActorReport, waits=False))
                if self._mourners and self._connection and self._connection.lost:
                    # It is exiting as this process asked, and the worker may have a thousand such to report.
                    await asyncio.sleep(_MASS_ENDING_SECONDS)
            await asyncio.sleep(CAUSE_SECONDS)
        address = self.worker_address
        hint = "check the network, and the worker's --host and --advertise"
        if address and is_loopback(address.host) and not is_loopback(session.membership.address.host):
            hint = "that worker joined over loopback; start it with the master's outside address"
        if session.is_without_master:
            hint = "it has probably died, but the master, which would say why, is away"
        cause = f"cannot be reached at {address}: {reason}; {hint}"
        if self.constructed and not self.constructed.done():
            session.order(m.End(self.ref.job_id, cause, graceful=False))
        self._task = None
        self._reset(lambda: died(self.ref, cause))

    def session_closed(self, reason: str) -> None:
        message = f"{describe(self.ref)} is out of reach: {reason}"
        self._reset(lambda: NotConnectedError(message))

    # Ending

    def abandon(self, cause: str) -> None:
        """End the actor without waiting. For any thread."""
        if session := self._session:
            self._ending_it = True
            session.order(m.End(self.ref.job_id, cause, graceful=False))

    async def end(self, how: m.End | None) -> None:
        """End the actor as ``how`` says, or else after its queued calls, and wait until it is gone."""
        mourner: asyncio.Future[None] = asyncio.get_running_loop().create_future()
        failures: list[tuple[int, Any, Sequence[Any]]] = []
        with self._lock:
            refusal = self._refusal()
            if self.death:
                return
            if refusal or not self._session:
                raise refusal or NotConnectedError()
            self._mourners.append(mourner)
            if how:
                self._ending_it = True
                self._session.order(how)
            else:
                if not self.worker_address and self._pending.keys() == {self._constructor_id}:
                    self._ending_it = True
                    self._session.order(m.Withdraw(self.ref.job_id))
                if self.ref.max_restarts:
                    self._session.order(m.Retire(self.ref.job_id))
                self.submit(_OwnWaiter(lambda *reply: failures.append(reply)), calls.STOP, "__exit__", (), ())
        await mourner
        if failures:
            raise waiters.decode(self, waiters.ASYNC, *failures[0], awaited=True)[1]

    def ended(self, message: m.Ended) -> None:
        with _registry_lock:
            if _links.get(self.ref.job_id) is self:
                del _links[self.ref.job_id]
            self.death = message
        self._reset(lambda: self._error_for(message))
        self._let_go_if_unused()

    def _error_for(self, death: m.Ended) -> Exception:
        if kind := _ERRORS.get(death.kind):
            return kind(f"{describe(self.ref)} {death.cause}")
        return died(self.ref, death.cause)

    def _reset(self, make_error: Callable[[], Exception]) -> None:
        """Fail all that is pending. Unless the actor is dead, the next call looks for it afresh."""
        with self._lock:
            replies, unanswered = self._detach()
            session, self._session, self.worker_address = self._session, None, None
            self._incarnation = self._away_since = None
            mourners, self._mourners = self._mourners, []
            if session:
                session.unwatch(self.ref.job_id, self)
        if self._task:
            self._task.cancel()
            self._task = None
        deliver(replies, None)
        unanswered = [waiter for waiter in unanswered if not isinstance(waiter, _OwnWaiter)]
        leaving = bool(session and session.leaving)
        outcome = ABANDONED if self._ending_it or leaving else FAILED
        if session and leaving:
            session.abandoned_calls += len(unanswered)
        if self.constructed and not self.constructed.done():
            told_otherwise = unanswered or (outcome == ABANDONED and not self._constructor_error)
            error = self._constructor_error or make_error()
            self.constructed._deliver(ABANDONED if told_otherwise else FAILED, error, (), None)
        for mourner in mourners:
            if self.death:
                wake(mourner)
            elif not mourner.done():
                mourner.set_exception(make_error())
        deliver([(waiter, outcome, make_error(), ()) for waiter in unanswered], None)


class _OwnWaiter:
    """Waits on the link's own behalf, through the I/O thread."""

    _call_id = -1
    _size = 0
    _home = None

    def __init__(self, callback: Callable[[int, Any, Sequence[Any]], object]) -> None:
        self._callback = callback

    def _deliver(self, outcome: int, payload: Any, buffers: Sequence[Any], reader: object) -> None:
        self._callback(outcome, payload, buffers)


def _start_afresh_in_child() -> None:
    """Inherited handles work, as a stranger's would: over new connections, and owning nothing."""
    global _registry_lock
    _registry_lock = io_thread.shared_lock()
    for link in list(_links.values()):
        forks.leave_alone(dict(vars(link)))
        link._start_afresh(link.ref)


os.register_at_fork(after_in_child=_start_afresh_in_child)
