"""The cluster's store, as the master keeps it: opened when needed, and rid of dead actors' checkpoints."""

from __future__ import annotations

import asyncio
import contextlib
import importlib
import os
import shutil
import socket
import tempfile
from collections.abc import Container
from typing import TYPE_CHECKING

from asyncluster._runtime.tasks import Tasks, logger, off_loop
from asyncluster._wire.messages import CHECKPOINT_PREFIX
from asyncluster.errors import StoreError

if TYPE_CHECKING:
    from asyncluster.store.server import StoreServer

TEMPORARY = "\0temporary"  # in place of a path: a folder that is made on first use, and goes with the master
_SWEEP_SECONDS = 0.5


def store_folder(given: object) -> str:
    if not (isinstance(given, str | os.PathLike) and os.fspath(given)):
        raise TypeError(f"store is the path of a folder, not {given!r}")
    return os.path.abspath(os.path.expanduser(os.fsdecode(given)))


class MasterStore:
    """``living`` and ``ended`` hold the ids of the master's actors."""

    def __init__(self, folder: object, living: Container[str], ended: Container[str]) -> None:
        self._is_temporary = folder == TEMPORARY
        self._folder = "" if self._is_temporary else store_folder(folder)
        self._living, self._ended = living, ended
        self._seen_alive: set[str] = set()
        self._server: StoreServer | None = None
        self._opening = asyncio.Lock()
        self._tasks = Tasks()

    async def start(self) -> int:
        """Return the highest epoch that has used the store. A folder that will not do is an error now."""
        if self._is_temporary:
            return 0
        return max((await (await self._open()).store._open_fences()).values(), default=0)

    def adopt(self, sock: socket.socket) -> None:
        async def serve() -> None:
            with contextlib.ExitStack() as stack:
                stack.enter_context(sock)
                (await self._open()).adopt(sock)
                stack.pop_all()

        self._tasks.spawn(serve())

    async def close(self) -> None:
        await self._tasks.close()
        if self._server:
            if not self._is_temporary:
                await self._sweep(self._server)
            await self._server.close()
        if self._is_temporary and self._folder:
            await off_loop(lambda: shutil.rmtree(self._folder, ignore_errors=True), to_the_end=True)

    async def _open(self) -> StoreServer:
        async with self._opening:
            if self._server is None:
                module = await off_loop(lambda: importlib.import_module("asyncluster.store.server"))
                self._folder = self._folder or tempfile.mkdtemp(prefix="asyncluster-store-")
                server: StoreServer = module.StoreServer(self._folder)
                try:
                    await server.start()
                except BaseException:
                    await server.close()
                    raise
                self._server = server
                self._tasks.spawn(self._sweep_forever(server))
            return self._server

    async def _sweep_forever(self, server: StoreServer) -> None:
        while True:
            await asyncio.sleep(_SWEEP_SECONDS)
            await self._sweep(server)

    async def _sweep(self, server: StoreServer) -> None:
        """An actor that this master has never heard of may be another cluster's, or may yet be reported."""
        try:
            for name in await server.store._open_fences():
                if (job_id := name.removeprefix(CHECKPOINT_PREFIX)) in self._living:
                    self._seen_alive.add(job_id)
                elif job_id != name and (job_id in self._seen_alive or job_id in self._ended):
                    await server.store._release(name, name)
                    self._seen_alive.discard(job_id)
        except StoreError as error:
            logger.debug("cannot release checkpoints just now: %s", error)
