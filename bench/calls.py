"""Time one runtime's calls, and print the rates as JSON: `python calls.py RUNTIME`.

The rates are grouped by idiom: where it is not plain which is a runtime's best, each is timed.
"""

import asyncio
import inspect
import json
import sys
import time
from types import SimpleNamespace

import uvloop
from workloads import Work, await_each, blocking_rate, measure, time_new_actors

DASK_OPTIONS = {"n_workers": 1, "threads_per_worker": 1, "dashboard_address": None, "silence_logs": 50}


def measure_methods(actor, collect):
    """`collect` is given a list of calls, and returns an awaitable of their results."""
    return measure(
        add_one=actor.add_one,
        add_many=lambda values: collect([actor.add_one(value) for value in values]),
        read=actor.read,
        rollout=actor.rollout,
        set_weights=actor.set_weights,
    )


def gather(calls):
    return asyncio.gather(*calls)


def time_our_new_actors(count):
    import asyncluster

    remote = asyncluster.remote_class(Work)

    async def first_result():
        actor = remote()
        assert await actor.add_one(1) == 2
        return lambda: asyncluster.kill(actor)

    return time_new_actors(first_result, count)


def ours():
    import asyncluster
    from asyncluster import sync

    remote = asyncluster.remote_class(Work)

    async def main(collect):
        async with remote() as actor:
            return await measure_methods(actor, collect)

    with sync.connect(cpu_num=4):
        return {
            "gather": asyncluster.run(main(gather)),
            "await each": asyncluster.run(main(await_each)),
            "sync": {"blocking": blocking_rate(sync.wrap(remote)().add_one)},
            "new": {"new_actor": asyncluster.run(time_our_new_actors(30))},
        }


def ray():
    import ray

    ray.init(num_cpus=4, include_dashboard=False, log_to_driver=False, logging_level="ERROR")
    remote = ray.remote(enable_task_events=False)(Work)
    actor = remote.remote()

    async def get(reference):
        return ray.get(reference)

    async def first_result():
        new = remote.remote()
        assert ray.get(new.add_one.remote(1)) == 2

        async def end():
            ray.kill(new)

        return end

    def idiom(one, many):
        return measure(
            add_one=lambda value: one(actor.add_one.remote(value)),
            add_many=lambda values: many([actor.add_one.remote(value) for value in values]),
            read=lambda array: one(actor.read.remote(array)),
            rollout=lambda: one(actor.rollout.remote()),
            set_weights=lambda weights: one(actor.set_weights.remote(weights)),
        )

    try:
        return {
            "await": uvloop.run(idiom(lambda reference: reference, gather)),
            "ray.get": uvloop.run(idiom(get, get)),
            "sync": {"blocking": blocking_rate(lambda value: ray.get(actor.add_one.remote(value)))},
            # Ray keeps as many idle processes as it has CPUs, so only the first few actors start warm.
            "new": {"new_actor": uvloop.run(time_new_actors(first_result, 3))},
        }
    finally:
        ray.shutdown()


def compiled_graphs(cls, names):
    """Return each of those methods as a compiled graph of one node, on an actor of its own."""
    import ray
    from ray.dag import InputNode

    def method(name):
        actor = ray.remote(enable_task_events=False, num_cpus=0)(cls).remote()
        with InputNode() as given:
            graph = getattr(actor, name).bind(given).experimental_compile(_buffer_size_bytes=16 << 20)

        async def call(value=None):
            return ray.get(graph.execute(value))

        call.graph = graph
        return call

    methods = {name: method(name) for name in names}
    time.sleep(5)  # until Ray's other processes have started, it is ten times slower
    return methods


def ray_graph():
    import ray

    class Nodes(Work):
        def rollout(self, _):  # a node must have an input
            return super().rollout()

    ray.init(num_cpus=4, include_dashboard=False, log_to_driver=False, logging_level="ERROR")
    try:
        methods = compiled_graphs(Nodes, ("add_one", "read", "rollout", "set_weights"))
        graph = methods["add_one"].graph
        return {
            "ray.get": uvloop.run(measure(add_many=None, **methods)),
            "sync": {"blocking": blocking_rate(lambda value: ray.get(graph.execute(value)))},
        }
    finally:
        ray.shutdown()


def monarch_actor(cls):
    """Return an object whose methods call those of `cls`, in a process of its own."""
    from monarch.actor import Actor, endpoint, this_host

    def relay(method):
        async def asynchronous(self, *args):
            return await method(self.inner, *args)

        def plain(self, *args):
            return method(self.inner, *args)

        return endpoint(asynchronous if inspect.iscoroutinefunction(method) else plain)

    def construct(self):
        self.inner = cls()

    methods = {name: relay(each) for name, each in vars(cls).items() if not name.startswith("_")}
    hosted = type(cls.__name__, (Actor,), {"__init__": construct, **methods})
    actor = this_host().spawn_procs(per_host={"cpus": 1}).spawn(cls.__name__, hosted)
    return SimpleNamespace(**{name: getattr(actor, name).call_one for name in methods})


def monarch():
    actor = monarch_actor(Work)
    return {
        "await": uvloop.run(measure_methods(actor, await_each)),
        "sync": {"blocking": blocking_rate(lambda value: actor.add_one(value).get())},
    }


def xoscar():
    import xoscar as xo
    from xoscar_actor import XoscarWork

    async def main(use_uvloop):
        async with await xo.create_actor_pool(
            address="127.0.0.1", n_process=1, use_uvloop=use_uvloop
        ) as pool:
            (process,) = pool.sub_processes
            return await measure_methods(await xo.create_actor(XoscarWork, address=process), gather)

    return {"asyncio": asyncio.run(main(False)), "uvloop": uvloop.run(main(True))}


def on_dask_actor(measure):
    """Await `measure(actor)` on each kind of loop."""
    from distributed import Client, LocalCluster

    async def main():
        async with (
            LocalCluster(asynchronous=True, **DASK_OPTIONS) as cluster,
            Client(cluster, asynchronous=True) as client,
        ):
            return await measure(await client.submit(Work, actor=True))

    return {"asyncio": asyncio.run(main()), "uvloop": uvloop.run(main())}


def dask():
    from distributed import Client, LocalCluster

    results = on_dask_actor(lambda actor: measure_methods(actor, await_each))
    with LocalCluster(**DASK_OPTIONS) as cluster, Client(cluster) as client:
        actor = client.submit(Work, actor=True).result()
        return results | {"sync": {"blocking": blocking_rate(lambda value: actor.add_one(value).result())}}


def pyro5():
    import multiprocessing

    import Pyro5.api

    def serve(pipe):
        daemon = Pyro5.api.Daemon(host="127.0.0.1")
        pipe.send(str(daemon.register(Pyro5.api.expose(Work)())))
        daemon.requestLoop()

    Pyro5.config.SOCK_NODELAY = True
    context = multiprocessing.get_context("fork")
    ours, theirs = context.Pipe()
    server = context.Process(target=serve, args=(theirs,), daemon=True)
    server.start()
    uri, results = ours.recv(), {}
    for serializer in ("marshal", "msgpack"):  # its default, serpent, is slower than either
        with Pyro5.api.Proxy(uri) as proxy:
            proxy._pyroSerializer = serializer
            results[serializer] = {"blocking": blocking_rate(proxy.add_one)}
    server.kill()
    return results


RUNTIMES = {
    "asyncluster": ours,
    "Ray": ray,
    "Ray graph": ray_graph,
    "Monarch": monarch,
    "xoscar": xoscar,
    "Dask": dask,
    "Pyro5": pyro5,
}

if __name__ == "__main__":
    print(json.dumps(RUNTIMES[sys.argv[1]]()))
