"""Whom the scheduler gives up on when it hears nothing, and what a worker's trouble costs an actor."""

import pytest
from msgspec.structs import replace
from scheduler_events import client_hello, create, worker_hello

from asyncluster._master.scheduler import Disconnected, Scheduler, Tick
from asyncluster._wire import messages as m
from asyncluster._wire.causes import Code, because

CLIENT, WORKER, OTHER = 1, 2, 3
BROKEN = Disconnected("the connection failed", was_broken=True)


class Cluster:
    """One client, and one worker that runs the client's actor "a"."""

    def __init__(self, is_constructed=True, **options):
        self.scheduler, self.now, self.sent = Scheduler("3.x", patience=60), 0.0, []
        self.tell(CLIENT, client_hello())
        self.tell(WORKER, worker_hello(1), m.Heartbeat())
        self.tell(CLIENT, create("a", **options))
        (self.start,) = self.taken(m.Start)
        self.tell(WORKER, m.Started("a", 1, ""))
        if is_constructed:
            self.tell(WORKER, m.Constructed("a"))
        self.actor = self.scheduler.actors["a"]

    def tell(self, peer, *events):
        for event in events:
            self.sent += self.scheduler.handle(peer, event, self.now)

    def taken(self, kind):
        found = [message for _, message in self.sent if isinstance(message, kind)]
        self.sent = [each for each in self.sent if not isinstance(each[1], kind)]
        return found

    def wait(self, seconds, *heard):
        for _ in range(seconds * 2):
            self.now += 0.5
            self.tell(0, Tick())
            for peer in heard:
                self.tell(peer, m.Heartbeat() if peer in self.scheduler.workers else m.Ping())

    def bring_back(self, *holdings):
        known = {"previous_master": "master", "previous_id": "host-1", "holdings": len(holdings)}
        self.tell(9, replace(worker_hello(1), **known), *holdings)

    def holding(self):
        return m.Holding(self.start, m.Started("a", 1, ""), True, None)


def test_the_creators_late_word_of_construction_lets_a_crash_in_a_restart_be_mended():
    cluster = Cluster(is_constructed=False, restarts=-1)
    cluster.tell(OTHER, worker_hello(2))
    cluster.tell(WORKER, Disconnected("the connection was closed", was_broken=False))
    cluster.wait(2, CLIENT, OTHER)
    (start,) = cluster.taken(m.Start)
    assert not start.incarnation.waits_for_creator
    cluster.tell(OTHER, m.Started("a", 2, ""))
    cluster.tell(CLIENT, m.Constructed("a"))
    assert cluster.actor.state == "restarting"
    cluster.tell(OTHER, m.Ended("a", because(Code.CALLED_EXIT, 1)))
    assert (cluster.actor.state, cluster.actor.restarts) == ("restarting", 2)


def test_a_master_that_hears_nobody_gives_up_on_nobody_and_takes_all_back():
    cluster = Cluster()
    cluster.wait(7)
    cluster.tell(CLIENT, BROKEN)
    cluster.wait(40)
    cluster.tell(8, replace(client_hello(), previous_master="master"))
    cluster.wait(8, 8)
    cluster.bring_back(cluster.holding())
    cluster.wait(200, 8, 9)
    assert cluster.actor.state == "alive" and not cluster.taken(m.End | m.Ended | m.Start)


def test_it_does_not_wait_longer_than_the_worker_does():
    cluster = Cluster()
    cluster.wait(69)
    assert not cluster.actor.ended
    cluster.wait(2)
    assert cluster.actor.ended.cause.code is Code.WORKER_LOST


@pytest.mark.parametrize("is_beside_master", [False, True])
def test_another_worker_is_a_witness_unless_it_is_on_the_masters_machine(is_beside_master):
    cluster = Cluster()
    cluster.tell(OTHER, replace(worker_hello(1), pid=2, is_beside_master=is_beside_master))
    cluster.wait(11, OTHER)
    assert bool(cluster.actor.ended) is not is_beside_master


def test_what_a_caller_has_been_told_is_dead_stays_so():
    cluster = Cluster()
    cluster.wait(11, CLIENT)
    assert cluster.taken(m.Ended)
    cluster.bring_back(cluster.holding())
    assert [order.cause.code for order in cluster.taken(m.End)] == [Code.REPLACED]


def test_a_start_and_an_end_that_never_arrived_are_sent_again():
    cluster = Cluster()
    cluster.tell(CLIENT, create("b", n_cpu=0), m.End("a", because(Code.KILLED), False))
    cluster.taken(m.Start | m.End)
    cluster.wait(13)
    cluster.bring_back(cluster.holding())
    cluster.wait(1, 9)
    assert [type(each) for each in cluster.taken(m.Start | m.End)] == [m.End, m.Start]


@pytest.mark.parametrize(
    ("loss", "is_unwanted"), [(Disconnected("the connection was closed"), True), (BROKEN, False)]
)
def test_checkpoints_go_with_a_creator_that_has_ended_and_not_with_one_that_is_silent(loss, is_unwanted):
    cluster = Cluster()
    cluster.tell(CLIENT, loss)
    cluster.wait(2, WORKER)
    (order,) = cluster.taken(m.End)
    cluster.tell(WORKER, m.Ended("a", order.cause))
    assert cluster.actor.is_unwanted is is_unwanted


def test_a_client_that_joins_again_before_it_was_missed_keeps_its_actors():
    cluster = Cluster()
    cluster.tell(8, replace(client_hello(), previous_master="master"))
    cluster.wait(200, WORKER)
    assert not cluster.taken(m.End)


def test_an_actors_children_end_with_its_incarnation_although_that_is_still_connected():
    cluster = Cluster(restarts=1)
    cluster.tell(8, client_hello(m.client_id_of("a", cluster.actor.epoch)))
    cluster.tell(OTHER, replace(worker_hello(1), pid=2))
    cluster.tell(8, create("b", name="child"))
    cluster.wait(11, OTHER)
    assert [order.job_id for order in cluster.taken(m.End)] == ["b"]


def test_a_caller_has_gone_only_if_a_new_master_has_seen_it_go_or_has_waited_for_it():
    cluster = Cluster()
    cluster.tell(7, client_hello("ended"), Disconnected("the connection was closed"))
    cluster.tell(8, replace(client_hello("here"), previous_master="earlier"))
    for seconds, gone in (0, ("ended",)), (301, ("ended", "unseen")):
        cluster.wait(seconds, WORKER)
        cluster.tell(WORKER, m.CallersAwaited("a", ("ended", "here", "unseen")))
        assert cluster.taken(m.CallersGone) == [m.CallersGone("a", gone)]


def test_a_silent_caller_has_not_gone_for_as_long_as_it_would_try_to_join():
    cluster = Cluster()
    cluster.tell(7, client_hello("silent"), BROKEN)
    for seconds, is_gone in (290, False), (20, True):
        cluster.wait(seconds, WORKER)
        cluster.tell(WORKER, m.CallersAwaited("a", ("silent",)))
        assert bool(cluster.taken(m.CallersGone)) is is_gone


@pytest.mark.parametrize("is_noticed", [False, True])
def test_connections_that_are_reset_cost_nothing_even_if_a_worker_is_slow_to_report(is_noticed):
    cluster = Cluster()
    for peer in (CLIENT, WORKER) if is_noticed else ():
        cluster.tell(peer, BROKEN)
    cluster.wait(5 * is_noticed)
    cluster.tell(8, replace(client_hello(), previous_master="master"))
    cluster.tell(9, replace(worker_hello(1), previous_master="master", previous_id="host-1", holdings=1))
    cluster.wait(30, 8, 9)
    cluster.tell(9, cluster.holding())
    assert cluster.actor.state == "alive" and not cluster.taken(m.End | m.Ended)


def test_an_actor_on_the_masters_machine_is_no_witness():
    cluster = Cluster()
    cluster.tell(8, replace(client_hello("job"), is_job_beside_master=True))
    cluster.wait(30, 8)
    assert not cluster.actor.ended


def test_stopping_the_cluster_deletes_no_checkpoint():
    cluster = Cluster()
    cluster.tell(0, m.Shutdown())
    cluster.tell(WORKER, m.Ended("a", cluster.taken(m.End)[0].cause))
    assert cluster.actor.ended and not cluster.actor.is_unwanted


UNFIT = because(Code.WORKER_UNFIT, "host-1", "no space left")


def test_a_worker_that_can_start_no_actors_uses_up_no_restart():
    cluster = Cluster(restarts=1)
    cluster.tell(WORKER, m.Ended("a", because(Code.EXITED, "crashed")))
    for _ in range(20):
        assert len(cluster.taken(m.Start)) == 1
        cluster.tell(WORKER, m.Ended("a", UNFIT))
        assert not cluster.taken(m.Start)
        cluster.wait(5, WORKER)
    assert (cluster.actor.state, cluster.actor.restarts, cluster.actor.crashes) == ("restarting", 1, 1)
    assert "no space left" in cluster.taken(m.Notice)[0].text


def test_a_new_actor_goes_to_another_worker_and_fails_only_if_there_is_none():
    cluster = Cluster(n_cpu=0)
    cluster.tell(CLIENT, create("b"))
    cluster.tell(OTHER, replace(worker_hello(1), pid=2))
    cluster.tell(WORKER, m.Ended("b", UNFIT))
    assert cluster.scheduler.actors["b"].worker.peer == OTHER
    cluster.tell(OTHER, m.Ended("b", UNFIT))
    assert cluster.taken(m.Ended) == [m.Ended("b", UNFIT)]
