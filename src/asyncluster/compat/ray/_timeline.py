"""`timeline`, which reads a native timeline while that goes on."""

import contextlib
import json
import logging
import os
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import asyncluster

_path: Path | None = None  # while calls are recorded
_block = contextlib.ExitStack()


@contextlib.contextmanager
def recording() -> Iterator[None]:
    global _path
    with tempfile.TemporaryDirectory() as folder, _block:
        _block.enter_context(asyncluster.timeline(path := Path(folder, "trace.json")))
        _path = path
        try:
            yield
        finally:
            _path = None


def timeline(filename: str | os.PathLike[str] | None = None) -> list[dict[str, Any]] | None:
    """Write or return the Chrome trace of the calls since `init`, or since this was last called."""
    events: list[dict[str, Any]] = []
    if _path:
        _block.close()
        events = json.loads(_path.read_bytes())["traceEvents"]
        _block.enter_context(asyncluster.timeline(_path))
    else:
        logging.getLogger("asyncluster").warning(
            "asyncluster: the timeline is empty; set RAY_PROFILING=1 before ray.init"
        )
    if filename is None:
        return events
    Path(filename).write_text(json.dumps(events))
    return None
