"""Where guards are enforced: all of a kcp, or one plain Kubernetes cluster."""

import asyncio
from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Mapping
from typing import Protocol

from authz.users import MASTERS, User
from proxy.api.logicalcluster import Cluster
from proxy.api.tenancy import WorkspaceInfo, WorkspaceType
from proxy.cache.lookup import Lookup, indexed
from proxy.cache.shard import Shard
from proxy.client.backend import Backend
from proxy.guards.label_index import LabelIndex
from routing.apierrors import excerpt, unavailable
from routing.route import is_cluster

# A plan must include objects that its caller may not see, so it reads as system:masters. This user name sets those
# reads apart from the gateway's others in kcp's audit log.
READER = User("system:vwgate:guards", groups=(MASTERS,))


def is_path(claim: str) -> bool:
    """Whether a claim is no plain name. kcp may follow it to any cluster, and the gateway never looks it up."""
    return ":" in claim or not is_cluster(claim)


class Topology(Protocol):
    """What has a body here answers for a server without workspaces."""

    is_kcp: bool

    async def locate(self, cluster: str) -> Backend: ...

    def label_indexes(self) -> Iterator[LabelIndex | None]:
        """One for each shard, or None for a shard that has none yet, or that has lost its Shard object."""

    def label_index(self, cluster: str) -> LabelIndex | None:
        """That of the cluster's shard."""

    def unread_shards(self, cluster: str) -> Collection[str]:
        """The shards that may have the cluster, and that have never been read or have lost their Shard object."""
        return ()

    def children(self, cluster: str) -> Mapping[str, WorkspaceInfo]:
        """The Workspaces in the cluster, by name."""
        return {}

    def claimants(self, cluster: str) -> Iterable[WorkspaceInfo]:
        """The Workspaces that claim the cluster. If one speaks for it, that one comes first."""
        return ()

    def claimed_paths(self) -> Iterable[str]:
        return ()

    def is_terminating(self, cluster: str) -> bool:
        return False

    def is_inactive(self, cluster: str) -> bool:
        return False


class SingleCluster(Topology):
    is_kcp = False

    def __init__(self, backend: Backend) -> None:
        self._backend = backend
        self._label_index = LabelIndex(backend, backend, is_kcp=False)

    async def run(self) -> None:
        await self._label_index.run()

    async def locate(self, cluster: str) -> Backend:
        return self._backend

    def label_indexes(self) -> Iterator[LabelIndex | None]:
        yield self._label_index

    def label_index(self, cluster: str) -> LabelIndex | None:
        return self._label_index


class KcpTopology(Topology):
    """It must be among the cache's event handlers."""

    is_kcp = True

    def __init__(self, lookup: Lookup, ready: asyncio.Event) -> None:
        self._ready = ready
        self._lookup = lookup
        self._readers: dict[Shard, Backend] = {}
        self._label_indexes: dict[Shard, LabelIndex] = {}
        self._scheduled: Counter[str] = Counter()  # how many living Workspaces kcp has put on each shard

    async def index_labels(self, shard: Shard) -> None:
        """Runs for as long as the shard exists."""
        try:
            # A guard is traced to the workspaces above it through the cache, so that comes first.
            for known in (self._ready, shard.cluster_reflector.synced, shard.tenancy_known):
                await known.wait()
            self._label_indexes[shard] = LabelIndex(self._reader(shard), self._reader(self._lookup.root))
            await self._label_indexes[shard].run()
        finally:
            self._label_indexes.pop(shard, None)
            self._reader(shard).close()
            del self._readers[shard]
            for workspace in shard.workspaces.by_key.values():  # they leave the cache without an event
                self.workspace_changed(workspace, None)

    def workspace_changed(self, old: WorkspaceInfo | None, new: WorkspaceInfo | None) -> None:
        for workspace, change in ((old, -1), (new, 1)):
            if workspace and workspace.shard and not workspace.deleted:
                self._scheduled[workspace.shard] += change

    def cluster_changed(self, old: Cluster | None, new: Cluster | None) -> None: ...

    def type_changed(self, old: WorkspaceType | None, new: WorkspaceType | None) -> None: ...

    def _reader(self, shard: Shard) -> Backend:
        if shard not in self._readers:
            self._readers[shard] = Backend(shard.backend.name, shard.backend.credentials, READER)
        return self._readers[shard]

    async def locate(self, cluster: str) -> Backend:
        for name in self._lost_shards(cluster):  # any other shard would say that the cluster is empty
            raise unavailable(f"shard {excerpt(name)} has no Shard object")
        return self._reader((await self._lookup.shard_of(cluster) if cluster else None) or self._lookup.root)

    def label_indexes(self) -> Iterator[LabelIndex | None]:
        yield from map(self._label_indexes.get, self._lookup.shards.values())
        yield from (None for name in +self._scheduled if name not in self._lookup.shards)

    def label_index(self, cluster: str) -> LabelIndex | None:
        found = indexed(self._lookup.shards, cluster)
        if found is None and (len(self._lookup.shards) > 1 or self._lost_shards(cluster)):
            return None
        return self._label_indexes.get(found.shard if found else self._lookup.root)

    def unread_shards(self, cluster: str) -> Collection[str]:
        shards = self._lookup.shards
        if found := indexed(shards, cluster):
            return () if found.shard.known else (found.shard.name,)
        return self._lost_shards(cluster) | {name for name, shard in shards.items() if not shard.known}

    def _lost_shards(self, cluster: str) -> set[str]:
        if indexed(self._lookup.shards, cluster):
            return set()
        return {workspace.shard for workspace in self.claimants(cluster)} - {"", *self._lookup.shards}

    def children(self, cluster: str) -> Mapping[str, WorkspaceInfo]:
        return self._lookup.workspaces.children(cluster)

    def claimants(self, cluster: str) -> Iterator[WorkspaceInfo]:
        tree = self._lookup.workspaces
        if (workspace := tree.get(cluster)) and workspace.cluster:
            yield workspace
        for store in tree.shards.values():
            yield from store.unconfirmed.get(cluster, {}).values()

    def claimed_paths(self) -> Iterable[str]:
        stores = self._lookup.workspaces.shards.values()
        return (claim for store in stores for claim in store.unconfirmed if is_path(claim))

    def is_terminating(self, cluster: str) -> bool:
        return any(
            ((workspace := self._lookup.workspaces.get(name)) and workspace.deleted)
            or ((found := self._lookup.cluster(name)) and found.deleted)
            for name in ((cluster, *self._lookup.ancestors(cluster)) if cluster else ())
        )

    def is_inactive(self, cluster: str) -> bool:
        return bool((found := self._lookup.cluster(cluster)) and found.inactive)
