"""Finding a workspace's archives by its path or its cluster.

A tenant can make its archives name any path and parent, unless their writer confirmed both. A cluster keeps its place
for life, so one confirmed archive speaks for all of that cluster's.
"""

from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from datetime import datetime
from typing import NamedTuple

from proxy.api import kcp
from proxy.api.durations import timestamp
from proxy.api.walk import walk
from proxy.client.tasks import for_each
from routing.apierrors import excerpt
from routing.route import is_cluster
from vwgate.archive import layout
from vwgate.archive.layout import is_within
from vwgate.archive.store.catalog import StoredArchive, list_archives, oldest_first
from vwgate.archive.store.folder import Folder
from vwgate.errors import UserError

_MAX_NAMED = 20


class Matches(NamedTuple):
    own: list[StoredArchive]  # oldest first
    unconfirmed: list[StoredArchive]  # only what a tenant can edit says that they are its own
    problems: list[str]


def confirmed_paths(archives: Iterable[StoredArchive], known: Mapping[str, str]) -> dict[str, str]:
    manifests = (stored.manifest for stored in archives)
    return {**known, **{one.cluster: one.path for one in manifests if one.confirmed}, kcp.ROOT: kcp.ROOT}


def confirmed_parents(archives: Sequence[StoredArchive]) -> dict[str, str]:
    """`backup --recursive` has always checked that a child and its parent name each other, and began with the top."""
    manifests = [stored.manifest for stored in archives]
    began = {(one.series, one.cluster): one.started_at for one in manifests if one.series and not one.in_run}
    followed = (one for one in manifests if began.get((one.series, one.parent), one.started_at) < one.started_at)
    return {one.cluster: one.parent for one in (*followed, *(one for one in manifests if one.confirmed))}


def matching(
    archives: Sequence[StoredArchive], known: Mapping[str, str], workspace: str, *, below: bool
) -> tuple[set[str], set[str]]:
    """The clusters that are its own, and those that are unconfirmed."""
    paths, parents = confirmed_paths(archives, known), confirmed_parents(archives)
    top = paths.get(workspace, workspace)

    def is_there(path: str) -> bool:
        return is_within(path, top) if below else path == top

    by_path = {cluster for cluster, path in paths.items() if is_there(path)}
    own = {workspace} if kcp.is_name(workspace) and workspace != kcp.ROOT else by_path
    doubtful = {one.manifest.cluster for one in archives if is_there(one.manifest.path)} - paths.keys()
    if below:
        own = _with_descendants(own, parents.items())
        # Under its path but below no other cluster that had the path: some workspace in between has no archive.
        namesakes = {cluster for cluster in by_path - own if paths[cluster] == top}
        doubtful |= by_path - _with_descendants(namesakes, parents.items())
        claims = ((one.manifest.cluster, one.manifest.parent) for one in archives)
        doubtful = _with_descendants(own | doubtful, (claim for claim in claims if claim[0] not in paths))
    elif kcp.is_name(workspace):
        doubtful = set()
    return own, doubtful - own


def _with_descendants(tops: Iterable[str], parents: Iterable[tuple[str, str]]) -> set[str]:
    children = defaultdict(list)
    for cluster, parent in parents:
        children[parent].append(cluster)
    return {*walk(tops, children.__getitem__)}


async def known_paths(folder: Folder) -> dict[str, str]:
    return layout.parse_path_files(await folder.names(layout.PATHS_FOLDER))


async def find_archives(folder: Folder, workspace: str) -> Matches:
    """It reads no manifest of a cluster that is known to be elsewhere."""
    if not is_cluster(workspace := workspace.removeprefix(":")):
        raise UserError(f"{excerpt(workspace)} is no workspace; give a path such as root:org:team, or a cluster name")
    present, known = await folder.names(), await known_paths(folder)
    if kcp.is_name(workspace):
        clusters = [workspace]
    else:
        clusters = [name for name in present if known.get(name, workspace) == workspace]
        known = {name: workspace for name in clusters if name in known}
    archives, problems = list[StoredArchive](), list[str]()

    async def read(cluster: str) -> None:
        found, wrong = await list_archives(folder, cluster)
        archives.extend(one for one in found if one.key.rpartition("/")[0] == one.manifest.cluster)
        problems.extend(wrong)

    await for_each(filter(layout.is_cluster_folder, clusters), read, 8)
    own, unconfirmed = (
        oldest_first(one for one in archives if one.manifest.cluster in some)
        for some in matching(archives, known, workspace, below=False)
    )
    return Matches(own, unconfirmed, sorted(problems))


def described(archives: Iterable[StoredArchive]) -> str:
    """Their clusters, for a user who must choose."""
    last = {one.manifest.cluster: one.manifest.started_at for one in archives}
    names = [f"{cluster} (last archived {timestamp(moment)})" for cluster, moment in last.items()]
    return ", ".join(names[:_MAX_NAMED]) + (f" and {len(names) - _MAX_NAMED:,} more" if names[_MAX_NAMED:] else "")


async def choose_archive(
    folder: Folder, workspace: str, at: datetime | None, warn: Callable[[str], None]
) -> StoredArchive:
    """The workspace's last archive, or the last that was begun by `at`."""
    found = await find_archives(folder, workspace)
    for problem in found.problems:
        warn(f"left out: {problem}")
    own, unconfirmed = ([one for one in some if not at or one.manifest.started_at <= at] for some in found[:2])
    advice = "give --workspace the name of the cluster that you mean"
    if len({one.manifest.cluster for one in own}) > 1:
        raise UserError(f"several clusters have had the path {workspace}: {described(own)}; {advice}")
    if unconfirmed:
        doubt = f"only a path that their tenant could edit puts these at {workspace}: {described(unconfirmed)}"
        if not own:
            raise UserError(f"{doubt}; {advice}")
        warn(f"left out, since {doubt}")
    if own:
        return own[-1]
    if first := oldest_first([*found.own, *found.unconfirmed])[:1]:
        raise UserError(
            f"the first archive of {workspace} is from {timestamp(first[0].manifest.started_at)}; give a later --at"
        )
    raise UserError(f"{folder.url} has no archive of {workspace}; give a path or cluster from `vwgate archives list`")
