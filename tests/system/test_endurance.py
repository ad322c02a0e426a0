"""Sizes and durations too large for the everyday suite. The 5 GiB test needs 16 GiB of memory."""

import asyncio
import ctypes
import gc
import os
import sys

import numpy as np
import psutil
import pytest
from actors import Probe
from support import descendants, master_process, read_until, soon, started, worker_process, write

import asyncluster

pytestmark = pytest.mark.timeout(300)


async def test_a_5_gib_array_goes_there_and_back():
    size, step = 5 << 30, 1_000_003

    def make():
        array = np.zeros(size, "B")
        array[::step], array[-1] = np.arange(len(array[::step])) % 251, 7
        return array

    def check(array):
        return len(array), int(array[::step].sum()), int(array[-1])

    async with asyncluster.connect(cpu_num=1):
        actor, expected = Probe(), check(make())
        large, small = actor.run(check, make()), actor.add_one(1)
        assert (await large, await small) == (expected, 2)
        assert check(await actor.run(make)) == expected


async def test_memory_is_flat_over_a_million_calls():
    async def make_calls(batches):
        for _ in range(batches):
            calls = [actor.add_one(index) for index in range(980)]
            calls += [actor.echo({"a": np.zeros(2000)}) for _ in range(10)]
            calls += [actor.fail(KeyError()) for _ in range(5)] + [actor.note_async(None) for _ in range(5)]
            calls[500].cancel()
            await asyncio.gather(*calls, return_exceptions=True)
        gc.collect()
        return np.array([process.memory_info().rss for process in processes])

    async with asyncluster.connect(cpu_num=1):
        actor = Probe()
        processes = psutil.Process(), psutil.Process(await actor.pid())
        before = await make_calls(50)
        assert (await make_calls(1000) - before).max() < 4 << 20


async def test_descriptors_and_processes_are_flat_over_a_thousand_actors():
    async def churn(count):
        for index in range(count):
            actor = Probe()
            assert await actor.add_one(index) == index + 1
            if index % 3:  # the others are dropped
                await (asyncluster.kill if index % 3 == 1 else asyncluster.stop)(actor)

    def census():
        (fork_server,) = [process for process in descendants() if process.ppid() == os.getpid()]
        return psutil.Process().num_fds(), fork_server.num_fds(), len(descendants()), len(os.listdir(scratch))

    async with asyncluster.LocalCluster(cpu_num=4) as cluster:
        worker = cluster._workers[0]
        scratch = worker._scratch.path
        await churn(3)
        await soon(lambda: len(worker._pool.warm) == len(worker._pool._jobs) == 4)
        before = census()
        await churn(1000)
        await soon(lambda: all(now <= then + 4 for now, then in zip(census(), before, strict=True)))


async def test_a_method_and_a_client_that_hold_the_gil_for_a_minute_are_not_taken_for_dead(tmp_path):
    source = """
        import ctypes, sys
        from asyncluster import sync

        sync.connect(sys.argv[1])
        old = sync.remote_class(dict)(a=1)
        new = sync.remote_class(dict, wait=False)(a=2)  # caught somewhere on its way
        ctypes.PyDLL(None).sleep(60)
        print("answers", old.get("a"), new.get("a").result())
    """
    with master_process() as master, worker_process(master.address, "--cpu-num", 4):
        with started([sys.executable, write(tmp_path / "client.py", source), master.address]) as client:
            async with asyncluster.connect(master.address):
                actor = await Probe()
                busy = actor.run(lambda: ctypes.PyDLL(None).sleep(60))
                unread = actor.run(len, np.zeros(100 << 20, "B"))
                newcomer = Probe().run(lambda other: asyncluster.sync.wrap(other).add_one(1), actor)
                assert await asyncio.gather(busy, unread, newcomer) == [0, 100 << 20, 2]
            assert read_until(client, "answers (.*)")[1] == "1 2"


@pytest.mark.timeout(240)
async def test_a_thousand_actors_live_on_one_worker_and_can_be_killed_at_once():
    async with asyncluster.connect(cpu_num=1) as client:
        group = await asyncluster.Group(Probe.options(n_cpu=0)() for _ in range(1000))
        assert len(set(await group.pid())) == 1000
        await asyncluster.kill(group)
        assert (await client.status()).actors == ()
