"""A worker's unpacked bundles: each is fetched once, however many jobs use it."""

import asyncio
import contextlib
import functools
import shutil
import tempfile
from collections import Counter
from collections.abc import AsyncIterator, Awaitable, Callable
from pathlib import Path

from asyncluster._code import bundle, local
from asyncluster._runtime.tasks import off_loop
from asyncluster._wire.messages import JobSpec

MAX_IDLE_BUNDLES = 8  # kept although no job uses them
_ARCHIVE = "bundle"


class CodeCache:
    def __init__(self, folder: Path, fetch: Callable[[str], Awaitable[bytes]]) -> None:
        self._folder = folder
        self._fetch = fetch
        self._unpacked: dict[str, Path] = {}  # least recently used first
        self._users: Counter[str] = Counter()
        self._fetching = asyncio.Lock()

    @contextlib.asynccontextmanager
    async def provide(self, spec: JobSpec) -> AsyncIterator[tuple[str, tuple[str, ...]]]:
        """Give a job its working folder and import paths, which last as long as the block."""
        if local.is_visible(spec.local):
            yield spec.local.cwd, spec.local.import_paths
            return
        code = spec.shipped
        if code is None:
            raise FileNotFoundError(
                f"the worker cannot see {spec.local.cwd}, and a cluster that a script starts ships no files; "
                "run `asyncluster master` and connect to its address"
            )
        self._users[code.digest] += 1
        try:
            if code.digest not in self._unpacked:
                await self._unpack(code.digest)
            root = self._unpacked[code.digest] = self._unpacked.pop(code.digest)
            cwd, *paths = (str(bundle.inside(root, name)) for name in (code.cwd, *code.import_paths))
            yield cwd, tuple(paths)
        finally:
            self._users -= Counter([code.digest])

    def in_use(self) -> list[str]:
        return [digest for digest in self._users if digest in self._unpacked]

    async def read(self, digest: str) -> bytes:
        """Return a bundle as it came."""
        if digest not in self._unpacked:
            raise FileNotFoundError(digest)
        return await off_loop((self._unpacked[digest].parent / _ARCHIVE).read_bytes)

    async def _unpack(self, digest: str) -> None:
        async with self._fetching:
            if digest in self._unpacked:
                return
            idle = [held for held in self._unpacked if held not in self._users]
            for folder in [self._unpacked.pop(held) for held in idle[:-MAX_IDLE_BUNDLES]]:
                await off_loop(functools.partial(shutil.rmtree, folder.parent, ignore_errors=True))
            data = await self._fetch(digest)
            await off_loop(lambda: self._write(data, digest), to_the_end=True)

    def _write(self, data: bytes, digest: str) -> None:
        folder = Path(tempfile.mkdtemp(prefix="code-", dir=self._folder))
        try:
            (folder / _ARCHIVE).write_bytes(data)
            (folder / "files").mkdir()
            bundle.unpack(data, digest, folder / "files")
        except BaseException:
            shutil.rmtree(folder, ignore_errors=True)
            raise
        self._unpacked[digest] = folder / "files"  # here, so that it is known even if its job was cancelled
