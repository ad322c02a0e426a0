"""The store's threads, and a limit on the work that is in flight."""

import asyncio
import contextlib
import functools
import importlib
import os
from collections.abc import AsyncIterator, Callable, Coroutine
from concurrent.futures import Executor, Future, ThreadPoolExecutor
from typing import Any, Self, TypeVar

from asyncluster._runtime import forks
from asyncluster._runtime.tasks import wait_out

T = TypeVar("T")

CORES = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
# Enough batches to keep the cores busy while some wait for the disk, and few enough to bound memory.
WINDOW = min(CORES + 3, 20)


class Pool(Executor):
    """Threads of our own: the loop's default ones resolve addresses, and must not queue behind us."""

    def __init__(self, name: str, size: int) -> None:
        self._name, self._size = name, size
        self._renew()
        forks.in_child(self._renew)

    def _renew(self) -> None:
        self._threads = ThreadPoolExecutor(self._size, f"asyncluster-{self._name}")

    def submit(self, fn: Callable[..., T], /, *args: Any, **kwargs: Any) -> Future[T]:
        try:
            return self._threads.submit(fn, *args, **kwargs)
        except RuntimeError:  # the main thread has returned; a checkpoint made at exit must still be saved
            done: Future[T] = Future()
            try:
                done.set_result(fn(*args, **kwargs))
            except Exception as error:
                done.set_exception(error)
            return done

    def run(self, function: Callable[..., T], *args: Any) -> asyncio.Future[T]:
        return asyncio.wrap_future(self.submit(function, *args))


cpu = Pool("cpu", CORES)
disk = Pool("disk", 16)
syncs = Pool("sync", 4)  # apart from those, because they wait for these
_modules: dict[str, Any] = {}


async def module(name: str) -> Any:
    """Import one of the parts that a restarted actor has no use for, without stalling the loop."""
    if name not in _modules:
        _modules[name] = await disk.run(importlib.import_module, f"{__package__}.{name}")
    return _modules[name]


async def to_the_end(work: Callable[[], T], undo: Callable[[BaseException], object] | None = None) -> T:
    """Run ``work`` on a disk thread. Cancellation waits for it, and then has ``undo`` take it back."""
    running = disk.run(work)
    try:
        return await wait_out(running)
    except asyncio.CancelledError as cancelled:
        if not running.exception() and undo:
            await to_the_end(functools.partial(undo, cancelled))
        raise


@contextlib.asynccontextmanager
async def entered(manager: contextlib.AbstractContextManager[T]) -> AsyncIterator[T]:
    """Enter and leave ``manager`` on disk threads. It is left even if the caller is cancelled meanwhile."""

    def leave(error: BaseException) -> None:
        with contextlib.suppress(OSError):
            manager.__exit__(type(error), error, None)

    given = await to_the_end(manager.__enter__, undo=leave)
    try:
        yield given
    except BaseException as error:
        await to_the_end(functools.partial(leave, error))
        raise
    await to_the_end(functools.partial(manager.__exit__, None, None, None))


class Window:
    """Runs up to ``size`` coroutines at once. The first failure is raised as it is, and ends the rest."""

    def __init__(self, size: int = WINDOW) -> None:
        self._size = size
        self._running: set[asyncio.Task[None]] = set()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, kind: object, *rest: object) -> None:
        try:
            if kind is None:
                await self.drain()
        finally:
            for task in self._running:
                task.cancel()
            await asyncio.gather(*self._running, return_exceptions=True)

    async def start(self, function: Callable[..., Coroutine[Any, Any, None]], *args: Any) -> None:
        await self._shrink(self._size - 1)
        self._running.add(asyncio.create_task(function(*args)))

    async def drain(self) -> None:
        await self._shrink(0)

    async def _shrink(self, count: int) -> None:
        while len(self._running) > count:
            done, _ = await asyncio.wait(self._running, return_when=asyncio.FIRST_COMPLETED)
            for task in done:
                self._running.remove(task)
                task.result()
