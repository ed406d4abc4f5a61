"""All Workspaces and LogicalClusters of all shards, read as system:masters. It needs no gateway."""

from dataclasses import replace

import msgspec

from proxy.api import kcp
from proxy.api.decoding import decode
from proxy.api.records import PARENT_LABEL, RECORD_ANNOTATION, SIGNATURE_ANNOTATION, STATUS_ANNOTATION
from proxy.api.tenancy import WorkspaceType, parse_type, parse_workspace
from proxy.client import pager
from proxy.client.backend import Backend
from proxy.client.directory import Directory
from proxy.client.subject import Subject, cluster_subject
from routing.apierrors import StatusError
from vwgate.ops.session import Session

OWN_ANNOTATIONS = (RECORD_ANNOTATION, SIGNATURE_ANNOTATION, STATUS_ANNOTATION)


class ShardScan(Directory):
    def __init__(self, backend: Backend) -> None:
        super().__init__(backend)
        self.subjects: dict[str, Subject] = {}
        self.marked: set[str] = set()  # those on which the gateway has left anything
        self.unseen: list[str] = []
        self._homes: dict[str, Backend] = {}
        self._listed_types: dict[str, WorkspaceType] = {}

    def reach(self, cluster: str) -> Backend:
        return self._homes.get(cluster) or super().reach(cluster)

    async def subject(self, cluster: str) -> Subject:
        return self.subjects.get(cluster) or Subject(cluster)

    async def workspace_type(self, entry: str) -> WorkspaceType | None:
        return self._listed_types.get(entry) or (await super().workspace_type(entry) if self.unseen else None)

    async def read(self, session: Session) -> None:
        """Raises a 403 for anyone but system:masters."""
        places, lost = session.shard_places(), False
        for shard, (backend, prefix) in [*places.items()]:
            try:
                for raw in await pager.items(backend, prefix + kcp.ALL_CLUSTERS, msgspec.Raw):
                    self._add_cluster(backend, bytes(raw))
            except StatusError as error:
                if error.code == 403:
                    raise
                self.unseen.append(f'shard "{shard}": {error.message}')
                lost = True
                del places[shard]
        for shard, (backend, prefix) in places.items():
            try:
                for listed in await session.everywhere(backend, prefix, "workspaces"):
                    self._add_workspace(listed, cluster_seen=not lost)
                types = map(parse_type, await session.everywhere(backend, prefix, "workspacetypes"))
                self._listed_types |= {known.entry: known for known in types}
            except StatusError as error:
                self.unseen.append(f'the Workspaces of shard "{shard}": {self._cause(backend, shard, error)}')
        for name, subject in self.subjects.items():
            if subject.workspace is None and not self.unseen:
                self.subjects[name] = replace(subject, workspace_seen=True)
            elif subject.workspace is None and subject.cluster and subject.cluster.phase != "Ready":
                self.subjects[name] = await self._with_workspace(subject)  # a named cluster can still be asked

    def _add_cluster(self, backend: Backend, raw: bytes) -> None:
        subject = cluster_subject(raw)
        assert subject.cluster is not None
        if subject.key not in self.subjects or not subject.cluster.migrating:
            self.subjects[subject.key], self._homes[subject.key] = subject, backend
        if subject.cluster.conditions or _is_marked(raw):
            self.marked.add(subject.key)

    def _add_workspace(self, raw: bytes, *, cluster_seen: bool) -> None:
        workspace = parse_workspace(raw)
        subject = self.subjects.get(workspace.key) or Subject(workspace.key, cluster_seen=cluster_seen)
        self.subjects[workspace.key] = replace(subject, workspace=workspace, workspace_seen=True)
        if workspace.has_own_finalizer or _is_marked(raw):
            self.marked.add(workspace.key)

    def _cause(self, backend: Backend, shard: str, error: StatusError) -> str:
        clusters = (s.cluster for s in self.subjects.values() if s.cluster and self._homes[s.key] is backend)
        inactive = next((c.name for c in clusters if c.inactive and c.shard in ("", shard)), None)
        if inactive is None:
            return error.message
        return f'kcp does not list them while cluster "{inactive}" is inactive; vwgate doctor has the remedy'


def _is_marked(raw: bytes) -> bool:
    meta = decode(raw, kcp.Object).metadata
    return PARENT_LABEL in meta.labels or any(name in meta.annotations for name in OWN_ANNOTATIONS)
