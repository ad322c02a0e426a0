"""xparl's decorator."""

import contextlib
from typing import Any

from asyncluster import sync
from asyncluster._caller import session
from asyncluster._caller.classes import RemoteClass, _method_names, plain_class
from asyncluster._caller.handles import Handle
from asyncluster._code import local
from asyncluster._runtime import checks
from asyncluster._serialization import definitions
from asyncluster.compat.parl import _client, _hosted
from asyncluster.compat.parl._proxies import BlockingProxy, FutureProxy, Proxy

_OPTIONS = ("max_memory", "wait", "n_gpu")


def remote_class(*args: Any, **options: Any) -> Any:
    """Make a class's instances actors. Use it bare, or with these options:

    - ``max_memory=None``: MiB above the idle job. The call that goes over returns, and the actor ends.
    - ``wait=True``: with False, creating returns at once and methods return `FutureObject`s.
    - ``n_gpu=0``: GPUs to hold, in place of a CPU.
    """
    for name in options:
        if name not in _OPTIONS:
            raise AssertionError(f"{name!r} is not an option of parl.remote_class: {', '.join(_OPTIONS)} are")
    limit = options.get("max_memory")
    max_memory = None if limit is None else checks.amount("max_memory", limit)
    wait, n_gpu = bool(options.get("wait", True)), options.get("n_gpu") or 0

    def decorate(cls: object) -> Any:
        if not isinstance(cls, type | RemoteClass):
            raise AssertionError(f"parl.remote_class decorates classes, and {cls!r} is none")
        return _decorated(plain_class(cls), max_memory, wait, n_gpu)

    return decorate(args[0]) if len(args) == 1 and callable(args[0]) else decorate


def _decorated(cls: Any, max_memory: float | None, wait: bool, n_gpu: float) -> Any:
    if _hosted.is_inside_actor():
        cls._original = cls  # a module that says `class B(A._original)` is imported here too
        return cls
    return LegacyClass(cls, max_memory, wait, n_gpu)


class LegacyClass(RemoteClass[Any]):
    """A decorated class. ``_original`` is the plain one."""

    _xparl_options: tuple[float | None, bool, float]
    _xparl_wrapper: RemoteClass[Handle]

    def __init__(self, cls: type, max_memory: float | None, wait: bool, n_gpu: float) -> None:
        wrapper = sync.remote_class(
            type(cls.__name__, (_hosted.Hosted,), {"__module__": _hosted.__name__}),
            wait=False,
            n_cpu=0 if n_gpu else 1,
            n_gpu=n_gpu,
            env={_hosted.MARK_VARIABLE: "True"},
        )
        super().__init__(cls, wrapper._asyncluster_options, wrapper._asyncluster_face)
        vars(self).update(_original=cls, _xparl_options=(max_memory, wait, n_gpu), _xparl_wrapper=wrapper)

    @property
    def options(self) -> Any:
        """No name is reserved here."""
        return self._original.options

    def __call__(self, /, *args: Any, **kwargs: Any) -> Proxy:
        for name in kwargs:
            _hosted.check_not_reserved(name)
        _client.check_connected()
        cls, (max_memory, wait, _) = self._original, self._xparl_options
        special = (name for base in cls.__mro__[:-1] for name, each in vars(base).items() if callable(each))
        methods = frozenset([*_method_names(cls), *(name for name in special if name.startswith("__"))])

        def create() -> Handle:
            shipped = session.current().membership.shipped
            place = shipped.cwd if shipped else None  # a LocalCluster ships nothing
            arrival = _hosted.Arrival(place, local.local_code().import_paths, max_memory)
            with local.hidden() if shipped else contextlib.nullcontext():
                return self._xparl_wrapper(arrival, cls, methods, args, kwargs)

        proxy = (BlockingProxy if wait else FutureProxy)(cls, methods)
        proxy._xparl_start(create)
        return proxy

    def __reduce__(self) -> tuple[Any, ...]:
        return _decorated, (definitions.ClassByName(self._original), *self._xparl_options)

    def __instancecheck__(self, instance: object) -> bool:
        cls = instance._xparl_class if isinstance(instance, Proxy) else type(instance)
        return issubclass(cls, self._original)
