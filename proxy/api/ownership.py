"""Which Workspace speaks for a cluster, and which record counts for the two. No I/O.

A tenant can make `spec.cluster` name any cluster, and can edit `spec.owner` on its own. So the first is only a claim
and the second only consent. Together they show what kcp made, and from then on the gateway's signature does.
"""

from dataclasses import dataclass
from datetime import timedelta
from typing import NamedTuple

from msgspec.structs import replace

from proxy.api.logicalcluster import Cluster
from proxy.api.records import Record, State, as_living
from proxy.api.tenancy import WorkspaceInfo, is_cluster_name


class Proof(NamedTuple):
    """Any of these proves a claim. Of several Workspaces that claim a cluster, the greatest speaks for it."""

    signature: bool = False
    owner: bool = False
    copy: bool = False  # last, since a release that believed any claim may have signed it


def proof(workspace: WorkspaceInfo, cluster: Cluster | None, *, has_moved: bool = False) -> Proof:
    """A signature is for the cluster on one shard. One that is elsewhere must agree, as it does after a move."""
    signed = workspace.record is not None and not has_moved
    if cluster is None or workspace.mount or workspace.claim != cluster.name:
        return Proof(signed)
    copy = cluster.record
    in_the_copy = copy is not None and (copy.uid == workspace.uid or _is_undeleted(workspace, copy))
    return Proof(signed, bool(workspace.uid) and workspace.uid == cluster.owner_uid, in_the_copy)


def _is_undeleted(workspace: WorkspaceInfo, copy: Record) -> bool:
    """A tenant who takes the name meanwhile can claim the cluster too, but only by changing the spec afterwards."""
    in_its_place = (copy.parent, copy.name) == (workspace.parent, workspace.name)
    return copy.state is State.UNDELETING and in_its_place and workspace.spec_as_created


def confirmed(workspace: WorkspaceInfo, cluster: Cluster | None, *, has_moved: bool = False) -> WorkspaceInfo:
    """The Workspace with the cluster that it claims, or without one if nothing proves the claim."""
    return with_cluster(workspace, any(proof(workspace, cluster, has_moved=has_moved)))


def with_cluster(workspace: WorkspaceInfo, speaks: bool) -> WorkspaceInfo:
    cluster = workspace.claim if speaks else ""
    return workspace if workspace.cluster == cluster else replace(workspace, cluster=cluster)


def with_legal_holds_kept(before: WorkspaceInfo | None, after: WorkspaceInfo) -> WorkspaceInfo:
    """Only a later signed record clears a legal hold. An admin of both objects can wipe the two records at once."""
    held = before.record if before and before.uid == after.uid else None
    if not (held and held.legal_holds) or (after.record and after.record.changed_at >= held.changed_at):
        return after
    return replace(after, record=held, remembered=True)


def is_disputed(workspace: WorkspaceInfo, named: Cluster | None) -> bool:
    """Whether kcp, on deleting this Workspace, would delete a cluster that is not known to be its own."""
    name = workspace.claim or workspace.choice
    if workspace.cluster or not name:
        return False
    if workspace.mount or not is_cluster_name(name):  # kcp follows a path too, and takes either field of a mount
        return True
    if named is None or named.deleted:
        return False
    return bool(workspace.claim) or named.owner_uid != workspace.uid


@dataclass(frozen=True)
class WorkspacePair:
    """A workspace's Workspace and LogicalCluster. Either may be gone."""

    workspace: WorkspaceInfo | None = None
    cluster: Cluster | None = None

    @property
    def record(self) -> Record | None:
        return current_record(self.workspace, self.cluster)

    @property
    def key(self) -> str:
        """Its cluster's name, or while it speaks for none, something that cannot be one."""
        return self.workspace.key if self.workspace else self.cluster.name if self.cluster else ""

    @property
    def parent(self) -> str:
        """The cluster that has its Workspace, or had it."""
        place = self.workspace or self.record
        return place.parent if place else ""


def current_record(workspace: WorkspaceInfo | None, cluster: Cluster | None) -> Record | None:
    """The Workspace's, unless it was wiped, set back or forged, as kubectl replace or an old manifest can do."""
    copy = cluster.record if cluster else None
    if workspace is None:
        return copy
    if not workspace.cluster:
        return None
    own, unsigned = workspace.record, workspace.unsigned
    if copy and copy.uid == workspace.uid:
        own = own if own and own.changed_at >= copy.changed_at else copy
    if own:
        return _with_holds_of(unsigned, own) if unsigned and own.changed_at < unsigned.changed_at else own
    doubtful = unsigned or copy  # either can add protection, and neither can show that a step has been taken
    return _with_holds_of(copy, replace(as_living(doubtful), uid=workspace.uid)) if doubtful else None


def _with_holds_of(other: Record | None, record: Record) -> Record:
    reasons = {hold.reason for hold in record.legal_holds}
    added = tuple(hold for hold in (other.legal_holds if other else ()) if hold.reason not in reasons)
    if not added:
        return record
    later = record.changed_at + timedelta(microseconds=1)
    return replace(record, legal_holds=record.legal_holds + added, changed_at=later)
