"""Rebuilding the registry from what workers and clients hold, after a master has been replaced.

Nobody's report is complete, and they come in any order. So:

- Of two incarnations of one actor, the one with the lower epoch is evicted. So is one that a caller
  has heard to be over.
- An actor that only its creator reports is *missing*. It counts as lost once no peer of an earlier
  master has joined for `MISSING_SECONDS`.
- An actor that only its worker reports is kept for `ORPHAN_SECONDS`, for its creator to come.
- A worker that this very master has given up on brings nothing back.
"""

import math

from asyncluster._master.scheduler.records import ActorRecord, ClientRecord, WorkerRecord
from asyncluster._master.scheduler.registry import Registry
from asyncluster._wire import messages as m
from asyncluster._wire.causes import Code, because
from asyncluster.status import ClientInfo

MISSING_SECONDS = 10.0
NAMES_SECONDS = 3.0  # for which a name that nobody has yet may still turn out to be taken
ORPHAN_SECONDS = 120.0  # a creator that holds the GIL cannot join
UNKNOWN_ACTOR_SECONDS = 5.0  # a handle can reach its user before its `Create` reaches us


class Recovery(Registry):
    def __init__(self, master_id: str, first_epoch: int, *, has_store: bool) -> None:
        super().__init__(first_epoch, has_store=has_store)
        self.master_id = master_id
        self._last_return = -math.inf  # when a peer of an earlier master last reported
        self._present: dict[str, ClientRecord] = {}  # by client id
        self._absent: dict[str, tuple[ClientRecord, float]] = {}  # and since when
        self._unknown: dict[str, tuple[float, int]] = {}  # watched: since when, and the lowest living epoch

    @property
    def is_recovering(self) -> bool:
        return self._now - self._last_return < MISSING_SECONDS

    @property
    def _names_are_unsure(self) -> bool:
        return self._now - self._last_return < NAMES_SECONDS

    def _comes_from_elsewhere(self, previous_master: str) -> bool:
        if previous_master in ("", self.master_id):
            return False
        self._last_return = self._now
        return True

    # Workers

    def _adopt(self, worker: WorkerRecord, holding: m.Holding) -> None:
        start, job_id = holding.start, holding.start.job_id
        epoch, actor = start.incarnation.epoch, self._find(job_id)
        if actor is None:
            is_current = epoch >= self._unknown.get(job_id, (0, 0))[1]
        else:  # if it has no worker, `epoch` is that of the last incarnation heard of
            is_current = not actor.ended and epoch >= actor.epoch + (not actor.is_missing)
        if not (self._comes_from_elsewhere(worker.hello.previous_master) and is_current) or self.stopping:
            self._refuse(worker, holding)
            return
        if actor is None:
            actor = self._register(start.request, self._creator(start.creator))
        elif actor.worker:
            self._evict(actor.worker, job_id)
        self._hold(actor, self._now)
        actor.continue_from(start.incarnation)
        actor.is_missing = actor.is_between = False
        actor.was_constructed |= holding.constructed
        actor.constructed = holding.constructed
        self._free_if_detached(actor)
        if holding.ended:
            self._incarnation_ended(actor, holding.ended, worker)
        elif not self._take_name(actor):
            self._refuse(worker, holding)
        else:
            del self.held[actor]
            actor.worker, actor.gpus, actor.constructed = worker, start.gpus, holding.constructed
            worker.actors[job_id] = actor
            worker.capacity.book(actor.demand, start.gpus)
            if holding.started:
                self._mark_started(actor, holding.started)
            if actor.creator.leaving and job_id in actor.creator.owned:
                self._end(actor, because(Code.CREATOR_LEFT), graceful=True)

    def _refuse(self, worker: WorkerRecord, holding: m.Holding) -> None:
        if holding.ended:
            self._send(worker.peer, m.Forget(holding.start.job_id))
        else:
            self._evict(worker, holding.start.job_id)

    def _evict(self, worker: WorkerRecord, job_id: str) -> None:
        worker.evicting.add(job_id)
        self._send(worker.peer, m.End(job_id, because(Code.REPLACED), graceful=False))

    # Clients

    def _creator(self, info: ClientInfo) -> ClientRecord:
        if client := self._present.get(info.client_id):
            return client
        return self._absent.setdefault(info.client_id, (ClientRecord(None, info, [None]), self._now))[0]

    def _welcome_client(self, peer: int, hello: m.ClientHello) -> None:
        client_id = hello.client.client_id
        if stale := self._present.get(client_id):  # its old connection has not been seen to end
            self._send(stale.peer, m.Goodbye("it has joined again", deliberate=False))
            self._forget_client(stale)
        client = self._creator(hello.client)
        del self._absent[client_id]
        client.peer, client.digests = peer, [hello.digest]
        client.is_from_other_master = self._comes_from_elsewhere(hello.previous_master)
        self.clients[peer] = self._present[client_id] = client

    def _forget_client(self, client: ClientRecord) -> None:
        if self._present.get(client.info.client_id) is client:
            del self._present[client.info.client_id]
        super()._forget_client(client)

    def _reclaim(self, client: ClientRecord, request: m.Create, known: m.Incarnation, is_over: bool) -> None:
        """The creator tells of an actor that had been placed."""
        job_id = request.ref.job_id
        if self._find(job_id) is None and client.is_from_other_master and not self.stopping:
            self._last_return = self._now
            actor = self._register(request, client)
            actor.continue_from(known)
            actor.is_missing, actor.is_between, self.held[actor] = True, is_over, math.inf
            self._free_if_detached(actor)
            self._take_name(actor)

    def _watch_from(self, client: ClientRecord, job_id: str, lowest_epoch: int) -> None:
        """The client watches, and knows that incarnations below ``lowest_epoch`` are over."""
        actor = self._find(job_id)
        if actor is None:
            self._unknown[job_id] = self._now, max(lowest_epoch, self._unknown.get(job_id, (0, 0))[1])
        elif not actor.ended and actor.epoch < lowest_epoch:
            if actor.worker:
                self._evict(actor.worker, job_id)
                self._hold(actor, math.inf)
                actor.is_missing = True
            actor.epoch = lowest_epoch - (not actor.is_missing)
        self._watch(client, job_id)

    def _register(self, request: m.Create, creator: ClientRecord) -> ActorRecord:
        actor = super()._register(request, creator)
        actor.epoch = self._unknown.pop(actor.job_id, (0, 0))[1]
        return actor

    # Time

    def _release_held(self) -> None:
        for actor, until in list(self.held.items()):
            if actor not in self.held:
                continue
            if not actor.is_missing:
                if until <= self._now and not self._must_wait_for_name(actor):
                    self._enqueue(actor)
            elif actor.is_between:
                if not self._names_are_unsure:
                    actor.is_missing = actor.is_between = False
                    self._enqueue(actor)
            elif not self.is_recovering and self._now - actor.created >= MISSING_SECONDS:
                self._incarnation_ended(actor, m.Ended(actor.job_id, because(Code.MISSING)), None)

    def _must_wait_for_name(self, actor: ActorRecord) -> bool:
        name = actor.request.name
        if name is None or (holder := self._names.get(name)) is actor:
            return False
        return holder.is_final if holder else self._names_are_unsure  # the holder is on its way out

    def _give_up_on_latecomers(self) -> None:
        if self.is_recovering:
            return
        for job_id, (since, _) in list(self._unknown.items()):
            if self._now - since >= UNKNOWN_ACTOR_SECONDS:
                del self._unknown[job_id]
                self._tell_last(job_id, m.Ended(job_id, because(Code.UNKNOWN)))
        for client_id, (client, since) in list(self._absent.items()):
            if self._now - since >= ORPHAN_SECONDS:
                del self._absent[client_id]
                self._end_owned(client, because(Code.CREATOR_ABSENT))
