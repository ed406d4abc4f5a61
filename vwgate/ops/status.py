"""Every workspace that is terminating or initializing, and who holds it."""

from collections.abc import Callable
from dataclasses import dataclass, field

import msgspec

from proxy.api import kcp
from proxy.api.durations import seconds_since
from proxy.api.logicalcluster import parse_cluster
from proxy.api.records import OWN_FINALIZERS
from proxy.api.tenancy import WorkspaceInfo
from proxy.client import pager
from proxy.client.backend import BackendError
from routing.apierrors import StatusError
from routing.lifecycle import INITIALIZING, LIFECYCLES, Audience
from vwgate.endpoint import Doc, Endpoint, cluster_of
from vwgate.errors import UserError
from vwgate.ops.session import Session

# kcp removes these by itself, once the terminators and the sweep are done.
KCP_FINALIZERS = ("core.kcp.io/logicalcluster", "core.kcp.io/logicalcluster-deletion", "kcp.io/has-terminators")
_NOT_READY = "tenancy.kcp.io/phase!=Ready"


class Row(msgspec.Struct, rename="camel"):
    path: str
    cluster: str
    shard: str
    phase: str
    since: str
    age_seconds: int
    terminators: list[str]
    initializers: list[str]
    content_held_for: list[str]
    finalizers: list[str]
    sweeping: bool

    @property
    def holders(self) -> list[str]:
        return [
            *(self.terminators or self.initializers),
            *self.finalizers,
            *["(content)"] * (self.sweeping and not self.terminators),
        ]


@dataclass
class Survey:
    rows: dict[str, Row] = field(default_factory=dict)
    unseen: list[str] = field(default_factory=list)
    failed: bool = False  # something that this user may see could not be read

    def add(self, document: Doc, workspace: WorkspaceInfo | None = None) -> None:
        if row := to_row(document, workspace):
            self.rows[row.cluster] = row

    def oldest_first(self, keep: Callable[[Row], bool]) -> list[Row]:
        return sorted(filter(keep, self.rows.values()), key=lambda row: (row.since, row.path))


def to_row(document: Doc, workspace: WorkspaceInfo | None) -> Row | None:
    metadata, status = document["metadata"], document.get("status", {})
    deleted = (workspace.deleted if workspace else "") or metadata.get("deletionTimestamp", "")
    if not deleted and status.get("phase") != INITIALIZING.phase:
        return None
    cluster = parse_cluster(msgspec.json.encode(document), None)
    since, annotations = deleted or metadata["creationTimestamp"], metadata["annotations"]
    finalizers = [*(workspace.finalizers if workspace else ()), *metadata.get("finalizers", ())] if deleted else []
    return Row(
        path=annotations.get(kcp.PATH_ANNOTATION, cluster.name),
        cluster=cluster.name,
        shard=annotations.get(kcp.SHARD_ANNOTATION, ""),
        phase=cluster.phase if cluster.phase == "Deleting" or not deleted else "Terminating",
        since=since,
        age_seconds=int(seconds_since(since)),
        terminators=[*cluster.terminators] if deleted else [],
        initializers=[] if deleted else status.get("initializers", []),
        content_held_for=[*(cluster.holders or ())],
        finalizers=[name for name in finalizers if name not in (*KCP_FINALIZERS, *OWN_FINALIZERS)],
        sweeping=bool(cluster.deleted) and KCP_FINALIZERS[1] in finalizers,
    )


async def survey(session: Session, audience: Audience | None) -> Survey:
    found = Survey()
    if audience:
        await _through(session, audience, found)
    elif not await _as_master(session, found):
        await _by_types(session, found)
    return found


async def _through(session: Session, audience: Audience, found: Survey) -> None:
    for document in (await Endpoint(session.backend, audience).listed())[0]:
        found.add(document)


async def _as_master(session: Session, found: Survey) -> bool:
    if session.shards is None:
        return False
    deleted: dict[str, WorkspaceInfo] = {}
    documents: dict[str, Doc] = {}
    for shard, prefix in session.shard_prefixes().items():
        try:
            listed = await pager.items(session.backend, prefix + kcp.ALL_CLUSTERS, dict, labelSelector=_NOT_READY)
            documents |= {cluster_of(document): document for document in listed}
            deleted |= {
                w.cluster: w
                for w in await session.workspaces(prefix, labelSelector=_NOT_READY)
                if w.deleted and w.cluster
            }
        except StatusError as error:
            if error.code == 403:
                return False
            found.unseen.append(f'shard "{shard}": {error.message}')
            found.failed = True
    for cluster in deleted.keys() - documents.keys():  # a finalizer on the Workspace keeps these Ready
        try:
            documents[cluster] = await session.backend.read(kcp.cluster_path(cluster))
        except StatusError as error:
            if error.code != 404:
                found.unseen.append(f'cluster "{cluster}": {error.message}')
                found.failed = True
    for cluster, document in documents.items():
        found.add(document, deleted.get(cluster))
    return True


async def _by_types(session: Session, found: Survey) -> None:
    types = await session.nearby_types()
    if not types:
        raise UserError("this user may list neither all workspaces nor their types; pass --terminator or --initializer")
    found.unseen.append(
        "workspaces that wait for no type of root or of the current workspace, which only system:masters may list"
    )
    for document in types:
        for lifecycle in LIFECYCLES:
            if document.get("spec", {}).get(lifecycle.role):
                audience = Audience(lifecycle, f"{cluster_of(document)}:{document['metadata']['name']}")
                try:
                    await _through(session, audience, found)
                except BackendError as error:
                    found.unseen.append(f"{audience}: {error.message}")
                    found.failed |= error.code != 403
