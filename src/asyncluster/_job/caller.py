"""One caller's connection, as a job sees it."""

import asyncio
import functools
import select
import socket
from collections import deque
from collections.abc import Sequence
from typing import Any, NamedTuple

from asyncluster._caller.holdings import Holding
from asyncluster._job import call_queue, unheard
from asyncluster._job.generators import Source
from asyncluster._runtime import lock
from asyncluster._serialization import values
from asyncluster._serialization.shared_classes import SharedClasses
from asyncluster._wire import calls
from asyncluster._wire.connection import Connection
from asyncluster._wire.frames import encode
from asyncluster._wire.polling import Polling

MAX_KEPT_FAILURES = 16


class Failure(NamedTuple):
    """One that has been sent, as the log would have it. ``replies`` is their number by then."""

    call_id: int
    replies: int
    text: str


def _define(connection: Connection, class_id: bytes, definition: bytes) -> None:
    connection.send(encode((calls.DEFINITION, 0, (class_id, definition), None)))


class Caller(call_queue.Caller):
    def __init__(self, name: bytes, sock: socket.socket) -> None:
        super().__init__(name)
        self.number = calls.caller_number(name.hex())  # by which it knows its own call in a crash
        self.connection = Connection(sock)
        self.classes = SharedClasses(functools.partial(_define, self.connection))
        self.replies = 0  # that were written at once
        self.last_interrupted = -1
        self.failures: deque[Failure] = deque(maxlen=MAX_KEPT_FAILURES)  # which may yet go unheard
        self.held_failures: set[int] = set()  # the calls among those whose replies wait for a commit
        self.tasks: dict[int, asyncio.Task[None]] = {}
        self.streams: dict[int, Source] = {}
        self.passed: dict[int, Sequence[Holding]] = {}  # with replies, until the caller holds them itself
        self.reply_extras: dict[int, calls.Extras] = {}  # for the calls that have just ended
        poller = select.poll()
        poller.register(sock, select.POLLIN)
        self.poll, self.polling = poller.poll, Polling()

    def has_news(self) -> bool:
        return not self.connection.lost and bool(self.poll(0))

    def reply(self, call_id: int, outcome: int, payload: object, buffers: Sequence[memoryview] = ()) -> None:
        extras = self.reply_extras.pop(call_id, None) if self.reply_extras else None
        lock.call(self.connection.write, (encode((outcome, call_id, payload, extras), buffers), buffers))
        self.replies += 1

    def pass_on(self, call_id: int, held: Sequence[Holding]) -> None:
        """Before the reply that refers to these values."""
        self.passed[call_id] = held
        self.connection.send(encode((calls.PASSED, 0, (call_id, [each.tag for each in held]), None)))

    def share_class(self, operation: int, payload: Any) -> None:
        if operation == calls.DEFINE:
            values.receive_class(self.classes, *payload)
        else:
            self.classes.known.add(payload)

    def has_given_up(self, call_id: int, *, is_expired: bool) -> bool:
        """A task that ``is_expired`` has been cancelled for its timeout."""
        is_cancelled = not is_expired and (task := self.tasks.get(call_id)) and task.cancelling()
        return bool(self.connection.lost or call_id == self.last_interrupted or is_cancelled)

    def log_missed_failures(self) -> None:
        """For when the connection has ended. One that is closed over unread replies is reset."""
        for call_id, replies, text in self.failures:
            if self.saved:
                is_unread = call_id in self.saved.frames
            else:
                is_unread = bool(self.connection.errno) and replies == self.replies
            if is_unread or call_id in self.held_failures:
                unheard.write(text)

    def interrupt(self, call_id: int) -> None:
        self.last_interrupted = call_id
        for failure in [each for each in self.failures if each.call_id == call_id]:
            self.failures.remove(failure)
            unheard.write(failure.text)
        if (task := self.tasks.get(call_id)) and not task.cancelling():  # the news can come twice
            task.cancel()
        else:
            self.streams.pop(call_id, None)  # the caller will never hear of it


Request = call_queue.Request[Caller]
