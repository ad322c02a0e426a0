"""A bundle: chosen files in one string of bytes, named by its SHA-256.

It is a msgpack array of ``[path, executable, content]``, sorted by path, where a folder's content
is nil. Paths are relative to the deepest folder that holds everything, so the files keep their
places relative to each other, and a project that has merely moved has the same digest.
"""

import hashlib
import os
from pathlib import Path, PurePosixPath

import msgpack

from asyncluster._code.collect import Selection
from asyncluster._wire.messages import ShippedCode


def pack(selection: Selection) -> tuple[ShippedCode, bytes]:
    folders = {selection.cwd, *selection.import_paths, *selection.folders}
    top = os.path.commonpath([*folders, *(path.parent for path in selection.files)])

    def relative(path: Path) -> str:
        return path.relative_to(top).as_posix()

    entries: list[tuple[str, bool, bytes | None]] = [(relative(path), False, None) for path in folders]
    for path in selection.files:
        source = selection.sources.get(path, path)
        entries.append((relative(path), os.access(source, os.X_OK), source.read_bytes()))
    data: bytes = msgpack.packb(sorted(entries, key=lambda entry: entry[0]), unicode_errors="surrogatepass")
    code = ShippedCode(_digest(data), relative(selection.cwd), tuple(map(relative, selection.import_paths)))
    return code, data


def unpack(data: bytes, digest: str, folder: Path) -> list[Path]:
    """Write what ``folder`` lacks, and return all the paths. No links are made, so none leads out."""
    if _digest(data) != digest:
        raise ValueError("the bundle does not match its digest")
    paths = []
    for name, executable, content in msgpack.unpackb(data, unicode_errors="surrogatepass"):
        paths.append(path := inside(folder, name))
        (path if content is None else path.parent).mkdir(parents=True, exist_ok=True)
        if content is not None and not os.path.lexists(path):
            try:
                path.write_bytes(content)
                path.chmod(0o700 if executable else 0o600)
            except OSError:
                path.unlink(missing_ok=True)  # or half a file would pass for the whole
                raise
    return paths


def inside(folder: Path, name: str) -> Path:
    """Return ``folder / name``, refusing a name that would lead elsewhere."""
    path = PurePosixPath(name)
    if path.is_absolute() or ".." in path.parts:
        raise ValueError(f"the bundle's path {name!r} leads out of its folder")
    return folder / path


def copy_of_cwd(code: ShippedCode, import_paths: tuple[str, ...]) -> str:
    """Return the bundle's working folder, from the import paths of a job that has the bundle's first."""
    return os.path.normpath(
        os.path.join(import_paths[0], os.path.relpath(f"/{code.cwd}", f"/{code.import_paths[0]}"))
    )


def _digest(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()
