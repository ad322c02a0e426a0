"""A block's content as stored bytes, and back."""

import struct
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy
from isal import isal_zlib

from asyncluster.store import differences, planes
from asyncluster.store.planes import Bytes
from asyncluster.store.records import BLOCK_BYTES, Block, digest_of

RAW, ZLIB, DIFFERENCE = 0, 1, 16  # the other codecs are `planes.WIDTHS`

_MIN_PLANES_BYTES = 1 << 10
_LINK = struct.Struct("<32sII")


class DamagedBlock(Exception):
    """The stored bytes do not give the content that their digest promises."""


class Link(NamedTuple):
    """How a difference begins. From its base on there were ``versions``, which took ``spent`` bytes."""

    base: bytes
    versions: int
    spent: int


def link_of(block: Block) -> Link | None:
    is_difference = block.codec == DIFFERENCE and len(block.data) >= _LINK.size
    return Link(*_LINK.unpack_from(block.data)) if is_difference else None


def encode_difference(digest: bytes, content: Any, previous: Block) -> Block | None:
    """Return the block as a difference from ``previous``, or from the base of that, if this pays.

    So no block needs more than one other. Differences grow as the content drifts from its base, and
    once they cost more than the versions so far have on average, it is time for a new base.
    """
    base, link = previous.base or previous, link_of(previous) or Link(previous.digest, 1, len(previous.data))
    if base.size != len(content) or len(previous.data) * link.versions > link.spent:
        return None
    try:
        _unpack(base, old := numpy.empty(base.size, numpy.uint8))
    except DamagedBlock:
        return None
    limit = 0.9 * len(base.data) - _LINK.size
    if (data := differences.subtract(numpy.frombuffer(content, numpy.uint8), old, limit)) is None:
        return None
    head = _LINK.pack(base.digest, min(link.versions + 1, 1 << 31), min(link.spent + len(data), 1 << 31))
    return Block(digest, base.size, DIFFERENCE, head + data)


def encode(contents: Mapping[bytes, Any], compress: bool) -> list[Block]:
    """Return the blocks for a batch of contents, which are given by digest."""
    blocks, compressor = [], _Compressor()
    for digest, content in contents.items():
        codec, data = compressor.run(numpy.frombuffer(content, numpy.uint8)) if compress else (RAW, content)
        is_smaller = len(data) < len(content)
        blocks.append(Block(digest, len(content), *((codec, data) if is_smaller else (RAW, content))))
    return blocks


def decode(block: Block, target: Any = None) -> Bytes:
    """Return the block's content, checked against its digest, in ``target`` if that is given."""
    out = numpy.empty(block.size, numpy.uint8) if target is None else numpy.frombuffer(target, numpy.uint8)
    _unpack(block, out)
    if block.size != len(out) or digest_of(out.data) != block.digest:
        raise DamagedBlock
    return out


def _unpack(block: Block, out: Bytes) -> None:
    data = numpy.frombuffer(block.data, numpy.uint8)
    try:
        if block.codec in planes.WIDTHS:
            planes.join(data, block.codec, out)
        elif block.codec == DIFFERENCE and block.base:
            _unpack(block.base, out)
            differences.add(data[_LINK.size :], out)
        elif block.codec == ZLIB:
            out[:] = planes.inflate(data, len(out))
        elif block.codec == RAW and len(data) == len(out):
            out[:] = data
        else:
            raise DamagedBlock
    except (IndexError, ValueError):
        raise DamagedBlock from None


def checksum(data: Any) -> int:
    return int(isal_zlib.crc32(data))


class _Compressor:
    """A full block is mostly followed by more of its tensor, so its guess is kept while it does as well."""

    def __init__(self) -> None:
        self._guess: planes.Guess | None = None
        self._ratio = 0.0

    def run(self, content: Bytes) -> tuple[int, Any]:
        guess, self._guess = self._guess, None
        data = planes.split(content, guess) if guess and len(content) >= BLOCK_BYTES // 8 else content
        if not guess or abs(len(data) / len(content) - self._ratio) > 0.005:
            if len(content) < _MIN_PLANES_BYTES:
                return ZLIB, planes.deflate(content)
            guess = planes.Guess(sample := planes.sample_of(content))
            if len(planes.deflate(sample)) / len(sample) < min(guess.ratio, 0.95):
                return ZLIB, planes.deflate(content)  # text, zeros, and whatever else repeats itself
            if guess.ratio == 1:
                return RAW, content
            data = planes.split(content, guess)
        if len(content) == BLOCK_BYTES and len(data) < 0.99 * BLOCK_BYTES:
            self._guess, self._ratio = guess, len(data) / BLOCK_BYTES
        return guess.width, data
