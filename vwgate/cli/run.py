"""`vwgate run`."""

from typing import TYPE_CHECKING

import click

from vwgate.cli.flags import connected, controller_flags, examples, initializer_flag
from vwgate.errors import UserError

if TYPE_CHECKING:
    from vwgate.kubeconfig import Connection


@click.command(epilog=examples("run root:billing -- ./send-invoice.sh"))
@click.argument("terminator")
@click.argument("command", nargs=-1, required=True, metavar="-- COMMAND...")
@initializer_flag
@controller_flags(8, "10m", "run")
@connected
def run(
    connection: "Connection",
    terminator: str,
    command: tuple[str, ...],
    initializer: bool,
    concurrency: int,
    timeout: float,
    once: bool,
) -> None:
    """Run a command for each workspace that waits for TERMINATOR. Exit 0 releases it.

    The command gets KUBECONFIG, scoped to the workspace, and VWGATE_CLUSTER and VWGATE_PATH. If it fails, it is run
    again later, so it must be safe to repeat.
    """
    import shutil

    from vwgate.kit.controller import Controller
    from vwgate.kit.subprocess_handler import run_command
    from vwgate.kit.workspace import Workspace

    if not shutil.which(command[0]):
        raise UserError(f"{command[0]} is not a program that can be run; check its path and its mode")
    controller = Controller(connection, concurrency=concurrency, timeout=timeout)

    @(controller.initializer if initializer else controller.terminator)(terminator)
    async def handle(workspace: Workspace, _api: object) -> None:
        await run_command(command, connection, workspace)

    controller.run(once=once)
