"""The read-only routes behind `status` and `why`, for staff who are not in system:masters."""

import asyncio
from dataclasses import dataclass, replace

import msgspec
from aiohttp import web

from authz.reviews import AccessReviewer, Action
from proxy.api import kcp
from proxy.api.tenancy import WorkspaceType
from proxy.cache.lookup import Lookup, indexed
from proxy.cache.shard import Shard
from proxy.client.backend import Backend
from proxy.client.diagnosis import diagnose
from proxy.client.directory import Directory, not_seen
from proxy.client.overview import Overview, is_notable, take_overview
from proxy.client.standing import Progress, progress_of
from proxy.client.subject import Subject, parse_particulars
from proxy.deletion.evidence import reachable
from proxy.http.call import JSON, Call, Handler
from routing.apierrors import StatusError, excerpt, unavailable
from routing.route import is_cluster

_INSPECT = Action("inspect", kcp.TENANCY[1], "workspaces")
_MAX_READS = 256  # for one list
_BATCH = 16


@dataclass(frozen=True)
class Inspection:
    lookup: Lookup
    reviewer: AccessReviewer
    other_routes: Handler | None

    async def serve(self, call: Call) -> web.StreamResponse:
        match call.route.method, call.route.segments[2:]:
            case "GET", ("workspaces",):
                await self._authorize(call)
                return _answer(await _CachedDirectory(self.lookup).overview())
            case "GET", ("workspaces", name):
                await self._authorize(call)
                directory = _CachedDirectory(self.lookup)
                return _answer(await diagnose(directory, await directory.find(name)))
        if self.other_routes is None:
            raise StatusError(404, "this gateway runs with --no-holds, so it serves no undelete, purge or legal holds")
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

    async def find(self, name: str) -> Subject:
        if not is_cluster(name):
            raise StatusError(400, f"{excerpt(name)} is no workspace; give a path or a cluster name")
        key, names = kcp.split_path(name)
        for step in names:
            key = next((child for child in self._child_keys(key) if self._lookup.parent_and_name(child)[1] == step), "")
        subject = await self._read(self._cached(key))
        if subject.workspace or subject.cluster:
            doubts = (f"could not see {doubt}" for doubt in map(_doubt, self._lookup.shards.values()) if doubt)
            return replace(subject, unseen=(*subject.unseen, *doubts))
        if not self._whole:
            raise unavailable(f'workspace "{name}" may be on a shard that the gateway has not read; see vwgate doctor')
        raise StatusError(404, f'there is no workspace "{name}"', {"name": name})

    async def subject(self, cluster: str) -> Subject:
        return self._cached(cluster)

    async def children(self, cluster: str, limit: int) -> tuple[list[Subject], int]:
        keys = self._child_keys(cluster)
        return await self._read_all([*map(self._cached, keys[:limit])]), len(keys)

    async def workspace_type(self, entry: str) -> WorkspaceType | None:
        return self._lookup.known_type(entry)

    async def overview(self) -> Overview:
        shards = [*self._lookup.shards.values()]
        keys = {workspace.key for workspace in self._lookup.workspaces if workspace.deleted or workspace.unreadable}
        for shard in shards:
            clusters = shard.index.clusters.values()
            keys.update(c.name for c in clusters if c.deleted or c.detail or c.record or c.unreadable or c.inactive)
        subjects = {key: subject for key in sorted(keys) if is_notable(subject := self._cached(key))}
        # The cache has a cluster's finalizers and conditions only while a controller can see it.
        lacking = [s for s in subjects.values() if s.cluster and not s.cluster.detail and _may_be_stuck(s)]
        subjects |= {subject.key: subject for subject in await self._read_all(lacking[:_MAX_READS])}
        overview = await take_overview(self, subjects.values())
        overview.unseen += filter(None, map(_doubt, shards))
        if len(lacking) > _MAX_READS:
            overview.unseen.append(f"the finalizers of {len(lacking) - _MAX_READS} clusters; vwgate why shows them")
        overview.failed = any(_doubt(shard) and not _is_polled(shard) for shard in shards)
        return overview

    def _child_keys(self, parent: str) -> list[str]:
        """Those that have a Workspace come first, since one may have taken the name of one that has none."""
        present = [child.key for _, child in sorted(self._lookup.workspaces.children(parent).items())]
        return [*dict.fromkeys([*present, *self._lookup.recorded_children(parent)])] if parent else []

    def _cached(self, key: str) -> Subject:
        workspace, cluster = self._lookup.workspaces.get(key), self._lookup.cluster(key)
        subject = Subject(key, workspace, cluster, verified=True)
        if cluster and cluster.detail:
            subject = replace(subject, particulars=parse_particulars(cluster.detail.raw))
        if self._whole:
            return subject
        return replace(subject, workspace_seen=workspace is not None, cluster_seen=cluster is not None)

    async def _read_all(self, subjects: list[Subject]) -> list[Subject]:
        found: list[Subject] = []
        for start in range(0, len(subjects), _BATCH):
            found += await asyncio.gather(*map(self._read, subjects[start : start + _BATCH]))
        return found

    async def _read(self, subject: Subject) -> Subject:
        found = indexed(self._lookup.shards, subject.key)
        if found is None:
            return subject
        try:
            raw = await reachable(found.shard).read(subject.key)
        except StatusError as error:
            return replace(subject, unseen=(not_seen("its LogicalCluster as it is now", error),))
        if raw is None:
            return replace(subject, cluster=None)
        return replace(subject, cluster=found.shard.parse(raw), particulars=parse_particulars(raw))


def _may_be_stuck(subject: Subject) -> bool:
    return progress_of(subject) not in (Progress.LIVING, Progress.RETAINED)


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


def _answer(document: object) -> web.Response:
    return web.Response(body=msgspec.json.encode(document), headers=JSON)
