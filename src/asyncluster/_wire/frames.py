"""Frames: a msgpack array, and any number of raw buffers. No I/O happens here.

::

    frame = array                    or
            bin, array, buffers      the bin holds the buffers' sizes, each a little-endian u64

Between frames may stand *notes*, msgpack extensions that concern shared memory: an `OFFER` of it, or
the `PLACE` in it of the next buffers, which then do not follow their frame.

msgpack delimits itself, so a run of small frames is parsed without a step in Python for a length
prefix. A stream that breaks the rules is never resynchronised: its connection is closed.
"""

import dataclasses
import enum
import struct
from collections import deque
from collections.abc import Sequence
from typing import Any, Protocol

import msgpack
import msgspec

from asyncluster._wire.buffers import NoRoom, allocate, consume

MAX_BODY_BYTES = 128 << 20
MAX_ITEMS = 1 << 18  # of one array or map
MAX_BUFFERS = 1 << 16
MAX_BUFFER_BYTES = 1 << 40  # all the buffers of one frame together
_DISCARD_BYTES = 1 << 20

OFFER, PLACE = 1, 2

Frame = tuple[tuple[Any, ...], Sequence[Any]]  # the array and the filled buffers


class ProtocolError(Exception):
    """The peer sent something that the protocol does not allow."""


class SharedMemory(Protocol):
    def accept(self, offer: bytes) -> None: ...
    def take(self, place: bytes, sizes: Sequence[int]) -> list[Any]: ...


_pack = msgspec.msgpack.Encoder().encode  # several times as quick as msgpack, but it parses no stream


def encode(message: tuple[Any, ...], buffers: Sequence[memoryview] = ()) -> bytes:
    """Return all of a frame but its buffers, which are sent after it as they are."""
    try:
        body = _pack(message)
    except (UnicodeEncodeError, TypeError):  # a lone surrogate, or a subclass of str, int or float
        body = msgpack.packb(message, default=_fields, unicode_errors="surrogatepass")
    return encode_sizes([*map(len, buffers)]) + body if buffers else body


def _fields(record: object) -> object:
    """Lay out a control message, or a dataclass within one, as msgspec would."""
    if isinstance(record, msgspec.Struct):
        return msgspec.structs.astuple(record)
    if isinstance(record, enum.Enum):
        return record.value
    if dataclasses.is_dataclass(record):
        return vars(record)
    if isinstance(record, int):  # given a default, msgpack no longer says so itself
        raise OverflowError("a frame cannot hold an integer of more than 64 bits")
    raise TypeError(f"a frame cannot hold a {type(record).__name__}")


def encode_sizes(sizes: Sequence[int]) -> bytes:
    return _pack(struct.pack(f"<{len(sizes)}Q", *sizes)) if sizes else b""


def encode_note(code: int, data: bytes) -> bytes:
    return _pack(msgspec.msgpack.Ext(code, data))


class Parser:
    """Turns a byte stream into frames.

    While ``targets`` is not empty, the next bytes belong in those views. A reader may then receive
    straight into them and call `advance`, which saves the copy that `feed` would make.
    """

    def __init__(self, max_buffer_bytes: int = MAX_BUFFER_BYTES, shared: SharedMemory | None = None) -> None:
        self._shared = shared
        self._place: bytes | None = None
        self.targets: deque[memoryview] = deque()
        self._max_buffer_bytes = max_buffer_bytes
        self._unpacker = msgpack.Unpacker(
            use_list=False,
            unicode_errors="surrogatepass",
            read_size=4096,
            max_buffer_size=2 * MAX_BODY_BYTES,
            max_array_len=MAX_ITEMS,
            max_map_len=MAX_ITEMS,
        )
        self._sizes: tuple[int, ...] = ()  # of the buffers that follow the next array
        self._filling: Frame = ((), ())
        self._unfinished = 0  # bytes fed since the last that finished something

    def feed(self, data: bytes, frames: list[Frame]) -> None:
        """Take the next bytes, and append each frame that they complete to ``frames``."""
        if self.targets:
            data = self._fill(data, frames)
        unpacker, message = self._unpacker, None
        try:
            unpacker.feed(data)
            for message in unpacker:
                if type(message) is tuple and not self._sizes:
                    frames.append((message, ()))
                else:
                    self._begin_buffers(message, frames)
        except (ValueError, TypeError, OverflowError, struct.error, msgpack.UnpackException) as error:
            raise ProtocolError(f"a frame is not msgpack within the limits: {error!r}") from None
        if message is None:
            self._unfinished += len(data)
            if self._unfinished > MAX_BODY_BYTES:
                raise ProtocolError(f"a frame's body is longer than {MAX_BODY_BYTES} bytes")
        else:
            self._unfinished = 0

    def advance(self, size: int, frames: list[Frame]) -> None:
        """Note that the first ``size`` bytes of ``targets`` have been written."""
        consume(self.targets, size)
        if not self.targets:
            frames.append(self._filling)
            self._filling = ((), ())

    def _begin_buffers(self, message: Any, frames: list[Frame]) -> None:
        sizes, self._sizes = self._sizes, ()
        if not sizes and type(message) is bytes and len(message) % 8 == 0:
            self._sizes = sizes = struct.unpack(f"<{len(message) // 8}Q", message)
            if not 0 < len(sizes) <= MAX_BUFFERS or 0 in sizes or sum(sizes) > self._max_buffer_bytes:
                raise ProtocolError(f"a frame declares {len(sizes)} buffers of {sum(sizes)} bytes")
        elif not sizes and type(message) is msgpack.ExtType and self._shared and message.code == OFFER:
            self._shared.accept(message.data)
        elif not sizes and type(message) is msgpack.ExtType and self._shared and message.code == PLACE:
            self._place = message.data
        elif sizes and type(message) is tuple:
            self._take_buffers(message, sizes, frames)
        else:
            raise ProtocolError(f"a frame begins with a {type(message).__name__}")

    def _take_buffers(self, message: tuple[Any, ...], sizes: tuple[int, ...], frames: list[Frame]) -> None:
        place, self._place = self._place, None
        try:
            if place is not None and self._shared:
                frames.append((message, self._shared.take(place, sizes)))
                return
            # One allocation each, so that keeping one array does not keep the whole frame.
            buffers = list(map(allocate, sizes))
            self._filling = (message, buffers)
            self.targets.extend([buffer.data for buffer in buffers])
        except MemoryError:
            if place is not None:
                frames.append((message, NoRoom(sizes)))
                return
            # The bytes are read all the same, over and over into one small piece of memory.
            self._filling, discard = (message, NoRoom(sizes)), memoryview(bytearray(_DISCARD_BYTES))
            whole, rest = divmod(sum(sizes), _DISCARD_BYTES)
            self.targets.extend([discard] * whole + [discard[:rest]] * bool(rest))
        self._fill(self._unpacker.read_bytes(sum(sizes)), frames)

    def _fill(self, data: bytes, frames: list[Frame]) -> bytes:
        """Copy ``data`` into the targets, and return what is left over."""
        rest = memoryview(data)
        while rest and self.targets:
            size = min(len(self.targets[0]), len(rest))
            self.targets[0][:size] = rest[:size]
            rest = rest[size:]
            self.advance(size, frames)
        return bytes(rest)
