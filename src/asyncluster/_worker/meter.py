"""Measuring a worker's actors for its heartbeat, from outside and without their help."""

import contextlib
import mmap
import os
import sys
import time
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass, field

import msgpack

from asyncluster._runtime import processes
from asyncluster._wire import activity
from asyncluster._wire.observing import ActorUsage, WorkerUsage
from asyncluster._worker.job import Job

_THOROUGH_EVERY = 5  # beats, between looks at idle processes and for new children
_MEMORY_STEP = 1 << 18  # a smaller change is not news
_TICKS_PER_SECOND = os.sysconf("SC_CLK_TCK")


@dataclass
class Gauge:
    """The figures of one job. ``pending`` is the number of calls that each caller waits for."""

    path: str
    job: Job | None = None
    pending: dict[object, int] = field(default_factory=dict)
    usage: ActorUsage = field(default_factory=ActorUsage)
    reported: ActorUsage | None = None
    read_at: float = field(default_factory=time.monotonic)
    measured_at: float = field(default_factory=time.monotonic)
    cpu_seconds: dict[int, float] = field(default_factory=dict)  # by pid


class Meter:
    def __init__(self) -> None:
        self.gauges: dict[str, Gauge] = {}
        self._parting: dict[str, ActorUsage] = {}  # the last figures of jobs that have just ended
        self._families: Mapping[int, list[int]] = {}  # pids, by tag
        self._calls = self._errors = self._reported_calls = self._beats = 0
        self._seconds = 0.0
        self._reported_at = time.monotonic()

    def retire(self, job_id: str) -> None:
        gauge = self.gauges.pop(job_id)
        self._read(gauge)
        last = gauge.usage
        self._parting[job_id] = ActorUsage(last.calls, last.errors, last.call_seconds, latency=last.latency)

    def start_over(self) -> None:
        """Have the next report hold everything, for a master that has heard nothing yet."""
        for gauge in self.gauges.values():
            gauge.reported = None

    def report(self, log_bytes: int) -> bytes:
        """Return the worker's totals, and the figures of the actors for which they changed."""
        changed, self._parting = self._parting, {}
        self._beats += 1
        if self.gauges and self._beats % _THOROUGH_EVERY == 0:
            self._find_families()
        for index, (job_id, gauge) in enumerate(self.gauges.items(), self._beats):
            self._read(gauge)
            usage = gauge.usage
            if (
                usage.call_rate
                or usage.method
                or usage.cpu
                or not usage.memory
                or index % _THOROUGH_EVERY == 0
            ):
                self._measure(gauge)
            if gauge.usage != gauge.reported:
                changed[job_id] = gauge.reported = gauge.usage
        now = time.monotonic()
        total = WorkerUsage(
            round(sum(gauge.usage.cpu for gauge in self.gauges.values()), 2),
            sum(gauge.usage.memory for gauge in self.gauges.values()),
            round((self._calls - self._reported_calls) / max(now - self._reported_at, 1e-3), 2),
            self._calls,
            self._errors,
            self._seconds,
            log_bytes,
            *_host_memory(),
        )
        self._reported_calls, self._reported_at = self._calls, now
        pack = msgpack.Packer().pack
        return bytes(pack((total, {job_id: pack(usage) for job_id, usage in changed.items()})))

    def _read(self, gauge: Gauge) -> None:
        before, reading, now = gauge.usage, activity.read(gauge.path), time.monotonic()
        if reading.calls < before.calls:  # it could not be read
            return
        is_idle = not (reading.method or before.method or before.call_rate or before.queued)
        is_same = (reading.calls, reading.errors) == (before.calls, before.errors)
        if is_idle and is_same and not any(gauge.pending.values()):
            gauge.read_at = now
            return
        calls, seconds = reading.calls - before.calls, max(0.0, reading.seconds - before.call_seconds)
        self._calls += calls
        self._errors += max(0, reading.errors - before.errors)
        self._seconds += seconds
        gauge.usage = ActorUsage(
            reading.calls,
            reading.errors,
            reading.seconds,
            round(calls / max(now - gauge.read_at, 1e-3), 2),
            seconds / calls if calls else before.latency,
            reading.method,
            reading.method_seconds,
            reading.running_calls,
            max(0, sum(gauge.pending.values()) - reading.running_calls),
            before.cpu,
            before.memory,
        )
        gauge.read_at = now

    def _measure(self, gauge: Gauge) -> None:
        if not (gauge.job and gauge.job.pid):
            return
        pids = {gauge.job.pid, *self._families.get(gauge.job.tag, ())}
        found = {pid: figures for pid in pids if (figures := _process_figures(pid))}
        # A child that is new to us may have been at work for several beats, so it counts from now on.
        earlier = {gauge.job.pid: 0.0, **gauge.cpu_seconds}
        spent = sum(seconds - earlier.get(pid, seconds) for pid, (seconds, _) in found.items())
        now = time.monotonic()
        gauge.usage = gauge.usage._replace(
            cpu=round(max(0.0, spent) / max(now - gauge.measured_at, 0.5), 2),
            memory=sum(resident for _, resident in found.values()) // _MEMORY_STEP * _MEMORY_STEP,
        )
        gauge.cpu_seconds, gauge.measured_at = {pid: seconds for pid, (seconds, _) in found.items()}, now

    def _find_families(self) -> None:
        families = defaultdict(list)
        with contextlib.suppress(OSError):  # no descriptor to spare just now
            for pid, tag in processes.tagged():
                families[tag].append(pid)
        self._families = families


# On Linux these two read /proc themselves: psutil would add to every cluster's start-up and memory.


def _process_figures(pid: int) -> tuple[float, int] | None:
    """Return a process's seconds of CPU time and its resident bytes, or None if it is gone."""
    if sys.platform == "linux":
        fields = _read_small(f"/proc/{pid}/stat").rpartition(b")")[2].split()
        if not fields:
            return None
        return (int(fields[11]) + int(fields[12])) / _TICKS_PER_SECOND, int(fields[21]) * mmap.PAGESIZE
    import psutil

    try:
        process = psutil.Process(pid)
        return sum(process.cpu_times()[:2]), process.memory_info().rss
    except psutil.Error:
        return None


def _host_memory() -> tuple[int, int]:
    """Return how many bytes the machine has, and how many of them are not available."""
    if sys.platform == "linux":
        words = _read_small("/proc/meminfo").split()
        total, available = (
            int(words[words.index(name) + 1]) << 10 if name in words else 0
            for name in (b"MemTotal:", b"MemAvailable:")
        )
        return total, total - available
    import psutil

    memory = psutil.virtual_memory()
    return memory.total, memory.total - memory.available


def _read_small(path: str) -> bytes:
    try:
        with open(path, "rb", buffering=0) as file:
            return file.read(1024)
    except OSError:
        return b""
