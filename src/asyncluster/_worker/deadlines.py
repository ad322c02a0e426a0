"""Ending calls that run past their timeout. The worker does it, as a job's own threads may all be stuck.

The job writes the deadline into its page of `activity`, and so a call that keeps it costs no message.
"""

import asyncio
import contextlib
import os
import time
from collections.abc import Awaitable, Callable

from asyncluster._wire import activity
from asyncluster._wire.causes import Code, because
from asyncluster._wire.observing import DEADLINE_SIGNAL
from asyncluster._worker.job import Job

GRACE_SECONDS = 1.0
_SIGNAL_SECONDS = 0.05  # the job passes over a signal that finds it where nothing may be raised
_LOOK_SECONDS = 0.005, 0.25  # between looks at the page: at least, and at most


async def enforce(job: Job, path: str, take_stack: Callable[[], Awaitable[str]]) -> activity.Reading:
    """Return what the job was doing, once it has had to be killed."""
    await job.has_timeouts.wait()
    overdue, told_at = 0.0, 0.0  # a deadline, and when the job was first told that it has passed
    while True:
        reading, now = activity.read(path), time.monotonic()
        pause = min(job.shortest_timeout, _LOOK_SECONDS[1])
        if reading.deadline > now:
            pause = min(pause, reading.deadline - now)
        elif reading.deadline and job.pid:
            if reading.deadline != overdue:
                overdue, told_at = reading.deadline, now
            if now - told_at >= GRACE_SECONDS:
                stack = await take_stack()
                if (reading := activity.read(path)).deadline == overdue and not job.cause:
                    job.kill(because(Code.TIMED_OUT, f"{reading.timeout:g}", _main_part(stack)))
                    return reading
            with contextlib.suppress(ProcessLookupError):
                os.kill(job.pid, DEADLINE_SIGNAL)
            pause = min(pause, _SIGNAL_SECONDS)
        await asyncio.sleep(max(pause, _LOOK_SECONDS[0]))


def _main_part(stack: str) -> str:
    """Keep what calls are awaiting and the main thread, which is listed last, without our own frames."""
    *others, main = stack.strip().split("\n\n")
    lines = "\n".join([*(part for part in others if "hread 0x" not in part.partition("\n")[0]), main]).split(
        "\n"
    )
    return "\n".join(line for line in lines if line.startswith("  File") and "/asyncluster/_" not in line)
