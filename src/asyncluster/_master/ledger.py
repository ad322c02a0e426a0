"""The master's core for refs: who holds each value, and which workers have it. It has no I/O or clock.

It sees ids, and never a value. Invariants, after every event:

- A value is freed only when no holder has it and no value that is kept refers to it. A holder that has gone
  still counts for `GRACE_SECONDS`, and until the actors to which it sent refs have read them.
- A counted actor's handles are holds on a value with its id. Its creator is told when that is freed.
- A value's base stays while that value has holders, and keeps no base of its own for that.
- Nothing that workers brought from an earlier master is freed before all their clients have reported.
- Whoever waits for a value that is being made hears `Made` once.
- A copy is the source of one transfer at a time, and of a third only if nothing else is left to wait for.
"""

from __future__ import annotations

import itertools
from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Protocol

from asyncluster._master.scheduler.records import ActorRecord, ClientRecord, WorkerRecord
from asyncluster._wire import keeping as k
from asyncluster._wire.frames import ProtocolError
from asyncluster._wire.messages import Message

GRACE_SECONDS = 2.0
STRANGER_SECONDS = 120.0  # for a client that others have named to join
RETURN_SECONDS = 2.0  # for a worker whose connection has ended to bring its copies back
_MAX_SERVED = 2
_MAX_EVACUATING = 16
_REVIEW_SECONDS = 0.5


class Cluster(Protocol):
    """The scheduler, which the ledger only reads."""

    @property
    def workers(self) -> Mapping[int, WorkerRecord]: ...
    @property
    def clients(self) -> Mapping[int, ClientRecord]: ...
    @property
    def actors(self) -> Mapping[str, ActorRecord]: ...
    @property
    def is_recovering(self) -> bool: ...
    def peer_of(self, client_id: str) -> int | None: ...
    def has_left(self, client_id: str) -> bool: ...


@dataclass(eq=False, slots=True)
class _Value:
    value_id: bytes
    holds: int = 0  # of holders, and of other values
    base: bytes = b""  # while that is kept for it
    successors: int = 0  # the values whose `base` it is
    copies: dict[int, int] = field(default_factory=dict)  # by worker's peer: how often each was a source
    pulls: dict[int, int] = field(default_factory=dict)  # the sources, by the worker that is pulling
    copy: k.Copy | None = None  # once it has been made
    lost_with: str = ""  # the worker that lost a copy last
    lost_at: float = 0.0
    is_inherited: bool = False


@dataclass(eq=False)
class _Holder:
    """One client, for as long as one connection of its lasts."""

    client_id: str
    since: float  # when it was first named, or when it was found to have gone
    peer: int | None = None
    report: int = 0
    held: set[bytes] = field(default_factory=set)
    making: set[bytes] = field(default_factory=set)
    receivers: dict[str, int] = field(default_factory=dict)  # actors that it sent refs to, and their epochs


class Ledger:
    def __init__(self, cluster: Cluster) -> None:
        self.values: dict[bytes, _Value] = {}
        self._cluster = cluster
        self._holders: dict[str, _Holder] = {}
        self._gone: list[_Holder] = []
        self._pins: _Holder | None = None  # among those: it has the latest second's, and goes later
        self._expected: set[_Holder] = set()  # attached to a worker, and yet to report
        self._awaited: dict[bytes, tuple[k.Tag, set[_Holder]]] = {}
        self._stock: dict[int, tuple[str, set[bytes]]] = {}  # by peer: the worker's id, and what it has
        self._spared: set[bytes] = set()  # inherited, and unheld so far
        self._now = self._last_review = self._last_inventory = 0.0
        self._outgoing: list[tuple[int, Message]] = []
        self._freed: dict[int, list[bytes]] = {}

    def handle(self, peer: int, message: Message | None, now: float) -> list[tuple[int, Message]]:
        """Return what to send. Without a ``message``, time has passed."""
        self._now, self._outgoing = now, []
        if message is None:
            self._tick()
        elif isinstance(message, k.MemberQuery):
            has_gone = not (self._find_worker(message.worker_id) or self._cluster.is_recovering)
            self._outgoing.append((peer, k.Member(has_gone)))
        elif worker := self._cluster.workers.get(peer):
            self._from_worker(worker, message)
        elif client := self._cluster.clients.get(peer):
            self._from_client(self._holder(client.info.client_id, peer), peer, message)
        else:
            raise ProtocolError(f"{type(message).__name__} came before a hello")
        for target, value_ids in self._freed.items():
            for start in range(0, len(value_ids), k.MAX_LISTED):
                self._outgoing.append((target, k.Free(tuple(value_ids[start : start + k.MAX_LISTED]))))
        self._freed.clear()
        return self._outgoing

    # Holders

    def _holder(self, client_id: str, peer: int | None = None) -> _Holder:
        """A client that has joined again reports all anew, and its earlier self counts as gone."""
        holder = self._holders.get(client_id)
        if holder and peer is not None and holder.peer not in (None, peer):
            self._dismiss(holder)
        holder = self._holders.get(client_id) or self._holders.setdefault(
            client_id, _Holder(client_id, self._now)
        )
        holder.peer = holder.peer if peer is None else peer
        return holder

    def _from_client(self, holder: _Holder, peer: int, message: Message) -> None:
        match message:
            case k.Holds(number, held, dropped, wants_answer):
                for tag in held:
                    self._hold(holder, tag.value_id)
                    is_making = tag.maker == holder.client_id
                    (holder.making.add if is_making else holder.making.discard)(tag.value_id)
                    if tag.maker:
                        self._await(holder, tag)
                self._drop(holder, dropped)
                if number:
                    holder.report = number
                    self._expected.discard(holder)
                if wants_answer:
                    self._outgoing.append((peer, k.Noted()))
            case k.Pin(value_id):
                if self._pins is None or self._pins.since < self._now + k.PINNED_SECONDS:
                    self._gone.append(pins := _Holder("", self._now + k.PINNED_SECONDS + 1))
                    self._pins = pins
                self._hold(self._pins, value_id)
            case k.Passing(job_id):
                if len(holder.receivers) > 2 * len(self._cluster.actors):
                    holder.receivers = {key: 0 for key in holder.receivers if key in self._cluster.actors}
                holder.receivers[job_id] = 0
            case k.CancelMaking(_, maker):
                self._tell(maker, message)
            case k.KeeperQuery():
                self._outgoing.append((peer, self._choose_keeper(message)))
            case _:
                raise ProtocolError(f"a client sent an unexpected {type(message).__name__}")

    def _value(self, value_id: bytes) -> _Value:
        return self.values.get(value_id) or self.values.setdefault(value_id, _Value(value_id))

    def _hold(self, holder: _Holder, value_id: bytes) -> None:
        if value_id not in holder.held:
            holder.held.add(value_id)
            self._value(value_id).holds += 1

    def _drop(self, holder: _Holder, value_ids: Iterable[bytes]) -> None:
        dropped = holder.held.intersection(value_ids)
        holder.held -= dropped
        holder.making -= dropped
        for value_id in dropped:
            self.values[value_id].holds -= 1
        self._free_unheld(dropped)

    def _free_unheld(self, value_ids: Iterable[bytes]) -> None:
        waiting = list(value_ids)
        while waiting:
            if (value := self.values.get(waiting.pop())) is None or value.holds:
                continue
            actor = self._cluster.actors.get(value.value_id.hex())
            if (value.is_inherited or actor) and self._may_have_unknown_holders:
                self._spared.add(value.value_id)
                continue
            if value.base:
                self.values[value.base].successors -= 1
                waiting.append(value.base)
                value.base = b""
            if value.successors:
                continue
            del self.values[value.value_id]
            if actor:
                self._tell(actor.creator.info.client_id, k.Unheld(value.value_id.hex()))
            self._awaited.pop(value.value_id, None)
            for peer in value.copies:
                self._stock[peer][1].remove(value.value_id)
                self._freed.setdefault(peer, []).append(value.value_id)
            for inner in value.copy.inner if value.copy else ():
                self.values[inner].holds -= 1
                waiting.append(inner)

    @property
    def _may_have_unknown_holders(self) -> bool:
        is_fresh = self._now - self._last_inventory < GRACE_SECONDS
        return bool(self._expected) or self._cluster.is_recovering or is_fresh

    def _dismiss(self, holder: _Holder) -> None:
        del self._holders[holder.client_id]
        self._expected.discard(holder)
        holder.since, receivers, holder.receivers = self._now, holder.receivers, {}
        self._gone.append(holder)
        for job_id in receivers if holder.held else ():
            if (actor := self._cluster.actors.get(job_id)) and actor.worker and actor.started:
                holder.receivers[job_id] = actor.epoch
                self._outgoing.append((actor.worker.peer, k.CatchUp(job_id, holder.client_id)))

    def _is_unread(self, job_id: str, epoch: int) -> bool:
        actor = self._cluster.actors.get(job_id)
        return bool(actor and actor.epoch == epoch and (actor.worker or actor.is_missing))

    def _tell(self, client_id: str, message: Message) -> None:
        if (peer := self._cluster.peer_of(client_id)) is not None:
            self._outgoing.append((peer, message))

    # Values that are being made

    def _await(self, holder: _Holder, tag: k.Tag) -> None:
        self._holder(tag.maker)
        self._awaited.setdefault(tag.value_id, (tag, set()))[1].add(holder)
        if self.values[tag.value_id].copies:
            self._announce(self.values[tag.value_id])

    def _announce(self, value: _Value, loss: str = "") -> None:
        if awaited := self._awaited.pop(value.value_id, None):
            worker = next(filter(None, map(self._cluster.workers.get, value.copies)), None)
            is_outcome = bool(value.copy and value.copy.is_outcome)
            loss = "" if worker else loss or self._describe_loss(value, None)
            for holder in awaited[1]:
                self._tell(
                    holder.client_id,
                    k.Made(value.value_id, _place(worker) if worker else None, is_outcome, loss),
                )

    def _give_up_on_unmade(self) -> None:
        for tag, _ in list(self._awaited.values()):
            value, maker = self.values[tag.value_id], self._holders.get(tag.maker)
            if value.copy and self._now - value.lost_at >= RETURN_SECONDS:
                self._announce(value)
            elif maker is None and not any(each.client_id == tag.maker for each in self._gone):
                self._announce(value, "the process that was waiting to hand it on has ended")
            elif maker and maker.report >= tag.report and tag.value_id not in maker.making and not value.copy:
                self._announce(value, "it has been freed, or was lost with the worker that had it")

    # Workers

    def _from_worker(self, worker: WorkerRecord, message: Message) -> None:
        match message:
            case k.Kept(copy, maker):
                if maker:
                    self._hold(self._holder(maker), copy.value_id)
                # A pull may have begun under an earlier master, or under none.
                self._add_copy(worker, copy).is_inherited |= not maker and self._may_have_unknown_holders
                self._free_unheld([copy.value_id])
            case k.Inventory(copies, attached):
                self._last_inventory = self._now
                self._expected.update(each for each in map(self._holder, attached) if not each.report)
                for copy in copies:
                    self._add_copy(worker, copy).is_inherited = True
                self._free_unheld(copy.value_id for copy in copies)
            case k.Mislaid(value_id):
                if value := self.values.get(value_id):
                    value.pulls.pop(worker.peer, None)
                    if worker.peer in value.copies:
                        self._stock[worker.peer][1].remove(value_id)
                        self._lose_copy(value, worker.peer, worker.worker_id)
            case k.SourceQuery(tag, excluded):
                self._outgoing.append((worker.peer, self._choose_source(worker, tag, excluded)))
            case k.Evacuate():
                self._outgoing.append((worker.peer, k.Remaining(self._evacuate(worker))))
            case k.CatchUp(job_id, client_id):
                for holder in self._gone:
                    if holder.client_id == client_id:
                        holder.receivers.pop(job_id, None)
            case _:
                raise ProtocolError(f"a worker sent an unexpected {type(message).__name__}")

    def _add_copy(self, worker: WorkerRecord, copy: k.Copy) -> _Value:
        value = self._value(copy.value_id)
        if value.copy is None:
            value.copy, value.base = copy, copy.base
            if copy.base:
                self._value(copy.base).successors += 1
            for inner in copy.inner:
                self._value(inner).holds += 1
        value.copies.setdefault(worker.peer, 0)
        value.pulls.pop(worker.peer, None)
        self._stock.setdefault(worker.peer, (worker.worker_id, set()))[1].add(copy.value_id)
        self._announce(value)
        return value

    def _lose_copy(self, value: _Value, peer: int, worker_id: str) -> None:
        del value.copies[peer]
        value.lost_with, value.lost_at = worker_id, self._now

    def _forget_lost_workers(self) -> None:
        for peer in self._stock.keys() - self._cluster.workers.keys():
            worker_id, value_ids = self._stock.pop(peer)
            for value_id in value_ids:
                self._lose_copy(self.values[value_id], peer, worker_id)

    def _find_worker(self, worker_id: str) -> WorkerRecord | None:
        return next((each for each in self._cluster.workers.values() if each.worker_id == worker_id), None)

    def _emptiest(self, workers: Iterable[WorkerRecord]) -> list[WorkerRecord]:
        staying = [worker for worker in workers if not worker.leaving]
        return sorted(staying, key=lambda worker: len(self._stock.get(worker.peer, ("", ()))[1]))

    def _choose_keeper(self, question: k.KeeperQuery) -> k.KeeperFound:
        workers = self._emptiest(
            w for w in self._cluster.workers.values() if w.worker_id not in question.excluded
        )
        for worker in workers:
            if worker.hello.host == question.host or (
                question.is_beside_master and worker.hello.is_beside_master
            ):
                return k.KeeperFound(_place(worker), is_local=True)
        return k.KeeperFound(_place(workers[0]) if workers else None)

    def _choose_source(self, puller: WorkerRecord, tag: k.Tag, excluded: tuple[str, ...]) -> k.Source:
        self._forget_lost_workers()
        workers, value = self._cluster.workers, self.values.get(tag.value_id) or _Value(tag.value_id)
        value.pulls = {
            key: source for key, source in value.pulls.items() if key in workers and key != puller.peer
        }
        sources = [workers[peer] for peer in value.copies if workers[peer].worker_id not in excluded]
        if not sources:
            first = self._find_worker(tag.place.worker_id) if tag.place and not value.copy else None
            if first and first.worker_id not in excluded:  # its word is still on the way
                return k.Source(_place(first))
            may_return = self._cluster.is_recovering or (
                value.lost_with and self._now - value.lost_at < RETURN_SECONDS
            )
            return k.Source(None, "" if may_return else self._describe_loss(value, tag), bool(value.copies))
        if not (near := [each for each in sources if each.hello.host == puller.hello.host]):
            if any(workers[peer].hello.host == puller.hello.host for peer in value.pulls):
                return k.Source(None)  # it is on its way to that machine
            busy = Counter(value.pulls.values())
            sources = [
                each
                for each in sources
                if not busy[each.peer] and (value.copies[each.peer] < _MAX_SERVED or not value.pulls)
            ]
        if (source := min(near or sources, key=lambda each: value.copies[each.peer], default=None)) is None:
            return k.Source(None)
        value.copies[source.peer] += not near
        value.pulls[puller.peer] = source.peer
        return k.Source(_place(source), base=value.base)

    def _describe_loss(self, value: _Value, tag: k.Tag | None) -> str:
        if holders := [self._stock[peer][0] for peer in value.copies if peer in self._cluster.workers]:
            return f"it is only on worker {' and '.join(holders)}, which cannot be reached; check the network"
        if value.lost_with:
            return f"its last copy was on worker {value.lost_with}, and has gone with that or its disk"
        where = f"it was on worker {tag.place.worker_id}, and " if tag and tag.place else "it "
        return f"{where}has been freed, or lost with its worker"

    def _evacuate(self, worker: WorkerRecord) -> int:
        workers = self._cluster.workers
        targets = self._emptiest(workers.values())
        only_here = [
            value_id
            for value_id in self._stock.get(worker.peer, ("", ()))[1]
            if not any(peer in workers and not workers[peer].leaving for peer in self.values[value_id].copies)
        ]
        for value_id in itertools.islice(only_here, _MAX_EVACUATING * len(targets)):
            if not self.values[value_id].pulls:
                target = targets[(value_id[0] + int(self._now)) % len(targets)]  # in turn, as one may be full
                self._outgoing.append((target.peer, k.Pull(k.Tag(value_id, _place(worker)))))
        return len(only_here) if targets else 0

    # Time

    def _tick(self) -> None:
        self._forget_lost_workers()
        cluster = self._cluster
        if cluster.is_recovering:
            return
        for holder in list(self._holders.values()):
            is_stranger = holder.peer is None and cluster.peer_of(holder.client_id) is None
            if cluster.has_left(holder.client_id) or (
                is_stranger and self._now - holder.since > STRANGER_SECONDS
            ):
                self._dismiss(holder)
        for holder in list(self._gone):
            is_unread = any(self._is_unread(*receiver) for receiver in holder.receivers.items())
            if self._now - holder.since >= GRACE_SECONDS and not is_unread:
                self._gone.remove(holder)
                self._drop(holder, holder.held)
        if self._spared and not self._may_have_unknown_holders:
            spared, self._spared = self._spared, set()
            self._free_unheld(spared)
        if self._now - self._last_review >= _REVIEW_SECONDS:
            self._last_review = self._now
            self._give_up_on_unmade()


def _place(worker: WorkerRecord) -> k.Place:
    return k.Place(worker.worker_id, worker.hello.host, worker.hello.port)
