"""One shard's clusters, with enough history to resume a watch or to continue a list. No I/O."""

import time
from collections import deque
from collections.abc import Callable, Hashable, Iterable
from dataclasses import dataclass, field
from itertools import takewhile

from proxy.api.decoding import decode
from proxy.api.logicalcluster import Cluster
from proxy.client.store import missing
from routing.lifecycle import Audience

HISTORY_BYTES = 8 * 1024 * 1024
HISTORY_SECONDS = 180.0  # three times as long as a watcher sleeps between bookmarks
_MAX_GAPS = 32


@dataclass(frozen=True, slots=True)
class Change:
    version: int
    name: str
    before: Cluster | None
    after: Cluster | None
    at: float
    frames: dict[Hashable, bytes] = field(default_factory=dict)  # its encodings, shared by all who watch

    @property
    def size(self) -> int:
        return max(len(cluster.detail.raw) for cluster in (self.before, self.after) if cluster and cluster.detail)


# Told whose watchers should look, where None stands for all, and the old and new cluster if one changed.
IndexListener = Callable[[Iterable[Audience] | None, Cluster | None, Cluster | None], None]


class ClusterIndex:
    def __init__(self, listener: IndexListener, history_bytes: int = HISTORY_BYTES) -> None:
        self.clusters: dict[str, Cluster] = {}
        self.visible: dict[Audience, dict[str, Cluster]] = {}
        self.recorded_children: dict[str, set[str]] = {}  # the clusters that have a record, by its parent
        self.version = 0
        self.epoch = object()  # versions can be compared only within one epoch
        self._listener = listener
        self._history: deque[Change] = deque()
        self._history_bytes = history_bytes
        self._size = self._unannounced = 0
        self._floor = 0
        # Ranges of versions that a new list skipped. The state at both ends is known, but not the changes between.
        self._gaps: deque[tuple[int, int]] = deque()

    def knows(self, version: int) -> bool:
        """Whether every change after this version can be replayed. That includes versions that are yet to come."""
        return version >= self._floor and not any(start < version < end for start, end in self._gaps)

    def changes_after(self, version: int) -> list[Change]:
        return [*takewhile(lambda change: change.version > version, reversed(self._history))][::-1]

    def visible_at(self, audience: Audience, version: int) -> dict[str, Cluster]:
        state = dict(self.visible.get(audience, ()))
        for change in reversed(self.changes_after(version)):
            if change.before and audience in change.before.audiences:
                state[change.name] = change.before
            else:
                state.pop(change.name, None)
        return state

    def apply(self, item: Cluster, version: int, *, deleted: bool) -> None:
        self.version = version
        self._record(item.name, None if deleted else item, version)

    def advance(self, version: int) -> None:
        self.version = version
        self._listener((), None, None)

    def has(self, item: Cluster) -> bool:
        return _same(self.clusters.get(item.name), item)

    def replace(self, items: list[Cluster], version: int, among: Iterable[Cluster] | None = None) -> None:
        """Turns the difference from a fresh list into changes, all at once: a watcher cannot stop halfway."""
        gone = missing(self.clusters.values() if among is None else among, items, lambda cluster: cluster.name)
        changed = [item for item in items if not self.has(item)]
        start, self.version = self.version, version
        # The list does not say at which version a cluster was deleted, so its event gets one inside the gap. A client
        # that stops right after that event gets 410, and lists again.
        for cluster in gone:
            self._record(cluster.name, None, start + 1)
        for item in sorted(changed, key=lambda item: item.version):
            self._record(item.name, item, item.version)
        # The watch had brought every change up to `start`, so news from before it is from another history.
        if version < start or (gone and version == start) or any(item.version <= start for item in changed):
            self._begin_epoch()
        elif version > start:
            self._gaps.append((start, version))
        if len(self._gaps) > _MAX_GAPS:
            self._floor = max(self._floor, self._gaps.popleft()[1])
        self._listener(None, None, None)

    def _begin_epoch(self) -> None:
        """The backend was restored from a backup, so no watch can go on from before now."""
        self.epoch, self._floor, self._size = object(), self.version, 0
        self._history.clear()
        self._gaps.clear()

    def _record(self, name: str, after: Cluster | None, version: int) -> None:
        before = self.clusters.get(name) if after else self.clusters.pop(name, None)
        audiences = {audience for cluster in (before, after) if cluster for audience in cluster.audiences}
        for audience in before.audiences if before else ():
            del self.visible[audience][name]
            if not self.visible[audience]:
                del self.visible[audience]
        if before and before.record:
            self.recorded_children[before.record.parent].remove(name)
            if not self.recorded_children[before.record.parent]:
                del self.recorded_children[before.record.parent]
        if after:
            self.clusters[name] = after
            if after.record:
                self.recorded_children.setdefault(after.record.parent, set()).add(name)
            for audience in after.audiences:
                self.visible.setdefault(audience, {})[name] = after
        if audiences:
            self._remember(Change(version, name, before, after, time.monotonic()))
        self._listener(audiences, before, after)

    def _remember(self, change: Change) -> None:
        self._history.append(change)
        self._size += change.size
        while self._history and (self._size > self._history_bytes or self._history[0].at < change.at - HISTORY_SECONDS):
            forgotten = self._history.popleft()
            self._size -= forgotten.size
            self._floor = max(self._floor, forgotten.version)
        # A watch is woken only for its own terminator's changes. All are woken now and then, so that each moves its
        # position forward before the history behind it is dropped.
        self._unannounced += change.size
        if self._unannounced > self._history_bytes // 4:
            self._unannounced = 0
            self._listener(None, None, None)


def _same(known: Cluster | None, listed: Cluster) -> bool:
    """The version does not settle it: a backend that was restored from a backup uses the same versions again."""
    if not (known and known.detail and listed.detail):
        return known == listed
    old, new = known.detail.raw, listed.detail.raw
    return known.version == listed.version and (old == new or decode(old) == decode(new))
