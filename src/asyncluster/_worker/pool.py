"""A worker's job processes: the fork server that makes them, and the buffer of warm ones."""

import asyncio
import contextlib
import json
import os
import socket
import sys
from collections.abc import Sequence

from asyncluster._runtime import forks, processes
from asyncluster._runtime.tasks import Tasks, logger, off_loop
from asyncluster._wire import forking, sockets
from asyncluster._wire import messages as m
from asyncluster._worker.job import Job, last_lines
from asyncluster._worker.scratch import Scratch
from asyncluster.errors import NotConnectedError, ResourceError

MAX_WARM_JOBS = 32
MAX_FORKS_IN_FLIGHT = 16
_MAX_FAILED_FORKS = 3 * MAX_FORKS_IN_FLIGHT
_REFILL_DELAY_SECONDS = 0.02  # a fork would take a core from the actor that is just starting
_RETRY_SECONDS = 0.5


class Pool:
    def __init__(
        self,
        size: int,
        preload: Sequence[str],
        scratch: Scratch,
        interpreter: processes.Interpreter | None = None,
    ) -> None:
        self._interpreter = interpreter
        self.size = max(1, min(size, MAX_WARM_JOBS))
        self._preload = list(preload)
        self._scratch = scratch
        self._tag_range = processes.new_tag_range()
        self._tags = iter(self._tag_range)
        self._jobs: dict[int, Job] = {}  # by tag
        self._spare: list[Job] = []  # warm, or being forked
        self._takers = 0
        self._turn = asyncio.Lock()
        self._changed = asyncio.Event()
        self._server: socket.socket | None = None  # while it is ready for requests
        self._failure: str | None = None  # why the latest attempt to make jobs failed
        self._failed_forks = 0
        self._tasks = Tasks()

    @property
    def warm(self) -> list[Job]:
        return [job for job in self._spare if job.pid]

    def new_tag(self) -> int:
        """The fork server kills every process that has one of these when the worker goes."""
        return next(self._tags)

    async def start(self) -> None:
        """Return once the fork server has imported all that it preloads."""
        self._tasks.spawn(self._serve_forever())
        while not self._server:
            if self._failure:
                raise ResourceError(self._failure)
            await self._wait_for_change()

    async def assign(self, assignment: m.Assignment) -> Job:
        """Return a job that has accepted ``assignment``. Raises `ResourceError` if none can be made."""
        while True:
            job = await self._take()
            try:
                await job.control.ask(assignment, m.Accepted)
            except NotConnectedError:
                continue  # it died while it was warm, so nothing of the user's has run
            except BaseException:
                job.kill()
                raise
            return job

    async def close(self) -> None:
        """Kill every job that is left, and the fork server."""
        self.size = 0
        for job in self._jobs.values():
            job.kill()
        await self._tasks.close()
        for job in list(self._jobs.values()):
            job.exited(None)

    async def _take(self) -> Job:
        self._takers += 1
        try:
            async with self._turn:
                self._failure = None
                while not (warm := self.warm):
                    self._refill()
                    if self._failure:
                        raise ResourceError(self._failure)
                    await self._wait_for_change()
        finally:
            self._takers -= 1
        self._spare.remove(warm[0])
        asyncio.get_running_loop().call_later(_REFILL_DELAY_SECONDS, self._refill)
        return warm[0]

    async def _wait_for_change(self) -> None:
        self._changed.clear()
        await self._changed.wait()

    def _job_changed(self, tag: int) -> None:
        job = self._jobs[tag]
        if job.ended.is_set():
            del self._jobs[tag]
            if job in self._spare:
                self._spare.remove(job)
        self._failed_forks = 0 if job.pid else self._failed_forks + 1
        if self._failed_forks < _MAX_FAILED_FORKS:
            self._refill()
        else:
            self._failure = (
                f"the worker cannot fork ({self._server_output()}); check its memory and `ulimit -u`"
            )
        self._changed.set()

    def _refill(self) -> None:
        wanted = min(self.size and self.size + self._takers, len(self.warm) + MAX_FORKS_IN_FLIGHT)
        try:
            while self._server and len(self._spare) < wanted:
                self._fork(self._server)
        except ConnectionError:
            pass  # the fork server has died, and the next one will refill
        except OSError as error:
            self._failure = f"the worker cannot start a process: {error.strerror}; see `ulimit -n`"

    def _fork(self, server: socket.socket) -> None:
        tag = self.new_tag()
        with contextlib.ExitStack() as theirs, contextlib.ExitStack() as ours:
            control, their_control = forks.socket_pair()
            ours.enter_context(control)
            theirs.enter_context(their_control)
            handover, their_handover = forks.socket_pair()
            ours.enter_context(handover)
            theirs.enter_context(their_handover)
            socket.send_fds(
                server, [forking.REQUEST.pack(tag)], [their_control.fileno(), their_handover.fileno()]
            )
            ours.pop_all()
        job = self._jobs[tag] = Job(tag, control, handover, lambda: self._job_changed(tag))
        self._spare.append(job)

    async def _serve_forever(self) -> None:
        while True:
            try:
                await self._run_server()
            except OSError as error:
                self._failure = f"the worker cannot start its fork server: {error}"
                self._changed.set()
                await asyncio.sleep(_RETRY_SECONDS)

    async def _run_server(self) -> None:
        """Run one fork server until it dies."""
        ours, theirs = forks.socket_pair()
        with ours:
            with theirs, open(self._scratch.ensure() / "fork-server.log", "wb") as output:
                process = processes.start_module(
                    "asyncluster._job.forkserver",
                    theirs,
                    env=self._environment(),
                    output=output,
                    interpreter=self._interpreter,
                )
            try:
                await self._read_reports(ours)
            except (EOFError, ConnectionError):
                pass
            finally:
                was_ready, self._server = self._server is not None, None
                if ours.fileno() >= 0:  # else this is a forked child, and the process is its parent's
                    ours.close()  # the fork server takes this as the end, and reaps its jobs
                    if not was_ready:
                        processes.kill_group(process.pid)
                    await off_loop(process.wait, to_the_end=True)
        if not was_ready:
            raise OSError(self._server_output() or f"it {processes.describe_exit(process.returncode)}")
        logger.warning("the fork server %s; starting another", processes.describe_exit(process.returncode))
        for job in list(self._jobs.values()):
            job.orphan()

    async def _read_reports(self, server: socket.socket) -> None:
        await sockets.read_exactly(server, forking.REPORT.size)
        self._server, self._failure = server, None
        self._refill()
        self._changed.set()
        while True:
            tag, code = forking.REPORT.unpack(await sockets.read_exactly(server, forking.REPORT.size))
            if job := self._jobs.get(tag):
                job.exited(code)

    def _environment(self) -> dict[str, str]:
        settings = {
            "tags": [self._tag_range.start, self._tag_range.stop],
            "preload": self._preload,
            "import_paths": [os.path.abspath(path) for path in [*sys.path, ""]] if self._preload else [],
            "scratch": str(self._scratch.path),
        }
        programs = [os.path.dirname(self._interpreter.executable)] if self._interpreter else []
        # A process with threads or a CUDA context cannot be forked safely. Each job sets its own values.
        return {
            **(processes.without_pythonpath() if self._interpreter else os.environ),
            **({"PATH": os.pathsep.join([*programs, *os.get_exec_path()])} if programs else {}),
            **dict.fromkeys(forking.THREAD_VARIABLES, "1"),
            **dict.fromkeys(forking.GPU_VARIABLES, ""),
            forking.SETTINGS_VARIABLE: json.dumps(settings),
        }

    def _server_output(self) -> str:
        return last_lines(str(self._scratch.path / "fork-server.log"))
