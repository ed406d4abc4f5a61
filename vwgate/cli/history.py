"""`vwgate history`."""

from typing import TYPE_CHECKING

import click

from vwgate.cli.flags import TimeOrAge, connected, examples, output_flag

if TYPE_CHECKING:
    from datetime import datetime

    from proxy.api.history import HistoryItem, HistoryPage
    from vwgate.kubeconfig import Connection

_MAX_NAMED = 10


@click.command(epilog=examples("history --since 30d", "history root:org:team -o json"))
@click.argument("workspace", required=False)
@click.option("--since", type=TimeOrAge(), help="Only those with a step since this RFC 3339 time, or age such as 30d.")
@output_flag()
@connected
async def history(
    connection: "Connection", workspace: str | None, since: "datetime | None", output: str | None
) -> None:
    """Show who deleted a workspace, who released it, and where its archive is.

    WORKSPACE is a path such as root:org:team, a child of the current workspace, or a cluster name. A path shows each
    cluster that has had it. Without WORKSPACE, it lists all deletions that have ended, oldest first.

    It needs verb "inspect" on workspaces in root. The gateway records a deletion only if it runs with --history.
    """
    from contextlib import suppress

    from routing.apierrors import StatusError
    from vwgate.cli.output import show_data, show_table, warn
    from vwgate.ops.gone import living
    from vwgate.ops.history_pages import read_history
    from vwgate.ops.history_table import DELETION_HEADER, deletion_cells
    from vwgate.ops.session import open_session
    from vwgate.ops.workspace_names import find_workspace

    async with open_session(connection) as session:
        gateway = await session.require_gateway()
        name = "" if workspace is None else await find_workspace(session, workspace, only_reads=True)
        found, present = await read_history(gateway, name, since), None
        with suppress(StatusError):
            present = await living(session, name) if name and not output else None
    if not show_data({"items": found.items}, output):
        if name:
            _show_steps(found.items)
        elif found.items:
            show_table(DELETION_HEADER, map(deletion_cells, found.items))
        if not found.items:
            warn(f"The history has no deletion{f' of {name}' if name else ''}{' in that time' if since else ''}.")
    if present:
        warn(f"Note: {present.path} exists, as cluster {present.cluster}, and is {present.state}.")
    _warn_of_gaps(found)


def _show_steps(items: list["HistoryItem"]) -> None:
    from vwgate.cli.output import show, show_table, styled
    from vwgate.ops.history_table import STEP_HEADER, step_cells

    for item in items:
        if item is not items[0]:
            show()
        of_type = f", of type {item.type}" if item.type else ""
        show(styled(f"{item.path} ({item.cluster}){of_type}: {item.outcome}", "workspace"))
        show_table(STEP_HEADER, map(step_cells, item.steps))
        if item.truncated:
            show("It had more steps than the history keeps.")


def _warn_of_gaps(found: "HistoryPage") -> None:
    from proxy.api.history import NAMESPACE
    from vwgate.cli.output import warn

    if names := sorted(found.unreadable):
        more = f" and {len(names) - _MAX_NAMED:,} more" if names[_MAX_NAMED:] else ""
        warn(
            f"Warning: left out ConfigMaps that are damaged, or that a later release wrote, in root's namespace "
            f"{NAMESPACE}: {', '.join(names[:_MAX_NAMED])}{more}"
        )
    if not found.recording:
        warn("Warning: the gateway is not recording deletions; run every replica with vwgate serve --history")
    if found.failure:
        warn(f"Warning: the gateway cannot store the history: {found.failure}")
