"""Asking a cluster about its actors without joining it, as the monitor and the commands do."""

import contextlib
import socket
from collections.abc import AsyncIterator
from dataclasses import dataclass
from typing import Protocol, TypeVar

from asyncluster._runtime.tasks import patiently
from asyncluster._wire import dialling
from asyncluster._wire import messages as m
from asyncluster._wire import observing as o
from asyncluster._wire.addresses import Address, parse_address
from asyncluster._wire.peer import Peer, ask_master_once
from asyncluster._wire.tokens import Credentials
from asyncluster.errors import NotConnectedError
from asyncluster.status import ActorInfo, ClusterStatus

A = TypeVar("A", bound=m.Answer)

ANSWER_SECONDS = 10.0
_FIRST_TAIL_BYTES = 64 << 10


class ReadLog(Protocol):
    """Reads one actor's log, wherever it lies."""

    async def __call__(self, offset: int, size: int) -> o.LogPiece: ...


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

    async def overview(self, search: str = "") -> bytes:
        return (await self._ask(o.OverviewQuery(search), o.Overview)).json

    async def jobs(self, *, client_id: str | None = None, job: str | None = None) -> o.Jobs:
        return await self._ask(o.JobsQuery(client_id, job), o.Jobs)

    async def dial_worker_of(self, actor: ActorInfo, jobs: o.Jobs) -> socket.socket:
        """Connect to the worker of ``actor``, which is one of ``jobs``."""
        if actor.worker not in jobs.addresses:
            raise NotConnectedError(f"its worker, {actor.worker}, has left the cluster")
        text = jobs.addresses[actor.worker]
        address = parse_address(text)
        if text.startswith(":"):
            address = address._replace(host=self.master.host)
        target = dialling.Target(opening=f"cannot reach the worker {actor.worker} at {{}}: ")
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

    async def read(self, offset: int, size: int) -> o.LogPiece:
        return await self._ask(o.LogQuery(self.actor.job_id, offset, size), o.LogPiece)

    async def stack(self) -> str | None:
        return (await self._ask(o.StackQuery(self.actor.job_id), o.Stack)).text

    async def _ask(self, question: m.Message, kind: type[A]) -> A:
        try:
            return await patiently(ANSWER_SECONDS, self.worker.ask(question, kind))
        except (NotConnectedError, TimeoutError) as error:
            reason = str(error) or "no answer came"
            raise NotConnectedError(f"lost the worker {self.actor.worker}: {reason}") from None
