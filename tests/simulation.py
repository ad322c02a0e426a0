"""A cluster in one function: the real scheduler among model workers, clients, a network and a store.

Connections deliver in order, after any delay. Masters, workers, clients and jobs die. Hosts are cut off, in
one direction or both, the store fills up, and workers become unable to start actors. `check` runs after
every event, and `settle` lets a history come to rest.
"""

import dataclasses
import itertools
import random
from collections import Counter, deque

from documented import is_listed
from msgspec.structs import replace
from scheduler_events import client_hello, create, worker_hello
from simulated_store import Store

from asyncluster._master.scheduler import Disconnected, Scheduler, Tick
from asyncluster._master.scheduler.capacity import UNIT, make_demand
from asyncluster._wire import messages as m
from asyncluster._wire.causes import Code, Kind, because

HANG_UP = Disconnected("the connection was closed")
BROKEN = Disconnected("the connection failed", was_broken=True)
UP, DOWN = "to the master", "from it"


class Line:
    def __init__(self, number, node):
        self.number, self.node = number, node
        self.up, self.down = deque(), deque()


class Node:
    def __init__(self, world):
        self.world, self.line, self.master_id, self.cut = world, None, "", set()

    def send(self, message):
        if self.line:
            self.line.up.append(message)

    def hang_up(self, how=HANG_UP):
        self.send(how)
        self.line = None


@dataclasses.dataclass
class Job:
    start: m.Start
    started: m.Started | None = None
    constructed: bool = False
    ending: m.Ended | None = None
    continues: int = 0

    def holding(self, ended=None):
        return m.Holding(self.start, self.started, self.constructed, ended)


class Worker(Node):
    def __init__(self, world):
        super().__init__(world)
        rng = world.rng
        hello = worker_hello(rng.randint(1, 3), ("0", "1")[: rng.randint(0, 2)], x=rng.randint(0, 1))
        self.hello = replace(hello, pid=next(world.numbers))
        self.worker_id, self.jobs, self.remembered, self.leaving = "", {}, {}, False
        self.is_unfit = False

    def introduce(self):
        holdings = [*self.remembered.values(), *(job.holding() for job in self.jobs.values())]
        known = {"previous_master": self.master_id, "previous_id": self.worker_id, "leaving": self.leaving}
        for message in replace(self.hello, holdings=len(holdings), **known), *holdings:
            self.send(message)

    def receive(self, message):
        match message:
            case m.Welcome():
                self.worker_id = message.peer_id
                self.remembered = {
                    k: h for k, h in self.remembered.items() if h.start.request.ref.max_restarts
                }
            case m.Start():
                assert message.job_id not in self.jobs
                self.remembered.pop(message.job_id, None)
                self.jobs[message.job_id] = Job(message)
                self.check_room()
                if self.leaving:
                    self.finish(m.Ended(message.job_id, because(Code.TERMINATED)))
            case m.End(job_id, cause) if job := self.jobs.get(job_id):
                job.ending = job.ending or m.Ended(job_id, cause)
            case m.Forget(job_id):
                self.remembered.pop(job_id, None)

    def check_room(self):
        """What really runs here fits, whatever any master believes."""
        used, shares = Counter(), Counter()
        for job in self.jobs.values():
            request = job.start.request
            used.update(dict(make_demand(request.spec.n_cpu, request.n_gpu, request.resources)))
            shares.update(dict.fromkeys(job.start.gpus, min(request.n_gpu, 1)))
        total = dict(make_demand(self.hello.cpus, len(self.hello.gpus), self.hello.resources))
        assert all(amount <= total[name] for name, amount in used.items())
        assert max(shares.values(), default=0) <= 1

    def advance(self, job):
        job_id = job.start.job_id
        if job.ending:
            self.finish(job.ending)
        elif not job.started and self.is_unfit:
            self.finish(m.Ended(job_id, because(Code.WORKER_UNFIT, self.worker_id, "")))
        elif not job.started:
            job.started = m.Started(job_id, 1, "")
            self.send(job.started)
        elif not job.constructed and self.has_store():
            if self.world.store.claim(job.start):
                job.constructed, request = True, job.start.request
                if request.spec.restore and not job.start.incarnation.has_checkpoint:
                    job.continues = self.world.store.find_run(request.name)
                self.send(m.Constructed(job_id))
            else:
                self.finish(m.Ended(job_id, because(Code.CONSTRUCTOR_FAILED, "")))

    def has_store(self):
        """It is with the master."""
        return self.world.master and self.line and not self.cut and self.world.store.is_usable

    def save(self, job):
        if job.constructed and self.has_store() and self.world.store.commit(job.start, job.continues):
            job.start = replace(job.start, incarnation=replace(job.start.incarnation, has_checkpoint=True))
            job.continues = 0
            self.send(m.Saved(job.start.job_id))

    def finish(self, ended):
        job = self.jobs.pop(ended.job_id)
        self.send(ended)
        if not self.line or job.start.request.ref.max_restarts:
            self.remembered[ended.job_id] = job.holding(ended)

    def drain(self):
        self.leaving = True
        self.send(m.Leave())
        for job_id, job in self.jobs.items():
            job.ending = job.ending or m.Ended(job_id, because(Code.TERMINATED))


@dataclasses.dataclass
class Interest:
    request: m.Create | None
    incarnation: m.Incarnation | None = None
    is_over: bool = True
    orders: tuple = ()

    @property
    def lowest_epoch(self):
        return self.incarnation.epoch + self.is_over if self.incarnation else 0

    @property
    def sought_name(self):
        return (
            self.request.name
            if self.request and self.request.get_if_exists and not self.incarnation
            else None
        )


class Client(Node):
    def __init__(self, world):
        super().__init__(world)
        self.hello, self.interests, self.questions = client_hello(str(next(world.numbers))), {}, 0

    def introduce(self):
        self.send(replace(self.hello, previous_master=self.master_id))
        for job_id, each in self.interests.items():
            if each.request:
                self.send(m.Claim(each.request, each.incarnation, each.is_over))
            for message in m.Watch(job_id, each.lowest_epoch, each.sought_name), *each.orders:
                self.send(message)
        for _ in range(self.questions):
            self.send(m.ActorQuery(None, "a"))

    def receive(self, message):
        if isinstance(message, m.ActorReport):
            self.questions -= 1
            assert self.questions >= 0
        elif isinstance(message, m.Ping):
            self.send(message)
        elif isinstance(message, m.AboutJob):
            interest = self.interests[message.job_id]  # nothing comes after the end
            if isinstance(message, m.Ended | m.Redirect):
                assert isinstance(message, m.Redirect) or is_listed(message.cause), message.cause
                del self.interests[message.job_id]
            elif message.incarnation.epoch >= interest.lowest_epoch:
                interest.incarnation, interest.is_over = (
                    message.incarnation,
                    isinstance(message, m.Restarting),
                )
                for order in () if interest.is_over else interest.orders:
                    self.send(order)

    def act(self):
        rng, world = self.world.rng, self.world
        roll = rng.random()
        if roll < 0.5 or not world.job_ids:
            world.job_ids.append(job_id := str(next(world.numbers)))
            amounts = rng.choice([0, 0.5, 1, 1, 2]), rng.choice([0, 0, 0, 0.5, 1])
            name, restarts = rng.choice([None, None, None, "a", "b"]), rng.choice([0, 1, -1, -1])
            request = create(job_id, *amounts, name, rng.random() < 0.25, 20, restarts, x=rng.random() < 0.1)
            if name:
                spec = replace(request.spec, restore=rng.random() < 0.5)
                request = replace(request, spec=spec, get_if_exists=rng.random() < 0.3)
            self.interests[job_id], world.creators[job_id] = Interest(request), self
            self.send(request)
        elif roll < 0.7:
            if (job_id := rng.choice(world.job_ids)) not in self.interests:
                self.interests[job_id] = Interest(None)
                self.send(m.Watch(job_id))
        elif roll < 0.8:
            self.questions += 1
            self.send(m.ActorQuery(None, "a"))
        elif self.interests:
            job_id = rng.choice([*self.interests])
            order = rng.choice(
                [m.End(job_id, because(Code.KILLED), False), m.Withdraw(job_id), m.Retire(job_id)]
            )
            self.interests[job_id].orders += (order,)
            world.ordered.add(job_id)
            self.send(order)


class World:
    def __init__(self, seed):
        self.rng, self.numbers, self.now = random.Random(seed), itertools.count(1), 0.0
        self.lines, self.job_ids, self.store, self.seen = {}, [], Store(), Counter()
        self.creators, self.ordered = {}, set()  # by job id; and the ids of those that were told to end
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
            lasting = Code.STARTS_FAILED, Code.RESTART_UNPLACED, Code.NAME_TAKEN, Code.CONSTRUCTOR_FAILED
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
            job_id = self.store.discarded.pop().job_id
            assert job_id in self.ordered or self.creators[job_id] not in self.clients or self.master.stopping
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
            free, shares = dict(worker.capacity.total), dict.fromkeys(worker.hello.gpus, UNIT)
            for actor in worker.actors.values():
                assert actor.worker is worker
                booked.append(actor)
                for name, amount in actor.demand:
                    free[name] -= amount
                for gpu in actor.gpus:
                    shares[gpu] -= min(actor.request.n_gpu, 1) * UNIT
            assert free == worker.capacity.free and shares == worker.capacity.free_by_gpu
            assert min([*free.values(), *shares.values()]) >= 0
        waiting = list(master.waiting)
        everywhere = [*booked, *waiting, *master.held]
        assert len(everywhere) == len(master.actors) and set(everywhere) == set(master.actors.values())
        names = [actor.request.name for actor in booked + waiting if actor.request.name]
        assert len(names) == len(set(names))
        if oldest := min(waiting, key=lambda actor: actor.rank, default=None):
            rivals = [actor for actor in waiting if actor.demand == oldest.demand]
            assert rivals[0] is not oldest or all(
                not worker.is_open or worker.capacity.lacks(oldest.demand)
                for worker in master.workers.values()
            )
        epochs = [
            (job_id, job.start.incarnation.epoch)
            for each in self.workers
            for job_id, job in each.jobs.items()
        ]
        assert len(epochs) == len(set(epochs))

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
        self.wait(7)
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
        assert not (self.master.actors or self.master._watchers or self.master._names)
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
