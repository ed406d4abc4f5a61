"""What is the same for all workspaces at one replica: the cache, the clocks, and the switches."""

import time
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from datetime import UTC, datetime, timedelta

from proxy.api.durations import now
from proxy.cache.lookup import Lookup
from proxy.cache.shard import Shard
from proxy.deletion.expectations import Expectations
from proxy.deletion.policy.facts import Times
from proxy.deletion.type_history import TypeHistory

_DATE_LAG = timedelta(seconds=2)  # by how much a Date header can trail the clock that wrote it
_NEVER = datetime(1970, 1, 1, tzinfo=UTC)
_SKEWED_SECONDS = 60.0  # how often an end is looked at once only one of the clocks has reached it


@dataclass
class Environment:
    lookup: Lookup
    type_history: TypeHistory
    paused: bool = False  # this replica alone
    local_time: Callable[[], datetime] = now
    protect_all: bool | None = None
    children_are_retained: bool = False  # until a type asks for that, the cache is not searched for ancestors' types
    expectations: Expectations = field(default_factory=Expectations)

    def times(self, home: Shard | None, *others: Shard | None) -> Times:
        """`home` stores the Workspace, so it wrote the deletionTimestamp."""
        local, kcp = self.local_time(), self._kcp_time(home)
        reached = min(local, kcp) if kcp else _NEVER
        present = min(max(local, kcp), kcp + _DATE_LAG) if kcp else local
        return Times(present, reached, reached - _watched_for(filter(None, (home or self.lookup.root, *others))))

    def seconds_until(self, moment: datetime, home: Shard | None) -> float:
        """When to look whether both clocks have reached it. The one that is behind may be corrected meanwhile."""
        behind, ahead = sorted((self.local_time(), self._kcp_time(home) or _NEVER))
        return max((moment - ahead).total_seconds(), min((moment - behind).total_seconds(), _SKEWED_SECONDS))

    def _kcp_time(self, home: Shard | None) -> datetime | None:
        return (home or self.lookup.root).backend.clock.now()


def _watched_for(shards: Iterable[Shard]) -> timedelta:
    """A restore of a shard's etcd breaks its watches."""
    return timedelta(seconds=max(time.monotonic() - max(shard.watched_since for shard in shards), 0))
