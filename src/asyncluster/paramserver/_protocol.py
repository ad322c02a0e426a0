"""What senders and servers say to each other. A `Goodbye` says that what has had no answer had no effect."""

import os
import secrets
import threading
from typing import Any

from asyncluster._caller.membership import inherited
from asyncluster._wire.addresses import Address, parse_address
from asyncluster._wire.dialling import Target
from asyncluster._wire.messages import Answer, Message
from asyncluster._wire.tokens import Credentials, TlsFolder, find_credentials

DEFAULT_PORT = 6174
# In place of a job's route, so that a master or a worker turns a sender away instead of ignoring it.
ROUTE = b"tensor server".ljust(16).hex()
_ADVICE = "; check the address, and that listen_and_serve was entered"
SERVER = Target(
    ROUTE,
    opening="cannot reach a tensor server at {}: ",
    if_unreachable=_ADVICE,
    if_absent=f"a master or a worker has that port{_ADVICE}",
    owner="the tensor server",
    if_other_token="pass the same token= to listen_and_serve and to send, or set $ASYNCLUSTER_TOKEN for both",
)

PACKED = 1  # in place of a send's payload: its one buffer is laid out by `Packing`

_FAMILY = secrets.token_hex(8)  # with the process id, it tells this process from those of other hosts


class ServerHello(Message):
    """The server's first word: the thread that it runs on, and its parameters unless it runs a function."""

    home: str
    specs: dict[str, Any] | None


class Send(Message):
    """A question. With no payload and no buffers, it only reads."""

    get: tuple[str, ...] | None
    who: str
    payload: Any


class WithdrawSend(Message):
    number: int


class SendEnded(Answer):
    content: Any


class SendResult(SendEnded):
    """``content`` is the payload of the values."""


class SendFailed(SendEnded):
    """``content`` is from `encode_failure`."""


class SendDropped(SendEnded):
    """It was withdrawn, or its round timed out. ``content`` says what the round was waiting for."""


def parse_endpoint(text: str) -> Address:
    return parse_address(text, default_port=DEFAULT_PORT)


def choose_credentials(token: str | None, tls: TlsFolder) -> Credentials:
    """A script and its actors agree without being told, whichever token their cluster has."""
    if (membership := inherited()) is None:
        return find_credentials(token, tls)
    own = membership.credentials
    if token is None and tls is None:
        return own
    return find_credentials(own.token if token is None else token, own.tls if tls is None else tls)


def this_thread() -> str:
    return f"{_FAMILY} {os.getpid()} {threading.get_ident()}"
