"""Finds the workspaces and types that a report is about. What cannot be read is noted, and stops nothing."""

from contextlib import suppress
from dataclasses import replace

import msgspec

from proxy.api import kcp
from proxy.api.durations import now
from proxy.api.records import Record
from proxy.api.tenancy import WorkspaceInfo, WorkspaceType, parse_type, parse_workspace
from proxy.client import pager
from proxy.client.backend import Backend, BackendError
from proxy.client.standing import Row, Surroundings, row_of
from proxy.client.subject import Subject, clipped, cluster_subject
from routing.apierrors import StatusError, excerpt
from routing.route import is_cluster

_MAX_TYPES = 64  # that are looked up for one workspace, whose admin can list any number of terminators


class Directory:
    """This one asks kcp for each object, once. Subclasses that have all objects at hand answer from those."""

    def __init__(self, backend: Backend) -> None:
        self._backend = backend
        self._subjects: dict[str, Subject] = {}
        self._types: dict[str, WorkspaceType | None] = {}

    def reach(self, cluster: str) -> Backend:
        if not is_cluster(cluster):
            raise StatusError(400, f"{excerpt(cluster)} is no workspace; give a path or a cluster name")
        return self._backend

    async def find(self, name: str) -> Subject:
        """By path or cluster name. The Workspace comes first, since a frozen cluster refuses its own users."""
        parent, _, last = name.rpartition(":")
        if kcp.split_path(name)[1]:
            with suppress(StatusError):
                return await self._with_cluster(await self._workspace(parent, last))
        return await self._with_workspace(await self._cluster(name))

    async def subject(self, cluster: str) -> Subject:
        if cluster not in self._subjects:
            try:
                self._subjects[cluster] = await self._with_workspace(await self._cluster(cluster))
            except StatusError:
                self._subjects[cluster] = Subject(cluster, workspace_seen=False, cluster_seen=False)
        return self._subjects[cluster]

    async def children(self, cluster: str, limit: int) -> tuple[list[Subject], int]:
        """Up to `limit` of them, and how many there are."""
        try:
            listed = await pager.items(self.reach(cluster), kcp.tenancy_path(cluster, "workspaces"), msgspec.Raw)
        except BackendError as error:
            if error.code != 404:  # many workspaces lack the tenancy API
                raise
            listed = []
        return [await self._with_cluster(parse_workspace(bytes(raw))) for raw in listed[:limit]], len(listed)

    async def workspace_type(self, entry: str) -> WorkspaceType | None:
        if entry not in self._types:
            cluster, _, name = entry.rpartition(":")
            self._types[entry] = None
            with suppress(StatusError, msgspec.DecodeError):
                path = kcp.tenancy_path(cluster, "workspacetypes", name)
                self._types[entry] = parse_type(await self.reach(cluster).call("GET", path))
        return self._types[entry]

    async def lineage(self, subject: Subject) -> list[tuple[str, Subject]]:
        """It and its ancestors with their paths. These follow the Workspaces, since a tenant can edit kcp.io/path."""
        chain, seen = [subject], {subject.key, ""}
        while (parent := chain[-1].place[0]) not in seen and (chain[-1].workspace or chain[-1].workspace_seen):
            seen.add(parent)
            chain.append(Subject(parent) if parent == kcp.ROOT else await self.subject(parent))
        paths = [chain[-1].particulars.path or chain[-1].key]
        for below in reversed(chain[:-1]):
            paths.append(f"{paths[-1]}:{below.place[1]}")
        return [(clipped(path, 1024), one) for path, one in zip(reversed(paths), chain, strict=True)]

    async def path_of(self, cluster: str) -> str:
        if cluster == kcp.ROOT or cluster.startswith("system:"):
            return cluster
        return (await self.lineage(await self.subject(cluster)))[0][0]

    async def row(self, subject: Subject) -> Row:
        (path, _), *above = await self.lineage(subject)
        records: list[tuple[str, Record]] = [(where, one.record) for where, one in above if one.record]
        record, cluster = subject.record, subject.cluster
        entries = [*((*record.turns, *record.retention, *record.holders, *record.skipped) if record else ())]
        entries += (*subject.terminators, *(cluster.initializers if cluster else ()))
        types, paths = {}, {}
        for entry in [*dict.fromkeys(entries)][:_MAX_TYPES]:
            home, _, name = entry.rpartition(":")
            if known := await self.workspace_type(entry):
                types[entry] = known
            paths[entry] = f"{await self.path_of(home)}:{name}" if home else entry
        return row_of(subject, Surroundings(path, records, types, paths), now())

    async def _workspace(self, parent: str, name: str) -> WorkspaceInfo:
        return parse_workspace(await self.reach(parent).call("GET", kcp.tenancy_path(parent, "workspaces", name)))

    async def _cluster(self, name: str) -> Subject:
        return cluster_subject(await self.reach(name).call("GET", kcp.cluster_path(name)))

    async def _with_cluster(self, workspace: WorkspaceInfo) -> Subject:
        subject = Subject(workspace.key, workspace)
        if not workspace.cluster:
            return subject
        try:
            return replace(await self._cluster(workspace.cluster), workspace=workspace, workspace_seen=True)
        except StatusError as error:
            if isinstance(error, BackendError) and error.names("cluster"):
                return subject
            return replace(subject, cluster_seen=False, unseen=(not_seen("its LogicalCluster", error),))

    async def _with_workspace(self, subject: Subject) -> Subject:
        """A tenant can edit both places that say where the Workspace is, so it must name this cluster in turn."""
        places = [subject.particulars.owner, subject.place if subject.record else None]
        for parent, name in dict.fromkeys(filter(None, places)):
            try:
                workspace = await self._workspace(parent, name)
            except StatusError as error:
                if error.code != 404:
                    what = "its Workspace, and so any hold or finalizer on that"
                    return replace(subject, unseen=(not_seen(what, error),))
            else:
                if workspace.cluster == subject.key:
                    return replace(subject, workspace=workspace, workspace_seen=True)
        return replace(subject, workspace_seen=True)


def not_seen(what: str, error: StatusError) -> str:
    what = clipped(what, 512)
    return f"not allowed to see {what}" if error.code == 403 else f"could not see {what}: {clipped(error.message)}"
