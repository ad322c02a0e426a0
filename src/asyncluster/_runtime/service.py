"""The life cycle that masters, workers and local clusters share."""

import asyncio
import contextlib
import os
from abc import ABC, abstractmethod
from collections.abc import Iterable
from typing import Self


class Service(ABC):
    """Started by ``async with``; ended by one teardown, whoever asks for it and however often."""

    def __init__(self) -> None:
        self._pid: int | None = None
        self._teardown: asyncio.Task[None] | None = None
        self._ended = asyncio.Event()
        self._failure: Exception | None = None

    @abstractmethod
    async def _start(self) -> None: ...

    @abstractmethod
    async def _stop(self) -> None:
        """Release everything, however far `_start` got."""

    async def __aenter__(self) -> Self:
        if self._pid is not None:
            raise RuntimeError(f"a {type(self).__name__} can be started only once; make a new one")
        self._pid = os.getpid()
        try:
            await self._start()
        except BaseException:
            await self.__aexit__()
            raise
        return self

    async def __aexit__(self, *exc_info: object) -> None:
        # A forked child that unwinds its parent's `async with` owns nothing here.
        if self._pid == os.getpid():
            await asyncio.shield(self._end())

    async def serve_forever(self) -> None:
        """Wait until the cluster is stopped. Raises if this part ended for another reason."""
        if self._pid is None:
            raise RuntimeError(f"the {type(self).__name__} has not started; enter it with `async with` first")
        await self._ended.wait()
        if self._failure:
            raise self._failure

    def _end(self, failure: Exception | None = None) -> asyncio.Task[None]:
        if self._teardown is None:
            self._failure = failure
            self._teardown = asyncio.create_task(self._stop())
            self._teardown.add_done_callback(lambda _: self._ended.set())
        return self._teardown


async def start_together(stack: contextlib.AsyncExitStack, services: Iterable[Service]) -> None:
    """Those that have started are on ``stack``, even if another has failed."""
    for outcome in await asyncio.gather(*map(stack.enter_async_context, services), return_exceptions=True):
        if isinstance(outcome, BaseException):
            raise outcome
