"""Plays kcp's controllers: scheduling, phases, labels, finalizers, published URLs and the sweep."""

import asyncio
import hashlib
import json
from contextlib import suppress
from typing import Any

import structlog

from authz.patches import MERGE
from proxy.api import kcp
from proxy.client.inventory import Item, take_inventory
from routing.apierrors import StatusError
from routing.lifecycle import LIFECYCLES, Audience
from vwgate.sandbox.standin.manifests import OWN_LABEL, RBAC, Doc, binding, own, typed
from vwgate.sandbox.standin.servers import Server
from vwgate.sandbox.standin.world import SWEEP_FINALIZER, TYPES, WORKSPACES, World, as_created, stored_clusters

OWNER_ANNOTATION = "experimental.tenancy.kcp.io/owner"
WORKSPACE_FINALIZER = "core.kcp.io/logicalcluster"
_TERMINATOR_FINALIZER = "kcp.io/has-terminators"
_PHASE_LABEL = "tenancy.kcp.io/phase"
_SWEEP_SECONDS = 5.0  # about what kcp's namespace controller waits
_CLUSTER_RBAC = ("clusterroles", "clusterrolebindings")

log = structlog.get_logger()


def next_status(cluster: Doc) -> Doc:
    status = cluster["status"]
    if cluster["metadata"].get("deletionTimestamp"):
        return {"phase": "Terminating" if status.get("terminators") else "Deleting"}
    if status["phase"] == "Scheduling":
        lists = {lifecycle.field: cluster["spec"].get(lifecycle.field) for lifecycle in LIFECYCLES}
        return lists | {"phase": "Initializing" if lists["initializers"] else "Ready"}
    return {"phase": "Ready"} if status["phase"] == "Initializing" and not status.get("initializers") else {}


def next_metadata(cluster: Doc) -> Doc:
    metadata, status = cluster["metadata"], cluster["status"]
    mirrored = tuple(lifecycle.label_prefix for lifecycle in LIFECYCLES)
    labels = {key: None if key.startswith(mirrored) else value for key, value in metadata.get("labels", {}).items()}
    labels |= dict(Audience(side, name).label for side in LIFECYCLES for name in status.get(side.field, ()))
    finalizers = metadata.get("finalizers", [])
    if not status.get("terminators"):
        finalizers = [name for name in finalizers if name != _TERMINATOR_FINALIZER]
    elif _TERMINATOR_FINALIZER not in finalizers and not metadata.get("deletionTimestamp"):
        finalizers = [*finalizers, _TERMINATOR_FINALIZER]
    return {"labels": labels | {_PHASE_LABEL: status["phase"]}, "finalizers": finalizers or None}


async def _update(server: Server, path: str, document: Doc, part: str, fields: Doc) -> bool:
    """Writes the fields if they differ, on the condition that the object is as it was seen."""
    if all(document.get(part, {}).get(key) == value for key, value in fields.items()):
        return False
    patch: Doc = {"metadata": {"resourceVersion": document["metadata"]["resourceVersion"]}}
    patch[part] = patch.get(part, {}) | fields
    await server.call("PATCH", path + "/status" * (part == "status"), patch, content_type=MERGE)
    return True


def _without(document: Doc, finalizer: str) -> Doc:
    return {"finalizers": [name for name in document["metadata"].get("finalizers", ()) if name != finalizer] or None}


class Lifecycle:
    def __init__(self, world: World) -> None:
        self._world = world
        self._queue: asyncio.Queue[tuple[str, str, str]] = asyncio.Queue()
        self._queued: set[tuple[str, str, str]] = set()  # which bounds the queue by the number of objects
        self._swept: dict[str, bool] = {}  # False while its sweep runs
        world.changed = self._enqueue

    def _enqueue(self, *key: Any) -> None:
        if key not in self._queued:
            self._queued.add(key)
            self._queue.put_nowait(key)

    async def work(self) -> None:
        steps = {"cluster": self._cluster, "Workspace": self._workspace, "WorkspaceType": self._type}
        while True:
            kind, cluster, name = key = await self._queue.get()
            self._queued.remove(key)
            try:
                await steps[kind](cluster, name)
            except StatusError as error:
                if error.code != 409:
                    log.warning("reconcile failed", kind=kind, cluster=cluster, name=name, error=error.message)
                asyncio.get_running_loop().call_later(0.3, self._enqueue, *key)

    async def _type(self, cluster: str, name: str) -> None:
        if document := self._world.tenancy(TYPES, cluster, name):
            urls = [
                {"url": shard.published_url + Audience(side, f"{cluster}:{name}").prefix, "type": side.phase.lower()}
                for shard in self._world.shards
                for side in LIFECYCLES
            ]
            since = document["metadata"]["creationTimestamp"]
            status = {
                "virtualWorkspaces": urls,
                "conditions": [{"type": "Ready", "status": "True", "lastTransitionTime": since}],
            }
            await _update(await self._server(cluster), f"{TYPES.path}/{name}", document, "status", status)

    async def _server(self, cluster: str) -> Server:
        return await self._world.enter(cluster, self._world.entered[cluster].shard)

    async def _workspace(self, parent: str, name: str) -> None:
        if not (workspace := self._world.tenancy(WORKSPACES, parent, name)):
            return
        server, path, metadata = await self._server(parent), f"{WORKSPACES.path}/{name}", workspace["metadata"]
        cluster = hashlib.sha224(metadata["uid"].encode()).hexdigest()[:16]
        shard, deleted = self._world.place(workspace), metadata.get("deletionTimestamp")
        stored = shard.clusters.items.get(cluster)
        if deleted and metadata.get("finalizers") == [WORKSPACE_FINALIZER]:
            if stored is None or not stored["metadata"].get("deletionTimestamp"):
                try:
                    await shard.server.call("DELETE", stored_clusters(cluster, "cluster"))
                except StatusError as error:
                    if error.code != 404:
                        raise
                    await _update(server, path, workspace, "metadata", _without(workspace, WORKSPACE_FINALIZER))
                return
        elif stored is None and not deleted and not workspace["spec"].get("cluster"):
            await _update(server, path, workspace, "status", {"phase": "Scheduling"})
            await shard.server.create(
                stored_clusters(cluster), as_created(self._new_cluster(parent, workspace), cluster, shard.name)
            )
        if stored is None or _PHASE_LABEL not in stored["metadata"].get("labels", {}):
            return
        if (owner := stored["spec"].get("createdBy", {}).get("username")) and not workspace["spec"].get("cluster"):
            await shard.server.create(
                f"{RBAC}/namespaces/{cluster}/rolebindings", binding(own("owner"), "User", [owner], "tenant")
            )
        if not await _update(
            server, path, workspace, "spec", {"cluster": cluster, "URL": f"{shard.url}/clusters/{cluster}"}
        ):
            status = {key: stored["status"].get(key) or None for key in ("phase", "initializers", "terminators")}
            await _update(server, path, workspace, "status", status)

    def _new_cluster(self, parent: str, workspace: Doc) -> Doc:
        metadata, found = workspace["metadata"], self._world.cluster(parent)
        parent_path = found[1]["metadata"]["annotations"].get(kcp.PATH_ANNOTATION, parent) if found else parent
        types = self._lineage(workspace["spec"]["type"], parent, {})
        spec: Doc = {"owner": {"cluster": parent, "name": metadata["name"], "uid": metadata["uid"]}}
        for side in LIFECYCLES:
            if entries := [entry for entry, type_spec in types.items() if type_spec.get(side.role)]:
                spec[side.field] = entries
        if owner := metadata["annotations"].get(OWNER_ANNOTATION):
            spec["createdBy"] = json.loads(owner)
        annotations = {kcp.PATH_ANNOTATION: f"{parent_path}:{metadata['name']}"}
        return typed("LogicalCluster", {"name": "cluster", "annotations": annotations}, **spec)

    def _lineage(self, reference: Doc, here: str, visiting: dict[str, None]) -> dict[str, Doc]:
        """A type and those that it extends: depth first, without repeats, itself last."""
        places = [self._world.resolve(reference["path"])] if reference.get("path") else [here, kcp.ROOT]
        for cluster in filter(None, places):
            if found := self._world.tenancy(TYPES, cluster, reference["name"]):
                entry, spec = f"{cluster}:{reference['name']}", found.get("spec", {})
                lineage: dict[str, Doc] = {}
                for extended in () if entry in visiting else spec.get("extend", {}).get("with", ()):
                    lineage |= self._lineage(extended, cluster, visiting | {entry: None})
                return lineage | {entry: spec}
        raise StatusError(404, f"there is no WorkspaceType {reference}")

    async def _cluster(self, name: str, _: str) -> None:
        world = self._world
        if not (found := world.cluster(name)):
            self._swept.pop(name, None)
            world.leave(name)
            return
        (shard, cluster), path = found, stored_clusters(name, "cluster")
        if await _update(shard.server, path, cluster, "status", next_status(cluster)):
            return
        if await _update(shard.server, path, cluster, "metadata", next_metadata(cluster)):
            return
        if (entered := world.entered.get(name)) and entered.server:
            await world.bind_lifecycle_groups(entered, entered.server, cluster)
        if cluster["metadata"].get("deletionTimestamp") and SWEEP_FINALIZER in cluster["metadata"].get(
            "finalizers", ()
        ):
            if name not in self._swept:
                self._swept[name] = False
                world.spawn(self._sweep(name))
            elif self._swept[name]:
                await _update(shard.server, path, cluster, "metadata", _without(cluster, SWEEP_FINALIZER))

    async def _sweep(self, name: str) -> None:
        """As in kcp, it does not wait for terminators. Only objects with a finalizer outlast it."""
        await asyncio.sleep(_SWEEP_SECONDS)
        while name in self._world.entered:
            with suppress(StatusError):
                if await _empty(await self._server(name)):
                    break
            await asyncio.sleep(0.5)
        self._swept[name] = True
        self._enqueue("cluster", name, "")


async def _empty(server: Server) -> bool:
    inventory = await take_inventory(server, "")
    planned = [item for item in inventory.items if not _built_in(item)]
    content = [item for item in planned if item.resource.plural not in _CLUSTER_RBAC]
    for item in content or planned:
        if not item.meta.deletion_timestamp:
            with suppress(StatusError):  # the next pass sees what is left
                await server.call("DELETE", item.resource.path(item.meta.namespace, item.meta.name))
    return not planned and not inventory.unread


def _built_in(item: Item) -> bool:
    return (
        OWN_LABEL in item.meta.labels
        or item.meta.namespace == "kube-system"
        or item.resource.plural in ("apiservices", "namespaces", "services", "endpoints", "ipaddresses", "servicecidrs")
    )
