"""`vwgate pause` and `vwgate resume`."""

from typing import TYPE_CHECKING

import click

from routing.operations import Operation
from vwgate.cli.flags import change_flags, confirm, connected, examples, reason_flag
from vwgate.errors import UserError

if TYPE_CHECKING:
    from vwgate.kubeconfig import Connection


@click.command(epilog=examples("pause --reason 'a script deleted too much'"))
@click.option("--reason", required=True, help="Why, for whoever will wonder why nothing is deleted.")
@change_flags
@connected
async def pause(connection: "Connection", reason: str, yes: bool, dry_run: bool, output: str | None) -> None:
    """Stop all destruction of protected workspaces, on every replica.

    Deleted workspaces are still frozen, and undelete and legal holds work. It needs verb "pause" on workspaces in root.
    """
    from vwgate.cli.output import dry_run_note, show_data
    from vwgate.ops.pause import switch
    from vwgate.ops.session import open_session

    if not reason.strip():
        raise UserError("a pause needs a reason; pass --reason with an incident's number, for example")
    async with open_session(connection) as session:
        state = await switch(session, Operation.PAUSE, reason, dry_run=True)
        if not dry_run:
            confirm("Pause all deletions? No retention ends and no hold is lifted until vwgate resume.", yes=yes)
            state = await switch(session, Operation.PAUSE, reason, dry_run=False)
    if not show_data(state, output):
        click.echo("deletions paused" + dry_run_note(dry_run))


@click.command(epilog=examples("resume --dry-run", "resume --reason 'all are undeleted'"))
@reason_flag
@change_flags
@connected
async def resume(connection: "Connection", reason: str, yes: bool, dry_run: bool, output: str | None) -> None:
    """End the pause, so that the deletions that are due go on.

    It needs verb "pause" on workspaces in root, and verb "inspect" there to count those deletions.
    """
    from vwgate.cli.output import dry_run_note, show_data, warn
    from vwgate.ops.pause import count_waiting, current_pause, switch
    from vwgate.ops.session import open_session

    async with open_session(connection) as session:
        state = await switch(session, Operation.RESUME, reason, dry_run=True)
        was_paused, count = (await current_pause(session)).paused, await count_waiting(session)
        effect = {None: "every deletion that is due goes on", 1: "1 deletion goes on"}.get(
            count, f"{count} deletions go on"
        )
        if not dry_run:
            confirm(f"Resume deletions? Then {effect}, which cannot be undone.", yes=yes)
            state = await switch(session, Operation.RESUME, reason, dry_run=False)
    if not show_data(state, output):
        click.echo(
            (f"deletions resumed: {effect}" if was_paused else "deletions were not paused") + dry_run_note(dry_run)
        )
    if state.paused:
        warn(f"Even so, {state}; {state.remedy}.")
