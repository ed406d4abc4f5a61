"""`vwgate kubeconfig`."""

from pathlib import PurePath
from typing import TYPE_CHECKING

import click

from vwgate.cli.flags import connected, examples, initializer_flag, output_flag
from vwgate.errors import UserError

if TYPE_CHECKING:
    from vwgate.kubeconfig import Connection


@click.command(epilog=examples("kubeconfig root:billing", "kubeconfig root:billing --rbac biller"))
@click.argument("terminator")
@initializer_flag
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
    from vwgate.ops.kubeconfig import expiry_warning, for_controller
    from vwgate.ops.session import open_session
    from vwgate.ops.workspace_names import find_workspace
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
    async with open_session(connection, audience) as session:
        location = session.location
        if location.obstacle and not names_endpoint(connection.load().server):
            raise UserError(location.caveat)
        endpoint, inside = await session.endpoint(audience), "*"
        if cluster is not None and cluster != "*":
            inside = await find_workspace(session, cluster, only_reads=True, at=endpoint)
    audience = endpoint.audience
    context = for_controller(connection.load(), f"{location.url}{audience.prefix}/clusters/{inside}", token_file)
    show_data(context.document(audience.name), output or "yaml")
    for warning in filter(None, (location.caveat, expiry_warning(context))):
        warn(warning)
