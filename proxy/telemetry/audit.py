"""audit.k8s.io/v1 events: who called, as whom the gateway acted, and every release and hold."""

import json
import os
import sys
import time
import uuid
from collections.abc import Mapping
from datetime import UTC, datetime, timedelta
from functools import partial
from typing import Any
from urllib.parse import urlencode

import structlog

from proxy.api import kcp
from proxy.api.history import GATEWAY_USER
from proxy.http.call import RequestContext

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
_VERBS = {"missed": "get", "cascade": "delete", "undelete": "create"}

log = structlog.get_logger()


class AuditLog:
    def __init__(self, path: str | None) -> None:
        self.failures = 0
        self._path = path
        self._failing = False
        self._append(b"")  # a path that cannot be written stops the gateway at start, and never later

    def request(self, context: RequestContext, code: int) -> None:
        if not self._path:
            return
        request, route, user = context.request, context.route, context.user
        event: dict[str, Any] = {
            "auditID": context.id,
            "requestURI": context.loggable_path,
            "verb": route.info.verb if route else request.method.lower(),
            "user": user.real.user_info() if user else {},
            "sourceIPs": [request.remote] if request.remote else [],
            "userAgent": request.headers.get("User-Agent", "")[:1024].encode(errors="replace").decode(),
            "responseStatus": {"metadata": {}, "code": code},
            "annotations": context.notes,
        }
        if user and user.impersonator:
            event["impersonatedUser"] = user.user_info()
            if context.acted_as and context.acted_as.impersonator is None:
                event["annotations"] = context.notes | {"vwgate/acted-as": context.acted_as.name}  # the owner
        elif context.acted_as:
            event["impersonatedUser"] = context.acted_as.user_info()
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
        self._write(event, time.monotonic() - context.started)

    def hold(self, step: str, parent: str, name: str, annotations: Mapping[str, str]) -> None:
        event = {
            "auditID": str(uuid.uuid4()),
            "requestURI": kcp.tenancy_path(parent, "workspaces", name),
            "verb": _VERBS.get(step, "patch"),
            "user": {"username": GATEWAY_USER},
            "objectRef": {"resource": "workspaces", "name": name, "apiGroup": "tenancy.kcp.io"},
            "annotations": annotations,
        }
        self._write(event, 0)

    def _write(self, event: dict[str, Any], duration: float) -> None:
        if not self._path:
            return
        now = datetime.now(UTC)
        head = {"kind": "Event", "apiVersion": "audit.k8s.io/v1", "level": "Metadata", "stage": "ResponseComplete"}
        times = {"requestReceivedTimestamp": now - timedelta(seconds=duration), "stageTimestamp": now}
        stamps = {key: moment.strftime("%Y-%m-%dT%H:%M:%S.%fZ") for key, moment in times.items()}
        try:
            self._append(json.dumps(head | event | stamps, separators=(",", ":")).encode() + b"\n")
        except OSError as error:
            self.failures += 1
            if not self._failing:
                log.error("audit events cannot be written, and are lost", path=self._path, error=str(error))
            self._failing = True
        else:
            self._failing = False

    def _append(self, line: bytes) -> None:
        """The file is opened for each event, so it follows any rotation."""
        if self._path == "-":
            sys.stdout.buffer.write(line)
            sys.stdout.buffer.flush()
        elif self._path:
            with open(self._path, "ab", opener=partial(os.open, mode=0o600)) as file:
                file.write(line)
