"""Turning a warm process into the place where one actor's code runs."""

import importlib
import math
import os
import sys

from asyncluster._code import packages
from asyncluster._wire.forking import GPU_VARIABLES, THREAD_VARIABLES
from asyncluster._wire.messages import Assignment, Environment


def reseed() -> None:
    """Part from the fork server's random state. `random` sees to that by itself."""
    if numpy_random := sys.modules.get("numpy.random"):
        numpy_random.seed()
    if torch := sys.modules.get("torch"):
        torch.seed()


def prepare(assignment: Assignment) -> None:
    start, spec = assignment.start, assignment.start.request.spec
    # Straight into a file, unbuffered: a print then waits for nobody, and survives kill -9.
    log = os.open(assignment.log_path, os.O_WRONLY | os.O_CREAT | os.O_APPEND, 0o600)
    os.dup2(log, 1)
    os.dup2(log, 2)
    os.close(log)
    counts = [spec.env.get(name, "") for name in THREAD_VARIABLES]
    threads = next(filter(str.isdecimal, counts), str(max(1, math.floor(spec.n_cpu))))
    os.environ.update(dict.fromkeys(THREAD_VARIABLES, threads))
    given = next((spec.env[name] for name in GPU_VARIABLES if name in spec.env), None)
    visible = ",".join(start.seat.visible_gpus if start.seat else start.gpus)
    os.environ.update(dict.fromkeys(GPU_VARIABLES, visible if given is None else given))
    os.environ["PWD"] = assignment.cwd
    os.environ.update(spec.env)
    os.chdir(assignment.cwd)
    extra_paths = spec.env.get("PYTHONPATH", "").split(os.pathsep)
    # The creator's $PYTHONPATH may have installed packages, which must not hide those that were asked for.
    has_own = spec.environment != Environment()
    last = [path for path in assignment.import_paths if has_own and packages.installed([path])]
    first = [path for path in assignment.import_paths if path not in last]
    sys.path[:] = [*first, *filter(None, extra_paths), *sys.path, *last]
    importlib.invalidate_caches()
    if any(os.environ[name] != "1" for name in THREAD_VARIABLES):
        _resize_thread_pools()


def _resize_thread_pools() -> None:
    """Tell the libraries that the fork server loaded, with one thread each, what the variables now say."""
    from threadpoolctl import ThreadpoolController

    def threads(library: str) -> int:
        own = os.environ.get(f"{library.upper()}_NUM_THREADS", os.environ["OMP_NUM_THREADS"])
        return max(1, int(own)) if own.isdecimal() else 1

    for controller in ThreadpoolController().lib_controllers:
        controller.set_num_threads(threads(controller.internal_api))
    if torch := sys.modules.get("torch"):
        torch.set_num_threads(threads("omp"))
