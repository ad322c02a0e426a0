"""The exceptions that xparl scripts catch. Each has its text in ``error_info`` too.

::

    asyncluster.ClusterError
    ├── RemoteError                 a constructor or method failed, or the actor has ended
    │   ├── RemoteAttributeError        it failed with an AttributeError
    │   ├── RemoteSerializeError        an argument or a result could not be pickled
    │   └── RemoteDeserializeError      one could not be unpickled
    ├── ResourceError               no worker had room for the actor
    ├── FutureFunctionError         any of those, under wait=False
    ├── FutureGetRepeatedlyError    the future has been read
    └── FutureObjectEmpty           the future is not ready
"""

from asyncluster import errors

__all__ = [
    "FutureFunctionError",
    "FutureGetRepeatedlyError",
    "FutureObjectEmpty",
    "RemoteAttributeError",
    "RemoteDeserializeError",
    "RemoteError",
    "RemoteSerializeError",
    "ResourceError",
]


class _Error(errors.ClusterError):
    error_info: str

    def __str__(self) -> str:
        return self.error_info


class RemoteError(_Error):
    """``func_name`` failed in the actor, or the actor has ended. ``error_info`` holds the traceback."""

    def __init__(self, func_name: str, error_info: str) -> None:
        super().__init__(func_name, error_info)
        self.error_info = f"the remote `{func_name}` failed:\n{error_info}"


class RemoteAttributeError(RemoteError):
    """The actor raised an `AttributeError`, or has no such method."""


class RemoteSerializeError(RemoteError):
    """An argument or a result could not be pickled."""


class RemoteDeserializeError(RemoteError):
    """An argument or a result could not be rebuilt where it arrived."""


class ResourceError(_Error):
    """No worker had room for the actor in time."""

    def __init__(self, error_info: str) -> None:
        super().__init__(error_info)
        self.error_info = error_info


class FutureFunctionError(_Error):
    """A constructor or a call failed under ``wait=False``. ``__cause__`` is what blocking would raise."""

    def __init__(self, func_name: str, error_info: str = "") -> None:
        super().__init__(func_name, error_info)
        self.error_info = error_info or f"the remote `{func_name}` failed"


class FutureGetRepeatedlyError(_Error):
    """A `FutureObject` gives its result once."""

    error_info = "this FutureObject has given its result already; keep what the first get() returned"


class FutureObjectEmpty(_Error):
    """The call has not ended yet."""

    error_info = "the result is not ready; try again later, or wait for it with get()"
