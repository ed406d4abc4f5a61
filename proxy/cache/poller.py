"""Keeps a shard's Workspaces and WorkspaceTypes current while kcp refuses to list or watch them across clusters.

kcp ends and refuses those wildcard requests on a whole shard while one of its clusters is inactive, which any tenant
can bring about. LogicalClusters are exempt, and so are requests to a named cluster. So the LogicalClusters say where
Workspaces and types may be, and those clusters are listed one by one.
"""

import asyncio
from collections.abc import Callable, Iterable, Mapping
from typing import TypeVar

import msgspec
import structlog

from proxy.api import kcp
from proxy.api.tenancy import parse_type
from proxy.cache.shard import Shard
from proxy.cache.slices import slices
from proxy.client import pager
from proxy.client.backend import BackendError
from proxy.client.backoff import Backoff
from routing.apierrors import StatusError

_BACKOFF = Backoff(1.0, 30.0)
_PAUSE_SECONDS = 0.05  # between two lists, which bounds the load on kcp

T = TypeVar("T")
log = structlog.get_logger()


async def poll_tenancy(shard: Shard, shards: Mapping[str, Shard]) -> None:
    failures, error = 0, None
    while True:
        await asyncio.sleep(_BACKOFF.delay(failures, error))
        try:
            if _wildcard_refused(shard):
                await _poll_once(shard, shards.values())
                shard.mark_tenancy_known()
            failures, error = 0, None
        except StatusError as failure:
            failures, error = failures + 1, failure
            log.warning("polling a shard's Workspaces failed", shard=shard.name, error=failure.message)


def _wildcard_refused(shard: Shard) -> bool:
    failures = (shard.workspace_reflector.failure, shard.type_reflector.failure)
    return shard.cluster_reflector.fresh and any(failure and failure.code != 429 for failure in failures)


async def _poll_once(shard: Shard, shards: Iterable[Shard]) -> None:
    types_in: dict[str, list[str]] = {}
    for entry in map(str, shard.types.items):
        types_in.setdefault(entry.rpartition(":")[0], []).append(entry)
    candidates = {kcp.ROOT, *shard.workspaces.by_parent, *types_in}
    for other in [*shards]:
        async for clusters in slices(other.index.clusters.values()):
            candidates.update(
                cluster.record.parent if cluster.record else cluster.owner_cluster for cluster in clusters
            )
            candidates.update(entry.rpartition(":")[0] for cluster in clusters for entry in cluster.terminators)

    for name in sorted(candidates & shard.index.clusters.keys()):
        types = await _list(shard, name, "workspacetypes", parse_type)
        workspaces = await _list(shard, name, "workspaces", shard.parse_workspace)
        if not _wildcard_refused(shard):
            return  # the watches are back, and these lists may be older than their events
        if types is not None:
            before = [shard.types.items[entry] for entry in types_in.get(name, ()) if entry in shard.types.items]
            shard.types.replace(types, among=before)
        if workspaces is not None:
            shard.workspaces.replace(workspaces, among=shard.workspaces.by_parent.get(name, {}).values())


async def _list(shard: Shard, cluster: str, resource: str, parse: Callable[[bytes], T]) -> list[T] | None:
    """None if this one cluster cannot be read, which must not keep the others from being polled."""
    await asyncio.sleep(_PAUSE_SECONDS)
    try:
        return [
            parse(bytes(raw))
            for raw in await pager.items(shard.backend, kcp.tenancy_path(cluster, resource), msgspec.Raw)
        ]
    except BackendError as error:
        if error.code == 429:
            raise
        return None
    except msgspec.DecodeError:
        return None
