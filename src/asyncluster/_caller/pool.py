"""A caller's leases of one kind, and the calls that wait for them. All of it runs under the lock.

A call goes to an idle lease, or waits here. While calls are quick, a lease gets several at a time, so that
it never waits for its caller. If one of them turns out slow, those behind it are recalled.
"""

import asyncio
import copy
import functools
import itertools
import math
import secrets
import weakref
from collections import OrderedDict
from collections.abc import Hashable
from dataclasses import dataclass
from time import monotonic
from typing import Protocol

from msgspec.structs import replace

from asyncluster._caller import deadlock, passing, preamble
from asyncluster._caller import session as sessions
from asyncluster._caller.channel import is_small
from asyncluster._caller.leases import NO_REQUEST, Lease, Task
from asyncluster._caller.lending import Lending
from asyncluster._caller.options import IDLE_SECONDS, FunctionOptions
from asyncluster._caller.outcomes import ABANDONED, CANCELLED, FAILED, Outcome, decode, loss_of
from asyncluster._caller.pending import Loss
from asyncluster._caller.specs import make_spec
from asyncluster._runtime import callbacks, forks, io_thread, lock, steps
from asyncluster._runtime.interrupts import Deferral
from asyncluster._runtime.lock import locked
from asyncluster._serialization import values
from asyncluster._serialization.parcels import Parcel
from asyncluster._serialization.shared_classes import SharedClasses
from asyncluster._wire import calls
from asyncluster._wire import messages as m
from asyncluster._wire.batching import Batch
from asyncluster._wire.causes import Code, Kind
from asyncluster.errors import CallTimeoutError, ClusterError, NotConnectedError, ResourceError

TURN_SECONDS = 0.25  # for which a busy lease is kept although others are waiting, as starting it has cost
SLOW_SECONDS = 0.05  # after which the calls behind one are recalled
CANCEL_SECONDS = 0.5  # for a cancelled call to end, before its process is killed
AHEAD_SECONDS = 0.004  # of work that a lease is sent in advance
MAX_DEPTH = 128
MAX_REQUESTED = 16  # leases at a time
MAX_WITHOUT_RESOURCES = 64  # leases, where nothing else would limit them
MAX_DEFINITIONS = 1000  # in one process
MAX_STRIKES = 3
_TICK_SECONDS = 0.025
_PAUSE_SECONDS = 1.0  # in growing, after a lease has failed to start
_UNLIMITED = 1 << 62

_all_pools: "weakref.WeakSet[Pool]" = weakref.WeakSet()


@dataclass(frozen=True)
class Limits:
    """Pools of different ``owner`` share no process."""

    processes: int | None = None
    depth: int = MAX_DEPTH
    owner: Hashable = None


class Owner(Protocol):
    session: sessions.Session
    active: dict[str, "Pool"]

    def retire(self, pool: "Pool") -> None: ...
    def close(self, reason: str) -> None: ...


class Pool:
    def __init__(self, pools: Owner, options: FunctionOptions, limits: Limits) -> None:
        membership, hosted = pools.session.membership, deadlock.hosted
        self.is_current = True  # else it only finishes what it has
        self.name = secrets.token_hex(16)
        self.queue: OrderedDict[Task, None] = OrderedDict()
        self.queued_bytes = 0
        self.peers = (SharedClasses(functools.partial(steps.run, self._define_class)),)
        self._pools, self._options, self._max_depth = pools, options, limits.depth
        needs_room = options.n_cpu or options.n_gpu or any(options.resources.values())
        self._max_open = limits.processes or (_UNLIMITED if needs_room else MAX_WITHOUT_RESOURCES)
        self._constructor = values.frozen(values.dumps((preamble.make(membership), None, (), {})))
        self._spec = make_spec(options, membership)
        above = hosted.lease if hosted else None
        self._root, self._depth = (above.root, above.depth + 1) if above else (pools.session.client_id, 0)
        self._inbox: Batch[Task] = Batch(self._flush_inbox)
        self._returned: list[Task] = []  # in the queue, and to go first, in this order
        self._undecided: set[Task] = set()  # waiting for arguments, or for word on `retry_on`
        self._requested: set[Lease] = set()
        self._open: dict[str, Lease] = {}  # by job id: ready, and not yet given back
        self._idle: dict[Lease, None] = {}
        self._classes: list[tuple[bytes, bytes]] = []
        self._reclaim: m.Reclaim | None = None
        self._max_idle = options.max_idle
        self._is_ticking = self._is_deal_due = self._was_empty = False
        self._grow_after, self._failed_starts = 0.0, 0
        _all_pools.add(self)

    @property
    def depths(self) -> list[int]:
        """How many calls each process may have at once."""
        return [lease.depth for lease in list(self._open.values())]

    @property
    def has_tasks(self) -> bool:
        return bool(self.queue or self._inbox.items or self._undecided or len(self._idle) < len(self._open))

    # Calls

    def hand_in(self, task: Task) -> None:
        """For any thread. A small call joins a long queue without a step of its own."""
        if (self._inbox.items or len(self.queue) >= MAX_REQUESTED) and is_small(task.request):
            self._inbox.add(task)
        else:
            steps.run(self._submit, task)

    def hand_in_and_read(self, task: Task) -> None:
        """For a thread that may block. It returns early unless it can read from an idle lease."""
        call, signals = task.call, Deferral()
        try:
            signals.begin()
            lock.call(self._submit, (task,))
            if lease := task.lease:
                lease.channel.read_for(call, None, signals)
        finally:
            signals.end()

    def _flush_inbox(self) -> None:
        steps.run(self._empty_inbox)

    def _empty_inbox(self) -> None:
        if tasks := self._take_inbox():
            self.queue.update(dict.fromkeys(tasks))
            self._start_ticking()
            self._deal()

    def _take_inbox(self) -> list[Task]:
        tasks = self._inbox.items[:]
        del self._inbox.items[: len(tasks)]
        return [task for task in tasks if task.call is not None]

    def _submit(self, task: Task) -> None:
        self._start_ticking()
        if type(task.request[2]) is Parcel and not self._has_arguments(task):
            return
        if self._idle and not self.queue:
            lease = self._idle.popitem()[0]
            lease.progress_at = monotonic()
            self._send(lease, [task])
        else:
            self._enqueue(task)
            if len(self.queue) <= MAX_REQUESTED:
                self._deal()

    def _has_arguments(self, task: Task) -> bool:
        if ref := passing.first_unfinished(task.request[2]):
            self._undecided.add(task)
            passing.note_needs(task.call, task.request[2])
            ref._watch(lambda _: steps.postpone(self._resume, task))
        elif failure := passing.first_failure(task.request[2]):
            task.finish(*failure)
        return not ref and task.call is not None

    def _resume(self, task: Task) -> None:
        if task in self._undecided:
            self._undecided.remove(task)
            self._submit(task)

    def _enqueue(self, task: Task) -> None:
        self.queue[task] = None
        if buffers := task.request[3]:
            self.queued_bytes += sum(map(len, buffers))

    def _dequeue(self, task: Task) -> Task:
        del self.queue[task]
        if buffers := task.request[3]:
            self.queued_bytes -= sum(map(len, buffers))
        return task

    def _send(self, lease: Lease, tasks: list[Task]) -> None:
        """All but the first are small, and have no refs."""
        home = asyncio._get_running_loop()  # which may read the replies itself, if they are all its own
        for task in tasks:
            if task.definition not in lease.defined:
                lease.define(task.definition)
            if task.call._home is not home:
                home = None
        for task in tasks:
            task.lease, task._home = lease, home
        lease.channel.send_all([(task, task.request) for task in tasks])
        for task in tasks:
            if task.call is not None:
                task.call._call_id = task._call_id
        lease.calls_left -= len(tasks)
        if lease.calls_left <= 0 or len(lease.defined) >= MAX_DEFINITIONS:
            lease.is_closing = True

    def _define_class(self, class_id: bytes, definition: bytes) -> None:
        self._classes.append((class_id, definition))
        for lease in self._open.values():
            lease.channel.define(class_id, definition)
        self.peers[0].known.add(class_id)

    def cancel(self, task: Task) -> None:
        if task.call is None:
            return
        if task in self.queue:
            self._dequeue(task)
        self._undecided.discard(task)
        task.call, task.request = None, NO_REQUEST
        if lease := task.lease:  # it stays the lease's waiter, so that its end is known
            lease.recall([task])
            lease.channel.tell(calls.CANCEL, task._call_id)

    def failed(self, task: Task, lease: Lease, outcome: Outcome) -> None:
        """Decide whether the call runs again."""
        if outcome[0] == calls.RAISED:
            self._undecided.add(task)
            callbacks.wakers.run(functools.partial(self._judge, task, lease, outcome))
            return
        loss, death = loss_of(outcome[1]), lease.death
        is_cut_off = not lease.culprit and (death is None or death.kind is Kind.LOST)
        if loss is None or outcome[0] == ABANDONED:
            may_run_again = False
        elif not lease.was_killed and (
            loss is Loss.WAS_RUNNING or (loss is Loss.MAY_HAVE_RUN and is_cut_off)
        ):
            may_run_again = _use_retry(task)
        else:
            if death and death.kind is Kind.CRASHED and not (lease.culprit or lease.has_struck):
                task.strikes, lease.has_struck = task.strikes + 1, True
            may_run_again = task.strikes < MAX_STRIKES
        if may_run_again:
            self._requeue(task)
            return
        error, name = outcome[1], task.definition.ref.class_name
        if isinstance(error, ClusterError):  # the lease's title may name other functions too
            error.args = (str(error).replace(f" {lease.ref.class_name} ", f" {name} ", 1),)
        task.finish(*outcome)

    def _judge(self, task: Task, lease: Lease, outcome: Outcome) -> None:
        """Without the lock, since this rebuilds the exception."""

        def conclude() -> None:
            if has_timed_out:  # whatever it has started, such as a simulator, goes with the process
                lease.is_closing = True
                self._idle.pop(lease, None)
            if task in self._undecided:
                self._undecided.remove(task)
                if counts and _use_retry(task):
                    self._requeue(task)
                else:
                    task.finish(*outcome)

        kind, payload, buffers = outcome
        counts = has_timed_out = False
        try:
            error = decode(kind, payload, [bytearray(each) for each in buffers], awaited=False)[1]
            has_timed_out = isinstance(error, CallTimeoutError)
            counts = isinstance(error, task.retry_on) and not has_timed_out
        finally:
            steps.run(conclude)

    def _requeue(self, task: Task) -> None:
        if task.is_unwanted:
            task.finish(CANCELLED, None, ())
            return
        self._enqueue(task)
        self._returned.append(task)
        task.call._call_id = -1
        self._deal_soon()

    # Dealing

    def refill(self, lease: Lease) -> None:
        """The lease has answered, or may have."""
        if lease.ref.job_id not in self._open and not self._open_up(lease):
            return
        if self._inbox.items:
            self.queue.update(dict.fromkeys(self._take_inbox()))
        now, waiters = monotonic(), lease.waiters
        if answered := lease.answered:
            fitting = int(AHEAD_SECONDS * answered / max(now - lease.progress_at, 1e-6))
            lease.depth = max(1, min(fitting, 2 * lease.depth, self._max_depth))
            lease.answered, lease.progress_at, lease.abandoned_at = 0, now, math.inf
        if self._reclaim and self._is_owed(lease, now):
            lease.is_closing = True
        if lease.is_closing:
            if not waiters:
                self._give_back(lease)
        elif self.queue:
            # Recalled calls go first again, and so all must be back if they are to keep their order.
            has_room = 2 * len(waiters) <= lease.depth and not lease.is_recalling
            if has_room and (tasks := self._take_for(lease)):
                if not waiters:
                    self._idle.pop(lease, None)
                    lease.progress_at = now
                self._send(lease, tasks)
        elif not waiters and lease not in self._idle:
            self._idle[lease], lease.progress_at = None, now

    def _take_for(self, lease: Lease) -> list[Task]:
        while self._returned:
            if (task := self._returned.pop()) in self.queue:
                self.queue.move_to_end(task, last=False)
        share = math.ceil(len(self.queue) / (len(self._open) + len(self._requested)))
        tasks: list[Task] = []
        for task in itertools.islice(
            self.queue, min(lease.depth - len(lease.waiters), share, lease.calls_left)
        ):
            if (tasks or lease.waiters) and not is_small(task.request):
                break
            tasks.append(task)
        return [self._dequeue(task) for task in tasks]

    def _deal_soon(self) -> None:
        if not self._is_deal_due:
            self._is_deal_due = True
            steps.postpone(self._deal)

    def _deal(self) -> None:
        self._is_deal_due = False
        if self._pools.session.leaving or self._pools.session.failure:
            self._pools.close(str(self._pools.session.failure or "this process disconnected"))
        while self.queue and self._idle:
            self.refill(self._idle.popitem()[0])
        if not self.queue:
            return
        if not self._open and all(lease.is_extra for lease in self._requested):
            self._request(is_extra=False)
        wanted = min(
            len(self.queue), MAX_REQUESTED, max(2, len(self._open)), self._max_open - len(self._open)
        )
        while len(self._requested) < wanted and monotonic() >= self._grow_after:
            self._request(is_extra=True)

    # Leases

    def _request(self, *, is_extra: bool) -> None:
        options, name = self._options, next(iter(self.queue)).definition.ref.class_name
        ref = m.ActorRef(secrets.token_hex(16), name, (), "", _UNLIMITED, _UNLIMITED, kind="function")
        terms = m.LeaseTerms(self.name, self._root, self._depth, is_extra, options.max_idle > IDLE_SECONDS)
        spec = replace(self._spec, lease=terms)
        patience = None if is_extra else options.placement_timeout
        request = m.Create(ref, spec, options.n_gpu, options.resources, False, patience, on=options.on)
        self._requested.add(Lease(self, request, self._constructor, options.max_calls or _UNLIMITED))
        if self._depth:  # after the request, so that the CPUs go to that
            steps.postpone(self._pools.session.part(Lending).lend)

    def _open_up(self, lease: Lease) -> bool:
        if not lease.is_ready:
            return False
        lease.is_ready, self._failed_starts = False, 0
        self._start_ticking()  # it may have been withdrawn too late, by a pool that has since retired
        self._requested.discard(lease)
        lease.is_closing |= len(self._open) >= self._max_open
        self._open[lease.ref.job_id] = lease
        for definition in self._classes:
            lease.channel.define(*definition)
        self._deal_soon()
        return True

    def _is_owed(self, lease: Lease, now: float) -> bool:
        assert self._reclaim
        job_ids = self._reclaim.job_ids
        if lease.ref.job_id not in job_ids or (
            self.queue and (now - lease.ready_at < TURN_SECONDS or not lease.defined)
        ):
            return False
        return (
            sum(each not in self._open or self._open[each].is_closing for each in job_ids)
            < self._reclaim.count
        )

    def reclaim(self, message: m.Reclaim) -> None:
        self._reclaim = message if message.count else None
        self._max_idle = min(self._options.max_idle, IDLE_SECONDS if message.job_ids else math.inf)
        for lease in list(self._idle):
            self.refill(lease)

    def _give_back(self, lease: Lease) -> None:
        del self._open[lease.ref.job_id]
        self._idle.pop(lease, None)
        lease.give_back()
        self._deal_soon()

    def withdraw_from_use(self, lease: Lease) -> None:
        lease.is_closing = True
        self._idle.pop(lease, None)
        self._open.pop(lease.ref.job_id, None)
        self._deal_soon()

    def forget(self, lease: Lease) -> None:
        """It has ended."""
        self.withdraw_from_use(lease)
        if lease not in self._requested:
            return
        self._requested.remove(lease)
        death = lease.death
        if death and death.first_code is Code.WITHDRAWN:
            return
        self._grow_after = monotonic() + _PAUSE_SECONDS
        if lease.is_extra or self._open or not (lease.constructed and lease.constructed.done()):
            return
        self._failed_starts += 1
        if (death and death.kind in (Kind.FATAL, Kind.UNSTARTED)) or self._failed_starts >= MAX_STRIKES:
            self._failed_starts = 0
            kind, payload, buffers = lease.constructed._outcomes[0]
            if isinstance(payload, ResourceError):
                payload._is_unplaced = True
            for task in list(self.queue):
                error = copy.copy(payload) if kind == FAILED else payload
                self._dequeue(task).finish(kind, error, [bytearray(each) for each in buffers])

    def close(self, reason: str, kind: int) -> int:
        """Fail the calls that no lease has, and return how many they are."""
        tasks = [*map(self._dequeue, list(self.queue)), *self._undecided, *self._take_inbox()]
        self._undecided.clear()
        for task in tasks:
            task.finish(kind, NotConnectedError(f"{task.definition.ref} was not run: {reason}"), ())
        return len(tasks)

    # Time

    def _start_ticking(self) -> None:
        if not self._is_ticking:
            self._is_ticking, self._pools.active[self.name] = True, self
            io_thread.call_soon(io_thread.loop().call_later, _TICK_SECONDS, self._tick)

    @locked
    def _tick(self) -> None:
        now = monotonic()
        for lease in list(self._open.values()):
            if not lease.waiters:
                self.refill(lease)
                if lease in self._idle and now - lease.progress_at >= (
                    self._max_idle if self.is_current else 0
                ):
                    self._give_back(lease)
            elif now - lease.progress_at >= SLOW_SECONDS:
                self._unblock(lease, now)
        if self._was_empty and not self.queue:
            while self._requested:
                self._requested.pop().withdraw()
        self._was_empty = not self.queue
        self._deal()
        if self._open or self._requested or self.has_tasks:
            io_thread.loop().call_later(_TICK_SECONDS, self._tick)
        else:
            self._is_ticking = False
            self._pools.retire(self)

    def _unblock(self, lease: Lease, now: float) -> None:
        tasks, lease.depth = lease.tasks, 1
        if self.queue or len(tasks) > 1 or self._reclaim:
            lease.channel.read_elsewhere()  # it may be its caller's loop that is standing still
        lease.recall(tasks[1:])
        if tasks and tasks[0].call is None:
            lease.abandoned_at = min(lease.abandoned_at, now)
            if now - lease.abandoned_at >= CANCEL_SECONDS:
                lease.kill()
                self.withdraw_from_use(lease)


@forks.in_child
def _forget_in_child() -> None:
    for pool in _all_pools:
        pool.is_current = False
        forks.leave_alone(pool)
    _all_pools.clear()


def _use_retry(task: Task) -> bool:
    if not task.retries:
        return False
    task.retries -= 1  # from -1, it never comes to 0
    return True
