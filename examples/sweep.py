"""A sweep in which some inputs hang, crash or raise. Interrupt it and run it again: it goes on from there."""

import ctypes
import time

from asyncluster import sync


@sync.remote_function(timeout=1)
def evaluate(seed):
    if seed % 700 == 100:
        sum(range(10**15))  # hangs in C, where no signal's handler runs
    if seed % 700 == 200:
        ctypes.string_at(0)  # a segfault
    time.sleep(0.003)
    return 1 / (seed % 700 - 300)


with sync.connect(store="sweep-store"):
    scores = list(evaluate.map(range(2000), progress=True, return_exceptions=True, resume="sweep"))
errors = [each for each in scores if isinstance(each, Exception)]
print(
    f"{len(scores) - len(errors)} results and {len(errors)} errors:",
    *sorted({type(e).__name__ for e in errors}),
)
