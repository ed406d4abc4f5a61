"""The `vwgate` command. Modules here import only click at the top, so that --help answers at once."""

import sys
from typing import Any

import click

from routing.errors import StatusError
from vwgate.cli import serving, trying
from vwgate.errors import UserError


class _Commands(click.Group):
    def invoke(self, ctx: click.Context) -> Any:
        try:
            return super().invoke(ctx)
        except (UserError, StatusError) as error:
            line = "".join(c if c.isprintable() else ascii(c)[1:-1] for c in " ".join(str(error).split()))
            click.echo(f"error: {line}", err=True)
            sys.exit(1)


@click.group(cls=_Commands, context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 120})
@click.version_option(package_name="vwgate", prog_name="vwgate", message="%(prog)s %(version)s")
def main() -> None:
    """A gateway for kcp that keeps a deleted workspace's data until its controllers have cleaned up."""


for _module in (serving, trying):
    for _command in _module.COMMANDS:
        main.add_command(_command)
