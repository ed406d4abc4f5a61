"""`vwgate undelete`."""

from functools import partial
from typing import TYPE_CHECKING

import click

from routing.operations import Operation
from vwgate.cli.bin_requests import change, describe, report
from vwgate.cli.flags import Duration, change_flags, confirm, connected, examples, reason_flag
from vwgate.errors import UserError, printable

if TYPE_CHECKING:
    from vwgate.kubeconfig import Connection
    from vwgate.ops.bin_requests import Answer
    from vwgate.ops.undelete import Undeletion


@click.command(epilog=examples("undelete root:org:team", "undelete --since 2h --under root:org --dry-run"))
@click.argument("workspaces", nargs=-1, metavar="[WORKSPACE]...")
@click.option("--since", type=Duration(), help="In place of names: all that were deleted within this time, such as 2h.")
@click.option("--under", metavar="PATH", help="With --since: only this workspace and those below it.")
@reason_flag
@change_flags
@connected
async def undelete(
    connection: "Connection",
    workspaces: tuple[str, ...],
    since: float | None,
    under: str | None,
    reason: str,
    yes: bool,
    dry_run: bool,
    output: str | None,
) -> None:
    """Bring back deleted workspaces that are still retained, with their content and their children.

    WORKSPACE is a path such as root:org:team, a child of the current workspace, or a cluster name. Each needs verb
    "undelete" on its Workspace, in its parent. One that fails does not stop the others. For one that is gone, a user
    who may read the history gets the command that restores its archive.
    """
    from vwgate.cli.output import show_data, warn
    from vwgate.ops.gone import explain_gone
    from vwgate.ops.session import open_session
    from vwgate.ops.undelete import carry_out, check, deleted_since, named

    if bool(workspaces) == (since is not None) or (workspaces and under is not None):
        raise click.UsageError("give either WORKSPACE, or --since with or without --under")
    if len(workspaces) == 1:
        question = "Undelete {}? Its users get their access back."
        planned, answer = await change(connection, Operation.UNDELETE, workspaces[0], question, yes, dry_run, reason)
        report(connection, answer, "undeleted", dry_run, output)
        _warn_if_renamed(planned.record.name, answer)
        return

    done = partial(_report_one, connection, dry_run, output)
    async with open_session(connection) as session:
        await session.require_gateway()
        if since is None:
            found = await named(session, workspaces)
        else:
            found = await deleted_since(session, since, under, warn)
        await check(session, found, reason)
        possible = [one for one in found if not one.error]
        if dry_run:
            for one in possible:
                done(one)
        elif possible:
            for one in () if yes else found:
                warn(f"  {one.path}" + (" (refused)" if one.error else ""))
            confirm(f"Undelete {len(possible)} workspaces? Their users get their access back.", yes=yes)
            await carry_out(session, possible, reason, done)
        notes = {one.name: await explain_gone(session, one.name) for one in found if one.not_found}
    show_data({"items": [_document(one, dry_run) for one in found]}, output)
    if failed := [one for one in found if one.error]:
        for one in failed:
            warn(f"Not undeleted: {one.path}: {one.error}")
            for note in notes.get(one.name, ()):
                warn(f"  {note}")
        raise UserError(f"{len(failed)} of the {len(found)} workspaces could not be undeleted")


def _report_one(connection: "Connection", dry_run: bool, output: str | None, one: "Undeletion") -> None:
    answer = one.answer or one.planned
    if answer and not output:
        report(connection, answer, "undeleted", dry_run, None)
    elif not output:
        click.echo(printable(f"{one.path} undeleted after the workspace above it (dry run)"))
    if one.answer and ":" in one.path:
        _warn_if_renamed(one.path.rpartition(":")[2], one.answer)


def _document(one: "Undeletion", dry_run: bool) -> dict[str, object]:
    answer = one.answer or one.planned
    if answer and not one.error:
        return describe(answer, dry_run)
    return {"path": one.path, "dryRun": dry_run} | ({"error": one.error} if one.error else {})


def _warn_if_renamed(name: str, answer: "Answer") -> None:
    from vwgate.cli.output import warn

    if answer.record.name != name:
        warn(f'Another workspace has taken the name "{name}", so this one is now {answer.path}.')
