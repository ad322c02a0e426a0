"""Time one runtime on the loads of training, and print the rates as JSON: `python training.py RUNTIME`."""

import asyncio
import json
import multiprocessing
import os
import socket
import sys

import numpy as np
import uvloop
from calls import on_dask_actor
from workloads import ACTORS, Work, blocking_steps, make_cartpole, make_policy, rate

BIG = np.random.default_rng(0).random(16 << 20, dtype=np.float32)  # 64 MiB
POLICY = make_policy()
LARGEST, LARGEST_IN_BIG = Work().read_all(POLICY), Work().read(BIG)
ACTIONS = [index % 2 for index in range(ACTORS)]


async def measure(*, read=None, read_all=None, step_all=None):
    """Each argument makes one call, or one to every actor, in a runtime's idiom."""

    async def send_big():
        assert await read(BIG) == LARGEST_IN_BIG

    async def broadcast():
        assert list(await read_all(POLICY)) == [LARGEST] * ACTORS

    async def step():
        assert [len(outcome[0]) for outcome in await step_all(ACTIONS)] == [4] * ACTORS

    rows = {
        "big_array": (read, send_big, BIG.nbytes / 1e9),
        "broadcast": (read_all, broadcast, 1),
        "env_step": (step_all, step, 1),
    }
    return {key: await rate(run, amount) for key, (given, run, amount) in rows.items() if given}


def ours():
    import asyncluster

    remote = asyncluster.remote_class(Work, n_cpu=0)

    async def main(steps):
        async with asyncluster.connect(), asyncluster.Group(remote() for _ in range(ACTORS)) as group:
            step_all = group.step.each if steps else None
            return await measure(read=group[0].read, read_all=group.read_all, step_all=step_all)

    results = {"Group": asyncluster.run(main(True))}
    os.environ["ASYNCLUSTER_SHARED_MEMORY"] = "0"
    results["aside: without shared memory"] = asyncluster.run(main(False))
    return results | {
        "aside: a bare socket": bare_socket(),
        "aside: gymnasium's AsyncVectorEnv": vector_env(),
    }


def bare_socket():
    """The limit without shared memory: TCP into a new array, which is then read."""

    def serve():
        with listener.accept()[0] as connection:
            while connection.recv_into(array := np.empty_like(BIG), 0, socket.MSG_WAITALL):
                connection.sendall(array.max().tobytes())

    def send():
        connection.sendall(BIG)
        assert np.frombuffer(connection.recv(4), np.float32) == LARGEST_IN_BIG

    with socket.create_server(("127.0.0.1", 0)) as listener:
        server = multiprocessing.get_context("fork").Process(target=serve)
        server.start()
        with socket.create_connection(listener.getsockname()) as connection:
            sends = blocking_steps({"": send})[""]
        server.join()
    return {"big_array": sends * BIG.nbytes / 1e9}


def vector_env():
    import gymnasium

    envs = gymnasium.vector.AsyncVectorEnv([make_cartpole] * ACTORS)
    try:
        envs.reset()
        return blocking_steps({"env_step": lambda: envs.step(np.array(ACTIONS))})
    finally:
        envs.close()


def ray():
    import ray

    ray.init(num_cpus=2, include_dashboard=False, log_to_driver=False, logging_level="ERROR")
    actors = [ray.remote(enable_task_events=False, num_cpus=0)(Work).remote() for _ in range(ACTORS)]

    async def get(references):
        return ray.get(references)

    def put_once(weights):
        reference = ray.put(weights)
        return [actor.read_all.remote(reference) for actor in actors]

    def idiom(one, many):
        return measure(
            read=lambda array: one(actors[0].read.remote(array)),
            read_all=lambda weights: many(put_once(weights)),
            step_all=lambda actions: many([a.step.remote(x) for a, x in zip(actors, actions, strict=True)]),
        )

    try:
        awaiting = idiom(lambda reference: reference, lambda references: asyncio.gather(*references))
        return {"await": uvloop.run(awaiting), "ray.get": uvloop.run(idiom(get, get))}
    finally:
        ray.shutdown()


def xoscar():
    import xoscar as xo
    from xoscar_actor import XoscarWork

    async def main():
        async with await xo.create_actor_pool(address="127.0.0.1", n_process=ACTORS, use_uvloop=True) as pool:
            actors = [await xo.create_actor(XoscarWork, address=process) for process in pool.sub_processes]
            return await measure(
                read=actors[0].read,
                read_all=lambda weights: asyncio.gather(*(actor.read_all(weights) for actor in actors)),
                step_all=lambda xs: asyncio.gather(*(a.step(x) for a, x in zip(actors, xs, strict=True))),
            )

    return {"uvloop": uvloop.run(main())}


def dask():
    return on_dask_actor(lambda actor: measure(read=actor.read))


RUNTIMES = {"asyncluster": ours, "Ray": ray, "xoscar": xoscar, "Dask": dask}

if __name__ == "__main__":
    print(json.dumps(RUNTIMES[sys.argv[1]]()))
