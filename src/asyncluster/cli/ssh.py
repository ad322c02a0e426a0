"""``--ssh``: workers on other machines, through the system's ``ssh``, for as long as this process lives.

The other end is `ssh_worker`. It reads its `Settings`, the token among them, as one line of its standard
input, and prints `JOINED`. A second line drains it, and the end of its input ends it.
"""

import asyncio
import contextlib
import os
import re
import shlex
import shutil
import sys
from collections import deque
from collections.abc import Sequence
from pathlib import Path
from subprocess import PIPE
from typing import Any

import click
import msgspec

from asyncluster._runtime.processes import die_with
from asyncluster._runtime.service import Service
from asyncluster._runtime.tasks import Tasks, logger
from asyncluster._wire import addresses, http, tls
from asyncluster._wire.messages import PYTHON_VERSION
from asyncluster.cli.jobs import printable
from asyncluster.cli.options import F
from asyncluster.errors import NotConnectedError, ResourceError
from asyncluster.master import Master

JOINED = "asyncluster: joined"
JOIN_SECONDS = 300.0

_EXIT_SECONDS = 5.0
_LAST_WORDS_SECONDS = 0.2  # a shared connection can keep the pipe open after ssh has gone
_QUOTED_LINES = 8
_HOST = re.compile(r"([\w.][\w.-]*@)?[\w:][\w.:-]*|ssh://([\w.][\w.-]*@)?[\w\[][\w.:\[\]-]*", re.ASCII)
_SSH_OPTIONS = "BatchMode=yes", "ConnectTimeout=20", "ServerAliveInterval=10", "RemoteCommand=none"

# One line for sh, which any login shell passes on unchanged. Its arguments are the Pythons to try.
_HAS_PACKAGE = 'import importlib.util as u, sys; sys.exit(not u.find_spec("asyncluster"))'
_START = (
    f'for p; do "$p" -P -c {shlex.quote(_HAS_PACKAGE)} </dev/null 2>/dev/null '
    '&& exec "$p" -P -m asyncluster.cli.ssh_worker; done; '
    'echo "asyncluster is not installed for any of: $*" >&2; exit 127'
)
_REMEDIES = {
    "Host key verification failed": "connect once with `ssh {}`, to check and accept its key",
    "Permission denied (": "`ssh {}` has to work without a prompt: see ssh-copy-id and ssh-add",
    "is not installed for": "install it there from source, or name a Python that has it with --ssh-python",
    "cannot preload": "install that module there, or correct --preload",
    "No module named": "install the same version of asyncluster there",
}


class Settings(msgspec.Struct):
    """The master is at ``port`` on one of ``hosts``. ``tls`` has the files of that folder."""

    python: str
    hosts: list[str]
    port: int
    token: str
    tls: dict[str, bytes]
    worker: dict[str, Any]
    ration_cpus: bool


def options(command: F) -> F:
    def read(ctx: click.Context, param: click.Parameter, texts: tuple[str, ...]) -> list[str]:
        hosts = [host for text in texts for host in text.replace(",", " ").split()]
        if texts and not hosts:
            raise click.BadParameter("it names no host")
        if wrong := [host for host in hosts if not _HOST.fullmatch(host)]:
            raise click.BadParameter(f"{wrong[0]!r} is not HOST, USER@HOST or ssh://[USER@]HOST[:PORT]")
        return list(dict.fromkeys(hosts))

    command = click.option(
        "--ssh-python",
        metavar="PATH",
        help="The Python on those hosts.  [default: the one at this one's path, else python3]",
    )(command)
    return click.option(
        "--ssh", "hosts", multiple=True, callback=read, metavar="HOST,...", help="Also run a worker on each."
    )(command)


class Hosts(Service):
    """Entering it returns when all have joined ``master``, and else names each that has not."""

    def __init__(
        self,
        names: Sequence[str],
        python: str | None,
        master: Master,
        worker_options: dict[str, Any],
        *,
        ration_cpus: bool = True,
        seconds: float = JOIN_SECONDS,
    ) -> None:
        super().__init__()
        self._names, self._python, self._master, self._seconds = names, python, master, seconds
        self._worker_options, self._ration_cpus = worker_options, ration_cpus
        self._processes: list[asyncio.subprocess.Process] = []
        self._tasks = Tasks()

    def drain(self) -> None:
        for process in self._processes:
            if process.stdin and not process.stdin.is_closing():
                process.stdin.write(b"\n")

    async def _start(self) -> None:
        if not self._names:
            return
        if not shutil.which("ssh"):
            raise ResourceError("--ssh finds no ssh on $PATH; install OpenSSH's client")
        settings = msgspec.json.encode(self._settings(), enc_hook=os.fspath) + b"\n"
        outcomes = {name: asyncio.Future[str]() for name in self._names}
        for name, outcome in outcomes.items():
            process = await self._launch(name, settings)
            self._tasks.spawn(self._follow(name, process, outcome))
        await asyncio.wait(outcomes.values(), timeout=self._seconds)
        late = f"did not join within {self._seconds:g} s"
        reasons = {name: each.result() if each.done() else late for name, each in outcomes.items()}
        if failures := [f"\n{name}: {reason}" for name, reason in reasons.items() if reason]:
            raise NotConnectedError(f"{len(failures)} of {len(reasons)} hosts failed:{''.join(failures)}")

    async def _stop(self) -> None:
        await self._tasks.close()
        for process in self._processes:
            assert process.stdin
            process.stdin.close()
        await asyncio.gather(*map(_see_out, self._processes))

    def _settings(self) -> Settings:
        assert self._master._listener
        bound, credentials = self._master._listener.address, self._master._credentials
        hosts = http.own_hosts(bound.host) if addresses.is_wildcard(bound.host) else [bound.host]
        files = (tls.AUTHORITY, tls.CERTIFICATE, tls.KEY)
        return Settings(
            PYTHON_VERSION,
            hosts,
            bound.port,
            credentials.token,
            {name: Path(credentials.tls, name).read_bytes() for name in files} if credentials.tls else {},
            self._worker_options,
            self._ration_cpus,
        )

    async def _launch(self, name: str, settings: bytes) -> asyncio.subprocess.Process:
        process = await asyncio.create_subprocess_exec(
            *("ssh", "-T", *(f"-o{each}" for each in _SSH_OPTIONS), "--", name),
            shlex.join(["sh", "-c", _START, "sh", *_pythons(self._python)]),
            stdin=PIPE,
            stdout=PIPE,
            stderr=asyncio.subprocess.STDOUT,
            start_new_session=True,  # Ctrl-C is for us, and we then end the workers in order
            preexec_fn=die_with(os.getpid()),
        )
        self._processes.append(process)
        assert process.stdin
        process.stdin.write(settings)
        return process

    async def _follow(
        self, name: str, process: asyncio.subprocess.Process, outcome: asyncio.Future[str]
    ) -> None:
        """``outcome`` gets why it has not joined, or nothing once it has."""
        said: deque[str] = deque(maxlen=_QUOTED_LINES)

        async def read() -> None:
            assert process.stdout
            while not process.stdout.at_eof():
                with contextlib.suppress(ValueError):  # a line of over 64 KiB
                    line = printable((await process.stdout.readline()).decode(errors="replace").strip())
                    if line and outcome.done():
                        logger.warning("%s: %s", name, line)
                    elif line == JOINED:
                        outcome.set_result("")
                    elif line:
                        said.append(line)

        reading = self._tasks.spawn(read())
        code = await process.wait()
        await asyncio.wait([reading], timeout=_LAST_WORDS_SECONDS)
        if not outcome.done():
            outcome.set_result(_explain(name, said) or f"ssh exited with code {code}")
        elif code:
            logger.warning("asyncluster: the worker on %s has gone; ssh exited with code %d", name, code)


def _pythons(given: str | None) -> list[str]:
    """A relative path starts at the home folder, as that is where ssh does."""
    if given:
        return [re.sub("^~/", "./", given)]
    own, home = Path(sys.executable), Path.home()
    from_home = [f"./{own.relative_to(home)}"] if own.is_relative_to(home) else []
    return [*from_home, str(own), f"python{PYTHON_VERSION}", "python3"]


def _explain(name: str, said: Sequence[str]) -> str:
    text = "\n  ".join(said)
    remedy = next((remedy for words, remedy in _REMEDIES.items() if words in text), None)
    return f"{text}\n  Remedy: {remedy.format(name)}" if remedy else text


async def _see_out(process: asyncio.subprocess.Process) -> None:
    try:
        await asyncio.wait_for(process.wait(), _EXIT_SECONDS)
    except TimeoutError:
        process.kill()
        await process.wait()
