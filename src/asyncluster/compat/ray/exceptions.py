"""Ray's exceptions, and which of them each of asyncluster's becomes."""

import concurrent.futures
import contextlib
import functools
from types import GetSetDescriptorType, MemberDescriptorType
from typing import Any

import asyncluster
from asyncluster.compat.ray._importing import not_covered_in

__all__ = [
    "ActorAlreadyExistsError",
    "ActorDiedError",
    "ActorUnavailableError",
    "ActorUnschedulableError",
    "GetTimeoutError",
    "LocalRayletDiedError",
    "NodeDiedError",
    "ObjectLostError",
    "ObjectStoreFullError",
    "OutOfDiskError",
    "OutOfMemoryError",
    "OwnerDiedError",
    "PendingCallsLimitExceeded",
    "RayActorError",
    "RayError",
    "RaySystemError",
    "RayTaskError",
    "RuntimeEnvSetupError",
    "TaskCancelledError",
    "TaskUnschedulableError",
    "WorkerCrashedError",
]


class RayError(Exception):
    """The root of them all."""


class RayTaskError(RayError):
    """A task has raised ``cause``. Where Python allows it, this is an instance of that one's class too."""

    def __init__(self, function_name: str, traceback_str: str, cause: BaseException) -> None:
        self.function_name, self.traceback_str, self.cause = function_name, traceback_str, cause

    def __str__(self) -> str:
        return self.traceback_str

    def __reduce__(self) -> tuple[Any, ...]:
        return _task_error, (self.function_name, self.traceback_str, self.cause)

    def as_instanceof_cause(self) -> "RayTaskError":
        return _task_error(self.function_name, self.traceback_str, self.cause)


class RayActorError(RayError):
    """The actor has ended, or was restarted during the call."""


class ActorDiedError(RayActorError):
    """The one `RayActorError` that is raised."""


class WorkerCrashedError(RayError):
    """A function's process has died, and no retry is left."""


class TaskCancelledError(RayError):
    """The task, or one that it depends on, was cancelled."""


class GetTimeoutError(RayError, TimeoutError):
    """`get` has run out of time. The task goes on."""


class ObjectLostError(RayError):
    """No copy of the value is left."""


class TaskUnschedulableError(RayError):
    """No worker can ever run it."""


class ActorUnschedulableError(RayError):
    """No worker can ever host it."""


class PendingCallsLimitExceeded(RayError):
    """The actor has ``max_pending_calls`` from this process."""


class ActorAlreadyExistsError(ValueError, RayError):
    """The name is taken."""


class RaySystemError(RayError):
    """Any other failure of the cluster."""


# Programs name these in `except` clauses. None is raised: the nearest one above is.


class ActorUnavailableError(RayActorError): ...


class OwnerDiedError(ObjectLostError): ...


class LocalRayletDiedError(RayError): ...


class NodeDiedError(RayError): ...


class ObjectStoreFullError(RayError): ...


class OutOfDiskError(RayError): ...


class OutOfMemoryError(RayError): ...


class RuntimeEnvSetupError(RayError): ...


def translate(error: Exception, name: str, *, is_method: bool) -> Exception:
    """Return what Ray would raise in place of ``error``, which is from the ref of a call to ``name``."""
    remote = error if isinstance(error, asyncluster.RemoteError) else error.__cause__
    if isinstance(error, asyncluster.ActorDiedError):
        return (WorkerCrashedError if error.kind == "function" else ActorDiedError)(str(error))
    if isinstance(error, asyncluster.ValueLostError):
        return ObjectLostError(str(error))
    if isinstance(remote, asyncluster.RemoteError):
        cause = error.cause if isinstance(error, RayTaskError) else error
        return _task_error(name, str(remote), cause)
    if isinstance(error, concurrent.futures.CancelledError):
        return TaskCancelledError(str(error))
    if isinstance(error, asyncluster.ResourceError):
        return (ActorUnschedulableError if is_method else TaskUnschedulableError)(str(error))
    return RaySystemError(str(error))


@functools.lru_cache(256)
def _joined_with(kind: Any) -> type[RayTaskError]:
    return type(f"RayTaskError({kind.__name__})", (RayTaskError, kind), {"__module__": __name__})


def _task_error(function_name: str, traceback_str: str, cause: BaseException) -> RayTaskError:
    try:
        joined = _joined_with(cause.__class__)  # type: ignore[arg-type]
        error = joined.__new__(joined, *cause.args)
    except Exception:  # the class cannot be subclassed, or not be made without its constructor
        return RayTaskError(function_name, traceback_str, cause)
    for base in type(cause).__mro__:  # what is not in its dict, such as `args` and `errno`
        for name, member in vars(base).items():
            if isinstance(member, MemberDescriptorType | GetSetDescriptorType) and not name.startswith("__"):
                with contextlib.suppress(AttributeError, TypeError):
                    member.__set__(error, member.__get__(cause))
    vars(error).update(vars(cause), function_name=function_name, traceback_str=traceback_str, cause=cause)
    return error


__getattr__ = not_covered_in(__name__)
