"""The back end for a folder: a desk in this process, worked by threads."""

from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, Self

from asyncluster.store import threads
from asyncluster.store.backend import Reply
from asyncluster.store.desk import Desk
from asyncluster.store.records import Block
from asyncluster.store.vault import Vault


class LocalBackend:
    def __init__(self, folder: Path) -> None:
        self.vault = Vault(folder)
        self._desk = Desk(self.vault, trusted=True)

    def __repr__(self) -> str:
        return repr(str(self.vault.folder))

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.vault.folder,)

    async def link(self) -> Self:
        return self

    async def close(self) -> None:
        await threads.disk.run(self.vault.database.close)

    async def call(self, operation: str, *args: Any, blocks: Sequence[Block] = ()) -> Reply:
        return await threads.disk.run(self._desk.serve, operation, args, blocks)

    async def skim(self, digests: Sequence[bytes]) -> Iterator[Block] | None:
        return await threads.disk.run(self._desk.skim, digests)

    async def abort(self, upload: int) -> None:
        await threads.to_the_end(lambda: self._desk.do_abort(upload))
