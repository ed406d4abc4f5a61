"""What the gateway keeps of a LogicalCluster, and the decision of who sees it."""

import sys
import time
from collections.abc import Callable, Iterable
from datetime import UTC, datetime
from typing import Any

import msgspec

from authz.status_rule import HELD_CONDITION
from authz.users import User
from proxy.api import kcp
from proxy.api.tenancy import shared
from routing.lifecycle import INITIALIZING, TERMINATING, Audience

_HELD_FOR = "Content is kept for: "


class Detail(msgspec.Struct, frozen=True):
    """Kept only while a cluster is visible to someone."""

    raw: bytes  # as it is served
    labels: dict[str, str]
    path: str
    created: str
    deleted: str
    initializers: tuple[str, ...]
    owner: User | None
    seen: float


class Cluster(msgspec.Struct, frozen=True, gc=False):
    name: str
    version: int
    phase: str
    terminators: tuple[str, ...]
    deleted: bool = False  # the LogicalCluster itself, so that kcp is sweeping it
    migrating: bool = False
    holders: tuple[str, ...] | None = None  # those who still hold its content, once a hold has begun
    audiences: tuple[Audience, ...] = ()
    detail: Detail | None = None

    @property
    def shown(self) -> Detail:
        assert self.detail is not None, "only a visible cluster is shown"
        return self.detail


class _Condition(msgspec.Struct):
    type: str = ""
    message: str = ""


class _Spec(msgspec.Struct, rename="camel"):
    created_by: dict[str, Any] | None = None


class _Status(msgspec.Struct):
    phase: str = ""
    terminators: tuple[str, ...] = ()
    initializers: tuple[str, ...] = ()
    conditions: tuple[_Condition, ...] = ()


class _LogicalCluster(kcp.Object):
    spec: _Spec = msgspec.field(default_factory=_Spec)
    status: _Status = msgspec.field(default_factory=_Status)


_decode = msgspec.json.Decoder(_LogicalCluster).decode


def parse_cluster(raw: bytes, workspace_deleted: Callable[[str], str]) -> Cluster:
    """`workspace_deleted` gives the deletionTimestamp of a cluster's Workspace, or nothing while that lives."""
    found = _decode(raw)
    meta, status = found.metadata, found.status
    deleted = meta.deletion_timestamp or ""
    waiting = status.terminators if deleted else ()

    # A tenant can write this condition too, so it counts only once the Workspace has been deleted.
    claim = next((c.message for c in status.conditions if c.type == HELD_CONDITION), None)
    holders = None
    if claim is not None and (since := workspace_deleted(meta.cluster)):
        claimed = claim.removeprefix(_HELD_FOR).split(", ")
        holders = tuple(name for name in status.terminators if name in claimed)
        if holders and not deleted:
            waiting, deleted = holders, since
            raw = with_metadata(raw, deletionTimestamp=since, deletionGracePeriodSeconds=0)

    audiences = [Audience(TERMINATING, name) for name in waiting]
    if status.phase == INITIALIZING.phase:
        audiences += (Audience(INITIALIZING, name) for name in status.initializers)
    detail = None
    if audiences:
        owner = User.from_user_info(found.spec.created_by) if found.spec.created_by else None
        path = meta.annotations.get(kcp.PATH_ANNOTATION, "")
        created = meta.creation_timestamp or ""
        detail = Detail(raw, meta.labels, path, created, deleted, status.initializers, owner, time.monotonic())
    return Cluster(
        meta.cluster,
        meta.version,
        sys.intern(status.phase),
        shared(status.terminators),
        deleted=bool(meta.deletion_timestamp),
        migrating=kcp.MIGRATING_ANNOTATION in meta.annotations,
        holders=holders,
        audiences=tuple(dict.fromkeys(audiences)),
        detail=detail,
    )


def held_condition(holders: Iterable[str]) -> dict[str, str]:
    """Names the holders in the object itself, so that every replica shows each version to the same parties."""
    return {
        "type": HELD_CONDITION,
        "status": "True",
        "reason": "WaitingForTerminators",
        "message": _HELD_FOR + ", ".join(holders),
        "lastTransitionTime": datetime.now(UTC).strftime("%Y-%m-%dT%H:%M:%SZ"),
    }


def with_metadata(raw: bytes, **fields: object) -> bytes:
    document = msgspec.json.decode(raw, type=dict[str, msgspec.Raw])
    metadata = msgspec.json.decode(document["metadata"], type=dict[str, msgspec.Raw])
    return msgspec.json.encode({**document, "metadata": {**metadata, **fields}})
