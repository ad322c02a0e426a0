"""What an actor is doing, in a page of memory that its job writes and its worker reads.

The job pays a few stores for each call and no system call, and the worker can read while a method
holds the GIL. Nothing is locked: a reading may mix two neighbouring moments.
"""

import mmap
import os
import struct
import time
from dataclasses import dataclass

# The page begins with these doubles. SINCE is on the monotonic clock, and 0 when nothing runs.
# CALLER and CALL name the one call that is running, where the actor's calls are retried.
CALLS, ERRORS, SECONDS, SINCE, TASKS, CALLER, CALL = range(7)
_LAYOUT = struct.Struct("7d200s")  # then the running method's name


@dataclass(frozen=True)
class Reading:
    """Totals are of finished calls. Of several ``async def`` calls in progress, ``method`` is the oldest."""

    calls: int = 0
    errors: int = 0
    seconds: float = 0.0
    running_calls: int = 0
    method: str | None = None
    method_seconds: float = 0.0
    call: tuple[int, int] | None = None


class Activity:
    """The job's side. Without a ``path``, nobody can read it."""

    def __init__(self, path: str | None = None) -> None:
        if path is None:
            self._page = mmap.mmap(-1, _LAYOUT.size)
        else:
            with open(path, "w+b", buffering=0) as file:
                file.write(bytes(_LAYOUT.size))  # a hole would be a SIGBUS on a full disk
                self._page = mmap.mmap(file.fileno(), _LAYOUT.size)
        self.cells = memoryview(self._page).cast("d")
        self.method = ""

    def name(self, method: str) -> None:
        self.method = method
        struct.pack_into("200s", self._page, 56, method.encode("utf-8", "replace"))

    def begin(self, method: str) -> None:
        self.name(method)
        self.cells[SINCE] = time.monotonic()


def read(path: str) -> Reading:
    try:
        descriptor = os.open(path, os.O_RDONLY)
        try:
            calls, errors, seconds, since, tasks, caller, call, name = _LAYOUT.unpack(
                os.read(descriptor, _LAYOUT.size)
            )
        finally:
            os.close(descriptor)
    except (OSError, struct.error):  # the job has not made it yet
        return Reading()
    totals = int(calls), int(errors), seconds
    if not since:
        return Reading(*totals)
    method = name.rstrip(b"\0").decode("utf-8", "ignore")
    return Reading(
        *totals,
        max(1, int(tasks)),
        method,
        max(0.0, time.monotonic() - since),
        (int(caller), int(call)) if call else None,
    )
