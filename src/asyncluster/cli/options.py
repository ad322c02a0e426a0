"""Options that several commands share."""

import os
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar

import click

from asyncluster._wire import addresses, tokens

F = TypeVar("F", bound=Callable[..., Any])

LOCAL_MASTER = f"127.0.0.1:{addresses.DEFAULT_PORT}"


def address(help: str, fallback: str | None = None) -> Callable[[F], F]:
    def read(ctx: click.Context, param: click.Parameter, given: str | None) -> str | None:
        text = (addresses.address_from_environment() or fallback) if given is None else given
        try:
            return None if text is None else str(addresses.parse_address(text))
        except ValueError as error:
            raise click.BadParameter(str(error)) from None

    default = f"${addresses.ADDRESS_VARIABLE}" + (f", else {fallback}" if fallback else "")
    return click.option("--address", metavar="HOST:PORT", callback=read, help=f"{help}  [default: {default}]")


def token_file(command: F) -> F:
    """Adds ``--token-file``, whose path the command gets for `read_token`, and ``--tls``."""

    def use_tls(ctx: click.Context, param: click.Parameter, folder: Path | None) -> None:
        if folder:  # through the variable, it also holds for the scripts that a command starts
            os.environ[tokens.TLS_VARIABLE] = str(folder.expanduser().absolute())

    command = click.option(
        "--tls",
        type=click.Path(path_type=Path),
        metavar="DIR",
        callback=use_tls,
        expose_value=False,
        help=f"Encrypt, with a folder from `asyncluster certificates`.  [default: ${tokens.TLS_VARIABLE}]",
    )(command)
    text = (
        f"A file that holds the cluster token.  [default: ${tokens.TOKEN_VARIABLE}, else your own token file]"
    )
    return click.option("--token-file", type=click.Path(path_type=Path), help=text)(command)


def read_token(path: Path | None) -> str | None:
    return tokens.read_token(path) if path else None


replica = click.option(
    "--replica",
    metavar="TARGET",
    help="Keep a copy of the store in this folder or s3://bucket/prefix, and fill an empty store from it.",
)


ray = click.option("--ray", is_flag=True, help="Have `import ray` mean asyncluster's Ray layer.")
