"""This process's calls to one actor, over one connection, from any number of threads and loops.

Invariants, under the lock:

- Calls are numbered and written in one step, so they start in the order made.
- A waiter is delivered to by whoever takes it out of ``_pending``, and so exactly once.
- While calls are pending, one reader is responsible for their replies. If all have the same home,
  a loop or a blocked thread, that is the reader, and a call crosses no thread on either way.
  Otherwise it is the I/O thread, which is never held up. A blocked thread that is reading goes on
  doing so, for everybody, until it has its own reply.
- A pending call is in ``_backlog`` if it has not been sent, or is to be sent again after a restart.
"""

import asyncio
import threading
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import Any

from asyncluster._caller.interrupts import InterruptGuard
from asyncluster._caller.resends import Resends
from asyncluster._caller.waiters import FAILED, BlockedThread, Waiter, describe
from asyncluster._runtime import io_thread
from asyncluster._wire import calls
from asyncluster._wire.buffers import snapshot
from asyncluster._wire.connection import READ_BYTES, Connection
from asyncluster._wire.frames import encode
from asyncluster._wire.messages import ActorRef
from asyncluster._wire.polling import Polling
from asyncluster._wire.shm.sender import Broadcast
from asyncluster.errors import ResourceError

EAGER_CALLS = 4  # with more than this many pending, calls from one loop turn share writes
_RECHECK_MILLISECONDS = 100  # how soon a blocked thread notices that a nested call took its place

Reply = tuple[Waiter, int, Any, Sequence[Any]]


class Parcel(Broadcast):
    """A broadcast that goes to some actors through their worker. Their channels note the call ids here."""

    relayed: dict["Channel", list[int]]


def deliver(replies: list[Reply], reader: object) -> None:
    """Not under the lock: rebuilding a value, and a future's callbacks, run the user's code."""
    remaining = iter(replies)
    try:
        for waiter, outcome, payload, buffers in remaining:
            waiter._deliver(outcome, payload, buffers, reader)
    except BaseException:
        deliver(list(remaining), reader)
        raise


def _keep(head: bytes, buffers: Sequence[memoryview]) -> list[memoryview]:
    """Return a frame as it is now, for sending later."""
    if not buffers:
        return [memoryview(head)]
    return [memoryview(head), buffers.frozen if isinstance(buffers, Broadcast) else snapshot(buffers)]


class Channel(ABC):
    def __init__(self, ref: ActorRef) -> None:
        self.ref = ref
        self._lock = io_thread.shared_lock()
        # True in a finaliser or signal handler that has interrupted this thread's own use of the channel.
        self._is_nested: Callable[[], bool] = self._lock._is_owned  # type: ignore[attr-defined]
        self._connection: Connection | None = None
        self._open: Connection | None = None  # the same, while it takes calls
        self._resends = Resends(ref) if ref.max_restarts else None
        self.is_encrypted = False
        self._reader: object = None
        self._pending: dict[int, Waiter] = {}
        self._backlog: dict[int, list[memoryview]] = {}
        self._last_id = 0
        self._pending_bytes = 0
        self._exempt_id = -1  # the one call that may be of any size
        self._largest = 0
        self._polling = Polling()
        self._constructor_id = -1

    @abstractmethod
    def _refusal(self) -> Exception | None:
        """There is no connection: see that one is on its way, or return why none can be."""

    @abstractmethod
    def _connection_lost(self, connection: Connection) -> None: ...

    @abstractmethod
    def _cancel_through_worker(self, call_id: int) -> None: ...

    def submit(
        self,
        waiter: Waiter,
        operation: int,
        name: str,
        payload: object,
        buffers: Sequence[memoryview],
        blocked: tuple[str, ...] = (),
    ) -> Exception | None:
        """Send a call, or return why the actor cannot take it. Raises `ResourceError` past the limits."""
        if self._is_nested() and operation not in (calls.CREATE, calls.STOP):
            return self._submit_later(waiter, operation, name, payload, buffers, blocked)
        with self._lock:
            connection, pending, ref, resends = self._open, self._pending, self.ref, self._resends
            if connection is None and (refusal := self._refusal()):
                return refusal
            waiter._call_id = self._last_id = call_id = self._last_id + 1
            head = encode((operation, call_id, name, payload, blocked), buffers)
            if connection and not (pending or buffers or connection.unsent or resends):
                # The common case. It is sent first, so that the rest is done while the job works.
                connection.send(head)
                if (home := waiter._home) is not self._reader or home is None:
                    self._choose_reader(connection, home)
                pending[call_id], waiter._size = waiter, 0
                if isinstance(home, asyncio.AbstractEventLoop):
                    self._polling.keep_turning(home, pending, call_id)
                return None
            size = len(head) + sum(map(len, buffers)) if buffers else len(head)
            if (
                self._pending_bytes + size > ref.max_pending_bytes
                or len(pending) >= ref.max_pending_calls
                or (connection and connection.unsent > ref.max_pending_bytes)
            ):
                size = self._admit(operation, call_id, size)
            if (resends and resends.adopt(operation, call_id)) or connection is None:
                self._backlog[call_id] = _keep(head, buffers)
            if connection and ((home := waiter._home) is not self._reader or home is None):
                self._choose_reader(connection, home)
            pending[call_id] = waiter
            waiter._size = size
            self._pending_bytes += size
            receipt = resends.receipt(next(iter(pending))) if connection and resends else b""
            head = receipt + head
            if connection is None:
                pass
            elif type(buffers) is Parcel and self in buffers.relayed:
                buffers.relayed[self].append(call_id)
                connection.send(
                    receipt + encode((calls.RELAYED, call_id, name, (operation, payload), blocked))
                )
            elif buffers:
                with InterruptGuard():
                    connection.send(head, buffers)
            elif len(pending) <= EAGER_CALLS or not isinstance(home, asyncio.AbstractEventLoop):
                connection.send(head)
            elif connection.hold(head):
                home.call_soon(connection.flush)
        return None

    def _submit_later(
        self,
        waiter: Waiter,
        operation: int,
        name: str,
        payload: object,
        buffers: Sequence[memoryview],
        blocked: tuple[str, ...],
    ) -> Exception | None:
        """A nested call may have come in the middle of a frame, so the I/O thread sends it after that."""
        if isinstance(waiter, BlockedThread):
            return io_thread.nested_call_error()
        copies = [snapshot([buffer]) for buffer in buffers]

        def submit() -> None:
            try:
                error = self.submit(waiter, operation, name, payload, copies, blocked)
            except ResourceError as refusal:
                error = refusal
            if error:
                waiter._deliver(FAILED, error, (), None)

        io_thread.call_soon(submit)
        return None

    def _admit(self, operation: int, call_id: int, size: int) -> int:
        """Decide on a call that is near the limits. Returns how many bytes to count for it."""
        if operation in (calls.CREATE, calls.STOP, calls.PING):
            return 0
        limit = self.ref.max_pending_bytes
        if len(self._pending) - (self._constructor_id in self._pending) >= self.ref.max_pending_calls:
            reached = f"{self.ref.max_pending_calls} calls pending from this process", "max_pending_calls"
        elif (self._pending_bytes + size > limit and self._exempt_id in self._pending) or (
            # The bytes of a cancelled call are no longer pending, but still have to leave.
            self._connection and self._connection.unsent > limit + self._largest
        ):
            reached = f"more than {limit} bytes of calls pending from this process", "max_pending_bytes"
        elif self._pending_bytes + size > limit:
            self._exempt_id, self._largest = call_id, max(self._largest, size)
            return 0
        else:
            return size
        raise ResourceError(f"{describe(self.ref)} has {reached[0]}; wait for some, or raise {reached[1]}")

    def block(
        self,
        operation: int,
        name: str,
        payload: object,
        buffers: Sequence[memoryview],
        blocked: tuple[str, ...],
    ) -> tuple[int, Any, Sequence[Any]]:
        """Send a call and return its reply. An interruption cancels it."""
        waiter = BlockedThread()
        try:
            with InterruptGuard() as guard:
                try:
                    if refusal := self.submit(waiter, operation, name, payload, buffers, blocked):
                        raise refusal
                    while self._reader is waiter and waiter.reply is None and waiter.reading:
                        connection, poller = waiter.reading
                        if not self._polling.spin(poller.poll):
                            guard.wait(poller.poll, _RECHECK_MILLISECONDS)
                        self._on_readable(connection, waiter)
                finally:
                    self._stop_reading(waiter)
            while waiter.reply is None:
                io_thread.wait_until(lambda timeout: waiter.arrived.acquire(timeout=timeout))
        except BaseException:
            self.cancel(waiter)
            raise
        return waiter.reply

    def cancel(self, waiter: Waiter) -> None:
        if self._is_nested():
            io_thread.call_soon(self.cancel, waiter)
            return
        with self._lock:
            call_id = waiter._call_id
            if self._pending.get(call_id) is not waiter:
                return
            del self._pending[call_id]
            self._pending_bytes -= waiter._size
            is_unsent = self._backlog.pop(call_id, None) is not None
            if self._resends and self._resends.settle(call_id):
                is_unsent = False
            if not is_unsent and (connection := self._connection):
                connection.send(encode((calls.CANCEL, call_id, "", None, ())))
                # A busy job stops reading, and may start the call before it has read that far.
                if (
                    connection.unsent
                    or self._exempt_id in self._pending
                    or self._pending_bytes > READ_BYTES // 2
                ):
                    self._cancel_through_worker(call_id)

    # Reading

    def _choose_reader(self, connection: Connection, home: object) -> None:
        if connection.lost:
            return
        if isinstance(self._reader, BlockedThread):
            if self._reader.thread == threading.get_ident():  # it is further down this very stack
                self._read_on_io_thread(connection)
        elif isinstance(home, BlockedThread) and not self._pending:
            self._reader, home.reading = home, (connection, connection.poller(home))
        elif isinstance(home, asyncio.AbstractEventLoop) and all(
            w._home is home for w in self._pending.values()
        ):
            connection.watch(home, self._on_readable, connection, home)
            self._reader = home
        else:
            self._read_on_io_thread(connection)

    @property
    def pending_calls(self) -> int:
        return len(self._pending)

    def suspicion_of(self, waiter: Waiter) -> float:
        """Return how far the call has come towards being given up for killing the actor, from 0 to 1."""
        return self._resends.suspicion_of(waiter._call_id) if self._resends else 0.0

    def check_reader(self) -> None:
        """Take over from a loop that has ended, or its calls would stay pending and keep the actor."""
        with self._lock:
            reader = self._reader
            if self._connection and isinstance(reader, asyncio.AbstractEventLoop) and not reader.is_running():
                self._read_on_io_thread(self._connection)

    def _read_on_io_thread(self, connection: Connection) -> None:
        loop = io_thread.loop()
        if self._reader is not loop:
            self._reader = loop
            loop.call_soon_threadsafe(connection.watch, loop, self._on_readable, connection, loop)

    def _stop_reading(self, thread: BlockedThread) -> None:
        if thread.reading:
            connection = thread.reading[0]
            with self._lock:
                connection.unwatch(thread)
                if self._reader is thread:
                    self._reader = None
                    if self._pending or connection.lost:
                        self._read_on_io_thread(connection)

    def _on_readable(self, connection: Connection, reader: object) -> None:
        with self._lock:
            if self._reader is not reader or self._connection is not connection:
                connection.unwatch(reader)
                return
            replies = self._collect(connection, False)
            if self._pending:
                replies += self._collect(connection, True)
            if connection.lost:
                connection.close()
                self._reader = None
                self._lose(connection)
        deliver(replies, reader)

    def _collect(self, connection: Connection, thorough: bool) -> list[Reply]:
        replies: list[Reply] = []
        take = self._pending.pop
        try:
            for (outcome, call_id, payload), buffers in connection.receive(thorough):
                if (waiter := take(call_id, None)) is not None:
                    self._pending_bytes -= waiter._size
                    replies.append((waiter, outcome, payload, buffers))
        except (TypeError, ValueError):
            connection.lost = "a malformed reply arrived"
        if resends := self._resends:
            for waiter, *_ in replies:
                if resends.settle(waiter._call_id):
                    del self._backlog[waiter._call_id]
            # Until it hears this, the actor saves these replies with every checkpoint.
            if replies and resends.takes_all and (not self._pending or any(reply[3] for reply in replies)):
                connection.send(resends.receipt(next(iter(self._pending), self._last_id + 1)))
        return replies

    # Connecting and disconnecting

    def _attach(self, connection: Connection) -> None:
        with self._lock:
            self._connection = self._open = connection
            self.is_encrypted = connection.is_encrypted
            connection.on_broken = lambda: self._lose(connection)
            self._read_on_io_thread(connection)
            frames = [view for frame in self._backlog.values() for view in frame]
            resends = self._resends
            if resends and (receipt := resends.receipt(next(iter(self._pending), self._last_id + 1))):
                frames.insert(0, memoryview(receipt))
            self._backlog = {
                key: frame for key, frame in self._backlog.items() if resends and resends.has(key)
            }
            connection.send_owned(frames)

    def _lose(self, connection: Connection) -> None:
        if self._open is connection:
            self._open = None
        self._connection_lost(connection)

    def _pause(self) -> None:
        """Keep new calls back for the next incarnation, and tell this one so."""
        with self._lock:
            if connection := self._open:
                self._open = None
                connection.send(encode((calls.PAUSED, 0, "", None, ())))
                if not isinstance(self._reader, BlockedThread):
                    self._read_on_io_thread(connection)

    def _hang_up(self) -> list[Reply]:
        """Close the connection, and return the replies that were still in it."""
        replies = []
        if connection := self._connection:
            replies = self._collect(connection, True)
            connection.close()
        self._connection = self._open = self._reader = None
        return replies

    def _await_next_incarnation(
        self, culprit: Sequence[int] | None, *, crashed: bool
    ) -> tuple[list[Reply], list[Waiter], list[Waiter]]:
        """Hang up. Returns the last replies, the calls that cannot be sent again, and those given up."""
        with self._lock:
            was_connected, replies = self._connection is not None, self._hang_up()
            lost = [call_id for call_id in self._pending if call_id not in self._backlog]
            deadly = self._resends.blame(culprit) if self._resends and crashed and was_connected else []
            return replies, [self._forget(each) for each in lost], [self._forget(each) for each in deadly]

    def _forget(self, call_id: int) -> Waiter:
        waiter = self._pending.pop(call_id)
        self._pending_bytes -= waiter._size
        self._backlog.pop(call_id, None)
        return waiter

    def _detach(self) -> tuple[list[Reply], list[Waiter]]:
        """Close the connection. Returns the replies that were still in it, and the calls left without."""
        with self._lock:
            if self._resends and self._connection:  # the actor need keep no reply for us
                self._connection.send(self._resends.receipt(self._last_id + 1))
            replies = self._hang_up()
            unanswered = list(self._pending.values())
            self._resends = self._resends and Resends(self.ref)
            self._pending, self._backlog, self._pending_bytes = {}, {}, 0
            return replies, unanswered
