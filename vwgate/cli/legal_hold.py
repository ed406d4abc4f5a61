"""`vwgate legal-hold`."""

from typing import TYPE_CHECKING

import click

from routing.operations import Operation
from vwgate.cli.bin_requests import change, report
from vwgate.cli.flags import change_flags, connected, examples, output_flag
from vwgate.cli.group import Commands
from vwgate.errors import UserError

if TYPE_CHECKING:
    from vwgate.kubeconfig import Connection


@click.group("legal-hold", cls=Commands, epilog=examples("legal-hold list"))
def legal_hold() -> None:
    """Keep workspaces from being destroyed, for as long as it takes.

    These commands need verb "legal-hold" on workspaces.tenancy.kcp.io, in root.
    """


@legal_hold.command("set", epilog=examples("legal-hold set root:org --reason 'case 7'"))
@click.argument("workspace")
@click.option("--reason", required=True, help="Why, such as a case number. It also names the hold.")
@click.option("--freeze", is_flag=True, help="Also make kcp refuse all requests in it and below it, from now on.")
@change_flags
@connected
async def set_hold(
    connection: "Connection", workspace: str, reason: str, freeze: bool, yes: bool, dry_run: bool, output: str | None
) -> None:
    """Put a workspace and all below it under a legal hold.

    If it or an ancestor is deleted, that deletion stays retained until the last hold is cleared.
    """
    if not reason.strip():
        raise UserError("a legal hold needs a reason; pass --reason with a case number, for example")
    effect = "Its users lose their access at once." if freeze else "No deletion can then destroy it."
    question = f"Put {{}} under a legal hold? {effect}"
    _, answer = await change(
        connection, Operation.SET_LEGAL_HOLD, workspace, question, yes, dry_run, reason, freeze=freeze
    )
    report(connection, answer, "put under a legal hold" + (", and frozen" if freeze else ""), dry_run, output)


@legal_hold.command("clear", epilog=examples("legal-hold clear root:org --reason 'case 7'"))
@click.argument("workspace")
@click.option("--reason", help="Clear only the hold with this reason, in place of all on the workspace.")
@change_flags
@connected
async def clear_hold(
    connection: "Connection", workspace: str, reason: str | None, yes: bool, dry_run: bool, output: str | None
) -> None:
    """Clear a workspace's legal holds. A deletion that waited only for them goes on."""
    if reason is not None and not reason.strip():  # such as an unset shell variable, which must not clear them all
        raise UserError("--reason is empty; give the hold's reason, or leave the flag out to clear all holds")
    which = "this legal hold" if reason else "all legal holds"
    question = f"Clear {which} on {{}}? If it is deleted and past retention, its content may then be destroyed."
    _, answer = await change(connection, Operation.CLEAR_LEGAL_HOLDS, workspace, question, yes, dry_run, reason or "")
    left = len(answer.record.legal_holds)
    done = f"cleared of that legal hold, and has {left} more" if left else "cleared of its legal holds"
    report(connection, answer, done, dry_run, output)


@legal_hold.command("list", epilog=examples("legal-hold list -o json"))
@output_flag()
@connected
async def list_holds(connection: "Connection", output: str | None) -> None:
    """List all legal holds."""
    from proxy.api.durations import timestamp
    from vwgate.cli.output import show_data, show_table, warn
    from vwgate.ops.bin_requests import legal_holds
    from vwgate.ops.session import open_session

    async with open_session(connection) as session:
        holds = sorted(await legal_holds(session), key=lambda hold: (hold.path, hold.at))
    if show_data({"items": holds}, output):
        return
    if holds:
        rows = ((h.path, h.cluster, h.state, str(h.freeze).lower(), h.by, timestamp(h.at), h.reason) for h in holds)
        show_table(("PATH", "CLUSTER", "STATE", "FREEZE", "SET BY", "SET AT", "REASON"), rows)
    else:
        warn("No workspace is under a legal hold.")
