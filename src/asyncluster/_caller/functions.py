"""What `remote_function` makes of a function."""

import functools
import inspect
import itertools
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

from asyncluster._caller import deadlock, mapping, passing, refs, session, tracing
from asyncluster._caller.futures import new_call
from asyncluster._caller.leases import NO_REQUEST, Definition, Task
from asyncluster._caller.options import FunctionOptions
from asyncluster._caller.outcomes import FAILED
from asyncluster._caller.pool import Limits, Pool
from asyncluster._caller.pools import Pools
from asyncluster._caller.waiters import ASYNC, BLOCKING, FUTURES
from asyncluster._runtime import checks, io_thread, steps
from asyncluster._serialization import definitions, values
from asyncluster._serialization.parcels import unwrap
from asyncluster._wire import calls
from asyncluster._wire.messages import ActorRef
from asyncluster.errors import NotConnectedError, SerializationError

_FACES = {face: face for face in (ASYNC, BLOCKING, FUTURES)}  # which are compared by identity

_uses: dict[str, Iterator[int]] = defaultdict(lambda: itertools.count(1))  # of each name


def name_of(function: object) -> str:
    function = function.func if isinstance(function, functools.partial) else function
    return str(getattr(function, "__name__", type(function).__name__))[:200]


class Source:
    """A function, which is pickled at its first call."""

    def __init__(self, function: Callable[..., Any], name: str | None = None) -> None:
        self.function, self.name = function, name or name_of(function)
        self.ref = ActorRef("", self.name, (), "", 0, 0, kind="function")
        self.definition: Definition | None = None

    def define(self) -> Definition:
        pickled = values.dumps(self.function, (), lambda function: {self.name: function})
        encoded = values.encode_arguments(((values.pack(pickled), list(unwrap(pickled[0])[1])),), {})
        is_free = (use := next(_uses[self.name])) == 1 and not self.name.startswith("__")
        self.definition = Definition(self.name if is_free else f"{self.name} ({use})", self.ref, encoded)
        return self.definition


class RemoteFunction:
    """A decorated function. Calling it runs it in the cluster; see also `ref`, `map` and `options`."""

    __name__: str

    def __init__(
        self,
        function: Callable[..., Any] | Source,
        options: FunctionOptions,
        face: str,
        limits: Limits | None = None,
    ) -> None:
        self._source = function if isinstance(function, Source) else Source(function)
        self._options, self._face, self._limits = options, _FACES[face], limits or Limits()
        self._extras: calls.Extras = {calls.TIMEOUT: options.timeout} if options.timeout else None
        self._pool: Pool | None = None
        self.__asyncluster_original__ = self._source.function
        self.__name__ = self._source.name
        functools.update_wrapper(self, self._source.function, ("__module__", "__qualname__", "__doc__"), ())

    def __repr__(self) -> str:
        return f"<remote function {self.__name__}>"

    def __reduce__(self) -> tuple[Any, ...]:
        function = self._source.function
        by_name = definitions.ClassByName(function) if inspect.isfunction(function) else function
        return RemoteFunction, (by_name, self._options, self._face)

    def __copy__(self) -> "RemoteFunction":
        return self

    def __deepcopy__(self, memo: object) -> "RemoteFunction":
        return self

    def __getattr__(self, name: str) -> Any:
        hint = f"; it is called as it is, with {self.__name__}(...) or .ref(...)" if name == "remote" else ""
        raise AttributeError(f"a remote function has no .{name}{hint}")

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if self._face is not BLOCKING:
            return self._send(args, kwargs, self._extras, None)
        io_thread.check_may_block()
        extras = self._extras
        if deadlock.hosted:
            extras = {**(extras or {}), calls.BLOCKED: deadlock.check_blocking("")}
        task, call = self._prepare(args, kwargs, extras, None)
        try:
            passing.check_may_block(task.request[2])
            if task.request is not NO_REQUEST:
                task.pool.hand_in_and_read(task)
            return call.result()
        finally:
            call.cancel()  # after Ctrl-C
            del call, task

    def ref(self, /, *args: Any, **kwargs: Any) -> refs.Ref:
        """Make the call, and return a `Ref` at once. A large result stays with the worker that makes it."""
        extras = {**self._extras, calls.BY_REF: True} if self._extras else calls.ONLY_BY_REF
        ref: refs.Ref = self._send(args, kwargs, extras, lambda task: refs.for_call(task, None))
        return ref

    def options(self, **options: Any) -> "RemoteFunction":
        """Return the same function with these options in place of its own."""
        return RemoteFunction(self._source, self._options.updated(options), self._face, self._limits)

    def map(
        self, /, *iterables: Iterable[Any], in_flight: int | None = None, **options: Any
    ) -> mapping.Results:
        """As a group's ``map``, over as many processes as the cluster has room for.

        By default a process is sent items ahead only while they are quick. ``in_flight`` limits that.
        """
        function = self.options(timeout=options.pop("timeout")) if "timeout" in options else self
        if in_flight is not None:
            limits = Limits(depth=checks.count("in_flight", in_flight))
            function = RemoteFunction(self._source, function._options, self._face, limits)
        return mapping.plan(self.__name__, iterables, options, _function=function)

    def _with_face(self, face: str) -> "RemoteFunction":
        return RemoteFunction(self._source, self._options, face, self._limits)

    def _current_pool(self) -> Pool:
        if (pool := self._pool) is None or not pool.is_current:
            pool = self._pool = session.current().part(Pools).find(self._options, self._limits)
        return pool

    def _send(
        self,
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
        extras: calls.Extras,
        make: Callable[[Task], Any] | None,
    ) -> Any:
        """``make`` gives the future, unless it is to suit the face."""
        task, call = self._prepare(args, kwargs, extras, make)
        if task.request is not NO_REQUEST:
            task.pool.hand_in(task)
        return call

    def _prepare(
        self,
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
        extras: calls.Extras,
        make: Callable[[Task], Any] | None,
    ) -> tuple[Task, Any]:
        """Return the task and its future, which has failed if the call cannot be made."""
        if tracing.is_on:
            extras = tracing.stamp(calls.CALL, extras)
        source, options, pool, failure = self._source, self._options, self._pool, None
        try:
            pool = pool if pool and pool.is_current else self._current_pool()
            definition = source.definition or source.define()
            payload, buffers = values.encode_arguments(args, kwargs, pool.peers)
            if buffers:
                payload, buffers = values.frozen((payload, buffers))
        except (SerializationError, NotConnectedError) as error:
            definition, payload, buffers, failure = Definition("", source.ref, ((), ())), (), (), error
        task = Task(pool, definition, options.retries, options.retry_on)  # type: ignore[arg-type]
        task.call = call = make(task) if make else new_call(task, self._face, None)
        task.request = NO_REQUEST if failure else (calls.CALL, definition.key, payload, buffers, extras)
        if failure:
            steps.run(task.finish, FAILED, failure, (), call._home)
        return task, call


def plain_function(function: object) -> Callable[..., Any]:
    if isinstance(function, RemoteFunction):
        return function.__asyncluster_original__
    if isinstance(getattr(function, definitions.ORIGINAL, function), type):
        raise TypeError(
            f"remote_function is for functions, and {name_of(function)} is a class; use remote_class"
        )
    if not callable(function):
        raise TypeError(
            f"expected a function, not {function!r}; options go by keyword, as in remote_function(n_cpu=2)"
        )
    if inspect.isgeneratorfunction(function) or inspect.isasyncgenfunction(function):
        raise TypeError(
            f"{name_of(function)} is a generator, which only an actor can have as a method; return a list"
        )
    return function


def decorate(function: object, face: str, given: Mapping[str, Any]) -> Any:
    """`remote_function`, bare or called."""
    options = FunctionOptions().updated(given)
    if function is None:
        return lambda function: RemoteFunction(plain_function(function), options, face)
    return RemoteFunction(plain_function(function), options, face)


def start_afresh() -> None:
    """Have later calls run in new processes."""
    if pools := session.existing(Pools):
        pools.start_afresh()
