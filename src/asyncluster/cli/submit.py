"""``asyncluster submit``: a script that runs on the cluster, as a detached actor."""

import importlib
import os
import secrets
import shlex
import sys
from pathlib import Path
from typing import Any

import click

import asyncluster
from asyncluster._caller import classes, session
from asyncluster._caller.options import Options
from asyncluster._caller.waiters import ASYNC
from asyncluster._code import collect
from asyncluster._job.runs import Run
from asyncluster._runtime import namespaces
from asyncluster._wire.addresses import ADDRESS_VARIABLE
from asyncluster.cli import inspection, options
from asyncluster.cli.jobs import inquirer_for, printable
from asyncluster.cluster import POST_MORTEM_VARIABLE
from asyncluster.status import ActorInfo

_INTERRUPTED = 130


def _read_variables(ctx: click.Context, param: click.Parameter, texts: tuple[str, ...]) -> dict[str, str]:
    if wrong := [text for text in texts if "=" not in text and text not in os.environ]:
        raise click.BadParameter(f"${wrong[0]} is not set here; write NAME=VALUE")
    parts = (text.partition("=") for text in texts)
    return {name: value if sign else os.environ[name] for name, sign, value in parts}


@click.command(context_settings={"allow_interspersed_args": False})
@click.option("-m", "is_module", is_flag=True, help="SCRIPT is the name of a module, as for python -m.")
@options.ray
@click.option("--name", help="What other commands know it by.  [default: the script's, and four digits]")
@click.option("-f", "--follow", is_flag=True, help="Print its output, and exit with its code.")
@click.option("--files", multiple=True, metavar="GLOB", help="Ship these as well as the project's modules.")
@click.option("--python", metavar="PATH", help="The interpreter on the workers, for it and its actors.")
@click.option("--packages", metavar="FILE", help="A requirements file, for it and its actors.")
@click.option(
    "--env", multiple=True, metavar="NAME[=VALUE]", callback=_read_variables, help="Set it for the script."
)
@click.option("--n-cpu", type=float, default=0, help="CPUs that the script itself holds.  [default: 0]")
@click.option("--n-gpu", type=float, default=0, help="GPUs that the script itself holds.  [default: 0]")
@click.option("--on", metavar="WORKER", help="Run it on this worker.")
@options.address("The master.", options.LOCAL_MASTER)
@options.token_file
@click.argument("script")
@click.argument("arguments", metavar="[ARGS]...", nargs=-1, type=click.UNPROCESSED)
def submit(
    script: str,
    arguments: tuple[str, ...],
    is_module: bool,
    ray: bool,
    name: str | None,
    follow: bool,
    files: tuple[str, ...],
    address: str,
    token_file: Path | None,
    **given: Any,
) -> None:
    """Start a script on a running cluster. It goes on when this terminal has closed."""
    if not (is_module or os.path.isfile(script)):
        raise click.UsageError(f"there is no file {script!r}; for a module, add -m")
    if ray:
        importlib.import_module("asyncluster.compat.ray").install()
    path = Path(script).resolve()
    if name is None:
        name = f"{script if is_module else path.stem}-{secrets.randbelow(10_000):04}"
    root = Path.cwd() if is_module else path.parent
    sys.path[: not sys.flags.safe_path] = [str(root)]  # in place of this command's own folder
    selection = collect.select([*files, *([] if is_module else [path])], root)
    run = script if is_module else os.path.relpath(path), is_module, list(arguments)
    wanted = Options().updated({**given, "name": name, "detached": True})
    terminals_namespace = namespaces.from_environment()
    # A run takes these two from its creator, as any actor does.
    os.environ.update(
        {key: wanted.env[key] for key in wanted.env.keys() & {namespaces.VARIABLE, POST_MORTEM_VARIABLE}}
    )
    name = namespaces.as_seen(terminals_namespace, namespaces.full(namespaces.from_environment(), name))

    async def start() -> ActorInfo:
        async with asyncluster.connect(address, files=[selection], token=options.read_token(token_file)):
            session.current().membership.frozen_cwd = os.getcwd()
            (handle,) = classes.create(Run, wanted, ASYNC, run, {}, kind="run")
            return await asyncluster.info(await handle)  # type: ignore[misc]

    started = asyncluster.run(start())
    at = [] if address == os.environ.get(ADDRESS_VARIABLE, options.LOCAL_MASTER) else ["--address", address]
    words = printable(shlex.join([name, *at]))
    advice = f"  Follow it:  asyncluster logs -f {words}\n  End it:     asyncluster kill {words}"
    click.echo(f"{printable(name)} has started on {printable(str(started.worker))}.", err=follow)
    if not follow:
        click.echo(advice)
        return
    try:
        ended = asyncluster.run(inspection.show_log(inquirer_for(address, token_file), started.job_id, True))
    except KeyboardInterrupt:
        click.echo(f"\nIt goes on.\n{advice}", err=True)
        sys.exit(_INTERRUPTED)
    sys.exit(1 if ended.exit_code is None else ended.exit_code)
