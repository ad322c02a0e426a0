"""A timeline's records in the Trace Event Format, which Perfetto and chrome://tracing open."""

import heapq
import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import Any

from asyncluster._caller.tracing import Record

_SHORTEST_SECONDS = 1e-6


def events(records: Sequence[Record], root: str, title: str, start: float) -> Iterator[dict[str, Any]]:
    """``root`` is the process that has made the timeline, from ``start`` on. It is shown as ``title``."""
    offsets = _clock_offsets(records, root)
    names = sorted({each.process for each in records} | {each.caller for each in records}, key=str)
    pids = {name: number for number, name in enumerate(dict.fromkeys([root, *names]), 1)}
    for name, pid in pids.items():
        yield {
            "ph": "M",
            "name": "process_name",
            "pid": pid,
            "args": {"name": title if name == root else name},
        }

    def microseconds(seconds: float) -> float:
        return round((seconds - start) * 1e6, 3)

    lanes: dict[str, _Lanes] = defaultdict(_Lanes)
    for number, record in enumerate(sorted(records, key=lambda each: each.began)):
        own, theirs, pid = offsets[record.process], offsets[record.caller], pids[record.process]
        began, ended = record.began + own, record.ended + own
        made, answered = min(record.made + theirs, began), max(record.answered + theirs, ended)
        dequeued = min(max(made, record.free + own), began)
        lane, is_new = lanes[record.process].take(began, ended)
        tid, method = pid << 20 | lane, record.method.partition(" (")[0]
        if is_new:
            yield {"ph": "M", "name": "thread_name", "pid": pid, "tid": tid, "args": {"name": "running"}}
        details = {
            "caller": title if record.caller == root else record.caller,
            "queued_ms": round((dequeued - made) * 1e3, 3),
            "moving_ms": round((began - dequeued + answered - ended) * 1e3, 3),
            **({"failed": True} if record.has_failed else {}),
        }
        times = {"ts": microseconds(began), "dur": round(microseconds(ended) - microseconds(began), 3)}
        yield {"ph": "X", "cat": "running", "name": method, "pid": pid, "tid": tid, **times, "args": details}
        for kind, first, last in (
            ("queued", made, dequeued),
            ("moving", dequeued, began),
            ("moving", ended, answered),
        ):
            if last - first >= _SHORTEST_SECONDS:
                span = {"cat": kind, "name": kind, "pid": pid, "id2": {"local": hex(number)}}
                yield {"ph": "b", **span, "ts": microseconds(first), "args": {"method": method}}
                yield {"ph": "e", **span, "ts": microseconds(last)}


class _Lanes:
    """Calls that overlap, as those of ``async def`` methods do, need a row each."""

    def __init__(self) -> None:
        self._busy: list[tuple[float, int]] = []
        self._free: list[int] = []

    def take(self, began: float, ended: float) -> tuple[int, bool]:
        """Return a row, and whether it is a new one. Calls come in the order in which they began."""
        while self._busy and self._busy[0][0] <= began:
            heapq.heappush(self._free, heapq.heappop(self._busy)[1])
        is_new = not self._free
        lane = len(self._busy) if is_new else heapq.heappop(self._free)
        heapq.heappush(self._busy, (ended, lane))
        return lane, is_new


def _clock_offsets(records: Sequence[Record], root: str) -> dict[str, float]:
    """Return what to add to each process's times, so that every call runs between its making and answer."""
    bounds: dict[str, dict[str, tuple[float, float]]] = defaultdict(dict)
    for each in records:
        low, high = bounds[each.caller].get(each.process, (-math.inf, math.inf))
        bounds[each.caller][each.process] = (
            max(low, each.made - each.began),
            min(high, each.answered - each.ended),
        )
    offsets, reached = defaultdict(float, {root: 0.0}), [root]
    for caller in reached:
        for process, (low, high) in bounds[caller].items():
            if process not in offsets:
                offsets[process] = offsets[caller] + (0.0 if low <= 0 <= high else (low + high) / 2)
                reached.append(process)
    return offsets
