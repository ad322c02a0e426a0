"""`ActorPool`: a fixed set of actors, each of which has one piece of work at a time."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from asyncluster.compat.ray._importing import not_covered_in
from asyncluster.compat.ray._refs import get
from asyncluster.compat.ray._waiting import wait

__all__ = ["ActorPool"]

Start = Callable[[Any, Any], Any]  # takes an actor and a value, and returns a ref or several


class ActorPool:
    def __init__(self, actors: Iterable[Any]) -> None:
        self._idle_actors = list(actors)
        self._waiting: deque[tuple[Start, Any]] = deque()
        self._running: dict[Any, tuple[Any, Any]] = {}  # by its first ref, oldest first: all, and the actor

    def map(self, fn: Start, values: Iterable[Any]) -> Iterator[Any]:
        return self._map(fn, values, self.get_next)

    def map_unordered(self, fn: Start, values: Iterable[Any]) -> Iterator[Any]:
        return self._map(fn, values, self.get_next_unordered)

    def submit(self, fn: Start, value: Any) -> None:
        if not self._idle_actors:
            self._waiting.append((fn, value))
            return
        refs = fn(self._idle_actors[-1], value)
        self._running[refs[0] if isinstance(refs, list) else refs] = refs, self._idle_actors.pop()

    def has_next(self) -> bool:
        return bool(self._running)

    def has_free(self) -> bool:
        return bool(self._idle_actors) and not self._waiting

    def get_next(self, timeout: float | None = None, ignore_if_timedout: bool = False) -> Any:
        """Return the oldest result. With ``ignore_if_timedout``, one that is late is given up."""
        oldest = next(iter(self._running), None)
        if oldest is None:
            raise StopIteration("no more results")
        if timeout is not None and not wait([oldest], timeout=timeout)[0]:
            if ignore_if_timedout:
                self._finish(oldest)
            raise TimeoutError(f"no result within {timeout:g} s")
        return get(self._finish(oldest))

    def get_next_unordered(self, timeout: float | None = None, ignore_if_timedout: bool = False) -> Any:
        if not self._running:
            raise StopIteration("no more results")
        ready, _ = wait(list(self._running), timeout=timeout)
        if not ready:
            if ignore_if_timedout:
                self._finish(next(iter(self._running)))
            raise TimeoutError(f"no result within {timeout:g} s")
        return get(self._finish(ready[0]))

    def pop_idle(self) -> Any:
        return self._idle_actors.pop() if self.has_free() else None

    def push(self, actor: Any) -> None:
        if actor in self._idle_actors or any(actor == each for _, each in self._running.values()):
            raise ValueError("that actor is in the pool already")
        self._free(actor)

    def _map(self, fn: Start, values: Iterable[Any], take: Callable[[], Any]) -> Iterator[Any]:
        """Results from before are dropped."""
        while self._running:
            self._finish(next(iter(self._running)))
        for value in values:
            self.submit(fn, value)

        def results() -> Iterator[Any]:
            while self._running:
                yield take()

        return results()

    def _finish(self, key: Any) -> Any:
        refs, actor = self._running.pop(key)
        self._free(actor)
        return refs

    def _free(self, actor: Any) -> None:
        self._idle_actors.append(actor)
        if self._waiting:
            self.submit(*self._waiting.popleft())


__getattr__ = not_covered_in(__name__)
