"""Finds the workspaces and types that a report is about. What cannot be read is noted, and stops nothing."""

from contextlib import suppress
from dataclasses import replace

import msgspec

from proxy.api import kcp
from proxy.api.durations import now
from proxy.api.records import Record
from proxy.api.tenancy import WorkspaceInfo, WorkspaceType, is_cluster_name, parse_type, parse_workspace
from proxy.api.walk import Frontier
from proxy.client import pager
from proxy.client.backend import Backend, BackendError
from proxy.client.refusals import ignoring
from proxy.reports.observed_pair import ObservedPair, alone, clipped, cluster_pair, joined
from proxy.reports.status_row import Row, Surroundings, row_of
from routing.apierrors import StatusError, excerpt
from routing.route import is_cluster

_MAX_TYPES = 64  # that are looked up for one workspace, whose admin can list any number of terminators


class Directory:
    """This one asks kcp for each object, once. Subclasses that have all objects at hand answer from those."""

    def __init__(self, backend: Backend) -> None:
        self._backend = backend
        self._pairs: dict[str, ObservedPair] = {}
        self._types: dict[str, WorkspaceType | None] = {}

    def reach(self, cluster: str) -> Backend:
        if not is_cluster(cluster):
            raise StatusError(400, f"{excerpt(cluster)} is no workspace; give a path or a cluster name")
        return self._backend

    async def find(self, name: str) -> ObservedPair:
        """By path or cluster name. The Workspace comes first, since a frozen cluster refuses its own users."""
        parent, _, last = name.rpartition(":")
        if kcp.split_path(name)[1]:
            with suppress(StatusError):
                return await self.with_cluster(await self.workspace(parent, last))
        return await self._with_workspace(await self._cluster(name))

    async def pair(self, cluster: str) -> ObservedPair:
        if cluster not in self._pairs:
            try:
                self._pairs[cluster] = await self._with_workspace(await self._cluster(cluster))
            except StatusError:
                self._pairs[cluster] = ObservedPair(sought=cluster, workspace_seen=False, cluster_seen=False)
        return self._pairs[cluster]

    async def children(self, cluster: str, limit: int) -> tuple[list[ObservedPair], int]:
        """Up to `limit` of them, and how many there are."""
        listed = await self.workspaces(cluster)
        return [await self.with_cluster(workspace) for workspace in listed[:limit]], len(listed)

    async def workspaces(self, cluster: str) -> list[WorkspaceInfo]:
        listed: list[msgspec.Raw] = []
        with ignoring(404):  # many workspaces lack the tenancy API
            listed = await pager.items(self.reach(cluster), kcp.tenancy_path(cluster, "workspaces"), msgspec.Raw)
        return [parse_workspace(bytes(raw)) for raw in listed]

    async def workspace_type(self, entry: str) -> WorkspaceType | None:
        if entry not in self._types:
            cluster, _, name = entry.rpartition(":")
            self._types[entry] = None
            with suppress(StatusError, msgspec.DecodeError):
                path = kcp.tenancy_path(cluster, "workspacetypes", name)
                self._types[entry] = parse_type(await self.reach(cluster).call("GET", path))
        return self._types[entry]

    async def lineage(self, pair: ObservedPair) -> list[tuple[str, ObservedPair]]:
        """It and its ancestors with their paths. These follow the Workspaces, since a tenant can edit kcp.io/path."""
        chain, above = [], Frontier([pair], lambda one: one.key)
        for one in above:
            chain.append(one)
            if (parent := one.place[0]) and (one.workspace or one.workspace_seen):
                above.extend([ObservedPair(sought=parent) if parent == kcp.ROOT else await self.pair(parent)])
        paths = [chain[-1].particulars.path or chain[-1].key]
        for below in reversed(chain[:-1]):
            paths.append(f"{paths[-1]}:{below.place[1]}")
        return [(clipped(path, 1024), one) for path, one in zip(reversed(paths), chain, strict=True)]

    async def path_of(self, cluster: str) -> str:
        if cluster == kcp.ROOT or cluster.startswith("system:"):
            return cluster
        return (await self.lineage(await self.pair(cluster)))[0][0]

    async def row(self, pair: ObservedPair) -> Row:
        (path, _), *above = await self.lineage(pair)
        records: list[tuple[str, Record]] = [(where, one.record) for where, one in above if one.record]
        record, cluster = pair.record, pair.cluster
        entries = [*((*record.turns, *record.retention, *record.holders, *record.skipped) if record else ())]
        entries += (*pair.terminators, *(cluster.initializers if cluster else ()))
        types, paths = {}, {}
        for entry in [*dict.fromkeys(entries)][:_MAX_TYPES]:
            home, _, name = entry.rpartition(":")
            if known := await self.workspace_type(entry):
                types[entry] = known
            paths[entry] = f"{await self.path_of(home)}:{name}" if home else entry
        return row_of(pair, Surroundings(path, records, types, paths), now())

    async def workspace(self, parent: str, name: str) -> WorkspaceInfo:
        return parse_workspace(await self.reach(parent).call("GET", kcp.tenancy_path(parent, "workspaces", name)))

    async def _cluster(self, name: str) -> ObservedPair:
        return cluster_pair(await self.reach(name).call("GET", kcp.cluster_path(name)))

    async def with_cluster(self, workspace: WorkspaceInfo) -> ObservedPair:
        if not is_cluster_name(workspace.cluster):
            named = await self.pair(workspace.choice) if is_cluster_name(workspace.choice) else None
            return alone(workspace, named.cluster if named else None)
        pair = ObservedPair(workspace)
        try:
            return joined(workspace, await self._cluster(workspace.cluster))
        except StatusError as error:
            if isinstance(error, BackendError) and error.names("cluster"):
                return pair
            return replace(pair, cluster_seen=False, unseen=(not_seen("its LogicalCluster", error),))

    async def _with_workspace(self, pair: ObservedPair) -> ObservedPair:
        """A tenant can edit both places that say where the Workspace is, so it must name this cluster in turn."""
        places = [pair.particulars.owner, pair.place if pair.record else None]
        for parent, name in dict.fromkeys(filter(None, places)):
            try:
                workspace = await self.workspace(parent, name)
            except StatusError as error:
                if error.code != 404:
                    what = "its Workspace, and so any hold or finalizer on that"
                    return replace(pair, unseen=(not_seen(what, error),))
            else:
                if workspace.cluster == pair.key:
                    found = joined(workspace, pair)
                    return pair if found.is_unconfirmed else found
        return replace(pair, workspace_seen=True)


def not_seen(what: str, error: StatusError) -> str:
    what = clipped(what, 512)
    return f"not allowed to see {what}" if error.code == 403 else f"could not see {what}: {clipped(error.message)}"
