"""Tasks whose first step runs at once, so that an ``async def`` method which never waits costs no turn.

Python has ``eager_start`` only from 3.12 on.
"""

import asyncio
import contextvars
from asyncio import _enter_task, _leave_task
from collections.abc import Coroutine
from typing import Any

_NOTHING: Any = object()


class EagerTask:
    """``task`` is what the coroutine knows as the current one. Call `begin` before the loop's next turn.

    To that task, this is the coroutine: it hands on what the first step is waiting for, and then the rest.
    """

    __slots__ = ("_awaited", "_context", "_coroutine", "task")

    def __init__(self, coroutine: Coroutine[Any, Any, None], loop: asyncio.AbstractEventLoop) -> None:
        self._coroutine: Any = coroutine
        self._awaited = _NOTHING
        self._context = contextvars.copy_context()
        self.task: asyncio.Task[None] = asyncio.Task(self, loop=loop, context=self._context)  # type: ignore[arg-type]

    def begin(self, loop: asyncio.AbstractEventLoop) -> bool:
        """Return whether the coroutine goes on."""
        _enter_task(loop, self.task)
        try:
            self._awaited = self._context.run(self._coroutine.send, None)
        except StopIteration:
            return False
        finally:
            _leave_task(loop, self.task)
        if asyncio.isfuture(self._awaited):
            self._awaited._asyncio_future_blocking = False  # or nobody else could await it meanwhile
        return True

    def send(self, value: None) -> Any:
        awaited, self._awaited = self._awaited, _NOTHING
        if awaited is _NOTHING or awaited is None:  # with None it asked for a turn, and has had that
            if self._coroutine.cr_frame is None:
                raise StopIteration
            return self._coroutine.send(value)
        if asyncio.isfuture(awaited):
            awaited._asyncio_future_blocking = True
        return awaited

    def throw(self, error: BaseException) -> Any:
        if self._coroutine.cr_frame is None:
            raise error
        if asyncio.isfuture(self._awaited) and self._awaited.cancel(*error.args):  # as the task would have
            return self.send(None)
        self._awaited = _NOTHING
        return self._coroutine.throw(error)

    def close(self) -> None:
        self._coroutine.close()

    def __await__(self) -> Any:
        raise TypeError("await the task, not its coroutine")

    def __getattr__(self, name: str) -> Any:
        return getattr(self._coroutine, name)  # for those who inspect the task
