"""Handles: the objects that stand for actors, in three faces.

A handle has no public name of its own, so that none of the user's is shadowed. Each actor class
gets a handle class with a `Method` for each of its own, which is quicker than ``__getattr__``.
"""

import functools
import gc
import inspect
import itertools
import sys
import weakref
from collections.abc import Callable, Generator, Iterable, Iterator, Mapping, Sequence
from contextvars import ContextVar
from multiprocessing import popen_fork
from types import MethodType
from typing import Any, ClassVar, Generic, NoReturn, Self, cast

from asyncluster._caller import deadlock, holdings, link, refs
from asyncluster._caller.futures import CallFuture, new_call
from asyncluster._caller.introspection import Computed, Described
from asyncluster._caller.outcomes import ABANDONED, FAILED, IS_METHOD, decode
from asyncluster._caller.streams import Stream
from asyncluster._caller.waiters import ASYNC, BLOCKING, FUTURES
from asyncluster._runtime import checks, forks, io_thread, steps
from asyncluster._runtime.type_variables import T_co
from asyncluster._serialization import values
from asyncluster._wire import calls
from asyncluster._wire import messages as m
from asyncluster._wire.causes import Cause, Code, because
from asyncluster.errors import SerializationError

_MAX_SEARCHED = 10_000
PROBES = ("__", "_ipython_", "_repr_", "getdoc")  # what Python and notebooks look for on any object

# Set while an actor's state is being saved, which is no sending of the handles in it.
reduce_for_checkpoint: ContextVar[Callable[[link.Link, str], tuple[Any, ...]] | None] = ContextVar(
    "reduce_for_checkpoint", default=None
)


def handle_for(ref: m.ActorRef, face: str) -> Any:
    """Return this process's one handle that has this face."""
    return link.handle_for(ref, face, _make_handle)


def first_handle(ref: m.ActorRef, face: str, cls: type) -> Any:
    """`handle_for`, for the creator, which knows the class."""
    return link.handle_for(ref, face, functools.partial(_make_handle, cls=cls))


def handle_by_name(ref: m.ActorRef, face: str) -> Any:
    """Return a handle to that actor if it is alive, and else to the one that has its name now."""
    return link.handle_by_name(ref, face, _make_handle)


def counted_handle(count: holdings.Holding, rebuild: Callable[..., Any], *args: Any) -> Any:
    """Having ``count`` in the pickle keeps the actor while its handle is on the way."""
    return rebuild(*args)


def known_face(face: str) -> str:
    """Return the very constant that ``face`` equals, as faces are compared by identity."""
    return _BASES[face]._asyncluster_face


def link_of(actor: object) -> link.Link:
    if not isinstance(actor, Handle):
        raise TypeError(f"expected an actor's handle, such as `Cls()` returns, not {type(actor).__name__}")
    return actor._asyncluster_link


def whole(actors: Iterable[object]) -> list["Handle"]:
    """Return the handles; and for a member of a gang, those of all its members."""
    found: dict[link.Link, Handle] = {}
    for actor in actors:
        if (origin := link_of(actor)) not in found:
            ref, face = origin.ref, cast(Handle, actor)._asyncluster_face
            members = (
                [handle_for(ref.member(rank), face) for rank in range(ref.gang.size)] if ref.gang else [actor]
            )
            found.update({link_of(each): cast(Handle, each) for each in members})
    return list(found.values())


def send_call(
    handle: "Handle",
    operation: int,
    name: str,
    args: tuple[Any, ...],
    kwargs: dict[str, Any],
    encoded: values.Encoded | None = None,
    extras: calls.Extras = None,
) -> Any:
    """Send a call, and return a future for it. ``encoded`` stands in for the arguments."""
    origin = handle._asyncluster_link
    call = new_call(origin, handle._asyncluster_face, handle)
    try:
        payload, buffers = encoded or values.encode_arguments(args, kwargs, origin.channel.peers)
    except SerializationError as error:
        call._settle(FAILED, error, (), call._home)
    else:
        origin.channel.submit(call, (operation, name, payload, buffers, extras))
    return call


def send_for_ref(
    handle: "Handle", name: str, extras: calls.Extras, encode: Callable[..., values.Encoded], *parts: Any
) -> refs.Ref:
    """Send a call whose result stays where it is made. ``encode(*parts)`` gives its arguments."""
    origin = handle._asyncluster_link
    ref = refs.for_call(origin, handle)
    try:
        payload, buffers = encode(*parts)
        extras = {**extras, calls.BY_REF: True} if extras else calls.ONLY_BY_REF
        origin.channel.submit_for_ref(ref, (calls.CALL, name, payload, buffers, extras))
    except BaseException as error:
        steps.run(
            ref._settle, FAILED if isinstance(error, SerializationError) else ABANDONED, error, (), None
        )
        if not isinstance(error, SerializationError):
            raise
    return ref


def call_options(given: Mapping[str, Any]) -> calls.Extras:
    """Return the extras for what a method's ``options`` was given."""
    if unknown := given.keys() - {"timeout"}:
        raise TypeError(f"a method's only option is timeout; give {min(unknown)!r} to its class's options")
    return {calls.TIMEOUT: checks.timeout("timeout", given["timeout"]) or 0} if given else None


def make_call(
    handle: "Handle",
    operation: int,
    name: str,
    args: tuple[Any, ...],
    kwargs: dict[str, Any],
    extras: calls.Extras = None,
) -> Any:
    """Send a call, block, and return its result."""
    origin = handle._asyncluster_link
    io_thread.check_may_block()
    if deadlock.hosted:
        extras = {**(extras or {}), calls.BLOCKED: deadlock.check_blocking(origin.ref.job_id)}
    payload, buffers = values.encode_arguments(args, kwargs, origin.channel.peers)
    kind, payload, received = origin.channel.call_and_wait(
        handle, (operation, name, payload, buffers, extras)
    )
    if kind == calls.PLAIN:
        return payload
    result, error = decode(kind, payload, received, awaited=False)
    if error is None:
        return result
    try:
        raise error
    finally:
        del error, payload  # or this frame and the exception would keep each other, and the handle


def end(actors: Iterable[object], cause: Cause | None, *, graceful: bool = True) -> Iterator[CallFuture]:
    """End them as `Link.end` does, once this is iterated."""
    yield from [link_of(each).end(cause, graceful=graceful) for each in whole(actors)]


def leave_block(actors: Iterable[object], error: BaseException | None) -> Iterator[CallFuture]:
    """End actors as ``with`` does. After an exception it does not wait for calls, which may hang."""
    return end(actors, None if error is None else because(Code.BLOCK_FAILED))


async def await_endings(endings: Iterable[CallFuture]) -> None:
    """Wait until all have ended, and then raise the first failure. Cancelling this stops only the waiting."""
    endings = list(endings)
    for ending in endings:
        await ending.signal()
    for ending in endings:
        ending.result()


def wait_for_endings(endings: Iterable[CallFuture]) -> None:
    """`await_endings`, blocking. Nothing is taken from ``endings`` if this thread may not block."""
    io_thread.check_may_block()
    endings = list(endings)
    for ending in endings:
        ending._wait()
    for ending in endings:
        ending.result()


class Handle:
    __slots__ = ("__weakref__", "_asyncluster_link")

    _asyncluster_link: link.Link
    _asyncluster_face: ClassVar[str]
    _asyncluster_class: ClassVar[Described]

    __signature__ = Computed(lambda self: self._asyncluster_class.signature("__call__"))

    def __dir__(self) -> list[str]:
        return list({*super().__dir__(), *self._asyncluster_class.public_names()})

    def __repr__(self) -> str:
        return f"<{self._asyncluster_link.ref}>"

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, Handle):
            return NotImplemented
        ours, theirs = self._asyncluster_link, other._asyncluster_link
        if ours.goes_by_name or theirs.goes_by_name:
            return ours.ref.name == theirs.ref.name
        return ours.ref.job_id == theirs.ref.job_id

    def __hash__(self) -> int:
        ref = self._asyncluster_link.ref
        return hash(ref.name or ref.job_id)  # the id of one that goes by name may yet change

    def __reduce__(self) -> tuple[Any, ...]:
        if reduce := reduce_for_checkpoint.get():
            return reduce(self._asyncluster_link, self._asyncluster_face)
        origin = self._asyncluster_link
        origin.kept = True
        rebuild = handle_by_name if origin.goes_by_name else handle_for
        if origin.ref.is_counted:
            count = holdings.for_actor(origin.ref.job_id)
            return counted_handle, (count, rebuild, origin.ref, self._asyncluster_face)
        return rebuild, (origin.ref, self._asyncluster_face)

    def _asyncluster_stream(self, stream_id: int, name: str) -> Stream:
        return Stream(self, stream_id, name)

    def __copy__(self) -> Self:
        return self

    def __deepcopy__(self, memo: object) -> Self:
        return self


class ActorHandle(Handle, Generic[T_co]):
    """Stands for an actor. ``actor.method(...)`` sends a call, and ``await actor.name`` reads an attribute.

    Awaiting the handle waits for the constructor; cancelling that leaves the actor alone.
    ``async with`` stops the actor on leaving. Handles can be sent to other actors.
    """

    __slots__ = ()
    _asyncluster_face = ASYNC

    def __getattr__(self, name: str) -> Any:
        if name.startswith(PROBES):
            raise AttributeError(name)
        return _Member(self, name)

    def __setattr__(self, name: str, value: object) -> None:
        raise AttributeError(
            f"an assignment cannot be awaited; use `await asyncluster.set_attr(actor, {name!r}, value)`"
        )

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return send_call(self, calls.CALL, "__call__", args, kwargs)

    def __await__(self) -> Generator[Any, None, Self]:
        constructed = self._asyncluster_link.constructed
        if constructed is None:
            yield from send_call(self, calls.PING, "", (), {}).__await__()
        else:
            if not constructed.done():
                yield from constructed.signal()
            constructed.result()
        return self

    async def __aenter__(self) -> Self:
        return await self

    async def __aexit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        await await_endings(leave_block([self], error))


class _Member:
    """A name on an async handle that is no method of the class: await it to read it, or call it."""

    __slots__ = ("_handle", "_name")

    def __init__(self, handle: ActorHandle, name: str) -> None:
        self._handle, self._name = handle, name

    def __repr__(self) -> str:
        return f"<attribute {self._name!r} of {self._handle!r}: await it>"

    def __reduce__(self) -> NoReturn:
        raise TypeError(f"the attribute {self._name!r} has not been read")

    def __bool__(self) -> bool:
        raise TypeError(f"the attribute {self._name!r} is in another process; use `await actor.{self._name}`")

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return send_call(self._handle, calls.CALL, self._name, args, kwargs)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        if name in ("ref", "options", "remote"):
            return getattr(_method(self._handle, self._name), name)
        raise AttributeError(f"{self._name!r} is in another process; use `(await actor.{self._name}).{name}`")

    def __await__(self) -> Generator[Any, None, Any]:
        value = yield from send_call(self._handle, calls.GET, self._name, (), {}).__await__()
        return self if value is IS_METHOD else value


class BlockingHandle(Handle):
    """Stands for an actor, and is used like the object itself. ``with`` stops the actor on leaving."""

    __slots__ = ()
    _asyncluster_face = BLOCKING

    def __getattr__(self, name: str) -> Any:
        if name.startswith(PROBES):
            raise AttributeError(name)
        value = make_call(self, calls.GET, name, (), {})
        return _method(self, name) if value is IS_METHOD else value

    def __setattr__(self, name: str, value: object) -> None:
        make_call(self, calls.SET, name, (value,), {})

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return _method(self, "__call__")(*args, **kwargs)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        wait_for_endings(leave_block([self], error))


class FutureHandle(BlockingHandle, Generic[T_co]):
    """A `BlockingHandle` whose methods return `concurrent.futures.Future` objects at once."""

    __slots__ = ()
    _asyncluster_face = FUTURES


_BASES: dict[str, type[Handle]] = {ASYNC: ActorHandle, BLOCKING: BlockingHandle, FUTURES: FutureHandle}


class Method(functools.partial[Any]):
    """A method of one actor. Call it, or use `ref` or `options`.

    It is a `partial` of the name, the extras and the handle, since one is made for every call, and in C.
    """

    __slots__ = ()

    __doc__ = Computed(lambda self: self._docstring(), __doc__)
    __signature__ = Computed(lambda self: self.args[2]._asyncluster_class.signature(self.args[0]))

    def __get__(self, instance: object, owner: object = None) -> Self:
        """It is bound already. `help` shows a signature only for what has this."""
        return self

    def _docstring(self) -> str | None:
        text: str | None = self.args[2]._asyncluster_class.docstring(name := self.args[0])
        if inspect.isroutine(self):
            return text
        return f"{name}{self.__signature__}\n\n{text or ''}"  # Python 3.13's `help` has none for a partial

    def __getattr__(self, name: str) -> Any:
        if name in ("__name__", "__qualname__", "__self__"):
            return self.args[2 if name == "__self__" else 0]
        hint = f"; a method is called as it is, with actor.{self.args[0]}(...)" if name == "remote" else ""
        raise AttributeError(f"there is no .{name} here{hint}")

    def __repr__(self) -> str:
        return f"<method {self.args[0]!r} of {self.args[2]!r}>"

    def __eq__(self, other: object) -> bool:
        return (
            (self.func, self.args) == (other.func, other.args)
            if isinstance(other, Method)
            else NotImplemented
        )

    def __hash__(self) -> int:
        return hash((self.args[0], self.args[2]))

    def __reduce__(self) -> tuple[Any, ...]:
        name, extras, handle = self.args
        return _method, (handle, name, extras)

    def ref(self, /, *args: Any, **kwargs: Any) -> refs.Ref:
        """Send the call, and return a `Ref` at once. A large result stays with the actor's worker."""
        name, extras, handle = self.args
        peers = handle._asyncluster_link.channel.peers
        return send_for_ref(handle, name, extras, values.encode_arguments, args, kwargs, peers)

    def options(self, **options: Any) -> "Method":
        """Return the method with a ``timeout`` of its own: seconds, or None for no limit."""
        name, extras, handle = self.args
        return _method(handle, name, call_options(options) or extras)


class _MethodOfHandles(property):
    """IPython's ``actor.method?`` shows this, as it evaluates no property."""

    __doc__ = Computed(lambda self: self._class.docstring(self._name), __doc__)
    __signature__ = Computed(lambda self: self._class.signature(self._name))

    def __init__(self, dispatch: Callable[..., Any], cls: Described, name: str) -> None:
        super().__init__(functools.partial(Method, dispatch, name, None))
        self._class, self._name = cls, name

    def __call__(self, handle: Handle, /, *args: Any, **kwargs: Any) -> Any:
        return self.__get__(handle)(*args, **kwargs)


def _send(name: str, extras: calls.Extras, handle: Handle, /, *args: Any, **kwargs: Any) -> Any:
    """`send_call`, written out for the commonest case."""
    origin = handle._asyncluster_link
    call = new_call(origin, handle._asyncluster_face, handle)
    try:
        payload, buffers = values.encode_arguments(args, kwargs, origin.channel.peers)
    except SerializationError as error:
        call._settle(FAILED, error, (), call._home)
    else:
        origin.channel.submit(call, (calls.CALL, name, payload, buffers, extras))
    return call


def _call(name: str, extras: calls.Extras, handle: Handle, /, *args: Any, **kwargs: Any) -> Any:
    return make_call(handle, calls.CALL, name, args, kwargs, extras)


def _method(handle: Handle, name: str, extras: calls.Extras = None) -> Method:
    return Method(_call if handle._asyncluster_face is BLOCKING else _send, name, extras, handle)


@functools.lru_cache(maxsize=256)
def _handle_class(
    face: str, class_name: str, methods: Sequence[str], cls: weakref.ref[type] | None
) -> type[Handle]:
    described = Described(class_name, methods, cls)
    dispatch = _call if face == BLOCKING else _send
    namespace = {
        **{name: _MethodOfHandles(dispatch, described, name) for name in methods},
        "__doc__": Computed(lambda _: described.overview()),
        "_asyncluster_class": described,
    }
    return type(f"{class_name}Handle", (_BASES[face],), {**namespace, "__slots__": ()})


def _make_handle(origin: link.Link, face: str, cls: type | None = None) -> Handle:
    known = None if cls is None else weakref.ref(cls)  # the link holds it, and the cache must not
    handle = _handle_class(face, origin.ref.class_name, origin.ref.methods, known)()
    object.__setattr__(handle, "_asyncluster_link", origin)
    return handle


def _keep_process_arguments() -> None:
    """A handle given to a `multiprocessing.Process` counts as sent, as under spawn, where it is pickled.

    `Process.start` drops its arguments, which would end the actor under the child's feet.
    """
    forker = sys._getframe().f_back
    if forker is None or forker.f_code is not popen_fork.Popen._launch.__code__:  # type: ignore[attr-defined]
        return
    process = forker.f_locals.get("process_obj")
    found = [getattr(process, name, None) for name in ("_target", "_args", "_kwargs")]
    for each in itertools.islice(found, _MAX_SEARCHED):
        if issubclass(type(each), Handle):
            link_of(each).kept = True
        elif (
            type(each) in (tuple, list, set, dict, functools.partial, MethodType, Method)
            and len(found) < _MAX_SEARCHED
        ):
            found += gc.get_referents(each)


forks.around(_keep_process_arguments)
