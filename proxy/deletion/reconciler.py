"""Keeps a deleted workspace's content until its holding terminators have released.

All state is in the Workspace and the LogicalCluster, and every write is conditional on the version that was read.
So replicas need no leader, and a crash at any point loses nothing.
"""

import asyncio
from collections.abc import Collection
from enum import Enum, auto
from typing import Any

import msgspec
import structlog
from cachetools import LRUCache

from authz.patches import MERGE
from authz.status_rule import HELD_CONDITION
from proxy.api import kcp
from proxy.api.logicalcluster import Cluster, held_condition
from proxy.api.tenancy import HOLD_FINALIZER, WorkspaceInfo
from proxy.cache.fleet import Fleet
from proxy.cache.lookup import Located, indexed, read_cluster, read_type
from proxy.client.finalizers import set_finalizer
from proxy.telemetry.audit import AuditLog
from proxy.telemetry.metrics import Metrics
from routing.apierrors import StatusError
from routing.lifecycle import TERMINATING, Audience

_WORKERS = 8
_RETRY_SECONDS = 1.0

log = structlog.get_logger()


class Step(Enum):
    PROTECT = auto()  # put the finalizer on the Workspace
    BEGIN = auto()  # show the cluster to its holders
    LIFT = auto()  # take the finalizer off
    MISSED = auto()  # it was deleted unprotected


def next_step(workspace: WorkspaceInfo, cluster: Cluster | None, holders: Collection[str]) -> Step | None:
    """`holders` are the cluster's remaining terminators whose types ask for a hold."""
    protected = HOLD_FINALIZER in workspace.finalizers
    if cluster is None or not holders or (cluster.deleted and protected):
        return Step.LIFT if protected else None
    if not workspace.deleted:
        return None if protected or cluster.deleted else Step.PROTECT
    if not protected:
        return Step.MISSED if cluster.holders is None else None
    if cluster.phase != TERMINATING.phase or set(cluster.holders or ()) != set(holders):
        return Step.BEGIN
    return None


class Holds:
    def __init__(self, fleet: Fleet, metrics: Metrics, audit: AuditLog) -> None:
        self._fleet = fleet
        self._metrics = metrics
        self._audit = audit
        self._due: dict[str, None] = {}  # an ordered set, so it is bounded by the number of clusters
        self._busy: set[str] = set()
        self._changed = asyncio.Event()
        self._types_changed = asyncio.Event()
        self._warned: LRUCache[str, bool] = LRUCache(4096)
        fleet.cluster_listeners.append(self._consider)
        fleet.hold_listeners.append(self._types_changed.set)

    async def run(self) -> None:
        while not self._fleet.ready:
            await asyncio.sleep(0.02)
        async with asyncio.TaskGroup() as tasks:
            for _ in range(_WORKERS):
                tasks.create_task(self._work())
            while True:
                self._types_changed.clear()
                names = [name for shard in self._fleet.shards.values() for name in shard.workspace_of]
                for count, name in enumerate(names, 1):
                    self._consider(name)
                    if count % 500 == 0:
                        await asyncio.sleep(0)
                await self._types_changed.wait()

    def _consider(self, name: str) -> None:
        if self._fleet.ready and self._planned(name):
            self._due[name] = None
            self._changed.set()

    def _planned(self, name: str) -> tuple[Step, WorkspaceInfo, Located | None] | None:
        """What memory says is to be done."""
        workspace = self._fleet.workspace_of(name)
        if workspace is None:
            return None
        found = indexed(self._fleet.shards, name)
        cluster = found.cluster if found else None
        step = next_step(workspace, cluster, self._known_holders(cluster))
        return None if step is None or (step is Step.MISSED and name in self._warned) else (step, workspace, found)

    def _known_holders(self, cluster: Cluster | None) -> list[str]:
        terminators = cluster.terminators if cluster else ()
        return [name for name in terminators if (known := self._fleet.known_type(name)) and known.holds]

    async def _work(self) -> None:
        while True:
            name = next((name for name in self._due if name not in self._busy), None)
            if name is None:
                self._changed.clear()
                await self._changed.wait()
                continue
            del self._due[name]
            self._busy.add(name)
            try:
                await self._reconcile(name)
            except StatusError as error:
                if error.code not in (404, 409):  # these only say that someone else was quicker
                    log.warning("hold step failed; it will be tried again", cluster=name, error=error.message)
            except msgspec.DecodeError as error:
                log.warning(
                    "hold step got an unreadable answer; it will be tried again", cluster=name, error=str(error)
                )
            finally:
                self._busy.remove(name)
            # Whatever happened, look again: a failure, a write without effect and a stale view all end this way.
            asyncio.get_running_loop().call_later(_RETRY_SECONDS, self._consider, name)

    async def _reconcile(self, name: str) -> None:
        if (planned := self._planned(name)) is None:
            return
        step, workspace, found = planned
        if step is Step.MISSED:
            self._warned[name] = True
            self._done(step, workspace)
            return
        if step is Step.BEGIN:
            assert found is not None
            await self._begin(found, workspace)
            return
        # A lift cannot be undone, so nothing in memory is trusted for it. The write checks the Workspace's version.
        if step is Step.LIFT and not await self._may_lift(workspace):
            return
        parent = next((s for s in self._fleet.shards.values() if s.workspace_of.get(name) is workspace), None)
        if parent is not None:
            await set_finalizer(parent.backend, workspace, present=step is Step.PROTECT)
            self._done(step, workspace)

    async def _may_lift(self, workspace: WorkspaceInfo) -> bool:
        found = await read_cluster(self._fleet.shards, workspace.cluster)
        cluster = found.cluster if found else None
        return next_step(workspace, cluster, await self._read_holders(cluster)) is Step.LIFT

    async def _read_holders(self, cluster: Cluster | None) -> list[str]:
        holders = []
        for name in cluster.terminators if cluster else ():
            found = await read_type(self._fleet, Audience(TERMINATING, name))
            if found and found.holds and found.entry == name:
                holders.append(name)
        return holders

    async def _begin(self, found: Located, workspace: WorkspaceInfo) -> None:
        shard = found.shard
        raw = await shard.read(workspace.cluster)
        if raw is None:
            return
        cluster = shard.digest(raw)
        if cluster.version != found.cluster.version:
            return  # the index is behind, and the event on its way brings this up again
        holders = await self._read_holders(cluster)
        if next_step(workspace, found.cluster, holders) is not Step.BEGIN:
            return
        current: dict[str, Any] = msgspec.json.decode(raw)["status"]
        conditions = [c for c in current.get("conditions") or () if c.get("type") != HELD_CONDITION]
        status = {"phase": TERMINATING.phase, "conditions": [*conditions, held_condition(holders)]}
        patch = {"metadata": {"resourceVersion": str(cluster.version)}, "status": status}
        await shard.backend.call("PATCH", kcp.cluster_path(cluster.name, "status"), patch, content_type=MERGE)
        self._done(Step.BEGIN, workspace, holders)

    def _done(self, step: Step, workspace: WorkspaceInfo, holders: Collection[str] = ()) -> None:
        name = step.name.lower()
        self._metrics.hold_steps.labels(name).inc()
        where = {"cluster": workspace.cluster, "workspace": f"{workspace.parent}:{workspace.name}"}
        if step is Step.MISSED:
            log.warning(
                f"the workspace was deleted before it got finalizer {HOLD_FINALIZER}, so its content is not held",
                **where,
            )
        else:
            log.info("hold", step=name, holders=list(holders), **where)
        self._audit.hold(name, workspace, holders)
