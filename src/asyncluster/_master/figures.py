"""The figures from workers' heartbeats. Those of actors are kept as they came, until somebody looks."""

import contextlib
import struct
import time
from dataclasses import dataclass, field

import msgpack

from asyncluster._master.scheduler import Scheduler
from asyncluster._master.scheduler.records import ActorRecord, WorkerRecord
from asyncluster._wire.frames import ProtocolError
from asyncluster._wire.observing import ActorUsage, WorkerUsage

HISTORY_SAMPLES = 300  # for each worker, one a heartbeat
HISTORY_SECONDS = 300.0
MAX_DEPARTED_WORKERS = 1000
_SAMPLE = struct.Struct("d3f")  # the time, then cpu, memory and call rate

_Key = tuple[str, int, int]


@dataclass(eq=False)
class WorkerFigures:
    worker_id: str
    usage: WorkerUsage = field(default_factory=WorkerUsage)
    history: bytearray = field(default_factory=bytearray)
    heard_at: float = 0.0

    def samples(self) -> list[tuple[float, float, int, float]]:
        return [
            (round(at, 1), round(cpu, 2), int(size), round(rate, 1))
            for at, cpu, size, rate in _SAMPLE.iter_unpack(bytes(self.history))
        ]


class Figures:
    """``calls`` and ``errors`` are of every worker that this master has heard, and never fall."""

    def __init__(self, scheduler: Scheduler) -> None:
        self.calls = self.errors = 0
        self._scheduler = scheduler
        self._workers: dict[_Key, WorkerFigures] = {}  # those that have left too, last heard last
        self._actors: dict[str, bytes] = {}

    def heard(self, peer: int, usage: bytes) -> None:
        scheduler = self._scheduler
        if not usage or not (worker := scheduler.workers.get(peer)):
            return
        figures = self.of_worker(worker)
        try:
            total, changed = msgpack.unpackb(usage)
            latest = WorkerUsage(*total[: len(WorkerUsage._fields)])
            figures.history += _SAMPLE.pack(time.time(), *total[:3])
            self.calls += max(0, latest.calls - figures.usage.calls)
            self.errors += max(0, latest.errors - figures.usage.errors)
            self._actors.update(changed)
        except (TypeError, ValueError, struct.error) as error:
            raise ProtocolError(f"a heartbeat is malformed: {error!r}") from None
        figures.usage, figures.heard_at = latest, time.monotonic()
        del figures.history[: -HISTORY_SAMPLES * _SAMPLE.size]
        self._workers.pop(key := _key_of(worker), None)
        self._workers[key] = figures
        if len(self._workers) > len(scheduler.workers) + MAX_DEPARTED_WORKERS:
            del self._workers[next(iter(self._workers))]
        if len(self._actors) > 2 * (len(scheduler.actors) + len(scheduler.ended)):
            kept = (
                self._actors.keys() & scheduler.actors.keys() | self._actors.keys() & scheduler.ended.keys()
            )
            self._actors = {job_id: self._actors[job_id] for job_id in kept}

    def worker_ids(self) -> list[str]:
        """Return those of the workers that are there, and of those that have left."""
        heard = [each.worker_id for each in self._workers.values()]
        return heard + [each.worker_id for each in self._scheduler.workers.values()]

    def of_worker(self, worker: WorkerRecord) -> WorkerFigures:
        return self._workers.get(_key_of(worker)) or WorkerFigures(worker.worker_id)

    def of_departed_workers(self) -> list[WorkerFigures]:
        """Return those that still have a place in the charts."""
        present = {_key_of(worker) for worker in self._scheduler.workers.values()}
        since = time.monotonic() - HISTORY_SECONDS
        return [each for key, each in self._workers.items() if key not in present and each.heard_at > since]

    def of_actor(self, actor: ActorRecord) -> ActorUsage:
        usage = ActorUsage()
        if packed := self._actors.get(actor.job_id):
            with contextlib.suppress(TypeError, ValueError):
                usage = ActorUsage(*msgpack.unpackb(packed)[: len(ActorUsage._fields)])
        if actor.ended or not actor.worker:  # its worker may have gone without a last word
            return ActorUsage(usage.calls, usage.errors, usage.call_seconds, latency=usage.latency)
        return usage


def _key_of(worker: WorkerRecord) -> _Key:
    """A worker that joins again is another peer, and goes on counting from where it was."""
    return worker.worker_id, worker.hello.pid, worker.hello.port
