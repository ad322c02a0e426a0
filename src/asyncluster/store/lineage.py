"""Which block of an earlier object each block of a new one succeeds. A mistake costs only space.

Tensors of values are known by their keys, and those in folders by their files. The rest go by size and order.
"""

import contextlib
from collections import Counter
from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import Any

from asyncluster.errors import CorruptObjectError, UnknownObjectError
from asyncluster.store import listing, threads
from asyncluster.store.backend import Session
from asyncluster.store.decoding import Manifest, well_formed
from asyncluster.store.differences import Piece, pair
from asyncluster.store.records import BLOCK_BYTES, FILE, FOLDER, MIN_BUFFER_BYTES, Record
from asyncluster.store.transfers import MAX_EAGER_BYTES, Download, Earlier, Terms


async def find(session: Session, terms: Terms, size: int, describe: Callable[[], list[Piece]]) -> Earlier:
    """``describe`` gives the pieces of the new object, of which ``size`` bytes may gain."""
    if terms.base:
        await session.call("stat", terms.base)  # one that the user has named must be there
    ref, is_lone = terms.base or terms.name, terms.checkpoint and terms.checkpoint.keep == 1
    if ref and size > MAX_EAGER_BYTES and not is_lone:
        with contextlib.suppress(UnknownObjectError, CorruptObjectError):
            download = Download(session, Record(*(await session.call("find", ref)).result[0]), lambda _: None)
            manifest = (bytearray(), 0) if download.record.kind == FILE else await download.manifest()
            return await threads.cpu.run(_match, download, *manifest, describe)
    return ()


def _match(old: Download, manifest: bytearray, base: int, describe: Callable[[], list[Piece]]) -> Earlier:
    sizes, pieces = [size for _, size in old.rows], describe()
    if old.record.kind == FILE:
        earlier = of_file(sizes)
    elif old.record.kind == FOLDER:
        files = listing.parse(manifest, base, len(sizes))
        earlier = of_folder(sizes[:base], [(each.path, [sizes[n] for n in each.blocks]) for each in files])
    else:
        earlier = of_value(Manifest(manifest, 0), base, sizes)
    return [
        None if number is None or size < MIN_BUFFER_BYTES else old.rows[number][0]
        for number, (_, size) in zip(pair(earlier, pieces), pieces, strict=True)
    ]


def of_file(sizes: Iterable[int]) -> list[Piece]:
    return [(None, size) for size in sizes]


def of_folder(manifest_sizes: Sequence[int], files: Iterable[tuple[str, Sequence[int]]]) -> list[Piece]:
    pieces = of_file(manifest_sizes)
    for path, sizes in files:
        seen = Counter[int]()
        for size in sizes:
            pieces.append(((path, seen[size]), size))
            seen[size] += 1
    return pieces


def of_value(manifest: Manifest, base: int, sizes: Sequence[int]) -> list[Piece]:
    """``base`` is the number of the first block after the manifest."""
    labels: list[Hashable] = [None] * len(sizes)
    waiting: list[tuple[int, Any]] = [(0, manifest.root)]
    seen = set()
    with well_formed():
        while waiting:
            label, item = waiting.pop()
            if entry := manifest.entry_of(item):
                if item[1] in seen:
                    continue
                seen.add(item[1])
            if entry and entry[0] in ("array", "tensor") and type(entry[-1]) is list:
                for number in range(-(-entry[-1][1] // BLOCK_BYTES)):
                    labels[base + entry[-1][0] + number] = label, number
            children = manifest.children(item)
            waiting += [(hash((label, str(key))), each) for key, each in children[::-1] if type(each) is list]
    return list(zip(labels, sizes, strict=True))
