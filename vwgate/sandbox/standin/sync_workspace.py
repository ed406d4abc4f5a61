"""kcp's Workspace controller: it schedules a Workspace, reports its phase, and deletes its LogicalCluster."""

import hashlib
import json

from vwgate.sandbox.standin.bootstrap import RBAC, binding, own, typed
from vwgate.sandbox.standin.installation import Installation, SimulatedShard, as_created, stored_at
from vwgate.sandbox.standin.rest import ApiError, Doc
from vwgate.sandbox.standin.wellknown import (
    OWNER_ANNOTATION,
    PATH_ANNOTATION,
    PHASE_LABEL,
    ROLES,
    ROOT,
    SCHEDULED_ANNOTATION,
    SHARD_ANNOTATION,
    TYPE_ANNOTATION,
    TYPES,
    WORKSPACE_FINALIZER,
    WORKSPACES,
)


async def sync_workspace(kcp: Installation, parent: str, name: str) -> None:
    """Writes the Workspace at most once. That write's event brings it back for the next step."""
    if not (workspace := kcp.tenancy(WORKSPACES, parent, name)):
        return
    server, path = await kcp.server_of(parent), f"{WORKSPACES}/{name}"
    metadata, spec = workspace["metadata"], workspace["spec"]
    finalizers = metadata.get("finalizers", [])
    cluster = spec.get("cluster") or metadata["annotations"].get(SCHEDULED_ANNOTATION, "")
    shard, document = kcp.locate(cluster) or (_choose_shard(kcp.shards, workspace), None)

    if metadata.get("deletionTimestamp"):
        if len(kcp.shards) > 1 and document and document["status"]["phase"] == "Unavailable":
            return  # with several shards kcp's controller is not in system:masters, and a frozen cluster refuses it
        waits = WORKSPACE_FINALIZER in finalizers and len(finalizers) > 1
        if not waits and not await _delete_cluster(shard, cluster, document):
            rest = [finalizer for finalizer in finalizers if finalizer != WORKSPACE_FINALIZER]
            await server.update(path, workspace, "metadata", {"finalizers": rest or None})
            return
    elif "mount" in spec:
        return
    elif not (spec.get("cluster") and spec.get("URL")):
        # The choice is stored before the cluster is made. This is the only place where the finalizer is added.
        cluster = cluster or hashlib.sha224(metadata["uid"].encode()).hexdigest()[:16]
        choice = {
            "annotations": {SCHEDULED_ANNOTATION: cluster, SHARD_ANNOTATION: shard.name},
            "labels": {PHASE_LABEL: "Scheduling"},
            "finalizers": [*dict.fromkeys([*finalizers, WORKSPACE_FINALIZER])],
        }
        if await server.update(path, workspace, "metadata", choice):
            return
        if document is None:
            await _create_cluster(kcp, shard, cluster, parent, workspace)
        elif PHASE_LABEL in document["metadata"].get("labels", {}):
            location = {"cluster": cluster, "URL": f"{shard.url}/clusters/{kcp.path_of(cluster)}"}
            await server.update(path, workspace, "spec", location)
        return

    status = _next_status(workspace, document)
    if not await server.update(path, workspace, "status", status):
        await server.update(path, workspace, "metadata", {"labels": {PHASE_LABEL: status["phase"]}})


def _next_status(workspace: Doc, cluster: Doc | None) -> Doc:
    """A Workspace does not follow its LogicalCluster into Unavailable or Inactive, nor into a deletion of its own."""
    phase = workspace["status"]["phase"]
    if cluster is None or not workspace["spec"].get("cluster") or cluster["status"]["phase"] == "Scheduling":
        return {"phase": phase}
    initializers, terminators = (cluster["status"].get(key) or None for key in ("initializers", "terminators"))
    if phase in ("Scheduling", "Initializing"):
        phase = "Initializing" if initializers else "Ready"
        return {"phase": phase, "initializers": initializers, "terminators": terminators}
    if workspace["metadata"].get("deletionTimestamp"):
        return {"phase": "Terminating" if terminators else "Deleting", "terminators": terminators}
    return {"phase": phase}


def _choose_shard(shards: list[SimulatedShard], workspace: Doc) -> SimulatedShard:
    """The one chosen earlier, or the one whose name label is selected, or else one by a hash of the name."""
    selected = workspace["spec"].get("location", {}).get("selector", {}).get("matchLabels", {}).get("name")
    wanted = workspace["metadata"]["annotations"].get(SHARD_ANNOTATION, selected)
    by_hash = shards[hashlib.sha256(workspace["metadata"]["name"].encode()).digest()[0] % len(shards)]
    return next((shard for shard in shards if shard.name == wanted), by_hash)


async def _delete_cluster(shard: SimulatedShard, cluster: str, cached: Doc | None) -> bool:
    """Returns whether the LogicalCluster still exists. If the cache has none, the shard itself is asked."""
    if cached and cached["metadata"].get("deletionTimestamp"):
        return True
    return bool(cluster) and await shard.server.delete(stored_at(cluster, "cluster"))


async def _create_cluster(kcp: Installation, shard: SimulatedShard, cluster: str, parent: str, workspace: Doc) -> None:
    metadata, reference = workspace["metadata"], workspace["spec"]["type"]
    owner = {"apiVersion": workspace["apiVersion"], "resource": "workspaces", "cluster": parent}
    spec: Doc = {"owner": owner | {"name": metadata["name"], "uid": metadata["uid"]}}
    types = _with_extended(kcp, reference, parent, frozenset())
    for role in ROLES:
        if entries := [entry for entry, type_spec in types.items() if type_spec.get(role)]:
            spec[f"{role}s"] = entries
    if creator := metadata["annotations"].get(OWNER_ANNOTATION):
        spec["createdBy"] = json.loads(creator)
        access = binding(own("owner"), "User", [spec["createdBy"]["username"]], "tenant")
        await shard.server.create(f"{RBAC}/namespaces/{cluster}/rolebindings", access)
    annotations = {
        PATH_ANNOTATION: f"{kcp.path_of(parent)}:{metadata['name']}",
        TYPE_ANNOTATION: f"{reference.get('path', ROOT)}:{reference['name']}",
    }
    document = typed("LogicalCluster", {"name": "cluster", "annotations": annotations}, **spec)
    await shard.server.create(stored_at(cluster), as_created(document, cluster, shard.name))


def _with_extended(kcp: Installation, reference: Doc, here: str, visiting: frozenset[str]) -> dict[str, Doc]:
    """The specs of a type and of those that it extends: depth first, without repeats, its own last."""
    places = [kcp.resolve(reference["path"])] if reference.get("path") else [here, ROOT]
    for cluster in filter(None, places):
        if found := kcp.tenancy(TYPES, cluster, reference["name"]):
            entry, spec = f"{cluster}:{reference['name']}", found.get("spec", {})
            types: dict[str, Doc] = {}
            for extended in () if entry in visiting else spec.get("extend", {}).get("with", ()):
                types |= _with_extended(kcp, extended, cluster, visiting | {entry})
            return types | {entry: spec}
    raise ApiError(422, f"there is no WorkspaceType {reference}")
