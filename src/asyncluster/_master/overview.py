"""What the master tells monitors: the scheduler's registry, joined with the figures from heartbeats.

It only reads the scheduler. An answer is built a slice at a time, serves all who ask while it is fresh,
and takes a bounded share of the master's time however many ask.
"""

import asyncio
import itertools
import json
import time
from collections import Counter
from collections.abc import AsyncIterator, Callable, Sequence
from typing import Any, TypeVar

from asyncluster._master.figures import Figures, WorkerFigures
from asyncluster._master.scheduler import Scheduler
from asyncluster._master.scheduler.records import ActorRecord, WorkerRecord
from asyncluster._master.search import Search
from asyncluster._master.waits import why_held, why_waiting
from asyncluster._wire import observing as o
from asyncluster._wire.addresses import Address
from asyncluster._wire.peer import Received

T = TypeVar("T")
_Polled = o.OverviewQuery | o.ClientSummaryQuery  # what open pages ask every second

MAX_LISTED_ACTORS = 3000
MAX_LISTED_JOBS = 20_000
MAX_CHARTED_WORKERS = 32
FRESH_SECONDS = 0.25
_REST_FACTOR = 4  # after building an answer, the master rests this many times as long
_SLICE_SECONDS = 0.005
_MAX_EXPLAINED_DEMANDS = 20
_MAX_GANGS = 100
_BRIEF_FIELDS = ("job_id", "class_name", "name", "state", "kind", "rank", "restarts", "exit_code")


class Observer:
    """``clock`` gives the scheduler's time."""

    def __init__(self, scheduler: Scheduler, clock: Callable[[], float]) -> None:
        self._scheduler = scheduler
        self._clock = clock
        self.figures = Figures(scheduler)
        self._answers: dict[_Polled, tuple[float, o.Overview]] = {}  # with when each goes stale
        self._turn = asyncio.Lock()
        self._rest_until = 0.0

    async def answer(self, received: Received) -> None:
        match question := received.message:
            case o.JobsQuery():
                received.answer(await self._jobs(question))
            case o.HistoryQuery(job_id):
                received.answer(self._history(job_id))
            case o.SummaryQuery(job_id):
                received.answer(o.Overview(_dumps(self._summary(job_id)).encode()))
            case o.OverviewQuery() | o.ClientSummaryQuery():
                async with self._turn:
                    if not received.peer.goodbye:  # else it has given up waiting
                        received.answer(await self._shared_overview(question))

    def _find(self, job_id: str) -> ActorRecord | None:
        return self._scheduler.actors.get(job_id) or self._scheduler.ended.get(job_id)

    def _addresses(self, worker_ids: set[str]) -> dict[str, str]:
        return {
            each.worker_id: str(Address(each.hello.host, each.hello.port))
            for each in self._scheduler.workers.values()
            if each.worker_id in worker_ids
        }

    def _history(self, job_id: str) -> o.History:
        if not (actor := self._find(job_id)) or actor.is_slot:
            return o.History(job_id, None, (), {})
        addresses = self._addresses({life.worker_id for life in actor.lives})
        return o.History(job_id, actor.info(), actor.lives, addresses)

    def _summary(self, job_id: str) -> dict[str, Any] | None:
        if not (actor := self._find(job_id)):
            return None
        silence = self._clock() - actor.worker.last_heard if actor.worker and not actor.ended else 0.0
        return {
            **self._describe_actor(actor),
            "waiting_for": why_waiting(self._scheduler, actor, self._clock()),
            "silent_seconds": round(silence, 1),
        }

    async def _jobs(self, question: o.JobsQuery) -> o.Jobs:
        found = await self._select(question.client_id, question.job)
        addresses = self._addresses({actor.worker.worker_id for actor in found if actor.worker})
        return o.Jobs(tuple([actor.info() async for part in _slices(found) for actor in part]), addresses)

    async def _select(self, client_id: str | None, job: str | None = None) -> list[ActorRecord]:
        if job and (known := self._find(job)):
            return [known]
        found = [
            actor
            async for part in _slices([*self._scheduler.ended.values(), *self._scheduler.actors.values()])
            for actor in part
            if not actor.is_slot
            if actor.creator.info.client_id == client_id
            or (job and (_is_named(actor, job) or actor.job_id.startswith(job.lower())))
        ]
        return sorted(found, key=lambda actor: actor.serial)[-MAX_LISTED_JOBS:]

    async def _shared_overview(self, question: _Polled) -> o.Overview:
        now = time.monotonic()
        self._answers = {key: each for key, each in self._answers.items() if each[0] > now}
        if question not in self._answers:
            await asyncio.sleep(self._rest_until - now)
            began = time.thread_time()
            overview = o.Overview(await self._build(question))
            self._rest_until = time.monotonic() + (time.thread_time() - began) * _REST_FACTOR
            self._answers[question] = max(time.monotonic() + FRESH_SECONDS, self._rest_until), overview
        return self._answers[question][1]

    async def _build(self, question: _Polled) -> bytes:
        if isinstance(question, o.ClientSummaryQuery):
            return (await _json_array(await self._select(question.client_id), _describe_briefly)).encode()
        return await self._overview(Search(question.search, self.figures.worker_ids()), question.state)

    async def _overview(self, search: Search, only_state: str) -> bytes:
        scheduler = self._scheduler
        states: Counter[str] = Counter()
        owned: Counter[str] = Counter()
        waiting: dict[object, list[ActorRecord]] = {}
        urgent: list[ActorRecord] = []  # listed first, if not all can be
        others: list[ActorRecord] = []
        runs = list(scheduler.ended_runs)
        async for part in _slices([*scheduler.actors.values(), *reversed(scheduler.ended.values())]):
            for actor in part:
                if actor.is_hidden:
                    continue
                state = "failed" if _has_failed(actor) else actor.state
                states[state] += 1
                if not actor.ended:
                    owned[actor.creator.info.client_id] += 1
                    if actor.is_run:
                        runs.append(actor)
                    if not (actor.worker or actor.gang):
                        held = why_held(scheduler, actor, self._clock())
                        waiting.setdefault(held or actor.demand, []).append(actor)
                if only_state and state != only_state:
                    continue
                if not search or search.fits(actor, state, self.figures.of_actor(actor).method):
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
            "totals": {
                "calls": self.figures.calls,
                "errors": self.figures.errors,
                "ended_actors": scheduler.endings.total(),
                "failed_actors": scheduler.endings[True],
            },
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
            "runs": await _json_array(runs, self._describe_actor),
            "actors": await _json_array(listed, self._describe_actor),
        }
        return (_dumps(summary)[:-1] + "".join(f',"{k}":{text}' for k, text in lists.items()) + "}").encode()

    def _charted(self, workers: list[WorkerRecord]) -> list[tuple[WorkerFigures, bool]]:
        """Return the busiest, each with whether it has left."""
        charted = [(self.figures.of_worker(worker), False) for worker in workers]
        charted += [(figures, True) for figures in self.figures.of_departed_workers()]
        return sorted(charted, key=lambda each: -each[0].usage.cpu)[:MAX_CHARTED_WORKERS]

    def _describe_worker(self, worker: WorkerRecord) -> dict[str, Any]:
        return {
            **vars(worker.info()),
            **self.figures.of_worker(worker).usage._asdict(),
            "actors": sum(not actor.is_slot for actor in worker.actors.values()),
            "silent_seconds": round(self._clock() - worker.last_heard, 1),
        }

    def _describe_history(self, charted: tuple[WorkerFigures, bool]) -> dict[str, Any]:
        figures, has_left = charted
        return {"worker_id": figures.worker_id, "samples": figures.samples(), "has_left": has_left}

    def _describe_waiting(self, actors: list[ActorRecord]) -> dict[str, Any]:
        return {
            "classes": dict(Counter(actor.request.ref.class_name for actor in actors).most_common(5)),
            "count": len(actors),
            "seconds": round(max(0.0, self._clock() - actors[0].created), 1),
            "reason": why_waiting(self._scheduler, actors[0], self._clock()) or "",
        }

    def _describe_actor(self, actor: ActorRecord) -> dict[str, Any]:
        now = self._clock()
        return {
            **vars(actor.info()),
            **self.figures.of_actor(actor)._asdict(),
            "failed": _has_failed(actor),
            "short_cause": _short_cause(actor),
            "age_seconds": round(max(0.0, now - actor.created), 1),
            "dead_seconds": round(now - actor.ended_at, 1) if actor.ended else None,
        }


def _describe_briefly(actor: ActorRecord) -> dict[str, Any]:
    info = vars(actor.info())
    return {
        **{name: info[name] for name in _BRIEF_FIELDS},
        "worker": actor.last_worker_id,
        "failed": _has_failed(actor),
        "short_cause": _short_cause(actor),
    }


def _short_cause(actor: ActorRecord) -> str | None:
    """Return why it has ended, or else why it was last restarted, without the output that its log has."""
    cause = actor.ended.cause if actor.ended else actor.restart_cause
    return str(cause.without_output()) if cause else None


def _is_named(actor: ActorRecord, name: str) -> bool:
    if actor.share:
        return bool(actor.started) and name in actor.request.ref.class_name.split(", ")
    if (gang := actor.request.ref.gang) and gang.name:
        return name in (gang.name, f"{gang.name}[{gang.rank}]")
    return actor.request.name == name


def _has_failed(actor: ActorRecord) -> bool:
    return bool(actor.ended and actor.ended.cause.is_failure)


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
