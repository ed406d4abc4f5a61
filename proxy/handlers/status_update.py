"""A controller's write to a LogicalCluster's status. The gateway checks it, and then makes it in its own name."""

import asyncio
import random
from dataclasses import dataclass, replace
from typing import Any
from urllib.parse import urlencode

import msgspec
from aiohttp import web

from authz.patches import APPLY, MERGE, parse_write
from authz.status_rule import conflict, release, status_change
from proxy.api import kcp, summary
from proxy.api.decoding import decode, prune
from proxy.api.history import MAX_REASON
from proxy.api.logicalcluster import Cluster, with_metadata
from proxy.cache.lookup import Located, Lookup, visible_cluster
from proxy.client.backend import BackendError
from proxy.client.retry import is_conflict
from proxy.deletion.callers import Callers
from proxy.deletion.editor import RecordEditor
from proxy.deletion.evidence import cached_objects
from proxy.deletion.policy.history_entries import Act
from proxy.handlers import rendering
from proxy.handlers.list import audience_of, not_found, respond
from proxy.http.call import Call
from proxy.telemetry.metrics import Metrics
from routing.apierrors import StatusError
from routing.lifecycle import TERMINATING, Audience
from routing.options import WriteOptions, write_options
from routing.targets import first

_ATTEMPTS = 20


@dataclass(frozen=True)
class StatusWriter:
    lookup: Lookup
    editor: RecordEditor
    metrics: Metrics
    allow_conditions: bool
    callers: Callers | None = None

    async def write_status(self, call: Call) -> web.StreamResponse:
        route, audience = call.route, audience_of(call.route)
        form = route.form()
        write = parse_write(route.info.verb, call.request.headers.get("Content-Type", ""), await call.body())
        options = write_options(route.query, apply=write.media_type == APPLY)
        name = await self.lookup.resolve(route.cluster) if route.info.name == "cluster" else None

        # Once the request has passed as a plain release, this is the UID of the cluster that it was checked on.
        releasing = ""
        for attempt in range(_ATTEMPTS):
            # The first attempt may start from the index: if that is behind, the conditional write fails.
            cached = attempt == 0
            found = await visible_cluster(self.lookup.scope(route.shard), name, audience, cached=cached)
            if found is None:
                raise not_found(route)
            current = decode(found.cluster.shown.raw)
            try:
                if releasing == current["metadata"]["uid"]:
                    # Another terminator may have released since the check. The caller's list still has that entry and
                    # would bring it back, so only the caller's own is removed.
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
                return await respond(call, form, rendering.single(found.cluster, form, audience.lifecycle))
            releases = audience.lifecycle.field in change and not options.dry_run
            written: Cluster | None
            if releases and _is_held_for(found.cluster, audience):
                # The record is written before the status, so the check must not rest on the index.
                if cached:
                    continue
                written = await call.uninterrupted(self._release_hold(call, found, current, change, options))
            elif releases:
                written = await call.uninterrupted(self._release(call, found, change, options))
            else:
                written = await self._write(found, change, options)
            if written:
                return await respond(call, form, rendering.single(written, form, audience.lifecycle))
            if change.keys() == {audience.lifecycle.field} and not write.names_version:
                releasing = current["metadata"]["uid"]
            await asyncio.sleep(random.uniform(0, 0.005 * attempt))
        raise conflict()

    async def _release(
        self, call: Call, found: Located, change: dict[str, Any], options: WriteOptions
    ) -> Cluster | None:
        known = replace(cached_objects(self.lookup, found.cluster.name), cluster=found.cluster)
        if written := await self._write(found, change, options):
            self._note_release(call, found.cluster)
            if self.callers and audience_of(call.route).lifecycle is TERMINATING:
                self.callers.released(known, _act(call))
        return written

    async def _release_hold(
        self, call: Call, found: Located, current: dict[str, Any], change: dict[str, Any], options: WriteOptions
    ) -> Cluster:
        """The record on the Workspace is what ends a hold. If the status is not written too, the controller does it."""
        (shard, before), audience = found, audience_of(call.route)
        if "conditions" in change and not await self._write(found, change, replace(options, dry_run=True)):
            raise conflict()
        known = replace(cached_objects(self.lookup, before.name), cluster=before, shard=shard)
        record = await self.editor.release(known, audience.name, _act(call))
        self._note_release(call, before)
        raw = before.shown.raw
        # The gateway's conditions name the holders, and would otherwise take a write of their own.
        stored = change.get("conditions", current["status"].get("conditions")) or []
        change = change | {"conditions": summary.with_own_conditions(stored, summary.conditions(record))}
        for _ in range(_ATTEMPTS):
            if written := await self._write(found, change, options):
                return written
            raw = await shard.read(before.name) or raw
            cluster = shard.parse(raw)
            if audience not in cluster.audiences or cluster.version == found.cluster.version:
                break
            found, change = Located(shard, cluster), release(decode(cluster.shown.raw), audience)
        after = shard.parse(raw)
        shard.wrote(after.version)
        return _as_released(before, after, raw)

    def _note_release(self, call: Call, cluster: Cluster) -> None:
        audience = audience_of(call.route)
        call.context.notes |= {"vwgate/released": audience.name, "vwgate/cluster": cluster.name}
        if reason := first(call.route.query, "reason"):
            call.context.notes["vwgate/reason"] = reason[:512]
        self.metrics.releases.labels(audience.lifecycle.role).inc()

    async def _write(self, found: Located, change: dict[str, Any], options: WriteOptions) -> Cluster | None:
        """The cluster after the write, or None if it has changed since it was checked."""
        shard, before = found
        query = {"fieldManager": options.field_manager or "vwgate"} | ({"dryRun": "All"} if options.dry_run else {})
        patch = {"metadata": {"resourceVersion": str(before.version)}, "status": change}
        try:
            target = f"{kcp.cluster_path(before.name, 'status')}?{urlencode(query)}"
            raw = await shard.backend.call("PATCH", target, patch, content_type=MERGE)
        except BackendError as error:
            if is_conflict(error):
                return None
            if error.code in (400, 413, 422):  # the caller's conditions do not fit the schema
                raise StatusError(error.code, error.message, error.details) from error
            raise
        after = shard.parse(raw)
        shard.wrote(after.version)
        return after if after.detail else _as_released(before, after, raw)


def _act(call: Call) -> Act:
    reason = first(call.route.query, "reason")[:MAX_REASON]
    return Act("release", call.user.attribution, reason, audience_of(call.route).name)


def _is_held_for(cluster: Cluster, audience: Audience) -> bool:
    return audience.lifecycle is TERMINATING and not cluster.deleted


def _as_released(before: Cluster, after: Cluster, raw: bytes) -> Cluster:
    """What to answer after a release. The cluster is no longer visible, but a held one must still look deleted."""
    raw = prune(raw)
    if before.shown.deleted and not after.deleted:
        raw = with_metadata(raw, deletionTimestamp=before.shown.deleted, deletionGracePeriodSeconds=0)
    return msgspec.structs.replace(after, detail=msgspec.structs.replace(before.shown, raw=raw))
