"""The three things that wait for a reply: an asyncio future, a thread-safe future, a blocked thread.

A waiter holds its handle until its call ends, and no longer: that is what keeps the actor of a
temporary handle alive, and what lets it go although someone keeps the finished call.
"""

import asyncio
import concurrent.futures
import contextlib
import select
import threading
from collections.abc import AsyncIterator, Callable, Generator, Sequence
from typing import Any, NoReturn, Protocol

from asyncluster._caller import deadlock
from asyncluster._runtime import io_thread
from asyncluster._runtime.tasks import logger, wake
from asyncluster._serialization import failures, values
from asyncluster._wire import calls
from asyncluster._wire.connection import Connection
from asyncluster._wire.messages import ActorRef
from asyncluster.errors import ActorDiedError

ASYNC, BLOCKING, FUTURES = "async", "blocking", "futures"  # the faces of a handle

# Outcomes that arise here rather than in the job. The payload is the exception.
FAILED = -1
ABANDONED = -2  # this process ended the actor or disconnected, so it is no news worth logging

IS_METHOD = object()  # the result of reading an attribute that is a method
EXHAUSTED = object()  # the result of asking a generator that has ended


class Origin(Protocol):
    """Where a call went: to one actor, or to a group's."""

    refs: Sequence[ActorRef]

    def handle(self, face: str) -> Any: ...
    def cancel(self, waiter: "Waiter") -> None: ...


class Waiter(Protocol):
    _call_id: int
    _size: int

    @property
    def _home(self) -> object:
        """The loop or blocked thread that had best read the reply; None if there is none."""

    def _deliver(self, outcome: int, payload: Any, buffers: Sequence[Any], reader: object) -> None:
        """End the call. ``reader`` is the loop or thread that this runs on, if known."""


def decode(
    origin: Origin, face: str, outcome: int, payload: Any, buffers: Sequence[Any], *, awaited: bool
) -> tuple[Any, Any]:
    """Return ``(result, None)`` or ``(None, exception)``."""
    if outcome == calls.PLAIN:
        return payload, None
    if outcome == calls.METHOD:
        return IS_METHOD, None
    if outcome == calls.REFUSED:
        return None, died(origin.refs[0], payload or "is being stopped, and did not run the call")
    if outcome == calls.STREAM:
        return origin.handle(face)._asyncluster_stream(*payload), None
    if outcome == calls.EXHAUSTED:
        return EXHAUSTED, None
    try:
        if outcome == calls.PICKLED:
            return values.loads(payload, buffers), None
        if outcome == calls.RAISED:
            return None, failures.decode_failure(payload, buffers, awaited=awaited)
    except Exception as error:
        return None, error
    return None, payload


def describe(ref: ActorRef) -> str:
    return f"actor {ref.class_name} ({ref.job_id[:8]})"


def died(ref: ActorRef, cause: str) -> ActorDiedError:
    return ActorDiedError(f"{describe(ref)} {cause}", job_id=ref.job_id)


class Call(asyncio.Future[Any]):
    """A call that has been sent. Await it, or use it wherever a coroutine or a future will do.

    Cancelling it keeps a queued call from starting, and cancels a running ``async def`` method. A
    running plain method finishes, and its result is dropped. Merely dropping it cancels nothing.
    """

    __slots__ = ("_call_id", "_handle", "_home", "_origin", "_size")

    _call_id: int
    _size: int
    _home: asyncio.AbstractEventLoop
    _origin: Origin
    _handle: object

    @property
    def actor(self) -> Any:
        """The handle that the call was made on."""
        return self._origin.handle(ASYNC)

    def __aiter__(self) -> AsyncIterator[Any]:
        """Read the generator that the method returns."""
        return _Items(self)

    def cancel(self, msg: Any = None) -> bool:
        if not super().cancel(msg):
            return False
        self._origin.cancel(self)
        self._handle = None
        return True

    def _deliver(self, outcome: int, payload: Any, buffers: Sequence[Any], reader: object) -> None:
        if reader is not self._home:
            with contextlib.suppress(RuntimeError):  # its loop is closed
                self._home.call_soon_threadsafe(self._deliver, outcome, payload, buffers, self._home)
            if outcome != calls.STREAM:
                self._handle = None
            return
        _handle, self._handle = self._handle, None  # until a stream has taken it over
        if self.done():
            return
        if outcome == calls.PLAIN:
            self.set_result(payload)
            return
        result, error = decode(self._origin, ASYNC, outcome, payload, buffers, awaited=True)
        if error is None:
            self.set_result(result)
        else:
            self.set_exception(error)
            if outcome == ABANDONED:
                self.exception()

    # These three make it a coroutine too, which is what create_task and TaskGroup insist on.

    def send(self, value: None) -> "Call":
        if self.done():
            raise StopIteration(self.result())
        self._asyncio_future_blocking = True
        return self

    def throw(self, error: Any, *legacy: object) -> NoReturn:
        self.cancel()
        raise error

    def close(self) -> None:
        pass


class CallFromActor(Call):
    """A `Call` made inside an actor, where waiting for it may be a deadlock."""

    __slots__ = ()

    def add_done_callback(self, callback: Callable[[Any], object], /, **options: Any) -> None:
        super().add_done_callback(callback, **options)  # every way of waiting comes through here
        if not self.done() and _wakes_a_task(callback):
            for ref in self._origin.refs:
                deadlock.check_awaiting(ref.job_id, self, self._give_up)

    def _give_up(self, error: Exception) -> None:
        self._origin.cancel(self)
        self._deliver(FAILED, error, (), self._home)


def _wakes_a_task(callback: Any) -> bool:
    """Whether it is from ``await``, ``gather``, ``wait`` or their like, rather than the user's own."""
    module = getattr(getattr(callback, "func", callback), "__module__", None) or ""
    is_wakeup = isinstance(getattr(callback, "__self__", None), asyncio.Task)
    return is_wakeup or module in ("asyncio.tasks", "asyncluster.actor")


class CallFuture(concurrent.futures.Future[Any]):
    """A call that belongs to no loop: any thread may wait for it, and any loop may await it.

    `sync.remote_class(wait=False)` gives these, and so does an async handle where no loop is running.
    """

    _call_id = -1
    _size = 0
    _home = None
    _unseen_error: BaseException | None = None
    _done_callbacks: list[Callable[[Any], object]]

    def __init__(self, origin: Origin, face: str, handle: object) -> None:
        super().__init__()
        self._origin, self._face, self._handle = origin, face, handle
        self._steps: Generator[Any, None, Any] | None = None

    def _log_if_unseen(self) -> None:
        error, self._unseen_error = self._unseen_error, None
        if error is not None:
            logger.error(
                "nobody waited for this failure of %s",
                ", ".join(map(describe, self._origin.refs[:3])),
                exc_info=error,
            )

    __del__ = _log_if_unseen

    @property
    def actor(self) -> Any:
        """The handle that the call was made on."""
        return self._origin.handle(self._face)

    def cancel(self) -> bool:
        self._origin.cancel(self)
        self._handle = None
        if not super().cancel():
            return False
        with self._condition:
            if self._state == "CANCELLED":
                self.set_running_or_notify_cancel()  # wakes concurrent.futures.wait
        return True

    def exception(self, timeout: float | None = None) -> BaseException | None:
        if not self.done():
            if timeout is None or (timeout > 0 and io_thread.is_current()):
                io_thread.check_may_block()
            if timeout is None:
                for ref in self._origin.refs:
                    deadlock.check_blocking(ref.job_id)
                io_thread.wait_for(self)
        error = super().exception(timeout)
        self._unseen_error = None
        return error

    def result(self, timeout: float | None = None) -> Any:
        try:
            self.exception(timeout)
            return super().result()
        finally:
            del self  # or a failure's traceback would hold the future that holds the failure

    def _deliver(self, outcome: int, payload: Any, buffers: Sequence[Any], reader: object) -> None:
        result, error = decode(
            self._origin, self._face, outcome, payload, buffers, awaited=self._face == ASYNC
        )
        self._handle = None
        with contextlib.suppress(concurrent.futures.InvalidStateError):  # cancelled meanwhile
            if error is None:
                self.set_result(result)
            elif not self.done():
                self._unseen_error = None if outcome == ABANDONED else error
                self.set_exception(error)

    def remove_done_callback(self, callback: Callable[[Any], object]) -> None:
        with self._condition:
            if not self.done():  # else they are being called, outside the lock
                self._done_callbacks[:] = [each for each in self._done_callbacks if each != callback]

    def signal(self) -> asyncio.Future[None]:
        """Return a future of the running loop that ends when this does. Cancelling it changes nothing."""
        loop = asyncio.get_running_loop()
        signal: asyncio.Future[None] = loop.create_future()

        def ring(_: object) -> None:
            with contextlib.suppress(RuntimeError):  # the loop is closed
                loop.call_soon_threadsafe(wake, signal)

        self.add_done_callback(ring)
        return signal

    def __aiter__(self) -> AsyncIterator[Any]:
        return _Items(self)

    def __await__(self) -> Generator[Any, None, Any]:
        if not self.done():
            signal = self.signal()
            for ref in self._origin.refs:
                if not signal.done():
                    deadlock.check_awaiting(ref.job_id, signal, signal.set_exception)
            try:
                yield from signal
            except (asyncio.CancelledError, RuntimeError):
                self.cancel()
                raise
        if self.cancelled():
            raise asyncio.CancelledError
        return self.result()

    def send(self, value: None) -> Any:
        self._steps = self._steps or self.__await__()
        return self._steps.send(value)

    def throw(self, error: Any, *legacy: object) -> NoReturn:
        self.cancel()
        raise error

    def close(self) -> None:
        pass


def new_call(origin: Origin, face: str, handle: object) -> Call | CallFuture:
    """Return a future that suits the face and the thread."""
    loop = asyncio._get_running_loop()
    if loop is None or face is not ASYNC:
        return CallFuture(origin, face, handle)
    call = Call(loop=loop) if deadlock.hosted is None else CallFromActor(loop=loop)
    call._home, call._origin, call._handle, call._call_id = loop, origin, handle, -1
    return call


class _Items:
    """One ``async for`` over a call. Dropping it closes the stream, even if somebody keeps the call."""

    def __init__(self, call: Call | CallFuture) -> None:
        self._call = call
        self._stream: Any = None

    def __aiter__(self) -> "_Items":
        return self

    async def __anext__(self) -> Any:
        if self._stream is None:
            result = await self._call
            if not hasattr(result, "_leave_quietly"):
                raise TypeError(
                    f"the method returned a {type(result).__name__}, and is no generator; "
                    "await the call, and loop over its result"
                )
            self._stream = result
        return await anext(self._stream)

    async def aclose(self) -> None:
        await (await self._call).aclose()

    def __del__(self) -> None:
        if self._stream is not None:
            self._stream.__del__()


class BlockedThread:
    """A blocking call. Its thread reads the reply itself if it can, and decodes it in any case."""

    __slots__ = ("_call_id", "_size", "arrived", "reading", "reply", "thread")

    def __init__(self) -> None:
        self._call_id, self._size = -1, 0
        self.reply: tuple[int, Any, Sequence[Any]] | None = None
        self.reading: tuple[Connection, select.poll] | None = None
        self.thread = threading.get_ident()
        self.arrived = threading.Lock()
        self.arrived.acquire()

    @property
    def _home(self) -> object:
        return self

    def _deliver(self, outcome: int, payload: Any, buffers: Sequence[Any], reader: object) -> None:
        self.reply = outcome, payload, buffers
        self.arrived.release()
