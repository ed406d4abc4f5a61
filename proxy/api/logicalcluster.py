"""What the gateway keeps of a LogicalCluster, and the decision of who sees it."""

import time
from collections.abc import Callable, Iterable
from datetime import datetime
from functools import lru_cache
from typing import Any, NamedTuple, TypeVar

import msgspec

from authz.status_rule import OWN_CONDITIONS
from authz.users import User
from proxy.api import kcp
from proxy.api.decoding import decode, prune
from proxy.api.durations import timestamp
from proxy.api.records import Record, RecordPool, State, UnreadableRecordError, parse_record
from proxy.api.sharing import first_copy, reuse, shared
from proxy.api.stored_pause import PAUSE_ANNOTATION, Pause, parse_pause
from proxy.api.tenancy import MAX_ENTRIES
from routing.lifecycle import INITIALIZING, TERMINATING, Audience

_MAX_SHARED = 8192  # bytes; the parts of a larger object must not stay in a cache after it has gone

T = TypeVar("T")


class Condition(NamedTuple):
    type: str
    status: str
    reason: str
    message: str


class Detail(msgspec.Struct, frozen=True, gc=False):
    """Kept only while a cluster is visible to someone."""

    raw: bytes  # as it is served
    labels: dict[str, str]
    path: str
    created: str
    deleted: str  # the deletionTimestamp that is served
    owner: User | None
    seen: float


class Cluster(msgspec.Struct, frozen=True, gc=False):
    name: str
    version: int
    phase: str
    terminators: tuple[str, ...]
    deleted: str = ""  # the LogicalCluster's own deletionTimestamp, from which kcp sweeps it
    initializers: tuple[str, ...] = ()
    spec_terminators: tuple[str, ...] = ()
    oversized: bool = False  # one of those lists has been cut short
    created: int = 0  # Unix time
    migrating: bool = False
    inactive: bool = False
    # Tenants can edit these two, so they only say where to look.
    shard: str = ""
    owner_cluster: str = ""
    owner_uid: str = ""  # of the Workspace that it consents to
    record: Record | None = None
    unreadable: str = ""  # why it, or its record, cannot be read
    conditions: tuple[Condition, ...] = ()  # those of the types that the gateway writes
    audiences: tuple[Audience, ...] = ()
    detail: Detail | None = None
    pause: Pause | None = None

    @property
    def shown(self) -> Detail:
        assert self.detail is not None, "only a visible cluster is shown"
        return self.detail

    @property
    def holders(self) -> tuple[str, ...]:
        """The terminators for which its content is being kept after its deletion."""
        record = self.record
        held = record and record.state in (State.RETAINED, State.HELD) and not self.deleted
        return tuple(name for name in record.holders if name in self.terminators) if record and held else ()

    def waiting_since(self, audience: Audience) -> str:
        """When this terminator's or initializer's turn began."""
        if audience.lifecycle is INITIALIZING:
            return self.shown.created
        return self.deleted or (timestamp(self.record.turns[audience.name]) if self.record else "")


class _StoredCondition(msgspec.Struct):
    type: str = ""
    status: str = ""
    reason: str = ""
    message: str = ""


class _OwnerField(msgspec.Struct):
    cluster: str = ""
    uid: str = ""


class _ClusterSpec(msgspec.Struct, rename="camel"):
    created_by: dict[str, Any] | None = None
    owner: _OwnerField | None = None
    terminators: tuple[str, ...] | None = None


class _ClusterStatus(msgspec.Struct):
    phase: str = ""
    terminators: tuple[str, ...] | None = None
    initializers: tuple[str, ...] | None = None
    conditions: tuple[_StoredCondition, ...] | None = None


class _ClusterObject(kcp.Object):
    spec: _ClusterSpec = msgspec.field(default_factory=_ClusterSpec)
    status: _ClusterStatus = msgspec.field(default_factory=_ClusterStatus)


def parse_cluster(raw: bytes, key: bytes | None, pool: RecordPool | None = None) -> Cluster:
    """Who sees a cluster follows from the object alone, so every replica shows each version to the same parties.

    `key` checks the record's signature. A command has none, and shows the record as it is.
    """
    found = decode(raw, _ClusterObject)
    meta, spec, status = found.metadata, found.spec, found.status
    lists = [entries or () for entries in (status.terminators, status.initializers, spec.terminators)]
    terminators, initializers, spec_terminators = (shared(entries[:MAX_ENTRIES]) for entries in lists)
    oversized = any(len(entries) > MAX_ENTRIES for entries in lists)
    record, unreadable = None, f"it lists more than {MAX_ENTRIES} terminators or initializers" if oversized else ""
    try:
        record = parse_record(meta.annotations, meta.cluster, key, pool)
    except UnreadableRecordError as error:
        unreadable = str(error)

    deleted = meta.deletion_timestamp or ""
    turns = record.turns if record and record.state is State.HELD else {}
    audiences = [Audience(TERMINATING, name) for name in terminators if deleted or name in turns]
    # A holder sees the Workspace's deletionTimestamp, since the cluster has none yet. After a retention, all do.
    shown_deleted = deleted
    if audiences and record and record.deleted_at and (record.retained_until or not deleted):
        shown_deleted = timestamp(record.deleted_at)
    if status.phase == INITIALIZING.phase:
        audiences += (Audience(INITIALIZING, name) for name in initializers)

    conditions = tuple(
        Condition(shared(c.type), shared(c.status), shared(c.reason), c.message)
        for c in status.conditions or ()
        if c.type in OWN_CONDITIONS
    )
    seen_by, detail = tuple(dict.fromkeys(audiences)), None
    if audiences:
        served = prune(raw)
        if shown_deleted != deleted:
            served = with_metadata(served, deletionTimestamp=shown_deleted, deletionGracePeriodSeconds=0)
        owner = User.from_user_info(spec.created_by) if spec.created_by else None
        path, created = kcp.shown_path(meta.annotations), meta.creation_timestamp or ""
        labels = meta.labels
        if len(raw) <= _MAX_SHARED:
            labels = _shared_labels(tuple(labels.items()))
            owner, seen_by, conditions = map(first_copy, (owner, seen_by, conditions))
        detail = Detail(served, labels, path, created, shown_deleted, owner, time.monotonic())
    return Cluster(
        record.cluster if record else meta.cluster,
        meta.version,
        shared(status.phase),
        terminators,
        deleted=deleted,
        initializers=initializers,
        spec_terminators=spec_terminators,
        oversized=oversized,
        created=int(datetime.fromisoformat(meta.creation_timestamp).timestamp()) if meta.creation_timestamp else 0,
        migrating=kcp.MIGRATING_ANNOTATION in meta.annotations,
        inactive=any(meta.annotations.get(name) == "true" for name in kcp.INACTIVE_ANNOTATIONS),
        shard=shared(meta.annotations.get(kcp.SHARD_ANNOTATION, "")[:253]),
        owner_cluster=reuse(spec.owner.cluster[:63], record.parent if record else None) if spec.owner else "",
        owner_uid=reuse(spec.owner.uid[:63], record.uid if record else None) if spec.owner else "",
        record=record,
        unreadable=unreadable,
        conditions=conditions,
        audiences=seen_by,
        detail=detail,
        pause=parse_pause(meta.annotations.get(PAUSE_ANNOTATION)) if meta.cluster == kcp.SHARD_CLUSTER else None,
    )


@lru_cache(maxsize=256)
def _shared_labels(labels: tuple[tuple[str, str], ...]) -> dict[str, str]:
    """Siblings have the same labels, so nothing may change a cluster's in place."""
    return dict(labels)


def settled_copy(copies: Iterable[T], cluster_of: Callable[[T], Cluster]) -> T | None:
    """While a cluster moves, two shards have it. The copy that is not marked wins, or else the oldest.

    A tenant can have kcp make a namesake of another tenant's cluster on another shard, and that is always younger.
    Callers give the copies in the order of their shards' names, so that all replicas choose the same one.
    """
    return min(copies, key=lambda copy: (cluster_of(copy).migrating, cluster_of(copy).created), default=None)


def with_metadata(raw: bytes, **fields: object) -> bytes:
    document = decode(raw, dict[str, msgspec.Raw])
    metadata = decode(bytes(document["metadata"]), dict[str, msgspec.Raw])
    return msgspec.json.encode({**document, "metadata": {**metadata, **fields}})
