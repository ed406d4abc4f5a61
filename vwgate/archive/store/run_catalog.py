"""The catalogue of a run of `backup --all`. It is not encrypted, since the next run reads it and has no private key."""

import re
from collections.abc import AsyncIterator, Collection, Sequence
from contextlib import closing
from datetime import datetime
from typing import Annotated

import msgspec
from msgspec.structs import replace

from proxy.api.durations import in_utc
from vwgate.archive import layout
from vwgate.archive.layout import RUNS_FOLDER, BadArchiveError, ClusterName, Moment
from vwgate.archive.spool import TemporaryStream
from vwgate.archive.store.catalog import create_checked
from vwgate.archive.store.folder import Folder, NoSuchFileError
from vwgate.archive.tarball import zstd
from vwgate.errors import UserError

_NAME = re.compile(r"(\d{8}T\d{6}Z)-[A-Za-z0-9-]+\.json\.zst")
_MAX_BYTES = 512 * 2**20
_UNLISTED = "the run could not tell whether it still exists"
_Series = Annotated[str, msgspec.Meta(pattern=r"\A[A-Za-z0-9-]+\Z")]  # it is part of the key that a prune deletes


class RunEntry(msgspec.Struct, frozen=True, kw_only=True, rename="camel", omit_defaults=True, gc=False):
    path: str  # from the tree of Workspaces, as `parent` is
    cluster: ClusterName
    parent: str = ""
    type: str = ""
    archive: str = ""  # its key in the store; an earlier run's if it has not changed, or has failed
    checked_at: Moment | None = None  # the start of the last run that archived it, or found it unchanged
    fingerprint: str = ""  # by which the next run tells whether it has changed
    error: str = ""
    deleted_at: Moment | None = None
    legal_hold: bool = False  # whether it has one of its own; the reasons are in its archive


class Absence(msgspec.Struct, frozen=True, rename="camel", omit_defaults=True):
    since: Moment  # the start of the first run that did not find the workspace
    legal_hold: bool = False  # when it was last seen


class BackupRun(msgspec.Struct, frozen=True, kw_only=True, rename="camel"):
    version: int = layout.FORMAT_VERSION
    series: _Series  # of the archives that it wrote
    started_at: Moment
    finished_at: Moment
    types: list[str] = []  # with none, it covers every workspace
    workspaces: list[RunEntry]
    errors: list[str] = []  # why it may have missed some
    gone: dict[str, Absence] = {}  # by cluster, for as long as the store has archives of it

    @property
    def key(self) -> str:
        return f"{RUNS_FOLDER}/{in_utc(self.started_at):{layout.TIME_IN_NAMES}}-{self.series}.json.zst"


def continued(previous: BackupRun, run: BackupRun, stored: Collection[str]) -> BackupRun:
    """The run, with what it no longer finds. So the last catalogue says since when, after the others are pruned."""
    present = {entry.cluster for entry in run.workspaces}
    missing = [entry for entry in previous.workspaces if entry.cluster not in present]
    gone = {cluster: absence for cluster, absence in previous.gone.items() if cluster not in present}
    if run.errors:
        run = replace(run, workspaces=[*run.workspaces, *(replace(entry, error=_UNLISTED) for entry in missing)])
    else:
        gone |= {entry.cluster: Absence(run.started_at, entry.legal_hold) for entry in missing}
    return replace(run, gone={cluster: absence for cluster, absence in gone.items() if cluster in stored})


async def write_run(folder: Folder, run: BackupRun) -> str:
    """Returns the catalogue's URL."""
    if previous := await last_run(folder, types=run.types):
        run = continued(previous, run, {*await folder.names()})
    raw = msgspec.json.encode(run)
    layout.parse_versioned(raw, BackupRun, "catalogue")  # one that cannot be read would stop every later run
    with closing(TemporaryStream()) as content:
        content.write(zstd.compress(raw))
        await create_checked(folder, run.key, content)
    return folder.url_of(run.key)


async def last_run(folder: Folder, at: datetime | None = None, types: Sequence[str] | None = None) -> BackupRun | None:
    """The last that began by `at`. With `types`, only runs of exactly those count."""
    async for run in runs_in(folder, at):
        if types is None or {*types} == {*run.types}:
            return run
    return None


async def runs_in(folder: Folder, at: datetime | None = None) -> AsyncIterator[BackupRun]:
    """Newest first. Each is read when it is asked for."""
    limit = f"{in_utc(at):{layout.TIME_IN_NAMES}}" if at else None
    by_second: dict[str, list[str]] = {}
    for found in map(_NAME.fullmatch, await folder.names(RUNS_FOLDER)):
        if found and (limit is None or found[1] <= limit):
            by_second.setdefault(found[1], []).append(f"{RUNS_FOLDER}/{found[0]}")
    for second in sorted(by_second, reverse=True):
        runs = filter(None, [await _read(folder, key) for key in by_second[second]])
        for run in sorted(runs, key=lambda run: run.started_at, reverse=True):
            if at is None or run.started_at <= at:
                yield run


async def _read(folder: Folder, key: str) -> BackupRun | None:
    """None if it was pruned a moment ago."""
    try:
        packed = b"".join([part async for part in folder.read(key, await folder.size(key))])
        return layout.parse_versioned(zstd.ZstdDecompressor().decompress(packed, _MAX_BYTES), BackupRun, "catalogue")
    except NoSuchFileError:
        return None
    except (zstd.ZstdError, BadArchiveError) as error:
        why = str(error).partition("; ")[0]
        raise UserError(
            f"cannot read the run {folder.url_of(key)}: {why}; use a newer vwgate, or remove it if it is damaged"
        ) from None
