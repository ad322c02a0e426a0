"""A worker's environments: each is built once, however many jobs use it, and has a pool of its own."""

import asyncio
import contextlib
import sys
import time
from collections.abc import AsyncIterator, Callable, Sequence

from asyncluster._runtime.tasks import Tasks, off_loop
from asyncluster._wire.messages import Environment
from asyncluster._worker import building
from asyncluster._worker.pool import Pool
from asyncluster._worker.scratch import Scratch
from asyncluster.errors import ResourceError

MAX_IDLE = 4  # kept although no job uses them
MAX_WARM_JOBS = 4
SLOW_SECONDS = 3.0  # after which those who wait for a build are told of it
FAILURE_SECONDS = 5.0  # for which a build that has failed answers for the actors that come after it


class _Built:
    def __init__(self, scratch: Scratch, tag: int) -> None:
        self.users = 0
        self.told: set[str] = set()  # the creators who know that it is being built
        self._tag = tag
        self._stamps: building.Stamps = {}
        self.pool: Pool | None = None
        self.failure, self._failed_at = "", 0.0
        self._scratch = scratch
        self._marker = scratch.path / "built"
        self._marker.touch()

    @property
    def is_stale(self) -> bool:
        if self.failure:
            return time.monotonic() - self._failed_at > FAILURE_SECONDS
        is_cleaned_away = not self._marker.exists()
        return is_cleaned_away or building.stamp(self._stamps) != self._stamps

    def begin(self, tasks: Tasks, wanted: Environment, size: int, preload: Sequence[str]) -> None:
        self.building = tasks.spawn(self._build(wanted, size, preload))

    async def _build(self, wanted: Environment, size: int, preload: Sequence[str]) -> None:
        try:
            interpreter, self._stamps = await building.build(
                wanted.python, wanted.requirements, self._scratch.path, self._tag
            )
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
        self._closing: set[asyncio.Task[None]] = set()
        self._tasks = Tasks()

    @contextlib.asynccontextmanager
    async def provide(
        self, wanted: Environment, cwd: str, creator: str, on_slow: Callable[[], object]
    ) -> AsyncIterator[Pool]:
        """Give the pool for a job, which lasts as long as the block. Raises `building.Unbuildable`.

        ``on_slow`` is called for one of each creator's jobs that a build keeps waiting.
        """
        if wanted == Environment():
            yield self._own
            return
        python = building.find_python(wanted.python, cwd) if wanted.python else sys.executable
        wanted = Environment(python, wanted.requirements)
        if (built := self._latest.get(wanted)) is None or built.is_stale:
            built = self._latest[wanted] = _Built(Scratch(self._scratch.ensure()), self._own.new_tag())
            built.begin(self._tasks, wanted, min(self._own.size, MAX_WARM_JOBS), self._preload)
            self._all[built] = None
        built.users += 1
        try:
            await asyncio.wait([built.building], timeout=SLOW_SECONDS)
            if not built.building.done() and creator not in built.told:
                built.told.add(creator)
                on_slow()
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
                self._closing.add(closing := self._tasks.spawn(each.close()))
                closing.add_done_callback(self._closing.discard)
        self._latest = {key: each for key, each in self._latest.items() if each in self._all}

    async def close(self) -> None:
        await asyncio.gather(*self._closing, *(each.close() for each in self._all))
        await self._tasks.close()
