"""The index and the packs together: the order of their writes is what makes the store crash-proof.

- A pack is durable before the index names it, and is removed only after the index has let go of it.
- A reader takes no lock on a pack. If one vanishes under it, it asks the index again.
- Whatever a crash leaves behind is unreferenced, so nothing needs repair before the store is used.
"""

import contextlib
import sqlite3
import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import TypeVar

from asyncluster._runtime.tasks import logger
from asyncluster.errors import StoreError
from asyncluster.store import codec, fences, index
from asyncluster.store.database import Database, is_error
from asyncluster.store.index import Place
from asyncluster.store.packs import Draft, Packs
from asyncluster.store.records import Block

T = TypeVar("T")

MAX_INLINE_BYTES = 64 << 10  # an add that brings no more than this keeps its blocks in the index


class Storage:
    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.database = Database(folder)
        self.packs = Packs(folder)

    def read(self, digests: Iterable[bytes]) -> Iterator[Block]:
        """Yield those of the blocks that are here, with stored bytes that pass their checksum."""
        for digest, where in self._locate(digests):
            while where:
                if block := self.read_at(digest, where):
                    yield block
                    break
                with self.database.reading() as db:
                    moved = index.place(db, digest)
                where = moved if moved != where else None

    def read_cached(self, digests: Iterable[bytes]) -> Iterator[Block] | None:
        """Yield the leading blocks that are in memory, and leave the rest, and every fault, to `read`.

        Iterating waits for no lock and no disk, so the thread that decodes a block can read it too, which
        is quicker than handing it over. Over a network even opening a pack may hang, so none is tried.
        """
        if not self.database.is_local:
            return None
        places = self._locate(digests)

        def blocks() -> Iterator[Block]:
            for digest, where in places:
                if not where or not (block := self.read_at(digest, where, only_cached=True)):
                    return
                yield block

        return blocks()

    def _locate(self, digests: Iterable[bytes]) -> list[tuple[bytes, Place | None]]:
        with self.database.reading() as db:
            return [(digest, index.place(db, digest)) for digest in digests]

    def read_at(self, digest: bytes, where: Place, *, only_cached: bool = False) -> Block | None:
        read = self.packs.read_cached if only_cached else self.packs.read
        data = read(where.pack, where.start or 0, where.stored) if where.pack else where.data
        if isinstance(data, bytes | memoryview) and data and codec.checksum(data) == where.crc:
            return Block(digest, where.size, where.codec, data)
        return None

    def free(self, change: Callable[[sqlite3.Connection], T]) -> T:
        """Run a transaction that leads to free space, and so has to work on a full disk too."""
        remedies = [self.database.rewind_log, self.packs.spend_reserve]
        while True:
            is_committing = False
            try:
                with self.database.writing() as db:
                    result = change(db)
                    is_committing = True
                return result
            except sqlite3.OperationalError as error:
                is_full = is_error(error, sqlite3.SQLITE_FULL)
                # No room for the log's shared memory is reported as an I/O error.
                is_full |= is_error(error, sqlite3.SQLITE_IOERR) and not is_committing
                while is_full and remedies:
                    if remedies.pop(0)():
                        break
                else:
                    raise

    def tidy(self) -> None:
        """Free the space that a change has left unused. The change stands even if this fails."""
        try:
            self._compact("4 * live < 3 * size")
            self.database.shrink()
        except (OSError, sqlite3.Error, StoreError) as error:
            logger.warning("the store in %s will free its unused space later: %s", self.folder, error)

    def collect(self) -> int:
        """Free every byte of the packs that no object uses, and return how many that was."""
        by_draft: dict[str, list[str]] = {}
        with self.database.reading() as db:
            known = {name for (name,) in db.execute("SELECT name FROM packs")}
        for pack in set(self.packs.names()) - known:
            by_draft.setdefault(pack.partition("-")[0], []).append(pack)
        freed = sum(self._sweep_draft(draft, packs) for draft, packs in by_draft.items())
        self.free(fences.remove_unused)
        freed += self.sweep() + self._compact("live < size")
        self.database.shrink(fully=True)
        return freed

    def sweep(self) -> int:
        """Remove what dead writers have left. It looks at the drafts only, however large the store is."""
        return sum(self._sweep_draft(draft, []) for draft in self.packs.draft_names())

    def _sweep_draft(self, draft: str, seen: list[str]) -> int:
        with self.packs.abandoned(draft, is_local=self.database.is_local) as is_gone:
            packs = is_gone and dict.fromkeys([*self.packs.of_draft(draft), *seen])
            if not packs:
                return 0

            def unknown(db: sqlite3.Connection) -> list[str]:
                # The dead writer's commit may lie whole in the log but unannounced, where a later
                # recovery would find it. Writing anything overwrites it, and so settles the matter.
                db.execute("UPDATE meta SET sweeps = sweeps + 1")
                query = "SELECT 1 FROM packs WHERE name = ?"
                return [pack for pack in packs if not db.execute(query, [pack]).fetchone()]

            return sum(map(self.packs.remove, self.free(unknown)))

    def _compact(self, condition: str) -> int:
        with self.database.reading() as db:
            chosen = sorted(db.execute(f"SELECT live, name FROM packs WHERE {condition}"))
        # Empty packs go first, which makes room for rewriting the others.
        freed = self._remove([pack for live, pack in chosen if not live])
        for live, pack in chosen:
            if live:
                freed -= self._move_out_of(pack)
                freed += self._remove([pack])
        return freed

    def _remove(self, packs: list[str]) -> int:
        """Remove those of the packs that are empty. No block ever moves into an existing pack."""
        if not packs:
            return 0
        with self.database.reading() as db:
            query = "SELECT 1 FROM blocks WHERE pack = ? LIMIT 1"
            empty = [pack for pack in packs if not db.execute(query, [pack]).fetchone()]
        freed = sum(map(self.packs.remove, empty))

        def forget(db: sqlite3.Connection) -> bool:
            db.executemany("DELETE FROM packs WHERE name = ?", zip(empty))
            return bool(db.execute("SELECT 1 FROM packs LIMIT 1").fetchone())

        if self.free(forget):
            self.packs.keep_reserve()
        else:
            self.packs.spend_reserve()
        return freed

    def _move_out_of(self, pack: str) -> int:
        """Copy the pack's sound blocks to a new one, and return the size of that."""
        with self.database.reading() as db:
            places = index.places_in(db, pack)
        with contextlib.closing(Staging(self, inline_bytes=0)) as staging:
            staging.put([block for each in places.items() if (block := self.read_at(*each))])

            def move(db: sqlite3.Connection) -> None:
                db.executemany(
                    "UPDATE blocks SET pack = ?, start = ? WHERE digest = ? AND pack = ?",
                    ((new.pack, new.start, digest, pack) for digest, new in staging.places.items()),
                )

            if staging.places:
                staging.commit(move)
            return sum(where.stored for where in staging.places.values())


class Retry(Exception):
    """Rolls a commit back, and leaves its staging open for another."""


class Staging:
    """Blocks on their way in, from any threads. Nothing is left of them unless `commit` succeeds."""

    def __init__(self, storage: Storage, inline_bytes: int = MAX_INLINE_BYTES) -> None:
        self.places: dict[bytes, Place] = {}
        self._storage = storage
        self._room = inline_bytes
        self._draft: Draft | None = None
        self._lock = threading.RLock()
        self._closed = False
        self._failure: OSError | None = None
        self._in_doubt = False

    def put(self, blocks: Sequence[Block]) -> None:
        if not blocks:
            return
        heads = [(block.size, block.codec, len(block.data), codec.checksum(block.data)) for block in blocks]
        with self._lock:
            self._check_open()
            self._room -= sum(len(block.data) for block in blocks)
            if self._room >= 0:
                for block, head in zip(blocks, heads, strict=True):
                    self.places[block.digest] = Place(*head, None, None, bytes(block.data))
                return
            if not self._draft:
                self._storage.sweep()
                self._draft = Draft(self._storage.packs, is_local=self._storage.database.is_local)
            try:
                spots = self._draft.append([block.data for block in blocks])
            except OSError as error:
                self._failure = error
                self.close()
                raise
            for block, head, spot in zip(blocks, heads, spots, strict=True):
                self.places[block.digest] = Place(*head, *spot, None)

    def read(self, digest: bytes) -> Block:
        """Return a block that is staged or stored."""
        self._check_open()
        if where := self.places.get(digest):
            if block := self._storage.read_at(digest, where):
                return block
            raise StoreError("a block that was just written cannot be read back; check the disk")
        for block in self._storage.read([digest]):
            return block
        raise Retry

    def commit(self, change: Callable[[sqlite3.Connection], None]) -> None:
        """Make the packs durable, and then enter them in one transaction with ``change``."""
        with self._lock:
            self._check_open()
            if self._draft:
                self._draft.seal()
                self._storage.packs.keep_reserve()
            with self._storage.database.writing() as db:
                index.add_packs(db, self._draft.sizes if self._draft else {})
                change(db)
                self._in_doubt = True
            self._closed = True
            draft, self._draft = self._draft, None
            if draft:
                with contextlib.suppress(OSError):
                    draft.close(settled=True)

    def close(self) -> None:
        with self._lock:
            self._closed = True
            draft, self._draft = self._draft, None
        if draft:
            # What cannot be removed now is left to the next sweep.
            with contextlib.suppress(OSError, sqlite3.Error, StoreError):
                try:
                    for pack in [] if self._in_doubt else reversed(draft.sizes):
                        self._storage.packs.remove(pack)
                finally:
                    draft.close(settled=False)
                self._storage.sweep()

    def _check_open(self) -> None:
        if self._closed:
            raise self._failure or StoreError("the add has been abandoned")
