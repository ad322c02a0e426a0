"""The fork server: a clean, single-threaded process that has imported all that a job needs.

It forks a job for each request, and reports each job's exit. When its worker goes, even by
``kill -9``, it kills whatever that worker's jobs left running, and removes the worker's files.
"""

import contextlib
import gc
import importlib
import json
import os
import select
import shutil
import signal
import socket
import sys
import traceback
from collections.abc import Iterator
from typing import NoReturn

from asyncluster._job import lifecycle, signals
from asyncluster._runtime import processes
from asyncluster._wire import forking


def main(descriptor: int) -> None:
    settings = json.loads(os.environ.pop(forking.SETTINGS_VARIABLE))
    worker = socket.socket(fileno=descriptor)
    worker.setblocking(True)
    worker.set_inheritable(False)
    del sys.argv[1:]
    with _without_starting_cuda():
        _preload(["numpy", *settings["preload"]], settings["import_paths"])
    signals.reset()
    lifecycle.warm_up()
    gc.freeze()  # or each job's collector would write to, and so copy, all the pages that it shares
    children: dict[int, int] = {}  # tags, by pid
    try:
        tag, control, handover = _serve(worker, children)
    except (EOFError, ConnectionError):
        _clean_up(children, range(*settings["tags"]), settings["scratch"])
    worker.close()
    lifecycle.run_job(tag, control, handover)


@contextlib.contextmanager
def _without_starting_cuda() -> Iterator[None]:
    """`torch.cuda.is_available` would start it, without devices, for all the jobs that are to come."""
    variable = "PYTORCH_NVML_BASED_CUDA_CHECK"
    before, os.environ[variable] = os.environ.get(variable), "1"
    yield
    if before is None:
        del os.environ[variable]
    else:
        os.environ[variable] = before
    if forget := getattr(getattr(sys.modules.get("torch.cuda"), "device_count", None), "cache_clear", None):
        forget()  # torch 2.3 and earlier


def _preload(modules: list[str], import_paths: list[str]) -> None:
    original = list(sys.path)
    for name in modules:
        try:
            importlib.import_module(name)
        except BaseException as error:
            # Said first: once the socket has closed, the worker kills this process.
            reason = traceback.format_exception_only(error)[-1].strip()
            print(f"cannot preload {name!r}: {reason}", file=sys.stderr, flush=True)
            sys.exit(1)
        sys.path += [path for path in import_paths if path not in sys.path]  # after numpy, ours
    sys.path[:] = [path for path in sys.path if path in original or path not in import_paths]


def _serve(worker: socket.socket, children: dict[int, int]) -> tuple[int, int, int]:
    """Serve until the worker goes. Returns only in a new job: its tag, control socket and handover."""
    wakeups, wakeup_writer = socket.socketpair()
    wakeup_writer.setblocking(False)
    signal.set_wakeup_fd(wakeup_writer.fileno(), warn_on_full_buffer=False)
    signal.signal(signal.SIGCHLD, lambda *_: None)
    poller = select.poll()
    poller.register(worker, select.POLLIN)
    poller.register(wakeups, select.POLLIN)
    worker.sendall(forking.REPORT.pack(0, 0))
    while True:
        for descriptor, _ in poller.poll():
            if descriptor == wakeups.fileno():
                wakeups.recv(4096)
                _report_exits(worker, children)
                continue
            request, descriptors, _, _ = socket.recv_fds(worker, forking.REQUEST.size, 2)
            if not request:
                raise EOFError
            (tag,) = forking.REQUEST.unpack(request)
            try:
                pid = os.fork()
            except OSError as error:  # the worker sees the job's sockets close
                print(error, file=sys.stderr)
            else:
                if pid == 0:
                    signal.set_wakeup_fd(-1)
                    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
                    wakeups.close()
                    wakeup_writer.close()
                    return tag, descriptors[0], descriptors[1]
                children[pid] = tag
            for each in descriptors:
                os.close(each)


def _report_exits(worker: socket.socket, children: dict[int, int]) -> None:
    codes = {}
    while children:
        pid, status = os.waitpid(-1, os.WNOHANG)
        if not pid:
            break
        if tag := children.pop(pid, None):
            processes.kill_group(pid)
            codes[tag] = os.waitstatus_to_exitcode(status)
    if codes:
        processes.kill_tagged(codes.__contains__)  # once for all, as it looks at every process
        worker.sendall(b"".join(forking.REPORT.pack(tag, code) for tag, code in codes.items()))


def _clean_up(children: dict[int, int], tags: range, scratch: str) -> NoReturn:
    for pid in children:
        processes.kill_group(pid)
        os.kill(pid, signal.SIGKILL)  # it may be too young to have a group
    processes.kill_tagged(tags.__contains__)
    for pid in children:
        with contextlib.suppress(ChildProcessError):
            os.waitpid(pid, 0)
    shutil.rmtree(scratch, ignore_errors=True)
    os._exit(0)  # the exit handlers of preloaded modules are for the jobs
