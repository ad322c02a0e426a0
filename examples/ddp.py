"""Data-parallel training on a gang. Kill any rank, or this script: it goes on from its last checkpoint."""

import torch
import torch.distributed as dist

from asyncluster import sync


@sync.remote_class(name="ddp", restore=True, max_restarts=-1, retry_calls=True)
class Trainer:
    def __init__(self):
        dist.init_process_group()
        torch.manual_seed(0)
        layers = torch.nn.Linear(16, 64), torch.nn.Tanh(), torch.nn.Linear(64, 1)
        self.model = torch.nn.parallel.DistributedDataParallel(torch.nn.Sequential(*layers))
        self.optimizer, self.steps = torch.optim.Adam(self.model.parameters()), 0

    def step(self):
        torch.manual_seed(self.steps * dist.get_world_size() + dist.get_rank())
        inputs = torch.randn(32, 16)
        loss = (self.model(inputs) - inputs.sum(1, keepdim=True).sin()).square().mean()
        self.optimizer.zero_grad()
        loss.backward()
        self.optimizer.step()
        self.steps += 1
        return loss.item()

    def train(self, steps):
        while self.steps < steps:
            self.step()
            if self.steps % 50 == 0:
                sync.checkpoint_here()
        return self.steps

    def state_dict(self):
        return {
            "model": self.model.state_dict(),
            "optimizer": self.optimizer.state_dict(),
            "steps": self.steps,
        }

    def load_state_dict(self, state):
        self.model.load_state_dict(state["model"])
        self.optimizer.load_state_dict(state["optimizer"])
        self.steps = state["steps"]


if __name__ == "__main__":
    with sync.connect(store="ddp-store"), sync.gang(Trainer, 2) as trainers:
        print("from step", trainers.steps[0], "to", trainers.train(500)[0])
