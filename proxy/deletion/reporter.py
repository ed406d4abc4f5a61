"""Tells of each step in the log, the audit log, the metrics and, for tenants, an Event on the Workspace."""

import asyncio
import secrets
from typing import Any

import structlog
from cachetools import LRUCache

from proxy.api import kcp
from proxy.api.durations import now, timestamp
from proxy.api.tenancy import WorkspaceType
from proxy.cache.lookup import Lookup, indexed
from proxy.client.backoff import Backoff, retry_after
from proxy.client.retry import is_temporary
from proxy.client.workqueue import WorkQueue
from proxy.deletion.evidence import LocatedPair, reachable
from proxy.deletion.policy.notices import LOST, Notice
from proxy.telemetry.audit import AuditLog
from proxy.telemetry.metrics import Metrics
from routing.apierrors import StatusError
from routing.targets import join_path

_MAX_WAITING = 4096
_SENDERS = 8
_SENDERS_PER_CLUSTER = 2  # its webhooks can delay the Events in it
_BACKOFF = Backoff(0.5, 60.0)
_ATTEMPTS = 16  # which take about ten minutes

log = structlog.get_logger()


class Reporter:
    def __init__(self, lookup: Lookup, metrics: Metrics, audit: AuditLog) -> None:
        self._lookup = lookup
        self._metrics = metrics
        self._audit = audit
        self._lost: LRUCache[str, None] = LRUCache(1024)
        self._events: dict[tuple[str, str], dict[str, Any]] = {}  # by cluster and name
        self._queue: WorkQueue[tuple[str, str]] = WorkQueue(_BACKOFF, lambda key: key[0], _SENDERS_PER_CLUSTER)

    def report(self, objects: LocatedPair, notice: Notice) -> None:
        workspace, record = objects.workspace, objects.record
        subject = workspace or record
        parent, name = (subject.parent, subject.name) if subject else ("", "")
        cluster = objects.cluster.name if objects.cluster else subject.cluster if subject else ""
        if notice.step == LOST:
            if cluster in self._lost:  # its record could not be written at the first attempt
                return
            self._lost[cluster] = None
        self._metrics.hold_steps.labels(notice.step).inc()
        fields = {"step": notice.step, "holders": [*notice.terminators[:100]], "detail": notice.message}
        fields |= {"cluster": cluster, "workspace": f"{parent}:{name}"}
        if notice.step == LOST:
            self._metrics.content_lost.inc()
            log.critical("content is lost: it was not held until its release", **fields)
        else:
            (log.warning if notice.warning else log.info)("hold", **fields)
        annotations = {"vwgate/hold": notice.step, "vwgate/cluster": cluster}
        annotations |= {"vwgate/holders": ",".join(notice.terminators), "vwgate/reason": notice.message}
        if record and record.deleted_at:
            annotations["vwgate/deleted-at"] = timestamp(record.deleted_at)
        self._audit.hold(notice.step, parent, name, annotations)
        if notice.event_reason and subject and parent:
            self._send_later(parent, _event(name, subject.uid, notice))

    def _send_later(self, cluster: str, event: dict[str, Any]) -> None:
        if len(self._events) < _MAX_WAITING:  # the record and the audit log have the same facts
            self._events[key := (cluster, event["metadata"]["name"])] = event
            self._queue.add(key)

    def report_type(self, known: WorkspaceType, problem: str) -> None:
        log.warning(problem, type=known.entry)
        cluster, _, name = known.entry.rpartition(":")
        notice = Notice("", problem, (), "InvalidAnnotation", warning=True)
        self._send_later(cluster, _event(name, known.uid, notice, "WorkspaceType"))

    async def run(self) -> None:
        async with asyncio.TaskGroup() as tasks:
            for _ in range(_SENDERS):
                tasks.create_task(self._send_events())

    async def _send_events(self) -> None:
        while True:
            key = await self._queue.get()
            try:
                await self._send(key[0], self._events[key])
            except StatusError as error:
                log.debug("an Event could not be written", cluster=key[0], error=error.message)
                await asyncio.sleep(min(retry_after(error), 30))
                # Those that keep failing must leave room for new ones.
                if (
                    is_temporary(error)
                    and self._queue.failures(key) < _ATTEMPTS
                    and len(self._events) < _MAX_WAITING / 2
                ):
                    self._queue.add_rate_limited(key)
                    continue
            finally:
                self._queue.done(key)
            self._queue.forget(key)
            del self._events[key]

    async def _send(self, cluster: str, event: dict[str, Any]) -> None:
        if found := indexed(self._lookup.shards, cluster):
            path = join_path("clusters", cluster, "api", "v1", "namespaces", "default", "events")
            await reachable(found.shard).backend.call("POST", path, event)


def _event(name: str, uid: str, notice: Notice, kind: str = "Workspace") -> dict[str, Any]:
    moment = timestamp(now())
    return {
        "metadata": {"name": f"{name}.{secrets.token_hex(8)}"},  # chosen here, so that a retry makes no second Event
        "involvedObject": {"apiVersion": "/".join(kcp.TENANCY[1:]), "kind": kind, "name": name, "uid": uid},
        "type": "Warning" if notice.warning else "Normal",
        "reason": notice.event_reason,
        "message": notice.message[:1024],
        "source": {"component": "vwgate"},
        "firstTimestamp": moment,
        "lastTimestamp": moment,
        "count": 1,
    }
