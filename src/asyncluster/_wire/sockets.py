"""TCP sockets from connecting or listening up to the end of the handshake."""

import asyncio
import contextlib
import errno
import functools
import os
import socket
import ssl
import struct
import sys
from collections.abc import Awaitable, Callable, Iterator
from itertools import islice

from asyncluster._runtime import forks, io_thread
from asyncluster._runtime.tasks import Tasks, logger, patiently, wake
from asyncluster._wire import handshake, tls
from asyncluster._wire.addresses import Address, is_loopback, resolve
from asyncluster._wire.frames import ProtocolError
from asyncluster._wire.tokens import Credentials
from asyncluster.errors import ResourceError

HANDSHAKE_SECONDS = 10.0
MAX_HANDSHAKES = 512  # per port; past it the oldest is dropped, and tries again if it is one of ours
SILENCE_SECONDS = 10  # a host that acknowledges nothing for this long has vanished
DATA_SILENCE_SECONDS = 120  # connections to jobs are many, and only need clearing away in the end
_FLIGHT_BYTES = 16 << 10
_ACCEPTS_PER_TURN = 32

_warned: set[Address] = set()


def keep_alive(sock: socket.socket, seconds: int) -> None:
    """Have the kernel end an idle connection whose other host has been silent for ``seconds``."""
    interval = seconds // 5
    idle_option = getattr(socket, "TCP_KEEPIDLE", None) or getattr(socket, "TCP_KEEPALIVE", 0)
    with contextlib.suppress(OSError):  # the peer has reset it already
        sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        sock.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
        sock.setsockopt(socket.IPPROTO_TCP, idle_option, seconds - 3 * interval)
        sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_KEEPINTVL, interval)
        sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_KEEPCNT, 3)


def has_vanished(sock: socket.socket) -> bool:
    """Whether the other host has stopped acknowledging what we send; keep-alive rests meanwhile.

    ``TCP_USER_TIMEOUT`` would also end a connection to a peer that is merely too busy to read.
    """
    if sys.platform != "linux":
        return False
    info = sock.getsockopt(socket.IPPROTO_TCP, socket.TCP_INFO, 60)
    retransmits, probes, last_ack_milliseconds = struct.unpack("2xBB52xI", info)
    return bool((retransmits or probes > 1) and last_ack_milliseconds > SILENCE_SECONDS * 1000)


def is_within_machine(sock: socket.socket) -> bool:
    try:
        return bool(sock.getsockname()[0] == sock.getpeername()[0])
    except OSError:  # it has been reset already
        return False


async def authenticate(sock: socket.socket, credentials: Credentials, route: str | None = None) -> bytes:
    """Run the server's side of the handshake, after the route. Returns the caller's name."""
    if folder := credentials.tls:
        await _exchange(sock, handshake.insist_on_tls())
        await _set_up_tls(sock, tls.Cipher(folder, is_server=True))
    return await _exchange(sock, handshake.as_server(credentials.token, route))


async def introduce(sock: socket.socket, credentials: Credentials, route: str | None) -> bytes:
    """Run the caller's side of the handshake. Returns its name."""
    if folder := credentials.tls:
        await _exchange(sock, handshake.ask_for_tls(route))
        await _set_up_tls(sock, tls.Cipher(folder, is_server=False))
    return await _exchange(sock, handshake.as_caller(credentials.token, route, is_routed=bool(folder)))


async def _set_up_tls(sock: socket.socket, cipher: tls.Cipher) -> None:
    await cipher.shake_hands(sock, functools.partial(read_exactly, sock))
    tls.ciphers[sock] = cipher


def sealed(sock: socket.socket, data: bytes) -> bytes:
    """Return ``data`` as it must be sent on a socket that no connection has taken over yet."""
    cipher = tls.ciphers.get(sock)
    return b"".join(cipher.encrypt([data])) if cipher else data


def warn_if_exposed(address: Address, credentials: Credentials) -> None:
    """Say, once in a process, what it means to listen beyond this machine without TLS."""
    if not (credentials.tls or is_loopback(address.host) or _warned):
        _warned.add(address)
        logger.warning(
            "asyncluster: listening on %s without TLS: whoever is on the network's path can read and alter "
            "calls, code, logs and checkpoints, and so run code here; see `asyncluster certificates --help`",
            address,
        )


async def admit(sock: socket.socket, greeting: Awaitable[None]) -> None:
    """Await ``greeting``, which takes over ``sock``. If the caller fails it, only that caller pays."""
    with contextlib.suppress(OSError, EOFError, ProtocolError), closed_on_error(sock):
        try:
            await patiently(HANDSHAKE_SECONDS, greeting)
        except handshake.Refusal as refusal:
            sock.send(sealed(sock, refusal.reply))
            sock.recv(handshake.NONCE_BYTES)  # closing over unread bytes would reset, and lose the reply
            raise
        except ssl.SSLError:
            sock.recv(_FLIGHT_BYTES)  # likewise for the alert
            raise


@contextlib.contextmanager
def closed_on_error(sock: socket.socket) -> Iterator[None]:
    try:
        yield
    except BaseException:
        sock.close()
        raise


async def wait_until_ready(sock: socket.socket, *, writable: bool = False) -> None:
    loop, descriptor = asyncio.get_running_loop(), sock.fileno()
    add, remove = (loop.add_writer, loop.remove_writer) if writable else (loop.add_reader, loop.remove_reader)
    ready = loop.create_future()
    add(descriptor, wake, ready)
    try:
        await ready
    finally:
        if sock.fileno() >= 0:  # else this is a forked child, and the loop is its parent's
            remove(descriptor)


async def read_exactly(sock: socket.socket, size: int) -> bytes:
    data = b""
    while len(data) < size:
        try:
            chunk = sock.recv(size - len(data))
        except BlockingIOError:
            await wait_until_ready(sock)
            continue
        if not chunk:
            raise EOFError
        data += chunk
    return data


class Listener:
    """A listening port. ``greet(socket, route)`` takes over each caller whose route is sound."""

    def __init__(self, sock: socket.socket, greet: Callable[[socket.socket, str | None], Awaitable[None]]):
        self.address = Address(*sock.getsockname()[:2])
        self._socket = sock
        self._greet = greet
        self._loop = asyncio.get_running_loop()
        self._tasks = Tasks()
        self._greetings: dict[asyncio.Task[None], socket.socket] = {}
        self._tasks.spawn(self._accept_forever())
        io_thread.serving_loops.append(self._loop)

    async def close(self) -> None:
        await self._tasks.close()
        self._socket.close()
        io_thread.serving_loops.remove(self._loop)

    async def _accept_forever(self) -> None:
        while True:
            await wait_until_ready(self._socket)
            try:
                for _ in range(_ACCEPTS_PER_TURN):
                    self._accept()
            except (BlockingIOError, ConnectionAbortedError):
                pass
            except OSError as error:
                logger.warning("cannot accept on %s: %s; see `ulimit -n`", self.address, error.strerror)
                await asyncio.sleep(1)

    def _accept(self) -> None:
        sock = forks.new_socket(lambda: self._socket.accept()[0])
        for oldest in islice(self._greetings, max(0, len(self._greetings) + 1 - MAX_HANDSHAKES)):
            oldest.cancel()
        task = self._tasks.spawn(self._admit(sock))
        self._greetings[task] = sock
        task.add_done_callback(self._greeted)

    async def _admit(self, sock: socket.socket) -> None:
        await admit(sock, self._route(sock))

    async def _route(self, sock: socket.socket) -> None:
        keep_alive(sock, SILENCE_SECONDS)
        await self._greet(sock, handshake.read_route(await read_exactly(sock, handshake.ROUTE.size)))

    def _greeted(self, task: asyncio.Task[None]) -> None:
        sock = self._greetings.pop(task)
        if task.cancelled():  # perhaps before it began
            sock.close()


async def bind(address: Address) -> socket.socket:
    try:
        ip = (await resolve(address.host))[0]
        sock = _new_socket(ip)
        with closed_on_error(sock):
            sock.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
            sock.bind(_socket_address(ip, address.port))
            sock.listen(socket.SOMAXCONN)
    except OSError as error:
        remedy = {
            errno.EADDRINUSE: "stop what is using the port, or choose another (0 picks a free one)",
            errno.EACCES: "choose a port above 1023",
        }.get(error.errno or 0, "name one of this machine's addresses, or 0.0.0.0 for all of them")
        raise ResourceError(f"cannot listen on {address}: {error.strerror}; {remedy}") from None
    return sock


def _new_socket(ip: str) -> socket.socket:
    return forks.new_socket(lambda: socket.socket(socket.AF_INET6 if ":" in ip else socket.AF_INET))


def _socket_address(ip: str, port: int) -> tuple[object, ...]:
    if "%" in ip:  # a link-local address, whose interface must become a number
        return socket.getaddrinfo(ip, port, flags=socket.AI_NUMERICHOST)[0][4]
    return ip, port


async def connect(address: Address) -> socket.socket:
    errors = []
    for ip in await resolve(address.host):
        try:
            sock = _new_socket(ip)
            with closed_on_error(sock):
                code = sock.connect_ex(_socket_address(ip, address.port))
                if code == errno.EINPROGRESS:
                    await wait_until_ready(sock, writable=True)
                    code = sock.getsockopt(socket.SOL_SOCKET, socket.SO_ERROR)
                if code:
                    raise OSError(code, os.strerror(code))
        except OSError as error:
            errors.append(error)
        else:
            keep_alive(sock, SILENCE_SECONDS)
            return sock
    raise errors[0]


async def _exchange(sock: socket.socket, exchange: handshake.Exchange) -> bytes:
    outgoing, needed = next(exchange)
    read, cipher = functools.partial(read_exactly, sock), tls.ciphers.get(sock)
    while True:
        if outgoing:
            sock.send(sealed(sock, outgoing))  # a new socket always has room for these few bytes
        try:
            outgoing, needed = exchange.send(
                await (cipher.read_piece(needed, read) if cipher else read(needed))
            )
        except StopIteration as finished:
            return bytes(finished.value)
