"""Reading from a generator that runs in an actor. Each item is a call of its own."""

import contextlib
import sys
from collections import deque
from collections.abc import Callable
from typing import Any, NoReturn, Self

from asyncluster._caller.waiters import EXHAUSTED, CallFuture
from asyncluster._runtime.tasks import logger
from asyncluster._wire import calls
from asyncluster.errors import ClusterError


class Stream:
    """What a generator method returns: use ``async for``, or ``for`` with a blocking handle.

    The actor runs at most ``prefetch`` items ahead. The generator is closed when it is left: by an
    exception or a cancellation, by `aclose` or `close`, or by dropping this, as ``break`` does.
    """

    def __init__(self, send: Callable[[int], Any], prefetch: int) -> None:
        self._send: Callable[[int], Any] | None = send  # holds the handle, and so the actor
        self._prefetch = prefetch
        self._asked: deque[Any] = deque()

    def __aiter__(self) -> Self:
        return self

    def __iter__(self) -> Self:
        return self

    async def __anext__(self) -> Any:
        try:
            item = await call if (call := self._ask()) else EXHAUSTED
        except BaseException:
            self._leave_quietly()
            raise
        if item is EXHAUSTED:
            self._leave_quietly()
            raise StopAsyncIteration
        return item

    def __next__(self) -> Any:
        call = self._ask()
        try:
            item = _blocking(call).result() if call else EXHAUSTED
        except BaseException:
            call.cancel()
            self._leave_quietly()
            raise
        if item is EXHAUSTED:
            self._leave_quietly()
            raise StopIteration
        return item

    async def aclose(self) -> None:
        """Close the generator, and wait for its ``finally`` blocks."""
        if closing := self._leave():
            await closing

    def close(self) -> None:
        """`aclose`, for a blocking handle."""
        if closing := self._leave():
            _blocking(closing).result()

    def __del__(self) -> None:
        if not sys.is_finalizing():
            self._leave_quietly()

    def __reduce__(self) -> NoReturn:
        raise TypeError("a stream can be read only by the process that made the call")

    def _ask(self) -> Any:
        """Return the call for the next item, or None after the end."""
        while self._send and len(self._asked) <= self._prefetch:
            self._asked.append(self._send(calls.NEXT))
        return self._asked.popleft() if self._asked else None

    def _leave(self) -> Any:
        send, self._send = self._send, None
        while self._asked:
            discard(self._asked.pop())
        return send(calls.CLOSE) if send else None

    def _leave_quietly(self) -> None:
        with contextlib.suppress(ClusterError):
            if closing := self._leave():
                closing.add_done_callback(_report_own_failure)


def discard(call: Any) -> None:
    """Cancel a call whose outcome nobody wants, or keep its failure from being logged."""
    with contextlib.suppress(RuntimeError):  # its loop is closed
        if not call.cancel() and not call.cancelled():
            call.exception()


def _blocking(call: Any) -> CallFuture:
    if not isinstance(call, CallFuture):
        raise TypeError("this stream is from an async handle; use `async for` and `await stream.aclose()`")
    return call


def _report_own_failure(closing: Any) -> None:
    """An actor that has gone has closed its generators too, but a failing ``finally`` is news."""
    if not closing.cancelled() and not isinstance(error := closing.exception(), ClusterError | None):
        logger.error("a generator failed as it was closed", exc_info=error)
