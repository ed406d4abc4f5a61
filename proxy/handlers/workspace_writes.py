"""Relayed writes to Workspaces and LogicalClusters: none may end a retention, forge a record or claim a cluster."""

import asyncio
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from itertools import islice
from urllib.parse import urlencode

from authz.users import MASTERS, User
from proxy.api import kcp
from proxy.api.decoding import decode
from proxy.api.durations import timestamp
from proxy.api.logicalcluster import Cluster, parse_cluster
from proxy.api.objects import Described
from proxy.api.records import KCP_FINALIZER, OWN_FINALIZERS, RECORD_ANNOTATION, SIGNATURE_ANNOTATION, State
from proxy.api.tenancy import WorkspaceInfo, parse_workspace
from proxy.client import pager
from proxy.client.backend import Backend, BackendError
from proxy.deletion.callers import Callers
from proxy.deletion.environment import Environment
from proxy.deletion.evidence import LocatedPair, cached_objects
from proxy.deletion.gatherer import Gatherer
from proxy.deletion.policy import retention
from proxy.deletion.policy.facts import Facts
from proxy.deletion.policy.transitions import located_record
from proxy.http.call import Call, Inspector
from proxy.http.dry_run import dry_run, is_dry_delete
from routing.apierrors import StatusError, unavailable
from routing.targets import first

_ATTEMPTS = 5
_MAX_EXAMINED = 500  # of a collection, since kcp has not yet said that the caller may delete it


@dataclass(frozen=True)
class WorkspaceWrites:
    environment: Environment
    callers: Callers | None = None

    async def screen(self, call: Call, backend: Backend, cluster: str, user: User) -> Inspector | None:
        info = call.route.info
        resource = (info.group, info.resource.partition(":")[0])
        if resource not in ((kcp.TENANCY[1], "workspaces"), (kcp.CORE[1], "logicalclusters")) or info.subresource:
            return None
        target = call.route.target(cluster)
        cluster = cluster or await self.environment.lookup.resolve(call.route.service_cluster) or ""
        if resource[1] == "workspaces" and info.verb.startswith("delete"):
            if info.name:
                return partial(self._announce, call, cluster)
            return partial(self._announce_collection, call, backend, user, cluster)
        if MASTERS in user.groups or info.verb not in ("create", "update", "patch", "delete", "deletecollection"):
            return None
        if resource[1] == "workspaces":
            return partial(self._update, call, backend, target, user, cluster)
        objects = cached_objects(self.environment.lookup, cluster)
        protected = objects.record and objects.record.keeps_content and objects.cluster and not objects.cluster.deleted
        return partial(_write_cluster, call, backend, target, user, objects.cluster, bool(protected))

    async def _announce(self, call: Call, parent: str, body: bytes) -> None:
        """The audit log gets who asked, and the caller a warning that the Workspace will stay."""
        workspace = self.environment.lookup.workspaces.children(parent).get(call.route.info.name)
        if workspace is None:
            return
        facts = await self._facts(cached_objects(self.environment.lookup, workspace.key))
        notes = {"vwgate/deleted": f"{parent}:{workspace.name}", "vwgate/deleted-cluster": workspace.cluster}
        self._on_success(call, body, parent, [workspace], notes)
        if until := _retained_until(facts):
            path = self.environment.lookup.path_of(workspace.key)
            call.context.warning = (
                f"{path} is retained {until}, and vwgate undelete {path} brings it back until then. "
                "Pass --wait=false, or kubectl waits that long"
            )

    async def _announce_collection(self, call: Call, backend: Backend, user: User, parent: str, body: bytes) -> None:
        lookup, query = self.environment.lookup, call.route.query
        children = lookup.workspaces.children(parent)
        selected: list[WorkspaceInfo] | None = [*children.values()]
        if selectors := {key: first(query, key) for key in ("labelSelector", "fieldSelector") if key in query}:
            selected = None
            target = f"{kcp.tenancy_path(parent, 'workspaces')}?{urlencode(selectors)}"
            with suppress(BackendError):  # a caller who may not list them is warned of any
                listed = await backend.call("GET", target, accept=kcp.METADATA_LIST, user=user)
                names = (found.metadata.name for found in decode(listed, pager.Page[kcp.Object]).items or ())
                selected = [*filter(None, map(children.get, names))]
        self._on_success(call, body, parent, selected or [], {})
        protected = (one for one in (children.values() if selected is None else selected) if one.has_own_finalizer)
        for workspace in [*islice(protected, _MAX_EXAMINED)]:
            if until := _retained_until(await self._facts(cached_objects(lookup, workspace.key))):
                call.context.warning = (
                    f"{lookup.path_of(workspace.key)} is retained {until}, and so may others be. Until then, "
                    f"vwgate undelete --since 1h --under {lookup.path_of(parent)} brings them back"
                )
                return
            await asyncio.sleep(0)

    def _on_success(
        self, call: Call, body: bytes, parent: str, workspaces: list[WorkspaceInfo], notes: dict[str, str]
    ) -> None:
        audited, user, callers = call.context.notes, call.user.attribution, self.callers
        sent = callers.now(parent) if callers else None

        def note() -> None:
            audited.update(notes)
            for workspace in workspaces:
                if callers and sent and not workspace.deleted:
                    callers.relayed(workspace, user, sent)

        if not is_dry_delete(call.route.query, body):
            call.context.on_success = note

    async def _update(self, call: Call, backend: Backend, target: str, user: User, parent: str, body: bytes) -> None:
        """The dry run comes first, so someone who may not write the Workspace learns nothing about it."""
        name, lookup = call.route.info.name, self.environment.lookup
        for _ in range(_ATTEMPTS):
            after = await dry_run(call, backend, target, user, body)
            shard = await lookup.shard_of(parent) if name else None
            before = await shard.get(kcp.tenancy_path(parent, "workspaces", name), name) if shard else None
            if shard is None or before is None:
                _check_claim(None, parse_workspace(after))
                return
            old, new = (decode(raw, kcp.Object).metadata for raw in (before, after))
            if old.resource_version == new.resource_version:
                workspace = lookup.workspaces.confirmed(shard.parse_workspace(before))
                _check_claim(workspace, parse_workspace(after))
                objects = LocatedPair(workspace, lookup.cluster(workspace.cluster), parent_shard=shard)
                _check_update(old, new, await self._facts(objects))
                return
        raise unavailable("the Workspace keeps changing; try again shortly")

    async def _facts(self, objects: LocatedPair) -> Facts:
        return await Gatherer(self.environment).facts(objects, with_descendants=True)


async def _write_cluster(
    call: Call, backend: Backend, target: str, user: User, before: Cluster | None, protected: bool, body: bytes
) -> None:
    """No finalizer delays the sweep of a deleted LogicalCluster, and kcp lets its own admin bring that about."""
    advice = "which would let kcp sweep it past its holds; delete its Workspace instead"
    if call.route.info.verb.startswith("delete"):
        if protected:
            raise StatusError(403, f"this LogicalCluster may not be deleted directly, {advice}")
        return
    after = await dry_run(call, backend, target, user, body)
    if protected and decode(after, Described).metadata.owner_references:
        raise StatusError(403, f"this LogicalCluster may not have an owner reference, {advice}")
    if before and before.owner_uid and before.owner_uid != parse_cluster(after, None).owner_uid:
        raise StatusError(403, "only kcp may change spec.owner, which says whose cluster this is; leave it as it is")


def _check_claim(old: WorkspaceInfo | None, new: WorkspaceInfo) -> None:
    """kcp deletes the cluster that either field names with the Workspace, whoever's it is."""
    if new.claim and new.claim != (old and old.claim):
        raise StatusError(403, "only kcp may set spec.cluster; leave it out")
    if new.choice and new.choice != (old and old.choice):
        raise StatusError(403, f"only kcp may write the annotation {kcp.CLUSTER_CHOICE_ANNOTATION}; leave it out")


def _check_update(old: kcp.Meta, new: kcp.Meta, facts: Facts) -> None:
    """What only a hold depends on may be removed, as at kcp. The controller puts it back."""
    own = (RECORD_ANNOTATION, SIGNATURE_ANNOTATION)
    edited = [key for key in own if new.annotations.get(key) != old.annotations.get(key)]
    if forged := [key for key in edited if key in new.annotations]:
        raise StatusError(403, f"only the gateway may write the annotation {forged[0]}; leave it out")
    removed = (set(old.finalizers) - set(new.finalizers)) & {*OWN_FINALIZERS, KCP_FINALIZER}
    if (removed or edited) and (
        _retained_until(facts) or any(a and a.state is State.RETAINED for a in facts.ancestors)
    ):
        what = f"the finalizer {min(removed)}" if removed else f"the annotation {edited[0]}"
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
        retained, end = retention.within_retention(facts, record), record.retained_until
    else:
        values = retention.subtree_retention(facts, located_record(facts))
        retained, end = bool(values), retention.end_of(values, facts.now)
    if not retained:
        return "until deletions are resumed" if facts.paused and record and not record.retention_ended else ""
    return f"until {timestamp(end)}" if end else "until its type's vwgate/retain-for is corrected"
