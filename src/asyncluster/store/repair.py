"""Rebuilding a lost or damaged index from the catalog."""

import contextlib
import os
import sqlite3
import time
from collections import defaultdict
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from asyncluster.errors import StoreError
from asyncluster.store import catalog, database, index, packs, schema
from asyncluster.store.database import FILE_NAME
from asyncluster.store.records import TABLE_ROW
from asyncluster.store.storage import Storage

_SUFFIXES = "-wal", "-shm", "-journal", ""


Tables = dict[str, dict[Any, Any]]  # rows by key


def repair(storage: Storage) -> tuple[bool, bool]:
    """Return whether the index was rebuilt, and whether a damaged catalog may have left something out."""
    folder, path = storage.folder, catalog.path_in(storage.folder)
    storage.database.close()
    with contextlib.ExitStack() as stack:
        stack.callback(os.close, descriptor := os.open(folder, os.O_RDONLY))
        database.wait_for_lock(descriptor)
        tables, is_whole = _gather(catalog.read(path) if path.exists() else ())
        if is_lost := not _is_sound(folder, tables if is_whole else None):
            if not path.exists():
                raise StoreError(
                    f"{folder} has no catalog to rebuild an index from, as no store of format 1 has; "
                    f"restore {FILE_NAME} from a backup, or pull from a copy into a new folder"
                )
            _rebuild(folder, tables, is_whole)
    with storage.database.writing() as db:
        if has_gaps := is_lost and not is_whole:
            os.replace(path, path.with_suffix(".damaged"))
        catalog.renew(db)
    return is_lost, has_gaps


def _gather(rows: Iterable[catalog.Row | None]) -> tuple[Tables, bool]:
    """Also returns whether nothing is missing."""
    tables, is_whole = defaultdict[str, dict[Any, Any]](dict), True
    for row in rows:
        if row is None:
            is_whole = False
        elif row[2] is None:
            tables[row[0]].pop(row[1], None)
        else:
            tables[row[0]][row[1]] = row[2]
    return tables, is_whole and bool(tables["meta"])


def _is_sound(folder: Path, cataloged: Tables | None) -> bool:
    if not (file := folder / FILE_NAME).exists():
        return False
    with contextlib.closing(sqlite3.connect(file, timeout=database.BUSY_SECONDS)) as db:
        try:
            if not schema.version(db) or db.execute("PRAGMA integrity_check(1)").fetchone() != ("ok",):
                return False
            if cataloged is None:
                return True
            # SQLite has no checksums, and takes a damaged log for one that ends there.
            if schema.version(db) > 1 and catalog.is_up_to_date(db, catalog.path_in(folder)):
                indexed, _ = _gather(catalog.rows_of(db))
                return all(
                    indexed[name] == cataloged[name] for name in ("blocks", "objects", "refs", "fences")
                )
            (newest,) = db.execute("SELECT coalesce(max(created), 0) FROM refs").fetchone()
            return all(created <= newest for _, _, created, _ in cataloged["refs"].values())
        except sqlite3.DatabaseError as error:
            if database.is_error(error, sqlite3.SQLITE_CORRUPT, sqlite3.SQLITE_NOTADB, sqlite3.SQLITE_ERROR):
                return False
            raise


def _rebuild(folder: Path, tables: Tables, is_whole: bool) -> None:
    draft = folder / f"{FILE_NAME}.new"
    for suffix in _SUFFIXES:
        Path(f"{draft}{suffix}").unlink(missing_ok=True)
    with contextlib.closing(sqlite3.connect(draft, isolation_level=None)) as db:
        db.executescript("PRAGMA auto_vacuum = INCREMENTAL; BEGIN")
        schema.create(db)
        _fill(db, tables, packs.Packs(folder))
        if not is_whole:
            _set_aside_unused(db, packs.Packs(folder))
        db.execute("COMMIT")
        if database.is_local(folder):
            db.execute("PRAGMA journal_mode = WAL").fetchone()
    for suffix in reversed(_SUFFIXES):  # without its log, an index that was left would seem sound, and old
        with contextlib.suppress(FileNotFoundError):
            old = folder / f"{FILE_NAME}{suffix}"
            os.replace(old, folder / f"{FILE_NAME}.damaged{suffix}") if old.stat().st_size else old.unlink()
    os.replace(draft, folder / FILE_NAME)
    packs.sync_folder(folder)


def _set_aside_unused(db: sqlite3.Connection, files: packs.Packs) -> None:
    """The next write would remove them, and they may hold what the catalog has lost."""
    for (name,) in db.execute("SELECT name FROM packs WHERE NOT live").fetchall():
        packs.make_folder(files.folder / "lost")
        os.rename(files.folder / name, files.folder / "lost" / name)
    db.execute("DELETE FROM packs WHERE NOT live")


def _fill(db: sqlite3.Connection, tables: Tables, files: packs.Packs) -> None:
    """Where the catalog has gaps, rows may lack their partners. Whatever can still be read is kept."""
    db.executemany("UPDATE meta SET created = ?", tables["meta"].values())
    index.add_packs(db, {name: (files.folder / name).stat().st_size for name in files.names()})
    for name, table in ("blocks", "?, 0" + ", ?" * 8), ("fences", "?" + ", ?" * 4):
        db.executemany(f"INSERT INTO {name} VALUES ({table})", ((k, *v) for k, v in tables[name].items()))
    for sha1, (_, *columns) in sorted(tables["objects"].items(), key=lambda item: item[1][0]):
        db.execute("INSERT INTO objects VALUES (NULL, ?, ?, ?, ?, ?, ?, ?)", [sha1, *columns])
        digests = {digest for digest, _ in TABLE_ROW.iter_unpack(columns[-1])}
        db.executemany("UPDATE blocks SET uses = uses + 1 WHERE digest = ?", zip(digests))
    for ref_id, (sha1, *columns) in tables["refs"].items():
        query = "INSERT INTO refs SELECT ?, id, ?, ?, ? FROM objects WHERE sha1 = ?"
        db.execute(query, [ref_id, *columns, sha1])
    query = (
        "INSERT INTO refs SELECT NULL, id, NULL, ?, 0 FROM objects WHERE id NOT IN (SELECT object FROM refs)"
    )
    db.execute(query, [time.time()])
    index.delete_unused(db, index.bare_bases(db))
    db.execute("DELETE FROM changes")
