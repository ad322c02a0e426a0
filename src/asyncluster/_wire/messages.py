"""The control messages between clients, master, workers and jobs.

On the wire each is ``[class name, {field: value}]``. Fields are checked against their annotations
on arrival, and unknown ones are ignored. Calls do not use these: see `calls`.
"""

import dataclasses
import functools
import sys
import types
import typing
from collections.abc import Callable
from typing import Any

from asyncluster._wire.frames import ProtocolError, encode_records
from asyncluster.status import ActorInfo, ClientInfo, ClusterStatus

PYTHON_VERSION = f"{sys.version_info.major}.{sys.version_info.minor}"

_KINDS: dict[str, Any] = {}


@typing.dataclass_transform(frozen_default=True)
class Message:
    """Each subclass is a frozen dataclass."""

    def __init_subclass__(cls) -> None:
        _KINDS[cls.__name__] = dataclasses.dataclass(frozen=True)(cls)


class Answer(Message):
    """A reply to a question. Questions on one connection are answered in order."""


# Parts of other messages


class ActorRef(Message):
    """All that is needed to make a handle."""

    job_id: str
    class_name: str
    methods: tuple[str, ...]
    face: str
    max_pending_calls: int
    max_pending_bytes: int


class ShippedCode(Message):
    """A bundle of files that the master holds, and the places in it that a job needs."""

    digest: str
    cwd: str
    import_paths: tuple[str, ...]


class LocalCode(Message):
    """Where the creator's code lies, for workers that can see it. ``fingerprint`` tells if they can."""

    cwd: str
    import_paths: tuple[str, ...]
    fingerprint: str


class JobSpec(Message):
    """What a worker needs to know about an actor."""

    n_cpu: float
    max_memory: int | None
    max_concurrency: int
    env: dict[str, str]
    local: LocalCode
    shipped: ShippedCode | None


# Anyone and the master


class Welcome(Answer):
    """The peer has joined, under this id. The master's monitor, if it has one, is on the master's host."""

    peer_id: str
    monitor_port: int | None = None


class Goodbye(Message):
    """The master's last word on a connection. ``deliberate`` is false for a refusal or a loss."""

    reason: str
    deliberate: bool


class StatusQuery(Message):
    """Answered by `StatusReport`."""


class StatusReport(Answer):
    status: ClusterStatus


class Shutdown(Message):
    """End the cluster. The sender gets its `Goodbye` when all has ended."""


class Leave(Message):
    """A client's actors are to end, and then it gets its `Goodbye`. A worker takes no more actors."""


class CodeUpload(Message):
    """Answered by `CodeReceipt`. Bundles get connections of their own, so that nothing waits behind them."""

    digest: str
    data: bytes


class CodeQuery(Message):
    """Answered by `Bundle`."""

    digest: str


class Bundle(Answer):
    data: bytes | None


# A client and the master


class ClientHello(Message):
    python: str
    client: ClientInfo
    digest: str | None


class CodeOffer(Message):
    """The client's code from now on. Answered by `CodeReceipt`."""

    digest: str


class CodeReceipt(Answer):
    held: bool


class Create(Message):
    """Place an actor, and `Watch` it."""

    ref: ActorRef
    spec: JobSpec
    n_gpu: float
    resources: dict[str, float]
    name: str | None
    detached: bool
    placement_timeout: float | None


class Watch(Message):
    """Ask for `Placed` and `Ended`."""

    job_id: str


class Unwatch(Message):
    job_id: str


class Constructed(Message):
    job_id: str


class Withdraw(Message):
    """End the actor if it is still waiting for a worker."""

    job_id: str


class End(Message):
    """End an actor; the master passes it on to the worker."""

    job_id: str
    cause: str
    graceful: bool


class ActorQuery(Message):
    """Answered by `ActorReport`. Names the actor by ``job_id`` or by ``name``."""

    job_id: str | None
    name: str | None


class ActorReport(Answer):
    ref: ActorRef | None
    info: ActorInfo | None


class Placed(Message):
    """The actor takes calls at ``host`` and ``port``. An empty host means the master's."""

    job_id: str
    host: str
    port: int


class Notice(Message):
    """Something that the user should be told."""

    text: str


class Ended(Message):
    """From worker to master to watchers. ``kind`` is "died", "unplaced" or "name taken"."""

    job_id: str
    cause: str
    kind: str = "died"


# A worker and the master


class WorkerHello(Message):
    python: str
    hostname: str
    pid: int
    host: str
    port: int
    cpus: float
    ration_cpus: bool
    gpus: tuple[str, ...]
    resources: dict[str, float]
    log_server_url: str | None = None


class Heartbeat(Message):
    """`observing` describes ``usage``, which is no business of the scheduler's."""

    usage: bytes = b""


class Start(Message):
    job_id: str
    class_name: str
    spec: JobSpec
    gpus: tuple[str, ...]


class Started(Message):
    job_id: str
    pid: int
    log_path: str


# A worker and its jobs


class Ready(Message):
    """A new job waits for an actor."""

    pid: int


class Assignment(Message):
    """Answered by `Accepted`, before any user code runs. The job's own files begin with ``stem``."""

    start: Start
    worker_id: str
    master: str
    token: str
    cwd: str
    import_paths: tuple[str, ...]
    log_path: str
    stem: str


class Accepted(Answer):
    pass


class Exiting(Message):
    """The job is on its way out, and is to be killed if it is still there after ``seconds``."""

    cause: str
    seconds: float


class Cancel(Message):
    """From a caller through the worker: a cancellation that need not queue behind large calls."""

    job_id: str
    caller: bytes
    call_id: int


def encode_message(message: Message) -> bytes:
    return encode_records((type(message).__name__, message))


def decode_message(body: Any) -> Message:
    try:
        name, fields = body
        return typing.cast(Message, _reader(_KINDS[name])(fields))
    except (KeyError, TypeError, ValueError) as error:
        raise ProtocolError(f"a malformed control message arrived: {error!r}") from None


@functools.cache
def _reader(kind: Any) -> Callable[[Any], Any]:
    """Return a function that gives its argument as the annotation ``kind`` describes it, or raises."""
    origin = typing.get_origin(kind)
    inner = [_reader(argument) for argument in typing.get_args(kind)]
    if origin is types.UnionType:  # only ever `X | None`
        return lambda value: None if value is None else inner[0](value)
    if origin is tuple:
        return lambda value: tuple(map(inner[0], _exactly(tuple, value)))
    if origin is dict:
        return lambda value: {inner[0](key): inner[1](item) for key, item in _exactly(dict, value).items()}
    if isinstance(kind, type) and dataclasses.is_dataclass(kind):
        fields = {name: _reader(hint) for name, hint in typing.get_type_hints(kind).items()}
        return lambda value: kind(
            **{name: fields[name](item) for name, item in _exactly(dict, value).items() if name in fields}
        )
    return functools.partial(_exactly, kind)


def _exactly(kind: type, value: Any) -> Any:
    if type(value) is not kind and not (kind is float and type(value) is int):
        raise TypeError(f"expected {kind.__name__}, got {type(value).__name__}")
    return value
