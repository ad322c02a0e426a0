"""Data-parallel SGD: two trainers send their gradients to a parameter server, which steps on the mean."""

import asyncio

import torch

import asyncluster
from asyncluster.paramserver import listen_and_serve, send


@asyncluster.remote_class
class Trainer:
    def __init__(self, seed):
        torch.manual_seed(seed)
        self.model = torch.nn.Linear(3, 1)

    async def train(self, address, steps):
        self.model.load_state_dict(await send(address))
        for _ in range(steps):
            x = torch.randn(32, 3)
            y = x @ torch.tensor([[2.0], [-3.0], [0.5]]) + 1
            self.model.zero_grad()
            torch.nn.functional.mse_loss(self.model(x), y).backward()
            gradients = {name: p.grad for name, p in self.model.named_parameters()}
            self.model.load_state_dict(await send(address, gradients))


async def main():
    async with asyncluster.connect():
        trainers = [Trainer(seed) for seed in range(2)]
        async with listen_and_serve(
            "127.0.0.1:0",
            params=torch.nn.Linear(3, 1).named_parameters(),
            optimizer=lambda ps: torch.optim.SGD(ps, lr=0.1, momentum=0.5),
            fan_in=len(trainers),
        ) as server:
            await asyncio.gather(*(trainer.train(server.address, 100) for trainer in trainers))
        print(f"after {server.steps} steps:", server.params["weight"].double().round(decimals=2).tolist())


asyncluster.run(main())
