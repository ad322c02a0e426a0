"""Values into the store and out of it."""

import functools
import itertools
from collections.abc import Sequence
from typing import Any

from asyncluster.errors import StoreError
from asyncluster.store import codec, differences, lineage, parts, threads, transfers
from asyncluster.store.backend import Session
from asyncluster.store.decoding import Manifest
from asyncluster.store.encoding import Encoder, TakesLong, spell
from asyncluster.store.records import BLOCK_BYTES, VALUE, Record
from asyncluster.store.sources import Source
from asyncluster.store.transfers import Download, Progress, Terms, Upload

CALL_SECONDS = 0.015  # the longest that a call looks at its value before it leaves that to a thread

Piece = tuple[Source, int, int]  # a block: its source, offset and size


class ValueToAdd:
    """Takes note of the value when the call is made, so that changes from then on can be seen."""

    def __init__(self, value: Any, *, snapshot: bool, allow_pickle: bool) -> None:
        self._value, self._allow_pickle = value, allow_pickle
        self._checksums: dict[Piece, int] = {}
        self._encoder: Encoder | None = None
        self._watched: list[Source] = []
        if snapshot:
            self._encoder = Encoder(value, allow_pickle=allow_pickle, copy=True)
            return
        try:
            self._encoder = Encoder(value, allow_pickle=allow_pickle, seconds=CALL_SECONDS)
        except TakesLong as unfinished:
            self._watched = unfinished.args[0]

    async def add(self, session: Session, terms: Terms, compress: bool, progress: Progress) -> str:
        encoder = self._encoder or await threads.cpu.run(self._encode)
        head, size = len(encoder.manifest), encoder.size
        sources = [Source.of_bytes(encoder.manifest), *encoder.sources]

        async def produce(upload: Upload) -> Record:
            pieces = ((source, *block) for source in sources for block in transfers.cut(source.size))
            for batch in transfers.batched(pieces, lambda piece: piece[2], size):
                await upload.feed(functools.partial(self._read, batch), len(batch))
            table = await upload.table()
            read = list(self._checksums)
            if size <= transfers.MAX_EAGER_BYTES:
                self._check(encoder.watched, read)
            else:
                async with threads.Window() as window:
                    for start in range(0, len(read), 32):
                        await window.start(self._check_on_thread, [], read[start : start + 32])
                await self._check_on_thread(encoder.watched, [])
            return Record.with_manifest(VALUE, head, table)

        def describe() -> list[differences.Piece]:
            sizes = [size for source in sources for _, size in transfers.cut(source.size)]
            return lineage.of_value(Manifest(encoder.manifest, 0), -(-head // BLOCK_BYTES), sizes)

        earlier = await lineage.find(session, terms, size if encoder.sources and compress else 0, describe)
        return await transfers.upload(session, size, produce, terms, compress, progress, earlier)

    def _encode(self) -> Encoder:
        encoder = Encoder(self._value, allow_pickle=self._allow_pickle)
        encoder.watched += self._watched
        return encoder

    def _read(self, pieces: Sequence[Piece]) -> list[memoryview]:
        contents = []
        for source, start, size in pieces:
            contents.append(source.copy(start, size))
            if not source.is_private:
                self._checksums[source, start, size] = codec.checksum(contents[-1])
        return contents

    async def _check_on_thread(self, sources: Sequence[Source], pieces: Sequence[Piece]) -> None:
        await threads.cpu.run(self._check, sources, pieces)

    def _check(self, sources: Sequence[Source], pieces: Sequence[Piece]) -> None:
        """Look at each block again once all have been read. If none differs, all are from one moment."""
        for source in itertools.chain(
            (source for source in sources if source.has_changed()),
            (p[0] for p in pieces if codec.checksum(p[0].view(p[1], p[2])) != self._checksums[p]),
        ):
            raise StoreError(
                f"{spell(source.place)} was changed in place while it was being added, so nothing was "
                "stored; await the add before changing it, or pass snapshot=True"
            )


async def read_manifest(download: Download) -> tuple[Manifest, int]:
    """Return the manifest, and the number of the first block after it."""
    data, base = await download.manifest()
    return await threads.cpu.run(Manifest, data, download.size - len(data)), base


async def load(download: Download, keys: Sequence[Any] | None, allow_pickle: bool) -> Any:
    manifest, base = await read_manifest(download)
    if keys is None and (found := parts.split(download, manifest, base)):
        return [await load(part, None, allow_pickle) for part in found]
    targets = await threads.cpu.run(manifest.plan, keys, allow_pickle)
    await download.fill((base + first, memory) for first, memory in targets)
    del targets
    # Not a thread for hashing: this one may import torch, or run a pickle's code, for long.
    return await threads.disk.run(manifest.build)


async def find_parts(download: Download, size: int) -> list[Download] | None:
    """Return those of a gang's checkpoint, or None for any other list of that size. Else it raises."""
    count = None
    if download.record.kind == VALUE:
        manifest, base = await read_manifest(download)
        found, root = parts.split(download, manifest, base), manifest.entry_of(manifest.root)
        if (count := len(found) if found else len(root[1]) if root and root[0] == "list" else None) == size:
            return found
    raise StoreError(
        f"this gang has {size} members, but {download.record.sha1} "
        f"{'is no list of states' if count is None else f'has the states of {count}'}; "
        "give it a list with a state for each member, which client.store.add can make"
    )


async def load_part(download: Download, rank: int, size: int) -> Any:
    found = await find_parts(download, size)
    return await load(found[rank], None, True) if found else (await load(download, None, True))[rank]
