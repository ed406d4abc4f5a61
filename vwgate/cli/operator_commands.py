"""The commands for operators: status, why, release, doctor and unhold."""

import sys
from typing import TYPE_CHECKING

import click

from vwgate.cli.flags import (
    NO_ANSWER,
    Duration,
    change_flags,
    confirm,
    connected,
    dry_run_flag,
    exit_code_flag,
    options,
    output_flag,
    reason_flag,
    yes_flag,
)
from vwgate.errors import UserError

if TYPE_CHECKING:
    from proxy.client.standing import Row
    from routing.lifecycle import Audience
    from vwgate.kubeconfig import Connection

_POLL_SECONDS = 1.0

_audience_flags = options(
    click.option("--terminator", metavar="CLUSTER:TYPE", help="A terminator, such as root:archive."),
    click.option("--initializer", metavar="CLUSTER:TYPE", help="An initializer, in place of a terminator."),
)


def _audience(terminator: str | None, initializer: str | None) -> "Audience | None":
    from routing.lifecycle import INITIALIZING, TERMINATING
    from vwgate.endpoint import parse_audience

    if terminator is not None and initializer is not None:
        raise UserError("pass --terminator or --initializer, not both")
    if terminator is not None:
        return parse_audience(TERMINATING, terminator)
    return None if initializer is None else parse_audience(INITIALIZING, initializer)


@click.command()
@_audience_flags
@click.option("--older-than", default="0s", type=Duration(), help="Only those that have waited this long, such as 10m.")
@click.option("-w", "--watch", is_flag=True, help="Print again whenever something changes.")
@exit_code_flag("any workspace is listed")
@output_flag("wide")
@connected
async def status(
    connection: "Connection",
    terminator: str | None,
    initializer: str | None,
    older_than: float,
    watch: bool,
    exit_code: bool,
    output: str | None,
) -> None:
    """List the workspaces that are deleted or initializing, oldest first.

    It shows all of them to a user with verb "inspect" on workspaces in root, and to system:masters.
    With --terminator or --initializer, that controller's own credential is enough.
    """
    import asyncio
    import time

    from msgspec.structs import replace

    from routing.apierrors import StatusError
    from vwgate.cli.output import warn
    from vwgate.endpoint import by_cluster_name
    from vwgate.ops.session import open_session
    from vwgate.ops.status import survey

    if watch and exit_code:
        raise UserError("--watch does not end by itself; pass it or --exit-code, not both")
    audience, last = _audience(terminator, initializer), None
    async with open_session(connection, audience) as session:
        audience = await by_cluster_name(session.backend, audience) if audience else None
        while True:
            started = time.monotonic()
            try:
                found = await survey(session, audience)
            except StatusError as error:
                if last is None:
                    raise
                warn(f"trying again: {error}")
            else:
                rows = [row for row in found.items if row.age_seconds >= older_than]
                rows.sort(key=lambda row: (row.since, row.path))
                if last != (last := ([replace(row, age_seconds=0) for row in rows], found.unseen)):
                    _show_rows(rows, found.unseen, output, separate=watch)
                if exit_code:
                    sys.exit(1 if rows else NO_ANSWER if found.unseen else 0)
                if not watch:
                    sys.exit(int(found.failed))
            await asyncio.sleep(max(_POLL_SECONDS, 4 * (time.monotonic() - started)))  # a slow list is a costly one


def _show_rows(rows: list["Row"], unseen: list[str], output: str | None, *, separate: bool) -> None:
    from vwgate.cli.output import show_data, show_table, warn
    from vwgate.ops.status_table import cells, header

    if separate and output != "json":
        click.echo("---" if output == "yaml" else "")
    if show_data({"items": rows, "unseen": unseen}, output):
        return
    if rows:
        wide = output == "wide"
        show_table(header(wide=wide), (cells(row, wide=wide) for row in rows))
    else:
        warn("No workspace is waiting, among those that could be seen." if unseen else "No workspace is waiting.")
    for what in unseen:
        warn(f"Not seen: {what}")


@click.command()
@click.argument("workspace")
@exit_code_flag("the workspace waits to be deleted or to start")
@output_flag("wide")
@connected
async def why(connection: "Connection", workspace: str, exit_code: bool, output: str | None) -> None:
    """Show all that blocks a workspace, and the command that clears each blocker.

    WORKSPACE is a path such as root:org:team, or a cluster name.
    """
    from vwgate.cli.output import show_data, show_tree
    from vwgate.ops.blockers import waits
    from vwgate.ops.session import check_workspace, open_session
    from vwgate.ops.why import explain

    name = check_workspace(workspace)
    async with open_session(connection) as session:
        tree = await explain(session, name)
    if not show_data(tree, output):
        show_tree(tree)
    if exit_code:
        sys.exit({True: 1, False: 0, None: NO_ANSWER}[waits(tree)])


@click.command()
@click.argument("workspace")
@_audience_flags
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
    from routing.apierrors import StatusError
    from vwgate.cli.output import dry_run_note, show_data
    from vwgate.endpoint import cluster_of
    from vwgate.ops.session import check_workspace, open_session
    from vwgate.ops.why import cluster_without_workspace

    name, audience = check_workspace(workspace), _audience(terminator, initializer)
    if audience is None:
        raise UserError("say what to release with --terminator or --initializer; vwgate why lists them")
    async with open_session(connection, audience) as session:
        endpoint, caveat = await session.endpoint(audience), session.location.caveat
        try:
            document = await endpoint.get(name)
        except StatusError as error:
            raise UserError(". ".join(filter(None, (error.message, caveat)))) from None
        if document is None and (orphan := await cluster_without_workspace(session, name)):
            document = await endpoint.get(orphan)
        if document is None and caveat:
            raise UserError(f'workspace "{name}" was not found waiting for {audience}. {caveat}')
        if document is None:
            hint = session.lines.vwgate("why", name)
            raise UserError(
                f'workspace "{name}" does not wait for {audience} now; to see what it waits for, run: {hint}'
            )
        cluster = cluster_of(document)
        confirm(
            f"Release {name} ({cluster}) from {audience}? Its controller's work will not be done.", yes=yes or dry_run
        )
        await endpoint.release(cluster, dry_run=dry_run, reason=reason)
    if not show_data({"cluster": cluster, "released": endpoint.audience.name, "dryRun": dry_run}, output):
        click.echo(f"{name} released from {audience}" + dry_run_note(dry_run))


@click.command()
@_audience_flags
@output_flag("wide")
@connected
async def doctor(connection: "Connection", terminator: str | None, initializer: str | None, output: str | None) -> None:
    """Check the connection, kcp, the holds, the grants and the types, with a remedy for each failure."""
    from vwgate.cli.output import show, show_data, styled
    from vwgate.ops.doctor import examine

    findings = await examine(connection, _audience(terminator, initializer))
    if not show_data({"items": findings}, output):
        for finding in findings:
            show(styled(f"{finding.result:7}", finding.result), styled(f"{finding.check:16}{finding.detail}"))
            if finding.remedy:
                show(" " * 23, styled(f"Remedy: {finding.remedy}"))
    sys.exit(int(any(finding.fails for finding in findings)))


@click.command()
@yes_flag
@dry_run_flag
@connected
async def unhold(connection: "Connection", yes: bool, dry_run: bool) -> None:
    """Remove all that the gateway has added to workspaces, and thaw them, before an uninstall.

    It needs system:masters. First stop the gateways, or restart them with --no-holds, or they put the finalizers back.
    It leaves alone whatever a legal hold covers, and then exits with 1.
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


COMMANDS = (status, why, release, doctor, unhold)
