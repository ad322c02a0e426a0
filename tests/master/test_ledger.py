"""The ledger under seeded histories. Each connection keeps its order, and nothing else does."""

import itertools
import random
from collections import deque
from types import SimpleNamespace

import pytest

from asyncluster._master import ledger
from asyncluster._wire import keeping as k


class Node:
    """One end of a connection to the master."""

    def __init__(self, world, name):
        self.world, self.name = world, name
        self.peer, self.up, self.down = None, deque(), deque()

    def send(self, message):
        if self.peer:
            self.up.append(message)


class Worker(Node):
    def __init__(self, world, name, host=None):
        super().__init__(world, name)
        self.shelf, self.leaving, self.worker_id = {}, False, name
        self.hello = SimpleNamespace(host=host or name, port=1, is_beside_master=False)

    def join(self):
        self.peer = next(self.world.numbers)
        self.world.workers[self.peer] = self
        attached = tuple(each.name for each in self.world.processes if each.keeper is self)
        self.send(k.Inventory(tuple(self.shelf.values()), attached))

    def hear(self, message):
        if isinstance(message, k.Free):
            for value_id in message.value_ids:
                self.shelf.pop(value_id, None)
        elif isinstance(message, k.CatchUp):
            receiver = next((each for each in self.world.processes if each.name == message.job_id), None)
            if receiver:
                receiver.read_all()
                receiver.report(lambda: self.send(message))


class Process(Node):
    """``refs`` are the user's. It also holds what it is making, and has sent without an answer."""

    def __init__(self, world, name):
        super().__init__(world, name)
        self.keeper = world.rng.choice(world.all_workers)
        self.refs, self.making, self.sent, self.inbox = set(), {}, [], deque()
        self.told, self.number, self.callbacks, self.receivers = set(), 0, deque(), set()

    @property
    def held(self):
        return self.refs.union(self.making, *self.making.values(), (value_id for value_id, _ in self.sent))

    def join(self):
        self.peer = next(self.world.numbers)
        self.world.clients[self.peer] = SimpleNamespace(info=SimpleNamespace(client_id=self.name))
        callbacks, self.callbacks, self.told = list(self.callbacks), deque(), set()
        for job_id in self.receivers:
            self.send(k.Passing(job_id))
        self.report(lambda: [callback() for callback in callbacks])

    def report(self, callback=lambda: None):
        self.callbacks.append(callback)
        held, self.number = self.held, self.number + 1
        tags = (
            k.Tag(each, None, self.name if each in self.making else "") for each in sorted(held - self.told)
        )
        self.send(k.Holds(self.number, tuple(tags), tuple(sorted(self.told - held)), True))
        self.told = held

    def hear(self, message):
        if isinstance(message, k.Noted):
            self.callbacks.popleft()()
        elif isinstance(message, k.Made):
            self.making.pop(message.value_id, None)

    def put(self, inner, base=b""):
        value_id = b"%d" % next(self.world.numbers)
        self.refs.add(value_id)
        self.making[value_id] = (*inner, base) if base else inner
        self.world.inner[value_id], self.world.bases[value_id] = inner, base
        self.keeper.shelf[value_id] = copy = k.Copy(value_id, inner, False, base)
        self.keeper.send(k.Kept(copy, self.name))
        self.report()

    def pass_on(self, value_id, receiver):
        self.receivers.add(receiver.name)
        self.send(k.Passing(receiver.name))
        self.sent.append((value_id, receiver))
        receiver.inbox.append((value_id, self))

    def read_all(self):
        while self.inbox:
            value_id, sender = self.inbox.popleft()
            self.refs.add(value_id)
            self.report(lambda value_id=value_id, sender=sender: sender.sent.remove((value_id, self)))


class World:
    """It stands in for the scheduler too."""

    def __init__(self, seed, workers=2):
        self.rng, self.numbers, self.now = random.Random(seed), itertools.count(1), 0.0
        self.inner, self.bases, self.left, self.processes = {}, {}, set(), []
        self.all_workers = [Worker(self, f"w{n}") for n in range(workers)]
        self.processes = [Process(self, f"p{n}") for n in range(3)]
        self.new_master()

    def new_master(self):
        self.workers, self.clients, self.ledger = {}, {}, ledger.Ledger(self)
        for node in self.nodes:
            node.peer, node.up, node.down = None, deque(), deque()

    @property
    def nodes(self):
        return [*self.all_workers, *self.processes]

    @property
    def is_recovering(self):
        """Clients may take any time to come back."""
        return any(
            not worker.peer or any(type(each) is k.Inventory for each in worker.up)
            for worker in self.all_workers
        )

    @property
    def actors(self):
        return {p.name: SimpleNamespace(epoch=1, worker=p.keeper, started=True) for p in self.processes}

    def peer_of(self, client_id):
        return next((each.peer for each in self.processes if each.name == client_id), None)

    def has_left(self, client_id):
        return client_id in self.left

    def handle(self, peer, message):
        nodes = {node.peer: node for node in self.nodes}
        outgoing = self.ledger.handle(peer, message, self.now)
        for target, answer in outgoing:
            if target in nodes:
                nodes[target].down.append(answer)
        return outgoing

    def move(self, node, direction):
        if node.peer is None:
            node.join()
        elif direction and node.up:
            self.handle(node.peer, node.up.popleft())
        elif node.down:
            node.hear(node.down.popleft())

    def kill(self, process):
        """Its word reaches the master first, since that is the same connection's."""
        while process.up:
            self.move(process, True)
        self.clients.pop(process.peer, None)
        for sender in self.processes:  # they find that it has hung up
            sender.sent = [each for each in sender.sent if each[1] is not process]
        self.left.add(process.name)
        self.processes.remove(process)
        self.processes.append(Process(self, f"later {next(self.numbers)}"))

    def step(self):
        rng = self.rng
        process, other = rng.sample(self.processes, 2)
        ref, draw = rng.choice(sorted(process.refs) or [None]), rng.random()
        if draw < 0.6:
            self.move(rng.choice(self.nodes), rng.random() < 0.5)
        elif draw < 0.67 and process.peer:
            process.put(
                (ref,) if ref and rng.random() < 0.5 else (), rng.choice([b"", *sorted(process.refs)])
            )
        elif draw < 0.74 and ref:
            process.pass_on(ref, other)
        elif draw < 0.84 and ref:
            process.refs.remove(ref)
            process.report()
        elif draw < 0.87 and ref:
            process.refs.update(self.inner[ref])
            process.report()
        elif draw < 0.9:
            process.read_all()
        elif draw < 0.91 and self.may_die(process):
            self.kill(process)
        elif draw < 0.913 and not any(
            sender.name in self.left for p in self.processes for _, sender in p.inbox
        ):
            if all(process.peer and not process.callbacks for process in self.processes):
                self.new_master()
        else:
            self.tick(0.1)

    def may_die(self, process):
        """The word of a maker's worker has `GRACE_SECONDS` to arrive."""
        return process.peer and not any(process.making.values())

    def tick(self, seconds):
        self.now += seconds
        self.handle(0, None)

    def reachable(self):
        found = set().union(*(p.refs | {value_id for value_id, _ in p.inbox} for p in self.processes))
        while more := {inner for value_id in found for inner in self.inner[value_id]} - found:
            found |= more
        return found

    def wanted(self):
        """A base is no holder of its own base, but it is one of the refs inside it."""
        held = self.reachable()
        while True:
            kept = held | {self.bases[value_id] for value_id in held} - {b""}
            if not (more := {inner for value_id in kept for inner in self.inner[value_id]} - held):
                return kept
            held |= more

    def stored(self):
        return set().union(*(worker.shelf for worker in self.all_workers))

    def settle(self):
        for _ in range(6):
            for process in self.processes:
                process.read_all()
                process.report()
            while any(node.up or node.down or not node.peer for node in self.nodes):
                self.move(self.rng.choice(self.nodes), self.rng.random() < 0.5)
            self.tick(ledger.GRACE_SECONDS)


@pytest.mark.parametrize("seed", range(60))
def test_nothing_is_freed_early_and_nothing_is_left(seed):
    world = World(seed)
    for _ in range(1500):
        world.step()
        assert world.reachable() <= world.stored()
    world.settle()
    assert world.reachable() <= world.stored() == set(world.ledger.values) <= world.wanted()
    for process in world.processes:
        process.refs.clear()
    world.settle()
    assert not world.stored() and not world.ledger.values and not world.ledger._awaited


def test_a_copy_serves_two_others_at_most_and_a_machine_pulls_once():
    world = World(0, workers=9)
    world.all_workers.append(neighbour := Worker(world, "neighbour", host="w8"))
    world.settle()
    process = world.processes[0]
    first, *readers = [process.keeper, *(each for each in world.all_workers if each is not process.keeper)]
    process.put(())
    world.settle()
    (tag,), sources = [k.Tag(each) for each in process.refs], {}
    while waiting := [reader for reader in readers if reader not in sources]:
        answers = {reader: world.handle(reader.peer, k.SourceQuery(tag, ()))[0][1] for reader in waiting}
        for reader, answer in answers.items():
            if answer.place:
                sources[reader] = answer.place.worker_id
                world.handle(reader.peer, k.Kept(first.shelf[tag.value_id], ""))
    assert sources.pop(neighbour) == "w8"
    assert max(map(list(sources.values()).count, sources.values())) == 2


def test_a_run_of_updates_keeps_only_the_last_and_its_base():
    world = World(0)
    world.settle()
    process, made = world.processes[0], [b""]
    for _ in range(4):
        process.put((), made[-1])
        process.refs.discard(made[-1])
        made += process.refs
        world.settle()
        assert world.stored() == set(made[1:][-2:])
    process.refs.clear()
    world.settle()
    assert not world.stored() and not world.ledger.values


def test_a_pinned_value_outlives_its_holders_for_a_while():
    world = World(0)
    world.settle()
    process = world.processes[0]
    process.put(())
    process.send(k.Pin(process.refs.pop()))
    world.settle()
    assert world.stored()
    world.tick(k.PINNED_SECONDS)
    world.settle()
    assert not world.stored() and not world.ledger.values


def test_a_lost_value_is_said_to_be_so_with_its_place():
    world = World(0)
    world.settle()
    process = world.processes[0]
    process.put(())
    world.settle()
    (other,) = set(world.all_workers) - {process.keeper}
    del world.workers[process.keeper.peer]
    question = k.SourceQuery(k.Tag(*process.refs), ())
    assert world.handle(other.peer, question)[0][1] == k.Source(None)  # it may come back
    world.tick(ledger.RETURN_SECONDS)
    assert process.keeper.name in world.handle(other.peer, question)[0][1].loss


def test_a_new_master_spares_a_pulled_copy_until_its_holders_have_reported():
    cluster = SimpleNamespace(
        workers={1: SimpleNamespace(peer=1, worker_id="puller")}, clients={}, actors={}, is_recovering=True
    )
    new = ledger.Ledger(cluster)
    assert new.handle(1, k.Kept(k.Copy(b"value", (), False), ""), 100.0) == []
    cluster.is_recovering = False
    assert new.handle(0, None, 101.0) == [(1, k.Free((b"value",)))]
