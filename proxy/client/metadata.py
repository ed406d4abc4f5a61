"""Reads objects of any kind, mostly by their metadata alone."""

from collections.abc import AsyncIterator

from proxy.api import kcp
from proxy.api.decoding import decode
from proxy.api.objects import Described, Item, Resource
from proxy.client import pager
from proxy.client.backend import Backend, BackendError


async def read_if_present(backend: Backend, path: str, name: str) -> bytes | None:
    """A whole object, or None if the server says that it has none of this name. Any other 404 is raised."""
    try:
        return await backend.call("GET", path)
    except BackendError as error:
        if error.names(name):
            return None
        raise


async def read_item(backend: Backend, cluster: str, resource: Resource, namespace: str, name: str) -> Item:
    answer = await backend.call("GET", kcp.prefix_of(cluster) + resource.path(namespace, name), accept=kcp.METADATA)
    return Item(resource, decode(answer, Described).metadata)


async def item_pages(
    backend: Backend, prefix: str, resource: Resource, namespace: str = "", **query: str
) -> AsyncIterator[list[Item]]:
    path = prefix + resource.path(namespace)
    async for page in pager.pages(backend, path, Described, accept=kcp.METADATA_LIST, limit=2000, **query):
        yield [Item(resource, found.metadata) for found in page.items or ()]


async def list_items(
    backend: Backend, prefix: str, resource: Resource, namespace: str = "", **query: str
) -> list[Item]:
    return [item async for page in item_pages(backend, prefix, resource, namespace, **query) for item in page]
