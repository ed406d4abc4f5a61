"""The Workspace that an undelete creates. No I/O."""

from typing import Any

from proxy.api import kcp
from proxy.api.decoding import decode, prune
from proxy.api.records import (
    DELETION_FINALIZER,
    KCP_FINALIZER,
    RECORD_ANNOTATION,
    SIGNATURE_ANNOTATION,
    STATUS_ANNOTATION,
    Record,
)

_GARBAGE_COLLECTION = ("orphan", "foregroundDeletion")  # the finalizers that a DELETE itself adds
_PHASE_LABEL = "tenancy.kcp.io/phase"


def manifest_of(raw: bytes) -> dict[str, Any]:
    """Without owner references: if an owner's deletion took the Workspace, they would take it again."""
    document = decode(prune(raw))
    meta = document["metadata"]
    left_out = (RECORD_ANNOTATION, SIGNATURE_ANNOTATION, STATUS_ANNOTATION, kcp.CLUSTER_ANNOTATION)
    finalizers = [name for name in meta.get("finalizers", ()) if name not in _GARBAGE_COLLECTION]
    metadata = {
        "name": meta["name"],
        "annotations": {key: value for key, value in meta.get("annotations", {}).items() if key not in left_out},
        "labels": {key: value for key, value in meta.get("labels", {}).items() if key != _PHASE_LABEL},
        "finalizers": [*dict.fromkeys([*finalizers, KCP_FINALIZER, DELETION_FINALIZER])],
    }
    return _workspace(metadata, document["spec"])


def manifest_from_record(record: Record, url: str) -> dict[str, Any]:
    """For a Workspace that was removed by force. Its own labels and annotations went with it."""
    metadata = {
        "name": record.name,
        "annotations": {kcp.SHARD_ANNOTATION: record.shard},
        "finalizers": [KCP_FINALIZER, DELETION_FINALIZER],
    }
    spec = {"cluster": record.cluster, "URL": url} | ({"type": record.type._asdict()} if record.type else {})
    return _workspace(metadata, spec)


def to_create(manifest: dict[str, Any], record: Record) -> dict[str, Any]:
    """Without a mount or a choice of cluster, which a tenant may have added.

    The choice is written with the signature. Until then kcp leaves spec.URL alone, and only a spec that is as it was
    created shows that no tenant made this Workspace.
    """
    metadata = manifest["metadata"]
    annotations = {k: v for k, v in metadata.get("annotations", {}).items() if k != kcp.CLUSTER_CHOICE_ANNOTATION}
    annotations[RECORD_ANNOTATION] = record.encode()
    spec = {key: value for key, value in manifest["spec"].items() if key != "mount"}
    return _workspace(metadata | {"name": record.name, "annotations": annotations}, spec)


def _workspace(metadata: dict[str, Any], spec: dict[str, Any]) -> dict[str, Any]:
    return {"apiVersion": "/".join(kcp.TENANCY[1:]), "kind": "Workspace", "metadata": metadata, "spec": spec}
