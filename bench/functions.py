"""Time one runtime's functions and refs, and print the figures as JSON: `python functions.py RUNTIME`."""

import concurrent.futures
import json
import multiprocessing
import resource
import statistics
import sys
import time

import numpy as np
from workloads import IN_FLIGHT, await_each, blocking_steps, rates

PROCESSES, ITEMS, CHAIN = 2, 5000, 200
BIG_ITEMS = 16 << 20  # of float32: 64 MiB
SMALL = {"step": 1, "scores": [0.5, 0.25]}
UNEVEN = [0] * 1000 + [1] * 4  # seconds
AMOUNTS = {"function_in_flight": IN_FLIGHT, "map": ITEMS, "chain": CHAIN}


def add_one(value):
    return value + 1


def pause(seconds):
    if seconds:
        time.sleep(seconds)


class Stage:
    def make(self):
        return np.ones(BIG_ITEMS, np.float32)

    def double(self, array):
        return 2 * array

    def read(self, array):
        return float(array.max())

    def add_one(self, value):
        return value + 1


def measure(*, one, many, mapped, chain=None, put=None, pipeline=None):
    """Each argument makes its calls in a runtime's blocking idiom, and returns the results."""

    def check(result, expected):
        assert result == expected

    steps = {
        "function": lambda: check(one(1), 2),
        "function_in_flight": lambda: check(many(range(IN_FLIGHT)), list(range(1, IN_FLIGHT + 1))),
        "map": lambda: check(list(mapped(add_one, range(ITEMS))), list(range(1, ITEMS + 1))),
        "chain": chain and (lambda: check(chain(), CHAIN)),
        "put": put and (lambda: put(SMALL)),
        "pipeline": pipeline and (lambda: check(pipeline(), 2.0)),
    }
    figures = {
        key: AMOUNTS.get(key, 1) * blocking_steps({key: step})[key] for key, step in steps.items() if step
    }
    many(range(IN_FLIGHT))
    began = time.perf_counter()
    list(mapped(pause, UNEVEN))
    return figures | {"uneven_map": time.perf_counter() - began}


def chained(call):
    value = 0
    for _ in range(CHAIN):
        value = call(value)
    return value


def peak_megabytes():
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1000


def ours():
    import asyncluster
    from asyncluster import sync

    blocking, function = sync.remote_function(add_one), asyncluster.remote_function(add_one)
    with_futures = sync.wrap(blocking, wait=False)

    async def awaited():
        plain, timed = (asyncluster.remote_class(Stage, n_cpu=0, timeout=each)() for each in (None, 60))
        rows = {
            "function": lambda: function(1),
            "method": lambda: plain.add_one(1),
            "timed": lambda: timed.add_one(1),
        }
        many = {
            "function_in_flight": function,
            "method_in_flight": plain.add_one,
            "timed_in_flight": timed.add_one,
        }
        figures = await rates(
            {key: (step, 1) for key, step in rows.items()}
            | {
                key: (lambda f=f: await_each([f(n) for n in range(IN_FLIGHT)]), IN_FLIGHT)
                for key, f in many.items()
            }
            | {"map": (lambda: function.map(range(ITEMS)), ITEMS)}
        )
        return figures

    def first_result(number):
        time.sleep(1)  # until the last process has been given back
        began = time.perf_counter()
        assert sync.remote_function(lambda: number)() == number
        return 1000 * (time.perf_counter() - began)

    with sync.connect(cpu_num=PROCESSES):
        a, b, c = (sync.remote_class(Stage, n_cpu=0)() for _ in range(3))
        before = peak_megabytes()
        for _ in range(10):
            c.read(b.double.ref(a.make.ref()))
        aside = {"pipeline_memory": peak_megabytes() - before}
        figures = measure(
            one=blocking,
            many=lambda values: [each.result() for each in [with_futures(value) for value in values]],
            mapped=lambda plain, items: (blocking if plain is add_one else sync.remote_function(plain)).map(
                items
            ),
            chain=lambda: chained(blocking.ref).result(),
            put=sync.put,
            pipeline=lambda: c.read(b.double.ref(a.make.ref())),
        )
        figures["first_result"] = statistics.median(map(first_result, range(5)))
        return {"sync": figures | aside, "await": asyncluster.run(awaited())}


def ray():
    import ray

    ray.init(num_cpus=PROCESSES, include_dashboard=False, log_to_driver=False, logging_level="ERROR")
    remote = {each: ray.remote(enable_task_events=False)(each).remote for each in (add_one, pause)}
    a, b, c = (ray.remote(enable_task_events=False, num_cpus=0)(Stage).remote() for _ in range(3))
    try:
        figures = measure(
            one=lambda value: ray.get(remote[add_one](value)),
            many=lambda values: ray.get([remote[add_one](value) for value in values]),
            mapped=lambda plain, items: ray.get([remote[plain](item) for item in items]),
            chain=lambda: ray.get(chained(remote[add_one])),
            put=ray.put,
            pipeline=lambda: ray.get(c.read.remote(b.double.remote(a.make.remote()))),
        )
        return {"ray.get": figures}
    finally:
        ray.shutdown()


def dask():
    from distributed import Client, LocalCluster

    options = {"n_workers": PROCESSES, "threads_per_worker": 1, "dashboard_address": None, "silence_logs": 50}
    with LocalCluster(**options) as cluster, Client(cluster) as client:

        def mapped(plain, items):
            return client.gather(client.map(plain, list(items), pure=False))

        figures = measure(
            one=lambda value: client.submit(add_one, value, pure=False).result(),
            many=lambda values: mapped(add_one, values),
            mapped=mapped,
            chain=lambda: chained(lambda value: client.submit(add_one, value, pure=False)).result(),
            put=lambda value: client.scatter([value], hash=False),
        )
        return {"futures": figures}


def pool():
    with multiprocessing.get_context("fork").Pool(PROCESSES) as processes:
        figures = measure(
            one=lambda value: processes.apply(add_one, [value]),
            many=lambda values: [
                each.get() for each in [processes.apply_async(add_one, [x]) for x in values]
            ],
            mapped=processes.imap,
        )
        return {"apply": figures}


def executor():
    with concurrent.futures.ProcessPoolExecutor(PROCESSES) as processes:
        figures = measure(
            one=lambda value: processes.submit(add_one, value).result(),
            many=lambda values: [each.result() for each in [processes.submit(add_one, x) for x in values]],
            mapped=processes.map,
        )
        return {"submit": figures}


RUNTIMES = {"asyncluster": ours, "Ray": ray, "Dask": dask, "Pool": pool, "ProcessPoolExecutor": executor}

if __name__ == "__main__":
    print(json.dumps(RUNTIMES[sys.argv[1]]()))
