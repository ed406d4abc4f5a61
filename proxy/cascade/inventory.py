"""Lists the metadata of a cluster's objects, kind by kind."""

import asyncio
from collections.abc import Callable, Iterable
from typing import NamedTuple

from proxy.api import kcp
from proxy.api.objects import EVENTS, Item, Resource
from proxy.client.backend import Backend
from proxy.client.metadata import item_pages
from proxy.client.served_kinds import is_unserved, served_kinds
from routing.apierrors import StatusError
from routing.route import WILDCARD

PARALLEL_LISTS = 16


class Selection(NamedTuple):
    namespace: str = ""  # objects in other namespaces are left out
    label: str = ""  # that the objects have, with any value
    keeps: Callable[[Item], bool] = lambda _: True


class Inventory(NamedTuple):
    resources: list[Resource]  # that the cluster serves
    items: list[Item]
    unread: dict[str, StatusError]  # what could not be listed and why, by resource or API version
    bound: dict[str, list[Resource]]  # the resources that each APIBinding provides, by its name


_EVERYTHING = Selection()


def lacks_watch_cache(error: StatusError) -> bool:
    """The server answers 429 to a list with a selector while a kind's cache fills, and for ever if that fails."""
    return "storage is (re)initializing" in error.message


async def list_kind(backend: Backend, prefix: str, resource: Resource, selection: Selection) -> list[Item] | None:
    """None if the cluster does not serve the resource."""
    namespace, label, keeps = selection

    async def read(**query: str) -> list[Item]:
        items: list[Item] = []
        async for page in item_pages(backend, prefix, resource, namespace, **query):
            items += (item for item in page if keeps(item) and (not label or label in item.meta.labels))
        return items

    try:
        try:
            return await (read(labelSelector=label) if label else read())
        except StatusError as error:
            if not lacks_watch_cache(error):
                raise
        return await read()  # which is answered from etcd
    except StatusError as error:
        everywhere = prefix.endswith(kcp.prefix_of(WILDCARD))  # where there is no discovery to ask
        if error.code == 404 and (everywhere or await is_unserved(backend, prefix, resource)):
            return None
        raise


async def list_kinds(backend: Backend, prefix: str, resources: Iterable[Resource], selection: Selection) -> Inventory:
    """Events are left out."""
    inventory, slots = Inventory([*resources], [], {}, {}), asyncio.Semaphore(PARALLEL_LISTS)

    async def read(resource: Resource) -> None:
        try:
            async with slots:
                items = await list_kind(backend, prefix, resource, selection)
        except StatusError as error:
            inventory.unread[str(resource)] = error
            return
        if items is None:
            inventory.resources.remove(resource)
        inventory.items.extend(items or ())

    await asyncio.gather(*[read(resource) for resource in inventory.resources if str(resource) not in EVENTS])
    inventory.items.sort(key=lambda item: item.key)
    return inventory


async def take_inventory(backend: Backend, prefix: str, selection: Selection = _EVERYTHING) -> Inventory:
    kinds = await served_kinds(backend, prefix)
    inventory = await list_kinds(backend, prefix, kinds.resources, selection)
    return inventory._replace(unread=kinds.unread | inventory.unread, bound=kinds.bound)
