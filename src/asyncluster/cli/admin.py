"""``asyncluster status``, ``stop`` and ``token``."""

import dataclasses
import json
from collections.abc import Iterable
from pathlib import Path

import click

import asyncluster
from asyncluster._tasks import patiently
from asyncluster._wire import messages as m
from asyncluster._wire import sockets, tokens
from asyncluster._wire.addresses import ADDRESS_VARIABLE, parse_address
from asyncluster._wire.peer import Peer, ask_master_once
from asyncluster.cli import options
from asyncluster.errors import NotConnectedError
from asyncluster.master import SHUTDOWN_SECONDS
from asyncluster.status import ClusterStatus


@click.command()
@options.address("The master.", options.LOCAL_MASTER)
@click.option("--json", "as_json", is_flag=True, help="Print the snapshot's fields as JSON.")
@options.token_file
def status(address: str, as_json: bool, token_file: Path | None) -> None:
    """Show a cluster's workers, clients and actors."""
    # It asks without joining, so that any Python will do and the cluster's clients stay as they are.
    secret = tokens.find_token(options.read_token(token_file))
    snapshot = asyncluster.run(
        ask_master_once(parse_address(address), secret, m.StatusQuery(), m.StatusReport)
    ).status
    if as_json:
        click.echo(json.dumps(dataclasses.asdict(snapshot), indent=2))
    else:
        _print_status(address, snapshot)


def _print_status(address: str, snapshot: ClusterStatus) -> None:
    click.echo(f"Cluster at {address}: {snapshot.vacant_cpus:g} of {snapshot.total_cpus:g} CPUs vacant")
    _print_table(
        "Workers",
        ["worker", "address", "pid", "vacant CPUs", "vacant GPUs", "vacant resources"],
        (
            [
                worker.worker_id,
                worker.address,
                worker.pid,
                f"{worker.vacant_cpus:g}/{worker.total_cpus:g}",
                f"{worker.vacant_gpus:g}/{worker.total_gpus:g}",
                ", ".join(f"{k} {worker.vacant_resources[k]:g}/{n:g}" for k, n in worker.resources.items()),
            ]
            for worker in snapshot.workers
        ),
    )
    _print_table(
        "Clients",
        ["client", "host", "pid", "script"],
        ([client.client_id[:8], client.hostname, client.pid, client.script] for client in snapshot.clients),
    )
    _print_table(
        "Actors",
        ["job", "class", "name", "state", "worker", "pid", "CPUs", "GPUs", "client"],
        (
            [
                a.job_id[:8],
                a.class_name,
                a.name,
                a.state,
                a.worker,
                a.pid,
                f"{a.n_cpu:g}",
                f"{a.n_gpu:g}",
                a.client_id[:8],
            ]
            for a in snapshot.actors
        ),
    )


def _print_table(title: str, columns: list[str], rows: Iterable[list[object]]) -> None:
    from rich.console import Console
    from rich.table import Table

    table = Table(box=None, pad_edge=False)
    for column in columns:
        table.add_column(column, overflow="fold")
    for row in rows:
        table.add_row(*(_printable("" if cell is None else str(cell)) for cell in row))
    console = Console(markup=False, emoji=False, highlight=False)
    if not console.is_terminal:
        console.width = 1000  # one row to a line, for grep
    console.print(f"\n{title}: {table.row_count or 'none'}")
    if table.row_count:
        console.print(table)


def _printable(text: str) -> str:
    """Names come from users, and must not steer the terminal."""
    return "".join(char if char.isprintable() else ascii(char)[1:-1] for char in text)


@click.command()
@options.address("The master of the cluster to stop.")
@options.token_file
def stop(address: str | None, token_file: Path | None) -> None:
    """Stop one cluster: its actors, its workers and its master."""
    if address is None:
        raise click.UsageError(f"say which cluster to stop, with --address or ${ADDRESS_VARIABLE}")

    async def ask() -> None:
        secret = tokens.find_token(options.read_token(token_file))
        master = Peer(await sockets.dial_master(parse_address(address), secret))
        try:
            master.send(m.Shutdown())
            await patiently(3 * SHUTDOWN_SECONDS, master.wait_closed())
        except TimeoutError:
            raise NotConnectedError(f"the master at {address} has not stopped; end its process") from None
        finally:
            master.close()

    asyncluster.run(ask())
    click.echo(f"Stopped the cluster at {address}.")


@click.command()
@options.token_file
def token(token_file: Path | None) -> None:
    """Print the cluster token, making one on first use. Whoever has it can run code on your workers."""
    click.echo(tokens.find_token(options.read_token(token_file)))
