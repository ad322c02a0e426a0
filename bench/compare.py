"""Run every workload on asyncluster and its peers, and print a table of medians and ratios.

Each measurement gets fresh processes. The runtimes take turns, round after round, so that a slow
minute on the machine falls on all of them.
"""

import argparse
import json
import os
import platform
import statistics
import subprocess
import sys
from collections import defaultdict
from importlib.metadata import version
from pathlib import Path
from typing import NamedTuple

OURS = "asyncluster"
PACKAGES = {
    OURS: "asyncluster",
    "Ray": "ray",
    "Ray graph": "ray",
    "Monarch": "torchmonarch",
    "xoscar": "xoscar",
    "Dask": "distributed",
    "Pyro5": "Pyro5",
}
PEERS = [*list(PACKAGES)[1:], "Pool", "ProcessPoolExecutor", "torchrun"]
WITHOUT_TORCH = Path(__file__).parent.parent / ".venv-bench/bin/python"


class Row(NamedTuple):
    title: str
    format: str
    lower_is_better: bool = False


ROWS = {
    "awaited": Row("one awaited call at a time, calls/s", ",.0f"),
    "in_flight": Row("1,000 calls in flight, calls/s", ",.0f"),
    "blocking": Row("blocking calls, calls/s", ",.0f"),
    "future": Row("`wait=False`, one at a time, calls/s", ",.0f"),
    "async_def": Row("an `async def` method, calls/s", ",.0f"),
    "async_in_flight": Row("1,000 in flight to an `async def` method, calls/s", ",.0f"),
    "step_tuple": Row("a step's tuple returned, calls/s", ",.0f"),
    "step_dataclass": Row("the same as a dataclass from the script, calls/s", ",.0f"),
    "small_array": Row("a 4-element array, there and back, calls/s", ",.0f"),
    "small_tensor": Row("a 4-element tensor, there and back, calls/s", ",.0f"),
    "array_dict": Row("200 small arrays, there and back, calls/s", ",.0f"),
    "tensor_dict": Row("200 small tensors, there and back, calls/s", ",.0f"),
    "stream": Row("a stream, items/s", ",.0f"),
    "stream_ahead": Row("a stream with `prefetch=256`, items/s", ",.0f"),
    "array": Row("1 MiB array argument, GB/s", ".2f"),
    "rollout": Row("2.8 MB rollout returned, calls/s", ",.0f"),
    "weights": Row("6.5 MB of weights sent, calls/s", ",.0f"),
    "startup": Row("import to first result, s", ".2f", lower_is_better=True),
    "memory": Row("memory with two actors, MB", ",.0f", lower_is_better=True),
    "new_actor": Row("new actor to first result, ms", ".1f", lower_is_better=True),
    "big_array": Row("64 MiB array argument, GB/s", ".2f"),
    "broadcast": Row("11 MB of weights to 8 actors that read all of it, rounds/s", ",.0f"),
    "env_step": Row("one CartPole step on each of 8 actors, rounds/s", ",.0f"),
    "function": Row("one function call at a time, calls/s", ",.0f"),
    "function_in_flight": Row("1,000 function calls in flight, calls/s", ",.0f"),
    "map": Row("`map` over tiny items, items/s", ",.0f"),
    "uneven_map": Row("`map` over 1,000 tiny items and then 4 of a second, s", ".2f", lower_is_better=True),
    "chain": Row("a chain of 200 dependent calls, calls/s", ",.0f"),
    "put": Row("`put` of a small value, calls/s", ",.0f"),
    "pipeline": Row("64 MiB through three actors, rounds/s", ".1f"),
    "pipeline_memory": Row("what that adds to the caller's peak memory, MB", ".1f", lower_is_better=True),
    "first_result": Row("first function result on a warm worker, ms", ".1f", lower_is_better=True),
    "method": Row("a method, one call at a time, calls/s", ",.0f"),
    "timed": Row("the same with a `timeout`, calls/s", ",.0f"),
    "method_in_flight": Row("a method, 1,000 in flight, calls/s", ",.0f"),
    "timed_in_flight": Row("the same with a `timeout`, calls/s", ",.0f"),
    "gang_restart": Row(
        "kill -9 of one of four ranks to the next finished step, s", ".2f", lower_is_better=True
    ),
    "ddp_step": Row("a DDP step on two ranks, ms", ".2f", lower_is_better=True),
    "reserve": Row("reserving and releasing four small slots, rounds/s", ",.0f"),
    "reserve_all": Row("the same with all four CPUs, rounds/s", ",.0f"),
    "restart": Row("kill -9 to the next answer, ms", ",.0f", lower_is_better=True),
    "durable": Row("exactly-once calls, one at a time, calls/s", ",.0f"),
    "durable_1000": Row("exactly-once calls, 1,000 in flight, calls/s", ",.0f"),
    "durable_9000": Row("exactly-once calls, 9,000 in flight, calls/s", ",.0f"),
    "durable_90000": Row("exactly-once calls, 90,000 in flight, calls/s", ",.0f"),
    "start_few": Row("starting 20 actors, actors/s", ",.1f"),
    "start_many": Row("starting 200 actors, actors/s", ",.1f"),
}
SUITES = {  # each script, with the runtimes that it can time
    "calls": {"calls.py": list(PACKAGES), "startup.py": [OURS, "Ray", "xoscar", "Dask"]},
    "values": {"values.py": [each for each in PACKAGES if each != "Pyro5"]},
    "training": {"training.py": [OURS, "Ray", "xoscar", "Dask"]},
    "functions": {"functions.py": [OURS, "Ray", "Dask", "Pool", "ProcessPoolExecutor"]},
    "gangs": {"gangs.py": [OURS, "torchrun", "Ray"]},
    "lives": {"lives.py": [OURS, "Ray"]},
    "tls": {"encryption.py": [OURS]},
}
BASES = {  # the simpler row that each of ours is held against
    "future": "blocking",
    "async_def": "awaited",
    "async_in_flight": "in_flight",
    "step_tuple": "awaited",
    "step_dataclass": "step_tuple",
    "small_tensor": "small_array",
    "tensor_dict": "array_dict",
    "stream": "awaited",
    "stream_ahead": "stream",
}
ASIDE = "aside: "  # begins the name of an idiom that is reported beside the table, and does not compete


def run_once(script, runtime, python=sys.executable):
    environment = {**os.environ, "RAY_USAGE_STATS_ENABLED": "0"}
    environment.pop("ASYNCLUSTER_ADDRESS", None)
    command = [python, script, runtime]
    done = subprocess.run(
        command, cwd=Path(__file__).parent, env=environment, capture_output=True, text=True, timeout=300
    )
    if done.returncode:
        sys.exit(f"{script} failed for {runtime}:\n{done.stderr}")
    return json.loads(next(line for line in reversed(done.stdout.splitlines()) if line.startswith("{")))


def print_table(samples, runtimes):
    print(f"| workload | {' | '.join(runtimes)} | against the best peer | range |")
    print("|---|" + "--:|" * (len(runtimes) + 2))
    for key, row in ROWS.items():
        power = -1 if row.lower_is_better else 1
        measured = {  # each runtime in the idiom that has its best median
            runtime: max(idioms.values(), key=lambda values: statistics.median(values) ** power)
            for runtime in runtimes
            if (idioms := {k: v for k, v in samples[key, runtime].items() if not k.startswith(ASIDE)})
        }
        if not measured:
            continue
        medians = {runtime: statistics.median(values) for runtime, values in measured.items()}
        cells = [format(medians[runtime], row.format) if runtime in medians else "" for runtime in runtimes]
        peers = [runtime for runtime in medians if runtime != OURS]
        ratio = spread = ""
        if peers:
            peer = max(peers, key=lambda runtime: medians[runtime] ** power)
            rounds = [(a / b) ** power for a, b in zip(measured[OURS], measured[peer], strict=True)]
            ratio = f"**{(medians[OURS] / medians[peer]) ** power:.1f}x**"
            spread = f"{min(rounds):.1f} to {max(rounds):.1f}"
        print(f"| {row.title} | {' | '.join(cells)} | {ratio} | {spread} |")
    print()
    for key, row in ROWS.items():
        for idiom, values in samples[key, OURS].items():
            if idiom.startswith(ASIDE):
                print(f"- {row.title}, {idiom.removeprefix(ASIDE)}: {statistics.median(values):{row.format}}")


def print_against_bases(samples):
    print("| workload | against | ratio | range |\n|---|---|--:|--:|")
    for key, base in BASES.items():
        (rates,), (base_rates,) = samples[key, OURS].values(), samples[base, OURS].values()
        ratios = [a / b for a, b in zip(rates, base_rates, strict=True)]
        titles = " | ".join(ROWS[each].title.rpartition(",")[0] for each in (key, base))
        print(f"| {titles} | **{statistics.median(ratios):.2f}x** | {min(ratios):.2f} to {max(ratios):.2f} |")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--suite", choices=SUITES, default="calls")
    parser.add_argument("--rounds", type=int, default=7)
    parser.add_argument("--peers", nargs="*", choices=PEERS, default=PEERS)
    arguments = parser.parse_args()
    scripts = SUITES[arguments.suite]
    runtimes = [each for each in [OURS, *arguments.peers] if any(each in able for able in scripts.values())]
    samples = defaultdict(lambda: defaultdict(list))
    for number in range(1, arguments.rounds + 1):
        for runtime in runtimes:
            print(f"round {number} of {arguments.rounds}: {runtime}", file=sys.stderr)
            for script in [script for script, able in scripts.items() if runtime in able]:
                has_torch = runtime == "Monarch" or (
                    script in ("values.py", "gangs.py") and runtime != "xoscar"
                )
                python = sys.executable if has_torch else WITHOUT_TORCH
                for idiom, results in run_once(script, runtime, python).items():
                    for key, value in results.items():
                        samples[key, runtime][idiom].append(value)
    print_table(samples, runtimes)
    idioms = (
        f"{runtime} {idiom} {statistics.median(values):,.0f}"
        for runtime in runtimes
        for idiom, values in samples["in_flight", runtime].items()
    )
    if arguments.suite == "calls":
        print(f"Calls in flight, by idiom: {'; '.join(idioms)}.")
    if arguments.suite == "values":
        print_against_bases(samples)
    versions = ", ".join(
        f"{each} {version(PACKAGES[each])}" for each in runtimes if each in PACKAGES and each != "Ray graph"
    )
    print(f"\nMedians of {arguments.rounds} rounds. Python {platform.python_version()}, {versions}.")


if __name__ == "__main__":
    main()
