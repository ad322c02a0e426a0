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

SHOWN_ID_LENGTH = 8

_MAX_LISTED = 5


def inquirer_for(address: str, token_file: Path | None) -> Inquirer:
    return Inquirer(parse_address(address), tokens.find_credentials(options.read_token(token_file)))


async def find(inquirer: Inquirer, job: str, *, shortest_id: int = 1) -> tuple[ActorInfo, o.Jobs]:
    """``job`` is a name as this terminal's namespace sees it, or else the start of an id."""
    namespace = namespaces.from_environment()
    names = [namespaces.full(namespace, job)] if namespace else [job, job.removeprefix("/")]
    for name in dict.fromkeys(names):
        jobs = await inquirer.jobs(job=name)
        if named := [actor for actor in jobs.actors if actor.name == name]:
            # A name is free again once its actor has ended; one that was refused the name never ran.
            return max(reversed(named), key=lambda a: (a.state != "dead", bool(a.log_path))), jobs
        # A gang's member, or the process of a function, goes by a name that is not its own.
        if found := [actor for actor in jobs.actors if not actor.job_id.startswith(name.lower())]:
            return _only(found, job), jobs
    if name != job:
        jobs = await inquirer.jobs(job=job)
    found = [actor for actor in jobs.actors if actor.job_id.startswith(job.lower())]
    unknown = f"no actor is named {job!r}" + (f" in the namespace {namespace!r}" if namespace else "")
    if not found:
        others = ", and a name from there needs a / before it" if namespace else ""
        raise click.ClickException(
            f"{unknown} or has a job id that starts so; `asyncluster status` lists them{others}"
        )
    if len(job) < shortest_id:
        raise click.ClickException(
            f"{unknown}; to go by a job id, give at least {shortest_id} characters of it"
        )
    return _only(found, job), jobs


def _only(found: list[ActorInfo], job: str) -> ActorInfo:
    if len(found) > 1:
        listed = ", ".join(map(title, found[:_MAX_LISTED]))
        raise click.ClickException(f"{job!r} fits {len(found)} actors; give more of the id: {listed}")
    return found[0]


def title(actor: ActorInfo) -> str:
    return f"{printable(actor.name or actor.class_name)} {actor.job_id[:SHOWN_ID_LENGTH]}"


def condition(actor: ActorInfo) -> str:
    return printable(actor.cause.partition("\nIts last output:")[0]) if actor.cause else f"is {actor.state}"


def printable(text: str) -> str:
    """Names come from users, and must not steer the terminal."""
    return "".join(char if char.isprintable() else ascii(char)[1:-1] for char in text)
