"""Bytes to blocks and back, in batches: hashed and compressed on all cores, in bounded memory."""

import asyncio
import itertools
from collections import deque
from collections.abc import AsyncGenerator, Awaitable, Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple, TypeVar

from asyncluster.errors import CorruptObjectError
from asyncluster.store import codec, threads
from asyncluster.store.backend import BATCH_BLOCKS, BATCH_BYTES, Session
from asyncluster.store.records import BLOCK_BYTES, Block, Checkpoint, Record, digest_of, pack_table

T = TypeVar("T")

# So little content goes with its commit: asking whether it is needed would cost more than sending it.
MAX_EAGER_BYTES = 16 << 10

Progress = Callable[[int], object]  # told of each batch's bytes once they have been dealt with
Reader = Callable[[], Sequence[Any]]  # gives the contents of a batch of blocks, in memory nobody changes
Earlier = Sequence[bytes | None]

upload_ids = itertools.count(1)


class Terms(NamedTuple):
    """How an object is added: its reference, and the object that it may be a difference from."""

    name: str | None
    checkpoint: Checkpoint | None = None
    base: str | None = None  # by default, the name's newest version


class Damaged(CorruptObjectError):
    """`SHA1Store` finds out whether this is damage or a deletion, and whom it touches."""

    def __init__(self, digest: bytes) -> None:
        super().__init__("a block is missing or damaged")
        self.digest = digest


def cut(size: int) -> Iterator[tuple[int, int]]:
    """Yield the offset and size of each block of a buffer."""
    return ((start, min(BLOCK_BYTES, size - start)) for start in range(0, size, BLOCK_BYTES))


def batched(items: Iterable[T], size_of: Callable[[T], int], whole: int) -> Iterator[list[T]]:
    """Large batches cost less, and small ones spread a small ``whole`` over the cores."""
    limit = min(max(whole // (4 * threads.CORES), BLOCK_BYTES), BATCH_BYTES)
    batch: list[T] = []
    total = 0
    for item in items:
        batch.append(item)
        total += size_of(item)
        if total >= limit or len(batch) == BATCH_BLOCKS:
            yield batch
            batch, total = [], 0
    if batch:
        yield batch


class Upload:
    """One pass over an object's content: `feed` it the batches in order, then take the `table`.

    ``earlier`` is empty, or has for each block the digest of one that it may be a difference from.
    """

    def __init__(
        self, session: Session, upload: int | None, compress: bool, progress: Progress, earlier: Earlier
    ) -> None:
        self.window = threads.Window()
        self.eager: list[Block] = []
        self._session, self._upload, self._compress, self._progress = session, upload, compress, progress
        self._earlier, self._count = earlier, 0
        self._rows: list[list[tuple[bytes, int]]] = []
        self._seen: set[bytes] = set()

    async def feed(self, read: Reader, count: int) -> None:
        rows: list[tuple[bytes, int]] = []
        self._rows.append(rows)
        self._count += count
        if self._upload is None:
            contents, digests = _hash(read)
            self.eager += self._encode(self._fresh(contents, digests, rows))
            self._progress(sum(map(len, contents)))
        else:
            await self.window.start(self._send, read, rows, self._earlier[self._count - count : self._count])

    async def table(self) -> bytes:
        """Wait until every batch has been sent."""
        await self.window.drain()
        rows = itertools.chain.from_iterable(self._rows)
        return pack_table(rows) if len(self._rows) < 100 else await threads.cpu.run(pack_table, rows)

    async def _send(self, read: Reader, rows: list[tuple[bytes, int]], earlier: Earlier) -> None:
        fresh = self._fresh(*await threads.cpu.run(_hash, read), rows)
        if fresh and (lacking := (await self._session.call("lacking", self._upload, list(fresh))).result):
            fresh = {digest: fresh[digest] for digest in lacking}
            by_digest = {digest: each for (digest, _), each in zip(rows, earlier, strict=False)}
            earlier = [by_digest.get(digest) for digest in fresh]
            # The back end makes the differences, since it has their bases.
            is_raw = not self._compress or (any(earlier) and self._session.is_local)
            blocks = codec.encode(fresh, False) if is_raw else await threads.cpu.run(self._encode, fresh)
            fresh.clear()
            if any(earlier):
                await self._session.call("put_changed", self._upload, earlier, blocks=blocks)
            else:
                await self._session.call("put", self._upload, blocks=blocks)
        self._progress(sum(size for _, size in rows))

    def _fresh(
        self, contents: Sequence[Any], digests: list[bytes], rows: list[tuple[bytes, int]]
    ) -> dict[bytes, Any]:
        rows += zip(digests, map(len, contents), strict=True)
        fresh = {d: content for d, content in zip(digests, contents, strict=True) if d not in self._seen}
        self._seen.update(fresh)
        return fresh

    def _encode(self, contents: dict[bytes, Any]) -> list[Block]:
        return codec.encode(contents, self._compress)


def _hash(read: Reader) -> tuple[Sequence[Any], list[bytes]]:
    contents = read()
    return contents, [digest_of(content) for content in contents]


async def upload(
    session: Session,
    size: int,
    produce: Callable[[Upload], Awaitable[Record]],
    terms: Terms,
    compress: bool,
    progress: Progress,
    earlier: Earlier = (),
) -> str:
    """Store the object that ``produce`` feeds to an upload, and return its SHA-1.

    Blocks that the store had are not pinned. If a delete takes one before the commit, the content
    is gone through again, and then only that block is lacking, and those that were differences.
    """
    number = next(upload_ids) if size > MAX_EAGER_BYTES else None
    try:
        if number:
            await session.call("begin", number)
        while True:
            attempt = Upload(session, number, compress, progress, earlier)
            async with attempt.window:
                record = await produce(attempt)
            if await commit(session, number, record, terms, attempt.eager):
                return record.sha1
            earlier = ()
    except GeneratorExit:
        raise  # its loop is gone, and nothing can be awaited
    except BaseException:
        if number:
            await session.abort(number)
        raise


async def commit(
    session: Session, number: int | None, record: Record, terms: Terms, blocks: Sequence[Block]
) -> bool:
    reply = await session.call("commit", number, record, terms.name, terms.checkpoint, blocks=blocks)
    return bool(reply.result)


class Download:
    """Reads one object. Every byte is checked against its block's digest before it is handed on."""

    def __init__(self, session: Session, record: Record, progress: Progress) -> None:
        self.record = record
        self._session, self._progress = session, progress
        self.rows = record.rows()
        self.starts = [0, *itertools.accumulate(size for _, size in self.rows)]
        self.size = self.starts[-1]

    def of(self, record: Record) -> "Download":
        return Download(self._session, record, self._progress)

    async def manifest(self) -> tuple[bytearray, int]:
        """Return the manifest, and the number of the first block after it."""
        if not self.record.fits_its_sha1():
            raise CorruptObjectError(
                f"the record of {self.record.sha1} is damaged; delete it and add it again"
            )
        blocks = self.span(0, self.record.head)
        await self.fill([(0, data := bytearray(self.record.head))])
        return data, blocks.stop

    async def fill(self, targets: Iterable[tuple[int, Any]]) -> None:
        """Fill each target with the whole blocks from the one whose number is given."""
        async with threads.Window() as window:
            for batch in batched(self._slots(targets), lambda slot: len(slot[1]), self.size):
                await window.start(self._fill_batch, batch)

    async def stream(self, numbers: Iterable[int]) -> AsyncGenerator[bytearray, None]:
        """Yield the content of those blocks in order, a batch at a time, while the next ones are read."""
        ahead: deque[asyncio.Task[bytearray]] = deque()
        try:
            for batch in batched(numbers, lambda number: self.rows[number][1], self.size):
                ahead.append(asyncio.create_task(self.read(batch)))
                if len(ahead) == threads.WINDOW:
                    yield await ahead.popleft()
            while ahead:
                yield await ahead.popleft()
        finally:
            for task in ahead:
                task.cancel()
            await asyncio.gather(*ahead, return_exceptions=True)

    async def read(self, batch: Sequence[int]) -> bytearray:
        content = bytearray(sum(self.rows[number][1] for number in batch))
        rest, slots = memoryview(content), []
        for digest, size in map(self.rows.__getitem__, batch):
            slots.append((digest, rest[:size]))
            rest = rest[size:]
        await self._fill_batch(slots)
        return content

    def span(self, first: int, size: int) -> range:
        """Return the numbers of the blocks that hold ``size`` bytes from block ``first`` on."""
        last = first
        while 0 <= last < len(self.rows) and self.starts[last] - self.starts[first] < size:
            last += 1
        if not 0 <= first <= len(self.rows) or self.starts[last] - self.starts[first] != size:
            raise CorruptObjectError(f"the manifest of {self.record.sha1} does not fit its blocks")
        return range(first, last)

    def _slots(self, targets: Iterable[tuple[int, Any]]) -> Iterator[tuple[bytes, memoryview]]:
        for first, target in targets:
            rest = memoryview(target)
            for digest, size in map(self.rows.__getitem__, self.span(first, len(rest))):
                yield digest, rest[:size]
                rest = rest[size:]

    async def _fill_batch(self, slots: list[tuple[bytes, memoryview]]) -> None:
        unfilled: dict[bytes, list[memoryview]] = {}
        for digest, target in slots:
            unfilled.setdefault(digest, []).append(target)
        if cached := await self._session.read_cached(list(unfilled)):
            await threads.cpu.run(_decode, cached, unfilled)
        if unfilled:
            await threads.cpu.run(
                _decode, (await self._session.call("fetch", list(unfilled))).blocks, unfilled
            )
        if unfilled:
            raise Damaged(next(iter(unfilled)))
        self._progress(sum(len(target) for _, target in slots))


def _decode(blocks: Iterable[Block], unfilled: dict[bytes, list[memoryview]]) -> None:
    for block in blocks:
        try:
            for target in unfilled.pop(block.digest, ()):
                codec.decode(block, target)
        except codec.DamagedBlock:
            raise Damaged(block.digest) from None
