"""`vwgate why`."""

import sys
from typing import TYPE_CHECKING

import click

from vwgate.cli.flags import NO_ANSWER, connected, examples, exit_code_flag, output_flag

if TYPE_CHECKING:
    from vwgate.kubeconfig import Connection


@click.command(epilog=examples("why root:org:team"))
@click.argument("workspace")
@exit_code_flag("the workspace waits to be deleted or to start")
@output_flag("wide")
@connected
async def why(connection: "Connection", workspace: str, exit_code: bool, output: str | None) -> None:
    """Show all that blocks a workspace, and the command that clears each blocker.

    WORKSPACE is a path such as root:org:team, a child of the current workspace, or a cluster name. For one that is
    gone, a user who may read the history sees when it went, and the command that restores its archive.
    """
    from vwgate.cli.output import show_data, show_tree
    from vwgate.ops.session import open_session
    from vwgate.ops.why import explain
    from vwgate.ops.why_tree import waits
    from vwgate.ops.workspace_names import find_workspace

    async with open_session(connection) as session:
        tree = await explain(session, await find_workspace(session, workspace, only_reads=True))
    if not show_data(tree, output):
        show_tree(tree)
    if exit_code:
        sys.exit({True: 1, False: 0, None: NO_ANSWER}[waits(tree)])
