"""Functions that run in the cluster: the decorator, and an executor for code that expects one."""

import atexit
import concurrent.futures
import operator
import weakref
from collections.abc import Callable, Coroutine
from types import FunctionType
from typing import TYPE_CHECKING, Any, ParamSpec, TypeVar, Unpack, overload

from asyncluster._caller import future_refs, session
from asyncluster._caller.functions import RemoteFunction, Source, decorate, name_of
from asyncluster._caller.futures import CallFuture
from asyncluster._caller.leases import Task
from asyncluster._caller.option_types import FunctionKeywords
from asyncluster._caller.options import FunctionOptions
from asyncluster._caller.pool import Limits
from asyncluster._caller.waiters import ASYNC, FUTURES, Call
from asyncluster._runtime import callbacks, checks, forks
from asyncluster._runtime.lock import locked
from asyncluster._serialization.parcels import ref_makers

if TYPE_CHECKING:
    from asyncluster._caller import typed

P = ParamSpec("P")
R = TypeVar("R")

_MAX_REMEMBERED = 256  # functions, for each executor


@overload
def remote_function(
    function: Callable[P, Coroutine[Any, Any, R]], /, **options: Unpack[FunctionKeywords]
) -> "typed.Function[P, R, Call[R]]": ...
@overload
def remote_function(
    function: Callable[P, R], /, **options: Unpack[FunctionKeywords]
) -> "typed.Function[P, R, Call[R]]": ...
@overload
def remote_function(**options: Unpack[FunctionKeywords]) -> "typed.FunctionDecorator": ...
def remote_function(function: Callable[..., Any] | None = None, /, **options: Any) -> Any:
    """Have a function, plain or ``async def``, run in the cluster. Use it bare, or with options.

    ``f(*args)`` then returns a `Call`, ``f.ref(*args)`` a `Ref`, and ``f.map(items)`` runs it on many.
    ``f.options(...)`` changes the options for some calls. They are:

    - ``n_cpu=1``, ``n_gpu=0``, ``resources``, ``max_memory``, ``env``, ``placement_timeout=300``, ``on``,
      ``python``, ``packages``: as for `remote_class`, for each of its processes.
    - ``timeout``: the seconds for which a call may run. Past them it is a `CallTimeoutError`.
    - ``retries=0``: how often a call is run again after its process or worker is lost; -1 for always.
    - ``retry_on=()``: the types of exceptions that are worth a retry too.
    - ``max_calls``: after so many calls a process is replaced.
    - ``max_idle=0.75``: the seconds for which a process without calls is kept, unless others need its room.
    """
    return decorate(function, ASYNC, options)


class _Future(CallFuture):
    """As `concurrent.futures` has it, a call that has been handed to a process cannot be cancelled."""

    _origin: Task
    _may_interrupt = False

    def running(self) -> bool:
        return self._origin.lease is not None and not self.done()

    @locked
    def _cancel(self) -> None:
        if self._may_interrupt or not self.running():
            self._origin.pool.cancel(self._origin)
            super()._cancel()


ref_makers[_Future] = future_refs.for_future

_executors: "weakref.WeakSet[Executor]" = weakref.WeakSet()
forks.in_child(_executors.clear)


class Executor(concurrent.futures.Executor):
    """A `concurrent.futures.Executor` whose calls run in the cluster that this process is connected to.

    ``max_workers`` limits its processes, which are otherwise as many as there is room for. The other options
    are those of `remote_function`.
    """

    def __init__(self, max_workers: int | None = None, **options: Unpack[FunctionKeywords]) -> None:
        self._max_workers = None if max_workers is None else checks.count("max_workers", max_workers)
        self._given, self._options = options, FunctionOptions().updated(options)
        self._limits = Limits(self._max_workers, owner=object() if max_workers else None)
        self._functions: dict[object, RemoteFunction] = {}
        self._unfinished: set[_Future] = set()
        self._is_shut_down = False
        _executors.add(self)

    def submit(self, fn: Callable[..., Any], /, *args: Any, **kwargs: Any) -> concurrent.futures.Future[Any]:
        """Have ``fn(*args, **kwargs)`` run. A plain function goes to each process once, others each time."""
        if self._is_shut_down:
            raise RuntimeError("cannot schedule new futures after shutdown")
        session.current()
        is_whole = isinstance(fn, RemoteFunction) or (
            type(fn) is FunctionType and not fn.__closure__ and "<" not in fn.__qualname__
        )
        if (function := self._functions.get(key := fn if is_whole else name_of(fn))) is None:
            if len(self._functions) >= _MAX_REMEMBERED:
                self._functions.clear()
            if isinstance(fn, RemoteFunction):
                source, options = fn._source, fn._options.updated(self._given)
            else:
                source, options = Source(fn if is_whole else operator.call, name_of(fn)), self._options
            function = self._functions[key] = RemoteFunction(source, options, FUTURES, self._limits)
        future: _Future = function._send(
            args if is_whole else (fn, *args), kwargs, function._extras, self._new_future
        )
        return future

    def _new_future(self, task: Task) -> _Future:
        self._unfinished.add(future := _Future(task, FUTURES, None))
        future._watch_quietly(self._forget)  # which keeps the executor for as long as it has calls
        return future

    def _forget(self, future: _Future) -> None:
        self._unfinished.discard(future)

    def _abort(self) -> None:
        """Cancel all calls, running ones too."""
        for future in list(self._unfinished):
            future._may_interrupt = True
            future.cancel()

    def shutdown(self, wait: bool = True, *, cancel_futures: bool = False) -> None:
        self._is_shut_down = True
        unfinished = list(self._unfinished)
        for future in unfinished if cancel_futures else ():
            future._origin.is_unwanted = True  # it may be waiting in its process, behind a slow one
            future.cancel()
        for future in unfinished if wait else ():
            future._wait()
        if wait:
            callbacks.users.wait_for_those_before()


@atexit.register
def _finish_calls() -> None:
    for executor in list(_executors):
        if executor._unfinished:
            executor.shutdown()
