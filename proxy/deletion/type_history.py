"""What each WorkspaceType said during the last lift delay, as this replica saw it."""

import time
from collections import OrderedDict
from collections.abc import Callable
from typing import Any, NamedTuple

from proxy.api.tenancy import WorkspaceType
from proxy.deletion.policy.retention import length

# For each of these ways to protect, the earlier version that protected most is kept.
_MEASURES: tuple[Callable[[WorkspaceType], Any], ...] = (
    lambda version: (version.holds, version.includes_children),
    lambda version: length(version.retain_annotation),
    lambda version: length(version.retain_children_annotation),
)


class _Superseded(NamedTuple):
    version: WorkspaceType
    at: float


class _RecentChanges(NamedTuple):
    changed_at: float
    strongest: tuple[_Superseded, ...] = ()


class TypeHistory:
    def __init__(self, delay: float) -> None:
        self.delay = delay
        self._types: OrderedDict[str, _RecentChanges] = OrderedDict()  # only those that changed within the delay

    def record(self, entry: str, old: WorkspaceType | None) -> None:
        """Any write counts as a change: a list after a broken watch does not show what happened in between."""
        now = time.monotonic()
        latest_first = sorted(self._superseded(entry), key=lambda earlier: -earlier.at)
        candidates = [_Superseded(old, now), *latest_first] if old else latest_first
        strongest = (max(candidates, key=lambda one: measure(one.version)) for measure in _MEASURES if candidates)
        self._types[entry] = _RecentChanges(now, tuple(dict.fromkeys(strongest)))
        self._types.move_to_end(entry)
        while self._types and next(iter(self._types.values())).changed_at < now - self.delay:
            self._types.popitem(last=False)

    def recent(self, entry: str) -> tuple[WorkspaceType, ...]:
        return tuple(earlier.version for earlier in self._superseded(entry))

    def settles_in(self, entry: str, watched_since: float) -> float:
        history = self._types.get(entry)
        since = max(history.changed_at, watched_since) if history else watched_since
        return min(max(since + self.delay - time.monotonic(), 0.0), self.delay)

    def _superseded(self, entry: str) -> list[_Superseded]:
        history = self._types.get(entry)
        return [one for one in history.strongest if time.monotonic() - one.at < self.delay] if history else []
