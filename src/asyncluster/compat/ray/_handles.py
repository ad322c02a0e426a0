"""The handles of actors, and their methods."""

import functools
import weakref
from collections.abc import Callable, Mapping
from typing import Any, NoReturn

import asyncluster
from asyncluster import Ref, sync
from asyncluster.compat.ray import _groups, _hosted, _options, _returns
from asyncluster.compat.ray._importing import describe_gap
from asyncluster.compat.ray._refs import ObjectRef
from asyncluster.compat.ray._signatures import Signature
from asyncluster.compat.ray.exceptions import PendingCallsLimitExceeded

MethodOptions = Mapping[str, Mapping[str, Any]]  # by name, for those that have any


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
        return isinstance(error, asyncluster.ActorDiedError) and is_living(native)

    again = functools.partial(send, *map(frozen, args), **{key: frozen(kwargs[key]) for key in kwargs})
    return _returns.with_retries(again, options["max_task_retries"], is_worth_it)


def is_living(native: Any) -> bool:
    try:
        return sync.info(native).state != "dead"
    except asyncluster.ClusterError:
        return False


class ActorHandle:
    """``_native`` is asyncluster's handle. ``shared`` has the options that all its methods begin with."""

    def __init__(
        self,
        native: Any,
        methods: MethodOptions,
        shared: Mapping[str, Any],
        signatures: Callable[[str], Signature] | None = None,
    ) -> None:
        self._native, self._methods, self._shared, self._signatures = native, methods, shared, signatures

    def __class_getitem__(cls, item: object) -> type:
        return cls

    def __getattr__(self, name: str) -> ActorMethod:
        if "_native" not in vars(self) or name not in _listed_methods(self._native):
            raise AttributeError(f"the actor has no method {name!r}")
        signature = self._signatures(name) if self._signatures else Signature(None)
        found = vars(self)[name] = ActorMethod(
            self._native, name, {**self._shared, **self._methods.get(name, {})}, signature
        )
        return found

    def __dir__(self) -> list[str]:
        return list(_listed_methods(self._native))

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


_listings: "weakref.WeakKeyDictionary[type, dict[str, _returns.Returns]]" = weakref.WeakKeyDictionary()


def _listed_methods(native: Any) -> dict[str, _returns.Returns]:
    """Return the ``num_returns`` of each method that a native handle knows of."""
    if (kind := type(native)) not in _listings:
        wires = [name for name in dir(native) if not name.startswith(("__", "_asyncluster"))]
        _listings[kind] = dict(map(_hosted.parse, wires))
    return _listings[kind]


def handle_of(native: Any) -> ActorHandle:
    """For an actor whose class this process may not have."""
    listed = _listed_methods(native)
    return ActorHandle(native, {name: {"num_returns": n} for name, n in listed.items() if n != 1}, {})
