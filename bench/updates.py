"""Time `put` with and without `base=` over a link of 1 Gbit/s. It needs root, for network namespaces."""

import contextlib
import statistics
import sys
import tempfile
import time
from pathlib import Path

import torch

from asyncluster import sync

sys.path += [str(Path(__file__).parent.parent / folder) for folder in ("tests", "tests/system")]

ROUNDS = 7


class Reader:
    def read(self, state):
        """Touch every page, and return something that depends on the weights."""
        return sum(int(each.view(-1).view(torch.int16)[::64].sum()) for each in state.values())


def time_updates(address, path):
    print("| ms from `put` until it is read | whole | with `base` | ratio |\n|---|--:|--:|--:|")
    with sync.connect(address):
        reader = sync.remote_class(Reader, resources={"reader": 1})()
        for label, (first, second) in torch.load(path).items():
            seconds, expected = ([], []), Reader().read(second)
            for has_base in [False, True] * ROUNDS:
                reader.read(base := sync.put(first))
                began = time.perf_counter()
                assert reader.read(sync.put(second, base=base if has_base else None)) == expected
                seconds[has_base].append(time.perf_counter() - began)
            whole, difference = (1000 * statistics.median(each) for each in seconds)
            print(f"| {label} | {whole:.0f} | {difference:.0f} | **{whole / difference:.1f}x** |")


def main(path):
    from lan import Lan
    from store_differences import RUNS, versions
    from support import master_process, run, worker_process

    pairs = {
        label: (next(states), next(states)) for label, each in RUNS.items() for states in [versions(*each)]
    }
    first = pairs[next(reversed(pairs))][0]
    pairs["bfloat16, unrelated weights"] = first, {key: torch.randn_like(each) for key, each in first.items()}
    torch.save(pairs, path)
    with (
        Lan({"sender": "10.78.0.1", "reader": "10.78.0.2"}).running() as lan,
        contextlib.ExitStack() as stack,
    ):
        shape = "tc qdisc add dev to-reader root tbf rate 1gbit burst 256kb latency 20ms"
        run(lan.on("sender", *shape.split()))
        master = stack.enter_context(
            master_process("--host", "0.0.0.0", "--cpu-num", 1, prefix=lan.on("sender"))
        )
        # With a /proc of its own, the reader's host cannot reach the sender's shared memory.
        apart = lan.on("reader", "unshare", "--pid", "--fork", "--mount-proc", "--kill-child")
        worker = stack.enter_context(worker_process(master.address, "--resources", "reader=1", prefix=apart))
        stack.callback(worker.kill)  # unshare ignores SIGTERM
        command = lan.on("sender", sys.executable, __file__, master.address, path)
        print(run(command, cwd=Path(__file__).parent, timeout=300).stdout, end="")


if __name__ == "__main__" and sys.argv[1:]:
    time_updates(*sys.argv[1:])
elif __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        main(Path(folder, "pairs.pt"))
