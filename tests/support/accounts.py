"""Callers of a test's own, since other tests give the sandbox's users rights."""

from tests.support.guards import grant
from tests.support.kcp import CONFIGMAPS, unique
from vwgate.sandbox.admin import wait_for

ACCOUNTS = "/api/v1/namespaces/default/serviceaccounts"


def account_client(box, cluster, *rules):
    """A client of the gateway with the token of a new service account. The rules must let it list ConfigMaps."""
    name = unique()
    box.admin.create(cluster, ACCOUNTS, {"metadata": {"name": name}})
    token = box.admin.create(cluster, f"{ACCOUNTS}/{name}/token", {"spec": {}})["status"]["token"]
    grant(box.client("admin", f"{box.shards[0]}/clusters/{cluster}"), f"system:serviceaccount:default:{name}", *rules)
    client = box.client("user-2")
    client.headers["Authorization"] = f"Bearer {token}"
    wait_for(lambda: client.get(box.shards[0] + CONFIGMAPS).is_success, "the backend to know the account")
    client.user = f"system:serviceaccount:default:{name}"
    return client
