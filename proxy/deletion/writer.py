"""Carries out a step. Every write is conditional, so replicas need no leader and a crash loses nothing."""

from dataclasses import dataclass, replace
from typing import Any

from authz.patches import MERGE
from proxy.api import kcp
from proxy.api.decoding import decode, prune
from proxy.api.records import PARENT_LABEL, RECORD_ANNOTATION, SIGNATURE_ANNOTATION, STATUS_ANNOTATION, Record, sign
from proxy.api.summary import summary, with_own_conditions
from proxy.api.tenancy import parse_workspace
from proxy.cache.lookup import Lookup
from proxy.client.backend import BackendError
from proxy.deletion.evidence import WorkspacePair, reachable
from proxy.deletion.steps import (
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

    async def apply(self, objects: WorkspacePair, step: Step) -> WorkspacePair | None:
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

    async def create(self, objects: WorkspacePair, step: CreateWorkspace, query: str = "") -> WorkspacePair:
        record, metadata = step.record, step.manifest["metadata"]
        shard = await self.lookup.shard_of(record.parent)
        if shard is None:
            raise unavailable(f'its parent, cluster "{record.parent}", is on no shard')
        annotations = metadata.get("annotations", {}) | {RECORD_ANNOTATION: record.encode()}
        document = step.manifest | {"metadata": metadata | {"name": record.name, "annotations": annotations}}
        raw = await reachable(shard).backend.call(
            "POST", kcp.tenancy_path(record.parent, "workspaces") + query, document
        )
        return replace(objects, workspace=parse_workspace(raw), raw_workspace=raw, parent_shard=shard)

    async def _update_workspace(self, objects: WorkspacePair, step: UpdateWorkspace) -> WorkspacePair | None:
        workspace, shard, record = objects.workspace, objects.parent_shard, step.record
        assert workspace is not None
        assert shard is not None
        metadata: dict[str, Any] = {"resourceVersion": str(workspace.version), "finalizers": step.finalizers}
        annotations = {
            RECORD_ANNOTATION: record.encode() if record else None,
            STATUS_ANNOTATION: (summary(record) or None) if record else None,
        }
        whole = metadata | {"annotations": annotations} if record != workspace.record else metadata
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
        return replace(objects, workspace=parse_workspace(raw), raw_workspace=raw)

    def _copy_patch(self, objects: WorkspacePair, record: Record | None) -> dict[str, Any]:
        text = record.encode() if record else None
        annotations = {RECORD_ANNOTATION: text, SIGNATURE_ANNOTATION: sign(self.signing_key, text) if text else None}
        labels = {PARENT_LABEL: (record.parent or None) if record else None}
        patch: dict[str, Any] = {"metadata": {"annotations": annotations, "labels": labels}}
        old = objects.cluster.record if objects.cluster else None
        if record and old and old.manifest and record.uid != old.uid:  # an undelete has made a new Workspace
            owner = {"apiVersion": "/".join(kcp.TENANCY[1:]), "resource": "workspaces", "cluster": record.parent}
            patch["spec"] = {"owner": owner | {"name": record.name, "uid": record.uid}}
            if record.name != old.manifest["metadata"]["name"]:
                path = decode(objects.raw_cluster, kcp.Object).metadata.annotations.get(kcp.PATH_ANNOTATION, "")
                annotations[kcp.PATH_ANNOTATION] = f"{path.rpartition(':')[0] or record.parent}:{record.name}"
        return patch

    async def _patch_cluster(self, objects: WorkspacePair, patch: dict[str, Any], *subresource: str) -> WorkspacePair:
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


def _status_patch(objects: WorkspacePair, step: UpdateStatus) -> dict[str, Any]:
    stored = decode(prune(objects.raw_cluster)).get("status", {}).get("conditions") or []
    conditions = with_own_conditions(stored, step.conditions)
    return {"phase": step.phase or None, "terminators": step.terminators or None, "conditions": conditions or None}
