"""What the two sides of shared memory agree on. `sender` explains it."""

import ctypes
import fcntl
import functools
import io
import itertools
import mmap
import os
import struct
import sys
import weakref
from collections.abc import Iterable, Iterator

from asyncluster._runtime import forks
from asyncluster._runtime.tasks import logger

LIMIT_VARIABLE = "ASYNCLUSTER_SHARED_MEMORY"  # MiB that a process may have in its arena; 0 for none
DEFAULT_LIMIT_MIB = 1024
ALIGNMENT = 64
TICKETS = 1 << 36  # for each peer
OFFER = struct.Struct("<IIQ16s")  # pid, descriptor, first ticket, the arena's name
PLACE = struct.Struct("<QQQ")  # ticket, and the slot's offset and capacity

_MFD_CLOEXEC = 1
_FLOCK = struct.Struct("hhqqi4x")
_files: weakref.WeakSet[io.FileIO] = weakref.WeakSet()
_warn_once = functools.cache(logger.warning)


def track(descriptor: int) -> io.FileIO:
    """Return a file that forked children close."""
    _files.add(file := io.FileIO(descriptor))
    return file


def create(name: str) -> io.FileIO:
    """Return a new file in memory. conda's builds of Python have no `os.memfd_create`."""
    descriptor = ctypes.CDLL(None, use_errno=True).memfd_create(name.encode(), _MFD_CLOEXEC)
    if descriptor < 0:
        raise OSError(code := ctypes.get_errno(), os.strerror(code))
    return track(descriptor)


def layout(sizes: Iterable[int]) -> Iterator[int]:
    """Yield where each buffer starts in a slot, and then where the last one ends."""
    return itertools.accumulate((-(-size // ALIGNMENT) * ALIGNMENT for size in sizes), initial=0)


def reopen(descriptor: int) -> io.FileIO:
    return io.FileIO(f"/proc/self/fd/{descriptor}")


def set_lock(file: io.FileIO, kind: int, start: int, length: int) -> None:
    fcntl.fcntl(file, fcntl.F_OFD_SETLK, _FLOCK.pack(kind, os.SEEK_SET, start, length, 0))


def lease(file: io.FileIO, offset: int) -> mmap.mmap:
    """Lock the byte at ``offset`` for as long as the mapping that this returns exists in any process.

    The lock belongs to an opening of the file, which a mapping keeps alive. So it outlasts a process's
    closing all its descriptors, as daemons do.
    """
    with reopen(file.fileno()) as opening:
        set_lock(opening, fcntl.F_RDLCK, offset, 1)
        return mmap.mmap(opening.fileno(), mmap.PAGESIZE, access=mmap.ACCESS_READ, offset=offset)


def is_locked(file: io.FileIO, byte: int) -> bool:
    found = fcntl.fcntl(file, fcntl.F_OFD_GETLK, _FLOCK.pack(fcntl.F_WRLCK, os.SEEK_SET, byte, 1, 0))
    return bool(_FLOCK.unpack(found)[0] != fcntl.F_UNLCK)


def limit() -> int:
    text = os.environ.get(LIMIT_VARIABLE, "").strip() or str(DEFAULT_LIMIT_MIB)
    if not text.isdecimal():
        _warn_once(f"asyncluster: ${LIMIT_VARIABLE} must be a number of MiB, not {text!r}; using none")
        return 0
    return int(text) << 20 if sys.platform == "linux" else 0


@forks.in_child
def _close_in_child() -> None:
    for file in list(_files):
        file.close()
