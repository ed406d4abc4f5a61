"""`vwgate archives`."""

from contextlib import closing
from datetime import timedelta
from functools import partial
from typing import TYPE_CHECKING

import click

from vwgate.cli.archive_flags import identity_flag, readable_size, with_extra
from vwgate.cli.flags import Duration, change_flags, confirm, connected, examples, output_flag
from vwgate.cli.group import Commands
from vwgate.errors import UserError

if TYPE_CHECKING:
    from vwgate.archive.store.sweeper import Sweeper
    from vwgate.kubeconfig import Connection

_count = partial(click.option, default=0, type=click.IntRange(min=0), metavar="N")


@click.group(cls=Commands, epilog=examples("archives list s3://archives"))
def archives() -> None:
    """List, read, check and delete the archives in a store."""


@archives.command("list", epilog=examples("archives list s3://archives --workspace root:org:team"))
@click.argument("url")
@click.option("--workspace", metavar="PATH", help="List only this workspace's. A cluster's name will do too.")
@output_flag()
@with_extra
async def list_command(url: str, workspace: str | None, output: str | None) -> None:
    """List the complete archives in the store at URL, oldest first."""
    from proxy.api.durations import timestamp
    from vwgate.archive.store.catalog import list_archives
    from vwgate.archive.store.folder import Folder
    from vwgate.archive.store.search import described, find_archives
    from vwgate.cli.output import show_data, show_table, warn

    if workspace is None:
        found, problems = await list_archives(Folder(url))
    else:
        found, unconfirmed, problems = await find_archives(Folder(url), workspace)
        if unconfirmed:
            doubt = f"only a path that their tenant could edit puts these at {workspace}: {described(unconfirmed)}"
            warn(f"left out, since {doubt}" if found else f"Warning: {doubt}")
        found = found or unconfirmed
    for problem in problems:
        warn(f"left out: {problem}")
    if show_data({"items": [stored.document() for stored in found]}, output):
        return
    if not found:
        warn(f"No archive {f'of {workspace} ' if workspace else ''}is in {url}.")
        return
    show_table(
        ("PATH", "CLUSTER", "TAKEN", "OF", "OBJECTS", "SIZE", "URL"),
        (
            (
                m.path,
                m.cluster,
                timestamp(m.started_at),
                "deleted" if m.deleted_at else "living",
                m.objects,
                readable_size(m.size),
                url,
            )
            for m, url in ((stored.manifest, stored.url) for stored in found)
        ),
    )


@archives.command(epilog=examples('archives show "$URL" --identity key.txt'))
@click.argument("url")
@identity_flag
@output_flag()
@with_extra
async def show(url: str, identity: tuple[str, ...], output: str | None) -> None:
    """Show the manifest of the archive at URL and, if it can be opened, its resources and children."""
    from collections import Counter

    from vwgate.archive.encryption import read_identities
    from vwgate.archive.spool import Spool
    from vwgate.archive.store.catalog import locate
    from vwgate.archive.verification import verify
    from vwgate.cli.output import show_data, warn

    stored = await locate(url)
    document = stored.document()
    if identity or not stored.manifest.encrypted:
        with closing(Spool()) as spool:
            opened = await verify(stored, read_identities(identity), spool)
        counts = Counter(str(entry.resource) for entry in opened.entries)
        document |= {"children": opened.children, "resources": dict(sorted(counts.items()))}
    else:
        warn("It is encrypted. Pass --identity to see its resources and children.")
    show_data(document, output or "yaml")


@archives.command("verify", epilog=examples('archives verify "$URL" --identity key.txt'))
@click.argument("url")
@identity_flag
@with_extra
async def verify_command(url: str, identity: tuple[str, ...]) -> None:
    """Check the archive at URL as a restore does. Without its key, only its size and digest can be checked."""
    from vwgate.archive.encryption import read_identities
    from vwgate.archive.spool import Spool, TemporaryStream
    from vwgate.archive.store.catalog import download, locate, naming
    from vwgate.archive.verification import verify

    stored = await locate(url)
    if identity or not stored.manifest.encrypted:
        with closing(Spool()) as spool:
            opened = await verify(stored, read_identities(identity), spool)
        click.echo(f"The archive is whole: each of its {len(opened.entries):,} objects has the digest in its index.")
    else:
        with naming(stored.url), closing(TemporaryStream()) as temporary:
            await download(stored, temporary)
        click.echo("The archive has the size and digest in its manifest. Pass --identity to check each object too.")


@archives.command(epilog=examples('archives get "$URL" configmap/settings -n shop | kubectl create -f -'))
@click.argument("url")
@click.argument("name", metavar="KIND/NAME")
@click.option("-n", "--namespace", help="Its namespace, if several have an object of that name.")
@identity_flag
@with_extra
async def get(url: str, name: str, namespace: str | None, identity: tuple[str, ...]) -> None:
    """Print one object of the archive at URL, as JSON that `kubectl create -f -` takes."""
    from vwgate.archive.encryption import read_identities
    from vwgate.archive.restoring.one_object import find_object, for_kubectl
    from vwgate.archive.spool import Spool
    from vwgate.archive.store.catalog import locate
    from vwgate.archive.verification import verify
    from vwgate.cli.output import warn

    with closing(Spool()) as spool:
        opened = await verify(await locate(url), read_identities(identity), spool)
        entry = find_object(opened, name, namespace)
        click.echo(for_kubectl(opened, entry))
    if entry.owners:
        warn("Its owners are left out, since they may be gone. `vwgate restore --only` links it to those that live.")


@archives.command(epilog=examples("archives check s3://archives --max-age 26h"))
@click.argument("url")
@click.option("--max-age", required=True, type=Duration(), help="How old a workspace's last good run may be.")
@output_flag()
@with_extra
async def check(url: str, max_age: float, output: str | None) -> None:
    """Exit with 1 if a workspace's last good run of `backup --all` is too old, or its archive is missing."""
    from proxy.api.durations import now, timestamp
    from vwgate.archive.store.folder import Folder
    from vwgate.archive.store.freshness import check_freshness
    from vwgate.cli.output import show_data, show_table

    checked, stale, problems = await check_freshness(Folder(url), now() - timedelta(seconds=max_age))
    if not show_data({"checked": checked, "items": stale, "problems": problems}, output):
        if stale:
            rows = ((s.path, s.cluster, s.checked_at and timestamp(s.checked_at), s.problem) for s in stale)
            show_table(("PATH", "CLUSTER", "LAST GOOD RUN", "PROBLEM"), rows)
        elif not problems:
            click.echo(f"Each of {checked:,} workspaces has a recent run, and its archive is there.")
    if stale:
        problems.append(f"{len(stale):,} of {checked:,} workspaces have no recent archive")
    if problems:
        raise UserError("; ".join(problems))


@archives.command(epilog=examples("archives prune s3://archives --keep-daily 7 --keep-monthly 12 --keep-deleted 365d"))
@click.argument("url")
@_count("--keep-last", help="Keep each workspace's last N archives, and the last N runs.")
@_count("--keep-daily", help="Keep the last one of each of the last N days that have one.")
@_count("--keep-weekly", help="The same for weeks.")
@_count("--keep-monthly", help="The same for months.")
@click.option(
    "--keep-deleted", type=Duration(), help="Keep a deleted workspace's archives this long, and not for ever."
)
@change_flags
@with_extra
@connected
async def prune(
    connection: "Connection",
    url: str,
    keep_last: int,
    keep_daily: int,
    keep_weekly: int,
    keep_monthly: int,
    keep_deleted: float | None,
    yes: bool,
    dry_run: bool,
    output: str | None,
) -> None:
    """Delete the archives and runs that no rule keeps, and what killed writers have left.

    It keeps each workspace's last archive, all that a legal hold covers, and all that a kept parent or run needs.
    It needs verbs "legal-hold" and "inspect" on workspaces.tenancy.kcp.io, in root.
    """
    from vwgate.archive.store.folder import Folder
    from vwgate.archive.store.keeping import KeepRules
    from vwgate.cli.output import warn
    from vwgate.ops.archives import StoreSweep
    from vwgate.ops.session import open_session

    deleted = None if keep_deleted is None else timedelta(seconds=keep_deleted)
    rules, folder = KeepRules(keep_last, keep_daily, keep_weekly, keep_monthly, deleted), Folder(url)
    if rules == KeepRules():
        raise UserError("no rule says what to keep; pass one such as --keep-last 3 or --keep-daily 7")
    async with open_session(connection) as session:
        _report(await StoreSweep(session, folder, dry_run, partial(confirm, yes=yes), warn).prune(rules), output)


@archives.command(epilog=examples("archives erase s3://archives --workspace root:org:team"))
@click.argument("url")
@click.option("--workspace", required=True, metavar="PATH", help="The workspace's whole path, or its cluster's name.")
@change_flags
@with_extra
@connected
async def erase(
    connection: "Connection", url: str, workspace: str, yes: bool, dry_run: bool, output: str | None
) -> None:
    """Delete every archive of a workspace and of all below it, unless a legal hold covers it.

    It needs verb "legal-hold" on workspaces.tenancy.kcp.io, in root.
    """
    from vwgate.archive.store.folder import Folder
    from vwgate.cli.output import warn
    from vwgate.ops.archives import StoreSweep
    from vwgate.ops.session import open_session
    from vwgate.ops.workspace_names import check_workspace

    workspace, folder = check_workspace(workspace), Folder(url)
    async with open_session(connection) as session:
        _report(await StoreSweep(session, folder, dry_run, partial(confirm, yes=yes), warn).erase(workspace), output)


def _report(sweeper: "Sweeper", output: str | None) -> None:
    from vwgate.cli.output import show_data
    from vwgate.errors import printable

    deleted, left = (sorted(some, key=lambda one: (one.path, one.url)) for some in (sweeper.deleted, sweeper.left))
    done = "Would delete" if sweeper.dry_run else "Deleted"
    if not show_data({"dryRun": sweeper.dry_run, "deleted": deleted, "left": left}, output):
        for one in (*deleted, *left):
            line = f"{'Left' if one.reason else done} {one.url}" + (f" of {one.path}" if one.path else "")
            click.echo(printable(f"{line}: {one.reason}" if one.reason else line))
        click.echo(f"{done} {len(deleted):,} in all.")
    if left:
        raise UserError(f"{len(left):,} could not be deleted; each is listed with the reason")
