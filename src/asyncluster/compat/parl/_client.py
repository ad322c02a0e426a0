"""xparl's one client for each process, and the snapshot of files that it takes."""

import contextlib
import functools
import glob
import multiprocessing
import os
import sys
from collections.abc import Iterable
from pathlib import Path

from asyncluster import client, sync
from asyncluster._caller import session
from asyncluster._caller.echo import ECHO_VARIABLE
from asyncluster._code import collect
from asyncluster._runtime.io_thread import block
from asyncluster.compat.parl import _hosted
from asyncluster.errors import NotConnectedError, ResourceError

MASTER_TIMEOUT = 10.0  # as long as xparl waited: scripts count on an error, not on a master that comes back

_CONNECTED_BY = "asyncluster parl"  # a pid, in the configuration that multiprocessing gives its children

_client: "Client | None" = None


def _configuration() -> dict[str, object]:
    return multiprocessing.current_process()._config  # type: ignore[attr-defined,no-any-return]


def connect(master_address: str, distributed_files: Iterable[str | os.PathLike[str]] = ()) -> None:
    """Join the cluster, unless this process has done so, and take the snapshot that its actors run in.

    That is the ``*.py`` beside the main script, and the globs and folders in ``distributed_files``.
    """
    global _client
    if _hosted.is_inside_actor() or (_configuration().get(_CONNECTED_BY) == os.getpid() and session.active()):
        return
    echo = None if ECHO_VARIABLE in os.environ else False  # xparl shows actors' output in their logs alone
    sync.connect(
        master_address, files=[_snapshot(distributed_files)], echo=echo, master_timeout=MASTER_TIMEOUT
    )
    _configuration()[_CONNECTED_BY] = os.getpid()
    _client = Client()


def disconnect() -> None:
    """End this process's actors and leave the cluster. Does nothing if it is in none."""
    global _client
    _client = None
    if _configuration().pop(_CONNECTED_BY, None):
        sync.disconnect()


def check_connected() -> None:
    if _CONNECTED_BY not in _configuration():
        raise AssertionError("this process is not connected; call parl.connect('HOST:PORT') first")


def get_global_client() -> "Client":
    """Return this process's client. A child process gets one of its own."""
    global _client
    check_connected()
    if _client is None or _client.process_id != os.getpid():
        _client = Client()
    return _client


class Client:
    """``log_monitor_url`` is the page with its actors' logs, or None if the master has no monitor."""

    def __init__(self) -> None:
        native = client.Client(session.current().membership)
        block(native.status())  # a child has joined by the time that it is answered
        self.process_id = os.getpid()
        self.master_address = native.address
        self.client_id = native.client_id
        self.log_monitor_url = native.monitor_url and f"{native.monitor_url}/logs?client_id={self.client_id}"
        self.actor_num = _ActorCount(native)


@functools.total_ordering
class _ActorCount:
    """How many of a client's actors hold a job now."""

    def __init__(self, native: client.Client) -> None:
        self._native, self._client_id = native, native.client_id

    @property
    def value(self) -> int:
        with contextlib.suppress(NotConnectedError):
            actors = block(self._native.status()).actors
            return sum(actor.client_id == self._client_id and actor.worker is not None for actor in actors)
        return 0

    def __index__(self) -> int:
        return self.value

    def __format__(self, spec: str) -> str:
        return format(self.value, spec)

    def __bool__(self) -> bool:
        return self.value > 0

    def __eq__(self, other: object) -> bool:
        return self.value == other

    def __lt__(self, other: int) -> bool:
        return self.value < other

    def __repr__(self) -> str:
        return str(self.value)


def _snapshot(patterns: Iterable[str | os.PathLike[str]]) -> collect.Selection:
    """Unlike ``files=``, it takes exactly what is named, whatever git would ignore."""
    if isinstance(patterns, str | os.PathLike):
        raise AssertionError(f"distributed_files is a list, as in distributed_files=[{patterns!r}]")
    cwd = Path.cwd()
    snapshot = collect.Selection(cwd, [cwd])
    for module in collect._project_root(cwd).glob("*.py"):
        snapshot.sources[cwd / module.name] = module
    # Under `python -m package.module`, what lies beside the script is imported by way of the package.
    if package := (getattr(sys.modules["__main__"], "__package__", None) or "").partition(".")[0]:
        snapshot.sources.update({module: module for module in (cwd / package).rglob("*.py")})
    for pattern in [os.fspath(each) for each in patterns]:
        if os.path.isabs(pattern):
            raise AssertionError(f"distributed_files has the absolute path {pattern!r}; make it relative")
        matches = glob.glob(pattern, recursive=True) or glob.glob(glob.escape(pattern))
        if not matches:
            raise ValueError(f"distributed_files has {pattern!r}, which matches nothing from {cwd}")
        for match in matches:
            _take(snapshot, Path(os.path.abspath(match)), frozenset())
    snapshot.files = {path: each.stat().st_size for path, each in snapshot.sources.items() if each.is_file()}
    if (total := sum(snapshot.files.values())) > collect.MAX_SHIPPED_BYTES:
        largest = os.path.relpath(max(snapshot.files, key=snapshot.files.__getitem__))
        raise ResourceError(
            f"distributed_files take {total >> 20} MiB, past the limit of {collect.MAX_SHIPPED_BYTES >> 20} "
            f"MiB. The largest is {largest}; keep large data on shared storage, and open it by absolute path"
        )
    return snapshot


def _take(snapshot: collect.Selection, path: Path, above: frozenset[Path]) -> None:
    if len(snapshot.sources) + len(snapshot.folders) > collect.MAX_SCANNED_ENTRIES:
        raise ResourceError(
            f"distributed_files has more than {collect.MAX_SCANNED_ENTRIES} entries, at {path}; name fewer"
        )
    if not path.is_dir():
        snapshot.sources[path] = path
    elif (real := path.resolve()) not in above:  # else it is a loop of links
        snapshot.folders.add(path)
        for entry in path.iterdir():
            _take(snapshot, entry, above | {real})
