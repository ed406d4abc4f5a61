"""List and get of LogicalClusters."""

import asyncio
import json
import zlib
from bisect import bisect_right
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

from aiohttp import web

from proxy.api.logicalcluster import Cluster
from proxy.cache.lookup import Lookup, Scope, indexed, read_cluster, visible_cluster
from proxy.cache.shard import Shard
from proxy.cache.views import Indexes, View, position_of
from proxy.handlers import rendering
from proxy.handlers.yaml_form import YAML, as_yaml
from proxy.http.call import JSON, Call
from routing.accept import Form, accepts_gzip
from routing.apierrors import StatusError
from routing.lifecycle import Audience
from routing.options import ListOptions, list_options
from routing.positions import Continuation, Position, check_version, format_position, is_plain, parse_position
from routing.route import WILDCARD, Route
from routing.selectors import matches
from routing.targets import first

_GZIP_FROM = 128 * 1024  # as in kube-apiserver
# A large answer is sent in pieces of this size, and other requests run in between.
_SLICE = 256 * 1024
_ROWS_PER_TURN = 250


def audience_of(route: Route) -> Audience:
    assert route.audience is not None
    return route.audience


def indexes_of(scope: Scope) -> Indexes:
    return {name: shard.index for name, shard in scope.items()}


def not_found(route: Route) -> StatusError:
    return StatusError(
        404,
        f"logicalclusters.core.kcp.io {json.dumps(route.info.name)} not found: "
        f'cluster "{route.cluster}" does not exist, or does not wait for {route.audience}',
        {"name": route.info.name, "group": "core.kcp.io", "kind": "logicalclusters"},
    )


def too_new(version: int, current: int) -> StatusError:
    cause = {"reason": "ResourceVersionTooLarge", "message": "Too large resource version"}
    return StatusError(
        504,
        f"Too large resource version: {version}, current: {current}; list again without a resourceVersion",
        {"causes": [cause], "retryAfterSeconds": 1},
    )


@dataclass(frozen=True)
class Lister:
    lookup: Lookup
    from_cache: bool
    by_marker: bool = False

    async def view(self, route: Route, options: ListOptions) -> View:
        nothing = ""  # no cluster has this name
        cluster = None if route.cluster == WILDCARD else await self.lookup.resolve(route.cluster) or nothing
        if route.info.name not in ("", "cluster") or not matches(options.fields, {"metadata.name": "cluster"}):
            cluster = nothing
        return View(audience_of(route), cluster, options.labels)

    async def present(self, route: Route, view: View, version: str) -> Position:
        """A position that is most recent, or not older than `version`, and that the indexes can serve."""
        scope = self.lookup.scope(route.shard)
        needed, audience = await _shards_for(scope, view), None if self.by_marker else view.audience
        if version in ("", "0"):
            if not version and not self.from_cache:
                await _together(shard.catch_up(audience) for shard in needed)
            wanted: Position = {}
        else:
            wanted = await self._reach(scope, needed, audience, version)
        for shard in needed:
            shard.require_synced()
        return {name: max(at, wanted.get(name, 0)) for name, at in position_of(indexes_of(scope)).items()}

    async def _reach(self, scope: Scope, needed: list[Shard], audience: Audience | None, version: str) -> Position:
        try:
            wanted = parse_position(version, scope)
        # The version does not say how far each shard had come. The most recent state satisfies it anyway.
        except StatusError:
            await _together(shard.catch_up(audience) for shard in needed)
            return {}
        for shard in needed:
            if wanted[shard.name] > shard.index.version and wanted[shard.name] > (at := await shard.catch_up(audience)):
                raise too_new(wanted[shard.name], at)
        return wanted

    async def list_clusters(self, call: Call) -> web.StreamResponse:
        route = call.route
        options, form = list_options(route.query, watch=False), route.form()
        view = await self.view(route, options)
        scope = self.lookup.scope(route.shard)
        version = options.continuation.version if options.continuation else options.version
        position = await self.present(route, view, version)
        if options.continuation or options.exact:
            position = parse_position(version, scope)
        clusters = view.snapshot(indexes_of(scope), position)

        metadata: dict[str, Any] = {"resourceVersion": format_position(position), "continue": ""}
        if options.continuation:
            clusters = clusters[bisect_right(clusters, options.continuation.after, key=_name) :]
        if 0 < options.limit < len(clusters):
            if not (options.labels or options.fields):
                metadata["remainingItemCount"] = len(clusters) - options.limit
            clusters = clusters[: options.limit]
            metadata["continue"] = Continuation(metadata["resourceVersion"], clusters[-1].name).token()

        items: list[bytes] = []
        lifecycle = view.audience.lifecycle
        for start in range(0, len(clusters), _ROWS_PER_TURN):
            if start and form.kind:
                await asyncio.sleep(0)
            items += [rendering.item(cluster, form, lifecycle) for cluster in clusters[start : start + _ROWS_PER_TURN]]
        return await respond(call, form, rendering.collection(items, metadata, form, lifecycle))

    async def get_cluster(self, call: Call) -> web.StreamResponse:
        route, audience = call.route, audience_of(call.route)
        form, version = route.form(), first(route.query, "resourceVersion")
        check_version(version)
        name = await self.lookup.resolve(route.cluster) if route.info.name == "cluster" else None
        found = await visible_cluster(self.lookup.scope(route.shard), name, audience, cached=version == "0")
        if found is None:
            raise not_found(route)
        wanted = int(version) if is_plain(version) else 0
        if wanted > found.cluster.version and wanted > (current := await found.shard.cluster_reflector.revision()):
            raise too_new(wanted, current)
        return await respond(call, form, rendering.single(found.cluster, form, audience.lifecycle))


def _name(cluster: Cluster) -> str:
    return cluster.name


async def _shards_for(scope: Scope, view: View) -> list[Shard]:
    """The shards that must be up for the answer to be whole."""
    if view.cluster and len(scope) > 1:
        found = indexed(scope, view.cluster) or await read_cluster(scope, view.cluster)
        return [found.shard] if found else []
    return [*scope.values()]


async def _together(steps: Iterable[Any]) -> None:
    match [*steps]:
        case [only]:
            await only
        case several:
            for outcome in await asyncio.gather(*several, return_exceptions=True):
                if isinstance(outcome, BaseException):
                    raise outcome


async def respond(call: Call, form: Form, body: bytes) -> web.StreamResponse:
    headers = JSON
    if form.yaml:
        headers, body = YAML, await as_yaml(body)
    if len(body) > _GZIP_FROM and accepts_gzip(",".join(call.request.headers.getall("Accept-Encoding", ()))):
        body = await asyncio.to_thread(zlib.compress, body, 1, zlib.MAX_WBITS | 16)
        headers = headers | {"Content-Encoding": "gzip", "Vary": "Accept-Encoding"}
    if len(body) <= _SLICE or call.route.method == "HEAD":
        return web.Response(body=body, headers=headers)
    await call.start(200, headers | {"Content-Length": str(len(body))})
    for start in range(0, len(body), _SLICE):
        await call.write(body[start : start + _SLICE])
        await asyncio.sleep(0)
    assert call.stream is not None
    return call.stream
