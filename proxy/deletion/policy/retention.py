"""For how long a deleted workspace is retained, and whether a legal hold covers it. No I/O."""

from collections.abc import Iterable, Iterator, Mapping
from datetime import datetime, timedelta

from proxy.api.durations import parse_duration
from proxy.api.records import Record, State
from proxy.deletion.policy.facts import Descendant, Facts, Lineage, Presence

Retention = dict[str, str]  # the value of vwgate/retain-for or vwgate/retain-children-for, by type

MAX_POSTPONEMENT = timedelta(hours=24)


def own_retention(facts: Facts, recorded: Mapping[str, str], *, may_lift: bool = False) -> Retention:
    """A longer value counts at once. A shorter one, or none, counts only once the type has settled."""
    kept = ((entry, value) for entry, value in recorded.items() if not (may_lift and _is_decided(facts, entry)))
    return _longest([*_asked_by_types(facts, facts.lineage), *_asked_from_above(facts), *kept])


def _asked_by_types(facts: Facts, lineage: Lineage) -> Iterator[tuple[str, str]]:
    versions = (version for entry in lineage.entries for version in facts.types[entry].versions)
    return ((v.entry, v.retain_annotation) for v in versions if v.retain_annotation is not None)


def _asked_from_above(facts: Facts) -> Iterator[tuple[str, str]]:
    versions = (version for entry in facts.lineage_above.entries for version in facts.types[entry].versions)
    return ((v.entry, v.retain_children_annotation) for v in versions if v.retain_children_annotation is not None)


def _is_decided(facts: Facts, entry: str) -> bool:
    """Whether it is certain what this type now asks of the workspace. A type in between may be missing."""
    known = facts.types[entry]
    if known.current is None:
        return known.settled and known.presence is Presence.REMOVED
    asks_above = known.current.retain_children_annotation is not None
    lineages = (facts.lineage, facts.lineage_above) if asks_above else (facts.lineage,)
    return known.settled and all(entry in lineage.entries or _has_settled(facts, lineage) for lineage in lineages)


def _has_settled(facts: Facts, lineage: Lineage) -> bool:
    return lineage.complete and all(facts.types[entry].settled for entry in lineage.entries)


def subtree_retention(facts: Facts, record: Record) -> Retention:
    """Of the workspace and of all that go with it. A descendant that was deleted earlier has its own end."""
    going = (descendant for descendant in facts.descendants if descendant.goes_with_it)
    below = (pair for descendant in going for pair in _asked_by_descendant(facts, descendant))
    return _longest([*own_retention(facts, record.retention).items(), *below])


def _asked_by_descendant(facts: Facts, descendant: Descendant) -> Iterator[tuple[str, str]]:
    """It is not deleted by itself, so what it has from vwgate/retain-children-for does not count."""
    yield from _asked_by_types(facts, descendant.lineage)
    for entry, value in descendant.record.retention.items() if descendant.record else ():
        current = facts.types[entry].current
        if not current or value != current.retain_children_annotation:
            yield entry, value


def corrected(facts: Facts, retention: Mapping[str, str]) -> Retention:
    """After a deletion, only a value that could not be read is taken from its type again."""
    values: list[tuple[str, str | None]] = []
    for entry, value in retention.items():
        known = facts.types[entry]
        if parse_duration(value) is not None or not known.settled:
            values.append((entry, value))
        elif known.current:
            values += ((entry, known.current.retain_annotation), (entry, known.current.retain_children_annotation))
    return _longest((entry, value) for entry, value in values if value is not None)


def end_of(retention: Mapping[str, str], deleted_at: datetime) -> datetime | None:
    """None if there is no retention, or if a value cannot be read."""
    longest = max(map(length, retention.values()), default=timedelta.max)
    return None if longest == timedelta.max else deleted_at + longest


def length(value: str | None) -> timedelta:
    """A value that cannot be read is longer than any other."""
    duration = parse_duration("0" if value is None else value)
    return timedelta.max if duration is None else duration


def within_retention(facts: Facts, record: Record) -> bool:
    if record.retention_ended or record.purged:
        return False
    return facts.times.reached < record.retained_until if record.retained_until else bool(record.retention)


def postponed_end(facts: Facts, record: Record) -> datetime | None:
    """A new end for a retention that ended while this replica was not watching. It may have been undeleted since.

    A legal hold has its own end, which comes when someone clears it.
    """
    end, times = record.retained_until, facts.times
    if end is None or record.retention_ended or record.purged or record.under_legal_hold or end >= times.watched_since:
        return None
    longest = max(map(length, record.retention.values()), default=MAX_POSTPONEMENT)
    return times.now + min(longest, MAX_POSTPONEMENT)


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
