"""Objects, references and blocks as rows. Each function runs inside the caller's transaction.

Invariants: an object has at least one reference; a block's ``uses`` is the number of objects that
list it, and is never zero; a pack's ``live`` is the stored size of the blocks that lie in it.
"""

import time
from collections.abc import Iterable, Mapping
from sqlite3 import Connection
from typing import Any, NamedTuple

from asyncluster.errors import StoreError, UnknownObjectError
from asyncluster.store.records import PAGE_ROWS, TABLE_ROW, Record, is_sha1


class Place(NamedTuple):
    """Where a block is: at ``start`` in ``pack``, or else in the index as ``data``."""

    size: int
    codec: int
    stored: int
    crc: int
    pack: str | None
    start: int | None
    data: bytes | None


_PLACE = ", ".join(Place._fields)


def find(db: Connection, ref: str) -> int:
    """Return the id of the object with that SHA-1, or of the name's newest version."""
    if is_sha1(ref):
        if row := db.execute("SELECT id FROM objects WHERE sha1 = ?", [ref]).fetchone():
            return int(row[0])
        raise UnknownObjectError(f"no object has the SHA-1 {ref}")
    if row := db.execute("SELECT object FROM refs WHERE name = ? ORDER BY id DESC LIMIT 1", [ref]).fetchone():
        return int(row[0])
    hint = "; a SHA-1 needs all its 40 digits" if len(ref) > 3 and is_sha1(ref.ljust(40, "0")) else ""
    raise UnknownObjectError(f"no object is named {ref[:200]!r}{hint}")


def record(db: Connection, object_id: int) -> tuple[Record, float]:
    query = "SELECT sha1, kind, form, head, blocks, created FROM objects WHERE id = ?"
    *fields, created = db.execute(query, [object_id]).fetchone()
    return Record(*fields), created


def describe(db: Connection, object_id: int) -> tuple[Any, ...]:
    """Return SHA-1, kind, size, creation time, and the number of references under each name or None."""
    row = db.execute("SELECT sha1, kind, size, created FROM objects WHERE id = ?", [object_id]).fetchone()
    query = "SELECT name, count(*) FROM refs WHERE object = ? GROUP BY name ORDER BY name"
    return *row, db.execute(query, [object_id]).fetchall()


def place(db: Connection, digest: bytes) -> Place | None:
    row = db.execute(f"SELECT {_PLACE} FROM blocks WHERE digest = ?", [digest]).fetchone()
    return Place(*row) if row else None


def places_in(db: Connection, pack: str) -> dict[bytes, Place]:
    rows = db.execute(f"SELECT digest, {_PLACE} FROM blocks WHERE pack = ? ORDER BY start", [pack])
    return {digest: Place(*rest) for digest, *rest in rows}


def objects_with(db: Connection, digest: bytes) -> list[int]:
    """Scans every object, which is affordable because only damage asks."""
    return [row[0] for row in db.execute("SELECT id FROM objects WHERE instr(blocks, ?)", [digest])]


def has_blocks(db: Connection, new: Record, staged: Mapping[bytes, Place]) -> bool:
    for digest, size in set(new.rows()):
        known = (staged[digest].size,) if digest in staged else None
        known = known or db.execute("SELECT size FROM blocks WHERE digest = ?", [digest]).fetchone()
        if not known:
            return False
        if known != (size,):
            raise StoreError("the object lists a block with the wrong size")
    return True


def add_packs(db: Connection, sizes: Mapping[str, int]) -> None:
    db.executemany("INSERT INTO packs VALUES (?, ?, 0)", sizes.items())


def add_object(
    db: Connection, new: Record, staged: Mapping[bytes, Place], name: str | None, owner: int
) -> None:
    """Make one reference. A staged block takes the place of a stored one, which is how damage heals."""
    digests = {digest for digest, _ in new.rows()}
    updates = ", ".join(f"{column} = excluded.{column}" for column in Place._fields)
    db.executemany(
        f"INSERT INTO blocks VALUES (?, 0, ?, ?, ?, ?, ?, ?, ?) ON CONFLICT (digest) DO UPDATE SET {updates}",
        ((digest, *where) for digest, where in staged.items() if digest in digests),
    )
    now = time.time()
    if row := db.execute("SELECT id, kind, blocks FROM objects WHERE sha1 = ?", [new.sha1]).fetchone():
        object_id = row[0]
        if row[1:] != (new.kind, new.table):
            raise StoreError(
                f"the store holds different content with the same SHA-1, {new.sha1}; "
                "this is a SHA-1 collision, so keep the two in separate stores"
            )
    else:
        values = new.sha1, new.kind, new.form, new.head, new.size, now, new.table
        object_id = db.execute("INSERT INTO objects VALUES (NULL, ?, ?, ?, ?, ?, ?, ?)", values).lastrowid
        db.executemany("UPDATE blocks SET uses = uses + 1 WHERE digest = ?", zip(digests))
    db.execute("INSERT INTO refs VALUES (NULL, ?, ?, ?, ?)", [object_id, name, now, owner])


def delete(db: Connection, ref: str) -> None:
    object_id = find(db, ref)
    if not is_sha1(ref):
        rows = db.execute("SELECT max(id) FROM refs WHERE name = ?", [ref])
    else:
        rows = db.execute(
            "SELECT coalesce((SELECT max(id) FROM refs WHERE object = :id AND name IS NULL),"
            " (SELECT min(id) FROM refs WHERE object = :id))",
            {"id": object_id},
        )
    drop(db, [(rows.fetchone()[0], object_id)])


def drop(db: Connection, refs: Iterable[tuple[int, int]]) -> None:
    """Drop references, each given with its object."""
    for ref_id, object_id in refs:
        (name,) = db.execute("SELECT name FROM refs WHERE id = ?", [ref_id]).fetchone()
        db.execute("DELETE FROM refs WHERE id = ?", [ref_id])
        forget_unused_fence(db, name)
        if not db.execute("SELECT 1 FROM refs WHERE object = ? LIMIT 1", [object_id]).fetchone():
            (table,) = db.execute("SELECT blocks FROM objects WHERE id = ?", [object_id]).fetchone()
            digests = {digest for digest, _ in TABLE_ROW.iter_unpack(table)}
            db.execute("DELETE FROM objects WHERE id = ?", [object_id])
            db.executemany("DELETE FROM blocks WHERE digest = ? AND uses = 1", zip(digests))
            db.executemany("UPDATE blocks SET uses = uses - 1 WHERE digest = ?", zip(digests))


def forget_unused_fence(db: Connection, name: str | None) -> None:
    query = "DELETE FROM fences WHERE key = ? AND closed AND NOT EXISTS (SELECT 1 FROM refs WHERE name = key)"
    db.execute(query, [name])


def page(db: Connection, before: int, name: str | None) -> list[tuple[Any, ...]]:
    """Return the next objects, or versions of ``name``, newest first, each after its id."""
    if name is None:
        rows = db.execute("SELECT id FROM objects WHERE id < ? ORDER BY id DESC LIMIT ?", [before, PAGE_ROWS])
        return [(object_id, *describe(db, object_id)) for (object_id,) in rows.fetchall()]
    query = "SELECT id, object, created FROM refs WHERE name = ? AND id < ? ORDER BY id DESC LIMIT ?"
    versions = db.execute(query, [name, before, PAGE_ROWS]).fetchall()
    objects = {object_id: describe(db, object_id) for object_id in {row[1] for row in versions}}
    return [(ref_id, *objects[each][:3], created, objects[each][4]) for ref_id, each, created in versions]


def usage(db: Connection, ref: str | None) -> tuple[int, int, int]:
    """Return original, deduped and stored bytes: of the store, or of one object as if it were alone."""
    query = "SELECT coalesce(sum(size), 0) FROM refs JOIN objects ON objects.id = object"
    if ref is None:
        totals = db.execute("SELECT coalesce(sum(size), 0), coalesce(sum(stored), 0) FROM blocks").fetchone()
        return db.execute(query).fetchone()[0], totals[0], totals[1]
    object_id = find(db, ref)
    places = [where for digest in dict(record(db, object_id)[0].rows()) if (where := place(db, digest))]
    (original,) = db.execute(f"{query} WHERE object = ?", [object_id]).fetchone()
    return original, sum(where.size for where in places), sum(where.stored for where in places)
