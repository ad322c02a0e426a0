"""``asyncluster xparl``: xparl's commands and flags, so that an alias keeps shell scripts working.

Each process that they leave in the background holds a lock on a record of its own. So `stop` finds
this user's processes and no others, and never mistakes a reused pid for one of them.
"""

import contextlib
import fcntl
import json
import logging
import os
import random
import re
import shlex
import signal
import socket
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import click

import asyncluster
from asyncluster._wire import addresses, http, tokens
from asyncluster._wire.tokens import Credentials
from asyncluster.cli import options, servers
from asyncluster.compat.parl._monitor import View, summarise
from asyncluster.compat.parl._servers import HOST_VARIABLE, WORKER_OPTIONS
from asyncluster.errors import ClusterError, ResourceError

_MONITOR_OFFSET = 100
_MAX_PORT = 65535
_STOP_SECONDS = 45.0  # a master allows 30 for its actors and workers
_POLL_SECONDS = 0.02

_PORT = click.IntRange(0, _MAX_PORT)


@click.group()
def xparl() -> None:
    """Start and stop clusters with xparl's commands and flags."""


def _read_range(ctx: click.Context, param: click.Parameter, text: str) -> range:
    match = re.fullmatch(r" *([0-9]{1,5}) *- *([0-9]{1,5}) *", text)
    if not match or not 0 < int(match[1]) <= int(match[2]) <= _MAX_PORT:
        raise click.BadParameter(f"write FIRST-LAST, as in 8000-9000, not {text!r}")
    return range(int(match[1]), int(match[2]) + 1)


def _worker_options(command: options.F) -> options.F:
    for option in (
        options.token_file,
        click.option(
            "--log_server_port_range",
            "log_ports",
            default="8000-9000",
            show_default=True,
            callback=_read_range,
            help="The worker serves its actors' output on a free one of these ports.",
        ),
        click.option("--gpu", default="", metavar="IDS", help="GPUs to offer, as in 0,1."),
        click.option("--cpu_num", type=click.IntRange(min=0), help="CPUs to offer.  [default: all]"),
    ):
        command = option(command)
    return command


def _host(help: str) -> Callable[[options.F], options.F]:
    return click.option("--host", envvar=HOST_VARIABLE, show_envvar=True, help=help)


@xparl.command()
@click.option("--port", type=_PORT, required=True, help="Where the master listens.")
@_worker_options
@click.option("--monitor_port", type=_PORT, help="Where the dashboard is.  [default: the port + 100]")
@click.option("--gpu_cluster", is_flag=True, help="Have the worker offer its --gpu and no CPUs.")
@click.option("--debug", is_flag=True, help="Log in more detail.")
@_host("Where to listen; 0.0.0.0 for everywhere.  [default: 127.0.0.1]")
def start(
    port: int,
    cpu_num: int | None,
    gpu: str,
    log_ports: range,
    token_file: Path | None,
    monitor_port: int | None,
    gpu_cluster: bool,
    debug: bool,
    host: str | None,
) -> None:
    """Start a master, its monitor and a worker in the background. --cpu_num 0 leaves out the worker."""
    host, token, cpus = host or "127.0.0.1", options.read_token(token_file), 0 if gpu_cluster else cpu_num
    if monitor_port is None:
        usual = port + _MONITOR_OFFSET
        monitor_port = usual if port and usual <= _MAX_PORT and _is_free(usual) else 0
    master = asyncluster.Master(port, host=host, monitor_port=monitor_port, token=token)
    if debug:
        logging.getLogger("asyncluster").setLevel(logging.DEBUG)
    announce = servers._go_to_background()

    async def serve() -> None:
        async with contextlib.AsyncExitStack() as stack:
            record = stack.enter_context(contextlib.ExitStack())  # the last to go, as `stop` waits for it
            await stack.enter_async_context(master)
            if cpus != 0 or gpu:
                await stack.enter_async_context(_worker(master.address, cpus, gpu, log_ports, host, token))
            record.enter_context(_recorded(master.address, token_file, master.monitor_url))
            announce(_instructions(master, host, tokens.find_credentials(token)))
            await master.serve_forever()

    servers._serve_until_signalled(serve())


@xparl.command()
@click.option("--address", metavar="HOST:PORT", required=True, help="The master.")
@_worker_options
@_host("Where to listen for calls.  [default: the interface that reaches the master]")
def connect(
    address: str, cpu_num: int | None, gpu: str, log_ports: range, token_file: Path | None, host: str | None
) -> None:
    """Start a worker in the background. With --gpu it offers no CPUs, unless --cpu_num says so."""
    address = str(addresses.parse_address(address))
    cpus = cpu_num or (0 if gpu else None)
    worker = _worker(address, cpus, gpu, log_ports, host, options.read_token(token_file))
    announce = servers._go_to_background()

    async def serve() -> None:
        with contextlib.ExitStack() as record:
            async with worker:
                record.enter_context(_recorded(address, token_file, None))
                announce(f"Worker {worker.worker_id} has joined the master at {address}.")
                await worker.serve_forever()

    servers._serve_until_signalled(serve())


@xparl.command()
def status() -> None:
    """Show the clusters that you have started or joined on this machine with these commands."""
    clusters: dict[addresses.Address, dict[str, Any]] = {}
    for record in sorted(_running().values(), key=lambda record: not record["monitor_url"]):
        address = addresses.parse_address(record["address"])
        clusters.setdefault(address._replace(host=address.host.replace("localhost", "127.0.0.1")), record)
    if not clusters:
        click.echo("No active cluster is found.")
    for address, record in clusters.items():
        try:
            given = options.read_token(record["token_file"] and Path(record["token_file"]))
            credentials = tokens.find_credentials(given, record["tls"])
            data = summarise(View(str(address), credentials).status())
        except ClusterError as error:
            click.echo(f"Cluster {address} cannot be asked: {error}")
            continue
        counts = (
            f"{data[f'total_{kind}'] - data[f'total_vacant_{kind}']} used {kind}, "
            f"{data[f'total_vacant_{kind}']} vacant {kind}"
            for kind in ("cpus", "gpus")
        )
        click.echo(f"Cluster {address} has {', '.join(counts)}.")
        if dashboard := http.dashboard_url(record["monitor_url"], credentials):
            click.echo(f"  Dashboard: {dashboard}")


@xparl.command()
def stop() -> None:
    """Stop the masters and workers that you have started on this machine with these commands."""
    doomed = _running()
    for number, seconds in (signal.SIGTERM, _STOP_SECONDS), (signal.SIGKILL, _STOP_SECONDS):
        for path in doomed.keys() & _running().keys():
            with contextlib.suppress(ProcessLookupError):
                os.kill(doomed[path]["pid"], number)
        deadline = time.monotonic() + seconds
        while doomed.keys() & _running().keys() and time.monotonic() < deadline:
            time.sleep(_POLL_SECONDS)
    for record in doomed.values():
        role = "master at" if record["monitor_url"] else "worker for"
        click.echo(f"Stopped the {role} {record['address']}.")
    if not doomed:
        click.echo("No active cluster is found.")


def _worker(
    address: str, cpus: int | None, gpu: str, log_ports: range, host: str | None, token: str | None
) -> asyncluster.Worker:
    # At random, so that workers that are started together seldom pick the same one.
    port = next(filter(_is_free, random.sample(log_ports, len(log_ports))), None)
    if port is None:
        raise ResourceError(
            f"no port from {log_ports[0]} to {log_ports[-1]} is free; give another --log_server_port_range"
        )
    return asyncluster.Worker(
        address, cpus, gpus=gpu, host=host, log_server_port=port, token=token, **WORKER_OPTIONS
    )


def _is_free(port: int) -> bool:
    with socket.socket() as probe:
        probe.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        try:
            probe.bind(("", port))  # it never listens
        except OSError:
            return False
    return True


def _instructions(master: asyncluster.Master, host: str, credentials: Credentials) -> str:
    bound = addresses.parse_address(host).host
    public = addresses.parse_address(master.address)._replace(host=http.public_host(bound))
    monitor = public._replace(port=int(str(master.monitor_url).rpartition(":")[2]))
    if addresses.is_loopback(bound):
        note = (
            f"Only this machine can reach it; pass --host 0.0.0.0 or set ${HOST_VARIABLE} to let others in."
        )
    else:
        note = f"A machine that does not share your home folder needs ${tokens.TOKEN_VARIABLE} set to what\n"
        note += "`asyncluster token` prints here."
    tls = f" --tls {shlex.quote(folder)}" if (folder := credentials.tls) else ""
    return (
        f"The cluster is started at {public}.\n"
        f"  Dashboard:     {http.dashboard_url(http.url(monitor, credentials), credentials)}\n"
        f"  Add a worker:  asyncluster xparl connect --address {public}{tls}\n"
        f"  Stop it:       asyncluster xparl stop\n{note}"
    )


def _records_folder() -> Path:
    """One for each machine, since machines may share a home folder."""
    return tokens.default_token_path().parent / "xparl" / socket.gethostname()


@contextlib.contextmanager
def _recorded(address: str, token_file: Path | None, monitor_url: str | None) -> Iterator[None]:
    folder = _records_folder()
    folder.mkdir(mode=0o700, parents=True, exist_ok=True)
    path, draft = folder / f"{os.getpid()}.json", folder / f"{os.getpid()}.draft"
    record = {
        "pid": os.getpid(),
        "address": address,
        "monitor_url": monitor_url,
        "tls": tokens.find_tls(None),
        "token_file": token_file and str(token_file.absolute()),
    }
    with open(draft, "w") as file:
        fcntl.flock(file, fcntl.LOCK_EX)
        json.dump(record, file)
        file.flush()
        draft.replace(path)
        try:
            yield
        finally:
            path.unlink(missing_ok=True)


def _running() -> dict[Path, dict[str, Any]]:
    """Return the records whose processes live, and remove the others."""
    records = {}
    for path in sorted(_records_folder().glob("*.json")):
        with contextlib.suppress(FileNotFoundError), open(path) as file:
            try:
                fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
            except BlockingIOError:
                records[path] = json.load(file)
            else:
                path.unlink()
    return records
