"""The metrics that are read from the cache when Prometheus asks. Every replica reports the same workspaces."""

import time
from collections import Counter
from collections.abc import Iterator, Mapping

from prometheus_client.core import GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from proxy.api.durations import seconds_since, timestamp
from proxy.api.logicalcluster import Cluster
from proxy.api.records import Record, State
from proxy.api.tenancy import WorkspaceInfo
from proxy.cache.lookup import Lookup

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


class CacheMetrics(Collector):
    def __init__(self, lookup: Lookup) -> None:
        self._lookup = lookup

    def collect(self) -> Iterator[Metric]:
        yield from self._shards()
        yield from self._waiting()
        yield from self._deletions()

    def _shards(self) -> Iterator[Metric]:
        size = GaugeMetricFamily("vwgate_index_clusters", "Clusters in the index.", labels=["shard"])
        age = GaugeMetricFamily("vwgate_index_age_seconds", "The oldest of a shard's watch ages.", labels=["shard"])
        ages = GaugeMetricFamily(
            "vwgate_watch_age_seconds", "Time since a watch was heard.", labels=["shard", "resource"]
        )
        inactive = GaugeMetricFamily("vwgate_inactive_clusters", "Clusters that are marked inactive.", labels=["shard"])
        unreadable = GaugeMetricFamily("vwgate_unreadable_objects", "Objects that cannot be read.", labels=["shard"])
        for name, shard in self._lookup.shards.items():
            clusters, reflectors = shard.index.clusters.values(), shard.reflectors
            size.add_metric([name], len(clusters))
            age.add_metric([name], time.monotonic() - min(reflector.heard for reflector in reflectors.values()))
            for resource, reflector in reflectors.items():
                ages.add_metric([name, resource], time.monotonic() - reflector.heard)
            inactive.add_metric([name], sum(cluster.inactive for cluster in clusters))
            records = sum(bool(cluster.unreadable) for cluster in clusters)
            records += sum(bool(workspace.unreadable) for workspace in shard.workspaces.by_key.values())
            unreadable.add_metric([name], records + sum(len(reflector.unreadable) for reflector in reflectors.values()))
        return iter((size, age, ages, inactive, unreadable))

    def _waiting(self) -> Iterator[Metric]:
        since: dict[tuple[str, str], dict[str, str]] = {}
        for shard in self._lookup.shards.values():
            for audience, clusters in shard.index.visible.items():
                since.setdefault((audience.lifecycle.role, audience.name), {}).update(
                    (cluster.name, cluster.waiting_since(audience)) for cluster in clusters.values()
                )
        rows: dict[tuple[str, str], list[str]] = {}
        for role, name in sorted(since, key=lambda key: min(since[key].values())):  # the longest waits keep their names
            known = len(rows) < MAX_NAMES and self._lookup.known_type(name)
            rows.setdefault((role, name if known else OTHER), []).extend(since[role, name].values())

        labels = ["role", "name"]
        count = GaugeMetricFamily("vwgate_waiting_workspaces", "Workspaces that wait for a controller.", labels=labels)
        oldest = GaugeMetricFamily("vwgate_oldest_waiting_seconds", "The longest such wait.", labels=labels)
        for key, timestamps in rows.items():
            count.add_metric(key, len(timestamps))
            oldest.add_metric(key, seconds_since(min(timestamps)))
        return iter((count, oldest))

    def _deletions(self) -> Iterator[Metric]:
        lookup = self._lookup
        keys = {workspace.key for workspace in lookup.workspaces if workspace.deleted or workspace.record}
        for shard in lookup.shards.values():
            keys.update(cluster.name for cluster in shard.index.clusters.values() if cluster.deleted or cluster.record)
        since: dict[str, list[str]] = {state: [] for state in STATES}
        late: Counter[str] = Counter()
        legal_holds = 0
        for key in keys:
            workspace, cluster = lookup.workspaces.get(key), lookup.cluster(key)
            record = workspace.record if workspace else cluster.record if cluster else None
            if found := deletion_state(workspace, cluster, record):
                since[found[0]].append(found[1])
            late.update(record.overdue if record else ())
            legal_holds += len(record.legal_holds) if record else 0

        count = GaugeMetricFamily("vwgate_deletions", "Deleted workspaces, by what they wait for.", labels=["state"])
        oldest = GaugeMetricFamily("vwgate_oldest_deletion_seconds", "The longest time in a state.", labels=["state"])
        for state, timestamps in since.items():
            count.add_metric([state], len(timestamps))
            oldest.add_metric([state], seconds_since(min(timestamps, default="")))
        overdue = GaugeMetricFamily("vwgate_overdue_workspaces", "Terminators past their deadlines.", labels=["name"])
        for name, number in _bounded(late).items():
            overdue.add_metric([name], number)
        return iter(
            (count, oldest, overdue, GaugeMetricFamily("vwgate_legal_holds", "Legal holds.", value=legal_holds))
        )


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
