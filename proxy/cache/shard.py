"""One shard: its client, the cache of its objects, and the proof that the cache is up to date."""

import asyncio
import math
import secrets
import time
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import msgspec
from cachetools import LRUCache

from authz.patches import MERGE
from proxy.api import kcp
from proxy.api.decoding import decode
from proxy.api.logicalcluster import Cluster, parse_cluster
from proxy.api.records import RecordPool
from proxy.api.tenancy import TenancyIdentity, WorkspaceInfo, WorkspaceType, parse_type, parse_workspace
from proxy.cache.index import ClusterIndex
from proxy.cache.subscriptions import Subscriptions
from proxy.cache.tree import ShardWorkspaces, WorkspaceTree
from proxy.client import pager
from proxy.client.backend import Backend, BackendError
from proxy.client.reflector import Collection, Reflector
from proxy.client.store import KeyedStore
from routing.apierrors import StatusError, unavailable
from routing.lifecycle import Audience

CATCH_UP_SECONDS = 10.0  # long enough for a half-open watch to be noticed and replaced
MARKER_ANNOTATION = "vwgate/list-marker"


@dataclass
class _CaughtUp:
    """The index held all that one audience could see at `revision`, which was read after `started`."""

    revision: int = 0
    started: float = float("-inf")
    lock: asyncio.Lock = field(default_factory=asyncio.Lock)


@dataclass(frozen=True)
class _IndexStore:
    index: ClusterIndex

    def key(self, item: Cluster) -> str:
        return item.name

    def get(self, key: str) -> Cluster | None:
        return self.index.clusters.get(key)

    def values(self) -> Iterable[Cluster]:
        return self.index.clusters.values()

    def has(self, item: Cluster) -> bool:
        return self.index.has(item)

    def replace(self, items: list[Cluster], version: str, among: Iterable[Cluster] | None = None) -> None:
        self.index.replace(items, int(version), among)

    def apply(self, item: Cluster, version: str, *, deleted: bool) -> None:
        self.index.apply(item, int(version), deleted=deleted)

    def advance(self, version: str) -> None:
        self.index.advance(int(version))


class Shard:
    def __init__(
        self,
        name: str,
        backend: Backend,
        identity: TenancyIdentity,
        subscriptions: Subscriptions,
        pool: RecordPool,
        tree: WorkspaceTree,
    ) -> None:
        self.name = name
        self.backend = backend
        self.index = ClusterIndex(self._index_changed)
        self.workspaces = tree.shards[name] = ShardWorkspaces(tree, self._workspace_changed)
        self.types: KeyedStore[WorkspaceType] = KeyedStore(lambda found: found.entry, subscriptions.type_changed)
        self.cluster_reflector = Reflector(
            backend,
            Collection(kcp.ALL_CLUSTERS),
            partial(parse_cluster, key=identity.signing_key, pool=pool),
            _IndexStore(self.index),
            key_of=lambda found: found.cluster,
        )
        self.workspace_reflector = Reflector(
            backend,
            Collection(kcp.tenancy_path("*", "workspaces" + identity.suffix)),
            partial(parse_workspace, key=identity.signing_key, pool=pool),
            self.workspaces,
            key_of=lambda found: (found.cluster, found.name),
        )
        self.type_reflector = Reflector(
            backend,
            Collection(kcp.tenancy_path("*", "workspacetypes" + identity.suffix)),
            parse_type,
            self.types,
            key_of=lambda found: f"{found.cluster}:{found.name}",
        )
        self.tenancy_known = asyncio.Event()  # its Workspaces and types have been listed, or else polled
        self.tenancy_known_since = math.inf
        self._identity = identity
        self._subscriptions = subscriptions
        self._pool = pool
        self._tree = tree
        self._progress = asyncio.Event()
        self._written = (self.index.epoch, 0)
        self._proofs: LRUCache[Audience | None, _CaughtUp] = LRUCache(1024)

    async def run(self) -> None:
        try:
            async with asyncio.TaskGroup() as tasks:
                tasks.create_task(self.workspace_reflector.run())
                tasks.create_task(self.type_reflector.run())
                tasks.create_task(self.cluster_reflector.run())
                await self.workspace_reflector.synced.wait()
                await self.type_reflector.synced.wait()
                self.mark_tenancy_known()
        finally:
            self.backend.close()

    def mark_tenancy_known(self) -> None:
        self.tenancy_known_since = min(self.tenancy_known_since, time.monotonic())
        self.tenancy_known.set()

    @property
    def known(self) -> bool:
        """Whether all that it stores has been read at least once."""
        return self.cluster_reflector.synced.is_set() and self.tenancy_known.is_set()

    @property
    def watched_since(self) -> float:
        """Since when, on the monotonic clock, this replica has seen its changes without a break."""
        if not self.cluster_reflector.fresh:  # the others fail for as long as a cluster is inactive, and are polled
            return math.inf
        return max(self.cluster_reflector.fresh_since, self.workspace_reflector.fresh_since, self.tenancy_known_since)

    @property
    def reflectors(self) -> dict[str, Reflector[Any]]:
        return {
            "logicalclusters": self.cluster_reflector,
            "workspaces": self.workspace_reflector,
            "workspacetypes": self.type_reflector,
        }

    @property
    def fresh(self) -> bool:
        epoch, version = self._written
        return self.cluster_reflector.fresh and (epoch is not self.index.epoch or self.index.version >= version)

    def wrote(self, version: int) -> None:
        """Counts the index as stale until it has this write, so that a release ends the caller's access at once."""
        if self._written[0] is not self.index.epoch or self._written[1] < version:
            self._written = (self.index.epoch, version)

    def parse(self, raw: bytes) -> Cluster:
        return parse_cluster(raw, self._identity.signing_key)

    def parse_workspace(self, raw: bytes) -> WorkspaceInfo:
        return parse_workspace(raw, self._identity.signing_key)

    async def read(self, cluster: str) -> bytes | None:
        """A LogicalCluster as it is now, or None if this shard says that it does not have it."""
        return await self.get(kcp.cluster_path(cluster), "cluster")

    async def get(self, path: str, name: str) -> bytes | None:
        """An object as it is now. A 404 that does not name it proves nothing, and is raised."""
        try:
            return await self.backend.call("GET", path)
        except BackendError as error:
            if error.names(name):
                return None
            raise

    def require_synced(self) -> None:
        if not self.cluster_reflector.synced.is_set():
            why = self.cluster_reflector.failure or "try again shortly"
            raise unavailable(f'the clusters of shard "{self.name}" are not known yet: {why}')

    async def catch_up(self, audience: Audience | None) -> int:
        """Returns the backend's present revision, once the index holds all that the audience could see at it.

        None stands for all audiences. That proof takes a write, and its cost does not depend on the clusters.
        """
        arrived = time.monotonic()
        proof = self._proofs.setdefault(audience, _CaughtUp())
        try:
            async with asyncio.timeout(CATCH_UP_SECONDS + len(self.index.clusters) / 1000), proof.lock:
                # A proof that began after this request arrived is good for this request too.
                if proof.started <= arrived:
                    started = time.monotonic()
                    revision = await (self._check(audience, proof.revision) if audience else self._await_marker())
                    proof.revision, proof.started = revision, started
                return proof.revision
        except TimeoutError:
            raise unavailable(f'the index of shard "{self.name}" has fallen behind; try again shortly') from None
        except StatusError as error:
            raise unavailable(f'shard "{self.name}" is unavailable: {error.message}') from error

    async def _check(self, audience: Audience, proven: int) -> int:
        revision = await self.cluster_reflector.revision()
        # If nothing at all was written since the last proof, then that proof still stands.
        return revision if revision in (proven, self.index.version) else await self._compare(audience)

    async def _await_marker(self) -> int:
        """A watch delivers changes in order. So once it has brought this write, it has brought every earlier one.

        The revision is not read first: on a busy shard, that takes kcp several times as long as the write.
        """
        epoch, before = self.index.epoch, self.index.version
        patch = {"metadata": {"annotations": {MARKER_ANNOTATION: secrets.token_hex(8)}}}
        path = kcp.cluster_path(kcp.SHARD_CLUSTER)
        try:
            raw = await self.backend.call("PATCH", path, patch, content_type=MERGE, repeatable=True)
        except BackendError as error:
            if error.code in (403, 404):
                raise unavailable(f"{error.message}; start the gateway without --list-marker") from error
            raise
        written = decode(raw, kcp.Object).metadata.version
        restored = written <= before  # from a backup, so the index's version is from another history
        await self._until(lambda: self.index.version >= written and not (restored and self.index.epoch is epoch))
        return written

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

    def _index_changed(self, audiences: Iterable[Audience] | None, old: Cluster | None, new: Cluster | None) -> None:
        self._progress.set()
        self._subscriptions.wake(audiences)
        if cluster := old or new:
            self._tree.confirm_claims(cluster.name)
            self._subscriptions.cluster_changed(old, new)
        if old and not new:
            self._pool.pop(old.name, None)

    def _workspace_changed(self, old: WorkspaceInfo | None, new: WorkspaceInfo | None) -> None:
        self._subscriptions.workspace_changed(old, new)
        if old and not (new and new.key == old.key):
            self._pool.pop(old.key, None)


class _ListedMeta(msgspec.Struct, rename="camel", gc=False):
    resource_version: str
    annotations: kcp.ClusterAnnotation = msgspec.field(default_factory=kcp.ClusterAnnotation)


class _Listed(msgspec.Struct, gc=False):
    metadata: _ListedMeta
