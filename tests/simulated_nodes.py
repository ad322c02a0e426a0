"""The simulation's workers and clients, and their connections to the master."""

import dataclasses
from collections import Counter, deque

from documented import is_listed
from msgspec.structs import replace
from scheduler_events import client_hello, create, worker_hello

from asyncluster._master.scheduler import Disconnected
from asyncluster._master.scheduler.capacity import make_demand
from asyncluster._wire import messages as m
from asyncluster._wire.causes import Code, because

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
                elif message.request.slot_id and message.request.slot_id not in self.jobs:
                    self.finish(m.Ended(message.job_id, because(Code.RELEASED)))
            case m.End(job_id, cause) if job := self.jobs.get(job_id):
                job.ending = job.ending or m.Ended(job_id, cause)
            case m.Moving(job_id) if job := self.jobs.get(job_id):
                job.ending = job.ending or m.Ended(job_id, because(Code.GANG_MOVED))
            case m.Forget(job_id):
                self.remembered.pop(job_id, None)

    def check_room(self):
        """What really runs here fits, whatever any master believes."""
        for slot_id, slot in [(None, None), *self.jobs.items()]:
            used, shares = Counter(), Counter()
            for job in self.tenants(slot_id):
                request = job.start.request
                n_cpu = 0 if request.ref.job_id in self.world.lenders else request.spec.n_cpu
                used.update(dict(make_demand(n_cpu, request.n_gpu, request.resources)))
                shares.update(dict.fromkeys(job.start.gpus, min(request.n_gpu, 1)))
            amounts, gpus = (self.hello.cpus, len(self.hello.gpus), self.hello.resources), self.hello.gpus
            if slot:
                request, gpus = slot.start.request, slot.start.gpus
                amounts = request.spec.n_cpu, request.n_gpu, request.resources
            assert all(amount <= dict(make_demand(*amounts))[name] for name, amount in used.items())
            assert max(shares.values(), default=0) <= 1 and shares.keys() <= set(gpus)

    def tenants(self, slot_id):
        return [job for job in self.jobs.values() if job.start.request.slot_id == slot_id]

    def advance(self, job):
        job_id = job.start.job_id
        if job_id not in self.jobs:
            return
        if job.ending:
            self.finish(job.ending)
        elif job.start.request.ref.kind == "slot":
            if not job.started:
                job.started, job.constructed = m.Started(job_id, 0, ""), True
                self.send(job.started)
                self.send(m.Constructed(job_id))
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
        may_save = job.constructed and job.start.request.ref.kind != "slot" and self.has_store()
        if may_save and self.world.store.commit(job.start, job.continues):
            job.start = replace(job.start, incarnation=replace(job.start.incarnation, has_checkpoint=True))
            job.continues = 0
            self.send(m.Saved(job.start.job_id))

    def finish(self, ended):
        for tenant in self.tenants(ended.job_id):
            self.finish(tenant.ending or m.Ended(tenant.start.job_id, because(Code.RELEASED)))
        job = self.jobs.pop(ended.job_id)
        self.send(ended)
        if not self.line or job.start.request.ref.max_restarts:
            self.remembered[ended.job_id] = job.holding(ended)

    def drain(self):
        self.leaving = True
        self.send(m.Leave())
        for job_id, job in self.jobs.items():
            if job.start.request.ref.max_restarts:
                self.send(m.Moving(job_id))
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
            if each.request and each.request.is_sent:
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
        elif isinstance(message, m.Reclaim):
            for job_id in [each for each in message.job_ids if each in self.interests][: message.count]:
                self.order(m.Retire(job_id))
                self.order(m.End(job_id, because(Code.KILLED), False))
        elif isinstance(message, m.AboutJob) and not isinstance(message, m.Moving):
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
            request = replace(request, lacks_arguments=rng.random() < 0.1)
            if name:
                spec = replace(request.spec, restore=rng.random() < 0.5)
                request = replace(request, spec=spec, get_if_exists=rng.random() < 0.3)
            elif rng.random() < 0.3:
                root, depth = rng.choice(world.clients).hello.client.client_id, rng.randint(0, 2)
                terms = m.LeaseTerms(
                    f"{self.hello.client.client_id} {root} {depth} {amounts}", root, depth, False
                )
                request = create(job_id, *amounts, None, False, 20, 0)
                world.leases.append(job_id)
                request = replace(request, spec=replace(request.spec, lease=terms))
            if rng.random() < 0.25:
                sites = [(m.SLOT, each) for each in world.slots[-4:]] + [
                    (m.BESIDE, rng.choice(world.job_ids[:-1] or "0"))
                ]
                request = replace(
                    request, on=rng.choice([*sites, (m.WORKER, rng.choice(world.workers).worker_id)])
                )
            for each in (
                self.with_others(request) if rng.random() < 0.3 and not request.spec.lease else [request]
            ):
                self.create(each)
        elif roll < 0.6 and world.leases:
            world.lenders.add(job_id := rng.choice(world.leases[-3:]))
            self.send(m.Lend(job_id, rng.random() < 0.7))
        elif roll < 0.7:
            if (job_id := rng.choice(world.job_ids)) not in self.interests:
                self.interests[job_id] = Interest(None)
                self.send(m.Watch(job_id))
        elif roll < 0.8:
            self.questions += 1
            self.send(m.ActorQuery(None, "a"))
        elif self.interests:
            job_id = rng.choice([*self.interests])
            self.order(
                rng.choice([m.End(job_id, because(Code.KILLED), False), m.Withdraw(job_id), m.Retire(job_id)])
            )

    def with_others(self, request):
        """Make a gang of it, or a reservation."""
        rng, ref = self.world.rng, request.ref
        placement = rng.choice(["pack", "spread", "one_machine", "one_per_machine"])
        terms = m.GangRef(ref.job_id, 0, rng.randint(1, 3), placement, ref.name)
        request = replace(request, ref=replace(ref, gang=terms), get_if_exists=False)
        if is_reservation := rng.random() < 0.4:
            request = create(ref.job_id, request.spec.n_cpu, request.n_gpu, None, False, 20, 0)
            request = replace(request, ref=replace(request.ref, kind="slot", gang=replace(terms, name=None)))
        members = [replace(request, ref=request.ref.member(rank)) for rank in range(terms.size)]
        self.world.job_ids += [each.ref.job_id for each in members[1:]]
        self.world.slots += [each.ref.job_id for each in members if is_reservation]
        return members

    def create(self, request):
        job_id = request.ref.job_id
        self.interests[job_id], self.world.creators[job_id] = Interest(request), self
        self.send(request if request.is_sent else m.Watch(job_id))
        if request.lacks_arguments:
            self.interests[job_id].orders += (m.ArgumentsDone(job_id),)
            self.send(m.ArgumentsDone(job_id))

    def order(self, order):
        self.interests[order.job_id].orders += (order,)
        self.world.ordered.add(order.job_id)
        self.send(order)
