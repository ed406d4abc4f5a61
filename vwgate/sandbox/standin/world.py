"""The stand-in's shards and workspaces: which servers run, and what is known of their objects."""

import asyncio
import hashlib
from collections.abc import Callable, Coroutine
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import msgspec

from proxy.api import kcp
from proxy.client.reflector import Collection, Reflector
from proxy.client.store import KeyedStore
from routing.lifecycle import LIFECYCLE_PHASES, LIFECYCLES
from routing.targets import join_path
from vwgate.sandbox.files import ADMIN_GROUP
from vwgate.sandbox.standin import manifests
from vwgate.sandbox.standin.manifests import ADMISSION, CRDS, RBAC, Doc, binding, crd, own, typed
from vwgate.sandbox.standin.merging import Merged
from vwgate.sandbox.standin.servers import Server, Servers

SWEEP_FINALIZER = "core.kcp.io/logicalcluster-deletion"
WORKSPACES = Collection(join_path(*kcp.TENANCY, "workspaces"), watch_seconds=300)
TYPES = Collection(join_path(*kcp.TENANCY, "workspacetypes"), watch_seconds=300)
ALL_CLUSTERS = join_path(*kcp.CORE, "logicalclusters")


def stored_clusters(cluster: str, *rest: str) -> str:
    """A shard keeps each LogicalCluster in a namespace of the cluster's name."""
    return join_path(*kcp.CORE, "namespaces", cluster, "logicalclusters", *rest)


def as_created(document: Doc, cluster: str, shard: str) -> Doc:
    """What kcp's admission adds to a new LogicalCluster."""
    metadata = document.setdefault("metadata", {})
    metadata.setdefault("annotations", {}).update({kcp.CLUSTER_ANNOTATION: cluster, kcp.SHARD_ANNOTATION: shard})
    metadata["finalizers"] = [*dict.fromkeys([*metadata.get("finalizers", ()), SWEEP_FINALIZER])]
    return document


@dataclass
class Shard:
    name: str
    url: str
    published_url: str
    server: Server = field(init=False)
    clusters: KeyedStore[Doc] = field(init=False)
    merged: dict[Collection, Merged] = field(default_factory=dict)


@dataclass
class Entered:
    shard: Shard
    starting: asyncio.Task[Server]
    followers: list[asyncio.Task[None]] = field(default_factory=list)
    groups: list[str] = field(default_factory=list)

    @property
    def server(self) -> Server | None:
        return self.starting.result() if self.starting.done() else None


class World:
    def __init__(self, servers: Servers, shards: list[Shard], tasks: asyncio.TaskGroup) -> None:
        self.servers = servers
        self.shards = shards
        self.entered: dict[str, Entered] = {}
        self.ready = False
        self.changed: Callable[[str, str, str], None] = lambda _kind, _cluster, _name: None
        self._tasks = tasks
        self._markers = servers.folder / "data" / "entered"  # so that a restart brings the same servers back
        for shard in shards:
            shard.clusters = KeyedStore(lambda document: document["metadata"]["namespace"], self._cluster_changed)
            for collection in (WORKSPACES, TYPES):
                shard.merged[collection] = Merged(collection, self._tenancy_changed)

    def spawn(self, job: Coroutine[Any, Any, None]) -> asyncio.Task[None]:
        return self._tasks.create_task(job)

    def cluster(self, name: str) -> tuple[Shard, Doc] | None:
        return next(((s, s.clusters.items[name]) for s in self.shards if name in s.clusters.items), None)

    def tenancy(self, collection: Collection, cluster: str, name: str) -> Doc | None:
        entered = self.entered.get(cluster)
        return entered.shard.merged[collection].get(cluster, name) if entered else None

    def resolve(self, path: str) -> str | None:
        cluster, *names = path.split(":")
        for name in names:
            if not (cluster := (self.tenancy(WORKSPACES, cluster, name) or {}).get("spec", {}).get("cluster")):
                return None
        return cluster

    def place(self, workspace: Doc) -> Shard:
        wanted = workspace.get("spec", {}).get("location", {}).get("selector", {}).get("matchLabels", {}).get("name")
        spread = self.shards[hashlib.sha256(workspace["metadata"]["name"].encode()).digest()[0] % len(self.shards)]
        return next((shard for shard in self.shards if shard.name == wanted), spread)

    async def start(self) -> None:
        self._markers.mkdir(exist_ok=True)
        root_shard = self.shards[0]
        root, _ = await asyncio.gather(
            self.enter(kcp.ROOT, root_shard), asyncio.gather(*map(self._start_shard, self.shards))
        )
        await root_shard.server.create(
            stored_clusters(kcp.ROOT),
            as_created(typed("LogicalCluster", {"name": "cluster"}), kcp.ROOT, root_shard.name),
        )
        await root.until(lambda: root.call("GET", join_path(*kcp.CORE, "shards")))
        for shard in self.shards:
            metadata = {"name": shard.name, "labels": {"name": shard.name}}
            spec = {"baseURL": shard.url, "virtualWorkspaceURL": shard.published_url}
            await root.create(join_path(*kcp.CORE, "shards"), typed("Shard", metadata, **spec))
        for name in ("universal", "organization"):
            await root.create(TYPES.path, typed("WorkspaceType", {"name": name}))
        again = [(marker.name, found[0]) for marker in self._markers.iterdir() if (found := self.cluster(marker.name))]
        await asyncio.gather(*(self.enter(*where) for where in again))
        self.ready = True

    async def _start_shard(self, shard: Shard) -> None:
        # Without this plugin a namespace need not exist, which saves a write for each cluster.
        shard.server = server = await self.servers.start(
            f"shard-{shard.name}", "--disable-admission-plugins=NamespaceLifecycle"
        )
        await server.create(CRDS, crd("LogicalCluster", "Namespaced"))
        await server.create(f"{RBAC}/clusterroles", manifests.tenant_role())
        await server.create(f"{RBAC}/clusterrolebindings", binding(own("admins"), "Group", [ADMIN_GROUP]))
        feed = Reflector(server, Collection(ALL_CLUSTERS, watch_seconds=300), msgspec.json.decode, shard.clusters)
        self.spawn(feed.run())
        await server.until(partial(_synced, feed))

    async def enter(self, cluster: str, shard: Shard) -> Server:
        if cluster not in self.entered:
            self.entered[cluster] = Entered(shard, self._tasks.create_task(self._start_workspace(cluster)))
        return await asyncio.shield(self.entered[cluster].starting)

    async def _start_workspace(self, cluster: str) -> Server:
        entered, marker = self.entered[cluster], self._markers / cluster
        server = await self.servers.start(f"workspace-{cluster}")
        for kind in ("Workspace", "WorkspaceType", "LogicalCluster", *(["Shard"] if cluster == kcp.ROOT else ())):
            await server.create(CRDS, crd(kind))
        ca = (self.servers.folder / "ca.crt").read_bytes()
        webhook = manifests.admission_webhook(f"{entered.shard.url}/admit/{cluster}", ca)
        await server.create(f"{ADMISSION}/mutatingwebhookconfigurations", webhook)
        await server.create(f"{RBAC}/clusterrolebindings", binding(own("admins"), "Group", [ADMIN_GROUP]))
        if found := self.cluster(cluster):
            document = found[1]
            owner = document["spec"].get("createdBy", {}).get("username")
            if owner and not marker.exists() and SWEEP_FINALIZER in document["metadata"].get("finalizers", ()):
                await server.create(
                    f"{RBAC}/clusterrolebindings", binding({"name": "workspace-admin"}, "User", [owner])
                )
            await self.bind_lifecycle_groups(entered, server, document)
        marker.touch()
        for merged in [*entered.shard.merged.values()]:
            self.follow(merged, cluster, server)
        for collection in (WORKSPACES, TYPES):
            await server.until(partial(_synced, entered.shard.merged[collection].following[cluster]))
        self.changed("cluster", cluster, "")
        return server

    def follow(self, merged: Merged, cluster: str, server: Server) -> None:
        self.entered[cluster].followers.append(self.spawn(merged.reflector(cluster, server).run()))

    def leave(self, cluster: str) -> None:
        if (entered := self.entered.get(cluster)) and entered.server:
            del self.entered[cluster]
            for follower in entered.followers:
                follower.cancel()
            for merged in entered.shard.merged.values():
                merged.forget(cluster)
            self.servers.stop(entered.server)
            (self._markers / cluster).unlink(missing_ok=True)

    async def bind_lifecycle_groups(self, entered: Entered, server: Server, cluster: Doc) -> None:
        """kcp allows a lifecycle group everything, but only in the phases that have controllers."""
        groups = sorted(
            {
                lifecycle.group_prefix + name
                for lifecycle in LIFECYCLES
                for part in ("spec", "status")
                for name in cluster[part].get(lifecycle.field, ())
                if cluster["status"]["phase"] in LIFECYCLE_PHASES
            }
        )
        if groups != entered.groups:
            await server.call(
                "PUT", f"{RBAC}/clusterrolebindings/lifecycle", binding(own("lifecycle"), "Group", groups)
            )
            entered.groups = groups

    def _cluster_changed(self, old: Doc | None, new: Doc | None) -> None:
        document = new or old or {}
        self.changed("cluster", document["metadata"]["namespace"], "")
        if owner := document["spec"].get("owner"):
            self.changed("Workspace", owner.get("cluster", ""), owner.get("name", ""))

    def _tenancy_changed(self, cluster: str, document: Doc) -> None:
        self.changed(document["kind"], cluster, document["metadata"]["name"])


async def _synced(feed: Reflector[Doc]) -> bool:
    return feed.synced.is_set()
