"""The worker: starts a job for each actor that the master sends, and passes callers on to it."""

import asyncio
import contextlib
import math
import os
import shutil
import socket
import tempfile
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path

from asyncluster import _checks, _http, _processes
from asyncluster._code.cache import CodeCache
from asyncluster._hosting import hardware, logs, memory
from asyncluster._hosting.inspector import Inspector
from asyncluster._hosting.job import Job, last_lines
from asyncluster._hosting.pool import Pool
from asyncluster._service import Service
from asyncluster._tasks import Tasks, off_loop, patiently
from asyncluster._wire import addresses, handshake, sockets
from asyncluster._wire import messages as m
from asyncluster._wire.frames import ProtocolError
from asyncluster._wire.peer import Peer, ask_master_once
from asyncluster._wire.tokens import find_token
from asyncluster.errors import ClusterError, NotConnectedError, ResourceError

HEARTBEAT_SECONDS = 1.0
MEMORY_CHECK_SECONDS = 0.2


@dataclass
class _Hosted:
    start: m.Start
    task: asyncio.Task[None]
    job: Job | None = None
    cause: str = "was ended with its worker"  # for when there is no job to say


class Worker(Service):
    """Hosts actors for the master at ``master_address``. Use it with ``async with``.

    ``cpu_num`` defaults to what affinity and cgroup quotas allow. ``gpus`` names device ids, and
    defaults to ``$CUDA_VISIBLE_DEVICES`` or else all that NVML finds. ``resources`` are amounts of
    whatever else actors may ask for. Callers come to ``host`` (by default the interface that
    reaches the master) and ``port``, or are sent to ``advertise``, a host or ``host:port``.
    Actors' output goes to files in ``log_dir``, by default a folder that goes with the worker,
    and is served over HTTP on ``log_server_port``. The oldest of it is dropped past ``max_log_bytes``
    for one actor or ``max_total_log_bytes`` for all.
    The modules in ``preload`` are imported once, ahead of all actors.
    """

    def __init__(
        self,
        master_address: str,
        cpu_num: float | None = None,
        *,
        gpus: str | Iterable[int | str] | None = None,
        resources: Mapping[str, float] | None = None,
        host: str | None = None,
        advertise: str | None = None,
        port: int = 0,
        log_server_port: int = 0,
        log_dir: str | os.PathLike[str] | None = None,
        max_log_bytes: int | str = logs.MAX_LOG_BYTES,
        max_total_log_bytes: int | str = logs.MAX_TOTAL_LOG_BYTES,
        preload: str | Iterable[str] = (),
        token: str | None = None,
    ) -> None:
        super().__init__()
        self._master_address = addresses.parse_address(master_address)
        self._cpus = hardware.count_cpus() if cpu_num is None else _checks.amount("cpu_num", cpu_num)
        self._ration_cpus = True
        self._gpus = hardware.find_gpus(gpus)
        self._resources = _checks.resources(resources)
        self._bind_address = addresses.parse_listen_address(host or "127.0.0.1", port)
        self._host_given = bool(host)
        self._advertise = addresses.parse_address(advertise, default_port=0) if advertise else None
        self._log_dir = Path(log_dir).absolute() if log_dir else None
        self._log_server_port = addresses.parse_listen_address("127.0.0.1", log_server_port).port
        self._log_limits = (
            logs.check_limit("max_log_bytes", max_log_bytes),
            logs.check_limit("max_total_log_bytes", max_total_log_bytes),
        )
        self._preload = [preload] if isinstance(preload, str) else list(preload)
        if not all(isinstance(name, str) for name in self._preload):
            raise TypeError(f"preload takes the names of modules, as in ['torch'], not {preload!r}")
        self._token = find_token(token)
        self._worker_id = ""
        self._hosted: dict[str, _Hosted] = {}
        self._callers: set[Peer] = set()
        self._tasks = Tasks()
        self._cleanup = contextlib.AsyncExitStack()

    @property
    def worker_id(self) -> str:
        """Its name in `Client.status` and in errors. Empty until it has joined."""
        return self._worker_id

    # Starting and stopping

    async def _start(self) -> None:
        _processes.raise_descriptor_limit()
        cleanup = self._cleanup
        if self._log_dir:
            try:
                self._log_dir.mkdir(parents=True, exist_ok=True)
                tempfile.TemporaryFile(dir=self._log_dir).close()
            except OSError as error:
                reason = f"cannot keep logs in {self._log_dir}: {error.strerror}"
                raise ResourceError(
                    f"{reason}; give --log-dir or log_dir= a folder that can be written"
                ) from None
        sock = await sockets.dial_master(self._master_address, self._token)
        own_ip = sock.getsockname()[0]
        self._master = Peer(sock, self._receive, self._lose_master)
        cleanup.callback(self._master.close)  # last, so that the master knows when all else is gone
        bound = await sockets.bind(
            self._bind_address if self._host_given else self._bind_address._replace(host=own_ip)
        )
        listener = sockets.Listener(bound, self._greet)
        cleanup.callback(self._dismiss_callers)
        cleanup.push_async_callback(listener.close)
        self._scratch = Path(tempfile.mkdtemp(prefix="asyncluster-"))
        cleanup.push_async_callback(off_loop, lambda: shutil.rmtree(self._scratch, ignore_errors=True))
        self._inspector = Inspector(
            self._scratch, logs.Logs(self._log_dir or self._scratch, *self._log_limits)
        )
        cleanup.push_async_callback(self._inspector.close)
        log_server = await _http.HttpPort.open(
            listener.address._replace(port=self._log_server_port),
            "asyncluster.logserver",
            self._inspector.logs,
        )
        cleanup.push_async_callback(log_server.close)
        self._code = CodeCache(self._scratch, self._fetch_bundle)
        self._pool = Pool(math.ceil(self._cpus), self._preload, self._scratch)
        cleanup.push_async_callback(self._pool.close)
        await self._pool.start()
        cleanup.push_async_callback(self._tasks.close)
        cleanup.push_async_callback(self._end_actors)
        public = self._public_address(listener.address, own_ip)
        log_host = public.host or _http.public_host(listener.address.host)
        await self._join(public, _http.url(log_server.address._replace(host=log_host)))
        self._tasks.spawn(self._beat_forever())
        self._tasks.spawn(self._check_memory_forever())

    def _public_address(self, bound: addresses.Address, own_ip: str) -> addresses.Address:
        if self._advertise:
            return addresses.Address(self._advertise.host, self._advertise.port or bound.port)
        if addresses.is_wildcard(bound.host):
            # Beside the master, we are wherever each caller finds the master.
            return bound._replace(host="" if addresses.is_loopback(own_ip) else own_ip)
        return bound

    async def _join(self, address: addresses.Address, log_server_url: str) -> None:
        hello = m.WorkerHello(
            python=m.PYTHON_VERSION,
            hostname=socket.gethostname(),
            pid=os.getpid(),
            host=address.host,
            port=address.port,
            cpus=self._cpus,
            ration_cpus=self._ration_cpus,
            gpus=self._gpus,
            resources=self._resources,
            log_server_url=log_server_url,
        )
        try:
            welcome = await patiently(sockets.HANDSHAKE_SECONDS, self._master.ask(hello, m.Welcome))
        except (NotConnectedError, TimeoutError) as error:
            reason = str(error) or "no answer came"
            raise NotConnectedError(f"cannot join the master at {self._master_address}: {reason}") from None
        self._worker_id = welcome.peer_id
        self._inspector.start_over()

    async def _stop(self) -> None:
        await self._cleanup.aclose()

    async def _end_actors(self) -> None:
        if self._worker_id:
            self._master.send(m.Leave())
        while self._hosted:
            for job_id in self._hosted:
                self._end_actor(m.End(job_id, f"was ended with its worker, {self._worker_id}", graceful=True))
            await asyncio.wait([hosted.task for hosted in self._hosted.values()])

    def _dismiss_callers(self) -> None:
        for caller in self._callers:
            caller.close()

    # The master

    def _receive(self, message: m.Message) -> None:
        match message:
            case m.Start(job_id):
                task = self._tasks.spawn(self._host(job_id))
                self._hosted[job_id] = _Hosted(message, task)
                task.add_done_callback(
                    lambda _: self._master.send(m.Ended(job_id, self._hosted.pop(job_id).cause))
                )
            case m.End():
                self._end_actor(message)
            case _:
                raise ProtocolError(f"the master sent {type(message).__name__}")

    def _lose_master(self, goodbye: m.Goodbye) -> None:
        if self._worker_id:  # until then, `_start` finds out for itself
            lost = NotConnectedError(f"lost the master at {self._master_address}: {goodbye.reason}")
            self._end(None if goodbye.deliberate else lost)

    async def _beat_forever(self) -> None:
        while not self._master.goodbye:
            self._master.send(m.Heartbeat(self._inspector.usage()))
            await asyncio.sleep(HEARTBEAT_SECONDS)
        self._lose_master(self._master.goodbye)

    async def _fetch_bundle(self, digest: str) -> bytes:
        bundle = await ask_master_once(self._master_address, self._token, m.CodeQuery(digest), m.Bundle)
        if bundle.data is None:
            raise FileNotFoundError("the master no longer holds its creator's files; connect again")
        return bundle.data

    # Actors

    async def _host(self, job_id: str) -> None:
        """See an actor from its start to its end, and leave the cause of that in its record."""
        hosted = self._hosted[job_id]
        try:
            with self._inspector.watching(job_id) as (log_path, stem):
                async with self._code.provide(hosted.start.spec) as (cwd, import_paths):
                    master = str(self._master_address)
                    job = hosted.job = await self._pool.assign(
                        m.Assignment(
                            hosted.start,
                            self._worker_id,
                            master,
                            self._token,
                            cwd,
                            import_paths,
                            log_path,
                            stem,
                        )
                    )
                    self._inspector.started(job_id, job)
                    self._master.send(m.Started(job_id, job.pid or 0, log_path))
                    await job.ended.wait()
        except (ClusterError, OSError, ValueError) as error:
            hosted.cause = f"could not start on worker {self._worker_id}: {error}"
            return
        hosted.cause = job.cause or _processes.describe_exit(job.code)
        if output := last_lines(log_path):
            hosted.cause += f"\nIts last output:\n{output}"

    def _end_actor(self, request: m.End) -> None:
        hosted = self._hosted.get(request.job_id)
        if hosted and hosted.job:
            hosted.job.end(request)
        elif hosted:
            hosted.cause = request.cause
            hosted.task.cancel()

    async def _check_memory_forever(self) -> None:
        while True:
            await asyncio.sleep(MEMORY_CHECK_SECONDS)
            limits = {
                hosted.job: limit
                for hosted in self._hosted.values()
                if hosted.job and (limit := hosted.start.spec.max_memory)
            }
            try:
                usage = memory.resident_bytes(limits) if limits else {}
            except OSError:  # no descriptor to spare just now
                continue
            for job, used in usage.items():
                if used > limits[job]:
                    job.kill(
                        f"was killed for using {used / 2**20:.0f} MiB, past its max_memory of "
                        f"{limits[job] / 2**20:g} MiB; raise the limit or use less"
                    )

    # Callers

    async def _greet(self, sock: socket.socket, job_id: str | None) -> None:
        if job_id is None:
            await sockets.authenticate(sock, self._token)
            caller: Peer = Peer(
                sock, lambda message: self._hear(caller, message), lambda _: self._forget(caller)
            )
            self._callers.add(caller)
        elif (hosted := self._hosted.get(job_id)) and hosted.job:
            await hosted.job.hand_over(sock)
        else:
            raise handshake.no_such_job()

    def _forget(self, caller: Peer) -> None:
        self._callers.discard(caller)
        self._inspector.forget(caller)

    def _hear(self, caller: Peer, message: m.Message) -> None:
        if not isinstance(message, m.Cancel):
            self._inspector.receive(caller, message)
        elif (hosted := self._hosted.get(message.job_id)) and hosted.job:
            hosted.job.control.send(message)
