"""Run Ray programs on Ray and under `asyncluster run --ray`, in turns, and print the table."""

import argparse
import json
import os
import statistics
import subprocess
import sys
from pathlib import Path

RUNTIMES = {"Ray": [sys.executable], "asyncluster": [sys.executable, "-m", "asyncluster", "run", "--ray"]}


def measure(command, words):
    script, variables = (
        Path(__file__).with_name("ray_script.py"),
        os.environ | {"RAY_USAGE_STATS_ENABLED": "0"},
    )
    done = subprocess.run(
        [*command, script, *words], env=variables, stdout=subprocess.PIPE, check=True, timeout=600
    )
    return json.loads(done.stdout.splitlines()[-1])


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("words", nargs="*", help="time only the rows that have all of these")
    given = parser.parse_args()
    rounds = [[measure(command, given.words) for command in RUNTIMES.values()] for _ in range(given.rounds)]
    print("| per second | Ray | asyncluster | ratio | range |\n|---|--:|--:|--:|--:|")
    for name in rounds[0][0]:
        theirs, ours = (statistics.median(each[side][name] for each in rounds) for side in (0, 1))
        ratios = [each[1][name] / each[0][name] for each in rounds]
        figures = " | ".join(f"{rate:,.{0 if rate >= 20 else 2}f}" for rate in (theirs, ours))
        print(f"| {name} | {figures} | **{ours / theirs:.1f}x** | {min(ratios):.1f} to {max(ratios):.1f} |")


if __name__ == "__main__":
    main()
