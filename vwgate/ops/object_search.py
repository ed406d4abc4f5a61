"""Looks for objects of any kind: in one workspace, in a tree of workspaces, or on all shards at once."""

import asyncio

import msgspec

from proxy.api import kcp
from proxy.api.objects import CRD_RESOURCE, WORKSPACES, Crd, Item
from proxy.api.tenancy import parse_workspace
from proxy.api.walk import Frontier
from proxy.cascade.inventory import Inventory, Selection, list_kinds
from proxy.client import pager
from proxy.client.served_kinds import discover, served_kinds
from routing.apierrors import StatusError
from routing.route import WILDCARD
from vwgate.ops.session import Session

_PARALLEL_WORKSPACES = 4
_NOT_SERVED = StatusError(404, "no version of it is served")


class ObjectSearch:
    """It reads only metadata, as the user who runs the command."""

    def __init__(self, session: Session, selection: Selection) -> None:
        self.unseen: dict[str, StatusError] = {}  # what could not be read and where, and why
        self._session, self._selection = session, selection
        self._found: dict[str, tuple[str, Item]] = {}  # by UID, since one kind can be listed at several versions

    @property
    def found(self) -> list[tuple[str, Item]]:
        """Each with the name of its cluster."""
        return sorted(self._found.values(), key=lambda found: (found[0], found[1].key))

    async def workspace(self, cluster: str, where: str = "") -> None:
        """`where` is added to the name of each API that cannot be read."""
        backend, prefix = self._session.backend, kcp.prefix_of(cluster)
        kinds = await served_kinds(backend, prefix)
        inventory = await list_kinds(backend, prefix, kinds.resources, self._selection)
        unserved = {str(resource): _NOT_SERVED for resource in {*kinds.resources} - {*inventory.resources}}
        self._keep(inventory._replace(unread=kinds.unread | unserved | inventory.unread), cluster, where)

    async def tree(self, cluster: str) -> None:
        """Root and this workspace, and all below them. On plain Kubernetes, that is the one cluster."""
        if not cluster:
            return await self.workspace("")
        clusters = Frontier([kcp.ROOT, cluster])

        async def visit(name: str) -> None:
            try:
                await self.workspace(name, f" in cluster {name}")
                listed = await pager.items(self._session.backend, kcp.prefix_of(name) + WORKSPACES.path(), msgspec.Raw)
            except StatusError as error:
                if error.code != 404:
                    self.unseen[f"cluster {name} and those below it"] = error
                return
            clusters.extend(filter(None, (parse_workspace(bytes(raw)).leads_to for raw in listed)))

        while batch := clusters.take(_PARALLEL_WORKSPACES):
            await asyncio.gather(*map(visit, batch))
        return None

    async def all_shards(self) -> bool:
        """False if the user may not list across workspaces, which only system:masters may."""
        if not self._session.shards:
            return False
        built_in = await discover(self._session.backend, kcp.prefix_of(kcp.ROOT))
        for name, (backend, base) in self._session.shard_places().items():
            prefix = base + kcp.prefix_of(WILDCARD)
            try:
                crds = await pager.items(backend, prefix + CRD_RESOURCE.path(), Crd)
            except StatusError as error:
                if error.code in (401, 403):
                    return False
                self.unseen[f'shard "{name}"'] = error
                continue
            defined = (crd.resource for crd in crds if crd.established)
            kinds = {one.path(): one for one in (*built_in.resources, *defined)}.values()
            self._keep(await list_kinds(backend, prefix, kinds, self._selection), WILDCARD, f' on shard "{name}"')
            for crd in (crd for crd in crds if crd.established and not crd.served):
                self.unseen[f"{crd.metadata.name} in cluster {crd.metadata.cluster}"] = _NOT_SERVED
        self.unseen |= built_in.unread
        return True

    def _keep(self, inventory: Inventory, cluster: str, where: str) -> None:
        self.unseen |= {api + where: error for api, error in inventory.unread.items()}
        for item in inventory.items:
            self._found[item.meta.uid] = item.meta.cluster if cluster == WILDCARD else cluster, item
