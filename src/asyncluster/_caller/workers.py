"""A caller's connections to workers, on the I/O thread.

A data connection cannot tell a busy job from a vanished host, since neither reads. So each worker
gets one connection that is always read, where the kernel's keep-alive can. It also carries what
must not wait for a job: cancellations, broadcasts, and the actors' output.
"""

import asyncio
import contextlib
from collections.abc import Callable, Mapping

from asyncluster._caller import echo
from asyncluster._caller.debugging import Terminal
from asyncluster._caller.membership import Membership
from asyncluster._runtime.tasks import Tasks, patiently
from asyncluster._wire import debugging, observing
from asyncluster._wire import messages as m
from asyncluster._wire.addresses import Address
from asyncluster._wire.dialling import Target, dial
from asyncluster._wire.inquiries import Inquirer
from asyncluster._wire.peer import Peer, Received
from asyncluster.errors import ClusterError

FLUSH_SECONDS = 2.0


class Workers:
    def __init__(
        self, membership: Membership, tasks: Tasks, on_lost: Callable[[Address, str], object]
    ) -> None:
        self._membership, self._tasks, self._on_lost = membership, tasks, on_lost
        self._dialled: dict[Address, asyncio.Task[Peer | None]] = {}
        self._terminal = Terminal(Inquirer(membership.address, membership.credentials))
        self._peers: dict[Address, Peer] = {}
        self._echoing: set[Address] = set()  # those that have been asked for output
        self._backlogs: Mapping[tuple[Address, str], int] = {}  # as they last heard them

    def watch(self, address: Address) -> None:
        if address not in self._dialled:
            self._dialled[address] = self._tasks.spawn(self._dial(address))

    def get(self, address: Address) -> Peer | None:
        """Return the connection if it has been made. For any thread."""
        return self._peers.get(address)

    def tell(self, address: Address, message: m.Message) -> None:
        if worker := self._peers.get(address):
            worker.send(message)
        elif dialling := self._dialled.get(address):
            dialling.add_done_callback(
                lambda _: self.tell(address, message) if address in self._peers else None
            )

    def follow(self, address: Address, job_id: str, label: str) -> None:
        """Hear of the output and the stops of an actor that this process has created."""
        self.watch(address)
        self.tell(address, debugging.WatchStops(job_id))
        # A child of an actor has the actor's log for its output, and nowhere to relay to.
        if self._membership.echo and (echo.relay or self._membership.is_script):
            self._echoing.add(address)
            self.tell(address, observing.Follow(job_id, label))

    async def flush_output(self) -> None:
        """Show what this process's actors have printed so far."""

        async def flush(dialling: asyncio.Task[Peer | None]) -> None:
            if worker := await asyncio.shield(dialling):
                await worker.ask(observing.Flush(), observing.Flushed)

        with contextlib.suppress(TimeoutError):
            flushes = [flush(task) for address, task in self._dialled.items() if address in self._echoing]
            await patiently(FLUSH_SECONDS, asyncio.gather(*flushes, return_exceptions=True))
            await patiently(FLUSH_SECONDS, echo.shown())

    async def running(self, address: Address, job_id: str) -> observing.Running | None:
        with contextlib.suppress(ClusterError, TimeoutError):
            if worker := self._peers.get(address):
                return await patiently(
                    FLUSH_SECONDS, worker.ask(observing.RunningQuery(job_id), observing.Running)
                )
        return None

    async def describe_running(self, address: Address, job_id: str) -> str:
        """Say what an actor is doing, in words that go on from "it"."""
        if (running := await self.running(address, job_id)) is None:
            return "does not say what it is running"
        if running.method:
            return f"has been running `{running.method}` for {running.seconds:.0f} s"
        return "is running no method, but a thread, an exit handler or unread replies may hold it up"

    def report_backlogs(self, backlogs: Mapping[tuple[Address, str], int]) -> None:
        """A busy job reads nothing, so only its callers know how many calls are waiting for it."""
        told, self._backlogs = self._backlogs, backlogs
        news: dict[Address, dict[str, int]] = {}
        for (address, job_id), _ in told.items() ^ backlogs.items():
            news.setdefault(address, {})[job_id] = backlogs.get((address, job_id), 0)
        for address, calls in news.items():
            self.tell(address, observing.Backlog(calls))

    def close(self) -> None:
        while self._peers:
            self._peers.popitem()[1].close()

    async def _dial(self, address: Address) -> Peer | None:
        try:
            sock, _ = await dial(address, self._membership.credentials, Target(), None)
        except ClusterError as error:
            self._lose(address, str(error))
            return None
        self._peers[address] = Peer(sock, self._hear, lambda goodbye: self._lose(address, goodbye.reason))
        return self._peers[address]

    def _hear(self, received: Received) -> None:
        match message := received.message:
            case observing.Output():
                if self._membership.echo:
                    echo.show(message, to_stderr=self._membership.echo == echo.STDERR)
            case debugging.Stop() if echo.relay:
                echo.relay(message)
            case debugging.Stop():
                self._tasks.spawn(self._terminal.serve(message, is_echoed=bool(self._membership.echo)))
            case _:
                raise received.unexpected()

    def _lose(self, address: Address, reason: str) -> None:
        self._dialled.pop(address, None)
        self._peers.pop(address, None)
        self._echoing.discard(address)
        self._on_lost(address, reason)
