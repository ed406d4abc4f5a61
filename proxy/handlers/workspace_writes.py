"""Relayed writes to Workspaces and LogicalClusters: none may end a retention or a legal hold, or forge a record."""

from dataclasses import dataclass
from functools import partial

from authz.users import MASTERS, User
from proxy.api import kcp
from proxy.api.decoding import decode
from proxy.api.durations import timestamp
from proxy.api.records import KCP_FINALIZER, OWN_FINALIZERS, RECORD_ANNOTATION, State
from proxy.api.tenancy import parse_workspace
from proxy.client.backend import Backend
from proxy.client.inventory import Described
from proxy.deletion import retention
from proxy.deletion.evidence import WorkspacePair, cached_objects
from proxy.deletion.facts import Facts
from proxy.deletion.gatherer import Environment, Gatherer
from proxy.deletion.transitions import located_record
from proxy.http.call import Call, Inspector
from proxy.http.dry_run import dry_run
from routing.apierrors import StatusError, unavailable

_ATTEMPTS = 5


@dataclass(frozen=True)
class WorkspaceWrites:
    environment: Environment

    async def screen(self, call: Call, backend: Backend, cluster: str, user: User) -> Inspector | None:
        info = call.route.info
        resource = (info.group, info.resource.partition(":")[0])
        if resource not in ((kcp.TENANCY[1], "workspaces"), (kcp.CORE[1], "logicalclusters")) or info.subresource:
            return None
        target = call.route.target(cluster)
        cluster = cluster or await self.environment.lookup.resolve(call.route.service_cluster) or ""
        if resource[1] == "workspaces" and info.verb.startswith("delete"):
            return partial(self._announce, call, cluster)
        if MASTERS in user.groups or info.verb not in ("update", "patch", "delete", "deletecollection"):
            return None
        if resource[1] == "workspaces":
            return partial(self._update, call, backend, target, user, cluster)
        objects = cached_objects(self.environment.lookup, cluster)
        protected = objects.record and objects.record.keeps_content and objects.cluster and not objects.cluster.deleted
        return partial(_write_cluster, call, backend, target, user) if protected else None

    async def _announce(self, call: Call, parent: str, body: bytes) -> None:
        """The audit log gets who asked, and the caller a warning that the Workspace will stay."""
        workspace = self.environment.lookup.workspaces.children(parent).get(call.route.info.name)
        if workspace is None:
            return
        facts = await self._facts(cached_objects(self.environment.lookup, workspace.key))
        if "dryRun" not in call.route.query and b"dryRun" not in body:
            call.context.notes_on_success |= {
                "vwgate/deleted": f"{parent}:{workspace.name}",
                "vwgate/deleted-cluster": workspace.cluster,
            }
        if until := _retained_until(facts):
            path = self.environment.lookup.path_of(workspace.key)
            call.context.warning = (
                f"{path} is retained {until}, and vwgate undelete {path} brings it back until then. "
                "Pass --wait=false, or kubectl waits that long"
            )

    async def _update(self, call: Call, backend: Backend, target: str, user: User, parent: str, body: bytes) -> None:
        """The dry run comes first, so someone who may not write the Workspace learns nothing about it."""
        name = call.route.info.name
        for _ in range(_ATTEMPTS):
            after = await dry_run(call, backend, target, user, body)
            shard = await self.environment.lookup.shard_of(parent)
            before = await shard.get(kcp.tenancy_path(parent, "workspaces", name), name) if shard else None
            if before is None:
                return  # an apply that creates it
            old, new = (decode(raw, kcp.Object).metadata for raw in (before, after))
            if old.resource_version == new.resource_version:
                workspace = parse_workspace(before)
                cluster = self.environment.lookup.cluster(workspace.cluster)
                _check_update(old, new, await self._facts(WorkspacePair(workspace, shard, cluster)))
                return
        raise unavailable("the Workspace keeps changing; try again shortly")

    async def _facts(self, objects: WorkspacePair) -> Facts:
        return await Gatherer(self.environment).facts(objects, with_descendants=True)


async def _write_cluster(call: Call, backend: Backend, target: str, user: User, body: bytes) -> None:
    """No finalizer delays the sweep of a deleted LogicalCluster, and kcp lets its own admin bring that about."""
    advice = "which would let kcp sweep it past its holds; delete its Workspace instead"
    if call.route.info.verb.startswith("delete"):
        raise StatusError(403, f"this LogicalCluster may not be deleted directly, {advice}")
    after = decode(await dry_run(call, backend, target, user, body), Described)
    if after.metadata.owner_references:
        raise StatusError(403, f"this LogicalCluster may not have an owner reference, {advice}")


def _check_update(old: kcp.Meta, new: kcp.Meta, facts: Facts) -> None:
    """What only a hold depends on may be removed, as at kcp. The controller puts it back."""
    record = new.annotations.get(RECORD_ANNOTATION)
    edited = record != old.annotations.get(RECORD_ANNOTATION)
    if edited and record is not None:
        raise StatusError(403, f"only the gateway may write the annotation {RECORD_ANNOTATION}; leave it out")
    removed = (set(old.finalizers) - set(new.finalizers)) & {*OWN_FINALIZERS, KCP_FINALIZER}
    if (removed or edited) and (
        _retained_until(facts) or any(a and a.state is State.RETAINED for a in facts.ancestors)
    ):
        what = f"the finalizer {min(removed)}" if removed else f"the annotation {RECORD_ANNOTATION}"
        raise StatusError(
            403,
            f"{what} keeps this workspace's retention or legal hold, and may not be removed. Leave "
            "metadata.finalizers out of your manifest, and use kubectl apply. To end a retention, run vwgate purge",
        )


def _retained_until(facts: Facts) -> str:
    """For how long a deletion now, or the one under way, keeps the workspace. Empty if it does not."""
    record = facts.record
    if record and not record.keeps_content:
        return ""
    if retention.under_legal_hold(facts, record):
        return "until a legal hold is cleared"
    if record and record.state is not State.LIVING:
        values, end = (record.retention if retention.within_retention(record, facts.now) else {}), record.retained_until
    else:
        values = retention.subtree_retention(facts, located_record(facts))
        end = retention.end_of(values, facts.now)
    if not values:
        return ""
    return f"until {timestamp(end)}" if end else "until its type's vwgate/retain-for is corrected"
