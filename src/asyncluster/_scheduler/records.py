"""What the scheduler knows about each worker, client and actor."""

from __future__ import annotations

from dataclasses import dataclass, field

from asyncluster._scheduler.capacity import CPU, GPU, UNIT, Capacity, Demand
from asyncluster._wire.addresses import Address
from asyncluster._wire.messages import Create, Ended, Placed, Started, WorkerHello
from asyncluster.status import ActorInfo, ClientInfo, WorkerInfo


@dataclass(eq=False)
class WorkerRecord:
    peer: int
    worker_id: str
    hello: WorkerHello
    capacity: Capacity
    last_heard: float
    leaving: bool = False
    actors: dict[str, ActorRecord] = field(default_factory=dict)

    def info(self) -> WorkerInfo:
        total = {name: amount / UNIT for name, amount in self.capacity.total.items()}
        free = {name: max(amount, 0) / UNIT for name, amount in self.capacity.free.items()}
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
    peer: int
    info: ClientInfo
    digests: list[str | None]  # its latest bundle, and the one before, which it uses until that is here
    leaving: bool = False
    owned: dict[str, ActorRecord] = field(default_factory=dict)  # the actors that end with it
    watched: set[str] = field(default_factory=set)
    quiet_until: dict[object, float] = field(default_factory=dict)  # by topic, so that notices are few


@dataclass(eq=False)
class ActorRecord:
    request: Create
    creator: ClientRecord
    demand: Demand
    serial: int
    created: float
    worker: WorkerRecord | None = None
    gpus: tuple[str, ...] = ()
    started: Started | None = None
    constructed: bool = False
    ended: Ended | None = None
    ended_at: float = 0.0
    restarts: int = 0
    restart_cause: str | None = None

    @property
    def job_id(self) -> str:
        return self.request.ref.job_id

    @property
    def state(self) -> str:
        return (
            "dead"
            if self.ended
            else "alive"
            if self.constructed
            else "starting"
            if self.worker
            else "pending"
        )

    def placed(self) -> Placed | None:
        if not (self.worker and self.started):
            return None
        return Placed(self.job_id, self.worker.hello.host, self.worker.hello.port)

    def info(self) -> ActorInfo:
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
            cause=self.ended.cause if self.ended else None,
            restarts=self.restarts,
            restart_cause=self.restart_cause,
            log_url=logs and f"{logs}/get-log?job_id={self.job_id}",
            download_url=logs and f"{logs}/download-log?job_id={self.job_id}",
        )
