"""A worker's unpacked bundles: each is fetched once, however many jobs use it.

A bundle is also kept in a file without a name, from which whatever a cleaner deletes is written again.
"""

import asyncio
import contextlib
import functools
import math
import os
import shutil
import tempfile
import time
from collections import Counter
from collections.abc import AsyncIterator, Awaitable, Callable
from pathlib import Path

from asyncluster._code import bundle, local
from asyncluster._runtime.tasks import off_loop
from asyncluster._wire.messages import JobSpec

MAX_IDLE_BUNDLES = 8  # kept although no job uses them
_MEND_SECONDS = 0.5


class CodeMissing(Exception):
    """An actor's files are not to be had, which is no fault of the worker's."""


class _Unpacked:
    def __init__(self, parent: Path, digest: str, data: bytes) -> None:
        self._digest = digest
        self._folder = Path(tempfile.mkdtemp(prefix="code-", dir=parent))
        self._marker = self._folder / "unpacked"  # as old as the files, so it goes when they do
        self.mended_at = -math.inf
        self._was_just_mended = False  # and so the cleaner may not have finished
        self.root = self._folder / "files"
        with contextlib.ExitStack() as stack:
            stack.callback(shutil.rmtree, self._folder, ignore_errors=True)
            self._archive = stack.enter_context(tempfile.TemporaryFile(dir=parent))
            self._archive.write(data)
            self._archive.flush()
            self._size = len(data)
            self._write(data)
            self.remove = stack.pop_all().close

    def read(self) -> bytes:
        return os.pread(self._archive.fileno(), self._size, 0)

    def seems_whole(self) -> bool:
        return self._marker.exists() and not self._was_just_mended

    def mend(self) -> None:
        self._was_just_mended = not all(map(os.path.lexists, [self._marker, *self._paths]))
        if self._was_just_mended:
            self.mended_at = time.monotonic()
            self._write(self.read())

    def _write(self, data: bytes) -> None:
        self.root.mkdir(parents=True, exist_ok=True)
        self._paths = bundle.unpack(data, self._digest, self.root)
        self._marker.touch()


class CodeCache:
    """``folder`` gives the place for the bundles, and sees that it is there."""

    def __init__(self, folder: Callable[[], Path], fetch: Callable[[str], Awaitable[bytes]]) -> None:
        self._folder = folder
        self._fetch = fetch
        self._unpacked: dict[str, _Unpacked] = {}  # least recently used first
        self._users: Counter[str] = Counter()
        self._fetching = asyncio.Lock()
        self._writing = asyncio.Lock()  # never held while the master is waited for

    @contextlib.asynccontextmanager
    async def provide(self, spec: JobSpec) -> AsyncIterator[tuple[str, tuple[str, ...]]]:
        """Give a job its working folder and import paths, which last as long as the block."""
        is_visible = local.is_visible(spec.local)
        if is_visible and not spec.is_frozen:
            yield spec.local.cwd, spec.local.import_paths
            return
        code = spec.shipped
        if code is None:
            raise CodeMissing(
                f"the worker cannot see {spec.local.cwd}, and a cluster that a script starts ships no files; "
                "run `asyncluster master` and connect to its address"
            )
        self._users[code.digest] += 1
        try:
            known = self._unpacked.get(code.digest)
            if not (known and self._users[code.digest] > 1 and known.seems_whole()):
                await self._unpack(code.digest)
            known = self._unpacked[code.digest] = self._unpacked.pop(code.digest)
            cwd, *paths = (str(bundle.inside(known.root, name)) for name in (code.cwd, *code.import_paths))
            if is_visible:  # the creator's own folders have its data, and the modules that were not shipped
                cwd, paths = spec.local.cwd, [*paths, *spec.local.import_paths]
            yield cwd, tuple(dict.fromkeys(paths))
        finally:
            self._users -= Counter([code.digest])

    async def has_lacked_files(self, spec: JobSpec, since: float) -> bool:
        """Whether a job's shipped files have been deleted at some time after ``since``."""
        if not (spec.shipped and (known := self._unpacked.get(spec.shipped.digest))):
            return False
        with contextlib.suppress(OSError):
            await self._unpack(spec.shipped.digest)
        return known.mended_at >= since

    def in_use(self) -> list[str]:
        return [digest for digest in self._users if digest in self._unpacked]

    async def read(self, digest: str) -> bytes:
        """Return a bundle as it came."""
        async with self._writing:
            if digest not in self._unpacked:
                raise FileNotFoundError(digest)
            return await off_loop(self._unpacked[digest].read, to_the_end=True)

    async def mend_forever(self) -> None:
        """A running job may yet import a module, or read a file."""
        while True:
            await asyncio.sleep(_MEND_SECONDS)
            for digest in self.in_use():
                with contextlib.suppress(OSError):  # the next job that needs it will say so
                    async with self._writing:
                        if (known := self._unpacked.get(digest)) and not known.seems_whole():
                            self._folder()
                            await off_loop(known.mend, to_the_end=True)

    def close(self) -> None:
        while self._unpacked:
            self._unpacked.popitem()[1].remove()

    async def _unpack(self, digest: str) -> None:
        if digest not in self._unpacked:
            async with self._fetching:
                if digest not in self._unpacked:
                    await self._add(digest, await self._fetch(digest))
                    return
        async with self._writing:
            self._folder()
            await off_loop(self._unpacked[digest].mend, to_the_end=True)

    async def _add(self, digest: str, data: bytes) -> None:
        def write(folder: Path) -> None:  # so that it is known even if its job is cancelled
            self._unpacked[digest] = _Unpacked(folder, digest, data)

        async with self._writing:
            idle = [held for held in self._unpacked if held not in self._users]
            for held in idle[:-MAX_IDLE_BUNDLES]:
                if held not in self._users:
                    await off_loop(self._unpacked.pop(held).remove, to_the_end=True)
            await off_loop(functools.partial(write, self._folder()), to_the_end=True)
