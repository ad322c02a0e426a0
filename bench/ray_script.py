"""A Ray program, which `run-ray` times on Ray and on asyncluster. It prints its rates as JSON."""

import asyncio
import json
import sys
import time

began = time.perf_counter()

import numpy as np  # noqa: E402
import ray  # noqa: E402
import ray.util.queue  # noqa: E402

SECONDS = 1.0
QUIET = {"enable_task_events": False}


@ray.remote(**QUIET)
def add_one(value):
    return value + 1


@ray.remote(**QUIET)
def peak(array):
    return int(array.max())


@ray.remote(num_returns=2, **QUIET)
def pair():
    return 1, 2


@ray.remote(**QUIET)
def numbers(count):
    for number in range(count):  # noqa: UP028, since Ray sends into a generator
        yield number


@ray.remote(**QUIET)
class Actor:
    def __init__(self):
        self.frames = np.ones(16 << 20, np.uint8)

    def add_one(self, value):
        return value + 1

    def peak(self, array):
        return int(array.max())

    def render(self):
        return self.frames


@ray.remote(**QUIET)
class Bare:
    def add_one(self, value):
        return value + 1


@ray.remote(**QUIET)
class AsyncActor:
    async def add_one(self, value):
        return value + 1


def rate(work, expected, count=1):
    def repeat(seconds):
        start, rounds = time.perf_counter(), 0
        while (elapsed := time.perf_counter() - start) < seconds:
            assert work() == expected
            rounds += 1
        return count * rounds / elapsed

    assert work() == expected
    repeat(SECONDS / 4)
    return repeat(SECONDS)


def chain(length):
    ref = 0
    for _ in range(length):
        ref = add_one.remote(ref)
    return ray.get(ref)


def drain(refs):
    total = 0
    while refs:
        ready, refs = ray.wait(refs)
        total += ray.get(ready[0])
    return total


async def awaited(actor):
    return sum([await actor.add_one.remote(0) for _ in range(200)])


def main():
    ray.init(num_cpus=2, include_dashboard=False)
    assert ray.get(Bare.remote().add_one.remote(1)) == 2
    rates = {"import to first result": 1 / (time.perf_counter() - began)}
    actor, second, on_loop, threaded = (
        Actor.remote(),
        Actor.remote(),
        AsyncActor.remote(),
        Bare.options(max_concurrency=4).remote(),
    )
    small, large = np.ones(1 << 20, np.uint8), np.ones(100 << 20, np.uint8)
    shared, queue = ray.put(large), ray.util.queue.Queue()
    rows = {
        "actor calls, one at a time": (lambda: ray.get(actor.add_one.remote(1)), 2),
        "actor calls, 1,000 in flight": (
            lambda: sum(ray.get([actor.add_one.remote(0) for _ in range(1000)])),
            1000,
            1000,
        ),
        "actor calls, awaited": (lambda: asyncio.run(awaited(actor)), 200, 200),
        "async actor calls": (lambda: ray.get(on_loop.add_one.remote(1)), 2),
        "threaded actor calls": (lambda: ray.get(threaded.add_one.remote(1)), 2),
        "functions, one at a time": (lambda: ray.get(add_one.remote(1)), 2),
        "functions, 1,000 in flight": (
            lambda: sum(ray.get([add_one.remote(0) for _ in range(1000)])),
            1000,
            1000,
        ),
        "functions, 200 in a chain": (lambda: chain(200), 200, 200),
        "functions, 200 taken by `wait`": (lambda: drain([add_one.remote(0) for _ in range(200)]), 200, 200),
        "functions with two results": (lambda: ray.get(pair.remote()), [1, 2]),
        "a generator's items, 1,000 each": (lambda: len(ray.get(list(numbers.remote(1000)))), 1000, 1000),
        "a generator's items, one each": (lambda: ray.get(list(numbers.remote(1))), [0]),
        "`put` and `get` of a number": (lambda: ray.get(ray.put(1)), 1),
        "a queue's `put` and `get`": (lambda: queue.put(1) or queue.get(), 1),
        "1 MiB argument": (lambda: ray.get(actor.peak.remote(small)), 1),
        "16 MiB result": (lambda: ray.get(actor.render.remote()).max(), 1),
        "16 MiB from actor to actor": (lambda: ray.get(second.peak.remote(actor.render.remote())), 1),
        "100 MiB, `put` and read by a function": (lambda: ray.get(peak.remote(ray.put(large))), 1),
        "100 MiB, read again by a function": (lambda: ray.get(peak.remote(shared)), 1),
        "100 MiB, read again by `get`": (lambda: ray.get(shared).max(), 1),
        "100 MiB, `get` without reading": (lambda: ray.get(shared)[0], 1),
        "new actors": (lambda: ray.get(Bare.remote().add_one.remote(1)), 2),
    }
    rates |= {name: rate(*row) for name, row in rows.items() if all(word in name for word in sys.argv[1:])}
    ray.shutdown()
    print(json.dumps(rates))


if __name__ == "__main__":
    main()
