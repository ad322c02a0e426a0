"""A folder's manifest: its files and empty folders. Each file's blocks follow, in the same order."""

import os
import re
from collections.abc import Iterable
from typing import Any, NamedTuple

import msgpack

from asyncluster.store.decoding import well_formed

PLAIN, EXECUTABLE, EMPTY_FOLDER = "file", "executable", "folder"

DRAFT = re.compile(r"\.[0-9a-f]{16}\.part")  # the name of an export that is under way, or was killed


class Entry(NamedTuple):
    path: str  # relative, with slashes
    kind: str
    form: str
    blocks: range


def pack(entries: Iterable[Entry]) -> bytes:
    rows = [[os.fsencode(each.path), each.kind, each.form, len(each.blocks)] for each in entries]
    return msgpack.packb(rows)  # type: ignore[no-any-return]


def parse(manifest: Any, first: int, end: int) -> list[Entry]:
    """The files' blocks are those from ``first`` to ``end``. No path that it returns can leave a folder."""
    entries = []
    with well_formed():
        for row in msgpack.unpackb(manifest):
            match row:
                case [bytes(path), "file" | "executable" | "folder" as kind, str(form), int(count)] if (
                    count >= 0 and b"\0" not in path and not {b"", b".", b".."} & {*path.split(b"/")}
                ):
                    entries.append(Entry(os.fsdecode(path), kind, form, range(first, first := first + count)))
                case _:
                    raise ValueError("not a file inside the folder")
        if first != end:
            raise ValueError("the files do not fit the blocks")
    return entries
