"""Compression for arrays of numbers. docs/store-format.md has the layout.

Most bits of a weight are noise, and only its exponent is worth compressing. So numbers are cut into
byte planes, with the sign moved aside so that the exponent fills one, and each plane is treated on
its merits. The width of the numbers is read off a sample, which works inside files as for tensors.

Every step is one vectorised pass that runs without the GIL: narrowing, widening and shifting whole
planes is several times quicker than picking out every fourth byte.
"""

import struct
import threading
from typing import Any

import numpy
import zstandard
from isal import isal_zlib
from numpy import uint8, uint16
from numpy.typing import NDArray

Bytes = NDArray[uint8]

WIDTHS = (2, 4, 8)
RAW, ZLIB, ZLIB_NIBBLES, WOVEN, ZSTD, NIBBLES = range(6)  # how a plane is kept. Only format 1 wrote zlib.

_PLANE = struct.Struct("<BI")  # mode and size
_NIBBLES = struct.Struct("<BI")  # base, and the number of exceptions
_SAMPLE_RUNS, _RUN_BYTES = 4, 1 << 10
_MIN_NIBBLES_BYTES = 32 << 10
_NOISE_BITS = 7.25  # a plane with more entropy than this per byte is left as it is
# With so small a table zstd finds only runs, which leaves Huffman coding: all that helps in a plane.
_HUFFMAN = zstandard.ZstdCompressionParameters(
    window_log=17, hash_log=6, chain_log=6, search_log=1, min_match=7, strategy=zstandard.STRATEGY_FAST
)

# A sample gives 16 histograms: of each position in eight bytes, as it is and with every sign moved.
_KEYS = numpy.tile(numpy.arange(16, dtype=numpy.intp) * 256, (_SAMPLE_RUNS * _RUN_BYTES // 8, 1))
# Those that add up to each plane of each width.
_ROWS = [
    [position + (8 if plane >= width - 2 else 0) for position in range(plane, 8, width)]
    for width in WIDTHS
    for plane in range(width)
]
_GATHER = numpy.array([row for rows in _ROWS for row in rows])
_STARTS = numpy.cumsum([0, *map(len, _ROWS[:-1])])
_COUNTS = numpy.arange(4 * len(_KEYS) + 1)
# n log2 n, less Miller and Madow's correction, without which noise in a small sample looks compressible.
_WEIGHTS = _COUNTS * numpy.log2(_COUNTS.clip(1)) - 0.72 * (_COUNTS > 0)


class _Contexts(threading.local):
    def __init__(self) -> None:
        self.compressor = zstandard.ZstdCompressor(compression_params=_HUFFMAN)
        self.decompressor = zstandard.ZstdDecompressor()


_zstd = _Contexts()


def sample_of(content: Bytes) -> Bytes:
    if len(content) <= _SAMPLE_RUNS * _RUN_BYTES:
        return content[: len(content) & -8]
    stride = len(content) // _SAMPLE_RUNS & -8
    return content[: stride * _SAMPLE_RUNS].reshape(_SAMPLE_RUNS, stride)[:, :_RUN_BYTES].ravel()


class Guess:
    """The ``width`` whose planes have the least entropy, and each plane's ``bits``."""

    def __init__(self, sample: Bytes) -> None:
        count = len(sample) // 8
        keys = _KEYS[:count].copy()
        keys[:, :8] += sample.reshape(count, 8)
        low, high = _split_top(sample.view("<u2"))
        keys[:, 8::2] += low.reshape(count, 4)
        keys[:, 9::2] += high.reshape(count, 4)
        histograms = numpy.bincount(keys.ravel(), minlength=16 * 256).reshape(16, 256)
        histograms = numpy.add.reduceat(histograms[_GATHER], _STARTS)
        weights = _WEIGHTS[histograms].sum(axis=1).tolist()
        best = 9.0
        for width in WIDTHS:
            rows, total = slice(width - 2, 2 * width - 2), count * 8 // width
            bits = [(_WEIGHTS.item(total) - weight) / total for weight in weights[rows]]
            # A wider guess fits at least as well by chance, so it has to be clearly better.
            if sum(bits) / width < best - 0.1:
                best, self.width, self.bits = sum(bits) / width, width, bits
        self.ratio = sum(8 if bits > _NOISE_BITS else max(bits, 1) for bits in self.bits) / (8 * self.width)


def split(content: Bytes, guess: Guess) -> Bytes:
    width = guess.width
    count, rest = divmod(len(content), width)
    numbers, head, position = content[: count * width], b"", _PLANE.size * width
    out = numpy.empty(position + len(content), uint8)
    for plane in range(0, width, 2):
        # Each lane is put where it would stay if it were noise, which most are.
        lane = _lane(numbers, width, plane, out[position : position + 2 * count].view("<u2"))
        if plane == width - 2:
            pair = _split_top(lane)
        elif min(guess.bits[plane : plane + 2]) > _NOISE_BITS:
            head += _PLANE.pack(WOVEN, 2 * count) + _PLANE.pack(WOVEN, 0)
            position += 2 * count
            continue
        else:
            pair = lane.astype(uint8), (lane >> 8).astype(uint8)
        for number, each in enumerate(pair, plane):
            mode, data = (RAW, each) if guess.bits[number] > _NOISE_BITS else squeeze(each)
            out[position : position + len(data)] = numpy.frombuffer(data, uint8)
            head += _PLANE.pack(mode, len(data))
            position += len(data)
    out.data[: len(head)] = head
    out[position : position + rest] = content[count * width :]
    return out[: position + rest]


def join(data: Bytes, width: int, out: Bytes) -> None:
    """Raises ValueError or IndexError if ``data`` is malformed."""
    count, rest = divmod(len(out), width)
    position, parts = _PLANE.size * width, []
    if len(data) < position:
        raise ValueError("no head")
    for mode, size in _PLANE.iter_unpack(data[:position].data):
        parts.append((mode, data[position : position + size]))
        position += size
    if position + rest != len(data):
        raise ValueError("the sizes do not add up")
    if rest:
        out[-rest:] = data[position:]
    numbers = out[: count * width].view(f"<u{width}")
    high, low = expand(*parts.pop(), count), expand(*parts.pop(), count)
    top = low.view(numpy.int8).astype(uint16)  # extends the sign up to where it belongs
    top &= 0x807F
    numpy.bitwise_or(top, numpy.multiply(high, 128, dtype=uint16), out=numbers)
    while parts:
        high_part, low_part = parts.pop(), parts.pop()
        if low_part[0] == WOVEN:
            lane = low_part[1].view("<u2")
        else:
            lane = numpy.multiply(expand(*high_part, count), 256, dtype=uint16)
            lane |= expand(*low_part, count)
        numbers <<= 16
        numbers |= lane


def deflate(content: Bytes) -> bytes:
    return isal_zlib.compress(content.data, 2)


def inflate(data: Bytes, size: int) -> Bytes:
    inflater = isal_zlib.decompressobj()
    try:
        content = inflater.decompress(data.data, size + 1)
    except isal_zlib.error as error:  # type: ignore[misc]  # its stub has the class as an instance
        raise ValueError("not a zlib stream") from error
    if len(content) != size or not inflater.eof:
        raise ValueError("a zlib stream has the wrong length")
    return numpy.frombuffer(content, uint8)


def _lane(content: Bytes, width: int, offset: int, lane: NDArray[Any]) -> NDArray[Any]:
    """Return two bytes of each number: the low ones of the numbers that are seen from ``offset`` on."""
    if width == 2:
        return content.view("<u2")
    numpy.copyto(lane[:-1], content[offset : offset - width].view(f"<u{width}"), "unsafe")
    lane[-1] = content[offset - width :].view("<u2")[0]
    return lane


def _split_top(lane: NDArray[Any]) -> tuple[Bytes, Bytes]:
    """Return the sign with the lowest seven bits, and the eight bits between them."""
    low, sign = lane.astype(uint8), (lane >> 8).astype(uint8)
    low &= 0x7F
    sign &= 0x80
    low |= sign
    return low, (lane >> 7).astype(uint8)


def squeeze(plane: Bytes) -> tuple[int, Any]:
    """Return a mode and bytes."""
    if len(plane) >= _MIN_NIBBLES_BYTES and (data := _as_nibbles(plane)):
        return NIBBLES, data
    data = _zstd.compressor.compress(plane.data)
    return (ZSTD, data) if len(data) < len(plane) else (RAW, plane)


def _as_nibbles(plane: Bytes) -> bytes | None:
    """Where nearly all bytes are among 16 neighbours, as exponents are, pairs are coded thrice as fast."""
    sample = plane[:: len(plane) >> 10 | 1]
    counts = numpy.bincount(sample, minlength=256)
    covered = numpy.convolve(counts, numpy.ones(16, int), "valid")
    is_runs = counts.max() > 0.97 * len(sample)  # which zstd is quick at
    if is_runs or covered[base := int(covered.argmax())] < 0.997 * len(sample):
        return None
    nibbles, half = plane - uint8(base), (len(plane) + 1) // 2
    exceptions = numpy.flatnonzero(nibbles > 15)
    if len(exceptions) > len(plane) // 200:
        return None
    nibbles[exceptions] = 0
    pairs = nibbles[:half]
    pairs[: len(plane) - half] |= nibbles[half:] * uint8(16)
    head = _NIBBLES.pack(base, len(exceptions)) + exceptions.astype("<u4").tobytes()
    return head + plane[exceptions].tobytes() + _zstd.compressor.compress(pairs.data)


def expand(mode: int, data: Bytes, count: int) -> Bytes:
    if mode == ZSTD:
        try:
            if zstandard.frame_content_size(data.data) == count:
                return numpy.frombuffer(_zstd.decompressor.decompress(data.data), uint8)
        except zstandard.ZstdError as error:
            raise ValueError("not a zstd frame") from error
    if mode == RAW and len(data) == count:
        return data
    if mode == ZLIB:
        return inflate(data, count)
    if mode not in (NIBBLES, ZLIB_NIBBLES) or len(data) < _NIBBLES.size:
        raise ValueError("not a plane")
    base, exceptions = _NIBBLES.unpack_from(data.data)
    data, half = data[_NIBBLES.size :], (count + 1) // 2
    pairs = expand(ZSTD if mode == NIBBLES else ZLIB, data[5 * exceptions :], half)
    plane = numpy.empty(2 * half, uint8)
    numpy.bitwise_and(pairs, 15, out=plane[:half])
    numpy.right_shift(pairs, 4, out=plane[half:])
    plane += uint8(base)
    plane[data[: 4 * exceptions].view("<u4")] = data[4 * exceptions : 5 * exceptions]
    return plane[:count]
