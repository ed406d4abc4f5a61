"""Prometheus metrics. No label takes its value from a request's text."""

import asyncio
import time
from collections.abc import Iterator
from functools import cache

from prometheus_client import CollectorRegistry, Counter, Histogram, ProcessCollector
from prometheus_client.core import GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from proxy.api.durations import seconds_since
from proxy.cache.fleet import Fleet
from proxy.http.limits import Limits
from routing.lifecycle import TERMINATING

MAX_NAMES = 100  # tenants can create types, so past this many the rest are counted together
OTHER = "other"


class Metrics:
    def __init__(self, limits: Limits) -> None:
        self.registry = registry = CollectorRegistry()
        requests = Counter("vwgate_requests", "Requests answered.", ["route", "code"], registry=registry)
        latency = Histogram(
            "vwgate_request_duration_seconds",
            "Time to answer a request that is not a watch.",
            ["route"],
            buckets=(0.001, 0.005, 0.025, 0.1, 0.5, 2.5, 10, 60),
            registry=registry,
        )
        self._counter, self._histogram = cache(requests.labels), cache(latency.labels)
        self.reviews = Counter("vwgate_reviews", "Reviews sent to the backend.", ["kind", "result"], registry=registry)
        self.releases = Counter("vwgate_releases", "Entries removed by controllers.", ["role"], registry=registry)
        self.hold_steps = Counter("vwgate_hold_steps", "Steps taken for holds.", ["step"], registry=registry)
        self.hold_steps.labels("missed")  # so that an alert sees the first one as an increase
        ProcessCollector(registry=registry)
        registry.register(_Load(limits))

    def observe(self, route: str, code: int, seconds: float | None) -> None:
        self._counter(route, code).inc()
        if seconds is not None:
            self._histogram(route).observe(seconds)


class _Load(Collector):
    def __init__(self, limits: Limits) -> None:
        self._limits = limits

    def collect(self) -> Iterator[Metric]:
        limits = self._limits
        yield GaugeMetricFamily("vwgate_watchers", "Open watches.", value=limits.watches.used)
        in_flight = GaugeMetricFamily("vwgate_requests_in_flight", "Open requests.", labels=["pool"])
        for pool in (limits.reads, limits.writes):
            in_flight.add_metric([pool.what], pool.used)
        yield in_flight
        yield GaugeMetricFamily("vwgate_tasks", "Tasks on the event loop.", value=len(asyncio.all_tasks()))


class FleetMetrics(Collector):
    def __init__(self, fleet: Fleet) -> None:
        self._fleet = fleet

    def collect(self) -> Iterator[Metric]:
        yield from self._shards()
        yield from self._waiting()

    def _shards(self) -> Iterator[Metric]:
        size = GaugeMetricFamily("vwgate_index_clusters", "Clusters in the index.", labels=["shard"])
        age = GaugeMetricFamily("vwgate_index_age_seconds", "Time since the shard was last heard.", labels=["shard"])
        for name, shard in self._fleet.shards.items():
            size.add_metric([name], len(shard.index.clusters))
            age.add_metric([name], time.monotonic() - shard.cluster_reflector.heard)
        return iter((size, age))

    def _waiting(self) -> Iterator[Metric]:
        since: dict[tuple[str, str], dict[str, str]] = {}
        for shard in self._fleet.shards.values():
            for (lifecycle, name), clusters in shard.index.visible.items():
                since.setdefault((lifecycle.role, name), {}).update(
                    (c.name, c.shown.deleted if lifecycle is TERMINATING else c.shown.created)
                    for c in clusters.values()
                )
        rows: dict[tuple[str, str], list[str]] = {}
        for role, name in sorted(since, key=lambda key: min(since[key].values())):  # the longest waits keep their names
            known = len(rows) < MAX_NAMES and self._fleet.known_type(name)
            rows.setdefault((role, name if known else OTHER), []).extend(since[role, name].values())

        labels = ["role", "name"]
        count = GaugeMetricFamily("vwgate_waiting_workspaces", "Workspaces that wait for a controller.", labels=labels)
        oldest = GaugeMetricFamily("vwgate_oldest_waiting_seconds", "The longest such wait.", labels=labels)
        for key, timestamps in rows.items():
            count.add_metric(key, len(timestamps))
            oldest.add_metric(key, seconds_since(min(timestamps)))
        return iter((count, oldest))
