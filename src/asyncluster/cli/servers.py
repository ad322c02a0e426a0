"""``asyncluster master``, ``worker`` and ``monitor``."""

import asyncio
import contextlib
import gc
import logging
import os
import shlex
import signal
import sys
import tempfile
from collections.abc import Callable, Coroutine
from pathlib import Path
from typing import Any

import click
from click.core import ParameterSource

import asyncluster
from asyncluster._wire import addresses, dialling, http, tokens
from asyncluster._wire.uplink import MASTER_TIMEOUT
from asyncluster._worker import logs
from asyncluster.cli import options, ssh
from asyncluster.worker import DRAIN_SECONDS

_CPUS = click.FloatRange(min=0)
_SECONDS = click.FloatRange(min=0)
_PORT = click.IntRange(0, 65535)
_MONITOR_PORT = 8011
_REJOIN_SECONDS = 30.0  # where no other master will come, but a network can falter
_YOUNG_OBJECTS = 50_000  # between collections; a large registry would otherwise be scanned over and over

_listening_host = click.option(
    "--host", default="127.0.0.1", show_default=True, help="Where to listen; 0.0.0.0 for everywhere."
)


def _read_resources(ctx: click.Context, param: click.Parameter, texts: tuple[str, ...]) -> dict[str, float]:
    resources = {}
    for item in (item for text in texts for item in text.split(",")):
        name, _, amount = item.partition("=")
        try:
            if not name.strip():
                raise ValueError
            resources[name.strip()] = float(amount)
        except ValueError:
            raise click.BadParameter(f"write NAME=AMOUNT, as in licence=2, not {item!r}") from None
    return resources


def _worker_options(command: options.F) -> options.F:
    for option in (
        click.option(
            "--drain-seconds",
            type=_SECONDS,
            metavar="SECONDS",
            help=f"Time for actors to checkpoint and move when it stops.  [default: {DRAIN_SECONDS:g}]",
        ),
        click.option(
            "--max-total-log-bytes",
            metavar="SIZE",
            help=f"Output to keep of all actors.  [default: {logs.MAX_TOTAL_LOG_BYTES}]",
        ),
        click.option(
            "--max-log-bytes",
            metavar="SIZE",
            help=f"Output to keep of each actor.  [default: {logs.MAX_LOG_BYTES}]",
        ),
        click.option(
            "--log-server-port",
            type=_PORT,
            help="Serve actors' output over HTTP here.  [default: a free one]",
        ),
        click.option(
            "--log-dir", type=click.Path(path_type=Path), help="Keep actors' output in this folder."
        ),
        click.option(
            "--value-memory",
            metavar="SIZE",
            help="Memory for the values behind refs; more go to disk.  [default: 30% of the machine's]",
        ),
        click.option(
            "--preload", multiple=True, metavar="MODULE", help="Import it once, ahead of all actors."
        ),
        click.option(
            "--resources",
            multiple=True,
            metavar="NAME=AMOUNT",
            callback=_read_resources,
            help="Offer these too.",
        ),
        click.option(
            "--gpus", metavar="IDS", help="GPUs to offer, as in 0,1.  [default: all that are visible]"
        ),
    ):
        command = option(command)
    return command


def _make_worker(
    address: str, cpu_num: float | None, preload: tuple[str, ...], **rest: Any
) -> asyncluster.Worker:
    modules = [name.strip() for text in preload for name in text.split(",") if name.strip()]
    given = {name: value for name, value in rest.items() if value is not None}
    return asyncluster.Worker(address, cpu_num, preload=modules, **given)


@click.command()
@click.option(
    "--port", type=_PORT, default=addresses.DEFAULT_PORT, show_default=True, help="0 picks a free one."
)
@_listening_host
@click.option("--monitor-port", type=_PORT, help="Also serve the dashboard and metrics; 0 picks a free port.")
@click.option(
    "--store", type=click.Path(path_type=Path), metavar="DIR", help="Keep the cluster's store here."
)
@options.replica
@click.option(
    "--master-timeout",
    type=_SECONDS,
    default=MASTER_TIMEOUT,
    show_default=True,
    metavar="SECONDS",
    help="How long the cluster waits for a new master if this one is lost.",
)
@click.option(
    "--keep-cluster",
    is_flag=True,
    help="On SIGINT or SIGTERM, leave the cluster running for the next master.",
)
@click.option("--cpu-num", type=_CPUS, metavar="N", help="Also run a worker here, with this many CPUs.")
@ssh.options
@_worker_options
@click.option("--detach", is_flag=True, help="Go to the background once it is ready.")
@options.token_file
def master(
    port: int,
    host: str,
    monitor_port: int | None,
    store: Path | None,
    replica: str | None,
    master_timeout: float,
    keep_cluster: bool,
    cpu_num: float | None,
    hosts: list[str],
    ssh_python: str | None,
    detach: bool,
    token_file: Path | None,
    **worker_options: Any,
) -> None:
    """Run a master, which places actors on the workers that join it."""
    if (given := [name for name, value in worker_options.items() if value]) and cpu_num is None and not hosts:
        raise click.UsageError(f"--{given[0].replace('_', '-')} is for a worker; add --cpu-num or --ssh")
    if hosts and keep_cluster:
        raise click.UsageError("workers from --ssh end with this master; leave out --keep-cluster")
    if hosts and click.get_current_context().get_parameter_source("host") is ParameterSource.DEFAULT:
        host = "0.0.0.0"
    token = options.read_token(token_file)
    server = asyncluster.Master(
        port,
        host=host,
        monitor_port=monitor_port,
        store=store,
        replica=replica,
        master_timeout=master_timeout,
        token=token,
    )
    server._leaves_cluster_running = keep_cluster
    gc.set_threshold(_YOUNG_OBJECTS)
    announce = _go_to_background() if detach else click.echo

    async def serve() -> None:
        # The master ends the hosts' workers in order, so ssh goes after it.
        async with contextlib.AsyncExitStack() as remote, server, contextlib.AsyncExitStack() as local:
            if cpu_num is not None:
                worker = _make_worker(server.address, cpu_num, host=host, token=token, **worker_options)
                await local.enter_async_context(worker)
            await remote.enter_async_context(
                ssh.Hosts(hosts, ssh_python, server, worker_options | {"cpu_num": None})
            )
            announce(_instructions(host, server, token_file))
            await server.serve_forever()

    _serve_until_signalled(serve())


@click.command()
@options.address("The master.", options.LOCAL_MASTER)
@click.option("--cpu-num", type=_CPUS, metavar="N", help="CPUs to offer.  [default: all that it may use]")
@_worker_options
@click.option("--host", help="Where to listen for calls.  [default: the interface that reaches the master]")
@click.option("--port", type=_PORT, default=0, help="The one port for calls.  [default: a free one]")
@click.option("--advertise", metavar="HOST[:PORT]", help="Where callers are sent, if that differs.")
@click.option(
    "--master-timeout",
    type=_SECONDS,
    metavar="SECONDS",
    help=f"How long to wait for a master.  [default: {MASTER_TIMEOUT:g}, then what the master says]",
)
@options.token_file
def worker(address: str, cpu_num: float | None, token_file: Path | None, **worker_options: Any) -> None:
    """Run a worker, which hosts actors for a master."""
    server = _make_worker(address, cpu_num, token=options.read_token(token_file), **worker_options)

    async def serve() -> None:
        async with server:
            click.echo(f"Worker {server.worker_id} has joined the master at {address}.")
            await server.serve_forever()

    _serve_until_signalled(serve())


@click.command()
@options.address("The master.", options.LOCAL_MASTER)
@click.option("--port", type=_PORT, default=_MONITOR_PORT, show_default=True, help="0 picks a free one.")
@_listening_host
@options.token_file
def monitor(address: str, port: int, host: str, token_file: Path | None) -> None:
    """Serve a cluster's dashboard and metrics from a process of their own."""
    credentials = tokens.find_credentials(options.read_token(token_file))
    master_address = addresses.parse_address(address)

    async def serve() -> None:
        (await dialling.dial_master(master_address, credentials)).close()  # a mistake is best heard of now
        server = await http.HttpPort.open(
            addresses.parse_listen_address(host, port), "asyncluster.monitor", credentials, master_address
        )
        try:
            url = http.url(server.address._replace(host=http.public_host(server.address.host)), credentials)
            click.echo(
                f"Monitoring the cluster at {address}.\n  Dashboard: {http.dashboard_url(url, credentials)}"
            )
            await asyncio.Event().wait()
        finally:
            await server.close()

    _serve_until_signalled(serve())


def _instructions(host: str, server: asyncluster.Master, token_file: Path | None) -> str:
    local, bound = addresses.parse_address(server.address), addresses.parse_address(host).host
    everywhere = addresses.is_wildcard(bound)
    public = local._replace(host=http.public_host(bound)) if everywhere else local
    shown, dashboard = str(public), ""
    if server._monitor:
        url = http.url(public._replace(port=server._monitor.address.port), server._credentials)
        dashboard = f"  Dashboard:      {http.dashboard_url(url, server._credentials)}\n"
    flags = shlex.join(["--address", shown, *(["--token-file", str(token_file)] if token_file else [])])
    exports = f"ASYNCLUSTER_ADDRESS={shlex.quote(shown)}"
    if folder := server._credentials.tls:
        flags += f" --tls {shlex.quote(folder)}"
        exports += f" {tokens.TLS_VARIABLE}={shlex.quote(folder)}"
    if addresses.is_loopback(local.host) and not everywhere:
        note = "Only this machine can reach it; start it with --host 0.0.0.0 to let others in."
    else:
        note = "On a machine that does not share your home folder, first set $ASYNCLUSTER_TOKEN to what\n"
        note += "`asyncluster token` prints here."
    return (
        f"The master is listening on {shown}.\n"
        f"  Join a worker:  asyncluster worker {flags}\n"
        f"  Use it:         export {exports}\n"
        f"{dashboard}"
        f"  Stop it:        asyncluster stop {flags}\n{note}"
    )


def _serve_until_signalled(serving: Coroutine[Any, Any, None]) -> None:
    """The first SIGINT or SIGTERM shuts down in order. A second ends the process at once."""
    logging.basicConfig(level=logging.INFO, format="%(asctime)s %(message)s", datefmt="%Y-%m-%d %H:%M:%S")

    async def supervise() -> None:
        loop = asyncio.get_running_loop()
        task = loop.create_task(serving)

        def interrupt(number: int) -> None:
            if task.cancelling():
                os._exit(128 + number)  # the fork server clears away the jobs
            task.cancel()

        for number in (signal.SIGINT, signal.SIGTERM):
            loop.add_signal_handler(number, interrupt, number)
        with contextlib.suppress(asyncio.CancelledError):
            await task

    asyncluster.run(supervise())


def _go_to_background() -> Callable[[str], None]:
    """Fork. The parent exits once the child has announced itself, or with the child's exit code."""
    waiting, ready = os.pipe()
    if child := os.fork():
        os.close(ready)
        announced = os.read(waiting, 1)
        sys.exit(0 if announced else os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]))
    os.close(waiting)
    os.setsid()

    def announce(text: str) -> None:
        log, path = tempfile.mkstemp(prefix="asyncluster-server-", suffix=".log")
        click.echo(f"{text}\nIt runs in the background as pid {os.getpid()}, and logs to {path}")
        with open(os.devnull) as nothing:
            os.dup2(nothing.fileno(), 0)
        os.dup2(log, 1)
        os.dup2(log, 2)
        os.close(log)
        os.write(ready, b".")
        os.close(ready)

    return announce
