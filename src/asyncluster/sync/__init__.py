"""The blocking face of asyncluster: the same names without ``await``, from any thread.

::

    from asyncluster import sync

    @sync.remote_class
    class Actor:
        def add_one(self, value):
            return value + 1

    with sync.connect():
        assert Actor().add_one(1) == 2
"""

import contextlib
import os
import queue
from collections.abc import Callable, Coroutine, Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, ClassVar, Literal, ParamSpec, Self, TypeVar, Unpack, overload

from asyncluster import actor as _actor
from asyncluster import client, cluster, master, worker
from asyncluster._caller import deadlock, functions, handles
from asyncluster._caller.classes import RemoteClass, decorate
from asyncluster._caller.functions import RemoteFunction
from asyncluster._caller.futures import CallFuture
from asyncluster._caller.handles import ActorHandle, BlockingHandle, FutureHandle, Handle
from asyncluster._caller.markers import BlockingActor as Actor
from asyncluster._caller.markers import method
from asyncluster._caller.membership import Echo
from asyncluster._caller.option_types import ClassKeywords, FunctionKeywords
from asyncluster._caller.waiters import ASYNC, BLOCKING, FUTURES
from asyncluster._code.collect import Patterns
from asyncluster._runtime import checks, io_thread, lazy
from asyncluster._runtime.service import Service
from asyncluster._wire import calls as operations
from asyncluster._wire.causes import Code, because
from asyncluster._wire.tokens import TlsFolder
from asyncluster.actor import checkpoint_here, original, stop_here, this_actor
from asyncluster.cluster import add_setup, is_connected
from asyncluster.errors import (
    ActorDiedError,
    AuthenticationError,
    CallTimeoutError,
    ClusterError,
    CorruptObjectError,
    NotConnectedError,
    RemoteError,
    ResourceError,
    SerializationError,
    StoreError,
    UnknownObjectError,
    ValueLostError,
)
from asyncluster.function import Executor
from asyncluster.group import Group, members_of, with_members
from asyncluster.placement import Slot, context
from asyncluster.ref import Ref, as_ref, put
from asyncluster.status import ActorInfo, ClusterStatus
from asyncluster.sync.placement import Slots, gang, reserve
from asyncluster.timelines import timeline

if TYPE_CHECKING:
    from asyncluster._caller import typed
    from asyncluster.sync.store import SHA1Store
else:
    __getattr__ = lazy.attributes(__name__, SHA1Store="asyncluster.sync.store")

__all__ = [
    "Actor",
    "ActorDiedError",
    "AuthenticationError",
    "BlockingHandle",
    "CallTimeoutError",
    "Client",
    "ClusterError",
    "CorruptObjectError",
    "Executor",
    "Group",
    "LocalCluster",
    "Master",
    "NotConnectedError",
    "Ref",
    "RemoteError",
    "ResourceError",
    "SHA1Store",
    "SerializationError",
    "Slot",
    "Slots",
    "StoreError",
    "UnknownObjectError",
    "ValueLostError",
    "Worker",
    "add_setup",
    "as_ref",
    "checkpoint",
    "checkpoint_here",
    "connect",
    "context",
    "disconnect",
    "gang",
    "get_actor",
    "info",
    "is_connected",
    "kill",
    "method",
    "original",
    "put",
    "remote_class",
    "remote_function",
    "reserve",
    "restart",
    "set_attr",
    "stop",
    "stop_here",
    "this_actor",
    "timeline",
    "unwrap",
    "wait",
    "wrap",
]

C = TypeVar("C")
P = ParamSpec("P")
R = TypeVar("R")


@overload
def remote_class(  # type: ignore[overload-overlap]
    cls: "type[typed.AnyBlockingActor]", /, *, wait: Literal[True] = True, **options: Unpack[ClassKeywords]
) -> "type[typed.AnyBlockingActor]": ...
@overload
def remote_class(
    cls: Callable[P, C], /, *, wait: Literal[True] = True, **options: Unpack[ClassKeywords]
) -> "typed.DecoratedClass[P, C, C]": ...
@overload
def remote_class(
    cls: Callable[P, C], /, *, wait: Literal[False], **options: Unpack[ClassKeywords]
) -> "typed.DecoratedClass[P, C, FutureHandle[C]]": ...
@overload
def remote_class(
    cls: Callable[P, C], /, *, wait: bool, **options: Unpack[ClassKeywords]
) -> "typed.DecoratedClass[P, C, Any]": ...
@overload
def remote_class(
    *, wait: Literal[True] = True, **options: Unpack[ClassKeywords]
) -> "typed.BlockingClassDecorator": ...
@overload
def remote_class(
    *, wait: Literal[False], **options: Unpack[ClassKeywords]
) -> "typed.FutureClassDecorator": ...
@overload
def remote_class(
    *, wait: bool, **options: Unpack[ClassKeywords]
) -> "Callable[[Callable[P, C]], typed.DecoratedClass[P, C, Any]]": ...
def remote_class(cls: object = None, /, *, wait: bool = True, **options: Any) -> Any:
    """`asyncluster.remote_class`, with handles that block: creating, calling, reading and assigning.

    With ``wait=False``, creating returns at once and methods return `concurrent.futures.Future` objects.
    """
    return decorate(cls, BLOCKING if wait else FUTURES, options)


@overload
def remote_function(
    function: Callable[P, Coroutine[Any, Any, R]],
    /,
    *,
    wait: Literal[True] = True,
    **options: Unpack[FunctionKeywords],
) -> "typed.Function[P, R, R]": ...
@overload
def remote_function(
    function: Callable[P, R], /, *, wait: Literal[True] = True, **options: Unpack[FunctionKeywords]
) -> "typed.Function[P, R, R]": ...
@overload
def remote_function(
    function: Callable[P, Coroutine[Any, Any, R]],
    /,
    *,
    wait: Literal[False],
    **options: Unpack[FunctionKeywords],
) -> "typed.Function[P, R, CallFuture[R]]": ...
@overload
def remote_function(
    function: Callable[P, R], /, *, wait: Literal[False], **options: Unpack[FunctionKeywords]
) -> "typed.Function[P, R, CallFuture[R]]": ...
@overload
def remote_function(
    function: Callable[P, Any], /, *, wait: bool, **options: Unpack[FunctionKeywords]
) -> "typed.Function[P, Any, Any]": ...
@overload
def remote_function(
    *, wait: Literal[True] = True, **options: Unpack[FunctionKeywords]
) -> "typed.BlockingFunctionDecorator": ...
@overload
def remote_function(
    *, wait: Literal[False], **options: Unpack[FunctionKeywords]
) -> "typed.FutureFunctionDecorator": ...
@overload
def remote_function(
    *, wait: bool, **options: Unpack[FunctionKeywords]
) -> "Callable[[Callable[P, Any]], typed.Function[P, Any, Any]]": ...
def remote_function(
    function: Callable[..., Any] | None = None, /, *, wait: bool = True, **options: Any
) -> Any:
    """`asyncluster.remote_function`, whose calls block; or with ``wait=False`` give futures."""
    return functions.decorate(function, BLOCKING if wait else FUTURES, options)


@overload
def wrap(target: ActorHandle[C], *, wait: Literal[True] = True) -> C: ...
@overload
def wrap(target: Any, *, wait: bool = True) -> Any: ...
def wrap(target: Any, *, wait: bool = True) -> Any:
    """Return a decorated class or function, a handle or a group with the blocking face."""
    return _with_face(target, BLOCKING if wait else FUTURES)


def unwrap(target: Any) -> Any:
    """Return a decorated class or function, a handle or a group with the async face."""
    return _with_face(target, ASYNC)


def _with_face(target: object, face: str) -> Any:
    if isinstance(target, RemoteClass):
        return RemoteClass(original(target), target._asyncluster_options, face)
    if isinstance(target, RemoteFunction):
        return target._with_face(face)
    if isinstance(target, Handle):
        return handles.link_of(target).handle(face)
    if isinstance(target, Group):
        return with_members(target, face)
    raise TypeError(f"expected a decorated class or function, a handle or a group, not {target!r}")


class Client:
    """What `connect` gives. Leaving ``with`` disconnects, unless the process was connected before."""

    _latest: ClassVar["Client | None"] = None

    def __init__(self, inner: client.Client) -> None:
        self._inner = inner
        self._connecting: cluster.Connecting | None = None
        self._entered: list[cluster.Connecting | None] = []

    @classmethod
    def _of(cls, inner: client.Client) -> "Client":
        if cls._latest is None or cls._latest._inner is not inner:
            cls._latest = cls(inner)
        return cls._latest

    def __repr__(self) -> str:
        return repr(self._inner)

    def __reduce__(self) -> tuple[Any, ...]:
        return Client, (self._inner,)

    def __enter__(self) -> Self:
        self._entered.append(self._connecting)
        self._connecting = None
        return self

    def __exit__(self, *exc_info: object) -> None:
        if connecting := self._entered.pop():
            io_thread.block(connecting.__aexit__())

    @property
    def address(self) -> str:
        return self._inner.address

    @property
    def client_id(self) -> str:
        return self._inner.client_id

    @property
    def namespace(self) -> str:
        return self._inner.namespace

    @property
    def monitor_url(self) -> str | None:
        return self._inner.monitor_url

    @property
    def dashboard_url(self) -> str | None:
        return self._inner.dashboard_url

    @property
    def store(self) -> "SHA1Store | None":
        from asyncluster.sync.store import SHA1Store

        return None if (inner := self._inner.store) is None else SHA1Store._of(inner)

    def status(self) -> ClusterStatus:
        return io_thread.block(self._inner.status())


def connect(
    address: str | None = None,
    *,
    files: Patterns | None = None,
    setup: Callable[[], object] | None = None,
    namespace: str | None = None,
    python: str | os.PathLike[str] | None = None,
    packages: Sequence[str] | str | os.PathLike[str] | None = None,
    cpu_num: float | Literal["all"] | None = None,
    gpus: str | Iterable[int | str] | None = None,
    resources: Mapping[str, float] | None = None,
    store: str | os.PathLike[str] | None = None,
    echo: Echo | None = None,
    post_mortem: bool | None = None,
    master_timeout: float | None = None,
    token: str | None = None,
    tls: TlsFolder = None,
) -> Client:
    """See `asyncluster.connect`. Call it alone, or use ``with``."""
    connecting = cluster.connect(
        address,
        files=files,
        setup=setup,
        namespace=namespace,
        python=python,
        packages=packages,
        cpu_num=cpu_num,
        gpus=gpus,
        resources=resources,
        store=store,
        echo=echo,
        post_mortem=post_mortem,
        master_timeout=master_timeout,
        token=token,
        tls=tls,
    )
    connected = Client._of(io_thread.block(connecting.__aenter__()))
    connected._connecting = connecting
    return connected


def disconnect() -> None:
    """See `asyncluster.disconnect`."""
    io_thread.block(cluster.disconnect())


def set_attr(actor: Any, name: str, value: object) -> None:
    """Assign to an attribute of the actor, whatever face its handle has."""
    setattr(wrap(actor), name, value)


def stop(actor: Any) -> None:
    """See `asyncluster.stop`."""
    for member in handles.whole(members_of(actor)):
        deadlock.check_blocking(handles.link_of(member).ref.job_id)
    handles.wait_for_endings(handles.end(members_of(actor), None))


def kill(actor: Any) -> None:
    """See `asyncluster.kill`."""
    handles.wait_for_endings(handles.end(members_of(actor), because(Code.KILLED), graceful=False))


def restart(actor: Any) -> None:
    """See `asyncluster.restart`."""
    for member in members_of(actor):
        deadlock.check_blocking(handles.link_of(member).ref.job_id)
    io_thread.block(_actor.restart(actor))


def checkpoint(actor: Any) -> str:
    """See `asyncluster.checkpoint`."""
    if handles.link_of((members := _actor.members_to_save(actor))[0]).gang:
        for member in members:
            deadlock.check_blocking(handles.link_of(member).ref.job_id)
        return io_thread.block(_actor.checkpoint(actor))
    sha1: str = handles.make_call(members[0], operations.CHECKPOINT, "checkpoint", (), {})
    return sha1


def info(actor: Any) -> ActorInfo:
    """See `asyncluster.info`."""
    return io_thread.block(_actor.info(actor))


def get_actor(name: str) -> Any:
    """See `asyncluster.get_actor`. The handle has the face that the class's decorator gave it."""
    return io_thread.block(_actor.get_actor(name))


def wait(calls: Iterable[C], *, count: int = 1, timeout: float | None = None) -> tuple[list[C], list[C]]:
    """See `asyncluster.wait`. It takes refs, and the futures that ``wait=False`` gives."""
    given: list[Any] = list(calls)
    for call in given:
        if not isinstance(call, CallFuture | Ref):
            raise TypeError(
                f"sync.wait takes refs, and the futures that remote_class(wait=False) gives, not {call!r}"
            )
    if timeout is None:
        deadlock.check_waiting(
            [call._origin.refs[0].job_id for call in given if call._origin and not call.done()],
            len(given) - count,
        )
    io_thread.check_may_block()
    enough, seconds = queue.SimpleQueue[object](), checks.seconds("timeout", timeout)
    with _actor.counting(given, count, enough.put) as must_wait, contextlib.suppress(queue.Empty):
        if must_wait:
            enough.get(timeout=seconds)
    return _actor.split_done(given)


class _Blocking:
    """A service that runs on the I/O thread for the length of a ``with`` block."""

    _service: Service

    def __enter__(self) -> Self:
        io_thread.block(self._service.__aenter__())
        return self

    def __exit__(self, *exc_info: object) -> None:
        io_thread.block(self._service.__aexit__())

    def serve_forever(self) -> None:
        """Block until the cluster is stopped."""
        io_thread.block(self._service.serve_forever())


class Master(_Blocking):
    """See `asyncluster.Master`."""

    _service: master.Master

    def __init__(self, *args: Any, **options: Any) -> None:
        self._service = master.Master(*args, **options)

    @property
    def address(self) -> str:
        return self._service.address

    @property
    def monitor_url(self) -> str | None:
        return self._service.monitor_url

    @property
    def dashboard_url(self) -> str | None:
        return self._service.dashboard_url


class Worker(_Blocking):
    """See `asyncluster.Worker`."""

    def __init__(self, *args: Any, **options: Any) -> None:
        self._service = worker.Worker(*args, **options)


class LocalCluster(_Blocking):
    """See `asyncluster.LocalCluster`. This one runs on the I/O thread, so blocking calls are fine."""

    _service: cluster.LocalCluster

    def __init__(self, *args: Any, **options: Any) -> None:
        self._service = cluster.LocalCluster(*args, **options)

    @property
    def address(self) -> str:
        return self._service.address

    @property
    def monitor_url(self) -> str:
        return self._service.monitor_url

    @property
    def dashboard_url(self) -> str:
        return self._service.dashboard_url

    @property
    def client(self) -> Client:
        return Client._of(self._service.client)
