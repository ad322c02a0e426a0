"""PPO on CartPole: actors play, this script learns, and the cluster's store keeps the checkpoints.

Needs torch, gymnasium and matplotlib. Stop it at any time; the next run goes on from the last checkpoint.
"""

import argparse
import os
import time

import gymnasium as gym
import numpy as np
import torch
from matplotlib.figure import Figure
from torch import nn

import asyncluster

ENVIRONMENTS, STEPS = 8, 128  # for each actor, in each iteration
GAMMA, LAMBDA, GOAL = 0.99, 0.95, 475


def network(outputs):
    return nn.Sequential(nn.Linear(4, 64), nn.Tanh(), nn.Linear(64, 64), nn.Tanh(), nn.Linear(64, outputs))


def make_model():
    return nn.ModuleDict({"policy": network(2), "value": network(1)})


@asyncluster.remote_class(max_restarts=3, retry_calls=True)
class Player:
    def __init__(self):
        self.model = make_model()
        self.envs = [
            gym.wrappers.RecordEpisodeStatistics(gym.make("CartPole-v1")) for _ in range(ENVIRONMENTS)
        ]
        self.seen = np.stack([env.reset()[0] for env in self.envs])

    @torch.no_grad()
    def play(self, weights):
        """Return a rollout, and the returns of the episodes that ended in it."""
        self.model.load_state_dict(weights)
        steps, returns = [], []
        for _ in range(STEPS):
            before, after = torch.tensor(self.seen), self.seen.copy()
            choice = torch.distributions.Categorical(logits=self.model.policy(before))
            actions, fell, ended = choice.sample(), np.zeros(ENVIRONMENTS), np.zeros(ENVIRONMENTS)
            for i, env in enumerate(self.envs):
                after[i], _, fell[i], cut, info = env.step(int(actions[i]))
                self.seen[i], ended[i] = after[i], fell[i] or cut
                if ended[i]:
                    returns.append(float(info["episode"]["r"]))
                    self.seen[i] = env.reset()[0]
            outcome = [torch.tensor(each, dtype=torch.float32) for each in (after, fell, ended)]
            steps.append((before, actions, choice.log_prob(actions), *outcome))
        before, actions, log_probs, after, fell, ended = map(torch.stack, zip(*steps, strict=True))
        value, next_value = self.model.value(before)[..., 0], self.model.value(after)[..., 0]
        advantage = (
            (1 - GAMMA) + GAMMA * next_value * (1 - fell) - value
        )  # rewards scaled so values stay below 1
        for t in reversed(range(STEPS - 1)):
            advantage[t] += GAMMA * LAMBDA * (1 - ended[t]) * advantage[t + 1]
        return [
            each.flatten(0, 1) for each in (before, actions, log_probs, advantage, advantage + value)
        ], returns


def learn(model, optimizer, rollouts):
    seen, actions, log_probs, advantage, target = map(torch.cat, zip(*rollouts, strict=True))
    advantage = (advantage - advantage.mean()) / (advantage.std() + 1e-8)
    for _ in range(8):
        for batch in torch.randperm(len(seen)).split(256):
            choice = torch.distributions.Categorical(logits=model.policy(seen[batch]))
            ratio = (choice.log_prob(actions[batch]) - log_probs[batch]).exp()
            gain = torch.min(ratio * advantage[batch], ratio.clamp(0.8, 1.2) * advantage[batch])
            error = (model.value(seen[batch])[:, 0] - target[batch]).square()
            optimizer.zero_grad()
            (error - gain).mean().backward()
            optimizer.step()


def draw(curve, path):
    figure = Figure(figsize=(6, 3.5), layout="constrained")
    axes = figure.subplots(subplot_kw={"xlabel": "iteration", "ylabel": "mean return, last 100 episodes"})
    axes.plot(range(1, len(curve) + 1), curve)
    axes.axhline(GOAL, color="grey", linestyle=":")
    figure.savefig(path)


async def main(actors, iterations):
    torch.set_num_threads(1)
    model, began = make_model(), time.monotonic()
    optimizer, returns, curve = torch.optim.Adam(model.parameters(), lr=1e-3), [], []
    folder = None if os.environ.get("ASYNCLUSTER_ADDRESS") else "checkpoints"
    async with asyncluster.connect(store=folder) as client:
        if client.store is None:
            raise SystemExit("this cluster has no store; start its master with --store DIR")
        if await client.store.exists("cartpole"):
            saved = await client.store.get("cartpole")
            model.load_state_dict(saved["model"])
            optimizer.load_state_dict(saved["optimizer"])
            returns, curve = saved["returns"], saved["curve"]
            print(f"resuming after iteration {len(curve)}")
        async with asyncluster.Group(Player() for _ in range(actors)) as players:
            while len(curve) < iterations and not (curve and curve[-1] >= GOAL):
                rollouts, new_returns = zip(*await players.play(model.state_dict()), strict=True)
                learn(model, optimizer, rollouts)
                returns = [*returns, *(each for some in new_returns for each in some)][-100:]
                curve.append(float(np.mean(returns)))
                state = {"model": model.state_dict(), "optimizer": optimizer.state_dict()}
                await client.store.add({**state, "returns": returns, "curve": curve}, name="cartpole")
                await client.store.prune("cartpole", keep=2)
                seconds = time.monotonic() - began
                print(f"iteration {len(curve)}: mean return {curve[-1]:.0f} after {seconds:.0f} s")
    draw(curve, "cartpole.png")
    print("the learning curve is in cartpole.png")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--actors", type=int, default=2)
    parser.add_argument(
        "--iterations", type=int, default=300, help=f"it stops earlier at a mean return of {GOAL}"
    )
    asyncluster.run(main(**vars(parser.parse_args())))
