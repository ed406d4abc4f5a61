"""The commands for deleted workspaces that are retained: undelete, purge and legal-hold."""

from typing import TYPE_CHECKING

import click

from vwgate.cli.flags import change_flags, confirm, connected, output_flag, reason_flag
from vwgate.errors import UserError, printable

if TYPE_CHECKING:
    from vwgate.kubeconfig import Connection
    from vwgate.ops.bin_client import Answer


@click.command()
@click.argument("workspace")
@reason_flag
@change_flags
@connected
async def undelete(
    connection: "Connection", workspace: str, reason: str, yes: bool, dry_run: bool, output: str | None
) -> None:
    """Bring back a deleted workspace that is still retained, with its content and its children.

    WORKSPACE is a path such as root:org:team, or a cluster name. It needs verb "undelete" on that Workspace, in its
    parent.
    """
    from vwgate.cli.output import warn

    question = "Undelete {}? Its users get their access back."
    planned, answer = await _change(connection, "POST", workspace, "undelete", question, yes, dry_run, reason=reason)
    _report(connection, answer, "undeleted", dry_run, output)
    if answer.record.name != planned.record.name:
        warn(f'Another workspace has taken the name "{planned.record.name}", so this one is now {answer.path}.')


@click.command()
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
    _, answer = await _change(connection, "POST", workspace, "purge", question, yes, dry_run, reason=reason)
    _report(connection, answer, "purged", dry_run, output)


@click.group("legal-hold")
def legal_hold() -> None:
    """Keep workspaces from being destroyed, for as long as it takes.

    These commands need verb "legal-hold" on workspaces.tenancy.kcp.io, in root.
    """


@legal_hold.command("set")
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
    _, answer = await _change(
        connection, "POST", workspace, "legalholds", question, yes, dry_run, reason=reason, freeze=freeze
    )
    _report(
        connection,
        answer,
        "put under a legal hold, and frozen" if freeze else "put under a legal hold",
        dry_run,
        output,
    )


@legal_hold.command("clear")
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
    _, answer = await _change(
        connection, "DELETE", workspace, "legalholds", question, yes, dry_run, reason=reason or ""
    )
    left = len(answer.record.legal_holds)
    done = f"cleared of that legal hold, and has {left} more" if left else "cleared of its legal holds"
    _report(connection, answer, done, dry_run, output)


@legal_hold.command("list")
@output_flag()
@connected
async def list_holds(connection: "Connection", output: str | None) -> None:
    """List all legal holds."""
    from proxy.api.durations import timestamp
    from vwgate.cli.output import show_data, show_table, warn
    from vwgate.ops.bin_client import legal_holds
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


async def _change(
    connection: "Connection",
    method: str,
    workspace: str,
    action: str,
    question: str,
    yes: bool,
    dry_run: bool,
    **options: str | bool,
) -> tuple["Answer", "Answer"]:
    """The answers to a dry run and to the request itself. Nobody is asked about a change that would be refused."""
    from vwgate.ops.bin_client import send
    from vwgate.ops.session import check_workspace, open_session

    name = check_workspace(workspace)
    async with open_session(connection) as session:
        planned = await send(session, method, name, action, dryRun=True, **options)
        if dry_run:
            return planned, planned
        confirm(question.format(f"{planned.path} ({planned.record.cluster})"), yes=yes)
        return planned, await send(session, method, name, action, **options)


def _report(connection: "Connection", answer: "Answer", done: str, dry_run: bool, output: str | None) -> None:
    from vwgate.cli.output import dry_run_note, show_data, warn
    from vwgate.ops.command_lines import vwgate_line

    document = {"path": answer.path, "cluster": answer.record.cluster, "complete": answer.complete, "dryRun": dry_run}
    if not show_data(document | {"record": answer.record}, output):
        line = f"{answer.path} {done}" if answer.complete else f"{answer.path} will be {done}"
        click.echo(printable(line + dry_run_note(dry_run)))
    if not answer.complete:
        why = vwgate_line(connection, "why", answer.record.cluster)
        warn(f"The change is stored, and still under way. Follow it with: {why}")


COMMANDS = (undelete, purge, legal_hold)
