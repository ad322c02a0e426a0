"""``asyncluster logs`` and ``asyncluster stack``."""

import asyncio
import contextlib
import sys
from pathlib import Path

import click

import asyncluster
from asyncluster._wire import observing as o
from asyncluster._wire import tokens
from asyncluster._wire.addresses import parse_address
from asyncluster._wire.inquiries import ActorQueries, Inquirer, find_tail, read_range
from asyncluster.cli import options
from asyncluster.errors import NotConnectedError
from asyncluster.status import ActorInfo

_POLL_SECONDS = 0.1
_MAX_LISTED = 5


@click.command()
@click.argument("job")
@click.option("-f", "--follow", is_flag=True, help="Go on printing until the actor ends.")
@click.option("-n", "--lines", type=click.IntRange(min=0), metavar="N", help="Begin with the last N lines.")
@options.address("The master.", options.LOCAL_MASTER)
@options.token_file
def logs(job: str, follow: bool, lines: int | None, address: str, token_file: Path | None) -> None:
    """Print an actor's output. JOB is its name, its job id, or the start of that."""
    inquirer = _inquirer(address, token_file)

    async def show() -> None:
        actor, jobs = await _find(inquirer, job)
        offsets: dict[str | None, int] = {}  # by worker: a restarted actor may come back to one
        while True:
            try:
                if actor.log_path:
                    async with inquirer.at_worker_of(actor, jobs) as queries:
                        if actor.worker not in offsets:
                            offsets[actor.worker] = await _print_kept(queries, None if offsets else lines)
                        while (
                            follow and (piece := await queries.read(offsets[actor.worker], sys.maxsize)).known
                        ):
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
            actor, jobs = await _find(inquirer, actor.job_id)
        if (follow or not actor.log_path) and (actor.cause or not follow):
            click.echo(f"{_title(actor)} {_condition(actor)}", err=True)
        if actor.restart_cause and not (actor.log_path or actor.cause):
            # Between two lives no worker serves its log, but the cause ends with the last of it.
            account = f"Before that it {actor.restart_cause}"
            click.echo("\n".join(map(printable, account.splitlines())), err=True)

    with contextlib.suppress(KeyboardInterrupt):
        asyncluster.run(show())


async def _print_kept(queries: ActorQueries, lines: int | None) -> int:
    """Print the log as it is now, and return where it ends."""
    state = await queries.read(0, 0)
    if not state.known:
        raise click.ClickException(
            f"the log of {_title(queries.actor)} was dropped to make room; see --max-total-log-bytes"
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
    inquirer = _inquirer(address, token_file)

    async def show() -> None:
        actor, jobs = await _find(inquirer, job)
        if actor.state not in ("starting", "alive"):
            raise click.ClickException(f"{_title(actor)} has no stack: it {_condition(actor)}")
        async with inquirer.at_worker_of(actor, jobs) as queries:
            text = await queries.stack()
        if not text:
            raise click.ClickException(
                f"{_title(actor)} wrote no stack: it is starting, ending, suspended or stuck in the kernel"
            )
        click.echo(f"{_title(actor)}, pid {actor.pid} on {printable(str(actor.worker))}\n\n{text}", nl=False)

    asyncluster.run(show())


def _inquirer(address: str, token_file: Path | None) -> Inquirer:
    return Inquirer(parse_address(address), tokens.find_credentials(options.read_token(token_file)))


async def _find(inquirer: Inquirer, job: str) -> tuple[ActorInfo, o.Jobs]:
    jobs = await inquirer.jobs(job=job)
    named = [actor for actor in jobs.actors if actor.name == job]
    # A name is free again once its actor has ended; one that was refused the name never ran.
    found = (
        [max(reversed(named), key=lambda a: (a.state != "dead", bool(a.log_path)))] if named else jobs.actors
    )
    if not found:
        raise click.ClickException(
            f"no actor is named {job!r} or has a job id that starts so; `asyncluster status` lists them"
        )
    if len(found) > 1:
        listed = ", ".join(map(_title, found[:_MAX_LISTED]))
        raise click.ClickException(f"{job!r} fits {len(found)} actors; give more of the id: {listed}")
    return found[0], jobs


def _title(actor: ActorInfo) -> str:
    return f"{printable(actor.name or actor.class_name)} {actor.job_id[:8]}"


def _condition(actor: ActorInfo) -> str:
    return printable(actor.cause.partition("\nIts last output:")[0]) if actor.cause else f"is {actor.state}"


def printable(text: str) -> str:
    """Names come from users, and must not steer the terminal."""
    return "".join(char if char.isprintable() else ascii(char)[1:-1] for char in text)
