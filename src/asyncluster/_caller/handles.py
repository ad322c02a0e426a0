"""Handles: the objects that stand for actors, in three faces.

A handle has no public name of its own, so that none of the user's is shadowed. Each actor class
gets a handle class with a method for each of its own, which is quicker than ``__getattr__``.
"""

import functools
import gc
import itertools
import sys
from collections.abc import Callable, Generator, Iterable, Sequence
from contextvars import ContextVar
from multiprocessing import popen_fork
from types import MethodType
from typing import Any, ClassVar, NoReturn, Self

from asyncluster._caller import deadlock, link
from asyncluster._caller.futures import CallFuture, new_call
from asyncluster._caller.outcomes import FAILED, IS_METHOD, decode
from asyncluster._caller.streams import Stream
from asyncluster._caller.waiters import ASYNC, BLOCKING, FUTURES
from asyncluster._runtime import forks, io_thread
from asyncluster._serialization import values
from asyncluster._wire import calls
from asyncluster._wire import messages as m
from asyncluster._wire.causes import Code, because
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


def handle_by_name(ref: m.ActorRef, face: str) -> Any:
    """Return a handle to that actor if it is alive, and else to the one that has its name now."""
    return link.handle_by_name(ref, face, _make_handle)


def known_face(face: str) -> str:
    """Return the very constant that ``face`` equals, as faces are compared by identity."""
    return _BASES[face]._asyncluster_face


def link_of(actor: object) -> link.Link:
    if not isinstance(actor, Handle):
        raise TypeError(f"expected an actor's handle, such as `Cls()` returns, not {type(actor).__name__}")
    return actor._asyncluster_link


def send_call(
    handle: "Handle",
    operation: int,
    name: str,
    args: tuple[Any, ...],
    kwargs: dict[str, Any],
    encoded: values.Encoded | None = None,
) -> Any:
    """Send a call, and return a future for it. ``encoded`` stands in for the arguments."""
    origin = handle._asyncluster_link
    call = new_call(origin, handle._asyncluster_face, handle)
    try:
        payload, buffers = encoded or values.encode_arguments(args, kwargs, origin.channel.peers)
    except SerializationError as error:
        call._settle(FAILED, error, (), call._home)
    else:
        origin.channel.submit(call, (operation, name, payload, buffers, None))
    return call


def make_call(
    handle: "Handle", operation: int, name: str, args: tuple[Any, ...], kwargs: dict[str, Any]
) -> Any:
    """Send a call, block, and return its result."""
    origin = handle._asyncluster_link
    io_thread.check_may_block()
    extras = None if deadlock.hosted is None else {calls.BLOCKED: deadlock.check_blocking(origin.ref.job_id)}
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


def leave_block(handle: "Handle", error: BaseException | None) -> CallFuture:
    """End an actor as ``with`` does. After an exception it does not wait for calls, which may hang."""
    return link_of(handle).end(None if error is None else because(Code.BLOCK_FAILED))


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
        return handle_by_name if origin.goes_by_name else handle_for, (origin.ref, self._asyncluster_face)

    def _asyncluster_stream(self, stream_id: int, name: str) -> Stream:
        return Stream(self, stream_id, name)

    def __copy__(self) -> Self:
        return self

    def __deepcopy__(self, memo: object) -> Self:
        return self


class ActorHandle(Handle):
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
        await await_endings([leave_block(self, error)])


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

    def __getattr__(self, name: str) -> NoReturn:
        if name.startswith("_"):
            raise AttributeError(name)
        if name == "remote":
            _refuse_remote(self._name)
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
        return _method(self._asyncluster_face, name).__get__(self) if value is IS_METHOD else value

    def __setattr__(self, name: str, value: object) -> None:
        make_call(self, calls.SET, name, (value,), {})

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return _method(self._asyncluster_face, "__call__")(self, *args, **kwargs)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        wait_for_endings(leave_block(each, error) for each in [self])


class FutureHandle(BlockingHandle):
    """A `BlockingHandle` whose methods return `concurrent.futures.Future` objects at once."""

    __slots__ = ()
    _asyncluster_face = FUTURES


_BASES: dict[str, type[Handle]] = {ASYNC: ActorHandle, BLOCKING: BlockingHandle, FUTURES: FutureHandle}


def _refuse_remote(name: str, /, *args: object, **kwargs: object) -> NoReturn:
    raise AttributeError(f"there is no .remote here; a method is called as it is, with actor.{name}(...)")


def _method(face: str, name: str) -> Callable[..., Any]:
    dispatch, operation = make_call if face == BLOCKING else send_call, calls.CALL

    def method(self: Handle, /, *args: Any, **kwargs: Any) -> Any:
        return dispatch(self, operation, name, args, kwargs)

    method.__name__ = method.__qualname__ = name
    vars(method).update(remote=functools.partial(_refuse_remote, name))
    return method


@functools.lru_cache(maxsize=256)
def _handle_class(face: str, class_name: str, methods: Sequence[str]) -> type[Handle]:
    namespace = {name: _method(face, name) for name in methods}
    return type(f"{class_name}Handle", (_BASES[face],), {**namespace, "__slots__": ()})


def _make_handle(origin: link.Link, face: str) -> Handle:
    handle = _handle_class(face, origin.ref.class_name, origin.ref.methods)()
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
            type(each) in (tuple, list, set, dict, functools.partial, MethodType)
            and len(found) < _MAX_SEARCHED
        ):
            found += gc.get_referents(each)


forks.around(_keep_process_arguments)
