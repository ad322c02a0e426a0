import itertools
from collections import Counter

import pytest
from msgspec.structs import replace
from scheduler_events import client_hello, create, worker_hello

from asyncluster._master.scheduler import Disconnected, Scheduler, Tick
from asyncluster._master.scheduler.capacity import Capacity
from asyncluster._wire import messages as m
from asyncluster._wire.causes import Code, because
from asyncluster._wire.frames import ProtocolError

CLIENT, WORKER = 1, 2


def sent(instructions, code):
    return [message for _, message in instructions if isinstance(message, code)]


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
    assert "held by 1 x A" in news[5].text and news[300].cause.code is Code.UNPLACED


def test_a_worker_is_lost_after_ten_silent_seconds(scheduler):
    scheduler.handle(CLIENT, create("a"), 0)
    scheduler.handle(CLIENT, m.Ping(), 9)
    assert scheduler.handle(0, Tick(), 10) == [(CLIENT, m.Ping())]
    (to_worker, goodbye), (to_client, ended) = scheduler.handle(0, Tick(), 10.1)
    assert (to_worker, goodbye.deliberate, to_client) == (WORKER, False, CLIENT)
    assert "no heartbeat for 10 s" in str(ended.cause)


def test_a_handle_may_arrive_before_its_actor_but_an_unknown_one_fails(scheduler):
    scheduler.handle(3, client_hello("other"), 0)
    assert scheduler.handle(3, m.Watch("late"), 0) == scheduler.handle(3, m.Watch("never"), 0) == []
    scheduler.handle(CLIENT, create("late"), 1)
    assert {peer for peer, _ in scheduler.handle(WORKER, m.Started("late", 1, ""), 1)} == {CLIENT, 3}
    scheduler.handle(WORKER, m.Heartbeat(), 6)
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


def crash(scheduler, job_id, now, code=Code.EXITED):
    scheduler.handle(WORKER, m.Started(job_id, 1, ""), now)
    scheduler.handle(WORKER, m.Constructed(job_id), now)
    return scheduler.handle(WORKER, m.Ended(job_id, because(code, "crashed")), now)


def test_quick_crashes_are_restarted_after_ever_longer_pauses(scheduler):
    scheduler.handle(CLIENT, create("a", restarts=-1), 0)
    tick, pauses = 0, []
    for _ in range(10):
        crashed, news = tick, crash(scheduler, "a", tick / 100)
        while not sent(news, m.Start):
            tick += 1
            scheduler.handle(WORKER, m.Heartbeat(), tick / 100)
            news = scheduler.handle(0, Tick(), tick / 100)
        pauses.append((tick - crashed) / 100)
    assert pauses == pytest.approx([0, 0.1, 0.2, 0.4, 0.8, 1.6, 3.2, 6.4, 10, 10], abs=0.011)
    scheduler.handle(WORKER, m.Started("a", 1, ""), 100)
    scheduler.handle(WORKER, m.Constructed("a"), 100)
    assert sent(scheduler.handle(WORKER, m.Ended("a", because(Code.EXITED, "crashed")), 101), m.Start)


def test_a_restart_goes_before_the_actors_that_are_waiting(scheduler):
    for request in create("running", restarts=1), create("waiting"):
        scheduler.handle(CLIENT, request, 0)
    assert [start.job_id for start in sent(crash(scheduler, "running", 0), m.Start)] == ["running"]


def test_moves_do_not_count_against_max_restarts(scheduler):
    scheduler.handle(CLIENT, create("a", restarts=1), 0)
    for code in Code.TERMINATED, Code.EXITED, Code.TERMINATED:
        assert sent(crash(scheduler, "a", 0, code), m.Start)
    (ended,) = sent(crash(scheduler, "a", 0), m.Ended)
    assert str(ended.cause) == "crashed, and has used up its max_restarts=1"


def test_an_actor_that_keeps_crashing_as_it_restarts_ends(scheduler):
    scheduler.handle(CLIENT, create("a", restarts=-1), 0)
    crash(scheduler, "a", 0)
    for now in range(0, 80, 10):
        scheduler.handle(WORKER, m.Heartbeat(), now)
        scheduler.handle(0, Tick(), now)
        news = scheduler.handle(WORKER, m.Ended("a", because(Code.EXITED, "ran out of memory")), now)
    assert str(sent(news, m.Ended)[0].cause) == "ran out of memory while restarting, 8 times in a row"


def test_a_watcher_that_has_missed_a_death_is_told_of_it(scheduler):
    scheduler.handle(CLIENT, create("a", restarts=1), 0)
    (start,) = sent(crash(scheduler, "a", 0), m.Start)
    scheduler.handle(3, client_hello("late"), 0)
    (news,) = sent(scheduler.handle(3, m.Watch("a", start.incarnation.epoch - 1), 0), m.Restarting)
    assert news.incarnation.epoch == start.incarnation.epoch - 1


def test_placing_does_not_look_at_every_worker(monkeypatch):
    scheduler, looks = Scheduler("3.x"), []
    scheduler.handle(CLIENT, client_hello(), 0)
    for peer in range(2, 502):
        scheduler.handle(peer, worker_hello(4), 0)
    scheduler.handle(CLIENT, create("first"), 0)
    lacks = Capacity.lacks
    monkeypatch.setattr(Capacity, "lacks", lambda *args: looks.append(1) or lacks(*args))
    hosts = [scheduler.handle(CLIENT, create(str(n)), 0)[0][0] for n in range(999)]
    assert set(Counter([2, *hosts]).values()) == {2} and len(looks) < 3000


@pytest.mark.parametrize("order", list(itertools.permutations(["lost", "ended", "replaced"])))
def test_a_worker_that_joins_while_a_gang_restarts_is_kept_for_it(scheduler, order):
    scheduler.handle(3, worker_hello(1), 0)
    request = create("a" * 32, restarts=1)
    terms = m.GangRef(request.ref.job_id, 0, 2, "pack", None)
    scheduler.handle(CLIENT, replace(request, ref=replace(request.ref, gang=terms)), 0)
    members = {actor.worker.peer: job_id for job_id, actor in scheduler.actors.items()}
    for peer, job_id in members.items():
        scheduler.handle(peer, m.Started(job_id, 1, ""), 0)
        scheduler.handle(peer, m.Constructed(job_id), 0)
    scheduler.handle(CLIENT, create("other"), 0)
    scheduler.handle(3, m.Leave(), 0)
    scheduler.handle(3, m.Moving(members[3]), 0)
    events = {
        "lost": (3, Disconnected("it has left")),
        "ended": (WORKER, m.Ended(members[WORKER], because(Code.GANG_MOVED))),
        "replaced": (4, worker_hello(1)),
    }
    starts = [start for name in order for start in sent(scheduler.handle(*events[name], 0), m.Start)]
    assert {start.job_id for start in starts} == set(members.values())
