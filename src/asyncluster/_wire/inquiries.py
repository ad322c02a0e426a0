"""Asking a cluster about its actors without joining it, as the monitor and the commands do."""

import contextlib
import socket
from collections.abc import AsyncIterator, Mapping
from dataclasses import dataclass
from typing import Protocol, TypeVar

from asyncluster._runtime.tasks import patiently
from asyncluster._wire import dialling
from asyncluster._wire import messages as m
from asyncluster._wire import observing as o
from asyncluster._wire.addresses import Address, parse_address
from asyncluster._wire.peer import Peer, ask_master_once
from asyncluster._wire.tokens import Credentials
from asyncluster.errors import ClusterError, NotConnectedError
from asyncluster.status import ActorInfo, ClusterStatus

A = TypeVar("A", bound=m.Answer)

ANSWER_SECONDS = 10.0
_FIRST_TAIL_BYTES = 64 << 10


class ReadLog(Protocol):
    """Reads one actor's log, wherever it lies."""

    async def __call__(self, offset: int, size: int) -> o.LogPiece: ...


def start_of_line(data: bytes) -> int:
    """Return where the first whole line begins, or else the first update of a progress bar, or else 0."""
    return data.find(b"\n") + 1 or data.find(b"\r") + 1


async def find_tail(read: ReadLog, lines: int, max_bytes: int) -> tuple[int, int]:
    """Return the offsets between which the last ``lines`` lie, looking no further back than ``max_bytes``."""
    state = await read(0, 0)
    end = position = state.end
    floor, step = max(state.start, end - max_bytes), _FIRST_TAIL_BYTES
    while lines and position > floor:
        offset = max(floor, position - step)
        data = b"".join([part async for part in read_range(read, offset, position)])
        if len(data) < position - offset:  # its head was dropped meanwhile
            offset = floor = position - len(data)
        cursor = len(data) - (position == end)  # the final newline begins no line
        if (found := data.count(b"\n", 0, cursor)) >= lines:
            return offset + len(data[:cursor].rsplit(b"\n", lines)[0]) + 1, end
        lines, position, step = lines - found, offset, min(2 * step, o.MAX_PIECE_BYTES)
    return position, end


async def read_range(read: ReadLog, offset: int, end: int) -> AsyncIterator[bytes]:
    """Yield what is still kept between two offsets."""
    while offset < end and (piece := await read(offset, end - offset)).data and piece.offset < end:
        yield piece.data[: end - piece.offset]
        offset = piece.offset + len(piece.data)


@dataclass(frozen=True)
class Inquirer:
    """Each question gets a connection of its own, so a master that has come back is simply there again."""

    master: Address
    credentials: Credentials

    async def status(self) -> ClusterStatus:
        return (await ask_master_once(self.master, self.credentials, m.StatusQuery(), m.StatusReport)).status

    async def overview(self, search: str = "", state: str = "") -> bytes:
        return (await self._ask(o.OverviewQuery(search, state), o.Overview)).json

    async def summary(self, job_id: str) -> bytes:
        return (await self._ask(o.SummaryQuery(job_id), o.Overview)).json

    async def client_summary(self, client_id: str) -> bytes:
        return (await self._ask(o.ClientSummaryQuery(client_id), o.Overview)).json

    async def history(self, job_id: str) -> o.History:
        return await self._ask(o.HistoryQuery(job_id), o.History)

    async def jobs(self, *, client_id: str | None = None, job: str | None = None) -> o.Jobs:
        return await self._ask(o.JobsQuery(client_id, job), o.Jobs)

    async def dial_worker_of(self, actor: ActorInfo, jobs: o.Jobs) -> socket.socket:
        """Connect to the worker of ``actor``, which is one of ``jobs``."""
        return await self.dial_worker(actor.worker, jobs.addresses)

    async def dial_worker(self, worker_id: str | None, addresses: Mapping[str, str]) -> socket.socket:
        if worker_id is None or worker_id not in addresses:
            raise NotConnectedError(f"its worker, {worker_id}, has left the cluster")
        text = addresses[worker_id]
        address = parse_address(text)
        if text.startswith(":"):
            address = address._replace(host=self.master.host)
        target = dialling.Target(opening=f"cannot reach the worker {worker_id} at {{}}: ")
        return (await dialling.dial(address, self.credentials, target, ANSWER_SECONDS))[0]

    @contextlib.asynccontextmanager
    async def at_worker_of(self, actor: ActorInfo, jobs: o.Jobs) -> AsyncIterator["ActorQueries"]:
        with contextlib.closing(Peer(await self.dial_worker_of(actor, jobs))) as worker:
            yield ActorQueries(actor, worker)

    async def _ask(self, question: m.Message, kind: type[A]) -> A:
        try:
            return await patiently(
                ANSWER_SECONDS, ask_master_once(self.master, self.credentials, question, kind)
            )
        except TimeoutError:
            raise NotConnectedError(f"the master at {self.master} does not answer") from None


@dataclass(frozen=True)
class ActorQueries:
    """A connection to the worker of one actor."""

    actor: ActorInfo
    worker: Peer

    async def stack(self) -> str | None:
        return (await self._ask(o.StackQuery(self.actor.job_id), o.Stack)).text

    async def _ask(self, question: m.Message, kind: type[A]) -> A:
        return await _ask_worker(self.worker, self.actor.worker, question, kind)


class WorkerConnections:
    """Dials each worker once. One that has failed is not waited for again, until `forget_failures`."""

    def __init__(self, inquirer: Inquirer) -> None:
        self._inquirer = inquirer
        self._peers: dict[str, Peer] = {}
        self._failures: dict[str, str] = {}

    async def ask(
        self, worker_id: str, addresses: Mapping[str, str], question: m.Message, kind: type[A]
    ) -> A:
        if worker_id in self._failures:
            raise NotConnectedError(self._failures[worker_id])
        try:
            if worker_id not in self._peers:
                self._peers[worker_id] = Peer(await self._inquirer.dial_worker(worker_id, addresses))
            return await _ask_worker(self._peers[worker_id], worker_id, question, kind)
        except ClusterError as error:
            self._failures[worker_id] = str(error)
            if peer := self._peers.pop(worker_id, None):
                peer.close()
            raise NotConnectedError(str(error)) from None

    def forget_failures(self) -> None:
        self._failures.clear()

    def close(self) -> None:
        for peer in self._peers.values():
            peer.close()


async def _ask_worker(worker: Peer, worker_id: str | None, question: m.Message, kind: type[A]) -> A:
    try:
        return await patiently(ANSWER_SECONDS, worker.ask(question, kind))
    except (NotConnectedError, TimeoutError) as error:
        raise NotConnectedError(f"lost the worker {worker_id}: {str(error) or 'no answer came'}") from None
