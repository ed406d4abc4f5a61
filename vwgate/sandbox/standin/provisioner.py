"""Starts the kube-apiserver of a shard or a workspace, and installs kcp's APIs in it."""

import asyncio
import secrets

from vwgate.sandbox.files import ADMIN_GROUP
from vwgate.sandbox.standin.bootstrap import CRDS, RBAC, binding, crd, own, tenant_role
from vwgate.sandbox.standin.controlplane import ControlPlane, KubeApiServer
from vwgate.sandbox.standin.wellknown import CLUSTERS, ROOT, SHARDS, TYPES, WORKSPACES

_GO_GC = 400  # a workspace's heap is small, so collecting it less often saves a fifth of the CPU of a start


class Provisioner:
    def __init__(self, plane: ControlPlane, tasks: asyncio.TaskGroup) -> None:
        self._plane = plane
        self._tasks = tasks
        self._spare: asyncio.Task[KubeApiServer] | None = None
        # A file for each cluster that has a server, with that server's name. It outlasts a restart of the stand-in.
        self._assignments = plane.folder / "data" / "assignments"
        self._assignments.mkdir(exist_ok=True)

    def assigned(self) -> list[str]:
        return [file.name for file in self._assignments.iterdir()]

    async def for_shard(self, name: str) -> KubeApiServer:
        # Without this plugin a namespace need not exist, which saves a write for each cluster.
        server = await self._plane.start(f"shard-{name}", "--disable-admission-plugins=NamespaceLifecycle")
        await server.create(CRDS, crd("LogicalCluster", "Namespaced"))
        await server.create(f"{RBAC}/clusterroles", tenant_role())
        await server.create(f"{RBAC}/clusterrolebindings", binding(own("admins"), "Group", [ADMIN_GROUP]))
        await server.until_served(f"{CLUSTERS}?limit=1")
        return server

    async def for_workspace(self, cluster: str) -> KubeApiServer:
        assignment = self._assignments / cluster
        if assignment.exists():
            return await self._start(assignment.read_text())
        if cluster == ROOT:
            server = await self._start("workspace-root")
            await server.create(CRDS, crd("Shard"))
            await server.until_served(SHARDS)
        else:
            # Whoever enters one workspace tends to enter another, so the next server starts ahead of time.
            spare, self._spare = self._spare, None
            server = await (spare or self._start_new())
            self._spare = self._spare or self._tasks.create_task(self._start_new())
        assignment.write_text(server.child.name)
        return server

    def release(self, cluster: str, server: KubeApiServer) -> None:
        self._plane.stop(server)
        (self._assignments / cluster).unlink(missing_ok=True)

    async def _start_new(self) -> KubeApiServer:
        return await self._start(f"workspace-{secrets.token_hex(4)}")

    async def _start(self, name: str) -> KubeApiServer:
        # A watch cache serves a watch from "now", or with sendInitialEvents, only if etcd reports its progress on
        # request. conda-forge's etcd is too old for that.
        server = await self._plane.start(name, "--watch-cache=false", go_gc=_GO_GC)
        for kind in ("Workspace", "WorkspaceType", "LogicalCluster"):  # the last for discovery only
            await server.create(CRDS, crd(kind))
        await server.create(f"{RBAC}/clusterrolebindings", binding(own("admins"), "Group", [ADMIN_GROUP]))
        for collection in (WORKSPACES, TYPES):
            await server.until_served(collection)
        return server
