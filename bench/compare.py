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
PACKAGES = {OURS: "asyncluster", "Ray": "ray", "xoscar": "xoscar", "Dask": "distributed", "Pyro5": "Pyro5"}


class Row(NamedTuple):
    title: str
    format: str
    target: float | None  # how many times better than the best peer
    lower_is_better: bool = False


ROWS = {
    "awaited": Row("one awaited call at a time, calls/s", ",.0f", 5),
    "in_flight": Row("1,000 calls in flight, calls/s", ",.0f", 15),
    "blocking": Row("blocking calls, calls/s", ",.0f", 1.25),
    "array": Row("1 MiB array argument, GB/s", ".2f", 4),
    "rollout": Row("2.8 MB rollout returned, calls/s", ",.0f", 2.5),
    "weights": Row("6.5 MB of weights sent, calls/s", ",.0f", 1.5),
    "startup": Row("import to first result, s", ".2f", 2, lower_is_better=True),
    "memory": Row("memory with two actors, MB", ",.0f", 2, lower_is_better=True),
    "new_actor": Row("new actor to first result, ms", ".1f", None, lower_is_better=True),
}


def run_once(script, runtime):
    environment = {**os.environ, "RAY_USAGE_STATS_ENABLED": "0"}
    environment.pop("ASYNCLUSTER_ADDRESS", None)
    command = [sys.executable, script, runtime]
    done = subprocess.run(
        command, cwd=Path(__file__).parent, env=environment, capture_output=True, text=True, timeout=300
    )
    if done.returncode:
        sys.exit(f"{script} failed for {runtime}:\n{done.stderr}")
    return json.loads(next(line for line in reversed(done.stdout.splitlines()) if line.startswith("{")))


def print_table(samples, runtimes):
    print(f"| workload | {' | '.join(runtimes)} | against the best peer | range | goal |")
    print("|---|" + "--:|" * (len(runtimes) + 3))
    for key, row in ROWS.items():
        power = -1 if row.lower_is_better else 1
        measured = {  # each runtime in the idiom that has its best median
            runtime: max(idioms.values(), key=lambda values: statistics.median(values) ** power)
            for runtime in runtimes
            if (idioms := samples[key, runtime])
        }
        medians = {runtime: statistics.median(values) for runtime, values in measured.items()}
        cells = [format(medians[runtime], row.format) if runtime in medians else "" for runtime in runtimes]
        peers = [runtime for runtime in medians if runtime != OURS]
        ratio = spread = ""
        if peers:
            peer = max(peers, key=lambda runtime: medians[runtime] ** power)
            rounds = [(a / b) ** power for a, b in zip(measured[OURS], measured[peer], strict=True)]
            ratio = f"**{(medians[OURS] / medians[peer]) ** power:.1f}x**"
            spread = f"{min(rounds):.1f} to {max(rounds):.1f}"
        goal = f"{row.target:g}x" if row.target else "10 ms"
        print(f"| {row.title} | {' | '.join(cells)} | {ratio} | {spread} | {goal} |")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=7)
    parser.add_argument("--peers", nargs="*", choices=list(PACKAGES)[1:], default=list(PACKAGES)[1:])
    arguments = parser.parse_args()
    runtimes = [OURS, *arguments.peers]
    samples = defaultdict(lambda: defaultdict(list))
    for number in range(1, arguments.rounds + 1):
        for runtime in runtimes:
            print(f"round {number} of {arguments.rounds}: {runtime}", file=sys.stderr)
            for script in ["calls.py"] if runtime == "Pyro5" else ["calls.py", "startup.py"]:
                for idiom, results in run_once(script, runtime).items():
                    for key, value in results.items():
                        samples[key, runtime][idiom].append(value)
    print_table(samples, runtimes)
    idioms = (
        f"{runtime} {idiom} {statistics.median(values):,.0f}"
        for runtime in runtimes
        for idiom, values in samples["in_flight", runtime].items()
    )
    print(f"\nCalls in flight, by idiom: {'; '.join(idioms)}.")
    versions = ", ".join(f"{runtime} {version(PACKAGES[runtime])}" for runtime in runtimes)
    print(f"\nMedians of {arguments.rounds} rounds. Python {platform.python_version()}, {versions}.")


if __name__ == "__main__":
    main()
