"""Workspaces and LogicalClusters as `status`, `why` and `unhold` read them."""

import json
from datetime import UTC, datetime

from proxy.api.records import Record
from proxy.api.tenancy import parse_workspace
from proxy.reports.observed_pair import ObservedPair, cluster_pair

THEN = datetime(2020, 1, 1, tzinfo=UTC)
STAMP = "2020-01-01T00:00:00Z"
PROTECTED = ("core.kcp.io/logicalcluster", "vwgate/deletion")


def record(key="c1", parent="root", **fields):
    return Record(version=2, changed_at=THEN, cluster=key, parent=parent, name=key, **fields)


def _annotations(cluster, stored):
    text = stored if isinstance(stored, str | None) else stored.encode()
    return {"kcp.io/cluster": cluster} | ({"vwgate/record": text} if text else {})


def raw_cluster(key="c1", *, copy=None, swept=False, path="", **status):
    metadata = {"annotations": _annotations(key, copy) | {"kcp.io/path": path}, "creationTimestamp": STAMP}
    metadata["deletionTimestamp"] = STAMP if swept else None
    return json.dumps({"metadata": metadata, "status": {"phase": "Ready"} | status}).encode()


def pair(stored=None, *, key="c1", parent="root", deleted=True, finalizers=PROTECTED, forced=False, **cluster):
    metadata = {"name": key, "annotations": _annotations(parent, stored), "finalizers": finalizers}
    metadata["deletionTimestamp"] = STAMP if deleted else None
    workspace = parse_workspace(json.dumps({"metadata": metadata, "spec": {"cluster": key}}).encode())
    inside = cluster_pair(raw_cluster(key, **{"copy": stored} | cluster))
    return ObservedPair(None if forced else workspace, inside.cluster, sought=key, particulars=inside.particulars)
