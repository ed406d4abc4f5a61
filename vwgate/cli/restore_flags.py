"""What restore and diff share: choosing an archive, and a part of it."""

from typing import TYPE_CHECKING

import click

from vwgate.cli.flags import TimeOrAge, options
from vwgate.errors import UserError

if TYPE_CHECKING:
    from datetime import datetime

    from vwgate.archive.store.catalog import StoredArchive
    from vwgate.kubeconfig import Connection


choice_flags = options(
    click.option("--workspace", metavar="PATH", help="URL is a store: take this path's or cluster's last archive."),
    click.option("--at", type=TimeOrAge(), help="Take the last archive before this RFC 3339 time, or age such as 2h."),
)

part_flags = options(
    click.option("-n", "--namespace", multiple=True, metavar="NAME", help="Only this namespace. Repeatable."),
    click.option("--only", multiple=True, metavar="KIND[/NAME]", help="Only this kind or object. Repeatable."),
    click.option("-l", "--selector", metavar="SELECTOR", help="Only objects with these labels, as for kubectl."),
)


async def chosen_archive(
    connection: "Connection", url: str, workspace: str | None, at: "datetime | None"
) -> "StoredArchive":
    from vwgate.archive.store.catalog import locate
    from vwgate.archive.store.folder import Folder
    from vwgate.archive.store.search import choose_archive
    from vwgate.cli.output import warn
    from vwgate.endpoint import split_server
    from vwgate.ops.workspace_names import stored_name

    if workspace is None:
        if at:
            raise UserError("--at chooses among the archives of a store; pass --workspace too")
        return await locate(url)
    name = stored_name(split_server(connection.load().server).cluster, workspace)
    stored = await choose_archive(Folder(url), name, at, warn)
    warn(f"Using {stored.url}")
    return stored
