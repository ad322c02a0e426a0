"""A gang's members among themselves: each has a connection to the leader, rank 0.

It is served on the I/O thread, which runs while the main thread is inside a collective.
"""

import asyncio
import concurrent.futures
import contextlib
import itertools
import os
import random
import re
import socket
import time
from collections.abc import Awaitable, Callable
from typing import TypeVar, cast

from asyncluster._runtime import io_thread
from asyncluster._runtime.tasks import Tasks
from asyncluster._serialization.values import describe
from asyncluster._wire import dialling, handshake
from asyncluster._wire import ganging as g
from asyncluster._wire import messages as m
from asyncluster._wire.addresses import Address, is_loopback, parse_address
from asyncluster._wire.causes import Cause, Code, because
from asyncluster._wire.peer import Peer, Received
from asyncluster.errors import ClusterError, NotConnectedError

A = TypeVar("A", bound=m.Answer)
Listener = Callable[[int, m.Message], Awaitable[m.Answer] | None]  # is told the sender's rank

UNREACHABLE_SECONDS = 30.0
LOSS_SECONDS = 3.0  # for the master to end this member, with the true cause, after another has gone
_AFTER_CAUSE_SECONDS = 0.5  # a member that has closed its connections on its way out of a call is heard first
_BROKEN = re.compile("connection (closed|reset)|broken pipe|remote process exit", re.IGNORECASE)
_PORTS = range(20_000, 32_768)  # below those that the kernel gives to outgoing connections


class Circle:
    """``give_up`` has this process killed. After ``is_failing``, it counts as dead to the others."""

    def __init__(self, assignment: m.Assignment, give_up: Callable[[Cause], object]) -> None:
        start = assignment.start
        assert start.request.ref.gang and start.seat
        self._terms, self._seat, self._assignment = start.request.ref.gang, start.seat, assignment
        self.rank, self.size = self._terms.rank, self._terms.size
        self.route = handshake.route_of(self._terms.meeting_id(start.incarnation.epoch))
        self.met: concurrent.futures.Future[dict[str, str]] = (
            concurrent.futures.Future()
        )  # torchrun's variables
        self.tasks = Tasks()
        self.give_up = give_up
        self._peers: dict[int, Peer] = {}
        self.is_failing = self._has_left = False
        self._listeners: dict[type[m.Message], Listener] = {}

    # Meeting

    def begin(self) -> None:
        io_thread.call_soon(lambda: self.tasks.spawn(self._dial()) if self.rank else self._open_if_complete())

    def admit(self, sock: socket.socket) -> None:
        """For any thread of the leader."""
        io_thread.call_soon(self._serve, sock, None)

    async def _dial(self) -> None:
        assignment, seat = self._assignment, self._seat
        address = Address(seat.leader_host or parse_address(assignment.master).host, seat.leader_port)
        answered_at = time.monotonic()
        for attempt in itertools.count(1):
            try:
                sock, _ = await dialling.dial(
                    address, assignment.credentials, dialling.Target(self.route), None
                )
                break
            except dialling.Refused:  # its worker has yet to start it
                answered_at = time.monotonic()
            except ClusterError as error:
                if time.monotonic() - answered_at > UNREACHABLE_SECONDS:
                    hint = "Workers must reach each other; check the network, --host and --advertise"
                    self.give_up(because(Code.CUT_OFF_FROM_GANG, 0, f"{error}. {hint}"))
                    return
            await asyncio.sleep(min(0.002 * attempt, 0.2))
        self._serve(sock, 0).send(g.Rank(self.rank))

    def _serve(self, sock: socket.socket, rank: int | None) -> Peer:
        def receive(received: Received) -> None:
            nonlocal rank
            if rank is not None:
                self._receive(rank, received)
            elif isinstance(received.message, g.Rank):
                self._peers[rank := received.message.rank] = received.peer
                self._open_if_complete()

        peer = Peer(sock, receive, lambda goodbye: None if rank is None else self._lose(rank, goodbye))
        if rank is not None:
            self._peers[rank] = peer
        return peer

    def _open_if_complete(self) -> None:
        if len(self._peers) == self.size - 1:
            hosts = sorted(map(_own_host, self._peers.values()), key=is_loopback)
            self.tell_all(g.Met(hosts[0] if hosts else "127.0.0.1", _free_port()))

    def _variables(self, met: g.Met) -> dict[str, str]:
        own, leader = met.host, met.host
        if self.rank and not is_loopback(host := _own_host(self._peers[0])):
            own, leader = host, self._peers[0].connection.socket.getpeername()[0]
        seat = self._seat
        variables = {
            "RANK": self.rank,
            "WORLD_SIZE": self.size,
            "LOCAL_RANK": seat.local_rank,
            "LOCAL_WORLD_SIZE": seat.local_size,
            "GROUP_RANK": seat.machine_rank,
            "MASTER_ADDR": leader,
            "MASTER_PORT": met.port,
            # Left to itself, Gloo goes by the host's name, which often resolves to loopback.
            "GLOO_SOCKET_IFNAME": os.environ.get("GLOO_SOCKET_IFNAME") or _interface_with(own),
        }
        return {name: str(value) for name, value in variables.items() if value is not None}

    # Talking

    def listen(self, listener: Listener, *kinds: type[m.Message]) -> None:
        self._listeners.update(dict.fromkeys(kinds, listener))

    def tell(self, rank: int, message: m.Message) -> None:
        if rank == self.rank:
            io_thread.call_soon(self._act, rank, message)
        else:
            self._peers[rank].send(message)

    def tell_all(self, message: m.Message) -> None:
        for rank in range(self.size):
            self.tell(rank, message)

    async def ask(self, rank: int, question: m.Message, kind: type[A]) -> A | None:
        """None if that member has left. If it has been lost, this process is about to be killed."""
        if rank == self.rank:
            answering = self._act(rank, question)
            assert answering
            return cast(A, await answering)
        try:
            return await self._peers[rank].ask(question, kind)
        except NotConnectedError:
            if not (self._has_left or ((goodbye := self._peers[rank].goodbye) and goodbye.deliberate)):
                await asyncio.Future()
            return None

    def _receive(self, rank: int, received: Received) -> None:
        async def reply(answering: Awaitable[m.Answer]) -> None:
            received.answer(await answering)

        if answering := self._act(rank, received.message):
            self.tasks.spawn(reply(answering))

    def _act(self, rank: int, message: m.Message) -> Awaitable[m.Answer] | None:
        if isinstance(message, g.RollCall):
            return self._call_roll()
        if isinstance(message, g.Met):
            self.met.set_result(self._variables(message))
            return None
        return self._listeners[type(message)](rank, message)

    async def _call_roll(self) -> g.Present:
        await asyncio.gather(*(self.ask(rank, g.RollCall(), g.Present) for rank in self._peers if rank))
        if self.is_failing:
            await asyncio.Future()
        return g.Present()

    def wait_until_whole(self, error: BaseException) -> None:
        """Before a failure is told. If it only comes of another member's death, this never returns."""
        if isinstance(error, ConnectionError | EOFError) or _BROKEN.search(describe(error)):
            time.sleep(_AFTER_CAUSE_SECONDS)
        if self.met.done() and not self._has_left:
            with contextlib.suppress(ClusterError):
                io_thread.block(self.ask(0, g.RollCall(), g.Present))

    # Parting

    def leave(self) -> None:
        """For any thread: what happens to the others is no longer this one's business, nor the reverse."""
        self._has_left = True
        for peer in list(self._peers.values()):
            peer.send(m.Goodbye("it has ended", deliberate=True))

    def _lose(self, rank: int, goodbye: m.Goodbye) -> None:
        def give_up() -> None:
            if not self._has_left:
                self.give_up(because(Code.CUT_OFF_FROM_GANG, rank, goodbye.reason))

        if goodbye.deliberate:
            self._act(rank, goodbye)
        else:
            io_thread.loop().call_later(LOSS_SECONDS, give_up)


def _own_host(peer: Peer) -> str:
    host: str = peer.connection.socket.getsockname()[0]
    return host.removeprefix("::ffff:")


def _interface_with(host: str) -> str | None:
    import psutil

    for name, addresses in psutil.net_if_addrs().items():
        if any(address.address.partition("%")[0] == host for address in addresses):
            return name
    return None


def _free_port() -> int:
    while True:
        with socket.socket() as probe, contextlib.suppress(OSError):
            probe.bind(("", port := random.SystemRandom().choice(_PORTS)))
            return port
