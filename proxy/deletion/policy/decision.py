"""The next step for one workspace, and when to look again. No I/O.

A step comes with the evidence that it needs. The controller reads that from kcp and asks again, so no step that cannot
be undone rests on the cache.
"""

from collections.abc import Iterator
from datetime import datetime, timedelta
from typing import NamedTuple

from msgspec.structs import replace

from proxy.api.records import Record, State, as_living
from proxy.deletion.policy import finalizers, holders
from proxy.deletion.policy.cluster_status import stays_frozen, sync_cluster
from proxy.deletion.policy.facts import Evidence, Facts
from proxy.deletion.policy.retention import length
from proxy.deletion.policy.steps import (
    CreateWorkspace,
    DeleteCluster,
    DeleteWorkspace,
    NextStep,
    UpdateCopy,
    UpdateWorkspace,
)
from proxy.deletion.policy.transitions import changed, deletes_children, next_record

_DOUBT = timedelta(seconds=15)  # no event says that a shard has come back without a type
_UNSIGNED = timedelta(seconds=5)  # in which a replica of an earlier release signs the copy of a record that it wrote


class Decision(NamedTuple):
    next_step: NextStep | None
    look_again: datetime | None = None


def decide(facts: Facts) -> Decision:
    copy_due = awaited_copy(facts)
    if copy_due or facts.unreadable:  # it is protected, and then left as it is
        own = facts.workspace.record if facts.workspace else None
        return Decision(finalizers.protect(facts, own, None), copy_due)
    first = next(filter(None, _next_steps(facts, next_record(facts))), None)
    return Decision(first, min((at for at in _moments(facts) if at > facts.times.reached), default=None))


def awaited_copy(facts: Facts) -> datetime | None:
    """Until when an unsigned record is left alone. If no signed copy follows, it was forged and is put back."""
    workspace, cluster = facts.workspace, facts.cluster
    if not (workspace and cluster and (unsigned := workspace.unsigned) and unsigned.uid == workspace.uid):
        return None
    copied = cluster.record is not None and cluster.record.changed_at >= unsigned.changed_at
    just_written = abs(facts.now - unsigned.changed_at) < _UNSIGNED
    return unsigned.changed_at + _UNSIGNED if just_written and not copied else None


def _next_steps(facts: Facts, wanted: Record | None) -> Iterator[NextStep | None]:
    """In order. Each may assume that those before it have nothing left to do."""
    workspace, cluster, stored = facts.workspace, facts.cluster, facts.record
    if stored and workspace and cluster and workspace.record is None:
        stored = replace(stored, shard=facts.shard)  # the signature is for the cluster that agreed, and no namesake
    evidence = _evidence_for(facts, stored, wanted)

    # Protection comes first, and touches only the Workspace: a tenant's webhook can refuse writes to the cluster.
    if finalizers.needs_protection(facts, wanted):
        yield finalizers.protect(facts, stored if evidence else wanted, wanted)
    # The Workspace's record may have been wiped, set back or forged, or may not be signed yet.
    if workspace and workspace.cluster and (workspace.record != stored or workspace.remembered):
        yield NextStep(UpdateWorkspace(workspace.finalizers, stored))
    if workspace and (facts.swept or not evidence):
        yield _store(facts, wanted, evidence)

    # The cluster is brought in line with the stored record before that moves on, so that no state goes unseen.
    if wanted is None:
        yield _remove_copy(facts, evidence)
    elif cluster and stored and not stays_frozen(cluster, stored, wanted):
        yield from sync_cluster(facts, cluster, stored)
    yield _store(facts, wanted, evidence)

    if wanted and wanted.state is State.UNDELETING:
        yield _undelete(facts, wanted)
    elif workspace:
        yield finalizers.drop_version_1(facts, workspace, wanted)
        yield finalizers.lift(facts, workspace, wanted)
        yield _delete_with_parent(facts, wanted)
    else:
        yield _delete_cluster(facts, wanted)


def _evidence_for(facts: Facts, old: Record | None, new: Record | None) -> Evidence:
    """A change that only adds protection needs none."""
    if new == old:
        return Evidence.NONE
    if new is None:
        return Evidence.ALL
    if not facts.living or not new.keeps_content:
        return Evidence.OBJECTS | Evidence.TYPES | Evidence.PAUSE if facts.swept else Evidence.ALL
    old = old or as_living(new)
    if _protects_less(old, new):
        return Evidence.ALL & ~Evidence.DESCENDANTS
    forgets_a_shard = bool(set(old.child_shards) - set(new.child_shards))
    follows_an_ancestor = (old.frozen, old.with_parent) != (new.frozen, new.with_parent)
    evidence = Evidence.DESCENDANTS if forgets_a_shard else Evidence.NONE
    evidence |= Evidence.OBJECTS if old.shard != new.shard else Evidence.NONE  # it may be a namesake, and no move
    return evidence | Evidence.ANCESTORS if follows_an_ancestor else evidence


def _protects_less(old: Record, new: Record) -> bool:
    shortened = any(length(new.retention.get(entry)) < length(value) for entry, value in old.retention.items())
    dropped = set(old.holders) - set(new.holders) or set(old.inherited_by_children) - set(new.inherited_by_children)
    restaged = any(old.stages.get(name) != new.stages.get(name) for name in old.holders)
    return shortened or bool(dropped) or restaged


def _store(facts: Facts, record: Record | None, evidence: Evidence) -> NextStep | None:
    if record is None or record == facts.record:
        return None
    if facts.workspace:
        return NextStep(UpdateWorkspace(facts.workspace.finalizers, record), evidence)
    return NextStep(UpdateCopy(record), evidence | Evidence.OBJECTS)


def _remove_copy(facts: Facts, evidence: Evidence) -> NextStep | None:
    cluster = facts.cluster
    has_copy = cluster and (cluster.record or (facts.workspace and cluster.unreadable))
    return NextStep(UpdateCopy(None), evidence | Evidence.OBJECTS) if has_copy else None


def _delete_with_parent(facts: Facts, record: Record | None) -> NextStep | None:
    """Its record says so first, which tells this deletion from one that a user asked for."""
    marked = record is None or record.with_parent or not record.keeps_content
    if facts.living and marked and deletes_children(facts, record) and not facts.paused:
        return NextStep(DeleteWorkspace(), Evidence.OBJECTS | Evidence.ANCESTORS | Evidence.PAUSE)
    return None


def _delete_cluster(facts: Facts, record: Record | None) -> NextStep | None:
    released = record is not None and record.state is State.RELEASED
    return NextStep(DeleteCluster(), Evidence.ALL) if released and not (facts.swept or facts.paused) else None


def _undelete(facts: Facts, record: Record) -> NextStep | None:
    """The copy has the manifest by now, so any replica can go on from here."""
    if facts.workspace:
        return NextStep(UpdateWorkspace((), record), Evidence.OBJECTS)
    if record.manifest is None:
        return None
    if facts.name_taken:
        stem = record.manifest["metadata"]["name"][:40].rstrip("-.")
        renamed = replace(record, name=f"{stem}-restored-{int(record.changed_at.timestamp()):x}")
        return NextStep(UpdateCopy(changed(record, renamed, facts.now)), Evidence.OBJECTS)
    # The record has the retention of the whole subtree. The living workspace keeps only what its own types ask for.
    lineage = facts.lineage
    own = {
        entry: value for entry, value in record.retention.items() if entry in lineage.entries or not lineage.complete
    }
    living = changed(record, replace(as_living(record), retention=own, uid=""), facts.now)
    return NextStep(CreateWorkspace(record.manifest, living), Evidence.OBJECTS)


def _moments(facts: Facts) -> Iterator[datetime]:
    """The times at which the same facts could lead to another decision."""
    record, reached = facts.record, facts.times.reached
    turns = holders.turns_after_sweep(facts, record.released if record else ()) or (record.turns if record else {})
    for deadline in holders.deadlines(facts, turns):
        yield from filter(None, (deadline.overdue_at, deadline.skip_at))
    if facts.types_in_doubt:
        yield reached + _DOUBT
    if record is None or not record.keeps_content:
        return
    yield record.changed_at + facts.lift_delay
    yield from (reached + timedelta(seconds=known.settles_in) for known in facts.types.values())
    if record.state is State.RETAINED and record.retained_until:
        yield record.retained_until
