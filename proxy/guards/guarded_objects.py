"""Where the guards are: from the label indexes, and from kcp for the kinds that those cannot vouch for."""

import asyncio
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import NamedTuple

from cachetools import TTLCache

from authz.guards.graph import GUARD_LABEL
from proxy.api import kcp
from proxy.api.objects import EVENTS, Item, Resource
from proxy.api.tenancy import WorkspaceInfo
from proxy.api.walk import walk
from proxy.cascade.inventory import PARALLEL_LISTS, Selection, list_kind
from proxy.client.served_kinds import served_kinds
from proxy.guards.label_index import EVERYWHERE, LabelIndex
from proxy.guards.topology import Topology
from routing.apierrors import StatusError

_RECENT_SECONDS = 5  # time for a write to be made, and for its watch to bring it to the index
_LIST_SECONDS = 5.0
_NEEDED_LIST_SECONDS = 20.0  # for a list without which the DELETE is refused; a webhook has 30 s in all

Branches = Mapping[str, Iterable[WorkspaceInfo]]  # by their parents


class FoundGuards(NamedTuple):
    guards: list[Item]
    resources: list[Resource]  # the kinds of their cluster
    unread: set[str]  # the APIs that may hide more guards


class GuardedObjects:
    def __init__(self, topology: Topology) -> None:
        self._topology = topology
        self._recent: TTLCache[tuple[str, Resource], bool] = TTLCache(4096, ttl=_RECENT_SECONDS)

    def note_write(self, cluster: str, resource: Resource) -> None:
        """A guarded object is about to change. For a moment its kind is listed, as the index may be behind."""
        self._recent[cluster, resource] = True

    def last_seen(self, cluster: str) -> list[Item]:
        """A cluster that moves is on two shards for a moment, and one object can be watched at several versions."""
        indexes = filter(None, self._topology.label_indexes())
        return [*{item.meta.uid: item for index in indexes for item in index.guards(cluster)}.values()]

    def may_have_more(self, cluster: str, namespace: str = "") -> bool:
        """Whether there may be guards besides those that were last seen."""
        index = self._topology.label_index(cluster)
        if index is None or not index.knows_kinds:
            return True
        return bool(_inside(namespace, [*index.unwatched(cluster), *self._written_in(cluster)]))

    def may_be_guarded(self, workspace: WorkspaceInfo) -> bool:
        """Whether the Workspace object itself may have a guard."""
        guarded = {item.meta.uid for item in self.last_seen(workspace.parent)}
        return workspace.uid in guarded or self.may_have_more(workspace.parent)

    def any_near(self, cluster: str) -> bool:
        """False only if the indexes vouch that there is no guard in the cluster, below it, or on its Workspace."""
        return (
            bool(self.last_seen(cluster))
            or self.may_have_more(cluster)
            or cluster in self.branches(cluster)
            or any(map(self.may_be_guarded, self._topology.claimants(cluster)))
        )

    def unread_shards(self, cluster: str) -> set[str]:
        """The shards that could hide a guard in the cluster or below it."""
        return {shard for name in self._clusters_from(cluster) for shard in self._topology.unread_shards(name)}

    def branches(self, cluster: str) -> Branches:
        """The Workspaces at any depth below the cluster that may have a guard in or below the cluster that they claim.

        kcp deletes that cluster whether or not it is the Workspace's own, so a claim counts here without proof.
        """
        if not self._topology.children(cluster):
            return {}
        suspects = {name for name, _ in self._recent}.union(self._topology.claimed_paths())
        for index in self._topology.label_indexes():
            suspects.update((*index.guarded_clusters, *index.unwatched_clusters()) if index else [EVERYWHERE])
        found: dict[str, list[WorkspaceInfo]] = defaultdict(list)
        if EVERYWHERE in suspects:
            workspaces = (child for name in self._clusters_from(cluster) for child in self._children(name))
        else:
            clusters = walk(suspects, lambda name: (workspace.parent for workspace in self._claimants(name)))
            workspaces = (workspace for name in clusters for workspace in self._claimants(name))
        for workspace in workspaces:
            found[workspace.parent].append(workspace)
        return found

    async def look(
        self,
        cluster: str,
        namespace: str = "",
        *,
        confirm: bool = False,
        swept: Callable[[Resource | None], bool] = lambda _: True,
    ) -> FoundGuards:
        """With `confirm`, the kinds in which guards were last seen are listed too.

        `swept` tells the kinds that the DELETE would take whole. None stands for the kinds of a dead APIService.
        """
        index = self._topology.label_index(cluster)
        guards = {item.meta.uid: item for item in self.last_seen(cluster) if namespace in ("", item.meta.namespace)}
        if index and index.has_listed_kinds and self._topology.is_inactive(cluster):
            return FoundGuards([*guards.values()], index.resources(cluster), set())  # kcp takes no write there either
        resources, doubted, unread = await self._kinds(cluster, index)
        if index:
            unread = unread | index.dead_apis if swept(None) else unread - index.dead_apis
        written = self._written_in(cluster)
        resources = [*resources, *written]
        unvouched = {str(one) for one in _inside(namespace, [*doubted, *written])}
        slots = asyncio.Semaphore(PARALLEL_LISTS)

        async def refresh(name: str) -> None:
            versions = [one for one in resources if str(one) == name]
            needed = name in unvouched and not (index and any(_can_do_without(index, one, swept) for one in versions))
            try:
                async with asyncio.timeout(_NEEDED_LIST_SECONDS if needed else _LIST_SECONDS), slots:
                    listed = await self._list(cluster, versions, namespace)
            except (StatusError, TimeoutError) as error:
                throttled = isinstance(error, StatusError) and error.code == 429  # which says nothing about the kind
                if needed or (throttled and name in unvouched):
                    unread.add(name)
                return
            if listed is not None:
                for uid in [uid for uid, item in guards.items() if str(item.resource) == name]:
                    del guards[uid]
                guards.update((item.meta.uid, item) for item in listed)

        await asyncio.gather(*map(refresh, unvouched | {str(item.resource) for item in guards.values() if confirm}))
        return FoundGuards([*guards.values()], resources, unread)

    async def _kinds(self, cluster: str, index: LabelIndex | None) -> tuple[list[Resource], list[Resource], set[str]]:
        """The cluster's kinds, those for which no watch vouches, and the APIs that did not say which they have."""
        if index and index.knows_kinds:
            return index.resources(cluster), index.unwatched(cluster), set()
        try:
            kinds = await served_kinds(await self._topology.locate(cluster), kcp.prefix_of(cluster))
        except StatusError:
            return index.resources(cluster) if index else [], [], {"discovery"}
        return kinds.resources, [one for one in kinds.resources if str(one) not in EVENTS], set(kinds.unread)

    async def _list(self, cluster: str, versions: Iterable[Resource], namespace: str) -> list[Item] | None:
        """None if the cluster serves none of these versions of a kind."""
        backend, selection = await self._topology.locate(cluster), Selection(namespace, GUARD_LABEL)
        for resource in versions:
            if (listed := await list_kind(backend, kcp.prefix_of(cluster), resource, selection)) is not None:
                return listed
        return None

    def _written_in(self, cluster: str) -> list[Resource]:
        return [resource for name, resource in self._recent if name == cluster]

    def _clusters_from(self, cluster: str) -> Iterator[str]:
        return walk([cluster], lambda name: (child.claim for child in self._children(name)))

    def _children(self, cluster: str) -> Iterator[WorkspaceInfo]:
        return (child for child in self._topology.children(cluster).values() if child.claim and not child.deleted)

    def _claimants(self, cluster: str) -> Iterator[WorkspaceInfo]:
        return (workspace for workspace in self._topology.claimants(cluster) if not workspace.deleted)


def _can_do_without(index: LabelIndex, resource: Resource, swept: Callable[[Resource | None], bool]) -> bool:
    """A broken CRD must not stop every delete near it. But nothing that has never been read may be swept."""
    return index.is_broken(resource) and (index.has_listed(resource) or not swept(resource))


def _inside(namespace: str, resources: Iterable[Resource]) -> list[Resource]:
    """An APIBinding names neither the kind nor the scope of what it provides."""
    return [resource for resource in resources if not namespace or resource.namespaced or not resource.kind]
