"""One caller's connection, as a job sees it."""

import asyncio
import functools
import select
import socket
from collections import deque
from collections.abc import Callable, Sequence
from typing import Any

from asyncluster._wire.connection import Connection
from asyncluster._wire.frames import encode
from asyncluster._wire.linger import Linger

MAX_UNSENT_REPLY_BYTES = 256 << 20  # past it, this caller's calls wait until it has read its replies

Request = tuple[
    "Caller", tuple[Any, ...], Sequence[Any]
]  # with the array that `calls` describes, and its buffers


class Caller:
    def __init__(self, name: bytes, sock: socket.socket) -> None:
        self.name = name
        self._loop = asyncio.get_running_loop()
        self.connection = Connection(sock)
        self.last_started = -1
        self.replies = 0  # that were written at once
        self.cancelled: set[int] = set()  # calls that have not started, and perhaps not even arrived
        self.tasks: dict[int, asyncio.Task[None]] = {}
        self.parked: deque[Request] = deque()
        poller = select.poll()
        poller.register(sock, select.POLLIN)
        self.linger = functools.partial(Linger().spin, poller.poll)

    def reply(self, call_id: int, outcome: int, payload: object, buffers: Sequence[memoryview] = ()) -> None:
        self.connection.send(encode((outcome, call_id, payload), buffers), buffers)
        self.replies += 1

    def cancel(self, call_id: int) -> None:
        if call_id > self.last_started:
            self.cancelled.add(call_id)
        elif (task := self.tasks.get(call_id)) and not task.cancelling():  # the news can come twice
            task.cancel()

    def take_cancelled(self, call_id: int) -> bool:
        found = call_id in self.cancelled
        self.cancelled.discard(call_id)
        return found

    def park(self, request: Request, on_drained: Callable[["Caller"], None]) -> bool:
        """Set ``request`` aside if too many replies are unread, and call back when they have been."""
        if not self.parked:
            if self.connection.unsent <= MAX_UNSENT_REPLY_BYTES:
                return False

            def drained() -> None:
                self.connection.on_drained = None
                self._loop.call_soon_threadsafe(on_drained, self)

            self.connection.on_drained = drained
            if not self.connection.unsent:  # the I/O thread was quicker
                drained()
        self.parked.append(request)
        return True
