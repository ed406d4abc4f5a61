"""The deletions and pauses that the soak has made, and what the history must say of them."""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from datetime import datetime, timedelta

from proxy.api.history import HistoryItem, Outcome

_SECOND = timedelta(seconds=1)  # to which the history's times are cut


@dataclass
class Ledger:
    ttl: timedelta
    user: str  # who deletes
    outcomes: dict[tuple[str, datetime], Outcome] = field(default_factory=dict)  # by cluster and deletionTimestamp
    pauses: list[tuple[datetime, datetime]] = field(default_factory=list)
    found: set[tuple[str, datetime]] = field(default_factory=set)

    def faults(self, items: Sequence[HistoryItem], listed_at: datetime) -> Iterator[str]:
        """No deletion may be under way. One that is younger than the TTL cannot have expired."""
        counts = Counter((item.cluster, item.deleted_at) for item in items)
        self.found |= counts.keys()
        young = {key for key in self.outcomes if key[1] > listed_at - self.ttl}
        yield from (f"{key} is there {counts[key]} times" for key in young | counts.keys() if counts[key] != 1)
        for item in items:
            made = (self.outcomes.get((item.cluster, item.deleted_at)), [self.user])
            if (item.outcome, [step.by for step in item.steps if step.step == "delete"]) != made:
                yield f"{item} should have the outcome and user {made}"
            lifts = [step.at for step in item.steps if step.step == "lift"]
            if any(began + _SECOND <= at <= ended - _SECOND for at in lifts for began, ended in self.pauses):
                yield f"{item} was lifted during a pause"
