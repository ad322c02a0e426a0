"""A submitted script, which runs on the main thread of a detached actor and ends it."""

import os
import pkgutil
import runpy
import signal
import sys
from dataclasses import dataclass
from typing import NoReturn

from asyncluster._caller.membership import inherited
from asyncluster._job import signals


@dataclass
class Run:
    """``target`` is a path from the working folder, or a module's name."""

    target: str
    is_module: bool
    arguments: list[str]


def execute(run: Run) -> NoReturn:
    """As Python itself would, up to the exit code."""
    sys.argv = [run.target, *run.arguments]
    signals.raise_on_sigint()
    try:
        _run_in_main(run)
    except (Exception, KeyboardInterrupt) as error:
        frames = error.__traceback__
        while frames and frames.tb_frame.f_globals.get("__name__") in (__name__, "runpy"):
            frames = frames.tb_next
        sys.excepthook(type(error), error.with_traceback(frames), frames)
        sys.exit(128 + signal.SIGINT if isinstance(error, KeyboardInterrupt) else 1)
    sys.exit(0)


def _run_in_main(run: Run) -> None:
    """`runpy`'s public functions take their ``__main__`` away before threads and exit handlers have run."""
    run_as_main = runpy._run_module_as_main  # type: ignore[attr-defined]
    if run.is_module:
        run_as_main(run.target)
        return
    membership = inherited()
    assert membership
    path = sys.argv[0] = os.path.normpath(os.path.join(membership.frozen_cwd, run.target))
    main = sys.modules["__main__"]
    if pkgutil.get_importer(path):  # a zip archive
        sys.path.insert(0, path)
        run_as_main("__main__", alter_argv=False)
        return
    with open(path, "rb") as file:
        if not (code := pkgutil.read_code(file)):
            file.seek(0)
            code = compile(file.read(), path, "exec")
    vars(main).update(__file__=path, __cached__=None, __loader__=None)
    exec(code, vars(main))
