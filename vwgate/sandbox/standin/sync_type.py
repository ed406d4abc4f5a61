"""kcp's WorkspaceType controller: it publishes each shard's virtual workspace URLs in a type's status."""

from vwgate.sandbox.standin.installation import Installation
from vwgate.sandbox.standin.wellknown import ROLES, TYPES


async def sync_type(kcp: Installation, cluster: str, name: str) -> None:
    if not (document := kcp.tenancy(TYPES, cluster, name)):
        return
    urls = [
        {"url": f"{shard.virtual_workspace_url}/services/{stage}workspaces/{cluster}:{name}", "type": stage}
        for shard in kcp.shards
        for stage in ROLES.values()
    ]
    ready = {"type": "Ready", "status": "True", "lastTransitionTime": document["metadata"]["creationTimestamp"]}
    server = await kcp.server_of(cluster)
    await server.update(f"{TYPES}/{name}", document, "status", {"virtualWorkspaces": urls, "conditions": [ready]})
