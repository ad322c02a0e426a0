"""The master's decisions: ``(peer, event, now) -> messages to send``.

A peer's last message is a `Goodbye`, after which it is forgotten. `registry` has the other invariants.
"""

import itertools
import math
from dataclasses import dataclass
from typing import cast

from msgspec.structs import replace

from asyncluster._master.scheduler.capacity import Capacity, mark
from asyncluster._master.scheduler.gangs import Gangs
from asyncluster._master.scheduler.records import ActorRecord, ClientRecord, WorkerRecord, machine_of
from asyncluster._wire import messages as m
from asyncluster._wire.causes import Code, because
from asyncluster._wire.frames import ProtocolError
from asyncluster.status import ClusterStatus

HEARTBEAT_TIMEOUT = 10.0
EXPLAIN_AFTER = 5.0  # seconds of waiting for a worker, after which the creator is told why
EXPLAIN_EVERY = 60.0
UNFIT_SECONDS = 5.0  # for which a worker that could not start an actor is given no other
_FEW_ACTORS = 500  # with more, leases are asked back only as time passes, and not at every event


class Tick:
    """Time has passed."""


@dataclass(frozen=True)
class Disconnected:
    """Unless it ``was_broken``, the peer has closed the connection itself, and so has ended."""

    reason: str
    was_broken: bool = False


Event = m.Message | Tick | Disconnected
_FROM_ANYONE = frozenset({Tick, Disconnected, m.StatusQuery, m.Shutdown})


class Scheduler(Gangs):
    """Peers are numbers that the caller chooses."""

    def __init__(
        self,
        python: str,
        *,
        master_id: str = "master",
        first_epoch: int = 0,
        has_store: bool = False,
        patience: float = math.inf,
    ) -> None:
        super().__init__(master_id, first_epoch, has_store=has_store, patience=patience)
        self.is_store_temporary = False
        self._python = python
        self._worker_numbers = itertools.count(1)
        self._reclaimed: dict[str, tuple[ClientRecord, int | None, m.Reclaim]] = {}  # as last sent, by pool

    def handle(self, peer: int, event: Event, now: float) -> list[tuple[int, m.Message]]:
        """Raises `ProtocolError`, and changes nothing, if ``peer`` may not send ``event``."""
        self._now, self._outgoing = now, []
        match event:
            case _ if peer in self.workers and type(event) not in _FROM_ANYONE:
                self._from_worker(self.workers[peer], cast(m.Message, event))
            case _ if peer in self.clients and type(event) not in _FROM_ANYONE:
                self._from_client(self.clients[peer], cast(m.Message, event))
            case Tick():
                self._tick()
            case Disconnected(reason, was_broken):
                if worker := self.workers.get(peer):
                    self._forget_worker(worker, reason, may_return=was_broken)
                elif client := self.clients.get(peer):
                    (self._lose_touch if was_broken else self._forget_client)(client)
            case m.StatusQuery():
                self._send(peer, m.StatusReport(self.status()))
            case m.Shutdown():
                self.stopping = True
                for actor in list(self.actors.values()):
                    self._end(actor, because(Code.CLUSTER_STOPPED), graceful=True)
            case m.Kill(job_id):
                self._kill(peer, self.actors.get(job_id))
            case m.WorkerHello() | m.ClientHello():
                self._join(peer, event)
            case _:
                raise ProtocolError(f"{type(event).__name__} came before a hello")
        self._align_gangs()
        if self.waiting.has_news:
            self._place()
            if len(self.actors) <= _FEW_ACTORS:
                self._ask_leases_back()
        return self._outgoing

    def _kill(self, peer: int, actor: ActorRecord | None) -> None:
        self._send(peer, self._report(actor))
        if actor:
            for member in list(actor.gang.living) if actor.gang else [actor]:
                self._end(member, because(Code.KILLED_BY_COMMAND), graceful=False)

    def status(self) -> ClusterStatus:
        workers = tuple(worker.info() for worker in self.workers.values())
        return ClusterStatus(
            workers=workers,
            clients=tuple(client.info for client in self.clients.values()),
            actors=tuple(actor.info() for actor in self.actors.values() if not actor.is_hidden),
            gangs=tuple(map(self.describe_gang, self.gangs.values())),
            runs=tuple(each.info() for each in (*self.ended_runs, *self.actors.values()) if each.is_run),
            total_cpus=round(sum((worker.total_cpus for worker in workers), 0.0), 4),
            vacant_cpus=round(sum((worker.vacant_cpus for worker in workers), 0.0), 4),
        )

    def code_in_use(self) -> set[str | None]:
        """Return the digests of the bundles that a worker may yet ask for."""
        shipped = (actor.request.spec.shipped for actor in self.actors.values())
        clients = [*self.clients.values(), *(client for client, _ in self._absent.values())]
        offered = {digest for client in clients for digest in client.digests}
        return offered | {code.digest for code in shipped if code}

    # Joining and leaving

    def _join(self, peer: int, hello: m.WorkerHello | m.ClientHello) -> None:
        if self.stopping:
            self._send(
                peer, m.Goodbye("the cluster is stopping", deliberate=bool(hello.previous_master), final=True)
            )
        elif hello.python != self._python:
            reason = (
                f"the master runs Python {self._python} and this process runs Python {hello.python}; "
                "code cannot travel between minor versions, so use the same one on both"
            )
            self._send(peer, m.Goodbye(reason, deliberate=False, final=True))
        elif isinstance(hello, m.ClientHello):
            self._welcome_client(peer, hello)
            self._send(peer, m.Welcome(hello.client.client_id, self.master_id, self.has_store))
        else:
            self._welcome_worker(peer, hello)

    def _welcome_worker(self, peer: int, hello: m.WorkerHello) -> None:
        self._note_return(hello.previous_master)
        worker_id = hello.previous_id
        holder = self._worker_ids.get(worker_id)
        if holder and (holder.hello.pid, holder.hello.port) == (hello.pid, hello.port):
            self._dismiss(holder, "it lost its connection to the master", may_return=True)
        while not worker_id or worker_id in self._worker_ids:
            worker_id = f"{hello.hostname}-{next(self._worker_numbers)}"
        marks = mark(m.WORKER, worker_id), mark("machine", machine_of(hello))
        capacity = Capacity(hello.cpus, hello.gpus, hello.resources, marks, ration_cpus=hello.ration_cpus)
        worker = WorkerRecord(peer, worker_id, hello, capacity, self._now, unreported=hello.holdings)
        worker.leaving = hello.leaving
        self.workers[peer] = self._worker_ids[worker_id] = worker
        self._send(peer, m.Welcome(worker_id, self.master_id, self.has_store))
        self.waiting.welcome(worker)

    def _dismiss(self, worker: WorkerRecord, reason: str, *, may_return: bool) -> None:
        self._send(worker.peer, m.Goodbye(f"the master gave up on this worker: {reason}", deliberate=False))
        self._forget_worker(worker, reason, may_return=may_return)

    def _forget_worker(self, worker: WorkerRecord, reason: str, *, may_return: bool) -> None:
        del self.workers[worker.peer], self._worker_ids[worker.worker_id]
        worker.leaving = True
        self.waiting.reconsider(worker)
        self._lose_actors(worker, because(Code.WORKER_LOST, worker.worker_id, reason), may_return=may_return)

    # Messages

    def _from_worker(self, worker: WorkerRecord, message: m.Message) -> None:
        match message:
            case m.AboutJob(job_id) if job_id in worker.actors and job_id not in worker.evicting:
                self._from_host(worker, worker.actors[job_id], message)
            case m.Heartbeat():
                pass
            case m.Leave():
                worker.leaving = True
                self.waiting.reconsider(worker)
            case m.Holding() if worker.unreported:
                self._adopt(worker, message)
                worker.unreported -= 1
                self.waiting.reconsider(worker)
            case m.Ended(job_id) if job_id in worker.evicting:
                worker.evicting.remove(job_id)
                self._send(worker.peer, m.Forget(job_id))
                self.waiting.reconsider(worker)
            case m.AboutJob(job_id) if job_id in worker.evicting:
                pass
            case _:
                raise ProtocolError(f"a worker sent an unexpected {type(message).__name__}")
        worker.last_heard = self._now

    def _from_host(self, worker: WorkerRecord, actor: ActorRecord, message: m.AboutJob) -> None:
        match message:
            case m.Started():
                self._mark_started(actor, message)
            case m.Constructed():
                self._mark_constructed(actor)
            case m.Ended(_, cause) if cause.code is Code.WORKER_UNFIT and not actor.started:
                self._pass_over(worker, actor, message)
            case m.Ended():
                self._incarnation_ended(actor, message, worker)
            case m.LastLines():
                actor.note_last_lines(message)
            case m.Saved(_, progress):
                actor.has_checkpoint, actor.progress = True, progress
            case m.CallersAwaited(job_id, client_ids):
                if gone := tuple(filter(self._has_gone, client_ids)):
                    self._send(worker.peer, m.CallersGone(job_id, gone))
            case m.Moving():
                self._tell_watchers(actor, message)
                self._move_gang(actor)
            case m.Trouble(_, text):
                self._tell_watchers(
                    actor, m.Notice(f"{actor.request.ref.class_name} ({actor.job_id[:8]}) {text}")
                )
            case _:
                raise ProtocolError(f"a worker sent an unexpected {type(message).__name__}")

    def _from_client(self, client: ClientRecord, message: m.Message) -> None:
        match message:
            case m.Create():
                self._create(client, message)
                self._watch_from(
                    client, message.ref.job_id, 0, message.name if message.get_if_exists else None
                )
            case m.Claim(request, None):
                if not self._find(request.ref.job_id):
                    self._create(client, request)
            case m.Claim(request, known, is_over) if known:
                self._reclaim(client, request, known, is_over)
            case m.Watch(job_id, lowest_epoch, name):
                self._watch_from(client, job_id, lowest_epoch, name)
            case m.Unwatch(job_id):
                self._unwatch(client, job_id)
            case m.AboutJob() if isinstance(message, m.Order | m.Lend):
                if actor := self.actors.get(message.job_id):
                    self._obey(actor, message)
            case m.Restart(job_id):
                self._send(client.peer, self._report(actor := self._find(job_id)))
                if actor and actor.worker and actor.constructed and not (actor.ended or actor.is_final):
                    self._send(actor.worker.peer, m.End(job_id, because(Code.RESTARTED), graceful=False))
            case m.ActorQuery(job_id, name):
                self._send(client.peer, self._report(self._find_or_named(job_id, name)))
            case m.Ping():
                client.last_heard = self._now
            case m.CodeOffer(digest):
                client.digests = [client.digests[-1], digest]
            case m.Leave():
                self._end_owned(client, because(Code.CREATOR_LEFT))
                client.leaving = client.has_ended = True
                self._disconnect_if_done(client)
            case _:
                raise ProtocolError(f"a client sent an unexpected {type(message).__name__}")

    def _obey(self, actor: ActorRecord, order: m.Message) -> None:
        match order:
            case m.Constructed() if actor.started and actor.incarnation().waits_for_creator:
                self._mark_constructed(actor)  # the worker's word may come after the creator's next question
            case m.Constructed():  # or never
                actor.was_constructed = True
                self._free_if_detached(actor)
            case m.Withdraw() if not (actor.worker or actor.is_missing or actor.was_constructed):
                self._finish(actor, because(Code.WITHDRAWN))
            case m.Retire():
                actor.is_retired = True
                actor.count_in_share()
                self.waiting.has_news |= bool(actor.share)
            case m.ArgumentsDone():
                actor.has_arguments = True
                if self.held.get(actor) == math.inf and not (actor.is_missing or actor.epoch):
                    actor.created = self._now
                    self._enqueue(actor)
            case m.Rename(_, title):
                actor.request = replace(actor.request, ref=replace(actor.request.ref, class_name=title))
            case m.Lend(_, is_lending) if actor.share and actor.worker and actor.is_lending != is_lending:
                capacity, actor.is_lending = actor.worker.capacity, is_lending
                (capacity.release if is_lending else capacity.book)(actor.lent, ())  # there may be no room
                actor.count_in_share()
                self.waiting.reconsider(actor.worker)
            case m.End(_, cause, graceful):
                self._end(actor, cause, graceful=graceful)

    def _report(self, actor: ActorRecord | None) -> m.ActorReport:
        if actor is None:
            return m.ActorReport(None, None, is_unsure=self._names_are_unsure)
        silence = self._now - actor.worker.last_heard if actor.worker and not actor.ended else 0.0
        return m.ActorReport(actor.request.ref, actor.info(), actor.is_missing and not actor.ended, silence)

    def _create(self, client: ClientRecord, request: m.Create) -> None:
        if self._find(request.ref.job_id):
            raise ProtocolError(f"the job id {request.ref.job_id} is in use")
        actor = self._register(request, client)
        if (
            request.spec.restore is True
            and self.is_store_temporary
            and self._may_tell(client, "store", math.inf)
        ):
            text = (
                "restore=True will find nothing in the next run, since this cluster's store is temporary; "
                "give it a folder with store= or --store"
            )
            self._send(client.peer, m.Notice(text))
        if self.stopping or client.has_ended:
            self._finish(actor, because(Code.TOO_LATE))
        elif request.spec.needs_store and not self.has_store:
            self._finish(actor, because(Code.NO_STORE))
        elif (
            self.fixed
            and not (request.slot_id or actor.gang)
            and not any(w.capacity.could_hold(actor.demand) for w in self.workers.values())
        ):
            self._finish(actor, because(Code.UNPLACEABLE, self.explain(actor)))
        elif not self._must_wait_for_name(actor):
            self._enqueue(actor)

    def _ask_leases_back(self) -> None:
        if not (self._shares or self._reclaimed):
            return
        before, self._reclaimed = self._reclaimed, {}
        for share, (count, leases) in self.waiting.reclaim().items():
            owner, job_ids = next(iter(leases)).creator, tuple(sorted(lease.job_id for lease in leases))
            self._reclaimed[share.pool] = latest = owner, owner.peer, m.Reclaim(share.pool, count, job_ids)
            if before.pop(share.pool, None) != latest:
                self._send(owner.peer, latest[2])
        for pool, (owner, _, _) in before.items():
            self._send(owner.peer, m.Reclaim(pool, 0, ()))

    # Time

    def _tick(self) -> None:
        self._review_contact()
        for worker in list(self.workers.values()):
            if self._now - worker.last_heard > HEARTBEAT_TIMEOUT:
                silence = f"it sent no heartbeat for {HEARTBEAT_TIMEOUT:g} s"
                self._dismiss(worker, silence, may_return=self._contact.is_in_doubt(self._now))
            elif worker.unfit and self._now - worker.unfit_since >= UNFIT_SECONDS:
                worker.unfit = None
                self.waiting.reconsider(worker)
        self._release_held()
        self._give_up_on_latecomers()
        self._align_gangs()
        self._place()
        self._ask_leases_back()
        reasons: dict[object, str] = {}

        def reason(actor: ActorRecord) -> str:
            key = actor.gang or actor.demand
            return reasons.get(key) or reasons.setdefault(key, self.explain(actor))

        for actor in [*self.waiting, *(gang.living[0] for gang in self.waiting.gangs)]:
            if actor.ended or (actor.is_hidden and not actor.gang):
                continue
            waited, limit = self._now - actor.created, actor.request.placement_timeout
            if limit is not None and waited >= limit and not self.is_recovering:
                details = f"{limit:g}", reason(actor)
                cause = because(Code.UNPLACED, *details)
                if actor.restart_cause:
                    cause = actor.restart_cause.then(Code.RESTART_UNPLACED, *details)
                for each in actor.gang.living if actor.gang else [actor]:
                    self._finish(each, cause)
            elif waited >= EXPLAIN_AFTER and self._may_tell(actor.creator, actor.demand, EXPLAIN_EVERY):
                who = "a reservation" if actor.is_slot else actor.request.ref.class_name
                who = f"a gang of {who}" if actor.gang and not actor.is_slot else who
                text = f"{who} has waited {waited:.0f} s for {'room' if actor.gang else 'a worker'}"
                self._send(actor.creator.peer, m.Notice(f"{text}: {reason(actor)}"))
