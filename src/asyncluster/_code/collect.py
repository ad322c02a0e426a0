"""Choosing the files to ship: the project's modules and requirements files, and whatever ``files=`` names."""

import glob
import os
import re
import sys
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from importlib.machinery import EXTENSION_SUFFIXES
from pathlib import Path
from typing import Any

from asyncluster._code.local import INSTALL_FOLDERS, is_installed, local_code
from asyncluster.errors import ResourceError

MAX_SHIPPED_BYTES = 100 << 20
MAX_REQUIREMENTS_BYTES = 1 << 20
MAX_SCANNED_ENTRIES = 200_000
IGNORE_FILES = (".gitignore", ".asynclusterignore")
_SKIPPED_FOLDERS = {
    ".git",
    ".hg",
    ".svn",
    "__pycache__",
    "node_modules",
    ".ipynb_checkpoints",
    *INSTALL_FOLDERS,
}
_REQUIREMENTS = re.compile(r"(.*[-_./])?req(s|uirements?)?([-_./].*)?\.txt")
_REMEDY = "list what the actors do not need in .asynclusterignore, and keep large data on shared storage"

Patterns = str | os.PathLike[str] | Iterable[str | os.PathLike[str]]
_Rules = tuple[tuple[Path, Any], ...]  # ignore files with their folders, outermost first


@dataclass
class Selection:
    """Absolute paths. ``folders`` are to exist even if they are empty.

    One that is given as the only pattern is shipped as it is, in place of the project's modules.
    """

    cwd: Path
    import_paths: list[Path] = field(default_factory=list)
    files: dict[Path, int] = field(default_factory=dict)  # and their sizes
    folders: set[Path] = field(default_factory=set)
    sources: dict[Path, Path] = field(default_factory=dict)  # of the files that are read from elsewhere

    def __fspath__(self) -> str:
        return str(self.cwd)


def matches(pattern: str | os.PathLike[str]) -> list[str]:
    text = os.path.expanduser(pattern)
    return [text] if os.path.exists(text) else sorted(glob.glob(text, recursive=True))


def expand(patterns: Patterns) -> list[Path]:
    """Return what the names and globs match. Each must match something."""
    paths: list[Path] = []
    for pattern in [patterns] if isinstance(patterns, str | os.PathLike) else patterns:
        if not (found := matches(text := os.fspath(pattern))):
            raise ValueError(
                f"files= names {text!r}, which matches nothing from {os.getcwd()}; correct or drop it"
            )
        paths += [Path(os.path.abspath(path)) for path in found]
    return paths


def select(patterns: Patterns, script_folder: Path | None = None, frozen_cwd: str = "") -> Selection:
    """For this process, or a script that has yet to run. Raises `ResourceError` past the limits."""
    if isinstance(patterns, list) and len(patterns) == 1 and isinstance(patterns[0], Selection):
        return patterns[0]
    local = local_code()
    walker = _Walker(Selection(Path(local.cwd)))
    selection = walker.selection
    roots = [script_folder or _project_root(Path(frozen_cwd or selection.cwd))]
    if script_folder:  # it may import from any of these
        roots += [path for path in map(Path, local.import_paths) if path.is_relative_to(selection.cwd)]
    for root in dict.fromkeys(roots):
        walker.add(root, modules_only=True)
    walker.add_requirements(selection.cwd)
    for root, location in _imported_from_elsewhere():
        roots.append(root)
        walker.add(location, modules_only=True)
    order = {Path(path): place for place, path in enumerate(local.import_paths)}
    # A folder inside the project can be on the path although nothing has been imported from it yet.
    roots += [path for path in order if path.is_relative_to(roots[0])]
    selection.import_paths = sorted(dict.fromkeys(roots), key=lambda root: order.get(root, len(order)))
    for pattern in [patterns] if isinstance(patterns, str | os.PathLike) else patterns:
        literal = os.path.exists(os.path.expanduser(pattern))
        for path in expand(pattern):
            if literal or not _in_skipped_folder(path, pattern):
                walker.add(path, modules_only=False)
    if (total := sum(selection.files.values())) > MAX_SHIPPED_BYTES:
        largest = sorted(selection.files, key=selection.files.__getitem__, reverse=True)[:5]
        listed = ", ".join(
            f"{os.path.relpath(path)} ({selection.files[path] / 2**20:.1f} MiB)" for path in largest
        )
        raise ResourceError(
            f"the files to ship take {total >> 20} MiB, past the limit of {MAX_SHIPPED_BYTES >> 20} MiB. "
            f"The largest are {listed}; {_REMEDY}"
        )
    return selection


def _project_root(cwd: Path) -> Path:
    """The script's folder; the working folder for ``-m``, ``-c``, notebooks and installed commands."""
    main = sys.modules["__main__"]
    script = getattr(main, "__file__", None)
    if not script or getattr(main, "__spec__", None) or not os.path.isfile(script):
        return cwd
    folder = Path(script).resolve().parent
    return cwd if folder == Path(sys.executable).parent or is_installed(str(folder)) else folder


def _imported_from_elsewhere() -> Iterator[tuple[Path, Path]]:
    """Yield (import path, location) of each top-level module in use that is not an installed one."""
    for name, module in list(sys.modules.items()):
        if "." in name or name in ("__main__", "__mp_main__", "asyncluster"):
            continue
        attributes = getattr(module, "__dict__", {})
        for location in attributes.get("__path__") or [attributes.get("__file__")]:
            if isinstance(location, str) and not is_installed(location := os.path.abspath(location)):
                path = Path(location)
                # Without its compiled parts, a package would only hide the worker's working copy.
                if path.stem == name and path.exists() and not _has_extensions(name):
                    yield path.parent, path


def _has_extensions(package: str) -> bool:
    return any(
        str(getattr(module, "__dict__", {}).get("__file__")).endswith(tuple(EXTENSION_SUFFIXES))
        for name, module in list(sys.modules.items())
        if name.partition(".")[0] == package
    )


def _in_skipped_folder(path: Path, pattern: str | os.PathLike[str]) -> bool:
    """Whether a glob's wildcards led to ``path`` through a folder that a walk would have skipped."""
    base = Path(os.path.abspath(os.path.expanduser(pattern)))
    while glob.has_magic(str(base)):
        base = base.parent
    return any(_is_skipped(folder) for folder in (path, *path.parents) if base in folder.parents)


def _is_skipped(folder: Path) -> bool:
    return folder.name in _SKIPPED_FOLDERS or any(
        os.path.exists(folder / sign) for sign in ("pyvenv.cfg", "conda-meta")
    )


def _is_requirements(path: Path) -> bool:
    """Whether ``packages=`` may name it in a process that has only the bundle."""
    name = f"requirements/{path.name}" if path.parent.name == "requirements" else path.name
    return (
        bool(_REQUIREMENTS.fullmatch(name))
        and os.path.isfile(path)
        and path.stat().st_size <= MAX_REQUIREMENTS_BYTES
    )


class _Walker:
    def __init__(self, selection: Selection) -> None:
        self.selection = selection
        self._scanned = 0

    def add(self, path: Path, *, modules_only: bool) -> None:
        """Take ``path`` itself even if it is ignored: it was asked for."""
        if path.is_file():
            self.selection.files[path] = path.stat().st_size
        elif path.is_dir():
            rules = _inherited_rules(path)
            # Data is often ignored by git. Whoever names such a folder wants what is in it.
            if _is_ignored(path, True, rules):
                rules = ()
            self._walk(path, rules, modules_only, frozenset())

    def add_requirements(self, folder: Path) -> None:
        """For the working folder, which need not be among those that are walked."""
        for path in filter(_is_requirements, [*folder.glob("*.txt"), *folder.glob("requirements/*.txt")]):
            if not _is_ignored(path, False, _inherited_rules(folder) + _read_rules(folder)):
                self.add(path, modules_only=False)

    def _walk(self, folder: Path, rules: _Rules, modules_only: bool, above: frozenset[Path]) -> None:
        if (real := folder.resolve()) in above:  # a loop of links
            return
        try:
            entries = list(os.scandir(folder))
        except PermissionError:
            if modules_only:
                return
            raise
        self._scanned += len(entries)
        if self._scanned > MAX_SCANNED_ENTRIES:
            raise ResourceError(
                f"gave up choosing files to ship after {MAX_SCANNED_ENTRIES} entries, at {folder}; {_REMEDY}"
            )
        if not modules_only:
            self.selection.folders.add(folder)
        rules += _read_rules(folder)
        for entry in entries:
            if os.path.isdir(entry) if entry.is_symlink() else entry.is_dir():
                path = folder / entry.name
                wanted = not modules_only or entry.name.isidentifier() or str(path) in sys.path
                if wanted and not _is_skipped(path) and not _is_ignored(path, True, rules):
                    self._walk(path, rules, modules_only, above | {real})
            elif (not modules_only or entry.name.endswith((".py", ".txt"))) and os.path.isfile(entry):
                path = folder / entry.name
                wanted = not modules_only or entry.name.endswith(".py") or _is_requirements(path)
                if wanted and not _is_ignored(path, False, rules):
                    self.selection.files[path] = entry.stat().st_size


def _inherited_rules(folder: Path) -> _Rules:
    """The rules from above ``folder``, up to the top of its repository or else the working folder."""
    lineage = [folder, *folder.parents]
    top = next((path for path in lineage if os.path.exists(path / ".git")), Path.cwd())
    above = lineage[1 : lineage.index(top) + 1] if top in lineage else []
    return tuple(rule for parent in reversed(above) for rule in _read_rules(parent))


def _read_rules(folder: Path) -> _Rules:
    lines: list[str] = []
    for name in IGNORE_FILES:
        if os.path.isfile(folder / name):
            lines += (folder / name).read_text("utf-8-sig", "replace").splitlines()
    if not lines:
        return ()
    from pathspec import GitIgnoreSpec

    def is_valid(line: str) -> bool:  # git skips the lines that it cannot read
        try:
            GitIgnoreSpec.from_lines([line])
        except ValueError:
            return False
        return True

    return ((folder, GitIgnoreSpec.from_lines(filter(is_valid, lines))),)


def _is_ignored(path: Path, is_folder: bool, rules: _Rules) -> bool:
    for base, spec in reversed(rules):
        verdict = spec.check_file(path.relative_to(base).as_posix() + "/" * is_folder).include
        if verdict is not None:
            return bool(verdict)
    return False
