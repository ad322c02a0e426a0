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
    was last restarted. A gang's member has its `GangInfo.gang_id`, and its ``rank``.
    A submitted script's ``kind`` is ``"run"``, and once it has ended by itself it has an ``exit_code``.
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
    gang_id: str | None = None
    rank: int | None = None
    exit_code: int | None = None


@dataclass(frozen=True, kw_only=True)
class GangInfo:
    """A gang; or, if ``kind`` is ``"reservation"``, the slots from one `reserve`.

    ``state`` is as for an actor. ``workers`` are by rank, and ``waiting_for`` says why it has none.
    """

    gang_id: str
    kind: str
    class_name: str
    name: str | None
    client_id: str
    size: int
    placement: str
    state: str
    workers: tuple[str | None, ...]
    n_cpu: float
    n_gpu: float
    restarts: int
    waiting_for: str | None


@dataclass(frozen=True, kw_only=True)
class Context:
    """Where an actor or a function is running. Other machines reach this one as ``host``.

    ``gpus`` are the devices that it holds. Outside a gang, ``rank`` is 0 and ``world_size`` 1.
    """

    job_id: str
    worker: str
    host: str
    gpus: tuple[str, ...]
    restarts: int
    rank: int
    world_size: int


@dataclass(frozen=True, kw_only=True)
class ClusterStatus:
    """The cluster at one moment. ``actors`` holds those that have not ended, but no waiting gang's.

    ``runs`` holds the submitted scripts, with the latest that have ended.
    """

    workers: tuple[WorkerInfo, ...]
    clients: tuple[ClientInfo, ...]
    actors: tuple[ActorInfo, ...]
    total_cpus: float
    vacant_cpus: float
    gangs: tuple[GangInfo, ...] = ()
    runs: tuple[ActorInfo, ...] = ()
