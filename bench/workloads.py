"""The workloads, and how each is timed. Every runtime gets the same actor, values and checks."""

import asyncio
import functools
import os
import time

import numpy as np

IN_FLIGHT = 1000
ACTORS = 8
WARM_UP_SECONDS = 0.3
TURNS = 10
SECONDS = float(os.environ.get("BENCH_SECONDS", "1"))


def make_rollout():
    """2.8 MB: 100 steps of four stacked 84x84 frames, with their actions and rewards."""
    rng = np.random.default_rng(0)
    return {
        "observations": rng.integers(0, 256, (100, 4, 84, 84), dtype=np.uint8),
        "actions": rng.integers(0, 18, 100),
        "rewards": rng.random(100, dtype=np.float32),
    }


def make_weights():
    """6.5 MB in 100 arrays."""
    rng = np.random.default_rng(0)
    return {f"layer{index}": rng.random((128, 128), dtype=np.float32) for index in range(100)}


def make_array():
    """1 MiB."""
    return np.random.default_rng(0).random(1 << 18, dtype=np.float32)


def make_policy():
    """11 MB in 21 arrays."""
    rng = np.random.default_rng(0)
    return {f"layer{index}": rng.random((256, 512), dtype=np.float32) for index in range(21)}


def make_cartpole():
    import gymnasium

    return gymnasium.make("CartPole-v1")


class Work:
    def __init__(self):
        self.stored = self.env = None

    def add_one(self, value):
        return value + 1

    def read(self, array):
        return float(array.max())

    def rollout(self):
        if self.stored is None:
            self.stored = make_rollout()
        return self.stored

    def set_weights(self, weights):
        self.weights = weights
        return self.read_all(weights)

    def read_all(self, weights):
        return max(float(array.max()) for array in weights.values())

    def step(self, action):
        if self.env is None:
            self.env = make_cartpole()
            self.env.reset()
        seen, reward, fell, cut, _ = self.env.step(action)
        if fell or cut:
            seen, _ = self.env.reset()
        return seen, reward, fell or cut


async def rate(step, per_step=1):
    """Await `step()` over and over, after a warm-up, and return operations per second."""
    return (await rates({"": (step, per_step)}))[""]


async def rates(rows):
    """As `rate`, for each `(step, per_step)` in a dict. They take short turns, so that their ratios hold."""
    for step, _ in rows.values():
        for _ in range(3):  # the first may import things, or fault memory in
            await step()
    for seconds, turns in ((WARM_UP_SECONDS, 1), (SECONDS, TURNS)):
        counts, times = dict.fromkeys(rows, 0), dict.fromkeys(rows, 0.0)
        for key, (step, per_step) in list(rows.items()) * turns:
            began = time.perf_counter()
            while (elapsed := time.perf_counter() - began) < seconds / turns:
                await step()
                counts[key] += per_step
            times[key] += elapsed
    return {key: counts[key] / times[key] for key in rows}


def blocking_rate(add_one):
    return blocking_rates({"": add_one})[""]


def blocking_rates(calls):
    def check(add_one):
        assert add_one(1) == 2

    return blocking_steps({key: functools.partial(check, add_one) for key, add_one in calls.items()})


def blocking_steps(steps):
    """As `rates`, for plain functions, without a loop."""
    for seconds, turns in ((WARM_UP_SECONDS, 1), (SECONDS, TURNS)):
        counts, times = dict.fromkeys(steps, 0), dict.fromkeys(steps, 0.0)
        for key, step in list(steps.items()) * turns:
            began = time.perf_counter()
            while (elapsed := time.perf_counter() - began) < seconds / turns:
                step()
                counts[key] += 1
            times[key] += elapsed
    return {key: counts[key] / times[key] for key in steps}


async def await_each(calls):
    """For runtimes whose calls are sent when made, and so need no `gather` to be in flight together."""
    return [await call for call in calls]


async def measure(*, add_one, add_many, read, rollout, set_weights):
    """Time the awaited rows. Each argument makes one call (`add_many`: a batch) in a runtime's idiom."""
    array, weights, local = make_array(), make_weights(), Work()
    in_array, in_weights, in_rollout = (
        local.read(array),
        local.read_all(weights),
        local.read_all(make_rollout()),
    )
    expected = list(range(1, IN_FLIGHT + 1))

    async def one():
        assert await add_one(1) == 2

    async def many():
        assert list(await add_many(range(IN_FLIGHT))) == expected

    async def send_array():
        assert await read(array) == in_array

    async def fetch_rollout():
        assert local.read_all(await rollout()) == in_rollout

    async def send_weights():
        assert await set_weights(weights) == in_weights

    return {
        "awaited": await rate(one),
        **({"in_flight": await rate(many, IN_FLIGHT)} if add_many else {}),
        "array": await rate(send_array, array.nbytes / 1e9),
        "rollout": await rate(fetch_rollout),
        "weights": await rate(send_weights),
    }


async def time_new_actors(first_result, count):
    """Return the median milliseconds of `first_result()`, which gives a function that ends its actor."""

    times = []
    for _ in range(count):
        await asyncio.sleep(0.05)  # the row is about a worker that is warm, not one that is refilling
        began = time.perf_counter()
        end = await first_result()
        times.append(time.perf_counter() - began)
        await end()
    return 1000 * float(np.median(times))
