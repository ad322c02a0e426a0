import asyncio
import atexit
import os
import re
import sys

import numpy as np
import pytest
from actors import Gate, Probe
from support import is_running, soon, vacant_cpus_reach

import asyncluster
from asyncluster import ActorDiedError, LocalCluster, NotConnectedError, RemoteError


async def test_a_temporary_handle_completes_and_a_finished_call_keeps_nothing_alive():
    async with LocalCluster(cpu_num=2) as cluster:
        calls = [Probe().add_one(index) for index in range(10)]
        assert await asyncio.gather(*calls) == list(range(1, 11))
        await vacant_cpus_reach(cluster.client, 2)
        with pytest.raises(ActorDiedError, match="its creator dropped the handle"):
            await calls[0].actor.add_one(1)


async def test_replacing_k_actors_on_k_cpus_needs_no_wait(cluster, caplog):
    pids = set()
    for _ in range(4):
        actors = [Probe.options(placement_timeout=4)() for _ in range(4)]
        pids.update(await asyncio.gather(*(actor.pid() for actor in actors)))
    assert len(pids) == 16 and not caplog.text


async def test_dropping_a_hung_actor_frees_its_cpu(tmp_path):
    async with LocalCluster(cpu_num=1):
        actor, gate = Probe(), Gate(tmp_path)
        call = actor.hold(gate)
        await soon(gate.is_reached)
        call.cancel()
        actor = Probe()
        assert await actor.add_one(1) == 2


async def test_giving_up_on_a_waiting_actor_withdraws_it():
    async with LocalCluster(cpu_num=1) as cluster:
        holder, stopped, dropped = await Probe(), Probe(), Probe()
        assert (await asyncluster.info(dropped)).state == "pending"
        del dropped
        await asyncluster.stop(stopped)

        async def only_the_holder_is_left():
            return len((await cluster.client.status()).actors) == 1

        await soon(only_the_holder_is_left)
        assert await holder.add_one(1) == 2


async def test_stop_finishes_queued_calls_and_kill_does_not(cluster, tmp_path):
    stopped, killed = Probe(), Probe()
    gates = Gate(tmp_path, "a"), Gate(tmp_path, "b")
    finishing = [stopped.hold(gates[0]), stopped.run(np.ones, 1 << 23), stopped.note_async(1)]
    failing = [killed.hold(gates[1]), killed.add_one(1)]
    await soon(lambda: all(gate.is_reached() for gate in gates))
    stopping = asyncio.create_task(asyncluster.stop(stopped))
    await asyncluster.kill(killed)
    gates[0].open()
    await stopping
    assert (await cluster.client.status()).vacant_cpus == 4
    assert await finishing[0] == "released" and (await finishing[1]).all() and await finishing[2] is None
    for call in failing:
        with pytest.raises(ActorDiedError, match=r"killed by kill\(\)"):
            await call
    with pytest.raises(ActorDiedError, match="was stopped"):
        await stopped.add_one(1)
    await asyncluster.stop(killed)
    await asyncluster.kill(stopped)


async def test_async_with_stops_the_actor_and_does_not_wait_for_it_after_an_exception(cluster, tmp_path):
    async with Probe() as actor:
        pid = await actor.pid()
    assert not is_running(pid)
    gate = Gate(tmp_path)
    with pytest.raises(KeyError):
        async with Probe() as actor:
            actor.hold(gate)
            await soon(gate.is_reached)
            raise KeyError
    assert (await asyncluster.info(actor)).state == "dead"


@pytest.mark.parametrize("way", ["stop", "drop", "disconnect"])
@pytest.mark.parametrize("kind", ["sync", "async"])
async def test_a_graceful_end_exits_the_context_runs_atexit_and_flushes_files(cluster, tmp_path, way, kind):
    class Base:
        def __init__(self, path):
            self.me = self  # a cycle, so that only the collector would close the file
            self.file = open(path, "w")  # noqa: SIM115
            self.file.write("constructed ")
            atexit.register(self.file.write, "atexit")

    class Sync(Base):
        def __enter__(self):
            self.file.write("entered ")

        def __exit__(self, *exc_info):
            self.file.write("exited ")

    class Async(Base):
        async def __aenter__(self):
            await asyncio.sleep(0)
            self.file.write("entered ")

        async def __aexit__(self, *exc_info):
            for task in asyncio.all_tasks() - {asyncio.current_task()}:
                task.cancel()
            await asyncio.sleep(0)
            self.file.write("exited ")

    actor = await asyncluster.remote_class(Sync if kind == "sync" else Async)(tmp_path / "file")
    if way == "stop":
        await asyncluster.stop(actor)
    elif way == "drop":
        del actor
        await vacant_cpus_reach(cluster.client, 4)
    else:
        await asyncluster.disconnect()
    assert (tmp_path / "file").read_text() == "constructed entered exited atexit"


async def test_a_failing_exit_hook_is_not_swallowed(cluster):
    class Clumsy:
        def __enter__(self):
            pass

        def __exit__(self, *exc_info):
            raise OSError("could not save")

    actor = await asyncluster.remote_class(Clumsy)()
    with pytest.raises(OSError, match="could not save"):
        await asyncluster.stop(actor)
    assert "could not save" in (await asyncluster.info(actor)).cause


async def test_a_failed_constructor_raises_its_exception_and_frees_its_name_and_cpu():
    class Picky:
        def __init__(self, value):
            self.inverse = 1 / value

        def get(self):
            return self.inverse

    async with LocalCluster(cpu_num=1):
        cls = asyncluster.remote_class(Picky, name="picky", placement_timeout=0)
        actor = cls(0)
        queued = actor.get()
        with pytest.raises(ZeroDivisionError) as raised:
            await actor
        assert isinstance(raised.value.__cause__, RemoteError)
        with pytest.raises(ActorDiedError, match=r"(?s)failed in its constructor.*ZeroDivisionError"):
            await queued
        assert await cls(2).get() == 0.5


async def test_a_handle_that_was_sent_or_named_outlives_being_dropped(cluster):
    async def ask(self):
        return await (await self.value).add_one(1)

    keeper = await Probe(Probe())
    await Probe.options(name="by name")(7)
    await asyncluster.stop(await Probe())  # time enough for any drop to have been acted on
    assert await keeper.run_async(ask) == 2
    assert await (await asyncluster.get_actor("by name")).value == 7


async def test_names_are_unique_while_their_actors_live(cluster):
    with pytest.raises(LookupError, match="no actor is named 'one'"):
        await asyncluster.get_actor("one")
    first = Probe.options(name="one")()
    assert await asyncluster.get_actor("one") is first
    with pytest.raises(ValueError, match="'one', which is taken"):
        await Probe.options(name="one")()
    await asyncluster.kill(first)
    assert await Probe.options(name="one")(2).value == 2


async def test_only_detached_actors_outlive_their_creator(caplog, tmp_path):
    async with asyncluster.Master(0) as master, asyncluster.Worker(master.address, 4):
        async with asyncluster.connect(master.address):
            detached = await Probe.options(name="detached", detached=True)(1)
            named = await Probe.options(name="named")()
            unfinished = named.hold(gate := Gate(tmp_path))
            await soon(gate.is_reached)
        assert "1 calls unfinished" in caplog.text
        for call in (unfinished, named.add_one(1)):
            with pytest.raises(ActorDiedError, match="its creator disconnected"):
                await call
        with pytest.raises(NotConnectedError, match=r"asyncluster\.connect\(\)"):
            await detached.add_one(1)
        async with asyncluster.connect(master.address) as client:
            assert [actor.name for actor in (await client.status()).actors] == ["detached"]
            assert await (await asyncluster.get_actor("detached")).value == await detached.value == 1


async def test_an_actors_own_actors_end_with_it(cluster):
    parent = Probe()
    child = await parent.run(Probe)
    assert await child.add_one(1) == 2
    await asyncluster.kill(parent)
    await vacant_cpus_reach(cluster.client, 4)
    with pytest.raises(ActorDiedError, match="its creator exited or was lost"):
        await child.add_one(1)


async def test_an_actor_can_stop_itself(cluster):
    async def retire(self, me):
        self.value = asyncio.create_task(asyncluster.stop(me))

    actor = Probe()
    await actor.run_async(retire, actor)
    await vacant_cpus_reach(cluster.client, 4)
    assert (await asyncluster.info(actor)).cause == "was stopped"


async def test_info_and_status_describe_an_actor(cluster):
    actor = await Probe.options(name="n", n_cpu=1.5)()
    await actor.run(lambda: print("out") or print("err", file=sys.stderr))
    info, status = await asyncluster.info(actor), await cluster.client.status()
    assert (info.state, info.class_name, info.name, info.pid) == ("alive", "Probe", "n", await actor.pid())
    assert (info.client_id, info.worker) == (cluster.client.client_id, status.workers[0].worker_id)
    assert (status.actors, status.total_cpus, status.vacant_cpus) == ((info,), 4, 2.5)
    assert [client.pid for client in status.clients] == [os.getpid()]
    with open(info.log_path) as log:
        assert log.read() == "out\nerr\n"
    with pytest.raises(AttributeError):
        status.total_cpus = 1


async def test_a_task_started_on_entering_runs_between_calls_and_a_hung_entry_can_be_ended(cluster):
    class Ticker:
        def __init__(self, hang):
            self.hang, self.ticks = hang, 0

        async def __aenter__(self):
            self.task = asyncio.create_task(self.tick())
            if self.hang:
                await self.task

        async def __aexit__(self, *exc_info):
            pass

        async def tick(self):
            while True:
                self.ticks += 1
                await asyncio.sleep(0.001)

        def has_ticked(self):
            return self.ticks > 5

    ticker, hung = (asyncluster.remote_class(Ticker)(hang) for hang in (False, True))
    await soon(ticker.has_ticked)
    await asyncluster.disconnect()
    with pytest.raises(ActorDiedError, match="its creator disconnected"):
        await hung


@pytest.mark.parametrize("method", ["hold", "__exit__"])
async def test_a_slow_end_says_which_method_it_waits_for(cluster, tmp_path, monkeypatch, caplog, method):
    class Slow(asyncluster.original(Probe)):
        def __enter__(self): ...
        def __exit__(self, *exc_info):
            self.hold(gate)

    async def use():
        async with asyncluster.remote_class(Slow)() as actor:
            if method == "hold":
                actor.hold(gate)

    monkeypatch.setattr("asyncluster._caller.session.SLOW_ENDING_SECONDS", 0)
    gate, using = Gate(tmp_path), asyncio.create_task(use())
    await soon(lambda: caplog.messages)
    gate.open()
    await using
    (message,) = caplog.messages
    assert re.search(rf"waiting for actor Slow .* running `{method}` for .*asyncluster stack.*kill", message)
