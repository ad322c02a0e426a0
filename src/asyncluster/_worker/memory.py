"""Measuring jobs against their ``max_memory``."""

import contextlib
from collections.abc import Collection

from asyncluster._runtime import processes
from asyncluster._worker.job import Job


def resident_bytes(jobs: Collection[Job]) -> dict[Job, int]:
    """Return the resident memory of each job, with that of all its descendants."""
    import psutil

    members: dict[int, set[int]] = {job.tag: set() for job in jobs}
    for pid, tag in processes.tagged():
        if tag in members:
            members[tag].add(pid)
    totals = dict.fromkeys(jobs, 0)
    for job in jobs:
        pids = members[job.tag]
        if not pids and job.pid:  # tags do not work here
            with contextlib.suppress(psutil.Error):
                pids = {job.pid, *(child.pid for child in psutil.Process(job.pid).children(recursive=True))}
        for pid in pids:
            with contextlib.suppress(psutil.Error):
                totals[job] += psutil.Process(pid).memory_info().rss
    return totals
