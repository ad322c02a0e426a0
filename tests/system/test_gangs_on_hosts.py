"""examples/ddp.py on two hosts in network namespaces, whose names do not lead to their addresses."""

import contextlib
import json
import os
import random
import signal
import sys
import time

import psutil
import pytest
from lan import Lan
from support import (
    ROOT,
    eventually,
    master_process,
    read_until,
    run,
    run_script,
    started,
    worker_process,
    write,
)

pytestmark = pytest.mark.timeout(400)

PRELOAD = "--preload", "torch._dynamo"  # which the first optimizer would import

DRIVER = """
    import hashlib, json, os, pathlib, sys, time
    sys.path.insert(0, sys.argv[1])
    from ddp import Trainer as Base, dist, sync

    mode, steps, folder = sys.argv[3], int(sys.argv[4]), pathlib.Path(sys.argv[5])

    def note(what):
        (folder / f"rank{dist.get_rank()}").write_text(json.dumps([os.getpid(), what]))

    @sync.remote_class(max_restarts=-1, retry_calls=True, checkpoint_every=1 if mode == "steps" else None)
    class Trainer(Base):
        def step(self):
            note(self.steps)
            if (folder / "slow").exists():
                time.sleep(0.01 if mode == "steps" else 0.002)
            return super().step()

        def digest(self):
            weights = b"".join(each.detach().numpy().tobytes() for each in self.model.parameters())
            return self.steps, hashlib.sha1(weights).hexdigest()

    with sync.connect(sys.argv[2]), sync.gang(Trainer, 2, placement="one_per_machine") as trainers:
        if mode == "steps":
            for _ in range(steps):
                trainers.step()
        else:
            trainers.train(steps)
        print("done", sync.info(trainers[0]).restarts, json.dumps(trainers.digest()))
"""


class Site:
    def __init__(self, lan, stack, folder):
        self.lan, self.stack, self.folder = lan, stack, folder
        self.start_master()
        self.workers = {host: self.start_worker(host) for host in "ab"}

    def start_master(self):
        flags = "--host", "0.0.0.0", "--store", self.folder / "store"
        self.master = self.stack.enter_context(master_process(*flags, port=8010, prefix=self.lan.on("head")))

    def start_worker(self, host):
        flags = "--cpu-num", 1, *PRELOAD
        return self.stack.enter_context(worker_process(self.master.address, *flags, prefix=self.lan.on(host)))

    def command(self, mode, steps):
        script = write(self.folder / "driver.py", DRIVER)
        return self.lan.on(
            "head", sys.executable, script, ROOT / "examples", self.master.address, mode, steps, self.folder
        )

    def rank(self, rank):
        """Return its pid and step."""
        with contextlib.suppress(FileNotFoundError, ValueError):
            return json.loads((self.folder / f"rank{rank}").read_text())
        return None, -1

    def has_passed(self, step):
        pid, now = self.rank(0)
        return now >= step and psutil.pid_exists(pid) and pid

    def strike(self, what, rng):
        if what == "master":
            self.master.kill()
            self.master.wait()
            self.start_master()
        elif what == "worker":
            self.workers[host := rng.choice("ab")].kill()
            self.workers[host] = self.start_worker(host)
        else:
            with contextlib.suppress(ProcessLookupError):
                os.kill(eventually(lambda: self.rank(what)[0]), signal.SIGKILL)


@pytest.fixture
def site(monkeypatch, tmp_path):
    monkeypatch.setenv("ASYNCLUSTER_SHARED_MEMORY", "0")
    addresses = {host: f"10.80.0.{number}" for number, host in enumerate(["head", "a", "b"], 1)}
    with Lan(addresses).running() as lan, contextlib.ExitStack() as stack:
        yield Site(lan, stack, tmp_path)


@pytest.mark.parametrize(("mode", "steps"), [("steps", 250), ("train", 1500)])
def test_the_weights_are_those_of_an_undisturbed_run_whatever_is_killed(site, mode, steps):
    """With a checkpoint after each step, most kills land in one. In `train`, half are aimed at one."""
    rng = random.Random(seed := int(os.environ.get("GANG_SEED", "0")))
    undisturbed = run(site.command(mode, steps), cwd=site.folder, timeout=120).stdout
    expected = undisturbed.split("done 0 ")[1].splitlines()[0]
    (site.folder / "slow").touch()
    (site.folder / "rank0").unlink()
    strikes = [0, 1, 0, 1, 1, "worker", "master", "master"]
    rng.shuffle(strikes)
    with started(site.command(mode, steps), cwd=site.folder) as driver:
        for number, what in enumerate(strikes, 1):
            step = number * steps // (len(strikes) + 2)
            eventually(lambda step=step: site.has_passed(step) or driver.poll() is not None, seconds=90)
            time.sleep(rng.random() * (0.03 if number % 2 else 0.003))
            site.strike(what, rng)
            if what == "master" and number % 2:
                site.strike(rng.randint(0, 1), rng)
        restarts, digests = read_until(driver, r"done (\d+) (.*)").groups()
    assert digests == expected and int(restarts) >= 5, f"with seed {seed}"
    first, second = json.loads(digests)
    assert first == second and first[0] == steps


def test_the_example_runs_and_goes_on(tmp_path):
    outputs = [
        run([sys.executable, ROOT / "examples/ddp.py"], cwd=tmp_path, timeout=100).stdout for _ in range(2)
    ]
    assert "from step 0 to 500" in outputs[0] and "from step 500 to 500" in outputs[1]


def test_fsdp_and_torchs_own_checkpoints_work_in_a_gang(tmp_path):
    script = """
        import torch, torch.distributed as dist, torch.distributed.checkpoint as dcp
        from torch.distributed.fsdp import fully_shard
        from asyncluster import sync

        @sync.remote_class(max_restarts=1)
        class Trainer:
            def __init__(self):
                dist.init_process_group()
                torch.manual_seed(0)
                self.model = fully_shard(torch.nn.Linear(8, 8))

            def step(self):
                self.model(torch.ones(2, 8)).square().sum().backward()
                torch.optim.SGD(self.model.parameters(), 0.1).step()

            def weight(self):
                return self.model.weight.full_tensor().tolist()

            def save(self):
                dcp.save(self.model.state_dict(), checkpoint_id="saved")

            def load(self):
                dcp.load(self.model.state_dict(), checkpoint_id="saved")

            def state_dict(self):
                return {name: each.to_local() for name, each in self.model.state_dict().items()}

            def load_state_dict(self, shards):
                for name, shard in self.state_dict().items():
                    shard.copy_(shards[name])

        with sync.connect(cpu_num=3, echo=False):
            with sync.gang(Trainer, 2) as trainers:
                untrained = trainers.weight()[0]
                trainers.step(), trainers.save(), sync.checkpoint(trainers)
                trained = trainers.weight()[0]
                sync.restart(trainers)
                print(untrained != trained == trainers.weight()[1])
            with sync.gang(Trainer, 3) as others:
                others.load()
                print(others.weight()[2] == trained)
    """
    assert run_script(tmp_path, script, timeout=200).split() == ["True", "True"]
