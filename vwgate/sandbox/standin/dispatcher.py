"""Serves one shard's URL: it makes the checks that kcp makes, and picks the kube-apiserver for each request."""

import asyncio
import base64
import hashlib
import json
from contextlib import suppress

import aiohttp
from aiohttp import web
from cachetools import TTLCache
from multidict import CIMultiDict

from vwgate.sandbox.standin.admission import admit
from vwgate.sandbox.standin.forwarding import forward, with_account_cluster, without_namespace
from vwgate.sandbox.standin.informer import ListWatch
from vwgate.sandbox.standin.installation import Installation, SimulatedShard, as_created, stored_at
from vwgate.sandbox.standin.rest import JSON, ApiError, Doc, not_found
from vwgate.sandbox.standin.sync_cluster import is_marked_inactive
from vwgate.sandbox.standin.urls import ParsedPath, parse_path
from vwgate.sandbox.standin.wellknown import CLUSTER_ANNOTATION, CLUSTERS, MASTERS, ROOT, SHARD_CLUSTER, TENANCY_GROUP

_IDENTITY_KEY = b"the identity of the stand-in's tenancy API"
_IDENTITY_HASH = hashlib.sha256(_IDENTITY_KEY).hexdigest()
_TENANCY_EXPORT = {
    "spec": {"identity": {"secretRef": {"namespace": "kcp-system", "name": TENANCY_GROUP}}},
    "status": {"identityHash": _IDENTITY_HASH},
}
_TENANCY_KINDS = {"workspaces": "Workspace", "workspacetypes": "WorkspaceType"}


class Dispatcher:
    def __init__(self, kcp: Installation, shard: SimulatedShard) -> None:
        self._kcp = kcp
        self._shard = shard
        self._masters: TTLCache[tuple[tuple[str, str], ...], bool] = TTLCache(256, ttl=60)

    async def handle(self, request: web.BaseRequest) -> web.StreamResponse:
        try:
            body = await request.content.read()
            if request.path.startswith("/admit/"):
                return web.json_response(admit(self._kcp, request.path.removeprefix("/admit/"), json.loads(body)))
            if not self._kcp.ready:
                raise ApiError(503, "the stand-in is starting")
            return await self._dispatch(request, parse_path(request.raw_path.partition("?")[0]), body)
        except ApiError as error:
            return _refusal(error)
        except aiohttp.ClientError as error:
            return _refusal(ApiError(503, f"an API server of the stand-in is down: {error}"))

    async def _dispatch(self, request: web.BaseRequest, path: ParsedPath, body: bytes) -> web.StreamResponse:
        kcp = self._kcp
        if path.rest.startswith(("/clusters/", "/services/", "/shards/")):
            return _page_not_found()
        if path.cluster == "*":
            return await self._across_clusters(request, path, body)
        if not path.cluster:
            return await forward(request, await kcp.server_of(ROOT), path.rest, body)
        if path.cluster == SHARD_CLUSTER and path.rest.startswith(CLUSTERS):
            if not await self._is_master(request):
                raise ApiError(403, f"{path.rest} is forbidden: access denied")
            return await self._logical_cluster(request, SHARD_CLUSTER, path, body)
        if (cluster := kcp.resolve(path.cluster)) is None:
            raise not_found("workspaces", TENANCY_GROUP, path.cluster)
        if (cluster, path.resource, path.name) == (ROOT, "apiexports", TENANCY_GROUP):
            return web.json_response(_TENANCY_EXPORT)
        if (cluster, path.resource, path.name) == (ROOT, "secrets", TENANCY_GROUP) and await self._is_master(request):
            return web.json_response({"data": {"key": base64.b64encode(_IDENTITY_KEY).decode()}})
        if cluster == ROOT and path.resource in ("tokenreviews", "subjectaccessreviews", "selfsubjectreviews"):
            # Every shard answers these.
            return await forward(request, await kcp.server_of(ROOT), path.rest, body, with_account_cluster)
        return await self._inside(request, cluster, path, body)

    async def _inside(
        self, request: web.BaseRequest, cluster: str, path: ParsedPath, body: bytes
    ) -> web.StreamResponse:
        kcp, shard = self._kcp, self._shard
        # The cache trails a cluster's creation and its first phase, so then the shard's server is asked.
        document = shard.cluster(cluster)
        if document is None or document["status"]["phase"] == "Scheduling":
            document = await shard.server.find(stored_at(cluster, "cluster"))
        if document and is_marked_inactive(document) and not path.rest.startswith((CLUSTERS, "/openapi")):
            raise ApiError(403, f'logicalclusters.core.kcp.io "{cluster}" is forbidden: it is marked inactive')
        if document is None or document["status"]["phase"] == "Unavailable":
            if not await self._is_master(request, cluster):
                raise ApiError(403, f"{path.rest} is forbidden: access denied")
            if path.resource.endswith("subjectaccessreviews") and (document or not kcp.locate(cluster)):
                return _only_masters_allowed(body)
        if path.rest.startswith(CLUSTERS):
            return await self._logical_cluster(request, cluster, path, body)
        if document is None:
            return await self._elsewhere(request, cluster, path, body)
        if cluster not in kcp.running and _reads_tenancy(request, path) and await self._is_master(request, cluster):
            return self._no_tenancy_objects(path)
        return await forward(request, await kcp.enter(cluster, shard), path.rest, body)

    async def _logical_cluster(
        self, request: web.BaseRequest, cluster: str, path: ParsedPath, body: bytes
    ) -> web.StreamResponse:
        if request.method == "POST":
            body = json.dumps(as_created(json.loads(body), cluster, self._shard.name)).encode()
        elif request.method in ("PUT", "PATCH") and not path.subresource:
            await self._require_same_name(request, cluster, body)
        target = stored_at(cluster) + path.rest.removeprefix(CLUSTERS)
        return await forward(request, self._shard.server, target, body, without_namespace)

    async def _require_same_name(self, request: web.BaseRequest, cluster: str, body: bytes) -> None:
        """kcp sets the cluster annotation in storage, so that no write can change it."""
        target = stored_at(cluster, "cluster") + "?dryRun=All&fieldManager=stand-in"
        try:
            result = await self._shard.server.call(request.method, target, body, content_type=request.content_type)
        except ApiError:
            return  # the write itself will say what is wrong
        if result["metadata"].get("annotations", {}).get(CLUSTER_ANNOTATION) != cluster:
            raise ApiError(403, f"annotation {CLUSTER_ANNOTATION} cannot be changed")

    async def _elsewhere(
        self, request: web.BaseRequest, cluster: str, path: ParsedPath, body: bytes
    ) -> web.StreamResponse:
        """What system:masters gets in a cluster that is not on this shard."""
        if path.group == TENANCY_GROUP:
            return _page_not_found()  # in kcp no APIBinding serves that group there
        if path.resource in ("tokenreviews", "subjectaccessreviews") and (found := self._kcp.locate(cluster)):
            return await forward(request, await self._kcp.enter(cluster, found[0]), path.rest, body)
        if path.resource == "tokenreviews":
            return await forward(request, await self._kcp.server_of(ROOT), path.rest, body)
        raise not_found("logicalclusters", "core.kcp.io", "cluster")

    def _no_tenancy_objects(self, path: ParsedPath) -> web.Response:
        """A workspace that was never entered has no children and no types. Saying so needs no server."""
        if path.name:
            raise not_found(path.resource, TENANCY_GROUP, path.name)
        version = self._shard.clusters.version if self._shard.clusters else "0"  # all servers share etcd's revisions
        kind = {"apiVersion": f"{TENANCY_GROUP}/v1alpha1", "kind": f"{_TENANCY_KINDS[path.resource]}List"}
        return web.json_response(kind | {"metadata": {"resourceVersion": version}, "items": []})

    async def _across_clusters(self, request: web.BaseRequest, path: ParsedPath, body: bytes) -> web.StreamResponse:
        if not await self._is_master(request):
            raise ApiError(403, f"only {MASTERS} may use the wildcard cluster")
        if request.method != "GET" or path.name or not path.resource:
            raise ApiError(405, "the wildcard cluster can only be listed and watched")
        if path.resource == "logicalclusters":
            return await forward(request, self._shard.server, CLUSTERS, body, without_namespace)
        source = ListWatch(
            path.rest.replace("%3A", ":").removesuffix(f":{_IDENTITY_HASH}"),
            request.query.get("labelSelector", ""),
            "PartialObjectMetadata" in request.headers.get("Accept", ""),
        )
        cache = await self._kcp.wildcard(self._shard, source)
        # While any of its clusters is inactive, a shard of kcp cancels these requests as they arrive.
        if not _is_watch(request):
            if self._shard.inactive:
                raise ApiError(504, "Timeout: the request was cancelled")
            return web.json_response(cache.listed())
        version, seconds = _number(request, "resourceVersion"), _number(request, "timeoutSeconds") or 1800
        response = web.StreamResponse(headers={"Content-Type": JSON})
        await response.prepare(request)
        if not self._shard.inactive:
            with suppress(TimeoutError):
                async with asyncio.timeout(seconds):
                    async for events in cache.watch(version):
                        await response.write(events)
        return response

    async def _is_master(self, request: web.BaseRequest, cluster: str = "") -> bool:
        credentials = tuple(
            (name, value)
            for name, value in request.headers.items()
            if name.lower().startswith(("authorization", "impersonate-"))
        )
        if credentials not in self._masters:
            # Only a workspace's own server knows its service accounts.
            running = self._kcp.running.get(cluster)
            server = (running.server if running else None) or self._shard.server
            url = f"{server.url}/apis/authentication.k8s.io/v1/selfsubjectreviews"
            async with server.session.post(url, json={}, headers=CIMultiDict(credentials)) as response:
                if response.status == 401:
                    raise ApiError(401, "Unauthorized")
                if response.status >= 500:
                    raise ApiError(503, "an API server of the stand-in cannot tell who is calling")
                user = (await response.json())["status"]["userInfo"] if response.ok else {}
            self._masters[credentials] = MASTERS in user.get("groups", ())
        return self._masters[credentials]


def _is_watch(request: web.BaseRequest) -> bool:
    return request.query.get("watch", "false").lower() not in ("false", "0")


def _number(request: web.BaseRequest, parameter: str) -> int:
    try:
        return int(request.query.get(parameter) or 0)
    except ValueError:
        raise ApiError(400, f"{parameter} is not a number") from None


def _reads_tenancy(request: web.BaseRequest, path: ParsedPath) -> bool:
    is_read = request.method == "GET" and not _is_watch(request) and "as=Table" not in request.headers.get("Accept", "")
    return is_read and path.group == TENANCY_GROUP and path.resource in _TENANCY_KINDS


def _only_masters_allowed(body: bytes) -> web.Response:
    """The answer to a SubjectAccessReview in a cluster that is frozen or does not exist."""
    try:
        review: Doc = json.loads(body)
    except ValueError:
        raise ApiError(415, "the stand-in reads this review as JSON only") from None
    allowed = MASTERS in (review.get("spec", {}).get("groups") or ())
    status = {"allowed": True} if allowed else {"allowed": False, "reason": "access denied"}
    return web.json_response(review | {"status": status}, status=201)


def _refusal(error: ApiError) -> web.Response:
    return web.json_response(error.status(), status=error.code)


def _page_not_found() -> web.Response:
    """For a path that it does not serve, kcp answers in plain text and not with a Status."""
    return web.Response(status=404, text="404 page not found\n")
