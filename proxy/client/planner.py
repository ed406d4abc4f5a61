"""Works out all the objects that a DELETE would remove, by listing everything. It reads only metadata."""

import asyncio
import time
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass, field

from authz.guards.graph import GUARD_LABEL, Plan, PlannedObject
from proxy.api import kcp
from proxy.api.tenancy import parse_workspace
from proxy.client.ancestry import secrets_of_other_types
from proxy.client.backend import Backend
from proxy.client.cascade import Cascade, Dependencies, KnownObjects
from proxy.client.inventory import CLUSTERS, Inventory, Item, Resource, take_inventory
from routing.apierrors import StatusError

WORKSPACES = Resource("tenancy.kcp.io", "v1alpha1", "workspaces")

# Finds the server that has a cluster. The empty name stands for a plain Kubernetes cluster.
Locate = Callable[[str], Awaitable[Backend]]


def planned_object(cluster: str, item: Item) -> PlannedObject:
    meta = item.meta
    return PlannedObject(
        cluster,
        str(item.resource),
        meta.namespace,
        meta.name,
        meta.uid,
        meta.labels,
        meta.annotations,
        terminating=bool(meta.deletion_timestamp),
        managers=tuple(dict.fromkeys(entry.manager for entry in meta.managed_fields)),
    )


def graph_of(cluster: str, targets: Sequence[Item], cascade: Cascade) -> list[PlannedObject]:
    """The targets, and after them all that they would take in their cluster."""
    planned = {target.meta.uid: planned_object(cluster, target) for target in targets}
    found = [*planned.values()]
    for target in found:
        target.terminating = target.uid in cascade.moot
    for one in found:  # which grows as this goes
        for item in cascade.takes.get(one.uid, ()):
            if item.meta.uid not in planned:
                planned[item.meta.uid] = planned_object(cluster, item)
                found.append(planned[item.meta.uid])
            one.takes.append(planned[item.meta.uid])
    return found


async def plan(locate: Locate, cluster: str, targets: Sequence[Item], policy: str) -> Plan:
    builder = _GraphBuilder(locate)
    inventory = await builder.read(cluster, targets[0].meta.namespace)
    return Plan(await builder.follow(cluster, inventory, targets, policy), time.time(), builder.unread)


@dataclass
class _GraphBuilder:
    locate: Locate
    unread: dict[str, str] = field(default_factory=dict)
    _visited: set[str] = field(default_factory=set)
    _slots: asyncio.Semaphore = field(default_factory=lambda: asyncio.Semaphore(4))

    async def read(self, cluster: str, namespace: str = "") -> Inventory:
        async with self._slots:
            try:
                inventory = await take_inventory(await self.locate(cluster), kcp.prefix_of(cluster), namespace)
            except StatusError as error:
                inventory = Inventory([], [], {"its content": error}, {})
        self.unread |= {_in_cluster(what, cluster): error.message for what, error in inventory.unread.items()}
        return inventory

    async def follow(
        self, cluster: str, inventory: Inventory, targets: Sequence[Item], policy: str
    ) -> list[PlannedObject]:
        """The targets, with all that they would remove in this cluster and in the workspaces that are among those."""
        if not targets:
            return []
        read = [resource for resource in inventory.resources if str(resource) not in inventory.unread]
        not_tokens = await secrets_of_other_types(await self.locate(cluster), kcp.prefix_of(cluster), inventory.items)
        objects = KnownObjects([*inventory.items, *targets], read, inventory.bound, not_tokens)
        # A large plan takes long enough to hold up other requests.
        graph = await asyncio.to_thread(
            lambda: graph_of(cluster, targets, Dependencies(objects).cascade(targets, policy))
        )
        cluster_scoped = {str(resource) for resource in inventory.resources if not resource.namespaced}
        anywhere = [_in_cluster(what, cluster) for what in inventory.unread]
        in_namespaces = [_in_cluster(what, cluster) for what in inventory.unread if what not in cluster_scoped]
        for planned in graph:
            planned.unread = in_namespaces if planned.namespace else anywhere
        await asyncio.gather(*(self._add_content(one) for one in graph if one.resource == str(WORKSPACES)))
        return graph[: len(targets)]

    async def _read_workspace(self, workspace: PlannedObject) -> bytes | None:
        try:
            backend = await self.locate(workspace.cluster)
            return await backend.call("GET", kcp.prefix_of(workspace.cluster) + WORKSPACES.path(name=workspace.name))
        except StatusError as error:
            if error.code != 404:
                self.unread[str(workspace)] = error.message
                workspace.unread = [*workspace.unread, str(workspace)]
            return None

    async def _add_content(self, workspace: PlannedObject) -> None:
        async with self._slots:
            raw = None if workspace.terminating else await self._read_workspace(workspace)
        known = parse_workspace(raw) if raw else None
        if not known or not known.cluster or known.cluster in self._visited:
            return
        self._visited.add(known.cluster)
        workspace.terminators = known.terminators
        inventory = await self.read(known.cluster)
        workspace.unread = [*workspace.unread, *(_in_cluster(what, known.cluster) for what in inventory.unread)]
        tops = [
            item
            for item in inventory.items
            if not item.meta.namespace and (str(item.resource) != CLUSTERS or GUARD_LABEL in item.meta.labels)
        ]
        workspace.takes += await self.follow(known.cluster, inventory, tops, "Background")


def _in_cluster(what: str, cluster: str) -> str:
    return f"{what} in cluster {cluster}" if cluster else what
