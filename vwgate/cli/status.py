"""`vwgate status`."""

import sys
from typing import TYPE_CHECKING

import click

from vwgate.cli.flags import (
    NO_ANSWER,
    Duration,
    audience_flags,
    audience_of,
    connected,
    examples,
    exit_code_flag,
    output_flag,
)
from vwgate.errors import UserError

if TYPE_CHECKING:
    from proxy.reports.status_row import Row
    from vwgate.kubeconfig import Connection
    from vwgate.ops.pause import PauseState


_POLL_SECONDS = 1.0


@click.command(epilog=examples("status", "status --terminator root:archive --older-than 1h"))
@audience_flags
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
    Anyone else sees the children of the current workspace that they may undelete.
    With --terminator or --initializer, that controller's own credential is enough.
    """
    import asyncio
    import time

    from msgspec.structs import replace

    from routing.apierrors import StatusError
    from vwgate.cli.output import warn
    from vwgate.endpoint import by_cluster_name
    from vwgate.ops.pause import current_pause
    from vwgate.ops.session import open_session
    from vwgate.ops.status import waiting

    if watch and exit_code:
        raise UserError("--watch does not end by itself; pass it or --exit-code, not both")
    audience, last = audience_of(terminator, initializer), None
    async with open_session(connection, audience) as session:
        audience = await by_cluster_name(session.backend, audience) if audience else None
        while True:
            started = time.monotonic()
            try:
                found = await waiting(session, audience)
            except StatusError as error:
                if last is None:
                    raise
                warn(f"trying again: {error}")
            else:
                rows = [row for row in found.items if row.age_seconds >= older_than]
                rows.sort(key=lambda row: (row.since, row.path))
                pause = await current_pause(session)
                if last != (last := ([replace(row, age_seconds=0) for row in rows], found.unseen, pause)):
                    _show_rows(rows, found.unseen, pause, output, separate=watch)
                if exit_code:
                    sys.exit(1 if rows else NO_ANSWER if found.unseen else 0)
                if not watch:
                    sys.exit(int(found.failed))
            await asyncio.sleep(max(_POLL_SECONDS, 4 * (time.monotonic() - started)))  # a slow list is a costly one


def _show_rows(
    rows: list["Row"], unseen: list[str], pause: "PauseState", output: str | None, *, separate: bool
) -> None:
    from vwgate.cli.output import show_data, show_table, warn
    from vwgate.ops.status_table import cells, header

    if separate and output != "json":
        click.echo("---" if output == "yaml" else "")
    if show_data({"items": rows, "unseen": unseen, "pause": pause}, output):
        return
    if rows:
        wide = output == "wide"
        show_table(header(wide=wide), (cells(row, wide=wide) for row in rows))
    else:
        warn("No workspace is waiting, among those that could be seen." if unseen else "No workspace is waiting.")
    if pause.paused:
        warn(f"Note: {pause}; {pause.remedy}.")
    for what in unseen:
        warn(f"Not seen: {what}")
