"""What an actor is doing, in a page of memory that its job writes and its worker reads.

The job pays a few stores for each call and no system call, and the worker can read while a method
holds the GIL. Nothing is locked: a reading may mix two neighbouring moments.
"""

import mmap
import os
import struct
import time
from dataclasses import dataclass
from typing import NamedTuple

# The page begins with these doubles. SINCE is on the monotonic clock, and 0 when nothing runs.
# From CALLER on they are about one call, as `_job.watch` explains. CALL is 0 if there is none.
CALLS, ERRORS, SECONDS, SINCE, TASKS, PAUSES = range(6)
CALLER, CALL, LAST_STARTED, IS_GUESS, DEADLINE, TIMEOUT = range(6, 12)
_LAYOUT = struct.Struct("12d200s")  # then the running method's name
_NAME_OFFSET = _LAYOUT.size - 200

# Then come a row for each method, which begins with the first three of those, and the latest failure.
MAX_METHODS = 64
OTHER_METHODS = "(others)"  # the name of the last row
_ROW = struct.Struct("3d104s")
_FAILURE = struct.Struct("d8184s")  # its time and its text
_FAILURE_OFFSET = _LAYOUT.size + MAX_METHODS * _ROW.size
_SIZE = _FAILURE_OFFSET + _FAILURE.size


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


class MethodFigures(NamedTuple):
    """Of finished calls. ``seconds`` is their running time."""

    name: str
    calls: int
    errors: int
    seconds: float


class Details(NamedTuple):
    """``failure`` is the latest exception with its traceback, from the wall-clock time ``failed_at``."""

    methods: tuple[MethodFigures, ...] = ()
    failure: str = ""
    failed_at: float = 0.0


class Activity:
    """The job's side. Without a ``path``, nobody can read it."""

    def __init__(self, path: str | None = None) -> None:
        if path is None:
            self._page = mmap.mmap(-1, _SIZE)
        else:
            with open(path, "w+b", buffering=0) as file:
                file.write(bytes(_SIZE))  # a hole would be a SIGBUS on a full disk
                self._page = mmap.mmap(file.fileno(), _SIZE)
        self.cells = memoryview(self._page).cast("d")
        self._rows: dict[str, int] = {}
        self.method, self.row = "", self.row_of("")

    def name(self, method: str) -> None:
        self.method, self.row = method, self._rows.get(method) or self.row_of(method)
        struct.pack_into("200s", self._page, _NAME_OFFSET, method.encode("utf-8", "replace"))

    def row_of(self, method: str) -> int:
        """Return the index in ``cells`` at which the method's own figures begin."""
        if method not in self._rows:
            if len(self._rows) >= MAX_METHODS - 1 and method != OTHER_METHODS:
                return self.row_of(OTHER_METHODS)
            offset = _LAYOUT.size + len(self._rows) * _ROW.size
            _ROW.pack_into(self._page, offset, 0, 0, 0, method.encode("utf-8", "replace"))
            self._rows[method] = offset // 8
        return self._rows[method]

    def count(self, row: int, calls: int, seconds: float) -> None:
        cells = self.cells
        cells[CALLS] += calls
        cells[SECONDS] += seconds
        cells[row + CALLS] += calls
        cells[row + SECONDS] += seconds

    def note_failure(self, text: str) -> None:
        data, room = text.encode("utf-8", "replace"), _FAILURE.size - 8
        if len(data) > room:
            data = data[: room // 4] + b"\n[...]\n" + data[room // 4 + 7 - room :]
        _FAILURE.pack_into(self._page, _FAILURE_OFFSET, time.time(), data)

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
    if not (cells[SINCE] or cells[PAUSES]):
        return Reading(*totals, call=call)
    method = _text(name) if cells[SINCE] else ""
    return Reading(
        *totals,
        max(1, int(cells[TASKS])),
        f"{method} (in the debugger)".lstrip() if cells[PAUSES] else method,
        max(0.0, now - (cells[SINCE] or now)),
        call,
        bool(cells[IS_GUESS]),
        0.0 if cells[PAUSES] else cells[DEADLINE],
        cells[TIMEOUT],
    )


def read_details(path: str) -> Details:
    try:
        with open(path, "rb") as file:
            page = file.read(_SIZE)
        failed_at, failure = _FAILURE.unpack_from(page, _FAILURE_OFFSET)
    except (OSError, struct.error):
        return Details()
    methods = [
        MethodFigures(_text(name), int(calls), int(errors), seconds)
        for calls, errors, seconds, name in _ROW.iter_unpack(page[_LAYOUT.size : _FAILURE_OFFSET])
        if name[0] and (calls or errors)
    ]
    return Details(tuple(methods), _text(failure), failed_at)


def _text(padded: bytes) -> str:
    return padded.rstrip(b"\0").decode("utf-8", "ignore")
