"""Four CartPoles in tianshou's `RayVectorEnv` do just what they do in this process."""

import gymnasium
import numpy as np
from tianshou.env import DummyVectorEnv, RayVectorEnv


def play(kind):
    envs, random, seen = kind([lambda: gymnasium.make("CartPole-v1")] * 4), np.random.default_rng(0), []
    envs.reset(seed=0)
    for _ in range(2000):
        observations, _, terminated, truncated, _ = envs.step(random.integers(2, size=4))
        seen.append(observations)
        if len(ended := np.flatnonzero(terminated | truncated)):
            envs.reset(ended)
    envs.close()
    return np.stack(seen)


assert np.array_equal(play(RayVectorEnv), play(DummyVectorEnv))
print("sound")
