"""The messages between a remote store and its server. Each block's stored bytes are one buffer."""

from collections.abc import Sequence
from typing import Any

from asyncluster._wire.buffers import check_received
from asyncluster._wire.frames import ProtocolError
from asyncluster._wire.messages import Answer, Message
from asyncluster.errors import CorruptObjectError, ResourceError, StoreError, UnknownObjectError
from asyncluster.store.backend import BATCH_BYTES
from asyncluster.store.records import BLOCK_BYTES, Block

MAX_FRAME_BYTES = BATCH_BYTES + BLOCK_BYTES
ERRORS = (StoreError, UnknownObjectError, CorruptObjectError)

Heads = tuple[tuple[bytes, int, int], ...]  # each block's digest, size and codec


class StoreRequest(Message):
    operation: str
    arguments: Any
    heads: Heads = ()


class StoreReply(Answer):
    """With ``error``, which is a position in `ERRORS`, the result is its message."""

    result: Any
    heads: Heads = ()
    error: int | None = None
    may_pass: bool = False


def split(blocks: Sequence[Block]) -> tuple[Heads, list[memoryview]]:
    return tuple(block[:3] for block in blocks), [memoryview(block.data) for block in blocks]


def join(heads: Heads, buffers: Sequence[Any], place: str) -> list[Block]:
    try:
        check_received(buffers, place)
    except ResourceError as error:
        raise StoreError(str(error)) from None
    if len(heads) != len(buffers):
        raise ProtocolError(f"{len(heads)} blocks came with {len(buffers)} buffers")
    return [Block(*head, data) for head, data in zip(heads, buffers, strict=True)]
