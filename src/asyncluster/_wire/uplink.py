"""A worker's or client's connection to the master, which is made again when it is lost."""

import asyncio
import random
import socket
from collections.abc import Awaitable, Callable
from typing import TypeVar

from asyncluster._runtime.tasks import patiently
from asyncluster._wire import dialling, sockets
from asyncluster._wire import messages as m
from asyncluster._wire.addresses import Address
from asyncluster._wire.peer import Peer
from asyncluster._wire.tokens import Credentials
from asyncluster.errors import ClusterError, NotConnectedError

T = TypeVar("T")

MASTER_TIMEOUT = 300.0
_FIRST_PAUSE_SECONDS = 0.05
_MAX_PAUSE_SECONDS = 1.0

# Sends the hello, and all that a new master must be told. It is given the id of the last master.
Introduce = Callable[[Peer, str], Awaitable[m.Welcome]]


class Uplink:
    """``timeout`` is how long a master is waited for; if it is None, the master says.

    ``peer`` is the latest connection, which drops what is sent to it once it has ended.
    """

    def __init__(
        self,
        address: Address,
        credentials: Credentials,
        timeout: float | None,
        on_message: Callable[[m.Message], object],
        tell_user: Callable[[str], object],
    ) -> None:
        self.peer: Peer | None = None
        self.welcome = m.Welcome("", "", has_store=False, master_timeout=MASTER_TIMEOUT)
        self._address, self._credentials, self._timeout = address, credentials, timeout
        self._on_message, self._tell_user = on_message, tell_user
        self._random = random.Random()  # the user's own sequence is not ours to advance

    @property
    def timeout(self) -> float:
        return self.welcome.master_timeout if self._timeout is None else self._timeout

    @property
    def is_up(self) -> bool:
        return bool(self.peer and not self.peer.goodbye)

    def send(self, message: m.Message) -> None:
        if peer := self.peer:
            peer.send(message)

    def close(self, goodbye: m.Goodbye | None = None) -> None:
        if self.peer:
            self.peer.close(goodbye)

    async def find_own_ip(self) -> str:
        """Wait for a master, and return this machine's address on the way to it."""

        async def look(sock: socket.socket) -> str:
            with sock:
                return str(sock.getsockname()[0])

        return await self._persist(look, self.timeout, sockets.HANDSHAKE_SECONDS)

    async def join(
        self, introduce: Introduce, *, seconds: float, patience: float = sockets.HANDSHAKE_SECONDS
    ) -> None:
        """Keep trying for ``seconds``. ``patience`` is for a master that is there but slow."""

        async def attempt(sock: socket.socket) -> None:
            peer = self.peer = Peer(sock, lambda received: self._on_message(received.message))
            try:
                self.welcome = await patiently(max(patience, 60.0), introduce(peer, self.welcome.master_id))
            except BaseException as error:
                peer.abort("no answer came")
                if not isinstance(error, NotConnectedError | TimeoutError):
                    raise
                assert peer.goodbye
                kind = dialling.Refused if peer.goodbye.is_final else NotConnectedError
                raise kind(f"cannot join the master at {self._address}: {peer.goodbye.reason}") from None

        await self._persist(attempt, seconds, patience)

    async def keep_up(self, introduce: Introduce, on_joined: Callable[[], object]) -> m.Goodbye:
        """Join again after each loss. Returns the last word once there is no more hope, or need."""
        while True:
            assert self.peer
            await self.peer.wait_closed()
            goodbye = self.peer.goodbye
            assert goodbye
            lost = f"lost the master at {self._address}: {goodbye.reason}"
            if goodbye.is_final or not self.timeout:
                return m.Goodbye(lost, goodbye.deliberate)
            self._tell_user(f"{lost}; trying to join again for {self.timeout:g} s")
            try:
                await self.join(introduce, seconds=self.timeout)
            except ClusterError as error:
                return m.Goodbye(
                    f"{lost}; then {error}", bool(self.peer.goodbye and self.peer.goodbye.deliberate)
                )
            self._tell_user(f"joined the master at {self._address} again")
            on_joined()

    async def _persist(
        self, use: Callable[[socket.socket], Awaitable[T]], seconds: float, patience: float
    ) -> T:
        failures: list[NotConnectedError] = []

        async def attempt() -> T:
            return await use(await dialling.dial_master(self._address, self._credentials, patience))

        async def keep_trying() -> T:
            pause = _FIRST_PAUSE_SECONDS
            while True:
                try:
                    return await attempt()
                except dialling.Refused:
                    raise
                except NotConnectedError as error:
                    if not failures and not self.welcome.master_id:
                        self._tell_user(f"{error}. Waiting up to {seconds:g} s for it")
                    failures[:] = [error]
                await asyncio.sleep(pause * self._random.uniform(0.5, 1))  # thousands may be at this
                pause = min(2 * pause, _MAX_PAUSE_SECONDS)

        if not seconds:
            return await attempt()
        try:
            return await patiently(seconds, keep_trying())
        except TimeoutError:
            reason = failures[0] if failures else f"cannot join a master at {self._address}: no answer came"
            raise NotConnectedError(f"{reason} (gave up after {seconds:g} s)") from None
