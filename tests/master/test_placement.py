import asyncio
import os

import pytest
from actors import Probe
from support import soon

import asyncluster
from asyncluster import LocalCluster, Master, ResourceError, Worker, info


def visible_gpus(actor):
    return actor.run(os.getenv, "CUDA_VISIBLE_DEVICES")


async def test_mixed_workers_get_the_actors_that_need_them():
    async with (
        Master(0) as master,
        Worker(master.address, 4, gpus=[3, 5, 7]) as with_gpus,
        Worker(master.address, 4, gpus=[], resources={"licence": 1}) as licensed,
        Worker(master.address, 1, gpus=[]) as plain,
        asyncluster.connect(master.address) as client,
    ):
        options = [{}, {"resources": {"licence": 0.5}}, {"n_gpu": 2}, {"n_gpu": 0.5}, {"n_gpu": 0.5}]
        actors = await asyncio.gather(*(Probe.options(**each)() for each in options))
        workers = [plain, licensed, with_gpus, with_gpus, with_gpus]
        assert [(await info(actor)).worker for actor in actors] == [worker.worker_id for worker in workers]
        assert await asyncio.gather(*map(visible_gpus, actors)) == ["", "", "3,5", "7", "7"]
        status = await client.status()
        assert [(w.vacant_cpus, w.vacant_gpus, w.vacant_resources) for w in status.workers] == [
            (1, 0, {}),
            (3, 0, {"licence": 0.5}),
            (0, 0, {}),
        ]
        waiting = Probe.options(n_gpu=1)()
        assert await Probe().add_one(1) == 2  # needs no GPU, and so is not held up
        await asyncluster.stop(actors[2])
        assert await visible_gpus(waiting) == "3"


async def test_cuda_visible_devices_is_set_before_the_actors_modules_load(tmp_path, monkeypatch):
    (tmp_path / "early.py").write_text(
        "import os\nclass Early:\n    seen = os.getenv('CUDA_VISIBLE_DEVICES')"
    )
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "4,6")
    cls = asyncluster.remote_class(__import__("early").Early)
    async with LocalCluster(cpu_num=1, workers=2):
        actors = [cls.options(n_gpu=gpus, n_cpu=0)() for gpus in (1, 1, 0)]
        assert sorted([await actor.seen for actor in actors]) == ["", "4", "6"]


async def test_actors_wait_in_order_and_say_who_holds_what_they_need(monkeypatch, caplog):
    monkeypatch.setattr("asyncluster._master.scheduler.machine.EXPLAIN_AFTER", 0.1)
    async with LocalCluster(cpu_num=2):
        holder = await Probe()
        large, small, free = Probe.options(n_cpu=2)(), Probe(), Probe.options(n_cpu=0)()
        await free
        await soon(lambda: "Probe has waited" in caplog.text and "an earlier actor is waiting" in caplog.text)
        assert f"it needs 2 CPU, held by 1 x Probe (of pid {os.getpid()}" in caplog.text
        await asyncluster.stop(holder)
        await large
        assert (await info(small)).state == "pending"
        await asyncluster.stop(large)
        assert await small.add_one(1) == 2


async def test_an_actor_that_finds_no_worker_ends_in_a_resource_error():
    async with Master(0) as master, asyncluster.connect(master.address):
        patient, actor = Probe(), Probe.options(placement_timeout=0.1)()
        for waiting in (actor.add_one(1), actor):
            with pytest.raises(
                ResourceError, match=r"within 0\.1 s: it needs 1 CPU, and no worker has joined"
            ):
                await waiting
        async with Worker(master.address, 1):
            assert await patient.add_one(1) == 2


@pytest.mark.parametrize("start", [LocalCluster, asyncluster.connect])
async def test_a_cluster_of_our_own_refuses_at_once_what_it_could_never_hold(start):
    async with start(cpu_num=2):
        for options in ({"n_cpu": 3}, {"n_gpu": 64}, {"resources": {"absent": 1}}):
            with pytest.raises(ResourceError, match=r"can never be placed: .* no worker has that"):
                await Probe.options(placement_timeout=None, **options)()


async def test_without_cpu_num_cpus_are_not_rationed_and_crowding_warns_once(caplog):
    async with asyncluster.connect() as client:
        cores = (await client.status()).total_cpus
        actors = [await Probe.options(n_cpu=cores / 2)() for _ in range(2)]
        assert not caplog.text
        actors += [await Probe() for _ in range(3)]
        assert caplog.text.count("more CPUs than") == 1
