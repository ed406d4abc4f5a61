"""Where guards are enforced: all of a kcp, or one plain Kubernetes cluster."""

import asyncio
from collections.abc import Collection, Iterator, Mapping
from typing import Protocol

from authz.users import MASTERS, User
from proxy.api.tenancy import WorkspaceInfo
from proxy.cache.lookup import Lookup, indexed
from proxy.cache.shard import Shard
from proxy.client.backend import Backend
from proxy.client.inventory import Item, read_item
from proxy.client.planner import WORKSPACES
from proxy.guards.label_index import LabelIndex
from routing.apierrors import StatusError

# A plan must include objects that its caller may not see, so it reads as system:masters. This user name sets those
# reads apart from the gateway's others in kcp's audit log.
READER = User("system:vwgate:guards", groups=(MASTERS,))


class Topology(Protocol):
    is_kcp: bool

    async def locate(self, cluster: str) -> Backend: ...

    def label_indexes(self) -> Iterator[LabelIndex | None]:
        """One for each shard, or None for a shard whose index has not started yet."""

    def label_index(self, cluster: str) -> LabelIndex | None:
        """That of the cluster's shard."""

    def unread_shards(self, cluster: str) -> Collection[str]:
        """The shards that may have the cluster, and that have never been read or have lost their Shard object."""

    def children(self, cluster: str) -> Mapping[str, WorkspaceInfo]:
        """The Workspaces in the cluster, by name."""

    def workspaces_above(self, cluster: str) -> Iterator[WorkspaceInfo]:
        """The cluster's own Workspace, then its parent's, and so on up."""

    def is_terminating(self, cluster: str) -> bool: ...

    async def workspace_of(self, cluster: str) -> tuple[str, Item] | None:
        """The Workspace that stands for a cluster, and the cluster that it is in."""


class SingleCluster:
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

    def unread_shards(self, cluster: str) -> Collection[str]:
        return ()

    def children(self, cluster: str) -> Mapping[str, WorkspaceInfo]:
        return {}

    def workspaces_above(self, cluster: str) -> Iterator[WorkspaceInfo]:
        return iter(())

    def is_terminating(self, cluster: str) -> bool:
        return False

    async def workspace_of(self, cluster: str) -> tuple[str, Item] | None:
        return None


class KcpTopology:
    is_kcp = True

    def __init__(self, lookup: Lookup, ready: asyncio.Event) -> None:
        self._ready = ready
        self._lookup = lookup
        self._readers: dict[Shard, Backend] = {}
        self._label_indexes: dict[Shard, LabelIndex] = {}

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

    def _reader(self, shard: Shard) -> Backend:
        if shard not in self._readers:
            self._readers[shard] = Backend(shard.backend.name, shard.backend.credentials, READER)
        return self._readers[shard]

    async def locate(self, cluster: str) -> Backend:
        return self._reader((await self._lookup.shard_of(cluster) if cluster else None) or self._lookup.root)

    def label_indexes(self) -> Iterator[LabelIndex | None]:
        return map(self._label_indexes.get, self._lookup.shards.values())

    def label_index(self, cluster: str) -> LabelIndex | None:
        found = indexed(self._lookup.shards, cluster)
        if found is None and len(self._lookup.shards) > 1:
            return None
        return self._label_indexes.get(found.shard if found else self._lookup.root)

    def unread_shards(self, cluster: str) -> Collection[str]:
        shards = self._lookup.shards
        if found := indexed(shards, cluster):
            return () if found.shard.known else (found.shard.name,)
        workspace = self._lookup.workspaces.get(cluster)
        unregistered = {workspace.shard} - {"", *shards} if workspace else set()
        return unregistered | {name for name, shard in shards.items() if not shard.known}

    def children(self, cluster: str) -> Mapping[str, WorkspaceInfo]:
        return self._lookup.workspaces.children(cluster)

    def workspaces_above(self, cluster: str) -> Iterator[WorkspaceInfo]:
        return filter(None, map(self._lookup.workspaces.get, self._lineage(cluster)))

    def _lineage(self, cluster: str) -> Iterator[str]:
        return iter((cluster, *self._lookup.ancestors(cluster)) if cluster else ())

    def is_terminating(self, cluster: str) -> bool:
        return any(
            ((workspace := self._lookup.workspaces.get(name)) and workspace.deleted)
            or ((found := self._lookup.cluster(name)) and found.deleted)
            for name in self._lineage(cluster)
        )

    async def workspace_of(self, cluster: str) -> tuple[str, Item] | None:
        if not (workspace := self._lookup.workspaces.get(cluster)):
            return None
        try:
            backend = await self.locate(workspace.parent)
            return workspace.parent, await read_item(backend, workspace.parent, WORKSPACES, "", workspace.name)
        except StatusError as error:
            if error.code == 404:
                return None
            raise
