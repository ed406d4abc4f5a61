"""The `vwgate` command. Modules here import only click at the top, so that --help answers at once."""

import sys
from typing import Any

import click

from routing.apierrors import StatusError
from vwgate.cli import (
    archive_commands,
    controller_commands,
    guard_commands,
    operator_commands,
    policy_command,
    retention_commands,
    sandbox_commands,
    serve_command,
)
from vwgate.cli.flags import error_code
from vwgate.errors import UserError


class _Commands(click.Group):
    def invoke(self, ctx: click.Context) -> Any:
        try:
            return super().invoke(ctx)
        except (UserError, StatusError) as error:
            click.echo(UserError(error).line(), err=True)
            sys.exit(error_code(ctx))


@click.group(cls=_Commands, context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 120})
@click.version_option(package_name="vwgate", prog_name="vwgate", message="%(prog)s %(version)s")
def main() -> None:
    """A gateway for kcp that keeps a deleted workspace's data until its controllers have cleaned up."""


@main.command()
@click.argument("shell", type=click.Choice(["bash", "zsh", "fish"]))
def completion(shell: str) -> None:
    """Print the script for shell completion, as in: source <(vwgate completion bash)"""
    from click.shell_completion import shell_complete

    shell_complete(main, {}, "vwgate", "_VWGATE_COMPLETE", f"{shell}_source")


for _module in (
    serve_command,
    sandbox_commands,
    operator_commands,
    retention_commands,
    policy_command,
    controller_commands,
    guard_commands,
    archive_commands,
):
    for _command in _module.COMMANDS:
        main.add_command(_command)
