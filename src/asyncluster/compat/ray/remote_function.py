"""What `remote` makes of a function."""

import functools
from collections.abc import Callable, Mapping
from typing import Any, NoReturn

import asyncluster
from asyncluster.compat.ray import _groups, _job, _options, _returns
from asyncluster.compat.ray._importing import not_covered_in
from asyncluster.compat.ray._refs import ObjectRef
from asyncluster.compat.ray._signatures import Signature

__all__ = ["RemoteFunction"]

_WARM_SECONDS = 60  # Ray keeps its processes, and programs count on their imports being done


class _Source:
    """What a function shares with all that its ``options`` give, so that it goes to each process once."""

    def __init__(self, function: Callable[..., Any]) -> None:
        self.function, self.signature = function, Signature(function)
        self.shapes: dict[_returns.Returns, Any] = {}

    def native(self, returns: _returns.Returns) -> Any:
        if returns not in self.shapes:
            self.shapes[returns] = asyncluster.remote_function(_returns.shaped(self.function, returns))
        return self.shapes[returns]


class RemoteFunction:
    __name__: str

    def __init__(self, function: Callable[..., Any], options: Mapping[str, Any]) -> None:
        self._function, self._default_options = function, _options.checked(options, _options.OF_FUNCTIONS)
        self._job: _job.Job | None = None  # for which it was last prepared
        self.__name__ = getattr(function, "__name__", type(function).__name__)
        functools.update_wrapper(self, function, updated=())

    def __reduce__(self) -> tuple[Any, ...]:
        return RemoteFunction, (self._function, self._default_options)

    def __call__(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise TypeError(f"a remote function is not called directly; use {self.__name__}.remote(...)")

    def options(self, **options: Any) -> "RemoteFunction":
        other = RemoteFunction(self._function, {**self._default_options, **options})
        other._source = self._source
        return other

    def remote(self, /, *args: Any, **kwargs: Any) -> Any:
        if self._job is not _job.active or self._job is None:
            self._prepare()
        if kwargs or len(args) not in self._source.signature.counts:
            self._source.signature.check(args, kwargs)
        if self._returns == 1:
            return ObjectRef(self._send(*args, **kwargs), self.__name__)
        return _returns.call(self._send_for_object_ref, self._returns, args, kwargs)

    @functools.cached_property
    def _source(self) -> _Source:
        """Not in the constructor: a function that is being unpickled is not whole yet."""
        return _Source(self._function)

    def _send_for_object_ref(self, /, *args: Any, **kwargs: Any) -> ObjectRef:
        return ObjectRef(self._send(*args, **kwargs), self.__name__)

    def _prepare(self) -> None:
        job, options = _job.current(), self._default_options
        self._returns = _options.value(options, "num_returns", _returns.default_for(self._function))
        placing, retries = _options.placing(options, 1), _options.value(options, "max_retries", 3)
        native = self._source.native(self._returns).options(
            **placing.native,
            retries=retries,
            retry_on=_options.retried_types(options) if retries else (),
            max_calls=_options.value(options, "max_calls", int("GPU" in placing.demand)) or None,
            **({"max_idle": _WARM_SECONDS} if placing.demand.keys() <= {"CPU"} else {}),
        )
        senders = [native.options(on=site).ref if site else native.ref for site in placing.sites]
        self._send = senders[0]
        if (group := placing.group) and len(senders) > 1:
            self._send = lambda *args, **kwargs: senders[_groups.next_turn(group) % len(senders)](
                *args, **kwargs
            )
        self._job = job


__getattr__ = not_covered_in(__name__)
