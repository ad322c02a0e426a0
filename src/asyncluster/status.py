"""Frozen descriptions of a cluster and its parts, as `Client.status` and `info` return them."""

from dataclasses import dataclass


@dataclass(frozen=True, kw_only=True)
class WorkerInfo:
    """A worker. ``vacant_cpus`` is never negative, even where CPUs are not rationed.

    One that is ``draining`` takes no more actors.
    """

    worker_id: str
    hostname: str
    address: str
    pid: int
    total_cpus: float
    vacant_cpus: float
    total_gpus: float
    vacant_gpus: float
    resources: dict[str, float]
    vacant_resources: dict[str, float]
    draining: bool = False


@dataclass(frozen=True, kw_only=True)
class ClientInfo:
    """A connected process. An actor that has used the cluster itself is one too."""

    client_id: str
    hostname: str
    pid: int
    script: str


@dataclass(frozen=True, kw_only=True)
class ActorInfo:
    """An actor; or, if ``kind`` is ``"function"``, a process that runs the functions in ``class_name``.

    ``state`` is ``"pending"`` (waiting for a worker), ``"starting"`` (until its constructor has
    returned), ``"alive"``, ``"restarting"`` or ``"dead"``. ``worker`` is a `WorkerInfo.worker_id`.
    ``log_path`` is the file on that worker that takes the actor's output; ``log_url`` gives its last
    lines and ``download_url`` all of it. ``cause`` says why it is dead, and ``restart_cause`` why it
    was last restarted.
    """

    job_id: str
    class_name: str
    name: str | None
    client_id: str
    state: str
    worker: str | None
    pid: int | None
    n_cpu: float
    n_gpu: float
    detached: bool
    log_path: str | None
    cause: str | None
    restarts: int = 0
    restart_cause: str | None = None
    log_url: str | None = None
    download_url: str | None = None
    kind: str = "actor"


@dataclass(frozen=True, kw_only=True)
class ClusterStatus:
    """The cluster at one moment. ``actors`` holds those that have not ended."""

    workers: tuple[WorkerInfo, ...]
    clients: tuple[ClientInfo, ...]
    actors: tuple[ActorInfo, ...]
    total_cpus: float
    vacant_cpus: float
