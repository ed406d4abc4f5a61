"""`vwgate purge`."""

from typing import TYPE_CHECKING

import click

from routing.operations import Operation
from vwgate.cli.bin_requests import change, report
from vwgate.cli.flags import change_flags, connected, examples, reason_flag

if TYPE_CHECKING:
    from vwgate.kubeconfig import Connection


@click.command(epilog=examples("purge root:org:team --reason 'the customer asked'"))
@click.argument("workspace")
@reason_flag
@change_flags
@connected
async def purge(
    connection: "Connection", workspace: str, reason: str, yes: bool, dry_run: bool, output: str | None
) -> None:
    """End a deleted workspace's retention now. Its terminators still run.

    It needs verb "purge" on each WorkspaceType that retains the workspace.
    """
    question = "Purge {}? It can no longer be undeleted, and its content and its children will be destroyed."
    _, answer = await change(connection, Operation.PURGE, workspace, question, yes, dry_run, reason)
    report(connection, answer, "purged", dry_run, output)
