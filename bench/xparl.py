"""Run legacy.py on xparl and on asyncluster in turns, and print the medians. Start it with `run-xparl`."""

import argparse
import statistics
import sys

from compare import OURS, run_once

ROWS = {
    "startup": ("import to first result, s", ".2f"),
    "blocking": ("blocking calls, calls/s", ",.0f"),
    "deferred": ("`wait=False`, one `get` after each call, calls/s", ",.0f"),
    "array": ("1 MiB array argument, calls/s", ",.0f"),
}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("python", help="an interpreter that has PARL")
    parser.add_argument("--rounds", type=int, default=3)
    arguments = parser.parse_args()
    pythons = {"xparl": arguments.python, OURS: sys.executable}
    rounds = [
        {runtime: run_once("legacy.py", runtime, python) for runtime, python in pythons.items()}
        for _ in range(arguments.rounds)
    ]
    print(f"| | {' | '.join(pythons)} |\n|---|--:|--:|")
    for key, (title, form) in ROWS.items():
        medians = (statistics.median(each[runtime][key] for each in rounds) for runtime in pythons)
        print(f"| {title} | {' | '.join(format(median, form) for median in medians)} |")


if __name__ == "__main__":
    main()
