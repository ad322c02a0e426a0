"""A submitted script, which runs on the main thread of a detached actor and ends it."""

import os
import runpy
import sys
from dataclasses import dataclass
from typing import NoReturn


@dataclass
class Run:
    """``target`` is a path from the working folder, or a module's name."""

    target: str
    is_module: bool
    arguments: list[str]


def execute(run: Run) -> NoReturn:
    """As Python itself would, up to the exit code."""
    sys.argv = [run.target, *run.arguments]
    try:
        if run.is_module:
            runpy.run_module(run.target, run_name="__main__", alter_sys=True)
        else:
            runpy.run_path(os.path.abspath(run.target), run_name="__main__")
    except Exception as error:
        frames = error.__traceback__
        while frames and frames.tb_frame.f_globals.get("__name__") in (__name__, "runpy"):
            frames = frames.tb_next
        sys.excepthook(type(error), error.with_traceback(frames), frames)
        sys.exit(1)
    sys.exit(0)
