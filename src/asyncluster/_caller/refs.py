"""`Ref`: an outcome that any process can wait for.

A small outcome lies in the ref itself, and travels with it. A large value is `STORED` by a worker, and the
ref has a holding of it. A ref that leaves its process before it has an outcome takes along a *promise*: a
holding of something that its maker will give to a worker in the end, for the others to fetch.
"""

import asyncio
import concurrent.futures
import contextlib
import copy
import functools
import itertools
import queue
import secrets
import time
from collections.abc import Callable, Generator, Sequence
from typing import Any, Generic, Self

from asyncluster._caller import deadlock, holdings, keeper
from asyncluster._caller import session as sessions
from asyncluster._caller.futures import Unseen
from asyncluster._caller.holdings import Holding
from asyncluster._caller.membership import inherited
from asyncluster._caller.outcomes import ABANDONED, CANCELLED, FAILED, Outcome, WithHoldings, decode
from asyncluster._caller.waiters import Origin
from asyncluster._runtime import callbacks, checks, forks, io_thread, steps
from asyncluster._runtime.interrupts import deferred
from asyncluster._runtime.lock import locked
from asyncluster._runtime.tasks import logger
from asyncluster._runtime.type_variables import T_co
from asyncluster._serialization import failures, values
from asyncluster._serialization.parcels import Parcel, ref_makers, unwrap
from asyncluster._wire.calls import PICKLED, PLAIN, RAISED, STORED
from asyncluster._wire.keeping import MAX_INLINE_BYTES, CancelMaking
from asyncluster.errors import ClusterError, ValueLostError, may_pass

_CANCELLED = "the call behind this ref was cancelled"

SAVING_SECONDS = 5.0  # for which a checkpoint waits for refs that are not done
REACHING_SECONDS = 60.0  # and for values whose workers do not answer

making: dict[int, "Ref"] = {}  # whose outcome this process is to hand on; by `id`, as copies are equal
waits: list[None] = []  # one for each thread or task that is waiting for a ref
_ids = itertools.count(secrets.randbits(127))
_forks = 0  # between the first process and this one


class Ref(Generic[T_co]):
    """A value, or the result of a call, that stays in the cluster until it is asked for.

    Await it, or call `result`, any number of times and in any process. Each gives a copy of its own. As a
    whole argument of a call it arrives as its value, and inside a container as a `Ref`.
    """

    __slots__ = (
        "__weakref__",
        "_call_id",
        "_forks",
        "_handle",
        "_held",
        "_id",
        "_is_local",
        "_is_put",
        "_is_shared",
        "_loop",
        "_needs",
        "_origin",
        "_outcome",
        "_promise",
        "_size",
        "_unseen",
        "_watchers",
    )
    _home = None

    def __init__(self, *args: object) -> None:
        raise TypeError("a Ref comes from put(value), actor.method.ref(...) or function.ref(...)")

    def _start(self, ref_id: bytes | None = None) -> Self:
        self._id = ref_id or next(_ids).to_bytes(16, "little")
        self._forks, self._call_id, self._size = _forks, -1, 0
        self._outcome: Outcome | None = None
        self._held: Sequence[Holding] = ()  # what the outcome refers to; for `STORED`, the value itself
        self._promise: Holding | None = None
        self._origin: Any = None  # of its call, while that is pending
        self._handle: object = None
        self._loop: asyncio.AbstractEventLoop | None = None  # that has to run for it to end
        self._needs: Sequence[Ref] = ()  # that its call is held back for
        self._unseen: Unseen | None = None
        self._watchers: list[Callable[[Any], object]] = []
        self._is_put = self._is_shared = False
        self._is_local = False  # a large value, which was read from a store while there was no cluster
        return self

    def __repr__(self) -> str:
        kind = self._outcome[0] if self._outcome else PLAIN if self._is_put else None
        state = {None: "pending", CANCELLED: "cancelled"}.get(kind, "failed" if kind in _FAILURES else "done")
        return f"<{state} Ref {self._id.hex()[:8]}>"

    def __eq__(self, other: object) -> bool:
        return self._id == other._id if isinstance(other, Ref) else NotImplemented

    def __hash__(self) -> int:
        return hash(self._id)

    def __copy__(self) -> Self:
        return self

    def __deepcopy__(self, memo: object) -> Self:
        return self

    @property
    def id(self) -> bytes:
        """16 bytes, which all its copies share and no other ref has."""
        return self._id

    @staticmethod
    def register(kind: type, get_ref: "Callable[[Any], Ref]") -> None:
        """Have an instance of ``kind`` that is a whole argument arrive as the value of ``get_ref(it)``."""
        ref_makers[kind] = get_ref

    # Waiting

    def done(self) -> bool:
        """Whether the value or the exception is there. Nothing is fetched."""
        self._heed()
        return self._outcome is not None or self._is_put

    @property
    def has_failed(self) -> bool:
        """Whether this process knows it to have failed or been cancelled. Nothing is read or waited for."""
        return self._outcome is not None and self._outcome[0] in (*_FAILURES, CANCELLED)

    def result(self, timeout: float | None = None) -> T_co:
        """Block, and return the value. Raises the call's exception, `ValueLostError` or `TimeoutError`."""
        if timeout is None:  # the commonest, made short
            if self._outcome is None:
                self._wait(None)
            if self._outcome and self._outcome[0] == PLAIN:
                return self._outcome[1]  # type: ignore[no-any-return]
        began, seconds = time.monotonic(), checks.seconds("timeout", timeout)
        self._wait(None if self._is_put and seconds == 0 else seconds)
        assert self._outcome
        if self._outcome[0] == CANCELLED:
            raise concurrent.futures.CancelledError(_CANCELLED)
        if self._outcome[0] != STORED:
            return self._value(self._own_outcome(), awaited=False)
        fetching = keeper.fetch(self._held[0])
        if seconds:  # with 0, only the call has to be done
            fetching = asyncio.wait_for(fetching, max(seconds - (time.monotonic() - began), 0.001))
        return self._value(io_thread.block(fetching), awaited=False)

    def exception(self, timeout: float | None = None) -> BaseException | None:
        """Block, and return what the call has raised, or None. Nothing is fetched."""
        if self._outcome is None:
            self._wait(None if self._is_put else checks.seconds("timeout", timeout))
        assert self._outcome
        if self._outcome[0] == CANCELLED:
            raise concurrent.futures.CancelledError(_CANCELLED)
        if self._outcome[0] not in _FAILURES:
            return None
        error: BaseException = decode(*self._own_outcome(), awaited=False)[1]
        return error

    def add_done_callback(self, callback: "Callable[[Ref], object]") -> None:
        """Call ``callback(ref)`` once it is done, on the thread that runs the callbacks of futures."""
        unused = [callback]

        def call() -> None:
            if unused:
                unused.pop()(self)

        self._watch(lambda _: callbacks.users.run(call))

    def __await__(self) -> Generator[Any, None, T_co]:
        """Cancelling this stops only the waiting."""
        if self._outcome is None:
            io_thread.check_not_nested()
            ended: asyncio.Future[None] = asyncio.get_running_loop().create_future()
            waits.append(None)
            try:
                self._watch(wake := functools.partial(io_thread.wake_from_any_thread, ended))
                for ref in self._origin.refs if self._origin else ():
                    deadlock.check_awaiting(ref.job_id, ended, ended.set_exception)
                yield from ended
            finally:
                waits.pop()
                self._unwatch(wake)
        assert self._outcome
        if self._outcome[0] == CANCELLED:
            raise asyncio.CancelledError(_CANCELLED)
        if self._outcome[0] != STORED:
            return self._value(self._own_outcome(), awaited=True)
        return self._value((yield from io_thread.run(keeper.fetch(self._held[0])).__await__()), awaited=True)

    def _wait(self, seconds: float | None) -> None:
        if self._outcome is not None:
            return
        io_thread.check_may_block()
        if seconds is None:
            deadlock.check_needs([self])
        deadline = None if seconds is None else time.monotonic() + seconds
        waits.append(None)
        try:
            if seconds != 0 and self._forks == _forks and (origin := self._origin):
                origin.read_for(self, seconds)
            if self._outcome is None:
                self._wait_for_reader(deadline and max(deadline - time.monotonic(), 0))
        except queue.Empty:
            raise TimeoutError(f"{self} was not done within {seconds:g} s") from None
        finally:
            waits.pop()

    def _wait_for_reader(self, seconds: float | None) -> None:
        ended: queue.SimpleQueue[object] = queue.SimpleQueue()
        try:
            self._watch(ended.put)
            ended.get(timeout=seconds)
        finally:
            self._unwatch(ended.put)

    def _own_outcome(self) -> Outcome:
        """Return the outcome with parts that its reader may keep and change."""
        assert self._outcome
        self._mark_seen()
        kind, payload, buffers = self._outcome
        if kind == CANCELLED:
            kind, payload = FAILED, concurrent.futures.CancelledError("an argument's call was cancelled")
        elif kind in (FAILED, ABANDONED):
            payload = copy.copy(payload)
            payload.__dict__.pop("_loss", None)  # which is about that call, and not its reader's
        return kind, payload, WithHoldings([bytearray(buffer) for buffer in buffers], self._held)

    def _value(self, outcome: Outcome, *, awaited: bool) -> T_co:
        result: T_co
        result, error = decode(*outcome, awaited=awaited)
        if error is None:
            return result
        try:
            raise error
        finally:
            del error, outcome  # or this frame and the exception would keep each other

    def _watch(self, watcher: Callable[[Any], object]) -> None:
        """As `CallFuture._watch`."""
        self._watchers.append(watcher)
        self._heed()
        if self._outcome is not None:
            watcher(self)

    def _watch_quietly(self, watcher: Callable[[Any], object]) -> None:
        """Under the lock, while its call is pending."""
        self._watchers.append(watcher)

    def _unwatch(self, watcher: Callable[[Any], object]) -> None:
        if self._outcome is None:
            with contextlib.suppress(ValueError):
                self._watchers.remove(watcher)

    def _heed(self) -> None:
        if self._outcome is None and self._forks != _forks and self._promise:  # its parent is making it
            self._forks, self._origin = _forks, None
            with contextlib.suppress(ClusterError):
                sessions.current()
            steps.run(self._follow, self._promise)
        elif origin := self._origin:
            origin.heed()

    def _mark_seen(self) -> None:
        if self._unseen:
            self._unseen.outcome = None

    # Ending

    def cancel(self) -> bool:
        """Cancel the call, as its future would. Returns False if it has ended already."""
        if self.done():
            return bool(self._outcome and self._outcome[0] == CANCELLED)
        steps.run(self._cancel)
        return True

    def _cancel(self) -> None:
        if self._outcome is not None:
            return
        if origin := self._origin:
            self._settle(CANCELLED, None, (), None)
            origin.cancel(self)
        elif self._promise and (tag := self._promise.awaited) and (session := sessions.active()):
            holdings.once_noted(lambda: session.send(CancelMaking(tag.value_id, tag.maker)))  # once joined

    def _settle(self, kind: int, payload: Any, buffers: Sequence[Any], reader: object) -> None:
        """Under the lock, unless nobody else has the ref yet."""
        if self._outcome is not None:
            return
        if kind == PLAIN and not self._promise:  # the commonest, made short
            self._outcome, self._origin, self._handle, self._needs = (kind, payload, ()), None, None, ()
            making.pop(id(self), None)
            if self._watchers:
                self._tell_watchers()
            return
        held: Sequence[Holding] = getattr(buffers, "held", [])
        self._held = (
            [holdings.find(*payload)] if kind == STORED and not held else held
        )  # as a checkpoint has it
        self._outcome = outcome = kind, payload, [bytes(buffer) for buffer in buffers]
        origin, promise = self._origin, self._promise
        self._origin = self._handle = self._promise = None
        self._needs = ()
        if making.pop(id(self), None):
            if promise and self._is_shared and not (kind == STORED and self._held[0] is promise):
                _hand_on(promise, outcome, self._held)
            elif kind in (RAISED, FAILED) and not self._watchers:
                source = next(iter(origin.refs), "a future") if origin else "put"
                self._unseen = Unseen(f"nobody asked for this failure of {source}", self._own_outcome())
        self._tell_watchers()

    def _tell_watchers(self) -> None:
        watchers, self._watchers = self._watchers, []
        for watcher in watchers:
            watcher(self)

    def _fill(self, value: object, base: Holding | None = None) -> None:
        """Take ``value`` as it is now."""
        if values.is_plain(value):
            steps.run(self._settle, PLAIN, value, (), None)
            return
        parcel, buffers = encoded = values.dumps(value)
        payload, held = unwrap(parcel)
        if self._is_local or values.size_of(encoded) <= MAX_INLINE_BYTES:
            steps.run(
                self._settle, PICKLED, payload, WithHoldings([bytes(each) for each in buffers], held), None
            )
        else:
            io_thread.check_not_nested()
            steps.run(self._give_to, keeper.current(), (PICKLED, parcel, buffers), base)

    def _give_to(self, own_keeper: keeper.Keeper, outcome: Outcome, base: Holding | None) -> None:
        def end(error: ClusterError | None) -> None:
            last: Outcome = (FAILED, error, ()) if error else (STORED, None, WithHoldings((), [promise]))
            self._settle(*last, None)

        making[id(self)] = self
        promise = self._promise = self._promise or holdings.promise()
        own_keeper.keep(promise, outcome, False, end, base)

    @locked
    def _kept(self) -> Holding | None:
        """Return the holding of its value, if a worker has that or is about to."""
        return self._held[0] if self._outcome and self._outcome[0] == STORED else self._promise

    # Travelling

    def __reduce__(self) -> tuple[Any, ...]:
        self._mark_seen()
        if self._outcome is None and (promise := deferred(self._share)):
            return pending_ref, (self._id, promise)
        return _done_ref, (self._id, self._outcome, self._held)

    @locked
    def _share(self) -> Holding | None:
        if self._outcome is None and id(self) in making:
            self._is_shared, self._promise = True, self._promise or holdings.promise()
            self._promise.cancel = self.cancel
            self._heed()
        return self._promise

    def _follow(self, promise: Holding) -> None:
        """Under the lock: take the outcome from whoever makes it."""
        self._promise = promise
        if promise.tag.maker:
            promise.watchers.append(self._follow)
        elif promise.loss:
            self._settle(FAILED, keeper.lost(promise.loss), (), None)
        elif promise.tag.is_outcome:
            io_thread.call_soon(lambda: keeper.fetches.spawn(self._fetch_outcome(promise)))
        else:
            self._settle(STORED, None, WithHoldings((), [promise]), None)

    async def _fetch_outcome(self, promise: Holding) -> None:
        try:
            outcome = await keeper.fetch(promise)
        except ClusterError as error:
            outcome = FAILED, error, ()
        steps.run(self._settle, *outcome, None)

    def _reduce_for_store(self, began: float) -> tuple[Any, ...]:
        """The store gets the value itself, since no holder may be left when it is read."""
        with contextlib.suppress(TimeoutError):
            self._wait(None if self._is_put else max(began + SAVING_SECONDS - time.monotonic(), 0))
        if not self.done():
            _warn_of_unfinished(began)
            return saved_failure, (self._id, keeper.lost("its call had not ended when it was saved"))
        while True:
            try:
                return saved_value, (self._id, self.result())
            except Exception as error:
                is_lost = isinstance(error, ValueLostError) and not may_pass(error)
                if is_lost or not (self._outcome and self._outcome[0] == STORED):
                    return saved_failure, (self._id, error)
                if not may_pass(error) or time.monotonic() - began > REACHING_SECONDS:
                    raise
            time.sleep(0.2)


@functools.lru_cache(maxsize=1)
def _warn_of_unfinished(began: float) -> None:
    logger.warning(
        f"asyncluster: refs whose calls had not ended after {SAVING_SECONDS:g} s are saved as lost; "
        "wait for them first, or leave them out of the state"
    )


_FAILURES = RAISED, FAILED, ABANDONED


def new(ref_id: bytes | None = None) -> Ref:
    return Ref.__new__(Ref)._start(ref_id)


def for_call(origin: Origin, handle: object) -> Ref:
    """Return a ref that is the waiter of a call."""
    ref = new()
    ref._origin, ref._handle = origin, handle
    making[id(ref)] = ref
    return ref


def for_value(
    value: object, ref_id: bytes | None = None, *, is_local: bool = False, base: Ref | None = None
) -> Ref:
    keeper.wait_for_room()
    ref = new(ref_id)
    ref._is_put, ref._is_local = True, is_local
    ref._fill(value, deferred(base._kept) if base else None)
    return ref


def once_done(refs: Sequence[Ref], callback: Callable[[], object]) -> None:
    """Call back, at least once and perhaps under the lock, when all are done."""
    unfinished = set(refs)

    def note(ref: Ref) -> None:
        unfinished.discard(ref)
        if not unfinished:
            callback()

    for ref in refs:
        ref._watch(note)


def _for_ref(ref: Ref) -> Ref:
    return for_value(ref.result()) if ref._is_local else ref


def fail(ref: Ref, error: BaseException) -> None:
    parcel, buffers = failures.encode_failure(error, "an earlier call")
    payload, held = unwrap(parcel)
    steps.run(ref._settle, RAISED, payload, WithHoldings([bytes(each) for each in buffers], held), None)


def _hand_on(promise: Holding, outcome: Outcome, held: Sequence[Holding]) -> None:
    """Under the lock: leave the outcome where the ref's other holders will find it."""

    def give() -> None:
        kind, payload, buffers = outcome
        if kind in (FAILED, ABANDONED):
            kind, (payload, buffers) = (
                RAISED,
                failures.encode_failure(payload, "the process that made the call"),
            )
        with contextlib.suppress(ClusterError):  # then the master tells them that the maker has gone
            parcel, views = Parcel(payload, held), [memoryview(each) for each in buffers]
            keeper.current().keep(promise, (kind, parcel, views), True, end)

    def end(error: ClusterError | None) -> None:
        if error:
            promise.settle(None, loss=str(error))

    if sessions.active():
        steps.postpone(give)


def _done_ref(ref_id: bytes, outcome: Outcome, held: Sequence[Holding]) -> Ref:
    ref = new(ref_id)
    ref._outcome, ref._held = outcome, held
    return ref


def pending_ref(ref_id: bytes, promise: Holding) -> Ref:
    ref = new(ref_id)
    steps.run(ref._follow, promise)
    return ref


def saved_value(ref_id: bytes, value: object) -> Ref:
    """Stored pickles name this, and `saved_failure`."""
    return for_value(value, ref_id, is_local=inherited() is None)


def saved_failure(ref_id: bytes, error: BaseException) -> Ref:
    fail(ref := new(ref_id), error)
    return ref


def as_argument(value: Any) -> Any:
    """Return a ref for a call, and anything else as it is."""
    return make(value) if (make := ref_makers.get(type(value))) else value


def _share_all() -> None:
    for ref in list(making.values()):
        with contextlib.suppress(ClusterError):
            ref._share()


@forks.in_child
def _forget_in_child() -> None:
    global _forks, _ids
    _forks, _ids = _forks + 1, itertools.count(secrets.randbits(127))
    forks.leave_alone(dict(making))
    making.clear()
    waits.clear()


forks.around(_share_all)
ref_makers[Ref] = _for_ref
