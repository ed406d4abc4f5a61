"""kcp's storage and its rules of deletion, in memory. It takes no decision from the product."""

import asyncio
import itertools
import time
from urllib.parse import parse_qsl

import msgspec

from proxy.client.backend import BackendError

KCP_FINALIZER = "core.kcp.io/logicalcluster"
OWN = ("vwgate/hold", "vwgate/deletion")
CLUSTERS, WORKSPACES, TYPES = "logicalclusters", "workspaces", "workspacetypes"
SHARDS = ("beta", "root")

encode, decode = msgspec.json.encode, msgspec.json.decode


def stamp():
    return time.strftime("%Y-%m-%dT%H:%M:%SZ", time.gmtime(time.time()))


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


class FakeKcp:
    """Objects are keyed by resource, cluster and name. A stored object is never changed in place."""

    def __init__(self, chance, *, policies=False):
        self.chance, self.policies = chance, policies
        self.objects, self.shard_of = {}, {}
        self.revision = dict.fromkeys(SHARDS, 1)
        self.registered = set(SHARDS)
        self.streams = []  # called with the shard, the resource, the object and whether it is gone
        self.on_sweep = lambda cluster: None
        self.writes = 0  # by gateways
        self._uids = itertools.count()
        self.add_cluster("root", "root")

    def cluster(self, name):
        return self.objects.get((CLUSTERS, name, "cluster"))

    def inside(self, resource, cluster):
        return [(key, found) for key, found in self.objects.items() if key[:2] == (resource, cluster)]

    def workspaces_of(self, cluster):
        return [
            key for key, found in self.objects.items() if key[0] == WORKSPACES and found["spec"]["cluster"] == cluster
        ]

    def add_cluster(self, name, shard, terminators=()):
        self.shard_of[name] = shard
        body = {"spec": {"terminators": [*terminators]}, "status": {"phase": "Ready", "terminators": [*terminators]}}
        self.create((CLUSTERS, name, "cluster"), {"metadata": {"annotations": {"core.kcp.io/shard": shard}}} | body)

    def create(self, key, document):
        if key in self.objects:
            raise BackendError(409, "already exists")
        identity = {"name": key[2], "uid": f"uid-{next(self._uids)}", "annotations": {"kcp.io/cluster": key[1]}}
        return self._store(key, merge(document, {"metadata": identity}))

    def patch(self, key, patch):
        old = self._get(key, patch.get("metadata", {}).get("resourceVersion"))
        new = merge(old, patch)
        finalizers = set(new["metadata"].get("finalizers", ()))
        if "deletionTimestamp" in old["metadata"] and finalizers - set(old["metadata"].get("finalizers", ())):
            raise BackendError(422, "no new finalizers can be added if the object is being deleted")
        if new == old:
            return old
        return self._store(
            key, new, gone=key[0] == WORKSPACES and "deletionTimestamp" in new["metadata"] and not finalizers
        )

    def delete(self, key, version=None):
        found = self._get(key, version)
        metadata = found["metadata"]
        if "deletionTimestamp" in metadata:
            return found
        if (
            key[0] == WORKSPACES
            and self.policies
            and not {KCP_FINALIZER, OWN[1]} <= set(metadata.get("finalizers", ()))
        ):
            raise BackendError(403, "the admission policy refuses to delete an unprotected Workspace")
        if key[0] == CLUSTERS:
            self.on_sweep(key[1])
        elif not metadata.get("finalizers"):
            return self._store(key, found, gone=True)
        return self._store(key, merge(found, {"metadata": {"deletionTimestamp": stamp()}}))

    def _get(self, key, version=None):
        if key not in self.objects:
            raise BackendError(404, f'{key[0]} "{key[2]}" not found', {"name": key[2]})
        if version and version != self.objects[key]["metadata"]["resourceVersion"]:
            raise BackendError(409, "the object has been modified")
        return self.objects[key]

    def _store(self, key, document, *, gone=False):
        shard = self.shard_of[key[1]]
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
            asyncio.get_running_loop().call_later(self.chance.uniform(0, 0.05), self._run_controllers)
        return document

    def _run_controllers(self):
        for key in [*self.objects]:
            found = self.objects.get(key)
            if found and "deletionTimestamp" in found["metadata"]:
                (self._finish_workspace if key[0] == WORKSPACES else self._sweep)(key, found)

    def _finish_workspace(self, key, workspace):
        finalizers, cluster = workspace["metadata"]["finalizers"], workspace["spec"]["cluster"]
        if KCP_FINALIZER in finalizers and len(finalizers) > 1:
            return
        if self.cluster(cluster):
            self.delete((CLUSTERS, cluster, "cluster"))
        elif KCP_FINALIZER in finalizers:
            self.patch(key, {"metadata": {"finalizers": []}})

    def _sweep(self, key, cluster):
        """It waits for no terminator."""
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
        if method == "POST":
            return self._post(shard, cluster, decode(encode(document)), dry_run="dryRun" in query)
        resource, name, *_ = (*rest[3:], "")
        if not name:
            return self._list(shard, cluster, resource, dict(parse_qsl(query)).get("labelSelector"))
        key = (resource, cluster, name)
        if not self._has(shard, cluster):
            raise BackendError(404, "not found", {"name": name}) if resource == CLUSTERS else plain_404()
        if method == "GET":
            return self._get(key)
        self.writes += 1
        if method == "DELETE":
            return self.delete(key, document["preconditions"]["resourceVersion"])
        return self.patch(key, decode(encode(document)))

    def _has(self, shard, cluster):
        return self.shard_of.get(cluster) == shard and self.cluster(cluster)

    def _post(self, shard, cluster, document, *, dry_run):
        if not self._has(shard, cluster):
            raise plain_404()
        if dry_run:
            return document
        self.writes += 1
        return self.create(
            (WORKSPACES, cluster, document["metadata"]["name"]), document | {"status": {"phase": "Ready"}}
        )

    def _list(self, shard, cluster, resource, selector):
        if resource == "shards":
            items = [{"metadata": {"name": name}} for name in sorted(self.registered)]
        elif resource == "validatingadmissionpolicybindings":
            items = [{"metadata": {"name": "vwgate-workspaces"}}] if self.policies else []
        elif cluster == "*":
            label, _, value = selector.partition("=")
            items = [
                found
                for found in self.on_shard(shard, resource)
                if found["metadata"].get("labels", {}).get(label) == value
            ]
        elif self._has(shard, cluster):
            items = [found for _, found in self.inside(resource, cluster)]
        else:
            raise plain_404()
        return {"metadata": {"resourceVersion": str(self.revision[shard])}, "items": items}

    def on_shard(self, shard, resource):
        return [found for key, found in self.objects.items() if key[0] == resource and self.shard_of[key[1]] == shard]
