"""The commands for archives: archive, backup, archives and restore."""

from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager, closing
from functools import cache, partial, wraps
from typing import TYPE_CHECKING, Any

import click

from vwgate.cli.flags import FILE, Duration, connected, options, output_flag
from vwgate.errors import UserError

if TYPE_CHECKING:
    from proxy.client.backend import Backend
    from vwgate.archive.backup import Destination
    from vwgate.kubeconfig import Connection

_destination_flags = options(
    click.option("--to", required=True, metavar="URL", help="The store: a folder, or an s3://, gs:// or az:// URL."),
    click.option("--recipient", multiple=True, metavar="KEY", help="An age public key to encrypt to. Repeatable."),
    click.option("--plaintext", is_flag=True, help="Do not encrypt. Whoever can read the store can read the Secrets."),
)
_identity_flag = click.option(
    "--identity", multiple=True, type=FILE, help="A file with age private keys, as age-keygen writes it. Repeatable."
)


def _with_extra(command: Callable[..., Any]) -> Callable[..., Any]:
    """Checks that the extra `archive` is installed, and runs the command if it is async."""

    @wraps(command)
    def run(**flags: Any) -> None:
        import asyncio

        try:
            import vwgate.archive.verification  # noqa: F401  it imports every library of the extra
        except ImportError as error:
            raise UserError(
                f'archives need the extra "archive" ({error}); in a clone of vwgate, run: pip install ".[archive]"'
            ) from None
        if (outcome := command(**flags)) is not None:
            asyncio.run(outcome)

    return run


def _destination(to: str, recipient: tuple[str, ...], plaintext: bool) -> "Destination":
    from vwgate.archive.backup import Destination
    from vwgate.archive.encryption import parse_recipients
    from vwgate.archive.folder import Folder

    if bool(recipient) == plaintext:
        raise UserError(
            "an archive has the workspace's Secrets; pass either --recipient with an age key, or --plaintext"
        )
    return Destination(Folder(to), parse_recipients(recipient))


@asynccontextmanager
async def _connect(connection: "Connection") -> AsyncIterator["Backend"]:
    """The kubeconfig's own server, unless it takes the gateway to reach all shards. A relay slows bulk work."""
    from proxy.client.backend import Backend
    from vwgate.endpoint import split_server
    from vwgate.kubeconfig import KubeconfigCredentialSource
    from vwgate.ops.session import open_session

    async with open_session(connection) as session:
        url = split_server(connection.load().server).base
        if url == session.url or len(session.shards or ()) > 1:
            yield session.backend
        else:
            with closing(Backend(url, KubeconfigCredentialSource(connection, url))) as backend:
                yield backend


def _size(count: int) -> str:
    unit, scale = next(((u, s) for u, s in (("GB", 1e9), ("MB", 1e6)) if count >= s), ("kB", 1e3))
    return f"{count / scale:.1f} {unit}"


@click.command()
@click.argument("terminator")
@_destination_flags
@click.option(
    "--concurrency", default=2, show_default=True, type=click.IntRange(min=1), metavar="N", help="Archives at once."
)
@click.option("--timeout", default="30m", show_default=True, type=Duration(), help="When one attempt is given up.")
@click.option("--once", is_flag=True, help="Try those that wait now, then exit: with 0 if all were released.")
@_with_extra
@connected
def archive(
    connection: "Connection",
    terminator: str,
    to: str,
    recipient: tuple[str, ...],
    plaintext: bool,
    concurrency: int,
    timeout: float,
    once: bool,
) -> None:
    """Archive each deleted workspace that waits for TERMINATOR, and then release it.

    The terminator's WorkspaceType must hold content, and have rules to get and list every resource.
    """
    import asyncio

    from vwgate.archive.terminator import archive_deleted
    from vwgate.endpoint import split_server
    from vwgate.kit.controller import Controller
    from vwgate.kit.workspace import Workspace
    from vwgate.kubeconfig import KubeconfigCredentialSource

    destination = _destination(to, recipient, plaintext)
    if timeout <= 0:
        raise UserError("--timeout must be more than 0s")
    controller = Controller(connection, concurrency=concurrency, timeout=timeout)
    credentials_at = cache(partial(KubeconfigCredentialSource, connection))  # the controller finds the gateway's URL

    @controller.terminator(terminator)
    async def handle(workspace: Workspace, _api: object) -> None:
        await archive_deleted(credentials_at(split_server(workspace.server).base), destination, workspace)

    asyncio.run(destination.folder.check_writable())
    controller.run(once=once)


@click.command()
@click.argument("workspace")
@_destination_flags
@click.option("--recursive", is_flag=True, help="Also archive every workspace below it.")
@_with_extra
@connected
async def backup(
    connection: "Connection", workspace: str, to: str, recipient: tuple[str, ...], plaintext: bool, recursive: bool
) -> None:
    """Archive a living WORKSPACE, as it is at one moment."""
    from vwgate.archive.backup import back_up
    from vwgate.archive.progress import terminal_progress
    from vwgate.ops.session import check_workspace

    destination, failures = _destination(to, recipient, plaintext), 0
    workspace = check_workspace(workspace)
    await destination.folder.check_writable()
    async with _connect(connection) as backend:
        with terminal_progress() as progress:
            async for path, made in back_up(backend, workspace, destination, progress, recursive=recursive):
                if isinstance(made, UserError):
                    failures += 1
                    progress.say(f"Not archived: {path}: {made}")
                else:
                    progress.say(f"Archived {path}, {made.manifest.objects:,} objects in {_size(made.manifest.size)}:")
                    progress.say(f"  {made.url}")
    if failures:
        raise UserError(f"{failures} of the workspaces below {workspace} could not be archived, nor any below those")


@click.group()
def archives() -> None:
    """List, show and verify the archives in a store."""


@archives.command("list")
@click.argument("url")
@output_flag()
@_with_extra
async def list_command(url: str, output: str | None) -> None:
    """List the complete archives in the store at URL, oldest first."""
    from proxy.api.durations import timestamp
    from vwgate.archive.catalog import list_archives
    from vwgate.archive.folder import Folder
    from vwgate.cli.output import show_data, show_table, warn

    found, problems = await list_archives(Folder(url))
    for problem in problems:
        warn(f"left out: {problem}")
    if show_data({"items": [stored.document() for stored in found]}, output):
        return
    if not found:
        warn(f"No archive is in {url}.")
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
                _size(m.size),
                url,
            )
            for m, url in ((stored.manifest, stored.url) for stored in found)
        ),
    )


@archives.command()
@click.argument("url")
@_identity_flag
@output_flag()
@_with_extra
async def show(url: str, identity: tuple[str, ...], output: str | None) -> None:
    """Show the manifest of the archive at URL and, if it can be opened, its resources and children."""
    from collections import Counter

    from vwgate.archive.catalog import locate
    from vwgate.archive.encryption import read_identities
    from vwgate.archive.spool import Spool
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


@archives.command("verify")
@click.argument("url")
@_identity_flag
@_with_extra
async def verify_command(url: str, identity: tuple[str, ...]) -> None:
    """Check the archive at URL as a restore does. Without its key, only its size and digest can be checked."""
    from vwgate.archive.catalog import download, locate, naming
    from vwgate.archive.encryption import read_identities
    from vwgate.archive.spool import Spool, TemporaryStream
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


@click.command()
@click.argument("url")
@click.option("--into", required=True, metavar="PATH", help="The workspace to create, such as root:org:team.")
@_identity_flag
@click.option("--type", "type_name", metavar="PATH:NAME", help="Its WorkspaceType, in place of the archived one.")
@click.option("--recursive", is_flag=True, help="Also restore every workspace below it, from the same store.")
@click.option("--existing", is_flag=True, help="If some other workspace is at that path, add what it lacks.")
@click.option(
    "--timeout",
    default="2m",
    show_default=True,
    type=Duration(),
    help="How long a workspace or an API may take to be ready.",
)
@click.option("--dry-run", is_flag=True, help="Verify the archive, list what would be created, and change nothing.")
@_with_extra
@connected
async def restore(
    connection: "Connection",
    url: str,
    into: str,
    identity: tuple[str, ...],
    type_name: str | None,
    recursive: bool,
    existing: bool,
    timeout: float,
    dry_run: bool,
) -> None:
    """Create a workspace, and fill it from the archive at URL.

    Nothing is written until the whole archive is verified, and no object is replaced. After a failure, run it again.
    """
    from routing.apierrors import StatusError
    from vwgate.archive.archive_tree import verify_tree
    from vwgate.archive.catalog import locate
    from vwgate.archive.encryption import read_identities
    from vwgate.archive.object_restorer import RestoreOutcome, RestoreRun
    from vwgate.archive.progress import terminal_progress
    from vwgate.archive.restore import Restorer, parse_placement
    from vwgate.archive.spool import Spool

    placement, identities = parse_placement(into, type_name, existing=existing), read_identities(identity)
    with closing(Spool()) as spool, terminal_progress() as progress:
        tree = await verify_tree(await locate(url), identities, spool, progress, recursive=recursive)
        async with _connect(connection) as backend:
            run = RestoreRun(backend=backend, progress=progress, timeout=timeout, dry_run=dry_run)
            try:
                await Restorer(run, tree, placement).restore()
            except StatusError as error:
                raise UserError(f"the restore stopped ({error}); run the same command again to go on") from None
    counts = ", ".join(f"{run.tally[outcome]:,} {outcome}" for outcome in RestoreOutcome if run.tally[outcome])
    click.echo(f"{'Dry run for' if dry_run else 'Restored'} {into}: {counts}.")
    if run.tally[RestoreOutcome.REFUSED]:
        raise UserError('not everything can be restored; remove the cause of each line "refused", and run this again')


COMMANDS = (archive, backup, archives, restore)
