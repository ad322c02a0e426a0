"""Numbers as their differences from earlier ones, without loss. docs/store-format.md has the layout.

A float that has moved a little has a bit pattern that, as an integer, has moved a little. So the patterns
are subtracted, and the results are made positive by zigzag coding, which leaves their high bytes empty.
Where few have moved at all, only those are kept, with the gaps between them.
"""

import struct
from collections import defaultdict, deque
from collections.abc import Hashable, Sequence
from typing import Any

import numpy
from numpy import uint8
from numpy.typing import NDArray

from asyncluster.store import planes
from asyncluster.store.planes import Bytes

_HEAD = struct.Struct("<BI")  # the numbers' width, and how many are listed
_PLANE = struct.Struct("<BI")  # mode and size
_SPARSE_SHARE = 0.12  # of the numbers: past that, listing them is slower than taking all
_SAMPLE_RUNS, _RUN_BYTES = 16, 128

Piece = tuple[Hashable, int]  # a label or None, and a size


def pair(old: Sequence[Piece], new: Sequence[Piece]) -> list[int | None]:
    """Return which old piece each new one succeeds: that of its label and size, or the next of its size."""
    labelled = {piece: number for number, piece in enumerate(old) if piece[0] is not None}
    found = [labelled.get(piece) for piece in new]
    taken, spare = set(found), defaultdict[int, deque[int]](deque)
    for number, (_, size) in enumerate(old):
        if number not in taken:
            spare[size].append(number)
    return [
        spare[size].popleft() if number is None and spare[size] else number
        for number, (_, size) in zip(found, new, strict=True)
    ]


def subtract(content: Bytes, base: Bytes, limit: float) -> bytes | None:
    """Return the difference, unless that would take ``limit`` bytes or more. A sample mostly tells."""
    if len(content) < _RUN_BYTES:
        return None
    width, size, share = _estimate(content, base)
    if size >= limit:
        return None
    count = len(content) // width
    new, old = (each[: count * width].view(f"<i{width}") for each in (content, base))
    moved = numpy.flatnonzero(new != old) if share < 2 * _SPARSE_SHARE else None
    if moved is not None and len(moved) < _SPARSE_SHARE * count:
        gaps = moved.astype("<u4")
        gaps[1:] -= gaps[:-1].copy()
        parts = [_HEAD.pack(width, len(moved)), *_pack(gaps), *_pack(_zigzag(new[moved], old[moved]))]
    else:
        parts = [_HEAD.pack(width, count), *_pack(_zigzag(new, old))]
    data = b"".join([*parts, content[count * width :].data])
    return data if len(data) < limit else None


def add(data: Bytes, out: Bytes) -> None:
    """Turn the base in ``out`` into the content. Raises ValueError or IndexError if ``data`` is malformed."""
    width, listed = _unpack_head(_HEAD, data)
    if width not in planes.WIDTHS or listed > len(out) // width:
        raise ValueError("not a difference")
    count, data = len(out) // width, data[_HEAD.size :]
    numbers = out[: count * width].view(f"<u{width}")
    moved: Any = slice(None)
    if listed < count:
        gaps, data = _unpack(data, 4, listed)
        moved = numpy.cumsum(gaps, dtype=numpy.intp)
    steps, data = _unpack(data, width, listed)
    if len(data) != len(out) - count * width:
        raise ValueError("the sizes do not add up")
    signs = steps & 1
    steps >>= 1
    steps ^= numpy.negative(signs, out=signs)
    numbers[moved] += steps
    out[count * width :] = data


def _estimate(content: Bytes, base: Bytes) -> tuple[int, float, float]:
    """Return the best width, about how many bytes it takes, and the share of numbers that have moved."""
    runs = min(_SAMPLE_RUNS, len(content) // _RUN_BYTES)
    stride = len(content) // runs & -8
    new, old = (
        each[: stride * runs].reshape(runs, stride)[:, :_RUN_BYTES].ravel() for each in (content, base)
    )
    best = 0, numpy.inf, 0.0
    for width in reversed(planes.WIDTHS):  # the halves of a number seem about as cheap as it, but are not
        steps = _zigzag(new.view(f"<i{width}"), old.view(f"<i{width}"))
        moved = int(numpy.count_nonzero(steps))
        size = (int(numpy.frexp(steps.astype(float))[1].sum()) + moved) / 8 * len(content) / len(new)
        if size < 0.9 * best[1]:
            best = width, size, moved / len(steps)
    return best


def _zigzag(new: NDArray[Any], old: NDArray[Any]) -> NDArray[Any]:
    steps: NDArray[Any] = new - old
    signs = steps >> (8 * steps.itemsize - 1)
    steps <<= 1
    steps ^= signs
    return steps.view(f"<u{steps.itemsize}")


def _pack(numbers: NDArray[Any]) -> list[Any]:
    """Return how many byte planes are not all zero, and those from the lowest up. It uses the numbers up."""
    used = (int(numbers.max(initial=0)).bit_length() + 7) // 8
    parts: list[Any] = [bytes([used])]
    for number in range(used):
        if number:
            numbers >>= 8
        mode, data = planes.squeeze(numbers.astype(uint8))
        parts += _PLANE.pack(mode, len(data)), data
    return parts


def _unpack(data: Bytes, width: int, count: int) -> tuple[NDArray[Any], Bytes]:
    """Return the numbers, and the rest of ``data``."""
    used, data, found = int(data[0]), data[1:], []
    if used > width:
        raise ValueError("too many planes")
    for _ in range(used):
        mode, size = _unpack_head(_PLANE, data)
        found.append(planes.expand(mode, data[_PLANE.size :][:size], count))
        data = data[_PLANE.size + size :]
    numbers = found.pop().astype(f"<u{width}") if found else numpy.zeros(count, f"<u{width}")
    while found:
        numbers <<= 8
        numbers |= found.pop()
    return numbers, data


def _unpack_head(head: struct.Struct, data: Bytes) -> tuple[int, int]:
    if len(data) < head.size:
        raise ValueError("no head")
    return head.unpack_from(data.data)
