"""Where the guards are: from the label indexes, and from kcp for the kinds that those cannot vouch for."""

import asyncio
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping
from typing import NamedTuple

from cachetools import TTLCache

from authz.guards.graph import GUARD_LABEL
from proxy.api import kcp
from proxy.api.tenancy import WorkspaceInfo
from proxy.client.backend import BackendError
from proxy.client.inventory import Item, Resource, list_items, served_resources
from proxy.guards.label_index import EVERYWHERE
from proxy.guards.topology import Topology
from routing.apierrors import StatusError

_RECENT_SECONDS = 5  # time for a write to be made, and for its watch to bring it to the index
_LIST_SECONDS = 5.0
_NEEDED_LIST_SECONDS = 20.0  # for a list without which the DELETE is refused; a webhook has 30 s in all
_PARALLEL = 16


class FoundGuards(NamedTuple):
    guards: list[Item]
    resources: list[Resource]  # the kinds of their cluster
    unread: Mapping[str, Resource | None]  # the APIs that have never been read, each with its kind if that is known
    never_read: bool  # the cluster does not answer and was never indexed, so it may have guards besides these


class Survey:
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

    def unread_shards(self, cluster: str) -> set[str]:
        """The shards that could hide a guard in the cluster or below it."""
        return {shard for name in self._all_below(cluster) for shard in self._topology.unread_shards(name)}

    def branches(self, cluster: str, named: Iterable[str]) -> Mapping[str, Iterable[WorkspaceInfo]]:
        """The Workspaces at any depth below the cluster that may have a guard in or below them, by their parents.

        A shard without a Shard object has no index, so the trees of the `named` children are searched for such shards.
        """
        if not (children := self._topology.children(cluster)):
            return {}
        suspects = {name for name, _ in self._recent}
        tops = (children[name].cluster for name in named if name in children)
        suspects.update(top for top in tops if top and self.unread_shards(top))
        for index in self._topology.label_indexes():
            suspects.update((*index.guarded_clusters, *index.unwatched_clusters()) if index else [EVERYWHERE])
        if EVERYWHERE in suspects:
            return self._all_below(cluster)
        found: dict[str, dict[str, WorkspaceInfo]] = defaultdict(dict)
        for suspect in suspects:
            for workspace in self._topology.workspaces_above(suspect):
                if workspace.deleted or workspace.name in found[workspace.parent]:
                    break
                found[workspace.parent][workspace.name] = workspace
        return {parent: by_name.values() for parent, by_name in found.items()}

    async def look(
        self,
        cluster: str,
        namespace: str = "",
        *,
        confirm: bool = False,
        swept: Callable[[Resource], bool] = lambda _: True,
    ) -> FoundGuards:
        """With `confirm`, the kinds in which guards were last seen are listed too.

        `swept` tells the kinds that the DELETE would take whole, and that are therefore worth a longer wait.
        """
        index, seen = self._topology.label_index(cluster), self.last_seen(cluster)
        unread: dict[str, Resource | None] = {}
        never_read = False
        if index and index.knows_kinds:
            resources, doubted = index.resources(cluster), index.unwatched(cluster)
            unread |= dict.fromkeys(index.undiscovered)
        else:
            try:
                resources, failed = await served_resources(await self._topology.locate(cluster), kcp.prefix_of(cluster))
            except StatusError as error:
                resources, failed = index.resources(cluster) if index else [], {"discovery": error}
                never_read = index is not None and not index.has_listed_kinds
            doubted = [*resources]
            unread |= dict.fromkeys(failed)
        written = self._written_in(cluster)
        resources = [*resources, *written]
        guards = {item.meta.uid: item for item in seen if namespace in ("", item.meta.namespace)}
        names = {str(one) for one in _inside(namespace, [*doubted, *written])}
        names |= {str(item.resource) for item in guards.values() if confirm}
        slots = asyncio.Semaphore(_PARALLEL)

        async def refresh(name: str) -> None:
            versions = [one for one in resources if str(one) == name]
            known = bool(index and any(map(index.has_listed, versions)))
            needed = not known and swept(versions[0])
            try:
                async with slots, asyncio.timeout(_NEEDED_LIST_SECONDS if needed else _LIST_SECONDS):
                    listed = await self._list(cluster, versions, namespace)
            except (StatusError, TimeoutError):
                if not known:
                    unread[name] = versions[0]
                return
            if listed is not None:
                for uid in [uid for uid, item in guards.items() if str(item.resource) == name]:
                    del guards[uid]
                guards.update((item.meta.uid, item) for item in listed)

        await asyncio.gather(*map(refresh, names))
        return FoundGuards([*guards.values()], resources, unread, never_read)

    async def _list(self, cluster: str, versions: Iterable[Resource], namespace: str) -> list[Item] | None:
        """None if the cluster serves none of these versions of a kind."""
        for resource in versions:
            try:
                backend, prefix = await self._topology.locate(cluster), kcp.prefix_of(cluster)
                return await list_items(backend, prefix, resource, namespace, labelSelector=GUARD_LABEL)
            except BackendError as error:
                if error.code != 404:
                    raise
        return None

    def _written_in(self, cluster: str) -> list[Resource]:
        return [resource for name, resource in self._recent if name == cluster]

    def _all_below(self, cluster: str) -> dict[str, list[WorkspaceInfo]]:
        found: dict[str, list[WorkspaceInfo]] = {}
        parents = [cluster]
        for parent in parents:  # which grows as this goes
            found[parent] = [child for child in self._topology.children(parent).values() if not child.deleted]
            parents += (child.cluster for child in found[parent] if child.cluster and child.cluster not in found)
        return found


def _inside(namespace: str, resources: Iterable[Resource]) -> list[Resource]:
    return [resource for resource in resources if resource.namespaced or not namespace]
