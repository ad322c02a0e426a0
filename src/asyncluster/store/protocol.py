"""The frames between a remote store and its server. Each block's stored bytes are one buffer.

::

    request = [id, operation, arguments, blocks]      id 0 wants no reply
    reply   = [id, error, result, blocks]             error is nil, or a class's name with a message as result
    blocks  = [[digest, size, codec], ...]
"""

import socket
from collections.abc import Sequence
from typing import Any

from asyncluster._wire import frames, sockets
from asyncluster._wire.connection import Connection
from asyncluster._wire.frames import Frame, ProtocolError
from asyncluster.errors import CorruptObjectError, StoreError, UnknownObjectError
from asyncluster.store.backend import BATCH_BYTES
from asyncluster.store.records import BLOCK_BYTES, Block

CHECK_SECONDS = 1.0  # between looks at whether the other host is still there
MAX_FRAME_BYTES = BATCH_BYTES + BLOCK_BYTES
ERRORS = {kind.__name__: kind for kind in (StoreError, UnknownObjectError, CorruptObjectError)}

_MAX_COPIED_BYTES = 64 << 10  # a smaller frame is written at once; a larger one by the I/O thread, uncopied


class Line(Connection):
    def __init__(self, sock: socket.socket) -> None:
        super().__init__(sock, max_buffer_bytes=MAX_FRAME_BYTES)

    def post(self, number: int, word: str | None, body: Any, blocks: Sequence[Block] = ()) -> None:
        """Send a frame from any thread. Does nothing once the connection has ended."""
        buffers = [memoryview(block.data) for block in blocks]
        head = frames.encode((number, word, body, [block[:3] for block in blocks]), buffers)
        with self._lock:
            if self.lost:
                return
            if sum(map(len, buffers)) <= _MAX_COPIED_BYTES:
                self.send(b"".join([head, *buffers]))
            else:
                self.send_owned([memoryview(head), *buffers])

    def has_vanished(self) -> bool:
        return not self.lost and self.socket.family != socket.AF_UNIX and sockets.has_vanished(self.socket)


def parse(frame: Frame) -> tuple[int, Any, Any, list[Block]]:
    match frame:
        case (int(number), str() | None as word, body, tuple(heads)), buffers if len(heads) == len(buffers):
            if all(type(head) is tuple and tuple(map(type, head)) == (bytes, int, int) for head in heads):
                blocks = [Block._make((*head, data)) for head, data in zip(heads, buffers, strict=True)]
                return number, word, body, blocks
    raise ProtocolError("a frame is not one of the store's")
