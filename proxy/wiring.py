"""What stands behind the filter chain: the whole gateway, or only its webhook."""

from collections.abc import Callable, Coroutine
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from authz.reviews import AccessReviewer, Reviews
from proxy.api import kcp
from proxy.cache.fleet import Fleet
from proxy.client.backend import Backend
from proxy.delegation import FleetReviews, PlainReviews
from proxy.deletion.reconciler import Holds
from proxy.guards.inspector import RequestInspector
from proxy.guards.judge import Judge
from proxy.guards.topology import KcpTopology, SingleCluster
from proxy.guards.webhook import Webhook
from proxy.handlers.content import Content
from proxy.handlers.discovery import Discovery
from proxy.handlers.list import Lister
from proxy.handlers.status_update import StatusWriter
from proxy.handlers.watch import watch_clusters
from proxy.http.call import Handler
from proxy.settings import Settings
from proxy.startup import inspect_root, require_hold_support
from proxy.telemetry.audit import AuditLog
from proxy.telemetry.metrics import FleetMetrics, Metrics
from routing.route import Kind


@dataclass
class Components:
    metrics: Metrics
    audit: AuditLog
    reviews: Reviews
    reviewer: AccessReviewer
    home: str  # the cluster whose RBAC decides who reads the metrics
    ready: Callable[[], bool]
    jobs: list[Callable[[], Coroutine[Any, Any, None]]]
    handlers: dict[Kind, Handler] = field(default_factory=dict)


async def wire_gateway(settings: Settings, metrics: Metrics, audit: AuditLog) -> Components:
    backend = Backend("the backend", settings.credentials)
    try:
        root = await inspect_root(backend)
        if settings.holds:
            await require_hold_support(backend)
    finally:
        backend.close()

    fleet = Fleet(settings.credentials, root.shard, root.identity, settings.shard_credentials)
    metrics.registry.register(FleetMetrics(fleet))
    reviews = FleetReviews(fleet, metrics)
    components = Components(
        metrics, audit, reviews, AccessReviewer(reviews), kcp.ROOT, lambda: fleet.ready, [fleet.run]
    )
    if settings.holds:
        components.jobs.append(Holds(fleet, metrics, audit).run)
    screen = None
    if settings.guards:
        judge = Judge(KcpTopology(fleet), components.reviewer, settings.cascade_groups)
        screen = RequestInspector(judge, fleet).screen
        components.handlers[Kind.ADMISSION] = Webhook(judge, settings.webhook_allowed_names).review

    lister = Lister(fleet, settings.lists_from_cache)
    content = Content(fleet, components.reviewer, Discovery(fleet.root.backend), screen)
    components.handlers |= {
        Kind.LIST: lister.list_clusters,
        Kind.GET: lister.get_cluster,
        Kind.WATCH: partial(watch_clusters, lister),
        Kind.STATUS: StatusWriter(fleet, metrics, settings.allow_status_conditions).write_status,
        Kind.DISCOVERY: content.discover,
        Kind.CONTENT: content.reach,
        Kind.PASS: content.pass_through,
    }
    return components


async def wire_webhook(settings: Settings, metrics: Metrics, audit: AuditLog) -> Components:
    """For plain Kubernetes, where there is nothing to index and nothing is relayed."""
    backend = Backend("the API server", settings.credentials)
    await backend.read("/apis")
    reviews, place = PlainReviews(backend, metrics), SingleCluster(backend)
    components = Components(metrics, audit, reviews, AccessReviewer(reviews), "", lambda: True, [place.run])
    judge = Judge(place, components.reviewer, settings.cascade_groups)
    components.handlers[Kind.ADMISSION] = Webhook(judge, settings.webhook_allowed_names).review
    return components
