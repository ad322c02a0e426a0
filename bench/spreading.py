"""Put 100 MB, read it on four other hosts, and print how many copies each host's link has carried.

The hosts are network namespaces, so it needs root. The sender's has the master and a worker.
"""

import contextlib
import os
import sys
import time
from pathlib import Path

import numpy as np

from asyncluster import sync

sys.path += [str(Path(__file__).parent.parent / folder) for folder in ("tests", "tests/system")]

SIZE, READERS = 100_000_000, 4


def read_everywhere(address):
    with sync.connect(address):
        largest = sync.remote_function(lambda array: int(array.max()), wait=False)
        readers = [largest.options(resources={f"reader{n}": 1}) for n in range(READERS) for _ in range(2)]
        array = np.full(SIZE, 7, np.uint8)
        began, ref = time.perf_counter(), sync.put(array)
        assert [call.result() for call in [reader(ref) for reader in readers]] == [7] * len(readers)
        print(f"Two readers on each of {READERS} hosts had it after {time.perf_counter() - began:.2f} s.")


def main():
    from lan import Lan
    from support import master_process, run, worker_process

    os.environ["ASYNCLUSTER_SHARED_MEMORY"] = "0"  # which would reach from one namespace into another
    hosts = ["sender", *(f"reader{n}" for n in range(READERS))]
    addresses = {host: f"10.78.0.{number}" for number, host in enumerate(["switch", *hosts], 1)}
    with Lan(addresses).running() as lan, contextlib.ExitStack() as stack:
        master = stack.enter_context(master_process("--host", "0.0.0.0", prefix=lan.on("sender")))
        for host in hosts:
            flags = "--cpu-num", 2, "--resources", f"{host}=2"
            stack.enter_context(worker_process(master.address, *flags, prefix=lan.on(host)))
        print(
            run(lan.on("sender", sys.executable, __file__, master.address), cwd=Path(__file__).parent).stdout,
            end="",
        )
        for host in hosts:
            counters = (f"/sys/class/net/eth0/statistics/{way}_bytes" for way in ("tx", "rx"))
            sent, received = (int(each) / SIZE for each in run(lan.on(host, "cat", *counters)).stdout.split())
            print(f"{host}: {sent:.1f} sent, {received:.1f} received")


if __name__ == "__main__":
    read_everywhere(sys.argv[1]) if sys.argv[1:] else main()
