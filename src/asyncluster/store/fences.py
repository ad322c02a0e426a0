"""Actors' checkpoints in the index: whose each is, and who may add or drop one.

A checkpoint is a reference whose ``fenced`` column holds the number of its *owner*. The checkpoints of a
name share one *fence*, which is open from a claim or a commit until the master finds that its actor has
ended. Each function runs inside the caller's transaction.

Invariants:

- No claim or commit passes a fence with a lower epoch than an earlier one did.
- A commit drops only checkpoints of its own owner, and of the one whose run that continues.
- `prune` leaves the last checkpoint behind an open fence.
- A closed fence lasts only as long as its name has versions.
"""

from collections.abc import Container
from sqlite3 import Connection
from typing import NamedTuple

from asyncluster.errors import StoreError
from asyncluster.store import index
from asyncluster.store.records import Checkpoint

_FIRST_RELEASE = 1  # the owner of all its checkpoints. It left the fences of named actors open for ever.

# The newest checkpoint that has a fence's SHA-1, as a condition on `fences` and `refs`.
_IS_LAST = """refs.id = (SELECT max(refs.id) FROM refs JOIN objects ON objects.id = object
    WHERE name = key AND fenced AND objects.sha1 = fences.sha1)"""


class Last(NamedTuple):
    """The last commit that passed a fence."""

    sha1: str | None
    note: bytes | None


def claim(db: Connection, name: str, epoch: int) -> Last:
    _raise(db, name, epoch)
    return Last(*db.execute("SELECT sha1, note FROM fences WHERE key = ?", [name]).fetchone())


def admit(db: Connection, name: str, sha1: str, checkpoint: Checkpoint) -> None:
    """Before the checkpoint's reference is made."""
    _raise(db, name, checkpoint.epoch)
    db.execute("UPDATE fences SET sha1 = ?, note = ? WHERE key = ?", [sha1, checkpoint.note, name])
    if checkpoint.continues:
        query = "UPDATE refs SET fenced = ? WHERE name = ? AND fenced = ?"
        db.execute(query, [checkpoint.owner, name, checkpoint.continues])


def resume(db: Connection, name: str, sha1: str, checkpoint: Checkpoint) -> bool:
    """Make a checkpoint that is there the owner's last, with no new version. False if it has gone."""
    if is_there := find(db, name, sha1) is not None:
        admit(db, name, sha1, checkpoint)
    return is_there


def retain(db: Connection, name: str, owner: int, keep: int) -> None:
    """Drop all but the owner's newest ``keep`` checkpoints."""
    query = "SELECT id, object FROM refs WHERE name = ? AND fenced = ? ORDER BY id DESC LIMIT -1 OFFSET ?"
    index.drop(db, db.execute(query, [name, owner, keep]).fetchall())


def find(db: Connection, name: str, sha1: str | None) -> tuple[str, int] | None:
    """Return the SHA-1 and the owner of the name's newest checkpoint, or of the newest with that SHA-1."""
    found: tuple[str, int] | None = db.execute(
        "SELECT sha1, fenced FROM refs JOIN objects ON objects.id = object"
        " WHERE name = ? AND fenced AND sha1 = coalesce(?, sha1) ORDER BY refs.id DESC LIMIT 1",
        [name, sha1],
    ).fetchone()
    return found


def prune(db: Connection, name: str, keep: int, ended: Container[int]) -> int:
    """``ended`` has the owners whose fences are about to be closed."""
    query = f"SELECT id, fenced FROM fences JOIN refs ON {_IS_LAST} WHERE key = ? AND NOT closed"
    last = db.execute(query, [name]).fetchone()
    needed = last[0] if last and last[1] != _FIRST_RELEASE and last[1] not in ended else None
    query = "SELECT id, object FROM refs WHERE name = ? ORDER BY id DESC LIMIT -1 OFFSET ?"
    index.drop(db, old := [ref for ref in db.execute(query, [name, keep]) if ref[0] != needed])
    return len(old)


def list_open(db: Connection) -> list[tuple[str, int, int | None]]:
    """Return the name and epoch of each open fence, with the owner of its last checkpoint."""
    query = f"SELECT key, epoch, fenced FROM fences LEFT JOIN refs ON {_IS_LAST} WHERE NOT closed"
    return db.execute(query).fetchall()


def highest_epoch(db: Connection) -> int:
    return int(db.execute("SELECT coalesce(max(epoch), 0) FROM fences").fetchone()[0])


def close(db: Connection, name: str, epoch: int) -> None:
    """The actor whose last epoch this was has ended. A later one may have opened the fence again."""
    db.execute(
        "UPDATE fences SET closed = 1, epoch = :epoch, sha1 = NULL, note = NULL"
        " WHERE key = :name AND epoch <= :epoch",
        {"name": name, "epoch": epoch},
    )
    index.forget_unused_fence(db, name)


def remove_unused(db: Connection) -> None:
    """The first release kept the closed fence of every unnamed actor."""
    db.execute("DELETE FROM fences WHERE closed AND NOT EXISTS (SELECT 1 FROM refs WHERE name = key)")


def _raise(db: Connection, name: str, epoch: int) -> None:
    row = db.execute("SELECT epoch, closed FROM fences WHERE key = ?", [name]).fetchone()
    if row and row[0] > epoch:
        raise StoreError(
            f"the checkpoints of {name} have passed from incarnation {epoch} to {row[0]}; "
            "if another cluster uses this store, give each one's actors names of their own"
        )
    if row != (epoch, 0):  # a new master may have taken back an actor that the last one had given up
        db.execute(
            "INSERT INTO fences (key, epoch, closed) VALUES (?, ?, 0) "
            "ON CONFLICT (key) DO UPDATE SET epoch = excluded.epoch, closed = 0",
            [name, epoch],
        )
