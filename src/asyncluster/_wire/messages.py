"""The control messages between clients, master, workers and jobs.

`message_codec` has their form on the wire. Add a field at the end, with a default. Calls do not use
these: see `calls`.
"""

import hashlib
import sys

from msgspec.structs import replace

from asyncluster._wire.causes import Cause
from asyncluster._wire.message_codec import Message as Message
from asyncluster._wire.tokens import Credentials
from asyncluster.status import ActorInfo, ClientInfo, ClusterStatus

PYTHON_VERSION = f"{sys.version_info.major}.{sys.version_info.minor}"

CHECKPOINT_PREFIX = "asyncluster/actors/"  # with a job id, the name in the store of an actor that has none
SLOT, WORKER, BESIDE = "slot", "worker", "beside"
MAX_LIVES = 100  # of one actor, that are told apart in its log


def client_id_of(job_id: str, epoch: int) -> str:
    """Return the id under which an incarnation joins the master, to create and call other actors."""
    return hashlib.sha256(f"{job_id} {epoch}".encode()).hexdigest()[:32]


class Answer(Message):
    """What a question is answered with."""


class AboutJob(Message):
    job_id: str


# Parts of other messages


class GangRef(Message):
    """An actor's place in a gang, or a slot's in a reservation. The rest is the same for all members."""

    leader_id: str  # the job id of rank 0, which stands for the whole
    rank: int
    size: int
    placement: str
    name: str | None = None

    def member_id(self, rank: int) -> str:
        return (
            hashlib.sha256(f"{self.leader_id}/{rank}".encode()).hexdigest()[:32] if rank else self.leader_id
        )

    def meeting_id(self, epoch: int) -> str:
        """Return what the others dial in place of the leader's job id."""
        return f"{self.leader_id} {epoch}"


class ActorRef(Message):
    """All that is needed to make a handle."""

    job_id: str
    class_name: str
    methods: tuple[str, ...]
    face: str
    max_pending_calls: int
    max_pending_bytes: int
    prefetch: int = 1
    max_restarts: int = 0  # -1 for no limit
    retry_calls: bool = False
    name: str | None = None
    kind: str = "actor"  # or "function", for a lease; "run", for a script; or "slot", which has no process
    gang: GangRef | None = None
    is_counted: bool = False  # each process that has a handle holds a value with the actor's id

    def __str__(self) -> str:
        title = self.name if self.kind == "run" else self.title
        return f"{self.kind} {title}" + (f" ({self.job_id[:8]})" if self.job_id else "")

    @property
    def title(self) -> str:
        return f"{self.class_name}[{self.gang.rank}]" if self.gang else self.class_name

    def member(self, rank: int) -> "ActorRef":
        """Return another of its gang. Only the leader has the name."""
        assert self.gang
        name, gang = None if rank else self.gang.name, replace(self.gang, rank=rank)
        return replace(self, job_id=gang.member_id(rank), name=name, gang=gang)

    @property
    def resends(self) -> bool:
        return self.retry_calls and bool(self.max_restarts)

    @property
    def checkpoint_name(self) -> str:
        return self.name or CHECKPOINT_PREFIX + self.job_id

    @property
    def part_name(self) -> str:
        """Where a gang's member puts its own state, from which the leader makes the checkpoint."""
        return f"{CHECKPOINT_PREFIX}{self.job_id}/part"

    @property
    def checkpoint_owner(self) -> int:
        """The number that marks its checkpoints in the store. That has other uses for 0 and 1."""
        return int(self.job_id[:15], 16) + 2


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


class LeaseTerms(Message):
    """What sets a process for functions apart from an actor.

    ``pool`` names the leases that serve the same calls. ``depth`` counts the functions between their
    creator and ``root``, the client on whose behalf they all work.
    """

    pool: str
    root: str
    depth: int
    is_extra: bool  # the pool can do without it
    is_kept_idle: bool = False  # for longer than others can wait


class Environment(Message):
    """An interpreter on the worker, and a requirements file to install over it. Either may be empty."""

    python: str = ""
    requirements: bytes = b""


class JobSpec(Message):
    """What a worker needs to know about an actor."""

    n_cpu: float
    max_memory: int | None
    max_concurrency: int
    env: dict[str, str]
    local: LocalCode
    shipped: ShippedCode | None
    constructor: bytes | None = None  # the class and its arguments, if it can restart; only a job decodes it
    checkpoint_calls: int | None = None
    checkpoint_seconds: float | None = None
    restore: str | bool | None = None
    keep_checkpoints: int = 2
    timeout: float | None = None
    lease: LeaseTerms | None = None
    namespace: str = ""
    environment: Environment = Environment()
    imported: tuple[tuple[str, str], ...] = ()  # the creator's packages, with their versions
    is_frozen: bool = False  # its modules come from ``shipped`` even where ``local`` is visible

    @property
    def needs_store(self) -> bool:
        return bool(self.checkpoint_calls or self.checkpoint_seconds or self.restore)


class Incarnation(Message):
    """One start of an actor. ``crashes`` counts the ``restarts`` that were not moves."""

    epoch: int
    restarts: int = 0
    crashes: int = 0
    cause: Cause | None = None
    was_constructed: bool = False
    has_checkpoint: bool = False  # so a store that has none is not the right one

    @property
    def waits_for_creator(self) -> bool:
        """Only the first does: word of its construction may be lost, and the creator would not call again."""
        return not (self.was_constructed or self.restarts)


class Life(Message):
    """An incarnation as a part of its actor's log. ``worker_id`` is empty if no process was started."""

    epoch: int
    number: int  # from 1
    worker_id: str = ""
    pid: int = 0
    cause: str = ""  # of its end
    log_size: int = 0  # this and the next are from its latest `LastLines`
    last_lines: bytes = b""
    has_earlier: bool = False  # it stands for the lives before it too, which are no longer told apart


# Anyone and the master


class Welcome(Answer):
    """The peer has joined, under this id. The master's monitor, if it has one, is on the master's host."""

    peer_id: str
    master_id: str
    has_store: bool
    master_timeout: float = 0.0
    monitor_port: int | None = None
    is_store_temporary: bool = False


class Goodbye(Message):
    """The last word on a connection. ``deliberate`` is false for a refusal or a loss."""

    reason: str
    deliberate: bool
    final: bool = False  # a refusal that would only be repeated

    @property
    def is_final(self) -> bool:
        return self.deliberate or self.final


class StatusQuery(Message):
    """Answered by `StatusReport`."""


class StatusReport(Answer):
    status: ClusterStatus


class Shutdown(Message):
    """End the cluster. The sender gets its `Goodbye` when all has ended."""


class Kill(Message):
    """From a command: end the actor for good. Answered by the `ActorReport` from before."""

    job_id: str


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
    previous_master: str = ""
    is_job_beside_master: bool = False  # and so as little proof of its network as that job's worker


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
    detached: bool
    placement_timeout: float | None
    get_if_exists: bool = False
    lacks_arguments: bool = False  # until `ArgumentsDone`, as the calls that make them may need its place
    on: tuple[str, str] | None = None  # `SLOT`, `WORKER` or `BESIDE`, and the id of that or of an actor
    slot_choices: tuple[str, ...] = ()  # if any of several will do. The master changes ``on`` to its choice.

    @property
    def name(self) -> str | None:
        return self.ref.name

    @property
    def has_lasting_checkpoints(self) -> bool:
        return bool(self.ref.gang.name if self.ref.gang else self.name)

    @property
    def is_sent(self) -> bool:
        """The master makes the requests of a gang's other members from that of its leader."""
        return not (self.ref.gang and self.ref.gang.rank and self.ref.kind == "actor")

    @property
    def slot_id(self) -> str | None:
        return self.on[1] if self.on and self.on[0] == SLOT else None

    @property
    def saves_last(self) -> bool:
        """Whether a graceful end takes a last checkpoint."""
        return self.has_lasting_checkpoints and bool(
            self.spec.checkpoint_calls or self.spec.checkpoint_seconds
        )

    def without_constructor(self) -> "Create":
        if self.spec.constructor is None:
            return self
        return replace(self, spec=replace(self.spec, constructor=None))


class Claim(Message):
    """On joining: the client has created this actor, and last heard of this incarnation, if of any."""

    request: Create
    incarnation: Incarnation | None
    is_over: bool


class Watch(AboutJob):
    """Ask for `Placed`, `Moving`, `Restarting` and `Ended`. Incarnations below this epoch are over.

    If that actor is not alive and another has the ``name``, the answer is `Redirect`.
    """

    lowest_epoch: int = 0
    name: str | None = None


class Redirect(AboutJob):
    """The last word on this job id: the actor that was meant is this one."""

    ref: ActorRef


class Ping(Message):
    """From a master that hears no worker, and may itself be cut off. The client sends it back."""


class Unwatch(AboutJob):
    pass


class Constructed(AboutJob):
    """From the creator, and from the job through its worker."""


class Withdraw(AboutJob):
    """End the actor if it is still waiting for its first worker."""


class ArgumentsDone(AboutJob):
    pass


class Retire(AboutJob):
    """The actor is being stopped: do not restart it, or give it to `get_if_exists`."""


class End(AboutJob):
    """End an actor; the master passes it on to the worker."""

    cause: Cause
    graceful: bool


class Restart(AboutJob):
    """Replace the actor's process, without counting that. Answered by the `ActorReport` from before."""


class Rename(AboutJob):
    """The lease now runs these functions."""

    title: str


class Lend(AboutJob):
    """From a lease's own process: whether others may use its CPUs, as it is waiting for their calls."""

    is_lending: bool


class Reclaim(Message):
    """Others are waiting: give back ``count`` of these leases, and keep no idle one for long.

    It replaces the last about that pool. Without ``job_ids``, nobody is waiting any more.
    """

    pool: str
    count: int
    job_ids: tuple[str, ...]


class ActorQuery(Message):
    """Answered by `ActorReport`. Names the actor by ``job_id``, by ``name``, or as in `Watch`."""

    job_id: str | None
    name: str | None


class ActorReport(Answer):
    """``is_unsure`` while a new master may yet learn better. ``silence`` is that of the actor's worker."""

    ref: ActorRef | None
    info: ActorInfo | None
    is_unsure: bool = False
    silence: float = 0.0


class Placed(AboutJob):
    """The actor takes calls at ``host`` and ``port``. An empty host means the master's."""

    host: str
    port: int
    incarnation: Incarnation
    worker_id: str = ""


class Moving(AboutJob):
    """From worker to master to watchers: keep new calls back for the next incarnation.

    From the master to a worker: move this actor too, as its gang is moving.
    """


class Restarting(AboutJob):
    """The incarnation with this epoch is over. The counts and the cause are already the next one's."""

    incarnation: Incarnation
    culprit: tuple[int, ...] | None
    progress: tuple[int, ...] | None = None  # from its last `Saved`


class Notice(Message):
    """Something that the user should be told."""

    text: str


class Ended(AboutJob):
    """From worker to master, and to watchers if it is for good. ``culprit`` is an `activity.Reading.call`."""

    cause: Cause
    culprit: tuple[int, ...] | None = None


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
    previous_master: str = ""
    previous_id: str = ""
    holdings: int = 0  # how many `Holding` messages follow
    leaving: bool = False
    is_beside_master: bool = False  # on its machine, and so no proof that its network works
    packages: dict[str, str] = {}  # noqa: RUF012 - their versions; msgspec copies the default


class Heartbeat(Message):
    """`observing` describes ``usage``, which is no business of the scheduler's."""

    usage: bytes = b""


class Seat(Message):
    """Where a gang's member finds its leader, and its place on its machine. An empty host is the master's."""

    leader_host: str
    leader_port: int
    local_rank: int
    local_size: int
    machine_rank: int
    visible_gpus: tuple[str, ...]


class Start(Message):
    """It has all that a new master needs to know."""

    request: Create
    creator: ClientInfo
    incarnation: Incarnation
    gpus: tuple[str, ...]
    has_store: bool
    seat: Seat | None = None
    earlier_lives: tuple[Life, ...] = ()

    @property
    def job_id(self) -> str:
        return self.request.ref.job_id


class Started(AboutJob):
    pid: int
    log_path: str


class LastLines(AboutJob):
    """The end of what this incarnation has written, for when its worker has gone."""

    log_size: int
    lines: bytes


class Holding(Message):
    """On joining: the worker has this actor, or had it until it ``ended``."""

    start: Start
    started: Started | None
    constructed: bool
    ended: Ended | None
    progress: tuple[int, ...] | None = None  # from its last `Saved`
    last_lines: LastLines | None = None


class Forget(AboutJob):
    """The worker need no longer remember the end of this actor for a later master."""


class Trouble(AboutJob):
    """From a job, for those who watch it."""

    text: str


class Saved(AboutJob):
    """From a job: it has a checkpoint. With ``progress``, that call has saved new state as it ran."""

    progress: tuple[int, ...] | None = None


class CallersAwaited(AboutJob):
    """From a job: it keeps replies for these clients, which have hung up. `CallersGone` may follow."""

    client_ids: tuple[str, ...]


class CallersGone(AboutJob):
    """From the master to a job: these have ended, or have been away for longer than clients try to join."""

    client_ids: tuple[str, ...]


# A worker and its jobs


class Ready(Message):
    """A new job waits for an actor."""

    pid: int


class Assignment(Message):
    """Answered by `Accepted`, before any user code runs. The job's own files begin with ``stem``."""

    start: Start
    worker_id: str
    master: str
    credentials: Credentials
    cwd: str
    import_paths: tuple[str, ...]
    log_path: str
    stem: str
    master_timeout: float = 0.0
    worker_address: str = ""  # from its own machine
    host: str = ""  # the worker's, from other machines; empty if it is the master's


class Accepted(Answer):
    pass


class Exiting(Message):
    """The job is on its way out, and is to be killed if it is still there after ``seconds``."""

    cause: Cause
    seconds: float


class ShortestTimeout(Message):
    """The job's calls have deadlines, none of which is nearer than this when it is set."""

    seconds: float


class Move(Message):
    """Finish the calls, checkpoint and exit, by this time on the monotonic clock."""

    cause: Cause
    deadline: float


class CallAddress(AboutJob):
    """One call of one caller."""

    caller: bytes
    call_id: int


class Cancel(CallAddress):
    """From a caller through the worker: a cancellation that need not queue behind large calls."""


class Relayed(CallAddress):
    """From the worker to the job, with that call's buffers, or else the sizes that it had no memory for."""

    no_room_for: tuple[int, ...] = ()


class Relay(Message):
    """From a caller to a worker: the buffers that follow are those of all these calls."""

    targets: tuple[CallAddress, ...]


Order = Constructed | ArgumentsDone | End | Withdraw | Retire | Rename  # repeated to each new master
