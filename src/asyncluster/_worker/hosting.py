"""The actors on one worker, each from the master's `Start` to the report of its end."""

import asyncio
import contextlib
import dataclasses
import socket
import time
from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from msgspec.structs import replace

from asyncluster._code.cache import CodeCache, CodeMissing
from asyncluster._runtime import processes
from asyncluster._runtime.tasks import Tasks, logger, one_round
from asyncluster._wire import activity, handshake
from asyncluster._wire import messages as m
from asyncluster._wire.buffers import Broadcast, NoRoom
from asyncluster._wire.causes import Cause, Code, because
from asyncluster._wire.forking import CALLER, MEMBER
from asyncluster._wire.handshake import route_of
from asyncluster._wire.observing import ACTIVITY_SUFFIX
from asyncluster._worker import deadlines, memory
from asyncluster._worker.building import Unbuildable
from asyncluster._worker.environments import Environments
from asyncluster._worker.inspector import Inspector
from asyncluster._worker.job import Job, last_lines
from asyncluster.errors import ClusterError

MEMORY_CHECK_SECONDS = 0.2
LAST_LINES_SECONDS = 1.0
LAST_LINES_JOBS = 4  # each time, so that output costs the master little however many actors print
MAX_ENDED_RUNS = 20

# Makes an assignment from the start, the working folder, the import paths, the log's path and the stem.
Assign = Callable[[m.Start, str, tuple[str, ...], str, str], m.Assignment]


@dataclass
class _Hosted:
    start: m.Start
    task: asyncio.Task[None]
    ended: m.Ended  # what to report, unless something better is found out
    job: Job | None = None
    started: m.Started | None = None
    constructed: bool = False
    progress: tuple[int, ...] | None = None
    last_lines: m.LastLines | None = None

    def holding(self, *, has_ended: bool) -> m.Holding:
        ended = self.ended if has_ended else None
        return m.Holding(self.start, self.started, self.constructed, ended, self.progress, self.last_lines)


def _routes_to(start: m.Start) -> list[str]:
    routes, gang = [route_of(start.job_id)], start.request.ref.gang
    if gang and start.seat and not gang.rank:  # the others meet at their leader
        routes.append(route_of(gang.meeting_id(start.incarnation.epoch)))
    return routes


def _is_run(start: m.Start) -> bool:
    return start.request.ref.kind == "run"


def _cause_of_exit(start: m.Start, code: int | None) -> Cause:
    if not _is_run(start) or code is None:
        return because(Code.EXITED, processes.describe_exit(code))
    if code:
        return because(Code.RUN_FAILED, code if code > 0 else 128 - code, processes.describe_exit(code))
    return because(Code.FINISHED)


class Hosting:
    """``report`` sends to the master, and says whether there is one just now."""

    def __init__(
        self,
        environments: Environments,
        code: CodeCache,
        inspector: Inspector,
        assign: Assign,
        report: Callable[[m.Message], bool],
    ) -> None:
        self.worker_id = ""
        self.drain_seconds = 0.0
        self._environments, self._code, self._inspector = environments, code, inspector
        self._assign, self._report = assign, report
        self._hosted: dict[str, _Hosted] = {}
        self._routes: dict[str, str] = {}  # their ids
        self._remembered: dict[str, m.Holding] = {}  # ended, where the master may die before it has acted
        self._ended_runs: deque[m.Holding] = deque(maxlen=MAX_ENDED_RUNS)  # every master hears of these
        self._is_draining = False
        self._is_unfit = False
        self._tasks = Tasks()
        self._tasks.spawn(self._check_memory_forever())
        self._tasks.spawn(self._tell_last_lines_forever())
        self._tasks.spawn(code.mend_forever())

    def job(self, job_id: str) -> Job | None:
        hosted = self._hosted.get(job_id)
        return hosted.job if hosted else None

    async def hand_over(self, sock: socket.socket, route: str) -> None:
        """Give the job a caller's socket; or, by its second route, that of a member of its gang."""
        if (job := self.job(job_id := self._routes.get(route, ""))) is None:
            raise handshake.no_such_job()
        await job.hand_over(sock, CALLER if route == route_of(job_id) else MEMBER)

    def holdings(self) -> list[m.Holding]:
        """Return what a new master must be told."""
        return [
            *self._ended_runs,
            *self._remembered.values(),
            *(each.holding(has_ended=False) for each in self._hosted.values()),
        ]

    def forget(self, job_id: str) -> None:
        self._remembered.pop(job_id, None)

    def forget_told(self) -> None:
        """A master has heard of these ends. Only where it may restart the actor does it say `Forget`."""
        self._remembered = {
            k: each for k, each in self._remembered.items() if each.start.request.ref.max_restarts
        }

    def start(self, start: m.Start) -> None:
        job_id = start.job_id
        self.forget(job_id)
        task = self._tasks.spawn(
            (self._hold_slot if start.request.ref.kind == "slot" else self._host)(job_id)
        )
        cause = because(Code.DRAINED_UNSTARTED, self.worker_id)
        self._hosted[job_id] = _Hosted(start, task, m.Ended(job_id, cause))
        self._routes.update(dict.fromkeys(_routes_to(start), job_id))
        task.add_done_callback(lambda _: self._retire(self._hosted.pop(job_id)))
        if self._is_draining:  # the master had not heard yet
            task.cancel()
        elif start.request.slot_id and start.request.slot_id not in self._hosted:
            self.end(m.End(job_id, because(Code.RELEASED), graceful=False))

    def move_with_gang(self, job_id: str) -> None:
        if job := self.job(job_id):
            self._move(job_id, job, because(Code.GANG_MOVED))

    def end(self, order: m.End) -> None:
        hosted = self._hosted.get(order.job_id)
        if hosted and hosted.job:
            hosted.job.end(order)
        elif hosted:
            hosted.ended = m.Ended(order.job_id, order.cause)
            if not hosted.task.cancelling():
                hosted.task.cancel()

    def relay(self, message: m.Relay, buffers: Sequence[Any]) -> None:
        """Pass one broadcast on to several jobs."""
        no_room_for = buffers if isinstance(buffers, NoRoom) else ()
        shared = Broadcast([] if no_room_for else [buffer.data for buffer in buffers])
        for target in message.targets:
            if job := self.job(target.job_id):
                job.control.send(
                    m.Relayed(target.job_id, target.caller, target.call_id, (*no_room_for,)), shared
                )

    async def drain(self) -> None:
        """End every actor. Leases, and actors that can restart, get `drain_seconds` to finish up."""
        self._is_draining = True
        for job_id, hosted in self._hosted.items():
            if not hosted.job:
                self.end(m.End(job_id, hosted.ended.cause, graceful=True))
            elif self.drain_seconds and (
                hosted.start.request.ref.max_restarts or hosted.start.request.spec.lease
            ):
                self._move(job_id, hosted.job, because(Code.DRAINED, self.worker_id))
            else:
                hosted.job.end(m.End(job_id, because(Code.WORKER_STOPPED, self.worker_id), graceful=True))
        while self._hosted:
            await asyncio.wait([hosted.task for hosted in self._hosted.values()])
        await self._tasks.close()

    async def _hold_slot(self, slot_id: str) -> None:
        """A slot is only a record here, for a new master to hear of. It lasts until its actors have gone."""
        hosted = self._hosted[slot_id]
        hosted.started, hosted.constructed = m.Started(slot_id, 0, ""), True
        self._report(hosted.started)
        self._report(m.Constructed(slot_id))
        try:
            await asyncio.Future()
        finally:
            while tenants := [
                each for each in self._hosted.values() if each.start.request.slot_id == slot_id
            ]:
                for each in () if self._is_draining else tenants:
                    self.end(m.End(each.start.job_id, because(Code.RELEASED), graceful=True))
                await asyncio.wait([each.task for each in tenants])

    async def _host(self, job_id: str) -> None:
        """See an actor from its start to its end, and leave the news of that in its record."""
        hosted = self._hosted[job_id]
        spec = hosted.start.request.spec

        def tell_of_build() -> None:
            self._report(m.Trouble(job_id, f"waits while worker {self.worker_id} builds its environment"))

        try:
            with self._inspector.watching(job_id, hosted.start.incarnation.epoch) as (log_path, stem):
                async with (
                    self._code.provide(spec) as (cwd, import_paths),
                    self._environments.provide(
                        spec.environment, cwd, hosted.start.creator.client_id, tell_of_build
                    ) as pool,
                ):
                    began = time.monotonic()
                    assignment = self._assign(hosted.start, cwd, import_paths, log_path, stem)
                    job = hosted.job = await pool.assign(assignment)
                    self._is_unfit = False
                    job.on_news = lambda news: self._pass_on(hosted, news)
                    self._inspector.started(job_id, job)
                    hosted.started = m.Started(job_id, job.pid or 0, log_path)
                    self._report(hosted.started)
                    for news in job.early_news:
                        self._pass_on(hosted, news)
                    last = await self._await_end(job_id, job, stem + ACTIVITY_SUFFIX)
                    self._tell_last_lines(job_id)
                    await self._check_for_lost_code(hosted.start, job, began)
        except (CodeMissing, Unbuildable, ValueError) as error:
            hosted.ended = m.Ended(job_id, because(Code.NOT_STARTED, self.worker_id, error))
            return
        except (ClusterError, OSError) as error:
            if not self._is_unfit:
                logger.warning("worker %s cannot start actors just now: %s", self.worker_id, error)
            self._is_unfit = True
            hosted.ended = m.Ended(job_id, because(Code.WORKER_UNFIT, self.worker_id, error))
            return
        if job.was_too_slow and last.method and last.method != "__exit__" and hosted.start.request.saves_last:
            text = f"was killed in `{last.method}` when its time to end was up"
            self._report(m.Trouble(job_id, f"{text}, and loses all since its last checkpoint"))
        cause = job.cause or _cause_of_exit(hosted.start, job.code)
        if output := last_lines(log_path):
            cause = cause.then(Code.WITH_OUTPUT, output)
        hosted.ended = m.Ended(job_id, cause, None if last.is_guess else last.call)

    async def _await_end(self, job_id: str, job: Job, activity_path: str) -> activity.Reading:
        """Return what it was doing last."""

        async def take_stack() -> str:
            with contextlib.suppress(OSError):
                return await self._inspector.stack(job_id) or ""
            return ""

        enforcing = self._tasks.spawn(deadlines.enforce(job, activity_path, take_stack))
        try:
            await job.ended.wait()
        finally:
            enforcing.cancel()
        if job.cause and job.cause.code is Code.TIMED_OUT:
            return dataclasses.replace(enforcing.result(), is_guess=False)
        return activity.read(activity_path)

    async def _check_for_lost_code(self, start: m.Start, job: Job, since: float) -> None:
        """A constructor that has worked before is not to blame if its files were deleted under it."""
        has_failed = job.cause and job.cause.code is Code.CONSTRUCTOR_FAILED and start.incarnation.restarts
        if has_failed and await self._code.has_lacked_files(start.request.spec, since):
            raise CodeMissing("its shipped files were deleted while it was starting")

    def _pass_on(self, hosted: _Hosted, news: m.AboutJob) -> None:
        hosted.constructed |= isinstance(news, m.Constructed)
        if isinstance(news, m.Saved):
            hosted.progress = news.progress
            hosted.start = replace(
                hosted.start, incarnation=replace(hosted.start.incarnation, has_checkpoint=True)
            )
        if isinstance(news, m.Moving) and hosted.job:
            self._move(news.job_id, hosted.job, because(Code.TERMINATED))
        else:
            self._report(news)

    def _move(self, job_id: str, job: Job, cause: Cause) -> None:
        self._report(m.Moving(job_id))
        job.move(m.Move(cause, time.monotonic() + self.drain_seconds))

    def _retire(self, hosted: _Hosted) -> None:
        for route in _routes_to(hosted.start):
            del self._routes[route]
        is_told = self._report(hosted.ended)
        if _is_run(hosted.start):
            self._ended_runs.append(hosted.holding(has_ended=True))
        elif not is_told or hosted.start.request.ref.max_restarts:
            self._remembered[hosted.start.job_id] = hosted.holding(has_ended=True)

    def _tell_last_lines(self, job_id: str) -> None:
        if lines := self._inspector.last_lines(job_id):
            self._hosted[job_id].last_lines = lines
            self._report(lines)

    async def _tell_last_lines_forever(self) -> None:
        while True:
            await asyncio.sleep(LAST_LINES_SECONDS)
            for job_id in self._inspector.untold_jobs(LAST_LINES_JOBS):
                self._tell_last_lines(job_id)

    async def _check_memory_forever(self) -> None:
        while True:
            await asyncio.sleep(MEMORY_CHECK_SECONDS)
            limits = {
                hosted.job: limit
                for hosted in self._hosted.values()
                if hosted.job and (limit := hosted.start.request.spec.max_memory)
            }
            with one_round("measure actors' memory"):
                for job, used in (memory.resident_bytes(limits) if limits else {}).items():
                    if used > limits[job]:
                        job.kill(because(Code.OVER_MEMORY, f"{used / 2**20:.0f}", f"{limits[job] / 2**20:g}"))
