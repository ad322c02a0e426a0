"""Time one runtime's gangs and reservations, and print the figures as JSON: `python gangs.py RUNTIME`."""

import itertools
import json
import os
import signal
import statistics
import subprocess
import sys
import tempfile
import time
import timeit
from functools import partial
from pathlib import Path

from workloads import blocking_steps

RANKS, KILLS = 4, 2  # a call is not sent again after a third death without a checkpoint
SLOT_CPUS = {"reserve": 0.01, "reserve_all": 1}
TIMED_RANKS, TIMED_STEPS = 2, 1500  # as many as there are cores here, so that a step's time says something


class Trainer:
    def __init__(self, folder):
        import torch

        torch.distributed.init_process_group("gloo")
        layers = torch.nn.Linear(256, 256), torch.nn.ReLU(), torch.nn.Linear(256, 256)
        self.model = torch.nn.parallel.DistributedDataParallel(torch.nn.Sequential(*layers))
        self.optimizer, self.inputs = torch.optim.SGD(self.model.parameters(), 0.001), torch.ones(64, 256)
        self.folder, self.rank = Path(folder), int(os.environ["RANK"])

    def step(self):
        self.optimizer.zero_grad()
        self.model(self.inputs).square().mean().backward()
        self.optimizer.step()

    def train(self, steps):
        """The last rank leaves word of its first step, and of a step's time. With 0 it never ends."""
        ends = []
        for _ in range(steps) if steps else itertools.count():
            self.step()
            ends.append(time.monotonic())
            if len(ends) == 1:
                self.leave_word("first", [os.getpid(), ends[0]])
        self.leave_word("step", quick_ms(b - a for a, b in itertools.pairwise(ends)))

    def leave_word(self, name, value):
        if self.rank == int(os.environ["WORLD_SIZE"]) - 1:
            (self.folder / "draft").write_text(json.dumps(value))
            (self.folder / "draft").rename(self.folder / name)


def take_word(path):
    deadline = time.monotonic() + 120
    while not path.exists():
        assert time.monotonic() < deadline, f"no word in {path}"
        time.sleep(0.01)
    value = json.loads(path.read_text())
    path.unlink()
    return value


def time_recoveries(folder):
    (pid, _), seconds = take_word(folder / "first"), []
    for _ in range(KILLS):
        time.sleep(1.5)
        killed_at = time.monotonic()
        os.kill(pid, signal.SIGKILL)
        pid, stepped_at = take_word(folder / "first")
        seconds.append(stepped_at - killed_at)
    return statistics.median(seconds)


def time_reservations(reserve):
    return {key: blocking_steps({key: partial(reserve, cpus)})[key] for key, cpus in SLOT_CPUS.items()}


def quick_ms(seconds):
    """The first decile: what else the machine does only ever adds to a step's time."""
    return 1000 * statistics.quantiles(seconds, n=10)[0]


def ours(folder):
    from asyncluster import sync

    remote = sync.remote_class(Trainer, max_restarts=-1, retry_calls=True, wait=False)
    with sync.LocalCluster(RANKS, preload=["torch._dynamo"]) as cluster:
        with sync.gang(remote, TIMED_RANKS, args=(folder,)) as trainers:
            trainers.train(TIMED_STEPS).result()
            figures = {"ddp_step": take_word(folder / "step")}
            times = timeit.repeat(lambda: trainers.step().result(), number=1, repeat=TIMED_STEPS)
        (folder / "first").unlink()
        trainers = sync.gang(remote, RANKS, args=(folder,))
        training = trainers.train(0)
        figures["gang_restart"] = time_recoveries(folder)
        training.cancel()
        sync.kill(trainers)
        assert cluster.client.status().vacant_cpus == RANKS
    with sync.connect(cpu_num=RANKS):
        figures |= time_reservations(lambda cpus: sync.reserve([{"n_cpu": cpus}] * RANKS).release())
    return {
        "": figures,
        "aside: each step called by the script": {"ddp_step": quick_ms(times)},
    }


def torchrun(folder):
    def start(ranks, steps):
        flags = "--master-addr=127.0.0.1", f"--nproc-per-node={ranks}", f"--max-restarts={KILLS}"
        command = sys.executable, "-m", "torch.distributed.run", *flags, __file__, "rank", folder, str(steps)
        # Without a store of their own, restarted ranks find the addresses of the dead ones.
        environment = {**os.environ, "GLOO_SOCKET_IFNAME": "lo", "TORCH_DISABLE_SHARE_RDZV_TCP_STORE": "1"}
        return subprocess.Popen(command, env=environment, stdout=sys.stderr)

    assert start(TIMED_RANKS, TIMED_STEPS).wait() == 0
    figures = {"ddp_step": take_word(folder / "step")}
    (folder / "first").unlink()
    with start(RANKS, 0) as agent:
        try:
            return {"": figures | {"gang_restart": time_recoveries(folder)}}
        finally:
            agent.terminate()


def ray(_):
    import ray

    def reserve(cpus):
        group = ray.util.placement_group([{"CPU": cpus}] * RANKS)
        assert group.wait(60)  # quicker than `ready`, which runs a task
        ray.util.remove_placement_group(group)

    ray.init(num_cpus=RANKS, include_dashboard=False, log_to_driver=False, logging_level="ERROR")
    try:
        return {"": time_reservations(reserve)}
    finally:
        ray.shutdown()


RUNTIMES = {"asyncluster": ours, "torchrun": torchrun, "Ray": ray}

if __name__ == "__main__" and sys.argv[1] == "rank":
    Trainer(sys.argv[2]).train(int(sys.argv[3]))
elif __name__ == "__main__":
    with tempfile.TemporaryDirectory() as name:
        print(json.dumps(RUNTIMES[sys.argv[1]](Path(name))))
