"""Folders into the store and out of it."""

import errno
import functools
import os
import stat
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from asyncluster.errors import StoreError
from asyncluster.store import decoding, files, lineage, listing, splitting, threads, transfers
from asyncluster.store.backend import Session
from asyncluster.store.listing import Entry
from asyncluster.store.records import FILE, FOLDER, Record, pack_table
from asyncluster.store.transfers import Download, Progress, Terms, Upload


class _Found(NamedTuple):
    path: str
    kind: str
    size: int = 0
    modified: int = 0


async def add(session: Session, root: Path, terms: Terms, compress: bool, progress: Progress) -> str:
    changed = StoreError(
        f"{root} changed while it was being added, so nothing was stored; add it once it is complete"
    )
    found = await threads.disk.run(scan, root)
    manifest, spans = await threads.disk.run(_split, root, found)
    pieces: list[tuple[str | None, int, int]] = [(None, *span) for span in transfers.cut(len(manifest))]
    describe = functools.partial(
        lineage.of_folder, [piece[2] for piece in pieces], ((p, [n for _, n in s]) for p, s in spans.items())
    )
    pieces += [(path, *span) for path, each in spans.items() for span in each]
    size = len(manifest) + sum(each.size for each in found)

    def read(batch: Sequence[tuple[str | None, int, int]]) -> list[bytes]:
        contents = []
        for path, start, length in batch:
            if path is None:
                contents.append(manifest[start : start + length])
                continue
            with files.source(root / path) as file:
                contents.append(os.pread(file.fileno(), length, start))
            if len(contents[-1]) != length:
                raise changed
        return contents

    async def produce(upload: Upload) -> Record:
        for batch in transfers.batched(pieces, lambda piece: piece[2], size):
            await upload.feed(functools.partial(read, batch), len(batch))
        table = await upload.table()
        if await threads.disk.run(scan, root) != found:
            raise changed
        return Record.with_manifest(FOLDER, len(manifest), table)

    earlier = await lineage.find(session, terms, size if compress else 0, describe)
    return await transfers.upload(session, size, produce, terms, compress, progress, earlier)


def scan(root: Path) -> list[_Found]:
    """List the files and the empty folders, in the order of their paths' bytes. Links are followed."""
    return sorted(_walk(root), key=lambda each: os.fsencode(each.path))


def _walk(root: Path) -> Iterator[_Found]:
    waiting: list[tuple[str, frozenset[tuple[int, int]]]] = [("", frozenset())]
    while waiting:
        path, above = waiting.pop()
        status = os.stat(here := root / path)
        if stat.S_ISREG(status.st_mode):
            kind = listing.EXECUTABLE if status.st_mode & stat.S_IXUSR else listing.PLAIN
            yield _Found(path, kind, status.st_size, status.st_mtime_ns)
            continue
        if not stat.S_ISDIR(status.st_mode):
            raise OSError(errno.EINVAL, "Neither a file nor a folder; move it out of the way", str(here))
        if (identity := (status.st_dev, status.st_ino)) in above:
            raise OSError(errno.ELOOP, "A link leads back to a folder that holds it; remove it", str(here))
        names = [name for name in os.listdir(here) if not listing.DRAFT.fullmatch(name)]
        if "store.packs" in names or "store.sqlite" in names:
            raise StoreError(f"{here} is a store, which cannot be added; add what is beside it, or push it")
        if path and not names:
            yield _Found(path, listing.EMPTY_FOLDER)
        waiting += [(os.path.join(path, name), above | {identity}) for name in names]


def _split(root: Path, found: Sequence[_Found]) -> tuple[bytes, dict[str, list[splitting.Span]]]:
    entries, spans = [], dict[str, list[splitting.Span]]()
    for each in found:
        form, spans[each.path] = "", []
        if each.kind != listing.EMPTY_FOLDER:
            with files.source(root / each.path) as file:
                form, spans[each.path] = splitting.split(file, each.size)
        entries.append(Entry(each.path, each.kind, form, range(len(spans[each.path]))))
    return listing.pack(entries), spans


async def contents(download: Download) -> list[tuple[Entry, Download]]:
    """Return each entry, with its file as an object of its own."""
    manifest, base = await download.manifest()

    def parse() -> list[tuple[Entry, Download]]:
        entries, sha1 = listing.parse(manifest, base, len(download.rows)), download.record.sha1
        tables = (pack_table(download.rows[number] for number in each.blocks) for each in entries)
        return [
            (each, download.of(Record(sha1, FILE, each.form, 0, table)))
            for each, table in zip(entries, tables, strict=True)
        ]

    return await threads.cpu.run(parse)


async def load(download: Download, keys: Sequence[Any] | None, allow_pickle: bool) -> dict[str, Any]:
    found = {each.path: file for each, file in await contents(download) if each.kind != listing.EMPTY_FOLDER}
    if keys is not None:
        found = decoding.select(
            found, [os.fspath(key) if isinstance(key, os.PathLike) else key for key in keys]
        )
    loaded = {}
    for path, file in found.items():
        try:
            loaded[path] = await files.load(file, None, allow_pickle)
        except StoreError as error:
            if type(error) is not StoreError:
                raise
            raise StoreError(f"{path}: {error}. keys= can leave it out") from error
    return loaded
