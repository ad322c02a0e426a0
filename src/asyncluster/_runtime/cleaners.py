"""Keeping temporary folders from the cleaners that delete whatever looks unused, as systemd's does."""

import asyncio
import contextlib
import os

from asyncluster._runtime.tasks import off_loop

TOUCH_SECONDS = 3600.0


async def keep_fresh(folder: str | os.PathLike[str]) -> None:
    """Touch everything in ``folder`` now and then, until this is cancelled."""

    def touch() -> None:
        for parent, _, names in os.walk(folder):
            for path in (parent, *(os.path.join(parent, name) for name in names)):
                with contextlib.suppress(OSError):
                    os.utime(path, follow_symlinks=False)

    while True:
        await asyncio.sleep(TOUCH_SECONDS)
        await off_loop(touch)
