"""The receiving side of shared memory: a slot becomes private arrays, by a copy-on-write mapping.

Mapping pages costs about as much as copying them, so a mapping that nobody wrote to is used again
for the slot's next frame. Writing to one costs several times a copy, so a receiver that does gets copies.
"""

import contextlib
import fcntl
import io
import mmap
import os
import resource
import weakref
from collections.abc import Sequence
from typing import Any

from asyncluster._runtime import forks
from asyncluster._runtime.lock import locked
from asyncluster._wire.buffers import allocate
from asyncluster._wire.frames import ProtocolError
from asyncluster._wire.shm import files
from asyncluster._wire.shm.files import OFFER, PLACE, TICKETS, layout, limit, reopen, set_lock, track

MAX_MAPPED = 32  # frames that a process keeps mapped; it copies the rest, so that they pin no slot
MAX_SPARE_MAPPINGS = 2  # for each connection

_COPIES_AFTER_A_WRITE = 100
# A page's entry in /proc/self/pagemap begins with three bits: present, swapped, and part of a file.
_SWAPPED, _OF_A_FILE = 1 << 62, 1 << 61

_leases: set[mmap.mmap] = set()  # a forked child keeps these, as it keeps the values
_receivers: weakref.WeakSet["ShmReceiver"] = weakref.WeakSet()


class InSlot(list[Any]):
    """A frame's buffers that are a mapping of the sender's slot, which is held for as long as they live."""

    file: io.FileIO
    arena: bytes
    offset: int
    capacity: int


class ShmReceiver:
    """One connection's view of its peer's arena."""

    def __init__(self) -> None:
        self._file: io.FileIO | None = None
        self._first_ticket, self._arena = 0, b""
        self._to_copy = 0
        self._spare: dict[int, mmap.mmap] = {}  # by offset, the least recently used first

    def __del__(self) -> None:
        self.close()

    @locked
    def accept(self, offer: bytes) -> None:
        """Open the arena if it is within reach. If not, the peer goes on using TCP."""
        pid, descriptor, first_ticket, name = OFFER.unpack(offer)
        if self._file or not limit():
            return
        with contextlib.suppress(OSError), contextlib.ExitStack() as stack:
            # The same numbers may mean anything on another host. O_PATH opens nothing of it yet.
            found = os.open(f"/proc/{pid}/fd/{descriptor}", os.O_PATH)
            stack.callback(os.close, found)
            if os.readlink(b"/proc/self/fd/%d" % found) == b"/memfd:asyncluster-%b (deleted)" % name:
                self._file, self._first_ticket = (
                    track(os.open(f"/proc/self/fd/{found}", os.O_RDONLY)),
                    first_ticket,
                )
                self._arena = name
                _receivers.add(self)
                set_lock(self._file, fcntl.F_RDLCK, first_ticket, TICKETS)

    def take(self, place: bytes, sizes: Sequence[int]) -> list[Any]:
        """Return a frame's buffers, private and writable."""
        ticket, offset, capacity = PLACE.unpack(place)
        *starts, size = layout(sizes)
        file = self._file
        if file is None or size > capacity or offset + capacity > os.fstat(file.fileno()).st_size:
            raise ProtocolError("a frame points outside the shared memory")
        try:
            if (memory := self._map(file, offset, capacity)) is not None:
                found = InSlot(
                    memory[start : start + each] for start, each in zip(starts, sizes, strict=True)
                )
                found.file, found.arena, found.offset, found.capacity = file, self._arena, offset, capacity
                return found
            return [_copy(file, offset + start, each) for start, each in zip(starts, sizes, strict=True)]
        finally:
            set_lock(file, fcntl.F_UNLCK, self._first_ticket, ticket + 1 - self._first_ticket)

    def close(self) -> None:
        file, self._file, self._spare = self._file, None, {}
        if file:
            file.close()

    def _map(self, file: io.FileIO, offset: int, capacity: int) -> Any:
        import numpy

        if self._to_copy or len(_leases) >= MAX_MAPPED:
            self._to_copy = max(0, self._to_copy - 1)
            return None
        try:
            if (mapping := self._spare.pop(offset, None)) is None:
                with reopen(file.fileno()) as unlocked:  # a mapping would keep that opening's locks
                    mapping = mmap.mmap(unlocked.fileno(), capacity, access=mmap.ACCESS_COPY, offset=offset)
            lease = files.lease(file, offset)
        except OSError:
            return None
        _leases.add(lease)
        memory = numpy.frombuffer(mapping, numpy.uint8)
        address, faults = memory.ctypes.data, _page_faults()
        finalizer = weakref.finalize(memory, self._give_back, lease, offset, mapping, address, faults)
        finalizer.atexit = False
        return memory

    def _give_back(
        self, lease: mmap.mmap, offset: int, mapping: mmap.mmap, address: int, faults: int
    ) -> None:
        """Called by the collector, on any thread."""
        _leases.discard(lease)
        lease.close()
        spare = self._spare
        with contextlib.suppress(OSError):
            if self._file is None:
                return
            # The first write to a page is a fault. Some sandboxes count none at all.
            if not 0 < faults == _page_faults() and _was_written(address, len(mapping)):
                self._to_copy = _COPIES_AFTER_A_WRITE
                return
            spare[offset] = mapping
            for oldest in list(spare)[:-MAX_SPARE_MAPPINGS]:
                spare.pop(oldest, None)


def _page_faults() -> int:
    usage = resource.getrusage(resource.RUSAGE_SELF)
    return usage.ru_minflt + usage.ru_majflt


def _was_written(address: int, size: int) -> bool:
    """Whether any page there has become this process's own."""
    import numpy

    with io.FileIO("/proc/self/pagemap") as pages:
        wanted = size // mmap.PAGESIZE * 8
        data = os.pread(pages.fileno(), wanted, address // mmap.PAGESIZE * 8)
    entries = numpy.frombuffer(data, numpy.uint64)
    own = (entries >= _SWAPPED) & (entries & numpy.uint64(_OF_A_FILE) == 0)
    return len(data) != wanted or bool(own.any())


def _copy(file: io.FileIO, offset: int, size: int) -> Any:
    buffer, done = allocate(size), 0
    while done < size:
        done += os.preadv(file.fileno(), [buffer.data[done:]], offset + done)
    return buffer


@forks.in_child
def _forget_in_child() -> None:
    for receiver in list(_receivers):
        receiver.close()
