"""Builds and connects what stands behind the filter chain: the whole gateway, or only its webhook."""

import asyncio
from collections.abc import Callable, Coroutine
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from authz.reviews import AccessReviewer, Reviews
from proxy.api import kcp
from proxy.cache.fleet import Fleet, ShardJob
from proxy.cache.lookup import Lookup
from proxy.client.backend import Backend
from proxy.delegation import PlainReviews, ShardedReviews
from proxy.deletion.callers import Callers
from proxy.deletion.editor import RecordEditor
from proxy.deletion.environment import Environment
from proxy.deletion.history_writer import HistoryWriter
from proxy.deletion.hold_controller import HoldController
from proxy.deletion.reconciler import Reconciler
from proxy.deletion.reporter import Reporter
from proxy.deletion.type_history import TypeHistory
from proxy.deletion.writer import Writer
from proxy.guards.enforcement import Admission
from proxy.guards.relay_filter import RelayFilter
from proxy.guards.topology import KcpTopology, SingleCluster
from proxy.guards.webhook import Webhook
from proxy.handlers.content import Content
from proxy.handlers.discovery import Discovery
from proxy.handlers.history_reader import HistoryReader
from proxy.handlers.inspection import Inspection
from proxy.handlers.list import Lister
from proxy.handlers.own_workspace import get_workspace
from proxy.handlers.pause_switch import PauseSwitch
from proxy.handlers.recycle_bin import RecycleBin
from proxy.handlers.relay import Screen
from proxy.handlers.status_update import StatusWriter
from proxy.handlers.watch import watch_clusters
from proxy.handlers.workspace_writes import WorkspaceWrites
from proxy.http.call import Handler
from proxy.settings import Settings
from proxy.startup import inspect_backend
from proxy.telemetry.audit import AuditLog
from proxy.telemetry.metrics import Metrics
from routing.route import Kind

Job = Callable[[], Coroutine[Any, Any, None]]


@dataclass
class Components:
    metrics: Metrics
    audit: AuditLog
    reviews: Reviews
    reviewer: AccessReviewer
    home: str  # the cluster whose RBAC decides who reads the metrics
    ready: asyncio.Event
    jobs: list[Job]
    lookup: Lookup | None = None
    holds_current: Callable[[], bool] = lambda: True
    handlers: dict[Kind, Handler] = field(default_factory=dict)


async def wire_gateway(settings: Settings, metrics: Metrics, audit: AuditLog) -> Components:
    backend = Backend("the backend", settings.credentials)
    try:
        root = await inspect_backend(backend, holds=settings.holds)
    finally:
        backend.close()

    fleet = Fleet(settings.credentials, root.shard, root.identity, settings.shard_credentials)
    lookup = fleet.lookup
    metrics.report_cache(lookup)
    reviews = ShardedReviews(lookup, metrics)
    shard_jobs: list[ShardJob] = []
    jobs: list[Job] = [partial(fleet.run, shard_jobs)]
    components = Components(metrics, audit, reviews, AccessReviewer(reviews), kcp.ROOT, fleet.ready, jobs, lookup)
    components.holds_current = lambda: lookup.fresh

    # A replica with --no-holds still records releases, or the other replicas would put those entries back.
    environment = Environment(lookup, TypeHistory(settings.hold_lift_delay), settings.paused)
    metrics.paused.set_function(lambda: settings.paused or lookup.pause is not None)
    writer = Writer(lookup, root.identity.signing_key)
    history = HistoryWriter(environment, root.identity.signing_key, settings.history_ttl) if settings.history else None
    callers = Callers(environment, history) if history else None
    if history and callers:
        fleet.subscriptions.handlers.append(callers)
        jobs += [callers.run, *([partial(history.expire, fleet.ready)] if settings.history_ttl else [])]
    editor, reader = RecordEditor(environment, writer, history), HistoryReader(lookup, history)
    screens: list[Screen] = [WorkspaceWrites(environment, callers).screen]
    if settings.holds:
        reconciler = Reconciler(environment, writer, Reporter(lookup, metrics, audit), history)
        controller = HoldController(reconciler, fleet.ready)
        fleet.subscriptions.handlers.append(controller)
        metrics.failing_holds.set_function(lambda: len(controller.failing))
        jobs.append(controller.run)
        switch = PauseSwitch(environment, components.reviewer)
        components.handlers[Kind.DELETION] = RecycleBin(lookup, editor, components.reviewer, switch, reader).serve
    if settings.guards:
        topology = KcpTopology(lookup, fleet.ready)
        shard_jobs.append(topology.index_labels)
        fleet.subscriptions.handlers.append(topology)
        admission = Admission(topology, components.reviewer, settings.cascade_groups)
        screens.append(RelayFilter(admission, lookup).screen)
        webhook = Webhook(admission, settings.webhook_allowed_names, callers.reviewed if callers else None)
        components.handlers[Kind.ADMISSION] = webhook.review

    lister = Lister(lookup, settings.lists_from_cache, settings.list_marker)
    content = Content(lookup, components.reviewer, Discovery(lookup.root.backend), screens)
    components.handlers |= {
        Kind.DELETION: Inspection(lookup, components.reviewer, reader, components.handlers.get(Kind.DELETION)).serve,
        Kind.LIST: lister.list_clusters,
        Kind.GET: lister.get_cluster,
        Kind.WATCH: partial(watch_clusters, lister, fleet.subscriptions),
        Kind.STATUS: StatusWriter(lookup, editor, metrics, settings.allow_status_conditions, callers).write_status,
        Kind.WORKSPACE: partial(get_workspace, lookup),
        Kind.DISCOVERY: content.discover,
        Kind.CONTENT: content.reach,
        Kind.PASS: content.pass_through,
    }
    return components


async def wire_webhook(settings: Settings, metrics: Metrics, audit: AuditLog) -> Components:
    """For plain Kubernetes, where there is nothing to index and nothing is relayed."""
    backend = Backend("the API server", settings.credentials)
    await backend.read("/apis")
    reviews, topology, ready = PlainReviews(backend, metrics), SingleCluster(backend), asyncio.Event()
    ready.set()
    components = Components(metrics, audit, reviews, AccessReviewer(reviews), "", ready, [topology.run])
    admission = Admission(topology, components.reviewer, settings.cascade_groups)
    components.handlers[Kind.ADMISSION] = Webhook(admission, settings.webhook_allowed_names).review
    return components
