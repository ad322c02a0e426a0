"""Declaring actors, and the functions that act on their handles.

Control is by function rather than by method, so that no name of the user's is shadowed.
"""

import asyncio
import contextlib
import functools
import inspect
import threading
from collections.abc import Callable, Iterable, Iterator
from typing import TYPE_CHECKING, Any, NoReturn, ParamSpec, TypeVar, Unpack, cast, overload

from asyncluster._caller import deadlock, handles, options, refs, session
from asyncluster._caller.classes import decorate, plain_class
from asyncluster._caller.functions import RemoteFunction
from asyncluster._caller.futures import CallFuture
from asyncluster._caller.gang_calls import is_gang
from asyncluster._caller.handles import ActorHandle, Handle
from asyncluster._caller.link import Link
from asyncluster._caller.markers import Actor
from asyncluster._caller.option_types import ClassKeywords
from asyncluster._caller.outcomes import died
from asyncluster._caller.refs import Ref
from asyncluster._caller.waiters import ASYNC, CallFromActor
from asyncluster._runtime import checks, io_thread, namespaces
from asyncluster._wire import calls as operations
from asyncluster._wire import messages as m
from asyncluster._wire.causes import Code, because
from asyncluster.group import Group, call_all, members_of, with_members
from asyncluster.status import ActorInfo

if TYPE_CHECKING:
    from asyncluster._caller import typed

C = TypeVar("C")
P = ParamSpec("P")

_RESTART_POLL_SECONDS = 0.01


@overload
def remote_class(  # type: ignore[overload-overlap]
    cls: "type[typed.AnyActor]", /, **options: Unpack[ClassKeywords]
) -> "type[typed.AnyActor]": ...
@overload
def remote_class(
    cls: Callable[P, C], /, **options: Unpack[ClassKeywords]
) -> "typed.DecoratedClass[P, C, ActorHandle[C]]": ...
@overload
def remote_class(**options: Unpack[ClassKeywords]) -> "typed.ClassDecorator": ...
def remote_class(cls: object = None, /, **options: Any) -> Any:
    """Make a class's instances actors, each in a process of its own. Use it bare, or with options.

    ``Cls(*args)`` then returns a handle at once; awaiting it waits for the constructor.
    ``Cls.options(...)(*args)`` changes the options for one actor. They are:

    - ``n_cpu=1``, ``n_gpu=0``, ``resources``: what the actor holds while it lives. Fractions will do.
    - ``max_memory``: MiB, or a string such as ``"2GiB"``. Past it the actor is killed.
    - ``env``: environment variables.
    - ``python``, ``packages``: as for `connect`, in place of what that was given.
    - ``on``: a slot from `reserve`, a worker's id, or a handle for that actor's machine.
    - ``timeout``: the seconds for which a method may run. ``actor.method.options(timeout=)`` overrides it.
    - ``max_concurrency=1000``: how many ``async def`` calls may be in progress at once.
    - ``prefetch=1``: how many items a generator method may run ahead of its reader.
    - ``placement_timeout=300``: seconds to wait for a worker, or None for no limit.
    - ``name``: for `get_actor`. ``detached``: whether the actor outlives its creator.
    - ``counted=False``: whether it ends once no process has a handle to it, although one was sent or it has
      a name.
    - ``get_if_exists=False``: whether to give the living actor of that name, if there is one.
    - ``max_restarts=0``: how often it is restarted after a crash or the loss of its worker; -1 for always.
    - ``checkpoint_every``: a number of calls or a `timedelta`. A restart loads the newest checkpoint.
    - ``keep_checkpoints=2``: how many of its own it keeps.
    - ``restore``: the name or SHA-1, in the cluster's store, of a state to begin with. ``True`` means the
      newest checkpoint under the actor's name, and a fresh start if there is none.
    - ``retry_calls=False``: whether calls that a restart interrupts are sent again.
    - ``max_pending_calls=100_000``, ``max_pending_bytes="2GiB"``: past them a call is a `ResourceError`.
    """
    return decorate(cls, ASYNC, options)


@overload
def original(cls: "typed.ActorClass[..., C, Any]") -> type[C]: ...
@overload
def original(cls: type[C]) -> type[C]: ...
@overload
def original(cls: object) -> Any: ...
def original(cls: object) -> Any:
    """Return the plain class or function behind a decorated one."""
    if isinstance(cls, RemoteFunction):
        return cls.__asyncluster_original__
    return cls if inspect.isroutine(cls) else plain_class(cls)


def set_attr(actor: Handle | Actor | Group, name: str, value: object) -> Any:
    """Assign to an attribute of the actor, or of a group's. Like any call, it is sent at once."""
    _links_of(actor)
    if not isinstance(name, str):
        raise TypeError(f"an attribute's name must be a string, not {name!r}")
    if isinstance(actor, Group):
        return call_all(actor, operations.SET, str(name), (value,), {})
    return handles.send_call(cast(Handle, actor), operations.SET, str(name), (value,), {})


def _links_of(target: object) -> list[Link]:
    return [handles.link_of(member) for member in members_of(target)]


async def stop(actor: Handle | Actor | Group) -> None:
    """End the actor, or a group's, after its queued calls, and return when its resources are free.

    An exception from its ``__exit__`` is raised here, and so is the failure of a named actor's last
    checkpoint. Cancelling this stops only the waiting. An actor that has already ended is no error.
    """
    for member in handles.whole(members_of(actor)):
        deadlock.check_stopping(handles.link_of(member).ref.job_id)
    await handles.await_endings(handles.end(members_of(actor), None))


async def kill(actor: Handle | Actor | Group) -> None:
    """End the actor, or a group's, at once, failing pending calls. Returns when the resources are free."""
    await handles.await_endings(handles.end(members_of(actor), because(Code.KILLED), graceful=False))


async def restart(actor: Handle | Actor | Group) -> None:
    """Kill the process of an actor that has ``max_restarts``, and return when the next has its checkpoint.

    It does not count against the limit. Pending calls fail, or with ``retry_calls`` are sent again.
    """
    links = [handles.link_of(member) for member in handles.whole(members_of(actor))]
    for link in links:
        if not link.ref.max_restarts:
            raise ValueError(f"{link.ref} cannot restart; create it with max_restarts=1 or more")
        deadlock.check_stopping(link.ref.job_id)
    leaders = [link for link in links if not (link.ref.gang and link.ref.gang.rank)]
    await asyncio.gather(*(io_thread.run(_restart(link)) for link in leaders))


async def _restart(link: Link) -> None:
    current, ref = session.current(), link.ref

    async def wait_until_alive(question: m.ActorQuery, restarts: int) -> ActorInfo:
        while (known := (await current.find_actor(question)).info) and known.state != "dead":
            if known.state == "alive" and known.restarts >= restarts:
                return known
            await asyncio.sleep(_RESTART_POLL_SECONDS)
        raise died(ref, known.cause if known else link.death or "is unknown to this cluster")

    before = await wait_until_alive(m.ActorQuery(ref.job_id, link.sought_name), 0)
    await current.ask(m.Restart(before.job_id), m.ActorReport)
    for job_id in map(ref.gang.member_id, range(ref.gang.size)) if ref.gang else [before.job_id]:
        await wait_until_alive(m.ActorQuery(job_id, None), before.restarts + 1)


async def checkpoint(actor: Handle | Actor | Group) -> str:
    """Save the state of an actor or a gang in the cluster's store, after the calls made so far.

    Returns its SHA-1.
    """
    members = with_members(members_to_save(actor), ASYNC)
    sha1s: list[str] = await call_all(members, operations.CHECKPOINT, "checkpoint", (), {})
    return sha1s[0]


def members_to_save(actor: object) -> list[Handle]:
    members = handles.whole(members_of(actor))
    if isinstance(actor, Group) and not is_gang(members):
        raise TypeError("only a gang has one checkpoint for all; call checkpoint for each of these actors")
    return members


def checkpoint_here() -> None:
    """Inside a method, such as a training loop: copy the actor's state now, and save it meanwhile.

    In a gang, every member's nth call makes one checkpoint.
    A state that cannot be copied raises here. If saving fails, the actor's users get a warning.
    """
    if deadlock.hosted is None:
        raise RuntimeError("checkpoint_here is for an actor's methods; from outside, use checkpoint(actor)")
    if threading.current_thread() is not threading.main_thread():
        raise RuntimeError(
            "on another thread, checkpoint_here could copy a state that a method is changing; "
            "call it from the method itself"
        )
    if deadlock.hosted.checkpoint is None:
        raise RuntimeError(
            "checkpoint_here cannot save an actor that is still being made, or is ending; "
            "move it, and any training loop, from __init__, __enter__ or __exit__ into a method"
        )
    deadlock.hosted.checkpoint()


def this_actor() -> Any:
    """Inside an actor: return a handle to it, with the face that its decorator gave it."""
    ref = deadlock.hosted.ref if deadlock.hosted else None
    if ref is None or ref.kind != "actor":
        raise RuntimeError("this is no actor's process, but a script's or a function's")
    return handles.handle_for(ref, ref.face)


def stop_here() -> NoReturn:
    """Inside a method: end this actor gracefully, without a restart. This call and the queued ones fail."""
    this_actor()
    raise deadlock.StopHere


async def info(actor: Handle | Actor) -> ActorInfo:
    """Return what the master knows about the actor. It does not wait for a running method."""
    link = handles.link_of(actor)
    report = await io_thread.run(
        session.current().find_actor(m.ActorQuery(link.ref.job_id, link.sought_name))
    )
    if report.info is None:
        raise died(link.ref, link.death or "is unknown to this cluster, or ended long ago")
    return session.current().membership.as_seen(report.info)


async def get_actor(name: str) -> Any:
    """Return a handle to the actor that has ``name``, or a gang's group. If none has, `LookupError`."""
    options.check_name("name", name)
    current = session.current()
    question = m.ActorQuery(None, namespaces.full(current.membership.namespace, str(name)))
    report = await io_thread.run(current.find_actor(question))
    if report.ref is None:
        where = f" in the namespace {own!r}" if (own := current.membership.namespace) else ""
        raise LookupError(
            f"no actor is named {name!r}{where}; create it with Cls.options(name={name!r})(...)"
        )
    handle = handles.handle_for(report.ref, report.ref.face)
    return with_members(handles.whole([handle]), report.ref.face) if report.ref.gang else handle


async def wait(
    calls: Iterable[C], *, count: int = 1, timeout: float | None = None
) -> tuple[list[C], list[C]]:
    """Wait until ``count`` of ``calls`` have ended, or all if they are fewer, or ``timeout`` has passed.

    Returns ``(done, pending)``: the same calls, in the order given. ``done`` has every call that has
    ended, which may be more than ``count``. Nothing is cancelled, not even if this is. Refs will do too,
    and their values are not fetched.
    """
    if isinstance(calls, asyncio.Future | CallFuture | Ref):
        raise TypeError("wait takes a list of calls; await a single one directly")
    given: list[Any] = list(calls)
    for call in given:
        if not isinstance(call, asyncio.Future | CallFuture | Ref):
            raise TypeError(
                f"wait takes calls, such as actor.method(), refs and tasks, not {type(call).__name__}"
            )
    enough, seconds = asyncio.get_running_loop().create_future(), checks.seconds("timeout", timeout)
    with counting(given, count, functools.partial(io_thread.wake_from_any_thread, enough)) as must_wait:
        if must_wait:
            for call in given:
                if isinstance(call, CallFromActor):
                    call._check_awaiting()
            await asyncio.wait([enough], timeout=seconds)
    return split_done(given)


@contextlib.contextmanager
def counting(calls: list[Any], count: int, on_enough: Callable[[object], object]) -> Iterator[bool]:
    """Call back, on any thread, once ``count`` of the calls have ended. Gives whether that is yet to come."""
    wanted = min(checks.count("count", count, minimum=0), len(calls))
    unfinished = [call for call in calls if not call.done()]
    missing = wanted - (len(calls) - len(unfinished))
    ended: set[int] = set()  # positions, since a call may be listed twice, and may report twice

    def note(position: int, call: object) -> None:
        ended.add(position)
        if len(ended) >= missing:
            on_enough(call)

    watched = [(call, functools.partial(note, n)) for n, call in enumerate(unfinished) if missing > 0]
    refs.waits.append(None)
    try:
        for call, watcher in watched:
            (call._watch if isinstance(call, CallFuture | Ref) else call.add_done_callback)(watcher)
        yield missing > 0
    finally:
        refs.waits.pop()
        for call, watcher in watched:
            (call._unwatch if isinstance(call, CallFuture | Ref) else call.remove_done_callback)(watcher)


def split_done(calls: list[Any]) -> tuple[list[Any], list[Any]]:
    done: list[Any] = []
    pending: list[Any] = []
    for call in calls:
        (done if call.done() else pending).append(call)
    return done, pending
