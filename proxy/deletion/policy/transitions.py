"""The record that a workspace should have, given the facts. No I/O.

    Living -> Retained -> Held -> WaitingForChildren -> Released
       ^         |
       +-- Undeleting

A state with nothing to do is skipped. Until kcp has begun its sweep, a new reason to wait leads back to an earlier one.
"""

from datetime import datetime, timedelta
from typing import Any

from msgspec.structs import replace

from proxy.api.records import VERSION, Record, State, as_living
from proxy.deletion.policy import holders, retention
from proxy.deletion.policy.facts import Facts, terminators_of

_MAX_PROBLEMS = 5


def next_record(facts: Facts) -> Record | None:
    """None if the workspace needs no record. A record that differs from the stored one has a later `changed_at`."""
    wanted, stored = _wanted(facts), facts.record
    return wanted if wanted is None or wanted == stored else changed(stored, wanted, facts.now)


def _wanted(facts: Facts) -> Record | None:
    workspace, cluster, stored = facts.workspace, facts.cluster, facts.record
    if workspace and not workspace.cluster:
        return None
    if facts.living and cluster is None:  # the cache trails, or the cluster was deleted directly and has gone
        return stored if stored and not stored.keeps_content else _living(facts)
    if facts.swept:
        return _swept(facts)
    if facts.living:
        return _living(facts)
    if workspace is None and stored is None:
        return None  # a cluster that never had a Workspace, such as root
    being_undeleted = stored is not None and stored.state is State.UNDELETING
    about_to_be_swept = workspace is not None and not workspace.kcp_waits
    return stored if being_undeleted or about_to_be_swept else _deleted(facts)


def changed(old: Record | None, new: Record, now: datetime) -> Record:
    """The new record with its times set. `changed_at` rises even if this replica's clock is behind another's."""
    moment = max(now, old.changed_at + timedelta(microseconds=1)) if old else now
    same_state = old is not None and old.state is new.state
    return replace(new, changed_at=moment, since=new.since if same_state or new.state is State.LIVING else now)


def with_release(record: Record, terminator: str) -> Record:
    inherited = record.inherited_by_children
    return replace(
        record,
        holders=tuple(name for name in record.holders if name != terminator),
        turns={name: since for name, since in record.turns.items() if name != terminator},
        stages={name: stage for name, stage in record.stages.items() if name != terminator or name in inherited},
        overdue=tuple(name for name in record.overdue if name != terminator),
        released=tuple(sorted({*record.released, terminator})),
    )


def at_sweep(record: Record, state: State) -> Record:
    return replace(record, state=state, frozen=False, under_legal_hold=False, turns={}, manifest=None)


def located_record(facts: Facts) -> Record:
    """The stored record, or a first one, with the places of the Workspace and the cluster as they are now."""
    workspace = facts.workspace
    name = workspace.cluster if workspace else facts.cluster.name if facts.cluster else ""
    record = facts.record or Record(version=VERSION, changed_at=facts.now, cluster=name, parent="", name="")
    places: dict[str, Any] = {"shard": facts.shard or record.shard or (workspace.shard if workspace else "")}
    if workspace:
        places |= {"parent": workspace.parent, "parent_shard": facts.parent_shard, "type": workspace.type}
        places |= {"name": workspace.name, "uid": workspace.uid}
    return replace(record, **places)


def _may_lift(facts: Facts) -> bool:
    """A record stands for the lift delay too, so that replicas with different views cannot undo each other at speed."""
    has_stood = facts.record is None or facts.times.reached - facts.record.changed_at >= facts.lift_delay
    return has_stood and facts.cluster is not None and not facts.paused


def _child_shards(facts: Facts, *kept: str) -> tuple[str, ...]:
    return tuple(sorted({*kept, *(child.shard for child in facts.children if child.protected and child.shard)}))


def _living(facts: Facts) -> Record | None:
    record, may_lift, stored = as_living(located_record(facts)), _may_lift(facts), facts.record
    record = replace(
        record,
        holders=holders.next_holders(facts, record, may_lift=may_lift),
        retention=retention.own_retention(facts, record.retention, may_lift=may_lift),
        child_shards=_child_shards(facts, *(() if may_lift else record.child_shards)),
        frozen=retention.frozen_while_living(facts, record),
    )
    record = _with_holder_settings(facts, record)
    parent = facts.ancestors[0] if facts.ancestors else None
    if parent and deletes_children(facts, record):
        record = replace(record, with_parent=True, deleted_at=parent.deleted_at, retained_until=parent.retained_until)

    reasons = (
        facts.protect_all or facts.types_in_doubt,
        record.holders or record.inherited_by_children or holders.inherited(facts, record),
        record.retention or retention.legal_hold_at_or_above(facts, record),
        any(child.protected for child in facts.children),
        any(a and a.keeps_content and a.state not in (State.LIVING, State.UNDELETING) for a in facts.ancestors),
    )
    if any(reasons):
        return record
    copy = facts.cluster.record if facts.cluster else None
    must_stay = stored and (not may_lift or facts.protect_all is None or stored.frozen or (copy and copy.frozen))
    return record if must_stay else None


def deletes_children(facts: Facts, record: Record | None) -> bool:
    """Whether this workspace's parent has come to the point at which its children are deleted."""
    parent = facts.ancestors[0] if facts.ancestors else None
    waits = parent is not None and parent.state is State.WAITING_FOR_CHILDREN
    return waits and not retention.legal_hold_at_or_above(facts, record)


def _deleted(facts: Facts) -> Record | None:
    record = _with_end(facts, located_record(facts))
    record = replace(
        record,
        holders=holders.next_holders(facts, record, may_lift=_may_lift(facts)),
        child_shards=_child_shards(facts),
    )
    record = _with_holder_settings(facts, record)
    protected = facts.record is not None or bool(facts.workspace and facts.workspace.has_own_finalizer)
    paused_before_any_turn = facts.paused and protected and record.state in (State.LIVING, State.RETAINED)
    if record.under_legal_hold or retention.within_retention(facts, record) or paused_before_any_turn:
        return _with_problems(facts, replace(record, state=State.RETAINED, frozen=True, turns={}, overdue=()))

    if not facts.paused:
        record = _past_retention(facts, record)
    if not (protected or (record.holders and not facts.paused)):
        return None  # only someone else's finalizer makes kcp wait
    return _with_problems(facts, replace(record, overdue=holders.overdue(facts, record.turns)))


def _with_end(facts: Facts, record: Record) -> Record:
    """With what it waits for before any terminator may run: the end of its retention, and legal holds."""
    if record.state is State.LIVING:
        record = _at_deletion(facts, record)
    if record.retained_until is None and not record.retention_ended:
        values = retention.corrected(facts, record.retention)
        end = retention.end_of(values, record.deleted_at or facts.now)
        record = replace(record, retention=values, retained_until=end)
    held = retention.under_legal_hold(facts, record)
    postponed = None if held else retention.postponed_end(facts, record)
    return replace(record, under_legal_hold=held, retained_until=postponed or record.retained_until)


def _past_retention(facts: Facts, record: Record) -> Record:
    record = replace(record, holders=tuple(sorted({*record.holders, *holders.inherited(facts, record)})))
    record = _with_skips(_with_holder_settings(facts, record), holders.to_skip(facts, record.turns))
    if record.holders:
        state = State.HELD
    elif all(child.finished for child in facts.children):
        state = State.RELEASED
    else:
        state = State.WAITING_FOR_CHILDREN
    return replace(record, state=state, frozen=False, retention_ended=True, turns=holders.next_turns(facts, record))


def _at_deletion(facts: Facts, record: Record) -> Record:
    """Fixes the time of the deletion, and its retention."""
    if record.with_parent:  # it has been retained with the workspace that was deleted first
        return replace(record, retention={}, retention_ended=True)
    workspace, cluster = facts.workspace, facts.cluster
    record = replace(record, deleted_at=datetime.fromisoformat(workspace.deleted) if workspace else facts.now)
    if cluster and holders.begun_by_version_1(facts):  # it kept no record of releases but the cluster's own list
        released = set(terminators_of(workspace, cluster)) - set(cluster.terminators)
        return replace(record, released=tuple(sorted(released)), retention_ended=True)
    record = replace(record, retention=retention.subtree_retention(facts, record))
    # Nobody may have deleted it: a restore of its parent's shard takes the Workspaces that were made after the backup.
    unexplained = workspace is None and not facts.seen_to_go
    if unexplained and all(retention.length(value) < retention.MAX_POSTPONEMENT for value in record.retention.values()):
        return replace(record, retained_until=facts.now + retention.MAX_POSTPONEMENT)
    return record


def _swept(facts: Facts) -> Record | None:
    """kcp has deleted the LogicalCluster. What is left is to tell the truth about that, and to watch the deadlines."""
    workspace, stored = facts.workspace, facts.record
    if stored is None and facts.cluster is None:
        return None
    record = located_record(facts)
    if record.keeps_content:
        record = at_sweep(record, State.RELEASED)
        if workspace or stored:
            names = terminators_of(workspace, facts.cluster)
            owed = {name for name in names if name in record.holders or facts.types[name].holds}
            owed |= holders.inherited(facts, record)
            if owed or _was_to_be_retained(facts):
                record = replace(record, state=State.LOST, holders=tuple(sorted(owed)))
    record = _with_skips(record, holders.to_skip(facts, holders.turns_after_sweep(facts, record.released)))
    record = replace(record, overdue=holders.overdue(facts, holders.turns_after_sweep(facts, record.released)))
    worth_keeping = stored or record.state is State.LOST or record.overdue or record.skipped
    return replace(record, problems=()) if worth_keeping else None


def _was_to_be_retained(facts: Facts) -> bool:
    stored = facts.record
    if retention.legal_hold_at_or_above(facts, stored):
        return True
    if stored and stored.state is not State.LIVING:
        return stored.state in (State.RETAINED, State.UNDELETING)
    if stored and stored.with_parent:
        return False
    return bool(retention.own_retention(facts, stored.retention if stored else {}))


def _with_holder_settings(facts: Facts, record: Record) -> Record:
    names = holders.next_inherited_by_children(facts, record, may_lift=_may_lift(facts))
    record = replace(record, inherited_by_children=names)
    return replace(record, stages=holders.next_stages(facts, record))


def _with_skips(record: Record, terminators: tuple[str, ...]) -> Record:
    for name in terminators:
        record = replace(with_release(record, name), skipped=(*record.skipped, name))
    return record


def _with_problems(facts: Facts, record: Record) -> Record:
    types = (facts.types[entry].current for entry in sorted({*record.holders, *record.retention}))
    problems = [problem for known in types if known for problem in known.unreadable_annotations()]
    return replace(record, problems=tuple(problems[:_MAX_PROBLEMS]))
