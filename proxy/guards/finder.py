"""Finds the guarded objects that a DELETE would remove. It reads upward from the guards, and nothing else."""

import asyncio
import time
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

import msgspec

from authz.guards.graph import GUARD_LABEL, Plan, PlannedObject
from authz.guards.verdicts import cannot_read
from proxy.api.tenancy import WorkspaceInfo
from proxy.client.ancestry import Ancestry
from proxy.client.cascade import Dependencies, KnownObjects, has_effect, principal_of
from proxy.client.inventory import BINDINGS, CLUSTERS, NAMESPACES, Item, MetaWithOwners, Resource
from proxy.client.planner import WORKSPACES, graph_of, planned_object
from proxy.guards.survey import Survey
from proxy.guards.topology import Topology
from routing.apierrors import excerpt, unavailable
from routing.requestinfo import CRDS

_PARALLEL_CLUSTERS = 4

Branches = Mapping[str, Iterable[WorkspaceInfo]]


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


class Finder:
    def __init__(self, topology: Topology, survey: Survey) -> None:
        self._topology = topology
        self._survey = survey

    def concerns_guards(self, request: DeleteRequest) -> bool:
        """False only if the DELETE can take no guarded object. It reads nothing."""
        targets = [target for target in request.targets if has_effect(target, request.policy)]
        return bool(targets) and (
            any(GUARD_LABEL in target.meta.labels for target in targets)
            or any(map(request.could_take, self._survey.last_seen(request.cluster)))
            or self._survey.may_have_more(request.cluster, request.namespace)
            or bool(self._exposed_workspaces(request, self._branches(request)))
        )

    def knows_of_guards(self, cluster: str) -> bool:
        """Whether a guard has been seen in the cluster or below it."""
        indexes = filter(None, self._topology.label_indexes())
        return any(
            name == cluster or any(above.parent == cluster for above in self._topology.workspaces_above(name))
            for index in indexes
            for name in index.guarded_clusters
        )

    async def plan(self, request: DeleteRequest) -> Plan:
        """A plan that has every guarded object that the DELETE would remove, and few others."""
        cluster, targets, branches = request.cluster, request.targets, self._branches(request)
        seen = await self._survey.look(cluster, request.namespace, swept=request.sweeps)
        unread = {api for api, kind in seen.unread.items() if seen.guards and request.sweeps(kind)}
        if request.resource == str(WORKSPACES):
            unread |= _shard_names(self._topology.unread_shards(cluster))  # the cache may lack these Workspaces
        ancestry = Ancestry(await self._topology.locate(cluster), cluster, [*seen.resources, targets[0].resource])
        ancestry.remember(targets)

        exposed = self._exposed_workspaces(request, branches)
        starts = [*filter(request.could_take, seen.guards)]
        starts += [_as_item(workspace) for workspace in exposed if not workspace.has_owners]
        starts += await ancestry.current([_as_item(workspace) for workspace in exposed if workspace.has_owners])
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
        index = self._topology.label_index(cluster)
        ancestry = Ancestry(await self._topology.locate(cluster), cluster, index.resources(cluster) if index else ())
        objects = await ancestry.whole([item])
        if ancestry.unread:
            raise unavailable(f"{item} is guarded, and {cannot_read({*ancestry.unread.values()})}; try again")
        return Dependencies(objects).is_going(item)

    def _branches(self, request: DeleteRequest) -> Branches:
        named = [target.meta.name for target in request.targets if request.resource == str(WORKSPACES)]
        return {} if request.namespace else self._survey.branches(request.cluster, named)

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
        if workspace.cluster and (shards := self._survey.unread_shards(workspace.cluster)):
            return _shard_names(shards)
        clusters, unread = [workspace.cluster], set[str]()
        for cluster in clusters:  # which grows as this goes
            clusters += (child.cluster for child in branches.get(cluster, ()))

        async def add(cluster: str) -> None:
            async with slots:
                seen = await self._survey.look(cluster, confirm=True)
            planned.takes.extend(planned_object(cluster, item) for item in seen.guards)
            if seen.guards or seen.never_read:
                unread.update(f"{api} in cluster {cluster}" for api in seen.unread)

        await asyncio.gather(*map(add, filter(None, clusters)))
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
