"""Objects as files and folders. Each appears whole and durable, or not at all."""

import contextlib
import errno
import os
import shutil
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import IO, Any

from asyncluster.errors import StoreError
from asyncluster.store import decoding, files, folders, listing, packs, safetensors, threads, values
from asyncluster.store.records import FILE, FOLDER
from asyncluster.store.transfers import Download

STDOUT = Path("/dev/stdout")
TORCH_SUFFIXES = (".pt", ".pth", ".ckpt", ".bin")


async def export(download: Download, path: Path, allow_pickle: bool) -> None:
    suffix = path.suffix.lower()
    if download.record.kind == FILE:
        await _write(download, [range(len(download.rows))], _replacing, path)
    elif download.record.kind == FOLDER:
        await _write_folder(download, path)
    elif suffix == ".safetensors":
        manifest, base = await values.read_manifest(download)
        parts = await threads.cpu.run(safetensors.lay_out, manifest, base, download)
        await _write(download, parts, _replacing, path)
    elif suffix in TORCH_SUFFIXES:
        torch = await threads.disk.run(decoding.require_torch, f"exporting a value as {suffix}")
        value = await values.load(download, None, allow_pickle)
        async with files.opened(_replacing, path) as (plain, _):
            await threads.to_the_end(lambda: torch.save(value, plain))
    else:
        raise ValueError(f"a value is exported as .pt or .safetensors, so {path.name!r} needs such a suffix")


async def _write(download: Download, parts: Iterable[bytes | range], *opening: Any) -> None:
    """Each part is bytes to write, or the numbers of blocks."""
    async with files.opened(*opening) as (_, file):
        for part in parts:
            if isinstance(part, bytes):
                await file.write(part)
                continue
            async with contextlib.aclosing(download.stream(part)) as contents:
                async for content in contents:
                    await file.write(content)


async def _write_folder(download: Download, path: Path) -> None:
    contents = await folders.contents(download)
    manager = _replacing_folder(path, [entry for entry, _ in contents])
    async with threads.entered(manager) as draft, threads.Window(4) as window:
        for entry, file in contents:
            if entry.kind != listing.EMPTY_FOLDER:
                mode = 0o777 if entry.kind == listing.EXECUTABLE else 0o666
                await window.start(_write, file, [range(len(file.rows))], _creating, draft / entry.path, mode)


@contextlib.contextmanager
def _creating(path: Path, mode: int) -> Iterator[IO[Any]]:
    with open(path, "xb", opener=lambda name, flags: os.open(name, flags, mode)) as file:
        yield file
        file.flush()
        packs.sync(file.fileno())


@contextlib.contextmanager
def _replacing_folder(path: Path, entries: list[listing.Entry]) -> Iterator[Path]:
    """Give a new folder with all the subfolders. It holds no link, so nothing can be written outside it."""
    if path == STDOUT:
        raise ValueError("a folder cannot be written to standard output; export it to a path")
    real = _outside_stores(path)
    below = {Path(each.path) for each in entries if each.kind == listing.EMPTY_FOLDER}
    below |= {parent for each in entries for parent in Path(each.path).parents}
    if is_there := real.exists():
        _check_replaceable(path, below | {Path(each.path) for each in entries}, below)
    packs.make_folder(real.parent)
    # A folder that is there stays, since it may be a mount, or somebody's working folder.
    work = (real if is_there else real.parent) / f".{os.urandom(8).hex()}.part"
    try:
        (draft := work / "new").mkdir(parents=True)
        for folder in sorted(below):
            (draft / folder).mkdir(exist_ok=True)
        yield draft
        for folder in below:
            packs.sync_folder(draft / folder)
        if is_there:
            _swap(draft, real, work / "old")
            for name in filter(listing.DRAFT.fullmatch, os.listdir(real)):
                shutil.rmtree(real / name, ignore_errors=True)
        else:
            os.rename(draft, real)
        packs.sync_folder(work.parent)
    finally:
        if not any(work.glob("old/*")):  # else they could not be put back
            shutil.rmtree(work, ignore_errors=True)


def _swap(new: Path, folder: Path, old: Path) -> None:
    """Move the entries of ``new`` into ``folder``, and those that they replace to ``old``; or else none."""
    old.mkdir()
    with contextlib.ExitStack() as undo:
        for name in os.listdir(new):
            moves = [(folder / name, old / name)] if os.path.lexists(folder / name) else []
            for source, target in [*moves, (new / name, folder / name)]:
                os.rename(source, target)
                undo.callback(os.rename, target, source)
        undo.pop_all()


def _outside_stores(path: Path) -> Path:
    real = path.resolve()
    if real.name.startswith("store.sqlite") or "store.packs" in real.parts[-2:]:
        raise StoreError(f"{path} would overwrite a part of a store; export to another name")
    return real


def _check_replaceable(path: Path, coming: set[Path], below: set[Path]) -> None:
    """Files of the same names are replaced, as a file's export would. Nothing else may be lost, or left."""
    if not path.is_dir():
        raise NotADirectoryError(
            errno.ENOTDIR, "The object is a folder; export it to another name", str(path)
        )
    for parent, subfolders, names in os.walk(path):
        subfolders[:] = [name for name in subfolders if not listing.DRAFT.fullmatch(name)]
        for name in [*subfolders, *names]:
            if (found := Path(parent, name).relative_to(path)) not in (coming if name in names else below):
                reason = (
                    f"It holds {found}, which the object does not; export to a new folder, or remove that"
                )
                raise FileExistsError(errno.EEXIST, reason, str(path))


@contextlib.contextmanager
def _replacing(path: Path) -> Iterator[IO[Any]]:
    if path == STDOUT or (path.exists() and not path.is_file()):  # these are written to, not replaced
        # Opening /dev/stdout anew fails for a socket, and in a file the next writer would overwrite us.
        with open(1, "wb", closefd=False) if path == STDOUT else open(path, "ab") as file:
            yield file
        return
    real = _outside_stores(path)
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
