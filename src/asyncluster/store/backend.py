"""What `SHA1Store` asks of a back end: the methods of `Operations`, wherever they run."""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple, Protocol

from asyncluster.store.records import Block

# One request carries at most this many blocks, and ends with the block that reaches this many bytes.
BATCH_BLOCKS = 256
BATCH_BYTES = 4 << 20


class Reply(NamedTuple):
    result: Any
    blocks: Sequence[Block]


class Session(Protocol):
    """One caller's use of a back end. An upload lives and dies with it."""

    is_local: bool

    async def call(self, operation: str, *args: Any, blocks: Sequence[Block] = ()) -> Reply:
        """Nobody may change the memory of ``blocks`` afterwards. A cancelled call may still take effect."""

    async def read_cached(self, digests: Sequence[bytes]) -> Iterator[Block] | None:
        """Yield some of the blocks from the page cache. None where only "fetch" can get any."""

    async def abort(self, upload: int) -> None:
        """Never fails, and takes effect even if it is cancelled."""


class Backend(Protocol):
    async def session(self) -> Session: ...

    async def close(self) -> None:
        """Release what is held. The next use takes it again."""
