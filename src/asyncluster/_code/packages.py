"""Which packages are installed, and which of them this process has imported.

`importlib.metadata` would read every package's files for that, which takes longer than starting a cluster.
"""

import contextlib
import functools
import os
import re
import sys
from collections.abc import Iterable
from pathlib import Path

_SUFFIX = ".dist-info"
# What we import ourselves. Any version that we accept works with any other.
_OWN = frozenset(
    "asyncluster blake3 click cloudpickle isal msgpack msgspec pathspec psutil threadpoolctl uvloop "  # noqa: SIM905
    "zstandard".split()
)


def installed(paths: Iterable[str]) -> dict[str, Path]:
    """Return the metadata folder of each package on these import paths, by its normalised name."""
    found: dict[str, Path] = {}
    for path in paths:
        with contextlib.suppress(OSError, TypeError):
            for entry in os.listdir(path):
                if entry.endswith(_SUFFIX):
                    found.setdefault(_normalised(entry.partition("-")[0]), Path(path, entry))
    return found


def versions(paths: Iterable[str] | None = None) -> dict[str, str]:
    return {
        name: _version(folder) for name, folder in installed(sys.path if paths is None else paths).items()
    }


def imported() -> tuple[tuple[str, str], ...]:
    """Return the names and versions of the installed packages that are in use here."""
    return _imported(len(sys.modules))


@functools.lru_cache(1)
def _imported(module_count: int) -> tuple[tuple[str, str], ...]:
    owners = _owners(tuple(sys.path))
    return tuple(sorted({owners[name] for name in owners.keys() & list(sys.modules)}))


@functools.lru_cache(1)
def _owners(paths: tuple[str, ...]) -> dict[str, tuple[str, str]]:
    """Return the package and version of each top-level module. Most have the name of their package."""
    owners = {}
    for name, folder in installed(paths).items():
        if name not in _OWN:
            is_plain = os.path.isdir(folder.with_name(name))
            owners.update(
                dict.fromkeys([name] if is_plain else _modules_of(folder), (name, _version(folder)))
            )
    return owners


def _modules_of(folder: Path) -> list[str]:
    try:
        record = (folder / "RECORD").read_text(errors="replace")
    except OSError:
        return []
    return re.findall(r"^([A-Za-z]\w*)(?:/__init__\.py|\.py|\.[\w.-]*so),", record, re.MULTILINE)


def _version(folder: Path) -> str:
    """Builds of one release, such as ``+cpu`` and ``+cu128``, count as the same."""
    return folder.name.removesuffix(_SUFFIX).partition("-")[2].partition("+")[0]


def _normalised(name: str) -> str:
    return re.sub(r"[-_.]+", "_", name).lower()
