"""What `remote` makes of a class, and the handles of its actors."""

import functools
import inspect
from collections.abc import Mapping
from typing import Any, NoReturn, TypeVar

import asyncluster
from asyncluster import sync
from asyncluster.compat.ray import _hosted, _names, _options, _returns
from asyncluster.compat.ray._handles import ActorHandle, ActorMethod, is_living
from asyncluster.compat.ray._importing import not_covered_in
from asyncluster.compat.ray._refs import sending
from asyncluster.compat.ray._signatures import Signature
from asyncluster.compat.ray.exceptions import ActorAlreadyExistsError

__all__ = ["ActorClass", "ActorHandle", "ActorMethod", "exit_actor", "method"]

F = TypeVar("F")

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
        self.patches = {name: members[name] for name in functions if _is_patched_in(cls, members[name])}
        names = [name for name in (*functions, *_hosted.BUILT_IN) if name not in _NO_METHODS]
        listed = {name: _options.value(self.methods.get(name, {}), "num_returns", 1) for name in names}
        self.native: Any = asyncluster.remote_class(_hosted.host_class(cls.__name__, listed))

    def signature(self, name: str) -> Signature:
        if name not in self._signatures:
            is_plain = inspect.isfunction(member := inspect.getattr_static(self.cls, name, None))
            is_method = is_plain or isinstance(member, staticmethod | classmethod)
            self._signatures[name] = Signature(
                getattr(self.cls, name) if is_method else None, skips_self=is_plain
            )
        return self._signatures[name]


def _is_patched_in(cls: type, member: object) -> bool:
    """Whether the method was assigned to the class, so that importing that might not bring it."""
    if not inspect.isfunction(member) or (
        "<locals>" in member.__qualname__ and member.__module__ != "__main__"
    ):
        return False
    return not any(member.__qualname__.startswith(f"{base.__qualname__}.") for base in cls.__mro__)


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
        self.__module__ = cls.__module__

    def __class_getitem__(cls, item: object) -> type:
        return cls

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__"):
            raise AttributeError(name)
        # Pickle must not find a method under its name, since it is to travel with the globals that it uses.
        found = getattr(self.__ray_actor_class__, name)
        return functools.partial(found) if inspect.isfunction(found) else found

    def __getitem__(self, parameters: object) -> "ActorClass":
        return self

    __iter__ = None  # or `__getitem__` would make it an endless sequence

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
        full_name = _names.in_full(name, options.get("namespace"))
        if (found := _names.find_lasting(full_name)) is None:
            handle = self._create(full_name, args, kwargs)
            if is_living(handle._ray_native):  # which also has the master know the name before this returns
                return handle
            if (found := _names.find(full_name)) is None:  # else another process has just taken it
                return handle
        if not options.get("get_if_exists"):
            raise ActorAlreadyExistsError(
                f"the name {name!r} is taken; use ray.get_actor, or get_if_exists=True"
            )
        return ActorHandle(found, source.methods, self._shared_options(), source.signature)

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
        cls = source.native.options(
            **placing,
            name=full_name,
            detached=is_detached,
            counted=not is_detached,
            max_concurrency=_UNLIMITED if len(limits) > 1 else concurrency,
            max_restarts=_options.value(options, "max_restarts", 0),
            retry_calls=bool(options.get("max_task_retries")),
            max_pending_calls=pending if pending > 0 else _UNLIMITED,
            max_pending_bytes=_UNLIMITED,
        )
        with sending():
            native = cls(
                _hosted.Plan(source.cls, source.patches, source.is_async, limits, groups), *args, **kwargs
            )
        if full_name and not is_detached:
            _names.note_own(full_name, native)
        return ActorHandle(native, source.methods, self._shared_options(), source.signature)


def kill(actor: ActorHandle, *, no_restart: bool = True) -> None:
    if not isinstance(actor, ActorHandle):
        raise ValueError(
            f"kill takes an actor's handle, not {type(actor).__name__}; for a task, use ray.cancel"
        )
    if not no_restart:
        try:
            return sync.restart(actor._ray_native)
        except (ValueError, asyncluster.ActorDiedError):  # it has no max_restarts, or has ended
            pass
    sync.kill(actor._ray_native)


__getattr__ = not_covered_in(__name__)
