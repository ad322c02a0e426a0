"""The messages between a remote store and its server. Each block's stored bytes are one buffer."""

from collections.abc import Sequence
from typing import Any

from asyncluster._wire.buffers import check_received
from asyncluster._wire.frames import ProtocolError
from asyncluster._wire.messages import Answer, Message
from asyncluster.errors import CorruptObjectError, ResourceError, StoreError, UnknownObjectError
from asyncluster.store.backend import BATCH_BYTES
from asyncluster.store.records import BLOCK_BYTES, Block

MAX_FRAME_BYTES = 2 * (BATCH_BYTES + BLOCK_BYTES)  # with their bases
ERRORS = (StoreError, UnknownObjectError, CorruptObjectError)

Heads = tuple[
    tuple[bytes, int, int, bool], ...
]  # digest, size, codec, and whether the one before is its base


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
    flat = [each for block in blocks for each in (block.base, block) if each]
    return tuple((*each[:3], bool(each.base)) for each in flat), [memoryview(each.data) for each in flat]


def join(heads: Heads, buffers: Sequence[Any], place: str) -> list[Block]:
    try:
        check_received(buffers, place)
    except ResourceError as error:
        raise StoreError(str(error)) from None
    if len(heads) != len(buffers):
        raise ProtocolError(f"{len(heads)} blocks came with {len(buffers)} buffers")
    blocks: list[Block] = []
    for (digest, size, codec, has_base), data in zip(heads, buffers, strict=True):
        blocks.append(Block(digest, size, codec, data, blocks.pop() if has_base else None))
    return blocks
