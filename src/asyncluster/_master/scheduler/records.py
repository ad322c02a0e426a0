"""What the scheduler knows about each worker, client and actor."""

from __future__ import annotations

import math
from dataclasses import dataclass, field
from typing import NamedTuple

from msgspec.structs import replace

from asyncluster._master.scheduler.capacity import CPU, GPU, LEASED, UNIT, Capacity, Demand, plain
from asyncluster._master.scheduler.lives import Lives, amended, merged
from asyncluster._wire.addresses import Address
from asyncluster._wire.causes import Cause, Code, Kind
from asyncluster._wire.messages import (
    Create,
    End,
    Ended,
    GangRef,
    Incarnation,
    LastLines,
    Life,
    Placed,
    Restarting,
    Started,
    WorkerHello,
)
from asyncluster.status import ActorInfo, ClientInfo, GangInfo, WorkerInfo

Versions = tuple[tuple[str, str], ...]


def machine_of(hello: WorkerHello) -> str:
    """Two machines may have one name, and those beside the master have no address of their own."""
    return f"{hello.hostname} {hello.host}".rstrip()


@dataclass(eq=False)
class WorkerRecord:
    peer: int
    worker_id: str
    hello: WorkerHello
    capacity: Capacity
    last_heard: float
    leaving: bool = False
    actors: dict[str, ActorRecord] = field(default_factory=dict)
    leases: dict[ActorRecord, None] = field(default_factory=dict)  # those among the actors, oldest first
    unreported: int = 0  # actors that it has yet to tell of, after joining again
    evicting: set[str] = field(default_factory=set)  # jobs that it must kill, which hold unbooked resources
    unfit: Cause | None = None  # why it could not start an actor, a short while ago
    unfit_since: float = 0.0

    @property
    def is_open(self) -> bool:
        """Whether it takes new actors."""
        return not (self.leaving or self.unreported or self.evicting or self.unfit)

    @property
    def machine(self) -> str:
        return machine_of(self.hello)

    def differences(self, imported: Versions) -> list[tuple[str, str, str]]:
        """Return the packages of which it has another version: the name, that version, and its own."""
        own = self.hello.packages
        return [(name, version, own[name]) for name, version in imported if own.get(name, version) != version]

    def info(self) -> WorkerInfo:
        total = {name: amount / UNIT for name, amount in self.capacity.total.items() if plain(name) == name}
        free = {name: max(self.capacity.free[name], 0) / UNIT for name in total}
        return WorkerInfo(
            worker_id=self.worker_id,
            hostname=self.hello.hostname,
            address=str(Address(self.hello.host, self.hello.port)),
            pid=self.hello.pid,
            total_cpus=total.pop(CPU, 0.0),
            vacant_cpus=free.pop(CPU, 0.0),
            total_gpus=total.pop(GPU, 0.0),
            vacant_gpus=free.pop(GPU, 0.0),
            resources=total,
            vacant_resources=free,
            draining=self.leaving,
        )


@dataclass(eq=False)
class ClientRecord:
    """``peer`` is None for a creator that is known only from a worker's report, or that has gone."""

    peer: int | None
    info: ClientInfo
    digests: list[str | None]  # its latest bundle, and the one before, which it uses until that is here
    is_from_other_master: bool = False
    is_job_beside_master: bool = False
    leaving: bool = False
    has_ended: bool = False  # which is known, and not just concluded from its silence
    was_lost_alone: bool = False  # its connection to this very master broke, while that still had workers
    last_heard: float = -math.inf
    owned: dict[str, ActorRecord] = field(default_factory=dict)  # the actors that end with it
    watched: set[str] = field(default_factory=set)
    quiet_until: dict[object, float] = field(default_factory=dict)  # by topic, so that notices are few


@dataclass(eq=False)
class Root:
    """All the leases that work for one client, through however many functions."""

    running: set[ActorRecord] = field(default_factory=set)  # as in `Share`, but without those that lend
    turn: int = -1  # the serial of the last to be placed


@dataclass(eq=False)
class Share:
    """The leases of one pool."""

    pool: str
    root: Root
    depth: int
    held: set[ActorRecord] = field(default_factory=set)  # placed, and not on their way out


@dataclass(eq=False)
class Gang:
    """Actors that are placed and restarted as one; or a reservation's slots, which are only placed so."""

    terms: GangRef
    is_reservation: bool
    members: dict[int, ActorRecord] = field(default_factory=dict)  # by rank; those that have ended too
    parked: set[ActorRecord] = field(default_factory=set)  # held back only for the others
    known: set[ActorRecord] = field(default_factory=set)  # this master has seen them run, or end
    cause: Cause | None = None  # the first, for the end of the incarnations up to `over`
    over: int = -1
    kept_since: float = 0.0
    told: dict[ActorRecord, int] = field(default_factory=dict)  # to go with it, by epoch
    is_moving: bool = False

    @property
    def living(self) -> list[ActorRecord]:
        return [member for _, member in sorted(self.members.items()) if not member.ended]

    @property
    def demands(self) -> list[Demand]:
        return [member.demand for member in self.living]

    def info(self, waiting_for: str | None) -> GangInfo:
        members = self.living
        states = {member.state for member in members}
        return GangInfo(
            gang_id=self.terms.leader_id,
            kind="reservation" if self.is_reservation else "gang",
            class_name=members[0].request.ref.class_name,
            name=self.terms.name,
            client_id=members[0].creator.info.client_id,
            size=self.terms.size,
            placement=self.terms.placement,
            state=next(each for each in ("restarting", "pending", "starting", "alive") if each in states),
            workers=tuple(
                member.worker.worker_id if member.worker and not member.ended else None
                for _, member in sorted(self.members.items())
            ),
            n_cpu=round(sum(member.request.spec.n_cpu for member in members), 4),
            n_gpu=round(sum(member.request.n_gpu for member in members), 4),
            restarts=max(member.restarts for member in members),
            waiting_for=waiting_for,
        )


class Silence(NamedTuple):
    """How an actor's worker was lost, at a time when the master itself may have been cut off."""

    worker: WorkerRecord
    cause: Cause
    since: float
    had_started: bool


@dataclass(eq=False, slots=True)
class ActorRecord:
    """One actor, through all its incarnations. ``created`` is when it began to wait for a worker."""

    request: Create
    creator: ClientRecord
    demand: Demand
    serial: int
    created: float
    worker: WorkerRecord | None = None
    gpus: tuple[str, ...] = ()
    epoch: int = 0  # of the latest incarnation
    started: Started | None = None
    constructed: bool = False
    constructed_at: float = 0.0
    was_constructed: bool = False  # in any incarnation
    has_checkpoint: bool = False
    progress: tuple[int, ...] | None = None  # see `Saved`; in the latest incarnation
    is_missing: bool = False  # it was running, and its worker has yet to report it again
    silence: Silence | None = None  # if it went missing under this master
    is_between: bool = False  # missing, but its creator has heard already that it is to restart
    order: End | None = None  # the latest that told it to end
    is_retired: bool = False  # it is being stopped: it may still move, but a crash ends it
    failed_starts: int = 0  # in a row
    restarts: int = 0
    crashes: int = 0  # the restarts that count against max_restarts
    quick_crashes: int = 0  # in a row
    restart_cause: Cause | None = None
    lives: Lives = ()
    last_host: WorkerRecord | None = None  # keeps a copy of this record until the actor has started again
    ended: Ended | None = None
    ended_at: float = 0.0
    share: Share | None = None  # if it is a lease
    is_lending: bool = False
    has_arguments: bool = False  # although its request says otherwise
    gang: Gang | None = None

    @property
    def booked(self) -> Demand:
        """What it takes from its worker just now."""
        return (
            tuple(each for each in self.demand if each not in self.lent) if self.is_lending else self.demand
        )

    @property
    def lent(self) -> Demand:
        """What it does without while it lends."""
        return tuple((name, amount) for name, amount in self.demand if name == LEASED or plain(name) == CPU)

    @property
    def is_slot(self) -> bool:
        return self.request.ref.kind == "slot"

    @property
    def is_run(self) -> bool:
        return self.request.ref.kind == "run"

    @property
    def is_hidden(self) -> bool:
        """Whether it is a lease without a process that nobody is waiting for, or its gang stands for it."""
        if self.gang:
            return self.is_slot or not (self.epoch or self.ended)
        terms = self.request.spec.lease
        return bool(terms and (terms.is_extra or self.ended) and not self.worker)

    def count_in_share(self) -> None:
        """Call it whenever a lease is placed, lends, is told to end or leaves its worker."""
        if share := self.share:
            is_held = self.worker and self in self.worker.leases and not (self.is_retired or self.is_final)
            (share.held.add if is_held else share.held.discard)(self)
            (share.root.running.add if is_held and not self.is_lending else share.root.running.discard)(self)

    def settle_on(self, worker: WorkerRecord, gpus: tuple[str, ...] = ()) -> None:
        self.worker, self.gpus = worker, worker.capacity.book(self.demand, gpus)
        worker.actors[self.job_id] = self
        if self.is_slot:
            worker.capacity.open_slot(self.job_id, self.demand, self.gpus)
        if self.gang:
            self.gang.known.add(self)
        if self.share:
            worker.leases[self], self.share.root.turn = None, self.serial
            self.count_in_share()

    @property
    def job_id(self) -> str:
        return self.request.ref.job_id

    @property
    def is_final(self) -> bool:
        """Whether it has been told to end, and so is not restarted."""
        return self.order is not None

    @property
    def is_unwanted(self) -> bool:
        """Whether it has ended and nobody is left who could want its checkpoints."""
        if not self.ended or self.request.name:
            return False
        causes = [self.ended.cause, *([self.order.cause] if self.order else [])]
        was_asked = self.is_retired or any(
            cause.kind is Kind.ASKED
            and cause.first_code is not Code.CLUSTER_STOPPED  # which a reboot does too
            for cause in causes
        )
        return was_asked or (self.creator.has_ended and not self.request.detached)

    @property
    def rank(self) -> tuple[int, ...]:
        """Deeper leases go first, so that a recursion has few processes waiting at a time."""
        if share := self.share:
            return 2, len(share.root.running), share.root.turn, -share.depth, len(share.held), self.serial
        return not self.restarts, self.serial

    @property
    def state(self) -> str:
        if self.ended:
            return "dead"
        if self.constructed:
            return "alive"
        if self.restarts:
            return "restarting"
        return "starting" if self.worker else "pending"

    def stop_missing(self) -> None:
        self.is_missing, self.is_between, self.silence = False, False, None

    def has_fence(self, epoch: int, owner: int | None) -> bool:
        """Whether the fence of its checkpoints' name, as it is now, is its own and not a later actor's."""
        ref = self.request.ref
        return epoch == self.epoch or (epoch < self.epoch and (owner == ref.checkpoint_owner or not ref.name))

    def incarnation(self) -> Incarnation:
        counts = self.epoch, self.restarts, self.crashes
        return Incarnation(*counts, self.restart_cause, self.was_constructed, self.has_checkpoint)

    def continue_from(self, known: Incarnation) -> None:
        """Take over what another master knew."""
        if known.epoch >= self.epoch:
            self.epoch, self.restart_cause = known.epoch, known.cause
        self.restart_cause = self.restart_cause or known.cause
        self.restarts, self.crashes = max(self.restarts, known.restarts), max(self.crashes, known.crashes)
        self.was_constructed |= known.was_constructed
        self.has_checkpoint |= known.has_checkpoint

    def note_start(self, worker: WorkerRecord, started: Started) -> None:
        self.lives = merged(self.lives, Life(self.epoch, self.restarts + 1, worker.worker_id, started.pid))

    def note_end(self, cause: Cause) -> None:
        lives = merged(self.lives, Life(self.epoch, self.restarts + 1))
        self.lives = amended(lives, self.epoch, cause=str(cause.without_output()))

    def note_last_lines(self, news: LastLines) -> None:
        self.lives = amended(self.lives, self.epoch, log_size=news.log_size, last_lines=news.lines)

    @property
    def last_worker_id(self) -> str | None:
        """That of the worker which it is on, or else of the last one that it ran on."""
        if self.worker:
            return self.worker.worker_id
        return next((life.worker_id for life in reversed(self.lives) if life.worker_id), None)

    def placed(self) -> Placed | None:
        if not (self.worker and self.started):
            return None
        hello = self.worker.hello
        return Placed(self.job_id, hello.host, hello.port, self.incarnation(), self.worker.worker_id)

    def restarting(self) -> Restarting | None:
        """For a watcher that has missed the news. An incarnation that is just starting is not over."""
        if not self.restarts or self.is_missing:
            return None
        over = replace(self.incarnation(), epoch=self.epoch - (self.worker is not None))
        return Restarting(self.job_id, over, None)

    def info(self) -> ActorInfo:
        gang = self.request.ref.gang
        logs = self.worker.hello.log_server_url if self.worker and self.started else None
        return ActorInfo(
            job_id=self.job_id,
            class_name=self.request.ref.class_name,
            name=self.request.name,
            client_id=self.creator.info.client_id,
            state=self.state,
            worker=self.worker.worker_id if self.worker else None,
            pid=self.started.pid if self.started else None,
            n_cpu=self.request.spec.n_cpu,
            n_gpu=self.request.n_gpu,
            detached=self.request.detached,
            log_path=self.started.log_path if self.started else None,
            cause=str(self.ended.cause) if self.ended else None,
            restarts=self.restarts,
            restart_cause=str(self.restart_cause) if self.restart_cause else None,
            log_url=logs and f"{logs}/get-log?job_id={self.job_id}",
            download_url=logs and f"{logs}/download-log?job_id={self.job_id}",
            kind=self.request.ref.kind,
            gang_id=gang.leader_id if gang else None,
            rank=gang.rank if gang else None,
            exit_code=self.ended.cause.exit_code if self.ended else None,
        )
