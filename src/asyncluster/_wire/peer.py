"""A control connection: `messages` in both directions, read on the loop that made it."""

import asyncio
import socket
from collections import deque
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

from asyncluster._wire.addresses import Address
from asyncluster._wire.connection import Connection
from asyncluster._wire.frames import MAX_BUFFER_BYTES, ProtocolError, encode_sizes
from asyncluster._wire.message_codec import decode_message, encode_message
from asyncluster._wire.messages import Answer, Goodbye, Message
from asyncluster._wire.sockets import SILENCE_SECONDS, dial_master, has_vanished
from asyncluster.errors import NotConnectedError

A = TypeVar("A", bound=Answer)

MAX_UNSENT_BYTES = 512 << 20  # a peer that leaves more than this unread is dropped
_CHECK_SECONDS = 1.0
_MAX_BATCH = 64


def _unexpected(message: Message) -> None:
    raise ProtocolError(f"an unexpected {type(message).__name__} message arrived")


async def ask_master_once(address: Address, token: str, question: Message, kind: type[A]) -> A:
    """Ask over a connection that is made for the purpose."""
    master = Peer(await dial_master(address, token))
    try:
        return await master.ask(question, kind)
    finally:
        master.close()


class Peer:
    """``on_lost`` is called once if the other end goes, with its `Goodbye` or with one that says why.

    Only a peer with ``on_cargo`` takes messages that have buffers.
    """

    def __init__(
        self,
        sock: socket.socket,
        on_message: Callable[[Message], object] = _unexpected,
        on_lost: Callable[[Goodbye], object] | None = None,
        *,
        on_cargo: Callable[[Message, Sequence[Any]], object] | None = None,
    ) -> None:
        self.goodbye: Goodbye | None = None
        self._connection = Connection(sock, max_buffer_bytes=MAX_BUFFER_BYTES if on_cargo else 0)
        self._on_cargo = on_cargo
        self._has_sent_cargo = False
        self._batch: list[bytes] = []
        self._on_message = on_message
        self._on_lost = on_lost
        self._loop = asyncio.get_running_loop()
        self._questions: deque[tuple[type[Answer], asyncio.Future[Any]]] = deque()
        self._closed = asyncio.Event()
        self._connection.watch(self._loop, self.read)
        self._timer = None if sock.family == socket.AF_UNIX else self._check_later()

    def send(self, message: Message, buffers: Sequence[memoryview] = ()) -> None:
        """Send from any thread, without waiting. Does nothing once the connection has ended."""
        self._send_batch()
        if buffers:
            self._has_sent_cargo = True  # which the calls' own limits bound
        self._connection.send(encode_sizes(buffers) + encode_message(message), buffers)

    def send_soon(self, message: Message) -> None:
        """Send at the end of this turn of the loop, in one write with the like. For that loop only."""
        if not self._batch:
            self._loop.call_soon(self._send_batch)
        self._batch.append(encode_message(message))
        if len(self._batch) >= _MAX_BATCH:
            self._send_batch()

    def _send_batch(self) -> None:
        batch, self._batch = self._batch, []
        if batch:
            self._connection.send(b"".join(batch))

    def ask(self, question: Message, kind: type[A]) -> asyncio.Future[A]:
        """Send a question now. The future fails with `NotConnectedError` if no answer can come."""
        answered: asyncio.Future[A] = self._loop.create_future()
        if self.goodbye:
            answered.set_exception(NotConnectedError(self.goodbye.reason))
        else:
            self._questions.append((kind, answered))
            self.send(question)
        return answered

    async def wait_closed(self) -> None:
        await self._closed.wait()

    def close(self, goodbye: Goodbye | None = None) -> None:
        """Hang up, without calling ``on_lost``."""
        if self.goodbye:
            return
        self.goodbye = goodbye or Goodbye("the connection was closed", deliberate=True)
        self._send_batch()
        self._connection.close()
        self._closed.set()
        if self._timer:
            self._timer.cancel()
        while self._questions:
            if not (answered := self._questions.popleft()[1]).done():
                answered.set_exception(NotConnectedError(self.goodbye.reason))

    def read(self) -> None:
        """Handle what has arrived."""
        try:
            for body, buffers in self._connection.receive():
                if buffers and self._on_cargo and not self.goodbye:
                    self._on_cargo(decode_message(body), buffers)
                elif not self.goodbye:
                    self._dispatch(decode_message(body))
        except ProtocolError as error:
            self._lose(Goodbye(str(error), deliberate=False))
        if self._connection.lost:
            self._lose(Goodbye(self._connection.lost, deliberate=False))

    def _dispatch(self, message: Message) -> None:
        if type(message) is Goodbye:
            self._lose(message)
        elif self._questions and isinstance(message, self._questions[0][0]):
            if not (answered := self._questions.popleft()[1]).done():
                answered.set_result(message)
        else:
            self._on_message(message)

    def _check_later(self) -> asyncio.TimerHandle:
        return self._loop.call_later(_CHECK_SECONDS, self._check)

    def _check(self) -> None:
        if has_vanished(self._connection.socket):
            self._lose(Goodbye(f"its host has not answered for {SILENCE_SECONDS} s", deliberate=False))
        elif self._connection.unsent > MAX_UNSENT_BYTES and not self._has_sent_cargo:
            self._lose(Goodbye("it has stopped reading", deliberate=False))
        else:
            self._timer = self._check_later()

    def _lose(self, goodbye: Goodbye) -> None:
        if not self.goodbye:
            self.close(goodbye)
            if self._on_lost:
                self._on_lost(goodbye)
