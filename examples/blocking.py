"""Estimate pi without async: futures run the samplers in parallel, and a plain handle keeps the tally."""

import random

from asyncluster import sync


@sync.remote_class(wait=False, n_cpu=0.5)
class Sampler:
    def count_hits(self, darts):
        return sum(random.random() ** 2 + random.random() ** 2 <= 1 for _ in range(darts))


@sync.remote_class(n_cpu=0)
class Tally:
    hits = darts = 0

    def add(self, hits, darts):
        self.hits += hits
        self.darts += darts

    @property
    def pi(self):
        return 4 * self.hits / self.darts


with sync.connect():
    tally, samplers = Tally(), [Sampler(), Sampler()]
    for future in [sampler.count_hits(200_000) for sampler in samplers for _ in range(10)]:
        tally.add(future.result(), 200_000)
    print(f"pi is about {tally.pi:.2f}")
