"""All that a worker can tell about its actors: their logs, their figures and their stacks."""

import asyncio
import contextlib
import itertools
import os
import time
from collections.abc import Iterator

from asyncluster._runtime.tasks import Tasks, one_round, patiently
from asyncluster._wire import activity
from asyncluster._wire import messages as m
from asyncluster._wire import observing as o
from asyncluster._wire.peer import Peer, Received
from asyncluster._worker.details import EndedDetails
from asyncluster._worker.echo import Echo
from asyncluster._worker.job import Job
from asyncluster._worker.logs import Logs
from asyncluster._worker.meter import Gauge, Meter
from asyncluster._worker.scratch import Scratch
from asyncluster.errors import NotConnectedError

SWEEP_SECONDS = 0.2
_JOBS_PER_SWEEP = 100  # with more, deleted files are looked for less often
_STACK_SECONDS = 3.0
_AWAITS_SECONDS = 0.3  # a job that takes longer to list its awaits is in a method, which its stack shows
_STACK_POLL_SECONDS = 0.02


class Inspector:
    def __init__(self, scratch: Scratch, logs: Logs) -> None:
        self.logs = logs
        self._scratch = scratch
        self._meter = Meter()
        self._ended_details = EndedDetails()
        self._untold: dict[str, None] = {}  # jobs with new output for the master, longest waiting first
        self._echoes: dict[str, Echo] = {}
        self._stack_turn = asyncio.Lock()
        self._tasks = Tasks()
        self._tasks.spawn(self._sweep_forever())

    async def close(self) -> None:
        await self._tasks.close()
        await self.logs.enforce()

    @contextlib.contextmanager
    def watching(self, job_id: str, epoch: int) -> Iterator[tuple[str, str]]:
        """For the life of one job. Gives the path of its log, and the stem of its other files."""
        stem = str(self._scratch.ensure() / job_id)
        log = self.logs.open(job_id, epoch)
        self._meter.gauges[job_id] = Gauge(stem + o.ACTIVITY_SUFFIX)
        try:
            yield log.path, stem
        finally:
            self._meter.retire(job_id)
            self._ended_details.keep(job_id, epoch, activity.read_details(stem + o.ACTIVITY_SUFFIX))
            self._untold.pop(job_id, None)
            self.logs.close(job_id)
            if echo := self._echoes.pop(job_id, None):
                echo.send_news(everything=True)
            for suffix in (o.ACTIVITY_SUFFIX, o.STACK_SUFFIX):
                with contextlib.suppress(OSError):
                    os.remove(stem + suffix)

    def started(self, job_id: str, job: Job) -> None:
        def relay(output: o.Output) -> None:
            if (echo := self._echoes.get(job_id)) and not echo.is_congested():
                echo.peer.send(output)

        self._meter.gauges[job_id].job = job
        job.on_output = relay

    def usage(self) -> bytes:
        """Return what the next heartbeat carries."""
        return self._meter.report(self.logs.size)

    def start_over(self) -> None:
        """Call it on joining a master."""
        self._meter.start_over()

    def untold_jobs(self, count: int) -> list[str]:
        """Return some of the jobs for which `last_lines` has news."""
        return list(itertools.islice(self._untold, count))

    def last_lines(self, job_id: str) -> m.LastLines | None:
        """Return what the master should hold of a running job's log, unless it does already."""
        self._untold.pop(job_id, None)
        log = self.logs.live[job_id]
        log.refresh()
        if log.told == log.end:
            return None
        log.told = log.end
        return m.LastLines(job_id, *log.last_lines())

    def receive(self, received: Received) -> None:
        peer = received.peer
        match message := received.message:
            case o.Backlog(calls):
                for job_id, count in calls.items():
                    if gauge := self._meter.gauges.get(job_id):
                        gauge.pending[peer] = count
            case o.Follow(job_id, label):
                if (log := self.logs.get(job_id)) and log.live:
                    self._echoes[job_id] = Echo(peer, job_id, label, log)
                elif log:
                    Echo(peer, job_id, label, log).send_news(everything=True)
            case o.Flush():
                for echo in self._echoes.values():
                    if echo.peer is peer:
                        echo.log.refresh()
                        echo.send_news(everything=True)
                received.answer(o.Flushed())
            case o.RunningQuery(job_id):
                gauge = self._meter.gauges.get(job_id)
                reading = activity.read(gauge.path) if gauge else activity.Reading()
                received.answer(o.Running(reading.method, reading.method_seconds, reading.call))
            case o.DetailsQuery(job_id, epoch):
                received.answer(self._details(job_id, epoch))
            case o.LogQuery() | o.StackQuery():
                self._tasks.spawn(self._answer(received, message))
            case _:
                raise received.unexpected()

    def forget(self, peer: Peer) -> None:
        self._echoes = {job_id: echo for job_id, echo in self._echoes.items() if echo.peer is not peer}
        for gauge in self._meter.gauges.values():
            gauge.pending.pop(peer, None)

    def _details(self, job_id: str, epoch: int) -> o.DetailsReport:
        details = self._ended_details.get(job_id, epoch)
        if (log := self.logs.live.get(job_id)) and epoch == next(reversed(log.lives)):
            details = activity.read_details(self._meter.gauges[job_id].path)
        if not details:
            return o.DetailsReport(known=False)
        return o.DetailsReport(
            True, details.methods, details.failure, max(0, time.time() - details.failed_at)
        )

    def _open_files(self) -> dict[int, list[str]]:
        files = {}
        for job_id, gauge in self._meter.gauges.items():
            if gauge.job and gauge.job.pid:
                folder, name = os.path.split(self.logs.live[job_id].path)
                logs = [name] if folder == str(self._scratch.path) else []
                files[gauge.job.pid] = [job_id + o.ACTIVITY_SUFFIX, job_id + o.STACK_SUFFIX, *logs]
        return files

    async def _sweep_forever(self) -> None:
        for sweeps in itertools.count():
            await asyncio.sleep(SWEEP_SECONDS)
            if self.logs.live and sweeps % (1 + len(self.logs.live) // _JOBS_PER_SWEEP) == 0:
                with contextlib.suppress(OSError):  # the next actor that starts will say so
                    self._scratch.rescue(self._open_files())
            for job_id in self.logs.sweep():
                if echo := self._echoes.get(job_id):
                    echo.send_news()
                if (log := self.logs.live[job_id]).told != log.end and self._meter.gauges[job_id].job:
                    self._untold[job_id] = None
            with one_round("trim logs"):
                await self.logs.enforce()

    async def _answer(self, received: Received, question: o.LogQuery | o.StackQuery) -> None:
        try:
            if isinstance(question, o.LogQuery):
                received.answer(await self._read_log(question))
            else:
                received.answer(o.Stack(await self.stack(question.job_id)))
        except OSError as error:
            received.peer.send(
                m.Goodbye(f"the worker cannot read the actor's files: {error.strerror}", False)
            )

    async def _read_log(self, question: o.LogQuery) -> o.LogPiece:
        offset, size = question.offset, question.size
        if question.epoch is not None and (log := self.logs.get(question.job_id)):
            return await log.read_life(question.epoch, offset, size, with_earlier=question.with_earlier)
        return await self.logs.read(question.job_id, offset, size)

    async def stack(self, job_id: str) -> str | None:
        async with self._stack_turn:
            return await self._stack(o.StackQuery(job_id))

    async def _stack(self, question: o.StackQuery) -> str | None:
        gauge = self._meter.gauges.get(question.job_id)
        if not (gauge and (job := gauge.job) and job.pid):
            return None
        path, text = self._scratch.path / (question.job_id + o.STACK_SUFFIX), b""
        with contextlib.suppress(FileNotFoundError, ProcessLookupError):  # it is just starting, or ending
            os.truncate(path, 0)
            os.kill(job.pid, o.STACK_SIGNAL)
            for _ in range(int(_STACK_SECONDS / _STACK_POLL_SECONDS)):
                await asyncio.sleep(_STACK_POLL_SECONDS)
                previous, text = text, path.read_bytes()
                if text and text == previous:
                    break
        awaits = None
        with contextlib.suppress(TimeoutError, NotConnectedError):
            awaits = (await patiently(_AWAITS_SECONDS, job.control.ask(question, o.Stack))).text
        return "\n".join(filter(None, [awaits, text.decode("utf-8", "replace")]))
