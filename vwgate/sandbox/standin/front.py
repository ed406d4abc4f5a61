"""Gives the kube-apiservers kcp's URLs. Requests go on with the caller's own credentials."""

import asyncio
import base64
import json
import re
from collections.abc import AsyncIterator
from contextlib import suppress

import aiohttp
import msgspec
from aiohttp import web
from cachetools import TTLCache
from multidict import CIMultiDict
from yarl import URL

from authz.users import MASTERS
from proxy.api import kcp
from proxy.client.backend import BackendError
from proxy.client.reflector import Collection
from proxy.http.call import JSON
from proxy.http.listener import error_response
from routing.apierrors import StatusError, unavailable
from routing.route import WILDCARD, Route, parse_route
from routing.targets import first, join_path
from vwgate.sandbox.standin.lifecycle import OWNER_ANNOTATION, WORKSPACE_FINALIZER
from vwgate.sandbox.standin.manifests import Doc
from vwgate.sandbox.standin.merging import Merged
from vwgate.sandbox.standin.servers import Server
from vwgate.sandbox.standin.world import ALL_CLUSTERS, Shard, World, as_created, stored_clusters

_IDENTITY = "5" * 64
_HOP_BY_HOP = ("host", "connection", "content-length", "transfer-encoding", "keep-alive", "expect")
_NAMESPACE = re.compile(rb'("name": ?"cluster"),\s*"namespace": ?"[^"]*"')


class Front:
    def __init__(self, world: World, shard: Shard, session: aiohttp.ClientSession) -> None:
        self._world = world
        self._shard = shard
        self._session = session
        self._masters: TTLCache[tuple[tuple[str, str], ...], bool] = TTLCache(256, ttl=60)

    async def handle(self, request: web.BaseRequest) -> web.StreamResponse:
        try:
            if request.path.startswith("/admit/"):
                return web.json_response(admit(request.path.removeprefix("/admit/"), await request.json()))
            if not self._world.ready:
                raise unavailable("the stand-in is starting")
            return await self._route(request, parse_route(request.method, request.raw_path))
        except StatusError as error:
            return error_response(error)
        except aiohttp.ClientError as error:
            return error_response(unavailable(f"an API server of the stand-in is down: {error}"))

    async def _route(self, request: web.BaseRequest, route: Route) -> web.StreamResponse:
        world, shard, info = self._world, self._shard, route.info
        query, body = f"?{route.raw_query}" if route.raw_query else "", await request.content.read()
        if route.audience or route.shard:
            raise StatusError(404, "the stand-in has no virtual workspaces of its own")
        if route.cluster == WILDCARD:
            await self._require_masters(request)
            if info.resource == "logicalclusters":
                return await self._forward(request, shard.server, ALL_CLUSTERS + query, body, hide_namespace=True)
            return await self._merged(request, route)
        cluster = world.resolve(route.cluster or kcp.ROOT)
        if cluster is None:
            raise StatusError(404, f'workspaces.tenancy.kcp.io "{route.cluster}" not found')
        if (info.group, info.resource) == ("core.kcp.io", "logicalclusters"):
            if request.method == "POST":
                body = json.dumps(as_created(json.loads(body), cluster, shard.name)).encode()
            elif request.method in ("PUT", "PATCH") and not info.subresource:
                await self._require_same_name(request, cluster, body)
            target = stored_clusters(cluster, *filter(None, (info.name, info.subresource))) + query
            return await self._forward(request, shard.server, target, body, hide_namespace=True)
        if (cluster, info.resource, info.name) == (kcp.ROOT, "apiexports", "tenancy.kcp.io"):
            return web.json_response({"status": {"identityHash": _IDENTITY}})
        if cluster not in shard.clusters.items and route.cluster and info.resource != "tokenreviews":
            if info.resource == "subjectaccessreviews" and not world.cluster(cluster):
                return web.json_response({"status": {"allowed": False}}, status=201)
            await shard.server.call("GET", stored_clusters(cluster, "cluster"))  # 404, unless it is brand new
        return await self._forward(request, await world.enter(cluster, shard), join_path(*route.segments) + query, body)

    async def _require_same_name(self, request: web.BaseRequest, cluster: str, body: bytes) -> None:
        """kcp sets the cluster annotation in storage, so that no write can change it."""
        target = stored_clusters(cluster, "cluster") + "?dryRun=All&fieldManager=stand-in"
        with suppress(BackendError):  # the write itself will say what is wrong
            result = await self._shard.server.call(request.method, target, body, content_type=request.content_type)
            if msgspec.json.decode(result, type=kcp.Object).metadata.cluster != cluster:
                raise StatusError(403, f"annotation {kcp.CLUSTER_ANNOTATION} cannot be changed")

    async def _require_masters(self, request: web.BaseRequest) -> None:
        headers = tuple(
            (k, v) for k, v in request.headers.items() if k.lower().startswith(("authorization", "impersonate-"))
        )
        if headers not in self._masters:
            url = f"{self._shard.server.url}/apis/authentication.k8s.io/v1/selfsubjectreviews"
            async with self._session.post(url, json={}, headers=CIMultiDict(headers)) as response:
                if response.status == 401:
                    raise StatusError(401, "Unauthorized")
                status = (await response.json())["status"]
            self._masters[headers] = response.ok and MASTERS in status["userInfo"]["groups"]
        if not self._masters[headers]:
            raise StatusError(403, "only system:masters may use the wildcard cluster")

    async def _merged(self, request: web.BaseRequest, route: Route) -> web.StreamResponse:
        if route.info.verb not in ("list", "watch"):
            raise StatusError(405, "the wildcard cluster can only be listed and watched")
        path = route.info.path.removesuffix(f":{_IDENTITY}")
        metadata_only = "PartialObjectMetadata" in request.headers.get("Accept", "")
        collection = Collection(path, first(route.query, "labelSelector"), metadata_only, watch_seconds=300)
        if collection not in self._shard.merged:
            self._shard.merged[collection] = Merged(collection)
        merged = self._shard.merged[collection]
        for cluster, entered in self._world.entered.items():
            if entered.shard is self._shard and entered.server and cluster not in merged.following:
                self._world.follow(merged, cluster, entered.server)
        if route.info.verb == "list":
            for feed in [*merged.following.values()]:
                await feed.settled.wait()
            return web.Response(body=merged.listed(), headers=JSON)
        response = web.StreamResponse(headers=JSON)
        await response.prepare(request)
        with suppress(TimeoutError):
            async with asyncio.timeout(int(first(route.query, "timeoutSeconds") or 1800)):
                async for frames in merged.watch(int(first(route.query, "resourceVersion") or 0)):
                    await response.write(frames)
        return response

    async def _forward(
        self, request: web.BaseRequest, server: Server, target: str, body: bytes, *, hide_namespace: bool = False
    ) -> web.StreamResponse:
        dropped = (*_HOP_BY_HOP, "accept-encoding") if hide_namespace else _HOP_BY_HOP
        headers = CIMultiDict((k, v) for k, v in request.headers.items() if k.lower() not in dropped)
        url = URL(server.url + target, encoded=True)
        async with self._session.request(
            request.method, url, headers=headers, data=body or None, allow_redirects=False
        ) as answer:
            headers = CIMultiDict((k, v) for k, v in answer.headers.items() if k.lower() not in _HOP_BY_HOP)
            response = web.StreamResponse(status=answer.status, headers=headers)
            await response.prepare(request)
            try:
                async for data in _without_namespace(answer.content) if hide_namespace else answer.content.iter_any():
                    await response.write(data)
            except (aiohttp.ClientError, ConnectionError):
                if request.transport:
                    request.transport.abort()
        return response


async def _without_namespace(content: aiohttp.StreamReader) -> AsyncIterator[bytes]:
    """Whole documents only, so that a match is never split between two reads."""
    pending = bytearray()
    async for data in content.iter_any():
        pending += data
        if (end := pending.rfind(b"}\n", max(len(pending) - len(data) - 1, 0))) >= 0:
            yield _NAMESPACE.sub(rb"\1", pending[: end + 2])
            del pending[: end + 2]
    yield _NAMESPACE.sub(rb"\1", pending)


def admit(cluster: str, review: Doc) -> Doc:
    """What kcp's admission adds to a new Workspace or WorkspaceType."""
    request = review["request"]
    metadata, spec = request["object"]["metadata"], request["object"].get("spec") or {}
    metadata.setdefault("annotations", {})[kcp.CLUSTER_ANNOTATION] = cluster
    if request["kind"]["kind"] == "Workspace":
        metadata["finalizers"] = [*metadata.get("finalizers", ()), WORKSPACE_FINALIZER]
        spec.setdefault("type", {"name": "universal", "path": kcp.ROOT})
        if MASTERS not in request["userInfo"].get("groups", ()):
            metadata["annotations"][OWNER_ANNOTATION] = json.dumps(request["userInfo"])
    patch = json.dumps(
        [{"op": "add", "path": "/metadata", "value": metadata}, {"op": "add", "path": "/spec", "value": spec}]
    )
    response = {
        "uid": request["uid"],
        "allowed": True,
        "patchType": "JSONPatch",
        "patch": base64.b64encode(patch.encode()).decode(),
    }
    return {"apiVersion": review["apiVersion"], "kind": review["kind"], "response": response}
