"""The shell around `PendingCalls`: it writes the frames, and sees that somebody reads the replies.

While calls are pending, one *reader* is responsible for the connection. If they all have the same
*home*, which is a loop or a blocked thread, that is the reader, and a call crosses no thread on either
way. Otherwise it is the I/O thread. A blocked thread that is reading goes on doing so, for everybody,
until it has its own reply.

A future has no home, but a thread that waits for its result reads as a blocked one does. So while only
futures are pending, the I/O thread leaves a connection without a reader alone for a moment, unless
somebody *heeds* one of them in another way.

Past a few pending calls, a loop's small calls are put in a batch, without the lock, and sent in one step
at the end of its turn. So are calls for refs, which are sent as soon as somebody waits. Every other step
sends the batch first, which keeps the order.

`submit`, `submit_for_ref`, `call_and_wait`, `read_for`, `heed`, `flush` and `cancel` are for any thread. The
rest needs the lock.
"""

import asyncio
import functools
import math
import queue
import secrets
import threading
from collections.abc import Callable, Sequence
from time import monotonic
from typing import Any, Final, Protocol

from asyncluster._caller import outcomes, passing, tracing
from asyncluster._caller.futures import CallFuture
from asyncluster._caller.outcomes import FAILED, Outcome
from asyncluster._caller.pending import PendingCalls, Phase
from asyncluster._caller.waiters import BlockedThread, Call, Waiter, finish
from asyncluster._runtime import io_thread, lock, steps
from asyncluster._runtime.interrupts import Deferral, only_ctrl_c_raises
from asyncluster._runtime.lock import is_held, locked
from asyncluster._runtime.steps import postponed, run_now
from asyncluster._serialization import values
from asyncluster._serialization.parcels import Parcel
from asyncluster._serialization.shared_classes import SharedClasses
from asyncluster._wire import calls
from asyncluster._wire.batching import MAX_ITEMS, Batch
from asyncluster._wire.buffers import Broadcast
from asyncluster._wire.connection import READ_BYTES, Connection
from asyncluster._wire.frames import encode
from asyncluster._wire.messages import ActorRef
from asyncluster._wire.polling import Polling
from asyncluster.errors import ResourceError

EAGER_CALLS = 4  # with this many pending, calls from one loop turn share writes
_RECHECK_MILLISECONDS = 100  # how soon a blocked thread notices that a nested call took its place
_PAYLOAD: Final = 2  # in a `calls.Outgoing`
_BUFFERS: Final = 3
_MAX_BATCH_BYTES = MAX_ITEMS << 21  # a call without buffers has at most 16 strings of 64 KiB
_NOBODY = object()


def is_small(request: calls.Outgoing) -> bool:
    """Whether it has neither buffers nor refs."""
    return not request[_BUFFERS] and type(request[_PAYLOAD]) is not Parcel


class Owner(Protocol):
    def look_for_actor(self) -> Exception | None:
        """See that a connection is on its way, or return why none can be."""

    def connection_lost(self, connection: Connection) -> None: ...
    def cancel_through_worker(self, call_id: int) -> None: ...


class RelayedBuffers(Broadcast):
    """Buffers that go to some actors through their worker. Their channels note the call ids here."""

    call_ids: dict["Channel", list[int]]


class Channel:
    def __init__(self, ref: ActorRef, owner: Owner) -> None:
        self.pending: PendingCalls[Waiter] = PendingCalls(ref, lambda: secrets.token_hex(16))
        self.connection: Connection | None = None
        self._ref, self._owner = ref, owner
        self._is_plain_and_open = False  # there is a connection, without TLS
        self._batch: Batch[tuple[Waiter, calls.Outgoing]] = Batch(self.flush)
        self._batched = self._batch.items
        self._batching_home: Any = _NOBODY  # the loop whose small calls join the batch
        self._batches_refs = False
        self._reader: Any = None
        self._latest_home: object = None
        self._latest_home_since = 0  # the id from which every call has had that home
        self._heeded_through = 0  # the last id that somebody may be waiting for without reading
        self._unread: Batch[None] = Batch(self._read_overdue)
        self._polling = Polling()
        self.peers = (SharedClasses(functools.partial(steps.run, self.define)),)
        self.passing = passing.Passing(self.pending, lambda: self._ref.job_id, self)
        self.after_reading: Callable[[], object] | None = None

    # Calling

    def submit(self, waiter: Waiter, request: calls.Outgoing) -> None:
        """Send a call. It raises only `ResourceError`, past the limits: other failures go to the waiter."""
        if tracing.is_on:
            request = tracing.stamped(request)
        home = waiter._home
        if home is self._batching_home and not (
            request[_BUFFERS] or postponed or type(request[_PAYLOAD]) is Parcel
        ):
            if self._batch.add((waiter, request)):
                home.call_soon(self._batch.flush)
        elif is_held():
            operation, name, payload, buffers, extras = request
            steps.postpone(
                self._send_or_fail, waiter, (operation, name, *values.frozen((payload, buffers)), extras)
            )
        else:
            run_now(self.send_now, (waiter, request))

    def submit_for_ref(self, ref: Waiter, request: calls.Outgoing) -> None:
        if self._batches_refs and not (
            request[_BUFFERS] or postponed or tracing.is_on or type(request[_PAYLOAD]) is Parcel
        ):
            self._batch.add((ref, request))
        else:
            self.submit(ref, request)

    def call_and_wait(self, handle: object, request: calls.Outgoing) -> Outcome:
        """Send a call and return its outcome. An interruption cancels it."""
        if tracing.is_on:
            request = tracing.stamped(request)
        waiter, signals = BlockedThread(handle), Deferral()
        try:
            # A small call can bear a KeyboardInterrupt, so signals are deferred only while the job works.
            is_alone = self._is_plain_and_open and not (self.pending.waiters or postponed)
            if type(request[_PAYLOAD]) is Parcel:
                passing.check_may_block(request[_PAYLOAD])
                is_alone = False
            if request[_BUFFERS] or not (is_alone and only_ctrl_c_raises()):
                signals.begin()
            lock.call(self._send_blocking, (waiter, request, signals))
            self._read_blocking(waiter, signals)
            if waiter.outcome is None:
                waiter.arrived = queue.SimpleQueue()
                while waiter.outcome is None:
                    signals.wait(waiter.arrived.get)
            return waiter.outcome
        except BaseException:
            signals.begin()
            self._stop_reading(waiter)
            self.cancel(waiter)
            raise
        finally:
            waiter.outcome = None  # the channel may still know the waiter as the latest home
            signals.end()

    def read_for(self, future: CallFuture, timeout: float | None, signals: Deferral | None = None) -> None:
        """Read until ``future`` has ended, or ``timeout`` is over. It returns early if another is reading."""
        thread, signals = BlockedThread(None), signals or Deferral()
        try:
            signals.begin()
            lock.call(self._begin_reading, (thread, future))
            self._read_blocking(thread, signals, math.inf if timeout is None else monotonic() + timeout)
        finally:
            try:
                future._unwatch(thread.wake)
                if thread.reading:
                    self._stop_reading(thread)
            finally:
                signals.end()

    def _begin_reading(self, thread: BlockedThread, future: CallFuture) -> None:
        if self._batched:
            self._send_batch()
        connection, reader = self.connection, self._reader
        is_free = reader is None or (reader is io_thread.loop() and self._is_unheeded())
        if connection and not connection.lost and is_free and future._call_id in self.pending.waiters:
            self._reader, thread.reading = thread, (connection, connection.poller(thread))
            future._watch_quietly(thread.wake)

    def _read_blocking(self, thread: BlockedThread, signals: Deferral, deadline: float = math.inf) -> None:
        signals.before_handler = functools.partial(self._stop_reading, thread)  # it may take long
        while self._reader is thread and thread.reading and not thread.outcome:
            connection, poller = thread.reading
            if not (self._polling.is_due() and self._polling.spin(poller.poll)):
                if (seconds := deadline - monotonic()) <= 0:
                    break
                signals.wait(poller.poll, min(_RECHECK_MILLISECONDS, 1000 * seconds))
            lock.call(self._read, (connection, thread, []))
        if thread.reading:
            self._stop_reading(thread)

    def _send_blocking(self, waiter: BlockedThread, request: calls.Outgoing, signals: Deferral) -> None:
        if postponed or self._batched:  # other calls are at stake too
            signals.begin()
            steps.catch_up()
        self.send_now(waiter, request, signals.begin)

    def cancel(self, waiter: Waiter) -> None:
        steps.run(self.withdraw, waiter)

    def define(self, class_id: bytes, definition: bytes) -> None:
        if (frame := self.pending.define(class_id, definition)) and self.connection:
            self.connection.write(frame)
        self.peers[0].known.add(class_id)

    def _send_or_fail(self, waiter: Waiter, request: calls.Outgoing, is_from_batch: bool = False) -> None:
        try:
            self.send_now(waiter, request, None, is_from_batch)
        except (ResourceError, MemoryError) as error:
            waiter._settle(FAILED, error, (), None)

    def send_now(
        self,
        waiter: Waiter,
        request: calls.Outgoing,
        once_sent: Callable[[], None] | None = None,
        is_from_batch: bool = False,
    ) -> None:
        if self._batched and not is_from_batch:  # or else the loop has made those calls since
            self._send_batch()
        pending, connection, home = self.pending, self.connection, waiter._home
        if connection is None and self._is_refused(waiter):
            return
        held = None
        if pending.held_back or type(request[_PAYLOAD]) is Parcel:
            if (admitted := self.passing.admit(waiter, request)) is None:
                self._latest_home, self._latest_home_since = _NOBODY, pending.last_id
                self._batching_home, self._batches_refs = _NOBODY, False
                return
            request, held = admitted
        head = pending.add(waiter, request, connection.unsent if connection else 0)
        if held:
            self.passing.note(waiter._call_id, held, is_sent=bool(head))
        if head and connection:
            if buffers := request[_BUFFERS]:
                connection.write(*self._divert(waiter._call_id, request) or (head, buffers))
            else:
                connection.write(head)
        if once_sent:  # the rest is done while the job works
            once_sent()
        if home is not self._latest_home:
            self._latest_home, self._latest_home_since = home, waiter._call_id
        if head and connection:
            if home is not self._reader or home is None:
                self._choose_reader(connection, home)
            if (
                len(pending.waiters) == 1
                and home
                and self._reader is home
                and type(home) is not BlockedThread
            ):
                if self._polling.is_due():
                    self._polling.keep_turning(home, pending.waiters, waiter._call_id)
            else:
                self._decide_on_batching()

    def send_all(self, batch: Sequence[tuple[Waiter, calls.Outgoing]]) -> None:
        """In as few writes as can be. The calls have one home, and all but the first are small."""
        waiter, request = batch[0]
        is_usual = waiter._home is self._latest_home and self._reader is (waiter._home or io_thread.loop())
        if len(batch) == 1 or not is_usual or not is_small(request):
            self.send_now(waiter, request)
            batch = batch[1:]
        heads = [self.pending.add(waiter, request, 0) or b"" for waiter, request in batch]
        if heads and self.connection:
            self.connection.write(b"".join(heads))

    def tell(self, operation: int, call_id: int, payload: object = None) -> None:
        """Send a request that has no reply of its own, and see that those to others are read."""
        if self.connection:
            self.connection.write(encode((operation, call_id, "", payload, None)))
            self.read_elsewhere()

    def _is_refused(self, waiter: Waiter) -> bool:
        if self.pending.phase in (Phase.IDLE, Phase.ENDED) and (error := self._owner.look_for_actor()):
            waiter._settle(FAILED, error, (), asyncio._get_running_loop())
            return True
        return False

    def flush(self) -> None:
        if self._batched:
            steps.run(self._send_batch)

    def _send_batch(self) -> None:
        pending, connection, batch = self.pending, self.connection, self._batched[:]
        del self._batched[: len(batch)]
        self._decide_on_batching()
        home = None if self._batches_refs else self._batching_home
        if connection and len(batch) <= MAX_ITEMS and {waiter._home for waiter, _ in batch} == {home}:
            connection.write(b"".join([pending.add(waiter, request, 0) or b"" for waiter, request in batch]))
            if home is None:
                self._choose_reader(connection, None)
            self._decide_on_batching()
        else:  # things have changed since
            for waiter, request in batch:
                self._send_or_fail(waiter, request, True)

    def _decide_on_batching(self) -> None:
        """A loop may batch if it reads its own replies. Nobody may while a limit could be reached."""
        connection, home = self.connection, self._latest_home
        may_batch = (
            len(self.pending.waiters) >= EAGER_CALLS
            and connection
            and (home is None or (home is self._reader and isinstance(home, asyncio.AbstractEventLoop)))
            and self.pending.has_room(MAX_ITEMS, _MAX_BATCH_BYTES + connection.unsent)
        )
        self._batching_home = home if may_batch and home else _NOBODY
        self._batches_refs = bool(may_batch and home is None and not self.pending.held_back)

    def _divert(self, call_id: int, request: calls.Outgoing) -> tuple[bytes, tuple[()]] | None:
        """If the buffers go through the worker, return what to send in place of the call."""
        operation, name, payload, buffers, extras = request
        if type(buffers) is not RelayedBuffers or self not in buffers.call_ids:
            return None
        buffers.call_ids[self].append(call_id)
        return encode((calls.RELAYED, call_id, name, (operation, payload), extras)), ()

    def withdraw(self, waiter: Waiter) -> None:
        if waiter._call_id < 0 and self._batched:
            self._send_batch()
        pending, call_id, waiter._handle = self.pending, waiter._call_id, None
        if (frame := pending.cancel(call_id)) and (connection := self.connection):
            connection.write(frame)
            # A busy job stops reading, and may start the call before it has read that far.
            if connection.unsent or pending.oversized_id in pending.waiters or pending.size > READ_BYTES // 2:
                self._owner.cancel_through_worker(call_id)
        if pending.held_back:
            steps.postpone(self.passing.advance)

    # Reading

    def _choose_reader(self, connection: Connection, home: Any) -> None:
        if connection.lost:
            return
        if isinstance(self._reader, BlockedThread):
            if self._reader.thread == threading.get_ident():  # it is further down this very stack
                self.read_on_io_thread()
        elif self._reader is None and self._is_unheeded():
            self._unread.add(None)
        elif home is None or self.pending.oldest_id < self._latest_home_since:
            self.read_on_io_thread()
        elif isinstance(home, BlockedThread):
            self._reader, home.reading = home, (connection, connection.poller(home))
        else:
            connection.watch(home, self._on_readable, connection, home)
            self._reader = home

    def _is_unheeded(self) -> bool:
        oldest = self.pending.oldest_id
        return (
            self._latest_home is None and oldest >= self._latest_home_since and oldest > self._heeded_through
        )

    def heed(self) -> None:
        self.flush()
        self._heeded_through = self.pending.last_id
        if self._reader is None:
            steps.run(self._read_if_unread)

    def _read_overdue(self) -> None:
        self._unread.items.clear()
        steps.run(self._read_if_unread)

    def _read_if_unread(self) -> None:
        if self._reader is None and self.pending.waiters:
            self.read_on_io_thread()

    def read_on_io_thread(self) -> None:
        loop, connection = io_thread.loop(), self.connection
        if connection and self._reader is not loop:
            self._reader = loop
            loop.call_soon_threadsafe(connection.watch, loop, self._on_readable, connection, loop)

    def read_elsewhere(self) -> None:
        """Have replies read whatever the user's loops are doing."""
        if not isinstance(self._reader, BlockedThread):
            self.read_on_io_thread()

    def check(self) -> None:
        """Take over from a loop that has ended, or its calls would stay pending and keep the actor."""
        self.passing.sweep()
        if self.passing.is_unsettled and not self.pending.waiters:
            self.read_elsewhere()
        if isinstance(self._reader, asyncio.AbstractEventLoop) and not self._reader.is_running():
            self.read_on_io_thread()

    def _leave_reading(self, thread: BlockedThread) -> None:
        if thread.reading:
            connection, thread.reading = thread.reading[0], None
            connection.stop_polling(thread)
            if self._reader is thread:
                self._reader = None
                if connection.lost:
                    self.read_on_io_thread()
                elif self.pending.waiters:
                    self._choose_reader(connection, None)
                else:
                    self._unread.items.clear()

    _stop_reading = locked(_leave_reading)

    def _on_readable(self, connection: Connection, loop: asyncio.AbstractEventLoop) -> None:
        to_finish: list[Call] = []
        try:
            run_now(self._read, (connection, loop, to_finish))
            if to_finish:
                finish(to_finish)
        except BaseException:
            loop.call_soon(finish, to_finish)
            raise

    def _read(self, connection: Connection, reader: Any, to_finish: list[Call]) -> None:
        """Leaves in ``to_finish`` the calls whose results the reading loop has yet to rebuild."""
        if reader is not self._reader or self.connection is not connection:
            if not isinstance(reader, BlockedThread):
                connection.unwatch(reader)
            return
        self._collect(connection, reader, to_finish, False)
        if self.pending.waiters:
            self._collect(connection, reader, to_finish, True)
        if len(self.pending.waiters) < EAGER_CALLS:
            self._batching_home, self._batches_refs = _NOBODY, False
        if connection.lost:
            connection.close()
            self._reader = None
            self._owner.connection_lost(connection)
            return
        if self.after_reading:
            self.after_reading()
        if isinstance(reader, BlockedThread) and reader.outcome:
            self._leave_reading(reader)

    def _collect(self, connection: Connection, reader: object, to_finish: list[Call], thorough: bool) -> None:
        pending, arriving, replies = self.pending, self.passing.arriving, connection.receive(thorough)
        try:
            for (outcome, call_id, payload, extras), buffers in replies:
                if extras:
                    tracing.note(extras)
                if (waiter := pending.answer(call_id)) is None:
                    if outcome == calls.DEFINITION:
                        values.receive_class(self.peers[0], *payload)
                        connection.write(encode((calls.DEFINED, 0, "", payload[0], None)))
                    elif outcome in (calls.PASSED, calls.HELD):
                        self.passing.hear(outcome, payload, connection)
                    continue
                if arriving:
                    buffers = self.passing.attach_to(call_id, buffers)
                if outcome > calls.RAISED:
                    outcome, payload = outcomes.interpret(self._ref, waiter._handle, outcome, payload)
                if to_finish and outcome == calls.PLAIN and waiter._home is reader:
                    outcome = outcomes.IN_TURN
                if (call := waiter._settle(outcome, payload, buffers, reader)) is not None:
                    to_finish.append(call)
        except BaseException as error:  # the rest of the replies are gone, so nothing may follow them
            connection.lost = f"a reply could not be read ({error!r})"
            connection.close()
            self._owner.connection_lost(connection)
            if not isinstance(error, TypeError | ValueError):
                raise
        if replies and pending.resends:  # until it hears this, the actor saves them with every checkpoint
            connection.write(pending.receipt())

    # Connecting and disconnecting

    def redirect(self, ref: ActorRef) -> None:
        self._ref = ref
        self.pending.redirect(ref)

    def attach(self, connection: Connection, client_id: str, name: bytes) -> None:
        self.connection, self._is_plain_and_open = connection, not connection.is_encrypted
        connection.on_broken = lambda: self._owner.connection_lost(connection)
        self.read_on_io_thread()
        connection.send_owned(self.pending.connected(client_id, name))
        self.passing.connected()

    def pause(self) -> None:
        """Keep new calls back for the next incarnation, and tell this one so."""
        if (frame := self.pending.pause()) and self.connection:
            self.connection.write(frame)
            self.read_elsewhere()

    def read_last_replies(self) -> None:
        if self._batched:
            self._send_batch()
        if self.connection:
            self._collect(self.connection, None, [], True)

    def hang_up(self, last_frame: bytes = b"") -> None:
        if self.connection:
            self.connection.write(last_frame)
            self.connection.close()
        self.connection = self._reader = self._latest_home = None
        self._is_plain_and_open, self._batching_home, self._batches_refs = False, _NOBODY, False
        self.passing.hung_up()
