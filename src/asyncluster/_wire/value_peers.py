"""Connections to the workers that keep values. They carry nothing else, since a value may take long."""

import asyncio
import contextlib
from collections.abc import Awaitable, Callable, Sequence
from typing import Any

from msgspec.structs import replace

from asyncluster._runtime.tasks import Tasks, shielded
from asyncluster._wire import keeping as k
from asyncluster._wire.addresses import Address
from asyncluster._wire.dialling import Target, dial
from asyncluster._wire.frames import MAX_BUFFER_BYTES
from asyncluster._wire.messages import Goodbye
from asyncluster._wire.peer import Peer, Received
from asyncluster._wire.shm.forwarding import Follower
from asyncluster._wire.tokens import Credentials
from asyncluster.errors import ClusterError, NotConnectedError

_CHECK_SECONDS = 2.0
_HANDSHAKE_SECONDS = 30.0


class ValuePeers:
    """``has_gone`` asks the master about a worker: one that stands still would never answer, or hang up."""

    def __init__(
        self,
        master: Address,
        credentials: Credentials,
        has_gone: Callable[[str], Awaitable[bool]],
        on_message: Callable[[Received], object] = lambda _: None,
        on_lost: Callable[[k.Place, str], object] = lambda *_: None,
    ) -> None:
        self._master, self._credentials = master, credentials
        self._has_gone, self._on_message, self._on_lost = has_gone, on_message, on_lost
        self._dialled: dict[k.Place, asyncio.Task[Peer | ClusterError]] = {}
        self._peers: dict[k.Place, Peer] = {}
        self._tasks, self._follower = Tasks(), Follower()
        self.is_awaited: Callable[[k.Place], bool] = lambda _: False  # for more than an answer

    async def connect(self, place: k.Place) -> Peer:
        if peer := self._peers.get(place):
            return peer
        if place not in self._dialled:
            self._dialled[place] = self._tasks.spawn(self._dial(place))
        if isinstance(outcome := await shielded(self._dialled[place]), ClusterError):
            raise NotConnectedError(str(outcome))
        return outcome

    async def fetch(self, place: k.Place, question: k.Fetch) -> tuple[k.Fetched, Sequence[Any]]:
        """Return the answer and the value's buffers."""
        peer = await self.connect(place)
        # Directions have to be followed even if nobody is waiting any more.
        outcome = await shielded(self._tasks.spawn(self._fetch(peer, question)))
        if isinstance(outcome, Goodbye):
            raise NotConnectedError(outcome.reason)
        return outcome

    async def _fetch(self, peer: Peer, question: k.Fetch) -> tuple[k.Fetched, Sequence[Any]] | Goodbye:
        number, answered = peer.expect(k.Fetched)
        peer.send(question, number=number)
        try:
            received = await answered
        except asyncio.CancelledError:
            return Goodbye("this process disconnected", deliberate=True)
        if isinstance(message := received.message, Goodbye):
            return message
        assert isinstance(message, k.Fetched)
        if message.directions is None:
            return message, received.buffers
        buffers = self._follower.take(message.directions)
        peer.send(k.Followed(message.directions.offer))
        return (message, buffers) if buffers else await self._fetch(peer, replace(question, may_follow=False))

    def close(self) -> None:
        self._tasks.cancel()
        self._follower.close()
        while self._peers:
            self._peers.popitem()[1].close()

    async def wait_closed(self) -> None:
        await self._tasks.close()

    async def _dial(self, place: k.Place) -> Peer | ClusterError:
        address = Address(place.host or self._master.host, place.port)
        try:
            sock, _ = await dial(address, self._credentials, Target(), _HANDSHAKE_SECONDS)
        except ClusterError as error:
            return error
        finally:
            del self._dialled[place]
        peer = self._peers[place] = Peer(
            sock,
            self._on_message,
            lambda goodbye: self._lose(place, goodbye),
            max_buffer_bytes=MAX_BUFFER_BYTES,
        )
        peer.connection.shares_memory()  # which offers it
        self._tasks.spawn(self._watch(place, peer))
        return peer

    async def _watch(self, place: k.Place, peer: Peer) -> None:
        while not peer.goodbye:
            await asyncio.sleep(_CHECK_SECONDS)
            with contextlib.suppress(ClusterError):
                if (peer.expected or self.is_awaited(place)) and await self._has_gone(place.worker_id):
                    peer.abort("the master has given it up")

    def _lose(self, place: k.Place, goodbye: Goodbye) -> None:
        self._peers.pop(place, None)
        self._on_lost(place, goodbye.reason)
