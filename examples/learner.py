"""Fit a line by asynchronous gradient descent: workers call a named learner through its handle."""

import asyncio

import numpy as np

import asyncluster


@asyncluster.remote_class(n_cpu=0)
class Learner:
    def __init__(self):
        self.weights = np.zeros(3)

    def step(self, gradient):
        self.weights -= 0.05 * gradient
        return self.weights


@asyncluster.remote_class(n_cpu=0.5, max_memory="1GiB")
class Trainer:
    def __init__(self, seed):
        self.rng = np.random.default_rng(seed)

    async def train(self, steps):
        learner = await asyncluster.get_actor("learner")
        weights = await learner.weights
        for _ in range(steps):
            x = self.rng.normal(size=(32, 3))
            y = x @ [2.0, -3.0, 0.5]
            weights = await learner.step(x.T @ (x @ weights - y) / len(x))


async def main():
    async with asyncluster.connect(), Learner.options(name="learner")() as learner:
        await asyncio.gather(*(Trainer(seed).train(500) for seed in range(2)))
        print("weights:", (await learner.weights).round(2).tolist())


asyncluster.run(main())
