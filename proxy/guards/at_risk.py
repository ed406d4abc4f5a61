"""Finds the guarded objects that a DELETE would remove. It reads upward from the guards, and nothing else."""

import asyncio
import time
from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import NamedTuple

import msgspec

from authz.guards.graph import GUARD_LABEL, Plan, PlannedObject
from authz.guards.verdicts import cannot_read
from proxy.api.objects import BINDINGS, CLUSTERS, NAMESPACES, WORKSPACES, Item, MetaWithOwners, Resource
from proxy.api.tenancy import WorkspaceInfo
from proxy.api.walk import walk
from proxy.cascade.ancestry import Ancestry
from proxy.cascade.planner import graph_of, planned_object
from proxy.cascade.rules import Dependencies, KnownObjects, has_effect, principal_of
from proxy.guards.guarded_objects import Branches, GuardedObjects
from proxy.guards.topology import Topology, is_path
from routing.apierrors import StatusError, excerpt, unavailable
from routing.requestinfo import CRDS

_PARALLEL_CLUSTERS = 4


class UnconfirmedClaimError(StatusError):
    """It names nothing, since the cluster may be another tenant's. For the same reason no approval counts."""

    def __init__(self) -> None:
        super().__init__(
            409,
            "a guard may be affected by a Workspace that claims a cluster which does not name it as its owner. If the "
            "cluster is the Workspace's own, set spec.owner.uid of its LogicalCluster back to the Workspace's UID; "
            "otherwise ask an operator",
        )


class DeleteRequest(NamedTuple):
    cluster: str
    targets: Sequence[Item]  # of one kind, in one namespace
    policy: str  # its propagationPolicy

    @property
    def namespace(self) -> str:
        return self.targets[0].meta.namespace

    @property
    def resource(self) -> str:
        return str(self.targets[0].resource)

    @property
    def guarded_targets(self) -> list[Item]:
        return [target for target in self.targets if GUARD_LABEL in target.meta.labels]

    def could_take(self, item: Item) -> bool:
        """Judged by the item alone, so that most guards cost no read."""
        if item.meta.deletion_timestamp:
            return False
        if self.namespace:
            return item.meta.namespace == self.namespace and bool(item.meta.owner_references or principal_of(item))
        siblings = self.resource == str(item.resource) == str(WORKSPACES)
        return not siblings or bool(item.meta.owner_references)

    def sweeps(self, resource: Resource | None) -> bool:
        """Whether it would take every object of a kind, in some namespace at least. None stands for any kind."""
        if self.resource == CRDS:
            return resource is not None and any(target.meta.name == str(resource) for target in self.targets)
        if self.resource == NAMESPACES:
            return resource is None or resource.namespaced
        return self.resource in (BINDINGS, CLUSTERS)


class AtRisk:
    def __init__(self, topology: Topology, guarded_objects: GuardedObjects) -> None:
        self._topology = topology
        self._guarded_objects = guarded_objects

    def concerns_guards(self, request: DeleteRequest) -> bool:
        """False only if the DELETE can take no guarded object. It reads nothing."""
        if request.resource == CLUSTERS and (
            any(map(self._guarded_objects.may_be_guarded, self._topology.claimants(request.cluster)))
            or self._guarded_objects.unread_shards(request.cluster)
        ):
            return True
        targets = [target for target in request.targets if has_effect(target, request.policy)]
        return bool(targets) and (
            any(GUARD_LABEL in target.meta.labels for target in targets)
            or any(map(request.could_take, self._guarded_objects.last_seen(request.cluster)))
            or self._guarded_objects.may_have_more(request.cluster, request.namespace)
            or bool(self._exposed_workspaces(request, self._branches(request)))
        )

    async def plan(self, request: DeleteRequest) -> Plan:
        """A plan that has every guarded object that the DELETE would remove, and few others."""
        cluster, targets, branches = request.cluster, request.targets, self._branches(request)
        seen = await self._guarded_objects.look(cluster, request.namespace, swept=request.sweeps)
        unread = seen.unread
        if not request.namespace:
            unread |= _shard_names(self._topology.unread_shards(cluster))  # the cache may lack its Workspaces
        ancestry = Ancestry(await self._topology.locate(cluster), cluster, [*seen.resources, targets[0].resource])
        ancestry.remember(targets)

        exposed = self._exposed_workspaces(request, branches)
        starts = [*filter(request.could_take, seen.guards)]
        starts += [_as_item(workspace) for workspace in exposed if not workspace.has_owners]
        starts += await ancestry.current([_as_item(workspace) for workspace in exposed if workspace.has_owners])
        unread.update(ancestry.unread.values())  # the cache does not say who owns a Workspace
        at_risk = await _at_risk(ancestry, request, starts)
        if not at_risk:
            return Plan([], time.time(), dict.fromkeys(unread, ""))

        objects = await ancestry.whole([*await ancestry.current(at_risk), *targets])
        graph = graph_of(cluster, targets, Dependencies(objects).cascade(targets, request.policy))
        roots = graph[: len(targets)]
        taken = _taken(roots)
        unread |= _in_the_way(request, objects, ancestry, {item.meta.uid for item in at_risk} - taken.keys())
        slots = asyncio.Semaphore(_PARALLEL_CLUSTERS)
        for more in await asyncio.gather(
            *(self._add_content(taken[one.uid], one, branches, slots) for one in exposed if one.uid in taken)
        ):
            unread |= more
        return Plan(roots, time.time(), dict.fromkeys(unread, ""))

    async def is_doomed(self, cluster: str, item: Item) -> bool:
        """Whether deletions that are under way already would take the object."""
        seen = await self._guarded_objects.look(cluster, item.meta.namespace, swept=lambda _: False)
        ancestry = Ancestry(await self._topology.locate(cluster), cluster, seen.resources)
        objects = await ancestry.whole([item])
        if unread := seen.unread.union(ancestry.unread.values()):
            raise unavailable(f"{item} is guarded, and {cannot_read(unread)}; try again")
        return Dependencies(objects).is_going(item)

    def _branches(self, request: DeleteRequest) -> Branches:
        return {} if request.namespace else self._guarded_objects.branches(request.cluster)

    def _exposed_workspaces(self, request: DeleteRequest, branches: Branches) -> list[WorkspaceInfo]:
        """The Workspaces that lead to guards, and that the DELETE could take. Only an owner can take a sibling."""
        named = {target.meta.uid for target in request.targets}
        return [
            workspace
            for workspace in branches.get(request.cluster, ())
            if request.resource != str(WORKSPACES) or workspace.uid in named or workspace.has_owners
        ]

    async def _add_content(
        self, planned: PlannedObject, workspace: WorkspaceInfo, branches: Branches, slots: asyncio.Semaphore
    ) -> set[str]:
        """A Workspace takes all that is in and below it. Returns the shards and APIs that could not be read."""
        if shards := self._guarded_objects.unread_shards(workspace.claim):
            return _shard_names(shards)

        def clusters_from(tops: Iterable[str]) -> set[str]:
            return {*walk(tops, lambda cluster: (child.claim for child in branches.get(cluster, ())))}

        clusters, unread = clusters_from([workspace.claim]), set[str]()
        inside = (workspace, *(child for cluster in clusters for child in branches.get(cluster, ())))
        claims = {one.claim for one in inside if not one.cluster}
        foreign = clusters_from(claims)
        if any(map(is_path, claims)) or any(map(self._guarded_objects.last_seen, foreign)):
            raise UnconfirmedClaimError

        async def add(cluster: str) -> bool:
            async with slots:
                seen = await self._guarded_objects.look(cluster, confirm=True)
            if cluster in foreign:
                unread.update("a cluster that a Workspace claims" for _ in seen.unread)
                return bool(seen.guards)
            planned.takes.extend(planned_object(cluster, item) for item in seen.guards)
            unread.update(f"{api} in cluster {cluster}" for api in seen.unread)
            return False

        if any(await asyncio.gather(*map(add, clusters))):
            raise UnconfirmedClaimError
        return unread


async def _at_risk(ancestry: Ancestry, request: DeleteRequest, starts: Sequence[Item]) -> list[Item]:
    """The guarded targets, and the starts that depend on a target or on an object that could not be read."""
    found = request.guarded_targets
    if starts:
        above = await (ancestry.within_namespace if request.namespace else ancestry.whole)(starts)
        dependencies = Dependencies(replace(above, items=[*above.items, *request.targets]))
        unknown = (item for item in above.items if item.key in ancestry.unread)
        below = {item.meta.uid for item in dependencies.below([*request.targets, *unknown])}
        found += (item for item in starts if item.meta.uid in below)
    return found


def _in_the_way(request: DeleteRequest, objects: KnownObjects, ancestry: Ancestry, spared: set[str]) -> set[str]:
    """The APIs of the objects that could not be read, if one of the spared objects might go because of them."""
    unknown = [item for item in objects.items if not item.resource.version]
    if not unknown:
        return set()
    # The worst case: the DELETE takes each one that is within its reach, and the others are terminating already.
    in_reach = [item for item in unknown if request.namespace in ("", item.meta.namespace)]
    terminating = [
        Item(item.resource, msgspec.structs.replace(item.meta, deletion_timestamp="unknown"))
        for item in unknown
        if item not in in_reach
    ]
    dependencies = Dependencies(replace(objects, items=[*objects.items, *terminating]))
    targets = [*request.targets, *in_reach]
    worst = graph_of(request.cluster, targets, dependencies.cascade(targets, "Foreground"))[: len(targets)]
    return {ancestry.unread[item.key] for item in unknown} if spared & _taken(worst).keys() else set()


def _shard_names(shards: Iterable[str]) -> set[str]:
    return {f"shard {excerpt(name)}" for name in shards}


def _taken(targets: Iterable[PlannedObject]) -> dict[str, PlannedObject]:
    return {planned.uid: planned for target in targets for planned in target.cascade()}


def _as_item(workspace: WorkspaceInfo) -> Item:
    return Item(WORKSPACES, MetaWithOwners(workspace.name, uid=workspace.uid))
