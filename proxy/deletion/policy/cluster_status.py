"""What a LogicalCluster should show for a record: the copy, the phase, the terminators and the conditions. No I/O."""

from collections.abc import Iterator

from msgspec.structs import replace

from proxy.api import kcp, summary
from proxy.api.logicalcluster import Cluster
from proxy.api.records import Record, State
from proxy.deletion.policy.facts import Evidence, Facts
from proxy.deletion.policy.steps import NextStep, UpdateCopy, UpdateStatus
from routing.lifecycle import INITIALIZING, TERMINATING

_UNSCHEDULED = ("", "Scheduling")  # phases in which kcp has not yet copied the terminators to the status


def sync_cluster(facts: Facts, cluster: Cluster, record: Record) -> Iterator[NextStep | None]:
    if record.state is State.UNDELETING and facts.workspace:
        record = replace(record, manifest=facts.manifest)
    names_its_owner = facts.workspace is None or cluster.owner_uid == facts.workspace.uid
    copy = None if cluster.record == record and names_its_owner else NextStep(UpdateCopy(record), Evidence.OBJECTS)
    status = UpdateStatus(_phase(cluster, record), _terminators(cluster, record), summary.conditions(record))
    same = status == UpdateStatus(cluster.phase, cluster.terminators, cluster.conditions)
    update = None if same else NextStep(status, Evidence.OBJECTS)
    # The copy says "frozen" for as long as the phase does, so the gateway thaws only what it froze. Otherwise the phase
    # goes first, so that a holder never sees a cluster that is still Ready.
    yield from (copy, update) if record.frozen else (update, copy)


def stays_frozen(cluster: Cluster, stored: Record, wanted: Record) -> bool:
    """Whether following the stored record would thaw it for a moment, as the first one after an undelete would."""
    return cluster.phase == kcp.FROZEN_PHASE and wanted.frozen and not stored.frozen


def _phase(cluster: Cluster, record: Record) -> str:
    # kcp resumes a shard's watches only if it ends the phase Inactive itself.
    if cluster.deleted or cluster.phase == kcp.INACTIVE_PHASE:
        return cluster.phase
    if record.frozen:
        return cluster.phase if cluster.phase in _UNSCHEDULED else kcp.FROZEN_PHASE
    if record.state not in (State.LIVING, State.UNDELETING):
        return TERMINATING.phase
    was_deleted = cluster.record is not None and cluster.record.retention_ended  # until a restore of its parent's shard
    return "Ready" if was_deleted and cluster.phase == TERMINATING.phase else thawed_phase(cluster)


def thawed_phase(cluster: Cluster) -> str:
    """Only a cluster that the gateway froze is thawed. One that is being undeleted was, whatever its copy says now."""
    copy = cluster.record
    frozen_by_the_gateway = copy is not None and (copy.frozen or copy.state is State.UNDELETING)
    if frozen_by_the_gateway and cluster.phase == kcp.FROZEN_PHASE:
        return INITIALIZING.phase if cluster.initializers else "Ready"
    return cluster.phase


def _terminators(cluster: Cluster, record: Record) -> tuple[str, ...]:
    """Only a release through the gateway ends a hold, so a holder that left the list in another way is put back."""
    released, listed = set(record.released), set(cluster.terminators)
    remaining = tuple(name for name in cluster.terminators if name not in released)
    not_yet_listed = cluster.phase in _UNSCHEDULED and record.state is State.LIVING
    if cluster.deleted or not_yet_listed:
        return remaining
    # While the copy gives a holder a turn that the record does not, the entry would show it the cluster.
    outdated = set(cluster.record.turns if cluster.record else ()) - set(record.turns)
    return (*remaining, *(name for name in record.holders if name not in listed | outdated))
