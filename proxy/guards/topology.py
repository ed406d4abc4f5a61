"""Where guards are enforced: all of a kcp, or one plain Kubernetes cluster."""

import asyncio
from collections.abc import Iterator
from typing import Protocol

from authz.users import MASTERS, User
from proxy.cache.fleet import Fleet
from proxy.cache.lookup import indexed, shard_of
from proxy.cache.shard import Shard
from proxy.client.backend import Backend
from proxy.client.inventory import Item
from proxy.client.planner import WORKSPACES, read_item
from proxy.guards.label_index import LabelIndex
from routing.apierrors import StatusError

# A plan must see what its caller cannot. Under this name, kcp's audit log tells those reads from the gateway's others.
READER = User("system:vwgate:guards", groups=(MASTERS,))


class Topology(Protocol):
    is_kcp: bool

    async def locate(self, cluster: str) -> Backend: ...

    def label_indexes(self) -> Iterator[LabelIndex | None]:
        """None stands for a shard that has none yet."""

    def lineage(self, cluster: str) -> Iterator[str]:
        """The cluster, then its parent, and so on up."""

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

    def lineage(self, cluster: str) -> Iterator[str]:
        yield cluster

    def is_terminating(self, cluster: str) -> bool:
        return False

    async def workspace_of(self, cluster: str) -> tuple[str, Item] | None:
        return None


class KcpTopology:
    is_kcp = True

    def __init__(self, fleet: Fleet) -> None:
        self._fleet = fleet
        self._readers: dict[Shard, Backend] = {}
        self._label_indexes: dict[Shard, LabelIndex] = {}
        fleet.shard_jobs.append(self._count)

    async def _count(self, shard: Shard) -> None:
        try:
            while not self._fleet.ready:  # the index comes first
                await asyncio.sleep(0.05)
            self._label_indexes[shard] = LabelIndex(self._reader(shard), self._reader(self._fleet.root))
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
        return self._reader((await shard_of(self._fleet, cluster) if cluster else None) or self._fleet.root)

    def label_indexes(self) -> Iterator[LabelIndex | None]:
        return map(self._label_indexes.get, self._fleet.shards.values())

    def lineage(self, cluster: str) -> Iterator[str]:
        seen = set()
        while cluster and cluster not in seen:
            yield cluster
            seen.add(cluster)
            workspace = self._fleet.workspace_of(cluster)
            cluster = workspace.parent if workspace else ""

    def is_terminating(self, cluster: str) -> bool:
        return any(
            self._fleet.workspace_deleted(name)
            or ((found := indexed(self._fleet.shards, name)) and found.cluster.deleted)
            for name in self.lineage(cluster)
        )

    async def workspace_of(self, cluster: str) -> tuple[str, Item] | None:
        if not (workspace := self._fleet.workspace_of(cluster)):
            return None
        try:
            backend = await self.locate(workspace.parent)
            return workspace.parent, await read_item(backend, workspace.parent, WORKSPACES, "", workspace.name)
        except StatusError as error:
            if error.code == 404:
                return None
            raise
