"""Files into the store and out of it."""

import contextlib
import errno
import functools
import hashlib
import io
import os
import pickle
import stat
from collections.abc import AsyncIterator, Sequence
from pathlib import Path
from typing import IO, Any

import aiofiles.threadpool
import numpy

from asyncluster._runtime.tasks import logger
from asyncluster._wire.buffers import allocate
from asyncluster.errors import StoreError
from asyncluster.store import aliases, decoding, lineage, safetensors, splitting, threads, transfers
from asyncluster.store.backend import Session
from asyncluster.store.records import FILE, Record
from asyncluster.store.transfers import Download, Progress, Terms, Upload


@contextlib.asynccontextmanager
async def opened(opener: Any, *args: Any) -> AsyncIterator[tuple[IO[bytes], Any]]:
    """Give the file that ``opener(*args)`` enters on a thread, and aiofiles' face of it.

    Unlike ``aiofiles.open``, it closes the file even if the caller is cancelled while it opens.
    """
    async with threads.entered(opener(*args)) as file:
        wrap: Any = aiofiles.threadpool.wrap
        yield file, wrap(file, executor=threads.disk)


@contextlib.contextmanager
def source(path: Path) -> Any:
    # Without O_NONBLOCK, opening a pipe would wait for a writer.
    with open(path, "rb", opener=lambda name, flags: os.open(name, flags | os.O_NONBLOCK)) as file:
        if not stat.S_ISREG(os.fstat(file.fileno()).st_mode):
            raise OSError(errno.EINVAL, "Not a regular file; save its content to one first", str(path))
        yield file


def _version(file: IO[bytes]) -> tuple[int, int]:
    status = os.fstat(file.fileno())
    return status.st_size, status.st_mtime_ns


async def add(session: Session, path: Path, terms: Terms, compress: bool, progress: Progress) -> str:
    async with opened(source, path) as (plain, file):
        version = await threads.disk.run(_version, plain)
        form, blocks = await threads.disk.run(splitting.split, plain, version[0])
        changed = (
            f"{path} changed while it was being added, so nothing was stored; add it once it is complete"
        )

        async def produce(upload: Upload) -> Record:
            sha1 = hashlib.sha1()
            await file.seek(0)
            for batch in transfers.batched(blocks, lambda block: block[1], version[0]):
                base, size = batch[0][0], sum(length for _, length in batch)
                if len(data := memoryview(await file.read(size))) != size:
                    raise StoreError(changed)
                await upload.feed(
                    functools.partial(list, [data[at - base :][:n] for at, n in batch]), len(batch)
                )
                await threads.disk.run(sha1.update, data)  # the one serial step: it must not queue for a core
            if await file.read(1) or await threads.disk.run(_version, plain) != version:
                raise StoreError(changed)
            return Record(sha1.hexdigest(), FILE, form, 0, await upload.table())

        describe = functools.partial(lineage.of_file, (size for _, size in blocks))
        earlier = await lineage.find(session, terms, version[0] if compress else 0, describe)
        return await transfers.upload(session, version[0], produce, terms, compress, progress, earlier)


async def load(download: Download, keys: Sequence[Any] | None, allow_pickle: bool) -> Any:
    """A file whose tensors were not found when it was added may be a checkpoint all the same."""
    form = download.record.form
    if form != splitting.TORCH and (header := await safetensors.read_header(download)) is not None:
        return await safetensors.load(download, header, keys)
    buffer = decoding.bytes_buffer(download.size) if not form else None
    memory = numpy.frombuffer(buffer.getbuffer(), numpy.uint8) if buffer else allocate(download.size)
    await download.fill([(0, memory)])
    if not buffer or await threads.cpu.run(_is_for_torch, memory):
        value = await threads.disk.run(_torch_load, memory, allow_pickle)
        return value if keys is None else decoding.select(value, keys)
    if keys is not None:
        raise StoreError("keys= picks entries of a checkpoint, and this object is another kind of file")
    del memory  # while there is a view of it, the buffer would be copied
    return await threads.cpu.run(buffer.getvalue)


def _is_for_torch(memory: Any) -> bool:
    with io.BufferedReader(_MemoryFile(memory)) as file:
        return splitting.is_for_torch(file)


def _torch_load(memory: Any, allow_pickle: bool) -> Any:
    torch = decoding.require_torch("loading a file that torch.save wrote (unlike exporting it)")
    # Older ones can be made to run code even with weights_only: CVE-2025-32434.
    if not allow_pickle and torch.__version__ < (2, 6):
        raise StoreError(
            f"torch {torch.__version__} cannot load this file without the risk of running code from it; "
            "upgrade to torch 2.6, or pass allow_pickle=True if you trust it"
        )
    if not allow_pickle and torch.__version__ < (2, 10):
        _warn_of_old_torch(str(torch.__version__))
    try:
        with io.BufferedReader(_MemoryFile(memory)) as file:
            return torch.load(file, "cpu", aliases if allow_pickle else None, weights_only=not allow_pickle)
    except Exception as error:
        if not allow_pickle and (isinstance(error, pickle.UnpicklingError) or "weights_only" in str(error)):
            raise StoreError(
                "the file holds more than tensors and plain data, and unpickling can run any code; "
                "pass allow_pickle=True if you trust it, or export it"
            ) from error
        raise StoreError(f"torch cannot load the file ({error!r}); export gives it back as it was") from error


@functools.cache
def _warn_of_old_torch(version: str) -> None:
    logger.warning(
        "asyncluster: with torch %s, a crafted file can run code even under weights_only (CVE-2026-24747); "
        "upgrade to torch 2.10, or get only files that you trust",
        version,
    )


class _MemoryFile(io.RawIOBase):
    """Like ``BytesIO``, but it copies without holding the GIL."""

    def __init__(self, memory: Any) -> None:
        self._memory, self._position = memory, 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = 0) -> int:
        self._position = max(0, offset + (0, self._position, len(self._memory))[whence])
        return self._position

    def readinto(self, target: Any) -> int:
        part = self._memory[self._position :][: len(target)]
        numpy.frombuffer(target, numpy.uint8)[: len(part)] = part
        self._position += len(part)
        return len(part)
