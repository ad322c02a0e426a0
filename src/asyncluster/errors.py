"""The exceptions that asyncluster raises.

::

    ClusterError
    ├── RemoteError            the remote traceback; or an exception that could not travel
    ├── ActorDiedError         the actor has ended or cannot be reached
    ├── CallTimeoutError       a call ran past its timeout; also a TimeoutError
    ├── ValueLostError         the last copy of a Ref's value has gone
    ├── ResourceError          no room for an actor, or a limit was passed
    ├── SerializationError     a value could not be sent or rebuilt
    ├── AuthenticationError    the two ends hold different tokens
    ├── NotConnectedError      there is no cluster to talk to
    └── StoreError             the store cannot do what was asked
        ├── UnknownObjectError     no object has that SHA-1 or name; also a ValueError
        └── CorruptObjectError     stored data is damaged

A method's own exception is raised as its own type, outside this tree.
"""


class ClusterError(Exception):
    """The root of asyncluster's exceptions."""

    _may_pass = False


class RemoteError(ClusterError):
    """An exception in an actor, as text.

    It is the ``__cause__`` of every exception that comes from an actor, and is raised itself when
    that exception cannot be rebuilt or raised here.
    """

    def __init__(self, message: str, *, type_name: str = "", remote_traceback: str = "") -> None:
        super().__init__(message)
        self.type_name = type_name
        self.remote_traceback = remote_traceback


class ActorDiedError(ClusterError):
    """The actor or the function's process has ended, or cannot be reached. The call may have run."""

    _loss = ""  # what is known of the call: the name of a `pending.Loss`

    def __init__(self, message: str, *, job_id: str = "", kind: str = "actor") -> None:
        super().__init__(message)
        self.job_id = job_id
        self.kind = kind  # as in `ActorInfo`


class CallTimeoutError(ClusterError, TimeoutError):
    """A call ran past its ``timeout``, and was ended. The message has the stack at which it stood."""


class ValueLostError(ClusterError):
    """No copy of a `Ref`'s value is left, or the process that was to make it has gone."""


class ResourceError(ClusterError):
    """An actor could not be placed, a port is taken, or a stated limit was passed."""

    _is_unplaced = False  # a function has found no process


class SerializationError(ClusterError):
    """A value could not be sent, or could not be rebuilt where it arrived."""

    _is_from_rebuilding = False


class AuthenticationError(ClusterError):
    """The cluster token is missing, or differs between the two ends."""


class NotConnectedError(ClusterError):
    """This process has no cluster: it never connected, was refused, or lost the master."""


class StoreError(ClusterError):
    """The store cannot do what was asked, and is as it was before."""


class UnknownObjectError(StoreError, ValueError):
    """No object in the store has that SHA-1 or name."""


class CorruptObjectError(StoreError):
    """Stored data is missing, or does not match its hash. Adding the content again heals it."""


def passing(error: ClusterError) -> ClusterError:
    """Mark an error as saying only that the store, or a ref's value, cannot be had just now."""
    error._may_pass = True
    return error


def may_pass(error: BaseException) -> bool:
    return isinstance(error, ClusterError) and error._may_pass
