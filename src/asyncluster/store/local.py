"""The back end for a folder: the operations run on threads of this process."""

import asyncio
import os
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, wait
from pathlib import Path
from typing import Any, Self, TypeVar

from asyncluster.store import threads
from asyncluster.store.backend import Reply
from asyncluster.store.database import FILE_NAME
from asyncluster.store.operations import Operations
from asyncluster.store.records import Block
from asyncluster.store.storage import Storage

T = TypeVar("T")


class LocalBackend:
    is_local = True

    def __init__(self, folder: Path) -> None:
        self.storage = Storage(folder)
        self._operations = Operations(self.storage, trusted=True)
        self._running: dict[Future[Any], int] = {}  # in which process: a fork copies no threads

    def __repr__(self) -> str:
        return repr(str(self.storage.folder))

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.storage.folder,)

    def exists(self) -> bool:
        return (self.storage.folder / FILE_NAME).exists() or self.storage.packs.folder.exists()

    async def session(self) -> Self:
        return self

    async def close(self) -> None:
        """Wait for the operations under way. A cancelled one goes on, and would open the index again."""
        running = [each for each, pid in self._running.copy().items() if pid == os.getpid()]

        def close() -> None:
            wait(running)  # they are ahead in the queue, so none of them needs this thread
            self.storage.database.close()

        await threads.to_the_end(close)

    async def call(self, operation: str, *args: Any, blocks: Sequence[Block] = ()) -> Reply:
        return await self._run(self._operations.serve, operation, args, blocks)

    async def read_cached(self, digests: Sequence[bytes]) -> Iterator[Block] | None:
        return await self._run(self._operations.read_cached, digests)

    async def abort(self, upload: int) -> None:
        await threads.to_the_end(lambda: self._operations.do_abort(upload))

    def _run(self, function: Callable[..., T], *args: Any) -> asyncio.Future[T]:
        running = threads.disk.submit(function, *args)
        self._running[running] = os.getpid()
        running.add_done_callback(self._running.pop)
        return asyncio.wrap_future(running)
