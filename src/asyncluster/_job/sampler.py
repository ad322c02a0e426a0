"""A job that samples its own stacks. It sees a thread only when that gives up the GIL."""

import contextlib
import os
import sys
import threading
import time
import traceback
from collections import Counter
from pathlib import Path

from asyncluster._wire import debugging as d

_CHECK_SECONDS = 0.5


def sample(stem: str) -> None:
    """Do what the worker's request file asks, on a thread that does nothing else."""
    with contextlib.suppress(OSError, ValueError):  # the worker has given up
        asked = (request := Path(stem + d.PROFILE_REQUEST_SUFFIX)).read_text()
        stacks, last = Counter[str](), time.monotonic()
        checked, end = last, last + int(asked.partition(" ")[0])
        while last < end:
            time.sleep(1 / d.SAMPLES_PER_SECOND)
            before, last = last, time.monotonic()
            for stack in _stacks():  # a late sample stands for those that the GIL has kept from being taken
                stacks[stack] += round((last - before) * d.SAMPLES_PER_SECOND)
            if last >= min(end, checked + _CHECK_SECONDS):
                checked = last
                if request.read_text() != asked:
                    return
        text = "".join(f"{stack} {count}\n" for stack, count in stacks.items())
        request.write_text(text, errors="replace")
        os.replace(request, stem + d.PROFILE_SUFFIX)


def _stacks() -> list[str]:
    names, found = {thread.ident: thread.name for thread in threading.enumerate()}, []
    for ident, innermost in sys._current_frames().items():
        if ident != threading.get_ident():
            codes = [frame.f_code for frame, _ in traceback.walk_stack(innermost)]
            frames = [
                f"{code.co_qualname} ({code.co_filename}:{code.co_firstlineno})" for code in reversed(codes)
            ]
            found.append(";".join([f"thread ({ident}): {names.get(ident, '')}", *frames]))
    return found
