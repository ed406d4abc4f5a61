"""`vwgate release`."""

from typing import TYPE_CHECKING

import click

from vwgate.cli.flags import audience_flags, audience_of, change_flags, confirm, connected, examples, reason_flag
from vwgate.errors import UserError

if TYPE_CHECKING:
    from vwgate.kubeconfig import Connection


@click.command(epilog=examples("release root:org:team --terminator root:billing --reason 'billed by hand'"))
@click.argument("workspace")
@audience_flags
@reason_flag
@change_flags
@connected
async def release(
    connection: "Connection",
    workspace: str,
    terminator: str | None,
    initializer: str | None,
    reason: str,
    yes: bool,
    dry_run: bool,
    output: str | None,
) -> None:
    """Remove one terminator from a workspace, without its controller's clean-up."""
    from vwgate.cli.output import dry_run_note, show_data
    from vwgate.ops.release import waiting_cluster
    from vwgate.ops.session import open_session

    audience = audience_of(terminator, initializer)
    if audience is None:
        raise UserError("say what to release with --terminator or --initializer; vwgate why lists them")
    async with open_session(connection, audience) as session:
        endpoint = await session.endpoint(audience)
        name, cluster = await waiting_cluster(session, endpoint, workspace)
        confirm(
            f"Release {name} ({cluster}) from {audience}? Its controller's work will not be done.", yes=yes or dry_run
        )
        await endpoint.release(cluster, dry_run=dry_run, reason=reason)
    if not show_data({"cluster": cluster, "released": endpoint.audience.name, "dryRun": dry_run}, output):
        click.echo(f"{name} released from {audience}" + dry_run_note(dry_run))
