"""A search that evotorch spreads over two actors."""

import torch
from evotorch import Problem
from evotorch.algorithms import SNES


def sphere(point):
    return torch.sum((point - 3) ** 2)


torch.manual_seed(0)
problem = Problem("min", sphere, solution_length=10, initial_bounds=(-1, 1), num_actors=2)
searcher = SNES(problem, stdev_init=1, popsize=40)
searcher.run(300)
assert len(problem.actors) == 2
assert torch.allclose(searcher.status["center"], torch.full((10,), 3.0), atol=0.01), searcher.status["center"]
print("sound")
