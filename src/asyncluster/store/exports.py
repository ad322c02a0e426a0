"""Objects as files. The file appears whole and durable, or not at all."""

import contextlib
import os
import shutil
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import IO, Any

from asyncluster.errors import StoreError
from asyncluster.store import decoding, files, packs, safetensors, threads, values
from asyncluster.store.records import FILE
from asyncluster.store.transfers import Download

STDOUT = Path("/dev/stdout")
TORCH_SUFFIXES = (".pt", ".pth", ".ckpt", ".bin")


async def export(download: Download, path: Path, allow_pickle: bool) -> None:
    suffix = path.suffix.lower()
    if download.record.kind == FILE:
        await _write(download, path, [range(len(download.rows))])
    elif suffix == ".safetensors":
        manifest, base = await values.read_manifest(download)
        await _write(download, path, await threads.cpu.run(safetensors.lay_out, manifest, base, download))
    elif suffix in TORCH_SUFFIXES:
        torch = await threads.disk.run(decoding.require_torch, f"exporting a value as {suffix}")
        value = await values.load(download, None, allow_pickle)
        async with files.opened(_replacing, path) as (plain, _):
            await threads.to_the_end(lambda: torch.save(value, plain))
    else:
        raise ValueError(f"a value is exported as .pt or .safetensors, so {path.name!r} needs such a suffix")


async def _write(download: Download, path: Path, parts: Iterable[bytes | range]) -> None:
    """Each part is bytes to write, or the numbers of blocks."""
    async with files.opened(_replacing, path) as (_, file):
        for part in parts:
            if isinstance(part, bytes):
                await file.write(part)
                continue
            async with contextlib.aclosing(download.stream(part)) as contents:
                async for content in contents:
                    await file.write(content)


@contextlib.contextmanager
def _replacing(path: Path) -> Iterator[IO[Any]]:
    if path == STDOUT or (path.exists() and not path.is_file()):  # these are written to, not replaced
        # Opening /dev/stdout anew fails for a socket, and in a file the next writer would overwrite us.
        with open(1, "wb", closefd=False) if path == STDOUT else open(path, "ab") as file:
            yield file
        return
    real = path.resolve()
    if real.name.startswith("store.sqlite") or real.parent.name == "store.packs":
        raise StoreError(f"{path} would overwrite a part of a store; export to another name")
    draft = real.with_name(f".{os.urandom(8).hex()}.part")
    try:
        with open(draft, "xb") as file:
            if real.exists():
                shutil.copymode(real, draft)
            yield file
            file.flush()
            packs.sync(file.fileno())
        os.replace(draft, real)
    except BaseException as error:
        with contextlib.suppress(OSError):
            draft.unlink()
        if isinstance(error, OSError) and error.errno:
            raise OSError(error.errno, error.strerror, str(path)) from None
        raise
    packs.sync_folder(real.parent)
