"""Finding a shard, a cluster, a path or a type: in the cache while that is fresh, and otherwise by asking kcp."""

import asyncio
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from itertools import islice
from typing import NamedTuple

from proxy.api import kcp
from proxy.api.logicalcluster import Cluster, settled_copy
from proxy.api.records import Record
from proxy.api.stored_pause import Pause
from proxy.api.tenancy import WorkspaceType, parse_type
from proxy.api.walk import walk
from proxy.cache.shard import Shard
from proxy.cache.tree import WorkspaceTree
from proxy.client.backend import BackendError
from routing.apierrors import StatusError, excerpt
from routing.lifecycle import Audience
from routing.route import is_cluster

Scope = Mapping[str, Shard]  # in the order of their names


class Located(NamedTuple):
    shard: Shard
    cluster: Cluster


def indexed(scope: Scope, name: str) -> Located | None:
    return _winner([Located(shard, copy) for shard in scope.values() if (copy := shard.index.clusters.get(name))])


async def read_cluster(scope: Scope, name: str) -> Located | None:
    """The cluster as it is now. It is None only if every shard in the scope says that it does not have it."""
    known = indexed(scope, name)
    if known and (raw := await known.shard.read(name)):
        return Located(known.shard, known.shard.parse(raw))
    others = [shard for shard in scope.values() if not known or shard is not known.shard]
    answers = await asyncio.gather(*(shard.read(name) for shard in others), return_exceptions=True)
    pairs = zip(others, answers, strict=True)
    if found := _winner([Located(shard, shard.parse(raw)) for shard, raw in pairs if isinstance(raw, bytes)]):
        return found
    for answer in answers:
        if isinstance(answer, BaseException):
            raise answer
    return None


async def visible_cluster(scope: Scope, name: str | None, audience: Audience, *, cached: bool) -> Located | None:
    """Only a yes is taken from the index: a no may trail a deletion that the caller has already seen."""
    if name is None:
        return None
    found = indexed(scope, name) if cached else None
    if not (found and found.shard.fresh and audience in found.cluster.audiences):
        found = await read_cluster(scope, name)
    return found if found and audience in found.cluster.audiences else None


def _winner(copies: list[Located]) -> Located | None:
    return copies[0] if len(copies) == 1 else settled_copy(copies, lambda copy: copy.cluster)


@dataclass(frozen=True)
class Lookup:
    root: Shard
    shards: Scope
    workspaces: WorkspaceTree

    def __post_init__(self) -> None:
        self.workspaces.cluster, self.workspaces.has_moved = self.cluster, self._has_moved

    def _has_moved(self, record: Record) -> bool:
        """Whether the cluster of this name is on another shard than the one in the record, which has been read."""
        recorded = self.shards.get(record.shard)
        found = indexed(self.shards, record.cluster) if recorded and len(self.shards) > 1 else None
        return bool(recorded and found and found.shard is not recorded and recorded.cluster_reflector.synced.is_set())

    @property
    def fresh(self) -> bool:
        """Whether every watch of every shard is current."""
        return all(reflector.fresh for shard in self.shards.values() for reflector in shard.reflectors.values())

    @property
    def pause(self) -> Pause | None:
        found = self.root.index.clusters.get(kcp.SHARD_CLUSTER)
        return found.pause if found else None

    def scope(self, shard: str) -> Scope:
        """The shards that a request serves: all, unless its path names one."""
        if not shard:
            return self.shards
        if shard not in self.shards:
            raise StatusError(404, f"there is no shard {excerpt(shard)}; list them with kubectl get shards, in root")
        return {shard: self.shards[shard]}

    def cluster(self, name: str) -> Cluster | None:
        found = indexed(self.shards, name)
        return found.cluster if found else None

    def recorded_children(self, parent: str) -> Iterable[str]:
        """The clusters whose records name this parent. That includes those whose Workspaces were removed by force."""
        return sorted(
            {name for shard in self.shards.values() for name in shard.index.recorded_children.get(parent, ())}
        )

    def parent_and_name(self, key: str) -> tuple[str, str]:
        """Where a cluster's Workspace is, or was. Both are empty for a cluster that never had one."""
        cluster = None if (workspace := self.workspaces.get(key)) else self.cluster(key)
        subject = workspace or (cluster.record if cluster else None)
        return (subject.parent, subject.name) if subject else ("", "")

    def ancestors(self, key: str) -> Iterator[str]:
        """The parent's cluster, and so on up to root or to a user's home."""
        return islice(walk([key], lambda below: filter(None, self.parent_and_name(below)[:1])), 1, None)

    def descendants(self, key: str) -> list[str]:
        return [*walk([key], self._children)][1:]

    def _children(self, parent: str) -> list[str]:
        return [*(child.key for child in self.workspaces.children(parent).values()), *self.recorded_children(parent)]

    def path_of(self, key: str) -> str:
        """Its readable path, from the names of the Workspaces above it. Unlike kcp.io/path, no tenant can edit this."""
        *below, top = (key, *self.ancestors(key))
        return ":".join([top, *(self.parent_and_name(one)[1] for one in reversed(below))])

    def known_type(self, entry: str) -> WorkspaceType | None:
        return next(filter(None, (shard.types.items.get(entry) for shard in self.shards.values())), None)

    async def shard_of(self, name: str) -> Shard | None:
        if len(self.shards) == 1 or name == kcp.ROOT or name.startswith("system:"):
            return self.root
        found = indexed(self.shards, name) or await read_cluster(self.shards, name)
        return found.shard if found else None

    async def resolve(self, path: str) -> str | None:
        """The name of the cluster at a readable path, found by following each Workspace on it.

        The kcp.io/path annotation is no guide, since tenants can edit it. Nor may a path be sent on: for a mounted
        workspace, kcp forwards the request to the mount's URL with its Authorization header, which is the gateway's.
        """
        if ":" not in path:
            return path
        cluster, missing = await self.follow(path)
        return None if missing else cluster

    async def follow(self, path: str) -> tuple[str, str]:
        """The last cluster that a readable path leads to, and the name that leads nowhere from there, if any."""
        cluster, names = kcp.split_path(path)
        for name in names:
            if (child := await self._child(cluster, name)) is None:
                return cluster, name
            cluster = child
        return cluster, ""

    async def _child(self, parent: str, name: str) -> str | None:
        shard = await self.shard_of(parent)
        if shard is None:
            return None
        workspace = shard.workspaces.named(parent, name) if shard.workspace_reflector.fresh else None
        if not (workspace and indexed(self.shards, workspace.leads_to)):
            try:
                raw = await shard.backend.call("GET", kcp.tenancy_path(parent, "workspaces", name))
            except BackendError as error:
                if error.code != 404:
                    raise
                return self._orphan(parent, name)
            workspace = shard.parse_workspace(raw)
        return workspace.leads_to if workspace.leads_to and not self.workspaces.has_rival(workspace) else None

    def _orphan(self, parent: str, name: str) -> str | None:
        """A cluster keeps its path while it has no Workspace: after a forced removal, and during an undelete."""
        records = (cluster.record for child in self.recorded_children(parent) if (cluster := self.cluster(child)))
        return next((record.cluster for record in records if record and record.name == name), None)

    async def current_type(self, audience: Audience) -> WorkspaceType:
        """The type whose rules decide a controller's access to content."""
        for shard in self.shards.values():
            if (known := shard.types.items.get(audience.name)) and shard.type_reflector.fresh:
                return known
        try:
            found = await self._read_type(audience)
            why = "it does not exist; create it again"
        except StatusError as error:
            found, why = None, error.message
        if found is None:
            raise StatusError(
                503, f"the WorkspaceType of {audience} decides access to content, and cannot be read: {why}"
            )
        return found

    async def _read_type(self, audience: Audience) -> WorkspaceType | None:
        cluster = await self.resolve(audience.type_cluster) if is_cluster(audience.type_cluster) else None
        shard = await self.shard_of(cluster) if cluster else None
        if cluster is None or shard is None:
            return None
        raw = await shard.get(kcp.tenancy_path(cluster, "workspacetypes", audience.type_name), audience.type_name)
        return parse_type(raw) if raw else None
