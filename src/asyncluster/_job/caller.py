"""One caller's connection, as a job sees it."""

import asyncio
import functools
import select
import socket
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from asyncluster._job.generators import Source
from asyncluster._job.saved_replies import CallerReplies
from asyncluster._wire import calls
from asyncluster._wire.connection import Connection
from asyncluster._wire.frames import encode
from asyncluster._wire.polling import Polling

MAX_UNSENT_REPLY_BYTES = 256 << 20  # past it, this caller's calls wait until it has read its replies

ORDINARY = frozenset(
    {calls.CALL, calls.GET, calls.SET, calls.PING, calls.NEXT, calls.CLOSE, calls.CHECKPOINT}
)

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
        self.streams: dict[int, Source] = {}
        self.book: CallerReplies | None = None  # if it sends calls again after a restart
        self.has_paused = False
        self.direct = ORDINARY  # the operations that may join the actor's queue without a further look
        self._behind: deque[Request] = (
            deque()
        )  # a relayed call whose buffers have yet to come, and all after it
        self._parcels: dict[int, Sequence[Any]] = {}
        poller = select.poll()
        poller.register(sock, select.POLLIN)
        self._poll = poller.poll
        self.linger = functools.partial(Polling().spin, poller.poll)

    def has_news(self) -> bool:
        return not self.connection.lost and bool(self._poll(0))

    def reply(self, call_id: int, outcome: int, payload: object, buffers: Sequence[memoryview] = ()) -> None:
        self.connection.send(encode((outcome, call_id, payload), buffers), buffers)
        self.replies += 1

    def cancel(self, call_id: int) -> None:
        if call_id > self.last_started:
            self.cancelled.add(call_id)
        elif (task := self.tasks.get(call_id)) and not task.cancelling():  # the news can come twice
            task.cancel()
        else:
            self.streams.pop(call_id, None)  # the caller will never hear of it

    def in_order(self, request: Request) -> Iterator[Request]:
        """Take ``request``, and yield those that are now whole."""
        self._behind.append(request)
        return self._whole()

    def add_parcel(self, call_id: int, buffers: Sequence[Any]) -> Iterator[Request]:
        """Take the buffers of a relayed call, and yield the requests that are now whole."""
        self._parcels[call_id] = buffers
        return self._whole()

    def _whole(self) -> Iterator[Request]:
        while self._behind:
            operation, call_id, name, payload, blocked = self._behind[0][1]
            if operation != calls.RELAYED:
                yield self._behind.popleft()
            elif call_id in self._parcels:
                self._behind.popleft()
                yield self, (payload[0], call_id, name, payload[1], blocked), self._parcels.pop(call_id)
            else:
                break
        self.direct = frozenset() if self._behind else ORDINARY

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
