"""Frames over one non-blocking socket, usable from any thread.

Invariants:

- `send` never waits, and when it returns it no longer refers to the caller's buffers.
- Bytes that were accepted leave without further help: what the kernel will not take at once, and
  what has been `held` for too long, is written by the I/O thread.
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
from collections import deque
from collections.abc import Callable, Iterable, Sequence
from itertools import islice
from typing import Any

from asyncluster._runtime import io_thread
from asyncluster._runtime.interrupts import deferred
from asyncluster._runtime.lock import locked
from asyncluster._wire import tls
from asyncluster._wire.batching import Batch
from asyncluster._wire.buffers import Broadcast, consume, snapshot
from asyncluster._wire.frames import MAX_BUFFER_BYTES, Frame, Parser, ProtocolError
from asyncluster._wire.shm.receiver import ShmReceiver
from asyncluster._wire.shm.sender import ShmSender
from asyncluster.errors import ResourceError

READ_BYTES = 64 << 10  # one read, except straight into a frame's buffers
MAX_TURN_BYTES = 64 << 20  # moved at a time before the loop gets a turn; more than a socket holds
_MAX_BACKGROUND_BYTES = 4 << 20  # written at a time by the I/O thread, which holds the lock meanwhile
_MAX_JOINED_BYTES = 64 << 10
_TLS_READ_BYTES = 112 << 10  # larger, and each read would be a fresh mapping
_MAX_VECTORS = 512
_FLAGS = getattr(socket, "MSG_NOSIGNAL", 0)
_FLAGS_ONCE = (_FLAGS,)


class Connection:
    """``lost`` says why nothing more will arrive; ``unsent`` counts the bytes still to be written.

    ``errno`` is that of the first read or write that failed.
    """

    def __init__(self, sock: socket.socket, *, max_buffer_bytes: int = MAX_BUFFER_BYTES) -> None:
        self.socket = sock
        self.lost: str | None = None
        self.errno = 0
        self.unsent = 0
        self.on_drained: Callable[[], object] | None = None  # called under the lock
        self.on_broken: Callable[[], object] | None = None  # called under the lock, when a write fails
        self._own_loop = asyncio.get_running_loop()
        self._cipher = tls.ciphers.pop(sock, None)
        self.is_encrypted = self._cipher is not None
        self._shm_receiver, self._shm_sender = ShmReceiver(), ShmSender()
        self._parser = Parser(max_buffer_bytes, self._shm_receiver if max_buffer_bytes else None)
        self.held: Batch[bytes] = Batch(self.flush)  # frames that wait to share a write with the next ones
        self._held = self.held.items
        self._outbox: deque[bytes | memoryview] = deque()
        self._writing = False
        self._watchers: set[object] = set()
        self._closed = False

    def __del__(self) -> None:
        self.socket.close()  # still open only if a loop ended before it could stop watching

    # Sending

    def write(self, head: bytes, buffers: Sequence[memoryview] = ()) -> None:
        """Write a frame, under the lock. If the peer is gone it is dropped, and `receive` will say so.

        An exception from a signal handler leaves the stream whole if there are no buffers and no
        TLS, and otherwise breaks the connection: nothing may follow half a frame.
        """
        data = head
        if buffers:
            note, buffers = self._shm_sender.divert(buffers)
            data = note + head
        count = len(self._held) if self._held else 0  # more may be added meanwhile
        if count:
            data = b"".join([*self._held[:count], data])
        size, sent = len(data), [0]
        if count:  # a handler can raise only where a function is called, so not from here to the `try`
            del self._held[:count]
        if buffers or self._cipher:
            self._send_views(data, buffers)
            return
        try:
            if not self._outbox:
                sent.extend(map(self.socket.send, (data,), _FLAGS_ONCE))  # nor before this has the result
        except BlockingIOError:
            pass
        except OSError as error:
            if not error.errno:  # a handler's TimeoutError
                raise
            size = 0
            self._break(error)
        finally:
            if sent[-1] < size:
                self._outbox += (data[sent[-1] :],)
                self.unsent += size - sent[-1]
                self._start_writing()

    send = locked(write)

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
            self._break(error)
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

    @locked
    def send_owned(self, frames: Sequence[memoryview]) -> None:
        """Write frames whose memory nobody will change. Large ones are left to the I/O thread, uncopied."""
        if sum(map(len, frames)) <= _MAX_JOINED_BYTES:
            self.send(b"".join(frames))
            return
        self.flush()
        if self._cipher:
            self._send_views(b"", frames)
        else:
            self._queue(frames)

    @locked
    def shares_memory(self) -> bool:
        """Whether large buffers go through shared memory. Asking also offers it to the peer."""
        if offer := self._shm_sender.offer():
            self.send(offer)
        return self._shm_sender.is_open

    def flush(self) -> None:
        """Write what is `held`."""
        if self._held:
            deferred(self.send, b"")

    @locked
    def is_delivered(self) -> bool:
        """Whether the peer's kernel has everything that was sent, or never will have."""
        if self.lost or self._closed:
            return True
        try:
            (queued,) = struct.unpack("i", fcntl.ioctl(self.socket, termios.TIOCOUTQ, bytes(4)))
        except OSError:
            queued = 0
        return not (queued or self._outbox or self._held)

    def _write(self, views: deque[Any], limit: int = MAX_TURN_BYTES) -> int:
        """Move bytes from ``views`` to the kernel until it is full or the turn is over."""
        total = 0
        with contextlib.suppress(BlockingIOError):
            while views and total < limit:
                sent = self.socket.sendmsg(islice(views, _MAX_VECTORS), (), _FLAGS)
                consume(views, sent)
                total += sent
        return total

    def _queue(self, owned: Sequence[memoryview]) -> None:
        self._outbox.extend(owned)
        self.unsent += sum(map(len, owned))
        self._start_writing()

    def _start_writing(self) -> None:
        if not self._writing:
            try:
                io_thread.call_soon(self._write_outbox)
            except ResourceError:  # a job that can have no thread writes between its methods
                self._own_loop.call_soon_threadsafe(self._write_outbox)
            self._writing = True

    @locked
    def _write_outbox(self) -> None:
        loop = asyncio.get_running_loop()
        if not self._writing:
            return
        try:
            self.unsent -= self._write(self._outbox, _MAX_BACKGROUND_BYTES)
        except OSError as error:
            self._break(error)
        if self._outbox:
            loop.add_writer(self.socket.fileno(), self._write_outbox)
            return
        loop.remove_writer(self.socket.fileno())
        self._writing = False
        self._release()
        if self.on_drained:
            self.on_drained()

    def _break(self, error: BaseException) -> None:
        self.errno = self.errno or getattr(error, "errno", None) or 0
        self._abort()
        on_broken, self.on_broken = self.on_broken, None
        if on_broken:
            on_broken()

    @locked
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
                    parser.feed(self._decrypt(self._cipher, data), frames)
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
            self._abort()
            if isinstance(error, OSError) and error.errno:
                self.lost, self.errno = f"the connection failed ({error.strerror})", self.errno or error.errno
            elif isinstance(error, ProtocolError):
                self.lost = str(error)
            else:
                self.lost = f"{type(error).__name__} interrupted a read"
                raise
        return frames

    @locked
    def _decrypt(self, cipher: tls.Cipher, data: bytes) -> bytes:
        return cipher.decrypt(data)

    @locked
    def watch(self, loop: asyncio.AbstractEventLoop, callback: Callable[..., object], *args: object) -> None:
        """Have ``loop``, which must be this thread's, call back while there is something to read."""
        if not self._closed and loop not in self._watchers:
            self._forget_closed_loops()
            self._watchers.add(loop)
            loop.add_reader(self.socket.fileno(), callback, *args)

    def poller(self, owner: object) -> "select.poll":
        """Under the lock: return a way for a thread to wait for input, until `stop_polling`."""
        self._watchers.add(owner)
        poller = select.poll()
        poller.register(self.socket, select.POLLIN)
        return poller

    def stop_polling(self, owner: object) -> None:
        self._watchers.discard(owner)
        if self._closed:
            self._release()

    @locked
    def unwatch(self, loop: asyncio.AbstractEventLoop) -> None:
        if loop in self._watchers:
            loop.remove_reader(self.socket.fileno())
            self.stop_polling(loop)

    # Closing

    @locked
    def close(self) -> None:
        """End the connection now. What the kernel has already taken is still delivered."""
        if self._closed:
            return
        self.on_broken = None
        self.flush()
        self._closed = True
        self.lost = self.lost or "the connection was closed"
        self._abort()
        self._shm_sender.close()
        for watcher in list(self._watchers):
            if not isinstance(watcher, asyncio.AbstractEventLoop):
                continue
            if watcher is asyncio._get_running_loop():
                self.unwatch(watcher)
            else:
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
