"""For a terminator: the path, labels and annotations of the Workspace whose cluster it sees."""

import msgspec
from aiohttp import web

from proxy.api.logicalcluster import Cluster
from proxy.api.workspace_metadata import WorkspaceMetadata, metadata_of
from proxy.cache.lookup import Lookup, visible_cluster
from proxy.handlers.list import audience_of, not_found
from proxy.http.call import JSON, Call
from routing.apierrors import unavailable


async def get_workspace(lookup: Lookup, call: Call) -> web.StreamResponse:
    route = call.route
    name = await lookup.resolve(route.cluster)
    found = await visible_cluster(lookup.scope(route.shard), name, audience_of(route), cached=True)
    if found is None:
        raise not_found(route)
    return web.Response(body=msgspec.json.encode(await _metadata(lookup, found.cluster)), headers=JSON)


async def _metadata(lookup: Lookup, cluster: Cluster) -> WorkspaceMetadata:
    """The cache has only Workspaces that speak for their clusters. What a cluster says of its owner leads to none."""
    workspace = lookup.workspaces.get(cluster.name)
    parent = lookup.parent_and_name(cluster.name)[0]
    said = parent or cluster.owner_cluster
    shard = await lookup.shard_of(said) if said and (parent or lookup.cluster(said)) else None
    if shard and workspace:
        raw = await shard.get(workspace.path, workspace.name)
        if raw and shard.parse_workspace(raw).uid == workspace.uid:
            return metadata_of(raw, lookup.path_of(cluster.name))
    elif shard and not shard.workspace_reflector.fresh:  # "no labels" must not be a guess
        raise unavailable(f'the Workspaces of shard "{shard.name}" are not known just now; try again shortly')
    return WorkspaceMetadata(lookup.path_of(cluster.name), parent) if parent else WorkspaceMetadata()
