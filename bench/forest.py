"""Any number of workspaces in trees, as kcp would store them once a gateway has nothing left to do.

Each tree has an org, 9 teams and 90 projects. Every project has a holder and a retention, so every Workspace and every
LogicalCluster has a record. Ten projects of each tree are deleted and retained.
"""

import uuid
from datetime import datetime, timedelta
from typing import Any

from proxy.api import kcp, summary
from proxy.api.durations import now, timestamp
from proxy.api.records import (
    DELETION_FINALIZER,
    HOLD_FINALIZER,
    KCP_FINALIZER,
    PARENT_LABEL,
    RECORD_ANNOTATION,
    SIGNATURE_ANNOTATION,
    STATUS_ANNOTATION,
    VERSION,
    Record,
    State,
    TypeReference,
    sign,
)
from routing.lifecycle import TERMINATING, Audience

Doc = dict[str, Any]

TREE = 100
RARE_TYPE = "rare"  # of the projects in the first tree, whatever the size
_POLICY = {"vwgate/hold-content": "true", "vwgate/retain-for": "7d"}
TYPES = {"folder": {}, "project": _POLICY, RARE_TYPE: _POLICY}
_URL = "https://kcp.example.com:6443/clusters"
_OWNER = {"username": "alice@example.com", "groups": ["team-a", "system:authenticated"]}
# The gateway reads none of this. It brings an object to the size that it has on kcp.
_MANAGED_FIELDS = [
    {"manager": name, "operation": "Update", "fieldsType": "FieldsV1", "fieldsV1": {f"f:key{n}": {} for n in range(20)}}
    for name in ("kubectl-create", "kcp", "kcp-status", "vwgate")
]


def cluster_name(number: int) -> str:
    return f"w{number:015}"


def number_of(name: str) -> int:
    """From the name of its cluster or of its Workspace."""
    return int(name.removeprefix("workspace-").removeprefix("w"))


def parent_of(number: int) -> str:
    place = number % TREE
    return kcp.ROOT if place == 0 else cluster_name(number - place + place // 10)


def is_retained(number: int) -> bool:
    return number % TREE >= 90


class Forest:
    def __init__(self, size: int, signing_key: bytes) -> None:
        self.size = size
        self._key = signing_key
        self._created = now().replace(microsecond=0) - timedelta(days=30)
        self._retained_until = self._created + timedelta(days=33)
        self._retention_changed = self._created + timedelta(days=26)

    def end_retentions_at(self, moment: datetime) -> None:
        """The records count as changed now, or a gateway would put back any that it has written since."""
        self._retained_until, self._retention_changed = moment, now()

    def children(self, parent: str) -> list[int]:
        if parent == kcp.ROOT:
            return [*range(0, self.size, TREE)]
        first = number_of(parent) // TREE * TREE
        return [number for number in range(first, first + TREE) if parent_of(number) == parent]

    def record(self, number: int) -> Record:
        type_name = "folder" if number % TREE < 10 else RARE_TYPE if number < TREE else "project"
        fields: Doc = {"changed_at": self._created + timedelta(microseconds=number)}
        if type_name == "folder":
            fields["child_shards"] = (kcp.ROOT,)
        else:
            fields |= {"holders": (f"root:{type_name}",), "retention": {f"root:{type_name}": "7d"}}
        if is_retained(number):
            deleted = self._retained_until - timedelta(days=7)
            since = deleted + timedelta(microseconds=number)
            fields |= {"state": State.RETAINED, "frozen": True, "retained_until": self._retained_until}
            fields |= {
                "deleted_at": deleted,
                "since": since,
                "changed_at": self._retention_changed + timedelta(microseconds=number),
            }
        return Record(
            version=VERSION,
            cluster=cluster_name(number),
            shard=kcp.ROOT,
            parent=parent_of(number),
            parent_shard=kcp.ROOT,
            name=f"workspace-{number}",
            uid=_uid(2 * number),
            type=TypeReference(kcp.ROOT, type_name),
            **fields,
        )

    def workspace(self, number: int) -> Doc:
        record = self.record(number)
        assert record.type is not None
        metadata = self._metadata(record.parent, record.name, record.uid, number)
        text = record.encode()
        metadata["annotations"] |= {RECORD_ANNOTATION: text, SIGNATURE_ANNOTATION: sign(self._key, text)}
        metadata["annotations"][kcp.CLUSTER_CHOICE_ANNOTATION] = record.cluster
        metadata["finalizers"] = [KCP_FINALIZER, DELETION_FINALIZER]
        if record.deleted_at:
            metadata["deletionTimestamp"] = timestamp(record.deleted_at)
            metadata["annotations"][STATUS_ANNOTATION] = summary.summary(record)
        elif record.holders:
            metadata["finalizers"].append(HOLD_FINALIZER)
        spec = {"URL": f"{_URL}/{record.cluster}", "cluster": record.cluster, "type": record.type._asdict()}
        conditions = self._conditions("WorkspaceScheduled", "WorkspaceInitialized", "APIBindingsInitialized")
        status = {"phase": "Ready", "terminators": record.holders, "conditions": conditions}
        return _document("tenancy", "Workspace", metadata, spec, status)

    def cluster(self, number: int) -> Doc:
        record = self.record(number)
        text = record.encode()
        metadata = self._metadata(record.cluster, "cluster", _uid(2 * number + 1), number)
        metadata["annotations"] |= {RECORD_ANNOTATION: text, SIGNATURE_ANNOTATION: sign(self._key, text)}
        metadata["annotations"][kcp.PATH_ANNOTATION] = f"root:org-{number // TREE}:team:{record.name}"
        metadata["labels"] |= {PARENT_LABEL: record.parent}
        metadata["labels"] |= dict(Audience(TERMINATING, name).label for name in record.holders)
        owner = {"resource": "workspaces", "cluster": record.parent, "name": record.name, "uid": record.uid}
        spec = {"createdBy": _OWNER, "owner": owner, "terminators": record.holders}
        conditions = self._conditions("WorkspaceInitialized", "APIBindingsInitialized")
        conditions += [condition._asdict() for condition in summary.conditions(record)]
        status = {"URL": f"{_URL}/{record.cluster}", "terminators": record.holders, "conditions": conditions}
        status["phase"] = kcp.FROZEN_PHASE if record.frozen else "Ready"
        return _document("core", "LogicalCluster", metadata, spec, status)

    def bare_cluster(self, name: str) -> Doc:
        """One of kcp's own, which has no Workspace."""
        metadata = self._metadata(name, "cluster", name, 0)
        return _document("core", "LogicalCluster", metadata, {}, {"phase": "Ready"})

    def type(self, name: str) -> Doc:
        metadata = self._metadata(kcp.ROOT, name, name, 0)
        metadata["annotations"] |= TYPES[name]
        return _document("tenancy", "WorkspaceType", metadata, {"terminator": bool(TYPES[name])}, {})

    def _metadata(self, cluster: str, name: str, uid: str, number: int) -> Doc:
        return {
            "name": name,
            "uid": uid,
            "resourceVersion": str(number + 1),
            "creationTimestamp": timestamp(self._created),
            "annotations": {kcp.CLUSTER_ANNOTATION: cluster, kcp.SHARD_ANNOTATION: kcp.ROOT},
            "labels": {"tenancy.kcp.io/phase": "Ready"},
            "managedFields": _MANAGED_FIELDS,
        }

    def _conditions(self, *types: str) -> list[dict[str, str | datetime]]:
        return [{"type": name, "status": "True", "lastTransitionTime": self._created} for name in types]


def _document(group: str, kind: str, metadata: Doc, spec: Doc, status: Doc) -> Doc:
    return {
        "apiVersion": f"{group}.kcp.io/v1alpha1",
        "kind": kind,
        "metadata": metadata,
        "spec": spec,
        "status": status,
    }


def _uid(number: int) -> str:
    return str(uuid.UUID(int=number))
