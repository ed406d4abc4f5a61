"""Whose archives the legal holds cover. No I/O. What a tenant can edit only ever adds to that."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

from proxy.api import kcp
from proxy.api.walk import walk
from vwgate.archive.store.search import confirmed_parents
from vwgate.archive.store.store_listing import RunHistory, StoreListing


class HoldReach(NamedTuple):
    """What the gateway says of one hold."""

    path: str
    covers: Sequence[str]  # its cluster, those below it, and those that they were restored from
    ancestors: Sequence[str] = ()


def covered(listing: StoreListing, holds: Iterable[HoldReach]) -> dict[str, str]:
    """By cluster, the path of a hold that is on it, above it or below it, or on what was restored from it.

    A hold covers every cluster that has had its path, since a restore gives a workspace a new one.
    """
    paths, parents = listing.paths, confirmed_parents(listing.archives)
    at_path, within, linked = defaultdict(set), defaultdict(set), defaultdict(set)
    claims = {(one.cluster, one.path) for _, _, one in listing.archives if one.cluster not in paths}
    for cluster, path in (*paths.items(), *claims):
        at_path[path].add(cluster)
        for above in _path_and_above(path):
            within[above].add(cluster)
    for _, _, one in listing.archives:
        linked[parents.get(one.cluster, one.parent)].add(one.cluster)
        if one.restored_from not in ("", kcp.ROOT):
            linked[one.cluster].add(one.restored_from)

    def below(cluster: str) -> Iterable[str]:
        return (*linked[cluster], *(within[paths[cluster]] if cluster in paths else ()))

    found: dict[str, str] = {}
    for hold in holds:
        tree = [*walk((*hold.covers, *within[hold.path]), below)]
        places = {above for path in (hold.path, *filter(None, map(paths.get, tree))) for above in _path_and_above(path)}
        ancestors = walk((*tree, *hold.ancestors), lambda cluster: filter(None, [parents.get(cluster)]))
        found = dict.fromkeys((*ancestors, *(one for path in places for one in at_path[path])), hold.path) | found
    return found


def _path_and_above(path: str) -> Iterator[str]:
    while path:
        yield path
        path = path.rpartition(":")[0]


def lost_holds(listing: StoreListing, history: RunHistory) -> list[HoldReach]:
    """Of workspaces that vanished while under a hold, and are not back at their path. A new kcp knows none of these."""
    restored = {(one.restored_from, one.path) for _, _, one in listing.archives if one.confirmed}
    held = (cluster for cluster, absence in history.whereabouts.items() if absence and absence.legal_hold)
    return [
        HoldReach(listing.paths.get(cluster, cluster), [cluster])
        for cluster in held
        if cluster in listing.files and (cluster, listing.paths.get(cluster)) not in restored
    ]
