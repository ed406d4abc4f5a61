"""The metrics that are read from the cache when Prometheus asks. Every replica reports the same workspaces."""

import time
from collections import Counter, defaultdict
from collections.abc import Mapping
from dataclasses import dataclass

from prometheus_client.core import GaugeMetricFamily, Metric

from proxy.api.durations import now, seconds_since, timestamp
from proxy.api.logicalcluster import Cluster
from proxy.api.ownership import current_record
from proxy.api.records import Record, State
from proxy.api.tenancy import WorkspaceInfo
from proxy.cache.lookup import Lookup
from proxy.cache.slices import slices
from routing.lifecycle import Audience

MAX_NAMES = 100  # tenants can create types, so past this many the rest are counted together
OTHER = "other"
STATES = (
    "pending",
    "retained",
    "legal_hold",
    "undeleting",
    "held",
    "waiting_for_children",
    "terminating",
    "finalizing",
)


@dataclass(slots=True)
class _Waits:
    count: int = 0
    earliest: str = ""

    def add(self, since: str, count: int = 1) -> None:
        self.earliest = min(self.earliest, since) if self.count else since
        self.count += count


class CacheMetrics:
    """It walks the cache in slices, so a workspace that changes meanwhile may count as it was or as it is."""

    def __init__(self, lookup: Lookup) -> None:
        self._lookup = lookup

    async def read(self) -> list[Metric]:
        return [*await self._shards(), *await self._waiting(), *await self._deletions()]

    async def _shards(self) -> tuple[Metric, ...]:
        size = GaugeMetricFamily("vwgate_index_clusters", "Clusters in the index.", labels=["shard"])
        age = GaugeMetricFamily("vwgate_index_age_seconds", "The oldest of a shard's watch ages.", labels=["shard"])
        ages = GaugeMetricFamily(
            "vwgate_watch_age_seconds", "Time since a watch was heard.", labels=["shard", "resource"]
        )
        inactive = GaugeMetricFamily("vwgate_inactive_clusters", "Clusters that are marked inactive.", labels=["shard"])
        unreadable = GaugeMetricFamily("vwgate_unreadable_objects", "Objects that cannot be read.", labels=["shard"])
        unconfirmed = GaugeMetricFamily(
            "vwgate_unconfirmed_workspaces", "Workspaces whose cluster does not name them.", labels=["shard"]
        )
        skew = GaugeMetricFamily("vwgate_clock_skew_seconds", "This replica's clock minus a shard's.", labels=["shard"])
        for name, shard in [*self._lookup.shards.items()]:
            if shard_time := shard.backend.clock.now():
                skew.add_metric([name], (now() - shard_time).total_seconds())
            reflectors = shard.reflectors
            size.add_metric([name], len(shard.index.clusters))
            age.add_metric([name], time.monotonic() - min(reflector.heard for reflector in reflectors.values()))
            for resource, reflector in reflectors.items():
                ages.add_metric([name, resource], time.monotonic() - reflector.heard)
            marked, damaged = 0, sum(len(reflector.unreadable) for reflector in reflectors.values())
            async for clusters in slices(shard.index.clusters.values()):
                marked += len([cluster for cluster in clusters if cluster.inactive])
                damaged += len([cluster for cluster in clusters if cluster.unreadable])
            async for workspaces in slices(shard.workspaces.by_key.values()):
                damaged += len([workspace for workspace in workspaces if workspace.unreadable])
            inactive.add_metric([name], marked)
            unreadable.add_metric([name], damaged)
            claims = shard.workspaces.unconfirmed.items()
            unconfirmed.add_metric([name], sum(len(found) for claim, found in claims if self._lookup.cluster(claim)))
        return size, age, ages, inactive, unreadable, unconfirmed, skew

    async def _waiting(self) -> tuple[Metric, ...]:
        shards, waits = [*self._lookup.shards.values()], defaultdict[Audience, _Waits](_Waits)
        async for audiences in slices({audience for shard in shards for audience in shard.index.visible}):
            for audience in audiences:
                visible: dict[str, Cluster] = {}
                for shard in shards:  # two of them have a cluster while it moves
                    visible |= shard.index.visible.get(audience, {})
                async for clusters in slices(visible.values()):
                    waits[audience].add(min(cluster.waiting_since(audience) for cluster in clusters), len(clusters))
        rows = defaultdict[tuple[str, str], _Waits](_Waits)
        for audience, wait in sorted(waits.items(), key=lambda item: item[1].earliest):  # the longest keep their names
            known = len(rows) < MAX_NAMES and self._lookup.known_type(audience.name)
            rows[audience.lifecycle.role, audience.name if known else OTHER].add(wait.earliest, wait.count)

        labels = ["role", "name"]
        count = GaugeMetricFamily("vwgate_waiting_workspaces", "Workspaces that wait for a controller.", labels=labels)
        oldest = GaugeMetricFamily("vwgate_oldest_waiting_seconds", "The longest such wait.", labels=labels)
        for key, wait in rows.items():
            count.add_metric(key, wait.count)
            oldest.add_metric(key, seconds_since(wait.earliest))
        return count, oldest

    async def _deletions(self) -> tuple[Metric, ...]:
        lookup, waits = self._lookup, {state: _Waits() for state in STATES}
        late: Counter[str] = Counter()
        legal_holds = postponed = 0
        async for keys in slices(await self._counted_keys()):
            for key in keys:
                workspace, cluster = lookup.workspaces.get(key), lookup.cluster(key)
                record = current_record(workspace, cluster)
                if found := deletion_state(workspace, cluster, record):
                    waits[found[0]].add(found[1])
                if record and record.overdue:
                    late.update(record.overdue)
                legal_holds += len(record.legal_holds) if record else 0
                postponed += bool(record and record.postponed)

        count = GaugeMetricFamily("vwgate_deletions", "Deleted workspaces, by what they wait for.", labels=["state"])
        oldest = GaugeMetricFamily("vwgate_oldest_deletion_seconds", "The longest time in a state.", labels=["state"])
        for state, wait in waits.items():
            count.add_metric([state], wait.count)
            oldest.add_metric([state], seconds_since(wait.earliest))
        overdue = GaugeMetricFamily("vwgate_overdue_workspaces", "Terminators past their deadlines.", labels=["name"])
        for name, number in _bounded(late).items():
            overdue.add_metric([name], number)
        held = GaugeMetricFamily("vwgate_legal_holds", "Legal holds.", value=legal_holds)
        later = GaugeMetricFamily("vwgate_postponed_retentions", "Ends that no gateway saw coming.", value=postponed)
        return count, oldest, overdue, held, later

    async def _counted_keys(self) -> set[str]:
        """All but the ordinary living workspaces."""
        keys, workspace_of = set[str](), self._lookup.workspaces.get
        for shard in [*self._lookup.shards.values()]:
            async for workspaces in slices(shard.workspaces.by_key.values()):
                keys.update(
                    w.key
                    for w in workspaces
                    if w.deleted or ((r := w.record or w.unsigned) and (r.legal_holds or r.overdue))
                )
            async for clusters in slices(shard.index.clusters.values()):
                keys.update(c.name for c in clusters if c.deleted or (c.record and not workspace_of(c.name)))
        return keys


def deletion_state(
    workspace: WorkspaceInfo | None, cluster: Cluster | None, record: Record | None
) -> tuple[str, str] | None:
    """What a deleted workspace waits for, and since when. Only "retained" and "legal_hold" are waits by design."""
    if cluster and cluster.deleted:
        return "terminating" if cluster.terminators else "finalizing", cluster.deleted
    deleted = workspace.deleted if workspace else timestamp(record.changed_at) if record else ""
    if not deleted:
        return None
    if record is None or record.since is None or record.state is State.LIVING:
        return "pending", deleted
    since = timestamp(record.since)
    if record.state is not State.RETAINED:
        names = {State.UNDELETING: "undeleting", State.HELD: "held", State.WAITING_FOR_CHILDREN: "waiting_for_children"}
        return names.get(record.state, "pending"), since
    if record.under_legal_hold:
        return "legal_hold", since
    end = timestamp(record.retained_until) if record.retained_until else since  # a value that cannot be read has no end
    return ("pending", end) if seconds_since(end) > 0 else ("retained", since)


def _bounded(counts: Counter[str]) -> Mapping[str, int]:
    named = dict(counts.most_common(MAX_NAMES))
    rest = counts.total() - sum(named.values())
    return named | {OTHER: rest} if rest else named
