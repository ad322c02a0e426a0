"""A value as its differences from another that the receiving worker has. The codec is the store's."""

import asyncio
import itertools
from collections.abc import Callable, Iterable, Sequence
from typing import Any, TypeVar

import numpy

from asyncluster._wire.buffers import allocate
from asyncluster._wire.keeping import Delta
from asyncluster.store import differences, threads
from asyncluster.store.transfers import batched, cut

T = TypeVar("T")

MAX_SHARE = 0.7  # of a block, that its difference may take
_ALIGNMENT = 64

_Block = tuple[int, int, int, int]  # its buffer, the base's, its offset and its size


async def subtract(buffers: Sequence[Any], base: Sequence[Any]) -> tuple[tuple[Delta | None, ...], list[Any]]:
    """Return how each buffer is sent, and what is sent for it. One that gains nothing goes as it is."""
    pairs = differences.pair(*([(None, len(each)) for each in side] for side in (base, buffers)))

    def subtract_block(number: int, old: int, start: int, size: int) -> Any:
        new = _bytes(buffers[number])[start : start + size]
        return (
            differences.subtract(new, _bytes(base[old])[start : start + size], MAX_SHARE * size) or new.data
        )

    def join(pieces: list[Any]) -> tuple[tuple[Delta | None, ...], list[Any]]:
        deltas: list[Delta | None] = [None] * len(buffers)
        sent, rest = list(buffers), iter(pieces)
        for number, old in enumerate(pairs):
            own = [] if old is None else [next(rest) for _ in cut(len(buffers[number]))]
            if old is not None and sum(map(len, own)) < 0.9 * len(buffers[number]):
                deltas[number], sent[number] = Delta(old, tuple(map(len, own))), memoryview(b"".join(own))
        return tuple(deltas), sent

    return await threads.cpu.run(join, await _for_each(subtract_block, _blocks(pairs, base)))


async def add(deltas: Sequence[Delta | None], received: Sequence[Any], base: Sequence[Any]) -> list[Any]:
    """Return the value's buffers. They share one allocation, which gets huge pages."""
    sizes = [len(base[delta.base] if delta else data) for delta, data in zip(deltas, received, strict=True)]
    starts = [0, *itertools.accumulate(size + -size % _ALIGNMENT for size in sizes)]
    memory, pieces = allocate(starts[-1]), {}
    for number, (delta, data) in enumerate(zip(deltas, received, strict=True)):
        position = 0
        for count, (start, size) in enumerate(cut(sizes[number])):
            end = position + (delta.sizes[count] if delta else size)
            pieces[number, start], position = _bytes(data)[position:end], end

    def add_block(number: int, old: int, start: int, size: int) -> None:
        out, piece = memory[starts[number] + start :][:size], pieces[number, start]
        out[:] = piece if len(piece) == size else _bytes(base[old])[start : start + size]
        if len(piece) < size:
            differences.add(piece, out)

    blocks = [(n, each.base if each else 0, *span) for n, each in enumerate(deltas) for span in cut(sizes[n])]
    await _for_each(add_block, blocks)
    return [memory[start : start + size].data for start, size in zip(starts, sizes, strict=False)]


def _blocks(pairs: Iterable[int | None], base: Sequence[Any]) -> list[_Block]:
    return [(n, old, *span) for n, old in enumerate(pairs) if old is not None for span in cut(len(base[old]))]


async def _for_each(function: Callable[..., T], blocks: Sequence[_Block]) -> list[T]:
    batches = batched(blocks, lambda block: block[3], sum(block[3] for block in blocks))
    running: list[asyncio.Future[list[T]]] = [
        threads.cpu.run(list, itertools.starmap(function, batch)) for batch in batches
    ]
    return [result for results in await asyncio.gather(*running) for result in results]


def _bytes(buffer: Any) -> Any:
    return numpy.frombuffer(buffer, numpy.uint8)
