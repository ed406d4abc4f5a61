"""Works out all the objects that a DELETE would remove. It lists only metadata, and writes nothing."""

import asyncio
import time
from collections import defaultdict
from collections.abc import Awaitable, Callable, Iterator
from dataclasses import dataclass, field

from authz.guards.graph import Plan, PlannedObject
from proxy.api import kcp
from proxy.api.decoding import decode
from proxy.api.tenancy import parse_workspace
from proxy.client.backend import Backend
from proxy.client.inventory import BINDINGS, Described, Inventory, Item, Resource, take_inventory
from routing.apierrors import StatusError
from routing.requestinfo import CRDS

WORKSPACES = Resource("tenancy.kcp.io", "v1alpha1", "workspaces")
CLUSTERS = "logicalclusters.core.kcp.io"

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


async def read_item(backend: Backend, cluster: str, resource: Resource, namespace: str, name: str) -> Item:
    answer = await backend.call("GET", kcp.prefix_of(cluster) + resource.path(namespace, name), accept=kcp.METADATA)
    return Item(resource, decode(answer, Described).metadata)


async def plan(locate: Locate, cluster: str, targets: list[Item], *, orphan: bool = False) -> Plan:
    builder = _GraphBuilder(locate)
    namespaces = {target.meta.namespace for target in targets}
    contents = await builder.read(cluster, namespaces.pop() if len(namespaces) == 1 else "")
    roots = [contents.add_to_plan(target) for target in targets]
    for root, target in zip(roots, targets, strict=True):
        root.terminating |= contents.is_deleted_anyway(target)
    await builder.follow(contents, orphaning=set(roots) if orphan else set())
    return Plan(roots, time.time(), builder.unread)


class _ClusterContent:
    """One cluster's objects, and which of them are in the plan so far."""

    def __init__(self, cluster: str, inventory: Inventory) -> None:
        self.cluster = cluster
        self.items = {item.meta.uid: item for item in inventory.items}
        self.bound = inventory.bound
        self.planned: dict[str, PlannedObject] = {}
        self.unfollowed: list[PlannedObject] = []
        self._kinds = {
            (resource.group, resource.kind) for resource in inventory.resources if str(resource) not in inventory.unread
        }
        self.by_namespace, self.by_resource, self._by_owner = (defaultdict[str, list[Item]](list) for _ in range(3))
        for item in inventory.items:
            self.by_namespace[item.meta.namespace].append(item)
            self.by_resource[str(item.resource)].append(item)
            for owner in item.meta.owner_references:
                self._by_owner[owner.uid].append(item)

    def add_to_plan(self, item: Item) -> PlannedObject:
        """Adds an object to the plan, unless it is there already."""
        if item.meta.uid not in self.planned:
            self.planned[item.meta.uid] = planned_object(self.cluster, item)
            self.unfollowed.append(self.planned[item.meta.uid])
        return self.planned[item.meta.uid]

    def dependents(self, owner: PlannedObject) -> Iterator[Item]:
        """The owner's dependents that the garbage collector would delete, because they have no other owner that stays.

        A dependent with two owners in the plan is found when the second of them has been added.
        """
        for item in self._by_owner.get(owner.uid, ()):
            if not any(
                other.uid not in self.planned and self._keeps_dependents(other.uid)
                for other in item.meta.owner_references
            ):
                yield item

    def is_deleted_anyway(self, target: Item) -> bool:
        """Whether the target will be deleted anyway: its namespace or CRD is terminating, or its owners are gone."""
        containers = (("namespaces", target.meta.namespace), (CRDS, str(target.resource)))
        if any(
            i.meta.name == name and i.meta.deletion_timestamp
            for kind, name in containers
            for i in self.by_resource[kind]
        ):
            return True
        owners = target.meta.owner_references
        return bool(owners) and all(
            (owner.api_version.rpartition("/")[0], owner.kind) in self._kinds and not self._keeps_dependents(owner.uid)
            for owner in owners
        )

    def _keeps_dependents(self, uid: str) -> bool:
        # A deleted owner that waits for a finalizer keeps its dependents, unless it was deleted in the foreground.
        item = self.items.get(uid)
        return item is not None and not (item.meta.deletion_timestamp and "foregroundDeletion" in item.meta.finalizers)


@dataclass
class _GraphBuilder:
    locate: Locate
    unread: dict[str, str] = field(default_factory=dict)
    _visited: set[str] = field(default_factory=set)
    _slots: asyncio.Semaphore = field(default_factory=lambda: asyncio.Semaphore(4))

    async def read(self, cluster: str, namespace: str = "") -> _ClusterContent:
        async with self._slots:
            try:
                inventory = await take_inventory(await self.locate(cluster), kcp.prefix_of(cluster), namespace)
            except StatusError as error:
                inventory = Inventory([], [], {"its content": error}, {})
        self.unread |= {
            f"{what} in cluster {cluster}" if cluster else what: e.message for what, e in inventory.unread.items()
        }
        return _ClusterContent(cluster, inventory)

    async def follow(self, contents: _ClusterContent, orphaning: set[PlannedObject]) -> None:
        """Adds all that the planned objects would remove, in this cluster and in the workspaces that are among them."""
        workspaces = []
        for count, planned in enumerate(contents.unfollowed, 1):  # add_to_plan appends to this list during the loop
            taken = [] if planned in orphaning else [*contents.dependents(planned)]
            if planned.resource == "namespaces":
                taken += contents.by_namespace[planned.name]
            elif planned.resource == CRDS:
                taken += contents.by_resource[planned.name]
            elif planned.resource == BINDINGS:
                taken += [
                    found
                    for bound in contents.bound.get(planned.name, ())
                    for found in contents.by_resource[str(bound)]
                ]
            elif planned.resource == CLUSTERS:
                taken += contents.by_namespace[""]
            elif planned.resource == str(WORKSPACES):
                workspaces.append(planned)
            planned.takes += map(contents.add_to_plan, taken)
            if count % 1000 == 0:
                await asyncio.sleep(0)  # let other requests run during a large plan
        await asyncio.gather(*map(self._add_workspace_content, workspaces))

    async def _read_workspace(self, workspace: PlannedObject) -> bytes | None:
        try:
            backend = await self.locate(workspace.cluster)
            return await backend.call("GET", kcp.prefix_of(workspace.cluster) + WORKSPACES.path(name=workspace.name))
        except StatusError as error:
            if error.code != 404:
                self.unread[str(workspace)] = error.message
            return None

    async def _add_workspace_content(self, workspace: PlannedObject) -> None:
        async with self._slots:
            raw = None if workspace.terminating else await self._read_workspace(workspace)
        cluster = parse_workspace(raw).cluster if raw else ""
        if not raw or not cluster or cluster in self._visited:
            return
        self._visited.add(cluster)
        workspace.terminators = tuple(decode(raw).get("status", {}).get("terminators") or ())
        contents = await self.read(cluster)
        workspace.takes += (
            contents.add_to_plan(item) for item in contents.by_namespace[""] if str(item.resource) != CLUSTERS
        )
        await self.follow(contents, set())
