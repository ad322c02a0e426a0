import asyncio
import os
import sys

import pytest
from actors import FutureProbe, Gate, Probe, wait_for_file
from support import eventually, master_process, read_until, started, vacant_cpus_reach, worker_process, write

import asyncluster
from asyncluster import ActorDiedError, Master, ResourceError, Worker, context, reserve, sync


async def test_slots_hold_resources_for_those_that_are_given_them():
    async with asyncluster.LocalCluster(cpu_num=3, gpus=[0, 1, 2]) as cluster:
        async with await reserve([{"n_gpu": 1}, {"n_cpu": 2, "n_gpu": 1}]) as slots:
            assert (await cluster.client.status()).vacant_cpus == 0
            actors = [Probe.options(on=slots[n], n_gpu=0.5)() for n in (0, 1, 1)]
            gpus = [(await actor.run(context)).gpus for actor in actors]
            assert gpus[0] != gpus[1] == gpus[2] and (await actors[0].run(context)).worker == slots[0].worker
            waiting = asyncluster.remote_function(context, on=slots[0])()
            outsider = Probe()
            await asyncluster.stop(actors[0])
            assert (await waiting).worker == slots[0].worker
            assert (await asyncluster.info(outsider)).state == "pending"
            pid, queued = await actors[1].run(os.getpid), Probe.options(on=slots[1])()
        assert not os.path.exists(f"/proc/{pid}") and await outsider.add_one(1) == 2
        with pytest.raises(ActorDiedError, match="its slot was released"):
            await actors[1].add_one(1)
        for late in queued, Probe.options(on=slots[0])(), asyncluster.remote_function(abs, on=slots[0])(1):
            with pytest.raises(ResourceError, match="its slot has been released"):
                await late
        await slots.release()
        assert not (await cluster.client.status()).gangs


async def test_it_is_all_or_nothing(cluster):
    holder = await Probe.options(n_cpu=2)()
    with pytest.raises(ResourceError, match=r"within 0.1 s: it needs 3 x \(1 CPU\), held by 1 x Probe"):
        await reserve([{}] * 3, timeout=0.1)
    cancelled, patient = (asyncio.ensure_future(reserve([{}] * 3)) for _ in range(2))
    while len((status := await cluster.client.status()).gangs) < 2:
        await asyncio.sleep(0)
    assert status.vacant_cpus == 2 and [each.kind for each in status.gangs] == ["reservation"] * 2
    cancelled.cancel()
    await asyncluster.stop(holder)
    await (await patient).release()
    await vacant_cpus_reach(cluster.client, 4)


async def test_an_actor_goes_to_a_named_worker_or_beside_another():
    async with (
        Master(0) as master,
        Worker(master.address, 8) as large,
        Worker(master.address, 3, host="127.0.0.2") as small,
        asyncluster.connect(master.address),
    ):
        first = Probe.options(on=small.worker_id, max_restarts=1)()
        second = Probe.options(on=first)()
        await asyncluster.restart(first)
        places = [await each.run(context) for each in (first, second, Probe())]
        assert [each.worker for each in places] == [small.worker_id, small.worker_id, large.worker_id]
        assert (await asyncluster.remote_function(context, on=second)()).host == "127.0.0.2"
        with pytest.raises(ResourceError, match=f"no worker 'nowhere'; the cluster has {large.worker_id}"):
            await Probe.options(on="nowhere")()
        with pytest.raises(ResourceError, match=r"4 CPU on worker .* more than that has"):
            await Probe.options(on=small.worker_id, n_cpu=4)()
        await asyncluster.stop(first)
        with pytest.raises(ResourceError, match="beside which it was to run has ended"):
            await Probe.options(on=first)()


async def test_an_actor_follows_its_neighbour_off_a_draining_worker(tmp_path):
    async with Master(0) as master, asyncluster.connect(master.address):
        first = await Worker(master.address, 2).__aenter__()
        slow = await Probe.options(max_restarts=1)()
        follower = await Probe.options(on=slow, max_restarts=1)()
        stranded = Probe.options(on=first.worker_id)()
        async with Worker(master.address, 2, host="127.0.0.2") as second:
            busy = slow.run(wait_for_file, (gate := Gate(tmp_path)).opened)
            leaving = asyncio.ensure_future(first.__aexit__(None, None, None))
            while (await asyncluster.info(follower)).state != "restarting":
                await asyncio.sleep(0.01)
            gate.open()
            await asyncio.gather(busy, leaving)
            assert (await follower.run(context)).worker == second.worker_id
            with pytest.raises(ResourceError, match="there is no worker"):
                await stranded
            with pytest.raises(ResourceError, match=r"1 GPU on machine .* more than that has"):
                await Probe.options(on=slow, n_gpu=1)()
            with pytest.raises(ResourceError, match=r"has found no worker within 0.1 s"):
                await Probe.options(on=(pending := Probe()), placement_timeout=0.1)()
            await asyncluster.kill(asyncluster.Group([slow, follower, pending]))


async def test_a_map_in_a_slot_starts_only_so_many_processes(cluster, tmp_path):
    async with await reserve([{}]) as (slot,):
        actor, gate = Probe(), Gate(tmp_path)
        blocked = actor.run(wait_for_file, gate.opened)
        function = asyncluster.remote_function(lambda n: sync.wrap(actor).echo(n), on=slot)
        results = asyncio.ensure_future(function.map(range(30)))

        async def processes():
            return sum(each.kind == "function" for each in (await cluster.client.status()).actors)

        while await processes() < 9:
            await asyncio.sleep(0.01)
        await asyncio.wait([results], timeout=0.3)
        assert await processes() == 9
        gate.open()
        assert await results == list(range(30)) and await blocked is None


async def test_a_slot_goes_with_its_worker_and_leaves_the_others():
    async with Master(0) as master, Worker(master.address, 1) as staying, asyncluster.connect(master.address):
        async with Worker(master.address, 1):
            slots = sorted(await reserve([{}, {}]), key=lambda slot: slot.worker != staying.worker_id)
        with pytest.raises(ResourceError, match="its slot was ended with its worker"):
            await Probe.options(on=slots[1])()
        assert await Probe.options(on=slots[0])().add_one(1) == 2


async def test_bad_input(cluster):
    for needs, error, message in [
        ([{"n_cpu": 5}], ResourceError, "could not hold even if it were empty"),
        ([{"CPU": 1}], TypeError, "n_cpu, n_gpu and resources"),
        ({"n_cpu": 1}, TypeError, "a list of needs"),
        ([], ValueError, "the number of needs"),
        (iter(dict, None), ValueError, "at most"),
    ]:
        with pytest.raises(error, match=message):
            await reserve(needs)
    async with await reserve([{"n_cpu": 1}]) as slots:
        with pytest.raises(ResourceError, match="it needs 2 CPU, and its slot has only 1 CPU"):
            await Probe.options(n_cpu=2, on=slots[0])()
        with pytest.raises(ResourceError, match="it needs 2 CPU, and its slot has only 1 CPU"):
            await asyncluster.gang(Probe.options(on=slots[0]), 2)
        with pytest.raises(TypeError, match="one slot"):
            Probe.options(on=[*slots, 3])
    assert (await cluster.client.status()).vacant_cpus == 4


def test_a_reservation_ends_with_its_creator(blocking_cluster, tmp_path):
    script = """
        import sys
        from asyncluster import sync

        with sync.connect(sys.argv[1]), sync.reserve([{"n_cpu": 2}] * 2):
            input("reserved\\n")
    """
    with started(
        [sys.executable, write(tmp_path / "script.py", script), blocking_cluster.address]
    ) as creator:
        read_until(creator, "reserved")
        assert blocking_cluster.client.status().vacant_cpus == 0
        creator.kill()
        eventually(lambda: blocking_cluster.client.status().vacant_cpus == 4)


async def test_any_of_several_slots_is_whichever_has_room_first(cluster):
    async with await asyncluster.reserve([{"n_cpu": 0.5}, {"n_cpu": 1}, {"n_cpu": 1}]) as slots:
        member, function = Probe.options(on=slots), asyncluster.remote_function(abs, on=slots)
        first = await member()
        assert await function.map([-1, -2, -3]) == [1, 2, 3]
        second, third = await member(), member()
        assert (await asyncluster.info(third)).state == "pending"
        await asyncluster.stop(second)
        assert await third.add_one(1) == await first.add_one(1) == 2
        waiting = member()
        with pytest.raises(asyncluster.ResourceError, match="its slot has only"):
            await member.options(n_cpu=2)()
        with pytest.raises(ValueError, match="a gang runs in one slot"):
            await asyncluster.gang(member, 2)
    with pytest.raises(asyncluster.ResourceError, match="has been released"):
        await waiting


@pytest.mark.system
def test_a_new_master_learns_which_slot_was_chosen():
    with master_process() as old, worker_process(old.address, "--cpu-num", 2), sync.connect(old.address):
        member = FutureProbe.options(on=(slots := sync.reserve([{}, {}])))
        first, second = member(), member()
        assert first.add_one(1).result() == second.add_one(1).result() == 2
        old.kill()
        old.wait()
        with master_process(port=old.address.rpartition(":")[2]):
            sync.stop(second)
            assert FutureProbe.options(on=slots[1])().add_one(1).result() == first.add_one(1).result() == 2
