"""Reads from kcp that a step may rest on. Each answer is positive: whatever leaves a doubt raises a StatusError."""

from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass

import msgspec

from proxy.api import kcp
from proxy.api.decoding import decode, prune
from proxy.api.logicalcluster import Cluster
from proxy.api.ownership import WorkspacePair, confirmed, is_disputed, with_cluster, with_legal_holds_kept
from proxy.api.records import PARENT_LABEL, Record, State
from proxy.api.tenancy import WorkspaceInfo, WorkspaceType, is_cluster_name, parse_type
from proxy.cache.lookup import Located, Lookup, indexed
from proxy.cache.shard import Shard
from proxy.client import pager
from proxy.client.backend import BackendError
from proxy.client.shard_source import list_shards
from proxy.deletion.policy.facts import Presence
from routing.apierrors import StatusError, excerpt, unavailable
from routing.targets import join_path

_READS_BEFORE_LIST = 4


@dataclass(frozen=True, kw_only=True)
class LocatedPair(WorkspacePair):
    """With the shards that store the two."""

    parent_shard: Shard | None = None
    shard: Shard | None = None
    disputed: bool = False
    # The rest is known only after a read from kcp.
    raw_cluster: bytes = b""
    raw_workspace: bytes = b""
    name_taken: bool = False

    def home(self, lookup: Lookup) -> Shard | None:
        """The shard that stores its Workspace, or did. Its times are by that shard's clock."""
        return self.parent_shard or lookup.shards.get(self.record.parent_shard if self.record else "")


def cached_objects(lookup: Lookup, key: str) -> LocatedPair:
    shard, cluster = indexed(lookup.shards, key) or (None, None)
    for parent_shard in lookup.shards.values():
        if workspace := parent_shard.workspaces.by_key.get(key):
            named = None if workspace.cluster else lookup.cluster(workspace.claim or workspace.choice)
            disputed = is_disputed(workspace, named)
            return LocatedPair(workspace, cluster, parent_shard=parent_shard, shard=shard, disputed=disputed)
    return LocatedPair(None, cluster, shard=shard)


def reachable(shard: Shard) -> Shard:
    """Refuses at once for a shard that is down, so that its workspaces keep no worker from the others."""
    if not shard.cluster_reflector.fresh:
        raise unavailable(f'shard "{shard.name}" is not answering; try again shortly')
    return shard


@dataclass(frozen=True)
class LiveReader:
    lookup: Lookup

    async def objects(self, known: LocatedPair) -> LocatedPair:
        """The cluster is read first. A release goes to the Workspace first, so none can look like a lost entry."""
        workspace, record = known.workspace, known.record
        name = known.cluster.name if known.cluster else workspace.cluster if workspace else ""
        expected = record.shard if record else workspace.shard if workspace else ""
        shard, raw = await self._cluster(name, expected) if name else (None, b"")
        cluster = shard.parse(raw) if shard else None

        copy = cluster.record if cluster else None
        places = (
            [(workspace.parent, workspace.name, known.parent_shard.name)] if workspace and known.parent_shard else []
        )
        places += [(copy.parent, copy.name, copy.parent_shard)] if copy and copy.parent else []
        name_taken = False
        for place in dict.fromkeys(places):
            parent_shard, stored = await self._workspace(*place)
            found = parent_shard.parse_workspace(stored) if parent_shard and stored else None
            found = found and _checked(found, workspace, cluster, shard)
            if found and workspace and found.uid == workspace.uid and not name:
                found = with_cluster(found, False)
                disputed = await self._is_disputed(found)
                return LocatedPair(found, parent_shard=parent_shard, disputed=disputed, raw_workspace=stored)
            if found and name and found.cluster == name:
                return LocatedPair(
                    found, cluster, parent_shard=parent_shard, shard=shard, raw_cluster=raw, raw_workspace=stored
                )
            if found and workspace and found.uid == workspace.uid:
                raise StatusError(409, "its LogicalCluster no longer names this Workspace as its owner")
            name_taken = found is not None
        if workspace and copy and copy.state is State.LIVING:
            raise unavailable("its Workspace has just gone, and the watch has not yet said how; try again shortly")
        if cluster and not places and not all(other.known for other in self.lookup.shards.values()):
            raise unavailable("a shard has not been read, and it may have this cluster's Workspace; try again shortly")
        return LocatedPair(None, cluster, shard=shard, raw_cluster=raw, name_taken=name_taken)

    async def _is_disputed(self, workspace: WorkspaceInfo) -> bool:
        name, record = workspace.claim or workspace.choice, workspace.record or workspace.unsigned
        if workspace.record and not self.lookup.workspaces.has_rival(workspace):
            return True  # it speaks for its cluster again once the cache has seen a namesake go
        if workspace.mount or not is_cluster_name(name):
            return is_disputed(workspace, None)
        expected = record.shard if record else workspace.shard if workspace.claim else ""
        return is_disputed(workspace, await self.cluster(name, expected))

    async def paused(self) -> bool:
        root = reachable(self.lookup.root)
        raw = await root.read(kcp.SHARD_CLUSTER)
        return raw is not None and root.parse(raw).pause is not None

    async def workspace(self, parent: str, name: str, parent_shard: str) -> WorkspaceInfo | None:
        shard, raw = await self._workspace(parent, name, parent_shard)
        return self.lookup.workspaces.confirmed(shard.parse_workspace(raw)) if shard and raw else None

    async def cluster(self, name: str, expected_shard: str) -> Cluster | None:
        shard, raw = await self._cluster(name, expected_shard)
        return shard.parse(raw) if shard else None

    async def children(self, parent: str, record: Record | None) -> list[WorkspaceInfo]:
        shard, _ = await self._cluster(parent, record.shard if record else "")
        if shard is None:
            return []
        expected = bool(self.lookup.workspaces.children(parent))
        listed = await _list(shard, kcp.tenancy_path(parent, "workspaces"), expected=expected)
        return [self.lookup.workspaces.confirmed(shard.parse_workspace(raw)) for raw in listed]

    async def recorded_children(self, parent: str, shards: Iterable[str]) -> list[Cluster]:
        """The clusters on these shards whose records name this parent, whether or not they have a Workspace."""
        found = []
        for shard in map(self._named_shard, shards):
            listed = await _list(shard, kcp.ALL_CLUSTERS, expected=True, labelSelector=f"{PARENT_LABEL}={parent}")
            found += [c for c in map(shard.parse, listed) if c.record and c.record.parent == parent]
        return found

    async def _workspace(self, parent: str, name: str, expected_shard: str) -> tuple[Shard | None, bytes]:
        known = indexed(self.lookup.shards, parent)
        if known:
            try:
                raw = await reachable(known.shard).get(kcp.tenancy_path(parent, "workspaces", name), name)
                await self._rule_out_a_namesake(known, expected_shard)
                return known.shard, raw or b""
            except BackendError as error:
                if error.code != 404:
                    raise
        shard, _ = await self._cluster(parent, expected_shard)
        if shard is None:  # the Workspace went with its parent
            return None, b""
        return shard, await shard.get(kcp.tenancy_path(parent, "workspaces", name), name) or b""

    async def _cluster(self, name: str, expected_shard: str) -> tuple[Shard | None, bytes]:
        known = indexed(self.lookup.shards, name)
        if known and (raw := await reachable(known.shard).read(name)):
            await self._rule_out_a_namesake(known, expected_shard)
            return known.shard, raw
        # A Shard object can be missing for a moment, so the shard on which the cluster was last seen must answer too.
        shards = [self._named_shard(other) for other in {*self.lookup.shards, expected_shard} - {""}]
        listed = await list_shards(reachable(self.lookup.root).backend, kcp.Object)
        shards += (self._named_shard(item.metadata.name) for item in listed)
        for shard in sorted(set(shards), key=lambda shard: shard.name):
            if raw := await shard.read(name):
                return shard, raw
        return None, b""

    async def _rule_out_a_namesake(self, known: Located, expected_shard: str) -> None:
        """A cluster that is not where it was last seen has moved, or a tenant has had kcp make another of its name."""
        if expected_shard not in ("", known.shard.name):
            shard, cluster = self._named_shard(expected_shard), known.cluster
            raw = await shard.read(cluster.name)
            # Neither age decides: a Workspace that was signed for a namesake must not get the older cluster.
            if raw and (cluster.migrating or not shard.parse(raw).migrating):
                raise unavailable(f'shard "{shard.name}" has cluster "{cluster.name}" too; try again shortly')

    def _named_shard(self, name: str) -> Shard:
        shard = self.lookup.shards.get(name)
        if shard is None:
            raise unavailable(f"shard {excerpt(name)} is not among kcp's Shards; register it again")
        named = (cluster.shard for cluster in shard.index.clusters.values() if cluster.shard)
        if shard is not self.lookup.root and (first := next(named, name)) != name and name not in named:
            raise unavailable(f'the URL for shard "{name}" leads to shard {excerpt(first)}; correct its kubeconfig')
        return reachable(shard)


def _checked(
    found: WorkspaceInfo, cached: WorkspaceInfo | None, cluster: Cluster | None, shard: Shard | None
) -> WorkspaceInfo:
    kept = with_legal_holds_kept(cached, found)
    if cached and kept.remembered and found.version != cached.version:  # only the writes in between can tell
        raise unavailable("its legal hold has just left its record, and the watch has not yet said how; try again")
    has_moved = bool(kept.record and shard and kept.record.shard not in ("", shard.name))
    return confirmed(kept, cluster, has_moved=has_moved)


class TypeReader:
    """Reads types by name. Once several are wanted from one cluster, it lists that cluster's instead, and only once."""

    def __init__(self) -> None:
        self._reads: Counter[str] = Counter()
        self._listed: dict[str, dict[str, WorkspaceType]] = {}
        self._absences: dict[str, Presence] = {}  # what it means that a type is not in a cluster's list

    async def read(self, home: Located, name: str) -> tuple[Presence, WorkspaceType | None]:
        shard, cluster = reachable(home.shard), home.cluster.name
        self._reads[cluster] += 1
        try:
            if self._reads[cluster] <= _READS_BEFORE_LIST:
                raw = await shard.get(kcp.tenancy_path(cluster, "workspacetypes", name), name)
                return (Presence.PRESENT, parse_type(raw)) if raw else (await _absence(shard, cluster), None)
            if cluster not in self._listed:
                listed = await _list(shard, kcp.tenancy_path(cluster, "workspacetypes"), expected=True)
                self._listed[cluster] = {known.entry: known for known in map(parse_type, listed)}
                self._absences[cluster] = await _absence(shard, cluster)
        except BackendError as error:
            if error.code != 404:
                raise
            self._listed[cluster], self._absences[cluster] = {}, Presence.SWEPT  # the API itself is not served there
        found = self._listed[cluster].get(f"{cluster}:{name}")
        return Presence.PRESENT if found else self._absences[cluster], found


async def _absence(shard: Shard, cluster: str) -> Presence:
    """Asked after a type was not found, so a sweep that took it has begun by now. Deleting an APIBinding sweeps too."""
    raw = await shard.read(cluster)
    bindings = await _list(shard, join_path("clusters", cluster, "apis", "apis.kcp.io", "v1alpha1", "apibindings"))
    unbinding = any(decode(item, kcp.Object).metadata.deletion_timestamp for item in bindings)
    return Presence.SWEPT if raw is None or shard.parse(raw).deleted or unbinding else Presence.REMOVED


async def _list(shard: Shard, path: str, *, expected: bool = False, **query: str) -> list[bytes]:
    """Many workspaces lack the tenancy API. That counts as an empty list only where nothing is `expected`."""
    try:
        return [prune(bytes(raw)) for raw in await pager.items(reachable(shard).backend, path, msgspec.Raw, **query)]
    except BackendError as error:
        if error.code == 404 and not expected:
            return []
        raise
