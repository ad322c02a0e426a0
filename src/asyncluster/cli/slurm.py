"""What Slurm gave this process, and how the tasks of one ``srun`` find each other.

The variables are those under OUTPUT ENVIRONMENT VARIABLES in srun(1) and sbatch(1).
"""

import asyncio
import contextlib
import os
import re
import shutil
import socket
import subprocess
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Self

from asyncluster._runtime.tasks import logger, off_loop
from asyncluster._wire import tokens
from asyncluster._worker import hardware
from asyncluster.errors import NotConnectedError, ResourceError

_POLL_SECONDS = 0.1
_SCONTROL_SECONDS = 15.0
_NOTICE_SECONDS = 10.0  # for the other tasks to read of a failure, before the notes are removed


@dataclass(frozen=True, kw_only=True)
class Task:
    """This process's part of a job. A batch script that does not use ``srun`` is a step of one task."""

    step: str
    rank: int
    count: int
    node: str
    cpus: int
    gpus: tuple[str, ...]

    @classmethod
    def find(cls) -> Self | None:
        """Return None off Slurm's nodes: on a laptop, and in the shell that ``salloc`` gives a login node."""
        variables = os.environ
        if "SLURM_JOB_ID" not in variables or "SLURMD_NODENAME" not in variables:
            return None
        # Not $SLURM_NTASKS, which a batch script has too.
        count = 1 if _is_typed_in_a_pty_shell() else _number("SLURM_STEP_NUM_TASKS", 1)
        if count > (nodes := _number("SLURM_STEP_NUM_NODES", count)):
            raise ResourceError(
                f"srun started {count} tasks on {nodes} node{'s' * (nodes > 1)}, and a cluster takes one "
                "task per node; use --ntasks-per-node=1, and --cpus-per-task for the CPUs"
            )
        if "SLURM_STEP_ID" not in variables and _number("SLURM_JOB_NUM_NODES", 1) > 1:
            logger.warning("asyncluster: this uses one of the job's nodes; put srun in front to use all")
        # A job that is requeued has the same ids again, but another srun.
        names = ("SLURM_CLUSTER_NAME", "SLURM_JOB_ID", "SLURM_STEP_ID", "SLURM_STEP_LAUNCHER_PORT")
        allowed = hardware.count_cpus()
        return cls(
            step=re.sub(r"[^\w-]", "_", "-".join(variables.get(name, "") for name in names)),
            rank=_number("SLURM_PROCID", 0) if count > 1 else 0,
            count=count,
            node=variables["SLURMD_NODENAME"],
            # Not every site confines a task to its CPUs, or hides the GPUs of other jobs.
            cpus=min(_number("SLURM_CPUS_ON_NODE", allowed), allowed),
            gpus=hardware.find_gpus(None) if "CUDA_VISIBLE_DEVICES" in variables else (),
        )

    async def node_address(self) -> str:
        """Return where Slurm itself reaches this node. Its name need not be a host name."""
        found = re.search(r"\bNodeAddr=(\S+)", await _scontrol("node", self.node))
        return found[1] if found else socket.gethostname()


class Meeting:
    """Notes that the tasks leave in a folder beside the user's token, which is in their shared home.

    The first task posts ``address``. Each task then posts ``RANK.joined`` with its node's name, or
    ``RANK.failed`` with the reason. The first task removes the folder; if it never came, the others do.
    """

    def __init__(self, task: Task, seconds: float) -> None:
        self._task = task
        self._seconds = seconds
        self._deadline = time.monotonic() + seconds
        self._folder = tokens.default_token_path().with_name(f"slurm-{task.step}")
        self._is_over = False

    def announce(self, address: str) -> None:
        self._post("address", address)

    async def find_master(self) -> str:
        if await self._wait(lambda notes: "address" in notes):
            return self._read("address")
        self.close()
        raise NotConnectedError(
            f"{self._task.node} heard nothing from the first task within {self._seconds:g} s; check its "
            f"output and that all nodes share {self._folder.parent} ($XDG_CONFIG_HOME moves it), "
            "or raise --join-timeout"
        )

    def report_joined(self) -> None:
        self._post(f"{self._task.rank}.joined", self._task.node)
        self._is_over = self._task.rank > 0

    async def wait_for_all(self) -> None:
        if not await self._wait(self._has_heard_all):
            joined = {self._read(name) for name in self._notes() if name.endswith(".joined")}
            nodes = os.environ.get("SLURM_STEP_NODELIST", "")
            missing = [name for name in (await _scontrol("hostnames", nodes)).split() if name not in joined]
            who = ", ".join(missing) or f"the nodes of {nodes} other than {', '.join(sorted(joined))}"
            raise NotConnectedError(
                f"{who} did not join within {self._seconds:g} s; check the output from there, and that all "
                f"nodes share {self._folder.parent} and can reach this one, or raise --join-timeout"
            )
        self.close()

    async def report_failure(self, reason: str) -> None:
        """Save the other tasks from waiting in vain."""
        if self._is_over:
            return
        with contextlib.suppress(ResourceError):
            self._post(f"{self._task.rank}.failed", f"{self._task.node} could not start: {reason}")
            deadline = min(self._deadline, time.monotonic() + _NOTICE_SECONDS)
            while not (self._task.rank or self._has_heard_all(self._notes()) or time.monotonic() > deadline):
                await asyncio.sleep(_POLL_SECONDS)
        if not self._task.rank:
            self.close()

    def close(self) -> None:
        if not self._is_over:
            self._is_over = True
            shutil.rmtree(self._folder, ignore_errors=True)

    def _has_heard_all(self, notes: list[str]) -> bool:
        return len({name.partition(".")[0] for name in notes} - {"address"}) >= self._task.count

    async def _wait(self, is_enough: Callable[[list[str]], bool]) -> bool:
        """Return whether that came about in time. Raises if a task has failed."""
        while True:
            notes = self._notes()
            if failed := [name for name in notes if name.endswith(".failed")]:
                # A task that gave up because of another quotes it, so the shortest note is the cause.
                raise NotConnectedError(min(map(self._read, failed), key=len))
            if is_enough(notes):
                return True
            if time.monotonic() > self._deadline:
                return False
            await asyncio.sleep(_POLL_SECONDS)

    def _notes(self) -> list[str]:
        # Opening a folder makes NFS ask its server, whereas it remembers for up to a minute that a name
        # was missing. So no name is looked up before it has been listed.
        with contextlib.suppress(OSError):
            if self._folder.name in os.listdir(self._folder.parent):
                return [name for name in os.listdir(self._folder) if not name.startswith(".")]
        return []

    def _read(self, name: str) -> str:
        return (self._folder / name).read_text("utf-8")

    def _post(self, name: str, text: str) -> None:
        try:
            self._folder.mkdir(mode=0o700, parents=True, exist_ok=True)
            draft = self._folder / f".{name}"
            draft.write_text(text, "utf-8", "replace")
            draft.replace(self._folder / name)
        except OSError as error:
            raise ResourceError(
                f"cannot write in {self._folder}, where the tasks meet: {error.strerror}; "
                "set $XDG_CONFIG_HOME to a folder that all nodes share"
            ) from None


def _is_typed_in_a_pty_shell() -> bool:
    """After ``srun -n8 --pty bash`` the step has eight tasks, but only the first has run this command.

    A task that srun starts leads its process group, and one that srun starts from that shell has no terminal.
    """
    if "SLURM_PTY_PORT" not in os.environ or os.getpgrp() == _number("SLURM_TASK_PID", 0):
        return False
    try:
        os.close(os.open(os.ctermid(), os.O_RDONLY))
    except OSError:
        return False
    return True


def _number(name: str, default: int) -> int:
    text = os.environ.get(name, str(default))
    if not text.isdecimal():
        raise ValueError(f"${name} is {text!r}, not a number; leave it to Slurm to set")
    return int(text)


async def _scontrol(*question: str) -> str:
    """Return what ``scontrol show`` prints, or nothing where it does not work, as in a container."""

    def ask() -> str:
        command = ["scontrol", "show", *question]
        try:
            return subprocess.check_output(
                command,
                stdin=subprocess.DEVNULL,
                stderr=subprocess.DEVNULL,
                text=True,
                errors="replace",
                timeout=_SCONTROL_SECONDS,
            )
        except (OSError, subprocess.SubprocessError):
            return ""

    return await off_loop(ask)
