"""`vwgate restore --all`."""

from contextlib import closing
from typing import TYPE_CHECKING, Any

from vwgate.cli.archive_flags import connect
from vwgate.errors import UserError

if TYPE_CHECKING:
    from datetime import datetime

    from vwgate.archive.restoring.restore_run import RestoreRun
    from vwgate.kubeconfig import Connection


async def restore_all(
    connection: "Connection",
    url: str,
    at: "datetime | None",
    identity: tuple[str, ...],
    *,
    existing: bool,
    timeout: float,
    dry_run: bool,
    quiet: bool,
) -> tuple["RestoreRun", dict[str, Any]]:
    """Returns the run, and what the output has besides its counts."""
    from proxy.api.durations import timestamp
    from routing.apierrors import StatusError
    from vwgate.archive.encryption import read_identities
    from vwgate.archive.progress import terminal_progress
    from vwgate.archive.restoring.restore_run import RestoreRun
    from vwgate.archive.runs.rebuild import Rebuild
    from vwgate.archive.spool import Spool
    from vwgate.archive.store.folder import Folder

    identities, folder = read_identities(identity), Folder(url)
    rebuild = await Rebuild.of(folder, at)
    deleted = rebuild.deleted.values()
    with closing(Spool()) as spool, terminal_progress() as progress:
        await rebuild.verify(folder, identities, spool, progress)
        async with connect(connection) as (session, backend):
            run = RestoreRun(backend=backend, progress=progress, timeout=timeout, dry_run=dry_run, quiet=quiet)
            try:
                await rebuild.restore(run, session, existing=existing)
            except StatusError as error:
                raise UserError(f"the restore stopped ({error}); run the same command again to go on") from None
        for text in rebuild.warnings:
            run.warn(text)
        lines = [
            f"Using the run of {timestamp(rebuild.catalogue.started_at)}.",
            *(f"deleted, and left out: {one.path}" + ", under a legal hold" * one.legal_hold for one in deleted),
            *(f"legal hold {'to set' if dry_run else 'set'} again: {path}" for path in rebuild.held),
            *(f"not restored: {text}" for text in rebuild.failures),
        ]
        for line in () if quiet else lines:
            progress.say(line)
    return run, {
        "path": "root",
        "catalogue": folder.url_of(rebuild.catalogue.key),
        "startedAt": timestamp(rebuild.catalogue.started_at),
        "deleted": [entry.path for entry in deleted],
        "legalHolds": rebuild.held,
        "errors": rebuild.failures,
    }
