"""What an archive says of its workspace from outside: where it is, its Workspace, and whether it is deleted. No I/O."""

from datetime import datetime
from typing import Any, Self

import msgspec
from msgspec.structs import replace

from proxy.api import kcp
from proxy.api.decoding import decode, prune
from proxy.api.records import Record
from proxy.api.tenancy import RESTORED_ANNOTATION, WorkspaceInfo, is_cluster_name
from proxy.api.workspace_metadata import metadata_of
from vwgate.archive.kinds import Doc, owner_of
from vwgate.archive.layout import ArchivedHold, is_within
from vwgate.endpoint import cluster_of

_TYPE_ANNOTATION = "internal.tenancy.kcp.io/type"
_MAX_NAME = 253
_MAX_PATH = 16_384  # a manifest has a limit too


class Place(msgspec.Struct, frozen=True, kw_only=True):
    cluster: str
    path: str  # from the Workspaces that speak for their clusters, up to root or to a cluster that has none
    parent: str = ""
    type: str = ""
    claimed: str = ""  # a path that nothing proves, for showing in place of one that does not begin at root
    labels: dict[str, str] | None = None  # None if its Workspace is not known
    annotations: dict[str, str] | None = None
    managed_fields: bytes = b"null"
    location: bytes = b"null"
    deleted_at: datetime | None = None  # of its Workspace, or of one above
    legal_holds: tuple[ArchivedHold, ...] = ()

    @property
    def confirmed(self) -> bool:
        return is_within(self.path, kcp.ROOT) and len(self.path) <= _MAX_PATH

    @property
    def shown(self) -> str:
        return self.claimed or self.path

    def below(self, name: str, place: "Place") -> "Place":
        return replace(
            place,
            path=f"{self.path}:{name}",
            parent=self.cluster,
            claimed=self.claimed and f"{self.claimed}:{name}",
            deleted_at=place.deleted_at or self.deleted_at,
        )

    def with_record(self, record: Record | None) -> Self:
        if record is None:
            return self
        holds = tuple(ArchivedHold(hold.reason, hold.by, hold.at, hold.freeze) for hold in record.legal_holds)
        type_name = self.type or ":".join(record.type or ())
        return replace(self, type=type_name, legal_holds=holds, deleted_at=self.deleted_at or record.deleted_at)

    def in_index(self) -> dict[str, Any]:
        source = (self.annotations or {}).get(RESTORED_ANNOTATION, "")
        return {
            "cluster": self.cluster,
            "path": self.shown[:_MAX_PATH],
            "parent": self.parent,
            "type": self.type[: 4 * _MAX_NAME],
            "confirmed": self.confirmed,
            "restored_from": source if len(source) <= _MAX_NAME and is_cluster_name(source) else "",
            "deleted_at": self.deleted_at,
            "labels": self.labels,
            "annotations": self.annotations,
            "managed_fields": decode(prune(self.managed_fields)),
            "location": decode(prune(self.location)),
            "legal_holds": [*self.legal_holds],
        }


class _Managed(msgspec.Struct, rename="camel"):
    managed_fields: msgspec.Raw = msgspec.Raw(b"null")


class _Scheduling(msgspec.Struct):
    location: msgspec.Raw = msgspec.Raw(b"null")


class _KeptOfWorkspace(msgspec.Struct):
    metadata: _Managed
    spec: _Scheduling = msgspec.field(default_factory=_Scheduling)


def of_workspace(workspace: WorkspaceInfo, raw: bytes) -> Place:
    """It has no path until its parent's `below` gives it one."""
    metadata, kept = metadata_of(raw, ""), decode(raw, _KeptOfWorkspace)
    return Place(
        cluster=workspace.claim,
        path="",
        type=":".join(workspace.type or ()),
        labels=metadata.labels,
        annotations=metadata.annotations,
        managed_fields=bytes(kept.metadata.managed_fields),
        location=bytes(kept.spec.location),
        deleted_at=datetime.fromisoformat(workspace.deleted) if workspace.deleted else None,
    )


def by_its_own_word(logical_cluster: Doc) -> Place:
    """For a cluster whose Workspace cannot be read. Its tenant can edit all of this but its name."""
    cluster, annotations = cluster_of(logical_cluster), logical_cluster["metadata"]["annotations"]
    return Place(
        cluster=cluster,
        path=cluster,
        parent=owner_of(logical_cluster)[0][:_MAX_NAME],
        type=annotations.get(_TYPE_ANNOTATION, "")[:_MAX_NAME],
        claimed="" if cluster == kcp.ROOT else kcp.shown_path(annotations),
    )
