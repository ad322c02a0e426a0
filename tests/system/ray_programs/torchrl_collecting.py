"""TorchRL's `RayCollector` plays with weights that change, and its `RayReplayBuffer` keeps the frames."""

import torch
from tensordict.nn import TensorDictModule
from torchrl.collectors.distributed import RayCollector
from torchrl.data import RayReplayBuffer
from torchrl.envs import PendulumEnv


class Constant(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.torque = torch.nn.Parameter(torch.zeros(1))

    def forward(self, angle):
        return self.torque.expand(*angle.shape, 1).clone()


policy = TensorDictModule(constant := Constant(), in_keys=["th"], out_keys=["action"])
collector = RayCollector(
    [PendulumEnv] * 2,
    policy,
    frames_per_batch=100,
    total_frames=1000,
    sync=True,
    ray_init_config={"num_cpus": 3, "include_dashboard": False},
    remote_configs={"num_cpus": 1, "num_gpus": 0},
)
buffer = RayReplayBuffer(batch_size=32)
for round_, batch in enumerate(collector):
    assert batch.numel() == 100 and torch.allclose(batch["action"], torch.tensor(round_ / 10))
    buffer.extend(batch.reshape(-1))
    constant.torque.data.fill_((round_ + 1) / 10)
    collector.update_policy_weights_()
assert len(buffer) == 1000 and buffer.sample()["action"].shape == (32, 1)
collector.shutdown()
print("sound")
