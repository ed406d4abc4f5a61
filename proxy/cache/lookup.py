"""Finding a cluster, a path or a type: from memory while that is fresh, and otherwise by asking the shards."""

import asyncio
from collections.abc import Mapping
from typing import NamedTuple

from proxy.api import kcp
from proxy.api.logicalcluster import Cluster
from proxy.api.tenancy import WorkspaceType, parse_type, parse_workspace
from proxy.cache.fleet import Fleet
from proxy.cache.shard import Shard
from proxy.client.backend import BackendError
from routing.apierrors import StatusError
from routing.lifecycle import Audience
from routing.route import is_cluster

Scope = Mapping[str, Shard]


class Located(NamedTuple):
    shard: Shard
    cluster: Cluster


def indexed(scope: Scope, name: str) -> Located | None:
    best = None
    for shard in scope.values():
        cluster = shard.index.clusters.get(name)
        if cluster and (best is None or (cluster.migrating, shard.name) < (best.cluster.migrating, best.shard.name)):
            best = Located(shard, cluster)
    return best


async def read_cluster(scope: Scope, name: str) -> Located | None:
    """The cluster as it is now. It is None only if every shard that could have it says that it does not."""
    known = indexed(scope, name)
    if known and (raw := await known.shard.read(name)):
        return Located(known.shard, known.shard.digest(raw))
    others = [shard for shard in scope.values() if not known or shard is not known.shard]
    answers = await asyncio.gather(*(shard.read(name) for shard in others), return_exceptions=True)
    for shard, answer in zip(others, answers, strict=True):
        if isinstance(answer, bytes):
            return Located(shard, shard.digest(answer))
    for answer in answers:
        if isinstance(answer, BaseException):
            raise answer
    return None


async def visible_cluster(scope: Scope, name: str | None, audience: Audience, *, cached: bool) -> Located | None:
    """Only a yes is taken from the index: a no may trail a deletion that the caller has already seen."""
    if name is None:
        return None
    found = indexed(scope, name) if cached else None
    if not (found and found.shard.fresh and audience in found.cluster.audiences):
        found = await read_cluster(scope, name)
    return found if found and audience in found.cluster.audiences else None


async def shard_of(fleet: Fleet, name: str) -> Shard | None:
    if len(fleet.shards) == 1 or name == kcp.ROOT or name.startswith("system:"):
        return fleet.root
    found = indexed(fleet.shards, name) or await read_cluster(fleet.shards, name)
    return found.shard if found else None


async def resolve(fleet: Fleet, path: str) -> str | None:
    """The name of the cluster at a readable path, by way of each Workspace on it.

    The kcp.io/path annotation is no guide, since tenants can edit it. Nor may a path be sent on: for a mounted
    workspace, kcp forwards the request to the mount's URL with its Authorization header, which would be the gateway's.
    """
    if kcp.is_name(path):
        return path
    cluster, *names = path.split(":")
    if cluster == "user":
        cluster = kcp.home_cluster(names.pop(0))
    for name in names:
        shard = await shard_of(fleet, cluster)
        if shard is None:
            return None
        workspace = shard.workspaces.items.get((cluster, name)) if shard.workspace_reflector.fresh else None
        if not (workspace and workspace.cluster and indexed(fleet.shards, workspace.cluster)):
            try:
                workspace = parse_workspace(
                    await shard.backend.call("GET", kcp.tenancy_path(cluster, "workspaces", name))
                )
            except BackendError as error:
                if error.code == 404:
                    return None
                raise
        if not is_cluster(cluster := workspace.cluster) or not kcp.is_name(cluster):
            return None
    return cluster


async def read_type(fleet: Fleet, audience: Audience) -> WorkspaceType | None:
    """The type as it is now. It is None only if the backend says that the type, or its whole cluster, is gone."""
    cluster = await resolve(fleet, audience.type_cluster) if is_cluster(audience.type_cluster) else None
    shard = await shard_of(fleet, cluster) if cluster else None
    if cluster is None or shard is None:
        return None
    try:
        return parse_type(
            await shard.backend.call("GET", kcp.tenancy_path(cluster, "workspacetypes", audience.type_name))
        )
    except BackendError as error:
        # A 404 that does not name the type says only that the API is not being served.
        if error.code == 404 and (
            error.details.get("name") == audience.type_name or await read_cluster(fleet.shards, cluster) is None
        ):
            return None
        raise


async def current_type(fleet: Fleet, audience: Audience) -> WorkspaceType:
    for shard in fleet.shards.values():
        if (known := shard.types.items.get(audience.name)) and shard.type_reflector.fresh:
            return known
    try:
        found = await read_type(fleet, audience)
        why = "it does not exist; create it again"
    except StatusError as error:
        found, why = None, error.message
    if found is None:
        raise StatusError(503, f"the WorkspaceType of {audience} decides access to content, and cannot be read: {why}")
    return found
