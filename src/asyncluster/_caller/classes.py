"""What `remote_class` makes of a class."""

import dataclasses
import functools
import inspect
import secrets
from collections.abc import Mapping, Sequence
from datetime import timedelta
from typing import Any, Generic, TypeVar, cast

from msgspec.structs import replace

from asyncluster._caller import deadlock, handles, introspection, preamble, refs, session
from asyncluster._caller.link import living_by_name
from asyncluster._caller.options import Options
from asyncluster._caller.specs import make_spec
from asyncluster._caller.waiters import BLOCKING
from asyncluster._runtime import io_thread, namespaces
from asyncluster._serialization import definitions, values
from asyncluster._serialization.parcels import unwrap
from asyncluster._wire import calls
from asyncluster._wire import messages as m
from asyncluster._wire.causes import Code, because
from asyncluster.errors import ResourceError

MAX_KEPT_CONSTRUCTOR_BYTES = 32 << 20

H = TypeVar("H")

_METHOD_WRAPPERS = (classmethod, staticmethod, functools.partialmethod, functools.singledispatchmethod)


class RemoteClass(Generic[H]):
    """A decorated class. Calling it creates an actor; its other attributes are the plain class's."""

    __asyncluster_original__: type
    _asyncluster_options: Options
    _asyncluster_face: str

    def __init__(self, cls: type, options: Options, face: str) -> None:
        vars(self).update(
            {name: getattr(cls, name) for name in ("__module__", "__name__", "__qualname__", "__doc__")},
            # For `Base.__init__(self)` in a subclass. Looked up late: an arriving class has no methods yet.
            __init__=lambda *args, **kwargs: cls.__init__(*args, **kwargs),  # type: ignore[misc]
            __wrapped__=cls,
            __asyncluster_original__=cls,
            _asyncluster_options=options,
            _asyncluster_face=face,
        )
        introspection.decorated[cls] = None

    def options(self, **options: Any) -> "RemoteClass[H]":
        """Return the same class with these options in place of its own."""
        merged = self._asyncluster_options.updated(options)
        return RemoteClass(self.__asyncluster_original__, merged, self._asyncluster_face)

    def __call__(self, /, *args: Any, **kwargs: Any) -> H:
        options, face = self._asyncluster_options, self._asyncluster_face
        options.check_together()
        name = _in_namespace(options).name
        if options.get_if_exists and (known := living_by_name(name)) and not known.gang:
            return cast(H, known.handle(face))
        link = handles.link_of(
            handle := create(self.__asyncluster_original__, options, face, args, kwargs)[0]
        )
        try:
            if face == BLOCKING:
                assert link.constructed
                link.constructed.result()
        except KeyboardInterrupt:  # a REPL would keep the handle in its last traceback
            if not options.get_if_exists:  # it may be another's
                link.end(because(Code.INTERRUPTED), graceful=False)
            raise
        return cast(H, handle)

    def __repr__(self) -> str:
        return f"<remote class {values.type_name(self.__asyncluster_original__)}>"

    def __reduce__(self) -> tuple[Any, ...]:
        cls = definitions.ClassByName(self.__asyncluster_original__)
        return RemoteClass, (cls, self._asyncluster_options, self._asyncluster_face)

    def __copy__(self) -> "RemoteClass[H]":
        return self

    def __deepcopy__(self, memo: object) -> "RemoteClass[H]":
        return self

    # Wherever else a class is expected, the plain one stands in.

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__"):
            raise AttributeError(name)
        if name == "remote" and not hasattr(self.__asyncluster_original__, name):
            raise AttributeError(f"there is no .remote here; create the actor with {self.__name__}(...)")
        return getattr(self.__asyncluster_original__, name)

    def __setattr__(self, name: str, value: object) -> None:
        setattr(self.__asyncluster_original__, name, value)

    def __getitem__(self, parameters: object) -> "RemoteClass[H]":
        cast(Any, self.__asyncluster_original__)[parameters]  # which raises unless the class is generic
        return self

    __iter__ = None  # or `__getitem__` would make it an endless sequence

    def __mro_entries__(self, bases: tuple[object, ...]) -> tuple[type, ...]:
        return (self.__asyncluster_original__,)

    def __instancecheck__(self, instance: object) -> bool:
        return isinstance(instance, self.__asyncluster_original__)

    def __subclasscheck__(self, subclass: type) -> bool:
        return issubclass(plain_class(subclass), self.__asyncluster_original__)

    def __or__(self, other: Any) -> Any:
        return self.__asyncluster_original__ | other

    def __ror__(self, other: Any) -> Any:
        return other | self.__asyncluster_original__


def create(
    cls: type,
    options: Options,
    face: str,
    args: Sequence[Any],
    kwargs: Mapping[str, Any],
    gang: tuple[int, str] | None = None,
    kind: str = "actor",
) -> list[handles.Handle]:
    """Ask for one actor; or for a gang, of this size and placement."""
    current, job_id = session.current(), secrets.token_hex(16)
    extras: calls.Extras = None
    args, kwargs = tuple(map(refs.as_argument, args)), {key: refs.as_argument(kwargs[key]) for key in kwargs}
    needs = [each for each in (*args, *kwargs.values()) if type(each) is refs.Ref and not each.done()]
    if face == BLOCKING:
        io_thread.check_may_block()
        deadlock.check_needs(needs)
        extras = {calls.BLOCKED: deadlock.check_blocking(job_id)}
    constructor = values.dumps((preamble.make(current.membership), cls, args, kwargs), (), _name_parts)
    kept, held = None, unwrap(constructor[0])[1]
    if options.max_restarts:
        kept, constructor = _keep_for_restarts(cls, constructor), ((), ())
    request = _request(
        cls, _in_namespace(options), face, job_id, kept, gang, kind, lacks_arguments=bool(needs)
    )
    members = [request.ref.member(rank) for rank in range(gang[0])] if gang else [request.ref]
    created = [handles.first_handle(ref, face, cls) for ref in members]
    links = [handles.link_of(handle) for handle in created]
    try:
        for link in links:
            if deadlock.hosted and deadlock.hosted.children is not None and not options.detached:
                deadlock.hosted.children.append(link)
            link.create(replace(request, ref=link.ref), constructor, extras)
            if needs:
                refs.once_done(needs, functools.partial(current.order, m.ArgumentsDone(link.ref.job_id)))
        if kept and held:
            current.pin(job_id, held)
    except KeyboardInterrupt:
        if links[0].constructed and not options.get_if_exists:
            links[0].end(because(Code.INTERRUPTED), graceful=False)
        raise
    return created


def _in_namespace(options: Options) -> Options:
    if not (namespace := session.current().membership.namespace):
        return options
    name, restore = options.name, options.restore
    return dataclasses.replace(
        options,
        name=name and namespaces.full(namespace, name),
        restore=namespaces.full_ref(namespace, restore) if isinstance(restore, str) else restore,
    )


def _request(
    cls: type,
    options: Options,
    face: str,
    job_id: str,
    constructor: bytes | None,
    gang: tuple[int, str] | None,
    kind: str,
    *,
    lacks_arguments: bool,
) -> m.Create:
    every = options.checkpoint_every
    ref = m.ActorRef(
        job_id,
        cls.__name__,
        _method_names(cls),
        face,
        options.max_pending_calls,
        options.max_pending_bytes,
        options.prefetch,
        options.max_restarts,
        options.retry_calls,
        options.name,
        kind,
        m.GangRef(job_id, 0, *gang, options.name) if gang else None,
        options.counted,
    )
    spec = replace(
        make_spec(options, session.current().membership),
        max_concurrency=options.max_concurrency,
        constructor=constructor,
        checkpoint_calls=every if isinstance(every, int) else None,
        checkpoint_seconds=every.total_seconds() if isinstance(every, timedelta) else None,
        restore=options.restore,
        keep_checkpoints=options.keep_checkpoints,
        timeout=options.timeout,
    )
    return m.Create(
        ref,
        spec,
        options.n_gpu,
        options.resources,
        options.detached,
        options.placement_timeout,
        options.get_if_exists and not gang,
        lacks_arguments,
        **options.site,
    )


def _name_parts(constructor: tuple[Any, ...]) -> dict[str, object]:
    steps, cls, args, kwargs = constructor
    return {**values.name_arguments((args, kwargs)), cls.__name__: cls, "setup": steps}


def _keep_for_restarts(cls: type, constructor: values.Encoded) -> bytes:
    """The master and the worker hold these bytes, since the creator may be gone by then."""
    size = values.size_of(constructor)
    if size > MAX_KEPT_CONSTRUCTOR_BYTES:
        raise ResourceError(
            f"with max_restarts, {cls.__name__} and its constructor's arguments may take "
            f"{MAX_KEPT_CONSTRUCTOR_BYTES >> 20} MiB, and these take {size / 2**20:.0f} MiB; "
            "pass the large ones as refs from put(), or add them to client.store and use restore="
        )
    return values.pack(constructor)


def plain_class(cls: object) -> type:
    if isinstance(cls, RemoteClass):
        return cls.__asyncluster_original__
    if inspect.isroutine(cls) or hasattr(cls, definitions.ORIGINAL):
        name = getattr(cls, "__name__", cls)
        raise TypeError(f"remote_class is for classes, and {name} is a function; use remote_function")
    if not isinstance(cls, type):
        raise TypeError(f"expected a class, not {cls!r}; options go by keyword, as in remote_class(n_cpu=2)")
    return cls


def decorate(cls: object, face: str, given: Mapping[str, Any]) -> Any:
    """`remote_class`, bare or called."""
    options = Options().updated(given)
    if cls is None:
        return lambda cls: RemoteClass(plain_class(cls), options, face)
    return RemoteClass(plain_class(cls), options, face)


def _method_names(cls: type) -> tuple[str, ...]:
    members = {name: member for base in reversed(cls.__mro__) for name, member in vars(base).items()}
    return tuple(
        name
        for name, member in members.items()
        if not name.startswith("__")
        and (isinstance(member, _METHOD_WRAPPERS) or (callable(member) and hasattr(type(member), "__get__")))
    )
