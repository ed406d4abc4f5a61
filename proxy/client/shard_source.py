"""Where kcp keeps its Shards.

Up to v0.32 they are in root. Later each shard keeps its own in system:shard, and /services/admin serves them all. Root
then has mirrors, which may lag, need not be marked as such, and are to be deprecated.
"""

from typing import TypeVar

from proxy.api import kcp
from proxy.client import pager
from proxy.client.backend import Backend, BackendError
from routing.apierrors import StatusError

T = TypeVar("T")


async def list_shards(root: Backend, item: type[T]) -> list[T]:
    """For a step that must not miss a shard. It raises rather than answer with mirrors."""
    return await pager.items(root, await _source(root), item)


async def path_to_watch(root: Backend) -> str:
    """Mirrors will do for a cache while /services/admin is down, as it is without kcp's cache server."""
    path = await _source(root)
    try:
        if path != kcp.SHARDS:
            await pager.items(root, path, kcp.Object)
    except StatusError:
        if not await _has_shards(root, kcp.SHARDS):
            raise
        return kcp.SHARDS
    return path


async def _source(root: Backend) -> str:
    """It does not ask /services/admin itself: an older shard may pass all of /services on to the gateway."""
    return kcp.ADMIN_SHARDS if await _has_shards(root, kcp.OWN_SHARD) else kcp.SHARDS


async def _has_shards(root: Backend, path: str) -> bool:
    try:
        return bool(await pager.items(root, path, kcp.Object))
    except BackendError as error:
        if error.code != 404:
            raise
        return False
