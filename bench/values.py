"""Time one runtime on what programs really send, and print the rates as JSON: `python values.py RUNTIME`.

The actor and its dataclass are in this script, as a user's would be.
"""

import dataclasses
import importlib.util
import json
import sys
from types import SimpleNamespace

import numpy as np
import uvloop
from calls import DASK_OPTIONS, compiled_graphs, gather, monarch_actor
from workloads import IN_FLIGHT, await_each, blocking_rate, blocking_rates, rate, rates

ITEMS = 5000
PREFETCH = 256
METHODS = "add_one", "step_tuple", "step_dataclass", "echo"


@dataclasses.dataclass
class Step:
    observation: np.ndarray
    reward: float
    terminated: bool
    truncated: bool
    info: dict


class Plain:
    def __init__(self):
        self.observation = np.arange(4, dtype=np.float32)

    def add_one(self, value):
        return value + 1

    def step_tuple(self, action):
        return self.observation, 1.0, False, False, {}

    def step_dataclass(self, action):
        return Step(self.observation, 1.0, False, False, {})

    def echo(self, value):
        return value

    def count(self, end):
        for number in range(end):  # noqa: UP028, as Ray cannot stream from `yield from`
            yield number


class Async:
    async def add_one(self, value):
        return value + 1


def numbers():
    """Yield what is sent there and back. Where torch is not installed, tensors have no figure."""
    makers = {"array": np.asarray}
    if importlib.util.find_spec("torch"):
        makers["tensor"] = importlib.import_module("torch").tensor
    for name, make in makers.items():
        yield f"small_{name}", make(np.arange(4, dtype=np.float32))
        yield f"{name}_dict", {f"layer{index}": make(np.full(16, index, np.float32)) for index in range(200)}


async def measure(plain, asynchronous, collect, **more):
    """The methods of the first two return awaitables, and `collect` waits for a list of those."""
    expected = list(range(1, IN_FLIGHT + 1))

    async def one(actor):
        assert await actor.add_one(1) == 2

    async def many(actor):
        assert list(await collect([actor.add_one(value) for value in range(IN_FLIGHT)])) == expected

    async def as_tuple():
        assert (await plain.step_tuple(0))[1] == 1.0

    async def as_dataclass():
        assert (await plain.step_dataclass(0)).reward == 1.0

    async def echo(value):
        assert type(await plain.echo(value)) is type(value)

    rows = {
        "awaited": (lambda: one(plain), 1),
        "step_tuple": (as_tuple, 1),
        "step_dataclass": (as_dataclass, 1),
    }
    if asynchronous:
        rows["async_def"] = lambda: one(asynchronous), 1
        rows["in_flight"] = lambda: many(plain), IN_FLIGHT
        rows["async_in_flight"] = lambda: many(asynchronous), IN_FLIGHT
    return await rates(rows | {key: (lambda value=value: echo(value), 1) for key, value in numbers()} | more)


def stream_row(items):
    async def read():
        assert [item async for item in items(ITEMS)] == list(range(ITEMS))

    return read, ITEMS


def ours():
    import asyncluster
    from asyncluster import sync

    remote = asyncluster.remote_class(Plain, n_cpu=0)

    async def main():
        plain, ahead = remote(), remote.options(prefetch=PREFETCH)()
        streams = {"stream": stream_row(plain.count), "stream_ahead": stream_row(ahead.count)}
        return await measure(plain, asyncluster.remote_class(Async)(), await_each, **streams)

    with sync.connect():
        blocking, with_futures = sync.wrap(remote)(), sync.remote_class(Plain, wait=False)()
        calls = {"blocking": blocking.add_one, "future": lambda value: with_futures.add_one(value).result()}
        return {"await": asyncluster.run(main()), "sync": blocking_rates(calls)}


def ray():
    import ray

    ray.init(num_cpus=4, include_dashboard=False, log_to_driver=False, logging_level="ERROR")
    plain, asynchronous = (ray.remote(enable_task_events=False)(cls).remote() for cls in (Plain, Async))

    def adapt(actor):
        return SimpleNamespace(
            **{name: getattr(actor, name).remote for name in METHODS if hasattr(actor, name)}
        )

    async def items(end):
        for reference in plain.count.remote(end):
            yield ray.get(reference)

    try:
        future = blocking_rate(lambda value: ray.get(plain.add_one.remote(value)))
        stream = uvloop.run(rate(*stream_row(items)))  # it runs ahead without a limit
        return {
            "await": uvloop.run(measure(adapt(plain), adapt(asynchronous), gather)),
            "ray.get": {"blocking": future, "future": future, "stream": stream, "stream_ahead": stream},
        }
    finally:
        ray.shutdown()


def ray_graph():
    import ray

    ray.init(num_cpus=4, include_dashboard=False, log_to_driver=False, logging_level="ERROR")
    try:
        plain = SimpleNamespace(**compiled_graphs(Plain, METHODS))
        future = blocking_rate(lambda value: ray.get(plain.add_one.graph.execute(value)))
        return {"ray.get": uvloop.run(measure(plain, None, None)) | {"blocking": future, "future": future}}
    finally:
        ray.shutdown()


def monarch():
    plain = monarch_actor(Plain)
    future = blocking_rate(lambda value: plain.add_one(value).get())
    awaited = uvloop.run(measure(plain, monarch_actor(Async), await_each))
    return {"await": awaited, "get": {"blocking": future, "future": future}}


def xoscar():
    import xoscar as xo

    async def main():
        async with await xo.create_actor_pool(address="127.0.0.1", n_process=1, use_uvloop=True) as pool:
            (process,) = pool.sub_processes
            classes = (type(cls.__name__, (cls, xo.StatelessActor), {}) for cls in (Plain, Async))
            return await measure(*[await xo.create_actor(cls, address=process) for cls in classes], gather)

    return {"uvloop": uvloop.run(main())}


def dask():
    from distributed import Client, LocalCluster

    async def main():
        async with (
            LocalCluster(asynchronous=True, **DASK_OPTIONS) as cluster,
            Client(cluster, asynchronous=True) as client,
        ):
            return await measure(
                *[await client.submit(cls, actor=True) for cls in (Plain, Async)], await_each
            )

    return {"uvloop": uvloop.run(main())}


RUNTIMES = {
    "asyncluster": ours,
    "Ray": ray,
    "Ray graph": ray_graph,
    "Monarch": monarch,
    "xoscar": xoscar,
    "Dask": dask,
}

if __name__ == "__main__":
    print(json.dumps(RUNTIMES[sys.argv[1]]()))
