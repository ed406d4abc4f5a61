"""Which terminators hold a workspace, whose turn it is, and who is past a deadline. No I/O."""

from collections import ChainMap
from collections.abc import Iterable, Iterator, Mapping
from datetime import datetime, timedelta
from typing import NamedTuple

from authz.status_rule import HELD_CONDITION
from proxy.api.records import HOLD_FINALIZER, Record
from proxy.deletion.policy.facts import Facts, Presence, terminators_of

# A terminator cannot work while no gateway runs. After a start or an outage, it gets this long before a skip.
_GRACE_AFTER_START = timedelta(minutes=10)


def next_holders(facts: Facts, record: Record, *, may_lift: bool) -> tuple[str, ...]:
    """A holder is dropped only once its type has settled on not holding. A type that was swept never settles."""
    names = [name for name in terminators_of(facts.workspace, facts.cluster) if name not in record.released]
    holders = {name for name in names if facts.types[name].holds}
    kept = set(record.holders)
    if facts.record is None and not holders and facts.workspace and HOLD_FINALIZER in facts.workspace.finalizers:
        kept, may_lift = set(names), True  # version 1 did not record which of them held
    holders |= {name for name in kept if not (may_lift and facts.types[name].settled)}
    if not facts.living:  # nobody can tell any more whether a swept type held
        holders |= {name for name in names if facts.types[name].presence is Presence.SWEPT}
    return tuple(sorted(holders))


def next_inherited_by_children(facts: Facts, record: Record, *, may_lift: bool) -> tuple[str, ...]:
    """A holder stays in this list after its own release, since the children are deleted only then."""
    names = {name for name in record.holders if any(v.includes_children for v in facts.types[name].versions)}
    for name in record.inherited_by_children:
        known = facts.types[name]
        if not (may_lift and known.settled) or any(version.includes_children for version in known.versions):
            names.add(name)
    return tuple(sorted(names))


def inherited(facts: Facts, record: Record) -> set[str]:
    """The holders that a workspace gets from its ancestors when its own turn to be cleaned up comes."""
    return {name for a in facts.ancestors if a for name in a.inherited_by_children} - set(record.released)


def begun_by_version_1(facts: Facts) -> bool:
    """Whether an earlier release has shown this deleted workspace to its holders."""
    workspace, cluster = facts.workspace, facts.cluster
    if facts.record or not (workspace and workspace.deleted and cluster):
        return False
    return HOLD_FINALIZER in workspace.finalizers and any(c.type == HELD_CONDITION for c in cluster.conditions)


def next_stages(facts: Facts, record: Record) -> dict[str, int]:
    """A holder whose type is gone, or has a stage that cannot be read, keeps the one that was recorded."""
    recorded = ChainMap(record.stages, *(ancestor.stages for ancestor in facts.ancestors if ancestor))
    stages = {}
    for name in (*record.holders, *record.inherited_by_children):
        known = facts.types[name].current
        if stage := known.stage if known and known.stage is not None else recorded.get(name):
            stages[name] = stage
    return stages


def next_turns(facts: Facts, record: Record) -> dict[str, datetime]:
    """The holders of the lowest stage that is left get their turn. A turn that has begun goes on."""
    begun = {name: record.turns[name] for name in record.holders if name in record.turns}
    if any((known := facts.types[name].current) and known.stage is None for name in record.holders):
        return begun  # the order is not known
    lowest = min((record.stages.get(name, 0) for name in record.holders), default=0)
    return {name: facts.now for name in record.holders if record.stages.get(name, 0) == lowest} | begun


class Deadline(NamedTuple):
    terminator: str
    overdue_at: datetime
    skip_at: datetime | None


def deadlines(facts: Facts, turns: Mapping[str, datetime]) -> Iterator[Deadline]:
    for name, since in turns.items():
        known = facts.types[name].current if name in facts.types else None
        if known and known.deadline is not None:
            due = since + known.deadline
            earliest = facts.times.watched_since + min(known.deadline, _GRACE_AFTER_START)
            yield Deadline(name, due, max(due, earliest) if known.releases_at_deadline else None)


def overdue(facts: Facts, turns: Mapping[str, datetime]) -> tuple[str, ...]:
    return tuple(sorted(d.terminator for d in deadlines(facts, turns) if d.overdue_at <= facts.times.reached))


def to_skip(facts: Facts, turns: Mapping[str, datetime]) -> tuple[str, ...]:
    due = (d.terminator for d in deadlines(facts, turns) if d.skip_at and d.skip_at <= facts.times.reached)
    return () if facts.paused else tuple(sorted(due))


def turns_after_sweep(facts: Facts, released: Iterable[str]) -> dict[str, datetime]:
    """Every terminator that is left has its turn from the moment at which kcp deletes the LogicalCluster."""
    if not (facts.cluster and facts.cluster.deleted):
        return {}
    since = datetime.fromisoformat(facts.cluster.deleted)
    return dict.fromkeys(sorted(set(facts.cluster.terminators).difference(released)), since)
