"""Run Ray programs on Ray and under `asyncluster run --ray`, in turns, and print the table."""

import argparse
import json
import os
import statistics
import subprocess
import sys
import time
from pathlib import Path

HERE = Path(__file__).parent
RUNTIMES = [sys.executable], [sys.executable, "-m", "asyncluster", "run", "--ray"]
LIBRARIES = {"evotorch": "evotorch_search", "tianshou": "tianshou_envs", "TorchRL": "torchrl_collecting"}


def run(*command):
    variables = os.environ | {"RAY_USAGE_STATS_ENABLED": "0"}
    done = subprocess.run(command, env=variables, capture_output=True, text=True, timeout=600)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def rates(runtime, words):
    return json.loads(run(*runtime, HERE / "ray_script.py", *words).splitlines()[-1])


def seconds(runtime, words):
    found = {}
    for name, program in LIBRARIES.items():
        began = time.perf_counter()
        run(*runtime, HERE.parent / f"tests/system/ray_programs/{program}.py")
        found[name] = time.perf_counter() - began
    return found


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--libraries", action="store_true", help="time the libraries' programs instead")
    parser.add_argument("words", nargs="*", help="time only the rows that have all of these")
    given = parser.parse_args()
    measure, unit, power = (seconds, "seconds", -1) if given.libraries else (rates, "per second", 1)
    rounds = [[measure(runtime, given.words) for runtime in RUNTIMES] for _ in range(given.rounds)]
    print(f"| {unit} | Ray | asyncluster | ratio | range |\n|---|--:|--:|--:|--:|")
    for name in rounds[0][0]:
        theirs, ours = (statistics.median(each[side][name] for each in rounds) for side in (0, 1))
        ratios = [(each[1][name] / each[0][name]) ** power for each in rounds]
        figures = " | ".join(f"{each:,.{0 if each >= 50 else 1}f}" for each in (theirs, ours))
        spread = f"{min(ratios):.1f} to {max(ratios):.1f}"
        print(f"| {name} | {figures} | **{(ours / theirs) ** power:.1f}x** | {spread} |")


if __name__ == "__main__":
    main()
