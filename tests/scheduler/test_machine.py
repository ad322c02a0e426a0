import random
from collections import Counter

import pytest

from asyncluster import ClientInfo
from asyncluster._scheduler import Disconnected, Scheduler, Tick
from asyncluster._scheduler.capacity import UNIT
from asyncluster._wire import messages as m
from asyncluster._wire.frames import ProtocolError

CLIENT, WORKER = 1, 2


def worker_hello(cpus, gpus=(), python="3.x", **resources):
    return m.WorkerHello(python, "host", 1, "10.0.0.1", 1, cpus, True, gpus, resources)


def client_hello(name="c", python="3.x"):
    return m.ClientHello(python, ClientInfo(client_id=name, hostname="host", pid=1, script=""), None)


def create(job_id, n_cpu=1, n_gpu=0, name=None, detached=False, timeout=300, **resources):
    spec = m.JobSpec(n_cpu, None, 1, {}, m.LocalCode("", (), ""), None)
    return m.Create(
        m.ActorRef(job_id, "A", (), "async", 1, 1), spec, n_gpu, resources, name, detached, timeout
    )


def sent(instructions, kind):
    return [message for _, message in instructions if isinstance(message, kind)]


@pytest.fixture
def scheduler():
    scheduler = Scheduler("3.x")
    scheduler.handle(CLIENT, client_hello(), 0)
    scheduler.handle(WORKER, worker_hello(1), 0)
    return scheduler


def test_three_thirds_fit_into_one_cpu(scheduler):
    starts = [len(sent(scheduler.handle(CLIENT, create(str(n), 1 / 3), 0), m.Start)) for n in range(4)]
    assert starts == [1, 1, 1, 0]


def test_a_waiting_actor_is_explained_after_five_seconds_and_fails_after_its_timeout(scheduler):
    scheduler.handle(CLIENT, create("holder"), 0)
    scheduler.handle(CLIENT, create("waiter"), 0)
    news = {}
    for now in range(1, 301):
        scheduler.handle(WORKER, m.Heartbeat(), now)
        for _, message in scheduler.handle(0, Tick(), now):
            news[now] = message
    assert list(news) == [5, 65, 125, 185, 245, 300]
    assert "held by 1 x A" in news[5].text and news[300].kind == "unplaced"


def test_a_worker_is_lost_after_ten_silent_seconds(scheduler):
    scheduler.handle(CLIENT, create("a"), 0)
    assert scheduler.handle(0, Tick(), 10) == []
    (to_worker, goodbye), (to_client, ended) = scheduler.handle(0, Tick(), 10.1)
    assert (to_worker, goodbye.deliberate, to_client) == (WORKER, False, CLIENT)
    assert "no heartbeat for 10 s" in ended.cause


def test_a_handle_may_arrive_before_its_actor_but_an_unknown_one_fails(scheduler):
    scheduler.handle(3, client_hello("other"), 0)
    assert scheduler.handle(3, m.Watch("late"), 0) == scheduler.handle(3, m.Watch("never"), 0) == []
    scheduler.handle(CLIENT, create("late"), 1)
    assert {peer for peer, _ in scheduler.handle(WORKER, m.Started("late", 1, ""), 1)} == {CLIENT, 3}
    assert [ended.job_id for ended in sent(scheduler.handle(0, Tick(), 6), m.Ended)] == ["never"]


@pytest.mark.parametrize("hello", [worker_hello(1, python="3.y"), client_hello(python="3.y")])
def test_another_minor_version_is_refused_naming_both(scheduler, hello):
    ((_, goodbye),) = scheduler.handle(3, hello, 0)
    assert "Python 3.x and this process runs Python 3.y" in goodbye.reason


@pytest.mark.parametrize(
    ("peer", "message"),
    [(9, create("b")), (WORKER, create("b")), (CLIENT, m.Heartbeat()), (CLIENT, create("a"))],
)
def test_a_message_out_of_place_changes_nothing(scheduler, peer, message):
    scheduler.handle(CLIENT, create("a"), 0)
    before = scheduler.status()
    with pytest.raises(ProtocolError):
        scheduler.handle(peer, message, 0)
    assert scheduler.status() == before


def check_invariants(scheduler):
    booked = [actor for worker in scheduler.workers.values() for actor in worker.actors.values()]
    assert Counter([*booked, *scheduler.waiting]) == Counter(scheduler.actors.values())
    for worker in scheduler.workers.values():
        used, shares = Counter(), Counter()
        for actor in worker.actors.values():
            used.update(dict(actor.demand))
            shares.update(dict.fromkeys(actor.gpus, min(actor.request.n_gpu, 1) * UNIT))
        assert worker.capacity.free == {
            name: total - used[name] for name, total in worker.capacity.total.items()
        }
        assert min(worker.capacity.free.values()) >= 0 and max(shares.values(), default=0) <= UNIT
    names = [actor.request.name for actor in scheduler.actors.values() if actor.request.name]
    assert len(names) == len(set(names))
    if oldest := min(scheduler.waiting, key=lambda actor: actor.serial, default=None):
        assert all(worker.capacity.lacks(oldest.demand) for worker in scheduler.workers.values())


@pytest.mark.parametrize("seed", range(30))
def test_random_histories_keep_the_invariants_and_every_creator_hears_one_end(seed):
    rng, scheduler, now = random.Random(seed), Scheduler("3.x"), 0
    creators, heard = {}, Counter()

    def apply(peer, event):
        heard.update(
            (to, news.job_id) for to, news in scheduler.handle(peer, event, now) if isinstance(news, m.Ended)
        )
        check_invariants(scheduler)

    for step in range(1, 400):
        now += rng.random() / 5
        client = rng.choice([*scheduler.clients] or [None])
        worker = rng.choice([*scheduler.workers.values()] or [None])
        known = rng.choice([*creators] or ["none"])
        roll = rng.random()
        if roll < 0.03 or not client:
            apply(step, client_hello(str(step)))
        elif roll < 0.08 or not worker:
            apply(step, worker_hello(rng.randint(1, 4), ("0", "1")[: rng.randint(0, 2)], x=rng.randint(0, 1)))
        elif roll < 0.4:
            creators[str(step)] = client
            amounts = (
                rng.choice([0, 0.5, 1, 3]),
                rng.choice([0, 0, 0.5, 1, 2]),
                rng.choice([None, None, "a", "b"]),
            )
            apply(client, create(str(step), *amounts, rng.random() < 0.2, 20, x=rng.choice([0, 0, 1])))
        elif roll < 0.7 and worker.actors:
            job_id = rng.choice([*worker.actors])
            apply(worker.peer, rng.choice([m.Started(job_id, 1, ""), m.Ended(job_id, "")]))
        elif roll < 0.85:
            apply(client, rng.choice([m.Constructed(known), m.Withdraw(known), m.End(known, "", True)]))
        elif roll < 0.88:
            apply(
                *rng.choice(
                    [(client, Disconnected("")), (worker.peer, Disconnected("")), (client, m.Leave())]
                )
            )
        else:
            apply(0, Tick())
    apply(0, m.Shutdown())
    for peer in list(scheduler.workers):
        apply(peer, Disconnected(""))
    assert not scheduler.actors and not scheduler._watchers and set(heard.values()) == {1}
    assert all(heard[client, job_id] for job_id, client in creators.items() if client in scheduler.clients)
