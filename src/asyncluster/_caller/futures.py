"""The future of a call that belongs to no loop.

It is a `concurrent.futures.Future` that shares none of that one's workings, for two reasons. Those hold
a lock in Python code, where Ctrl-C can leave it held. And they run callbacks on the thread that has read
the reply. Here the first outcome to be appended to a list wins, the thread that wants the result
decodes it, and callbacks have a thread of their own.
"""

import asyncio
import concurrent.futures
import contextlib
import functools
import operator
import queue
import threading
import time
from collections.abc import AsyncIterator, Callable, Generator, Sequence
from dataclasses import dataclass
from typing import Any, NoReturn

from asyncluster._caller import deadlock
from asyncluster._caller.outcomes import ABANDONED, CANCELLED, FAILED, FAILURES, Outcome, decode
from asyncluster._caller.waiters import ASYNC, Call, CallFromActor, Items, Origin
from asyncluster._runtime import callbacks, io_thread, lock
from asyncluster._runtime.interrupts import deferred
from asyncluster._runtime.tasks import logger
from asyncluster._runtime.type_variables import T
from asyncluster._wire.calls import PLAIN

_DECODED = (PLAIN, FAILED, ABANDONED, CANCELLED)


def new_call(origin: Origin, face: str, handle: object) -> "Call | CallFuture":
    """Return a future that suits the face and the thread."""
    loop = asyncio._get_running_loop()
    if loop is None or face is not ASYNC or lock.is_held():
        return CallFuture(origin, face, handle)
    call = Call(loop=loop) if deadlock.hosted is None else CallFromActor(loop=loop)
    call._home, call._origin, call._handle, call._call_id = loop, origin, handle, -1
    return call


class Unseen:
    """Logs a failure when it is dropped, unless somebody has looked at it by then."""

    def __init__(self, what: str, outcome: Outcome) -> None:
        self._what = what
        self.outcome: Outcome | None = outcome

    def log(self) -> None:
        outcome, self.outcome = self.outcome, None
        if outcome and (lock.is_held() or io_thread.is_current()):
            callbacks.users.run(Unseen(self._what, outcome).log)
        elif outcome:
            logger.error("%s", self._what, exc_info=decode(*outcome, awaited=False)[1])

    __del__ = log


class CallFuture(concurrent.futures.Future[T]):
    """A call that belongs to no loop: any thread may wait for it, and any loop may await it.

    `sync.remote_class(wait=False)` gives these, and so does an async handle where no loop is running.
    """

    _call_id = -1
    _size = 0
    _home = None
    _awaiting: Generator[Any, None, Any] | None = None
    _is_seen = False  # a failure that is not is logged in the end
    _unseen: Unseen | None = None
    _needs: Sequence[Any] = ()  # the refs that it is held back for

    def __init__(self, origin: Origin, face: str, handle: object) -> None:
        self._origin, self._face, self._handle = origin, face, handle
        self._outcomes: list[Outcome] = []
        self._watchers: list[Callable[[Any], object]] = []
        self._callbacks: list[Callable[[Any], object]] = []

    def __repr__(self) -> str:
        state = "cancelled" if self.cancelled() else "finished" if self.done() else "pending"
        return f"<{state} call to {self._target()}>"

    def __reduce__(self) -> NoReturn:
        raise TypeError("a call stays in the process that made it")

    def _target(self) -> str:
        return ", ".join(map(str, self._origin.refs[:3]))

    @property
    def actor(self) -> Any:
        """The handle that the call was made on."""
        return self._origin.handle(self._face)

    # Ending

    def _settle(self, kind: int, payload: Any, buffers: Sequence[Any], reader: object) -> None:
        outcome = kind, payload, buffers
        self._handle = None
        if self._needs:
            self._needs = ()
        if self._outcomes:
            return
        if kind in FAILURES and kind != ABANDONED:  # before anybody can look
            self._unseen = Unseen(f"nobody waited for this failure of {self._target()}", outcome)
        self._outcomes.append(outcome)
        if self._is_seen or self._outcomes[0] is not outcome:
            self._mark_seen()
        self._tell_watchers()
        if self._callbacks:
            self._take_callbacks(callbacks.users.run)

    def cancel(self) -> bool:
        if not self._outcomes:
            deferred(self._cancel)
            if self.cancelled():
                self._take_callbacks(operator.call)
        return self.cancelled()

    def _cancel(self) -> None:
        self._outcomes.append((CANCELLED, None, ()))
        if self.cancelled():
            self._needs = ()
            self._origin.cancel(self)
            self._tell_watchers()

    def set_result(self, result: Any) -> None:
        self._set(PLAIN, result)

    def set_exception(self, exception: BaseException | None) -> None:
        self._set(ABANDONED, exception)

    def _set(self, kind: int, payload: object) -> None:
        if self._outcomes:
            raise concurrent.futures.InvalidStateError(repr(self))
        deferred(self._settle, kind, payload, (), None)

    def set_running_or_notify_cancel(self) -> bool:
        return not self.cancelled()

    def done(self) -> bool:
        return bool(self._outcomes)

    def cancelled(self) -> bool:
        return bool(self._outcomes) and self._outcomes[0][0] == CANCELLED

    def running(self) -> bool:
        return False

    def _mark_seen(self) -> None:
        self._is_seen = True
        if self._unseen:
            self._unseen.outcome = None

    # Waiting

    def _watch(self, watcher: Callable[[Any], object]) -> None:
        """Have a function of ours called at the end: at least once, on any thread, perhaps under the lock."""
        self._watch_quietly(watcher)
        if not self._outcomes:
            self._origin.heed()

    def _watch_quietly(self, watcher: Callable[[Any], object]) -> None:
        self._watchers.append(watcher)
        if self._outcomes:
            watcher(self)

    def _unwatch(self, watcher: Callable[[Any], object]) -> None:
        with contextlib.suppress(ValueError):
            self._watchers.remove(watcher)

    def _tell_watchers(self) -> None:
        watchers, self._watchers = self._watchers, []
        for watcher in watchers[:]:
            watcher(self)

    def _wait(self, timeout: float | None = None) -> None:
        if self._call_id >= 0 and (timeout is None or timeout > 0):
            began = time.monotonic()
            self._origin.read_for(self, timeout)
            if self._outcomes:
                return
            timeout = timeout and timeout - (time.monotonic() - began)
        ended: queue.SimpleQueue[object] = queue.SimpleQueue()
        try:
            self._watch(ended.put)
            ended.get(timeout=timeout if timeout is None else max(timeout, 0))
        except queue.Empty:
            raise TimeoutError from None
        finally:
            self._unwatch(ended.put)

    def _decode(self) -> Outcome:
        """Return the outcome as a value or an exception, which is rebuilt once however many threads ask."""
        if self._outcomes[0][0] not in _DECODED:
            turn = vars(self).setdefault("_turn_to_decode", threading.RLock())
            try:
                turn.acquire()
                if (outcome := self._outcomes[0])[0] not in _DECODED:
                    result, error = decode(*outcome, awaited=self._face == ASYNC)
                    self._outcomes[0] = (PLAIN, result, ()) if error is None else (FAILED, error, ())
            finally:
                try:  # noqa: SIM105, for the reason in `lock`
                    turn.release()
                except RuntimeError:
                    pass
        return self._outcomes[0]

    def exception(self, timeout: float | None = None) -> BaseException | None:
        if not self._outcomes:
            if timeout is None or (timeout > 0 and (io_thread.is_current() or lock.is_held())):
                io_thread.check_may_block()
            if timeout is None:
                for ref in self._origin.refs:
                    deadlock.check_blocking(ref.job_id)
                if self._needs:
                    deadlock.check_needs(self._needs)
            self._wait(timeout)
        kind, payload, _ = self._decode()
        self._mark_seen()
        if kind == CANCELLED:
            raise concurrent.futures.CancelledError
        return None if kind == PLAIN else payload

    def result(self, timeout: float | None = None) -> T:
        try:
            if self.exception(timeout) is not None:
                raise self._outcomes[0][1]
            return self._outcomes[0][1]  # type: ignore[no-any-return]
        finally:
            del self  # or a failure's traceback would hold the future that holds the failure

    # The user's callbacks

    def add_done_callback(self, fn: Callable[[Any], object]) -> None:
        if self._outcomes:
            self._call_back(fn)
            return
        self._callbacks.append(fn)
        if self._outcomes:
            self._take_callbacks(callbacks.users.run)
        else:
            self._origin.heed()

    def remove_done_callback(self, callback: Callable[[Any], object]) -> None:
        with contextlib.suppress(ValueError):
            while not self._outcomes:
                self._callbacks.remove(callback)

    def _take_callbacks(self, run: Callable[[Callable[[], None]], object]) -> None:
        with contextlib.suppress(IndexError):  # each is taken by one thread alone
            while True:
                run(functools.partial(self._call_back, self._callbacks.pop(0)))

    def _call_back(self, callback: Callable[[Any], object]) -> None:
        try:
            callback(self)
        except Exception:
            logger.exception("a future's callback failed")

    # `concurrent.futures.wait` and `as_completed` lock, read the state, add a waiter, and unlock.

    @property
    def _waiters(self) -> "_Waiters":  # type: ignore[override]
        return _Waiters(self, vars(self).setdefault("_states", {}), vars(self).setdefault("_wakers", {}))

    @property
    def _condition(self) -> "_Waiters":  # type: ignore[override]
        return self._waiters

    @property
    def _state(self) -> str:  # type: ignore[override]
        return self._waiters.states[threading.get_ident()]

    # Awaiting

    def signal(self) -> asyncio.Future[None]:
        """Return a future of the running loop that ends when this does. Cancelling it changes nothing."""
        io_thread.check_not_nested()
        signal: asyncio.Future[None] = asyncio.get_running_loop().create_future()
        self._watch(functools.partial(io_thread.wake_from_any_thread, signal))
        return signal

    def __aiter__(self) -> AsyncIterator[Any]:
        return Items(self)

    def __await__(self) -> Generator[Any, None, T]:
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
        self._awaiting = self._awaiting or self.__await__()
        return self._awaiting.send(value)

    def throw(self, error: Any, *legacy: object) -> NoReturn:
        self.cancel()
        raise error

    def close(self) -> None:
        pass


@dataclass(slots=True)
class _Waiters:
    """Stands in for a future's lock and for its list of waiters, where the standard library looks for them.

    In place of locking, it notes the state, which that thread then goes on seeing. A waiter that is added
    to a future which it saw pending is told of the end, even if that has come meanwhile.
    """

    future: CallFuture
    states: dict[int, str]  # by thread
    wakers: dict[object, Callable[[object], None]]  # by waiter

    def acquire(self, *_: object) -> None:
        state = "CANCELLED_AND_NOTIFIED" if self.future.cancelled() else "FINISHED"
        self.states[threading.get_ident()] = state if self.future.done() else "PENDING"

    def release(self, *_: object) -> None:
        pass

    __enter__, __exit__ = acquire, release

    def append(self, waiter: Any) -> None:
        if self.states[threading.get_ident()] == "PENDING":
            self.wakers[waiter] = waker = functools.partial(_wake, self.wakers, waiter)
            self.future._watch(waker)

    def remove(self, waiter: Any) -> None:
        if waker := self.wakers.pop(waiter, None):
            self.future._unwatch(waker)


def _wake(wakers: dict[object, Any], waiter: Any, future: Any) -> None:
    def tell() -> None:
        kind = future._decode()[0] if getattr(waiter, "stop_on_exception", False) else PLAIN
        if future.cancelled():
            waiter.add_cancelled(future)
        else:
            (waiter.add_result if kind == PLAIN else waiter.add_exception)(future)

    if wakers.pop(waiter, None):
        callbacks.wakers.run(tell)  # a waiter has locks, which Ctrl-C can leave held
