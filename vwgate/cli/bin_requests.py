"""How undelete, purge and legal-hold ask before a change, and what they print after it."""

from typing import TYPE_CHECKING

import click

from vwgate.cli.flags import confirm
from vwgate.errors import printable

if TYPE_CHECKING:
    from routing.operations import Operation
    from vwgate.kubeconfig import Connection
    from vwgate.ops.bin_requests import Answer


async def change(
    connection: "Connection",
    operation: "Operation",
    workspace: str,
    question: str,
    yes: bool,
    dry_run: bool,
    reason: str,
    **options: bool,
) -> tuple["Answer", "Answer"]:
    """The answers to a dry run and to the request itself. Nobody is asked about a change that would be refused."""
    from routing.apierrors import StatusError
    from vwgate.ops.bin_requests import send
    from vwgate.ops.gone import explain_gone
    from vwgate.ops.session import open_session
    from vwgate.ops.workspace_names import find_workspace

    async with open_session(connection) as session:
        name = await find_workspace(session, workspace)
        try:
            planned = await send(session, operation, name, dryRun=True, reason=reason, **options)
        except StatusError as error:
            for note in await explain_gone(session, name) if error.code == 404 else ():
                error.add_note(note)
            raise
        if dry_run:
            return planned, planned
        confirm(question.format(f"{planned.path} ({planned.record.cluster})"), yes=yes)
        return planned, await send(session, operation, name, reason=reason, **options)


def describe(answer: "Answer", dry_run: bool) -> dict[str, object]:
    names = {"path": answer.path, "cluster": answer.record.cluster}
    return names | {"complete": answer.complete, "dryRun": dry_run, "record": answer.record}


def report(connection: "Connection", answer: "Answer", done: str, dry_run: bool, output: str | None) -> None:
    from vwgate.cli.output import dry_run_note, show_data, warn
    from vwgate.ops.command_lines import vwgate_line

    if not show_data(describe(answer, dry_run), output):
        line = f"{answer.path} {done}" if answer.complete else f"{answer.path} will be {done}"
        click.echo(printable(line + dry_run_note(dry_run)))
    for warning in answer.warnings:
        warn(f"Warning: {warning}")
    if not answer.complete:
        why = vwgate_line(connection, "why", answer.record.cluster)
        warn(f"The change is stored, and still under way. Follow it with: {why}")
