"""Objects, references and blocks as rows. Each function runs inside the caller's transaction.

Invariants: an object has at least one reference; a block's ``uses`` is the number of objects that
list it, and is zero only for a base; a base is there, and has no base itself; a pack's ``live`` is the
stored size of the blocks that lie in it.
"""

import time
from collections.abc import Collection, Iterable, Mapping
from sqlite3 import Connection
from typing import Any, NamedTuple

from asyncluster.errors import StoreError, UnknownObjectError
from asyncluster.store import schema
from asyncluster.store.codec import DIFFERENCE
from asyncluster.store.records import PAGE_ROWS, TABLE_ROW, Record, Version, is_sha1

HELD = "asyncluster/being copied"  # the name that keeps one object while a replica takes it
_TICK = 2e-6  # by which a name's versions are apart at least, so that their times give their order


class Retry(Exception):
    """Rolls a commit back, and leaves its staging open for another."""


class Place(NamedTuple):
    """Where a block is: at ``start`` in ``pack``, or else in the index as ``data``."""

    size: int
    codec: int
    stored: int
    crc: int
    pack: str | None
    start: int | None
    data: bytes | None
    base: bytes | None = None


_PLACE = ", ".join(Place._fields[:-1])  # format 1 has no column for the base, and can be read as it is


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
    if row and row[1] == DIFFERENCE:
        row += db.execute("SELECT base FROM blocks WHERE digest = ?", [digest]).fetchone()
    return Place(*row) if row else None


def places_in(db: Connection, pack: str) -> dict[bytes, Place]:
    rows = db.execute(f"SELECT digest, {_PLACE}, base FROM blocks WHERE pack = ? ORDER BY start", [pack])
    return {digest: Place(*rest) for digest, *rest in rows}


def dependents(db: Connection, base: bytes) -> list[bytes]:
    """Return the blocks that are differences from ``base``, newest first."""
    query = "SELECT digest FROM blocks WHERE base = ? ORDER BY rowid DESC"
    return [row[0] for row in db.execute(query, [base])] if schema.version(db) > 1 else []


def bare_bases(db: Connection) -> list[bytes]:
    """Return the blocks that no object lists."""
    return [row[0] for row in db.execute("SELECT digest FROM blocks WHERE uses = 0")]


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


def enter_blocks(db: Connection, staged: Mapping[bytes, Place]) -> list[bytes]:
    """A staged block takes the place of a stored one, which is how damage heals. Returns their old bases."""
    old_bases = _bases_of(db, staged)
    updates = ", ".join(f"{column} = excluded.{column}" for column in Place._fields)
    db.executemany(
        f"INSERT INTO blocks VALUES (?, 0{', ?' * 8}) ON CONFLICT (digest) DO UPDATE SET {updates}",
        ((digest, *where) for digest, where in staged.items()),
    )
    query = (
        "SELECT 1 FROM blocks WHERE digest = ? AND base IS NULL"
        " AND NOT EXISTS (SELECT 1 FROM blocks WHERE base = ?)"
    )
    for digest, where in staged.items():
        if where.base and not db.execute(query, [where.base, digest]).fetchone():
            raise Retry  # its base has gone, or one of the two has changed sides
    return old_bases


def delete_unused(db: Connection, digests: Collection[bytes]) -> None:
    """Of these blocks, and then of their bases. A trigger keeps a base that is still needed."""
    query = "DELETE FROM blocks WHERE digest = ? AND uses = 0"
    db.executemany(query, zip([*digests, *_bases_of(db, digests)]))


def _bases_of(db: Connection, digests: Iterable[bytes]) -> list[bytes]:
    query = "SELECT base FROM blocks WHERE digest = ? AND base IS NOT NULL"
    return [base for digest in digests for (base,) in db.execute(query, [digest])]


def add_object(db: Connection, new: Record, staged: Mapping[bytes, Place], created: float) -> int:
    """Return its id. The caller has to give it a reference."""
    digests = {digest for digest, _ in new.rows()}
    needed = digests | {where.base for digest, where in staged.items() if digest in digests}
    old_bases = enter_blocks(db, {digest: where for digest, where in staged.items() if digest in needed})
    if row := db.execute("SELECT id, kind, blocks FROM objects WHERE sha1 = ?", [new.sha1]).fetchone():
        object_id = row[0]
        if row[1:] != (new.kind, new.table):
            raise StoreError(
                f"the store holds different content with the same SHA-1, {new.sha1}; "
                "this is a SHA-1 collision, so keep the two in separate stores"
            )
    else:
        values = new.sha1, new.kind, new.form, new.head, new.size, created, new.table
        object_id = db.execute("INSERT INTO objects VALUES (NULL, ?, ?, ?, ?, ?, ?, ?)", values).lastrowid
        db.executemany("UPDATE blocks SET uses = uses + 1 WHERE digest = ?", zip(digests))
    delete_unused(db, old_bases)
    return int(object_id)


def next_time(db: Connection, name: str | None) -> float:
    """Return the time for a new version, which is later than the last even if the clock has gone back."""
    row = db.execute("SELECT created FROM refs WHERE name = ? ORDER BY id DESC LIMIT 1", [name]).fetchone()
    return max(time.time(), row[0] + 2 * _TICK if row else 0.0)


def add_ref(db: Connection, object_id: int, name: str | None, created: float, owner: int) -> None:
    db.execute("INSERT INTO refs VALUES (NULL, ?, ?, ?, ?)", [object_id, name, created, owner])


def insert_version(db: Connection, object_id: int, version: Version) -> None:
    """Give a version from elsewhere its place in the history, unless it has one already."""
    if find_version(db, version) is None:
        query = (
            "SELECT id, object, name, created, fenced FROM refs WHERE name = ? AND created > ? ORDER BY id"
        )
        later = db.execute(query, [version.name, version.created]).fetchall()
        add_ref(db, object_id, version.name, version.created, version.owner)
        for ref_id, *columns in later:
            db.execute("DELETE FROM refs WHERE id = ?", [ref_id])
            add_ref(db, *columns)


def find_version(db: Connection, version: Version) -> tuple[int, int] | None:
    """Return the ids of its reference and its object."""
    found: tuple[int, int] | None = db.execute(
        "SELECT refs.id, object FROM objects JOIN refs ON objects.id = object"
        " WHERE name IS ? AND sha1 = ? AND refs.created = ?",
        version[:3],
    ).fetchone()
    return found


def versions(db: Connection, after: int) -> list[tuple[Any, ...]]:
    """Return the next references, oldest first, each as its id and the fields of a `Version`."""
    return db.execute(
        "SELECT refs.id, name, sha1, refs.created, fenced FROM refs JOIN objects ON objects.id = object"
        " WHERE refs.id > ? AND name IS NOT ? ORDER BY refs.id LIMIT ?",
        [after, HELD, PAGE_ROWS],
    ).fetchall()


def hold(db: Connection, name: str | None) -> Version | None:
    """Keep the object of the name's newest version under `HELD`, in place of the one before."""
    drop(db, db.execute("SELECT id, object FROM refs WHERE name = ?", [HELD]).fetchall())
    query = "SELECT object, created, fenced FROM refs WHERE name = ? ORDER BY id DESC LIMIT 1"
    if not (row := db.execute(query, [name]).fetchone()):
        return None
    add_ref(db, row[0], HELD, time.time(), 0)
    return Version(name, describe(db, row[0])[0], *row[1:])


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
            db.executemany("UPDATE blocks SET uses = uses - 1 WHERE digest = ?", zip(digests))
            delete_unused(db, digests)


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
        totals = db.execute("SELECT total(size * (uses > 0)), total(stored) FROM blocks").fetchone()
        return db.execute(query).fetchone()[0], int(totals[0]), int(totals[1])
    object_id = find(db, ref)
    places = [where for digest in dict(record(db, object_id)[0].rows()) if (where := place(db, digest))]
    (original,) = db.execute(f"{query} WHERE object = ?", [object_id]).fetchone()
    return original, sum(where.size for where in places), sum(where.stored for where in places)
