"""What stands behind the filter chain: the whole gateway, or only its webhook."""

from collections.abc import Callable, Coroutine
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from authz.reviews import AccessReviewer, Reviews
from proxy import kcp
from proxy.audit import AuditLog
from proxy.backend import Backend
from proxy.calls import Handler
from proxy.content import Content
from proxy.discovery import Discovery
from proxy.fleet import Fleet
from proxy.guarding.admission import Webhook
from proxy.guarding.judging import Judge
from proxy.guarding.places import Kcp, PlainCluster
from proxy.guarding.relayed import RelayGuards
from proxy.holds import Holds
from proxy.listing import Lister
from proxy.metrics import FleetMetrics, Metrics
from proxy.releasing import StatusWriter
from proxy.reviewing import FleetReviews, PlainReviews
from proxy.settings import Settings
from proxy.startup import inspect_root, require_hold_support
from proxy.watching import watch_clusters
from routing.route import Kind


@dataclass
class Site:
    metrics: Metrics
    audit: AuditLog
    reviews: Reviews
    reviewer: AccessReviewer
    home: str  # the cluster whose RBAC decides who reads the metrics
    ready: Callable[[], bool]
    jobs: list[Callable[[], Coroutine[Any, Any, None]]]
    handlers: dict[Kind, Handler] = field(default_factory=dict)


async def gateway_site(settings: Settings, metrics: Metrics, audit: AuditLog) -> Site:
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
    site = Site(metrics, audit, reviews, AccessReviewer(reviews), kcp.ROOT, lambda: fleet.ready, [fleet.run])
    if settings.holds:
        site.jobs.append(Holds(fleet, metrics, audit).run)
    screen = None
    if settings.guards:
        judge = Judge(Kcp(fleet), site.reviewer, settings.cascade_groups)
        screen = RelayGuards(judge, fleet).screen
        site.handlers[Kind.ADMISSION] = Webhook(judge, settings.webhook_allowed_names).review

    lister = Lister(fleet, settings.lists_from_cache)
    content = Content(fleet, site.reviewer, Discovery(fleet.root.backend), screen)
    site.handlers |= {
        Kind.LIST: lister.list_clusters,
        Kind.GET: lister.get_cluster,
        Kind.WATCH: partial(watch_clusters, lister),
        Kind.STATUS: StatusWriter(fleet, metrics, settings.allow_status_conditions).write_status,
        Kind.DISCOVERY: content.discover,
        Kind.CONTENT: content.reach,
        Kind.PASS: content.pass_through,
    }
    return site


async def webhook_site(settings: Settings, metrics: Metrics, audit: AuditLog) -> Site:
    """For plain Kubernetes, where there is nothing to index and nothing is relayed."""
    backend = Backend("the API server", settings.credentials)
    await backend.read("/apis")
    reviews, place = PlainReviews(backend, metrics), PlainCluster(backend)
    site = Site(metrics, audit, reviews, AccessReviewer(reviews), "", lambda: True, [place.run])
    judge = Judge(place, site.reviewer, settings.cascade_groups)
    site.handlers[Kind.ADMISSION] = Webhook(judge, settings.webhook_allowed_names).review
    return site
