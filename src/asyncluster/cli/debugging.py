"""``asyncluster debug``, ``profile`` and ``kill``."""

import asyncio
import contextlib
import sys
from collections.abc import Callable
from pathlib import Path

import click

import asyncluster
from asyncluster._caller.debugging import Conversation
from asyncluster._runtime import io_thread
from asyncluster._runtime.tasks import patiently
from asyncluster._wire import debugging as d
from asyncluster._wire import messages as m
from asyncluster._wire.inquiries import ANSWER_SECONDS, Inquirer
from asyncluster._wire.peer import Peer, ask_master_once
from asyncluster.cli import options, profiles
from asyncluster.cli.jobs import SHOWN_ID_LENGTH, condition, find, inquirer_for, printable, title
from asyncluster.cli.user_input import Input
from asyncluster.errors import NotConnectedError
from asyncluster.status import ActorInfo

_POLL_SECONDS = 0.1
_KILL_SECONDS = 30.0
_RUNNING = "starting", "alive"


@click.command()
@click.argument("job")
@options.address("The master.", options.LOCAL_MASTER)
@options.token_file
def debug(job: str, address: str, token_file: Path | None) -> None:
    """Run pdb in an actor that waits at a breakpoint. JOB is its name, its job id, or the start of that.

    If it has not stopped yet, this waits until it does. Ctrl-D or Ctrl-C lets it go on.
    """
    inquirer, user = inquirer_for(address, token_file), Input()
    held: list[Conversation] = []  # the breakpoints that were set in each last until it is hung up

    async def show(text: str) -> None:
        click.echo(text, nl=False)

    with contextlib.suppress(EOFError, KeyboardInterrupt):
        while True:
            conversation, job = io_thread.block(
                _attach(inquirer, job, lambda: bool(held) and user.has_ended())
            )
            while (prompt := io_thread.block(conversation.next_prompt(show))) is not None:
                conversation.reply(user.read(prompt))
            held[:] = [*(each for each in held if not each.peer.goodbye), conversation]
            if not conversation.ending:
                sys.exit(1)
            if not conversation.ending.has_breakpoints:
                return
    click.echo()


async def _attach(inquirer: Inquirer, job: str, is_over: Callable[[], bool]) -> tuple[Conversation, str]:
    """Also returns the job's id."""
    has_said = False
    while not is_over():
        actor, jobs = await find(inquirer, job)
        if actor.state == "dead":
            raise click.ClickException(f"{title(actor)} {condition(actor)}")
        if actor.state in _RUNNING and actor.pid:
            conversation = Conversation(await inquirer.dial_worker_of(actor, jobs))
            if await conversation.attach(actor.job_id):
                click.echo(f"Debugging {title(actor)} on {printable(str(actor.worker))}")
                return conversation, actor.job_id
            conversation.peer.close()
        if not has_said:
            click.echo(
                f"Waiting for {title(actor)} to stop at a breakpoint() that no other debugger has.", err=True
            )
        job, has_said = actor.job_id, True
        await asyncio.sleep(2 * _POLL_SECONDS)
    raise EOFError


@click.command()
@click.argument("job")
@click.option(
    "--seconds",
    type=click.IntRange(1, d.MAX_PROFILE_SECONDS),
    default=10,
    show_default=True,
    help="For how long.",
)
@click.option(
    "-o",
    "--output",
    type=click.Path(dir_okay=False, writable=True, path_type=Path),
    help="Also write a flame graph (.svg), or a file for speedscope.app (.json).",
)
@options.address("The master.", options.LOCAL_MASTER)
@options.token_file
def profile(job: str, seconds: int, output: Path | None, address: str, token_file: Path | None) -> None:
    """Show where a running actor spends its time. JOB is its name, its job id, or the start of that."""
    if output and output.suffix.lower() not in profiles.WRITERS:
        raise click.BadParameter(f"{output} must end in .svg or .json", param_hint="--output")
    if output and not output.parent.is_dir():
        raise click.BadParameter(f"there is no folder {output.parent}", param_hint="--output")
    inquirer = inquirer_for(address, token_file)

    async def sample() -> tuple[ActorInfo, d.Profile]:
        actor, jobs = await find(inquirer, job)
        if actor.state not in _RUNNING:
            raise click.ClickException(f"{title(actor)} cannot be profiled: it {condition(actor)}")
        click.echo(f"Sampling {title(actor)} for {seconds} s.", err=True)
        with contextlib.closing(Peer(await inquirer.dial_worker_of(actor, jobs))) as worker:
            answer = worker.ask(d.ProfileQuery(actor.job_id, seconds), d.Profile)
            try:
                return actor, await patiently(2 * seconds + 2 * ANSWER_SECONDS, answer)
            except TimeoutError:
                raise NotConnectedError(f"the worker {actor.worker} does not answer") from None

    actor, found = asyncluster.run(sample())
    if found.failure:
        raise click.ClickException(f"{title(actor)} cannot be profiled: {found.failure}")
    if found.is_from_inside:
        click.echo("py-spy could not read it, so it has sampled itself, which is less exact.", err=True)
    threads = profiles.parse(found.stacks)
    click.echo("\n".join(map(printable, profiles.top_functions(threads))))
    if output:
        output.write_text(profiles.WRITERS[output.suffix.lower()](threads, title(actor)), "utf-8")


@click.command()
@click.argument("job")
@options.address("The master.", options.LOCAL_MASTER)
@options.token_file
def kill(job: str, address: str, token_file: Path | None) -> None:
    """End one actor, or its gang, at once and for good. JOB is its name, or 8 characters of its job id."""
    inquirer = inquirer_for(address, token_file)

    async def end() -> str:
        actor, _ = await find(inquirer, job, shortest_id=SHOWN_ID_LENGTH)
        if actor.state == "dead":
            return f"{title(actor)} has ended already: it {condition(actor)}"
        await ask_master_once(inquirer.master, inquirer.credentials, m.Kill(actor.job_id), m.ActorReport)
        while (await find(inquirer, actor.job_id))[0].state != "dead":
            await asyncio.sleep(_POLL_SECONDS)
        return f"Killed {title(actor)}{' and its gang' if actor.gang_id else ''}."

    try:
        click.echo(asyncluster.run(patiently(_KILL_SECONDS, end())))
    except TimeoutError:
        raise NotConnectedError(
            f"{job!r} has not ended yet; check its worker in `asyncluster status`"
        ) from None
