"""What the master remembers for monitors: lives, endings and totals, and how it searches them."""

import itertools
import json

import msgpack
import pytest
from msgspec.structs import replace
from scheduler_events import client_hello, create, worker_hello

from asyncluster._master import overview
from asyncluster._master.scheduler import Disconnected, Scheduler, Tick, registry
from asyncluster._master.scheduler.lives import DETAILED_LIVES
from asyncluster._wire import messages as m
from asyncluster._wire import observing as o
from asyncluster._wire.causes import Code, because
from asyncluster._wire.peer import Received

CLIENT, WORKER, OTHER_WORKER = 1, 2, 3
CRASH = because(Code.EXITED, "was killed by SIGSEGV")


class Cluster:
    def __init__(self, **options):
        self.scheduler, self.now, self.starts = Scheduler("3.x", **options), 0, {}
        self.observer = overview.Observer(self.scheduler, lambda: self.now)
        self.tell(CLIENT, client_hello())

    def tell(self, peer, *messages):
        for message in messages:
            sent = self.scheduler.handle(peer, message, self.now)
            self.starts |= {each.job_id: each for _, each in sent if isinstance(each, m.Start)}

    def live(self, job_id, worker=WORKER):
        self.tell(worker, m.Started(job_id, 1, ""), m.Constructed(job_id))

    async def ask(self, question):
        self.goodbye = None
        await self.observer.answer(Received(self, 1, question))
        return json.loads(self.answer.json) if isinstance(self.answer, o.Overview) else self.answer

    def send(self, answer, *_, **__):
        self.answer = answer

    async def found(self, search):
        return sorted(actor["job_id"] for actor in (await self.ask(o.OverviewQuery(search)))["actors"])


@pytest.fixture
def cluster(monkeypatch):
    monkeypatch.setattr(overview, "FRESH_SECONDS", 0)
    monkeypatch.setattr(overview, "_REST_FACTOR", 0)
    made = Cluster(master_id="first")
    made.tell(WORKER, worker_hello(1))
    return made


async def test_lives_are_bounded_and_a_new_master_learns_them_from_the_worker(cluster):
    cluster.tell(CLIENT, create("a", restarts=-1))
    for number in range(1, m.MAX_LIVES + 5):
        cluster.live("a")
        cluster.tell(WORKER, m.LastLines("a", 9, b"life %d" % number))
        cluster.now += registry.STEADY_SECONDS
        cluster.tell(WORKER, m.Ended("a", CRASH.then(Code.WITH_OUTPUT, "output")))
    cluster.live("a")
    cluster.tell(WORKER, last_lines := m.LastLines("a", 3, b"now"))
    lives = (await cluster.ask(o.HistoryQuery("a"))).lives
    assert [life.number for life in lives] == list(range(6, m.MAX_LIVES + 6))
    assert [life.has_earlier for life in lives] == [True] + [False] * (m.MAX_LIVES - 1)
    assert {life.cause for life in lives[:-1]} == {"was killed by SIGSEGV"}
    assert sum(bool(life.last_lines) for life in lives) == DETAILED_LIVES

    second = Cluster(master_id="second")
    hello = replace(worker_hello(1), previous_master="first", previous_id="host-1", holdings=1)
    holding = m.Holding(cluster.starts["a"], m.Started("a", 1, ""), True, None, None, last_lines)
    second.tell(WORKER, hello, holding)
    assert (await second.ask(o.HistoryQuery("a"))).lives == lives


async def test_ordinary_endings_push_out_neither_failures_nor_runs(cluster, monkeypatch):
    monkeypatch.setattr(registry, "MAX_ENDED_ACTORS", 3)
    run = create("run")
    endings = [
        (create("failed"), CRASH),
        (replace(run, ref=replace(run.ref, kind="run")), because(Code.FINISHED)),
    ]
    for request, cause in endings + [(create(f"stopped-{n}"), because(Code.STOPPED)) for n in range(9)]:
        cluster.tell(CLIENT, request)
        cluster.tell(WORKER, m.Ended(request.ref.job_id, cause))
    assert await cluster.found("") == ["failed", "run", "stopped-6", "stopped-7", "stopped-8"]
    answer = await cluster.ask(o.OverviewQuery())
    assert (answer["totals"]["ended_actors"], answer["totals"]["failed_actors"]) == (11, 1)
    assert [(run["job_id"], run["exit_code"]) for run in answer["runs"]] == [("run", 0)]


async def test_a_search_for_a_worker_is_exact_and_finds_those_that_were_lost_with_it(cluster):
    cluster.scheduler._worker_numbers = itertools.count(10)
    cluster.tell(OTHER_WORKER, replace(worker_hello(1, far=1), pid=2))
    cluster.tell(CLIENT, create("ten", far=1), create("one"))
    cluster.live("one")
    cluster.live("ten", OTHER_WORKER)
    for search, found in [
        ("host-1", ["one"]),
        ("HOST-10", ["ten"]),
        ("st-1", ["one"]),
        ("host", ["one", "ten"]),
    ]:
        assert await cluster.found(search) == found
    cluster.tell(OTHER_WORKER, m.Heartbeat())
    cluster.tell(OTHER_WORKER, Disconnected("it left", False))
    cluster.tell(0, Tick())
    assert await cluster.found("host-10 failed") == ["ten"] and await cluster.found("host-1") == ["one"]


async def test_totals_neither_fall_when_a_worker_leaves_nor_double_when_it_comes_back(cluster):
    async def totals_after_hearing(peer, calls):
        cluster.observer.figures.heard(peer, msgpack.packb((o.WorkerUsage(calls=calls), {})))
        answer = await cluster.ask(o.OverviewQuery())
        return answer["totals"]["calls"], [
            (len(each["samples"]), each["has_left"]) for each in answer["history"]
        ]

    assert await totals_after_hearing(WORKER, 7) == (7, [(1, False)])
    cluster.tell(WORKER, Disconnected("it was cut off", True))
    assert await totals_after_hearing(WORKER, 0) == (7, [(1, True)])
    cluster.tell(OTHER_WORKER, replace(worker_hello(1), previous_master="first", previous_id="host-1"))
    assert await totals_after_hearing(OTHER_WORKER, 9) == (9, [(2, False)])


def test_a_cause_without_its_output_keeps_what_came_after():
    cause = CRASH.then(Code.WITH_OUTPUT, "noise").then(Code.RESTART_UNPLACED, 5, "none has joined")
    assert str(cause.without_output()) == str(CRASH.then(Code.RESTART_UNPLACED, 5, "none has joined"))


async def test_pages_that_poll_for_a_clients_actors_share_one_answer(cluster, monkeypatch):
    monkeypatch.setattr(overview, "FRESH_SECONDS", 60)
    cluster.tell(CLIENT, create("a"), create("b"))
    question = o.ClientSummaryQuery(cluster.scheduler.clients[CLIENT].info.client_id)
    assert [actor["job_id"] for actor in await cluster.ask(question)] == ["a", "b"]
    first = cluster.answer
    assert await cluster.ask(o.ClientSummaryQuery("another")) == []
    await cluster.ask(question)
    assert cluster.answer is first
