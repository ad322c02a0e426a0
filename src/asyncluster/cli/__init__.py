"""The ``asyncluster`` command."""

import importlib
from typing import Any

import click

import asyncluster
from asyncluster.errors import ClusterError

# The module that defines each command. It is loaded only when needed, so that every command starts quickly.
_MODULES = {
    "certificates": "certificates",
    "debug": "debugging",
    "demo": "demo",
    "kill": "debugging",
    "logs": "inspection",
    "master": "servers",
    "monitor": "servers",
    "profile": "debugging",
    "stack": "inspection",
    "run": "run",
    "status": "admin",
    "stop": "admin",
    "store": "store",
    "submit": "submit",
    "token": "admin",
    "worker": "servers",
    "xparl": "xparl",
}


class _Commands(click.Group):
    def list_commands(self, ctx: click.Context) -> list[str]:
        return sorted(_MODULES)

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        if cmd_name not in _MODULES:
            return None
        command: click.Command = getattr(
            importlib.import_module(f"{__name__}.{_MODULES[cmd_name]}"), cmd_name
        )
        return command

    def invoke(self, ctx: click.Context) -> Any:
        try:
            return super().invoke(ctx)
        except BrokenPipeError:
            raise  # click ends quietly on it
        except (ClusterError, ValueError, OSError) as error:
            raise click.ClickException(str(error)) from None


@click.group(
    cls=_Commands, context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100}
)
@click.version_option(asyncluster.__version__, prog_name="asyncluster")
def main() -> None:
    """Run Python objects on many cores and machines."""
