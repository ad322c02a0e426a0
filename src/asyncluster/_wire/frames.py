"""Frames: a msgpack body, followed by any number of raw buffers. No I/O happens here.

::

    body size: u32 | buffer count: u32 | buffer sizes: u64 each | body | buffers

A stream that breaks these rules is never resynchronised: its connection is closed.
"""

import struct
import threading
from collections import deque
from collections.abc import Sequence
from typing import Any

import msgpack

from asyncluster._tensors import allocate

MAX_BODY_BYTES = 128 << 20
MAX_BUFFERS = 1 << 16
MAX_BUFFER_BYTES = 1 << 40  # all the buffers of one frame together

Frame = tuple[Any, Sequence[Any]]  # the decoded body and the filled buffers

_HEADER = struct.Struct("<II")
_HEADER_SIZE = _HEADER.size
_pack_header, _unpack_header = _HEADER.pack, _HEADER.unpack_from
_unpack = msgpack.unpackb


class ProtocolError(Exception):
    """The peer sent something that the protocol does not allow."""


class _Packer(threading.local):
    def __init__(self) -> None:
        self.pack = msgpack.Packer(unicode_errors="surrogatepass").pack


_packer = _Packer()


def encode(message: object, buffers: Sequence[memoryview] = ()) -> bytes:
    """Return all of a frame but its buffers, which are sent after it as they are."""
    body: bytes = _packer.pack(message)
    if not buffers:
        return _pack_header(len(body), 0) + body
    return struct.pack(f"<II{len(buffers)}Q", len(body), len(buffers), *map(len, buffers)) + body


def encode_records(message: object) -> bytes:
    """Like `encode`, for bodies that hold dataclasses or are too large for a packer that is kept."""
    body: bytes = msgpack.packb(message, default=vars, unicode_errors="surrogatepass")
    return _pack_header(len(body), 0) + body


class Parser:
    """Turns a byte stream into frames.

    While ``targets`` is not empty, the next bytes belong in those views. A reader may then receive
    straight into them and call `advance`, which saves the copy that `feed` would make.
    """

    def __init__(self, max_buffer_bytes: int = MAX_BUFFER_BYTES) -> None:
        self.targets: deque[memoryview] = deque()
        self._max_buffer_bytes = max_buffer_bytes
        self._filling: Frame = (None, ())
        self._partial = bytearray()
        self._needed = 0

    def feed(self, data: bytes, frames: list[Frame]) -> None:
        """Take the next bytes, and append each frame that they complete to ``frames``."""
        if self._partial:
            self._partial += data
            if len(self._partial) < self._needed:
                return
            data, self._partial = bytes(self._partial), bytearray()
        position, end = 0, len(data)
        while position < end:
            if self.targets:
                size = min(len(self.targets[0]), end - position)
                self.targets[0][:size] = memoryview(data)[position : position + size]
                position += size
                self.advance(size, frames)
                continue
            stop = position + _HEADER_SIZE
            if stop <= end:
                size, count = _unpack_header(data, position)
                if size > MAX_BODY_BYTES or count > MAX_BUFFERS:
                    raise ProtocolError(f"a frame declares a body of {size} bytes and {count} buffers")
                stop += 8 * count + size
            if stop > end:
                self._partial += memoryview(data)[position:]
                self._needed = stop - position
                return
            try:
                message = _unpack(data[stop - size : stop], use_list=False, unicode_errors="surrogatepass")
            except (ValueError, TypeError, OverflowError) as error:
                raise ProtocolError(f"a frame's body is not msgpack: {error!r}") from None
            if count:
                self._expect(message, struct.unpack_from(f"<{count}Q", data, position + _HEADER_SIZE))
            else:
                frames.append((message, ()))
            position = stop

    def advance(self, size: int, frames: list[Frame]) -> None:
        """Note that the first ``size`` bytes of ``targets`` have been written."""
        consume(self.targets, size)
        if not self.targets:
            frames.append(self._filling)
            self._filling = (None, ())

    def _expect(self, message: object, sizes: tuple[int, ...]) -> None:
        if 0 in sizes or sum(sizes) > self._max_buffer_bytes:
            raise ProtocolError(f"a frame declares an empty buffer or too many bytes ({sum(sizes)})")
        try:
            # One allocation each, so that keeping one array does not keep the whole frame.
            buffers = list(map(allocate, sizes))
        except MemoryError:
            raise ProtocolError(f"there is no memory for a frame of {sum(sizes)} bytes") from None
        self._filling = (message, buffers)
        self.targets.extend([buffer.data for buffer in buffers])


def consume(views: deque[memoryview], size: int) -> None:
    """Drop the first ``size`` bytes of ``views``."""
    while size:
        first = len(views[0])
        if first > size:
            views[0] = views[0][size:]
            return
        views.popleft()
        size -= first
