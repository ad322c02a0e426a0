"""The files that take actors' output, kept within their limits from outside.

A job appends to its file and waits for nobody. The worker frees the file's head by punching a hole
in it, which leaves every offset as it was. Where the file system cannot do that, the newest part
moves to a second file and the first is emptied, which loses what is written in that instant.
"""

import asyncio
import contextlib
import os
import sys
from collections import OrderedDict
from pathlib import Path
from typing import BinaryIO

from asyncluster._runtime.sizes import parse_size
from asyncluster._runtime.tasks import off_loop
from asyncluster._wire.inquiries import start_of_line
from asyncluster._wire.messages import MAX_LIVES
from asyncluster._wire.observing import MAX_PIECE_BYTES, LogPiece

MAX_LOG_BYTES = "64MiB"
MAX_TOTAL_LOG_BYTES = "1GiB"
MAX_ENDED_LOGS = 10_000
LAST_LINES_BYTES = 2000
_SMALLEST_LIMIT = 64 << 10
_LOGS_PER_TURN = 16
_MAX_TURNS = 10
_BLOCK = 4096
_PUNCH_HOLE = 0x02 | 0x01  # FALLOC_FL_PUNCH_HOLE | FALLOC_FL_KEEP_SIZE


def check_limit(name: str, value: int | str) -> int:
    size = parse_size(name, value)
    if size < _SMALLEST_LIMIT:
        raise ValueError(f"{name} must be at least '64KiB', not {size} bytes")
    return size


class Log:
    """One actor's output. The bytes from ``start`` to ``end`` are kept, counted from the first it wrote."""

    def __init__(self, path: str) -> None:
        self.path = path
        self.live = True
        self.start = self.end = 0
        self.quiet_sweeps = 0
        self.echoed = 0  # how far its creator has seen it
        self.told = 0  # where it ended when the master was last given its last lines
        self.lives: dict[int, int] = {}  # the offset at which each begins, by epoch, oldest first
        self._base = 0  # the offset of the file's first byte
        self._older_path = path + ".1"  # holds what is kept from before that

    @property
    def size(self) -> int:
        return self.end - self.start

    def refresh(self) -> None:
        try:
            size = os.stat(self.path).st_size
        except OSError:
            size = 0
        if self._base + size < self.end:  # it was emptied, as by a shell's `> /dev/stdout`
            self.start = self._base = self.end
        if self.end != self._base + size:
            self.end, self.quiet_sweeps = self._base + size, 0

    def peek(self, offset: int, size: int) -> bytes:
        """Return a few bytes that were just written, and so need no disk."""
        path, position, size = self._locate(offset, size)
        try:
            with open(path, "rb", buffering=0) as file:
                return os.pread(file.fileno(), size, position)
        except OSError:
            return b""

    async def read(self, offset: int, size: int) -> LogPiece:
        from aiofiles.threadpool import wrap

        while True:
            self.refresh()
            offset, base, data = min(max(offset, self.start), self.end), self._base, b""
            path, position, length = self._locate(offset, min(size, MAX_PIECE_BYTES))
            live, end = self.live, self.end
            if length > 0:
                # Opened here, since `aiofiles.open` loses the file if a reader vanishes meanwhile.
                with contextlib.suppress(FileNotFoundError), open(path, "rb") as file:
                    file.seek(position)
                    data = await wrap(file, loop=asyncio.get_running_loop()).read(length)
            if offset >= self.start and base == self._base:  # else it was trimmed meanwhile
                return LogPiece(True, live, self.start, end, offset, data)

    def begin_life(self, epoch: int) -> None:
        self.refresh()
        self.live, self.lives[epoch], self.told = True, self.end, self.end
        if len(self.lives) > 2 * MAX_LIVES:  # the master does not hear of those that fail to start
            del self.lives[next(iter(self.lives))]

    async def read_life(self, epoch: int, offset: int, size: int, *, with_earlier: bool = False) -> LogPiece:
        """Read as if the log were only what that incarnation wrote."""
        if epoch not in self.lives:
            return LogPiece(known=False)
        begin = 0 if with_earlier else self.lives[epoch]
        piece = await self.read(begin + offset, size)
        later = [at for each, at in self.lives.items() if each > epoch]
        end = min([piece.end, *later])
        start, offset = (min(max(at, begin), end) for at in (piece.start, piece.offset))
        data = piece.data[: end - offset]
        return LogPiece(True, piece.live and not later, start - begin, end - begin, offset - begin, data)

    def last_lines(self) -> tuple[int, bytes]:
        """Return how much the latest life has written, and the end of that."""
        begin = next(reversed(self.lives.values()))
        offset = max(begin, self.start, self.end - LAST_LINES_BYTES)
        data = self.peek(offset, LAST_LINES_BYTES)
        cut = start_of_line(data[:-1]) if offset > begin else 0
        return offset + len(data) - begin, data[cut:]

    def _locate(self, offset: int, size: int) -> tuple[str, int, int]:
        if offset >= self._base:
            return self.path, offset - self._base, min(size, self.end - offset)
        return self._older_path, offset - self.start, min(size, self._base - offset)

    async def trim(self, keep: int) -> None:
        """Drop all but the last ``keep`` bytes, or a little more so that a whole line comes first."""
        cut = self.end - keep
        if cut <= self.start:
            return
        cut += start_of_line(self.peek(cut, min(keep // 2, _BLOCK)))
        with contextlib.suppress(OSError), open(self.path, "r+b", buffering=0) as file:
            if self._base > self.start:
                await self._rotate(file, max(cut, self._base))
                return
            self.start = cut  # first, so that no reader takes the hole for output
            if not await off_loop(lambda: punch_hole(self.path, cut - self._base)):
                await self._rotate(file, cut)

    async def _rotate(self, file: BinaryIO, cut: int) -> None:
        draft, base = self.path + ".new", self._base
        position, stop = cut - base, self.end - base
        try:
            await off_loop(lambda: _copy(self.path, draft, position, stop), to_the_end=True)
            # The rest is one step of the loop, so that readers find either the old state or the new.
            with open(draft, "ab", buffering=0) as older:
                file.seek(stop)
                stop += older.write(file.read(MAX_PIECE_BYTES))
                is_whole = os.fstat(file.fileno()).st_size == stop
                file.truncate(0)
            os.replace(draft, self._older_path)
        except asyncio.CancelledError:
            _remove(draft)
            raise
        except OSError:  # a full disk has no room for the copy, and needs the space all the more
            file.truncate(0)
            _remove(draft, self._older_path)
            position, is_whole = stop, False
        # Readers are told of a loss by a gap in the offsets, if they had come this far.
        shift = max(0, self.end - base - stop) + (not is_whole)
        self.start, self._base = base + position + shift, base + stop + shift
        self.end = self._base

    def remove(self) -> None:
        self.start = self._base = self.end
        _remove(self.path, self._older_path)


class Logs:
    """A worker's logs. Past ``max_total``, those of ended actors go first, and the oldest of them first."""

    def __init__(self, folder: Path, max_each: int, max_total: int) -> None:
        self.live: dict[str, Log] = {}
        self._ended: OrderedDict[str, Log] = OrderedDict()
        self._untrimmed: list[Log] = []  # ended since the last `enforce`
        self._folder = folder
        self._max_each = min(max_each, max_total)
        self._max_total = max_total
        self._sweeps = 0
        self.size = 0

    def get(self, job_id: str) -> Log | None:
        return self.live.get(job_id) or self._ended.get(job_id)

    def open(self, job_id: str, epoch: int) -> Log:
        """An actor that comes back goes on with the log that it had."""
        log = self._ended.get(job_id)
        if not (log and log.end and os.path.exists(log.path)):
            silent_lives = log.lives if log and not log.end else {}
            log = Log(self._unused_path(job_id))
            log.lives = silent_lives
        self._folder.mkdir(parents=True, exist_ok=True)
        os.close(os.open(log.path, os.O_WRONLY | os.O_CREAT, 0o600))  # the job would fail at this, too late
        self._ended.pop(job_id, None)
        self.live[job_id] = log
        log.begin_life(epoch)
        return log

    def _unused_path(self, job_id: str) -> str:
        """Workers may share a folder, and each cuts and deletes the files that it has begun."""
        path, number = self._folder / f"{job_id}.log", 1
        while os.path.exists(path):
            number += 1
            path = self._folder / f"{job_id}-{number}.log"
        return str(path)

    def close(self, job_id: str) -> None:
        log = self._ended[job_id] = self.live.pop(job_id)
        log.refresh()
        log.live = False
        self._untrimmed.append(log)
        if not log.end:
            log.remove()

    async def read(self, job_id: str, offset: int, size: int) -> LogPiece:
        log = self.get(job_id)
        return await log.read(offset, size) if log else LogPiece(known=False)

    def sweep(self) -> list[str]:
        """Look for new output, and return in whose logs. Where there are many, quiet ones take turns."""
        turns = min(_MAX_TURNS, 1 + len(self.live) // _LOGS_PER_TURN)
        self._sweeps += 1
        visited = []
        for index, (job_id, log) in enumerate(self.live.items(), self._sweeps):
            log.quiet_sweeps += 1
            if log.quiet_sweeps < _MAX_TURNS or index % turns == 0:
                log.refresh()
                visited.append(job_id)
        return visited

    async def enforce(self) -> None:
        """Bring the logs within their limits, going by their latest `Log.refresh`."""
        ended = list(self._untrimmed)
        live = [log for log in self.live.values() if log.size]
        if not ended and all(log.quiet_sweeps >= _MAX_TURNS for log in live):
            return
        share = _fair_share([log.size for log in live], self._max_total)
        for log in live + ended:
            if log.size > (limit := min(self._max_each, share) if log.live else self._max_each):
                await log.trim(limit * 3 // 4)
        del self._untrimmed[: len(ended)]  # only now, in case this round is cut short
        self.size = sum(log.size for log in (*self.live.values(), *self._ended.values()))
        while self._ended and (self.size > self._max_total or len(self._ended) > MAX_ENDED_LOGS):
            log = self._ended.popitem(last=False)[1]
            self.size -= log.size
            if log.end:  # else its file has gone, and the name may be another worker's by now
                log.remove()


def _fair_share(sizes: list[int], total: int) -> int:
    """Return the limit that brings ``sizes`` within ``total`` by cutting only the largest."""
    left = total
    for index, size in enumerate(sorted(sizes)):
        if size * (len(sizes) - index) > left:
            return max(_BLOCK, left // (len(sizes) - index))
        left -= size
    return total


def punch_hole(path: str, length: int) -> bool:
    """Free the first ``length`` bytes of a file, and return whether its file system could."""
    if sys.platform != "linux":
        return False
    import ctypes

    library = ctypes.CDLL(None)
    fallocate = getattr(library, "fallocate64", None) or library.fallocate
    with open(path, "r+b", buffering=0) as file:
        return not fallocate(file.fileno(), _PUNCH_HOLE, ctypes.c_int64(0), ctypes.c_int64(length))


def _copy(source: str, target: str, position: int, stop: int) -> None:
    with (
        open(source, "rb", buffering=0) as old,
        open(target, "wb", opener=lambda path, flags: os.open(path, flags, 0o600)) as new,
    ):
        old.seek(position)
        while data := old.read(min(MAX_PIECE_BYTES, stop - old.tell())):
            new.write(data)


def _remove(*paths: str) -> None:
    for path in paths:
        with contextlib.suppress(OSError):
            os.remove(path)
