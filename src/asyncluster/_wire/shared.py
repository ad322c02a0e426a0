"""Large buffers through shared memory, between processes of one user on one machine.

A sender owns one *arena*: a file in memory that has no name, so it goes with its last user. It
offers the arena in-band, and a peer that can open it through ``/proc`` does so. From then on the
sender copies buffers into a *slot*, and the frame says where. The peer maps the slot copy-on-write.

A slot is reused, since fresh pages cost several times more than the copy. All that the sender needs
to know for that is in the peers' locks on the file, which the kernel keeps true through death and fork:

- A peer holds one byte for each frame that it has yet to take: its *tickets*.
- A mapping holds the slot's first byte, and takes that before the ticket is given up.

So a slot is free when first its tickets, and then its first byte, are found unlocked.
"""

import contextlib
import fcntl
import functools
import io
import itertools
import mmap
import os
import secrets
import struct
import sys
import time
import weakref
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

from asyncluster import _forks, _io_thread
from asyncluster._tasks import logger
from asyncluster._tensors import allocate
from asyncluster._wire import frames

LIMIT_VARIABLE = "ASYNCLUSTER_SHARED_MEMORY"  # MiB that a process may have in its arena; 0 for none
DEFAULT_LIMIT_MIB = 1024
MIN_SHARED_BYTES = 512 << 10  # of one frame's buffers; TCP is quicker below
MAX_SLOTS = 256
MAX_MAPPED = 32  # frames that a process keeps mapped; it copies the rest, so that they pin no slot
IDLE_SECONDS = 2.0  # after which a free slot goes back to the system

_ALIGNMENT = 64
_COPIES_AFTER_A_WRITE = 100
_PRESENT, _OF_A_FILE = 1 << 63, 1 << 61  # bits of a page's entry in /proc/self/pagemap
_TICKETS = 1 << 36  # for each peer
_FIRST_TICKET = 1 << 62  # beyond every slot
_FLOCK = struct.Struct("hhqqi4x")
_OFFER = struct.Struct("<IIQ16s")  # pid, descriptor, first ticket, the arena's name
_PLACE = struct.Struct("<QQ")  # ticket, offset


class Broadcast(list[memoryview]):
    """Buffers that go to several connections, and are copied once for all. Drop it when they are sent."""

    slot: "_Slot | None" = None

    @functools.cached_property
    def frozen(self) -> memoryview:
        """The bytes as they were when first asked for, for connections that share no memory."""
        return frames.snapshot(self)


@dataclass(eq=False)
class _Slot:
    arena: str
    offset: int
    memory: mmap.mmap
    writer: "weakref.ref[Broadcast]"
    tickets: list[int] = field(default_factory=list)
    used: float = 0.0


class _Arena:
    def __init__(self, limit: int) -> None:
        self.name = secrets.token_hex(8)
        self.peers = itertools.count(_FIRST_TICKET, _TICKETS)
        self._limit = limit
        self._slots: list[_Slot] = []  # the most recently used first
        self._end = 0
        self._lock = _io_thread.shared_lock()
        with _forks.lock:
            self.file = _track(os.memfd_create(f"asyncluster-{self.name}"))
        # Peers' mappings keep the whole file, so what they do not use must go now.
        weakref.finalize(self, _dismantle, self.file, self._slots)
        os.fchmod(self.file.fileno(), 0o400)
        self._check_locks()

    def _check_locks(self) -> None:
        """Some sandboxes' kernels accept these locks without keeping them."""
        with _reopen(self.file.fileno()) as other:
            _set_lock(other, fcntl.F_RDLCK, 0, 1)
            held = _is_locked(self.file, 0)
        if not held:
            raise OSError("locks on open files do not work here")

    def fill(self, buffers: Broadcast) -> _Slot | None:
        """Return a slot that holds ``buffers``, or None if there is no room."""
        if buffers.slot and buffers.slot.arena == self.name:
            return buffers.slot
        if self._lock._is_owned():  # type: ignore[attr-defined]  # a finaliser has interrupted us
            return None
        *starts, size = _layout(map(len, buffers))
        with self._lock:
            slot = self._claim(size, weakref.ref(buffers))
        if slot:
            with memoryview(slot.memory) as target:
                for start, buffer in zip(starts, buffers, strict=True):
                    target[start : start + len(buffer)] = buffer
            buffers.slot = slot
        return slot

    def _claim(self, size: int, writer: "weakref.ref[Broadcast]") -> _Slot | None:
        slots = self._slots
        slot = next((s for s in slots if size <= len(s.memory) <= 2 * size and _is_free(self.file, s)), None)
        if slot:
            slots.remove(slot)
        else:
            capacity = -(-(size + size // 8) // mmap.PAGESIZE) * mmap.PAGESIZE  # the next may be a bit larger
            if capacity <= self._limit and not self._has_room(capacity):
                _trim(self.file, slots, 0.0)
            if not self._has_room(capacity):
                return None
            try:
                # Reserved now, so that a lack of memory is an error here and not a SIGBUS in the copy.
                os.posix_fallocate(self.file.fileno(), self._end, capacity)
                flags = mmap.MAP_SHARED | mmap.MAP_POPULATE
                memory = mmap.mmap(self.file.fileno(), capacity, flags, offset=self._end)
            except OSError:
                return None
            slot = _Slot(self.name, self._end, memory, writer)
            self._end += capacity
            if not slots:
                _io_thread.call_soon(_trim_later, weakref.ref(self))
        slot.writer, slot.used = writer, time.monotonic()
        slots.insert(0, slot)
        return slot

    def _has_room(self, capacity: int) -> bool:
        in_use = sum(len(slot.memory) for slot in self._slots)
        return len(self._slots) < MAX_SLOTS and in_use + capacity <= self._limit

    def trim(self) -> bool:
        """Give idle slots back, and return whether any slot is left."""
        with self._lock:
            _trim(self.file, self._slots, IDLE_SECONDS)
            return bool(self._slots)


def _is_free(file: io.FileIO, slot: _Slot) -> bool:
    if slot.writer() is not None:
        return False
    while slot.tickets and not _is_locked(file, slot.tickets[-1]):
        slot.tickets.pop()
    return not slot.tickets and not _is_locked(file, slot.offset)


def _trim(file: io.FileIO, slots: list[_Slot], idle_seconds: float) -> None:
    now = time.monotonic()
    for slot in [slot for slot in slots if now - slot.used >= idle_seconds and _is_free(file, slot)]:
        slots.remove(slot)
        slot.memory.madvise(mmap.MADV_REMOVE)
        slot.memory.close()


def _trim_later(known: "weakref.ref[_Arena]") -> None:
    def trim() -> None:
        if (arena := known()) and not arena.file.closed and arena.trim():
            _trim_later(known)

    _io_thread.loop().call_later(IDLE_SECONDS, trim)


def _dismantle(file: io.FileIO, slots: list[_Slot]) -> None:
    if not file.closed:  # else this is a forked child
        with file:
            _trim(file, slots, 0.0)


class Outlet:
    """One connection's use of this process's arena. For one thread at a time."""

    def __init__(self) -> None:
        self._arena: _Arena | None = None
        self._offered = False
        self._ticket = 0

    @property
    def is_open(self) -> bool:
        """Whether the peer has taken up the offer."""
        return self._arena is not None and _is_locked(self._arena.file, self._ticket)

    def offer(self) -> bytes:
        """Return what to send so that the peer may open the arena: nothing, after the first time."""
        if self._offered:
            return b""
        self._offered = True
        self._arena = arena = _own_arena()
        if arena is None:
            return b""
        self._ticket = next(arena.peers)
        offer = _OFFER.pack(os.getpid(), arena.file.fileno(), self._ticket, arena.name.encode())
        return frames.encode_note(frames.OFFER, offer)

    def divert(self, buffers: Sequence[memoryview]) -> tuple[bytes, Sequence[memoryview]]:
        """Return what to send before a frame, and the buffers that still have to follow it."""
        if sum(map(len, buffers)) < MIN_SHARED_BYTES:
            return b"", buffers
        if self._arena is None or not self.is_open:
            return self.offer(), buffers
        cargo = buffers if isinstance(buffers, Broadcast) else Broadcast(buffers)
        if (slot := self._arena.fill(cargo)) is None:
            return b"", buffers
        ticket = self._ticket
        self._ticket += 1
        slot.tickets.append(ticket)
        return frames.encode_note(frames.PLACE, _PLACE.pack(ticket, slot.offset)), ()

    def close(self) -> None:
        self._arena, self._offered = None, True


class Inlet:
    """One connection's view of its peer's arena."""

    def __init__(self) -> None:
        self._file: io.FileIO | None = None
        self._first_ticket = 0
        self._to_copy = 0

    def __del__(self) -> None:
        self.close()

    def accept(self, offer: bytes) -> None:
        """Open the arena if it is within reach. If not, the peer goes on using TCP."""
        pid, descriptor, self._first_ticket, name = _OFFER.unpack(offer)
        if self._file or not _limit():
            return
        with contextlib.suppress(OSError), contextlib.ExitStack() as stack, _forks.lock:
            # The same numbers may mean anything on another host. O_PATH opens nothing of it yet.
            found = os.open(f"/proc/{pid}/fd/{descriptor}", os.O_PATH)
            stack.callback(os.close, found)
            if os.readlink(b"/proc/self/fd/%d" % found) == b"/memfd:asyncluster-%b (deleted)" % name:
                self._file = _track(os.open(f"/proc/self/fd/{found}", os.O_RDONLY))
                _set_lock(self._file, fcntl.F_RDLCK, self._first_ticket, _TICKETS)

    def take(self, place: bytes, sizes: Sequence[int]) -> list[Any]:
        """Return a frame's buffers, private and writable."""
        ticket, offset = _PLACE.unpack(place)
        *starts, size = _layout(sizes)
        file = self._file
        if file is None or offset + size > os.fstat(file.fileno()).st_size:
            raise frames.ProtocolError("a frame points outside the shared memory")
        if not self._to_copy and (memory := _map(file, offset, size)) is not None:
            buffers = [memory[start : start + each] for start, each in zip(starts, sizes, strict=True)]
            weakref.finalize(memory, self._learn, memory.ctypes.data + size // 2).atexit = False
        else:
            self._to_copy = max(0, self._to_copy - 1)
            buffers = [_copy(file, offset + start, each) for start, each in zip(starts, sizes, strict=True)]
        _set_lock(file, fcntl.F_UNLCK, self._first_ticket, ticket + 1 - self._first_ticket)
        return buffers

    def _learn(self, address: int) -> None:
        """Writing to a mapping costs several times a copy. So copy for a while if this page was written."""
        with contextlib.suppress(OSError), io.FileIO("/proc/self/pagemap") as pages:
            entry = os.pread(pages.fileno(), 8, address // mmap.PAGESIZE * 8)
            if int.from_bytes(entry, sys.byteorder) & (_PRESENT | _OF_A_FILE) == _PRESENT:
                self._to_copy = _COPIES_AFTER_A_WRITE

    def close(self) -> None:
        file, self._file = self._file, None
        if file:
            file.close()


def _map(file: io.FileIO, offset: int, size: int) -> Any:
    import numpy

    if len(_mapped) >= MAX_MAPPED:
        return None
    try:
        # The lock belongs to this opening of the file, which lasts as long as any mapping of it.
        with _reopen(file.fileno()) as lease:
            _set_lock(lease, fcntl.F_RDLCK, offset, 1)
            memory = mmap.mmap(lease.fileno(), size, access=mmap.ACCESS_COPY, offset=offset)
    except OSError:
        return None
    _mapped.add(memory)
    return numpy.frombuffer(memory, numpy.uint8)


def _copy(file: io.FileIO, offset: int, size: int) -> Any:
    buffer, done = allocate(size), 0
    while done < size:
        done += os.preadv(file.fileno(), [buffer.data[done:]], offset + done)
    return buffer


def _layout(sizes: Iterable[int]) -> Iterator[int]:
    """Yield where each buffer starts in a slot, and then where the last one ends."""
    return itertools.accumulate((-(-size // _ALIGNMENT) * _ALIGNMENT for size in sizes), initial=0)


def _reopen(descriptor: int) -> io.FileIO:
    return io.FileIO(f"/proc/self/fd/{descriptor}")


def _set_lock(file: io.FileIO, kind: int, start: int, length: int) -> None:
    fcntl.fcntl(file, fcntl.F_OFD_SETLK, _FLOCK.pack(kind, os.SEEK_SET, start, length, 0))


def _is_locked(file: io.FileIO, byte: int) -> bool:
    found = fcntl.fcntl(file, fcntl.F_OFD_GETLK, _FLOCK.pack(fcntl.F_WRLCK, os.SEEK_SET, byte, 1, 0))
    return bool(_FLOCK.unpack(found)[0] != fcntl.F_UNLCK)


def _limit() -> int:
    text = os.environ.get(LIMIT_VARIABLE, "").strip() or str(DEFAULT_LIMIT_MIB)
    if not text.isdecimal():
        _warn_once(f"asyncluster: ${LIMIT_VARIABLE} must be a number of MiB, not {text!r}; using none")
        return 0
    return int(text) << 20 if sys.platform == "linux" else 0


_warn_once = functools.cache(logger.warning)
_mapped: weakref.WeakSet[mmap.mmap] = weakref.WeakSet()
_files: weakref.WeakSet[io.FileIO] = weakref.WeakSet()
_arenas: weakref.WeakSet[_Arena] = weakref.WeakSet()  # the one that some connection is using, if any


def _track(descriptor: int) -> io.FileIO:
    _files.add(file := io.FileIO(descriptor))
    return file


def _own_arena() -> _Arena | None:
    if not (limit := _limit()):
        return None
    with _forks.lock, contextlib.suppress(OSError, AttributeError):  # some builds lack memfd_create
        _arenas.add(arena := next(iter(_arenas), None) or _Arena(limit))
        return arena
    return None


def _forget_in_child() -> None:
    """The child keeps the values that it inherited, and through their mappings their slots."""
    for file in list(_files):
        file.close()
    for arena in _arenas:
        for slot in arena._slots:
            with contextlib.suppress(BufferError):  # another thread was copying into it
                slot.memory.close()
    _arenas.clear()


os.register_at_fork(after_in_child=_forget_in_child)
