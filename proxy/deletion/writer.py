"""Carries out a step. Every write is conditional, so replicas need no leader and a crash loses nothing."""

from dataclasses import dataclass, replace
from typing import Any

from authz.patches import MERGE
from proxy.api import kcp
from proxy.api.decoding import decode, prune
from proxy.api.ownership import with_cluster
from proxy.api.records import PARENT_LABEL, RECORD_ANNOTATION, SIGNATURE_ANNOTATION, STATUS_ANNOTATION, Record, sign
from proxy.api.summary import summary, with_own_conditions
from proxy.cache.lookup import Lookup
from proxy.client.backend import BackendError
from proxy.deletion.evidence import LocatedPair, reachable
from proxy.deletion.policy.manifests import to_create
from proxy.deletion.policy.steps import (
    CreateWorkspace,
    DeleteCluster,
    DeleteWorkspace,
    Step,
    UpdateCopy,
    UpdateStatus,
    UpdateWorkspace,
)
from routing.apierrors import unavailable


@dataclass(frozen=True)
class Writer:
    lookup: Lookup
    signing_key: bytes

    async def apply(self, objects: LocatedPair, step: Step) -> LocatedPair | None:
        """The objects after the write, or None if they must be read again: one is gone, or has another name."""
        match step:
            case UpdateWorkspace():
                return await self._update_workspace(objects, step)
            case UpdateCopy():
                after = await self._patch_cluster(objects, self._copy_patch(objects, step.record))
                return None if objects.name_taken and step.record and step.record.manifest else after
            case UpdateStatus():
                return await self._patch_cluster(objects, {"status": _status_patch(objects, step)}, "status")
            case CreateWorkspace():
                return await self.create(objects, step)
            case DeleteWorkspace():
                assert objects.workspace is not None
                assert objects.parent_shard is not None
                shard, path, version = objects.parent_shard, objects.workspace.path, objects.workspace.version
            case DeleteCluster():
                assert objects.cluster is not None
                assert objects.shard is not None
                shard, path, version = objects.shard, kcp.cluster_path(objects.cluster.name), objects.cluster.version
        await reachable(shard).backend.call("DELETE", path, {"preconditions": {"resourceVersion": str(version)}})
        return None

    async def create(self, objects: LocatedPair, step: CreateWorkspace, query: str = "") -> LocatedPair:
        record = step.record
        shard = await self.lookup.shard_of(record.parent)
        if shard is None:
            raise unavailable(f'its parent, cluster "{record.parent}", is on no shard')
        path = kcp.tenancy_path(record.parent, "workspaces") + query
        raw = await reachable(shard).backend.call("POST", path, to_create(step.manifest, record))
        return replace(objects, workspace=shard.parse_workspace(raw), raw_workspace=raw, parent_shard=shard)

    async def _update_workspace(self, objects: LocatedPair, step: UpdateWorkspace) -> LocatedPair | None:
        workspace, shard, record = objects.workspace, objects.parent_shard, step.record
        assert workspace is not None
        assert shard is not None
        metadata: dict[str, Any] = {"resourceVersion": str(workspace.version), "finalizers": step.finalizers}
        annotations: dict[str, str | None] = {}
        outdated = record != workspace.record or (workspace.remembered and not workspace.unreadable)
        if workspace.cluster and outdated:
            inactive = objects.cluster is not None and objects.cluster.phase == kcp.INACTIVE_PHASE
            sentence = summary(record, inactive=inactive) if record else ""
            annotations = self._signed(record) | {STATUS_ANNOTATION: sentence or None}
        if workspace.leads_to not in ("", workspace.choice):  # kcp may delete the cluster that it names
            annotations[kcp.CLUSTER_CHOICE_ANNOTATION] = workspace.leads_to
        whole = metadata | {"annotations": annotations} if annotations else metadata
        backend = reachable(shard).backend
        try:
            raw = await backend.call("PATCH", workspace.path, {"metadata": whole}, content_type=MERGE)
        except BackendError as error:
            # A Workspace may have no room for the record. It must get its finalizers all the same.
            if error.code not in (413, 422) or not set(step.finalizers) > set(workspace.finalizers):
                raise
            raw = await backend.call("PATCH", workspace.path, {"metadata": metadata}, content_type=MERGE)
        if workspace.deleted and not step.finalizers:
            return None
        after = with_cluster(shard.parse_workspace(raw), bool(workspace.cluster))
        return replace(objects, workspace=after, raw_workspace=raw)

    def _signed(self, record: Record | None) -> dict[str, str | None]:
        text = record.encode() if record else None
        return {RECORD_ANNOTATION: text, SIGNATURE_ANNOTATION: sign(self.signing_key, text) if text else None}

    def _copy_patch(self, objects: LocatedPair, record: Record | None) -> dict[str, Any]:
        annotations = self._signed(record)
        labels = {PARENT_LABEL: (record.parent or None) if record else None}
        patch: dict[str, Any] = {"metadata": {"annotations": annotations, "labels": labels}}
        if record and objects.workspace:  # an undelete makes a new one, and the cluster's admin can edit the field
            owner = {"apiVersion": "/".join(kcp.TENANCY[1:]), "resource": "workspaces", "cluster": record.parent}
            patch["spec"] = {"owner": owner | {"name": record.name, "uid": record.uid}}
            old = objects.cluster.record if objects.cluster else None
            if old and old.manifest and record.name != old.manifest["metadata"]["name"]:
                path = decode(objects.raw_cluster, kcp.Object).metadata.annotations.get(kcp.PATH_ANNOTATION, "")
                annotations[kcp.PATH_ANNOTATION] = f"{path.rpartition(':')[0] or record.parent}:{record.name}"
        return patch

    async def _patch_cluster(self, objects: LocatedPair, patch: dict[str, Any], *subresource: str) -> LocatedPair:
        cluster, shard = objects.cluster, objects.shard
        assert cluster is not None
        assert shard is not None
        patch["metadata"] = patch.get("metadata", {}) | {"resourceVersion": str(cluster.version)}
        path = kcp.cluster_path(cluster.name, *subresource)
        raw = await reachable(shard).backend.call("PATCH", path, patch, content_type=MERGE)
        after = shard.parse(raw)
        if set(cluster.audiences) - set(after.audiences):
            shard.wrote(after.version)
        return replace(objects, cluster=after, raw_cluster=raw)


def _status_patch(objects: LocatedPair, step: UpdateStatus) -> dict[str, Any]:
    stored = decode(prune(objects.raw_cluster)).get("status", {}).get("conditions") or []
    conditions = with_own_conditions(stored, step.conditions)
    return {"phase": step.phase or None, "terminators": step.terminators or None, "conditions": conditions or None}
