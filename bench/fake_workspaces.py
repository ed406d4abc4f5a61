"""One shard of kcp in memory, with only what a backup reads. It keeps no past, so it must not change during a list."""

import base64
import sys
from collections import defaultdict
from collections.abc import Mapping
from typing import Any

import msgspec
from aiohttp import web

from proxy.api import kcp

Doc = dict[str, Any]

WORKSPACES = "tenancy.kcp.io/v1alpha1/workspaces"
CLUSTERS = "core.kcp.io/v1alpha1/logicalclusters"
CRDS = "apiextensions.k8s.io/v1/customresourcedefinitions"
BINDINGS = "apis.kcp.io/v1alpha2/apibindings"
_BUILT_IN = (
    *("v1/namespaces", "v1/configmaps", "v1/secrets", "rbac.authorization.k8s.io/v1/clusterroles"),
    *(CRDS, BINDINGS, CLUSTERS, WORKSPACES),
)
_FIXED: dict[str, Doc] = {
    kcp.TENANCY_EXPORT: {
        "spec": {"identity": {"secretRef": {"namespace": "kcp-system", "name": "identity"}}},
        "status": {"identityHash": "hash"},
    },
    "/clusters/root/api/v1/namespaces/kcp-system/secrets/identity": {"data": {"key": base64.b64encode(b"k").decode()}},
}


class FakeKcp:
    def __init__(self) -> None:
        self.revision = 1
        self.objects: defaultdict[str, dict[str, dict[str, bytes]]] = defaultdict(dict)  # by resource, cluster, name
        self._listed: tuple[object, list[bytes]] = None, []

    def put(self, cluster: str, resource: str, name: str, metadata: Doc | None = None, **fields: object) -> None:
        self.revision += 1
        meta = {"name": name, "uid": f"{cluster}-{name}", "resourceVersion": str(self.revision), **(metadata or {})}
        meta["annotations"] = {**meta.get("annotations", {}), kcp.CLUSTER_ANNOTATION: cluster}
        self.objects[resource].setdefault(cluster, {})[name] = msgspec.json.encode({"metadata": meta, **fields})

    def remove(self, cluster: str, resource: str, name: str) -> None:
        self.revision += 1
        del self.objects[resource][cluster][name]

    def add_cluster(self, cluster: str, parent: str = "", name: str = "", metadata: Doc | None = None) -> None:
        owner = {"cluster": parent, "name": name, "uid": f"{parent}-{name}"}
        self.put(cluster, CLUSTERS, "cluster", metadata, spec={"owner": owner}, status={"phase": "Ready"})
        self.put(cluster, "v1/namespaces", "default")

    def add_workspace(
        self, parent: str, name: str, cluster: str, metadata: Doc | None = None, type_name: str = "universal"
    ) -> None:
        spec = {"cluster": cluster, "type": {"path": kcp.ROOT, "name": type_name}}
        self.put(parent, WORKSPACES, name, metadata, spec=spec)

    def answer(self, path: str, query: Mapping[str, str]) -> tuple[int, Doc]:
        if path in _FIXED:
            return 200, _FIXED[path]
        match path.split("/")[1:]:
            case ["clusters", _, "apis"]:
                versions = [{"groupVersion": one.rpartition("/")[0]} for one in _BUILT_IN if one.count("/") == 2]
                return 200, {"groups": [{"preferredVersion": one, "versions": []} for one in versions]}
            case ["clusters", cluster, "api", version, *rest]:
                return self._read(cluster, version, rest, query)
            case ["clusters", cluster, "apis", group, version, *rest]:
                return self._read(cluster, f"{group}/{version}", rest, query)
        return 404, {"message": "not served"}

    def _read(self, cluster: str, version: str, rest: list[str], query: Mapping[str, str]) -> tuple[int, Doc]:
        if not rest:
            names = [one.rpartition("/")[2] for one in _BUILT_IN if one.rpartition("/")[0] == version]
            common = {"kind": "Any", "namespaced": False, "verbs": ["list", "watch"]}
            return 200, {"resources": [{"name": name, **common} for name in names]}
        stored = self.objects[f"{version}/{rest[0].partition(':')[0]}"]
        if rest[1:]:
            found = stored.get(cluster, {}).get(rest[1])
            return (200, msgspec.json.decode(found)) if found else (404, {"details": {"name": rest[1]}})
        if query.get("resourceVersion", str(self.revision)) != str(self.revision):
            return 410, {"message": "too old resource version"}
        if cluster == "*" and self._listed[0] != (key := (version, rest[0], self.revision)):
            self._listed = key, [raw for objects in stored.values() for raw in objects.values()]
        items = self._listed[1] if cluster == "*" else [*stored.get(cluster, {}).values()]
        start = int(query.get("continue", 0))
        end = start + int(query["limit"])
        metadata = {"resourceVersion": str(self.revision), "continue": str(end) if end < len(items) else ""}
        return 200, {"metadata": metadata, "items": [*map(msgspec.Raw, items[start:end])]}


def serve(port: int, workspaces: int, objects: int) -> None:
    """Tenants of ten workspaces each, whose Workspaces are as large as kcp's."""
    fake = FakeKcp()
    fake.add_cluster(kcp.ROOT)
    managed = [{"manager": "kcp", "time": "2026-01-02T03:04:05Z", "fieldsV1": {f"f:field{n}": {} for n in range(40)}}]
    for number in range(workspaces):
        cluster, name = f"bench{number:011}", f"team-{number}"
        parent = f"bench{number - number % 10:011}" if number % 10 else kcp.ROOT
        annotations = {f"example.com/note-{n}": f"{cluster} " * 5 for n in range(6)}
        fake.add_workspace(parent, name, cluster, {"annotations": annotations, "managedFields": managed})
        fake.add_cluster(cluster, parent, name)
        for count in range(objects):
            fake.put(cluster, "v1/configmaps", f"object-{count}")

    async def handle(request: web.Request) -> web.Response:
        code, document = fake.answer(request.path, request.query)
        return web.Response(status=code, body=msgspec.json.encode(document))

    app = web.Application()
    app.router.add_get("/{path:.*}", handle)
    web.run_app(app, host="127.0.0.1", port=port, access_log=None, print=None)


if __name__ == "__main__":
    serve(*map(int, sys.argv[1:]))
