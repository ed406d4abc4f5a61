"""Looks for objects of any kind: in one workspace, in a tree of workspaces, or on all shards at once."""

import asyncio
from collections.abc import Callable, Iterable

import msgspec

from proxy.api import kcp
from proxy.api.tenancy import parse_workspace
from proxy.client import pager
from proxy.client.backend import Backend, BackendError
from proxy.client.inventory import CRD_RESOURCE, EVENTS, Crd, Item, Resource, discover, item_pages
from proxy.client.planner import WORKSPACES
from routing.apierrors import StatusError
from routing.route import WILDCARD
from vwgate.ops.session import Session

_PARALLEL_LISTS = 16
_PARALLEL_WORKSPACES = 4


class ObjectSearch:
    """It reads only metadata, as the user who runs the command, and keeps the items that are `wanted`."""

    def __init__(self, session: Session, wanted: Callable[[Item], bool], label_selector: str = "") -> None:
        self.unseen: set[str] = set()
        self._session, self._wanted = session, wanted
        self._query = {"labelSelector": label_selector} if label_selector else {}
        self._found: dict[str, tuple[str, Item]] = {}  # by UID, since one kind can be listed at several versions
        self._slots = asyncio.Semaphore(_PARALLEL_LISTS)

    @property
    def found(self) -> list[tuple[str, Item]]:
        """Each with the name of its cluster."""
        return sorted(self._found.values(), key=lambda found: (found[0], found[1].key))

    async def workspace(self, cluster: str, where: str = "") -> None:
        """`where` is added to the name of each API that cannot be read."""
        resources, unread = await discover(self._session.backend, kcp.prefix_of(cluster))
        self.unseen.update(api + where for api in unread)
        await self._list_all(self._session.backend, kcp.prefix_of(cluster), cluster, resources, where)

    async def tree(self, cluster: str) -> None:
        """Root and this workspace, and all below them. On plain Kubernetes, that is the one cluster."""
        if not cluster:
            return await self.workspace("")
        seen = {kcp.ROOT, cluster}
        level, slots = [*seen], asyncio.Semaphore(_PARALLEL_WORKSPACES)

        async def visit(name: str) -> list[str]:
            async with slots:
                try:
                    await self.workspace(name, f" in cluster {name}")
                    path = kcp.prefix_of(name) + WORKSPACES.path()
                    listed = await pager.items(self._session.backend, path, msgspec.Raw)
                except StatusError as error:
                    if error.code != 404:
                        self.unseen.add(f"cluster {name} and those below it")
                    return []
            return [parse_workspace(bytes(raw)).cluster for raw in listed]

        while level:
            children = {child for found in await asyncio.gather(*map(visit, level)) for child in found if child}
            level = sorted(children - seen)
            seen |= children
        return None

    async def all_shards(self) -> bool:
        """False if the user may not list across workspaces, which only system:masters may."""
        if not self._session.shards:
            return False
        built_in, unread = await discover(self._session.backend, kcp.prefix_of(kcp.ROOT))
        for name, (backend, base) in self._session.shard_places().items():
            prefix = base + kcp.prefix_of(WILDCARD)
            try:
                crds = await pager.items(backend, prefix + CRD_RESOURCE.path(), Crd)
            except StatusError as error:
                if error.code in (401, 403):
                    return False
                self.unseen.add(f'shard "{name}"')
                continue
            kinds = {one.path(): one for one in (*built_in, *(crd.resource for crd in crds if crd.established))}
            await self._list_all(backend, prefix, WILDCARD, kinds.values(), f' on shard "{name}"')
        self.unseen.update(unread)
        return True

    async def _list_all(
        self, backend: Backend, prefix: str, cluster: str, resources: Iterable[Resource], where: str
    ) -> None:
        async def read(resource: Resource) -> None:
            try:
                async with self._slots:
                    async for page in item_pages(backend, prefix, resource, **self._query):
                        for item in filter(self._wanted, page):
                            self._found[item.meta.uid] = item.meta.cluster if cluster == WILDCARD else cluster, item
            except StatusError as error:
                if not (isinstance(error, BackendError) and error.code == 404):
                    self.unseen.add(f"{resource}{where}")

        await asyncio.gather(*(read(resource) for resource in resources if str(resource) not in EVENTS))
