"""A cluster in one function: the real scheduler among model workers, clients, a network and a store.

Connections deliver in order, after any delay. Masters, workers, clients and jobs die. Hosts are cut off, in
one direction or both, the store fills up, and workers become unable to start actors. `check` runs after
every event, and `settle` lets a history come to rest.
"""

import itertools
import random
from collections import Counter, deque

from simulated_nodes import BROKEN, DOWN, HANG_UP, UP, Client, Line, Worker
from simulated_store import Store

from asyncluster._master.scheduler import Disconnected, Scheduler, Tick
from asyncluster._wire import messages as m
from asyncluster._wire.causes import Code, Kind, because


class World:
    def __init__(self, seed):
        self.rng, self.numbers, self.now = random.Random(seed), itertools.count(1), 0.0
        self.lines, self.job_ids, self.store, self.seen = {}, [], Store(), Counter()
        self.creators, self.ordered = {}, set()  # by job id; and the ids of those that were told to end
        self.slots = []
        self.leases, self.lenders = [], set()  # their ids; and those that have ever lent their CPUs
        self.workers, self.clients = [Worker(self), Worker(self)], [Client(self)]
        self.start_master()

    def start_master(self):
        number = next(self.numbers)
        # One master in four is on a machine whose clock is behind.
        first_epoch = number + (self.rng.random() > 0.25) * (number << 32)
        self.master = Scheduler(
            "3.x", master_id=str(number), first_epoch=first_epoch, has_store=True, patience=300
        )
        self.master.on_ended = self.note_end
        self.store.change_master()

    def note_end(self, actor):
        """One that may always restart ends only for reasons that no passing fault gives."""
        self.store.note_end(actor)
        cause = actor.ended.cause
        if (
            actor.request.ref.max_restarts < 0
            and actor.was_constructed
            and not (actor.is_final or actor.is_retired)
        ):
            lasting = (
                Code.STARTS_FAILED,
                Code.UNPLACED,
                Code.RESTART_UNPLACED,
                Code.NAME_TAKEN,
                Code.CONSTRUCTOR_FAILED,
                Code.NO_SITE,
            )
            assert cause.code in lasting or cause.kind is Kind.ASKED or cause.code is Code.CREATOR_ABSENT, (
                cause
            )

    def kill_master(self):
        self.master = None
        for line in self.lines.values():
            line.down.append(HANG_UP)
        self.lines = {}

    # Events

    def apply(self, number, event):
        for target, message in self.master.handle(number, event, self.now):
            self.seen[type(message).__name__] += 1
            self.lines[target].down.append(message)  # so nothing is sent to a peer that has gone
            if isinstance(message, m.Goodbye):
                del self.lines[target]
        self.check()

    def deliver_up(self, line):
        if line.up and UP not in line.node.cut and self.lines.get(line.number) is line:
            event = line.up.popleft()
            self.seen[type(event).__name__] += 1
            self.apply(line.number, event)
            if isinstance(event, Disconnected):
                self.lines.pop(line.number, None)
            return True

    def deliver_down(self, node):
        if node.line and node.line.down and DOWN not in node.cut:
            message = node.line.down.popleft()
            if message is HANG_UP or isinstance(message, m.Goodbye):
                node.line = None
            else:
                node.master_id = message.master_id if isinstance(message, m.Welcome) else node.master_id
                node.receive(message)
            return True

    def connect(self, node):
        if self.master and not node.line and not node.cut:
            number = next(self.numbers)
            node.line = self.lines[number] = Line(number, node)
            node.introduce()

    def pass_time(self, seconds):
        self.now += seconds
        for worker in self.workers:
            worker.send(m.Heartbeat())
        if self.master:
            self.apply(0, Tick())
            self.sweep()

    def sweep(self):
        if self.store.is_usable:
            self.store.sweep()
        while self.store.discarded:
            request = self.store.discarded.pop().request
            ref, job_id = request.ref, request.ref.job_id
            gang = ref.gang
            whole = map(gang.member_id, range(gang.size)) if gang else [job_id]
            assert self.ordered & {*whole} or self.creators[job_id] not in self.clients or request.slot_id
            self.seen["discarded"] += 1

    def use_store(self):
        rng = self.rng
        for worker in self.workers:
            for job in worker.jobs.values():
                worker.save(job)
        if rng.random() < 0.2 and self.master and self.store.is_usable:
            name = rng.choice("ab")
            holder = self.master._names.get(name)
            is_running = holder and holder.worker and holder.constructed
            self.store.prune(name, holder.request.ref.checkpoint_owner if is_running else None)
        self.store.is_usable = rng.random() < 0.8
        self.store.check()

    def step(self):
        rng, nodes = self.rng, self.workers + self.clients
        node, worker, roll = rng.choice(nodes), rng.choice(self.workers), rng.random()
        if roll < 0.06:
            self.use_store()
        elif roll < 0.075:
            worker.is_unfit = not worker.is_unfit
        elif roll < 0.45:
            self.connect(node)
            for _ in range(rng.randint(1, 6)):
                self.deliver_down(node)
                if self.lines:
                    self.deliver_up(rng.choice([*self.lines.values()]))
        elif roll < 0.55:
            self.rest()
        elif roll < 0.70:
            rng.choice(self.clients).act()
        elif roll < 0.80 and worker.jobs:
            job = rng.choice([*worker.jobs.values()])
            if rng.random() < 0.5:
                worker.advance(job)
            else:
                worker.finish(
                    job.ending or m.Ended(job.start.job_id, because(Code.EXITED, "was killed by SIGSEGV"))
                )
        elif roll < 0.88:
            self.pass_time(rng.choice([0.1, 0.1, 1, 1, 4, 11]))
        elif roll < 0.91:
            cut = set() if node.cut else rng.choice([{UP}, {DOWN}, {UP, DOWN}])
            for each in nodes if rng.random() < 0.3 else [node]:
                each.cut = cut
        elif roll < 0.93:
            if rng.random() < 0.5:
                node.hang_up(BROKEN)
            node.line = None  # else the master has yet to find out
        elif roll < 0.945:
            node.hang_up(rng.choice([HANG_UP, HANG_UP, BROKEN]))
            group = self.workers if node in self.workers else self.clients
            group[group.index(node)] = type(node)(self)
        elif roll < 0.955:
            rng.choice(
                [lambda: self.workers.append(Worker(self)), lambda: self.clients.append(Client(self))]
            )()
        elif roll < 0.96:
            worker.drain()
        elif self.master:
            self.kill_master()
        if not self.master and rng.random() < 0.4:
            self.start_master()

    def rest(self):
        """Let everything happen that takes no time."""
        is_busy = True
        while is_busy:
            for node in self.workers + self.clients:
                self.connect(node)
            for worker in self.workers:
                for job in list(worker.jobs.values()):
                    worker.advance(job)
            moved = [self.deliver_down(node) for node in self.workers + self.clients]
            is_busy = any(moved + [self.deliver_up(line) for line in list(self.lines.values())])

    # Invariants

    def check(self):
        master, booked = self.master, []
        for worker in master.workers.values():
            books = worker.capacity.copy(empty=True)
            for actor in worker.actors.values():
                assert actor.worker is worker
                booked.append(actor)
                books.book(actor.booked, actor.gpus)
            assert (books.free, books.devices) == (worker.capacity.free, worker.capacity.devices)
            for lease in worker.leases:  # one that takes back what it has lent may overbook
                books.release(lease.lent, ())
            assert (
                min([*books.free.values(), *(n for each in books.devices.values() for n in each.values())])
                >= 0
            )
        self.check_gangs()
        waiting = list(master.waiting)
        for share in master._shares.values():
            assert set(share.held) <= set(booked)
        everywhere = [*booked, *waiting, *master.held]
        assert len(everywhere) == len(master.actors) and set(everywhere) == set(master.actors.values())
        names = [actor.request.name for actor in booked + waiting if actor.request.name]
        assert len(names) == len(set(names))
        if oldest := min(waiting, key=lambda actor: actor.rank, default=None):
            rivals = [actor for actor in waiting if actor.demand == oldest.demand]
            assert rivals[0] is not oldest or all(
                not worker.is_open
                or worker.capacity.lacks(oldest.demand)
                or (oldest.share and master.waiting.gangs)
                or any(worker in kept for kept in master.waiting.kept.values())
                for worker in master.workers.values()
            )
        epochs = [
            (job_id, job.start.incarnation.epoch)
            for each in self.workers
            for job_id, job in each.jobs.items()
        ]
        assert len(epochs) == len(set(epochs))

    def check_gangs(self):
        master = self.master
        assert {actor.gang for actor in master.actors.values()} - {None} == set(master.gangs.values())
        assert {*master.waiting.gangs, *master.waiting.kept} <= set(master.gangs.values())
        for gang in master.gangs.values():
            running = [member for member in gang.living if member.worker]
            assert not (running and gang in master.waiting.gangs), "it holds a part while it waits"
            going_on = [
                each for each in running if not (each.is_final or each.is_retired or each.epoch <= gang.over)
            ]
            if going_on and not gang.is_reservation:
                assert len(gang.living) == gang.terms.size
                assert all(
                    each.epoch == going_on[0].epoch and (each.worker or each.is_missing)
                    for each in gang.living
                )
                self.seen["whole gang"] += len(going_on) > 1
                self.seen["restarted gang"] += len(going_on) > 1 and going_on[0].restarts > 0
        self.seen["in a slot"] += any(
            actor.worker and actor.request.slot_id for actor in master.actors.values()
        )

    def settle(self):
        """With all faults mended, every request is answered, and in the end nothing is left."""
        if not self.master:
            self.start_master()
        for node in self.workers + self.clients + [line.node for line in self.lines.values()]:
            node.cut, node.is_unfit = set(), False
        self.store.is_usable = True
        for line in self.lines.values():
            if line.node.line is not line:
                line.up.append(BROKEN)
        self.wait(10)
        running = [(job_id, job) for worker in self.workers for job_id, job in worker.jobs.items()]
        epochs = {job_id: job.start.incarnation.epoch for job_id, job in running}
        assert len(epochs) == len(running)
        assert epochs == {job_id: actor.epoch for job_id, actor in self.master.actors.items()}
        for client in self.clients:
            assert client.questions == 0
            for job_id, interest in client.interests.items():
                assert not interest.is_over and interest.incarnation.epoch == epochs[job_id]
                assert not any(isinstance(order, m.End) for order in interest.orders)
        if self.rng.random() < 0.2:
            self.cut_off_master()
        for client in self.clients:
            client.hang_up()
        self.clients = []
        self.wait(13 if self.master._absent else 1)
        assert all(actor.request.detached for actor in self.master.actors.values())
        self.apply(0, m.Shutdown())
        self.rest()
        assert not (self.master.actors or self.master._watchers or self.master._names or self.master.gangs)
        assert not any(worker.jobs or worker.remembered for worker in self.workers)
        self.sweep()
        self.store.check()

    def cut_off_master(self):
        """From everyone, in a cluster at rest. Each end of a connection gives up in its own time."""
        rng, nodes = self.rng, self.workers + self.clients
        self.wait(13 if self.master._absent else 0)
        before = {job_id: (actor.epoch, actor.restarts) for job_id, actor in self.master.actors.items()}
        cut, seconds = rng.choice([{UP}, {DOWN}, {UP, DOWN}]), rng.choice([5, 8, 10, 11, 13, 40])
        began, lines = self.now, [(node.line, rng.uniform(6, 11), rng.uniform(6, 11)) for node in nodes]
        healed = {node: began + seconds + rng.uniform(0, 4) for node in nodes}
        while self.now < began + seconds + 16:
            for node in nodes:  # TCP soon stalls without acknowledgements
                node.cut = set() if self.now >= healed[node] else cut if self.now < began + 2 else {UP, DOWN}
            for line, at_master, at_node in lines:
                if line.node.cut and self.now - began >= at_master and self.lines.pop(line.number, None):
                    self.apply(line.number, BROKEN)
                if line.node.line is line and line.node.cut and self.now - began >= at_node:
                    line.node.line = None
                    line.up = deque([BROKEN])
                elif line.node.line is line and not line.node.cut and line.number not in self.lines:
                    line.node.line = None
            self.pass_time(0.5)
            self.rest()
        assert before == {
            job_id: (actor.epoch, actor.restarts) for job_id, actor in self.master.actors.items()
        }
        assert all(actor.constructed for actor in self.master.actors.values())
        self.seen["taken back"] += len(before)

    def wait(self, turns):
        for _ in range(turns):
            self.now += 9.9
            for worker in self.workers:
                worker.send(m.Heartbeat())
            self.rest()
            self.apply(0, Tick())
        self.rest()


def simulate(seed, steps=100):
    """Run one history, and return how often each kind of message came up."""
    world = World(seed)
    try:
        for _ in range(steps):
            world.step()
        world.settle()
    except Exception as error:
        error.add_note(f"in the history with seed {seed}")
        raise
    finally:
        world.store.db.close()
    return world.seen
