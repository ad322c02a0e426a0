"""Which parts of two checkpoints differ. Stored values are compared by hashes, without reading tensors."""

from collections.abc import Sequence
from typing import Any

import numpy

from asyncluster.store import files, parts, threads, transfers, values
from asyncluster.store.decoding import Manifest
from asyncluster.store.encoding import SPARSE_PARTS, Encoder, pack
from asyncluster.store.records import BLOCK_BYTES, VALUE, digest_of
from asyncluster.store.transfers import Download

WHOLE = "(all)"

Leaves = dict[tuple[str, ...], bytes]  # what is at each path, as something to compare


async def leaves(download: Download, allow_pickle: bool) -> Leaves:
    if download.record.kind == VALUE:
        manifest, base = await values.read_manifest(download)
        if found := parts.split(download, manifest, base):
            by_rank = enumerate([await leaves(part, allow_pickle) for part in found])
            return {(str(rank), *path): leaf for rank, each in by_rank for path, leaf in each.items()}
        return await threads.cpu.run(_leaves, manifest, [digest for digest, _ in download.rows[base:]])
    if not download.record.form:
        return {(): download.record.sha1.encode()}
    return await threads.cpu.run(_leaves_of_value, await files.load(download, None, allow_pickle))


def compare(old: Leaves, new: Leaves) -> dict[str, str]:
    changes = {}
    for path in old | new:
        if old.get(path) != new.get(path):
            change = "added" if path not in old else "removed" if path not in new else "changed"
            changes[".".join(path) if path else WHOLE] = change
    return changes


def _leaves_of_value(value: Any) -> Leaves:
    encoder = Encoder(value, allow_pickle=True)
    digests = [digest_of(each.view(*block)) for each in encoder.sources for block in transfers.cut(each.size)]
    return _leaves(Manifest(encoder.manifest, 0), digests)


def _leaves(manifest: Manifest, digests: Sequence[bytes]) -> Leaves:
    def data(field: Any) -> Any:
        return field if type(field) is bytes else digests[field[0] : field[0] - (-field[1] // BLOCK_BYTES)]

    def content(item: Any) -> Any:
        """The item, without the numbers that depend on the rest of the value."""
        if type(item) is not list:
            return item
        if item[0] == "tuple":
            return list(map(content, item))
        if item[0] == "pickled":
            return [item, data(manifest.pickle)]
        if not (entry := manifest.entry_of(item)):
            return item
        if entry[0] in SPARSE_PARTS:
            return [*entry[:3], list(map(content, entry[3]))]
        if entry[0] in ("list", "set"):
            return [entry[0], list(map(content, entry[1]))]
        if entry[0] == "array" and type(entry[1]) is str and entry[1][0] != ">":
            # A safetensors file does not say which of the two it holds.
            entry = ["tensor", numpy.dtype(entry[1]).name, *entry[2:]]
        return "dict" if entry[0] in ("dict", "ordered") else [*entry[:-1], data(entry[-1])]

    def children(item: Any) -> list[tuple[Any, Any]]:
        entry = manifest.entry_of(item) or (["list", item[1:]] if _is_tuple(item) else [None])
        if entry[0] in ("dict", "ordered"):
            return [(_label(key), each) for key, each in zip(entry[1], entry[2], strict=True)]
        # A list of plain numbers counts as one thing.
        if entry[0] == "list" and any(type(each) is list for each in entry[1]):
            return [(str(number), each) for number, each in enumerate(entry[1])]
        return []

    found: Leaves = {}
    waiting: list[tuple[tuple[str, ...], Any, frozenset[int]]] = [((), manifest.root, frozenset())]
    while waiting:
        path, item, above = waiting.pop()
        number = item[1] if manifest.entry_of(item) else None
        if number in above:
            found[path] = b"a circle"
        elif below := children(item):
            above = above if number is None else above | {number}
            waiting += [((*path, label), each, above) for label, each in reversed(below)]
        elif path or content(item) != "dict":
            found[path] = found.get(path, b"") + pack(content(item))
    return found


def _is_tuple(item: Any) -> bool:
    return type(item) is list and item[0] == "tuple"


def _label(key: Any) -> str:
    return f"({', '.join(map(_label, key[1:]))})" if _is_tuple(key) else str(key)
