"""The stand-in's shards and workspaces: which servers run, and what is known of their objects.

A shard is a kube-apiserver that stores LogicalClusters. A workspace gets a kube-apiserver of its own when it is first
entered, that is, when a request needs its content.
"""

import asyncio
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial

from vwgate.sandbox.standin.bootstrap import ADMISSION, RBAC, admission_webhook, binding, own, typed
from vwgate.sandbox.standin.controlplane import ControlPlane, KubeApiServer
from vwgate.sandbox.standin.informer import Informer, ListWatch
from vwgate.sandbox.standin.provisioner import Provisioner
from vwgate.sandbox.standin.rest import Doc
from vwgate.sandbox.standin.sync_policies import PolicyCopier
from vwgate.sandbox.standin.wellknown import (
    CLUSTER_ANNOTATION,
    CLUSTERS,
    CORE,
    PATH_ANNOTATION,
    ROLES,
    ROOT,
    SHARD_ANNOTATION,
    SHARD_CLUSTER,
    SHARDS,
    SWEEP_FINALIZER,
    TYPES,
    WORKSPACES,
)
from vwgate.sandbox.standin.wildcard import WildcardCache


def stored_at(cluster: str, *rest: str) -> str:
    """A shard keeps each LogicalCluster in a namespace of the cluster's name, which can have no colon."""
    return "/".join((CORE, "namespaces", cluster.replace(":", "--"), "logicalclusters", *rest))


def as_created(document: Doc, cluster: str, shard: str) -> Doc:
    """Adds what kcp adds to a new LogicalCluster."""
    metadata = document.setdefault("metadata", {})
    metadata.setdefault("annotations", {}).update({CLUSTER_ANNOTATION: cluster, SHARD_ANNOTATION: shard})
    metadata["finalizers"] = [*dict.fromkeys([*metadata.get("finalizers", ()), SWEEP_FINALIZER])]
    return document


@dataclass
class SimulatedShard:
    name: str
    url: str
    virtual_workspace_url: str
    server: KubeApiServer = field(init=False)
    clusters: Informer | None = None
    wildcards: dict[ListWatch, WildcardCache] = field(default_factory=dict)
    inactive: set[str] = field(default_factory=set)  # the clusters in phase Inactive

    def cluster(self, name: str) -> Doc | None:
        return self.clusters.items.get((name, "cluster")) if self.clusters else None


@dataclass
class RunningWorkspace:
    shard: SimulatedShard
    starting: asyncio.Task[KubeApiServer]
    informers: list[asyncio.Task[None]] = field(default_factory=list)
    lifecycle_groups: list[str] | None = None  # as last bound

    @property
    def server(self) -> KubeApiServer | None:
        return self.starting.result() if self.starting.done() else None


class Installation:
    """`enqueue` is told the kind, the cluster and the name of each object that changes."""

    def __init__(
        self,
        plane: ControlPlane,
        shards: list[SimulatedShard],
        tasks: asyncio.TaskGroup,
        enqueue: Callable[[str, str, str], None],
    ) -> None:
        self.shards = shards
        self.running: dict[str, RunningWorkspace] = {}
        self.ready = False
        self._ca = (plane.folder / "ca.crt").read_bytes()
        self._provisioner = Provisioner(plane, tasks)
        self._policies = PolicyCopier()
        self._tasks = tasks
        self._enqueue = enqueue
        for shard in shards:
            for source in (ListWatch(WORKSPACES), ListWatch(TYPES)):
                shard.wildcards[source] = WildcardCache(source, self._tenancy_changed)

    def locate(self, cluster: str) -> tuple[SimulatedShard, Doc] | None:
        """A cluster's shard and LogicalCluster."""
        for shard in self.shards:
            if document := shard.cluster(cluster):
                return shard, document
        return None

    def tenancy(self, collection: str, cluster: str, name: str) -> Doc | None:
        """A Workspace or a WorkspaceType."""
        running = self.running.get(cluster)
        return running.shard.wildcards[ListWatch(collection)].get(cluster, name) if running else None

    def resolve(self, path: str) -> str | None:
        """The cluster that a path such as root:org:team leads to."""
        cluster, *names = path.split(":")
        for name in names:
            if not (cluster := (self.tenancy(WORKSPACES, cluster, name) or {}).get("spec", {}).get("cluster")):
                return None
        return cluster

    def path_of(self, cluster: str) -> str:
        found = self.locate(cluster)
        return str(found[1]["metadata"]["annotations"].get(PATH_ANNOTATION, cluster)) if found else cluster

    async def start(self) -> None:
        root_shard = self.shards[0]
        root, _ = await asyncio.gather(
            self.enter(ROOT, root_shard), asyncio.gather(*map(self._start_shard, self.shards))
        )
        await root_shard.server.create(
            stored_at(ROOT), as_created(typed("LogicalCluster", {"name": "cluster"}), ROOT, root_shard.name)
        )
        for shard in self.shards:
            metadata = {"name": shard.name, "labels": {"name": shard.name}}
            spec = {"baseURL": shard.url, "virtualWorkspaceURL": shard.virtual_workspace_url}
            await root.create(SHARDS, typed("Shard", metadata, **spec))
        for name in ("universal", "organization"):
            metadata = {"name": name, "annotations": {CLUSTER_ANNOTATION: ROOT, PATH_ANNOTATION: ROOT}}
            await root.create(TYPES, typed("WorkspaceType", metadata))
        await self._policies.start(root, self._tasks)
        again = [(cluster, found[0]) for cluster in self._provisioner.assigned() if (found := self.locate(cluster))]
        await asyncio.gather(*(self.enter(cluster, shard) for cluster, shard in again))
        self.ready = True

    async def enter(self, cluster: str, shard: SimulatedShard) -> KubeApiServer:
        """A workspace's server, which is started if need be."""
        if cluster not in self.running:
            self.running[cluster] = RunningWorkspace(shard, self._tasks.create_task(self._start_workspace(cluster)))
        return await self.server_of(cluster)

    async def server_of(self, cluster: str) -> KubeApiServer:
        """The server of a workspace that has been entered."""
        return await asyncio.shield(self.running[cluster].starting)

    def leave(self, cluster: str) -> None:
        """Stops the server of a cluster that is gone."""
        if (running := self.running.get(cluster)) and running.server:
            del self.running[cluster]
            for informer in running.informers:
                informer.cancel()
            for cache in running.shard.wildcards.values():
                cache.remove(cluster)
            self._policies.remove(running.server)
            self._provisioner.release(cluster, running.server)

    async def wildcard(self, shard: SimulatedShard, source: ListWatch) -> WildcardCache:
        """The cache of a collection, once each of the shard's workspaces has been asked for it."""
        cache = shard.wildcards.setdefault(source, WildcardCache(source))
        for cluster, running in self.running.items():
            if running.shard is shard and running.server and cluster not in cache.informers:
                self._follow(cache, cluster, running.server)
        for informer in [*cache.informers.values()]:
            await informer.attempted.wait()
        return cache

    async def bind_lifecycle_groups(self, cluster: str, server: KubeApiServer, document: Doc) -> None:
        """kcp allows the group of a terminator or an initializer everything, but only in the phases that have them."""
        groups = set()
        if document["status"]["phase"] in ("Initializing", "Terminating", "Deleting"):
            for role in ROLES:
                names = (*document["spec"].get(f"{role}s", ()), *document["status"].get(f"{role}s", ()))
                groups |= {f"system:kcp:{role}:{name}" for name in names}
        running, wanted = self.running[cluster], sorted(groups)
        if wanted != running.lifecycle_groups:
            await server.call(
                "PUT", f"{RBAC}/clusterrolebindings/lifecycle", binding(own("lifecycle"), "Group", wanted)
            )
            running.lifecycle_groups = wanted

    async def _start_shard(self, shard: SimulatedShard) -> None:
        shard.server = await self._provisioner.for_shard(shard.name)
        own_cluster = as_created(typed("LogicalCluster", {"name": "cluster"}), SHARD_CLUSTER, shard.name)
        await shard.server.create(stored_at(SHARD_CLUSTER), own_cluster)
        shard.clusters = Informer(shard.server, ListWatch(CLUSTERS), partial(self._cluster_changed, shard))
        self._tasks.create_task(shard.clusters.run())
        await shard.clusters.synced.wait()

    async def _start_workspace(self, cluster: str) -> KubeApiServer:
        shard, is_new = self.running[cluster].shard, cluster not in self._provisioner.assigned()
        server = await self._provisioner.for_workspace(cluster)
        webhook = admission_webhook(f"{shard.url}/admit/{cluster}", self._ca)
        await server.create(f"{ADMISSION}/mutatingwebhookconfigurations", webhook)
        if cluster != ROOT:
            if document := shard.cluster(cluster):
                owner = document["spec"].get("createdBy", {}).get("username")
                if owner and is_new and SWEEP_FINALIZER in document["metadata"].get("finalizers", ()):
                    admin = binding({"name": "workspace-admin"}, "User", [owner])
                    await server.create(f"{RBAC}/clusterrolebindings", admin)
                await self.bind_lifecycle_groups(cluster, server, document)
            await self._policies.add(server)
        for cache in shard.wildcards.values():
            self._follow(cache, cluster, server)
        for collection in (WORKSPACES, TYPES):
            await shard.wildcards[ListWatch(collection)].informers[cluster].synced.wait()
        if cluster != ROOT:
            self._enqueue("LogicalCluster", cluster, "cluster")  # it may have changed or gone meanwhile
        return server

    def _follow(self, cache: WildcardCache, cluster: str, server: KubeApiServer) -> None:
        self.running[cluster].informers.append(self._tasks.create_task(cache.add(cluster, server).run()))

    def _cluster_changed(self, shard: SimulatedShard, event_type: str, document: Doc) -> None:
        if document["metadata"]["annotations"][CLUSTER_ANNOTATION] == SHARD_CLUSTER:
            return
        name = document["metadata"]["namespace"]
        if event_type == "DELETED" or document["status"]["phase"] != "Inactive":
            shard.inactive.discard(name)
        else:
            shard.inactive.add(name)
            for cache in shard.wildcards.values():
                cache.end_watches()
        self._enqueue("LogicalCluster", name, "cluster")
        if owner := document["spec"].get("owner"):
            self._enqueue("Workspace", owner.get("cluster", ""), owner.get("name", ""))
        if event_type == "DELETED":  # spec.owner may have been edited, and kcp ends the Workspace all the same
            for other in self.shards:
                for workspace in other.wildcards[ListWatch(WORKSPACES)].listed()["items"]:
                    if workspace.get("spec", {}).get("cluster") == name:
                        self._tenancy_changed(workspace["metadata"]["annotations"][CLUSTER_ANNOTATION], workspace)

    def _tenancy_changed(self, cluster: str, document: Doc) -> None:
        self._enqueue(document["kind"], cluster, document["metadata"]["name"])
