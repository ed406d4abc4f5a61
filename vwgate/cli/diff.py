"""`vwgate diff`."""

import sys
from contextlib import closing
from typing import TYPE_CHECKING

import click

from vwgate.cli.archive_flags import connect, identity_flag, with_extra
from vwgate.cli.flags import answers_by_exit_code, connected, examples
from vwgate.cli.restore_flags import choice_flags, chosen_archive, part_flags

if TYPE_CHECKING:
    from datetime import datetime

    from vwgate.kubeconfig import Connection


@click.command(epilog=examples('diff "$URL" --identity key.txt', "diff s3://archives --workspace root:shop -n billing"))
@click.argument("url")
@click.option("--against", metavar="PATH", help="The workspace to compare with. By default, the archived one.")
@choice_flags
@identity_flag
@part_flags
@answers_by_exit_code
@with_extra
@connected
async def diff(
    connection: "Connection",
    url: str,
    against: str | None,
    workspace: str | None,
    at: "datetime | None",
    identity: tuple[str, ...],
    namespace: tuple[str, ...],
    only: tuple[str, ...],
    selector: str | None,
) -> None:
    """Show what has changed since the archive at URL.

    As kubectl diff does, it exits with 0 if nothing has, with 1 if something has, and with 2 if it cannot tell.
    """
    from vwgate.archive.encryption import read_identities
    from vwgate.archive.restoring.diff import differences_from
    from vwgate.archive.restoring.selection import parse_part
    from vwgate.archive.spool import Spool
    from vwgate.archive.verification import verify
    from vwgate.ops.workspace_names import confirmed_path, find_workspace

    part, identities, differs = parse_part(namespace, only, selector), read_identities(identity), False
    with closing(Spool()) as spool:
        archive = await verify(await chosen_archive(connection, url, workspace, at), identities, spool)
        async with connect(connection) as (session, backend):
            old = archive.described
            # Unless it is confirmed, the path is the tenant's word, and could lead to another's workspace.
            named = f":{old.path if old.confirmed else old.cluster}" if against is None else against
            path = await confirmed_path(session, await find_workspace(session, named, only_reads=True))
            for text in await differences_from(backend, archive, path, part):
                click.echo(text)
                differs = True
    sys.exit(int(differs))
