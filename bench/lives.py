"""Time one runtime's starts and restarts, and print the figures as JSON: `python lives.py RUNTIME`."""

import json
import os
import signal
import statistics
import sys
import time

import numpy as np
from workloads import await_each, rate

KILLS = 5


class Counter:
    def __init__(self, megabytes=0):
        self.count, self.weights = 0, np.zeros(0)
        self.size = megabytes * 250_000

    def fill(self):
        self.weights = np.random.default_rng(0).standard_normal(self.size, dtype=np.float32)

    def bump(self):
        self.count += 1
        return self.count

    def describe(self):
        return os.getpid(), len(self.weights)


def time_restarts(describe, expected_size):
    """Return the median milliseconds from `kill -9` to the next answer."""
    times = []
    for _ in range(KILLS):
        time.sleep(1.5)  # so that it does not count as crashing in a loop
        old, _ = describe()
        began = time.perf_counter()
        os.kill(old, signal.SIGKILL)
        new, size = describe()
        times.append(time.perf_counter() - began)
        assert new != old and size == expected_size
    return 1000 * statistics.median(times)


def start_rate(start, count):
    """Return actors a second, from creating all to the last one's first answer."""
    began = time.perf_counter()
    assert start(count) == [1] * count
    return count / (time.perf_counter() - began)


def ours():
    import asyncluster
    from asyncluster import sync

    remote = sync.remote_class(Counter, n_cpu=0)
    durable = remote.options(max_restarts=-1, retry_calls=True)

    def start(count):
        groups.append(sync.Group(sync.wrap(remote, wait=False)() for _ in range(count)))
        return groups[-1].bump().result()

    async def exactly_once():
        async with sync.unwrap(durable).options(checkpoint_every=1)() as counter:

            def burst(count):
                return rate(lambda: await_each([counter.bump() for _ in range(count)]), count)

            bursts = {f"durable_{count}": await burst(count) for count in (1000, 9000, 90_000)}
            return {"durable": await rate(counter.bump), **bursts}

    groups = []
    with sync.connect(cpu_num=2):
        with durable(10) as counter:
            counter.fill()
            sync.checkpoint(counter)
            results = {"restart": time_restarts(counter.describe, 2_500_000)}
        results |= asyncluster.run(exactly_once())
        for key, count in ("start_few", 20), ("start_many", 200):
            results[key] = start_rate(start, count)
            sync.kill(groups.pop())
    return {"": results}


def ray():
    import ray

    ray.init(num_cpus=2, include_dashboard=False, log_to_driver=False, logging_level="ERROR")
    remote = ray.remote(enable_task_events=False, num_cpus=0)(Counter)

    def start(count):
        actors.extend(remote.remote() for _ in range(count))
        return ray.get([actor.bump.remote() for actor in actors])

    try:
        counter = remote.options(max_restarts=-1, max_task_retries=-1).remote()
        results = {"restart": time_restarts(lambda: ray.get(counter.describe.remote()), 0)}
        # Its rate at 20 stands for both rows: 200 of its processes would take most of the memory.
        actors = []
        return {"": results | dict.fromkeys(["start_few", "start_many"], start_rate(start, 20))}
    finally:
        ray.shutdown()


RUNTIMES = {"asyncluster": ours, "Ray": ray}

if __name__ == "__main__":
    print(json.dumps(RUNTIMES[sys.argv[1]]()))
