"""A master's replica: a copy elsewhere that follows its store, and from which an empty store begins."""

import asyncio
import contextlib
import time
from pathlib import Path

from asyncluster._runtime.tasks import logger
from asyncluster.errors import CorruptObjectError, StoreError
from asyncluster.store import copying, index, packs, threads
from asyncluster.store.api import SHA1Store
from asyncluster.store.copying import End, StoreEnd
from asyncluster.store.records import Version, check_place

PAUSE_SECONDS = 2.0
LAST_SECONDS = 20.0  # for the push as the master stops
_MAX_PAUSE_SECONDS = 30.0
_LOOK_SECONDS = 300.0  # between looks at the replica, while nothing changes here


class Replica:
    """It drops only versions that it has seen go from this store, so a wrong folder cannot empty it."""

    def __init__(self, store: SHA1Store, folder: Path, given: object) -> None:
        place = check_place(given)
        if isinstance(place, Path) and place.resolve() == folder.resolve():
            raise ValueError(f"the replica is the store itself, {place}; give it a place on another disk")
        self._store, self._place = store, place
        self._marker = folder / "store.pulling"
        self._seen: set[str] = set()  # here, and perhaps there
        self._identity: object = None
        self._due_at = 0.0
        self._bucket: End | None = None  # kept, as it remembers what its versions need
        self._pause = PAUSE_SECONDS

    async def fill_if_empty(self) -> None:
        """A pull that was cut short goes on, since the newest versions come last."""
        if await self._store._call("versions", 0) and not await threads.disk.run(self._marker.exists):
            return
        async with copying.opened(self._place, may_be_new=True) as source:
            await threads.disk.run(self._mark)
            try:
                count = await copying.copy(source, await self._own(), None, lambda _: None)
                logger.info("pulled %d versions from the replica in %s", count, self._place)
            except CorruptObjectError as error:
                logger.warning("from the replica in %s, %s", self._place, error)
        await threads.disk.run(self._marker.unlink)

    def _mark(self) -> None:
        self._marker.touch()
        packs.sync_folder(self._marker.parent)

    async def follow(self) -> None:
        has_warned = False
        while True:
            try:
                await self.catch_up()
            except StoreError as error:
                if not has_warned:
                    logger.warning("the replica is falling behind, and is tried again and again: %s", error)
                has_warned, self._pause = True, min(2 * self._pause, _MAX_PAUSE_SECONDS)
            else:
                if has_warned:
                    logger.warning("the replica in %s has caught up", self._place)
                has_warned = False
            await asyncio.sleep(self._pause)

    async def finish(self) -> None:
        self._due_at = 0.0
        try:
            await asyncio.wait_for(self.catch_up(), LAST_SECONDS)
        except (StoreError, TimeoutError) as error:
            reason = str(error) or f"it took over {LAST_SECONDS:g} s"
            logger.warning("the replica is behind (%s); `asyncluster store push` completes it", reason)

    async def catch_up(self) -> None:
        began, own = time.monotonic(), await self._own()
        keys, identity = await own.keys(), await self._store._call("identity")
        pause = max(PAUSE_SECONDS, 10 * (time.monotonic() - began))
        if identity != self._identity:  # another store, or a backup of this one, has been put in the folder
            self._seen, self._identity = set(), identity
        if began >= self._due_at or keys != self._seen:
            self._due_at = 0.0
            self._seen |= keys
            async with self._opened() as target:
                self._bucket = target if isinstance(self._place, str) else None
                await self._mirror(own, keys, target)
            self._due_at = time.monotonic() + _LOOK_SECONDS
        self._pause = pause

    def _opened(self) -> contextlib.AbstractAsyncContextManager[End]:
        return (
            contextlib.nullcontext(self._bucket)
            if self._bucket
            else copying.opened(self._place, may_be_new=True)
        )

    async def _mirror(self, own: StoreEnd, keys: set[str], target: End) -> None:
        """What has gone is dropped last, when every name's newest version is there."""
        gone, newest, damage = self._seen - keys, copying.newest_of(keys), None
        if await self._store.exists(index.HELD):  # by a master that was killed
            await self._store._call("hold", None)
        async with target.writing():
            there = await target.keys()
            for key in [*(newest - there), *copying.by_age(keys - there - newest)]:
                try:
                    if not await copying.copy_version(own, target, key, lambda _: None) and key in newest:
                        await self._push_newest(own, own.versions[key].name, target)
                except CorruptObjectError as error:
                    damage = error
                    gone = {each for each in gone if each.partition("/")[0] != key.partition("/")[0]}
        if gone & there:
            await target.drop(gone & there)
        self._seen -= gone
        if damage:
            raise damage

    async def _push_newest(self, own: StoreEnd, name: str | None, target: End) -> None:
        """Its actor drops checkpoints sooner than they can be copied, so one is held meanwhile."""
        try:
            if fields := await self._store._call("hold", name):
                key = copying.key_of(version := Version(*fields))
                own.versions[key] = version
                self._seen.add(key)
                await copying.copy_version(own, target, key, lambda _: None)
        finally:
            with contextlib.suppress(StoreError):
                await self._store._call("hold", None)

    async def _own(self) -> StoreEnd:
        return StoreEnd(await self._store._backend.session())
