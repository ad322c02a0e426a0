"""What the master tells monitors: the scheduler's registry, joined with the figures from heartbeats.

It only reads the scheduler. Figures are kept as they came and unpacked when somebody looks. An
answer is built a slice at a time, serves all who ask while it is fresh, and takes a bounded share
of the master's time however many ask.
"""

import asyncio
import contextlib
import itertools
import json
import struct
import time
from collections import Counter
from collections.abc import AsyncIterator, Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, TypeVar

import msgpack

from asyncluster._master.scheduler import Scheduler
from asyncluster._master.scheduler.records import ActorRecord, WorkerRecord
from asyncluster._wire import observing as o
from asyncluster._wire.addresses import Address
from asyncluster._wire.frames import ProtocolError
from asyncluster._wire.peer import Received

T = TypeVar("T")

MAX_LISTED_ACTORS = 3000
MAX_LISTED_JOBS = 20_000
HISTORY_SAMPLES = 300  # for each worker, one a heartbeat
MAX_CHARTED_WORKERS = 32
FRESH_SECONDS = 0.25
_REST_FACTOR = 4  # after building an answer, the master rests this many times as long
_SLICE_SECONDS = 0.005
_MAX_EXPLAINED_DEMANDS = 20
_MAX_GANGS = 100
_SAMPLE = struct.Struct("d3f")  # the time, then cpu, memory and call rate


@dataclass
class _Figures:
    usage: o.WorkerUsage = field(default_factory=o.WorkerUsage)
    history: bytearray = field(default_factory=bytearray)


class Observer:
    """``clock`` gives the scheduler's time."""

    def __init__(self, scheduler: Scheduler, clock: Callable[[], float]) -> None:
        self._scheduler = scheduler
        self._clock = clock
        self._workers: dict[int, _Figures] = {}
        self._actors: dict[str, bytes] = {}
        self._answers: dict[str, tuple[float, o.Overview]] = {}  # by search, with when it goes stale
        self._turn = asyncio.Lock()
        self._rest_until = 0.0

    def heard(self, peer: int, usage: bytes) -> None:
        scheduler = self._scheduler
        if not usage or peer not in scheduler.workers:
            return
        figures = self._workers.get(peer) or self._workers.setdefault(peer, _Figures())
        try:
            total, changed = msgpack.unpackb(usage)
            figures.usage = o.WorkerUsage(*total[: len(o.WorkerUsage._fields)])
            figures.history += _SAMPLE.pack(time.time(), *total[:3])
            self._actors.update(changed)
        except (TypeError, ValueError, struct.error) as error:
            raise ProtocolError(f"a heartbeat is malformed: {error!r}") from None
        del figures.history[: -HISTORY_SAMPLES * _SAMPLE.size]
        if len(self._actors) > 2 * (len(scheduler.actors) + len(scheduler.ended)):
            kept = (
                self._actors.keys() & scheduler.actors.keys() | self._actors.keys() & scheduler.ended.keys()
            )
            self._actors = {job_id: self._actors[job_id] for job_id in kept}
        if len(self._workers) > len(scheduler.workers):
            self._workers = {peer: each for peer, each in self._workers.items() if peer in scheduler.workers}

    async def answer(self, received: Received) -> None:
        if isinstance(question := received.message, o.JobsQuery):
            received.answer(await self._jobs(question))
        elif isinstance(question, o.OverviewQuery):
            async with self._turn:
                if not received.peer.goodbye:  # else it has given up waiting
                    received.answer(await self._shared_overview(question.search))

    async def _jobs(self, question: o.JobsQuery) -> o.Jobs:
        scheduler, job = self._scheduler, question.job
        if job and (known := scheduler.actors.get(job) or scheduler.ended.get(job)):
            found = [known]
        else:
            found = [
                actor
                async for part in _slices([*scheduler.ended.values(), *scheduler.actors.values()])
                for actor in part
                if not actor.is_slot
                if actor.creator.info.client_id == question.client_id
                or (job and (_is_named(actor, job) or actor.job_id.startswith(job.lower())))
            ]
        found = sorted(found, key=lambda actor: actor.serial)[-MAX_LISTED_JOBS:]
        workers = {actor.worker for actor in found}.intersection(scheduler.workers.values())
        return o.Jobs(
            tuple([actor.info() async for part in _slices(found) for actor in part]),
            {each.worker_id: str(Address(each.hello.host, each.hello.port)) for each in workers if each},
        )

    async def _shared_overview(self, search: str) -> o.Overview:
        now = time.monotonic()
        self._answers = {key: each for key, each in self._answers.items() if each[0] > now}
        if search not in self._answers:
            await asyncio.sleep(self._rest_until - now)
            began = time.thread_time()
            overview = o.Overview(await self._overview(search.lower().split()))
            self._rest_until = time.monotonic() + (time.thread_time() - began) * _REST_FACTOR
            self._answers[search] = max(time.monotonic() + FRESH_SECONDS, self._rest_until), overview
        return self._answers[search][1]

    async def _overview(self, words: list[str]) -> bytes:
        scheduler = self._scheduler
        states: Counter[str] = Counter()
        owned: Counter[str] = Counter()
        waiting: dict[object, list[ActorRecord]] = {}
        urgent: list[ActorRecord] = []  # listed first, if not all can be
        others: list[ActorRecord] = []
        async for part in _slices([*scheduler.actors.values(), *reversed(scheduler.ended.values())]):
            for actor in part:
                if actor.is_hidden:
                    continue
                state = "failed" if bool(actor.ended and actor.ended.cause.is_failure) else actor.state
                states[state] += 1
                if not actor.ended:
                    owned[actor.creator.info.client_id] += 1
                    if not (actor.worker or actor.gang):
                        waiting.setdefault(actor.demand, []).append(actor)
                if not words or _matches(actor, state, words):
                    (urgent if actor.restarts or state == "failed" else others).append(actor)
        waiting |= {gang: gang.living for gang in scheduler.waiting.gangs}
        listed = (urgent + others)[:MAX_LISTED_ACTORS]
        workers = list(scheduler.workers.values())
        infos = [worker.info() async for part in _slices(workers) for worker in part]
        summary = {
            "time": time.time(),
            "total_cpus": round(sum(info.total_cpus for info in infos), 4),
            "vacant_cpus": round(sum(info.vacant_cpus for info in infos), 4),
            "actor_counts": {**states, "dead": states["dead"] + states["failed"]},
            "unlisted_actors": len(urgent) + len(others) - len(listed),
        }
        lists = {
            "workers": await _json_array(workers, self._describe_worker),
            "history": await _json_array(self._charted(workers), self._describe_history),
            "clients": await _json_array(
                [client.info for client in scheduler.clients.values()],
                lambda info: {**vars(info), "actors": owned[info.client_id]},
            ),
            "waiting": await _json_array(
                list(waiting.values())[:_MAX_EXPLAINED_DEMANDS], self._describe_waiting, step=1
            ),
            "gangs": await _json_array(
                [
                    scheduler.describe_gang(gang)
                    for gang in itertools.islice(scheduler.gangs.values(), _MAX_GANGS)
                ],
                vars,
            ),
            "actors": await _json_array(listed, self._describe_actor),
        }
        return (_dumps(summary)[:-1] + "".join(f',"{k}":{text}' for k, text in lists.items()) + "}").encode()

    def _figures(self, worker: WorkerRecord) -> _Figures:
        return self._workers.get(worker.peer) or _Figures()

    def _charted(self, workers: list[WorkerRecord]) -> list[WorkerRecord]:
        return sorted(workers, key=lambda each: -self._figures(each).usage.cpu)[:MAX_CHARTED_WORKERS]

    def _describe_worker(self, worker: WorkerRecord) -> dict[str, Any]:
        return {
            **vars(worker.info()),
            **self._figures(worker).usage._asdict(),
            "actors": sum(not actor.is_slot for actor in worker.actors.values()),
            "silent_seconds": round(self._clock() - worker.last_heard, 1),
        }

    def _describe_history(self, worker: WorkerRecord) -> dict[str, Any]:
        samples = _SAMPLE.iter_unpack(bytes(self._figures(worker).history))
        return {
            "worker_id": worker.worker_id,
            "samples": [
                (round(at, 1), round(cpu, 2), int(size), round(rate, 1)) for at, cpu, size, rate in samples
            ],
        }

    def _describe_waiting(self, actors: list[ActorRecord]) -> dict[str, Any]:
        return {
            "classes": dict(Counter(actor.request.ref.class_name for actor in actors).most_common(5)),
            "count": len(actors),
            "seconds": round(self._clock() - actors[0].created, 1),
            "reason": self._scheduler.explain(actors[0]),
        }

    def _describe_actor(self, actor: ActorRecord) -> dict[str, Any]:
        usage, now = o.ActorUsage(), self._clock()
        if packed := self._actors.get(actor.job_id):
            with contextlib.suppress(TypeError, ValueError):
                usage = o.ActorUsage(*msgpack.unpackb(packed)[: len(o.ActorUsage._fields)])
        if actor.ended or not actor.worker:  # its worker may have gone without a last word
            usage = o.ActorUsage(usage.calls, usage.errors, usage.call_seconds, latency=usage.latency)
        return {
            **vars(actor.info()),
            **usage._asdict(),
            "failed": bool(actor.ended and actor.ended.cause.is_failure),
            "age_seconds": round(now - actor.created, 1),
            "dead_seconds": round(now - actor.ended_at, 1) if actor.ended else None,
        }


def _is_named(actor: ActorRecord, name: str) -> bool:
    if actor.share:
        return bool(actor.started) and name in actor.request.ref.class_name.split(", ")
    if (gang := actor.request.ref.gang) and gang.name:
        return name in (gang.name, f"{gang.name}[{gang.rank}]")
    return actor.request.name == name


def _matches(actor: ActorRecord, state: str, words: list[str]) -> bool:
    request, worker = actor.request, actor.worker.worker_id if actor.worker else ""
    ids = f"{actor.job_id} {actor.creator.info.client_id} {actor.gang.terms.leader_id if actor.gang else ''}"
    text = f"{request.ref.class_name} {request.name or ''} {state} {worker} {ids}".lower()
    return all(word in text for word in words)


async def _slices(items: Sequence[T], step: int = 100) -> AsyncIterator[Sequence[T]]:
    """Yield ``items`` a few at a time, and give the loop a turn whenever they have taken a while."""
    deadline = time.monotonic() + _SLICE_SECONDS
    for index in range(0, len(items), step):
        yield items[index : index + step]
        if time.monotonic() > deadline:
            await asyncio.sleep(0)
            deadline = time.monotonic() + _SLICE_SECONDS


async def _json_array(items: Sequence[T], describe: Callable[[T], object], step: int = 20) -> str:
    parts = [_dumps([describe(item) for item in part])[1:-1] async for part in _slices(items, step)]
    return f"[{','.join(parts)}]"


def _dumps(value: object) -> str:
    return json.dumps(value, separators=(",", ":"))
