"""Evolution strategies with `map`: only seeds and scores travel, and a free actor takes the next."""

import numpy as np

import asyncluster

SIZE, POPULATION, SIGMA, LEARNING_RATE = 20, 50, 0.1, 0.1


def noise(seed):
    return np.random.default_rng(seed).standard_normal(SIZE)


def fitness(weights):
    """Stands for an episode in a simulator. It is highest where every weight is 1."""
    return -np.sum((weights - 1) ** 2)


@asyncluster.remote_class(n_cpu=0.5)
class Evaluator:
    def set_weights(self, weights):
        self.weights = weights

    def compare(self, seed):
        step = SIGMA * noise(seed)
        return fitness(self.weights + step) - fitness(self.weights - step)


async def main():
    weights = np.zeros(SIZE)
    async with asyncluster.connect(), asyncluster.Group(Evaluator() for _ in range(2)) as evaluators:
        for generation in range(40):
            await evaluators.set_weights(weights)
            seeds = range(generation * POPULATION, (generation + 1) * POPULATION)
            gains = await evaluators.compare.map(seeds)
            slope = np.mean([gain * noise(seed) for gain, seed in zip(gains, seeds, strict=True)], axis=0)
            weights += LEARNING_RATE * slope / (2 * SIGMA)
            if generation % 10 == 9:
                print(f"generation {generation + 1}: distance {np.sqrt(-fitness(weights)):.2f}")


asyncluster.run(main())
