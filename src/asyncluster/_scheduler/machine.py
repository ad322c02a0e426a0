"""The registry and its rules: ``(peer, event, now) -> messages to send``.

Invariants, after every event:

- An actor that has not ended is either waiting or booked on exactly one worker.
- What a worker has free is its total less what its actors have booked. A booking is released only
  when the worker reports that the process is gone, or is itself lost.
- A name belongs to at most one actor that has not ended.
- Whoever watches an actor hears `Ended` exactly once, unless it stops watching.
- A peer's last message is a `Goodbye`, after which it is forgotten.
"""

import itertools
from collections import OrderedDict
from dataclasses import dataclass

from asyncluster._scheduler import placement
from asyncluster._scheduler.capacity import CPU, UNIT, Capacity, make_demand
from asyncluster._scheduler.records import ActorRecord, ClientRecord, WorkerRecord
from asyncluster._wire import messages as m
from asyncluster._wire.frames import ProtocolError
from asyncluster.status import ClusterStatus

HEARTBEAT_TIMEOUT = 10.0
EXPLAIN_AFTER = 5.0  # seconds of waiting for a worker, after which the creator is told why
EXPLAIN_EVERY = 60.0
UNKNOWN_ACTOR_TIMEOUT = 5.0  # a handle can reach its user before its `Create` reaches us
MAX_ENDED_ACTORS = 1000  # remembered with their causes


class Tick:
    """Time has passed."""


@dataclass(frozen=True)
class Disconnected:
    reason: str


Event = m.Message | Tick | Disconnected


class Scheduler:
    """Peers are numbers that the caller chooses. ``fixed`` says that no more workers will come."""

    def __init__(self, python: str) -> None:
        self.fixed = False
        self.stopping = False
        self.workers: dict[int, WorkerRecord] = {}
        self.clients: dict[int, ClientRecord] = {}
        self.actors: dict[str, ActorRecord] = {}
        self.ended: OrderedDict[str, ActorRecord] = OrderedDict()
        self.waiting = placement.Waiting()
        self._python = python
        self._names: dict[str, ActorRecord] = {}
        self._watchers: dict[str, dict[ClientRecord, float]] = {}  # and since when
        self._serials = itertools.count()
        self._worker_numbers = itertools.count(1)
        self._may_place = False
        self._now = 0.0
        self._outgoing: list[tuple[int, m.Message]] = []

    def handle(self, peer: int, event: Event, now: float) -> list[tuple[int, m.Message]]:
        """Raises `ProtocolError`, and changes nothing, if ``peer`` may not send ``event``."""
        self._now, self._outgoing = now, []
        match event:
            case Tick():
                self._tick()
            case Disconnected(reason):
                self._forget(peer, reason)
            case m.StatusQuery():
                self._send(peer, m.StatusReport(self.status()))
            case m.Shutdown():
                self._shut_down()
            case _ if peer in self.workers:
                self._from_worker(self.workers[peer], event)
            case _ if peer in self.clients:
                self._from_client(self.clients[peer], event)
            case m.WorkerHello() | m.ClientHello():
                self._join(peer, event)
            case _:
                raise ProtocolError(f"{type(event).__name__} came before a hello")
        if self._may_place:
            self._may_place = False
            self._place()
        return self._outgoing

    def status(self) -> ClusterStatus:
        workers = tuple(worker.info() for worker in self.workers.values())
        return ClusterStatus(
            workers=workers,
            clients=tuple(client.info for client in self.clients.values()),
            actors=tuple(actor.info() for actor in self.actors.values()),
            total_cpus=round(sum((worker.total_cpus for worker in workers), 0.0), 4),
            vacant_cpus=round(sum((worker.vacant_cpus for worker in workers), 0.0), 4),
        )

    def code_in_use(self) -> set[str | None]:
        """Return the digests of the bundles that a worker may yet ask for."""
        shipped = (actor.request.spec.shipped for actor in self.actors.values())
        offered = {digest for client in self.clients.values() for digest in client.digests}
        return offered | {code.digest for code in shipped if code}

    # Joining and leaving

    def _join(self, peer: int, hello: m.WorkerHello | m.ClientHello) -> None:
        if self.stopping:
            self._send(peer, m.Goodbye("the cluster is stopping", deliberate=False))
        elif hello.python != self._python:
            reason = (
                f"the master runs Python {self._python} and this process runs Python {hello.python}; "
                "code cannot travel between minor versions, so use the same one on both"
            )
            self._send(peer, m.Goodbye(reason, deliberate=False))
        elif isinstance(hello, m.ClientHello):
            self.clients[peer] = ClientRecord(peer, hello.client, [hello.digest])
            self._send(peer, m.Welcome(hello.client.client_id))
        else:
            worker_id = f"{hello.hostname}-{next(self._worker_numbers)}"
            capacity = Capacity(hello.cpus, hello.gpus, hello.resources, ration_cpus=hello.ration_cpus)
            self.workers[peer] = WorkerRecord(peer, worker_id, hello, capacity, self._now)
            self._send(peer, m.Welcome(worker_id))
            self._may_place = True

    def _forget(self, peer: int, reason: str) -> None:
        if worker := self.workers.pop(peer, None):
            self._may_place = True
            for actor in list(worker.actors.values()):
                self._finish(actor, f"was lost with its worker, {worker.worker_id}: {reason}")
        elif client := self.clients.pop(peer, None):
            for job_id in list(client.watched):
                self._unwatch(client, job_id)
            self._end_owned(client, "was ended because its creator exited or was lost")

    def _end_owned(self, client: ClientRecord, cause: str) -> None:
        for actor in list(client.owned.values()):
            self._end(actor, cause, graceful=True)

    def _see_off(self, client: ClientRecord) -> None:
        if client.leaving and not client.owned and client.peer in self.clients:
            self._send(client.peer, m.Goodbye("this process disconnected", deliberate=True))
            self._forget(client.peer, "it left")

    def _shut_down(self) -> None:
        self.stopping = True
        for actor in list(self.actors.values()):
            self._end(actor, "was ended because the cluster was stopped", graceful=True)

    # Messages

    def _from_worker(self, worker: WorkerRecord, message: m.Message) -> None:
        match message:
            case m.Heartbeat():
                pass
            case m.Leave():
                worker.leaving = self._may_place = True
            case m.Started(job_id) if actor := worker.actors.get(job_id):
                actor.started = message
                for client in self._watchers.get(job_id, ()):
                    self._send(client.peer, actor.placed())
            case m.Ended(job_id, cause) if actor := worker.actors.get(job_id):
                self._finish(actor, cause)
            case _:
                raise ProtocolError(f"a worker sent an unexpected {type(message).__name__}")
        worker.last_heard = self._now

    def _from_client(self, client: ClientRecord, message: m.Message) -> None:
        match message:
            case m.Create():
                self._create(client, message)
            case m.Watch(job_id):
                self._watch(client, job_id)
            case m.Unwatch(job_id):
                self._unwatch(client, job_id)
            case m.Constructed(job_id):
                if (actor := self.actors.get(job_id)) and actor.started:
                    actor.constructed = True
                    if actor.request.detached and not actor.creator.leaving:
                        actor.creator.owned.pop(job_id, None)
            case m.Withdraw(job_id):
                if (actor := self.actors.get(job_id)) and not actor.worker:
                    self._finish(actor, "was given up by its creator before it had a worker")
            case m.End(job_id, cause, graceful):
                if actor := self.actors.get(job_id):
                    self._end(actor, cause, graceful=graceful)
            case m.ActorQuery(job_id, name):
                actor = self._find(job_id) if job_id else self._names.get(name or "")
                report = (
                    m.ActorReport(actor.request.ref, actor.info()) if actor else m.ActorReport(None, None)
                )
                self._send(client.peer, report)
            case m.CodeOffer(digest):
                client.digests = [client.digests[-1], digest]
            case m.Leave():
                self._end_owned(client, "was ended because its creator disconnected")
                client.leaving = True
                self._see_off(client)
            case _:
                raise ProtocolError(f"a client sent an unexpected {type(message).__name__}")

    # Actors

    def _create(self, client: ClientRecord, request: m.Create) -> None:
        job_id, name = request.ref.job_id, request.name
        if self._find(job_id):
            raise ProtocolError(f"the job id {job_id} is in use")
        demand = make_demand(request.spec.n_cpu, request.n_gpu, request.resources)
        actor = ActorRecord(request, client, demand, next(self._serials), self._now)
        self.actors[job_id] = client.owned[job_id] = actor
        self.waiting.add(actor)
        self._watch(client, job_id)
        if self.stopping or client.leaving:
            self._finish(actor, "was created while the cluster or its creator was shutting down")
        elif name in self._names:
            cause = f"cannot have the name {name!r}, which is taken; use get_actor, or stop that actor first"
            self._finish(actor, cause, "name taken")
        elif self.fixed and not any(worker.capacity.could_hold(demand) for worker in self.workers.values()):
            self._finish(actor, f"can never be placed: {self.explain(actor)}", "unplaced")
        else:
            self._may_place = True
            if name is not None:
                self._names[name] = actor

    def _place(self) -> None:
        for actor, worker in self.waiting.place(self.workers.values()):
            request = actor.request
            self._send(worker.peer, m.Start(actor.job_id, request.ref.class_name, request.spec, actor.gpus))
            if worker.capacity.free.get(CPU, 0) < 0 and self._may_tell(
                actor.creator, "crowded", float("inf")
            ):
                cores = worker.capacity.total.get(CPU, 0) / UNIT
                text = (
                    f"the actors now ask for more CPUs than the {cores:g} here, and will share them; "
                    "pass cpu_num= to connect() to have further actors wait instead"
                )
                self._send(actor.creator.peer, m.Notice(text))

    def _end(self, actor: ActorRecord, cause: str, *, graceful: bool) -> None:
        if actor.worker:
            self._send(actor.worker.peer, m.End(actor.job_id, cause, graceful))
        else:
            self._finish(actor, cause)

    def _finish(self, actor: ActorRecord, cause: str, kind: str = "died") -> None:
        job_id = actor.job_id
        actor.ended, actor.ended_at = m.Ended(job_id, cause, kind), self._now
        self._may_place = True
        if actor.worker:
            actor.worker.capacity.release(actor.demand, actor.gpus)
            del actor.worker.actors[job_id]
        else:
            self.waiting.remove(actor)
        if self._names.get(name := actor.request.name or "") is actor:
            del self._names[name]
        self.ended[job_id] = self.actors.pop(job_id)
        if len(self.ended) > MAX_ENDED_ACTORS:
            self.ended.popitem(last=False)
        for client in list(self._watchers.get(job_id, ())):
            self._send(client.peer, actor.ended)
            self._unwatch(client, job_id)
        actor.creator.owned.pop(job_id, None)
        self._see_off(actor.creator)

    def _find(self, job_id: str) -> ActorRecord | None:
        return self.actors.get(job_id) or self.ended.get(job_id)

    def _watch(self, client: ClientRecord, job_id: str) -> None:
        actor = self._find(job_id)
        if actor:
            self._send(client.peer, actor.ended or actor.placed())
        if not (actor and actor.ended):
            self._watchers.setdefault(job_id, {})[client] = self._now
            client.watched.add(job_id)

    def _unwatch(self, client: ClientRecord, job_id: str) -> None:
        if job_id in client.watched:
            client.watched.remove(job_id)
            del self._watchers[job_id][client]
            if not self._watchers[job_id]:
                del self._watchers[job_id]

    # Time

    def _tick(self) -> None:
        for worker in list(self.workers.values()):
            if self._now - worker.last_heard > HEARTBEAT_TIMEOUT:
                reason = f"it sent no heartbeat for {HEARTBEAT_TIMEOUT:g} s"
                self._send(worker.peer, m.Goodbye(f"the master gave up on this worker: {reason}", False))
                self._forget(worker.peer, reason)
        for actor in self.waiting:
            waited, limit = self._now - actor.created, actor.request.placement_timeout
            if limit is not None and waited >= limit:
                self._finish(actor, f"found no worker within {limit:g} s: {self.explain(actor)}", "unplaced")
            elif waited >= EXPLAIN_AFTER and self._may_tell(actor.creator, actor.demand, EXPLAIN_EVERY):
                text = f"{actor.request.ref.class_name} has waited {waited:.0f} s for a worker"
                self._send(actor.creator.peer, m.Notice(f"{text}: {self.explain(actor)}"))
        for job_id in self._watchers.keys() - self.actors.keys():
            for client, since in list(self._watchers[job_id].items()):
                if self._now - since >= UNKNOWN_ACTOR_TIMEOUT:
                    cause = "is unknown to this cluster: it belongs to another, or ended long ago"
                    self._send(client.peer, m.Ended(job_id, cause))
                    self._unwatch(client, job_id)

    def explain(self, actor: ActorRecord) -> str:
        return placement.explain(actor.demand, [w for w in self.workers.values() if not w.leaving])

    def _may_tell(self, client: ClientRecord, topic: object, interval: float) -> bool:
        if self._now < client.quiet_until.get(topic, self._now):
            return False
        client.quiet_until[topic] = self._now + interval
        return True

    def _send(self, peer: int, message: m.Message | None) -> None:
        if message is not None:
            self._outgoing.append((peer, message))
