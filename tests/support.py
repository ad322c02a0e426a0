"""Waiting on conditions, and running scripts and commands as a user would."""

import asyncio
import contextlib
import inspect
import itertools
import os
import re
import secrets
import signal
import socket
import sqlite3
import subprocess
import sys
import textwrap
import time
from pathlib import Path

import psutil

ROOT = Path(__file__).parent.parent
ASYNCLUSTER = [sys.executable, "-m", "asyncluster"]
PERMANENT = set()  # ids of processes that last for the whole run
_PORTS = itertools.count(10_000 + secrets.randbelow(9000))


def eventually(condition, *, seconds=20, otherwise=lambda: ""):
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, f"not within {seconds} s: {otherwise()}"
        time.sleep(0.01)
    return result


async def soon(condition, *, seconds=20):
    async with asyncio.timeout(seconds):
        while True:
            result = condition()
            if result := (await result if inspect.isawaitable(result) else result):
                return result
            await asyncio.sleep(0.01)


async def vacant_cpus_reach(client, number):
    async def reached():
        return (await client.status()).vacant_cpus == number

    await soon(reached)


def free_port():
    """Never the same twice, and below the range that the kernel hands out, so nobody takes it meanwhile."""
    for port in _PORTS:
        with socket.socket() as probe, contextlib.suppress(OSError):
            probe.bind(("127.0.0.1", port))
            return port


def is_running(process):
    try:
        process = psutil.Process(process) if isinstance(process, int) else process
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def descendants(pid=None):
    """Leaves out the tracker and fork server that multiprocessing keeps for good."""
    found = []
    for process in psutil.Process(pid).children(recursive=True):
        with contextlib.suppress(psutil.Error):
            is_kept = process.pid in PERMANENT or "from multiprocessing" in " ".join(process.cmdline())
            if is_running(process) and not is_kept:
                found.append(process)
    return found


def descriptors():
    """This process's open descriptors, without the one that listed them."""
    return {path for number in os.listdir("/dev/fd") if os.path.exists(path := f"/dev/fd/{number}")}


def sql(folder, statement, *parameters):
    """Run it on the index of the store in that folder."""
    with contextlib.closing(sqlite3.connect(Path(folder, "store.sqlite"), isolation_level=None)) as db:
        return db.execute(statement, parameters).fetchall()


def write(path, text):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(textwrap.dedent(text))
    return path


def run(command, *, check=True, timeout=50, env=None, **options):
    done = subprocess.run(
        list(map(str, command)),
        capture_output=True,
        text=True,
        timeout=timeout,
        env={**os.environ, **(env or {})},
        **options,
    )
    assert not check or done.returncode == 0, done.stdout + done.stderr
    return done


def run_script(folder, source, *arguments, **options):
    """Return what the script printed. It must exit 0 and write nothing to stderr."""
    script = write(folder / "script.py", source)
    done = run(
        [sys.executable, "-W", "ignore::DeprecationWarning", script, *arguments], cwd=folder, **options
    )
    assert done.stderr == ""
    return done.stdout


@contextlib.contextmanager
def started(command, *, env=None, **options):
    """Run ``command`` for the length of the block, with its output in ``.stdout``."""
    process = subprocess.Popen(
        list(map(str, command)),
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        env={**os.environ, "PYTHONUNBUFFERED": "1", **(env or {})},
        **options,
    )
    with process:
        try:
            yield process
        finally:
            below = descendants(process.pid) if process.poll() is None else []
            process.send_signal(signal.SIGCONT)
            process.terminate()
            try:
                process.wait(20)
            finally:
                process.kill()
            eventually(lambda: not any(map(is_running, below)), otherwise=lambda: below)


def read_until(process, pattern):
    seen = ""
    for line in process.stdout:
        seen += line
        if match := re.search(pattern, line):
            return match
    raise AssertionError(f"it ended without printing {pattern!r}:\n{seen}")


@contextlib.contextmanager
def master_process(*flags, port=0, prefix=()):
    with started([*prefix, *ASYNCLUSTER, "master", "--port", port, *flags]) as process:
        process.address = read_until(process, r"asyncluster worker --address '?([^\s']+)")[1]
        yield process


@contextlib.contextmanager
def worker_process(address, *flags, prefix=(), **options):
    with started([*prefix, *ASYNCLUSTER, "worker", "--address", address, *flags], **options) as process:
        read_until(process, "has joined")
        yield process
