"""For how long a deleted workspace is retained, and whether a legal hold covers it. No I/O."""

from collections.abc import Iterable, Mapping
from datetime import datetime, timedelta

from proxy.api.durations import parse_duration
from proxy.api.records import Record, State
from proxy.deletion.facts import Facts, Lineage, Presence

Retention = dict[str, str]  # the value of vwgate/retain-for, by type


def own_retention(facts: Facts, recorded: Mapping[str, str], lineage: Lineage, *, may_lift: bool) -> Retention:
    """A longer value counts at once. A shorter one, or none, counts only once the type has settled."""
    lineage_settled = lineage.complete and all(facts.types[entry].settled for entry in lineage.entries)
    values = [
        (entry, version.retain_annotation)
        for entry in lineage.entries
        for version in facts.types[entry].versions
        if version.retain_annotation is not None
    ]
    for entry, value in recorded.items():
        known = facts.types[entry]
        decided = entry in lineage.entries or known.presence is Presence.REMOVED or lineage_settled
        if not (may_lift and known.settled and decided):
            values.append((entry, value))
    return _longest(values)


def subtree_retention(facts: Facts, record: Record) -> Retention:
    """Of the workspace and of all that go with it. A descendant that was deleted earlier has its own end."""
    values = [*own_retention(facts, record.retention, facts.lineage, may_lift=False).items()]
    for descendant in facts.descendants:
        if descendant.goes_with_it:
            recorded = descendant.record.retention if descendant.record else {}
            values += own_retention(facts, recorded, descendant.lineage, may_lift=False).items()
    return _longest(values)


def corrected(facts: Facts, retention: Mapping[str, str]) -> Retention:
    """After a deletion, only a value that could not be read is taken from its type again."""
    values = []
    for entry, value in retention.items():
        known = facts.types[entry]
        if parse_duration(value) is not None or not known.settled:
            values.append((entry, value))
        elif known.current and known.current.retain_annotation is not None:
            values.append((entry, known.current.retain_annotation))
    return _longest(values)


def end_of(retention: Mapping[str, str], deleted_at: datetime) -> datetime | None:
    """None if there is no retention, or if a value cannot be read."""
    longest = max(map(length, retention.values()), default=timedelta.max)
    return None if longest == timedelta.max else deleted_at + longest


def length(value: str) -> timedelta:
    """A value that cannot be read is longer than any other."""
    duration = parse_duration(value)
    return timedelta.max if duration is None else duration


def within_retention(record: Record, now: datetime) -> bool:
    if record.retention_ended or record.purged or not record.retention:
        return False
    return record.retained_until is None or now < record.retained_until


def legal_hold_at_or_above(facts: Facts, record: Record | None) -> bool:
    return any(other and other.legal_holds for other in (record, *facts.ancestors))


def under_legal_hold(facts: Facts, record: Record | None) -> bool:
    """Whether its deletion must wait: for a hold on it, on an ancestor, or on a descendant."""
    return legal_hold_at_or_above(facts, record) or any(d.record and d.record.legal_holds for d in facts.descendants)


def frozen_while_living(facts: Facts, record: Record) -> bool:
    if any(hold.freeze for other in (record, *facts.ancestors) if other for hold in other.legal_holds):
        return True
    # The nearest deleted ancestor decides, since one that was deleted earlier goes on at its own end.
    deleted = (a.state for a in facts.ancestors if a and a.state not in (State.LIVING, State.UNDELETING))
    return next(deleted, None) is State.RETAINED


def _longest(values: Iterable[tuple[str, str]]) -> Retention:
    ascending = sorted(values, key=lambda pair: (length(pair[1]), pair[1]))
    return {entry: value for entry, value in ascending if length(value)}
