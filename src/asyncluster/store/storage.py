"""The index and the packs together: the order of their writes is what makes the store crash-proof.

- A pack is durable before the index names it, and is removed only after the index has let go of it.
- A reader takes no lock on a pack. If one vanishes under it, it asks the index again.
- Whatever a crash leaves behind is unreferenced, so nothing needs repair before the store is used.
"""

import contextlib
import sqlite3
import threading
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import wait
from pathlib import Path
from typing import TypeVar

from asyncluster._runtime.tasks import logger
from asyncluster.errors import StoreError
from asyncluster.store import catalog, codec, fences, index, threads
from asyncluster.store.database import Database, is_error
from asyncluster.store.index import Place, Retry
from asyncluster.store.packs import Draft, Packs
from asyncluster.store.records import Block

T = TypeVar("T")

MAX_INLINE_BYTES = 64 << 10  # an add that brings no more than this keeps its blocks in the index
_REBASE_BYTES = 64 << 20  # in one transaction, which is the room that it needs


class Storage:
    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.database = Database(folder)
        self.packs = Packs(folder)

    def read(self, digests: Iterable[bytes], *, with_bases: bool = True) -> Iterator[Block]:
        """Yield those of the blocks that are here, with stored bytes that pass their checksum."""
        for found in self._locate(digests, with_bases):
            while not (block := self._read_found(*found)):
                before, (found,) = found, self._locate([found[0]], with_bases)
                if found == before:
                    break
            else:
                yield block

    def read_cached(self, digests: Iterable[bytes]) -> Iterator[Block] | None:
        """Yield the leading blocks that are in memory, and leave the rest, and every fault, to `read`.

        Iterating waits for no lock and no disk, so the thread that decodes a block can read it too, which
        is quicker than handing it over. That checks its hash, so no checksum is taken.
        Over a network even opening a pack may hang, so none is tried.
        """
        if not self.database.is_local:
            return None
        places = self._locate(digests, with_bases=True)

        def blocks() -> Iterator[Block]:
            for found in places:
                if not (block := self._read_found(*found, only_cached=True)):
                    return
                yield block

        return blocks()

    def _locate(self, digests: Iterable[bytes], with_bases: bool) -> list[tuple[bytes, list[Place | None]]]:
        """Give each block's place, and then that of its base."""
        found = []
        with self.database.reading() as db:
            for digest in digests:
                where = index.place(db, digest)
                bases = [index.place(db, where.base)] if where and where.base and with_bases else []
                found.append((digest, [where, *bases]))
        return found

    def _read_found(
        self, digest: bytes, places: list[Place | None], only_cached: bool = False
    ) -> Block | None:
        where, *rest = places
        block = self.read_at(digest, where, only_cached=only_cached) if where else None
        if not (block and rest and where and where.base):
            return block
        base = self._read_found(where.base, rest, only_cached)
        return block._replace(base=base) if base else None

    def read_at(self, digest: bytes, where: Place, *, only_cached: bool = False) -> Block | None:
        read = self.packs.read_cached if only_cached else self.packs.read
        data = read(where.pack, where.start or 0, where.stored) if where.pack else where.data
        if (
            isinstance(data, bytes | memoryview)
            and data
            and (only_cached or codec.checksum(data) == where.crc)
        ):
            return Block(digest, where.size, where.codec, data)
        return None

    def free(self, change: Callable[[sqlite3.Connection], T]) -> T:
        """Run a transaction that leads to free space, and so has to work on a full disk too."""
        remedies = [self.database.rewind_log, self.packs.spend_reserve]
        while True:
            is_committing = False
            try:
                with self.database.writing(is_freeing=True) as db:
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

    def tidy(self, *, rebase: bool = False) -> None:
        """Free the space that a change has left unused. The change stands even if this fails."""
        try:
            self._compact("4 * live < 3 * size")
            if rebase and self._replace_bare_bases() is not None:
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
        freed += self.sweep() + self._compact("live = 0") - (self._replace_bare_bases() or 0)
        freed += self._compact("live < size")
        self.free(catalog.renew)
        self.database.shrink(fully=True)
        return max(freed, 0)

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

    def _replace_bare_bases(self) -> int | None:
        """Have bases that no object lists go. Return how many bytes that wrote, or None if there are none.

        The newest of a base's differences becomes the base of the others, as it is likely to stay longest.
        """
        with self.database.reading() as db:
            families = {base: index.dependents(db, base) for base in index.bare_bases(db)}
        bases, written = deque(families), 0
        while bases:
            with contextlib.closing(Staging(self, inline_bytes=0)) as staging, contextlib.suppress(Retry):
                while bases and staging.size < _REBASE_BYTES:
                    some = [families[bases.popleft()] for _ in range(min(len(bases), 2 * threads.CORES))]
                    running = [threads.cpu.submit(self._rebase, family, staging) for family in some]
                    wait(running)
                    for each in running:
                        each.result()

                def replace(db: sqlite3.Connection, places: dict[bytes, Place] = staging.places) -> None:
                    index.delete_unused(db, [*places, *index.enter_blocks(db, places)])

                if staging.places:
                    staging.commit(replace)
                    written += staging.size
        return written if families else None

    def _rebase(self, family: list[bytes], staging: "Staging") -> None:
        base = None
        for block in self.read(family):
            with contextlib.suppress(codec.DamagedBlock):
                content = codec.decode(block).data
                new = codec.encode_difference(block.digest, content, base) if base else None
                if not new:
                    new = base = codec.encode({block.digest: content}, True)[0]
                staging.put([new])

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
            return staging.size


def _unplaced(block: Block) -> Place:
    link, crc = codec.link_of(block), codec.checksum(block.data)
    return Place(block.size, block.codec, len(block.data), crc, None, None, None, link.base if link else None)


class Staging:
    """Blocks on their way in, from any threads. Nothing is left of them unless `commit` succeeds."""

    def __init__(self, storage: Storage, inline_bytes: int = MAX_INLINE_BYTES) -> None:
        self.places: dict[bytes, Place] = {}
        self.size = 0
        self._storage = storage
        self._inline_bytes = inline_bytes
        self._draft: Draft | None = None
        self._lock = threading.RLock()
        self._closed = False
        self._failure: OSError | None = None
        self._in_doubt = False

    def put(self, blocks: Sequence[Block]) -> None:
        if not blocks:
            return
        places = [_unplaced(block) for block in blocks]
        with self._lock:
            self._check_open()
            self.size += sum(where.stored for where in places)
            if self.size <= self._inline_bytes:
                for block, where in zip(blocks, places, strict=True):
                    self.places[block.digest] = where._replace(data=bytes(block.data))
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
            for block, where, (pack, start) in zip(blocks, places, spots, strict=True):
                self.places[block.digest] = where._replace(pack=pack, start=start)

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
