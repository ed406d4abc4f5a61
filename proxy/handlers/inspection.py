"""The read-only routes behind `status`, `why` and `history`, for staff who are not in system:masters."""

import asyncio
from dataclasses import dataclass, replace

import msgspec
from aiohttp import web

from authz.reviews import AccessReviewer, Action
from proxy.api import kcp
from proxy.api.ownership import is_disputed, with_cluster
from proxy.api.tenancy import WorkspaceType
from proxy.cache.lookup import Lookup, indexed
from proxy.cache.shard import Shard
from proxy.cache.slices import slices
from proxy.client.backend import Backend
from proxy.client.tasks import for_each
from proxy.deletion.evidence import reachable
from proxy.handlers.acts import json_answer
from proxy.handlers.history_reader import HistoryReader
from proxy.http.call import Call, Handler
from proxy.reports.diagnosis import diagnose
from proxy.reports.directory import Directory, not_seen
from proxy.reports.observed_pair import ObservedPair, parse_particulars
from proxy.reports.overview import Overview, is_notable
from proxy.reports.status_row import Progress, progress_of
from routing.apierrors import StatusError, excerpt, unavailable
from routing.operations import Operation, parse_operation

_INSPECT = Action("inspect", kcp.TENANCY[1], "workspaces")
_MAX_READS = 256  # for one list
_AT_ONCE = 16


@dataclass(frozen=True)
class Inspection:
    lookup: Lookup
    reviewer: AccessReviewer
    history: HistoryReader
    other_routes: Handler | None

    async def serve(self, call: Call) -> web.StreamResponse:
        match parse_operation(call.route.method, call.route.segments):
            case Operation.STATUS, _:
                await self._authorize(call)
                return json_answer(200, await _CachedDirectory(self.lookup).overview())
            case Operation.WHY, name:
                await self._authorize(call)
                directory = _CachedDirectory(self.lookup)
                return json_answer(200, await diagnose(directory, await directory.find(name)))
            case Operation.HISTORY, _:
                await self._authorize(call)
                return json_answer(200, await self.history.page(call.route.query))
        if self.other_routes is None:
            raise StatusError(
                404, "this gateway runs with --no-holds, so it serves no undelete, purge, pause or legal holds"
            )
        return await self.other_routes(call)

    async def _authorize(self, call: Call) -> None:
        if not await self.reviewer.allows(call.user, kcp.ROOT, _INSPECT):
            raise StatusError(
                403,
                f'user "{call.user.name}" may not inspect all workspaces; in root, grant verb "inspect" on '
                "workspaces.tenancy.kcp.io",
            )


class _CachedDirectory(Directory):
    """It sends kcp only names that are in the index. A path could lead the gateway's credential to a mount's URL."""

    def __init__(self, lookup: Lookup) -> None:
        super().__init__(lookup.root.backend)
        self._lookup = lookup
        self._whole = all(shard.known for shard in lookup.shards.values())

    def reach(self, cluster: str) -> Backend:
        found = indexed(self._lookup.shards, cluster)
        if found is None:
            raise unavailable(f"cluster {excerpt(cluster)} is on no shard that the gateway has read")
        return reachable(found.shard).backend

    async def find(self, name: str) -> ObservedPair:
        key, names = kcp.split_path(name)
        for step in names:
            key = next((child for child in self._child_keys(key) if self._lookup.parent_and_name(child)[1] == step), "")
        pair = await self._read(self._cached(key))
        if pair.workspace or pair.cluster:
            doubts = (f"could not see {doubt}" for doubt in map(_doubt, self._lookup.shards.values()) if doubt)
            return replace(pair, unseen=(*pair.unseen, *doubts))
        if not self._whole:
            raise unavailable(f'workspace "{name}" may be on a shard that the gateway has not read; see vwgate doctor')
        raise StatusError(404, f'there is no workspace "{name}"', {"name": name})

    async def pair(self, cluster: str) -> ObservedPair:
        return self._cached(cluster)

    async def children(self, cluster: str, limit: int) -> tuple[list[ObservedPair], int]:
        keys = self._child_keys(cluster)
        return await self._read_all([*map(self._cached, keys[:limit])]), len(keys)

    async def workspace_type(self, entry: str) -> WorkspaceType | None:
        return self._lookup.known_type(entry)

    async def overview(self) -> dict[str, object]:
        """Each row is encoded at once, or the rows would bring on a full garbage collection while requests wait."""
        shards = [*self._lookup.shards.values()]
        pairs = await self._notable_pairs()
        # The cache has a cluster's finalizers and conditions only while a controller can see it.
        lacking: list[ObservedPair] = []
        async for some in slices(pairs.values()):
            lacking += (pair for pair in some if pair.cluster and not pair.cluster.detail and _may_be_stuck(pair))
        pairs |= {pair.key: pair for pair in await self._read_all(lacking[:_MAX_READS])}
        overview, rows = Overview(), []
        for pair in pairs.values():
            await asyncio.sleep(0)
            await overview.add(self, pair)
            if overview.items:
                rows.append(msgspec.Raw(msgspec.json.encode(overview.items.pop())))
        overview.unseen += filter(None, map(_doubt, shards))
        if len(lacking) > _MAX_READS:
            overview.unseen.append(f"the finalizers of {len(lacking) - _MAX_READS} clusters; vwgate why shows them")
        overview.failed = any(_doubt(shard) and not _is_polled(shard) for shard in shards)
        return msgspec.structs.asdict(overview) | {"items": rows}

    async def _notable_pairs(self) -> dict[str, ObservedPair]:
        keys: set[str] = set()
        async for workspaces in slices(self._lookup.workspaces):
            keys.update(w.key for w in workspaces if w.deleted or w.unreadable or not w.cluster)
        for shard in [*self._lookup.shards.values()]:
            async for clusters in slices(shard.index.clusters.values()):
                keys.update(c.name for c in clusters if c.deleted or c.detail or c.unreadable or c.inactive)
                keys.update(c.name for c in clusters if c.record and not self._lookup.workspaces.get(c.name))
        pairs: dict[str, ObservedPair] = {}
        async for some in slices(sorted(keys)):
            pairs |= {key: pair for key in some if is_notable(pair := self._cached(key))}
        return pairs

    def _child_keys(self, parent: str) -> list[str]:
        """Those that have a Workspace come first, since one may have taken the name of one that has none."""
        present = [child.key for _, child in sorted(self._lookup.workspaces.children(parent).items())]
        return [*dict.fromkeys([*present, *self._lookup.recorded_children(parent)])] if parent else []

    def _cached(self, key: str) -> ObservedPair:
        workspace, cluster = self._lookup.workspaces.get(key), self._lookup.cluster(key)
        if workspace and workspace.leads_to and not self._lookup.cluster(workspace.claim):
            workspace = with_cluster(workspace, True)  # no cluster is left to dispute it
        disputed = bool(workspace and is_disputed(workspace, self._lookup.cluster(workspace.choice)))
        pair = ObservedPair(workspace, cluster, sought=key, disputed=disputed, verified=True)
        if cluster and cluster.detail:
            pair = replace(pair, particulars=parse_particulars(cluster.detail.raw))
        if workspace is None and any(not one.mount for one in self._lookup.workspaces.claimants(key)):
            return replace(pair, workspace_seen=False)
        if self._whole:
            return pair
        return replace(pair, workspace_seen=workspace is not None, cluster_seen=cluster is not None)

    async def _read_all(self, pairs: list[ObservedPair]) -> list[ObservedPair]:
        found = {pair.key: pair for pair in pairs}

        async def read(pair: ObservedPair) -> None:
            found[pair.key] = await self._read(pair)

        await for_each(pairs, read, _AT_ONCE)
        return [*found.values()]

    async def _read(self, pair: ObservedPair) -> ObservedPair:
        found = indexed(self._lookup.shards, pair.key)
        if found is None:
            return pair
        try:
            raw = await reachable(found.shard).read(pair.key)
        except StatusError as error:
            return replace(pair, unseen=(not_seen("its LogicalCluster as it is now", error),))
        if raw is None:
            return replace(pair, cluster=None)
        return replace(pair, cluster=found.shard.parse(raw), particulars=parse_particulars(raw))


def _may_be_stuck(pair: ObservedPair) -> bool:
    return progress_of(pair) not in (Progress.LIVING, Progress.RETAINED)


def _is_polled(shard: Shard) -> bool:
    return shard.known and shard.cluster_reflector.fresh and any(c.inactive for c in shard.index.clusters.values())


def _doubt(shard: Shard) -> str:
    stale = [(resource, reflector) for resource, reflector in shard.reflectors.items() if not reflector.fresh]
    if not stale:
        return ""
    if _is_polled(shard):
        return (
            f'the latest changes on shard "{shard.name}", which has an inactive cluster, so that the gateway must '
            "poll its Workspaces; vwgate doctor names the cluster"
        )
    resource, reflector = stale[0]
    return f'shard "{shard.name}": the watch of its {resource} is not current ({reflector.failure or "no answer"})'
