"""All clusters and Workspaces, from the shards that answer."""

from collections.abc import AsyncIterator, Mapping
from contextlib import ExitStack, asynccontextmanager, closing, suppress
from dataclasses import dataclass, field
from functools import partial
from typing import NamedTuple

import msgspec
from msgspec.structs import replace

from proxy.api import kcp
from proxy.api.core import ShardAddress, parse_shard
from proxy.api.logicalcluster import Cluster, parse_cluster, settled_copy
from proxy.api.tenancy import TenancyIdentity, parse_workspace
from proxy.client import pager
from proxy.client.backend import Backend, BackendError
from proxy.client.credentials import CredentialSource, SharedCredentialSource
from proxy.client.refusals import ignoring
from proxy.client.retry import with_retries
from proxy.client.shard_source import path_to_watch
from proxy.client.signing_key import read_signing_key
from proxy.client.tasks import for_each
from routing.apierrors import StatusError, excerpt
from routing.targets import join_path
from vwgate.archive.place import of_workspace
from vwgate.archive.runs.placement import ListedWorkspace
from vwgate.endpoint import split_server
from vwgate.errors import UserError
from vwgate.kubeconfig import Connection, KubeconfigCredentialSource
from vwgate.locator import answers_livez

_LISTS_AT_ONCE = 8


class ShardAccess(NamedTuple):
    backend: Backend
    prefix: str  # that leads to the shard, if the backend is the gateway


@dataclass
class ShardListing:
    shards: Mapping[str, ShardAccess]
    identity: TenancyIdentity
    clusters: dict[str, Cluster] = field(default_factory=dict)
    homes: dict[str, str] = field(default_factory=dict)  # each cluster's shard
    workspaces: list[ListedWorkspace] = field(default_factory=list)
    down: dict[str, str] = field(default_factory=dict)  # why, by shard

    async def read(self) -> None:
        """Clusters come first, so that the Workspace of each is there to be listed."""
        await for_each(self.shards, self._read_clusters, _LISTS_AT_ONCE)
        await for_each([name for name in self.shards if name not in self.down], self._read_workspaces, _LISTS_AT_ONCE)

    async def _read_clusters(self, shard: str) -> None:
        backend, prefix = self.shards[shard]

        async def list_clusters() -> list[Cluster]:
            return [
                replace(parse_cluster(bytes(raw), self.identity.signing_key), detail=None)
                async for page in pager.pages(backend, prefix + kcp.ALL_CLUSTERS, msgspec.Raw)
                for raw in page.items or ()
            ]

        try:
            listed = await with_retries(list_clusters)
        except StatusError as error:
            self.down[shard] = f'cannot list the workspaces of shard "{shard}": {error}'
            return
        for cluster in (one for one in listed if not one.name.startswith("system:")):
            if settled_copy([self.clusters.get(cluster.name, cluster), cluster], lambda copy: copy) is cluster:
                self.clusters[cluster.name], self.homes[cluster.name] = cluster, shard

    async def _read_workspaces(self, shard: str) -> None:
        async def add(cluster: str, resource: str = "workspaces") -> None:
            path = self.shards[shard].prefix + kcp.tenancy_path(cluster, resource)
            listed = await with_retries(partial(self._list_workspaces, self.shards[shard].backend, path))
            self.workspaces += listed

        async def add_if_served(cluster: str) -> None:
            # It is inactive, lacks the tenancy API, or has a CRD of that name.
            with ignoring(403, 404), suppress(msgspec.DecodeError):
                await add(cluster)

        own = [name for name, home in self.homes.items() if home == shard]
        try:
            # Any tenant can mark its cluster inactive, and kcp then cancels this wildcard list on the whole shard.
            if any(self.clusters[name].inactive for name in own):
                await for_each(own, add_if_served, _LISTS_AT_ONCE)
            else:
                await add("*", "workspaces" + self.identity.suffix)
        except StatusError as error:
            self.down[shard] = f'cannot list the Workspaces of shard "{shard}": {error}'

    async def _list_workspaces(self, backend: Backend, path: str) -> list[ListedWorkspace]:
        listed = []
        async for page in pager.pages(backend, path, msgspec.Raw):
            for raw in map(bytes, page.items or ()):
                info = parse_workspace(raw, self.identity.signing_key)
                listed.append(ListedWorkspace(info, of_workspace(info, raw)))
        return listed


@asynccontextmanager
async def open_shards(connection: Connection, kubeconfigs: Mapping[str, str]) -> AsyncIterator[ShardListing]:
    """Straight at each shard, so that a backup needs no gateway. If the kubeconfig names the gateway, through that."""
    url = split_server(connection.load().server).base
    with ExitStack() as stack:
        root = stack.enter_context(closing(Backend(url, KubeconfigCredentialSource(connection, url))))
        is_gateway = await with_retries(partial(answers_livez, root))
        try:
            await with_retries(partial(root.call, "GET", f"{'/shards/root' * is_gateway}{kcp.ALL_CLUSTERS}?limit=1"))
        except BackendError as error:
            if error.code in (401, 403):
                raise UserError(
                    f"--all needs system:masters at the root shard or the gateway, and {url} answers: {error}; use the "
                    "gateway's kubeconfig, or pass --context shard-base with kcp's admin.kubeconfig"
                ) from None
        identity = TenancyIdentity(await pager.tenancy_identity(root), await read_signing_key(root))
        addresses = [parse_shard(bytes(raw)) for raw in await pager.items(root, await path_to_watch(root), msgspec.Raw)]
        if unknown := sorted(kubeconfigs.keys() - {address.name for address in addresses}):
            raise UserError(f"--shard-kubeconfig names {excerpt(unknown[0])}, which is no shard; check its spelling")

        def access(shard: ShardAddress) -> ShardAccess:
            if is_gateway or (shard.name not in kubeconfigs and (len(addresses) == 1 or shard.name == kcp.ROOT)):
                return ShardAccess(root, join_path("shards", shard.name) * is_gateway)
            credentials: CredentialSource = SharedCredentialSource(root.credentials, shard)
            if shard.name in kubeconfigs:
                own = Connection(kubeconfig=kubeconfigs[shard.name])
                credentials = KubeconfigCredentialSource(own, split_server(own.load().server).base)
            return ShardAccess(stack.enter_context(closing(Backend(f'shard "{shard.name}"', credentials))), "")

        shards = {address.name: access(address) for address in addresses}
        yield ShardListing(shards or {kcp.ROOT: ShardAccess(root, "")}, identity)
