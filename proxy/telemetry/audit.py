"""audit.k8s.io/v1 events: who called, as whom the gateway acted, and every release and hold."""

import logging
import sys
import time
import uuid
from collections.abc import Collection
from datetime import UTC, datetime, timedelta
from logging.handlers import WatchedFileHandler
from pathlib import Path
from typing import Any
from urllib.parse import urlencode

import msgspec

from proxy.api.tenancy import WorkspaceInfo
from proxy.http.call import Call

# Any other parameter might be a credential that a client put in its URL.
_LOGGED_PARAMETERS = frozenset(
    {
        "dryRun",
        "fieldManager",
        "fieldSelector",
        "labelSelector",
        "limit",
        "propagationPolicy",
        "resourceVersion",
        "watch",
    }
)


class AuditLog:
    def __init__(self, path: str | None) -> None:
        self._handler: logging.Handler | None = None
        if path == "-":
            self._handler = logging.StreamHandler(sys.stdout)
        elif path:
            Path(path).touch(mode=0o600)
            self._handler = WatchedFileHandler(path, encoding="utf-8")  # it follows logrotate

    def call(self, call: Call, code: int) -> None:
        if self._handler is None:
            return
        request, route, user = call.request, getattr(call, "route", None), getattr(call, "user", None)
        event: dict[str, Any] = {
            "auditID": call.id,
            "requestURI": call.loggable_path,
            "verb": route.info.verb if route else request.method.lower(),
            "user": user.user_info() if user else {},
            "sourceIPs": [request.remote] if request.remote else [],
            "userAgent": request.headers.get("User-Agent", "")[:1024].encode(errors="replace").decode(),
            "responseStatus": {"metadata": {}, "code": code},
            "annotations": call.notes,
        }
        if call.acted_as:
            event["impersonatedUser"] = call.acted_as.user_info()
        if route:
            if query := urlencode(
                [(k, v) for k, found in route.query.items() if k in _LOGGED_PARAMETERS for v in found]
            ):
                event["requestURI"] += f"?{query}"
            info = route.info
            if info.resource:
                fields = ("resource", "namespace", "name", "apiGroup", "apiVersion", "subresource")
                values = (info.resource, info.namespace, info.name, info.group, info.version, info.subresource)
                event["objectRef"] = {key: value for key, value in zip(fields, values, strict=True) if value}
        self._write(event, time.monotonic() - call.started)

    def hold(self, step: str, workspace: WorkspaceInfo, holders: Collection[str]) -> None:
        event = {
            "auditID": str(uuid.uuid4()),
            "requestURI": workspace.path,
            "verb": "get" if step == "missed" else "patch",
            "user": {"username": "system:vwgate"},
            "objectRef": {"resource": "workspaces", "name": workspace.name, "apiGroup": "tenancy.kcp.io"},
            "annotations": {
                "vwgate/hold": step,
                "vwgate/cluster": workspace.cluster,
                "vwgate/holders": ",".join(holders),
            },
        }
        self._write(event, 0)

    def _write(self, event: dict[str, Any], duration: float) -> None:
        if self._handler is None:
            return
        now = datetime.now(UTC)
        head = {"kind": "Event", "apiVersion": "audit.k8s.io/v1", "level": "Metadata", "stage": "ResponseComplete"}
        times = {"requestReceivedTimestamp": now - timedelta(seconds=duration), "stageTimestamp": now}
        stamps = {key: moment.strftime("%Y-%m-%dT%H:%M:%S.%fZ") for key, moment in times.items()}
        self._handler.handle(logging.makeLogRecord({"msg": msgspec.json.encode(head | event | stamps).decode()}))
