"""An object's blocks on their way in: which are lacking, which are sound, and what they differ from."""

import hashlib
from collections import deque
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from typing import Any

from asyncluster.errors import CorruptObjectError, StoreError
from asyncluster.store import codec, index, threads
from asyncluster.store.index import Retry
from asyncluster.store.records import BLOCK_BYTES, FILE, FOLDER, VALUE, Block, Record
from asyncluster.store.storage import Staging, Storage


class Intake(Staging):
    """Unless it is ``trusted``, everything that comes is checked."""

    def __init__(self, storage: Storage, *, trusted: bool) -> None:
        super().__init__(storage)
        self._trusted = trusted

    def lacking(self, digests: Sequence[bytes], *, whole: bool = False) -> list[bytes]:
        """A stored block is read before it is counted on, so that nothing new is built on damage.

        With ``whole``, a difference does not count.
        """
        staged = {digest: where for digest in digests if (where := self.places.get(digest))}
        stored = self._storage.read([digest for digest in digests if digest not in staged])
        codecs = {digest: where.codec for digest, where in staged.items()} | {
            b.digest: b.codec for b in stored
        }
        return [d for d in digests if d not in codecs or (whole and codecs[d] == codec.DIFFERENCE)]

    def take(self, blocks: Sequence[Block]) -> None:
        """A difference whose base has gone is left out, which the commit then finds."""
        if not self._trusted:
            blocks = [block for block in blocks if self._content_of(block) is not None]
        self.put(blocks)

    def take_changed(self, blocks: Sequence[Block], earlier: Sequence[bytes | None]) -> None:
        """Each may be kept as a difference from its ``earlier`` block. Those that are trusted come raw."""
        with self._storage.database.reading() as db:  # a block that is being healed may be a base
            earlier = [None if index.place(db, b.digest) else e for b, e in zip(blocks, earlier, strict=True)]
        kept, whole = [], {}
        stored = {block.digest: block for block in self._storage.read(filter(None, earlier))}
        for block, digest in zip(blocks, earlier, strict=True):
            if (content := block.data if self._trusted else self._content_of(block)) is None:
                continue
            previous = stored.get(digest) if digest else None
            if previous and (difference := codec.encode_difference(block.digest, content, previous)):
                kept.append(difference)
            elif self._trusted:
                whole[block.digest] = content
            else:
                kept.append(block)
        self.put(kept + codec.encode(whole, True))

    def forget_differences(self) -> None:
        """After a commit that has to be tried again, since their bases may be what has gone."""
        self.places = {digest: where for digest, where in self.places.items() if not where.base}

    def check_record(self, new: Record, is_abandoned: Callable[[], bool]) -> None:
        if self._trusted:
            return
        if new.kind not in (FILE, VALUE, FOLDER):
            raise StoreError(f"this store knows no objects of the kind {new.kind!r}")
        if not new.fits_its_sha1() or (new.kind == FILE and self._file_sha1(new, is_abandoned) != new.sha1):
            raise StoreError(f"the content that arrived does not have the SHA-1 {new.sha1}")

    def _content_of(self, block: Block) -> Any:
        try:
            if not len(block.data) <= block.size <= BLOCK_BYTES:
                raise codec.DamagedBlock
            return codec.decode(self._with_base(block)).data
        except Retry:
            return None
        except codec.DamagedBlock:
            raise CorruptObjectError(
                f"block {block.digest.hex()} was damaged on its way to the store; add the content again"
            ) from None

    def _with_base(self, block: Block) -> Block:
        if not (link := codec.link_of(block)):
            return block
        if (base := self._read(link.base)).codec == codec.DIFFERENCE:
            raise Retry
        return block._replace(base=base)

    def _read(self, digest: bytes) -> Block:
        """Return a block that is staged or stored, without its base."""
        self._check_open()
        if where := self.places.get(digest):
            if block := self._storage.read_at(digest, where):
                return block
            raise StoreError("a block that was just written cannot be read back; check the disk")
        for block in self._storage.read([digest], with_bases=False):
            return block
        raise Retry

    def _file_sha1(self, new: Record, is_abandoned: Callable[[], bool]) -> str:
        """SHA-1 is serial, so other threads decode ahead of it."""
        with self._storage.database.reading() as db:
            query = "SELECT 1 FROM objects WHERE sha1 = ? AND blocks = ?"
            if db.execute(query, [new.sha1, new.table]).fetchone():
                return new.sha1
        running, ahead = hashlib.sha1(), deque[Future[Any]]()
        for digest, _ in new.rows():
            if is_abandoned():
                raise StoreError("the add has been abandoned")
            ahead.append(threads.cpu.submit(codec.decode, self._with_base(self._read(digest))))
            if len(ahead) > 4:
                running.update(ahead.popleft().result())
        for decoding in ahead:
            running.update(decoding.result())
        return running.hexdigest()
