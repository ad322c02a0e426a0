"""Messages over one connection: notices, and questions whose answers find their askers by number.

::

    [class name, fields]             a notice
    [class name, fields, number]     a question, or with the number negated its answer

Every conversation but an actor's calls uses this: the cluster's own, the store's and the tensor server's.
"""

import asyncio
import contextlib
import errno
import itertools
import socket
import struct
from collections.abc import Callable, Coroutine, Sequence
from typing import Any, NamedTuple, TypeVar

from asyncluster._runtime.interrupts import deferred
from asyncluster._runtime.lock import locked
from asyncluster._wire.addresses import Address
from asyncluster._wire.connection import Connection
from asyncluster._wire.dialling import dial_master
from asyncluster._wire.frames import ProtocolError, encode_sizes
from asyncluster._wire.message_codec import decode_message, encode_message
from asyncluster._wire.messages import Answer, Goodbye, Message
from asyncluster._wire.sockets import SILENCE_SECONDS, has_vanished
from asyncluster._wire.tokens import Credentials
from asyncluster.errors import NotConnectedError

A = TypeVar("A", bound=Answer)

MAX_UNSENT_BYTES = 512 << 20  # a peer that leaves more than this unread is dropped
_CHECK_SECONDS = 1.0
_MAX_BATCH = 64


class Received(NamedTuple):
    """A message as it arrived. ``number`` is that of a question, and otherwise 0."""

    peer: "Peer"
    number: int
    message: Message
    buffers: Sequence[Any] = ()

    def answer(self, message: Answer, buffers: Sequence[memoryview] = (), *, owned: bool = False) -> None:
        """For any thread. A notice gets none."""
        if self.number:
            self.peer.send(message, buffers, number=-self.number, owned=owned)

    def unexpected(self) -> ProtocolError:
        return ProtocolError(f"an unexpected {type(self.message).__name__} message arrived")


def _refuse(received: Received) -> None:
    raise received.unexpected()


async def ask_master_once(address: Address, credentials: Credentials, question: Message, kind: type[A]) -> A:
    """Ask over a connection that is made for the purpose."""
    with contextlib.closing(Peer(await dial_master(address, credentials))) as master:
        return await master.ask(question, kind)


class Peer:
    """Is read and closed on the loop that made it. Any thread may send, and any loop may ask.

    ``on_message`` gets all but answers. If it raises, the connection is closed. ``on_lost`` is called
    once if the other end goes, with its `Goodbye` or with one that says why.
    """

    def __init__(
        self,
        sock: socket.socket,
        on_message: Callable[[Received], object] = _refuse,
        on_lost: Callable[[Goodbye], object] | None = None,
        *,
        max_buffer_bytes: int = 0,
    ) -> None:
        self.goodbye: Goodbye | None = None
        self.connection = Connection(sock, max_buffer_bytes=max_buffer_bytes)
        self.expected: dict[int, tuple[type[Answer], asyncio.Future[Received]]] = {}
        self._numbers = itertools.count(1)
        self._has_sent_buffers = False  # which have limits of their own
        self._was_aborted = False
        self._batch: list[bytes] = []
        self._on_message, self._on_lost = on_message, on_lost
        self._loop = asyncio.get_running_loop()
        self._closed = asyncio.Event()
        self._timer = None if sock.family == socket.AF_UNIX else self._check_later()
        self.resume_reading()

    # Sending

    def send(
        self,
        message: Message,
        buffers: Sequence[memoryview] = (),
        *,
        number: int = 0,
        joined: bool = False,
        owned: bool = False,
    ) -> None:
        """Send without waiting. Does nothing once the connection has ended.

        ``joined`` buffers arrive as one. ``owned`` ones will never change, and so are not copied.
        """
        sizes = [len(buffer) for buffer in buffers]
        head = encode_sizes([sum(sizes)] if joined else sizes) + encode_message(message, number)
        deferred(self._write, head, buffers, owned)

    @locked
    def _write(self, head: bytes, buffers: Sequence[memoryview] = (), owned: bool = False) -> None:
        batch, self._batch = self._batch, []
        self._has_sent_buffers |= bool(buffers)
        if self.connection.lost:
            return
        if batch:
            self.connection.send(b"".join(batch))
        if owned:
            self.connection.send_owned([memoryview(head), *buffers])
        elif head:
            self.connection.send(head, buffers)

    def send_soon(self, message: Message, number: int = 0) -> None:
        """Send at the end of this turn of the loop, in one write with the like. For that loop only."""
        if not self._batch:
            self._loop.call_soon(self._write, b"")
        self._batch.append(encode_message(message, number))
        if len(self._batch) >= _MAX_BATCH:
            self._write(b"")

    @locked
    def expect(self, kind: type[Answer]) -> tuple[int, asyncio.Future[Received]]:
        """Return the number for a question, and a future for its answer, or for `goodbye` if none comes."""
        number, answered = next(self._numbers), asyncio.get_running_loop().create_future()
        if self.goodbye:
            answered.set_result(Received(self, 0, self.goodbye))
        else:
            self.expected[number] = kind, answered
            answered.add_done_callback(lambda _: self.expected.pop(number, None))
        return number, answered

    def ask(self, question: Message, kind: type[A]) -> Coroutine[Any, Any, A]:
        """Send a question now. Awaiting the answer raises `NotConnectedError` if none can come."""
        number, answered = self.expect(kind)
        self.send(question, number=number)

        async def answer() -> Any:
            if isinstance(message := (await answered).message, Goodbye):
                raise NotConnectedError(message.reason)
            return message

        return answer()

    # Receiving

    def read(self) -> None:
        """Handle what has arrived."""
        try:
            for body, buffers in self.connection.receive():
                if not self.goodbye:
                    self._dispatch(*decode_message(body), buffers)
        except ProtocolError as error:
            self._lose(str(error))
        except BaseException as error:  # the rest of what was read is gone, so nothing may follow it
            self._lose(f"{type(error).__name__} was raised while a message was being handled")
            raise
        if self.connection.lost:
            self._lose(self.connection.lost)

    def pause_reading(self) -> None:
        self.connection.unwatch(self._loop)

    def resume_reading(self) -> None:
        self.connection.watch(self._loop, self.read)

    def _dispatch(self, message: Message, number: int, buffers: Sequence[Any]) -> None:
        if type(message) is Goodbye:
            self._end(message)
        elif number >= 0:
            self._on_message(Received(self, number, message, buffers))
        elif expected := self.expected.get(-number):  # else its asker has given up
            if not isinstance(message, expected[0]):
                raise ProtocolError(f"a question was answered with {type(message).__name__}")
            self.expected.pop(-number, None)
            self._give(expected[1], Received(self, 0, message, buffers))

    def _give(self, answered: asyncio.Future[Received], received: Received) -> None:
        if answered.get_loop() is not asyncio._get_running_loop():
            with contextlib.suppress(RuntimeError):  # that loop is closed
                answered.get_loop().call_soon_threadsafe(self._give, answered, received)
        elif not answered.done():
            answered.set_result(received)

    # Closing

    async def wait_closed(self) -> None:
        await self._closed.wait()

    @locked
    def close(self, goodbye: Goodbye | None = None) -> None:
        """Hang up, without calling ``on_lost``."""
        if self.goodbye:
            return
        self.goodbye = goodbye or Goodbye("the connection was closed", deliberate=True)
        self._write(b"")
        self.connection.close()
        self._closed.set()
        if self._timer:
            self._timer.cancel()
        expected, self.expected = self.expected, {}
        for _, answered in list(expected.values()):
            self._give(answered, Received(self, 0, self.goodbye))

    def abort(self, reason: str) -> None:
        """Close with a reset. The other end takes an orderly close for the end of this process."""
        if not self.goodbye:
            with contextlib.suppress(OSError):
                self.connection.socket.setsockopt(
                    socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0)
                )
            self._was_aborted = True
            self._lose(reason)

    @property
    def was_broken(self) -> bool:
        """Whether it has ended in a way that a network can cause, so that the other end may live on."""
        return self._was_aborted or self.connection.errno not in (0, errno.EPIPE)

    def _check_later(self) -> asyncio.TimerHandle:
        return self._loop.call_later(_CHECK_SECONDS, self._check)

    def _check(self) -> None:
        if has_vanished(self.connection.socket):
            self.abort(f"its host has not answered for {SILENCE_SECONDS} s")
        elif self.connection.unsent > MAX_UNSENT_BYTES and not self._has_sent_buffers:
            self._lose("it has stopped reading")
        else:
            self._timer = self._check_later()

    def _lose(self, reason: str) -> None:
        self._end(Goodbye(reason, deliberate=False))

    def _end(self, goodbye: Goodbye) -> None:
        if not self.goodbye:
            self.close(goodbye)
            if self._on_lost:
                self._on_lost(goodbye)
