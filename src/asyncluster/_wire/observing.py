"""The control messages about output, statistics and stacks. None of them changes the cluster."""

import signal
from typing import NamedTuple

from asyncluster._wire.messages import Answer, Life, Message
from asyncluster.status import ActorInfo

MAX_PIECE_BYTES = 1 << 20

# A job's files, after `Assignment.stem`, and the signal on which it writes its stack to the second.
ACTIVITY_SUFFIX, STACK_SUFFIX = ".activity", ".stack"
STACK_SIGNAL = signal.SIGRTMIN + 9 if hasattr(signal, "SIGRTMIN") else signal.SIGUSR2
DEADLINE_SIGNAL = signal.SIGRTMIN + 10 if hasattr(signal, "SIGRTMIN") else signal.SIGVTALRM


# A client and a worker


class Follow(Message):
    """From an actor's creator: send `Output` for it, under this label."""

    job_id: str
    label: str


class Output(Message):
    """Whole lines for the creator's terminal. A job passes on those of the actors that it created."""

    text: str


class Flush(Message):
    """Answered by `Flushed`, after `Output` with all that has been printed so far."""


class Flushed(Answer):
    pass


class RunningQuery(Message):
    """Answered by `Running`."""

    job_id: str


class Running(Answer):
    """The method that has been running for longest, if any is."""

    method: str | None
    seconds: float
    call: tuple[int, ...] | None = None  # as in `activity.Reading`


class Backlog(Message):
    """How many calls the sender is waiting for, by job id. Only the numbers that changed."""

    calls: dict[str, int]


# Anyone and a worker


class LogQuery(Message):
    """Answered by `LogPiece`. Offsets count from the first byte that the actor ever wrote on this worker.

    With an ``epoch``, the log is only what that incarnation wrote; and those before it, if ``with_earlier``.
    """

    job_id: str
    offset: int
    size: int
    epoch: int | None = None
    with_earlier: bool = False


class LogPiece(Answer):
    """The bytes from ``start`` to ``end`` are kept. ``data`` is those of them from ``offset`` on."""

    known: bool
    live: bool = False
    start: int = 0
    end: int = 0
    offset: int = 0
    data: bytes = b""


class DetailsQuery(Message):
    """Answered by `DetailsReport`."""

    job_id: str
    epoch: int


class DetailsReport(Answer):
    """As in `activity.Details`."""

    known: bool
    methods: tuple[tuple[str, int, int, float], ...] = ()
    failure: str = ""
    failure_seconds: float = 0.0  # its age


class StackQuery(Message):
    """Answered by `Stack`. The worker asks the job too, for the calls that are at an ``await``."""

    job_id: str


class Stack(Answer):
    text: str | None


# Anyone and the master


class Inquiry(Message):
    """A question that the master answers a slice at a time, between its other work."""


class OverviewQuery(Inquiry):
    """Answered by `Overview`, which lists the actors that match every word of ``search``, and ``state``."""

    search: str = ""
    state: str = ""


class SummaryQuery(Inquiry):
    """Answered by `Overview` with one actor's entry and why it waits, or with null."""

    job_id: str


class ClientSummaryQuery(Inquiry):
    """Answered by `Overview` with a short entry for each actor that the client created, oldest first."""

    client_id: str


class Overview(Answer):
    """What the monitor serves as it is, such as ``/cluster``."""

    json: bytes


class JobsQuery(Inquiry):
    """Answered by `Jobs`: those that a client created, or those that a name or the start of an id fits."""

    client_id: str | None = None
    job: str | None = None


class Jobs(Answer):
    """Oldest first, ended ones too. ``addresses`` has their workers that are still there, by id."""

    actors: tuple[ActorInfo, ...]
    addresses: dict[str, str]


class HistoryQuery(Inquiry):
    """Answered by `History`."""

    job_id: str


class History(Answer):
    """``actor`` is None if it is unknown. ``addresses`` is as in `Jobs`, for all its ``lives``."""

    job_id: str
    actor: ActorInfo | None
    lives: tuple[Life, ...]
    addresses: dict[str, str]


# The content of `Heartbeat.usage`: a msgpack array of `WorkerUsage` and a map from job ids to
# `ActorUsage`. Each of those is packed by itself, so that the master can keep it without reading it.


class WorkerUsage(NamedTuple):
    """``cpu`` (in cores) and ``memory`` are of its actors. The totals include those that have ended."""

    cpu: float = 0.0
    memory: int = 0
    call_rate: float = 0.0
    calls: int = 0
    errors: int = 0
    call_seconds: float = 0.0
    log_bytes: int = 0
    host_memory: int = 0
    host_memory_used: int = 0


class ActorUsage(NamedTuple):
    """``latency`` is the mean running time of the calls in the latest second in which any finished."""

    calls: int = 0
    errors: int = 0
    call_seconds: float = 0.0
    call_rate: float = 0.0
    latency: float | None = None
    method: str | None = None
    method_seconds: float = 0.0
    running: int = 0
    queued: int = 0
    cpu: float = 0.0
    memory: int = 0
