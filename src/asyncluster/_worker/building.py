"""Making the interpreter that ``python=`` and ``packages=`` ask for.

It sees the packages that were asked for, then the chosen Python's own, and last the worker's.
"""

import asyncio
import contextlib
import json
import os
import shutil
import sys
from pathlib import Path
from subprocess import DEVNULL, PIPE, STDOUT

from asyncluster._code import packages
from asyncluster._code.local import INSTALL_FOLDERS
from asyncluster._runtime import processes
from asyncluster._runtime.tasks import off_loop
from asyncluster._wire.messages import PYTHON_VERSION

BUILD_SECONDS = 1800.0

_PROBE_SECONDS = 60.0
_QUOTED_CHARACTERS = 4000
_PROBE = "import sys, json; print(); print(json.dumps(['%d.%d' % sys.version_info[:2], sys.path[1:]]))"
_NEVER_OURSELVES = "asyncluster; python_version < '0'\n"  # on an index, that name is another project's


class Unbuildable(Exception):
    """An actor's environment is not to be had, which is no fault of the worker's."""


def find_python(given: str, cwd: str) -> str:
    """A relative path starts at the actor's working folder, and a bare name is looked for on ``$PATH``."""
    path = os.path.expanduser(given)
    if found := shutil.which(os.path.join(cwd, path) if os.sep in path else path):
        return os.path.abspath(found)
    raise Unbuildable(f"python={given!r} is no program there; name an interpreter that every worker has")


async def build(python: str, requirements: bytes, folder: Path) -> processes.Interpreter:
    own = [path for path in sys.path if os.path.basename(path) in INSTALL_FOLDERS]
    paths = await _import_paths(python, folder)
    if not requirements:
        return processes.Interpreter(python, tuple(own))
    try:
        from uv import find_uv_bin
    except ImportError:
        raise Unbuildable(
            "packages= needs uv on the worker; install asyncluster there with its extra `uv`"
        ) from None
    uv, venv = find_uv_bin(), folder / "venv"
    await _run([uv, "venv", "--quiet", "--no-project", "--python", python, str(venv)], folder, _PROBE_SECONDS)
    site, below = venv / f"lib/python{PYTHON_VERSION}/site-packages", [*paths, *own]
    stubs = await off_loop(lambda: _pretend_installed(site, below), to_the_end=True)
    (folder / "packages.txt").write_bytes(requirements)
    (folder / "asyncluster-needs.txt").write_text("\n".join(_own_requirements()))
    (folder / "overrides.txt").write_text(_NEVER_OURSELVES)
    flags = "-r", "packages.txt", "-c", "asyncluster-needs.txt", "--overrides", "overrides.txt"
    interpreter = str(venv / "bin/python")
    await _run([uv, "pip", "install", "--quiet", "--python", interpreter, *flags], folder, BUILD_SECONDS)
    await off_loop(lambda: _stop_pretending(stubs), to_the_end=True)
    (site / "worker.pth").write_text(f"import site; list(map(site.addsitedir, {below!a}))\n")
    return processes.Interpreter(interpreter)


async def _import_paths(python: str, folder: Path) -> list[str]:
    output = await _run([python, "-c", _PROBE], folder, _PROBE_SECONDS)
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


def _own_requirements() -> list[str]:
    import importlib.metadata  # which would add to every start

    with contextlib.suppress(importlib.metadata.PackageNotFoundError):
        return [each for each in importlib.metadata.requires("asyncluster") or () if "extra ==" not in each]
    return []


async def _run(command: list[str], folder: Path, seconds: float) -> str:
    name = os.path.basename(command[0])
    try:
        process = await asyncio.create_subprocess_exec(
            *command,
            cwd=folder,
            env={**os.environ, "NO_COLOR": "1"},
            stdin=DEVNULL,
            stdout=PIPE,
            stderr=STDOUT,
            start_new_session=True,
            preexec_fn=processes.die_with(os.getpid()),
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
