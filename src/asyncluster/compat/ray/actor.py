"""What `remote` makes of a class, and the handles of its actors."""

import functools
import inspect
from collections.abc import Mapping
from typing import Any, NoReturn, TypeVar

import asyncluster
from asyncluster import Ref, Slot, sync
from asyncluster.compat.ray import _groups, _hosted, _job, _options, _returns
from asyncluster.compat.ray._importing import describe_gap, not_covered_in
from asyncluster.compat.ray._refs import ObjectRef
from asyncluster.compat.ray._signatures import Signature
from asyncluster.compat.ray.exceptions import ActorAlreadyExistsError, PendingCallsLimitExceeded

__all__ = ["ActorClass", "ActorHandle", "ActorMethod", "exit_actor", "method"]

F = TypeVar("F")
MethodOptions = Mapping[str, Mapping[str, Any]]  # by name, for those that have any

_UNLIMITED = 10**12
_OPTIONS = "__ray_method_options__"


def method(function: Any = None, /, **options: Any) -> Any:
    """Give one method of an actor's class options of its own."""

    def decorate(function: F) -> F:
        setattr(function, _OPTIONS, _options.checked(options, _options.OF_METHODS))
        return function

    return decorate if function is None else decorate(function)


def exit_actor() -> NoReturn:
    """Inside an actor: end it for good."""
    try:
        asyncluster.stop_here()
    except RuntimeError:
        raise TypeError("exit_actor is for an actor's methods; from outside, use ray.kill") from None


class ActorMethod:
    def __init__(self, native: Any, name: str, options: Mapping[str, Any], signature: Signature) -> None:
        self._native, self._method_name, self._options, self._signature = native, name, options, signature
        self._returns = _options.value(options, "num_returns", 1)
        self._send = getattr(native, _hosted.wire_name(name, self._returns)).ref
        if options.get("max_task_retries") and (options.get("retry_exceptions") or not options.get("resent")):
            self._send = functools.partial(_send_with_retries, native, self._send, options)

    def __call__(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise TypeError(f"an actor's method is not called directly; use {self._method_name}.remote(...)")

    def __reduce__(self) -> tuple[Any, ...]:
        return ActorMethod, (self._native, self._method_name, self._options, Signature(None))

    def options(self, **options: Any) -> "ActorMethod":
        if options.get("concurrency_group"):
            raise NotImplementedError(describe_gap("a concurrency_group for one call"))
        merged = {**self._options, **_options.checked(options, _options.OF_METHODS)}
        return ActorMethod(self._native, self._method_name, merged, self._signature)

    def remote(self, /, *args: Any, **kwargs: Any) -> Any:
        if kwargs or len(args) not in self._signature.counts:
            self._signature.check(args, kwargs)
        try:
            if self._returns == 1:
                return ObjectRef(self._send(*args, **kwargs), self._method_name, True)
            return _returns.call(self._send_for_object_ref, self._returns, args, kwargs)
        except asyncluster.ResourceError as error:
            raise PendingCallsLimitExceeded(str(error)) from None

    def _send_for_object_ref(self, /, *args: Any, **kwargs: Any) -> ObjectRef:
        return ObjectRef(self._send(*args, **kwargs), self._method_name, True)


def _send_with_retries(
    native: Any, send: Any, options: Mapping[str, Any], /, *args: Any, **kwargs: Any
) -> Ref:
    """For the retries that the native actor does not make by itself."""

    def frozen(value: object) -> object:
        return value if isinstance(value, ObjectRef | Ref) else asyncluster.put(value)

    def is_worth_it(error: BaseException) -> bool:
        if error.__cause__:
            return isinstance(error, _options.retried_types(options))
        return isinstance(error, asyncluster.ActorDiedError) and _is_living(native)

    again = functools.partial(send, *map(frozen, args), **{key: frozen(kwargs[key]) for key in kwargs})
    return _returns.with_retries(again, options["max_task_retries"], is_worth_it)


def _is_living(native: Any) -> bool:
    try:
        return sync.info(native).state != "dead"
    except asyncluster.ClusterError:
        return False


class ActorHandle:
    """``_native`` is asyncluster's handle. ``shared`` has the options that all its methods begin with."""

    def __init__(
        self, native: Any, methods: MethodOptions, shared: Mapping[str, Any], owner: "_Source | None" = None
    ) -> None:
        self._native, self._methods, self._shared, self._owner = native, methods, shared, owner

    def __class_getitem__(cls, item: object) -> type:
        return cls

    def __getattr__(self, name: str) -> ActorMethod:
        if "_native" not in vars(self) or name not in _listed_methods(type(self._native), self._native):
            raise AttributeError(f"the actor has no method {name!r}")
        signature = self._owner.signature(name) if self._owner else Signature(None)
        found = vars(self)[name] = ActorMethod(
            self._native, name, {**self._shared, **self._methods.get(name, {})}, signature
        )
        return found

    def __dir__(self) -> list[str]:
        return list(_listed_methods(type(self._native), self._native))

    def __repr__(self) -> str:
        return f"Actor{self._native!r}"

    def __eq__(self, other: object) -> bool:
        return bool(self._native == other._native) if isinstance(other, ActorHandle) else NotImplemented

    def __hash__(self) -> int:
        return hash(self._native)

    def __reduce__(self) -> tuple[Any, ...]:
        return ActorHandle, (self._native, self._methods, self._shared)

    @functools.cached_property
    def _actor_id(self) -> _groups.Id:
        return _groups.Id(sync.info(self._native).job_id)


_listings: dict[type, dict[str, _returns.Returns]] = {}


def _listed_methods(kind: type, native: Any) -> dict[str, _returns.Returns]:
    """Return the ``num_returns`` of each method that a native handle knows of."""
    if kind not in _listings:
        wires = [name for name in dir(native) if not name.startswith(("__", "_asyncluster"))]
        _listings[kind] = dict(map(_hosted.parse, wires))
    return _listings[kind]


def handle_of(native: Any) -> ActorHandle:
    """For an actor whose class this process may not have."""
    listed = _listed_methods(type(native), native)
    return ActorHandle(native, {name: {"num_returns": n} for name, n in listed.items() if n != 1}, {})


class _Source:
    """What a class shares with all that its ``options`` give."""

    def __init__(self, cls: type) -> None:
        self.cls = cls
        self._signatures: dict[str, Signature] = {}
        members = {name: member for base in reversed(cls.__mro__[:-1]) for name, member in vars(base).items()}
        functions = {
            name: getattr(cls, name)
            for name, member in members.items()
            if isinstance(member, staticmethod | classmethod) or inspect.isfunction(member)
        }
        self.is_async = any(map(_returns.is_async, functions.values()))
        self.methods: dict[str, dict[str, Any]] = {}
        for name, function in functions.items():
            default = _returns.default_for(function)
            if options := ({} if default == 1 else {"num_returns": default}) | getattr(
                function, _OPTIONS, {}
            ):
                self.methods[name] = options
        names = [name for name in (*functions, *_hosted.BUILT_IN) if name not in _NO_METHODS]
        listed = {name: _options.value(self.methods.get(name, {}), "num_returns", 1) for name in names}
        self.native = asyncluster.remote_class(_hosted.host_class(cls.__name__, listed))

    def signature(self, name: str) -> Signature:
        if name not in self._signatures:
            is_plain = inspect.isfunction(member := inspect.getattr_static(self.cls, name, None))
            is_method = is_plain or isinstance(member, staticmethod | classmethod)
            self._signatures[name] = Signature(
                getattr(self.cls, name) if is_method else None, skips_self=is_plain
            )
        return self._signatures[name]


# Python and libraries look these up on an instance, and would take a handle's for its own.
_NO_METHODS = {
    *("__getstate__", "__setstate__", "__copy__", "__deepcopy__", "__getnewargs__", "__getnewargs_ex__"),
    *("__array__", "__init__", "__new__"),
}


class ActorClass:
    """Its other attributes are those of the plain class."""

    def __init__(self, cls: type, options: Mapping[str, Any]) -> None:
        self.__ray_actor_class__, self._default_options = cls, _options.checked(options, _options.OF_ACTORS)
        self.__name__, self.__qualname__, self.__doc__ = cls.__name__, cls.__qualname__, cls.__doc__

    def __class_getitem__(cls, item: object) -> type:
        return cls

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__"):
            raise AttributeError(name)
        return getattr(self.__ray_actor_class__, name)

    def __reduce__(self) -> tuple[Any, ...]:
        return ActorClass, (self.__ray_actor_class__, self._default_options)

    def __call__(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise TypeError(f"an actor's class is not called directly; use {self.__name__}.remote(...)")

    def __mro_entries__(self, bases: object) -> NoReturn:
        raise TypeError(
            f"{self.__name__} is an actor's class; subclass the plain one, and decorate the subclass"
        )

    @functools.cached_property
    def _source(self) -> _Source:
        return _Source(self.__ray_actor_class__)

    def options(self, **options: Any) -> "ActorClass":
        other = ActorClass(self.__ray_actor_class__, {**self._default_options, **options})
        other._source = self._source
        return other

    def remote(self, /, *args: Any, **kwargs: Any) -> ActorHandle:
        options, source = self._default_options, self._source
        source.signature("__init__").check(args, kwargs)
        if (name := options.get("name")) is None:
            if options.get("get_if_exists"):
                raise ValueError("get_if_exists goes by the actor's name; give it one with name=")
            return self._create(None, args, kwargs)
        full_name = _full_name(name, options.get("namespace"))
        if (found := _find(full_name)) is None:
            handle = self._create(full_name, args, kwargs)
            if _is_living(handle._native):  # which also has the master know the name before this returns
                return handle
            if (found := _find(full_name)) is None:  # else another process has just taken it
                return handle
        if not options.get("get_if_exists"):
            raise ActorAlreadyExistsError(
                f"the name {name!r} is taken; use ray.get_actor, or get_if_exists=True"
            )
        return ActorHandle(found, source.methods, self._shared_options(), source)

    def _shared_options(self) -> dict[str, Any]:
        retries = self._default_options.get("max_task_retries")
        return {"max_task_retries": retries, "resent": True} if retries else {}

    def _create(self, full_name: str | None, args: tuple[Any, ...], kwargs: dict[str, Any]) -> ActorHandle:
        options, source = self._default_options, self._source
        if options.get("lifetime") not in (None, "detached", "non_detached"):
            raise ValueError(
                f"lifetime must be 'detached', 'non_detached' or None, not {options['lifetime']!r}"
            )
        asks = any(options.get(each) is not None for each in ("num_gpus", "resources", "memory"))
        placing = _options.placing(options, int(asks), options.get("name"))
        concurrency = _options.value(options, "max_concurrency", 1000 if source.is_async else 1)
        limits = {None: concurrency, **_options.value(options, "concurrency_groups", {})}
        groups = {
            name: group for name, each in source.methods.items() if (group := each.get("concurrency_group"))
        }
        if unknown := set(groups.values()) - limits.keys():
            raise ValueError(
                f"the concurrency group {min(unknown)!r} is not in the class's concurrency_groups"
            )
        is_detached, pending = (
            options.get("lifetime") == "detached",
            _options.value(options, "max_pending_calls", -1),
        )
        native = source.native.options(
            **placing.native,
            on=(site := placing.sites[0]),
            name=full_name,
            detached=is_detached,
            counted=not is_detached,
            max_concurrency=_UNLIMITED if len(limits) > 1 else concurrency,
            max_restarts=_options.value(options, "max_restarts", 0),
            retry_calls=bool(options.get("max_task_retries")),
            max_pending_calls=pending if pending > 0 else _UNLIMITED,
            max_pending_bytes=_UNLIMITED,
        )(_hosted.Plan(source.cls, source.is_async, limits, groups), *args, **kwargs)
        if isinstance(site, Slot):
            _groups.move_in(native, site, placing.demand)
        return ActorHandle(native, source.methods, self._shared_options(), source)


def _full_name(name: str, namespace: str | None) -> str:
    if not (isinstance(name, str) and name):
        raise ValueError(f"an actor's name is a string that is not empty, unlike {name!r:.200}")
    root = "/" if _job.client().namespace else ""
    return f"{root}{_job.check_namespace(namespace) or _job.current().namespace}/{name}"


def _find(full_name: str) -> Any:
    try:
        return sync.get_actor(full_name)
    except LookupError:
        return None


def get_actor(name: str, namespace: str | None = None) -> ActorHandle:
    """Return the Ray actor that has this name, or else the native one."""
    if (found := _find(_full_name(name, namespace))) is None and (
        namespace or (found := _find(name)) is None
    ):
        raise ValueError(
            f"no actor is named {name!r} in the namespace {namespace or _job.current().namespace!r}"
        )
    return handle_of(found)


def list_named_actors(all_namespaces: bool = False) -> list[Any]:
    own, found = _job.client().namespace, []
    for actor in _job.client().status().actors:
        if name := actor.name:
            full_name = name if not own else name[1:] if name.startswith("/") else f"{own}/{name}"
            namespace, _, name = full_name.partition("/") if "/" in full_name else ("", "", full_name)
            found.append({"name": name, "namespace": namespace})
    return (
        found
        if all_namespaces
        else [each["name"] for each in found if each["namespace"] == _job.current().namespace]
    )


def kill(actor: ActorHandle, *, no_restart: bool = True) -> None:
    if not isinstance(actor, ActorHandle):
        raise ValueError(
            f"kill takes an actor's handle, not {type(actor).__name__}; for a task, use ray.cancel"
        )
    if not no_restart:
        try:
            return sync.restart(actor._native)
        except (ValueError, asyncluster.ActorDiedError):  # it has no max_restarts, or has ended
            pass
    _groups.move_out(actor._native)
    sync.kill(actor._native)


__getattr__ = not_covered_in(__name__)
