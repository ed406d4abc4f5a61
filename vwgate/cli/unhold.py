"""`vwgate unhold`."""

import sys
from typing import TYPE_CHECKING

import click

from vwgate.cli.flags import confirm, connected, dry_run_flag, examples, yes_flag

if TYPE_CHECKING:
    from vwgate.kubeconfig import Connection


@click.command(epilog=examples("unhold --context shard-base --dry-run"))
@yes_flag
@dry_run_flag
@connected
async def unhold(connection: "Connection", yes: bool, dry_run: bool) -> None:
    """Remove all that the gateway has added to workspaces, and thaw them, before an uninstall.

    It needs system:masters. First stop the gateways, or restart them with --no-holds, or they put the finalizers back.
    It leaves alone whatever a legal hold covers, and then exits with 1. It refuses while deletions are paused.
    """
    from vwgate.cli.output import warn
    from vwgate.ops.session import open_session
    from vwgate.ops.unhold import carry_out, prepare

    async with open_session(connection) as session:
        job = await prepare(session)
        plan, paths = job.plan, job.paths
        if plan.levels and not dry_run:
            confirm(f"Remove the finalizer from {plan.summary}?", yes=yes)
            plan, paths = await carry_out(session, job)
    click.echo(f"{'Would remove' if dry_run else 'Removed'} the finalizer from {plan.summary}")
    for path, why in sorted((paths[key], why) for key, why in plan.left.items()):
        warn(f"Left alone: {path}: {why}")
    sys.exit(int(bool(plan.left)))
