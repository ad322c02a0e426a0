"""Where this process's own code lies, and whether another process sees the same folders."""

import contextlib
import functools
import hashlib
import os
import socket
import sys
import sysconfig
from collections.abc import Iterable, Iterator
from contextvars import ContextVar

from asyncluster._wire.messages import LocalCode

INSTALL_FOLDERS = frozenset({"site-packages", "dist-packages"})

_hidden: ContextVar[bool] = ContextVar("hidden", default=False)


def local_code() -> LocalCode:
    try:
        cwd = os.getcwd()
    except FileNotFoundError:
        raise FileNotFoundError("this process's working folder has been deleted; change to another") from None
    entries = (os.path.abspath(entry) for entry in sys.path if isinstance(entry, str))
    paths = tuple(dict.fromkeys(path for path in entries if not is_installed(path)))
    return LocalCode(cwd, paths, "" if _hidden.get() else _fingerprint([cwd, *paths]))


@contextlib.contextmanager
def hidden() -> Iterator[None]:
    """Have the actors that are created in the block use the bundle, even on this machine."""
    token = _hidden.set(True)
    try:
        yield
    finally:
        _hidden.reset(token)


def is_visible(code: LocalCode) -> bool:
    """Whether ``code``'s paths lead to the very same folders here."""
    return _fingerprint([code.cwd, *code.import_paths]) == code.fingerprint


def is_installed(path: str) -> bool:
    """Whether ``path`` belongs to Python or an installed package, of which a worker has its own."""
    return f"{path}{os.sep}".startswith(_library_prefixes()) or not INSTALL_FOLDERS.isdisjoint(
        path.split(os.sep)
    )


@functools.cache
def _library_prefixes() -> tuple[str, ...]:
    library = sysconfig.get_path("stdlib")
    archive = os.path.join(os.path.dirname(library), "python{}{}.zip".format(*sys.version_info))
    return library + os.sep, archive + os.sep


def _fingerprint(paths: Iterable[str]) -> str:
    identities: list[object] = [_boot_id()]
    for path in paths:
        try:
            status = os.stat(path)
            identities.append((status.st_dev, status.st_ino, os.access(path, os.R_OK)))
        except OSError:
            identities.append(None)
    return hashlib.sha256(repr(identities).encode()).hexdigest()


@functools.cache
def _boot_id() -> str:
    try:
        with open("/proc/sys/kernel/random/boot_id") as file:
            return file.read()
    except OSError:
        return socket.gethostname()
