"""Clusters as bytes: the object itself, its metadata, or a Table row."""

from collections.abc import Mapping
from typing import Any

import msgspec

from proxy.api.durations import seconds_since, short_duration
from proxy.api.logicalcluster import Cluster, with_metadata
from proxy.cache.views import ViewEvent
from routing.accept import Form
from routing.apierrors import StatusError
from routing.lifecycle import TERMINATING, Lifecycle

_API_VERSION = "core.kcp.io/v1alpha1"
_encode = msgspec.json.encode


class _RawMetadata(msgspec.Struct):
    metadata: msgspec.Raw


def item(cluster: Cluster, form: Form, lifecycle: Lifecycle) -> bytes:
    """A cluster as an element of a list."""
    if not form.kind:
        return cluster.shown.raw
    if form.kind != "Table":
        return _metadata(cluster, form)
    row: dict[str, Any] = {"cells": _cells(cluster, lifecycle), "object": None}
    if form.include != "None":
        row["object"] = msgspec.Raw(cluster.shown.raw if form.include == "Object" else _metadata(cluster, form))
    return _encode(row)


def collection(items: list[bytes], metadata: Mapping[str, Any], form: Form, lifecycle: Lifecycle) -> bytes:
    head: dict[str, Any] = {"apiVersion": form.api_version or _API_VERSION, "metadata": metadata}
    if form.kind == "Table":
        head |= {"kind": "Table", "columnDefinitions": _columns(lifecycle), "rows": []}
    else:
        head |= {"kind": f"{form.kind or 'LogicalCluster'}List", "items": []}
    return b"".join((_encode(head).removesuffix(b"]}"), b",".join(items), b"]}\n"))


def single(cluster: Cluster, form: Form, lifecycle: Lifecycle) -> bytes:
    rendered = item(cluster, form, lifecycle)
    if form.kind == "Table":
        return collection([rendered], {"resourceVersion": str(cluster.version)}, form, lifecycle).rstrip()
    return rendered


def frame(kind: str, document: bytes) -> bytes:
    return b'{"type":"%b","object":%b}\n' % (kind.encode(), document)


def event_frame(event: ViewEvent, form: Form, lifecycle: Lifecycle) -> bytes:
    kind, cluster, change = event
    key = (kind, cluster.version, form, lifecycle)
    if key not in change.frames:
        if kind == "DELETED":  # the client resumes from this version, so it must be the change's
            raw = with_metadata(cluster.shown.raw, resourceVersion=str(change.version))
            detail = msgspec.structs.replace(cluster.shown, raw=raw)
            cluster = msgspec.structs.replace(cluster, version=change.version, detail=detail)
        change.frames[key] = frame(kind, single(cluster, form, lifecycle))
    return change.frames[key]


def bookmark_frame(version: str, form: Form, lifecycle: Lifecycle, *, ends_initial_events: bool = False) -> bytes:
    metadata: dict[str, Any] = {"resourceVersion": version}
    if form.kind == "Table":
        return frame("BOOKMARK", collection([], metadata, form, lifecycle).rstrip())
    if ends_initial_events:
        metadata["annotations"] = {"k8s.io/initial-events-end": "true"}
    kind = {"apiVersion": form.api_version or _API_VERSION, "kind": form.kind or "LogicalCluster"}
    return frame("BOOKMARK", _encode(kind | {"metadata": metadata}))


def error_frame(error: StatusError) -> bytes:
    return frame("ERROR", _encode(error.status()))


def _metadata(cluster: Cluster, form: Form) -> bytes:
    metadata = msgspec.json.decode(cluster.shown.raw, type=_RawMetadata).metadata
    return _encode({"apiVersion": form.api_version, "kind": "PartialObjectMetadata", "metadata": metadata})


def _columns(lifecycle: Lifecycle) -> list[dict[str, Any]]:
    clock = ("Deleted", "Time since its deletion") if lifecycle is TERMINATING else ("Age", "Time since its creation")
    columns = (
        ("Name", "Every LogicalCluster is named cluster", 0),
        ("Cluster", "The name to use in /clusters/<name>", 0),
        ("Path", "The workspace's readable path", 0),
        ("Phase", "Where the workspace is in its life", 0),
        (lifecycle.field.capitalize(), "Those that it still waits for", 0),
        (*clock, 0),
        ("Held For", "The terminators for which its content is being kept", 1),
        ("Owner", "The user who created it", 1),
    )
    return [
        {
            "name": name,
            "type": "string",
            "format": "name" if name == "Name" else "",
            "description": text,
            "priority": priority,
        }
        for name, text, priority in columns
    ]


def _cells(cluster: Cluster, lifecycle: Lifecycle) -> list[str]:
    shown, ending = cluster.shown, lifecycle is TERMINATING
    cells = (
        "cluster",
        cluster.name,
        shown.path,
        cluster.phase,
        ",".join(cluster.terminators if ending else cluster.initializers),
        short_duration(seconds_since(shown.deleted if ending else shown.created)),
        ",".join(cluster.holders),
        shown.owner.name if shown.owner else "",
    )
    return [cell or "<none>" for cell in cells]
