"""``asyncluster logs`` and ``asyncluster stack``."""

import asyncio
import contextlib
import sys
import time
from pathlib import Path

import click

import asyncluster
from asyncluster._wire.inquiries import ActorQueries, Inquirer, find_tail, read_range
from asyncluster._wire.observing import Jobs
from asyncluster._wire.uplink import MASTER_TIMEOUT
from asyncluster.cli import options
from asyncluster.cli.jobs import condition, find, inquirer_for, printable, title
from asyncluster.errors import NotConnectedError
from asyncluster.status import ActorInfo

_POLL_SECONDS = 0.1
_REJOIN_SECONDS = 10.0


@click.command()
@click.argument("job")
@click.option("-f", "--follow", is_flag=True, help="Go on printing until the actor ends.")
@click.option("-n", "--lines", type=click.IntRange(min=0), metavar="N", help="Begin with the last N lines.")
@options.address("The master.", options.LOCAL_MASTER)
@options.token_file
def logs(job: str, follow: bool, lines: int | None, address: str, token_file: Path | None) -> None:
    """Print an actor's output. JOB is its name, its job id, or the start of that."""
    inquirer = inquirer_for(address, token_file)

    with contextlib.suppress(KeyboardInterrupt):
        asyncluster.run(show_log(inquirer, job, follow, lines))


async def show_log(inquirer: Inquirer, job: str, follow: bool, lines: int | None = None) -> ActorInfo:
    """Return what was last known of the actor."""
    actor, jobs = await find(inquirer, job)
    offsets: dict[str | None, int] = {}  # by worker: a restarted actor may come back to one
    while True:
        try:
            if actor.log_path:
                async with inquirer.at_worker_of(actor, jobs) as queries:
                    if actor.worker not in offsets:
                        offsets[actor.worker] = await _print_kept(queries, None if offsets else lines)
                    while follow and (piece := await queries.read(offsets[actor.worker], sys.maxsize)).known:
                        if missed := max(0, piece.offset - offsets[actor.worker]):
                            _report_gap(missed)
                        _write(piece.data)
                        offsets[actor.worker] = piece.offset + len(piece.data)
                        if not piece.data and not piece.live:
                            break
                        await asyncio.sleep(0 if piece.data else _POLL_SECONDS)
        except NotConnectedError:
            if not follow or not offsets:
                raise
        if not follow or actor.state == "dead":
            break
        await asyncio.sleep(_POLL_SECONDS)
        actor, jobs = await _find_again(inquirer, actor)
    if (follow or not actor.log_path) and (actor.cause or not follow):
        click.echo(f"{title(actor)} {condition(actor)}", err=True)
    if actor.restart_cause and not (actor.log_path or actor.cause):
        # Between two lives no worker serves its log, but the cause ends with the last of it.
        account = f"Before that it {actor.restart_cause}"
        click.echo("\n".join(map(printable, account.splitlines())), err=True)
    return actor


async def _find_again(inquirer: Inquirer, actor: ActorInfo) -> tuple[ActorInfo, Jobs]:
    """A master that is lost is waited for, and a new one is given time to hear of the actor."""
    deadline = time.monotonic() + MASTER_TIMEOUT
    while True:
        try:
            return await find(inquirer, actor.job_id)
        except NotConnectedError:
            if time.monotonic() > deadline or not actor.detached:
                raise
        except click.ClickException:
            if time.monotonic() > (deadline := min(deadline, time.monotonic() + _REJOIN_SECONDS)):
                raise
        await asyncio.sleep(_POLL_SECONDS)


async def _print_kept(queries: ActorQueries, lines: int | None) -> int:
    """Print the log as it is now, and return where it ends."""
    state = await queries.read(0, 0)
    if not state.known:
        raise click.ClickException(
            f"the log of {title(queries.actor)} was dropped to make room; see --max-total-log-bytes"
        )
    start, end = (
        (state.start, state.end) if lines is None else await find_tail(queries.read, lines, state.end)
    )
    if start == state.start > 0:
        click.echo(f"The first {start:,} bytes were dropped; see --max-log-bytes.", err=True)
    missed = end - start
    async for data in read_range(queries.read, start, end):
        _write(data)
        missed -= len(data)
    if missed:
        _report_gap(missed)
    return end


def _report_gap(size: int) -> None:
    click.echo(f"{size:,} bytes were dropped before they could be read; see --max-log-bytes.", err=True)


def _write(data: bytes) -> None:
    sys.stdout.buffer.write(data)
    sys.stdout.buffer.flush()


@click.command()
@click.argument("job")
@options.address("The master.", options.LOCAL_MASTER)
@options.token_file
def stack(job: str, address: str, token_file: Path | None) -> None:
    """Print where an actor is in its code. JOB is its name, its job id, or the start of that."""
    inquirer = inquirer_for(address, token_file)

    async def show() -> None:
        actor, jobs = await find(inquirer, job)
        if actor.state not in ("starting", "alive"):
            raise click.ClickException(f"{title(actor)} has no stack: it {condition(actor)}")
        async with inquirer.at_worker_of(actor, jobs) as queries:
            text = await queries.stack()
        if not text:
            raise click.ClickException(
                f"{title(actor)} wrote no stack: it is starting, ending, suspended or stuck in the kernel"
            )
        click.echo(f"{title(actor)}, pid {actor.pid} on {printable(str(actor.worker))}\n\n{text}", nl=False)

    asyncluster.run(show())
