"""Actors from creation to their end: placed, watched, restarted and remembered.

Invariants, after every event:

- An actor that has not ended is waiting, held back, or booked on exactly one worker.
- What a worker has free is its total less what its actors have booked. A booking is released only
  when the worker reports that the process is gone, or is lost, or takes nothing new until it is gone.
- Each start has a higher *epoch* than any before it that is known here. The store and the callers
  use that to shut out an incarnation that has been replaced.
- A name belongs to at most one actor that has not ended.
- Whoever watches an actor hears `Ended` or `Redirect` exactly once, unless it stops watching.
"""

import itertools
import math
import weakref
from collections import Counter, OrderedDict, defaultdict, deque
from collections.abc import Callable, Sequence

from asyncluster._master.scheduler import placement
from asyncluster._master.scheduler.capacity import CPU, UNIT, for_lease, in_slot, make_demand
from asyncluster._master.scheduler.records import ActorRecord, ClientRecord, Root, Share, WorkerRecord
from asyncluster._wire import messages as m
from asyncluster._wire.causes import Cause, Code, Kind, because

# A master's epochs keep the remainder of its first, so two that go on from the same one do not meet.
EPOCH_STEP = 1 << 16
MAX_ENDED_ACTORS = 1000  # remembered with their causes, and as many that failed; the same again for runs
MAX_ENDED_RUNS = 20  # that the status lists
MAX_ENDED_LEASES = 20  # that were given back; and as many that failed
STEADY_SECONDS = 1.0  # an incarnation that has served for this long is restarted without a pause
FIRST_PAUSE_SECONDS = 0.1  # doubles with each further quick crash
MAX_PAUSE_SECONDS = 10.0
UNFIT_NOTICE_SECONDS = 600.0
MAX_FAILED_STARTS = 8  # crashes in a row before the constructor and the restore were through


class Registry:
    """``first_epoch`` should be above those of earlier masters, as the time in nanoseconds is."""

    def __init__(self, first_epoch: int, *, has_store: bool) -> None:
        self.has_store = has_store
        self.stopping = False
        self.workers: dict[int, WorkerRecord] = {}
        self.clients: dict[int, ClientRecord] = {}
        self.actors: dict[str, ActorRecord] = {}
        self.ended: OrderedDict[str, ActorRecord] = OrderedDict()
        self.endings: Counter[bool] = Counter()  # of all that were ever listed, by whether they failed
        self.ended_runs: deque[ActorRecord] = deque(maxlen=MAX_ENDED_RUNS)
        self.on_ended: Callable[[ActorRecord], object] = lambda _: None
        self.waiting = placement.Waiting(self.workers)
        self.held: dict[ActorRecord, float] = {}  # back from waiting, until when
        self._epoch = first_epoch
        self._names: dict[str, ActorRecord] = {}
        self._watchers: dict[str, set[ClientRecord]] = {}
        self._shares: weakref.WeakValueDictionary[str, Share] = weakref.WeakValueDictionary()
        self._roots: weakref.WeakValueDictionary[str, Root] = weakref.WeakValueDictionary()
        self._ended_alike: dict[tuple[bool, ...], deque[str]] = defaultdict(deque)
        self._serials = itertools.count()
        self._now = 0.0
        self._outgoing: list[tuple[int, m.Message]] = []

    def go_on_from(self, epoch: int) -> None:
        """Give out only epochs above this one."""
        self._epoch += (max(0, epoch - self._epoch) // EPOCH_STEP + 1) * EPOCH_STEP

    def explain(self, actor: ActorRecord) -> str:
        return placement.explain(actor.demand, [w for w in self.workers.values() if not w.leaving])

    def is_watched(self, job_id: str) -> bool:
        return job_id in self._watchers

    def _find(self, job_id: str) -> ActorRecord | None:
        return self.actors.get(job_id) or self.ended.get(job_id)

    # Starting

    def _register(self, request: m.Create, creator: ClientRecord) -> ActorRecord:
        """Return a new record, which is held back until the caller does something else with it."""
        demand = make_demand(request.spec.n_cpu, request.n_gpu, request.resources)
        actor = ActorRecord(request, creator, demand, next(self._serials), self._now)
        if terms := request.spec.lease:
            root = self._roots.setdefault(terms.root, Root())
            actor.share = self._shares.setdefault(terms.pool, Share(terms.pool, root, terms.depth))
            actor.demand = for_lease(demand, is_extra=terms.is_extra)
        if request.slot_id:
            actor.demand = in_slot(actor.demand, request.slot_id)
        self.actors[actor.job_id] = creator.owned[actor.job_id] = actor
        self.held[actor] = self._now
        return actor

    def _take_name(self, actor: ActorRecord) -> bool:
        """Give the actor its name, or end it because another has that."""
        name = actor.request.name
        if name is None or self._names.setdefault(name, actor) is actor:
            return True
        self._finish(actor, because(Code.NAME_TAKEN, name))
        return False

    def _enqueue(self, actor: ActorRecord) -> None:
        holder = self._names.get(actor.request.name or "", actor)
        if holder is not actor and actor.request.get_if_exists and not (actor.epoch or holder.gang):
            del self.held[actor], self.actors[actor.job_id], actor.creator.owned[actor.job_id]
            self._tell_last(actor.job_id, m.Redirect(actor.job_id, holder.request.ref))
        elif not self._take_name(actor):
            pass
        elif actor.request.lacks_arguments and not (actor.has_arguments or actor.epoch):
            self.held[actor] = math.inf
        else:
            self._admit(actor)

    def _admit(self, actor: ActorRecord) -> None:
        """It has its name and its arguments."""
        del self.held[actor]
        self.waiting.add(actor)

    def _place(self) -> None:
        while self.waiting.has_news:
            for actors in self.waiting.place():
                self.go_on_from(max(actor.epoch for actor in actors))
                self._start(actors)

    def _start(self, actors: list[ActorRecord], seats: Sequence[m.Seat] = ()) -> None:
        for actor, seat in itertools.zip_longest(actors, seats):
            actor.epoch, worker = self._epoch, actor.worker
            assert worker
            incarnation, creator = actor.incarnation(), actor.creator
            self._send(
                worker.peer,
                m.Start(
                    actor.request, creator.info, incarnation, actor.gpus, self.has_store, seat, actor.lives
                ),
            )
            if (
                worker.capacity.is_crowded
                and not actor.share
                and self._may_tell(creator, "crowded", math.inf)
            ):
                cores = worker.capacity.total.get(CPU, 0) / UNIT
                text = (
                    f"the actors now ask for more CPUs than the {cores:g} here, and will share them; "
                    "pass cpu_num= to connect() to have further actors wait instead"
                )
                self._send(creator.peer, m.Notice(text))
            self._warn_of_versions(actor, worker)

    def _warn_of_versions(self, actor: ActorRecord, worker: WorkerRecord) -> None:
        untold = [
            f"{name} {theirs} (here {ours})"
            for name, ours, theirs in worker.differences(actor.request.spec.imported)
            if self._may_tell(actor.creator, (name, theirs), math.inf)
        ]
        if untold:
            text = (
                f"{actor.request.ref.class_name} runs on worker {worker.worker_id}, which has "
                f"{', '.join(untold)}; install the same there, or give connect() the versions as packages="
            )
            self._send(actor.creator.peer, m.Notice(text))

    def _mark_started(self, actor: ActorRecord, started: m.Started) -> None:
        assert actor.worker
        actor.started = started
        actor.note_start(actor.worker, started)
        self._release_last_host(actor)
        self._tell_watchers(actor, actor.placed())

    def _mark_constructed(self, actor: ActorRecord) -> None:
        actor.constructed = actor.was_constructed = True
        actor.constructed_at, actor.failed_starts = self._now, 0
        self._free_if_detached(actor)

    def _free_if_detached(self, actor: ActorRecord) -> None:
        if actor.request.detached and actor.was_constructed and not actor.creator.leaving:
            actor.creator.owned.pop(actor.job_id, None)

    # Ending and restarting

    def _end(self, actor: ActorRecord, cause: Cause, *, graceful: bool) -> None:
        if actor.ended:  # just now, with its slot
            return
        actor.order = m.End(actor.job_id, cause, graceful)
        actor.count_in_share()
        if actor.worker:
            self._send(actor.worker.peer, actor.order)
        else:
            self._finish(actor, cause)

    def _incarnation_ended(self, actor: ActorRecord, news: m.Ended, host: WorkerRecord | None) -> None:
        """Restart the actor if it may be, and else finish it. ``host`` is a worker that remembers it."""
        self._release_last_host(actor)
        actor.last_host = host if actor.request.ref.max_restarts else None
        cause, progress, actor.progress = news.cause, actor.progress, None
        actor.note_end(cause)
        if not actor.constructed and (cause.kind is Kind.CRASHED or cause.first_code is Code.NOT_STARTED):
            actor.failed_starts += 1
        if final_cause := _reason_to_give_up(actor, cause):
            self._finish(actor, final_cause, news.culprit)
            return
        pause = 0.0
        if cause.kind is not Kind.MOVED:
            actor.crashes += cause.kind is not Kind.UNSTARTED
            if actor.constructed and self._now - actor.constructed_at >= STEADY_SECONDS:
                actor.quick_crashes = 0
            if actor.quick_crashes:
                pause = min(FIRST_PAUSE_SECONDS * 2 ** min(actor.quick_crashes - 1, 20), MAX_PAUSE_SECONDS)
            actor.quick_crashes += 1
        actor.restarts, actor.restart_cause = actor.restarts + 1, cause
        actor.stop_missing()
        self._hold(actor, self._now + pause)
        actor.created = self._now + pause
        self._tell_watchers(actor, m.Restarting(actor.job_id, actor.incarnation(), news.culprit, progress))
        if not pause:
            self._enqueue(actor)

    def _pass_over(self, worker: WorkerRecord, actor: ActorRecord, news: m.Ended) -> None:
        """The worker can start no actor just now. Nothing of this one has run, so it only waits again."""
        worker.unfit, worker.unfit_since = news.cause, self._now
        others = [each for each in self.workers.values() if not (each.unfit or each.leaving)]
        self._release_last_host(actor)
        actor.last_host = worker
        if actor.is_final or not (actor.restarts or any(w.capacity.could_hold(actor.demand) for w in others)):
            self._finish(actor, news.cause)
            return
        if self._may_tell(actor.creator, worker.worker_id, UNFIT_NOTICE_SECONDS):
            text = f"{actor.request.ref.class_name} {news.cause}; that worker is passed over for now"
            self._send(actor.creator.peer, m.Notice(text))
        self._hold(actor, self._now)
        self._enqueue(actor)

    def _hold(self, actor: ActorRecord, until: float) -> None:
        self._take_out(actor)
        actor.worker, actor.gpus, actor.started, actor.constructed = None, (), None, False
        self.held[actor] = until

    def _take_out(self, actor: ActorRecord) -> None:
        """Remove the actor from wherever it is."""
        if worker := actor.worker:
            worker.capacity.release(actor.booked, actor.gpus)
            if actor.is_slot:
                worker.capacity.close_slot(actor.job_id, actor.demand)
            del worker.actors[actor.job_id]
            worker.leases.pop(actor, None)
            actor.is_lending = False
            actor.count_in_share()
            self.waiting.reconsider(worker)
        elif self.held.pop(actor, None) is None:
            self.waiting.remove(actor)

    def _finish(self, actor: ActorRecord, cause: Cause, culprit: tuple[int, ...] | None = None) -> None:
        job_id = actor.job_id
        actor.ended, actor.ended_at = m.Ended(job_id, cause, culprit), self._now
        self._take_out(actor)
        self._release_last_host(actor)
        actor.request = actor.request.without_constructor()
        if self._names.get(name := actor.request.name or "") is actor:
            del self._names[name]
        self.ended[job_id] = self.actors.pop(job_id)
        self.endings[cause.is_failure] += not actor.is_hidden
        if actor.is_run:
            self.ended_runs.append(actor)
        self._thin_ended(actor, cause)
        self.on_ended(actor)
        self._tell_last(job_id, actor.ended)
        actor.creator.owned.pop(job_id, None)
        self._disconnect_if_done(actor.creator)

    def _thin_ended(self, latest: ActorRecord, cause: Cause) -> None:
        """Each pushes out only its like, so that failures and runs stay, and leases leave room for actors."""
        is_lease = bool(latest.share or latest.is_slot)
        alike = self._ended_alike[latest.is_run, is_lease, is_lease and bool(latest.epoch), cause.is_failure]
        alike.append(latest.job_id)
        if len(alike) > (MAX_ENDED_LEASES if is_lease else MAX_ENDED_ACTORS):
            self.ended.pop(alike.popleft(), None)

    def _release_last_host(self, actor: ActorRecord) -> None:
        host, actor.last_host = actor.last_host, None
        if host and self.workers.get(host.peer) is host:
            self._send(host.peer, m.Forget(actor.job_id))

    # Clients

    def _end_owned(self, client: ClientRecord, cause: Cause) -> None:
        for actor in list(client.owned.values()):
            self._end(actor, cause, graceful=True)

    def _disconnect_if_done(self, client: ClientRecord) -> None:
        if client.leaving and not client.owned and client.peer is not None:
            self._send(client.peer, m.Goodbye("this process disconnected", deliberate=True))
            self._forget_client(client)

    def _forget_client(self, client: ClientRecord) -> None:
        """It has ended."""
        self._disconnect(client)
        client.has_ended = True
        self._end_owned(client, because(Code.CREATOR_LOST))

    def _disconnect(self, client: ClientRecord) -> None:
        if client.peer is not None:
            del self.clients[client.peer]
        client.peer = None
        for job_id in list(client.watched):
            self._unwatch(client, job_id)

    def _watch(self, client: ClientRecord, job_id: str) -> None:
        actor = self._find(job_id)
        if actor and actor.ended:
            self._send(client.peer, actor.ended)
            return
        self._watchers.setdefault(job_id, set()).add(client)
        client.watched.add(job_id)
        if actor:
            self._send(client.peer, actor.placed() or actor.restarting())

    def _unwatch(self, client: ClientRecord, job_id: str) -> None:
        if job_id in client.watched:
            client.watched.remove(job_id)
            self._watchers[job_id].remove(client)
            if not self._watchers[job_id]:
                del self._watchers[job_id]

    def _tell_watchers(self, actor: ActorRecord, message: m.Message | None) -> None:
        for client in self._watchers.get(actor.job_id, ()):
            self._send(client.peer, message)

    def _tell_last(self, job_id: str, news: m.Ended | m.Redirect) -> None:
        for client in self._watchers.pop(job_id, ()):
            client.watched.remove(job_id)
            self._send(client.peer, news)

    def _may_tell(self, client: ClientRecord, topic: object, interval: float) -> bool:
        if self._now < client.quiet_until.get(topic, self._now):
            return False
        client.quiet_until[topic] = self._now + interval
        return True

    def _send(self, peer: int | None, message: m.Message | None) -> None:
        if peer is not None and message is not None:
            self._outgoing.append((peer, message))


def _reason_to_give_up(actor: ActorRecord, cause: Cause) -> Cause | None:
    """Return the cause of the actor's end, unless it is to restart."""
    limit, kind = actor.request.ref.max_restarts, cause.kind
    is_the_workers_doing = kind in (Kind.LOST, Kind.MOVED) or cause.code is Code.WORKER_UNFIT
    may_mend = is_the_workers_doing or (kind in (Kind.CRASHED, Kind.UNSTARTED) and actor.was_constructed)
    if not (limit and may_mend) or actor.is_final or (actor.is_retired and kind is not Kind.MOVED):
        return cause
    if kind in (Kind.CRASHED, Kind.LOST) and 0 <= limit <= actor.crashes:
        return cause.then(Code.NO_RESTARTS_LEFT, limit)
    if actor.failed_starts >= MAX_FAILED_STARTS:
        return cause.then(Code.STARTS_FAILED, MAX_FAILED_STARTS)
    return None
