"""What waits for a reply: an asyncio future or a blocked thread here, and a thread-safe future in `futures`.

A waiter holds its handle until its call ends, and no longer: that is what keeps the actor of a
temporary handle alive, and what lets it go although someone keeps the finished call.
"""

import asyncio
import contextlib
import queue
import select
import threading
from collections.abc import AsyncIterable, AsyncIterator, Awaitable, Callable, Coroutine, Iterable, Sequence
from typing import TYPE_CHECKING, Any, NoReturn, Protocol, TypeVar

from asyncluster._caller import deadlock
from asyncluster._caller.outcomes import ABANDONED, FAILED, Outcome, decode
from asyncluster._runtime.type_variables import T
from asyncluster._wire.calls import PLAIN
from asyncluster._wire.connection import Connection
from asyncluster._wire.messages import ActorRef

ASYNC, BLOCKING, FUTURES = "async", "blocking", "futures"  # the faces of a handle


class Origin(Protocol):
    """Where a call went: to one actor, to a group's, or to a function's pool."""

    @property
    def refs(self) -> Sequence[ActorRef]: ...
    def handle(self, face: str) -> Any: ...
    def cancel(self, waiter: "Waiter") -> None: ...

    def heed(self) -> None:
        """Somebody is waiting for a future, and does not read its reply."""

    def read_for(self, future: Any, timeout: float | None) -> None:
        """Read the reply on this thread, if that is possible."""


class Waiter(Protocol):
    _call_id: int
    _size: int
    _handle: object

    @property
    def _home(self) -> Any:
        """The loop or blocked thread that had best read the reply; None if there is none."""

    def _settle(self, kind: int, payload: Any, buffers: Sequence[Any], reader: object) -> "Call | None":
        """End the call. This may run under the lock, and so runs no user code.

        ``reader`` is the loop that it runs on, if that is known. That must `finish` what this returns.
        """


Item = TypeVar("Item")

if TYPE_CHECKING:  # which knows a coroutine by its base, and not by its methods

    class _Future(asyncio.Future[T], Coroutine[Any, Any, T]): ...
else:
    _Future = asyncio.Future


class Call(_Future[T]):
    """A call that has been sent. Await it, or use it wherever a coroutine or a future will do.

    Cancelling it keeps a queued call from starting, and cancels a running ``async def`` method. A
    running plain method finishes, and its result is dropped. Merely dropping it cancels nothing.
    """

    __slots__ = ("_call_id", "_handle", "_home", "_origin", "_outcome", "_size")

    _call_id: int
    _size: int
    _home: asyncio.AbstractEventLoop
    _origin: Origin
    _handle: object
    _outcome: Outcome | None

    @property
    def actor(self) -> Any:
        """The handle that the call was made on."""
        return self._origin.handle(ASYNC)

    def __aiter__(self: Awaitable[Iterable[Item] | AsyncIterable[Item]]) -> AsyncIterator[Item]:
        """Read the generator that the method returns."""
        return Items(self)

    def cancel(self, msg: Any = None) -> bool:
        if not super().cancel(msg):
            return False
        self._origin.cancel(self)
        return True

    def _watch(self, watcher: Callable[[Any], object]) -> None:
        """As `CallFuture._watch`, but on the call's loop."""
        asyncio.Future.add_done_callback(self, watcher)

    def _settle(self, kind: int, payload: Any, buffers: Sequence[Any], reader: object) -> "Call | None":
        self._handle = None
        if reader is self._home and kind == PLAIN:
            if not self.done():
                self.set_result(payload)
            return None
        self._outcome = kind, payload, buffers
        if reader is not self._home:
            with contextlib.suppress(RuntimeError):  # its loop is closed
                self._home.call_soon_threadsafe(self._finish)
        elif kind == FAILED:
            self._finish()
        else:
            return self
        return None

    def _finish(self) -> None:
        if self._outcome and not self.done():
            result, error = decode(*self._outcome, awaited=True)
            if error is None:
                self.set_result(result)
            else:
                self.set_exception(error)
                if self._outcome[0] == ABANDONED:
                    self.exception()
        self._outcome = None

    # These three make it a coroutine too, which is what create_task and TaskGroup insist on.

    def send(self, value: None) -> "Call[T]":
        if self.done():
            raise StopIteration(self.result())
        self._asyncio_future_blocking = True
        return self

    def throw(self, error: Any, *legacy: object) -> NoReturn:
        self.cancel()
        raise error

    def close(self) -> None:
        pass


def finish(settled: list[Call]) -> None:
    """Rebuild these calls' results, on their loop. Doing it again does only what is left."""
    for call in settled:
        try:
            call._finish()
        except BaseException:  # Ctrl-C, which may be all that ends a slow `__setstate__`
            call.cancel()
            raise


class CallFromActor(Call):
    """A `Call` made inside an actor, where waiting for it may be a deadlock."""

    __slots__ = ()

    def add_done_callback(self, callback: Callable[[Any], object], /, **options: Any) -> None:
        super().add_done_callback(callback, **options)  # every way of waiting comes through here
        if _wakes_a_task(callback):
            self._check_awaiting()

    def _check_awaiting(self) -> None:
        for ref in self._origin.refs:
            if not self.done():
                deadlock.check_awaiting(ref.job_id, self, self._give_up)

    def _give_up(self, error: Exception) -> None:
        self._origin.cancel(self)
        self._settle(FAILED, error, (), self._home)


def _wakes_a_task(callback: Any) -> bool:
    """Whether it is from ``await``, ``gather`` or their like, rather than the user's own."""
    function = getattr(callback, "func", callback)
    is_wakeup = isinstance(getattr(callback, "__self__", None), asyncio.Task)
    return is_wakeup or getattr(function, "__globals__", None) is vars(asyncio.tasks)


class Items:
    """One ``async for`` over a call. Dropping it closes the stream, even if somebody keeps the call."""

    def __init__(self, call: Awaitable[Any]) -> None:
        self._call = call
        self._stream: Any = None

    def __aiter__(self) -> "Items":
        return self

    def __anext__(self) -> Awaitable[Any]:
        return self._first() if self._stream is None else self._stream.__anext__()

    async def _first(self) -> Any:
        result = await self._call
        if not hasattr(result, "_leave_quietly"):
            raise TypeError(
                f"the method returned a {type(result).__name__}, and is no generator; "
                "await the call, and loop over its result"
            )
        self._stream = result
        return await anext(result)

    async def aclose(self) -> None:
        await (await self._call).aclose()

    def __del__(self) -> None:
        if self._stream is not None:
            self._stream.__del__()


class BlockedThread:
    """A blocking call. Its thread reads the reply itself if it can."""

    __slots__ = ("_call_id", "_handle", "_size", "arrived", "outcome", "reading", "thread")

    def __init__(self, handle: object) -> None:
        self._call_id, self._size, self._handle = -1, 0, handle
        self.outcome: Outcome | None = None
        self.reading: tuple[Connection, select.poll] | None = None
        self.thread = threading.get_ident()
        self.arrived: queue.SimpleQueue[None] | None = None  # once it waits for another thread to read

    @property
    def _home(self) -> object:
        return self

    def _settle(self, kind: int, payload: Any, buffers: Sequence[Any], reader: object) -> None:
        self._handle, self.outcome = None, (kind, payload, buffers)
        if self.arrived:
            self.arrived.put(None)

    def wake(self, future: object) -> None:
        """For a thread that reads for a future, which has the outcome."""
        self.outcome = PLAIN, None, ()


class OnOutcome:
    """Hands an outcome to a function of ours, under the lock."""

    _call_id = -1
    _size = 0
    _home = None

    def __init__(self, on_end: Callable[[Outcome], object], handle: object = None) -> None:
        self._on_end, self._handle = on_end, handle

    def _settle(self, kind: int, payload: Any, buffers: Sequence[Any], reader: object) -> None:
        self._handle = None
        self._on_end((kind, payload, buffers))
