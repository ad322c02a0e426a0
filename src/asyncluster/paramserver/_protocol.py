"""What senders and servers say to each other, and the connection that they say it on.

::

    server  HELLO, home, specs                    first; specs is nil for a function
    sender  REQUEST, n, get, who, payload         a nil payload without buffers only reads; see PACKED
    sender  WITHDRAW, n
    server  RESULT, n, payload                    one of these three answers each request
    server  FAILURE, n, failure
    server  DROPPED, n, why                       it was withdrawn, or its round timed out
    server  GOODBYE                               last; what has had no answer had no effect

``n`` numbers the requests of a connection, which may overlap.
"""

import asyncio
import os
import secrets
import socket
import threading
from collections.abc import Callable, Sequence
from typing import Any

from asyncluster._caller.membership import inherited
from asyncluster._wire.addresses import Address, parse_address
from asyncluster._wire.connection import Connection
from asyncluster._wire.frames import ProtocolError, encode
from asyncluster._wire.sockets import SILENCE_SECONDS, has_vanished
from asyncluster._wire.tokens import TlsFolder, find_token, tls_of

DEFAULT_PORT = 6174
# In place of a job's id, so that a master or a worker turns a sender away instead of ignoring it.
ROUTE = b"tensor server".ljust(16).hex()

HELLO, REQUEST, WITHDRAW, RESULT, FAILURE, DROPPED, GOODBYE = range(7)
PACKED = 1  # in place of a request's payload: its one buffer is laid out by `Packing`

_CHECK_SECONDS = 1.0
_FAMILY = secrets.token_hex(8)  # with the process id, it tells this process from those of other hosts


def parse_endpoint(text: str) -> Address:
    return parse_address(text, default_port=DEFAULT_PORT)


def choose_token(given: str | None, tls: TlsFolder) -> str:
    """A script and its actors agree without being told, whichever token their cluster has."""
    membership = inherited()
    if tls is None and membership:
        tls = tls_of(membership.token)
    return find_token(membership.token if given is None and membership else given, tls)


def this_thread() -> str:
    return f"{_FAMILY} {os.getpid()} {threading.get_ident()}"


class Line:
    """One connection, read on the loop that made it. Only `send` may be used from other threads."""

    def __init__(
        self,
        sock: socket.socket,
        on_message: Callable[["Line", tuple[Any, ...], Sequence[Any]], object],
        on_closed: Callable[["Line"], object],
    ) -> None:
        self.closed: str | None = None  # why
        self.connection = Connection(sock)
        self._on_message = on_message
        self._on_closed = on_closed
        self._loop = asyncio.get_running_loop()
        self._timer = self._loop.call_later(_CHECK_SECONDS, self._check)
        self.connection.watch(self._loop, self.read)

    def send(self, *message: Any, buffers: Sequence[memoryview] = (), joined: bool = False) -> None:
        """With ``joined``, the buffers arrive as one."""
        declared: Sequence[Any] = [range(sum(map(len, buffers)))] if joined else buffers
        if not self.closed:
            self.connection.send(encode(message, declared), buffers)

    def read(self) -> None:
        """Handle what has arrived."""
        try:
            for message, buffers in self.connection.receive():
                if not self.closed:
                    self._on_message(self, message, buffers)
        except ProtocolError as error:
            self.close(str(error))
        if self.connection.lost:
            self.close(self.connection.lost)

    def close(self, reason: str = "the connection was closed") -> None:
        if not self.closed:
            self.closed = reason
            self._timer.cancel()
            self.connection.close()
            self._on_closed(self)

    def _check(self) -> None:
        if has_vanished(self.connection.socket):
            self.close(f"its host has not answered for {SILENCE_SECONDS} s")
        else:
            self._timer = self._loop.call_later(_CHECK_SECONDS, self._check)
