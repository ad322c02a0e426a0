"""Time one runtime from its import to a first result, weigh it, and print JSON: `python startup.py RUNTIME`.

Each starts a local cluster of four CPUs. Memory is the PSS of this process and all below it, with
two actors that have each answered a call.
"""

import asyncio
import json
import sys
import time

SETTLE_SECONDS = 1


class Actor:
    def add_one(self, value):
        return value + 1


async def report(began, create_and_call):
    actors = [await create_and_call()]
    seconds = time.perf_counter() - began
    actors.append(await create_and_call())
    await asyncio.sleep(SETTLE_SECONDS)
    import psutil

    processes = [psutil.Process(), *psutil.Process().children(recursive=True)]
    return {"startup": seconds, "memory": sum(process.memory_full_info().pss for process in processes) / 1e6}


async def ours(began):
    import asyncluster

    async def create_and_call():
        actor = asyncluster.remote_class(Actor)()
        assert await actor.add_one(1) == 2
        return actor

    async with asyncluster.LocalCluster(cpu_num=4):
        return await report(began, create_and_call)


async def ray(began):
    import ray

    async def create_and_call():
        actor = ray.remote(Actor).remote()
        assert await actor.add_one.remote(1) == 2
        return actor

    ray.init(num_cpus=4, include_dashboard=False, log_to_driver=False, logging_level="ERROR")
    try:
        return await report(began, create_and_call)
    finally:
        ray.shutdown()


async def xoscar(began):
    import xoscar as xo

    class XoscarActor(Actor, xo.StatelessActor):
        pass

    async def create_and_call():
        actor = await xo.create_actor(XoscarActor, address=next(processes))
        assert await actor.add_one(1) == 2
        return actor

    async with await xo.create_actor_pool(address="127.0.0.1", n_process=4) as pool:
        processes = iter(pool.sub_processes)
        return await report(began, create_and_call)


async def dask(began):
    from distributed import Client, LocalCluster

    async def create_and_call():
        actor = await client.submit(Actor, actor=True, pure=False)
        assert await actor.add_one(1) == 2
        return actor

    options = {"n_workers": 4, "threads_per_worker": 1, "dashboard_address": None, "silence_logs": 50}
    async with (
        LocalCluster(asynchronous=True, **options) as cluster,
        Client(cluster, asynchronous=True) as client,
    ):
        return await report(began, create_and_call)


RUNTIMES = {"asyncluster": ours, "Ray": ray, "xoscar": xoscar, "Dask": dask}

if __name__ == "__main__":
    print(json.dumps({"local cluster": asyncio.run(RUNTIMES[sys.argv[1]](time.perf_counter()))}))
