"""Giving values to a worker, and fetching them.

A process's *keeper* is its own worker, or one on its machine, or failing that any. It keeps what the
process makes. If it is on the same machine, all is read through it, so that a value comes there once.
"""

import asyncio
import contextlib
import math
import queue
import time
from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from asyncluster._caller import holdings
from asyncluster._caller import session as sessions
from asyncluster._caller.holdings import Holding
from asyncluster._caller.outcomes import Outcome, WithHoldings
from asyncluster._runtime import io_thread, steps
from asyncluster._runtime.lock import is_held, locked
from asyncluster._runtime.tasks import Tasks, logger, patiently, shielded
from asyncluster._serialization import values
from asyncluster._serialization.parcels import unwrap
from asyncluster._wire import calls
from asyncluster._wire import keeping as k
from asyncluster._wire.buffers import check_received
from asyncluster._wire.peer import Peer, Received
from asyncluster._wire.sockets import is_within_machine
from asyncluster._wire.value_peers import ValuePeers
from asyncluster.errors import ClusterError, NotConnectedError, ResourceError, ValueLostError, passing

NO_WORKER_SECONDS = 300.0  # for which a value waits for a worker to join
FINISH_SECONDS = 20.0  # for which a process that is leaving waits for its values to be kept
MAX_SENT_BYTES = 128 << 20  # that the keeper has yet to find room for; further values wait here
WAIT_SECONDS = 10.0  # for which a thread waits for the keeper, where it could also go on
_ASK_AGAIN_SECONDS = 0.1
_EXPLAIN_SECONDS = 5.0

fetches = Tasks()  # on the I/O thread. They end by themselves when the session does.


@dataclass(eq=False)
class _Upload:
    holding: Holding
    message: k.Keep
    buffers: Sequence[memoryview] | None  # None once they have been sent, unless they may be sent again
    inner: Sequence[Holding]
    watchers: list[Callable[[ClusterError | None], object]]
    size: int
    place: k.Place | None = None  # that it has been sent to


class Keeper(sessions.Part):
    def __init__(self, session: sessions.Session) -> None:
        super().__init__(session)
        self.uploads: dict[bytes, _Upload] = {}  # until the worker has answered
        self._unsent: deque[_Upload] = deque()
        self._sent_bytes = 0
        self._unannounced: dict[bytes, _Upload] = {}  # from then until the master knows too
        membership = session.membership
        self._peers = ValuePeers(
            membership.address, membership.credentials, self._has_gone, self._hear, self._lose
        )
        self._peers.is_awaited = lambda place: any(
            each.place == place for each in list(self.uploads.values())
        )
        self._own: tuple[k.Place, Peer] | None = None
        self._is_local = False
        self._own_worker = membership.own_worker
        self._finding: asyncio.Task[k.Place | ClusterError] | None = None

    # Finding the keeper

    def attach(self) -> asyncio.Task[k.Place | ClusterError]:
        self._finding = self._finding or self.session.tasks.spawn(self._find())
        return self._finding

    async def _find(self) -> k.Place | ClusterError:
        try:
            place, peer = await self._connect_to_any()
        except ClusterError as error:
            self._finding = None
            for upload in list(self._unsent):
                self._end(upload, error)
            return error
        peer.send(k.Attach(self.session.client_id))
        steps.run(self._adopt, place, peer)
        return place

    async def _connect_to_any(self) -> tuple[k.Place, Peer]:
        found = k.KeeperFound(self._own_worker, is_local=True)
        excluded: tuple[str, ...] = ()
        began, reason = time.monotonic(), "no worker has joined; start one with `asyncluster worker`"
        explain_at = began + _EXPLAIN_SECONDS
        while time.monotonic() - began < NO_WORKER_SECONDS:
            if self.uploads and time.monotonic() > explain_at:
                explain_at = math.inf
                logger.warning("asyncluster: a value is waiting for a worker to keep it, and %s", reason)
            if found.place:
                try:
                    peer, self._is_local = await self._peers.connect(found.place), found.is_local
                    return found.place, peer
                except ClusterError as error:
                    excluded, reason = (
                        (*excluded, found.place.worker_id),
                        f"no worker can be reached: {error}",
                    )
            sock = (await self.session.joined()).connection.socket
            question = k.KeeperQuery(sock.getsockname()[0], is_within_machine(sock), excluded)
            if (found := await self.session.ask(question, k.KeeperFound)).place is None:
                await asyncio.sleep(_ASK_AGAIN_SECONDS)
                excluded = ()
        raise ResourceError(f"workers keep the values behind refs, and {reason}")

    async def _has_gone(self, worker_id: str) -> bool:
        return (await self.session.ask(k.MemberQuery(worker_id), k.Member)).has_gone

    @locked
    def _lose(self, place: k.Place, reason: str) -> None:
        if self._own and self._own[0] == place:
            self._own = self._finding = None
        loss = f"worker {place.worker_id} was lost as it was being given the value: {reason}"
        for upload in [each for each in self._unannounced.values() if each.place == place]:
            upload.holding.settle(place, upload.message.is_outcome)
        for upload in [each for each in self.uploads.values() if each.place == place]:
            if upload.buffers is None:
                self._end(upload, lost(loss))
            else:
                upload.place = None
                self._sent_bytes -= upload.size
                self._unsent.append(upload)
        self._send_unsent()

    # Giving

    @locked
    def keep(
        self,
        holding: Holding,
        outcome: Outcome,
        is_outcome: bool,
        on_end: Callable[[ClusterError | None], object],
        base: Holding | None = None,
    ) -> None:
        """``on_end`` gets None or the error, under the lock. The buffers may change when this returns."""
        kind, parcel, buffers = outcome
        payload, inner = unwrap(parcel)
        value_id, maker = holding.tag.value_id, self.session.client_id
        if kind == calls.PICKLED and payload is not None:  # only buffers go to disk
            buffers, payload = [*buffers, memoryview(payload)], None
        tags, base_id = tuple(each.tag for each in inner), base.tag.value_id if base else b""
        message = k.Keep(value_id, kind, payload, tags, is_outcome, maker, base_id)
        inner = [*inner, base] if base else inner
        size = sum(map(len, buffers))
        upload = self.uploads[value_id] = _Upload(holding, message, buffers, inner, [on_end], size)
        if self.session.failure:
            self._end(upload, NotConnectedError(str(self.session.failure)))
        elif self._own and not (is_outcome or self.is_behind):
            self._send(upload, *self._own)
        else:
            upload.buffers = values.frozen((None, buffers))[1]
            self._unsent.append(upload)
            self._send_unsent()

    @property
    def is_behind(self) -> bool:
        return bool(self._own and (self._unsent or self._sent_bytes >= MAX_SENT_BYTES))

    def _adopt(self, place: k.Place, peer: Peer) -> None:
        self._own = place, peer
        self._send_unsent()

    def _send_unsent(self) -> None:
        while self._unsent and self._own and self._sent_bytes < MAX_SENT_BYTES:
            self._send(self._unsent.popleft(), *self._own, is_copy=True)
        if self._unsent and not (self._own or self.session.failure):
            io_thread.call_soon(self.attach)

    def _send(self, upload: _Upload, place: k.Place, peer: Peer, *, is_copy: bool = False) -> None:
        peer.send(upload.message, upload.buffers or (), owned=is_copy and not peer.connection.shares_memory())
        upload.place, upload.buffers = place, upload.buffers if upload.message.is_outcome else None
        self._sent_bytes += upload.size

    @locked
    def _hear(self, received: Received) -> None:
        match received.message:
            case k.KeepResult(value_id, refusal):
                if upload := self.uploads.get(value_id):
                    self._end(upload, ResourceError(refusal) if refusal else None)
                    self._send_unsent()
            case k.Detach():
                if self._own and self._own[1] is received.peer:
                    self._own = self._finding = self._own_worker = None
                    self.attach()
                received.peer.send(k.Detach())
            case _:
                raise received.unexpected()

    @locked
    def _end(self, upload: _Upload, error: ClusterError | None) -> None:
        value_id = upload.message.value_id
        if self.uploads.pop(value_id, None) is None:
            return
        if upload.place:
            self._sent_bytes -= upload.size
        elif upload in self._unsent:
            self._unsent.remove(upload)
        if error is None and upload.holding.awaited:
            upload.holding.tag = k.Tag(value_id, upload.place, is_outcome=upload.message.is_outcome)
            # Until the master knows what the value refers to, and that it has been made, this holds them.
            self._unannounced[value_id] = upload
            upload.holding.watchers.append(lambda _: self._unannounced.pop(value_id, None))
        for watcher in upload.watchers:
            watcher(error)
        upload.watchers.clear()

    def has_work(self) -> bool:
        return bool(self.uploads or self._unannounced)

    async def finish(self) -> None:
        async def wait() -> None:
            while self._own and self.has_work() and self.session.master:
                await asyncio.sleep(0.002)

        with contextlib.suppress(TimeoutError):
            if self.uploads and self._finding:
                await patiently(1.0, shielded(self._finding))
            await patiently(FINISH_SECONDS, wait())

    def close(self, reason: str) -> None:
        self._peers.close()
        self._own = None
        self._unannounced.clear()
        for upload in list(self.uploads.values()):
            self._end(upload, NotConnectedError(f"the value was not kept: {reason}"))

    # Fetching

    async def fetch(self, holding: Holding) -> Outcome:
        failure: Exception | None = None
        if holding.loss:
            raise lost(holding.loss)
        for patience in 1.0, 3.0, 3.0:  # there may be no worker left
            if not self._own:
                await asyncio.wait([self.attach()], timeout=patience)
            place = self._own[0] if self._own else None
            if not self._is_local and failure is None:
                place = holding.tag.place or place
            try:
                if place:
                    return await self._fetch_from(place, holding)
            except NotConnectedError as fault:
                failure = fault
        where = holding.tag.place.worker_id if holding.tag.place else "unknown"
        error = lost(f"it was on worker {where}, and no worker answers ({failure})")
        raise passing(error) if self._own else error

    async def _fetch_from(self, place: k.Place, holding: Holding) -> Outcome:
        fetched, buffers = await self._peers.fetch(
            place, k.Fetch(holding.tag, may_pull=True, may_follow=True)
        )
        if fetched.value is None:
            raise passing(lost(fetched.loss)) if fetched.may_pass else lost(fetched.loss)
        check_received(buffers, "in this process")
        inner = holdings.find_all(fetched.value.inner)
        return fetched.value.outcome, fetched.value.payload, WithHoldings(buffers, inner)


def lost(reason: str) -> ValueLostError:
    return ValueLostError(f"the value of a ref is lost: {reason}. Make it again")


def current() -> Keeper:
    return sessions.current().part(Keeper)


def is_giving() -> bool:
    """Whether any value is on its way to the keeper."""
    return bool((keeper := sessions.existing(Keeper)) and keeper.uploads)


async def fetch(holding: Holding) -> Outcome:
    """On the I/O thread. Raises `ValueLostError`, or another `ClusterError`."""
    return await current().fetch(holding)


def keep_and_wait(payload: Any, buffers: Sequence[memoryview]) -> Holding:
    """Give a pickle to the keeper, and return once that has it."""
    ended: queue.SimpleQueue[ClusterError | None] = queue.SimpleQueue()
    holding = holdings.promise()
    steps.run(current().keep, holding, (calls.PICKLED, payload, buffers), False, ended.put)
    if error := ended.get():
        raise error
    return holding


def wait_for_room() -> None:
    """Hold a thread up while the keeper is behind, unless that would stop a loop."""
    if (keeper := sessions.existing(Keeper)) and keeper.is_behind and _may_wait():
        deadline = time.monotonic() + WAIT_SECONDS
        while keeper.is_behind and time.monotonic() < deadline:
            time.sleep(0.001)


def pin(holding: Holding) -> None:
    """Have the value kept for the reader of a pickle that is not ours, even if this process ends."""
    holdings.keep_briefly(holding, k.PINNED_SECONDS)  # for a new master
    if (session := sessions.active()) is None:
        return
    noted: queue.SimpleQueue[None] = queue.SimpleQueue()

    def send() -> None:
        session.send(k.Pin(holding.tag.value_id))
        holdings.once_noted(lambda: noted.put(None))

    holdings.once_noted(send)  # by when it has joined
    if _may_wait() and not (session.is_without_master and session.has_joined):
        with contextlib.suppress(queue.Empty):
            wait_until_kept([holding], WAIT_SECONDS)
            noted.get(timeout=WAIT_SECONDS)


def _may_wait() -> bool:
    return asyncio._get_running_loop() is None and not is_held()


def wait_until_kept(held: Sequence[Holding], seconds: float | None = None) -> None:
    """Block while any of these is on its way to the keeper, so that it outlives this process."""
    ended: queue.SimpleQueue[object] = queue.SimpleQueue()

    def watch(holding: Holding) -> None:
        if upload := current().uploads.get(holding.tag.value_id):
            upload.watchers.append(ended.put)
        else:
            ended.put(None)

    for holding in held:
        if holding.tag.maker and sessions.active():
            steps.run(watch, holding)
            ended.get(timeout=seconds)


holdings.on_foreign_pickle.append(pin)
holdings.on_first_holding.append(lambda session: session.failure or session.part(Keeper).attach())
