"""Time a parameter-server round with two trainers and 11 MB, on asyncluster, Ray and gloo.

Start it with `run-paramserver`. In a round each trainer hands over its gradients, torch's SGD steps
once on their mean, and each trainer copies the new parameters into its own tensors.
"""

import argparse
import asyncio
import itertools
import json
import os
import platform
import statistics
import sys
import tempfile
import time
import warnings
from collections import defaultdict
from importlib.metadata import version

from compare import OURS, run_once

os.environ |= {"OMP_NUM_THREADS": "1", "GLOO_SOCKET_IFNAME": "lo"}  # inherited by every process

import torch

TRAINERS = 2
WARM_UP, TIMED = 5, 20  # steps
RATE = 2**-10  # a power of two, so that the expected parameters are exact
THREADS = (1, 2)  # for torch in the server, which works while the trainers wait
LAYOUTS = {
    "84 tensors": [(256, 256), (256,)] * 42,
    "one tensor": [(42 * 257 * 256,)],
}


def filled(layout, value):
    return {f"p{n}": torch.full(shape, float(value)) for n, shape in enumerate(LAYOUTS[layout])}


def sgd(params):
    return torch.optim.SGD(params, lr=RATE)


def flatten(tensors, out):
    return torch.cat([tensor.view(-1) for tensor in tensors.values()], out=out)


def views_of(flat, like):
    pieces = flat.split([tensor.numel() for tensor in like.values()])
    return {
        name: piece.view(tensor.shape) for (name, tensor), piece in zip(like.items(), pieces, strict=True)
    }


class Replica:
    """Gradients and parameters as a trainer has them."""

    def prepare(self, layout, rank, packed=False):
        warnings.filterwarnings("ignore", "The given NumPy array is not writable")
        self.gradients, self.params = filled(layout, 1 + 2 * rank), filled(layout, 0)
        self.flat = torch.cat([tensor.view(-1) for tensor in self.params.values()]) if packed else None

    def load(self, params):
        for name, tensor in self.params.items():
            tensor.copy_(params[name])

    def check(self):
        expected = -2 * RATE * (WARM_UP + TIMED)
        assert all((tensor == expected).all() for tensor in self.params.values())


def milliseconds(run):
    run(WARM_UP)
    began = time.perf_counter()
    run(TIMED)
    return (time.perf_counter() - began) / TIMED * 1000


def peer_settings():
    """The peers may also copy the many tensors into one, if that is quicker for them."""
    ways = [("84 tensors", False), ("84 tensors", True), ("one tensor", False)]
    return [(layout, packed, threads) for layout, packed in ways for threads in THREADS]


def time_ours(report):
    from asyncluster import sync
    from asyncluster.sync.paramserver import listen_and_serve, send

    @sync.remote_class(wait=False)
    class Trainer(Replica):
        def train(self, address, steps):
            for _ in range(steps):
                self.load(send(address, self.gradients))

    def on_all(call):
        for future in [call(trainer) for trainer in trainers]:
            future.result()

    with sync.connect():
        trainers = [Trainer() for _ in range(TRAINERS)]
        for layout, threads in itertools.product(LAYOUTS, THREADS):
            torch.set_num_threads(threads)
            for rank, trainer in enumerate(trainers):
                trainer.prepare(layout, rank).result()
            with listen_and_serve(":0", params=filled(layout, 0), optimizer=sgd, fan_in=TRAINERS) as server:
                taken = milliseconds(lambda steps: on_all(lambda t: t.train(server.address, steps)))
            on_all(lambda trainer: trainer.check())
            report(layout, f"threads={threads}", taken)


class RayReplica(Replica):
    """Tensors travel as numpy arrays, which Ray reads in place from its shared memory."""

    def pack(self, tensors):
        if self.flat is not None:
            return flatten(tensors, self.flat).numpy()
        return {name: tensor.numpy() for name, tensor in tensors.items()}

    def unpack(self, packed):
        if self.flat is not None:
            return views_of(torch.from_numpy(packed), self.params)
        return {name: torch.from_numpy(array) for name, array in packed.items()}


class RayServer(RayReplica):
    def prepare(self, layout, packed, threads):
        super().prepare(layout, 0, packed)
        torch.set_num_threads(threads)
        if packed:  # so that the mean is one operation, and returning them takes no further copy
            self.params, self.mean = views_of(self.flat, self.params), self.flat.clone()
            self.gradients = views_of(self.mean, self.params)
        for name, tensor in self.params.items():
            tensor.grad = self.gradients[name]
        self.optimizer, self.arrived = sgd(self.params.values()), []

    def step(self, *sends):
        if self.flat is None:
            first, second = map(self.unpack, sends)
            for name, tensor in self.params.items():
                torch.lerp(first[name], second[name], 0.5, out=tensor.grad)
        else:
            torch.lerp(*map(torch.from_numpy, sends), 0.5, out=self.mean)
        self.optimizer.step()
        return self.pack(self.params) if self.flat is None else self.flat.numpy()


def time_ray(report):
    import ray

    remote = ray.remote(enable_task_events=False)

    @remote
    class AsyncServer(RayServer):
        async def push(self, gradients):
            if not self.arrived:
                self.stepped = asyncio.get_running_loop().create_future()
            self.arrived.append(gradients)
            if len(self.arrived) == TRAINERS:
                self.stepped.set_result(ray.put(self.step(*self.arrived)))  # once for both
                self.arrived = []
            return await self.stepped

    @remote
    class Trainer(RayReplica):
        def train(self, server, steps):
            for _ in range(steps):
                self.take(ray.get(ray.get(server.push.remote(self.pack(self.gradients)))))

        def take(self, params):
            self.load(self.unpack(params))

        def compute(self, params):
            if params is not None:
                self.take(params)
            return self.pack(self.gradients)

    def pushed(steps):
        ray.get([trainer.train.remote(async_server, steps) for trainer in trainers])

    def chained(steps):
        params = None
        for _ in range(steps):
            params = server.step.remote(*(trainer.compute.remote(params) for trainer in trainers))
        ray.get([trainer.take.remote(params) for trainer in trainers])

    ray.init(num_cpus=4, include_dashboard=False, log_to_driver=False, logging_level="ERROR")
    server, async_server = remote(RayServer).remote(), AsyncServer.remote()
    trainers = [Trainer.remote() for _ in range(TRAINERS)]
    for layout, packed, threads in peer_settings():
        for run in (pushed, chained):
            ray.get([each.prepare.remote(layout, packed, threads) for each in (server, async_server)])
            ray.get([trainer.prepare.remote(layout, rank, packed) for rank, trainer in enumerate(trainers)])
            taken = milliseconds(run)
            ray.get([trainer.check.remote() for trainer in trainers])
            report(layout, f"{run.__name__}{', packed' * packed}, threads={threads}", taken)
    ray.shutdown()


class GlooRank(Replica):
    """Ranks 0 and 1 train. Rank 2 is the server, where there is one."""

    def __init__(self, layout, rank, packed, trainers):
        self.prepare(layout, rank, packed)
        self.rank, self.trainers, self.optimizer = rank, trainers, sgd(self.params.values())
        self.wire = [self.flat] if packed else list(filled(layout, 0).values())
        self.views = (
            views_of(self.flat, self.params) if packed else dict(zip(self.params, self.wire, strict=True))
        )
        self.second = [tensor.clone() for tensor in self.wire]
        for name, tensor in self.params.items():
            tensor.grad = self.views[name]

    def with_server(self, steps):
        from torch.distributed import irecv, isend

        packed, params = self.flat is not None, list(self.params.values())
        for _ in range(steps):
            if self.rank < TRAINERS:
                self.move(
                    isend,
                    {TRAINERS: [flatten(self.gradients, self.flat)] if packed else self.gradients.values()},
                )
                self.move(irecv, {TRAINERS: self.wire if packed else params})
                if packed:
                    self.load(self.views)
            else:
                self.move(irecv, {0: self.wire, 1: self.second})
                for first, second in zip(self.wire, self.second, strict=True):
                    first.lerp_(second, 0.5)
                self.optimizer.step()
                self.move(
                    isend, dict.fromkeys((0, 1), [flatten(self.params, self.flat)] if packed else params)
                )

    def move(self, start, tensors_by_rank):
        for work in [start(tensor, rank) for rank, tensors in tensors_by_rank.items() for tensor in tensors]:
            work.wait()

    def all_reduce(self, steps):
        for _ in range(steps if self.rank < TRAINERS else 0):
            for name, view in self.views.items():  # as DistributedDataParallel fills its buckets
                torch.div(self.gradients[name], TRAINERS, out=view)
            reduce = torch.distributed.all_reduce
            for work in [reduce(tensor, group=self.trainers, async_op=True) for tensor in self.wire]:
                work.wait()
            self.optimizer.step()


def gloo_rank(rank, folder, results):
    torch.distributed.init_process_group("gloo", f"file://{folder}/ranks", world_size=TRAINERS + 1, rank=rank)
    trainers = torch.distributed.new_group(range(TRAINERS))
    for layout, packed, threads in peer_settings():
        torch.set_num_threads(threads if rank == TRAINERS else 1)
        for idiom in ("with_server", "all_reduce") if threads == 1 else ("with_server",):
            replica = GlooRank(layout, rank, packed, trainers)
            taken = milliseconds(getattr(replica, idiom))
            torch.distributed.barrier()
            if rank < TRAINERS:
                replica.check()
            if rank == 0:
                results.put((layout, f"packed={packed}, threads={threads}", taken, f"gloo {idiom}"))
    torch.distributed.destroy_process_group()


def time_gloo(report):
    sgd([torch.zeros(1)])  # what it imports on first use is then loaded once for all ranks
    results = torch.multiprocessing.get_context("fork").SimpleQueue()
    with tempfile.TemporaryDirectory() as folder:
        torch.multiprocessing.start_processes(gloo_rank, (folder, results), TRAINERS + 1, start_method="fork")
    while not results.empty():
        report(*results.get())


RUNTIMES = {OURS: time_ours, "Ray": time_ray, "gloo": time_gloo}
COLUMNS = {
    OURS: OURS,
    "Ray": "Ray",
    "gloo with_server": "gloo, server",
    "gloo all_reduce": "gloo, all-reduce",
}


def measure(runtime):
    found = []

    def report(layout, idiom, taken, column=runtime):
        found.append((column, layout, idiom, taken))

    RUNTIMES[runtime](report)
    print(json.dumps({"found": found}))


def compare(repeats):
    samples = defaultdict(lambda: defaultdict(list))
    for number in range(1, repeats + 1):
        for runtime in RUNTIMES:
            print(f"run {number} of {repeats}: {runtime}", file=sys.stderr)
            for column, layout, idiom, taken in run_once("paramserver.py", f"--only={runtime}")["found"]:
                samples[column, layout][idiom].append(taken)
    print(f"| ms a round | {' | '.join(COLUMNS.values())} | against Ray | range |")
    print("|---|" + "--:|" * (len(COLUMNS) + 2))
    for layout in LAYOUTS:
        best = [min(samples[column, layout].values(), key=statistics.median) for column in COLUMNS]
        medians = list(map(statistics.median, best))
        ratios = [ray / ours for ours, ray in zip(*best[:2], strict=True)]
        cells = " | ".join(f"{median:.1f}" for median in medians)
        spread = f"{min(ratios):.1f} to {max(ratios):.1f}"
        print(f"| 11 MB in {layout} | {cells} | **{medians[1] / medians[0]:.1f}x** | {spread} |")
    print()
    for (column, layout), idioms in samples.items():
        if column in (OURS, "Ray"):
            medians = (f"{idiom} {statistics.median(taken):.1f}" for idiom, taken in idioms.items())
            print(f"- {column}, {layout}: {'; '.join(medians)}")
    versions = ", ".join(f"{package} {version(package)}" for package in (OURS, "ray", "torch"))
    print(f"\nMedians of {repeats} runs. Python {platform.python_version()}, {versions}.")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--runs", type=int, default=5)
    parser.add_argument("--only", choices=RUNTIMES, help="time one runtime once, and print JSON")
    arguments = parser.parse_args()
    measure(arguments.only) if arguments.only else compare(arguments.runs)
