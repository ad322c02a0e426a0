"""Reading an actor's log through all of its lives, from whichever workers they were on."""

import asyncio
import contextlib
import functools
from collections.abc import AsyncIterator
from dataclasses import dataclass
from typing import Literal

from asyncluster._wire import observing as o
from asyncluster._wire.inquiries import Inquirer, WorkerConnections, find_tail, read_range, start_of_line
from asyncluster._wire.messages import Life
from asyncluster.errors import NotConnectedError

_PIECE_BYTES = 128 << 10
_LINE_BYTES = 4096
_WORKER_POLL_SECONDS = 0.1
_MASTER_POLL_SECONDS = 0.25


@dataclass(frozen=True)
class Note:
    """Stands among the output: where a life begins or ends, where some is lost, or where some is skipped."""

    text: str
    kind: Literal["boundary", "loss", "skip"] = "loss"

    def __str__(self) -> str:
        return f"--- {self.text}" if self.kind == "boundary" else self.text


@dataclass
class _Place:
    """How far a reader has come, in the life with this epoch."""

    epoch: int = 0
    offset: int = 0
    has_begun: bool = False
    has_ended: bool = False
    is_loss_told: bool = False


class LogReader:
    """Starts at the beginning. Where a worker cannot give a life's output, the master's lines stand in.

    With ``is_copy``, a worker that fails partway is an error, so that a part is not taken for the whole.
    """

    def __init__(self, inquirer: Inquirer, history: o.History, *, is_copy: bool = False) -> None:
        self.history = history
        self.is_live = False  # the latest life was running, when its log was last read
        self.trouble = ""  # why the worker could not give what was last asked for
        self._inquirer = inquirer
        self._is_copy = is_copy
        self._workers = WorkerConnections(inquirer)
        self._place = _Place()
        self._is_history_fresh = True

    def close(self) -> None:
        self._workers.close()

    @property
    def is_over(self) -> bool:
        """Whether no more can come after the latest `news`."""
        return bool(self.history.actor and self.history.actor.state == "dead")

    async def pause(self) -> None:
        """Wait until it is worth asking for `news` again."""
        await asyncio.sleep(_WORKER_POLL_SECONDS if self.is_live else _MASTER_POLL_SECONDS)

    async def go_to_last_lines(self, lines: int) -> None:
        for life in reversed(self.history.lives):
            read = functools.partial(self._read, life)
            state = await read(0, 0)
            start, end = await find_tail(read, lines, state.end)
            self._go_to(life, start if start > state.start or not lines else 0)
            last = b"\n"
            async for last in read_range(read, start, end):
                lines -= last.count(b"\n")
            lines -= not last.endswith(b"\n")
            if lines <= 0:
                return

    async def go_to_last_bytes(self, size: int) -> bool:
        """Return whether that leaves out something that is kept."""
        self._place = _Place()
        for life in reversed(self.history.lives):
            state = await self._read(life, 0, 0)
            if state.end - state.start > size:
                self._go_to(life, await self._next_line(life, state.end - size))
                return True
            size -= state.end - state.start
        return False

    async def _next_line(self, life: Life, offset: int) -> int:
        piece = await self._read(life, offset, _LINE_BYTES)
        return piece.offset + start_of_line(piece.data)

    def _go_to(self, life: Life, offset: int) -> None:
        self._place = _Place(life.epoch, offset, has_begun=offset > 0)

    async def news(self, *, max_bytes: int | None = None) -> AsyncIterator[bytes | Note]:
        """Yield what has come since the last time. Of each life, only the last ``max_bytes`` if given."""
        if not (self._is_history_fresh or self.is_live):
            self.history = await self._inquirer.history(self.history.job_id)
            self._workers.forget_failures()
        self._is_history_fresh = False
        lives = self.history.lives
        for life in lives:
            if life.epoch > self._place.epoch:
                self._place = _Place(life.epoch)
            place = self._place
            if life.epoch < place.epoch or place.has_ended:
                continue
            if not place.has_begun:
                place.has_begun = True
                for note in _beginning(life, is_first=life is lives[0]):
                    yield note
            async for part in self._output(life, place, max_bytes):
                yield part
            if life.cause or life is not lives[-1]:
                place.has_ended, self.is_live = True, False
                if self.history.actor and self.history.actor.restarts:
                    where = f" on {life.worker_id}" if life.worker_id else ""
                    yield Note(f"Life {life.number}{where} {life.cause or 'ended'}", "boundary")

    async def _output(self, life: Life, place: _Place, max_bytes: int | None) -> AsyncIterator[bytes | Note]:
        state = await self._read(life, 0, 0)
        self.is_live, is_from_worker = state.live, not self.trouble
        if self.trouble and not (place.offset or state.end or place.is_loss_told):
            place.is_loss_told = True
            yield Note(f"{self.trouble}, and the master holds no lines of it.")
        if max_bytes is not None and state.end - place.offset > max_bytes:
            skipped = await self._next_line(life, state.end - max_bytes) - place.offset
            place.offset += skipped
            yield Note(f"{skipped:,} bytes came too fast to be shown.", "skip")
        while place.offset < state.end:
            piece = await self._read(life, place.offset, min(_PIECE_BYTES, state.end - place.offset))
            if self.trouble and is_from_worker and self._is_copy:
                raise NotConnectedError(self.trouble)
            missed = piece.offset - place.offset
            if self.trouble and piece.data and (missed or not place.offset):
                yield Note(f"{self.trouble}. These are the last lines that the master holds:")
            elif missed > 0 and place.offset:
                yield Note(f"{missed:,} bytes were dropped before they could be read; see --max-log-bytes.")
            elif missed > 0:
                yield Note(f"The first {missed:,} bytes were dropped; see --max-log-bytes.")
            place.offset = max(place.offset, piece.offset + len(piece.data))
            if not piece.data:
                return
            yield piece.data

    async def _read(self, life: Life, offset: int, size: int) -> o.LogPiece:
        self.trouble = ""
        if life.worker_id:
            question = o.LogQuery(self.history.job_id, offset, size, life.epoch, life.has_earlier)
            try:
                piece = await self._workers.ask(life.worker_id, self.history.addresses, question, o.LogPiece)
            except NotConnectedError as error:
                self.trouble = f"This log cannot be read: {error}"
            else:
                if piece.known:
                    return piece
                self.trouble = "Its worker no longer keeps this log (see --max-total-log-bytes)"
        start = life.log_size - len(life.last_lines)
        offset = max(start, min(offset, life.log_size))
        return o.LogPiece(True, False, start, life.log_size, offset, life.last_lines[offset - start :][:size])


def _beginning(life: Life, *, is_first: bool) -> list[Note]:
    if life.number == 1 or not life.worker_id:
        return []
    if life.has_earlier:
        text = f"Lives 1 to {life.number} are not told apart. This is what {life.worker_id} has of them"
        return [Note(text, "boundary")]
    began = Note(f"Life {life.number} began on {life.worker_id}, as pid {life.pid}", "boundary")
    return [Note("Its earlier lives are not known to this master.")] * is_first + [began]


def open_log(
    inquirer: Inquirer, history: o.History, *, is_copy: bool = False
) -> contextlib.closing[LogReader]:
    return contextlib.closing(LogReader(inquirer, history, is_copy=is_copy))
