import asyncio
import os
import time

import pytest
from actors import BlockingProbe, FutureProbe, Gate, Probe
from support import soon
from traces import read_runs, read_spans

import asyncluster
from asyncluster import sync, timeline
from asyncluster._caller import chrome_trace, tracing


@pytest.fixture
def path(tmp_path):
    return tmp_path / "trace.json"


async def test_a_call_is_queued_behind_another_and_a_starved_actor_is_idle_meanwhile(cluster, path):
    slow, starved = Probe.options(name="slow")(), Probe.options(name="starved")()
    await asyncio.gather(slow.pid(), starved.pid())
    async with timeline(path):
        await starved.note("first")
        await asyncio.gather(slow.run(time.sleep, 0.2), slow.echo(1))
        await starved.note("second")
    await starved.note("not recorded")

    first, sleep, echo, second = runs = read_runs(path)
    assert [(each.process.split()[0], each.method) for each in runs] == [
        ("starved", "note"),
        ("slow", "run"),
        ("slow", "echo"),
        ("starved", "note"),
    ]
    assert first.ended <= sleep.began and sleep.seconds >= 0.2 and echo.ended <= second.began
    (queued,) = (span for span in read_spans(path) if (span.kind, span.method) == ("queued", "echo"))
    assert queued.began < sleep.ended <= queued.ended <= echo.began
    assert echo.args["queued_ms"] == pytest.approx(queued.seconds * 1e3, abs=0.01)
    assert {span.kind for span in read_spans(path)} == {"queued", "running", "moving"}


def test_every_face_functions_groups_streams_and_failures_are_recorded(blocking_cluster, path):
    actor = BlockingProbe()
    with sync.timeline(path):
        actor.add_one(1)
        FutureProbe().echo(bytes(1 << 20)).result()
        sync.remote_function(os.getppid)()
        actor.pid.ref().result()
        sync.Group([actor, BlockingProbe()]).note(1)
        assert list(actor.count_to(2)) == [0, 1]
        with pytest.raises(KeyError):
            actor.fail(KeyError())
    runs = read_runs(path)
    assert [each.method for each in runs][:7] == [
        "add_one",
        "echo",
        "getppid",
        "pid",
        "note",
        "note",
        "count_to",
    ]
    assert [each.method for each in runs if each.args.get("failed")] == ["fail"]


async def test_a_gang_and_an_actor_with_checkpoints_are_recorded(cluster, path):
    members = await asyncluster.gang(Probe, 2)
    durable = Probe.options(max_restarts=1, checkpoint_every=1)()
    async with timeline(path):
        await members.pid()
        await durable.note(1)
    runs = read_runs(path)
    assert [each.method for each in runs] == ["pid", "pid", "note"]
    assert len({each.process for each in runs}) == 3


async def test_the_calls_that_actors_make_lie_within_those_that_they_serve(cluster, path):
    inner, middle, outer = (Probe.options(name=name)() for name in ("inner", "middle", "outer"))

    async def call_middle(self):
        await middle.run(sync.wrap(inner).add_one, 1)

    async with timeline(path):
        await outer.run_async(call_middle)
    await outer.run_async(call_middle)
    first, second, third = runs = read_runs(path)
    assert [each.process.split()[0] for each in runs] == ["outer", "middle", "inner"]
    assert [second.args["caller"], third.args["caller"]] == [first.process, second.process]
    assert third.ended <= second.ended <= first.ended


async def test_calls_that_overlap_get_a_row_each(cluster, path):
    async def nap(self, seconds):
        await asyncio.sleep(seconds)

    actor = Probe()
    async with timeline(path):
        await asyncio.gather(*(actor.run_async(nap, 0.01 * (n % 3 + 1)) for n in range(6)))
    assert len(read_runs(path)) == 6


async def test_it_is_written_after_an_exception_without_the_calls_that_still_run(cluster, path, tmp_path):
    actor, gate = Probe(), Gate(tmp_path)
    with pytest.raises(KeyError):
        async with timeline(path):
            await actor.pid()
            held = actor.hold(gate)
            await soon(gate.is_reached)
            raise KeyError
    gate.open()
    assert await held == "released"
    assert [each.method for each in read_runs(path)] == ["pid"]
    assert not (tracing.is_on or tracing.records)


def test_its_size_is_bounded(blocking_cluster, path, monkeypatch, caplog):
    monkeypatch.setattr(tracing, "MAX_CALLS", 5)
    actor = BlockingProbe()
    with timeline(path):
        assert [actor.echo(n) for n in range(20)] == list(range(20))
    assert len(read_runs(path)) == 5
    assert "only the first 5 calls" in caplog.text


def test_a_wrong_path_or_a_second_timeline_is_refused_at_once(path, tmp_path):
    with pytest.raises(FileNotFoundError), timeline(tmp_path / "missing" / "trace.json"):
        pytest.fail("the block ran")
    with timeline(path), pytest.raises(RuntimeError, match="already"), timeline(path):
        pytest.fail("the block ran")
    assert read_spans(path) == []


@pytest.mark.parametrize("skew", [-5000.0, 0.0, 5000.0])
def test_the_clock_of_another_machine_is_set_by_the_calls(skew):
    records = [tracing.Record("actor", "step", 10, skew, 11 + skew, 12 + skew, False, "", 13)]
    (run,) = (each for each in chrome_trace.events(records, "", "script", 10) if each["ph"] == "X")
    assert (run["ts"], run["dur"]) == (1e6, 1e6)
