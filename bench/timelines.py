"""Time tiny calls inside a timeline and outside, in turns, and print the medians."""

import statistics
import tempfile
import time
from pathlib import Path

from workloads import IN_FLIGHT, Work, await_each

import asyncluster

ROUNDS = 9


async def rate(actor, calls, in_flight):
    began = time.perf_counter()
    for _ in range(calls // in_flight):
        await await_each([actor.add_one(value) for value in range(in_flight)])
    return calls / (time.perf_counter() - began)


async def main(path):
    async with asyncluster.connect(cpu_num=2), asyncluster.remote_class(Work)() as actor:
        for calls, in_flight in (10_000, 1), (100_000, IN_FLIGHT):
            rounds = []
            for _ in range(ROUNDS):
                without = await rate(actor, calls, in_flight)
                async with asyncluster.timeline(path):
                    within, ended = await rate(actor, calls, in_flight), time.perf_counter()
                rounds.append((without, within, within / without, time.perf_counter() - ended))
            without, within, ratio, writing = map(statistics.median, zip(*rounds, strict=True))
            print(
                f"{in_flight} in flight: {without:,.0f}/s without, {within:,.0f}/s within ({ratio:.2f}); "
                f"{calls:,} calls are written in {writing:.2f} s, as {path.stat().st_size / 1e6:.0f} MB"
            )


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        asyncluster.run(main(Path(folder, "trace.json")))
