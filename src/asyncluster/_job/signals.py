"""What signals do to a job, and to the fork server."""

import os
import signal
from collections.abc import Callable

from asyncluster._runtime import forks, interrupts

_SLURMS = (signal.SIGINT, signal.SIGTERM, signal.SIGUSR1, signal.SIGUSR2)
_callbacks: list[Callable[[], object]] = []


def reset() -> None:
    """Have a signal end this process by name, at once, unless the actor installs a handler.

    Slurm, though, signals every process of a step. There the worker is left to act on it, by draining.
    """
    if "SLURMD_NODENAME" in os.environ:
        for number in _SLURMS:
            signal.signal(number, _pass)  # SIG_IGN would stay with the programs that the actor starts
            signal.siginterrupt(number, False)
    else:
        signal.signal(signal.SIGINT, signal.SIG_DFL)
        signal.signal(signal.SIGTERM, signal.SIG_DFL)
    signal.pthread_sigmask(signal.SIG_SETMASK, ())


def on_sigterm(callback: Callable[[], object]) -> None:
    """Call back where SIGTERM would have ended this job: whoever sent it may be signalling the worker too."""
    if signal.getsignal(signal.SIGTERM) is signal.SIG_DFL:
        _callbacks.append(callback)
        signal.signal(signal.SIGTERM, _pass)


def raise_on_sigint() -> None:
    """Have a `KeyboardInterrupt`, as any script does, where SIGINT would have ended this job."""
    if signal.getsignal(signal.SIGINT) is signal.SIG_DFL:
        signal.signal(signal.SIGINT, signal.default_int_handler)


def exempt_children() -> None:
    """Let the job's forked children be ended by signals, as `multiprocessing` needs."""

    @forks.in_child
    def restore() -> None:
        for number in _SLURMS:
            if signal.getsignal(number) is _pass:
                signal.signal(number, signal.SIG_DFL)


def _pass(number: int, frame: object) -> None:
    for callback in _callbacks:
        callback()


interrupts.harmless_handlers.append(_pass)
