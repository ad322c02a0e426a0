"""`timeline`: where the time of this process's calls goes."""

import os
import secrets
import sys
import time
from pathlib import Path
from typing import Any, BinaryIO

import msgspec

from asyncluster._caller import tracing
from asyncluster._runtime.tasks import logger, off_loop


def timeline(path: str | os.PathLike[str]) -> "Timeline":
    """Record this process's calls, and those that they make, for a ``with`` or ``async with`` block.

    On leaving it, even by an exception, ``path`` gets a Chrome trace that https://ui.perfetto.dev opens. That
    shows when each call was queued, running and moving. It has the first 100,000 calls to be answered.
    """
    return Timeline(Path(path))


class Timeline:
    def __init__(self, path: Path) -> None:
        self._path = path

    def __enter__(self) -> None:
        if tracing.own_timeline:
            raise RuntimeError("this process is making a timeline already; leave that block first")
        self._path.open("ab").close()  # so that a wrong path is found now, and an older trace stays for now
        self._path, self._start = self._path.absolute(), time.monotonic()
        tracing.own_timeline = secrets.randbits(62) + 1
        tracing.begin(tracing.own_timeline)

    def __exit__(self, *exc_info: object) -> None:
        self._write(self._finish())

    async def __aenter__(self) -> None:
        self.__enter__()

    async def __aexit__(self, *exc_info: object) -> None:
        records = self._finish()
        await off_loop(lambda: self._write(records), to_the_end=True)

    def _finish(self) -> list[tuple[Any, ...]] | None:
        """A forked child that leaves the block has nothing."""
        records, tracing.own_timeline = tracing.records.pop(tracing.own_timeline, None), 0
        tracing.is_on = bool(tracing.records)
        return records

    def _write(self, records: list[tuple[Any, ...]] | None) -> None:
        if records is None:
            return
        if len(records) > tracing.MAX_CALLS:
            logger.warning(
                "asyncluster: %s has only the first %d calls; time a shorter block",
                self._path,
                tracing.MAX_CALLS,
            )
        with open(self._path, "wb") as file:
            _write_events(file, [tracing.Record(*each) for each in records[: tracing.MAX_CALLS]], self._start)


def _write_events(file: BinaryIO, records: list[tracing.Record], start: float) -> None:
    from asyncluster._caller import chrome_trace

    title = tracing.process or ascii(Path(sys.argv[0] if sys.argv else "").name or "script")[1:-1]
    encode, separator = msgspec.json.Encoder().encode, b'{"displayTimeUnit":"ms","traceEvents":[\n'
    for event in chrome_trace.events(records, tracing.process, title, start):
        file.write(separator + encode(event))
        separator = b",\n"
    file.write(b"\n]}\n")
