"""The back end's operations. They block, take and give plain data, and know nothing about values."""

import contextlib
import errno
import functools
import sqlite3
from collections.abc import Callable, Container, Iterator, Sequence
from typing import Any

from asyncluster.errors import CorruptObjectError, StoreError, passing
from asyncluster.store import codec, fences, index
from asyncluster.store.backend import BATCH_BLOCKS, BATCH_BYTES, Reply
from asyncluster.store.database import FILE_NAME, REPAIR, is_error
from asyncluster.store.index import Retry
from asyncluster.store.intake import Intake
from asyncluster.store.records import (
    PAGE_ROWS,
    Block,
    Checkpoint,
    Record,
    Version,
    check_name,
)
from asyncluster.store.repair import repair
from asyncluster.store.storage import Storage

_VERIFY_BYTES = 8 << 20


class Operations:
    """Serves one caller: each ``do_`` method is an operation. Unless ``trusted``, all input is checked.

    ``ended`` has the owners of checkpoints that are known to have ended.
    """

    def __init__(self, storage: Storage, *, trusted: bool, ended: Container[int] = ()) -> None:
        self._ended = ended
        self.is_abandoned = False  # the caller has gone, so long work may stop
        self._storage = storage
        self._database = storage.database
        self._trusted = trusted
        self._uploads: dict[int, Intake] = {}

    def serve(self, operation: str, args: Sequence[Any], blocks: Sequence[Block]) -> Reply:
        with self._explained():
            result = getattr(self, f"do_{operation}")(*args, *blocks)
        return result if isinstance(result, Reply) else Reply(result, [])

    def read_cached(self, digests: Sequence[bytes]) -> Iterator[Block] | None:
        with self._explained():
            return self._storage.read_cached(digests)

    def close(self) -> None:
        """Abandon every upload. No operation may be running."""
        for upload in list(self._uploads):
            self.do_abort(upload)

    @contextlib.contextmanager
    def _explained(self) -> Iterator[None]:
        folder = self._storage.folder
        try:
            yield
        except (OSError, sqlite3.Error) as error:
            if is_error(error, sqlite3.SQLITE_CORRUPT, sqlite3.SQLITE_NOTADB):
                raise CorruptObjectError(
                    f"the index {folder / FILE_NAME} is damaged ({error}); {REPAIR}"
                ) from error
            number, remedy = getattr(error, "errno", None), ""
            if number in (errno.ENOSPC, errno.EDQUOT) or is_error(error, sqlite3.SQLITE_FULL):
                remedy = "; free some space, for example with prune or delete"
            elif number == errno.EBUSY or is_error(error, sqlite3.SQLITE_BUSY):
                remedy = "; a stopped process may be holding its index"
            elif number in (errno.EEXIST, errno.ENOTDIR):
                remedy = "; a store is a folder, and a file is in its way"
            elif is_error(error, sqlite3.SQLITE_IOERR, sqlite3.SQLITE_CANTOPEN, sqlite3.SQLITE_READONLY):
                remedy = "; check that the folder is writable and that its disk has room"
            failure = StoreError(f"cannot use the store in {folder}: {error}{remedy}")
            raise (failure if self._trusted else passing(failure)) from error

    # Adding

    def do_begin(self, upload: int, is_foreign: bool = False) -> None:
        self._uploads.setdefault(upload, Intake(self._storage, trusted=self._trusted and not is_foreign))

    def do_abort(self, upload: int) -> None:
        if intake := self._uploads.pop(upload, None):
            intake.close()

    def do_lacking(self, upload: int, digests: Sequence[bytes], whole: bool = False) -> list[bytes]:
        return self._intake(upload).lacking(digests, whole=whole)

    def do_put(self, upload: int, *blocks: Block) -> None:
        self._intake(upload).take(blocks)

    def do_put_changed(self, upload: int, earlier: Sequence[bytes | None], *blocks: Block) -> None:
        self._intake(upload).take_changed(blocks, earlier)

    def do_commit(
        self,
        upload: int | None,
        fields: Sequence[Any],
        name: str | None,
        checkpoint_fields: Sequence[Any] | None,
        *blocks: Block,
    ) -> bool:
        """Make one reference. False means that blocks are missing, and the upload is still open."""
        new, checkpoint = Record(*fields), Checkpoint(*checkpoint_fields) if checkpoint_fields else None

        def change(db: sqlite3.Connection, add: Callable[[float], int]) -> None:
            checked = None if name is None else check_name(name)
            if checked and checkpoint:
                if checkpoint.owner in self._ended:
                    raise StoreError(f"the actor of {name} has ended, and takes no more checkpoints")
                fences.admit(db, checked, new.sha1, checkpoint)
            now = index.next_time(db, checked)
            index.add_ref(db, add(now), checked, now, checkpoint.owner if checkpoint else 0)
            if checked and checkpoint:
                fences.retain(db, checked, checkpoint.owner, checkpoint.keep)

        return self._commit(upload, new, blocks, change)

    def do_commit_version(self, upload: int, fields: Sequence[Any], version_fields: Sequence[Any]) -> bool:
        """As `do_commit`, for a reference of another store's."""
        version = Version(*version_fields)
        if version.name is not None:
            check_name(version.name)
        return self._commit(
            upload,
            Record(*fields),
            (),
            lambda db, add: index.insert_version(db, add(version.created), version),
        )

    def _commit(
        self,
        upload: int | None,
        new: Record,
        blocks: Sequence[Block],
        change: Callable[[sqlite3.Connection, Callable[[float], int]], None],
    ) -> bool:
        """``change`` gets a function that adds the object with a time, and returns its id."""
        intake = Intake(self._storage, trusted=self._trusted) if upload is None else self._intake(upload)

        def add(db: sqlite3.Connection, created: float) -> int:
            if not index.has_blocks(db, new, intake.places):
                raise Retry  # deleted since the caller asked
            return index.add_object(db, new, intake.places, created)

        try:
            if blocks:
                lacking = set(intake.lacking([block.digest for block in blocks]))
                intake.take([block for block in blocks if block.digest in lacking])
            intake.check_record(new, lambda: self.is_abandoned)
            intake.commit(lambda db: change(db, functools.partial(add, db)))
        except Retry:
            intake.forget_differences()
            return False
        finally:
            if upload is None:
                intake.close()
        self._uploads.pop(upload or 0, None)
        self._storage.tidy()
        return True

    def _intake(self, upload: int) -> Intake:
        if intake := self._uploads.get(upload):
            return intake
        raise StoreError("the add has been abandoned")

    # Reading

    def do_open(self) -> float:
        """Return when the store was created."""
        with self._database.reading() as db:
            return float(db.execute("SELECT created FROM meta").fetchone()[0])

    def do_identity(self) -> tuple[float, int]:
        """Return what changes when the index is replaced, even by a copy of itself."""
        return self.do_open(), self._database.replacements

    def do_find(self, ref: str) -> tuple[Record, float]:
        with self._database.reading() as db:
            return index.record(db, index.find(db, ref))

    def do_fetch(self, digests: Sequence[bytes], with_bases: bool = True) -> Reply:
        """Damaged and missing blocks are left out."""
        blocks, total = [], 0
        for block in self._storage.read(digests[:BATCH_BLOCKS], with_bases=with_bases):
            if total >= BATCH_BYTES:
                raise StoreError("too many blocks were asked for at once")
            blocks.append(block)
            total += block.size
        return Reply(None, blocks)

    def do_stat(self, ref: str) -> tuple[Any, ...]:
        with self._database.reading() as db:
            return index.describe(db, index.find(db, ref))

    def do_page(self, before: int, name: str | None) -> list[tuple[Any, ...]]:
        with self._database.reading() as db:
            return index.page(db, before, name)

    def do_versions(self, after: int) -> list[tuple[Any, ...]]:
        with self._database.reading() as db:
            return index.versions(db, after)

    def do_complete(self, prefix: str) -> list[str]:
        """Return a few of the SHA-1s that begin with ``prefix``."""
        with self._database.reading() as db:
            query = "SELECT sha1 FROM objects WHERE sha1 >= ? AND sha1 < ? LIMIT 5"
            return [sha1 for (sha1,) in db.execute(query, [prefix, prefix + "g"])]

    def do_usage(self, ref: str | None) -> tuple[int, int, int]:
        with self._database.reading() as db:
            return index.usage(db, ref)

    # Freeing

    def do_delete(self, ref: str) -> None:
        self._storage.free(lambda db: index.delete(db, ref))
        self._storage.tidy(rebase=True)

    def do_drop_version(self, fields: Sequence[Any]) -> None:
        self._storage.free(
            lambda db: index.drop(db, filter(None, [index.find_version(db, Version(*fields))]))
        )
        self._storage.tidy()

    def do_hold(self, name: str | None) -> Version | None:
        held = self._storage.free(lambda db: index.hold(db, name))
        self._storage.tidy()
        return held

    def do_prune(self, name: str, keep: int) -> int:
        dropped = self._storage.free(lambda db: fences.prune(db, name, keep, self._ended))
        self._storage.tidy(rebase=True)
        return dropped

    def do_sweep(self) -> None:
        self._storage.sweep()

    def do_gc(self) -> int:
        return self._storage.collect()

    # Fences

    def do_claim(self, name: str, epoch: int) -> fences.Last:
        with self._database.writing() as db:
            return fences.claim(db, name, epoch)

    def do_resume(self, name: str, sha1: str, checkpoint_fields: Sequence[Any]) -> bool:
        with self._database.writing() as db:
            return fences.resume(db, name, sha1, Checkpoint(*checkpoint_fields))

    def do_find_checkpoint(self, name: str, sha1: str | None) -> tuple[str, int] | None:
        with self._database.reading() as db:
            return fences.find(db, name, sha1)

    def do_highest_epoch(self) -> int:
        with self._database.reading() as db:
            return fences.highest_epoch(db)

    def do_open_fences(self) -> list[tuple[str, int, int | None]]:
        with self._database.reading() as db:
            return fences.list_open(db)

    def do_close_fence(self, name: str, epoch: int, discarded_owner: int | None) -> None:
        def change(db: sqlite3.Connection) -> None:
            fences.close(db, name, epoch)
            if discarded_owner:
                fences.retain(db, name, discarded_owner, 0)

        self._storage.free(change)
        self._storage.tidy()

    # Verifying

    def do_check_objects(self, after: int) -> tuple[int, list[str]]:
        """Return where to go on from, or 0, and those of the next objects whose records are unsound."""
        with self._database.reading() as db:
            if not after and (verdict := db.execute("PRAGMA quick_check(1)").fetchone()[0]) != "ok":
                raise CorruptObjectError(f"the index is damaged ({verdict}); {REPAIR}")
            query = "SELECT id FROM objects WHERE id > ? ORDER BY id LIMIT ?"
            ids = [row[0] for row in db.execute(query, [after, PAGE_ROWS])]
            damaged = [
                each.sha1
                for each, _ in (index.record(db, object_id) for object_id in ids)
                if not (index.has_blocks(db, each, {}) and each.fits_its_sha1())
            ]
        return (ids[-1] if ids else 0), damaged

    def do_next_blocks(self, after: int) -> tuple[int, list[bytes], int]:
        """Return where to go on from, the digests of the next few blocks, and their size."""
        digests, total = [], 0
        with self._database.reading() as db:
            query = "SELECT rowid, digest, size FROM blocks WHERE rowid > ? ORDER BY rowid LIMIT ?"
            for row, digest, size in db.execute(query, [after, BATCH_BLOCKS]).fetchall():
                if total < _VERIFY_BYTES:
                    digests.append(digest)
                    after, total = row, total + size
        return after, digests, total

    def do_check_blocks(self, digests: Sequence[bytes]) -> list[tuple[Any, ...]]:
        """Describe the objects that need those of the blocks that are damaged."""
        unsound = self._unsound(digests)
        with self._database.reading() as db:
            bases = [where.base for digest in unsound if (where := index.place(db, digest)) and where.base]
        unsound |= self._unsound(bases)
        self._condemn(unsound)
        with self._database.reading() as db:
            unsound.update([each for digest in unsound for each in index.dependents(db, digest)])
            touched = {object_id for digest in unsound for object_id in index.objects_with(db, digest)}
            return [index.describe(db, object_id) for object_id in sorted(touched, reverse=True)]

    def do_repair(self) -> tuple[bool, bool]:
        return repair(self._storage)

    def _unsound(self, digests: Sequence[bytes]) -> set[bytes]:
        return set(digests) - {block.digest for block in self._storage.read(digests) if _is_sound(block)}

    def _condemn(self, unsound: set[bytes]) -> None:
        """An add trusts the checksum, so spoil that of any block whose damage only the hash could find."""
        for block in self._storage.read(unsound):
            if not _is_sound(block) and (not block.base or _is_sound(block.base)):
                with contextlib.suppress(sqlite3.OperationalError), self._database.writing() as db:
                    query = "UPDATE blocks SET crc = -1 WHERE digest = ? AND crc = ?"
                    db.execute(query, [block.digest, codec.checksum(block.data)])


def _is_sound(block: Block) -> bool:
    try:
        codec.decode(block)
    except codec.DamagedBlock:
        return False
    return True
