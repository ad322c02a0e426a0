"""Rebuilding the registry from what workers and clients hold, after a master was replaced or cut off.

Nobody's report is complete, and they come in any order. So:

- Of two incarnations of one actor, the one with the lower epoch is evicted. So is one that a caller
  has heard to be over.
- An actor is *missing* if only its creator reports it, if its worker's connection has broken, or if that
  fell silent while the master was in doubt (see `contact`). It counts as lost after `REJOIN_SECONDS`, once
  there is no doubt and nobody has come back for `MISSING_SECONDS`. Until then nobody is told, and its worker
  may bring it back.
- An actor whose creator is *absent* is kept for `ORPHAN_SECONDS`, for that to come. If the master has had
  no reason to doubt its own network, it is kept for `REJOIN_SECONDS`.
"""

import math
from collections import OrderedDict
from typing import NamedTuple

from asyncluster._master.scheduler.contact import Contact
from asyncluster._master.scheduler.lives import merged
from asyncluster._master.scheduler.records import ActorRecord, ClientRecord, Silence, WorkerRecord
from asyncluster._master.scheduler.registry import Registry
from asyncluster._wire import messages as m
from asyncluster._wire.causes import Cause, Code, because
from asyncluster.status import ClientInfo

MISSING_SECONDS = 10.0
NAMES_SECONDS = 3.0  # for which a name that nobody has yet may still turn out to be taken
ORPHAN_SECONDS = 120.0  # a creator that holds the GIL cannot join
REJOIN_SECONDS = 1.5
STOPPING_SECONDS = 30.0  # for which get_if_exists waits for a `stop`, whose caller may have gone
GONE_SECONDS = 300.0  # after which a client that was never seen to end counts as gone
UNKNOWN_ACTOR_SECONDS = 5.0  # a handle can reach its user before its `Create` reaches us
_MAX_ENDED_CLIENTS = 10_000


class _Unknown(NamedTuple):
    """An actor that is watched, and that nobody has reported."""

    since: float = 0.0
    lowest_epoch: int = 0
    name: str | None = None


class Recovery(Registry):
    """``patience`` is how long workers go on trying to join again."""

    def __init__(self, master_id: str, first_epoch: int, *, has_store: bool, patience: float) -> None:
        super().__init__(first_epoch, has_store=has_store)
        self.master_id = master_id
        self._patience = patience
        self._contact = Contact()
        self._last_return = -math.inf  # when a peer last reported that the master had lost, or never had
        self._worker_ids: dict[str, WorkerRecord] = {}
        self._present: dict[str, ClientRecord] = {}  # by client id
        self._absent: dict[str, tuple[ClientRecord, float]] = {}  # and since when
        self._silent_clients: OrderedDict[str, float] = OrderedDict()  # no longer waited for, and since when
        self._ended_clients: OrderedDict[str, None] = OrderedDict()
        self._unknown: dict[str, _Unknown] = {}

    @property
    def is_recovering(self) -> bool:
        """Whether more workers and clients may be about to come back."""
        return self._now - self._last_return < MISSING_SECONDS or self._contact.is_in_doubt(self._now)

    @property
    def _names_are_unsure(self) -> bool:
        return self._now - self._last_return < NAMES_SECONDS

    def _is_other_master(self, master_id: str) -> bool:
        return master_id not in ("", self.master_id)

    def _note_return(self, previous_master: str) -> None:
        """A peer has joined, or reports."""
        if self._is_other_master(previous_master) or (
            previous_master and self._contact.is_in_doubt(self._now)
        ):
            self._last_return = self._now

    # Workers

    def _lose_actors(self, worker: WorkerRecord, cause: Cause, *, may_return: bool) -> None:
        worker.last_heard = -math.inf  # it is no witness any more
        for actor in list(worker.actors.values()):
            if actor.worker is not worker:
                continue
            if may_return and not self.stopping:
                actor.silence = Silence(worker, cause, self._now, had_started=bool(actor.started))
                actor.is_missing, actor.quick_crashes = True, 0
                self._hold(actor, math.inf)
            else:
                self._incarnation_ended(actor, m.Ended(actor.job_id, cause), None)

    def _adopt(self, worker: WorkerRecord, holding: m.Holding) -> None:
        start, job_id = holding.start, holding.start.job_id
        epoch, actor = start.incarnation.epoch, self._find(job_id)
        if actor is None:
            is_current = epoch >= self._unknown.get(job_id, _Unknown()).lowest_epoch
        else:  # if it has no worker, `epoch` is that of the last incarnation heard of
            is_current = not actor.ended and epoch >= actor.epoch + (not actor.is_missing)
        self._note_return(worker.hello.previous_master)
        is_expected = self._is_other_master(worker.hello.previous_master) or bool(actor and actor.is_missing)
        if not (is_expected and is_current) or self.stopping:
            self._refuse(worker, holding)
            return
        if actor is None:
            actor = self._register(start.request, self._creator(start.creator))
        elif actor.worker:
            self._evict(actor.worker, job_id)
        self._hold(actor, self._now)
        actor.continue_from(start.incarnation)
        actor.lives = merged(actor.lives, *start.earlier_lives)
        if holding.started:
            actor.note_start(worker, holding.started)
        if holding.last_lines:
            actor.note_last_lines(holding.last_lines)
        actor.stop_missing()
        actor.was_constructed |= holding.constructed
        actor.constructed, actor.progress = holding.constructed, holding.progress
        self._free_if_detached(actor)
        if holding.ended:
            self._incarnation_ended(actor, holding.ended, worker)
            if actor.is_run:  # its output is still there
                actor.worker, actor.started = worker, holding.started
        elif not self._take_name(actor):
            self._refuse(worker, holding)
        else:
            del self.held[actor]
            actor.settle_on(worker, start.gpus)
            if holding.started:
                self._mark_started(actor, holding.started)
            self._send(worker.peer, actor.order)  # the worker may have missed it
        if actor.creator.has_ended and job_id in actor.creator.owned and not actor.is_final:
            self._end(actor, because(Code.CREATOR_LOST), graceful=True)

    def _incarnation_ended(self, actor: ActorRecord, news: m.Ended, host: WorkerRecord | None) -> None:
        """The actors that it has created end now, so that the next incarnation can have their names."""
        client_id = m.client_id_of(actor.job_id, actor.epoch)
        super()._incarnation_ended(actor, news, host)
        self._note_ended_client(client_id)
        if absent := self._absent.pop(client_id, None):
            self._forget_client(absent[0])
        elif client := self._present.get(client_id):
            client.has_ended = True
            self._end_owned(client, because(Code.CREATOR_LOST))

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
        client = ClientRecord(None, info, [None], has_ended=info.client_id in self._ended_clients)
        return self._absent.setdefault(info.client_id, (client, self._now))[0]

    def _welcome_client(self, peer: int, hello: m.ClientHello) -> None:
        client_id = hello.client.client_id
        if stale := self._present.get(client_id):  # its old connection has not been seen to end
            self._send(stale.peer, m.Goodbye("it has joined again", deliberate=False))
            self._lose_touch(stale)
        self._ended_clients.pop(client_id, None)
        self._silent_clients.pop(client_id, None)
        client = self._creator(hello.client)
        del self._absent[client_id]
        client.peer, client.digests, client.last_heard = peer, [hello.digest], self._now
        self._note_return(hello.previous_master)
        client.is_from_other_master |= self._is_other_master(hello.previous_master)
        client.has_ended, client.is_job_beside_master = False, hello.is_job_beside_master
        self.clients[peer] = self._present[client_id] = client

    def _lose_touch(self, client: ClientRecord) -> None:
        """Its connection has broken, and it may come back."""
        if client.leaving or client.has_ended or self.stopping or not self._patience:
            self._forget_client(client)
            return
        self._disconnect(client)
        client.was_lost_alone = bool(self.workers)
        self._absent[client.info.client_id] = client, self._now

    def _disconnect(self, client: ClientRecord) -> None:
        if self._present.get(client.info.client_id) is client:
            del self._present[client.info.client_id]
        super()._disconnect(client)

    def _forget_client(self, client: ClientRecord) -> None:
        self._note_ended_client(client.info.client_id)
        super()._forget_client(client)

    def _note_ended_client(self, client_id: str) -> None:
        self._ended_clients[client_id] = None
        if len(self._ended_clients) > _MAX_ENDED_CLIENTS:
            self._ended_clients.popitem(last=False)

    def _has_gone(self, client_id: str) -> bool:
        if client_id in self._present:
            return False
        is_awaited = client_id in self._absent or client_id in self._silent_clients
        return client_id in self._ended_clients or not (
            is_awaited or self._now - self._last_return < GONE_SECONDS
        )

    def peer_of(self, client_id: str) -> int | None:
        return client.peer if (client := self._present.get(client_id)) else None

    def has_left(self, client_id: str) -> bool:
        """Whether the client has ended, or is no longer waited for."""
        is_expected = client_id in self._present or client_id in self._absent
        return not is_expected and (client_id in self._ended_clients or client_id in self._silent_clients)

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

    def _find_or_named(self, job_id: str | None, name: str | None) -> ActorRecord | None:
        """Return that actor while it lives, or else the living one of that name, if there is one."""
        return self.actors.get(job_id or "") or self._names.get(name or "") or self.ended.get(job_id or "")

    def _watch_from(self, client: ClientRecord, job_id: str, lowest_epoch: int, name: str | None) -> None:
        """The client watches, and knows that incarnations below ``lowest_epoch`` are over."""
        actor = self._find_or_named(job_id, name)
        if actor and actor.gang:  # one handle cannot stand for a gang
            actor = self._find(job_id)
        if actor is None:
            known = self._unknown.get(job_id, _Unknown())
            self._unknown[job_id] = _Unknown(self._now, max(lowest_epoch, known.lowest_epoch), name)
        elif actor.job_id != job_id:
            self._send(client.peer, m.Redirect(job_id, actor.request.ref))
            return
        elif not actor.ended and actor.epoch < lowest_epoch:
            if actor.worker:
                self._evict(actor.worker, job_id)
                self._hold(actor, math.inf)
                actor.is_missing = True
            actor.epoch = lowest_epoch - (not actor.is_missing)
        self._watch(client, job_id)

    def _register(self, request: m.Create, creator: ClientRecord) -> ActorRecord:
        actor = super()._register(request, creator)
        actor.epoch = self._unknown.pop(actor.job_id, _Unknown()).lowest_epoch
        return actor

    # Time

    def _review_contact(self) -> None:
        awaited = {actor.silence.worker for actor in self.held if actor.silence}
        for client in self._contact.review(
            [*self.workers.values(), *awaited], self.clients.values(), self._now
        ):
            self._send(client.peer, m.Ping())

    def _release_held(self) -> None:
        for actor, until in list(self.held.items()):
            if actor not in self.held:
                continue
            if not actor.is_missing:
                if until <= self._now and not self._must_wait_for_name(actor):
                    self._enqueue(actor)
            elif actor.silence:
                self._settle_silence(actor, actor.silence)
            elif actor.is_between:
                if not self._names_are_unsure:
                    actor.stop_missing()
                    self._enqueue(actor)
            elif not self.is_recovering and self._now - actor.created >= MISSING_SECONDS:
                self._incarnation_ended(actor, m.Ended(actor.job_id, because(Code.MISSING)), None)

    def _settle_silence(self, actor: ActorRecord, silence: Silence) -> None:
        successor, waited = self._worker_ids.get(silence.worker.worker_id), self._now - silence.since
        if successor and successor.unreported:
            return
        if successor and not (silence.had_started or actor.is_final):  # `Start` never got there
            actor.stop_missing()
            self._enqueue(actor)
        elif successor or waited >= self._patience or (waited >= REJOIN_SECONDS and not self.is_recovering):
            self._incarnation_ended(actor, m.Ended(actor.job_id, silence.cause), None)

    def _must_wait_for_name(self, actor: ActorRecord) -> bool:
        name = actor.request.name
        if name is None or (holder := self._names.get(name)) is actor:
            return False
        if holder is None:
            return self._names_are_unsure
        is_stopping = holder.is_retired and self._now - actor.created < STOPPING_SECONDS
        return holder.is_final or (is_stopping and actor.request.get_if_exists)  # it is on its way out

    def _give_up_on_latecomers(self) -> None:
        for job_id, unknown in list(self._unknown.items()):
            if (holder := self._names.get(unknown.name or "")) and not holder.gang:
                del self._unknown[job_id]
                self._tell_last(job_id, m.Redirect(job_id, holder.request.ref))
            elif self._now - unknown.since >= UNKNOWN_ACTOR_SECONDS and not self.is_recovering:
                del self._unknown[job_id]
                self._tell_last(job_id, m.Ended(job_id, because(Code.UNKNOWN)))
        if self.is_recovering:
            return
        last_doubt = self._contact.last_doubt
        for client_id, (client, since) in list(self._absent.items()):
            is_its_own_silence = client.was_lost_alone and since - last_doubt > MISSING_SECONDS
            if self._now - since >= (REJOIN_SECONDS if is_its_own_silence else ORPHAN_SECONDS):
                self._absent.pop(client_id, None)
                self._silent_clients[client_id] = self._now
                self._end_owned(client, because(Code.CREATOR_ABSENT))
        while self._now - next(iter(self._silent_clients.values()), self._now) > GONE_SECONDS:
            self._silent_clients.popitem(last=False)
