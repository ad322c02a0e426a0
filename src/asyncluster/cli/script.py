"""The process of the script that ``asyncluster run`` runs, and the signals that are meant for it.

``kill`` signals us alone, and the script must be told. A terminal, Slurm and systemd signal the script
as well, and a second signal would interrupt its handling of the first. An idle process beside the
script, the *sentinel*, tells the two cases apart.
"""

import asyncio
import contextlib
import os
import signal
import subprocess
import sys
from collections.abc import Mapping, Sequence

from asyncluster._runtime.processes import die_with
from asyncluster._runtime.tasks import off_loop

SIGNALS = (signal.SIGHUP, signal.SIGINT, signal.SIGQUIT, signal.SIGTERM, signal.SIGUSR1, signal.SIGUSR2)

_SPREAD_SECONDS = 0.1  # for a sender to work through its list of processes

# It keeps the signals blocked, and answers each number with whether that one has come.
_SENTINEL = """
import os, signal
while asked := os.read(0, 1):
    if has_come := asked[0] in signal.sigpending():
        signal.sigwait(asked)
    os.write(1, bytes([has_come]))
"""


class Script:
    """Python with ``arguments``, on our standard streams. It does not outlive this process."""

    def __init__(self, arguments: Sequence[str], variables: Mapping[str, str]) -> None:
        self._process = subprocess.Popen(
            [sys.executable, *arguments], env={**os.environ, **variables}, preexec_fn=die_with(os.getpid())
        )
        self._sentinel = subprocess.Popen(
            [sys.executable, "-I", "-S", "-c", _SENTINEL],
            bufsize=0,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            preexec_fn=lambda: signal.pthread_sigmask(signal.SIG_BLOCK, SIGNALS),
        )
        self.pid = self._process.pid
        self._undecided: set[int] = set()

    def pass_on(self, number: int) -> None:
        """Send the script a signal that we got, unless it got it too.

        Copies in quick succession count as one: uvloop can report a signal twice if it follows another.
        """

        def decide() -> None:
            self._undecided.remove(number)
            if self._process.returncode is None and not self._was_witnessed(number):
                self._process.send_signal(number)

        if number not in self._undecided:
            self._undecided.add(number)
            asyncio.get_running_loop().call_later(_SPREAD_SECONDS, decide)

    async def wait(self) -> int:
        """Return its exit code as a shell would: 128 + N if signal N ended it."""
        with self._sentinel:
            code = await off_loop(self._process.wait)
        return code if code >= 0 else 128 - code

    def _was_witnessed(self, number: int) -> bool:
        assert self._sentinel.stdin and self._sentinel.stdout
        with contextlib.suppress(BrokenPipeError):
            self._sentinel.stdin.write(bytes([number]))
            return self._sentinel.stdout.read(1) == b"\1"
        return False
