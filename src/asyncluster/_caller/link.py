"""This process's relation to one actor: finding it, hearing of its end, and letting go of it.

There is one link for each living actor that the process has a handle to, and one handle for each
face. The link turns the master's news into events of `PendingCalls`, whose phase says where it stands.

A link that *goes by name* does not know its actor yet, and takes the one that the master names. Should
that have a link already, the process has two.
"""

import asyncio
import atexit
import contextlib
import time
import weakref
from collections.abc import Callable, Sequence
from typing import Any

from msgspec.structs import replace

from asyncluster._caller import deadlock, gangs, holdings
from asyncluster._caller import session as sessions
from asyncluster._caller.channel import Channel
from asyncluster._caller.futures import CallFuture
from asyncluster._caller.outcomes import ABANDONED, FAILED, Outcome, died
from asyncluster._caller.pending import Loss, Phase
from asyncluster._caller.recall import Recall
from asyncluster._caller.session import Session
from asyncluster._caller.waiters import ASYNC, OnOutcome, Waiter
from asyncluster._runtime import forks, io_thread, lock, steps
from asyncluster._runtime.interrupts import deferred
from asyncluster._runtime.lock import locked
from asyncluster._runtime.tasks import patiently
from asyncluster._serialization import values
from asyncluster._wire import calls, dialling, handshake, sockets
from asyncluster._wire import messages as m
from asyncluster._wire.addresses import Address, is_loopback
from asyncluster._wire.causes import Cause, Code, because
from asyncluster._wire.connection import Connection
from asyncluster.errors import (
    ActorDiedError,
    CallTimeoutError,
    ClusterError,
    NotConnectedError,
    ResourceError,
    StoreError,
)

CAUSE_SECONDS = 2.0  # after a connection ends, for the master to say why
LONG_AWAY_SECONDS = 1.0
_MASTER_SECONDS = 10.0
_MASS_ENDING_SECONDS = 30.0
_HEARD_SECONDS = 1.5  # a worker that the master has heard this lately would have told it of a death
_ERRORS: dict[Code, type[Exception]] = {
    Code.UNPLACED: ResourceError,
    Code.UNPLACEABLE: ResourceError,
    Code.NO_SITE: ResourceError,
    Code.NAME_TAKEN: ValueError,
    Code.NO_STORE: StoreError,
}
_LOSSES = {
    Loss.NOT_RUN: "This call had not started, and is sent again only with retry_calls=True.",
    Loss.WAS_RUNNING: "This call was running, and is sent again only with retry_calls=True.",
    Loss.MAY_HAVE_RUN: "This call may have run, and is sent again only with retry_calls=True.",
    Loss.KILLS_THE_ACTOR: "It has died too often during this call, which is not sent again.",
}

MakeHandle = Callable[["Link", str], Any]

_links: dict[str, "Link"] = {}


def handle_for(ref: m.ActorRef, face: str, make_handle: MakeHandle) -> Any:
    return (_links.get(ref.job_id) or Link(ref, make_handle)).handle(face)


def handle_by_name(ref: m.ActorRef, face: str, make_handle: MakeHandle) -> Any:
    if (link := living_by_name(ref.name) or _links.get(ref.job_id)) is None:
        link = Link(ref, make_handle)
        link.goes_by_name = True
    return link.handle(face)


def living_by_name(name: str | None) -> "Link | None":
    """Return the link to the actor of that name, if this process would have heard of its end."""
    return next((link for link in listed() if link.ref.name == name and link.is_in_use), None)


def listed() -> list["Link"]:
    """Return the links that have handles, oldest first."""
    return list(_links.values())


class Link:
    """``constructed`` is set only in the creator. ``kept`` says that dropping the handles ends nothing."""

    def __init__(self, ref: m.ActorRef, make_handle: MakeHandle) -> None:
        self.ref = ref
        self.refs: Sequence[m.ActorRef] = (ref,)
        self.goes_by_name = False
        self._key = ref.job_id  # in `_links`
        self._make_handle = make_handle
        self._handles: dict[str, weakref.ref[Any]] = {}
        self._count: holdings.Holding | None = None  # while it has handles to a counted actor
        self._start_afresh()

    def _start_afresh(self) -> None:
        self.channel = Channel(self.ref, self)
        self.gang = gangs.join(self, self.ref.gang) if self.ref.gang else None
        self.constructed: CallFuture | None = None
        self.kept = True
        self.death: Cause | None = None
        self.worker_address: Address | None = None  # of the incarnation that is being dialled or called
        self._session: Session | None = None  # that watches the actor for us; None while IDLE or ENDED
        self._creator: Session | None = None  # outlasts being cut off from the actor
        self._request: m.Create | None = None  # until the session has it
        self._task: asyncio.Task[None] | None = None  # while DIALLING or CUT_OFF
        self._caller_name = b""
        self._recall: Recall | None = None
        self._away_since: float | None = None
        self._is_ending_it = False
        self._endings: list[CallFuture] = []  # of those who wait for its end
        # Failures that are passed on once the job has ended, so that its name and resources are free.
        self._constructor_failure: Outcome | None = None
        self._exit_failure: Outcome | None = None

    # Handles

    def handle(self, face: str) -> Any:
        handle = known() if (known := self._handles.get(face)) else None
        return deferred(self._new_handle, face) if handle is None else handle

    @locked
    def _new_handle(self, face: str) -> Any:
        """A link is listed from its first handle on, unless another has taken its place."""
        if not self.death and (current := _links.setdefault(self._key, self)) is not self:
            return current.handle(face)
        if (handle := known() if (known := self._handles.get(face)) else None) is None:
            handle = self._make_handle(self, face)
            self._handles[face] = weakref.ref(handle, self._handle_dropped)
            self._join_count()
        return handle

    def _join_count(self) -> None:
        """An actor's handle to itself does not count, or it would never end."""
        is_own = deadlock.hosted and deadlock.hosted.job_id == self.ref.job_id
        self._count = holdings.for_actor(self.ref.job_id) if self.ref.is_counted and not is_own else None

    def _handle_dropped(self, _: object) -> None:
        # The collector calls this on any thread, in the middle of anything, or as the process ends.
        with contextlib.suppress(Exception):
            io_thread.call_soon(self._let_go_if_unused)

    @property
    def _with_siblings(self) -> list["Link"]:
        """Itself, and then this process's links to the rest of its gang."""
        return [self, *(each for each in list(self.gang.links) if each is not self)] if self.gang else [self]

    @locked
    def _let_go_if_unused(self) -> None:
        """A handle to one of a gang's members keeps them all."""
        links = self._with_siblings
        if not any(
            link._endings or any(known() is not None for known in list(link._handles.values()))
            for link in links
        ):
            is_kept = any(link.kept for link in links)
            for link in links:
                link.kept = is_kept
                link._let_go()

    def _let_go(self) -> None:
        job_id, session, constructed = self.ref.job_id, self._creator, self.constructed
        if _links.get(self._key) is not self:
            if constructed and constructed._unseen:
                constructed._unseen.log()
        elif session and constructed and not constructed.done():  # the constructor is a pending call too
            if not self.kept and not self.worker_address:
                self._is_ending_it = True
                session.order(m.Withdraw(job_id))
        else:
            del _links[self._key]
            self._count = None
            if session and not self.kept:
                session.order(m.End(job_id, because(Code.DROPPED), graceful=True))
            self._reset(lambda: died(self.ref, "was let go"))
            self._creator = None  # if it gets a handle again, that is a stranger's

    # Starting

    def create(self, request: m.Create, constructor: values.Encoded, extras: calls.Extras) -> CallFuture:
        self.kept, self._request = request.detached or request.name is not None, request
        self.constructed, self.goes_by_name = CallFuture(self, ASYNC, None), request.get_if_exists
        self.channel.submit(
            OnOutcome(self._constructor_ended), (calls.CREATE, "__init__", *constructor, extras)
        )
        return self.constructed

    def _constructor_ended(self, outcome: Outcome) -> None:
        if outcome[0] == calls.RAISED:
            self._constructor_failure = outcome
        elif self.constructed and (outcome[0] == calls.PLAIN or not self._creator):
            if self._session and outcome[0] == calls.PLAIN:
                self._session.order(m.Constructed(self.ref.job_id))
            self.constructed._settle(*outcome, None)
            io_thread.call_soon(self._let_go_if_unused)

    def look_for_actor(self) -> Exception | None:
        if self.death:
            if self.constructed:
                self.constructed._mark_seen()  # this call brings the news
            return self._mark(self._error_for(self.death), Loss.NOT_RUN, None)
        if self._session is None:
            request, self._request = self._request, None
            try:
                session = sessions.current()
                session.watch(self.ref.job_id, self, request, self.sought_name)
            except NotConnectedError as error:
                return error
            self._session, self._creator = session, session if request else self._creator
            self.channel.pending.look()
        return None

    @property
    def sought_name(self) -> str | None:
        return self.ref.name if self.goes_by_name else None

    @property
    def is_in_use(self) -> bool:
        """Whether the master would tell of the actor's end, and this process has not asked for that."""
        return bool(self._session and not (self._endings or self._constructor_failure))

    @locked
    def redirected(self, ref: m.ActorRef) -> None:
        if _links.get(self._key) is self and ref.job_id not in _links:
            del _links[self._key]
            self._key, _links[ref.job_id] = ref.job_id, self
        self.ref, self.refs, self.goes_by_name, self._creator = ref, (ref,), False, None
        self.channel.redirect(ref)
        self._join_count()
        self.gang = gangs.join(self, ref.gang) if ref.gang else None
        if self.constructed:
            self.constructed._mark_seen()  # how its constructor goes is its creator's business

    @locked
    def placed(self, address: Address, news: m.Placed) -> None:
        self.goes_by_name = False
        known, incarnation = self.channel.pending.incarnation, news.incarnation
        if known and incarnation.epoch > known.epoch:  # the news of that was lost
            self.restarting(
                m.Restarting(self.ref.job_id, replace(incarnation, epoch=incarnation.epoch - 1), None)
            )
        if self.gang and incarnation.epoch <= self.gang.over:
            return
        if (session := self._session) and self.channel.pending.placed(incarnation):
            self.worker_address = address
            session.workers.watch(address)
            self._task = session.tasks.spawn(self._dial(session, address))

    async def _dial(self, session: Session, address: Address) -> None:
        target = dialling.Target(handshake.route_of(self.ref.job_id))
        try:
            sock, self._caller_name = await dialling.dial(
                address, session.membership.credentials, target, None
            )
        except ClusterError as error:
            self._task = None
            self.worker_lost(str(error))
        else:
            sockets.keep_alive(sock, sockets.DATA_SILENCE_SECONDS)
            self._connected(Connection(sock), session.client_id)

    @locked
    def _connected(self, connection: Connection, client_id: str) -> None:
        self._task = self._away_since = None
        self.channel.attach(connection, client_id, self._caller_name)

    # Calls

    def cancel(self, waiter: Waiter) -> None:
        self.channel.cancel(waiter)

    def heed(self) -> None:
        self.channel.heed()

    def read_for(self, future: CallFuture, timeout: float | None) -> None:
        self.channel.read_for(future, timeout)

    def cancel_through_worker(self, call_id: int) -> None:
        if self._session and self.worker_address:
            message = m.Cancel(self.ref.job_id, self._caller_name, call_id)
            io_thread.call_soon(self._session.workers.tell, self.worker_address, message)

    def recall(self, waiters: Sequence[Waiter]) -> None:
        """Under the lock: have those of these calls that have not started fail with `Loss.NOT_RUN`."""
        self._recall = self._recall or Recall(self.channel)
        self._recall.begin(waiters, self.ref, self._session, self.worker_address)

    @property
    def is_recalling(self) -> bool:
        return self._recall is not None and self._recall.is_under_way

    def relaying_worker(self) -> Address | None:
        """Return the worker that can pass a broadcast on to the actor, unless there is a better way."""
        connection, session, address = self.channel.connection, self._session, self.worker_address
        if lock.is_held() or not (connection and session and address) or connection.shares_memory():
            return None
        return address if session.workers.get(address) else None

    @staticmethod
    def relay(links: Sequence["Link"], buffers: Any) -> None:
        """Send `RelayedBuffers` once, for the actors of one worker that have been told to expect them."""
        targets = tuple(
            m.CallAddress(link.ref.job_id, link._caller_name, call_id)
            for link in dict.fromkeys(links)
            for call_id in buffers.call_ids[link.channel]
        )
        for link in links if targets else ():  # some may have ended meanwhile
            session, address = link._session, link.worker_address
            if session and address and (worker := session.workers.get(address)):
                worker.send(m.Relay(targets), buffers)
                return

    @locked
    def check(self) -> int:
        """Is called twice a second. Returns how many calls are pending."""
        self.channel.check()
        return len(self.channel.pending.waiters)

    @property
    def is_long_away(self) -> bool:
        """Whether the actor has been between incarnations for a while."""
        since = self._away_since
        return since is not None and time.monotonic() - since > LONG_AWAY_SECONDS

    # Losing touch

    def connection_lost(self, connection: Connection) -> None:
        def report() -> None:
            if self.channel.connection is connection:
                self.worker_lost(connection.lost or "the connection broke")

        self.channel.pending.cut_off()
        io_thread.call_soon(report)

    @locked
    def worker_lost(self, reason: str) -> None:
        self.channel.pending.cut_off()
        if self._session and self.channel.pending.phase is Phase.CUT_OFF:
            self._cancel_task()
            self._task = self._session.tasks.spawn(self._await_cause(self._session, reason))

    @locked
    def moving(self) -> None:
        for link in self._with_siblings:  # so that all get the same calls
            link.channel.pause()

    @locked
    def restarting(self, news: m.Restarting) -> None:
        """The incarnation has ended, and so have those of its gang. Nothing more that they send is read."""
        if self.gang is None:
            self._restart(news)
        elif (epoch := news.incarnation.epoch) > self.gang.over:
            self.gang.over = epoch
            links = [link for link in self._with_siblings if link._session]
            links = [
                each
                for each in links
                if not (known := each.channel.pending.incarnation) or known.epoch <= epoch
            ]
            for link in links:
                link.channel.read_last_replies()
            for link in links:
                link._restart(news if link is self else replace(news, culprit=None))
            for call in list(self.gang.calls):
                call.restart()

    def _restart(self, news: m.Restarting) -> None:
        self._cancel_task()
        self.worker_address, self._away_since = None, self._away_since or time.monotonic()
        self.channel.read_last_replies()
        self.channel.hang_up()
        cause = news.incarnation.cause or "was replaced"
        for waiter, loss in self.channel.pending.restart(news):
            error = died(self.ref, f"{cause}\nIt is restarting. {_LOSSES[loss]}")
            waiter._settle(FAILED, self._mark(error, loss, news.incarnation.cause), (), None)

    def _mark(self, error: Exception, loss: Loss, cause: Cause | None) -> Exception:
        """Return the error for one call, which says what is known of that."""
        if loss is Loss.WAS_RUNNING and cause and cause.first_code is Code.TIMED_OUT:
            return CallTimeoutError(f"{self.ref} {cause}")
        if isinstance(error, ActorDiedError):
            error._loss = loss.name
        return error

    async def _await_cause(self, session: Session, reason: str) -> None:
        """Usually the actor has died, and the master's word cancels this. If not, we are cut off from it."""
        question = m.ActorQuery(self.ref.job_id, None)
        if self.ref.max_restarts:
            self._away_since = self._away_since or time.monotonic()
            # Only the master can say whether it will be back, however long that takes. It has to say twice
            # that the actor lives: after standing still, it may answer before it has read its worker's news.
            assurances = 0
            while assurances < 2:
                await asyncio.sleep(_HEARD_SECONDS)
                report = await session.ask(question, m.ActorReport)
                is_settled = report.info and report.info.state != "restarting" and not report.is_unsure
                assurances = assurances + 1 if is_settled and report.silence < _HEARD_SECONDS else 0
        else:
            with contextlib.suppress(ClusterError, TimeoutError):
                # The master may share a loop that is standing still; count from when it is heard.
                await patiently(_MASTER_SECONDS, session.ask(question, m.ActorReport, waits=False))
                if self._endings and (connection := self.channel.connection) and connection.lost:
                    # It is exiting as this process asked, and the worker may have a thousand such to report.
                    await asyncio.sleep(_MASS_ENDING_SECONDS)
            await asyncio.sleep(CAUSE_SECONDS)
        address = self.worker_address
        hint = "check the network, and the worker's --host and --advertise"
        if address and is_loopback(address.host) and not is_loopback(session.membership.address.host):
            hint = "that worker joined over loopback; start it with the master's outside address"
        if session.is_without_master:
            hint = "it has probably died, but the master, which would say why, is away"
        cause = because(Code.UNREACHABLE, address, reason, hint)
        if self._creator and self.constructed and not self.constructed.done():
            session.order(m.End(self.ref.job_id, cause, graceful=False))
        self._task = None
        self._reset(lambda: died(self.ref, cause))

    def session_closed(self, reason: str) -> None:
        self._reset(lambda: NotConnectedError(f"{self.ref} is out of reach: {reason}"))

    def _cancel_task(self) -> None:
        task, self._task = self._task, None
        if task:
            task.cancel()

    # Ending

    def end(self, cause: Cause | None, *, graceful: bool = True) -> CallFuture:
        """End the actor: without a ``cause``, after its queued calls. The future ends once it is gone."""
        ending = CallFuture(self, ASYNC, None)
        ending._mark_seen()
        steps.run(self._end, ending, cause, graceful)
        return ending

    def _end(self, ending: CallFuture, cause: Cause | None, graceful: bool) -> None:
        refusal, session, job_id = self.look_for_actor(), self._session, self.ref.job_id
        if session is None:
            outcome: Outcome = (calls.PLAIN, None, ()) if self.death else (FAILED, refusal, ())
            ending._settle(*outcome, None)
            return
        self._endings.append(ending)
        session.await_end(self.ref)
        if cause:
            self._is_ending_it = True
            session.order(m.End(job_id, cause, graceful))
            return
        if not self.worker_address and self.channel.pending.has_only_constructor:
            self._is_ending_it = True
            session.order(m.Withdraw(job_id))
        if self.ref.max_restarts or self.ref.name or self.gang:
            session.order(m.Retire(job_id))
        self.channel.send_now(OnOutcome(self._exit_failed), (calls.STOP, "__exit__", (), (), None))

    def _exit_failed(self, outcome: Outcome) -> None:
        if outcome[0] == calls.RAISED:
            self._exit_failure = self._exit_failure or outcome

    @locked
    def ended(self, message: m.Ended) -> None:
        if self.goes_by_name and not (self._creator or self._endings):  # one of that name may yet come
            self._reset(
                lambda: died(self.ref, f"{message.cause}\nNo actor has its name, {self.ref.name!r}, now.")
            )
            return
        if _links.get(self._key) is self:
            del _links[self._key]
        self.goes_by_name = False
        self.death = message.cause
        self._reset(lambda: self._error_for(message.cause), message.culprit)
        self._let_go_if_unused()

    def _error_for(self, cause: Cause) -> Exception:
        kind = _ERRORS.get(cause.code)
        return kind(f"{self.ref} {cause}") if kind else died(self.ref, cause)

    @locked
    def _reset(self, make_error: Callable[[], Exception], culprit: Sequence[int] | None = None) -> None:
        """Fail all that is pending. Unless the actor is dead, the next call looks for it afresh."""
        self._cancel_task()
        self.channel.read_last_replies()
        pending = self.channel.pending
        losses = {call_id: pending.loss_of(call_id, culprit) for call_id in pending.waiters}
        waiters, receipt = pending.reset(has_ended=bool(self.death))
        self.channel.hang_up(receipt)
        session, self._session, self.worker_address, self._away_since = self._session, None, None, None
        unanswered = [waiter for waiter in waiters if not isinstance(waiter, OnOutcome)]
        if session:
            session.unwatch(self.ref.job_id, self)
            session.abandoned_calls += len(unanswered) if session.leaving else 0
        kind = ABANDONED if self._is_ending_it or (session and session.leaving) else FAILED
        if self.constructed and not self.constructed.done():
            if unanswered or (kind == ABANDONED and not self._constructor_failure):
                self.constructed._mark_seen()  # they bring the news, or there is none
            outcome: Outcome = self._constructor_failure or (FAILED, make_error(), ())
            self.constructed._settle(*outcome, None)
        for waiter in unanswered:
            waiter._settle(kind, self._mark(make_error(), losses[waiter._call_id], self.death), (), None)
        endings, self._endings = self._endings, []
        for ending in endings:
            last: Outcome = self._exit_failure or (calls.PLAIN, None, ())
            if not self.death:
                last = FAILED, make_error(), ()
            ending._settle(*last, None)
            io_thread.call_soon(self._let_go_if_unused)


@atexit.register
def _send_batches() -> None:
    for link in listed():
        link.channel.flush()


@forks.in_child
def _start_afresh_in_child() -> None:
    """Inherited handles work, as a stranger's would: over new connections, and owning nothing."""
    for link in list(_links.values()):
        forks.leave_alone(dict(vars(link)))
        link._start_afresh()
