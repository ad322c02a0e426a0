"""What asyncluster itself asks of a job's environment."""

import codecs
import contextlib
import re
from collections.abc import Mapping

# The other dependencies are for the master, the worker and the commands.
JOBS_IMPORT = frozenset(
    "aiofiles blake3 cloudpickle isal msgpack msgspec numpy pathspec psutil threadpoolctl uvloop "  # noqa: SIM905
    "zstandard".split()
)

_OURSELVES = re.compile(
    rb"^[ \t]*(-e|--editable)[ \t=]*\S*(/|egg=)asyncluster(\.git)?/?([@#\[]\S*)?[ \t\r]*(#.*)?$", re.MULTILINE
)


def oldest_versions() -> dict[str, str]:
    """Return the oldest version that will do, of each package that a job may import."""
    import importlib.metadata  # which would add to every start

    with contextlib.suppress(importlib.metadata.PackageNotFoundError):
        lines = importlib.metadata.requires("asyncluster") or ()
        floors = (re.fullmatch(r"([\w-]+)>=([\d.]+)", line) for line in lines)
        return {floor[1]: floor[2] for floor in floors if floor and floor[1] in JOBS_IMPORT}
    return {}


def too_old(versions: Mapping[str, str]) -> dict[str, str]:
    """Return the part of `oldest_versions` that ``versions`` fall short of."""
    return {
        name: oldest
        for name, oldest in oldest_versions().items()
        if name in versions and _release(versions[name]) < _release(oldest)
    }


def without_ourselves(file: bytes) -> bytes:
    """Drop an editable asyncluster, as `pip freeze` lists it: uv would go to its folder to learn its name."""
    if file.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        file = file.decode("utf-16", "replace").encode()
    return _OURSELVES.sub(b"", file.removeprefix(codecs.BOM_UTF8))


def _release(version: str) -> list[int]:
    return [*map(int, re.findall(r"\d+", version)), 0, 0][:3]
