"""The worker: starts a job for each actor that the master sends, and passes callers on to it."""

import asyncio
import contextlib
import math
import os
import socket
import tempfile
import time
from collections.abc import Awaitable, Iterable, Mapping
from pathlib import Path
from typing import TypeVar

from msgspec.structs import replace

from asyncluster._code import packages
from asyncluster._code.cache import CodeCache, CodeMissing
from asyncluster._runtime import checks, processes
from asyncluster._runtime.cleaners import keep_fresh
from asyncluster._runtime.service import Service
from asyncluster._runtime.sizes import parse_size
from asyncluster._runtime.tasks import Tasks, logger, off_loop, one_round
from asyncluster._wire import addresses, debugging, handshake, http, keeping, sockets
from asyncluster._wire import messages as m
from asyncluster._wire.frames import MAX_BUFFER_BYTES, ProtocolError
from asyncluster._wire.peer import Peer, Received, ask_master_once
from asyncluster._wire.tokens import TlsFolder, find_credentials
from asyncluster._wire.uplink import Uplink
from asyncluster._worker import hardware, logs
from asyncluster._worker.environments import Environments
from asyncluster._worker.hosting import Hosting
from asyncluster._worker.inspector import Inspector
from asyncluster._worker.pool import Pool
from asyncluster._worker.profiler import Profiler
from asyncluster._worker.scratch import Scratch
from asyncluster._worker.shelf import Shelf
from asyncluster._worker.stops import Stops
from asyncluster._worker.values import Values
from asyncluster.errors import ClusterError, NotConnectedError, ResourceError

A = TypeVar("A", bound=m.Answer)

HEARTBEAT_SECONDS = 1.0
DRAIN_SECONDS = 25.0  # within the 30 that Kubernetes and Slurm give by default
_CODE_SECONDS = 15.0  # for a bundle to be given to a new master again
_CODE_RETRY_SECONDS = 0.25


class Worker(Service):
    """Hosts actors for the master at ``master_address``. Use it with ``async with``.

    ``cpu_num`` defaults to what affinity and cgroup quotas allow. ``gpus`` names device ids, and
    defaults to ``$CUDA_VISIBLE_DEVICES`` or else all that NVML finds. ``resources`` are amounts of
    whatever else actors may ask for. Callers come to ``host`` (by default the interface that
    reaches the master) and ``port``, or are sent to ``advertise``, a host or ``host:port``.
    Actors' output goes to files in ``log_dir``, by default a folder that goes with the worker,
    and is served over HTTP on ``log_server_port``. The oldest of it is dropped past ``max_log_bytes``
    for one actor or ``max_total_log_bytes`` for all.
    The modules in ``preload`` are imported once, ahead of all actors. The values behind refs take
    up to ``value_memory``, by default 30% of the machine's, and beyond that go to its temporary folder.

    A master that is not there yet, or is lost, is waited for for ``master_timeout`` seconds: by
    default 300 at first, and then what the master says. Leaving the block drains the worker: actors
    that can restart get ``drain_seconds`` to finish their calls, checkpoint, and move to another.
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
        value_memory: int | str | None = None,
        master_timeout: float | None = None,
        drain_seconds: float = DRAIN_SECONDS,
        token: str | None = None,
        tls: TlsFolder = None,
    ) -> None:
        super().__init__()
        self._master_address = addresses.parse_address(master_address)
        self._cpus = hardware.count_cpus() if cpu_num is None else checks.amount("cpu_num", cpu_num)
        self._ration_cpus = True
        self._gpus = hardware.find_gpus(gpus)
        self._resources = checks.resources(resources)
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
        self._value_memory = None if value_memory is None else parse_size("value_memory", value_memory)
        self._credentials = find_credentials(token, tls)
        self._drain_seconds = checks.amount("drain_seconds", drain_seconds)
        timeout = checks.master_timeout(master_timeout)
        self._uplink = Uplink(self._master_address, self._credentials, timeout, self._receive, logger.warning)
        self._callers: set[Peer] = set()
        self._stops = Stops(lambda job_id: self._hosting.job(job_id), self._hang_up)
        self._tasks = Tasks()
        self._cleanup = contextlib.AsyncExitStack()

    @property
    def worker_id(self) -> str:
        """Its name in `Client.status` and in errors. Empty until it has joined."""
        return self._uplink.welcome.peer_id

    # Starting and stopping

    async def _start(self) -> None:
        processes.raise_descriptor_limit()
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
        own_ip = await self._uplink.find_own_ip()
        cleanup.callback(self._uplink.close)  # last, so that the master knows when all else is gone
        bound = await sockets.bind(
            self._bind_address if self._host_given else self._bind_address._replace(host=own_ip)
        )
        listener = sockets.Listener(bound, self._greet)
        sockets.warn_if_exposed(listener.address, self._credentials)
        cleanup.callback(self._dismiss_callers)
        cleanup.push_async_callback(listener.close)
        self._scratch = Scratch()
        cleanup.push_async_callback(off_loop, self._scratch.remove, to_the_end=True)
        self._profiler = Profiler(self._scratch)
        self._inspector = Inspector(
            self._scratch, logs.Logs(self._log_dir or self._scratch.path, *self._log_limits)
        )
        cleanup.push_async_callback(self._inspector.close)
        log_server = await http.HttpPort.open(
            listener.address._replace(port=self._log_server_port),
            "asyncluster.logserver",
            self._credentials,
            self._inspector.logs,
        )
        cleanup.push_async_callback(log_server.close)
        self._code = CodeCache(self._scratch.ensure, self._fetch_bundle)
        cleanup.push_async_callback(off_loop, self._code.close, to_the_end=True)
        self._pool = Pool(math.ceil(self._cpus), self._preload, self._scratch)
        cleanup.push_async_callback(self._pool.close)
        await self._pool.start()
        environments = Environments(self._pool, self._preload, self._scratch)
        cleanup.push_async_callback(environments.close)
        shelf = Shelf(self._value_memory, self._scratch)
        self._values = Values(shelf, self._uplink, self._master_address, self._credentials)
        cleanup.push_async_callback(self._values.close)
        self._own_address = addresses.reachable_here(listener.address)
        cleanup.push_async_callback(self._tasks.close)
        self._hosting = Hosting(environments, self._code, self._inspector, self._assignment, self._report)
        self._hosting.drain_seconds = self._drain_seconds
        cleanup.push_async_callback(self._drain)
        public = self._public_address(listener.address, own_ip)
        log_host = public.host or http.public_host(listener.address.host)
        self._hello = m.WorkerHello(
            python=m.PYTHON_VERSION,
            hostname=socket.gethostname(),
            pid=os.getpid(),
            host=public.host,
            port=public.port,
            cpus=self._cpus,
            ration_cpus=self._ration_cpus,
            gpus=self._gpus,
            resources=self._resources,
            packages=packages.versions(),
            log_server_url=http.url(log_server.address._replace(host=log_host), self._credentials),
        )
        await self._uplink.join(self._introduce, seconds=self._uplink.timeout)
        self._joined()
        self._tasks.spawn(self._stay_joined())
        self._tasks.spawn(self._beat_forever())
        self._tasks.spawn(keep_fresh(self._scratch.path))

    def _public_address(self, bound: addresses.Address, own_ip: str) -> addresses.Address:
        if self._advertise:
            return addresses.Address(self._advertise.host, self._advertise.port or bound.port)
        if addresses.is_wildcard(bound.host):
            # Beside the master, we are wherever each caller finds the master.
            return bound._replace(host="" if addresses.is_loopback(own_ip) else own_ip)
        return bound

    async def _stop(self) -> None:
        await self._cleanup.aclose()

    def _stop_for_good(self) -> None:
        """The whole cluster is about to end, so there will be nowhere for actors to move to."""
        if self.worker_id:
            self._hosting.drain_seconds = 0.0

    async def _drain(self) -> None:
        self._uplink.send(m.Leave())
        began = time.monotonic()
        await self._hosting.drain()
        await self._values.evacuate(self._hosting.drain_seconds - (time.monotonic() - began))

    def _dismiss_callers(self) -> None:
        for caller in self._callers:
            caller.close()

    # The master

    def _introduce(self, master: Peer, previous_master: str) -> Awaitable[m.Welcome]:
        holdings = self._hosting.holdings()
        hello = replace(
            self._hello,
            previous_master=previous_master,
            previous_id=self.worker_id,
            holdings=len(holdings),
            leaving=self._teardown is not None,
            is_beside_master=sockets.is_within_machine(master.connection.socket),
        )
        welcome = master.ask(hello, m.Welcome)
        for holding in holdings:
            master.send_soon(holding)
        self._values.introduce(master)
        return welcome

    def _joined(self) -> None:
        self._hosting.worker_id = self.worker_id
        self._hosting.forget_told()
        self._inspector.start_over()
        self._tasks.spawn(self._return_bundles())

    async def _stay_joined(self) -> None:
        goodbye = await self._uplink.keep_up(self._introduce, self._joined)
        self._stop_for_good()
        self._end(None if goodbye.deliberate else NotConnectedError(goodbye.reason))

    def _report(self, message: m.Message) -> bool:
        if master := self._uplink.peer:
            master.send_soon(message)
        return self._uplink.is_up

    def _receive(self, message: m.Message) -> None:
        match message:
            case m.Start():
                self._hosting.start(message)
            case m.End():
                self._hosting.end(message)
            case m.Moving(job_id):
                self._hosting.move_with_gang(job_id)
            case m.Forget(job_id):
                self._hosting.forget(job_id)
            case m.CallersGone(job_id) | keeping.CatchUp(job_id):
                if job := self._hosting.job(job_id):
                    job.control.send(message)
            case keeping.Free() | keeping.Pull():
                self._values.obey(message)
            case _:
                raise ProtocolError(f"the master sent {type(message).__name__}")

    async def _beat_forever(self) -> None:
        while True:
            with one_round("send a heartbeat"):
                self._uplink.send(m.Heartbeat(self._inspector.usage()))
            await asyncio.sleep(HEARTBEAT_SECONDS)

    def _assignment(
        self, start: m.Start, cwd: str, paths: tuple[str, ...], log_path: str, stem: str
    ) -> m.Assignment:
        master, timeout = str(self._master_address), self._uplink.timeout
        here = str(self._own_address)
        return m.Assignment(
            start,
            self.worker_id,
            master,
            self._credentials,
            cwd,
            paths,
            log_path,
            stem,
            timeout,
            here,
            self._hello.host,
        )

    async def _fetch_bundle(self, digest: str) -> bytes:
        waited = 0.0
        while waited < _CODE_SECONDS:
            with contextlib.suppress(NotConnectedError):  # if the master stays away, this worker ends
                if (data := (await self._ask(m.CodeQuery(digest), m.Bundle)).data) is not None:
                    return data
                waited += _CODE_RETRY_SECONDS
            await asyncio.sleep(_CODE_RETRY_SECONDS)
        raise CodeMissing("the master no longer holds its creator's files; connect again")

    async def _return_bundles(self) -> None:
        """A new master needs our actors' code: to restart them elsewhere, and for those that they create."""
        with contextlib.suppress(ClusterError, OSError):  # the next master will be given them
            for digest in self._code.in_use():
                if not (await self._ask(m.CodeOffer(digest), m.CodeReceipt)).held:
                    await self._ask(m.CodeUpload(digest, await self._code.read(digest)), m.CodeReceipt)

    async def _ask(self, question: m.Message, kind: type[A]) -> A:
        return await ask_master_once(self._master_address, self._credentials, question, kind)

    # Callers

    async def _greet(self, sock: socket.socket, route: str | None) -> None:
        if route is None:
            await sockets.authenticate(sock, self._credentials)
            caller: Peer = Peer(
                sock, self._hear, lambda _: self._forget(caller), max_buffer_bytes=MAX_BUFFER_BYTES
            )
            self._callers.add(caller)
        elif self.worker_id:
            await self._hosting.hand_over(sock, route)
        else:
            raise handshake.no_such_job()

    def _forget(self, caller: Peer) -> None:
        self._callers.discard(caller)
        self._inspector.forget(caller)
        self._values.forget(caller)
        self._stops.forget(caller)

    def _hang_up(self, caller: Peer) -> None:
        caller.close()
        self._forget(caller)

    async def _profile(self, received: Received, question: debugging.ProfileQuery) -> None:
        async def answer() -> None:
            received.answer(await self._profiler.profile(self._hosting.job(question.job_id), question))

        both = self._tasks.spawn(answer()), self._tasks.spawn(received.peer.wait_closed())
        await asyncio.wait(both, return_when=asyncio.FIRST_COMPLETED)
        for task in both:
            task.cancel()

    def _hear(self, received: Received) -> None:
        match message := received.message:
            case m.Relay():
                self._hosting.relay(message, received.buffers)
            case m.End():  # from a creator that is leaving while the master is away
                self._hosting.end(message)
            case m.Cancel(job_id):
                if job := self._hosting.job(job_id):
                    job.control.send(message)
            case keeping.ToKeeper() if self.worker_id:
                self._values.receive(received)
            case debugging.ProfileQuery():
                self._tasks.spawn(self._profile(received, message))
            case debugging.AboutStop():
                self._stops.receive(received)
            case _:
                self._inspector.receive(received)
