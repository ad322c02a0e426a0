"""Recording calls for a timeline.

A call that is traced carries the time at which it was made. Its reply brings that back with the job's own
times, and with the records of the calls that the job has made for it. So nobody has to be asked afterwards.
Times are on the monotonic clock of the machine that took them.
"""

from contextvars import ContextVar
from time import monotonic
from typing import Any, NamedTuple

from asyncluster._runtime import forks
from asyncluster._wire import calls

MAX_CALLS = 100_000
_MAX_TIMELINES = 8  # that a job keeps records for


class Record(NamedTuple):
    """``free`` is when the job had last finished a call, or its constructor."""

    process: str
    method: str
    made: float
    free: float
    began: float
    ended: float
    has_failed: bool
    caller: str
    answered: float


is_on = False  # it may be that calls are to be traced
process = ""  # the name of this one; that of a client is empty
own_timeline = 0  # the id of the one that this process is making
serving = ContextVar("serving", default=0)  # and of the one that the running call is part of
records: dict[int, list[tuple[Any, ...]]] = {}


def begin(timeline_id: int) -> None:
    global is_on
    is_on = True
    if timeline_id not in records:
        for oldest in [each for each in records if each != own_timeline][:-_MAX_TIMELINES]:
            del records[oldest]
        records[timeline_id] = []


def stamp(operation: int, extras: calls.Extras) -> calls.Extras:
    """Return the extras for a call that is being made."""
    kept = records.get(timeline_id := own_timeline or serving.get())
    if kept is None or len(kept) > MAX_CALLS or operation not in (calls.CALL, calls.NEXT):
        return extras
    trace = {calls.TRACE: (timeline_id, monotonic())}
    return trace | extras if extras else trace  # a function's call has had its stamp since before it waited


def stamped(request: calls.Outgoing) -> calls.Outgoing:
    operation, name, payload, buffers, extras = request
    return operation, name, payload, buffers, stamp(operation, extras)


def note(extras: dict[str, Any]) -> None:
    """Take what a reply has brought."""
    if span := extras.get(calls.TRACE):
        timeline_id, times, inner = span
        if (kept := records.get(timeline_id)) is not None and len(kept) <= MAX_CALLS:
            kept.append((*times, process, monotonic()))
            kept += inner


@forks.in_child
def _forget_in_child() -> None:
    global is_on, own_timeline
    is_on, own_timeline = False, 0
    records.clear()
