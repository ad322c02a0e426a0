"""``asyncluster status``, ``stop`` and ``token``."""

import asyncio
import contextlib
import dataclasses
import json
from pathlib import Path

import click

import asyncluster
from asyncluster._runtime.tasks import patiently
from asyncluster._wire import dialling, tokens
from asyncluster._wire import messages as m
from asyncluster._wire.addresses import ADDRESS_VARIABLE, parse_address
from asyncluster._wire.inquiries import Inquirer
from asyncluster._wire.peer import Peer
from asyncluster.cli import options
from asyncluster.errors import NotConnectedError
from asyncluster.master import SHUTDOWN_SECONDS

WATCH_SECONDS = 1.0


@click.command()
@options.address("The master.", options.LOCAL_MASTER)
@click.option("--json", "as_json", is_flag=True, help="Print the snapshot's fields as JSON.")
@click.option("--watch", is_flag=True, help="Show what the actors are doing, afresh every second.")
@options.token_file
def status(address: str, as_json: bool, watch: bool, token_file: Path | None) -> None:
    """Show a cluster's workers, clients and actors."""
    # It asks without joining, so that any Python will do and the cluster's clients stay as they are.
    inquirer = Inquirer(parse_address(address), tokens.find_credentials(options.read_token(token_file)))
    if watch:
        with contextlib.suppress(KeyboardInterrupt):
            asyncluster.run(_watch_as_json(inquirer) if as_json else _watch(inquirer))
    elif as_json:
        click.echo(json.dumps(dataclasses.asdict(asyncluster.run(inquirer.status())), indent=2))
    else:
        from asyncluster.cli import tables

        tables.make_console().print(tables.snapshot_tables(address, asyncluster.run(inquirer.status())))


async def _watch_as_json(inquirer: Inquirer) -> None:
    while True:
        click.echo(json.dumps(dataclasses.asdict(await inquirer.status())))
        await asyncio.sleep(WATCH_SECONDS)


async def _watch(inquirer: Inquirer) -> None:
    from rich.console import RenderableType
    from rich.live import Live

    from asyncluster.cli import tables

    console = tables.make_console()
    in_place = console.is_terminal and not console.is_dumb_terminal

    async def look() -> RenderableType:
        overview = json.loads(await inquirer.overview())
        return tables.live_tables(str(inquirer.master), overview, console.height if in_place else None)

    view = await look()  # a wrong address is an error; a master that goes later is waited for
    with Live(console=console, auto_refresh=False) if in_place else contextlib.nullcontext() as live:
        while True:
            if live:
                live.update(view, refresh=True)
            else:
                console.print(view, "")
            await asyncio.sleep(WATCH_SECONDS)
            try:
                view = await look()
            except NotConnectedError:
                view = f"Lost the master at {inquirer.master}; trying again every second."


@click.command()
@options.address("The master of the cluster to stop.")
@options.token_file
def stop(address: str | None, token_file: Path | None) -> None:
    """Stop one cluster: its actors, its workers and its master."""
    if address is None:
        raise click.UsageError(f"say which cluster to stop, with --address or ${ADDRESS_VARIABLE}")

    async def ask() -> None:
        credentials = tokens.find_credentials(options.read_token(token_file))
        master = Peer(await dialling.dial_master(parse_address(address), credentials))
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
