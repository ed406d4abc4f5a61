"""A Workspace and its LogicalCluster, as far as someone could read them, and which of the two to believe. No I/O."""

from dataclasses import dataclass, field, replace
from typing import NamedTuple

import msgspec

from authz.status_rule import HELD_CONDITION, OWN_CONDITIONS
from proxy.api import kcp
from proxy.api.decoding import decode
from proxy.api.durations import timestamp
from proxy.api.logicalcluster import Cluster, Condition, parse_cluster
from proxy.api.ownership import Proof, WorkspacePair, is_disputed, proof, with_cluster
from proxy.api.records import Record, State
from proxy.api.tenancy import WorkspaceInfo

_KCP_CONDITIONS = ("Ready", "Workspace", "LogicalCluster", "APIBindings")  # how their types begin
_SWEEP_CONDITION = "WorkspaceContentDeleted"
_START_CONDITION = "APIBindingsInitialized"
_MAX_CONDITIONS = 16


class WrittenCondition(msgspec.Struct, frozen=True):
    type: str = ""
    status: str = ""
    reason: str = ""
    message: str = ""

    def shortened(self) -> "WrittenCondition":
        return WrittenCondition(
            clipped(self.type), clipped(self.status), clipped(self.reason), clipped(self.message, 600)
        )


class ConditionsStatus(msgspec.Struct):
    conditions: tuple[WrittenCondition, ...] | None = None


class Particulars(NamedTuple):
    """What a report needs of a LogicalCluster, and the gateway's cache does not keep."""

    path: str = ""
    created: str = ""
    finalizers: tuple[str, ...] = ()
    conditions: tuple[Condition, ...] = ()  # those of controllers
    owner: tuple[str, str] | None = None  # where its Workspace is said to be
    sweep_begun: bool = False
    unmet: tuple[WrittenCondition, ...] = ()  # kcp's own conditions that stand in the way of its next phase


@dataclass(frozen=True, kw_only=True)
class ObservedPair(WorkspacePair):
    sought: str = ""  # the key by which it was looked for, which it has even if neither object was found
    particulars: Particulars = field(default_factory=Particulars)
    # An object that is None is known to be absent only if it was seen.
    workspace_seen: bool = True
    cluster_seen: bool = True
    disputed: bool = False  # with this Workspace, kcp would delete a cluster that is not known to be its own
    verified: bool = False  # the signatures of both records have been checked
    shown_deleted: str = ""  # the deletionTimestamp that a terminator's endpoint gives to a held cluster
    unseen: tuple[str, ...] = ()

    @property
    def key(self) -> str:
        return self.sought or super().key

    @property
    def record(self) -> Record | None:
        """The workspace's own admin can write to the copy, so unverified, that counts only without a Workspace."""
        if self.verified or self.workspace is None or self.is_unconfirmed:
            return super().record
        return self.workspace.record

    @property
    def is_unconfirmed(self) -> bool:
        return self.disputed or bool(self.workspace and self.workspace.claim and not self.workspace.cluster)

    @property
    def unreadable(self) -> str:
        return self.workspace.unreadable if self.workspace else self.cluster.unreadable if self.cluster else ""

    @property
    def place(self) -> tuple[str, str]:
        """The cluster in which its Workspace is or was, and the name there. Both are empty if it never had one."""
        known = self.workspace or self.record
        return (known.parent, known.name) if known else ("", "")

    @property
    def is_forced_away(self) -> bool:
        if self.workspace or not self.workspace_seen or self.cluster is None or self.cluster.deleted:
            return False
        return self.record is not None and self.record.state is not State.UNDELETING

    @property
    def is_deleted(self) -> bool:
        if self.deleted_at:
            return True
        return not self.workspace_seen and self.record is None and bool(self.holders_in_condition)

    @property
    def deleted_at(self) -> str:
        workspace, record = self.workspace, self.record
        if stamp := (workspace and workspace.deleted) or self.shown_deleted or (self.cluster and self.cluster.deleted):
            return stamp
        if workspace is None and record and (record.state is not State.LIVING or self.workspace_seen):
            return timestamp(record.deleted_at or record.changed_at)
        return ""

    @property
    def is_swept(self) -> bool:
        """Whether kcp has swept its content, is doing so, or is about to."""
        workspace = self.workspace
        if self.cluster.deleted if self.cluster else self.cluster_seen and workspace and workspace.cluster:
            return True
        return bool(workspace and workspace.cluster and workspace.deleted and not workspace.kcp_waits)

    @property
    def terminators(self) -> list[str]:
        """A holder that has left the cluster's list without a release still holds."""
        workspace, record = self.workspace, self.record
        listed = self.cluster.terminators if self.cluster else ()
        if workspace and not self.cluster_seen:
            listed = workspace.terminators
        holders = record.holders if record and record.keeps_content and not self.is_swept else ()
        released = set(record.released if record and not self.is_swept else ())
        return [name for name in dict.fromkeys((*listed, *holders)) if name not in released]

    @property
    def holders_in_condition(self) -> list[str]:
        """All that a gateway which kept no record has stored about its holders."""
        if self.cluster is None:
            return []
        held = (c.message for c in self.cluster.conditions if (c.type, c.status) == (HELD_CONDITION, "True"))
        named = set(next(held, "").partition(": ")[2].split(", "))
        return [name for name in self.cluster.terminators if name in named]


class _OwnerPlace(msgspec.Struct):
    cluster: str = ""
    name: str = ""


class _OwnedSpec(msgspec.Struct):
    owner: _OwnerPlace | None = None


class _ReportedCluster(kcp.Object):
    spec: _OwnedSpec = msgspec.field(default_factory=_OwnedSpec)
    status: ConditionsStatus = msgspec.field(default_factory=ConditionsStatus)


def parse_particulars(raw: bytes) -> Particulars:
    found = decode(raw, _ReportedCluster)
    meta, owner, conditions = found.metadata, found.spec.owner, found.status.conditions or ()
    others = [c for c in conditions if not c.type.startswith(_KCP_CONDITIONS) and c.type not in OWN_CONDITIONS]
    awaited = _SWEEP_CONDITION if meta.deletion_timestamp else _START_CONDITION
    unmet = [c.shortened() for c in conditions if (c.type, c.status) == (awaited, "False")]
    return Particulars(
        kcp.shown_path(meta.annotations),
        meta.creation_timestamp or "",
        meta.finalizers,
        tuple(Condition(*map(clipped, (c.type, c.status, c.reason, c.message))) for c in others[:_MAX_CONDITIONS]),
        (owner.cluster, owner.name) if owner else None,
        any(c.type == _SWEEP_CONDITION for c in conditions),
        tuple(unmet[:_MAX_CONDITIONS]),
    )


def cluster_pair(raw: bytes) -> ObservedPair:
    """A LogicalCluster whose Workspace has not been looked for yet."""
    cluster = msgspec.structs.replace(parse_cluster(raw, None), detail=None)
    return ObservedPair(None, cluster, particulars=parse_particulars(raw), workspace_seen=False)


def consent(workspace: WorkspaceInfo, cluster: Cluster | None) -> Proof:
    """A command has no key to check a signature with, so only what the cluster says can prove a Workspace's claim."""
    return proof(msgspec.structs.replace(workspace, record=None), cluster)


def joined(workspace: WorkspaceInfo, claimed: ObservedPair) -> ObservedPair:
    """The Workspace with the cluster that it claims, or alone if that cluster is another's."""
    if claimed.cluster and not any(consent(workspace, claimed.cluster)):
        return alone(workspace)
    return replace(claimed, workspace=workspace, workspace_seen=True)


def alone(workspace: WorkspaceInfo, named: Cluster | None = None) -> ObservedPair:
    """Without a cluster. `named` is the one that kcp would give it, if it is not scheduled yet."""
    workspace = with_cluster(workspace, False)
    return ObservedPair(workspace, disputed=is_disputed(workspace, named))


def served_pair(raw: bytes) -> ObservedPair:
    """A LogicalCluster from a terminator's endpoint, where a held one has a deletionTimestamp that is not its own."""
    pair = cluster_pair(raw)
    cluster, record = pair.cluster, pair.record
    assert cluster is not None
    if record:
        held = record.state is State.HELD and record.deleted_at and timestamp(record.deleted_at) == cluster.deleted
    else:
        held = bool(pair.holders_in_condition)
    if not held or pair.particulars.sweep_begun:
        return pair
    return replace(pair, cluster=msgspec.structs.replace(cluster, deleted=""), shown_deleted=cluster.deleted)


def clipped(text: str, length: int = 253) -> str:
    return text if len(text) <= length else text[:length] + "..."
