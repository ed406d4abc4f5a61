"""What `archives check` finds: the workspaces that the runs have not kept up with."""

from collections.abc import Collection
from datetime import datetime
from typing import NamedTuple

import msgspec

from proxy.api.durations import timestamp
from vwgate.archive.store.catalog import complete_keys
from vwgate.archive.store.folder import Folder
from vwgate.archive.store.run_catalog import RunEntry, runs_in


class StaleWorkspace(msgspec.Struct, rename="camel"):
    path: str
    cluster: str
    checked_at: datetime | None
    problem: str


class Freshness(NamedTuple):
    checked: int
    stale: list[StaleWorkspace]
    problems: list[str]  # of the runs as a whole


def problem_of(entry: RunEntry, stored: Collection[str], since: datetime) -> str:
    cause = f": {entry.error}" if entry.error else ""
    if not (entry.archive and entry.checked_at):
        return f"it has never been archived{cause}"
    if entry.archive not in stored:
        return f"its archive {entry.archive} is missing"
    return f"its last good run is too old{cause}" if entry.checked_at < since else ""


async def check_freshness(folder: Folder, since: datetime) -> Freshness:
    """The last run of each set of types counts, back to one that covers every workspace."""
    entries: dict[str, RunEntry | None] = {}
    scopes, problems = set[frozenset[str]](), list[str]()
    async for run in runs_in(folder):
        if not scopes and run.started_at < since:
            problems.append(f"the last run began at {timestamp(run.started_at)}")
        if frozenset(run.types) not in scopes:
            scopes.add(frozenset(run.types))
            problems += (f"a run may have missed workspaces: {error}" for error in run.errors)
            entries = dict.fromkeys(run.gone) | {entry.cluster: entry for entry in run.workspaces} | entries
        if not run.types:
            break
    if not scopes:
        problems.append(f"{folder.url} has no run; make one with vwgate backup --all")
    stored, present = await complete_keys(folder), sorted(filter(None, entries.values()), key=lambda one: one.path)
    found = (StaleWorkspace(one.path, one.cluster, one.checked_at, problem_of(one, stored, since)) for one in present)
    return Freshness(len(present), [one for one in found if one.problem], problems)
