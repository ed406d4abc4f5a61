"""`vwgate backup`."""

from collections import Counter
from typing import TYPE_CHECKING, Any

import click

from vwgate.cli.archive_flags import connect, destination_flags, parse_destination, readable_size, with_extra
from vwgate.cli.flags import connected, examples, output_flag, pairs
from vwgate.errors import UserError

if TYPE_CHECKING:
    from vwgate.archive.backup import BackupItem
    from vwgate.kubeconfig import Connection


@click.command(
    epilog=examples(
        "backup root:org --recursive --to ./archives --plaintext",
        'backup --all --to s3://archives/kcp --recipient "$AGE_KEY"',
    )
)
@click.argument("workspace", required=False)
@destination_flags
@click.option("--recursive", is_flag=True, help="Also archive every workspace below it.")
@click.option("--all", "everything", is_flag=True, help="Archive every workspace that has changed, as system:masters.")
@click.option(
    "--type",
    "types",
    multiple=True,
    metavar="PATH:NAME",
    help="With --all, only workspaces of this WorkspaceType, and all below them. Repeatable.",
)
@click.option(
    "--shard-kubeconfig",
    multiple=True,
    metavar="NAME=FILE",
    callback=pairs,
    help="With --all, a shard's own URL, CA or credential, as for serve. Repeatable.",
)
@output_flag()
@with_extra
@connected
async def backup(
    connection: "Connection",
    workspace: str | None,
    to: str,
    recipient: tuple[str, ...],
    plaintext: bool,
    recursive: bool,
    everything: bool,
    types: tuple[str, ...],
    shard_kubeconfig: dict[str, str],
    output: str | None,
) -> None:
    """Archive a WORKSPACE as it is at one moment, or all of them.

    One workspace that fails does not stop the others.
    """
    from vwgate.archive.backup import BackupResult
    from vwgate.archive.progress import terminal_progress
    from vwgate.archive.runs.backup_all import Runner
    from vwgate.archive.runs.shard_listing import open_shards
    from vwgate.archive.subtree import back_up
    from vwgate.ops.workspace_names import confirmed_path, find_workspace

    if everything == (workspace is not None):
        raise click.UsageError("give either a WORKSPACE or --all")
    if (types or shard_kubeconfig) and not everything:
        raise click.UsageError("--type and --shard-kubeconfig go with --all, and not with a WORKSPACE")
    destination, counts = parse_destination(to, recipient, plaintext), Counter[BackupResult]()
    answer: dict[str, Any] = {"items": [], "catalogue": "", "errors": []}
    await destination.folder.check_writable()
    with terminal_progress() as progress:

        def report(item: "BackupItem") -> None:
            counts[item.result] += 1
            if output:
                answer["items"].append(item.document())
            for line in () if output else _lines(item):
                progress.say(line)

        if workspace is None:
            async with open_shards(connection, shard_kubeconfig) as listing:
                chosen = [name.removeprefix(":") for name in types]
                run, answer["catalogue"] = await Runner(listing, destination, progress, report).run(chosen)
            answer["errors"] = run.errors
        else:
            async with connect(connection) as (session, backend):
                workspace = await confirmed_path(session, await find_workspace(session, workspace, only_reads=True))
                async for item in back_up(backend, workspace, destination, progress, recursive=recursive):
                    report(item)
    if output:
        from vwgate.cli.output import show_data

        show_data(answer, output)
    elif everything:
        tally = ", ".join(f"{counts[result]:,} {result.lower()}" for result in BackupResult if counts[result])
        click.echo(f"Run finished, {tally or 'no workspace'}: {answer['catalogue']}")
    if (failed := counts[BackupResult.FAILED]) or answer["errors"]:
        among = f"below {workspace} " if workspace else ""
        causes = [f"{failed:,} of the workspaces {among}could not be archived"] * bool(failed) + answer["errors"]
        raise UserError("; ".join(causes))


def _lines(item: "BackupItem") -> list[str]:
    from vwgate.archive.backup import BackupResult

    if item.stored:
        manifest = item.stored.manifest
        size, deleted = readable_size(manifest.size), " (deleted)" * bool(manifest.deleted_at)
        return [f"Archived {item.path}{deleted}, {manifest.objects:,} objects in {size}:", f"  {item.stored.url}"]
    if item.result is BackupResult.DELETED:
        return [f"Skipped {item.path}: it is deleted"]
    return [f"Not archived: {item.path}: {item.error}"] if item.result is BackupResult.FAILED else []
