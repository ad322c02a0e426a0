"""Finding the actor that a command's JOB means, and naming it."""

from pathlib import Path

import click

from asyncluster._runtime import namespaces
from asyncluster._wire import observing as o
from asyncluster._wire import tokens
from asyncluster._wire.addresses import parse_address
from asyncluster._wire.inquiries import Inquirer
from asyncluster.cli import options
from asyncluster.status import ActorInfo

_MAX_LISTED = 5


def inquirer_for(address: str, token_file: Path | None) -> Inquirer:
    return Inquirer(parse_address(address), tokens.find_credentials(options.read_token(token_file)))


async def find(inquirer: Inquirer, job: str) -> tuple[ActorInfo, o.Jobs]:
    """A name is looked for in this terminal's namespace first."""
    for name in dict.fromkeys([namespaces.full(namespaces.from_environment(), job), job]):
        if (jobs := await inquirer.jobs(job=name)).actors:
            break
    named = [actor for actor in jobs.actors if actor.name == name]
    # A name is free again once its actor has ended; one that was refused the name never ran.
    found = (
        [max(reversed(named), key=lambda a: (a.state != "dead", bool(a.log_path)))] if named else jobs.actors
    )
    if not found:
        raise click.ClickException(
            f"no actor is named {job!r} or has a job id that starts so; `asyncluster status` lists them"
        )
    if len(found) > 1:
        listed = ", ".join(map(title, found[:_MAX_LISTED]))
        raise click.ClickException(f"{job!r} fits {len(found)} actors; give more of the id: {listed}")
    return found[0], jobs


def title(actor: ActorInfo) -> str:
    return f"{printable(actor.name or actor.class_name)} {actor.job_id[:8]}"


def condition(actor: ActorInfo) -> str:
    return printable(actor.cause.partition("\nIts last output:")[0]) if actor.cause else f"is {actor.state}"


def printable(text: str) -> str:
    """Names come from users, and must not steer the terminal."""
    return "".join(char if char.isprintable() else ascii(char)[1:-1] for char in text)
