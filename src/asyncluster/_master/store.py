"""The cluster's store, as the master keeps it: opened when needed, and told which actors have ended."""

from __future__ import annotations

import asyncio
import contextlib
import importlib
import os
import shutil
import socket
import tempfile
from collections import OrderedDict
from pathlib import Path
from typing import TYPE_CHECKING

from asyncluster._master.scheduler.records import ActorRecord
from asyncluster._runtime.cleaners import keep_fresh
from asyncluster._runtime.tasks import Tasks, logger, off_loop
from asyncluster.errors import StoreError

if TYPE_CHECKING:
    from asyncluster.store.replica import Replica
    from asyncluster.store.server import StoreServer

TEMPORARY = "\0temporary"  # in place of a path: a folder that is made on first use, and goes with the master
_SWEEP_SECONDS = 0.5
_MAX_ENDED = 1000  # remembered after their sweep, in case a process of theirs is still running somewhere


def store_folder(given: object) -> str:
    if not (isinstance(given, str | os.PathLike) and os.fspath(given)):
        raise TypeError(f"store is the path of a folder, not {given!r}")
    return os.path.abspath(os.path.expanduser(os.fsdecode(given)))


class MasterStore:
    def __init__(self, folder: object, replica: object = None) -> None:
        self.is_temporary = folder == TEMPORARY
        self._folder = "" if self.is_temporary else store_folder(folder)
        self._ended: OrderedDict[int, ActorRecord] = OrderedDict()  # by the owner of their checkpoints
        self._kept: set[ActorRecord] = set()  # those of them without a name that may still have checkpoints
        self._server: StoreServer | None = None
        self._replica_place = replica
        self._replica: Replica | None = None
        self._opening = asyncio.Lock()
        self._tasks = Tasks()

    async def start(self) -> int:
        """Return the highest epoch that has used the store. A folder that will not do is an error now."""
        if self._replica_place is not None:
            module = await off_loop(lambda: importlib.import_module("asyncluster.store.replica"))
            store = (await self._open()).store
            replica: Replica = module.Replica(store, Path(self._folder), self._replica_place)
            await replica.fill_if_empty()
            self._replica = replica
            self._tasks.spawn(replica.follow())
        return 0 if self.is_temporary else await (await self._open()).store._highest_epoch()

    def note_end(self, actor: ActorRecord) -> None:
        if self._server and actor.epoch and not actor.is_slot:
            self._ended[actor.request.ref.checkpoint_owner] = actor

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
            if not self.is_temporary:
                await self._sweep(self._server)
            try:
                if self._replica:
                    await self._replica.finish()
            finally:
                await self._server.close()
        if self.is_temporary and self._folder:
            await off_loop(lambda: shutil.rmtree(self._folder, ignore_errors=True), to_the_end=True)

    async def _open(self) -> StoreServer:
        async with self._opening:
            if self._server is None:
                module = await off_loop(lambda: importlib.import_module("asyncluster.store.server"))
                self._folder = self._folder or tempfile.mkdtemp(prefix="asyncluster-store-")
                server: StoreServer = module.StoreServer(
                    self._folder, self._ended, is_temporary=self.is_temporary
                )
                try:
                    await server.start()
                except BaseException:
                    await server.close()
                    raise
                self._server = server
                self._tasks.spawn(self._sweep_forever(server))
                if self.is_temporary:
                    self._tasks.spawn(keep_fresh(self._folder))
            return self._server

    async def _sweep_forever(self, server: StoreServer) -> None:
        while True:
            await asyncio.sleep(_SWEEP_SECONDS)
            await self._sweep(server)

    async def _sweep(self, server: StoreServer) -> None:
        """An actor that this master has not seen end may be another cluster's, or may yet be reported."""
        ended = list(self._ended.values())
        try:
            fences = await server.store._open_fences() if ended else {}
            for actor in ended if fences else ():
                ref = actor.request.ref
                name = ref.checkpoint_name
                if ref.gang and ref.part_name in fences:
                    await server.store._close_fence(
                        ref.part_name, actor.epoch, discarding=ref.checkpoint_owner
                    )
                if name in fences and actor.has_fence(*fences[name]):
                    if not actor.request.name:
                        self._kept.add(actor)
                    await server.store._close_fence(name, actor.epoch)
            for actor in [actor for actor in self._kept if actor.is_unwanted]:
                ref = actor.request.ref
                await server.store._close_fence(
                    ref.checkpoint_name, actor.epoch, discarding=ref.checkpoint_owner
                )
                self._kept.remove(actor)
            self._kept = {actor for actor in self._kept if actor.creator.peer or actor.is_unwanted}
        except StoreError as error:
            logger.debug("cannot release checkpoints just now: %s", error)
        else:
            for _ in ended[_MAX_ENDED:]:
                self._ended.popitem(last=False)
