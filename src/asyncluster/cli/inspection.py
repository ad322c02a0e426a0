"""``asyncluster logs`` and ``asyncluster stack``."""

import asyncio
import contextlib
import sys
from pathlib import Path

import click

import asyncluster
from asyncluster._wire.log_reader import LogReader, Note, open_log
from asyncluster.cli import options
from asyncluster.cli.jobs import condition, find, inquirer_for, printable, title

_POLL_SECONDS = 0.1


@click.command()
@click.argument("job")
@click.option("-f", "--follow", is_flag=True, help="Go on printing until the actor ends.")
@click.option("-n", "--lines", type=click.IntRange(min=0), metavar="N", help="Begin with the last N lines.")
@options.address("The master.", options.LOCAL_MASTER)
@options.token_file
def logs(job: str, follow: bool, lines: int | None, address: str, token_file: Path | None) -> None:
    """Print an actor's output, from all its lives. JOB is its name, its job id, or the start of that."""
    inquirer = inquirer_for(address, token_file)

    async def show() -> None:
        actor, _ = await find(inquirer, job)
        printer = _Printer()
        with open_log(inquirer, await inquirer.history(actor.job_id)) as log:
            if lines is not None:
                await log.go_to_last_lines(lines)
            await printer.print_news(log)
            while follow and not log.is_over:
                await asyncio.sleep(_POLL_SECONDS)
                await printer.print_news(log)
        if not log.history.actor:
            raise click.ClickException(f"the master no longer knows {title(actor)}")
        if follow or not log.history.actor.log_path:
            click.echo(f"{title(actor)} {condition(log.history.actor)}", err=True)
        elif log.trouble and not printer.has_output:
            sys.exit(1)

    with contextlib.suppress(KeyboardInterrupt):
        asyncluster.run(show())


class _Printer:
    """Standard output gets the actor's bytes and nothing else. Notes go to standard error."""

    def __init__(self) -> None:
        self.has_output = False
        self._is_within_line = False

    async def print_news(self, log: LogReader) -> None:
        async for part in log.news():
            if isinstance(part, Note):
                text = "\n".join(map(printable, str(part).split("\n")))
                click.echo("\n" * self._is_within_line + text, err=True)
                self._is_within_line = False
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
