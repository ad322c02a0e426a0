"""`Group.map`: a long run of calls, dealt to whichever actors have room."""

import asyncio
import contextlib
import operator
import queue
from collections import deque
from collections.abc import AsyncIterator, Callable, Generator, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from asyncluster._caller import deadlock, handles
from asyncluster._caller.handles import Handle
from asyncluster._caller.pending import MAX_KILLS, MAX_UNEXPLAINED_DEATHS
from asyncluster._caller.streams import discard
from asyncluster._caller.waiters import ASYNC
from asyncluster._runtime import io_thread
from asyncluster._runtime.tasks import wake
from asyncluster._serialization import values
from asyncluster._wire import calls
from asyncluster._wire.buffers import snapshot
from asyncluster.errors import ActorDiedError, SerializationError

MAX_LEAD = 64  # how many times the calls in flight may be waiting behind a slow one, in order
_CHECK_SECONDS = 0.25  # for actors that are taking long to restart

_WAIT = object()


@dataclass
class _Item:
    index: int
    args: tuple[Any, ...]
    encoded: values.Encoded | None = None  # kept where the item may have to move
    suspicion: float = 0.0  # of killing actors, from those that it has left; at 1 it moves no more


@dataclass(kw_only=True)
class Results:
    """What ``map`` returns: ``async for`` it or await it for a list, or ``for`` it with blocking handles.

    Nothing is sent until then. Leaving the loop cancels the calls that are in flight.
    """

    _members: Sequence[Handle]
    _name: str
    _iterables: Sequence[Iterable[Any]]
    _ordered: bool
    _in_flight: int
    _return_exceptions: bool
    _progress: bool | str
    _begun: bool = False

    def __repr__(self) -> str:
        return f"<map of {self._name}: await it, or loop over it>"

    def __await__(self) -> Generator[Any, None, list[Any]]:
        async def collect() -> list[Any]:
            return [result async for result in _AsyncResults(self._begin(bounded=False))]

        return collect().__await__()

    def __aiter__(self) -> AsyncIterator[Any]:
        return _AsyncResults(self._begin(bounded=True))

    def __iter__(self) -> Iterator[Any]:
        if self._members[0]._asyncluster_face is ASYNC:
            raise TypeError("this group's handles are async; use `async for`, or await the map for a list")
        io_thread.check_may_block()
        for member in self._members:
            deadlock.check_blocking(handles.link_of(member).ref.job_id)
        return _blocking_results(self._begin(bounded=True))

    def _begin(self, *, bounded: bool) -> "_Run":
        if self._begun:
            raise RuntimeError("a map can be read only once; keep its results, or call map again")
        self._begun = True
        return _Run(self, MAX_LEAD * self._in_flight * len(self._members) if bounded else None)


class _Run:
    """Deals items and takes results, on the reader's thread and only while it is asking."""

    def __init__(self, plan: Results, max_lead: int | None) -> None:
        self.ended: deque[Any] = deque()  # calls, in the order in which they ended
        self.may_move = all(handles.link_of(member).ref.retry_calls for member in plan._members)
        self._plan = plan
        self._max_lead = max_lead
        self._fresh = enumerate(zip(*plan._iterables, strict=False))
        self._moved: deque[_Item] = deque()
        self._room = deque(list(plan._members) * plan._in_flight)  # an entry for each further call
        self._running: dict[Any, tuple[Handle, _Item]] = {}
        self._ready: dict[int, Any] = {}
        self._read = self._given = 0
        self._is_drained = False
        self._last_death: BaseException | None = None

    def steps(self, on_end: Callable[[Any], object]) -> Generator[Any, None, None]:
        """Yield results, and `_WAIT` when there is nothing to do until ``ended`` has grown."""
        plan = self._plan
        try:
            with _progress_bar(plan) as advance:
                while True:
                    self._deal(on_end)
                    if (self._given in self._ready) if plan._ordered else self._ready:
                        result = self._ready.pop(self._given if plan._ordered else next(iter(self._ready)))
                        self._given += 1
                        yield result
                    elif self.ended:
                        advance(self._take(self.ended.popleft()))
                    elif self._is_drained and self._given == self._read:
                        return
                    elif not self._running and not self._room and self._last_death:
                        self._end_without_actors(self._last_death)
                    else:
                        yield _WAIT
                        self._move_from_absent()
        finally:
            for call in self._running:
                discard(call)
            self._running.clear()

    def _deal(self, on_end: Callable[[Any], object]) -> None:
        for _ in range(len(self._room)):
            if self.may_move and self._is_absent(self._room[0]):
                self._room.rotate(-1)
                continue
            if (item := self._moved.popleft() if self._moved else self._next_item()) is None:
                return
            member = self._room.popleft()
            call = handles.send_call(member, calls.CALL, self._plan._name, item.args, {}, item.encoded)
            self._running[call] = member, item
            call._watch(on_end)

    def _next_item(self) -> _Item | None:
        if self._is_drained or (self._max_lead and self._read - self._given >= self._max_lead):
            return None
        if (entry := next(self._fresh, None)) is None:
            self._is_drained = True
            return None
        self._read += 1
        item = _Item(*entry)
        if self.may_move:
            with contextlib.suppress(SerializationError):  # its call will say so
                payload, buffers = values.encode_arguments(item.args, {})
                item.encoded = payload, [snapshot([buffer]) for buffer in buffers]
        return item

    def _take(self, call: Any) -> bool:
        """Note the end of ``call``, and return whether that settles an item."""
        if call not in self._running:
            return False
        member, item = self._running.pop(call)
        error = call.exception()
        if error is not None and handles.link_of(member).death:
            # A dead actor answers at once, and would otherwise be dealt all that is left.
            self._room = deque(each for each in self._room if each != member)
            self._last_death = error
            item.suspicion += 1 / MAX_KILLS
            if self.may_move and item.suspicion < 1:
                self._moved.append(item)
                return False
        else:
            self._room.append(member)
        if error is not None and not self._plan._return_exceptions:
            raise error
        self._ready[item.index] = call.result() if error is None else error
        return True

    def _end_without_actors(self, death: BaseException) -> None:
        if not self._moved and self._next_item() is None:
            return  # that was the last item, and it has its result
        raise ActorDiedError(
            f"no actor of the group is left; the last: {death}", job_id=getattr(death, "job_id", "")
        )

    def _is_absent(self, member: Handle) -> bool:
        return handles.link_of(member).is_long_away

    def _move_from_absent(self) -> None:
        """Move items away from actors that are waiting for somewhere to restart."""
        if self.may_move:
            for call, (member, item) in list(self._running.items()):
                suspicion = item.suspicion + max(
                    handles.link_of(member).channel.pending.suspicion_of(call._call_id),
                    1 / MAX_UNEXPLAINED_DEATHS,
                )
                if self._is_absent(member) and suspicion < 1 and call.cancel():
                    item.suspicion = suspicion
                    del self._running[call]
                    self._moved.append(item)
                    self._room.append(member)


class _AsyncResults:
    """Not an async generator: dropping this cancels the calls at once, and not in a later task."""

    def __init__(self, run: _Run) -> None:
        self._loop = loop = asyncio.get_running_loop()
        self._may_move = run.may_move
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
        self._steps = run.steps(on_end)

    def __aiter__(self) -> "_AsyncResults":
        return self

    async def __anext__(self) -> Any:
        try:
            for step in self._steps:
                if step is not _WAIT:
                    return step
                self._waiting[:] = [changed := self._loop.create_future()]
                await (asyncio.wait([changed], timeout=_CHECK_SECONDS) if self._may_move else changed)
        except BaseException:
            self._steps.close()
            raise
        raise StopAsyncIteration

    async def aclose(self) -> None:
        self._steps.close()


def _blocking_results(run: _Run) -> Iterator[Any]:
    ended: queue.SimpleQueue[Any] = queue.SimpleQueue()
    with contextlib.closing(run.steps(ended.put)) as steps:
        for step in steps:
            if step is not _WAIT:
                yield step
                continue
            with contextlib.suppress(queue.Empty):
                run.ended.append(ended.get(timeout=_CHECK_SECONDS))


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
