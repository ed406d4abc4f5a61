"""The commands for controller authors: run and kubeconfig."""

from pathlib import PurePath
from typing import TYPE_CHECKING

import click

from vwgate.cli.flags import Duration, connected, output_flag
from vwgate.errors import UserError

if TYPE_CHECKING:
    from vwgate.kubeconfig import Connection

_initializer_flag = click.option("--initializer", is_flag=True, help="The name is an initializer's.")


@click.command()
@click.argument("terminator")
@click.argument("command", nargs=-1, required=True, metavar="-- COMMAND...")
@_initializer_flag
@click.option(
    "--concurrency", default=8, show_default=True, type=click.IntRange(min=1), metavar="N", help="Runs at once."
)
@click.option("--timeout", default="10m", show_default=True, type=Duration(), help="When one run is ended.")
@click.option("--once", is_flag=True, help="Try those that wait now, then exit: with 0 if all were released.")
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
    if timeout <= 0:
        raise UserError("--timeout must be more than 0s")
    controller = Controller(connection, concurrency=concurrency, timeout=timeout)

    @(controller.initializer if initializer else controller.terminator)(terminator)
    async def handle(workspace: Workspace, _api: object) -> None:
        await run_command(command, connection, workspace)

    controller.run(once=once)


@click.command()
@click.argument("terminator")
@_initializer_flag
@click.option(
    "--cluster", metavar="WORKSPACE", help="Lead into this workspace, by name or path, in place of the list of all."
)
@click.option("--rbac", metavar="USER", help="Print instead the least RBAC that this user needs as the controller.")
@click.option(
    "--token-file",
    metavar="PATH",
    help="Name this file, where the controller runs, in place of the current credential.",
)
@output_flag()
@connected
async def kubeconfig(
    connection: "Connection",
    terminator: str,
    initializer: bool,
    cluster: str | None,
    rbac: str | None,
    token_file: str | None,
    output: str | None,
) -> None:
    """Print a kubeconfig for TERMINATOR's endpoint, with the current credential in it.

    A token file or an exec plugin is named in it, so that its token stays current.
    """
    from routing.lifecycle import INITIALIZING, TERMINATING
    from vwgate.cli.output import show_data, warn
    from vwgate.endpoint import names_endpoint, parse_audience
    from vwgate.ops.controller_kubeconfig import expiry_warning, for_controller
    from vwgate.ops.session import check_workspace, open_session
    from vwgate.rbac import controller_rbac

    audience = parse_audience(INITIALIZING if initializer else TERMINATING, terminator)
    if rbac is not None:
        if not rbac.strip():
            raise UserError("--rbac needs the controller's user name")
        warn(f'Apply this in workspace "{audience.type_cluster}".')
        show_data({"apiVersion": "v1", "kind": "List", "items": controller_rbac(audience, rbac)}, output or "yaml")
        return
    if token_file is not None and not PurePath(token_file).is_absolute():
        raise UserError("--token-file needs an absolute path, since the kubeconfig may be saved anywhere")
    inside = check_workspace(cluster) if cluster not in (None, "*") else "*"
    async with open_session(connection, audience) as session:
        location = session.location
        if location.obstacle and not names_endpoint(connection.load().server):
            raise UserError(location.caveat)
        audience = (await session.endpoint(audience)).audience
    context = for_controller(connection.load(), f"{location.url}{audience.prefix}/clusters/{inside}", token_file)
    show_data(context.document(audience.name), output or "yaml")
    for warning in filter(None, (location.caveat, expiry_warning(context))):
        warn(warning)


COMMANDS = (run, kubeconfig)
