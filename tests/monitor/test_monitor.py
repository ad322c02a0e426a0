import asyncio
import ctypes
import json
import re
import time

import msgpack
import pytest
import requests
from actors import BlockingProbe, FutureProbe, Gate
from log_routes import check_two_dropped_actors
from prometheus_client.parser import text_string_to_metric_families
from support import eventually

import asyncluster
from asyncluster import AuthenticationError, ClientInfo, sync
from asyncluster._master import overview
from asyncluster._master.scheduler import Scheduler
from asyncluster._wire import messages as m
from asyncluster._wire import observing
from asyncluster._wire.activity import CALLS, Activity
from asyncluster._wire.peer import Received
from asyncluster._worker.meter import Gauge, Meter


def view(client, route, **query):
    """Ask with the view token."""
    return requests.get(client.dashboard_url.replace("/?", f"{route}?"), params=query)


@pytest.fixture
def client(blocking_cluster):
    return blocking_cluster.client._inner


def test_the_logs_of_dropped_actors_are_found_through_a_scripts_own_monitor():
    with sync.connect() as client:
        check_two_dropped_actors(client, client._inner.monitor_url)


def test_the_view_token_opens_the_cluster_wide_routes_and_nothing_else(client):
    url, token = client.dashboard_url.split("/?token=")
    assert re.fullmatch(r"http://127.0.0.1:\d+", url)
    cookies = requests.get(client.dashboard_url).cookies
    for route in ("/", "/cluster", "/metrics"):
        for wrong in ({}, {"token": ""}, {"token": "é"}, {"token": client._membership.credentials.token}):
            assert requests.get(url + route, params=wrong).status_code == 401
        for way in (
            {"params": {"token": token}},
            {"cookies": cookies},
            {"headers": {"Authorization": f"Bearer {token}"}},
        ):
            answer = requests.get(url + route, **way)
            assert answer.status_code == 200 and "access-control" not in str(answer.headers).lower()
        assert requests.post(url + route, params={"token": token}).status_code == 405
    for route in ("/ui/actor", "/ui/methods"):
        assert requests.get(url + route, params={"job_id": "0" * 32}).status_code == 401
    assert "token is wrong" in requests.get(f"{url}/cluster?token=x").json()["message"]
    assert "state must be one of" in view(client, "/cluster", state="asleep").json()["message"]
    assert requests.get(f"{url}/get-jobs", params={"client_id": "unknown"}).json() == []
    assert [requests.get(url + route).status_code for route in ("/get-jobs", "/logs", "/ui/stream-log")] == [
        400
    ] * 3
    assert requests.get(f"{url}/ui/..%2Froutes.py").status_code == 404
    address = client.address
    sync.disconnect()
    with pytest.raises(AuthenticationError):
        sync.connect(address, token=token)
    with pytest.raises(AuthenticationError), sync.Worker(address, token=token):
        pass


def test_markup_in_class_names_and_host_names_stays_text(monkeypatch):
    monkeypatch.setattr("socket.gethostname", lambda: '<i a="\\">')
    with sync.LocalCluster(1) as cluster:
        client = cluster.client._inner
        actor = sync.remote_class(type("<script>x</script>", (), {}))()
        page = requests.get(f"{client.monitor_url}/logs", params={"client_id": client.client_id}).text
        assert sync.info(actor).job_id in page and "&lt;script&gt;x" in page and "&lt;i a=" in page
        assert "<script>x" not in page and "<i " not in page
        (labels,) = [
            sample.labels
            for family in text_string_to_metric_families(view(client, "/metrics").text)
            for sample in family.samples
            if sample.name == "asyncluster_actor_calls_total"
        ]
        assert (labels["class"], labels["worker"]) == ("<script>x</script>", '<i a="\\">-1')


def test_the_snapshot_tells_what_each_actor_is_doing_and_why_one_waits_or_died(client, tmp_path):
    busy, crashed, stopped, gate = FutureProbe(), FutureProbe(), BlockingProbe(), Gate(tmp_path)
    sync.stop(stopped)
    crashed.run(lambda: ctypes.string_at(0)).exception()
    busy.fail(ValueError()).exception()
    calls = [busy.add_one(1), busy.hold(gate), *(busy.add_one(n) for n in range(3))]
    waiting = FutureProbe.options(n_cpu=4)()

    def listed(actor):
        listed.cluster = view(client, "/cluster").json()
        return next(a for a in listed.cluster["actors"] if a["job_id"] == sync.info(actor).job_id)

    figures = eventually(lambda: (each := listed(busy))["queued"] == 3 and each["method"] == "hold" and each)
    assert (figures["errors"], figures["running"]) == (1, 1) and figures["method_seconds"] > 0
    assert figures["memory"] > 1 << 20 and figures["latency"] > 0
    assert (
        listed(crashed)["failed"] and "SIGSEGV" in listed(crashed)["cause"] and not listed(stopped)["failed"]
    )
    assert (
        listed(waiting)["state"] == "pending"
        and "held by 1 x Probe" in listed.cluster["waiting"][0]["reason"]
    )
    assert listed.cluster["actor_counts"] == {"alive": 1, "pending": 1, "failed": 1, "dead": 2}
    gate.open()
    calls[-1].result()
    eventually(lambda: [listed(busy)[key] for key in ("calls", "queued", "method")] == [6, 0, None])
    assert [a["state"] for a in view(client, "/cluster", search="PROBE pend").json()["actors"]] == ["pending"]
    assert re.search(r'asyncluster_worker_call_errors_total{worker=".*"} 1.0', view(client, "/metrics").text)


def test_a_heartbeat_carries_only_what_changed_and_totals_survive_a_restart(tmp_path):
    def report():
        total, changed = msgpack.unpackb(meter.report(0))
        return observing.WorkerUsage(*total).calls, list(changed)

    meter = Meter()
    for lives in (1, 2):
        path = str(tmp_path / str(lives))
        meter.gauges["job"], activity = Gauge(path), Activity(path)
        activity.cells[CALLS] = 7
        assert [report() for _ in range(3)] == [(7 * lives, ["job"])] * 2 + [
            (7 * lives, [])
        ]  # the rate falls to 0
        meter.start_over()
        assert report()[1] == ["job"]
        meter.retire("job")


class Asker(list):
    goodbye = None

    def send(self, answer, *_, **__):
        self.append(answer)


async def test_a_large_overview_is_bounded_shared_and_made_in_slices(monkeypatch):
    monkeypatch.setattr(overview, "_SLICE_SECONDS", 0)
    monkeypatch.setattr(overview, "FRESH_SECONDS", 60)
    scheduler, spec = Scheduler("3"), m.JobSpec(1, None, 1, {}, m.LocalCode("", (), ""), None)
    scheduler.handle(
        1, m.ClientHello("3", ClientInfo(client_id="c", hostname="h", pid=1, script=""), None), 0
    )
    for number in range(6000):
        ref = m.ActorRef(f"job{number}", "A", (), "async", 1, 1)
        scheduler.handle(1, m.Create(ref, spec, 0, {}, False, None), 0)
        if number < 2000:
            scheduler.handle(1, m.Withdraw(ref.job_id), 0)
    observer, answers = overview.Observer(scheduler, time.monotonic), Asker()
    asking = asyncio.gather(
        *(observer.answer(Received(answers, 1, observing.OverviewQuery())) for _ in range(5))
    )
    turns = 0
    while not asking.done():
        turns += 1
        await asyncio.sleep(0)
    assert turns > 100 and len(answers) == 5 and all(answer is answers[0] for answer in answers)
    answer = json.loads(answers[0].json)
    assert answer["actor_counts"] == {"pending": 4000, "dead": 1000}
    assert (len(answer["actors"]), answer["unlisted_actors"]) == (3000, 2000)


async def test_a_busy_monitor_port_is_named(cluster):
    with pytest.raises(asyncluster.ResourceError, match="already in use"):
        async with asyncluster.Master(0, monitor_port=int(cluster.monitor_url.rpartition(":")[2])):
            pass
    assert cluster.dashboard_url == cluster.client.dashboard_url
