"""Works out all the objects that a DELETE would remove, by listing everything. It reads only metadata."""

import asyncio
import time
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass, field

from authz.guards.graph import GUARD_LABEL, Plan, PlannedObject
from proxy.api import kcp
from proxy.api.logicalcluster import parse_cluster
from proxy.api.objects import CLUSTERS, WORKSPACES, Item
from proxy.api.tenancy import WorkspaceInfo, is_cluster_name, parse_workspace
from proxy.api.walk import walk
from proxy.cascade.ancestry import known_objects
from proxy.cascade.inventory import Inventory, Selection, take_inventory
from proxy.cascade.rules import Cascade, Dependencies
from proxy.client.backend import Backend
from proxy.client.metadata import read_if_present
from routing.apierrors import StatusError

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
    items = walk(targets, lambda item: cascade.takes.get(item.meta.uid, ()), lambda item: item.meta.uid)
    planned = {item.meta.uid: planned_object(cluster, item) for item in items}
    for target in targets:
        planned[target.meta.uid].terminating = target.meta.uid in cascade.moot
    for uid, one in planned.items():
        one.takes += (planned[item.meta.uid] for item in cascade.takes.get(uid, ()))
    return [*planned.values()]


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
                backend = await self.locate(cluster)
                inventory = await take_inventory(backend, kcp.prefix_of(cluster), Selection(namespace))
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
        backend, items = await self.locate(cluster), [*inventory.items, *targets]
        objects = await known_objects(backend, kcp.prefix_of(cluster), items, read, inventory.bound)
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

    async def _read_workspace(self, planned: PlannedObject) -> WorkspaceInfo | None:
        """None unless it has a cluster. One that is not its own is never listed, so a plan shows nothing of it."""
        path = kcp.tenancy_path(planned.cluster, "workspaces", planned.name)
        raw = await read_if_present(await self.locate(planned.cluster), path, planned.name)
        if raw is None or not (claim := (workspace := parse_workspace(raw)).claim):
            return None
        if is_cluster_name(claim):
            if (raw := await read_if_present(await self.locate(claim), kcp.cluster_path(claim), "cluster")) is None:
                return None
            if parse_cluster(raw, None).owner_uid == workspace.uid:
                return workspace
        raise StatusError(409, "it claims a cluster whose spec.owner does not name it")

    async def _add_content(self, workspace: PlannedObject) -> None:
        try:
            async with self._slots:
                known = None if workspace.terminating else await self._read_workspace(workspace)
        except StatusError as error:
            self.unread[str(workspace)] = error.message
            workspace.unread = [*workspace.unread, str(workspace)]
            return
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
