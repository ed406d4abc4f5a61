"""Tells of each step in the log, the audit log, the metrics and, for tenants, an Event on the Workspace."""

import asyncio
from contextlib import suppress
from typing import Any

import structlog

from proxy.api import kcp
from proxy.api.durations import now, timestamp
from proxy.cache.lookup import Lookup, indexed
from proxy.client.backoff import retry_after
from proxy.deletion.evidence import WorkspacePair, reachable
from proxy.deletion.notices import LOST, Notice
from proxy.telemetry.audit import AuditLog
from proxy.telemetry.metrics import Metrics
from routing.apierrors import StatusError
from routing.targets import join_path

_MAX_WAITING = 4096
_SENDERS = 4
_EVENT_SECONDS = 2.0  # a parent's webhook can delay the Events in it

log = structlog.get_logger()


class Reporter:
    def __init__(self, lookup: Lookup, metrics: Metrics, audit: AuditLog) -> None:
        self._lookup = lookup
        self._metrics = metrics
        self._audit = audit
        self._events: asyncio.Queue[tuple[str, dict[str, Any]]] = asyncio.Queue(_MAX_WAITING)

    def report(self, objects: WorkspacePair, notice: Notice) -> None:
        workspace, record = objects.workspace, objects.record
        subject = workspace or record
        parent, name = (subject.parent, subject.name) if subject else ("", "")
        cluster = objects.cluster.name if objects.cluster else subject.cluster if subject else ""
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
            with suppress(
                asyncio.QueueFull
            ):  # an Event is a courtesy; the record and the audit log have the same facts
                self._events.put_nowait((parent, _event(name, subject.uid, notice)))

    async def run(self) -> None:
        async with asyncio.TaskGroup() as tasks:
            for _ in range(_SENDERS):
                tasks.create_task(self._send_events())

    async def _send_events(self) -> None:
        while True:
            parent, event = await self._events.get()
            path = join_path("clusters", parent, "api", "v1", "namespaces", "default", "events")
            try:
                if found := indexed(self._lookup.shards, parent):
                    await reachable(found.shard).backend.call("POST", path, event, timeout=_EVENT_SECONDS)
            except StatusError as error:
                log.debug("an Event could not be written", cluster=parent, error=error.message)
                await asyncio.sleep(min(retry_after(error), 30))


def _event(name: str, uid: str, notice: Notice) -> dict[str, Any]:
    moment = timestamp(now())
    return {
        "metadata": {"generateName": f"{name}."},
        "involvedObject": {"apiVersion": "/".join(kcp.TENANCY[1:]), "kind": "Workspace", "name": name, "uid": uid},
        "type": "Warning" if notice.warning else "Normal",
        "reason": notice.event_reason,
        "message": notice.message[:1024],
        "source": {"component": "vwgate"},
        "firstTimestamp": moment,
        "lastTimestamp": moment,
        "count": 1,
    }
