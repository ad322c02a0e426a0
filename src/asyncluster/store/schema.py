"""The index's tables. A new store begins as one of format 1, and is upgraded as an old one is."""

import time
from sqlite3 import Connection

from asyncluster.store import catalog

FORMAT_VERSION = 2
APPLICATION_ID = 0x53484131  # "SHA1"

_VERSION_1 = """
CREATE TABLE meta (created REAL NOT NULL, sweeps INTEGER NOT NULL);

CREATE TABLE objects (
    id INTEGER PRIMARY KEY, sha1 TEXT NOT NULL UNIQUE, kind TEXT NOT NULL, form TEXT NOT NULL,
    head INTEGER NOT NULL, size INTEGER NOT NULL, created REAL NOT NULL, blocks BLOB NOT NULL);

CREATE TABLE refs (
    id INTEGER PRIMARY KEY, object INTEGER NOT NULL, name TEXT, created REAL NOT NULL,
    fenced INTEGER NOT NULL);

CREATE INDEX refs_by_object ON refs (object, name);

CREATE INDEX refs_by_name ON refs (name) WHERE name IS NOT NULL;

CREATE TABLE blocks (
    digest BLOB NOT NULL UNIQUE, uses INTEGER NOT NULL, size INTEGER NOT NULL, codec INTEGER NOT NULL,
    stored INTEGER NOT NULL, crc INTEGER NOT NULL, pack TEXT, start INTEGER, data BLOB);

CREATE INDEX blocks_by_pack ON blocks (pack) WHERE pack IS NOT NULL;

CREATE TABLE packs (name TEXT PRIMARY KEY, size INTEGER NOT NULL, live INTEGER NOT NULL) WITHOUT ROWID;

CREATE INDEX wasteful_packs ON packs (name) WHERE 4 * live < 3 * size;

CREATE TABLE fences (
    key TEXT PRIMARY KEY, epoch INTEGER NOT NULL, closed INTEGER NOT NULL, sha1 TEXT, note BLOB);

CREATE INDEX open_fences ON fences (key) WHERE NOT closed;

CREATE TRIGGER block_added AFTER INSERT ON blocks BEGIN
    UPDATE packs SET live = live + new.stored WHERE name = new.pack; END;

CREATE TRIGGER block_moved AFTER UPDATE OF pack ON blocks BEGIN
    UPDATE packs SET live = live - old.stored WHERE name = old.pack;
    UPDATE packs SET live = live + new.stored WHERE name = new.pack; END;

CREATE TRIGGER block_removed AFTER DELETE ON blocks BEGIN
    UPDATE packs SET live = live - old.stored WHERE name = old.pack; END;
"""

_VERSION_2 = """
ALTER TABLE blocks ADD COLUMN base BLOB;

CREATE INDEX blocks_by_base ON blocks (base) WHERE base IS NOT NULL;

CREATE INDEX bare_bases ON blocks (digest) WHERE uses = 0;

CREATE TRIGGER base_kept BEFORE DELETE ON blocks
    WHEN EXISTS (SELECT 1 FROM blocks WHERE base = old.digest) BEGIN SELECT RAISE(IGNORE); END;

ALTER TABLE meta ADD COLUMN catalog BLOB;

ALTER TABLE meta ADD COLUMN catalog_size INTEGER;

CREATE TABLE changes (place TEXT NOT NULL, key NOT NULL);
"""


def version(db: Connection) -> int:
    return int(db.execute("PRAGMA user_version").fetchone()[0])


def create(db: Connection) -> None:
    for statement in _VERSION_1.split("\n\n"):
        db.execute(statement)
    db.execute("INSERT INTO meta VALUES (?, 0)", [time.time()])
    db.execute(f"PRAGMA application_id = {APPLICATION_ID}")
    upgrade(db)


def upgrade(db: Connection) -> None:
    """Inside the caller's transaction, so that it happens in full or not at all."""
    if version(db) < 2:
        for statement in [*_VERSION_2.split("\n\n"), *catalog.triggers()]:
            db.execute(statement)
        db.execute("PRAGMA user_version = 2")
