"""All that vwgate has written to a store, for the commands that delete from it. Any other file is left out."""

import sys
from collections import defaultdict
from datetime import datetime
from typing import NamedTuple

from vwgate.archive import layout
from vwgate.archive.layout import MANIFEST_SUFFIX
from vwgate.archive.store.catalog import StoredArchive, read_manifests
from vwgate.archive.store.folder import Folder, StoredFile
from vwgate.archive.store.run_catalog import Absence, runs_in
from vwgate.archive.store.search import confirmed_paths, known_paths


class StoreListing(NamedTuple):
    archives: list[StoredArchive]  # oldest first
    paths: dict[str, str]  # the confirmed ones, by cluster
    files: dict[str, dict[str, StoredFile]]  # by cluster, whether they make a whole archive or not
    damaged: dict[str, str]  # by its key, what is wrong with an archive that has both its files
    copies: list[StoredArchive]  # someone has renamed or moved these


class RunSummary(NamedTuple):
    key: str
    series: str
    started_at: datetime
    types: frozenset[str]
    archives: tuple[str, ...]


class RunHistory(NamedTuple):
    runs: list[RunSummary]  # newest first
    whereabouts: dict[str, Absence | None]  # of each cluster, by the last run that knew it; None if that found it


async def list_store(folder: Folder) -> StoreListing:
    listed = await folder.files()
    found, problems = await read_manifests(folder, listed)
    archives, copies = list[StoredArchive](), list[StoredArchive]()
    for one in found:
        (archives if layout.written_for(one.key) == one.manifest.cluster else copies).append(one)
    paths = confirmed_paths(archives, await known_paths(folder))
    clusters = {one.manifest.cluster for one in archives} | paths.keys()
    foreign = {one.key + suffix for one in copies for suffix in ("", MANIFEST_SUFFIX)}
    files: dict[str, dict[str, StoredFile]] = defaultdict(dict)
    for key, file in listed.items():
        if key not in foreign and ((cluster := layout.written_for(key)) in clusters or layout.is_own_folder(cluster)):
            files[cluster][key] = file
    pairs = {key for key in problems if layout.written_for(key) and key in listed and key + MANIFEST_SUFFIX in listed}
    damaged = {key: problems[key] for key in sorted(pairs)}
    return StoreListing(archives, paths, dict(files), damaged, copies)


async def read_history(folder: Folder) -> RunHistory:
    history, scopes = RunHistory([], {}), set()
    async for run in runs_in(folder):
        archives = tuple(sys.intern(entry.archive) for entry in run.workspaces if entry.archive)
        history.runs.append(RunSummary(run.key, run.series, run.started_at, frozenset(run.types), archives))
        if frozenset(run.types) not in scopes:
            scopes.add(frozenset(run.types))
            for cluster, absence in (*((entry.cluster, None) for entry in run.workspaces), *run.gone.items()):
                history.whereabouts.setdefault(cluster, absence)
    return history
