"""``asyncluster logs`` and ``asyncluster stack``."""

import contextlib
import sys
import time
from pathlib import Path

import click

import asyncluster
from asyncluster._wire.inquiries import Inquirer
from asyncluster._wire.log_reader import LogReader, Note, open_log
from asyncluster._wire.uplink import MASTER_TIMEOUT
from asyncluster.cli import options
from asyncluster.cli.jobs import condition, find, inquirer_for, printable, title
from asyncluster.errors import NotConnectedError
from asyncluster.status import ActorInfo

_REJOIN_SECONDS = 10.0


@click.command()
@click.argument("job")
@click.option("-f", "--follow", is_flag=True, help="Go on printing until the actor ends.")
@click.option("-n", "--lines", type=click.IntRange(min=0), metavar="N", help="Begin with the last N lines.")
@options.address("The master.", options.LOCAL_MASTER)
@options.token_file
def logs(job: str, follow: bool, lines: int | None, address: str, token_file: Path | None) -> None:
    """Print an actor's output, from all its lives. JOB is its name, its job id, or the start of that."""
    inquirer = inquirer_for(address, token_file)

    with contextlib.suppress(KeyboardInterrupt):
        asyncluster.run(show_log(inquirer, job, follow, lines))


async def show_log(inquirer: Inquirer, job: str, follow: bool, lines: int | None = None) -> ActorInfo:
    """Return what was last known of the actor."""
    actor, _ = await find(inquirer, job)
    printer = _Printer()
    with open_log(inquirer, await inquirer.history(actor.job_id), is_copy=not follow) as log:
        if lines is not None:
            await log.go_to_last_lines(lines)
        await printer.print_news(log)
        while follow and not log.is_over:
            await log.pause()
            await _print_patiently(printer, log, actor)
    actor = log.history.actor or actor
    if actor.cause or not actor.log_path:
        printer.say(f"{title(actor)} {condition(actor)}")
    if log.trouble and not (follow or printer.has_output):
        raise click.exceptions.Exit(1)
    return actor


async def _print_patiently(printer: "_Printer", log: LogReader, actor: ActorInfo) -> None:
    """A master that is lost is waited for, and a new one is given time to hear of the actor."""
    deadline = time.monotonic() + MASTER_TIMEOUT
    while True:
        try:
            await printer.print_news(log)
        except NotConnectedError:
            if time.monotonic() > deadline or not actor.detached:
                raise
        else:
            if log.history.actor:
                return
            if time.monotonic() > (deadline := min(deadline, time.monotonic() + _REJOIN_SECONDS)):
                raise click.ClickException(f"the master no longer knows {title(actor)}")
        await log.pause()


class _Printer:
    """Standard output gets the actor's bytes and nothing else. Notes go to standard error."""

    def __init__(self) -> None:
        self.has_output = False
        self._is_within_line = False

    def say(self, text: str) -> None:
        click.echo("\n" * self._is_within_line + text, err=True)
        self._is_within_line = False

    async def print_news(self, log: LogReader) -> None:
        async for part in log.news():
            if isinstance(part, Note):
                self.say("\n".join(map(printable, str(part).split("\n"))))
            else:
                sys.stdout.buffer.write(part)
                sys.stdout.buffer.flush()
                self.has_output, self._is_within_line = True, not part.endswith(b"\n")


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
