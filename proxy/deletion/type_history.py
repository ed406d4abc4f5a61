"""What each WorkspaceType said during the last lift delay, as this replica saw it."""

import time
from collections import OrderedDict
from typing import NamedTuple

from proxy.api.tenancy import WorkspaceType
from proxy.deletion.retention import length


class _Superseded(NamedTuple):
    version: WorkspaceType
    at: float


class _History(NamedTuple):
    changed_at: float
    holding: _Superseded | None
    retaining: _Superseded | None  # the one with the longest retention


class TypeHistory:
    def __init__(self, delay: float) -> None:
        self.delay = delay
        self._types: OrderedDict[str, _History] = OrderedDict()  # only those that changed within the delay

    def record(self, entry: str, old: WorkspaceType | None) -> None:
        """Any write counts as a change: a list after a broken watch does not show what happened in between."""
        now = time.monotonic()
        history = self._types.pop(entry, _History(now, None, None))
        holding, retaining = history.holding, history.retaining
        included = holding is not None and self._counts(holding) and holding.version.includes_children
        if old and old.holds and (old.includes_children or not included):
            holding = _Superseded(old, now)
        if old and old.retain_annotation is not None:
            longest = retaining.version.retain_annotation if retaining and self._counts(retaining) else None
            if length(old.retain_annotation) >= length("0" if longest is None else longest):
                retaining = _Superseded(old, now)
        self._types[entry] = _History(now, holding, retaining)
        while self._types and next(iter(self._types.values())).changed_at < now - self.delay:
            self._types.popitem(last=False)

    def recent(self, entry: str) -> tuple[WorkspaceType, ...]:
        history = self._types.get(entry)
        earlier = (history.holding, history.retaining) if history else ()
        return tuple(one.version for one in earlier if one and self._counts(one))

    def settles_in(self, entry: str, watched_since: float) -> float:
        history = self._types.get(entry)
        since = max(history.changed_at, watched_since) if history else watched_since
        return min(max(since + self.delay - time.monotonic(), 0.0), self.delay)

    def _counts(self, earlier: _Superseded) -> bool:
        return time.monotonic() - earlier.at < self.delay
