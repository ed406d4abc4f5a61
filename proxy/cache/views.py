"""What one list or watch sees of all the shards' indexes. No I/O."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import NamedTuple

from proxy.api.logicalcluster import Cluster, settled_copy
from proxy.cache.index import Change, ClusterIndex
from routing.apierrors import expired
from routing.lifecycle import Audience
from routing.positions import Position
from routing.selectors import Selector, matches

Indexes = Mapping[str, ClusterIndex]


class ViewEvent(NamedTuple):
    type: str
    cluster: Cluster  # for DELETED, as it was last seen
    change: Change


def transition(was_visible: bool, is_visible: bool) -> str | None:
    if is_visible:
        return "MODIFIED" if was_visible else "ADDED"
    return "DELETED" if was_visible else None


def position_of(indexes: Indexes) -> dict[str, int]:
    return {shard: index.version for shard, index in indexes.items()}


def _winner(copies: Iterable[Cluster]) -> Cluster | None:
    return settled_copy(copies, lambda copy: copy)


@dataclass(frozen=True, slots=True)
class View:
    audience: Audience
    cluster: str | None = None  # None for all
    labels: Selector = ()

    def snapshot(self, indexes: Indexes, position: Position) -> list[Cluster]:
        """The clusters as they were at `position`, by name."""
        _check(indexes, position)
        merged: dict[str, Cluster] = {}
        for shard in sorted(indexes):
            state = indexes[shard].visible_at(self.audience, position.get(shard, 0))
            for name in state.keys() & merged.keys():
                state[name] = _winner((merged[name], state[name])) or state[name]
            merged |= state
        names = sorted(merged) if self.cluster is None else merged.keys() & {self.cluster}
        return [merged[name] for name in names if not self.labels or self._selects(merged[name])]

    def replay(self, indexes: Indexes, position: Position) -> tuple[list[ViewEvent], dict[str, int]]:
        """The events that turn the snapshot at `position` into the present one, and the position after them."""
        _check(indexes, position)
        shards = sorted(indexes)
        pending = {shard: indexes[shard].changes_after(position.get(shard, 0)) for shard in shards}
        # Each shard's copy of every cluster that is about to change there, as the client last saw it.
        seen = {shard: {change.name: change.before for change in reversed(pending[shard])} for shard in shards}

        def shown(name: str) -> Cluster | None:
            copies = (seen[shard].get(name, indexes[shard].clusters.get(name)) for shard in shards)
            return _winner(copy for copy in copies if copy and self.audience in copy.audiences)

        events = []
        for shard in shards:
            for change in pending[shard]:
                if self.cluster not in (None, change.name):
                    continue
                before = shown(change.name)
                seen[shard][change.name] = change.after
                after = shown(change.name)
                kind = transition(self._selects(before), self._selects(after)) if before is not after else None
                if kind and (subject := before if kind == "DELETED" else after):
                    events.append(ViewEvent(kind, subject, change))
        return events, {shard: max(position.get(shard, 0), indexes[shard].version) for shard in shards}

    def _selects(self, cluster: Cluster | None) -> bool:
        return cluster is not None and matches(self.labels, cluster.shown.labels)


def _check(indexes: Indexes, position: Position) -> None:
    for shard, index in indexes.items():
        if not index.knows(version := position.get(shard, 0)):
            raise expired(f'the changes after {version} on shard "{shard}" are not all known')
