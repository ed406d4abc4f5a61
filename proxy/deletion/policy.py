"""The next step for one workspace, and when to look again. No I/O.

A step comes with the evidence that it needs. The controller reads that from kcp and asks again, so no step that cannot
be undone rests on the cache.
"""

from collections.abc import Iterator
from datetime import datetime, timedelta
from typing import NamedTuple

from msgspec.structs import replace

from proxy.api import kcp, summary
from proxy.api.logicalcluster import Cluster
from proxy.api.records import DELETION_FINALIZER, HOLD_FINALIZER, KCP_FINALIZER, OWN_FINALIZERS, Record, State
from proxy.api.tenancy import WorkspaceInfo
from proxy.deletion import holders
from proxy.deletion.facts import Evidence, Facts, Presence
from proxy.deletion.retention import length, own_retention
from proxy.deletion.steps import (
    CreateWorkspace,
    DeleteCluster,
    DeleteWorkspace,
    Step,
    UpdateCopy,
    UpdateStatus,
    UpdateWorkspace,
)
from proxy.deletion.transitions import as_living, changed, deletes_children, next_record
from routing.lifecycle import INITIALIZING, TERMINATING

_DOUBT = timedelta(seconds=15)  # no event says that a shard has come back without a type
_UNSCHEDULED = ("", "Scheduling")  # phases in which kcp has not yet copied the terminators to the status


class NextStep(NamedTuple):
    step: Step
    evidence: Evidence = Evidence.NONE


class Decision(NamedTuple):
    next_step: NextStep | None
    look_again: datetime | None = None


def decide(facts: Facts) -> Decision:
    workspace = facts.workspace
    if (workspace and workspace.unreadable) or (facts.cluster and facts.cluster.oversized):
        # It is protected, and then left as it is until someone has mended it.
        return Decision(_protect(facts, workspace, workspace.record, None) if workspace and facts.living else None)
    wanted = next_record(facts)
    first = next(filter(None, _next_steps(facts, wanted)), None)
    return Decision(first, min((at for at in _moments(facts) if at > facts.now), default=None))


def _next_steps(facts: Facts, wanted: Record | None) -> Iterator[NextStep | None]:
    """In order. Each may assume that those before it have nothing left to do."""
    workspace, cluster, stored = facts.workspace, facts.cluster, facts.record
    evidence = _evidence_for(facts, stored, wanted)
    swept = cluster is None or bool(cluster.deleted)

    # Protection comes first, and touches only the Workspace: a tenant's webhook can refuse writes to the cluster.
    if workspace and facts.living and (facts.protect_all or (wanted and wanted.keeps_content) or _will_keep(facts)):
        yield _protect(facts, workspace, stored if evidence else wanted, wanted)
    if workspace and workspace.record != stored:
        yield NextStep(UpdateWorkspace(workspace.finalizers, stored))
    if workspace and wanted and (swept or not evidence):
        yield _store(facts, wanted, evidence)

    if wanted is None:
        if cluster and (cluster.record or (workspace and cluster.unreadable)):
            yield NextStep(UpdateCopy(None), evidence | Evidence.OBJECTS)
        if workspace:
            yield _lift(facts, workspace, None)
            yield _delete_with_parent(facts, None)
        return

    # The cluster is brought in line with the stored record before that moves on, so that no state goes unseen.
    if cluster and stored:
        yield from _sync_cluster(facts, cluster, stored)
    yield _store(facts, wanted, evidence)
    if wanted.state is State.UNDELETING:
        yield _undelete(facts, wanted)
    elif workspace:
        yield _drop_version_1_finalizer(facts, workspace, wanted)
        yield _lift(facts, workspace, wanted)
        yield _delete_with_parent(facts, wanted)
    elif not swept and wanted.state is State.RELEASED:
        yield NextStep(DeleteCluster(), Evidence.ALL)


def _will_keep(facts: Facts) -> bool:
    """Whether it has no cluster yet, and a type that holds or retains. The finalizer then comes before any content."""
    if facts.workspace is None or facts.workspace.cluster:
        return False
    holds = any(facts.types[entry].holds for entry in facts.lineage.entries)
    return holds or bool(own_retention(facts, {}, facts.lineage, may_lift=False))


def _evidence_for(facts: Facts, old: Record | None, new: Record | None) -> Evidence:
    """A change that only adds protection needs none."""
    if new == old:
        return Evidence.NONE
    if new is None:
        return Evidence.ALL
    if not facts.living or not new.keeps_content:
        swept = facts.cluster is None or facts.cluster.deleted
        return Evidence.OBJECTS | Evidence.TYPES if swept else Evidence.ALL
    old = old or as_living(new)
    shortened = any(length(new.retention.get(entry, "0")) < length(value) for entry, value in old.retention.items())
    dropped = (set(old.holders) - set(new.holders)) | (set(old.inherited_by_children) - set(new.inherited_by_children))
    restaged = any(old.stages.get(name) != new.stages.get(name) for name in old.holders)
    if shortened or dropped or restaged:
        return Evidence.OBJECTS | Evidence.TYPES
    evidence = Evidence.DESCENDANTS if set(old.child_shards) - set(new.child_shards) else Evidence.NONE
    return evidence | Evidence.ANCESTORS if (old.frozen, old.with_parent) != (new.frozen, new.with_parent) else evidence


def protected_finalizers(workspace: WorkspaceInfo, *more: str) -> tuple[str, ...]:
    """kcp does not put its own finalizer back, and without that it does not wait for ours."""
    needed = (*([KCP_FINALIZER] if workspace.cluster else ()), *more, DELETION_FINALIZER)
    return (*workspace.finalizers, *(name for name in needed if name not in workspace.finalizers))


def _protect(facts: Facts, workspace: WorkspaceInfo, record: Record | None, wanted: Record | None) -> NextStep | None:
    finalizers = protected_finalizers(workspace, *([HOLD_FINALIZER] if _version_1_holders(facts, wanted) else ()))
    return NextStep(UpdateWorkspace(finalizers, record)) if finalizers != workspace.finalizers else None


def _version_1_holders(facts: Facts, record: Record | None) -> set[str]:
    """Those that a version 1 replica counts. Agreeing with it keeps the two from undoing each other's writes."""
    types = ((name, facts.types[name].current) for name in (record.holders if record and record.keeps_content else ()))
    return {name for name, known in types if known and known.hold_annotation == "true"}


def _drop_version_1_finalizer(facts: Facts, workspace: WorkspaceInfo, record: Record) -> NextStep | None:
    """Without it, a version 1 replica leaves the cluster alone. The other finalizer goes on holding."""
    if not {*OWN_FINALIZERS, KCP_FINALIZER} <= set(workspace.finalizers) or not record.keeps_content:
        return None
    if record.holders and (record.state is State.LIVING or _version_1_holders(facts, record) == record.turns.keys()):
        return None
    return NextStep(UpdateWorkspace(tuple(name for name in workspace.finalizers if name != HOLD_FINALIZER), record))


def _store(facts: Facts, record: Record, evidence: Evidence) -> NextStep | None:
    if record == facts.record:
        return None
    if facts.workspace:
        return NextStep(UpdateWorkspace(facts.workspace.finalizers, record), evidence)
    return NextStep(UpdateCopy(record), evidence | Evidence.OBJECTS)


def _lift(facts: Facts, workspace: WorkspaceInfo, record: Record | None) -> NextStep | None:
    if record and record.keeps_content:
        return None
    if facts.living and (facts.protect_all is not False or (facts.cluster is None and workspace.cluster)):
        return None
    if record is None and facts.living and (_will_keep(facts) or deletes_children(facts, None)):
        return None
    finalizers = tuple(name for name in workspace.finalizers if name not in OWN_FINALIZERS)
    if (finalizers, record) == (workspace.finalizers, workspace.record):
        return None
    swept = facts.cluster is not None and facts.cluster.deleted
    return NextStep(UpdateWorkspace(finalizers, record), Evidence.OBJECTS if swept else Evidence.ALL)


def _delete_with_parent(facts: Facts, record: Record | None) -> NextStep | None:
    """Its record says so first, which tells this deletion from one that a user asked for."""
    marked = record is None or record.with_parent or not record.keeps_content
    if facts.living and marked and deletes_children(facts, record):
        return NextStep(DeleteWorkspace(), Evidence.ANCESTORS)
    return None


def _sync_cluster(facts: Facts, cluster: Cluster, record: Record) -> Iterator[NextStep | None]:
    if record.state is State.UNDELETING and facts.workspace:
        record = replace(record, manifest=facts.manifest)
    copy = NextStep(UpdateCopy(record), Evidence.OBJECTS) if cluster.record != record else None
    status = UpdateStatus(_phase(cluster, record), _terminators(cluster, record), summary.conditions(record))
    same = status == UpdateStatus(cluster.phase, cluster.terminators, cluster.conditions)
    update = None if same else NextStep(status, Evidence.OBJECTS)
    # The copy says "frozen" for as long as the phase does, so the gateway thaws only what it froze. Otherwise the phase
    # goes first, so that a holder never sees a cluster that is still Ready.
    yield from (copy, update) if record.frozen else (update, copy)


def _phase(cluster: Cluster, record: Record) -> str:
    if (
        cluster.deleted or cluster.phase == "Inactive"
    ):  # kcp resumes a shard's watches only if it ends that phase itself
        return cluster.phase
    if record.frozen:
        return cluster.phase if cluster.phase in _UNSCHEDULED else kcp.FROZEN_PHASE
    if record.state not in (State.LIVING, State.UNDELETING):
        return TERMINATING.phase
    return thawed_phase(cluster)


def thawed_phase(cluster: Cluster) -> str:
    """Only a cluster that the gateway froze is thawed. One that is being undeleted was, whatever its copy says now."""
    copy = cluster.record
    if copy and (copy.frozen or copy.state is State.UNDELETING) and cluster.phase == kcp.FROZEN_PHASE:
        return INITIALIZING.phase if cluster.initializers else "Ready"
    return cluster.phase


def _terminators(cluster: Cluster, record: Record) -> tuple[str, ...]:
    """Only a release through the gateway ends a hold, so a holder that left the list in another way is put back."""
    released, listed = set(record.released), set(cluster.terminators)
    remaining = tuple(name for name in cluster.terminators if name not in released)
    if cluster.deleted or (cluster.phase in _UNSCHEDULED and record.state is State.LIVING):
        return remaining
    return (*remaining, *(name for name in record.holders if name not in listed))


def _undelete(facts: Facts, record: Record) -> NextStep | None:
    """The copy has the manifest by now, so any replica can go on from here."""
    if facts.workspace:
        return NextStep(UpdateWorkspace((), record), Evidence.OBJECTS)
    if record.manifest is None:
        return None
    if facts.name_taken:
        name = (
            f"{record.manifest['metadata']['name'][:40].rstrip('-.')}-restored-{int(record.changed_at.timestamp()):x}"
        )
        return NextStep(UpdateCopy(changed(record, replace(record, name=name), facts.now)), Evidence.OBJECTS)
    # The record has the retention of the whole subtree. The living workspace keeps only what its own types ask for.
    lineage = facts.lineage
    own = {
        entry: value for entry, value in record.retention.items() if entry in lineage.entries or not lineage.complete
    }
    living = changed(record, replace(as_living(record), retention=own, uid=""), facts.now)
    return NextStep(CreateWorkspace(record.manifest, living), Evidence.OBJECTS)


def _moments(facts: Facts) -> Iterator[datetime]:
    """The times at which the same facts could lead to another decision."""
    record = facts.record
    turns = holders.turns_after_sweep(facts, record.released if record else ()) or (record.turns if record else {})
    for deadline in holders.deadlines(facts, turns):
        yield from filter(None, (deadline.overdue_at, deadline.skip_at))
    if facts.lineage.unknown or any(known.presence is Presence.UNKNOWN for known in facts.types.values()):
        yield facts.now + _DOUBT
    if record is None or not record.keeps_content:
        return
    yield record.changed_at + facts.lift_delay
    yield from (facts.now + timedelta(seconds=known.settles_in) for known in facts.types.values())
    if record.state is State.RETAINED and record.retained_until:
        yield record.retained_until
