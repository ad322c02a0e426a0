"""The raw memory that follows a frame: allocating it, copying it, and working through it."""

from __future__ import annotations

import functools
from collections import deque
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from asyncluster.errors import ResourceError

if TYPE_CHECKING:
    from numpy.typing import NDArray

_REUSED_BYTES = 32 << 20
_HUGE_BYTES = 64 << 20
_HUGE_PAGE_BYTES = 2 << 20


class NoRoom(tuple[int, ...]):
    """In place of a frame's buffers, for which the receiver had no memory: their sizes."""


class Broadcast(list[memoryview]):
    """Buffers that go to several connections, and are copied once for all. Drop it when they are sent."""

    slot: Any = None  # of shared memory, once they have been copied there

    @functools.cached_property
    def frozen(self) -> memoryview:
        """The bytes as they were when first asked for, for connections that share no memory."""
        return snapshot(self)


def check_received(buffers: Sequence[Any], place: str) -> None:
    if type(buffers) is NoRoom:
        raise ResourceError(
            f"there is no memory for a value of {sum(buffers) / 2**20:,.0f} MiB {place}; "
            "send it in parts, or check the memory and `ulimit -v` there"
        )


def allocate(size: int) -> NDArray[Any]:
    """Return aligned, writable memory that costs nothing until it is written."""
    return _allocator()(size)  # type: ignore[no-any-return]


def allocate_fresh(size: int) -> NDArray[Any]:
    """The same, for memory that is unlikely to have been used before, where page faults are most of the cost.

    numpy asks for huge pages from 4 MiB on, but gets only those that lie wholly inside the block.
    """
    if size < _HUGE_PAGE_BYTES:
        return allocate(size)
    memory = allocate(size + _HUGE_PAGE_BYTES)
    return memory[-memory.ctypes.data % _HUGE_PAGE_BYTES :][:size]


@functools.cache
def _allocator() -> Any:
    import numpy

    # glibc gives freed memory back to the kernel past twice the largest block that it has seen freed.
    # Without this one, a dict of many small arrays would fault all its pages in again at every call.
    numpy.empty(_REUSED_BYTES // 2, numpy.uint8)
    return functools.partial(numpy.empty, dtype=numpy.uint8)


def consume(views: deque[Any], size: int) -> None:
    """Drop the first ``size`` bytes of ``views``."""
    while size:
        first = len(views[0])
        if first > size:
            views[0] = memoryview(views[0])[size:]
            return
        views.popleft()
        size -= first


def snapshot(views: Sequence[memoryview]) -> memoryview:
    """Return the bytes of ``views`` as they are now, in one piece."""
    size = sum(map(len, views))
    if size <= _HUGE_BYTES:
        return memoryview(b"".join(views))
    # numpy asks for huge pages, which makes filling fresh memory several times faster.
    copy, position = allocate(size).data, 0
    for view in views:
        copy[position : position + len(view)] = view
        position += len(view)
    return copy
