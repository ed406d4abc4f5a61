"""Where each cluster is in the tree of workspaces, and which of them a run covers. No I/O."""

from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping
from typing import NamedTuple

from msgspec.structs import replace

from proxy.api import kcp
from proxy.api.logicalcluster import Cluster
from proxy.api.ownership import Proof, current_record, proof, with_cluster
from proxy.api.tenancy import WorkspaceInfo
from proxy.api.walk import walk
from vwgate.archive.place import Place
from vwgate.archive.store.run_catalog import RunEntry

_BEING_CREATED = ("", "Scheduling", "Initializing")


class ListedWorkspace(NamedTuple):
    info: WorkspaceInfo
    place: Place  # without a path so far


def place_clusters(
    clusters: Mapping[str, Cluster], workspaces: Iterable[ListedWorkspace], last: Mapping[str, RunEntry]
) -> dict[str, Place]:
    """Each cluster's place, after its parent's.

    No Workspace may speak for one: it is on a shard that is down, was removed by force, or was disowned by the tenant.
    Then the gateway's signed record says where the cluster is, or else the last run. Any other is at its own name.
    """
    claims = defaultdict(list)
    for workspace in workspaces:
        if workspace.info.leads_to and workspace.info.parent in clusters:
            claims[workspace.info.leads_to].append(workspace)
    children, linked = defaultdict(list), set()
    for name, cluster in clusters.items():
        if link := _link(cluster, claims[name], last.get(name), clusters):
            children[link[0]].append(link[1:])
            linked.add(name)

    def below(parent: Place) -> Iterator[Place]:
        return (parent.below(name, place) for name, place in children[parent.cluster])

    places: dict[str, Place] = {}
    for name in sorted(clusters, key=lambda name: (name != kcp.ROOT, name in linked, name)):
        if name == kcp.ROOT or not (name in places or clusters[name].phase in _BEING_CREATED):
            claimed = next((_path(one.info, places) for one in claims[name]), "")
            for place in walk([_top(clusters[name], last.get(name), claimed)], below, lambda place: place.cluster):
                places.setdefault(place.cluster, place)
    return places


def _link(
    cluster: Cluster, claims: list[ListedWorkspace], last: RunEntry | None, clusters: Collection[str]
) -> tuple[str, str, Place] | None:
    """Its parent, its name there, and what else is known of it."""

    def evidence(claim: ListedWorkspace) -> tuple[bool, Proof]:
        as_before = last and (last.parent, last.path.rpartition(":")[2]) == (claim.info.parent, claim.info.name)
        return bool(as_before), proof(claim.info, cluster)  # a cluster keeps its place for life

    if cluster.name == kcp.ROOT:
        return None
    if (best := max(claims, key=evidence, default=None)) and evidence(best) != (False, Proof()):
        record = current_record(with_cluster(best.info, True), cluster)
        return best.info.parent, best.info.name, best.place.with_record(record)
    if (record := cluster.record) and record.parent in clusters:
        return record.parent, record.name, Place(cluster=cluster.name, path="").with_record(record)
    return None


def _top(cluster: Cluster, last: RunEntry | None, claimed: str) -> Place:
    place = Place(cluster=cluster.name, path=cluster.name)
    if cluster.name == kcp.ROOT:
        return place
    if last and last.parent:
        place = replace(place, path=last.path, parent=last.parent, type=last.type, deleted_at=last.deleted_at)
    return replace(place, claimed="" if place.confirmed else claimed).with_record(cluster.record)


def _path(workspace: WorkspaceInfo, places: Mapping[str, Place]) -> str:
    parent = places.get(workspace.parent)
    return f"{parent.shown if parent else workspace.parent}:{workspace.name}"


def unlisted(workspaces: Iterable[ListedWorkspace], places: Mapping[str, Place]) -> Iterator[Place]:
    """The Workspaces whose clusters no shard has shown."""
    for info, place in workspaces:
        if info.leads_to and info.leads_to not in places and info.parent in places:
            yield places[info.parent].below(info.name, place)


def with_path(type_name: str, places: Mapping[str, Place]) -> str:
    """A type may be named by its workspace's path, or by that workspace's cluster."""
    home, _, name = type_name.rpartition(":")
    return f"{places[home].path}:{name}" if home in places else type_name


def covered(places: Mapping[str, Place], types: Collection[str], last: Collection[str]) -> dict[str, Place]:
    """Those of these types with all below them. One whose Workspace is not known stays as it was in the last run."""
    wanted, chosen = {with_path(name, places) for name in types}, dict[str, Place]()
    for name, place in places.items():
        as_before = place.labels is None and name in last
        if not wanted or with_path(place.type, places) in wanted or place.parent in chosen or as_before:
            chosen[name] = place
    return chosen
