"""``map(resume=NAME)``: results in the cluster's store, by their arguments.

Each version of the name is one batch: ``{"asyncluster map": {key: result}}``. The results that end while
one batch is being written make the next.
"""

from __future__ import annotations

import asyncio
import contextlib
from collections import Counter
from collections.abc import Callable, Coroutine
from typing import TYPE_CHECKING, Any

from asyncluster._caller import session as sessions
from asyncluster._caller.argument_keys import ArgumentKeys
from asyncluster._caller.dealers import Item
from asyncluster._runtime import io_thread
from asyncluster._runtime.tasks import Tasks, logger, patiently
from asyncluster.errors import ClusterError, NotConnectedError, StoreError

if TYPE_CHECKING:
    from asyncluster.store import SHA1Store

MISSING = object()
_MARK = "asyncluster map"
_FINISH_SECONDS = 20.0
_RETRY_SECONDS = 0.2


def check_name(name: Any) -> str | None:
    if name is None:
        return None
    if not isinstance(name, str):
        raise TypeError(f"resume takes a name for the results in the cluster's store, not {name!r}")
    from asyncluster.store import records

    return records.check_name(name)


class _Writes(sessions.Part):
    def __init__(self, session: sessions.Session) -> None:
        super().__init__(session)
        self.tasks = Tasks()
        self.unfinished: set[_Step] = set()

    async def finish(self) -> None:
        async def wait() -> None:
            while self.unfinished:
                await asyncio.sleep(0.005)

        with contextlib.suppress(TimeoutError):
            await patiently(_FINISH_SECONDS, wait())
        await self.tasks.close()


class _Step:
    """A read or a write on the I/O thread. ``results`` are by the index of their items."""

    def __init__(self, results: dict[int, Any]) -> None:
        self.results = results
        self.error: Exception | None = None


class Journal:
    """``subject`` stands for what is mapped, and is part of every key."""

    def __init__(self, name: str, subject: object) -> None:
        self._name, self._session = name, sessions.current()
        self._keys = ArgumentKeys(subject)
        self._seen: Counter[str] = Counter()  # equal arguments each have a result of their own
        self._earlier: dict[str, Any] = {}
        self._unsaved: list[tuple[Item, Any]] = []
        self._step: _Step | None = None

    @property
    def is_behind(self) -> bool:
        return bool(self._unsaved or self._step)

    def look_up(self, item: Item) -> Any:
        """Give the item its key, and return its result from an earlier run, or `MISSING`."""
        digest = self._keys.digest(item.args)
        self._seen[digest] += 1
        item.key = f"{digest} {self._seen[digest]}"
        return self._earlier.pop(item.key, MISSING)

    def add(self, item: Item, result: object) -> None:
        self._unsaved.append((item, result))

    def load(self, on_end: Callable[[Any], object]) -> None:
        self._begin(_Step({}), self._read_all, on_end)

    def save(self, on_end: Callable[[Any], object]) -> None:
        """Write what has been added, unless a write is under way."""
        if self._unsaved and not self._step:
            unsaved, self._unsaved = self._unsaved, []
            store = self._store()
            copy = store._snapshot({_MARK: {item.key: result for item, result in unsaved}})
            step = _Step({item.index: result for item, result in unsaved})
            self._begin(step, lambda: store._add_snapshot(copy, self._name), on_end)

    def save_last(self) -> None:
        def report(step: _Step) -> None:
            if step.error:
                logger.warning("asyncluster: the last results of a map were not kept: %s", step.error)

        self._step = None
        with contextlib.suppress(ClusterError):  # whatever has ended the map is the news
            self.save(report)

    def take(self, step: object) -> dict[int, Any]:
        """Return the results that this has saved, if it is a step of the journal's."""
        if not self._step or step is not self._step:
            return {}
        ended, self._step = self._step, None
        if ended.error:
            raise ended.error
        return ended.results

    def _begin(
        self, step: _Step, work: Callable[[], Coroutine[Any, Any, Any]], on_end: Callable[[Any], object]
    ) -> None:
        async def run() -> None:
            try:
                await self._through_outages(work)
            except Exception as error:
                step.error = error
            finally:
                writes.unfinished.discard(step)
            on_end(step)

        self._step, writes = step, self._session.part(_Writes)
        writes.unfinished.add(step)
        io_thread.call_soon(lambda: writes.tasks.spawn(run()))

    async def _through_outages(self, work: Callable[[], Coroutine[Any, Any, Any]]) -> None:
        """A batch that is written twice does no harm."""
        while True:
            await self._session.joined()
            with contextlib.suppress(NotConnectedError):
                await work()
                return
            await asyncio.sleep(_RETRY_SECONDS)

    def _store(self) -> SHA1Store:
        return self._session.membership.open_store()

    async def _read_all(self) -> None:
        if not (welcome := self._session.welcome).has_store or welcome.is_store_temporary:
            lack = "this cluster's store is temporary" if welcome.has_store else "this cluster has no store"
            raise StoreError(
                f"resume={self._name!r} keeps results for a later run, but {lack}; "
                "give it a folder with connect(store=DIR), or start the master with --store DIR"
            )
        store = self._store()
        for version in await store.history(self._name):
            batch = await store.get(version.sha1, allow_pickle=True) if version.kind == "value" else None
            if not (isinstance(batch, dict) and list(batch) == [_MARK]):
                raise StoreError(
                    f"the store has something else under the name {self._name!r}; give resume another"
                )
            self._earlier.update(batch[_MARK])
