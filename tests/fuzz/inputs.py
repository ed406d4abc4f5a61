"""What several targets start from."""

AT = "2026-01-01T00:00:00Z"
EDGES = ("0001-01-01T00:00:00+23:00", "9999-12-31T23:59:59-23:00")  # in UTC, no datetime can hold them
CONDITION = {"type": "WorkspaceInitialized", "status": "True"}
CURRENT = {
    "apiVersion": "core.kcp.io/v1alpha1",
    "kind": "LogicalCluster",
    "metadata": {"name": "cluster", "resourceVersion": "1", "uid": "u"},
    "status": {"phase": "Terminating", "terminators": ["root:a", "root:b"], "conditions": [CONDITION]},
}


def text(data):
    return data.decode(errors="surrogateescape")  # as aiohttp does
