"""Prometheus metrics. No label takes its value from a request's text."""

import asyncio
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cache

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, ProcessCollector, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from proxy.cache.lookup import Lookup
from proxy.http.limits import Limits
from proxy.telemetry.audit import AuditLog
from proxy.telemetry.gauges import CacheMetrics


class Metrics:
    def __init__(self, limits: Limits, audit: AuditLog) -> None:
        self._cache: CacheMetrics | None = None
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
        for step in ("missed", "postpone", "restore", "skip"):  # so that an alert sees the first one as an increase
            self.hold_steps.labels(step)
        self.content_lost = Counter("vwgate_content_lost", "Workspaces swept before their release.", registry=registry)
        self.failing_holds = Gauge(
            "vwgate_failing_holds", "Workspaces whose next step keeps failing.", registry=registry
        )
        self.paused = Gauge("vwgate_paused", "Whether deletions are paused at this replica.", registry=registry)
        ProcessCollector(registry=registry)
        registry.register(_Load(limits, audit))

    def report_cache(self, lookup: Lookup) -> None:
        self._cache = CacheMetrics(lookup)

    async def scrape(self) -> bytes:
        of_cache = await self._cache.read() if self._cache else []
        return generate_latest(self.registry) + generate_latest(_Reading(of_cache))

    def observe(self, route: str, code: int, seconds: float | None) -> None:
        self._counter(route, code).inc()
        if seconds is not None:
            self._histogram(route).observe(seconds)


@dataclass(frozen=True)
class _Reading(Collector):
    metrics: list[Metric]

    def collect(self) -> list[Metric]:
        return self.metrics


class _Load(Collector):
    def __init__(self, limits: Limits, audit: AuditLog) -> None:
        self._limits = limits
        self._audit = audit

    def collect(self) -> Iterator[Metric]:
        limits = self._limits
        yield GaugeMetricFamily("vwgate_watchers", "Open watches.", value=limits.watches.used)
        in_flight = GaugeMetricFamily("vwgate_requests_in_flight", "Open requests.", labels=["pool"])
        for pool in (limits.reads, limits.writes):
            in_flight.add_metric([pool.what], pool.used)
        yield in_flight
        yield CounterMetricFamily("vwgate_audit_failures", "Audit events that were lost.", value=self._audit.failures)
        yield GaugeMetricFamily("vwgate_tasks", "Tasks on the event loop.", value=len(asyncio.all_tasks()))
