"""`Queue`: first in, first out, for any process that is sent it."""

import asyncio
import queue
from collections.abc import Iterable, Mapping
from typing import Any

from asyncluster.compat.ray._importing import not_covered_in
from asyncluster.compat.ray._refs import ObjectRef
from asyncluster.compat.ray._waiting import wait
from asyncluster.compat.ray.actor import ActorClass, ActorHandle, kill

__all__ = ["Empty", "Full", "Queue"]


class Empty(queue.Empty):
    pass


class Full(queue.Full):
    pass


class RayQueue:
    """A ``timeout`` of 0 waits not at all. Running out of it is no exception here, since none is amiss."""

    def __init__(self, maxsize: int) -> None:
        self._items: asyncio.Queue[Any] = asyncio.Queue(maxsize)

    def size(self) -> int:
        return self._items.qsize()

    async def put(self, item: object, timeout: float | None) -> bool:
        try:
            async with asyncio.timeout(timeout):
                await self._items.put(item)
        except TimeoutError:
            return False
        return True

    async def get(self, timeout: float | None) -> list[Any]:
        try:
            async with asyncio.timeout(timeout):
                return [await self._items.get()]
        except TimeoutError:
            return []

    def put_all(self, items: list[Any]) -> bool:
        if 0 < self._items.maxsize < self.size() + len(items):
            return False
        for item in items:
            self._items.put_nowait(item)
        return True

    def get_all(self, count: int) -> list[Any] | None:
        return None if count > self.size() else [self._items.get_nowait() for _ in range(count)]


_Queue = ActorClass(RayQueue, {})


class Queue:
    def __init__(self, maxsize: int = 0, actor_options: Mapping[str, Any] | None = None) -> None:
        self.maxsize = maxsize
        self.actor: ActorHandle | Any = _Queue.options(**actor_options or {}).remote(maxsize)

    def __len__(self) -> int:
        return self.size()

    def size(self) -> int:
        return int(self.actor.size.remote().result())

    qsize = size

    def empty(self) -> bool:
        return not self.size()

    def full(self) -> bool:
        return 0 < self.maxsize <= self.size()

    def put(self, item: object, block: bool = True, timeout: float | None = None) -> None:
        _check_put(self.actor.put.remote(item, _seconds(block, timeout)).result())

    async def put_async(self, item: object, block: bool = True, timeout: float | None = None) -> None:
        _check_put(await self.actor.put.remote(item, _seconds(block, timeout)))

    def get(self, block: bool = True, timeout: float | None = None) -> Any:
        return _only(self.actor.get.remote(_seconds(block, timeout)).result())

    async def get_async(self, block: bool = True, timeout: float | None = None) -> Any:
        return _only(await self.actor.get.remote(_seconds(block, timeout)))

    def put_nowait(self, item: object) -> None:
        self.put(item, block=False)

    def get_nowait(self) -> Any:
        return self.get(block=False)

    def put_nowait_batch(self, items: Iterable[Any]) -> None:
        _check_put(self.actor.put_all.remote(list(items)).result())

    def get_nowait_batch(self, num_items: int) -> list[Any]:
        if num_items < 0:
            raise ValueError(f"num_items must be 0 or more, not {num_items}")
        items: list[Any] | None = self.actor.get_all.remote(num_items).result()
        if items is None:
            raise Empty(f"the queue has fewer than {num_items} items")
        return items

    def shutdown(self, force: bool = False, grace_period_s: float = 5) -> None:
        if actor := self.actor:
            if not force:
                ending: ObjectRef = actor.__ray_terminate__.remote()
                if wait([ending], timeout=grace_period_s)[0]:
                    ending.ref.exception()  # which says that it has ended
            kill(actor)
        self.actor = None


def _seconds(block: bool, timeout: float | None) -> float | None:
    if block and timeout is not None and timeout < 0:
        raise ValueError(f"timeout must be 0 or more seconds, or None; not {timeout!r}")
    return timeout if block else 0


def _check_put(has_fitted: bool) -> None:
    if not has_fitted:
        raise Full("the queue has no room")


def _only(items: list[Any]) -> Any:
    if not items:
        raise Empty("the queue has no item")
    return items[0]


__getattr__ = not_covered_in(__name__)
