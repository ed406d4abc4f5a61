"""All Workspaces and LogicalClusters of all shards, read as system:masters. It needs no gateway."""

from dataclasses import replace

import msgspec

from proxy.api import kcp
from proxy.api.decoding import decode
from proxy.api.logicalcluster import settled_copy
from proxy.api.ownership import Proof
from proxy.api.records import PARENT_LABEL, RECORD_ANNOTATION, SIGNATURE_ANNOTATION, STATUS_ANNOTATION
from proxy.api.tenancy import WorkspaceInfo, WorkspaceType, parse_type, parse_workspace
from proxy.client import pager
from proxy.client.backend import Backend
from proxy.reports.directory import Directory
from proxy.reports.observed_pair import ObservedPair, alone, cluster_pair, consent, joined
from routing.apierrors import StatusError
from vwgate.ops.session import Session

OWN_ANNOTATIONS = (RECORD_ANNOTATION, SIGNATURE_ANNOTATION, STATUS_ANNOTATION)


class ShardScan(Directory):
    def __init__(self, backend: Backend) -> None:
        super().__init__(backend)
        self.pairs: dict[str, ObservedPair] = {}
        self.marked: set[str] = set()  # those on which the gateway has left anything
        self.unseen: list[str] = []
        self._homes: dict[str, Backend] = {}
        self._listed_types: dict[str, WorkspaceType] = {}

    def reach(self, cluster: str) -> Backend:
        return self._homes.get(cluster) or super().reach(cluster)

    async def pair(self, cluster: str) -> ObservedPair:
        return self.pairs.get(cluster) or ObservedPair(sought=cluster)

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
        workspaces: list[tuple[WorkspaceInfo, bool]] = []
        for shard, (backend, prefix) in places.items():
            try:
                listed = await session.everywhere(backend, prefix, "workspaces")
                workspaces += ((parse_workspace(one), _is_marked(one)) for one in listed)
                types = map(parse_type, await session.everywhere(backend, prefix, "workspacetypes"))
                self._listed_types |= {known.entry: known for known in types}
            except StatusError as error:
                self.unseen.append(f'the Workspaces of shard "{shard}": {self._cause(backend, shard, error)}')
        for workspace, marked in sorted(workspaces, key=lambda one: self._consent(one[0]), reverse=True):
            self._add_workspace(workspace, marked=marked, cluster_seen=not lost)
        claimed = {workspace.cluster for workspace, _ in workspaces}
        for name, pair in self.pairs.items():
            if name in claimed:  # if in vain, it may still be that Workspace's, and so must not pass for forced away
                continue
            if pair.workspace is None and not self.unseen:
                self.pairs[name] = replace(pair, workspace_seen=True)
            elif pair.workspace is None and pair.cluster and pair.cluster.phase != "Ready":
                self.pairs[name] = await self._with_workspace(pair)  # a named cluster can still be asked

    def _add_cluster(self, backend: Backend, raw: bytes) -> None:
        pair = cluster_pair(raw)
        assert pair.cluster is not None
        known = self.pairs.get(pair.key, pair).cluster or pair.cluster
        if settled_copy([known, pair.cluster], lambda copy: copy) is pair.cluster:
            self.pairs[pair.key], self._homes[pair.key] = pair, backend
        if pair.cluster.conditions or _is_marked(raw):
            self.marked.add(pair.key)

    def _consent(self, workspace: WorkspaceInfo) -> Proof:
        return consent(workspace, self.pairs[workspace.key].cluster if workspace.key in self.pairs else None)

    def _add_workspace(self, workspace: WorkspaceInfo, *, marked: bool, cluster_seen: bool) -> None:
        """Of several that claim one cluster, the first can speak for it."""
        claimed = self.pairs.get(workspace.key) or ObservedPair(sought=workspace.key, cluster_seen=cluster_seen)
        if workspace.cluster and not claimed.workspace:
            pair = joined(workspace, claimed)
        else:
            pair = alone(workspace, self.pairs[workspace.choice].cluster if workspace.choice in self.pairs else None)
        self.pairs[pair.key] = pair
        if marked or workspace.has_own_finalizer:
            self.marked.add(pair.key)

    def _cause(self, backend: Backend, shard: str, error: StatusError) -> str:
        clusters = (s.cluster for s in self.pairs.values() if s.cluster and self._homes[s.key] is backend)
        inactive = next((c.name for c in clusters if c.inactive and c.shard in ("", shard)), None)
        if inactive is None:
            return error.message
        return f'kcp does not list them while cluster "{inactive}" is inactive; vwgate doctor has the remedy'


def _is_marked(raw: bytes) -> bool:
    meta = decode(raw, kcp.Object).metadata
    return PARENT_LABEL in meta.labels or any(name in meta.annotations for name in OWN_ANNOTATIONS)
