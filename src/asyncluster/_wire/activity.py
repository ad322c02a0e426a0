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
# From CALLER on they are about one call, as `_job.watch` explains. CALL is 0 if there is none.
CALLS, ERRORS, SECONDS, SINCE, TASKS, CALLER, CALL, LAST_STARTED, IS_GUESS, DEADLINE, TIMEOUT = range(11)
_LAYOUT = struct.Struct("11d200s")  # then the running method's name
_NAME_OFFSET = _LAYOUT.size - 200


@dataclass(frozen=True)
class Reading:
    """Totals are of finished calls. Of several ``async def`` calls in progress, ``method`` is the oldest."""

    calls: int = 0
    errors: int = 0
    seconds: float = 0.0
    running_calls: int = 0
    method: str | None = None
    method_seconds: float = 0.0
    call: tuple[int, int, int] | None = None  # its caller, its id, and that caller's last call to start
    is_guess: bool = False  # others are in progress too, so a crash need not be that call's doing
    deadline: float = 0.0
    timeout: float = 0.0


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
        struct.pack_into("200s", self._page, _NAME_OFFSET, method.encode("utf-8", "replace"))

    def begin(self, method: str) -> None:
        self.name(method)
        self.cells[SINCE] = time.monotonic()


def read(path: str) -> Reading:
    now = time.monotonic()  # first, so that a call has run for at least as long as this says
    try:
        descriptor = os.open(path, os.O_RDONLY)
        try:
            *cells, name = _LAYOUT.unpack(os.read(descriptor, _LAYOUT.size))
        finally:
            os.close(descriptor)
    except (OSError, struct.error):  # the job has not made it yet
        return Reading()
    call = (int(cells[CALLER]), int(cells[CALL]), int(cells[LAST_STARTED])) if cells[CALL] else None
    totals = int(cells[CALLS]), int(cells[ERRORS]), cells[SECONDS]
    if not cells[SINCE]:
        return Reading(*totals, call=call)
    return Reading(
        *totals,
        max(1, int(cells[TASKS])),
        name.rstrip(b"\0").decode("utf-8", "ignore"),
        max(0.0, now - cells[SINCE]),
        call,
        bool(cells[IS_GUESS]),
        cells[DEADLINE],
        cells[TIMEOUT],
    )
