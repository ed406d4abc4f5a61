"""Discovery, /version and OpenAPI for the one resource that a virtual endpoint serves itself."""

import base64
import hashlib
from typing import Any

import msgspec
from aiohttp import web
from cachetools import TTLCache

from proxy.api import kcp
from proxy.client.backend import Backend
from proxy.http.call import JSON
from routing.apierrors import StatusError, excerpt
from routing.route import Route

_GROUP, _VERSION = kcp.CORE[1:]
_GROUP_VERSION = {"groupVersion": f"{_GROUP}/{_VERSION}", "version": _VERSION}
_API_GROUP = {"name": _GROUP, "versions": [_GROUP_VERSION], "preferredVersion": _GROUP_VERSION}
_RESOURCE = {"singularName": "", "namespaced": False, "kind": "LogicalCluster", "verbs": None}
_STORAGE_HASH = hashlib.sha256(f"/{_GROUP}/{_VERSION}/LogicalCluster".encode()).digest()[:8]
_SCHEMA_PATH = "/".join(("/openapi/v3", *kcp.CORE))
_COLLECTION = "/" + "/".join((*kcp.CORE, "logicalclusters"))

# These are kcp's own answers, down to the verbs that they leave out; its tests compare them field by field.
_DOCUMENTS: dict[str, Any] = {
    "/api": {"kind": "APIVersions", "versions": ["v1"], "serverAddressByClientCIDRs": []},
    "/apis": {"kind": "APIGroupList", "apiVersion": "v1", "groups": [_API_GROUP]},
    f"/apis/{_GROUP}": {"kind": "APIGroup", "apiVersion": "v1", **_API_GROUP},
    f"/apis/{_GROUP}/{_VERSION}": {
        "kind": "APIResourceList",
        "apiVersion": "v1",
        "groupVersion": _GROUP_VERSION["groupVersion"],
        "resources": [
            _RESOURCE
            | {
                "name": "logicalclusters",
                "singularName": "logicalcluster",
                "verbs": ["get", "list", "watch"],
                "categories": ["kcp"],
                "storageVersionHash": base64.b64encode(_STORAGE_HASH).decode(),
            },
            _RESOURCE | {"name": "logicalclusters/status"},
        ],
    },
    "/openapi/v3": {"paths": {"/".join(kcp.CORE): {"serverRelativeURL": _SCHEMA_PATH}}},
}
_OPERATIONS = {
    _COLLECTION: ("parameters", "get"),
    _COLLECTION + "/{name}": ("parameters", "get"),
    _COLLECTION + "/{name}/status": ("parameters", "get", "patch", "put"),
}


class Discovery:
    def __init__(self, root: Backend) -> None:
        self._root = root
        self._fetched: TTLCache[str, Any] = TTLCache(2, ttl=60)

    async def answer(self, route: Route, user_agent: str) -> web.StreamResponse:
        path = route.info.path.rstrip("/")
        document = _DOCUMENTS.get(path) or self._fetched.get(path)
        if path == "/api" and user_agent.startswith("kubectl"):
            # kcp lists v1 and serves nothing in it. Its tests insist on that, and `kubectl api-resources` fails on it.
            document = _DOCUMENTS[path] | {"versions": []}
        elif path == "/api/v1" and " kubernetes/" not in user_agent:
            # client-go, which has that in its User-Agent, takes kcp's 404 for an empty v1. Other clients give up.
            document = {"kind": "APIResourceList", "groupVersion": "v1", "resources": []}
        elif document is None:
            if path == "/version":
                document = await self._root.read(path)
            elif path == _SCHEMA_PATH:
                document = served_schema(await self._root.read(kcp.CORE_SCHEMA))
            else:
                raise missing(route)
            self._fetched[path] = document
        return web.Response(body=msgspec.json.encode(document), headers=JSON)


def served_schema(schema: dict[str, Any]) -> dict[str, Any]:
    """The backend's OpenAPI document, with only the operations that exist here."""
    paths = {
        path: {key: value for key, value in schema["paths"][path].items() if key in served}
        for path, served in _OPERATIONS.items()
    }
    return schema | {"paths": paths}


def missing(route: Route) -> StatusError:
    return StatusError(
        404,
        f"the server could not find {excerpt(route.info.path)}; here it serves {_COLLECTION}, "
        "and a waiting workspace's content is under /clusters/<its name>",
    )


def unsupported(route: Route) -> StatusError:
    if route.info.verb in ("patch", "update") and not route.info.subresource:
        advice = "only the status can be changed, so write to /status (kubectl: --subresource=status)"
    elif route.info.name and route.cluster == "*":
        advice = "all are named cluster, so choose one by adding /clusters/<name> to the server's URL"
    else:
        advice = "they can be listed, watched and read, and their status patched"
    return StatusError(
        405,
        f"{route.info.verb or route.method} is not supported on logicalclusters.core.kcp.io here; {advice}",
        {"group": _GROUP, "kind": "logicalclusters"},
    )
