"""Follows kcp's Shard objects, and runs a cache for each. Everything else reads those caches through a Lookup."""

import asyncio
from collections.abc import Callable, Coroutine, Mapping, Sequence
from typing import Any

import structlog

from proxy.api import kcp
from proxy.api.core import ShardAddress, parse_shard
from proxy.api.records import RecordPool
from proxy.api.tenancy import TenancyIdentity
from proxy.cache.lookup import Lookup
from proxy.cache.poller import poll_tenancy
from proxy.cache.shard import Shard
from proxy.cache.subscriptions import Subscriptions
from proxy.cache.tree import WorkspaceTree
from proxy.client.backend import Backend
from proxy.client.credentials import CredentialSource, SharedCredentialSource
from proxy.client.reflector import Collection, Reflector
from proxy.client.shard_source import path_to_watch
from proxy.client.store import KeyedStore

ShardJob = Callable[[Shard], Coroutine[Any, Any, None]]

log = structlog.get_logger()


class Fleet:
    def __init__(
        self,
        root: CredentialSource,
        root_name: str,
        identity: TenancyIdentity,
        own: Mapping[str, CredentialSource],
        connect: Callable[[str, CredentialSource], Backend] = Backend,
    ) -> None:
        """`own` has the credentials of the shards that do not share the root shard's."""
        self.ready = asyncio.Event()
        self.subscriptions = Subscriptions()
        self._identity = identity
        self._own = own
        self._connect = connect
        self._pool: RecordPool = {}
        self._tree = WorkspaceTree()
        self._shards: dict[str, Shard] = {}  # in the order of their names
        self._root = self._add(root_name, root)
        self.lookup = Lookup(self._root, self._shards, self._tree)
        self._moved = asyncio.Event()
        self._addresses: KeyedStore[ShardAddress] = KeyedStore(lambda found: found.name, lambda *_: self._moved.set())
        collection = Collection(kcp.SHARDS, find_path=path_to_watch)
        self._reflector = Reflector(
            self._root.backend, collection, parse_shard, self._addresses, key_of=lambda found: found.name
        )

    async def run(self, jobs: Sequence[ShardJob] = ()) -> None:
        """Each job runs once for each shard, for as long as that shard exists."""
        running: dict[str, asyncio.Task[None]] = {}
        async with asyncio.TaskGroup() as tasks:
            tasks.create_task(self._reflector.run())
            await self._reflector.synced.wait()
            tasks.create_task(self._become_ready())
            while True:
                self._moved.clear()
                self._follow_addresses()
                for name in running.keys() - self._shards.keys():
                    running.pop(name).cancel()
                for name in sorted(self._shards.keys() - running.keys()):
                    running[name] = tasks.create_task(self._run_shard(self._shards[name], jobs))
                self.subscriptions.wake(None)
                await self._moved.wait()

    async def _run_shard(self, shard: Shard, jobs: Sequence[ShardJob]) -> None:
        try:
            async with asyncio.TaskGroup() as tasks:
                tasks.create_task(shard.run())
                tasks.create_task(poll_tenancy(shard, self._shards))
                for job in jobs:
                    tasks.create_task(job(shard))
        finally:  # nothing may go on waiting for a shard that has been removed
            for reflector in shard.reflectors.values():
                reflector.settled.set()

    def _add(self, name: str, credentials: CredentialSource) -> Shard:
        backend = self._connect(f'shard "{name}"', credentials)
        self._shards[name] = shard = Shard(name, backend, self._identity, self.subscriptions, self._pool, self._tree)
        for other in sorted(self._shards):
            self._shards[other] = self._shards.pop(other)
        return shard

    def _follow_addresses(self) -> None:
        """The root shard stays, and is reached by the kubeconfig's URL whatever it publishes."""
        for name in self._shards.keys() - self._addresses.items.keys() - {self._root.name}:
            del self._shards[name], self._tree.shards[name]
        for address in self._addresses.items.values():
            if address.name not in self._shards:
                shared = SharedCredentialSource(self._root.backend.credentials, address)
                self._add(address.name, self._own.get(address.name) or shared)
                log.info("shard found", shard=address.name, url=address.url)
            elif isinstance(credentials := self._shards[address.name].backend.credentials, SharedCredentialSource):
                credentials.address = address

    async def _become_ready(self) -> None:
        """Ready means that the root shard is indexed and the others have been tried: one outage must not stop all."""
        await self._root.cluster_reflector.synced.wait()
        await self._root.tenancy_known.wait()
        for shard in [*self._shards.values()]:
            for reflector in shard.reflectors.values():
                await reflector.settled.wait()
        self.ready.set()
        log.info("ready", clusters=sum(len(shard.index.clusters) for shard in self._shards.values()))
