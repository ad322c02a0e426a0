"""Starting our own helper processes, and finding everything that a job has started.

A job's descendants may leave its process group, be orphaned and clear their environment. What they
keep is their resource limits. So each job sets ``RLIMIT_LOCKS``, which Linux has not enforced since
2.4.25, to a number of its own: its *tag*. Where that cannot be done, the process group has to do.
"""

import contextlib
import ctypes
import os
import resource
import secrets
import signal
import socket
import subprocess
import sys
from collections.abc import Callable, Iterator, Mapping
from typing import IO, NamedTuple

_PR_SET_PDEATHSIG = 1
_RLIMIT_LOCKS = 10
_SERIAL_BITS = 30
_MAX_DESCRIPTORS = 1 << 20  # some containers allow a billion, and some programs close each in turn


# Its arguments: the module, the descriptor, the folder that has this package, and further import paths.
# What the imports make lasts, so the collector would only waste a tenth of their time on it.
_PROGRAM = """
import gc, importlib.machinery, importlib.util, sys
def start(module, descriptor, home, *paths):
    sys.path += [path for path in (*paths, home) if path not in sys.path]
    gc.disable()
    spec = importlib.machinery.PathFinder.find_spec("asyncluster", [home])
    spec.loader.exec_module(sys.modules.setdefault("asyncluster", importlib.util.module_from_spec(spec)))
    main = importlib.import_module(module).main
    gc.freeze()
    gc.enable()
    main(int(descriptor))
start(*sys.argv[1:])
"""


class Interpreter(NamedTuple):
    """``paths`` come after its own."""

    executable: str
    paths: tuple[str, ...] = ()


def without_pythonpath() -> dict[str, str]:
    """Return the variables for an `Interpreter`, whose own packages that one would hide."""
    return {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}


def start_module(
    module: str,
    channel: socket.socket,
    *,
    env: Mapping[str, str] | None = None,
    output: IO[bytes] | None = None,
    interpreter: Interpreter | None = None,
) -> subprocess.Popen[bytes]:
    """Call ``module.main(descriptor of channel)`` in a new interpreter, out of reach of Ctrl-C."""
    home = os.path.abspath(os.path.join(__file__, "..", "..", ".."))
    # -c leaves the child with an empty __main__, so that nothing ever imports a script again.
    # -P keeps a stray random.py in the working folder from shadowing the standard library.
    executable, paths = interpreter or Interpreter(sys.executable)
    return subprocess.Popen(
        [
            executable,
            "-u",
            "-P",
            "-c",
            f"exec({_PROGRAM!r}, {{}})",
            module,
            str(channel.fileno()),
            home,
            *paths,
        ],
        stdin=subprocess.DEVNULL,
        stdout=output,
        stderr=output,
        pass_fds=[channel.fileno()],
        env=env,
        start_new_session=True,
    )


def die_with(parent: int) -> Callable[[], None] | None:
    """Return what a child calls so that it is killed with its parent."""
    if sys.platform != "linux":
        return None
    prctl = ctypes.CDLL(None).prctl  # looked up now: the loader takes a lock, which a fork may find held

    def arrange() -> None:
        prctl(_PR_SET_PDEATHSIG, ctypes.c_ulong(signal.SIGKILL))
        if os.getppid() != parent:
            os._exit(1)

    return arrange


def new_tag_range() -> range:
    """Return the tags for one worker's jobs. Other workers on the machine draw other ranges."""
    first = ((1 << 31) | secrets.randbits(31)) << _SERIAL_BITS
    return range(first, first + (1 << _SERIAL_BITS))


def tag_self(tag: int) -> None:
    os.setsid()
    if sys.platform == "linux":
        with contextlib.suppress(ValueError, OSError):
            resource.setrlimit(_RLIMIT_LOCKS, (tag, resource.getrlimit(_RLIMIT_LOCKS)[1]))


def tagged() -> Iterator[tuple[int, int]]:
    """Yield ``(pid, tag)`` for each process that we may inspect, ours or not."""
    if sys.platform != "linux":
        return
    for entry in os.listdir("/proc"):
        if entry.isdigit():
            try:
                yield int(entry), resource.prlimit(int(entry), _RLIMIT_LOCKS)[0]
            except OSError:
                continue


def kill_tagged(is_doomed: Callable[[int], bool]) -> None:
    """Kill each other process whose tag is doomed, and whatever it forks meanwhile."""
    seen = {os.getpid()}
    while found := {pid for pid, tag in tagged() if is_doomed(tag)} - seen:
        seen |= found
        for pid in found:
            with contextlib.suppress(OSError):
                os.kill(pid, signal.SIGKILL)


def kill_group(leader: int) -> None:
    with contextlib.suppress(OSError):
        os.killpg(leader, signal.SIGKILL)


def raise_descriptor_limit() -> None:
    """Lift the soft limit on open files to the hard one: each actor costs a few."""
    with contextlib.suppress(ValueError, OSError):
        soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
        wanted = _MAX_DESCRIPTORS if hard == resource.RLIM_INFINITY else min(hard, _MAX_DESCRIPTORS)
        if 0 <= soft < wanted:
            resource.setrlimit(resource.RLIMIT_NOFILE, (wanted, hard))


def describe_exit(code: int | None) -> str:
    """Put a `subprocess`-style return code into words."""
    if code is None:
        return "ended with an unknown exit status"
    if code >= 0:
        return f"exited with code {code}"
    if code == -signal.SIGKILL:
        return "was killed by SIGKILL (from outside, or by the kernel for lack of memory)"
    try:
        return f"was killed by {signal.Signals(-code).name}"
    except ValueError:
        return f"was killed by signal {-code}"
