"""Workers as Ray's nodes, and their resources under Ray's names."""

import os
import socket
from collections import Counter
from typing import Any

from asyncluster import WorkerInfo
from asyncluster.compat.ray import _job

NODE = "node:"  # before an address, the resource that only that node has
HEAD = "node:__internal_head__"


def workers() -> tuple[WorkerInfo, ...]:
    return _job.client().status().workers


def host_of(worker: WorkerInfo) -> str:
    return worker.address.rpartition(":")[0].strip("[]")


def local_worker() -> WorkerInfo | None:
    """Return a worker on this machine."""
    return next((worker for worker in workers() if worker.hostname == socket.gethostname()), None)


def get_node_ip_address(address: str | None = None) -> str:
    """Return the address at which the cluster reaches this machine."""
    if context := _job.context():
        return context.host
    worker = local_worker() if _job.is_initialized() else None
    return host_of(worker) if worker else socket.gethostbyname(socket.gethostname())


def _resources(worker: WorkerInfo, cpus: float, gpus: float, others: dict[str, float]) -> dict[str, float]:
    memory = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")  # this machine's, as workers do not say
    named = {"CPU": cpus, "GPU": gpus, f"{NODE}{host_of(worker)}": 1.0, **others}
    amounts = {**named, "memory": 0.7 * memory // 1, "object_store_memory": 0.3 * memory // 1}
    return {name: float(amount) for name, amount in amounts.items() if amount > 0}


def nodes() -> list[dict[str, Any]]:
    return [
        {
            "NodeID": worker.worker_id,
            "Alive": True,
            "alive": True,
            "NodeManagerAddress": host_of(worker),
            "NodeManagerHostname": worker.hostname,
            "NodeName": host_of(worker),
            "Resources": _resources(worker, worker.total_cpus, worker.total_gpus, worker.resources),
            "Labels": {},
        }
        for worker in workers()
    ]


def cluster_resources() -> dict[str, float]:
    total = Counter[str]()
    for node in nodes():
        total.update(node["Resources"])
    return dict(total)


def available_resources() -> dict[str, float]:
    """Functions' processes are kept warm but make way for anything else, so their CPUs count as available."""
    status, total = _job.client().status(), Counter[str]()
    for worker in status.workers:
        lent = sum(
            each.n_cpu for each in status.actors if (each.kind, each.worker) == ("function", worker.worker_id)
        )
        cpus = min(worker.vacant_cpus + lent, worker.total_cpus)
        total.update(_resources(worker, cpus, worker.vacant_gpus, worker.vacant_resources))
    return dict(total)
