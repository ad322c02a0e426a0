"""A block's content as stored bytes, and back. Every compressed stream is in zlib format.

Most bits of a weight are noise, and only its exponent is worth compressing. So numbers are cut into
byte planes, one of which a rotation fills with the exponent, and each plane is treated on its merits.
The width of the numbers is read off a sample, which works as well inside files as for tensors.
"""

import struct
from typing import Any

import numpy
from isal import isal_zlib
from numpy.typing import NDArray
from zlib_ng import zlib_ng

from asyncluster.store.records import Block, digest_of

RAW, ZLIB = 0, 1
WIDTHS = (2, 4, 8)  # also the ids of the codecs that cut numbers of so many bytes into planes

_MIN_PLANES_BYTES = 1 << 10
_SAMPLE_RUNS, _RUN_BYTES = 4, 2 << 10
_NOISE_BITS = 7.5  # a plane with more entropy than this per byte is left as it is
_SPARSE_BITS = 1.2  # below this, Huffman's whole bit per byte is too much
_POSITIONS = numpy.tile(numpy.arange(8, dtype=numpy.intp) * 256, _SAMPLE_RUNS * _RUN_BYTES // 8)
_COUNTS = numpy.arange(len(_POSITIONS) + 1)
# n log2 n, less Miller and Madow's correction, without which noise in a small sample looks compressible.
_WEIGHTS = _COUNTS * numpy.log2(_COUNTS.clip(1)) - 0.72 * (_COUNTS > 0)

Bytes = NDArray[numpy.uint8]


class DamagedBlock(Exception):
    """The stored bytes do not give the content that their digest promises."""


def encode(digest: bytes, content: Any, compress: bool) -> Block:
    size = len(content)
    if compress:
        codec, data = _compress(numpy.frombuffer(content, numpy.uint8))
        if len(data) < size:
            return Block(digest, size, codec, data)
    return Block(digest, size, RAW, content)


def decode(block: Block, target: Any = None) -> Bytes:
    """Return the block's content, checked against its digest, in ``target`` if that is given."""
    out = numpy.empty(block.size, numpy.uint8) if target is None else numpy.frombuffer(target, numpy.uint8)
    data = memoryview(block.data)
    if block.size != len(out):
        raise DamagedBlock
    if block.codec in WIDTHS:
        _join_planes(data, block.codec, out)
    elif block.codec == ZLIB:
        out[:] = _inflate(data, len(out))
    elif block.codec == RAW and len(data) == len(out):
        out[:] = numpy.frombuffer(data, numpy.uint8)
    else:
        raise DamagedBlock
    if digest_of(out.data) != block.digest:
        raise DamagedBlock
    return out


def checksum(data: Any) -> int:
    return int(isal_zlib.crc32(data))


def _compress(content: Bytes) -> tuple[int, Any]:
    if len(content) < _MIN_PLANES_BYTES:
        return ZLIB, _deflate(content)
    sample = _sample(content)
    width, entropies = _guess_width(sample)
    by_planes = sum(8 if bits > _NOISE_BITS else max(bits, 1) for bits in entropies) / (8 * width)
    by_repeats = len(_deflate(sample)) / len(sample)
    if by_repeats < min(by_planes, 0.95):
        return ZLIB, _deflate(content)
    if by_planes == 1:
        return RAW, content
    return width, _split_planes(content, width, entropies)


def _sample(content: Bytes) -> Bytes:
    if len(content) <= _SAMPLE_RUNS * _RUN_BYTES:
        return content[: len(content) & -8]
    stride = len(content) // _SAMPLE_RUNS & -8
    return content[: stride * _SAMPLE_RUNS].reshape(_SAMPLE_RUNS, stride)[:, :_RUN_BYTES].ravel()


def _guess_width(sample: Bytes) -> tuple[int, list[float]]:
    """Return the width whose planes have the least entropy, and the bits per byte of each plane."""
    best: list[float] = []
    for width in WIDTHS:
        lanes = sample.view("<u2").reshape(-1, width // 2).copy()
        lanes[:, -1] = _rotate_left(lanes[:, -1])
        keys = lanes.view(numpy.uint8).ravel() + (_POSITIONS[: len(sample)] & (width * 256 - 1))
        counts = numpy.bincount(keys, minlength=width * 256).reshape(width, 256)
        entropies = ((_WEIGHTS[len(lanes)] - _WEIGHTS[counts].sum(axis=1)) / len(lanes)).tolist()
        # A wider guess fits at least as well by chance, so it has to be clearly better.
        if not best or sum(entropies) / width < sum(best) / len(best) - 0.1:
            best = entropies
    return len(best), best


def _rotate_left(lane: NDArray[Any]) -> NDArray[Any]:
    rotated: NDArray[Any] = lane << 1
    rotated |= lane >> 15
    return rotated


def _split_planes(content: Bytes, width: int, entropies: list[float]) -> Bytes:
    whole = len(content) - len(content) % width
    numbers = content[:whole].view(f"<u{width}")
    planes = []
    for shift in range(0, 8 * width, 16):
        lane = (numbers >> shift if shift else numbers).astype(numpy.uint16, copy=False)
        if shift == 8 * width - 16:
            lane = _rotate_left(lane)
        planes += [lane.astype(numpy.uint8), (lane >> 8).astype(numpy.uint8)]
    parts = [_squeeze(plane, bits) for plane, bits in zip(planes, entropies, strict=True)]
    sizes = numpy.array([len(part) for part in parts], "<u4").view(numpy.uint8)
    return numpy.concatenate([sizes, *parts, content[whole:]])


def _squeeze(plane: Bytes, bits: float) -> Bytes:
    if bits > _NOISE_BITS:
        return plane
    if bits < _SPARSE_BITS:
        data = _deflate(plane)
    else:
        huffman = zlib_ng.compressobj(1, zlib_ng.DEFLATED, 15, 9, zlib_ng.Z_HUFFMAN_ONLY)
        data = huffman.compress(plane.data) + huffman.flush()
    return numpy.frombuffer(data, numpy.uint8) if len(data) < len(plane) else plane


def _join_planes(data: memoryview, width: int, out: Bytes) -> None:
    count, rest = divmod(len(out), width)
    position = 4 * width
    sizes = struct.unpack_from(f"<{width}I", data) if len(data) >= position else ()
    if not sizes or position + sum(sizes) + rest != len(data):
        raise DamagedBlock
    planes = []
    for size in sizes:
        part = data[position : position + size]
        planes.append(numpy.frombuffer(part, numpy.uint8) if size == count else _inflate(part, count))
        position += size
    out[count * width :] = numpy.frombuffer(data[position:], numpy.uint8)
    # Widening and shifting whole planes is vectorised, which interleaving their bytes is not.
    top = planes.pop().astype(numpy.uint16)
    top <<= 8
    top |= planes.pop()
    sign = top << 15
    top >>= 1
    numbers = out[: count * width].view(f"<u{width}")
    numpy.bitwise_or(top, sign, out=numbers)
    while planes:
        lane = planes.pop().astype(numpy.uint16)
        lane <<= 8
        lane |= planes.pop()
        numbers <<= 16
        numbers |= lane


def _deflate(content: Bytes) -> bytes:
    return isal_zlib.compress(content.data, 2)


def _inflate(data: memoryview, size: int) -> Bytes:
    inflater = isal_zlib.decompressobj()
    try:
        content = inflater.decompress(data, size + 1)
    except isal_zlib.error:  # type: ignore[misc]  # its stub has the class as an instance
        raise DamagedBlock from None
    if len(content) != size or not inflater.eof:
        raise DamagedBlock
    return numpy.frombuffer(content, numpy.uint8)
