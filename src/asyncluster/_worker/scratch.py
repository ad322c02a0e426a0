"""A worker's temporary folder, which a cleaner or a person may empty or remove at any time.

A job goes on using the files that it has open. On Linux the worker finds those that have lost their
names, keeps them open too, and puts a link to its own descriptor where each name was.
"""

import contextlib
import errno
import os
import shutil
import tempfile
from collections.abc import Iterable, Mapping
from pathlib import Path


class Scratch:
    def __init__(self, parent: Path | None = None) -> None:
        self.path = Path(tempfile.mkdtemp(prefix="asyncluster-", dir=parent))
        self._owner = self.path.stat().st_uid
        self._rescued: dict[str, int] = {}  # descriptors, by the name of their link

    def ensure(self) -> Path:
        """Return the folder, which is made again if it has gone."""
        if not os.path.lexists(self.path):
            self.path.mkdir(0o700, parents=True)
        elif self.path.lstat().st_uid != self._owner:  # its name is known, and was free for a moment
            raise PermissionError(errno.EPERM, "another user has taken its temporary folder", str(self.path))
        return self.path

    def rescue(self, files: Mapping[int, Iterable[str]]) -> None:
        """``files`` has the names that should be in the folder, by the pid of the job that has them open."""
        present = set(os.listdir(self.ensure()))
        for name in self._rescued.keys() - present:
            os.close(self._rescued.pop(name))
        for pid, names in files.items():
            if missing := set(names) - present:
                with contextlib.suppress(OSError):  # the job is ending, or this system has no /proc
                    self._find_open(pid, missing)

    def remove(self) -> None:
        while self._rescued:
            os.close(self._rescued.popitem()[1])
        shutil.rmtree(self.path, ignore_errors=True)

    def _find_open(self, pid: int, names: set[str]) -> None:
        wanted = {f"{self.path.resolve() / name} (deleted)": name for name in names}
        for link in Path(f"/proc/{pid}/fd").iterdir():
            with contextlib.suppress(FileNotFoundError):  # it has just been closed
                if name := wanted.pop(os.readlink(link), None):
                    self._rescued[name] = os.open(link, os.O_RDONLY)
                    (self.path / name).symlink_to(f"/proc/{os.getpid()}/fd/{self._rescued[name]}")
