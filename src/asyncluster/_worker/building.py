"""Making the interpreter that ``python=`` and ``packages=`` ask for.

It sees the packages that were asked for, then the chosen Python's own, and last the worker's.
"""

import asyncio
import contextlib
import json
import os
import re
import shutil
import sys
from collections.abc import Iterable
from pathlib import Path
from subprocess import DEVNULL, PIPE, STDOUT

from asyncluster._code import packages
from asyncluster._code.local import INSTALL_FOLDERS
from asyncluster._runtime import processes
from asyncluster._runtime.tasks import off_loop
from asyncluster._wire.messages import PYTHON_VERSION
from asyncluster._worker import requirements

BUILD_SECONDS = 1800.0

_PROBE_SECONDS = 60.0
_QUOTED_CHARACTERS = 4000
_PROBE = "import sys, json; print(); print(json.dumps(['%d.%d' % sys.version_info[:2], sys.path[1:]]))"
_NEVER_OURSELVES = "asyncluster; python_version < '0'\n"  # on an index, that name is another project's


Stamps = dict[str, int | None]


class Unbuildable(Exception):
    """An actor's environment is not to be had, which is no fault of the worker's."""


def find_python(given: str, cwd: str) -> str:
    """A relative path starts at the actor's working folder, and a bare name is looked for on ``$PATH``."""
    path = os.path.expanduser(given)
    if found := shutil.which(os.path.join(cwd, path) if os.sep in path else path):
        return os.path.abspath(found)
    raise Unbuildable(f"python={given!r} is no program there; name an interpreter that every worker has")


async def build(python: str, wanted: bytes, folder: Path, tag: int) -> tuple[processes.Interpreter, Stamps]:
    """The programs that this runs have ``tag``. The result holds for as long as the stamps do."""
    given = [os.path.abspath(path) for path in os.environ.get("PYTHONPATH", "").split(os.pathsep)]
    own = [
        path
        for path in sys.path
        if os.path.basename(path) in INSTALL_FOLDERS or ("PYTHONPATH" in os.environ and path in given)
    ]
    paths = await _import_paths(python, folder, tag)
    stamps = stamp(path for path in paths if os.path.basename(path) in INSTALL_FOLDERS)
    paths = [path for path in paths if path not in own]  # the worker's keep their order
    if not wanted:
        _check_versions(python, paths)
        return processes.Interpreter(python, tuple(own)), stamps
    try:
        from uv import find_uv_bin
    except ImportError:
        raise Unbuildable(
            "packages= needs uv on the worker; install asyncluster there with its extra `uv`"
        ) from None
    uv, venv = find_uv_bin(), folder / "venv"
    await _run(
        [uv, "venv", "--quiet", "--no-project", "--python", python, str(venv)], folder, tag, _PROBE_SECONDS
    )
    site, below = venv / f"lib/python{PYTHON_VERSION}/site-packages", [*paths, *own]
    stubs = await off_loop(lambda: _pretend_installed(site, below), to_the_end=True)
    (folder / "packages.txt").write_bytes(requirements.without_ourselves(wanted))
    needs = {name: f"{name}>={version}" for name, version in requirements.oldest_versions().items()}
    (folder / "asyncluster-needs.txt").write_text("\n".join(needs.values()))
    (folder / "overrides.txt").write_text(_NEVER_OURSELVES)
    flags = "-r", "packages.txt", "-c", "asyncluster-needs.txt", "--overrides", "overrides.txt"
    interpreter = str(venv / "bin/python")
    try:
        await _run(
            [uv, "pip", "install", "--quiet", "--python", interpreter, *flags], folder, tag, BUILD_SECONDS
        )
    except Unbuildable as error:
        if ours := [needs[name] for name in needs if re.search(rf"\b{name}>=", str(error))]:
            raise Unbuildable(
                f"{error}\nasyncluster itself needs {', '.join(ours)}; allow that in packages="
            ) from None
        raise
    await off_loop(lambda: _stop_pretending(stubs), to_the_end=True)
    _check_versions(python, [str(site), *paths])
    (site / "worker.pth").write_text(f"import site; list(map(site.addsitedir, {below!a}))\n")
    return processes.Interpreter(interpreter), stamps


def stamp(folders: Iterable[str]) -> Stamps:
    """Installing or removing a package changes its folder's time."""
    stamps: Stamps = dict.fromkeys(folders)
    for folder in stamps:
        with contextlib.suppress(OSError):
            stamps[folder] = os.stat(folder).st_mtime_ns
    return stamps


def _check_versions(python: str, paths: list[str]) -> None:
    versions = packages.versions(paths)
    if needed := requirements.too_old(versions):
        has = ", ".join(f"{name} {versions[name]}" for name in needed)
        needs = ", ".join(f"{name}>={version}" for name, version in needed.items())
        raise Unbuildable(
            f"{python} has {has}, and asyncluster needs {needs}; upgrade there, or add that to packages="
        )


async def _import_paths(python: str, folder: Path, tag: int) -> list[str]:
    output = await _run([python, "-c", _PROBE], folder, tag, _PROBE_SECONDS)
    try:
        version, paths = json.loads(output.rpartition("\n")[2])
    except (TypeError, ValueError):
        raise Unbuildable(f"{python} is no Python interpreter; give python= the path of one") from None
    if version != PYTHON_VERSION:
        raise Unbuildable(
            f"{python} is Python {version}, and code cannot travel between minor versions; "
            f"give python= one of {PYTHON_VERSION}"
        )
    return [path for path in paths if os.path.isdir(path)]


def _pretend_installed(site: Path, below: list[str]) -> list[Path]:
    """uv sees only the environment's own folder, and would install torch again for whatever needs it.

    So that is given the metadata of each package below it, with an empty list of files.
    """
    stubs = []
    for real in packages.installed(below).values():
        if (real / "METADATA").exists():
            (stub := site / real.name).mkdir()
            shutil.copyfile(real / "METADATA", stub / "METADATA")
            (stub / "RECORD").touch()
            stubs.append(stub)
    return stubs


def _stop_pretending(stubs: list[Path]) -> None:
    for stub in stubs:
        with contextlib.suppress(FileNotFoundError):  # uv has replaced it
            if not (stub / "RECORD").stat().st_size:
                shutil.rmtree(stub)


async def _run(command: list[str], folder: Path, tag: int, seconds: float) -> str:
    name, die_with_worker = os.path.basename(command[0]), processes.die_with(os.getpid())

    def prepare() -> None:
        processes.tag_self(tag)
        if die_with_worker:
            die_with_worker()

    try:
        process = await asyncio.create_subprocess_exec(
            *command,
            cwd=folder,
            env={**processes.without_pythonpath(), "NO_COLOR": "1"},
            stdin=DEVNULL,
            stdout=PIPE,
            stderr=STDOUT,
            preexec_fn=prepare,
        )
    except OSError as error:
        raise Unbuildable(f"{command[0]} cannot be run: {error.strerror}") from None
    try:
        output = (await asyncio.wait_for(process.communicate(), seconds))[0].decode(errors="replace").strip()
    except TimeoutError:
        raise Unbuildable(f"{name} took over {seconds:g} s to make its environment") from None
    finally:
        if process.returncode is None:
            processes.kill_group(process.pid)
            await process.wait()
    if process.returncode:
        ending = processes.describe_exit(process.returncode)
        raise Unbuildable(f"its environment cannot be made. {name} {ending}:\n{output[-_QUOTED_CHARACTERS:]}")
    return output
