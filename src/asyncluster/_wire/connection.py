"""Frames over one non-blocking socket, usable from any thread.

Invariants:

- `send` never waits, and when it returns it no longer refers to the caller's buffers.
- Bytes that were accepted leave without further help: what the kernel will not take at once, and
  what `hold` kept back for too long, is written by the I/O thread.
- The descriptor is closed only when no loop or thread is watching it, so none can be left watching
  a number that has been reused.

asyncio's transports offer none of the three, and are tied to one loop.
"""

import asyncio
import contextlib
import fcntl
import select
import socket
import struct
import termios
import threading
from collections import deque
from collections.abc import Callable, Iterable, Sequence
from itertools import islice

from asyncluster._runtime import io_thread
from asyncluster._wire import tls
from asyncluster._wire.buffers import consume, snapshot
from asyncluster._wire.frames import MAX_BUFFER_BYTES, Frame, Parser, ProtocolError
from asyncluster._wire.shm.receiver import ShmReceiver
from asyncluster._wire.shm.sender import Broadcast, ShmSender

READ_BYTES = 64 << 10  # one read, except straight into a frame's buffers
MAX_TURN_BYTES = 64 << 20  # moved at a time before the loop gets a turn; more than a socket holds
MAX_HELD_FRAMES = 128
MAX_HOLD_SECONDS = 0.002
_TLS_READ_BYTES = 112 << 10  # larger, and each read would be a fresh mapping
_MAX_VECTORS = 512
_FLAGS = getattr(socket, "MSG_NOSIGNAL", 0)
_FLAGS_ONCE = (_FLAGS,)


class Connection:
    """``lost`` says why nothing more will arrive; ``unsent`` counts the bytes still to be written."""

    def __init__(
        self,
        sock: socket.socket,
        *,
        lock: "threading.RLock | None" = None,
        max_buffer_bytes: int = MAX_BUFFER_BYTES,
    ) -> None:
        self.socket = sock
        self.lost: str | None = None
        self.unsent = 0
        self.on_drained: Callable[[], object] | None = None  # called on the I/O thread
        self.on_broken: Callable[[], object] | None = None  # called under the lock, when a write fails
        self._lock = lock or io_thread.shared_lock()
        self._cipher = tls.ciphers.pop(sock, None)
        self.is_encrypted = self._cipher is not None
        self._shm_receiver, self._shm_sender = ShmReceiver(), ShmSender()
        self._parser = Parser(max_buffer_bytes, self._shm_receiver if max_buffer_bytes else None)
        self._held: list[bytes] = []
        self._outbox: deque[memoryview] = deque()
        self._timer_set = False
        self._is_batching = False  # held frames have left since the timer last went off
        self._writing = False
        self._watchers: set[object] = set()
        self._closed = False

    def __del__(self) -> None:
        self.socket.close()  # still open only if a loop ended before it could stop watching

    # Sending

    def send(self, head: bytes, buffers: Sequence[memoryview] = ()) -> None:
        """Write a frame. If the peer is gone it is dropped, and `receive` will say so.

        An exception from a signal handler leaves the stream whole if there are no buffers and no
        TLS, and otherwise breaks the connection: nothing may follow half a frame.
        """
        with self._lock:
            data = head
            if buffers:
                note, buffers = self._shm_sender.divert(buffers)
                data = note + head
            sent: list[int] = []
            if self._held:
                count = len(self._held)  # `hold` may add more meanwhile
                data = b"".join([*self._held[:count], data])
                del self._held[:count]
                self._is_batching = True
            if buffers or self._outbox or self._cipher:
                self._send_views(data, buffers)
                return
            try:
                # A handler can raise between a call and the storing of its result, but not within this.
                sent.extend(map(self.socket.send, (data,), _FLAGS_ONCE))
            except BlockingIOError:
                pass
            except OSError as error:
                if not error.errno:  # a handler's TimeoutError
                    raise
                data = b""
                self._break()
            finally:
                if (size := sent[0] if sent else 0) < len(data):
                    self._queue([memoryview(data)[size:]])

    def _send_views(self, head: bytes, buffers: Sequence[memoryview]) -> None:
        try:
            views = deque([memoryview(head), *buffers])
            if self._cipher:
                self._send_encrypted(self._cipher, views)
                return
            sent = 0 if self._outbox else self._write(views)
            if views and isinstance(buffers, Broadcast):
                views = deque([memoryview(head), buffers.frozen])
                consume(views, sent)
                self._queue(views)
            elif views:
                self._queue([snapshot(views)])
        except BaseException as error:
            self._break()
            if not (isinstance(error, OSError) and error.errno):
                raise

    def _send_encrypted(self, cipher: tls.Cipher, views: Iterable[memoryview]) -> None:
        """Each piece leaves as soon as it is ready, so that the peer decrypts while we encrypt."""
        for records in cipher.encrypt(views):
            ready = deque([memoryview(records)])
            if not self._outbox:
                self._write(ready)
            if ready:
                self._queue(ready)

    def send_owned(self, frames: Sequence[memoryview]) -> None:
        """Write frames whose memory nobody will change, and which therefore need no copy."""
        with self._lock:
            self.flush()
            if self._cipher:
                self._send_views(b"", frames)
            else:
                self._queue(frames)

    def shares_memory(self) -> bool:
        """Whether large buffers go through shared memory. Asking also offers it to the peer."""
        with self._lock:
            if offer := self._shm_sender.offer():
                self.send(offer)
            return self._shm_sender.is_open

    def hold(self, head: bytes) -> bool:
        """Keep a frame back to share a write with the next ones. True if it is the first held.

        It takes no lock, and so is for one thread at a time.
        """
        held = self._held
        held.append(head)
        if not self._timer_set:
            self._timer_set = True
            io_thread.call_soon(io_thread.loop().call_later, MAX_HOLD_SECONDS, self._flush_overdue)
        count = len(held)
        if count >= MAX_HELD_FRAMES:
            self.flush()
        return count == 1

    def flush(self) -> None:
        """Write what `hold` kept back."""
        with self._lock:
            if self._held:
                self.send(b"")

    def is_delivered(self) -> bool:
        """Whether the peer's kernel has everything that was sent, or never will have."""
        with self._lock:
            if self.lost or self._closed:
                return True
            try:
                (queued,) = struct.unpack("i", fcntl.ioctl(self.socket, termios.TIOCOUTQ, bytes(4)))
            except OSError:
                queued = 0
            return not (queued or self._outbox or self._held)

    def _flush_overdue(self) -> None:
        if self._is_batching:  # `hold` would only wake this thread once more, to set the timer again
            io_thread.loop().call_later(MAX_HOLD_SECONDS, self._flush_overdue)
        else:
            self._timer_set = False
        self._is_batching = False
        self.flush()

    def _write(self, views: deque[memoryview]) -> int:
        """Move bytes from ``views`` to the kernel until it is full or the turn is over."""
        total = 0
        with contextlib.suppress(BlockingIOError):
            while views and total < MAX_TURN_BYTES:
                sent = self.socket.sendmsg(islice(views, _MAX_VECTORS), (), _FLAGS)
                consume(views, sent)
                total += sent
        return total

    def _queue(self, owned: Sequence[memoryview]) -> None:
        self._outbox.extend(owned)
        self.unsent += sum(map(len, owned))
        if not self._writing:
            self._writing = True
            io_thread.call_soon(self._write_outbox)

    def _write_outbox(self) -> None:
        loop = io_thread.loop()
        with self._lock:
            if not self._writing:
                return
            try:
                self.unsent -= self._write(self._outbox)
            except OSError:
                self._break()
            if self._outbox:
                loop.add_writer(self.socket.fileno(), self._write_outbox)
                return
            loop.remove_writer(self.socket.fileno())
            self._writing = False
            self._release()
        if on_drained := self.on_drained:
            on_drained()

    def _break(self) -> None:
        self._abort()
        on_broken, self.on_broken = self.on_broken, None
        if on_broken:
            on_broken()

    def _abort(self) -> None:
        """Give up sending, and wake every reader so that it finds the end of the stream."""
        self._held.clear()
        self._outbox.clear()
        self.unsent = 0
        with contextlib.suppress(OSError):
            self.socket.shutdown(socket.SHUT_RDWR)

    # Receiving

    def receive(self, thorough: bool = True) -> list[Frame]:
        """Return the frames that have arrived, without waiting. Check ``lost`` afterwards.

        For one reader at a time. Unless ``thorough``, it stops at a short read that completes a
        frame, which saves a tenth of a small call. That may overlook a reset right behind
        the data, and libuv reports a reset only once. So it is for readers that expect nothing more
        before their next `send`, which will find the reset and call ``on_broken``.
        """
        frames: list[Frame] = []
        parser, total = self._parser, 0
        try:
            while total < MAX_TURN_BYTES and not self.lost:
                if self._cipher:
                    size = len(data := self.socket.recv(_TLS_READ_BYTES))
                    with self._lock:
                        data = self._cipher.decrypt(data)
                    parser.feed(data, frames)
                    if frames and size < _TLS_READ_BYTES and not thorough:
                        break
                elif parser.targets:
                    size = self.socket.recvmsg_into(islice(parser.targets, _MAX_VECTORS))[0]
                    parser.advance(size, frames)
                else:
                    data = self.socket.recv(READ_BYTES)
                    size = len(data)
                    parser.feed(data, frames)
                    if frames and size < READ_BYTES and not thorough:
                        break
                if not size:
                    self.lost = "the connection was closed"
                total += size
        except BlockingIOError:
            pass
        except BaseException as error:
            with self._lock:
                self._abort()
            if isinstance(error, OSError) and error.errno:
                self.lost = f"the connection failed ({error.strerror})"
            elif isinstance(error, ProtocolError):
                self.lost = str(error)
            else:
                self.lost = f"{type(error).__name__} interrupted a read"
                raise
        return frames

    def watch(self, loop: asyncio.AbstractEventLoop, callback: Callable[..., object], *args: object) -> None:
        """Have ``loop``, which must be this thread's, call back while there is something to read."""
        with self._lock:
            if not self._closed and loop not in self._watchers:
                self._forget_closed_loops()
                self._watchers.add(loop)
                loop.add_reader(self.socket.fileno(), callback, *args)

    def poller(self, owner: object) -> "select.poll":
        """Return a way for a thread to wait for input. It counts as watching until `unwatch`."""
        with self._lock:
            self._watchers.add(owner)
            poller = select.poll()
            poller.register(self.socket, select.POLLIN)
            return poller

    def unwatch(self, watcher: object) -> None:
        with self._lock:
            if watcher in self._watchers:
                self._watchers.remove(watcher)
                if isinstance(watcher, asyncio.AbstractEventLoop):
                    watcher.remove_reader(self.socket.fileno())
                self._release()

    # Closing

    def close(self) -> None:
        """End the connection now. What the kernel has already taken is still delivered."""
        with self._lock:
            if self._closed:
                return
            self.on_broken = None
            self.flush()
            self._closed = True
            self.lost = self.lost or "the connection was closed"
            self._abort()
            self._shm_sender.close()
            for watcher in list(self._watchers):
                if watcher is asyncio._get_running_loop():
                    self.unwatch(watcher)
                elif isinstance(watcher, asyncio.AbstractEventLoop):
                    with contextlib.suppress(RuntimeError):  # the loop is closed
                        watcher.call_soon_threadsafe(self.unwatch, watcher)
            self._forget_closed_loops()
            self._release()

    def _forget_closed_loops(self) -> None:
        for watcher in list(self._watchers):
            if isinstance(watcher, asyncio.AbstractEventLoop) and watcher.is_closed():
                self._watchers.remove(watcher)

    def _release(self) -> None:
        if self._closed and not self._watchers and not self._writing:
            self.socket.close()
            self._shm_receiver.close()
