"""All the shards: following them as they come and go, and telling watchers and the holds what changed."""

import asyncio
from collections.abc import Callable, Coroutine, Iterable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import structlog

from proxy.api import kcp
from proxy.api.core import ShardAddress, parse_shard
from proxy.api.tenancy import HOLD_ANNOTATION, WorkspaceInfo, WorkspaceType
from proxy.cache.shard import Shard
from proxy.client.backend import Backend
from proxy.client.credentials import CredentialSource, SharedCredentialSource
from proxy.client.reflector import Collection, Reflector
from proxy.client.store import KeyedStore
from routing.apierrors import StatusError, excerpt
from routing.lifecycle import Audience

log = structlog.get_logger()


class Fleet:
    def __init__(
        self, root: CredentialSource, root_name: str, identity: str, own: Mapping[str, CredentialSource]
    ) -> None:
        self.root = Shard(root_name, Backend(f'shard "{root_name}"', root), identity, self)
        self.shards = {root_name: self.root}
        self.ready = False
        self.cluster_listeners: list[Callable[[str], None]] = []
        self.hold_listeners: list[Callable[[], None]] = []
        self.shard_jobs: list[Callable[[Shard], Coroutine[Any, Any, None]]] = []  # run for as long as each shard is
        self._identity = identity
        self._own = own
        self._addresses: KeyedStore[ShardAddress] = KeyedStore(
            lambda address: address.name, lambda *_: self._moved.set()
        )
        self._moved = asyncio.Event()
        self._feed = Reflector(self.root.backend, Collection(kcp.SHARDS), parse_shard, self._addresses)
        self._watchers: dict[Audience, set[asyncio.Event]] = {}

    async def run(self) -> None:
        running: dict[str, asyncio.Task[None]] = {}
        async with asyncio.TaskGroup() as tasks:
            tasks.create_task(self._feed.run())
            while not self._feed.synced.is_set():
                await asyncio.sleep(0.02)
            tasks.create_task(self._become_ready())
            while True:
                self._moved.clear()
                self._follow_addresses()
                for name in running.keys() - self.shards.keys():
                    running.pop(name).cancel()
                for name in self.shards.keys() - running.keys():
                    running[name] = tasks.create_task(self._run_shard(self.shards[name]))
                self.cluster_changed("", None)
                await self._moved.wait()

    async def _run_shard(self, shard: Shard) -> None:
        async with asyncio.TaskGroup() as tasks:
            tasks.create_task(shard.run(self._workspaces_known))
            for job in self.shard_jobs:
                tasks.create_task(job(shard))

    def _follow_addresses(self) -> None:
        shards = {self.root.name: self.root}  # reached by the kubeconfig's URL, whatever it publishes
        for address in self._addresses.items.values():
            if address.name not in self.shards:
                credentials = self._own.get(address.name) or SharedCredentialSource(
                    self.root.backend.credentials, address
                )
                shard = Shard(address.name, Backend(f'shard "{address.name}"', credentials), self._identity, self)
                log.info("shard found", shard=address.name, url=address.url)
            else:
                shard = self.shards[address.name]
                if isinstance(shard.backend.credentials, SharedCredentialSource):
                    shard.backend.credentials.address = address
            shards[address.name] = shard
        self.shards = shards

    async def _workspaces_known(self) -> None:
        for shard in self.shards.values():
            await shard.workspace_reflector.settled.wait()

    async def _become_ready(self) -> None:
        """Ready means that the root shard is indexed and the others have been tried: one outage must not stop all."""
        root = self.root
        while not (
            all(
                feed.synced.is_set() for feed in (root.cluster_reflector, root.workspace_reflector, root.type_reflector)
            )
            and all(shard.cluster_reflector.settled.is_set() for shard in self.shards.values())
        ):
            await asyncio.sleep(0.02)
        self.ready = True
        log.info("ready", clusters=sum(len(shard.index.clusters) for shard in self.shards.values()))

    def scope(self, shard: str) -> Mapping[str, Shard]:
        """The shards that a request serves: all, unless its path names one."""
        if not shard:
            return self.shards
        if shard not in self.shards:
            raise StatusError(404, f"there is no shard {excerpt(shard)}; list them with kubectl get shards, in root")
        return {shard: self.shards[shard]}

    def workspace_of(self, cluster: str) -> WorkspaceInfo | None:
        return next(filter(None, (shard.workspace_of.get(cluster) for shard in self.shards.values())), None)

    def known_type(self, entry: str) -> WorkspaceType | None:
        return next(filter(None, (shard.types.items.get(entry) for shard in self.shards.values())), None)

    @contextmanager
    def watching(self, audience: Audience) -> Iterator[asyncio.Event]:
        """An event that is set whenever the audience may have something to see."""
        woken = asyncio.Event()
        self._watchers.setdefault(audience, set()).add(woken)
        try:
            yield woken
        finally:
            self._watchers[audience].remove(woken)
            if not self._watchers[audience]:
                del self._watchers[audience]

    # What follows is called by the shards.

    def workspace_deleted(self, cluster: str) -> str:
        workspace = self.workspace_of(cluster)
        return workspace.deleted if workspace else ""

    def cluster_changed(self, name: str, audiences: Iterable[Audience] | None) -> None:
        for audience in self._watchers if audiences is None else audiences:
            for woken in self._watchers.get(audience, ()):
                woken.set()
        if name:
            for listener in self.cluster_listeners:
                listener(name)

    def type_changed(self, old: WorkspaceType | None, new: WorkspaceType | None) -> None:
        if new and new.misspelt and (old is None or old.hold_annotation != new.hold_annotation):
            log.warning(f'{HOLD_ANNOTATION} must be "true" or "false"; this type holds nothing', type=new.entry)
        if bool(old and old.holds) != bool(new and new.holds):
            for listener in self.hold_listeners:
                listener()
