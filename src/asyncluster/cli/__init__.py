"""The ``asyncluster`` command."""

from typing import Any

import click

import asyncluster
from asyncluster.cli import admin, demo, servers
from asyncluster.errors import ClusterError


class _Commands(click.Group):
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


for _command in (servers.master, servers.worker, admin.status, admin.stop, admin.token, demo.demo):
    main.add_command(_command)
