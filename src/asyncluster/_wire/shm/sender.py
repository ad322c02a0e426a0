"""Large buffers through shared memory, between processes of one user on one machine.

A sender owns one *arena*: a file in memory that has no name, so it goes with its last user. It
offers the arena in-band, and a peer that can open it through ``/proc`` does so. From then on the
sender copies buffers into a *slot*, and the frame says where. The peer's side is in `receiver`.

A slot is reused, since fresh pages cost several times more than the copy. All that the sender needs
to know for that is in the peers' locks on the file, which the kernel keeps true through death and fork:

- A peer holds one byte for each frame that it has yet to take: its *tickets*.
- A received value holds the slot's first byte, and takes that before the ticket is given up.

So a slot is free when first its tickets, and then its first byte, are found unlocked.
"""

import atexit
import contextlib
import io
import itertools
import mmap
import os
import secrets
import time
import weakref
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import cast

from asyncluster._runtime import forks, io_thread
from asyncluster._runtime.lock import locked
from asyncluster._wire import frames
from asyncluster._wire.buffers import Broadcast
from asyncluster._wire.shm.files import (
    OFFER,
    PLACE,
    TICKETS,
    create,
    is_locked,
    layout,
    lease,
    limit,
)
from asyncluster.errors import ResourceError

MIN_SHARED_BYTES = 512 << 10  # of one frame's buffers; TCP is quicker below
MAX_SLOTS = 256
IDLE_SECONDS = 2.0  # after which a free slot goes back to the system

_FIRST_TICKET = 1 << 62  # beyond every slot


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
        self.peers = itertools.count(_FIRST_TICKET, TICKETS)
        self._limit = limit
        self._slots: list[_Slot] = []  # the most recently used first
        self._end = mmap.PAGESIZE  # the first page is for `_probe`
        self.file = create(f"asyncluster-{self.name}")
        # Peers' mappings keep the whole file, so what they do not use must go now.
        weakref.finalize(self, _close_arena, self.file, self._slots).atexit = False
        os.fchmod(self.file.fileno(), 0o400)
        self._probe()

    def _probe(self) -> None:
        """Take a page through the whole life of a slot. Sandboxes' kernels refuse or ignore parts of that."""
        os.posix_fallocate(self.file.fileno(), 0, mmap.PAGESIZE)
        with mmap.mmap(self.file.fileno(), mmap.PAGESIZE) as page:
            page[0] = 1
            with lease(self.file, 0):
                was_locked = is_locked(self.file, 0)
            page.madvise(mmap.MADV_REMOVE)
            if not was_locked or is_locked(self.file, 0) or page[0]:
                raise OSError("shared memory does not work here")
            page.madvise(mmap.MADV_REMOVE)

    def fill(self, buffers: Broadcast) -> _Slot | None:
        """Return a slot that holds ``buffers``, or None if there is no room."""
        if buffers.slot and buffers.slot.arena == self.name:
            return cast(_Slot, buffers.slot)
        *starts, size = layout(map(len, buffers))
        if slot := self._claim(size, weakref.ref(buffers)):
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
                io_thread.call_soon(_trim_later, weakref.ref(self))
        slot.writer, slot.used = writer, time.monotonic()
        slots.insert(0, slot)
        return slot

    def _has_room(self, capacity: int) -> bool:
        in_use = sum(len(slot.memory) for slot in self._slots)
        return len(self._slots) < MAX_SLOTS and in_use + capacity <= self._limit

    @locked
    def trim(self) -> bool:
        """Give idle slots back, and return whether any slot is left."""
        _trim(self.file, self._slots, IDLE_SECONDS)
        return bool(self._slots)


def _is_free(file: io.FileIO, slot: _Slot) -> bool:
    if slot.writer() is not None:
        return False
    while slot.tickets and not is_locked(file, slot.tickets[-1]):
        slot.tickets.pop()
    return not slot.tickets and not is_locked(file, slot.offset)


def _trim(file: io.FileIO, slots: list[_Slot], idle_seconds: float) -> None:
    now = time.monotonic()
    for slot in [slot for slot in slots if now - slot.used >= idle_seconds and _is_free(file, slot)]:
        slots.remove(slot)
        slot.memory.madvise(mmap.MADV_REMOVE)
        slot.memory.close()


def _trim_later(known: "weakref.ref[_Arena]") -> None:
    def trim() -> None:
        if (arena := known()) and arena.trim():
            _trim_later(known)

    io_thread.loop().call_later(IDLE_SECONDS, trim)


def _close_arena(file: io.FileIO, slots: list[_Slot]) -> None:
    if not file.closed:  # else this is a forked child
        with file:
            _trim(file, slots, 0.0)


class ShmSender:
    """One connection's use of this process's arena. Used under the lock."""

    def __init__(self) -> None:
        self._arena: _Arena | None = None
        self._offered = False
        self._ticket = 0

    @property
    def is_open(self) -> bool:
        """Whether the peer has taken up the offer."""
        return self._arena is not None and is_locked(self._arena.file, self._ticket)

    def offer(self) -> bytes:
        """Return what to send so that the peer may open the arena: nothing, after the first time."""
        if self._offered:
            return b""
        self._offered = True
        self._arena = arena = _own_arena()
        if arena is None:
            return b""
        self._ticket = next(arena.peers)
        offer = OFFER.pack(os.getpid(), arena.file.fileno(), self._ticket, arena.name.encode())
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
        return frames.encode_note(frames.PLACE, PLACE.pack(ticket, slot.offset, len(slot.memory))), ()

    def close(self) -> None:
        self._arena, self._offered = None, True


_arenas: weakref.WeakSet[_Arena] = weakref.WeakSet()  # the one that some connection is using, if any


def _own_arena() -> _Arena | None:
    if not (size := limit()):
        return None
    with contextlib.suppress(OSError, AttributeError, ResourceError):  # glibc before 2.27 lacks memfd_create
        io_thread.loop()  # which gives idle slots back
        _arenas.add(arena := next(iter(_arenas), None) or _Arena(size))
        return arena
    return None


@atexit.register
@locked
def _trim_at_exit() -> None:
    """The arena stays open, since other threads and later exit handlers may still send."""
    for arena in _arenas:
        _trim(arena.file, arena._slots, 0.0)


@forks.in_child
def _forget_in_child() -> None:
    """The child keeps the values that it inherited, and through their locks their slots."""
    for arena in _arenas:
        for slot in arena._slots:
            with contextlib.suppress(BufferError):  # another thread was copying into it
                slot.memory.close()
    _arenas.clear()
