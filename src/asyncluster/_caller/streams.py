"""Reading from a generator that runs in an actor. Each item is a call of its own."""

import contextlib
import sys
from collections import deque
from typing import Any, Generic, NoReturn, Self

from asyncluster._caller.futures import CallFuture, Unseen, new_call
from asyncluster._caller.outcomes import EXHAUSTED, Outcome
from asyncluster._caller.waiters import OnOutcome
from asyncluster._runtime.type_variables import T_co
from asyncluster._wire import calls
from asyncluster.errors import ClusterError


class Stream(Generic[T_co]):
    """What a generator method returns: use ``async for``, or ``for`` with a blocking handle.

    The actor runs at most ``prefetch`` items ahead. The generator is closed when it is left: by an
    exception or a cancellation, by `aclose` or `close`, or by dropping this, as ``break`` does.
    """

    def __init__(self, handle: Any, stream_id: int, name: str) -> None:
        self._handle = handle  # which keeps the actor, until the stream is left
        self._link, self._id, self._name = handle._asyncluster_link, stream_id, name
        self._asked: deque[Any] = deque()

    def __aiter__(self) -> Self:
        return self

    def __iter__(self) -> Self:
        return self

    async def __anext__(self) -> T_co:
        item: Any
        try:
            item = await call if (call := self._ask()) else EXHAUSTED
        except BaseException:
            self._leave_quietly()
            raise
        if item is EXHAUSTED:
            self._leave_quietly()
            raise StopAsyncIteration
        return item  # type: ignore[no-any-return]

    def __next__(self) -> T_co:
        item: Any
        call = None
        try:
            item = _blocking(call).result() if (call := self._ask()) else EXHAUSTED
        except BaseException:
            if call:
                call.cancel()
            self._leave_quietly()
            raise
        if item is EXHAUSTED:
            self._leave_quietly()
            raise StopIteration
        return item  # type: ignore[no-any-return]

    async def aclose(self) -> None:
        """Close the generator, and wait for its ``finally`` blocks."""
        if closing := self._leave():
            await closing

    def close(self) -> None:
        """`aclose`, for a blocking handle."""
        if closing := self._leave():
            _blocking(closing).result()

    def __del__(self) -> None:
        if self._handle is not None and not sys.is_finalizing():
            self._leave_quietly()

    def __reduce__(self) -> NoReturn:
        raise TypeError("a stream can be read only by the process that made the call")

    def _send(self, operation: int, waiter: Any) -> Any:
        self._link.channel.submit(waiter, (operation, self._name, (self._id,), (), None))
        return waiter

    def _ask(self) -> Any:
        """Return the call for the next item, or None after the end."""
        while (handle := self._handle) is not None and len(self._asked) <= self._link.ref.prefetch:
            self._asked.append(self._send(calls.NEXT, new_call(self._link, handle._asyncluster_face, handle)))
        return self._asked.popleft() if self._asked else None

    def _leave(self, *, quietly: bool = False) -> Any:
        handle, self._handle = self._handle, None
        while self._asked:
            discard(self._asked.pop())
        if handle is None:
            return None
        if quietly:
            return self._send(calls.CLOSE, OnOutcome(_report_own_failure, handle))
        return self._send(calls.CLOSE, new_call(self._link, handle._asyncluster_face, handle))

    def _leave_quietly(self) -> None:
        with contextlib.suppress(ClusterError):
            self._leave(quietly=True)


def discard(call: Any) -> None:
    """Cancel a call whose outcome nobody wants, or keep its failure from being logged."""
    if isinstance(call, CallFuture):
        call._mark_seen()
        call.cancel()
        return
    with contextlib.suppress(RuntimeError):  # its loop is closed
        if not call.cancel() and not call.cancelled():
            call.exception()


def _blocking(call: Any) -> CallFuture:
    if not isinstance(call, CallFuture):
        raise TypeError("this stream is from an async handle; use `async for` and `await stream.aclose()`")
    return call


def _report_own_failure(outcome: Outcome) -> None:
    """An actor that has gone has closed its generators too, but a failing ``finally`` is news."""
    if outcome[0] == calls.RAISED:
        Unseen("a generator failed as it was closed", outcome).log()
