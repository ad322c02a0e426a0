"""A worker's environments: each is built once, however many jobs use it, and has a pool of its own."""

import asyncio
import contextlib
import sys
import time
from collections.abc import AsyncIterator, Sequence

from asyncluster._runtime.tasks import Tasks, off_loop
from asyncluster._wire.messages import Environment
from asyncluster._worker import building
from asyncluster._worker.pool import Pool
from asyncluster._worker.scratch import Scratch
from asyncluster.errors import ResourceError

MAX_IDLE = 4  # kept although no job uses them
MAX_WARM_JOBS = 4
FAILURE_SECONDS = 5.0  # for which a build that has failed answers for the actors that come after it


class _Built:
    def __init__(self, scratch: Scratch) -> None:
        self.users = 0
        self.pool: Pool | None = None
        self.failure, self._failed_at = "", 0.0
        self._scratch = scratch
        self._marker = scratch.path / "built"
        self._marker.touch()

    @property
    def is_stale(self) -> bool:
        if self.failure:
            return time.monotonic() - self._failed_at > FAILURE_SECONDS
        return not self._marker.exists()  # a cleaner has been here

    def begin(self, tasks: Tasks, wanted: Environment, size: int, preload: Sequence[str]) -> None:
        self.building = tasks.spawn(self._build(wanted, size, preload))

    async def _build(self, wanted: Environment, size: int, preload: Sequence[str]) -> None:
        try:
            interpreter = await building.build(wanted.python, wanted.requirements, self._scratch.path)
            self.pool = Pool(size, preload, self._scratch, interpreter)
            await self.pool.start()
        except (building.Unbuildable, ResourceError, OSError) as error:
            self.failure, self._failed_at = str(error), time.monotonic()
            await self._clear()

    async def close(self) -> None:
        self.building.cancel()
        await asyncio.wait([self.building])
        await self._clear()

    async def _clear(self) -> None:
        if self.pool:
            await self.pool.close()
        await off_loop(self._scratch.remove, to_the_end=True)


class Environments:
    def __init__(self, own: Pool, preload: Sequence[str], scratch: Scratch) -> None:
        self._own, self._preload, self._scratch = own, preload, scratch
        self._latest: dict[Environment, _Built] = {}
        self._all: dict[_Built, None] = {}  # least recently used first
        self._tasks = Tasks()

    @contextlib.asynccontextmanager
    async def provide(self, wanted: Environment, cwd: str) -> AsyncIterator[Pool]:
        """Give the pool for a job, which lasts as long as the block. Raises `building.Unbuildable`."""
        if wanted == Environment():
            yield self._own
            return
        python = building.find_python(wanted.python, cwd) if wanted.python else sys.executable
        wanted = Environment(python, wanted.requirements)
        if (built := self._latest.get(wanted)) is None or built.is_stale:
            built = self._latest[wanted] = _Built(Scratch(self._scratch.ensure()))
            built.begin(self._tasks, wanted, min(self._own.size, MAX_WARM_JOBS), self._preload)
            self._all[built] = None
        built.users += 1
        try:
            await asyncio.shield(built.building)
            if built.failure or not built.pool:
                raise building.Unbuildable(built.failure)
            yield built.pool
        finally:
            built.users -= 1
            self._all[built] = self._all.pop(built)
            self._drop_idle()

    def _drop_idle(self) -> None:
        idle = [each for each in self._all if not each.users]
        useful = [each for each in idle if not (each.failure or each.is_stale)][-MAX_IDLE:]
        for each in idle:
            if each.is_stale or not (each.failure or each in useful):
                del self._all[each]
                self._tasks.spawn(each.close())
        self._latest = {key: each for key, each in self._latest.items() if each in self._all}

    async def close(self) -> None:
        await asyncio.gather(*(each.close() for each in self._all))
        await self._tasks.close()
