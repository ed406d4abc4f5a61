"""kcp's storage and its rules of deletion, in memory. It takes no decision from the product."""

import asyncio
import itertools
import re
import time
from contextlib import contextmanager
from urllib.parse import parse_qsl

import msgspec

from proxy.client.backend import BackendError

KCP_FINALIZER = "core.kcp.io/logicalcluster"
OWN = ("vwgate/hold", "vwgate/deletion")
CLUSTERS, WORKSPACES, TYPES = "logicalclusters", "workspaces", "workspacetypes"
CONFIG_MAPS, NAMESPACES = "configmaps", "namespaces"
SHARDS = ("beta", "root")
CHOICE = "internal.tenancy.kcp.io/cluster"  # on a Workspace: the cluster that kcp is to make for it
NAMESAKE = "namesake"  # in the key of a second LogicalCluster of one name, which is on the other shard
TENANT = "tenant"
_NAME = re.compile(r"[a-z0-9]([-.a-z0-9]*[a-z0-9])?")

encode, decode = msgspec.json.encode, msgspec.json.decode


def merge(target, patch):
    if not isinstance(patch, dict):
        return patch
    merged = dict(target) if isinstance(target, dict) else {}
    for key, value in patch.items():
        if value is None:
            merged.pop(key, None)
        else:
            merged[key] = merge(merged.get(key), value)
    return merged


def plain_404():
    return BackendError(404, "HTTP 404: 404 page not found")


def is_deleted(found):
    return "deletionTimestamp" in found["metadata"]


def finalizers_of(found):
    return found["metadata"].get("finalizers") or []


def other_shard(shard):
    return SHARDS[shard == SHARDS[0]]


def named_cluster(workspace):
    """The cluster that kcp deletes with this Workspace. It never asks whose that is."""
    if workspace.get("status", {}).get("phase") == "Scheduling":
        return workspace["metadata"]["annotations"].get(CHOICE, "")
    return workspace["spec"].get("cluster", "")


def is_finishing(workspace):
    """kcp waits only while a deleted Workspace has kcp's own finalizer and another."""
    finalizers = finalizers_of(workspace)
    return is_deleted(workspace) and not (KCP_FINALIZER in finalizers and len(finalizers) > 1)


def _selected(objects, query):
    label, _, value = query["labelSelector"].partition("=")
    return [found for found in objects if found["metadata"].get("labels", {}).get(label) == value]


class FakeKcp:
    """Objects are keyed by resource, cluster and name. A stored object is never changed in place."""

    def __init__(self, chance, *, policies=False):
        self.chance, self.policies = chance, policies
        self.objects, self.shard_of = {}, {}
        self.revision = dict.fromkeys(SHARDS, 1)
        self.registered = set(SHARDS)
        self.streams = []  # called with the shard, the resource, the object and whether it is gone
        self.observe = lambda key, old, new: None  # before each change; `new` is None if the object goes
        self.actor = None  # of that change: a replica, TENANT, the Workspace that kcp is finishing, or an operator
        self.made_for = {}  # the cluster that is truly a Workspace's, by its UID, whatever its fields say
        self.skew = 0.0  # of kcp's clock
        self.writes = 0  # by gateways
        self._uids = itertools.count()
        self.add_cluster("root", "root")
        self.add_cluster("system:shard", "root")

    def now(self):
        return time.time() + self.skew

    def _stamp(self):
        return time.strftime("%Y-%m-%dT%H:%M:%SZ", time.gmtime(self.now()))

    @contextmanager
    def acting(self, actor):
        before, self.actor = self.actor, actor
        try:
            yield
        finally:
            self.actor = before

    def cluster(self, name):
        return self.objects.get((CLUSTERS, name, "cluster"))

    def inside(self, resource, cluster):
        return [(key, found) for key, found in self.objects.items() if key[:2] == (resource, cluster)]

    def workspaces_of(self, cluster):
        return [key for key, found in self.objects.items() if self.made_for.get(found["metadata"]["uid"]) == cluster]

    def add_cluster(self, name, shard, terminators=(), owner=None):
        """`owner` is its Workspace. Each shard checks only its own names."""
        key = (CLUSTERS, name, "cluster" if self.shard_of.setdefault(name, shard) == shard else NAMESAKE)
        spec, status = {"terminators": [*terminators]}, {"phase": "Ready", "terminators": [*terminators]}
        if owner:
            meta = owner["metadata"]
            spec["owner"] = {"cluster": meta["annotations"]["kcp.io/cluster"], "name": meta["name"], "uid": meta["uid"]}
        self.create(key, {"metadata": {"annotations": {"core.kcp.io/shard": shard}}, "spec": spec, "status": status})

    def schedule(self, key, cluster, shard, terminators=()):
        """Gives a Workspace its cluster, in kcp's order of writes."""
        choice = {"annotations": {CHOICE: cluster, "core.kcp.io/shard": shard}}
        finalizers = [*dict.fromkeys([*finalizers_of(self.objects[key]), KCP_FINALIZER])]
        workspace = self._store(key, merge(self.objects[key], {"metadata": choice | {"finalizers": finalizers}}))
        self.add_cluster(cluster, shard, terminators, workspace)
        self.patch(key, {"spec": {"cluster": cluster}, "status": {"phase": "Ready", "terminators": [*terminators]}})

    def create(self, key, document):
        if key in self.objects:
            raise BackendError(409, "already exists")
        identity = {"name": "cluster" if key[0] == CLUSTERS else key[2], "uid": f"uid-{next(self._uids)}"}
        metadata = identity | {
            "generation": 1,
            "creationTimestamp": self._stamp(),
            "annotations": {"kcp.io/cluster": key[1]},
        }
        return self._store(key, merge(document, {"metadata": metadata}))

    def patch(self, key, patch):
        old = self._get(key, patch.get("metadata", {}).get("resourceVersion"))
        new = merge(old, patch)
        finalizers = set(new["metadata"].get("finalizers", ()))
        if "deletionTimestamp" in old["metadata"] and finalizers - set(old["metadata"].get("finalizers", ())):
            raise BackendError(422, "no new finalizers can be added if the object is being deleted")
        if key[0] == WORKSPACES and old["spec"].get("cluster") not in (None, "", new["spec"].get("cluster")):
            raise BackendError(422, "cluster is immutable")
        if new == old:
            return old
        if new.get("spec") != old.get("spec"):
            new = merge(new, {"metadata": {"generation": old["metadata"]["generation"] + 1}})
        return self._store(
            key, new, gone=key[0] == WORKSPACES and "deletionTimestamp" in new["metadata"] and not finalizers
        )

    def delete(self, key, version=None):
        found = self._get(key, version)
        metadata = found["metadata"]
        if "deletionTimestamp" in metadata:
            return found
        if key[0] == WORKSPACES and self.policies:
            needed = {OWN[1], KCP_FINALIZER} if found["spec"].get("cluster") else {OWN[1]}
            if not needed <= set(finalizers_of(found)):
                raise BackendError(403, "the admission policy refuses to delete an unprotected Workspace")
        if key[0] != CLUSTERS and not finalizers_of(found):
            return self._store(key, found, gone=True)
        deleted = {"deletionTimestamp": self._stamp(), "generation": metadata["generation"] + 1}
        return self._store(key, merge(found, {"metadata": deleted}))

    def snapshot(self):
        return dict(self.objects), dict(self.revision)

    def restore(self, snapshot, shards, *, bump_revision):
        """No watch hears of it."""
        objects, revision = snapshot
        kept = {key: found for key, found in self.objects.items() if self.shard(key) not in shards}
        self.objects = kept | {key: found for key, found in objects.items() if self.shard(key) in shards}
        for shard in shards:
            self.revision[shard] = self.revision[shard] + 1000 if bump_revision else revision[shard]
        self._wake_controllers()

    def shard(self, key):
        return other_shard(self.shard_of[key[1]]) if key[2] == NAMESAKE else self.shard_of[key[1]]

    def _get(self, key, version=None):
        if key not in self.objects:
            raise BackendError(404, f'{key[0]} "{key[2]}" not found', {"name": key[2]})
        if version and version != self.objects[key]["metadata"]["resourceVersion"]:
            raise BackendError(409, "the object has been modified")
        return self.objects[key]

    def _store(self, key, document, *, gone=False):
        old = self.objects.get(key)
        newly_named = (
            key[0] == WORKSPACES and document["spec"].get("cluster") and not (old and old["spec"].get("cluster"))
        )
        if newly_named and self.actor != TENANT:
            self.made_for[document["metadata"]["uid"]] = document["spec"]["cluster"]
        self.observe(key, old, None if gone else document)
        shard = self.shard(key)
        self.revision[shard] += 1
        document = document | {"metadata": document["metadata"] | {"resourceVersion": str(self.revision[shard])}}
        if gone:
            del self.objects[key]
        else:
            self.objects[key] = document
        raw = encode(document)
        for stream in self.streams:
            stream(shard, key[0], raw, self.revision[shard], gone)
        if key[0] != TYPES and (gone or "deletionTimestamp" in document["metadata"]):
            self._wake_controllers()
        return document

    def _wake_controllers(self):
        asyncio.get_running_loop().call_later(self.chance.uniform(0, 0.05), self._run_controllers)

    def _run_controllers(self):
        for key in [*self.objects]:
            found = self.objects.get(key)
            if found and is_deleted(found):
                (self._finish_workspace if key[0] == WORKSPACES else self._sweep)(key, found)

    def _finish_workspace(self, key, workspace):
        if not is_finishing(workspace):
            return
        if self.cluster(cluster := named_cluster(workspace)):
            with self.acting(workspace):
                self.delete((CLUSTERS, cluster, "cluster"))
        elif KCP_FINALIZER in finalizers_of(workspace):
            self.patch(key, {"metadata": {"finalizers": []}})

    def _sweep(self, key, cluster):
        """It waits for no terminator."""
        if key[2] == NAMESAKE:
            self._store(key, cluster, gone=True)
            return
        for inner, _ in (*self.inside(TYPES, key[1]), *self.inside(WORKSPACES, key[1])):
            try:
                self.delete(inner)
            except BackendError:
                asyncio.get_running_loop().call_later(5, self._run_controllers)
        if not cluster["status"].get("terminators") and not self.inside(WORKSPACES, key[1]):
            self._store(key, cluster, gone=True)

    def serve(self, shard, method, target, document):
        """One request to one shard, as system:masters."""
        path, _, query = target.partition("?")
        _, _, cluster, *rest = path.split("/")
        if rest[0] == "api":
            return self._serve_core(shard, cluster, method, rest[2:], query, decode(encode(document)))
        if method == "POST":
            return self._post(shard, cluster, decode(encode(document)), dry_run="dryRun" in query)
        resource, name, *_ = (*rest[3:], "")
        if not name:
            return self._list(shard, cluster, resource, dict(parse_qsl(query)))
        key = (resource, cluster, name)
        if resource == CLUSTERS and self._has_namesake(shard, cluster):
            key = (CLUSTERS, cluster, NAMESAKE)
        elif not self._has(shard, cluster):
            raise BackendError(404, "not found", {"name": name}) if resource == CLUSTERS else plain_404()
        if method == "GET":
            return self._get(key)
        self.writes += 1
        if method == "DELETE":
            return self.delete(key, document["preconditions"]["resourceVersion"])
        return self.patch(key, decode(encode(document)))

    def _serve_core(self, shard, cluster, method, segments, query, document):
        """Namespaces are created. The ConfigMaps in one are created, read, listed and patched."""
        if not self._has(shard, cluster):
            raise plain_404()
        _, namespace, _, name = (*segments, "", "", "")[:4]
        if method == "GET" and not name:
            items = _selected((found for _, found in self.inside(CONFIG_MAPS, cluster)), dict(parse_qsl(query)))
            return {"metadata": {}, "items": items}
        if method == "GET":
            return self._get((CONFIG_MAPS, cluster, name))
        self.writes += 1
        if method == "PATCH":
            return self.patch((CONFIG_MAPS, cluster, name), document)
        if namespace:
            self._get((NAMESPACES, cluster, namespace))
        if not _NAME.fullmatch(name := document["metadata"]["name"]):
            raise BackendError(422, f"metadata.name: invalid value {name!r}")
        return self.create((CONFIG_MAPS if namespace else NAMESPACES, cluster, name), document)

    def _has(self, shard, cluster):
        return self.shard_of.get(cluster) == shard and self.cluster(cluster)

    def _has_namesake(self, shard, cluster):
        return (CLUSTERS, cluster, NAMESAKE) in self.objects and self.shard_of[cluster] != shard

    def _post(self, shard, cluster, document, *, dry_run):
        if not self._has(shard, cluster):
            raise plain_404()
        if dry_run:
            return document
        self.writes += 1
        return self.create(
            (WORKSPACES, cluster, document["metadata"]["name"]), document | {"status": {"phase": "Ready"}}
        )

    def _list(self, shard, cluster, resource, query):
        if resource == "shards":
            items = [{"metadata": {"name": name}} for name in sorted(self.registered)]
        elif resource == "validatingadmissionpolicybindings":
            items = [{"metadata": {"name": "vwgate-workspaces"}}] if self.policies else []
        elif cluster == "*":
            items = _selected(self.on_shard(shard, resource), query)
        elif self._has(shard, cluster):
            items = [found for _, found in self.inside(resource, cluster)]
        elif self._has_namesake(shard, cluster):
            items = []
        else:
            raise plain_404()
        return {"metadata": {"resourceVersion": str(self.revision[shard])}, "items": items}

    def on_shard(self, shard, resource):
        return [found for key, found in self.objects.items() if key[0] == resource and self.shard(key) == shard]
