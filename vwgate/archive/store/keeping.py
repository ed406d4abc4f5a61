"""What `archives prune` keeps. No I/O."""

from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping, Sequence
from datetime import datetime, timedelta
from itertools import groupby
from typing import NamedTuple, TypeVar

from proxy.api.durations import in_utc
from proxy.api.walk import walk
from vwgate.archive.layout import MANIFEST_SUFFIX
from vwgate.archive.store.catalog import StoredArchive, belong_together, choose_child
from vwgate.archive.store.search import confirmed_parents
from vwgate.archive.store.store_listing import RunHistory, StoreListing

UNFINISHED_FOR = timedelta(days=1)  # until then, the writer of an unfinished archive may be alive

T = TypeVar("T")


class KeepRules(NamedTuple):
    last: int = 0
    daily: int = 0
    weekly: int = 0
    monthly: int = 0
    deleted: timedelta | None = None


def by_rules(dated: Sequence[tuple[datetime, T]], rules: KeepRules) -> Iterator[T]:
    """Of things that are given newest first: the newest, and the newest of each period that has one.

    As in restic, a rule that has periods to spare also keeps the oldest. Periods are in UTC.
    """
    yield from (thing for _, thing in dated[: max(rules.last, 1)])
    for count, form in ((rules.daily, "%F"), (rules.weekly, "%G %V"), (rules.monthly, "%Y %m")):
        if count and dated:
            periods = ((in_utc(moment).strftime(form), thing) for moment, thing in dated)
            newest = [next(group)[1] for _, group in groupby(periods, lambda pair: pair[0])]
            yield from [*newest, dated[-1][1]][:count]


def expired(archives: Sequence[StoredArchive], history: RunHistory, before: datetime) -> dict[str, datetime]:
    """The clusters that a run or the archiver has shown to be gone before that time, and since when."""
    gone = {}
    for cluster, last in {one.manifest.cluster: one.manifest for one in archives}.items():
        by_archiver = last.deleted_at is not None and not last.series
        if cluster not in history.whereabouts:
            if by_archiver:
                gone[cluster] = last.finished_at
        elif (absence := history.whereabouts[cluster]) and (by_archiver or last.started_at < absence.since):
            gone[cluster] = max(absence.since, last.finished_at)
    return {cluster: since for cluster, since in gone.items() if since <= before}


def keep(
    archives: Sequence[StoredArchive],
    history: RunHistory,
    rules: KeepRules,
    gone: Mapping[str, datetime],
    pinned: Collection[str],
) -> set[str]:
    """The keys of the archives and runs that stay: what is pinned or ruled, and all that those need to restore.

    `archives` are oldest first. No rule applies to the clusters in `gone`.
    """
    by_key, by_cluster, children = {one.key: one for one in archives}, defaultdict(list), defaultdict(set)
    parents = confirmed_parents(archives)
    for one in archives:
        by_cluster[one.manifest.cluster].append(one)
        children[parents.get(one.manifest.cluster, one.manifest.parent)].add(one.manifest.cluster)
    runs = {run.key: run for run in history.runs}

    ruled = [*pinned]
    for cluster in by_cluster.keys() - gone.keys():
        ruled += by_rules([(one.manifest.started_at, one.key) for one in reversed(by_cluster[cluster])], rules)
    for types in {run.types for run in history.runs}:
        ruled += by_rules([(run.started_at, run.key) for run in history.runs if run.types == types], rules)
    # A run that is under way will name what it has written so far, and what the last one named.
    finished = {run.series for run in history.runs}
    for key, one in by_key.items():
        is_later = not history.runs or one.manifest.started_at >= history.runs[0].started_at
        if one.manifest.in_run and is_later and one.manifest.series not in finished:
            ruled.append(key)

    def needs(key: str) -> Iterator[str]:
        if key in runs:
            yield from runs[key].archives
        elif key in by_key:
            parent = by_key[key].manifest
            yield by_cluster[parent.cluster][-1].key  # which may be all that shows that it is gone
            # Its list of children is encrypted, so each cluster that names it as the parent may be one.
            for cluster in children[parent.cluster]:
                if cluster in gone and gone[cluster] <= parent.started_at:
                    continue
                child = choose_child(parent, cluster, by_cluster[cluster])
                if child and (not parent.in_run or belong_together(parent, child.manifest)):
                    yield child.key

    return {*walk(ruled, needs)} & (by_key.keys() | runs.keys())


def in_doubt(listing: StoreListing) -> set[str]:
    """The clusters that have a damaged archive, and their children. Nobody can tell what that archive needs."""
    damaged = {key.rpartition("/")[0] for key in listing.damaged}
    return damaged | {one.manifest.cluster for one in listing.archives if one.manifest.parent in damaged}


def unfinished(listing: StoreListing, now: datetime) -> Iterator[tuple[str, str]]:
    """The files that a killed writer or a killed `prune` has left, each with its cluster."""
    for cluster, files in listing.files.items():
        for key, file in files.items():
            other = key.removesuffix(MANIFEST_SUFFIX) if key.endswith(MANIFEST_SUFFIX) else key + MANIFEST_SUFFIX
            if other not in files and file.written < (now - UNFINISHED_FOR).timestamp():
                yield cluster, key
