"""A worker's part in refs: taking values in, giving them out, and pulling them from other workers."""

import asyncio
import contextlib
import importlib
import io
import time
from collections.abc import Sequence
from typing import Any, TypeVar

from asyncluster._runtime.tasks import Tasks, logger, off_loop, patiently, shielded
from asyncluster._wire import keeping as k
from asyncluster._wire import messages as m
from asyncluster._wire.addresses import Address
from asyncluster._wire.buffers import NoRoom
from asyncluster._wire.peer import Peer, Received
from asyncluster._wire.shm import forwarding
from asyncluster._wire.shm.receiver import InSlot
from asyncluster._wire.tokens import Credentials
from asyncluster._wire.uplink import Uplink
from asyncluster._wire.value_peers import ValuePeers
from asyncluster._worker.shelf import SETTLE_SECONDS, Shelf
from asyncluster.errors import NotConnectedError

A = TypeVar("A", bound=m.Answer)

_ASK_AGAIN_SECONDS = 0.02
_SECOND_TRY_SECONDS = 1.0
_DETACH_SECONDS = 2.0
_MAX_PULLS = 3  # a master that has yet to hear of a value's holders may free a copy as soon as it has come

_Pulled = tuple[k.Fetched, Sequence[Any]] | None  # what to answer, unless the value is on the shelf


class Values:
    def __init__(self, shelf: Shelf, uplink: Uplink, master: Address, credentials: Credentials) -> None:
        self.shelf, self._uplink = shelf, uplink
        self._others = ValuePeers(master, credentials, self._has_gone)
        self._attached: dict[Peer, str] = {}
        self._pulls: dict[bytes, asyncio.Task[_Pulled]] = {}
        self._lent: dict[bytes, tuple[Peer, InSlot, io.FileIO]] = {}  # by offer, until it has been followed
        self._deltas: dict[bytes, asyncio.Task[Any]] = {}  # for a moment, as others will ask too
        self._arriving = 0  # values that have come, and are not on the shelf yet
        self._is_leaving = False
        self._tasks = Tasks()
        self._tasks.spawn(self._settle_forever())

    async def close(self) -> None:
        self._others.close()
        while self._lent:
            self._lent.popitem()[1][2].close()
        await self._tasks.close()
        await self._others.wait_closed()
        for value_id in list(self.shelf.items):
            self.shelf.remove(value_id)

    # The master

    def introduce(self, master: Peer) -> None:
        copies, attached = (
            [_copy_of(item.value) for item in self.shelf.items.values()],
            self._attached.values(),
        )
        if copies or attached:
            for start in range(0, len(copies) + 1, k.MAX_LISTED):
                master.send_soon(k.Inventory(tuple(copies[start : start + k.MAX_LISTED]), tuple(attached)))

    def obey(self, order: k.Free | k.Pull) -> None:
        if isinstance(order, k.Free):
            for value_id in order.value_ids:
                self.shelf.remove(value_id)
        elif order.tag.value_id not in self.shelf.items:
            self._pulling(order.tag)

    async def evacuate(self, seconds: float) -> None:
        """Wait while other workers pull the values that only this one has."""

        async def wait() -> None:
            began = time.monotonic()
            while self._arriving or (self._attached and time.monotonic() - began < _DETACH_SECONDS):
                await asyncio.sleep(_ASK_AGAIN_SECONDS / 10)
            while self.shelf.items and (await self._ask(k.Evacuate(), k.Remaining)).count:
                await asyncio.sleep(_ASK_AGAIN_SECONDS)

        if seconds > 0:
            self._is_leaving = True
            for peer in self._attached:
                peer.send(k.Detach())
            with contextlib.suppress(NotConnectedError, TimeoutError):
                await patiently(seconds, wait())

    async def _ask(self, question: m.Message, kind: type[A]) -> A:
        assert self._uplink.peer
        return await self._uplink.peer.ask(question, kind)

    async def _has_gone(self, worker_id: str) -> bool:
        return (await self._ask(k.MemberQuery(worker_id), k.Member)).has_gone

    # Processes, and other workers

    def receive(self, received: Received) -> None:
        match message := received.message:
            case k.Attach(client_id):
                self._attached[received.peer] = client_id
                received.peer.connection.shares_memory()  # which offers it
                if self._is_leaving:
                    received.peer.send(k.Detach())
            case k.Detach():
                self._attached.pop(received.peer, None)
            case k.Followed(offer) if offer in self._lent:
                self._lent.pop(offer)[2].close()
            case k.Keep():
                self._arriving += 1
                self._tasks.spawn(self._keep(received, message))
            case k.Fetch():
                self._tasks.spawn(self._give(received, message))

    def forget(self, peer: Peer) -> None:
        self._attached.pop(peer, None)
        for offer in [offer for offer, lent in self._lent.items() if lent[0] is peer]:
            self._lent.pop(offer)[2].close()

    async def _keep(self, received: Received, value: k.Keep) -> None:
        try:
            received.peer.send(k.KeepResult(value.value_id, await self._add(value, received.buffers)))
        finally:
            self._arriving -= 1

    async def _add(self, value: k.Keep, buffers: Sequence[Any]) -> str:
        """Return why the value is not kept, if it is not."""
        worker, shelf = f"worker {self._uplink.welcome.peer_id}", self.shelf
        if type(buffers) is NoRoom:
            return f"{worker} has no memory to receive a value of {sum(buffers) >> 20:,} MiB; put it in parts"
        try:
            await shelf.add(value, buffers)
        except OSError as error:
            return (
                f"{worker} has no room for a value of {sum(map(len, buffers)) / 2**20:,.1f} MiB: values take "
                f"{shelf.memory_bytes >> 20:,} of its {shelf.limit >> 20:,} MiB of memory for them, and its "
                f"temporary folder takes no more ({error.strerror}); drop some refs, raise --value-memory, "
                "or point its $TMPDIR at a larger disk"
            )
        self._uplink.send(k.Kept(_copy_of(value), value.maker))
        return ""

    async def _give(self, received: Received, question: k.Fetch) -> None:
        if question.has_base and not received.peer.connection.shares_memory():
            value_id = question.tag.value_id
            if value_id not in self._deltas:
                self._deltas[value_id] = self._tasks.spawn(self._subtract(value_id))
            if found := await shielded(self._deltas[value_id]):
                received.answer(*found, owned=True)
                return
        pulls_left = _MAX_PULLS if question.may_pull else 0
        while not self._answer_from_shelf(received, question):
            if not pulls_left:
                loss = f"worker {self._uplink.welcome.peer_id} does not have it"
                received.answer(k.Fetched(None, loss))
                return
            pulls_left -= 1
            if pulled := await shielded(self._pulling(question.tag)):
                received.answer(*pulled)
                return

    async def _subtract(self, value_id: bytes) -> _Pulled:
        try:
            value, buffers = self.shelf.read(value_id)
            base = self.shelf.read(value.base)[1]
            deltas, sent = await (await _load_deltas()).subtract(buffers, base)
            return (k.Fetched(value, deltas=deltas), sent) if any(deltas) else None
        except (KeyError, MemoryError, OSError, ValueError):
            return None  # it goes whole, or the fault is found again then
        finally:
            asyncio.get_running_loop().call_later(SETTLE_SECONDS, self._deltas.pop, value_id)

    def _answer_from_shelf(self, received: Received, question: k.Fetch) -> bool:
        value_id, is_near = question.tag.value_id, received.peer.connection.shares_memory()
        try:
            value, buffers = self.shelf.read(value_id)
        except KeyError:
            return False
        except (FileNotFoundError, ValueError) as error:
            logger.warning("a value that was kept on disk cannot be read: %s", error)
            self.shelf.remove(value_id)
            self._uplink.send(k.Mislaid(value_id))
            return False
        except OSError as error:
            received.answer(k.Fetched(None, f"its worker cannot open it just now: {error.strerror}", True))
            return True
        slot = self.shelf.items[value_id].slot
        if is_near and question.may_follow and slot and (way := forwarding.direct_to(slot)):
            self._lent[way[0].offer] = received.peer, slot, way[1]
            received.answer(k.Fetched(value, directions=way[0]))
        else:
            received.answer(k.Fetched(value), buffers, owned=not is_near)
        return True

    # Pulling

    def _pulling(self, tag: k.Tag) -> asyncio.Task[_Pulled]:
        if tag.value_id not in self._pulls:
            self._pulls[tag.value_id] = task = self._tasks.spawn(self._pull(tag))
            task.add_done_callback(lambda _: self._pulls.pop(tag.value_id))
        return self._pulls[tag.value_id]

    async def _pull(self, tag: k.Tag) -> _Pulled:
        excluded: tuple[str, ...] = (self._uplink.welcome.peer_id,)
        began, has_waited = time.monotonic(), False
        while True:
            try:
                source = await self._ask(k.SourceQuery(tag, excluded), k.Source)
            except NotConnectedError:  # without a master, there is only the place where it was
                source = k.Source(tag.place if tag.place and tag.place.worker_id not in excluded else None)
            if source.loss and (has_waited or len(excluded) == 1):
                return k.Fetched(None, source.loss, source.may_pass), ()
            if source.loss:  # the fault may pass, or the master may be about to hear that the worker has died
                await asyncio.sleep(_SECOND_TRY_SECONDS)
                excluded, has_waited = excluded[:1], True
                continue
            if source.place is None:
                await asyncio.sleep(min(_ASK_AGAIN_SECONDS + (time.monotonic() - began) / 20, 1.0))
                continue
            with contextlib.suppress(NotConnectedError):
                fetched, buffers = await self._fetch(source.place, tag, source.base)
                if fetched.value:
                    if not (refusal := await self._add(fetched.value, buffers)):
                        return None
                    self._uplink.send(k.Mislaid(tag.value_id))
                    if type(buffers) is NoRoom:
                        return k.Fetched(None, refusal, may_pass=True), ()
                    return fetched, [memoryview(each) for each in buffers]  # it only passes through
            excluded += (source.place.worker_id,)

    async def _fetch(self, place: k.Place, tag: k.Tag, base_id: bytes) -> tuple[k.Fetched, Sequence[Any]]:
        base = None
        with contextlib.suppress(KeyError, OSError, ValueError):
            base = self.shelf.read(base_id)[1]
        fetched, buffers = await self._others.fetch(place, k.Fetch(tag, False, has_base=base is not None))
        if fetched.deltas and base is not None and type(buffers) is not NoRoom:
            try:
                buffers = await (await _load_deltas()).add(fetched.deltas, buffers, base)
            except MemoryError:
                buffers = NoRoom(map(len, base))
        return k.Fetched(fetched.value), buffers

    async def _settle_forever(self) -> None:
        while True:
            await asyncio.sleep(SETTLE_SECONDS / 2)
            await self.shelf.settle()


async def _load_deltas() -> Any:
    """It needs numpy, which a worker can otherwise do without."""
    return await off_loop(lambda: importlib.import_module("asyncluster._worker.deltas"))


def _copy_of(value: k.Keep) -> k.Copy:
    return k.Copy(value.value_id, tuple(tag.value_id for tag in value.inner), value.is_outcome, value.base)
