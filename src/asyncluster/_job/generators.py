"""The generators that callers are reading from, advanced one item for each call."""

import asyncio
import contextvars
from collections.abc import AsyncGenerator, Coroutine
from types import AsyncGeneratorType, GeneratorType
from typing import Any

KINDS = (GeneratorType, AsyncGeneratorType)
EXHAUSTED = object()  # the result of asking a generator that has ended
LOST = object()  # and of asking one that this process or connection never had


class Source:
    """Each method gives a result as an actor's method would: at once, or as a coroutine."""

    def __init__(self, generator: "GeneratorType[Any, None, Any] | AsyncGeneratorType[Any, None]") -> None:
        self._generator = generator
        self._turn = asyncio.Lock()  # requests for several items arrive together
        self._context = contextvars.copy_context()  # for all its steps, although each is a task of its own

    def next(self) -> object:
        if isinstance(self._generator, AsyncGeneratorType):
            return self._in_turn(self._generator, closing=False)
        return next(self._generator, EXHAUSTED)

    def close(self) -> Coroutine[Any, Any, object] | None:
        if isinstance(self._generator, AsyncGeneratorType):
            return self._in_turn(self._generator, closing=True)
        self._generator.close()
        return None

    async def _in_turn(self, generator: AsyncGenerator[Any, None], *, closing: bool) -> object:
        async def step() -> object:
            return await (generator.aclose() if closing else anext(generator, EXHAUSTED))

        async with self._turn:
            return await asyncio.create_task(step(), context=self._context)
