"""LogicalClusters for tests that need no server."""

import json

from proxy.api.logicalcluster import parse_cluster
from routing.lifecycle import TERMINATING, Audience

A, B = Audience(TERMINATING, "root:a"), Audience(TERMINATING, "root:b")
WHEN = "2026-01-01T00:00:00Z"


def document(name="c1", version=1, terminators=("root:a",), *, deleted=True, labels=None, annotations=None, **status):
    metadata = {
        "name": "cluster",
        "uid": f"uid-{name}",
        "resourceVersion": str(version),
        "creationTimestamp": WHEN,
        "annotations": {"kcp.io/cluster": name, **(annotations or {})},
        "labels": labels or {},
    }
    return {
        "apiVersion": "core.kcp.io/v1alpha1",
        "kind": "LogicalCluster",
        "metadata": metadata | ({"deletionTimestamp": WHEN} if deleted else {}),
        "spec": {},
        "status": {"phase": "Terminating" if deleted else "Ready", "terminators": list(terminators), **status},
    }


def record(*args, **fields):
    return parse_cluster(json.dumps(document(*args, **fields)).encode(), None)
