"""A session's pools: one for each set of options that asks for processes of their own."""

from collections.abc import Hashable
from typing import Any

from asyncluster._caller import session as sessions
from asyncluster._caller.options import FunctionOptions
from asyncluster._caller.outcomes import ABANDONED, FAILED
from asyncluster._caller.pool import Limits, Pool
from asyncluster._runtime.lock import locked
from asyncluster._wire import messages as m


class Pools(sessions.Part):
    hears = (m.Reclaim,)

    def __init__(self, session: sessions.Session) -> None:
        super().__init__(session)
        self.active: dict[str, Pool] = {}  # by name: those that have calls or leases
        self._current: dict[Hashable, Pool] = {}

    def find(self, options: FunctionOptions, limits: Limits) -> Pool:
        """Without the lock. Functions that ask for the same share their processes."""
        sets = frozenset(options.resources.items()), frozenset(options.env.items())
        key = (
            options.n_cpu,
            options.n_gpu,
            options.max_memory,
            options.placement_timeout,
            options.max_calls,
            options.max_idle,
            options.on,
            options.python,
            options.packages,
            sets,
            limits,
        )
        return self._current.get(key) or self._current.setdefault(key, Pool(self, options, limits))

    def retire(self, pool: Pool) -> None:
        """The next call makes a new one, with the code and the settings that there are then."""
        pool.is_current = False
        self.active.pop(pool.name, None)
        self._current = {key: each for key, each in list(self._current.items()) if each is not pool}

    @locked
    def start_afresh(self) -> None:
        """Have later calls run in new processes."""
        pools, self._current = self._current, {}
        for pool in list(pools.values()):
            pool.is_current = False

    @locked
    def hear(self, message: Any) -> None:
        if pool := self.active.get(message.pool):
            pool.reclaim(message)

    def introduce(self) -> None:
        for pool in self.active.values():
            pool.reclaim(m.Reclaim(pool.name, 0, ()))

    @locked
    def is_waiting(self) -> bool:
        return any(pool.has_tasks for pool in self.active.values())

    def has_work(self) -> bool:
        self.start_afresh()
        return self.is_waiting()

    @locked
    def close(self, reason: str) -> None:
        self.start_afresh()
        for pool in list(self.active.values()):
            self.session.abandoned_calls += pool.close(reason, ABANDONED if self.session.leaving else FAILED)

    async def finish(self) -> None:
        self.close("this process disconnected")
