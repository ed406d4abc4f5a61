"""`vwgate restore`."""

import sys
from contextlib import ExitStack, closing
from typing import TYPE_CHECKING, Any

import click

from vwgate.cli.archive_flags import connect, identity_flag, with_extra
from vwgate.cli.flags import Duration, confirm, connected, examples, output_flag, yes_flag
from vwgate.cli.restore_all import restore_all
from vwgate.cli.restore_flags import choice_flags, chosen_archive, part_flags
from vwgate.errors import UserError

if TYPE_CHECKING:
    from datetime import datetime

    from vwgate.archive.restoring.restore_run import RestoreRun
    from vwgate.kubeconfig import Connection


@click.command(
    epilog=examples(
        'restore "$URL" --into root:org:team --identity key.txt',
        "restore s3://archives --workspace root:shop --at 2h --into root:shop --existing --only secret/db",
        "restore s3://archives --all --identity key.txt",
    )
)
@click.argument("url")
@click.option("--into", metavar="PATH", help="The workspace to create or fill, such as root:org:team.")
@click.option("--all", "everything", is_flag=True, help="URL is a store: bring back its last run, into a new kcp.")
@choice_flags
@identity_flag
@click.option("--type", "type_name", metavar="PATH:NAME", help="Its WorkspaceType, in place of the archived one.")
@click.option("--recursive", is_flag=True, help="Also restore every workspace below it, from the same store.")
@click.option("--existing", is_flag=True, help="If a workspace is at that path, add what it lacks.")
@part_flags
@click.option("--overwrite", is_flag=True, help="Also set objects that differ back to the archive.")
@click.option(
    "--timeout",
    default="2m",
    show_default=True,
    type=Duration(),
    help="How long a workspace or an API may take to be ready.",
)
@yes_flag
@click.option("--dry-run", is_flag=True, help="Verify the archive, list what would be written, and change nothing.")
@output_flag()
@with_extra
@connected
async def restore(
    connection: "Connection",
    url: str,
    into: str | None,
    everything: bool,
    workspace: str | None,
    at: "datetime | None",
    identity: tuple[str, ...],
    type_name: str | None,
    recursive: bool,
    existing: bool,
    namespace: tuple[str, ...],
    only: tuple[str, ...],
    selector: str | None,
    overwrite: bool,
    timeout: float,
    yes: bool,
    dry_run: bool,
    output: str | None,
) -> None:
    """Restore a workspace, or a part of one, from the archive at URL.

    Nothing is written until the whole archive is verified, and nothing is deleted. After a failure, run it again.
    """
    from proxy.api.durations import now
    from routing.apierrors import StatusError
    from vwgate.archive.encryption import read_identities
    from vwgate.archive.progress import terminal_progress
    from vwgate.archive.restoring.archive_tree import verify_tree
    from vwgate.archive.restoring.restore import RestoreTarget, restore_tree
    from vwgate.archive.restoring.restore_run import RestoreRun
    from vwgate.archive.restoring.selection import parse_part
    from vwgate.archive.spool import Spool
    from vwgate.endpoint import split_server
    from vwgate.ops.workspace_names import as_child, confirmed_path

    if everything:
        if into or workspace or type_name or namespace or only or selector is not None or overwrite:
            raise click.UsageError(
                "--all restores a whole run under its old paths; leave out the flags that choose less"
            )
        if existing and not dry_run:
            question = "Fill the workspaces that are at the run's paths, even if they are other tenants' now?"
            confirm(question, yes=yes or not sys.stdin.isatty())
        options = {"existing": existing, "dry_run": dry_run, "quiet": bool(output)}
        run, facts = await restore_all(connection, url, at, identity, timeout=timeout, **options)
        show_result(run, facts, output)
        if facts["errors"]:
            raise UserError('not everything is back; remove the cause of each line "not restored", and run this again')
        return
    if into is None:
        raise click.UsageError("pass --into with the workspace to create or fill, or --all")
    into = (into if ":" in into else as_child(split_server(connection.load().server).cluster, into)).removeprefix(":")
    target = RestoreTarget(into, type_name, existing, overwrite, part=parse_part(namespace, only, selector))
    target.check()
    if recursive and not target.part.is_whole:
        raise UserError("-n, --only and -l choose from one archive; leave out --recursive")
    identities, stored = read_identities(identity), await chosen_archive(connection, url, workspace, at)
    if overwrite and not dry_run:
        confirm(f"Set what differs in {into} back to the archive? `vwgate diff` shows it.", yes=yes)
    with closing(Spool()) as spool, ExitStack() as bar:
        progress = bar.enter_context(terminal_progress())

        def ask(question: str) -> None:
            bar.close()  # it would draw over the question
            confirm(question, yes=yes or not sys.stdin.isatty())
            run.progress = bar.enter_context(terminal_progress())

        before = (at or now()) if workspace else None
        tree = await verify_tree(stored, identities, spool, progress, recursive=recursive, at=before)
        async with connect(connection) as (session, backend):
            await confirmed_path(session, into)
            run = RestoreRun(backend=backend, progress=progress, timeout=timeout, dry_run=dry_run, quiet=bool(output))
            try:
                cluster = await restore_tree(run, tree, target._replace(ask=ask))
            except StatusError as error:
                raise UserError(f"the restore stopped ({error}); run the same command again to go on") from None
    show_result(run, {"path": into, "cluster": cluster, "archive": stored.url}, output)


def show_result(run: "RestoreRun", place: dict[str, Any], output: str | None) -> None:
    """Raises if anything was refused."""
    from vwgate.archive.restoring.restore_run import RestoreOutcome
    from vwgate.cli.output import show_data

    if output:
        counts = {outcome.key: run.tally[outcome] for outcome in RestoreOutcome}
        items = [line.document() for line in run.lines]
        show_data(place | {"dryRun": run.dry_run, "counts": counts, "items": items, "warnings": run.warnings}, output)
    else:
        summary = ", ".join(f"{run.tally[outcome]:,} {outcome}" for outcome in RestoreOutcome if run.tally[outcome])
        click.echo(f"{'Dry run for' if run.dry_run else 'Restored'} {place['path']}: {summary}.")
    if run.tally[RestoreOutcome.REFUSED]:
        raise UserError('not everything can be restored; remove the cause of each line "refused", and run this again')
