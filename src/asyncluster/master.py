"""The master: sockets and a clock around the scheduler."""

import asyncio
import contextlib
import functools
import itertools
import os
import secrets
import socket
import time

from msgspec.structs import replace

from asyncluster._master.ledger import Ledger
from asyncluster._master.overview import Observer
from asyncluster._master.scheduler import Disconnected, Event, Scheduler, Tick
from asyncluster._master.store import MasterStore
from asyncluster._runtime import checks, processes
from asyncluster._runtime.service import Service
from asyncluster._runtime.tasks import Tasks, logger, patiently
from asyncluster._wire import handshake, http, keeping, observing, sockets
from asyncluster._wire import messages as m
from asyncluster._wire.addresses import DEFAULT_PORT, parse_listen_address, reachable_here
from asyncluster._wire.peer import Peer, Received
from asyncluster._wire.tokens import TlsFolder, find_credentials
from asyncluster._wire.uplink import MASTER_TIMEOUT

TICK_SECONDS = 0.25
SHUTDOWN_SECONDS = 15.0  # for the actors to end, and again for the workers to leave
_MAX_COUNTED_PAUSE = 1.0
_TICKS_PER_BUNDLE_SWEEP = 8
_SELF = 0  # the peer that ticks come from


class Master(Service):
    """Places actors on workers and keeps the registry. Use it with ``async with``.

    Port 0 picks a free one. Leaving the block stops the whole cluster. With a ``monitor_port``, it
    also serves the dashboard and the metrics. ``store`` is the folder of the cluster's store.
    ``replica`` is another folder or ``s3://bucket/prefix`` that follows the store, and fills an empty one.

    If this process dies, calls go on, and a master that is started at the same address within
    ``master_timeout`` seconds takes the cluster over.
    """

    def __init__(
        self,
        port: int = DEFAULT_PORT,
        *,
        host: str = "127.0.0.1",
        monitor_port: int | None = None,
        store: str | os.PathLike[str] | None = None,
        replica: str | os.PathLike[str] | None = None,
        master_timeout: float = MASTER_TIMEOUT,
        token: str | None = None,
        tls: TlsFolder = None,
    ) -> None:
        super().__init__()
        self._bind_address = parse_listen_address(host, port)
        self._monitor_address = None if monitor_port is None else parse_listen_address(host, monitor_port)
        self._monitor: http.HttpPort | None = None
        self._credentials = find_credentials(token, tls)
        self._master_timeout = checks.master_timeout(master_timeout) or 0.0
        self._scheduler = Scheduler(
            m.PYTHON_VERSION,
            master_id=secrets.token_hex(8),
            first_epoch=time.time_ns(),
            has_store=store is not None,
            patience=self._master_timeout,
        )
        if replica is not None and store is None:
            raise ValueError("a replica is a copy of the cluster's store; give --store DIR or store= too")
        self._store = None if store is None else MasterStore(store, replica)
        if self._store:
            self._scheduler.on_ended = self._store.note_end
            self._scheduler.is_store_temporary = self._store.is_temporary
        self._leaves_cluster_running = False
        self._observer = Observer(self._scheduler, lambda: self._now)
        self._ledger = Ledger(self._scheduler)
        self._listener: sockets.Listener | None = None
        self._peers: dict[int, Peer] = {}
        self._peer_numbers = itertools.count(_SELF + 1)
        self._bundles: dict[str, bytes] = {}
        self._tasks = Tasks()
        self._changed = asyncio.Event()
        self._now = 0.0
        self._clock = time.monotonic()

    @property
    def address(self) -> str:
        """``host:port`` at which this machine reaches the master."""
        if not self._listener:
            raise RuntimeError("the Master has no address yet; enter it with `async with` first")
        return str(reachable_here(self._listener.address))

    @property
    def monitor_url(self) -> str | None:
        """``http://host:port`` at which this machine reaches the monitor, if one is running."""
        return http.url(reachable_here(self._monitor.address), self._credentials) if self._monitor else None

    @property
    def dashboard_url(self) -> str | None:
        """`monitor_url` with the view token, for a browser."""
        return http.dashboard_url(self.monitor_url, self._credentials)

    async def _start(self) -> None:
        processes.raise_descriptor_limit()
        if self._store:
            self._scheduler.go_on_from(await self._store.start())  # this machine's clock may be behind
        self._listener = sockets.Listener(await sockets.bind(self._bind_address), self._greet)
        sockets.warn_if_exposed(self._listener.address, self._credentials)
        if self._monitor_address:
            here = reachable_here(self._listener.address)
            self._monitor = await http.HttpPort.open(
                self._monitor_address, "asyncluster.monitor", self._credentials, here
            )
        self._tasks.spawn(self._tick_forever())

    async def _stop(self) -> None:
        async with contextlib.AsyncExitStack() as then:  # last to first, even if this is cancelled
            if self._store:
                then.push_async_callback(self._store.close)
            then.push_async_callback(self._tasks.close)
            then.callback(self._hang_up)
            if self._listener:
                then.push_async_callback(self._listener.close)
            if self._monitor:
                await self._monitor.close()
            if self._listener and not self._leaves_cluster_running:
                await self._stop_cluster()

    def _hang_up(self) -> None:
        for peer in self._peers.values():
            peer.close()

    async def _stop_cluster(self) -> None:
        scheduler = self._scheduler
        self._apply(_SELF, m.Shutdown())
        await self._wait_until_empty(scheduler.actors)
        goodbye = m.Goodbye("the cluster was stopped", deliberate=True)
        for number in scheduler.workers:
            self._peers[number].send(goodbye)
        await self._wait_until_empty(scheduler.workers)
        for peer in self._peers.values():
            peer.send(goodbye)

    async def _wait_until_empty(self, records: object) -> None:
        async def wait() -> None:
            while records:
                self._changed.clear()
                await self._changed.wait()

        with contextlib.suppress(TimeoutError):
            await patiently(SHUTDOWN_SECONDS, wait())

    async def _greet(self, sock: socket.socket, route: str | None) -> None:
        if route == handshake.STORE_ROUTE and self._store:
            await sockets.authenticate(sock, self._credentials, route)
            self._store.adopt(sock)
            return
        if route is not None:
            raise handshake.no_such_job()
        await sockets.authenticate(sock, self._credentials)
        number = next(self._peer_numbers)
        self._peers[number] = Peer(
            sock, functools.partial(self._receive, number), functools.partial(self._lose, number)
        )

    def _receive(self, number: int, received: Received) -> None:
        match message := received.message:
            case keeping.AboutValues() | keeping.CatchUp():
                self._deliver(self._ledger.handle(number, message, self._time()), received.number)
            case m.Restart():
                self._apply(number, message, received.number)
            case m.AboutJob() | m.Create():
                if type(message) is m.Trouble and not self._scheduler.is_watched(message.job_id):
                    logger.warning("actor %s %s", message.job_id[:8], message.text)
                self._apply(number, message)
            case m.Heartbeat(usage):
                self._apply(number, message)
                self._observer.figures.heard(number, usage)
            case observing.Inquiry():
                self._tasks.spawn(self._observer.answer(received))
            case m.CodeOffer(digest):
                if number in self._scheduler.clients:
                    self._apply(number, message)
                received.answer(m.CodeReceipt(held=digest in self._bundles))
            case m.CodeUpload(digest, data):
                self._bundles[digest] = data
                received.answer(m.CodeReceipt(held=True))
            case m.CodeQuery(digest):
                received.answer(m.Bundle(self._bundles.get(digest)))
            case m.Shutdown():
                self._leaves_cluster_running = False
                self._end()
            case _:
                self._apply(number, message, received.number)

    def _lose(self, number: int, goodbye: m.Goodbye) -> None:
        if (worker := self._scheduler.workers.get(number)) and not self._scheduler.stopping:
            logger.info("worker %s is gone: %s", worker.worker_id, goodbye.reason)
        self._apply(number, Disconnected(goodbye.reason, self._peers.pop(number).was_broken))

    def _time(self) -> float:
        """The scheduler's clock skips the time in which this loop stood still, as nobody could be heard."""
        previous, self._clock = self._clock, time.monotonic()
        self._now += min(self._clock - previous, _MAX_COUNTED_PAUSE)
        return self._now

    def _apply(self, number: int, event: Event, question: int = 0) -> None:
        self._deliver(self._scheduler.handle(number, event, self._time()), question)
        if type(event) is m.WorkerHello and (worker := self._scheduler.workers.get(number)):
            logger.info("worker %s joined with %g CPUs", worker.worker_id, event.cpus)
        if self._scheduler.stopping:
            self._changed.set()

    def _deliver(self, outgoing: list[tuple[int, m.Message]], question: int = 0) -> None:
        """If these come of a ``question``, the `Answer` among them gets its number."""
        for target, message in outgoing:
            if peer := self._peers.get(target):
                if type(message) is m.Welcome:
                    message = replace(
                        message,
                        monitor_port=self._monitor.address.port if self._monitor else None,
                        master_timeout=self._master_timeout,
                        is_store_temporary=self._scheduler.is_store_temporary,
                    )
                peer.send_soon(message, -question if question and isinstance(message, m.Answer) else 0)
                if type(message) is m.Goodbye:
                    self._peers.pop(target).close()

    async def _tick_forever(self) -> None:
        for ticks in itertools.count(1):
            await asyncio.sleep(TICK_SECONDS)
            self._apply(_SELF, Tick())
            self._deliver(self._ledger.handle(_SELF, None, self._now))
            if self._bundles and ticks % _TICKS_PER_BUNDLE_SWEEP == 0 and not self._scheduler.is_recovering:
                for digest in self._bundles.keys() - self._scheduler.code_in_use():
                    del self._bundles[digest]
