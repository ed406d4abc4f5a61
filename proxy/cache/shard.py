"""One shard: its client, what is mirrored from it, and the proof that the mirror is up to date."""

import asyncio
import time
from collections.abc import Awaitable, Callable, Iterable
from dataclasses import dataclass, field
from typing import Protocol

import msgspec
from cachetools import LRUCache

from proxy.api import kcp
from proxy.api.logicalcluster import Cluster, parse_cluster
from proxy.api.tenancy import WorkspaceInfo, WorkspaceType, parse_type, parse_workspace
from proxy.cache.index import ClusterIndex
from proxy.client import pager
from proxy.client.backend import Backend, BackendError
from proxy.client.reflector import Collection, Reflector
from proxy.client.store import KeyedStore
from routing.apierrors import StatusError, unavailable
from routing.lifecycle import Audience

CATCH_UP_SECONDS = 10.0  # long enough for a half-open watch to be noticed and replaced


class Observer(Protocol):
    def cluster_changed(self, name: str, audiences: Iterable[Audience] | None) -> None: ...

    def type_changed(self, old: WorkspaceType | None, new: WorkspaceType | None) -> None: ...

    def workspace_deleted(self, cluster: str) -> str: ...


@dataclass
class _Proof:
    """The index held all that one audience could see at `revision`, which was read after `started`."""

    revision: int = 0
    started: float = float("-inf")
    lock: asyncio.Lock = field(default_factory=asyncio.Lock)


@dataclass(frozen=True)
class _IndexStore:
    index: ClusterIndex

    def replace(self, items: list[Cluster], version: str) -> None:
        self.index.replace(items, int(version))

    def apply(self, item: Cluster, version: str, *, deleted: bool) -> None:
        self.index.apply(item, int(version), deleted=deleted)

    def advance(self, version: str) -> None:
        self.index.advance(int(version))


class Shard:
    def __init__(self, name: str, backend: Backend, identity: str, observer: Observer) -> None:
        self.name = name
        self.backend = backend
        self.index = ClusterIndex(self._index_changed)
        self.workspaces: KeyedStore[WorkspaceInfo] = KeyedStore(
            lambda found: (found.parent, found.name), self._workspace_changed
        )
        self.workspace_of: dict[str, WorkspaceInfo] = {}  # by cluster, which may be on another shard
        self.types: KeyedStore[WorkspaceType] = KeyedStore(lambda found: found.entry, observer.type_changed)
        self.cluster_reflector = Reflector(backend, Collection(kcp.ALL_CLUSTERS), self.digest, _IndexStore(self.index))
        self.workspace_reflector = Reflector(
            backend, Collection(kcp.tenancy_path("*", "workspaces" + identity)), parse_workspace, self.workspaces
        )
        self.type_reflector = Reflector(
            backend, Collection(kcp.tenancy_path("*", "workspacetypes" + identity)), parse_type, self.types
        )
        self._observer = observer
        self._progress = asyncio.Event()
        self._written = (self.index.epoch, 0)
        self._proofs: LRUCache[Audience, _Proof] = LRUCache(1024)

    async def run(self, workspaces_known: Callable[[], Awaitable[None]]) -> None:
        try:
            async with asyncio.TaskGroup() as tasks:
                tasks.create_task(self.workspace_reflector.run())
                tasks.create_task(self.type_reflector.run())
                await workspaces_known()  # a held cluster is recognised by its Workspace
                tasks.create_task(self.cluster_reflector.run())
        finally:
            self.backend.close()

    @property
    def fresh(self) -> bool:
        epoch, version = self._written
        return self.cluster_reflector.fresh and (epoch is not self.index.epoch or self.index.version >= version)

    def wrote(self, version: int) -> None:
        """Until the index has this write, it is out of date, so that a release ends access at once."""
        if self._written[0] is not self.index.epoch or self._written[1] < version:
            self._written = (self.index.epoch, version)

    def digest(self, raw: bytes) -> Cluster:
        return parse_cluster(raw, self._observer.workspace_deleted)

    async def read(self, cluster: str) -> bytes | None:
        """A LogicalCluster as it is now, or None if this shard does not have it."""
        try:
            return await self.backend.call("GET", kcp.cluster_path(cluster))
        except BackendError as error:
            if error.code == 404:
                return None
            raise

    def require_synced(self) -> None:
        if not self.cluster_reflector.synced.is_set():
            why = self.cluster_reflector.failure or "try again shortly"
            raise unavailable(f'the clusters of shard "{self.name}" are not known yet: {why}')

    async def catch_up(self, audience: Audience) -> int:
        """Returns the backend's present revision, once the index holds all that the audience could see at it."""
        arrived = time.monotonic()
        proof = self._proofs.setdefault(audience, _Proof())
        try:
            async with asyncio.timeout(CATCH_UP_SECONDS + len(self.index.clusters) / 1000), proof.lock:
                if proof.started <= arrived:  # else a proof that began after this request serves it too
                    started = time.monotonic()
                    revision = await self.cluster_reflector.revision()
                    # If nothing at all was written since the last proof, then that proof still stands.
                    if revision not in (proof.revision, self.index.version):
                        revision = await self._compare(audience)
                    proof.revision, proof.started = revision, started
                return proof.revision
        except TimeoutError:
            raise unavailable(f'the index of shard "{self.name}" has fallen behind; try again shortly') from None
        except StatusError as error:
            raise unavailable(f'shard "{self.name}" is unavailable: {error.message}') from error

    async def _compare(self, audience: Audience) -> int:
        """Lists the metadata of all clusters that have the audience's label, and waits for the index to agree."""
        key, value = audience.label
        listed: set[str] = set()
        newest = revision = 0
        async for page in pager.pages(
            self.backend,
            kcp.ALL_CLUSTERS,
            _Listed,
            accept=kcp.METADATA_LIST,
            limit=4000,
            labelSelector=f"{key}={value}",
        ):
            listed.update(item.metadata.annotations.cluster for item in page.items or ())
            newest = max([newest, *(int(item.metadata.resource_version) for item in page.items or ())])
            revision = page.version

        def outdated(cluster: Cluster) -> bool:
            return cluster.name not in listed and cluster.version <= revision and cluster.shown.labels.get(key) == value

        await self._until(
            lambda: (
                self.index.version >= newest and not any(map(outdated, self.index.visible.get(audience, {}).values()))
            )
        )
        return revision

    async def _until(self, condition: Callable[[], bool]) -> None:
        while not condition():
            self._progress.clear()
            await self._progress.wait()

    def _index_changed(self, name: str, audiences: Iterable[Audience] | None) -> None:
        self._progress.set()
        self._observer.cluster_changed(name, audiences)

    def _workspace_changed(self, old: WorkspaceInfo | None, new: WorkspaceInfo | None) -> None:
        if old and old.cluster:
            self.workspace_of.pop(old.cluster, None)
        if new and new.cluster:
            self.workspace_of[new.cluster] = new
            self._observer.cluster_changed(new.cluster, ())


class _Annotations(msgspec.Struct, gc=False):
    cluster: str = msgspec.field(default="", name=kcp.CLUSTER_ANNOTATION)


class _ListedMeta(msgspec.Struct, rename="camel", gc=False):
    resource_version: str
    annotations: _Annotations = msgspec.field(default_factory=_Annotations)


class _Listed(msgspec.Struct, gc=False):
    metadata: _ListedMeta
