"""Pack files: stored blocks end to end, written once and never changed.

The index alone says what a pack holds. Until it does, the pack belongs to a draft, whose writer
holds a lock on a marker file. The kernel drops that lock when the writer dies, and so the packs of
a dead writer can be told from those of a slow one without a clock.

The lock is of the kind that SQLite uses, since a ``flock`` does not cross machines on GPFS. That kind
belongs to a process, and ends when it closes any descriptor of the file, so a process never opens the
marker of a draft that it is writing.
"""

import contextlib
import errno
import fcntl
import os
import re
import shutil
import sys
from collections import deque
from collections.abc import Iterator, Sequence
from concurrent.futures import Future, wait
from pathlib import Path
from typing import Any

import numpy

from asyncluster._runtime import forks
from asyncluster.store import threads

PACK_BYTES = 16 << 20  # a pack is closed once it has this much, which bounds the cost of rewriting one
RESERVE_BYTES = 256 << 10
_MAX_UNSYNCED_PACKS = 8

_PACK_NAME = re.compile(r"[0-9a-f]{24}-\d+\.pack")
_DRAFT_NAME = re.compile(r"[0-9a-f]{24}")

_own_drafts: set[str] = set()
forks.in_child(_own_drafts.clear)


def sync(descriptor: int) -> None:
    if full := getattr(fcntl, "F_FULLFSYNC", None):  # on macOS, fsync stops short of the drive's cache
        with contextlib.suppress(OSError):
            fcntl.fcntl(descriptor, full)
            return
    os.fsync(descriptor)


def sync_folder(folder: Path) -> None:
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        sync(descriptor)
    except OSError as error:
        if error.errno != errno.EINVAL:  # a file system that does not sync folders
            raise
    finally:
        os.close(descriptor)


def make_folder(folder: Path, *, parents: bool = True) -> None:
    """Create ``folder``, durably."""
    if not folder.is_dir():
        if parents:
            make_folder(folder.parent)
        folder.mkdir(exist_ok=True)
        sync_folder(folder.parent)


class Packs:
    def __init__(self, store: Path) -> None:
        self.folder = store / "store.packs"
        self.drafts = self.folder / "drafts"
        self._reserve = self.folder / "reserve"

    def names(self) -> list[str]:
        return _listed(self.folder, _PACK_NAME)

    def draft_names(self) -> list[str]:
        return _listed(self.drafts, _DRAFT_NAME)

    def read(self, pack: str, start: int, size: int) -> bytes:
        """Return the bytes, or fewer if the pack is gone, cut short or unreadable."""
        if not _PACK_NAME.fullmatch(pack):
            return b""
        try:
            descriptor = os.open(f"{self.folder}/{pack}", os.O_RDONLY)
            try:
                return os.pread(descriptor, size, start)
            finally:
                os.close(descriptor)
        except OSError as error:
            if error.errno in (errno.ENOENT, errno.ESTALE, errno.EIO):
                return b""
            raise

    def read_cached(self, pack: str, start: int, size: int) -> memoryview | None:
        """Return the bytes only if the kernel has them all in memory, and can tell us so."""
        if sys.platform == "linux" and hasattr(os, "RWF_NOWAIT") and _PACK_NAME.fullmatch(pack):
            with contextlib.suppress(OSError):
                data = numpy.empty(size, numpy.uint8).data
                descriptor = os.open(f"{self.folder}/{pack}", os.O_RDONLY)
                try:
                    if os.preadv(descriptor, [data], start, os.RWF_NOWAIT) == size:
                        return data
                finally:
                    os.close(descriptor)
        return None

    def remove(self, pack: str) -> int:
        """Return the number of bytes freed."""
        size = 0
        if _PACK_NAME.fullmatch(pack):
            with contextlib.suppress(FileNotFoundError):
                size = (self.folder / pack).stat().st_size
                (self.folder / pack).unlink()
        return size

    def of_draft(self, draft: str) -> list[str]:
        """Return the draft's packs, last first, so that removing them in order leaves no gap."""
        found: list[str] = []
        while (self.folder / (pack := f"{draft}-{len(found)}.pack")).exists():
            found.append(pack)
        return found[::-1]

    @contextlib.contextmanager
    def abandoned(self, draft: str, *, is_local: bool) -> Iterator[bool]:
        """Say whether the draft's writer is gone. If so, its marker is removed after the block."""
        marker = self.drafts / draft
        if draft in _own_drafts:
            yield False
            return
        try:
            descriptor = os.open(marker, os.O_RDWR)
        except FileNotFoundError:
            descriptor = -1
        except PermissionError:  # another user's
            yield False
            return
        try:
            yield (is_gone := descriptor < 0 or _try_lock(descriptor, is_local))
            if is_gone:
                marker.unlink(missing_ok=True)
        finally:
            if descriptor >= 0:
                os.close(descriptor)

    def keep_reserve(self) -> None:
        """Hold some space back, because on a full disk even a delete must write to the index."""
        with contextlib.suppress(OSError):
            is_kept = self._reserve.exists() and self._reserve.stat().st_size == RESERVE_BYTES
            # It must not be what fills the disk.
            if not is_kept and shutil.disk_usage(self.folder).free > 4 * RESERVE_BYTES:
                self._reserve.write_bytes(os.urandom(RESERVE_BYTES))  # zeros might be compressed away

    def spend_reserve(self) -> bool:
        try:
            self._reserve.unlink()
        except OSError:
            return False
        return True


class Draft:
    """Packs that are being written. ``sizes`` has the length of each, by name."""

    def __init__(self, packs: Packs, *, is_local: bool) -> None:
        self.sizes: dict[str, int] = {}
        self._packs = packs
        self._pack, self._descriptor = "", -1
        self._syncing: deque[Future[None]] = deque()
        make_folder(packs.folder, parents=False)  # a store that has gone is not ours to begin again
        make_folder(packs.drafts, parents=False)
        while True:
            self.name = os.urandom(12).hex()
            self._marker = packs.drafts / self.name
            with contextlib.ExitStack() as holding:
                _own_drafts.add(self.name)
                holding.callback(_own_drafts.discard, self.name)
                self._lock = os.open(self._marker, os.O_RDWR | os.O_CREAT | os.O_EXCL, 0o666)
                holding.callback(os.close, self._lock)
                # A sweep may take the marker between its creation and this lock.
                if _try_lock(self._lock, is_local) and self._marker.exists():
                    self._holding = holding.pop_all()
                    return

    def append(self, blobs: Sequence[Any]) -> list[tuple[str, int]]:
        """Write the blobs, and return the pack and the offset of each."""
        if self._descriptor < 0 or self.sizes[self._pack] >= PACK_BYTES:
            self._finish_pack()
            self._pack = f"{self.name}-{len(self.sizes)}.pack"
            flags = os.O_WRONLY | os.O_CREAT | os.O_EXCL
            self._descriptor = os.open(self._packs.folder / self._pack, flags, 0o666)
            self.sizes[self._pack] = 0
        end = self.sizes[self._pack]
        places = []
        for blob in blobs:
            places.append((self._pack, end))
            rest = memoryview(blob)
            while rest:
                written = os.pwrite(self._descriptor, rest, end)
                rest, end = rest[written:], end + written
        self.sizes[self._pack] = end
        return places

    def seal(self) -> None:
        """Make every pack durable."""
        self._finish_pack(leave=0)
        sync_folder(self._packs.folder)
        self._marker.stat()  # fails if the store was removed meanwhile

    def close(self, *, settled: bool) -> None:
        """Unless every pack is ``settled``, in the index or removed, the marker stays for a sweep."""
        wait(self._syncing)
        with contextlib.suppress(OSError):
            if self._descriptor >= 0:
                os.close(self._descriptor)
        with self._holding:
            if settled:
                self._marker.unlink(missing_ok=True)
            fcntl.flock(self._lock, fcntl.LOCK_UN)  # a forked child may hold the descriptor too

    def _finish_pack(self, leave: int = _MAX_UNSYNCED_PACKS) -> None:
        """A full pack is synced in the background, so that the disk works while we compress."""
        descriptor, self._descriptor = self._descriptor, -1
        if descriptor >= 0:
            self._syncing.append(threads.syncs.submit(_sync_and_close, descriptor))
        while len(self._syncing) > leave:
            self._syncing[0].result()  # a failure stays, because a second sync may succeed without the data
            self._syncing.popleft()


def _sync_and_close(descriptor: int) -> None:
    try:
        sync(descriptor)
    finally:
        os.close(descriptor)


def _try_lock(descriptor: int, is_local: bool) -> bool:
    try:
        fcntl.lockf(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        # The first release knows only this kind. Elsewhere the two kinds see each other, and would collide.
        if is_local and sys.platform == "linux":
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except (BlockingIOError, PermissionError):
        return False
    return True


def _listed(folder: Path, pattern: re.Pattern[str]) -> list[str]:
    try:
        return [name for name in os.listdir(folder) if pattern.fullmatch(name)]
    except FileNotFoundError:
        return []
