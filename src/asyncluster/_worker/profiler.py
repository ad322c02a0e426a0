"""Sampling a job's stacks: by py-spy where the system lets it read another process, or else from inside."""

import asyncio
import contextlib
import os
import secrets
import shutil
import subprocess
import sysconfig
import time
from pathlib import Path

from asyncluster._runtime.tasks import off_loop
from asyncluster._wire import debugging as d
from asyncluster._worker.job import Job
from asyncluster._worker.scratch import Scratch

_LATE_SECONDS = 3.0
_POLL_SECONDS = 0.05


class Profiler:
    def __init__(self, scratch: Scratch) -> None:
        self._scratch = scratch
        self._busy: set[Job] = set()

    async def profile(self, job: Job | None, question: d.ProfileQuery) -> d.Profile:
        if not (job and job.pid):
            return d.Profile(failure="it is starting or has ended")
        if job in self._busy:
            return d.Profile(failure="another profile of it is being taken; try again after that")
        seconds, stem = min(question.seconds, d.MAX_PROFILE_SECONDS), self._scratch.path / question.job_id
        request, result = stem.with_suffix(d.PROFILE_REQUEST_SUFFIX), stem.with_suffix(d.PROFILE_SUFFIX)
        self._busy.add(job)
        try:
            result.unlink(missing_ok=True)
            if await _sample_from_outside(job.pid, seconds, result):
                return d.Profile(result.read_text(errors="replace"))
            request.write_text(f"{seconds} {secrets.token_hex(8)}")
            return await _sample_from_inside(job, seconds, result)
        except OSError as error:
            return d.Profile(failure=f"its worker cannot keep the samples: {error.strerror}")
        finally:
            self._busy.remove(job)
            for path in request, result:
                with contextlib.suppress(OSError):
                    path.unlink()


async def _sample_from_outside(pid: int, seconds: int, result: Path) -> bool:
    """Return whether py-spy could."""
    folders = os.pathsep.join([sysconfig.get_path("scripts"), *os.get_exec_path()])
    if not (program := shutil.which("py-spy", path=folders)):
        return False
    command = [
        *(program, "record", f"--pid={pid}", f"--duration={seconds}", f"--rate={d.SAMPLES_PER_SECOND}"),
        *("--format=raw", f"--output={result}", "--idle", "--threads", "--function", "--full-filenames"),
        "--nonblocking",
    ]
    quiet = subprocess.DEVNULL
    process = subprocess.Popen(command, stdin=quiet, stdout=quiet, stderr=quiet)
    try:
        await off_loop(process.wait)
    finally:
        process.kill()
        process.wait()
    return result.exists() and result.stat().st_size > 0


async def _sample_from_inside(job: Job, seconds: int, result: Path) -> d.Profile:
    result.unlink(missing_ok=True)
    if job.pid and not job.ended.is_set():
        os.kill(job.pid, d.PROFILE_SIGNAL)
    deadline = time.monotonic() + seconds + _LATE_SECONDS
    while not result.exists():
        if job.ended.is_set():
            return d.Profile(failure="it has ended")
        if time.monotonic() > deadline:
            return d.Profile(
                failure="py-spy may not read it, and it is in C code that keeps it from sampling itself; "
                "see where with `asyncluster stack`"
            )
        await asyncio.sleep(_POLL_SECONDS)
    return d.Profile(result.read_text(errors="replace"), is_from_inside=True)
