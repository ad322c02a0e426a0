"""`ObjectRef`, which is a `Ref` that raises Ray's exceptions; and `get` and `put`."""

import asyncio
import concurrent.futures
import time
from collections.abc import Generator
from math import inf
from types import GenericAlias
from typing import Any

import asyncluster
from asyncluster import Ref
from asyncluster.compat.ray import _job
from asyncluster.compat.ray.exceptions import GetTimeoutError, TaskCancelledError, translate

_FIRST_LOOK_SECONDS, _LAST_LOOK_SECONDS = 0.1, 1.0  # between looks for a failure further down a list


class ObjectRef:
    """``ref`` is the native one. ``call`` is what to cancel in its place, if that is another."""

    __slots__ = ("__weakref__", "_call", "_is_method", "_name", "ref")
    __class_getitem__: Any = classmethod(GenericAlias)

    def __init__(self, ref: Ref, name: str = "", is_method: bool = False, call: Ref | None = None) -> None:
        self.ref, self._name, self._is_method, self._call = ref, name, is_method, call

    def __repr__(self) -> str:
        return f"ObjectRef({self.hex()})"

    def __eq__(self, other: object) -> bool:
        return self.ref == other.ref if isinstance(other, ObjectRef) else NotImplemented

    def __hash__(self) -> int:
        return hash(self.ref)

    def __reduce__(self) -> tuple[Any, ...]:
        return ObjectRef, (self.ref, self._name, self._is_method)

    def binary(self) -> bytes:
        return self.ref.id

    def hex(self) -> str:
        return self.ref.id.hex()

    def result(self, timeout: float | None = None) -> Any:
        """As `Ref.result`, for native code that is given one of these."""
        try:
            return self.ref.result(timeout)
        except Exception as error:
            if type(error) is TimeoutError and error.__cause__ is None:
                raise GetTimeoutError(f"{self} was not ready in time") from None
            raise translate(error, self._name, is_method=self._is_method) from None

    def __await__(self) -> Generator[Any, None, Any]:
        try:
            return (yield from self.ref.__await__())
        except asyncio.CancelledError as error:
            if (task := asyncio.current_task()) and task.cancelling():
                raise
            raise TaskCancelledError(str(error)) from None
        except Exception as error:
            raise translate(error, self._name, is_method=self._is_method) from None

    def future(self) -> concurrent.futures.Future[Any]:
        """Return a future of its value. Cancelling that leaves the task alone."""

        def finish(_: Ref) -> None:
            if future.set_running_or_notify_cancel():
                try:
                    future.set_result(self.result())
                except Exception as error:
                    future.set_exception(error)

        future: concurrent.futures.Future[Any] = concurrent.futures.Future()
        self.ref.add_done_callback(finish)
        return future

    def as_future(self) -> asyncio.Future[Any]:
        return asyncio.wrap_future(self.future())


Ref.register(ObjectRef, lambda given: given.ref)


def has_failed(ref: Ref, timeout: float | None = None) -> bool:
    """Wait for it, and return whether it has an exception or was cancelled."""
    try:
        return ref.exception(timeout) is not None
    except concurrent.futures.CancelledError:
        return True


def put(value: object, *, _owner: object = None) -> ObjectRef:
    if isinstance(value, ObjectRef):
        raise TypeError("this is an ObjectRef already; to store the ref itself, put it in a list")
    _job.current()
    return ObjectRef(asyncluster.put(value))


def get(object_refs: Any, *, timeout: float | None = None) -> Any:
    """Return the value of a ref, or those of a list of refs. A failure of any ends the wait for all."""
    if type(object_refs) is ObjectRef and timeout is None:
        return object_refs.result()
    if not isinstance(object_refs, list):
        if hasattr(object_refs, "completed"):  # a generator is its own value
            return object_refs
        if not isinstance(object_refs, ObjectRef | Ref):
            raise ValueError(f"get takes an ObjectRef or a list of them, not {type(object_refs).__name__}")
        return get([object_refs], timeout=timeout)[0]
    refs = [each if type(each) is ObjectRef else as_object_ref(each) for each in object_refs]
    _wait_for_all(refs, inf if timeout is None else timeout)
    return [each.result() for each in refs]


def as_object_ref(given: object) -> ObjectRef:
    if not isinstance(given, ObjectRef | Ref):
        raise TypeError(f"expected an ObjectRef, not {type(given).__name__}")
    return given if isinstance(given, ObjectRef) else ObjectRef(given)


def _wait_for_all(refs: list[ObjectRef], timeout: float) -> None:
    if timeout < 0:
        raise ValueError(f"timeout must be 0 or more seconds, or None; not {timeout!r}")
    deadline, patience = time.monotonic() + timeout, _FIRST_LOOK_SECONDS
    for index, each in enumerate(refs):
        while not _has_ended(each, patience if timeout == inf else _within(deadline, patience)):
            if time.monotonic() >= deadline:
                raise GetTimeoutError(f"{each} was not ready within {timeout:g} s")
            for later in refs[index + 1 :]:
                _has_ended(later, 0)
            patience = min(2 * patience, _LAST_LOOK_SECONDS)


def _within(deadline: float, seconds: float) -> float:
    return max(min(seconds, deadline - time.monotonic()), 0)


def _has_ended(given: ObjectRef, seconds: float) -> bool:
    """Wait that long for it, and raise its failure if it has one."""
    try:
        if given.ref.exception(seconds) is None:
            return True
    except TimeoutError:
        return False
    except concurrent.futures.CancelledError:
        pass
    return bool(given.result())
