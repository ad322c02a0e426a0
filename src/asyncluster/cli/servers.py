"""``asyncluster master`` and ``asyncluster worker``."""

import asyncio
import contextlib
import logging
import os
import shlex
import signal
import socket
import sys
import tempfile
from collections.abc import Callable, Coroutine
from pathlib import Path
from typing import Any

import click

import asyncluster
from asyncluster._wire import addresses
from asyncluster.cli import options

_CPUS = click.FloatRange(min=0)
_PORT = click.IntRange(0, 65535)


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
            "--log-dir", type=click.Path(path_type=Path), help="Keep actors' output in this folder."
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
    return asyncluster.Worker(address, cpu_num, preload=modules, **rest)


@click.command()
@click.option(
    "--port", type=_PORT, default=addresses.DEFAULT_PORT, show_default=True, help="0 picks a free one."
)
@click.option(
    "--host", default="127.0.0.1", show_default=True, help="Where to listen; 0.0.0.0 for everywhere."
)
@click.option("--cpu-num", type=_CPUS, metavar="N", help="Also run a worker here, with this many CPUs.")
@_worker_options
@click.option("--detach", is_flag=True, help="Go to the background once it is ready.")
@options.token_file
def master(
    port: int, host: str, cpu_num: float | None, detach: bool, token_file: Path | None, **worker_options: Any
) -> None:
    """Run a master, which places actors on the workers that join it."""
    if cpu_num is None and any(worker_options.values()):
        raise click.UsageError("--gpus, --resources, --preload and --log-dir are for a worker; add --cpu-num")
    token = options.read_token(token_file)
    server = asyncluster.Master(port, host=host, token=token)
    announce = _go_to_background() if detach else click.echo

    async def serve() -> None:
        async with server, contextlib.AsyncExitStack() as stack:
            if cpu_num is not None:
                worker = _make_worker(server.address, cpu_num, host=host, token=token, **worker_options)
                await stack.enter_async_context(worker)
            announce(_instructions(host, server.address, token_file))
            await server.serve_forever()

    _serve_until_signalled(serve())


@click.command()
@options.address("The master.", options.LOCAL_MASTER)
@click.option("--cpu-num", type=_CPUS, metavar="N", help="CPUs to offer.  [default: all that it may use]")
@_worker_options
@click.option("--host", help="Where to listen for calls.  [default: the interface that reaches the master]")
@click.option("--port", type=_PORT, default=0, help="The one port for calls.  [default: a free one]")
@click.option("--advertise", metavar="HOST[:PORT]", help="Where callers are sent, if that differs.")
@options.token_file
def worker(address: str, cpu_num: float | None, token_file: Path | None, **worker_options: Any) -> None:
    """Run a worker, which hosts actors for a master."""
    server = _make_worker(address, cpu_num, token=options.read_token(token_file), **worker_options)

    async def serve() -> None:
        async with server:
            click.echo(f"Worker {server.worker_id} has joined the master at {address}.")
            await server.serve_forever()

    _serve_until_signalled(serve())


def _instructions(host: str, address: str, token_file: Path | None) -> str:
    local = addresses.parse_address(address)
    everywhere = addresses.is_wildcard(addresses.parse_address(host).host)
    shown = (
        str(local._replace(host=_outside_ip(ipv6=":" in local.host) or local.host)) if everywhere else address
    )
    flags = shlex.join(["--address", shown, *(["--token-file", str(token_file)] if token_file else [])])
    if addresses.is_loopback(local.host) and not everywhere:
        note = "Only this machine can reach it; start it with --host 0.0.0.0 to let others in."
    else:
        note = "On a machine that does not share your home folder, first set $ASYNCLUSTER_TOKEN to what\n"
        note += "`asyncluster token` prints here."
    return (
        f"The master is listening on {shown}.\n"
        f"  Join a worker:  asyncluster worker {flags}\n"
        f"  Use it:         export ASYNCLUSTER_ADDRESS={shlex.quote(shown)}\n"
        f"  Stop it:        asyncluster stop {flags}\n{note}"
    )


def _outside_ip(*, ipv6: bool) -> str | None:
    """This machine's likeliest address for others, found without a resolver or a packet."""
    import psutil

    up = {name for name, stats in psutil.net_if_stats().items() if stats.isup}
    candidates = [
        (name.startswith(("docker", "br-", "virbr", "veth", "cni")), entry.address)
        for name, entries in psutil.net_if_addrs().items()
        for entry in entries
        if name in up
        and entry.family == (socket.AF_INET6 if ipv6 else socket.AF_INET)
        and not addresses.is_loopback(entry.address)
        and not entry.address.startswith(("fe80", "169.254."))
    ]
    return min(candidates, key=lambda candidate: candidate[0])[1] if candidates else None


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
        log, path = tempfile.mkstemp(prefix="asyncluster-master-", suffix=".log")
        click.echo(f"{text}\nIt runs in the background as pid {os.getpid()}, and logs to {path}")
        with open(os.devnull) as nothing:
            os.dup2(nothing.fileno(), 0)
        os.dup2(log, 1)
        os.dup2(log, 2)
        os.close(log)
        os.write(ready, b".")
        os.close(ready)

    return announce
