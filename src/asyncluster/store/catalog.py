"""The catalog: a log with the packs that says all that the index does, so that a lost one can be rebuilt.

Triggers note which rows a transaction changes, and it appends those before it commits. The index knows the
catalog's mark and size, so what a failed transaction appended is overwritten, and a catalog that is missing
or short is written anew. It is synced only with packs: a small add still waits for the disk once.
"""

import contextlib
import itertools
import mmap
import os
import struct
from collections.abc import Iterator
from pathlib import Path
from sqlite3 import Connection
from typing import Any, NamedTuple

import msgpack
from isal import isal_zlib

from asyncluster.errors import StoreError
from asyncluster.store import packs

_MAGIC = b"\x89CAT"
_FRAME = struct.Struct("<4sI8sI")  # magic, CRC-32 of all that follows it, the catalog's mark, and size
_SPARE_BYTES = 1 << 20

Row = tuple[str, Any, Any]  # table, key, and the other columns, or None if it has been deleted
_END: Row = "end", 0, ()  # of a transaction


class _Table(NamedTuple):
    key: str
    columns: str  # those that cannot be worked out from the others
    changing: str


_PLACE = "codec, stored, crc, pack, start, data, base"
_TABLES = {
    "packs": _Table("name", "size", "size"),
    "blocks": _Table("digest", f"size, {_PLACE}", _PLACE),
    "objects": _Table("sha1", "id, kind, form, head, size, created, blocks", "blocks"),
    "refs": _Table("id", "(SELECT sha1 FROM objects WHERE id = object), name, created, fenced", "fenced"),
    "fences": _Table("key", "epoch, closed, sha1, note", "epoch, closed, sha1, note"),
}


def path_in(store: Path) -> Path:
    return packs.Packs(store).folder / "catalog"


def triggers() -> Iterator[str]:
    for name, table in _TABLES.items():
        for event, row in ("INSERT", "new"), (f"UPDATE OF {table.changing}", "new"), ("DELETE", "old"):
            yield (
                f"CREATE TRIGGER {name}_{event[:6].lower()} AFTER {event} ON {name} "
                f"BEGIN INSERT INTO changes VALUES ('{name}', {row}.{table.key}); END"
            )


def record(db: Connection, store: Path, *, may_lag: bool) -> None:
    """End a transaction's work. If it ``may_lag`` and there is no room, a later one catches up."""
    changed = db.execute("SELECT DISTINCT place, key FROM changes").fetchall()
    mark, size = db.execute("SELECT catalog, catalog_size FROM meta").fetchone()
    path, known = path_in(store), None
    try:
        if mark and size > _SPARE_BYTES and size > 2 * _index_bytes(db) + _SPARE_BYTES:
            with contextlib.suppress(OSError):
                known = _rewrite(db, path)
        known = known or (mark and _append(db, path, mark, size, changed)) or _rewrite(db, path)
    except OSError:
        if not may_lag:
            raise
    db.execute("DELETE FROM changes")
    db.execute("UPDATE meta SET catalog = ?, catalog_size = ?", known or (None, None))


def renew(db: Connection) -> None:
    """Have this transaction write the catalog anew."""
    db.execute("UPDATE meta SET catalog = NULL")


def read(path: Path) -> Iterator[Row | None]:
    """Yield the rows in order, and None for each stretch that is damaged or left out."""
    with open(path, "rb") as file:
        if os.fstat(file.fileno()).st_size:
            with mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as data:
                yield from _finished(parse(data))


def _finished(rows: Iterator[Row | None]) -> Iterator[Row | None]:
    """Leave out a last transaction that has no end: it was never committed, and half of it is untrue."""
    for row in rows:  # the first is the whole index, of which any part is worth having
        yield row
        if row == _END:
            break
    waiting = []
    for row in rows:
        waiting.append(row)
        if row == _END:
            yield from waiting
            waiting.clear()
    if waiting:
        yield None


def parse(data: Any) -> Iterator[Row | None]:
    position, own_mark = 0, None
    while position < len(data):
        head = data[position : position + _FRAME.size].ljust(_FRAME.size, b"\0")
        magic, crc, mark, size = _FRAME.unpack(head)
        end = position + _FRAME.size + size
        # A stored file may be another catalog, whose frames have another mark.
        is_ours = magic == _MAGIC and own_mark in (None, mark) and end <= len(data)
        if is_ours and isal_zlib.crc32(frame := data[position + 8 : end]) == crc:
            unpacker = msgpack.Unpacker(use_list=False, max_buffer_size=0)
            unpacker.feed(frame[_FRAME.size - 8 :])
            yield from unpacker
            position, own_mark = end, mark
        else:
            yield None
            if (position := data.find(_MAGIC, position + 1)) < 0:
                return


def _index_bytes(db: Connection) -> int:
    pages, free, size = (
        db.execute(f"PRAGMA {name}").fetchone()[0] for name in ("page_count", "freelist_count", "page_size")
    )
    return int((pages - free) * size)


def _append(
    db: Connection, path: Path, mark: bytes, size: int, changed: list[tuple[str, Any]]
) -> tuple[bytes, int] | None:
    """Return the mark and the new size, or None if the file is not as the index has left it."""

    def row(name: str, key: Any) -> Row:
        query = f"SELECT {_TABLES[name].columns} FROM {name} WHERE {_TABLES[name].key} = ?"
        return name, key, db.execute(query, [key]).fetchone()

    with contextlib.suppress(FileNotFoundError), open(path, "r+b") as file:
        found = os.fstat(file.fileno()).st_size
        if found < size or os.pread(file.fileno(), 8, 8) != mark:
            return None
        if found > size:
            if list(parse(os.pread(file.fileno(), found - size, size))).count(_END) > 1:
                raise StoreError(
                    f"the index in {path.parent.parent} is older than its catalog, as after damage or "
                    "a partial restore; run `asyncluster store repair`"
                )
            file.truncate(size)
        file.seek(size)
        file.writelines(_frame(mark, each) for each in [*(row(*each) for each in changed), _END])
        file.flush()
        if any(name == "packs" for name, _ in changed):
            packs.sync(file.fileno())
        return mark, file.tell()
    return None


def rows_of(db: Connection) -> Iterator[Row]:
    yield "meta", 0, db.execute("SELECT created FROM meta").fetchone()
    for name, table in _TABLES.items():
        for key, *columns in db.execute(f"SELECT {table.key}, {table.columns} FROM {name}"):
            yield name, key, tuple(columns)


def is_up_to_date(db: Connection, path: Path) -> bool:
    """Whether the file has all that the index has written to it."""
    mark, size = db.execute("SELECT catalog, catalog_size FROM meta").fetchone()
    with open(path, "rb") as file:
        return bool(os.pread(file.fileno(), 8, 8) == mark and os.fstat(file.fileno()).st_size >= size)


def _rewrite(db: Connection, path: Path) -> tuple[bytes, int]:
    mark, draft = os.urandom(8), path.with_suffix(".new")
    packs.make_folder(path.parent, parents=False)
    try:
        with open(draft, "wb") as file:
            file.writelines(_frame(mark, row) for row in itertools.chain(rows_of(db), [_END]))
            file.flush()
            packs.sync(file.fileno())
            size = file.tell()
        os.replace(draft, path)
    except BaseException:
        draft.unlink(missing_ok=True)
        raise
    return mark, size


def _frame(mark: bytes, row: Row) -> bytes:
    """One for each row, so that damage takes little with it."""
    body: bytes = msgpack.packb(row)
    covered = _FRAME.pack(_MAGIC, 0, mark, len(body))[8:] + body
    return _MAGIC + isal_zlib.crc32(covered).to_bytes(4, "little") + covered
