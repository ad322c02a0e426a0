"""The ``map`` of a group or a function: a long run of calls, whose items are read as there is room."""

import asyncio
import contextlib
import operator
import queue
from collections import deque
from collections.abc import AsyncIterator, Callable, Generator, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Generic

from asyncluster._caller import deadlock, handles
from asyncluster._caller.argument_keys import identify
from asyncluster._caller.dealers import Dealer, FunctionDealer, GroupDealer, Item
from asyncluster._caller.handles import Handle
from asyncluster._caller.journal import MISSING, Journal, check_name
from asyncluster._caller.streams import discard
from asyncluster._caller.waiters import ASYNC
from asyncluster._runtime import io_thread
from asyncluster._runtime.tasks import wake
from asyncluster._runtime.type_variables import T_co
from asyncluster._wire import calls
from asyncluster.errors import ActorDiedError

_CHECK_SECONDS = 0.1  # for processes that have come, and actors that are slow or away

_WAIT = object()


def plan(name: str, iterables: Sequence[Any], options: Mapping[str, Any], **target: Any) -> "Results":
    """Check what ``map`` was given. The ``target`` is the fields of `Results` that say who is to run it."""
    if unknown := options.keys() - {"ordered", "return_exceptions", "progress", "resume"}:
        raise TypeError(
            f"map has no option {min(unknown)!r}; it has ordered, in_flight, return_exceptions, progress, "
            "timeout and resume, and a fixed argument goes in as itertools.repeat(value)"
        )
    if not iterables or not all(
        isinstance(each, Iterable) or hasattr(type(each), "__getitem__") for each in iterables
    ):
        raise TypeError(f"map takes an iterable for each argument of {name}, as in map(range(100))")
    return Results(
        _name=name,
        _iterables=iterables,
        _ordered=options.get("ordered", True),
        _return_exceptions=options.get("return_exceptions", False),
        _progress=options.get("progress", False),
        _resume=check_name(options.get("resume")),
        **target,
    )


@dataclass(kw_only=True)
class Results(Generic[T_co]):
    """What ``map`` returns: ``async for`` it or await it for a list, or ``for`` it with blocking handles.

    Nothing is sent until then. Leaving the loop cancels the calls that are in flight.
    """

    _name: str
    _iterables: Sequence[Iterable[Any]]
    _ordered: bool
    _return_exceptions: bool
    _progress: bool | str
    _resume: str | None = None
    _function: Any = None
    _members: Sequence[Handle] = ()
    _in_flight: int = 2
    _extras: calls.Extras = None
    _begun: bool = False

    def __repr__(self) -> str:
        return f"<map of {self._name}: await it, or loop over it>"

    def __await__(self) -> Generator[Any, None, list[T_co]]:
        async def collect() -> list[Any]:
            return [result async for result in _AsyncResults(self._begin(bounded=False))]

        return collect().__await__()

    def __aiter__(self) -> AsyncIterator[T_co]:
        return _AsyncResults(self._begin(bounded=True))

    def __iter__(self) -> Iterator[T_co]:
        if (self._function._face if self._function else self._members[0]._asyncluster_face) is ASYNC:
            what = "this function is" if self._function else "this group's handles are"
            raise TypeError(f"{what} async; use `async for`, or await the map for a list")
        io_thread.check_may_block()
        for member in self._members:
            deadlock.check_blocking(handles.link_of(member).ref.job_id)
        return _blocking_results(self._begin(bounded=True))

    def _subject(self) -> object:
        """Return what a later run must map too, to be given this one's results."""
        if self._function:
            return identify(self._function.__asyncluster_original__)
        return sorted({handles.link_of(member).ref.class_name for member in self._members}), self._name

    def _begin(self, *, bounded: bool) -> "_Run":
        if self._begun:
            raise RuntimeError("a map can be read only once; keep its results, or call map again")
        self._begun = True
        if self._function:
            return _Run(self, FunctionDealer(self._function), bounded=bounded)
        return _Run(
            self, GroupDealer(self._members, self._name, self._in_flight, self._extras), bounded=bounded
        )


class _Run:
    """Deals items and takes results, on the reader's thread and only while it is asking."""

    def __init__(self, plan: Results, dealer: Dealer, *, bounded: bool) -> None:
        self.ended: deque[Any] = deque()  # calls, and the journal's steps, in the order in which they ended
        self._plan, self._dealer, self._is_bounded = plan, dealer, bounded
        self._journal = None if plan._resume is None else Journal(plan._resume, plan._subject())
        self._fresh = enumerate(zip(*plan._iterables, strict=False))
        self._moved: deque[Item] = deque()
        self._running: dict[Any, Item] = {}
        self._ready: dict[int, Any] = {}
        self._read = self._given = 0
        self._is_drained = False
        self._advance: Callable[[int], object] = bool

    def steps(self, on_end: Callable[[Any], object]) -> Generator[Any, None, None]:
        """Yield results, and `_WAIT` when there is nothing to do until ``ended`` has grown."""
        ordered, ready, journal = self._plan._ordered, self._ready, self._journal
        try:
            if journal:
                journal.load(on_end)
                while not self.ended:
                    yield _WAIT
                journal.take(self.ended.popleft())
            with _progress_bar(self._plan) as self._advance:
                while True:
                    self._deal(on_end)
                    if (self._given in ready) if ordered else ready:
                        self._given += 1
                        yield ready.pop(self._given - 1 if ordered else next(iter(ready)))
                    elif self.ended:
                        self._take(self.ended.popleft())
                    elif self._is_drained and self._given == self._read:
                        return
                    elif self._dealer.last_death and not (journal and journal.is_behind):
                        self._end_without_actors(self._dealer.last_death)
                    else:
                        if journal:
                            journal.save(on_end)
                        yield _WAIT
                        self._moved += [self._running.pop(call) for call in self._dealer.review()]
        finally:
            self._leave()

    def _deal(self, on_end: Callable[[Any], object]) -> None:
        while (self._moved or not self._is_drained) and self._dealer.has_room():
            if (item := self._moved.popleft() if self._moved else self._next_item()) is None:
                return
            call = self._dealer.send(item)
            self._running[call] = item
            call._watch(on_end)

    def _next_item(self) -> Item | None:
        """Return the next that has no result from an earlier run."""
        while not (self._is_bounded and self._read - self._given >= self._dealer.lead):
            if (entry := next(self._fresh, None)) is None:
                self._is_drained = True
                break
            self._read += 1
            item = Item(*entry)
            if not self._journal or (result := self._journal.look_up(item)) is MISSING:
                return item
            self._ready[item.index] = result
            self._advance(1)
        return None

    def _take(self, call: Any) -> None:
        if (item := self._running.pop(call, None)) is None:
            if self._journal:  # a result is given only once it has been kept
                self._ready.update(self._journal.take(call))
            return
        error = call.exception()
        if self._dealer.must_move(call, item, error):
            self._moved.append(item)
            return
        if error is not None and not self._plan._return_exceptions:
            raise error
        if error is None and self._journal:
            self._journal.add(item, call.result())
        else:
            self._ready[item.index] = call.result() if error is None else error
        self._advance(1)

    def _end_without_actors(self, death: BaseException) -> None:
        if not self._moved and self._next_item() is None:
            return  # that was the last item, and it has its result
        raise ActorDiedError(
            f"no actor of the group is left; the last: {death}", job_id=getattr(death, "job_id", "")
        )

    def _leave(self) -> None:
        running, self._running = self._running, {}
        for call in reversed(running):  # or each that is cancelled would make room for the next
            discard(call)
        if journal := self._journal:
            for call, item in running.items():
                if call.done() and not call.cancelled() and call.exception() is None:
                    journal.add(item, call.result())
            journal.save_last()


class _AsyncResults:
    """Not an async generator: dropping this cancels the calls at once, and not in a later task."""

    def __init__(self, run: _Run) -> None:
        self._loop = loop = asyncio.get_running_loop()
        waiting: list[asyncio.Future[None]] = []

        def on_end(call: Any) -> None:
            if asyncio._get_running_loop() is not loop:
                with contextlib.suppress(RuntimeError):  # the loop is closed
                    loop.call_soon_threadsafe(on_end, call)
                return
            run.ended.append(call)
            while waiting:
                wake(waiting.pop())

        self._waiting = waiting
        self._timer: list[asyncio.TimerHandle] = []  # while it is set
        self._steps = run.steps(on_end)

    def __aiter__(self) -> "_AsyncResults":
        return self

    async def __anext__(self) -> Any:
        try:
            for step in self._steps:
                if step is not _WAIT:
                    return step
                self._waiting[:] = [changed := self._loop.create_future()]
                if not self._timer:
                    self._timer.append(
                        self._loop.call_later(_CHECK_SECONDS, _ring, self._timer, self._waiting)
                    )
                await changed
        except BaseException:
            self._steps.close()
            raise
        raise StopAsyncIteration

    async def aclose(self) -> None:
        self._steps.close()


def _ring(timer: list[asyncio.TimerHandle], waiting: list[asyncio.Future[None]]) -> None:
    timer.clear()
    while waiting:
        wake(waiting.pop())


def _blocking_results(run: _Run) -> Iterator[Any]:
    ended: queue.SimpleQueue[Any] = queue.SimpleQueue()
    with contextlib.closing(run.steps(ended.put)) as steps:
        for step in steps:
            if step is not _WAIT:
                yield step
                continue
            with contextlib.suppress(queue.Empty):
                run.ended.append(ended.get(timeout=_CHECK_SECONDS))
                while not ended.empty():
                    run.ended.append(ended.get())


@contextlib.contextmanager
def _progress_bar(plan: Results) -> Iterator[Callable[[int], object]]:
    if not plan._progress:
        yield bool
        return
    from rich import console, progress

    total = min(filter(None, map(operator.length_hint, plan._iterables)), default=None)
    columns = (
        progress.TextColumn("{task.description}", markup=False),
        progress.BarColumn(),
        progress.MofNCompleteColumn(),
        progress.TimeRemainingColumn(elapsed_when_finished=True),
    )
    with progress.Progress(*columns, console=console.Console(stderr=True), redirect_stdout=False) as bar:
        task = bar.add_task(plan._name if plan._progress is True else str(plan._progress), total=total)
        yield lambda count: bar.advance(task, count)
