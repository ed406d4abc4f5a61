"""The checked status write: the one change that the gateway makes in its own name for a caller."""

import asyncio
import random
from dataclasses import dataclass
from typing import Any
from urllib.parse import urlencode

import msgspec
from aiohttp import web

from authz.patches import APPLY, MERGE, parse_write
from authz.status_rule import conflict, release, status_change
from proxy.api import kcp
from proxy.api.logicalcluster import Cluster, Detail, with_metadata
from proxy.cache.fleet import Fleet
from proxy.cache.lookup import Located, resolve, visible_cluster
from proxy.client.backend import BackendError
from proxy.handlers import rendering
from proxy.handlers.list import audience_of, not_found
from proxy.http.call import JSON, Call
from proxy.telemetry.metrics import Metrics
from routing.apierrors import StatusError
from routing.options import WriteOptions, write_options

_ATTEMPTS = 20


@dataclass(frozen=True)
class StatusWriter:
    fleet: Fleet
    metrics: Metrics
    allow_conditions: bool

    async def write_status(self, call: Call) -> web.StreamResponse:
        route, audience = call.route, audience_of(call.route)
        form = route.form()
        write = parse_write(route.info.verb, call.request.headers.get("Content-Type", ""), await call.body())
        options = write_options(route.query, apply=write.media_type == APPLY)
        name = await resolve(self.fleet, route.cluster) if route.info.name == "cluster" else None

        releasing = ""  # the UID of a cluster against which this request was a plain release
        for attempt in range(_ATTEMPTS):
            # The first attempt may start from the index: if that is behind, the conditional write fails.
            cached = attempt == 0
            found = await visible_cluster(self.fleet.scope(route.shard), name, audience, cached=cached)
            if found is None:
                raise not_found(route)
            current = msgspec.json.decode(found.cluster.shown.raw)
            try:
                if releasing == current["metadata"]["uid"]:
                    # Releases commute. A peer's release since the check must not turn this one into a revival.
                    change = release(current, audience)
                else:
                    change = status_change(current, write, audience, allow_conditions=self.allow_conditions)
            except StatusError:
                if cached:
                    continue
                raise
            if not change:
                if cached:
                    continue
                return web.Response(body=rendering.single(found.cluster, form, audience.lifecycle), headers=JSON)
            if written := await self._write(found, change, options):
                if audience.lifecycle.field in change and not options.dry_run:
                    call.notes |= {"vwgate/released": audience.name, "vwgate/cluster": found.cluster.name}
                    self.metrics.releases.labels(audience.lifecycle.role).inc()
                return web.Response(body=rendering.single(written, form, audience.lifecycle), headers=JSON)
            if change.keys() == {audience.lifecycle.field} and not write.names_version:
                releasing = current["metadata"]["uid"]
            await asyncio.sleep(random.uniform(0, 0.005 * attempt))
        raise conflict()

    async def _write(self, found: Located, change: dict[str, Any], options: WriteOptions) -> Cluster | None:
        """The cluster after the write, or None if it has changed since it was checked."""
        shard, before = found
        query = {"fieldManager": options.field_manager or "vwgate"} | ({"dryRun": "All"} if options.dry_run else {})
        patch = {"metadata": {"resourceVersion": str(before.version)}, "status": change}
        try:
            target = f"{kcp.cluster_path(before.name, 'status')}?{urlencode(query)}"
            raw = await shard.backend.call("PATCH", target, patch, content_type=MERGE)
        except BackendError as error:
            if error.code in (404, 409):
                return None
            if error.code in (400, 413, 422):  # the caller's conditions do not fit the schema
                raise StatusError(error.code, error.message, error.details) from error
            raise
        after = shard.digest(raw)
        shard.wrote(after.version)
        return after if after.detail else msgspec.structs.replace(after, detail=_last_sight(before.shown, raw, after))


def _last_sight(before: Detail, raw: bytes, after: Cluster) -> Detail:
    """The answer to the write that ends a cluster's visibility, which still shows a held one as deleted."""
    if before.deleted and not after.deleted:
        raw = with_metadata(raw, deletionTimestamp=before.deleted, deletionGracePeriodSeconds=0)
    return msgspec.structs.replace(before, raw=raw, initializers=())
