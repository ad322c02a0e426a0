"""Mutual TLS, in memory, so that a connection keeps its own socket, threads and buffering.

Both ends must show a certificate that the folder's authority has signed. Host names are not checked:
the authority is the cluster's own, and workers come and go under addresses that nobody can foresee.
"""

import functools
import socket
import ssl
import time
import weakref
from collections.abc import Awaitable, Callable, Iterable, Iterator
from pathlib import Path

from asyncluster._runtime.tasks import logger
from asyncluster._wire.frames import ProtocolError
from asyncluster.errors import AuthenticationError

AUTHORITY, CERTIFICATE, KEY = "ca.crt", "tls.crt", "tls.key"  # as in a Kubernetes secret

_WARNING_DAYS, _DAY_SECONDS = 30, 86400
_RECORD_HEADER_BYTES = 5
_RECORD_BYTES = 16 << 10
_PIECE_BYTES = 96 << 10

# From the end of a socket's handshake until a connection takes it over.
ciphers: weakref.WeakKeyDictionary[socket.socket, "Cipher"] = weakref.WeakKeyDictionary()


def check_folder(folder: str) -> None:
    _context(folder, "server")


def https_context(folder: str) -> ssl.SSLContext:
    return _context(folder, "https")


def _context(folder: str, role: str) -> ssl.SSLContext:
    try:  # renewed files are taken up by the next connection
        stamps = tuple((Path(folder) / name).stat().st_mtime_ns for name in (AUTHORITY, CERTIFICATE, KEY))
    except OSError as error:
        raise _unusable(folder, f"{Path(error.filename).name}: {error.strerror}") from None
    return _load(folder, role, stamps)


@functools.lru_cache(maxsize=8)
def _load(folder: str, role: str, stamps: object) -> ssl.SSLContext:
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT if role == "client" else ssl.PROTOCOL_TLS_SERVER)
    if role != "https":  # browsers have no certificate, and show the view token instead
        context.minimum_version = ssl.TLSVersion.TLSv1_3
        context.check_hostname, context.verify_mode = False, ssl.CERT_REQUIRED
    if role == "server":
        context.num_tickets = 0
    try:
        context.load_verify_locations(Path(folder) / AUTHORITY)
        context.load_cert_chain(Path(folder) / CERTIFICATE, Path(folder) / KEY, password="")  # never prompt
    except ssl.SSLError as error:
        reason = f"its files are not PEM, do not match, or have a password ({error.reason})"
        raise _unusable(folder, reason) from None
    except OSError as error:
        raise _unusable(folder, str(error.strerror)) from None
    return context


def _unusable(folder: str, reason: str) -> AuthenticationError:
    return AuthenticationError(
        f"cannot use {folder} for TLS: {reason}; it needs {AUTHORITY}, {CERTIFICATE} and {KEY}, "
        "which `asyncluster certificates DIR` makes"
    )


class Cipher:
    """One end of a TLS session. For one thread at a time."""

    def __init__(self, folder: str, *, is_server: bool) -> None:
        self._incoming, self._outgoing = ssl.MemoryBIO(), ssl.MemoryBIO()
        context = _context(folder, "server" if is_server else "client")
        self._session = context.wrap_bio(self._incoming, self._outgoing, is_server)

    def encrypt(self, views: Iterable[bytes | memoryview]) -> Iterator[bytes]:
        """Yield the records a few at a time. Take them all."""
        for view in views:
            for start in range(0, len(view), _PIECE_BYTES):
                self._session.write(view[start : start + _PIECE_BYTES])
                if self._outgoing.pending >= _PIECE_BYTES:
                    yield self._outgoing.read()
        if self._outgoing.pending:
            yield self._outgoing.read()

    def decrypt(self, data: bytes) -> bytes:
        """Return all that has become readable: none stays in here, where no poll would find it."""
        try:
            return self._decrypt(data)
        except ssl.SSLError as error:
            raise ProtocolError(f"TLS failed ({error.reason})") from None

    def _decrypt(self, data: bytes) -> bytes:
        incoming, pieces = self._incoming, []
        incoming.write(data)
        try:
            # Each read takes one whole record. Asking first spares the exception, which costs more than that.
            while incoming.pending and (piece := self._session.read(_RECORD_BYTES)):
                pieces.append(piece)
        except ssl.SSLWantReadError:
            pass
        return b"".join(pieces)

    # The first steps read exactly one record at a time, so that none of the first frame is taken.

    async def shake_hands(self, sock: socket.socket, read: Callable[[int], Awaitable[bytes]]) -> None:
        while True:
            try:
                self._session.do_handshake()
                if not self._session.server_side:
                    _check_expiry(self._session)
                return
            except ssl.SSLWantReadError:
                pass
            finally:  # an alert too, which tells the other end why
                if self._outgoing.pending:
                    sock.sendall(self._outgoing.read())  # a new socket has room for these few kilobytes
            self._incoming.write(await _read_record(read))

    async def read_piece(self, size: int, read: Callable[[int], Awaitable[bytes]]) -> bytes:
        piece = self._decrypt(await _read_record(read)) if size else b""
        if len(piece) != size:
            raise ProtocolError("the handshake inside TLS is malformed")
        return piece


def _check_expiry(session: ssl.SSLObject) -> None:
    expires = str((session.getpeercert() or {})["notAfter"])
    if (days := int((ssl.cert_time_to_seconds(expires) - time.time()) // _DAY_SECONDS)) < _WARNING_DAYS:
        _warn_of_expiry(expires, days)


@functools.cache
def _warn_of_expiry(expires: str, days: int) -> None:
    logger.warning(
        "asyncluster: the cluster's certificate expires within %d days, on %s, and then nothing can connect; "
        "make a new one with `asyncluster certificates`",
        days + 1,
        expires,
    )


async def _read_record(read: Callable[[int], Awaitable[bytes]]) -> bytes:
    header = await read(_RECORD_HEADER_BYTES)
    return header + await read(int.from_bytes(header[-2:], "big"))
