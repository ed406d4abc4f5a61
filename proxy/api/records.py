"""The record that the gateway keeps on each protected Workspace, and copies to its LogicalCluster.

The Workspace's record is the authority, since it is in the parent. The copy tells every replica which terminators may
see the cluster, and takes over if the Workspace is removed by force. Tenants can write to both objects, so both
records are signed. docs/reference/records.md describes the format.
"""

import hashlib
import hmac
from collections.abc import Mapping
from contextlib import suppress
from datetime import datetime, timedelta
from enum import StrEnum
from functools import lru_cache
from typing import Any, NamedTuple

import msgspec
from msgspec.structs import replace

from proxy.api.decoding import decode
from proxy.api.durations import parse_duration
from proxy.api.sharing import reuse, shared

VERSION = 2  # version 1 was the finalizer vwgate/hold and the condition ContentHeld alone

RECORD_ANNOTATION = "vwgate/record"
SIGNATURE_ANNOTATION = "vwgate/record-signature"
PARENT_LABEL = "vwgate/parent"  # on a LogicalCluster, so that those without a Workspace can be listed
STATUS_ANNOTATION = "vwgate/status"  # on a Workspace: the record in a sentence, for kubectl describe

POLICY_LABEL = "vwgate/policy"
POLICY_BINDING = "vwgate-workspaces"  # while it exists in root, every Workspace is protected

DELETION_FINALIZER = "vwgate/deletion"
HOLD_FINALIZER = "vwgate/hold"  # the only one that a version 1 replica knows, and removes by its own rules
OWN_FINALIZERS = (HOLD_FINALIZER, DELETION_FINALIZER)
KCP_FINALIZER = "core.kcp.io/logicalcluster"

_MAX_COMPACTED = 4096  # characters; the parts of a longer record are unlikely to be repeated
_NO_TURNS: dict[str, datetime] = {}


class State(StrEnum):
    LIVING = "Living"
    RETAINED = "Retained"
    UNDELETING = "Undeleting"
    HELD = "Held"
    WAITING_FOR_CHILDREN = "WaitingForChildren"
    RELEASED = "Released"  # kcp may sweep it
    LOST = "Lost"  # kcp swept it before it was released


class TypeReference(NamedTuple):
    path: str
    name: str


class LegalHold(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    reason: str
    by: str
    at: datetime
    freeze: bool = False
    unknown: dict[str, Any] | msgspec.UnsetType = msgspec.UNSET


class Record(
    msgspec.Struct, frozen=True, kw_only=True, rename="camel", omit_defaults=True, forbid_unknown_fields=True, gc=False
):
    """Parsed records are shared, and so are their dictionaries. Nothing may change one in place."""

    version: int
    changed_at: datetime  # rises with each write, so the later of two records is known

    cluster: str
    shard: str = ""
    parent: str  # the cluster that has the Workspace
    parent_shard: str = ""
    name: str  # of the Workspace
    uid: str = ""
    type: TypeReference | None = None
    child_shards: tuple[str, ...] = ()  # where the clusters of its protected children are

    state: State = State.LIVING
    since: datetime | None = None  # when it entered that state
    deleted_at: datetime | None = None
    with_parent: bool = False  # the gateway deletes it because its parent is deleted
    frozen: bool = False
    problems: tuple[str, ...] = ()  # annotations on its types that cannot be read

    holders: tuple[str, ...] = ()  # those that have not released
    stages: dict[str, int] = {}  # of the holders, other than 0; it outlasts their types
    inherited_by_children: tuple[str, ...] = ()  # holders with vwgate/include-children, released or not
    turns: dict[str, datetime] = {}  # the holders whose turn has come, and when it did
    released: tuple[str, ...] = ()
    overdue: tuple[str, ...] = ()
    skipped: tuple[str, ...] = ()  # released by the gateway at their deadlines

    retention: dict[str, str] = {}  # vwgate/retain-for, by type; once it is deleted, of its whole subtree
    retained_until: datetime | None = None
    retention_ended: bool = False  # from then on it cannot be undeleted
    purged: bool = False
    legal_holds: tuple[LegalHold, ...] = ()
    under_legal_hold: bool = False  # its deletion waits for a legal hold on it, on an ancestor or on a descendant
    steps: str = ""  # with --history: who has released, purged or undeleted it, or cleared a legal hold; encrypted

    manifest: dict[str, Any] | None = None  # only in the copy, during an undelete: the Workspace to create again
    unknown: dict[str, Any] | None = None  # the fields that a later release wrote, which are stored beside the others

    @property
    def keeps_content(self) -> bool:
        return self.state not in (State.RELEASED, State.LOST)

    @property
    def postponed(self) -> bool:
        """Whether it is retained past the end that its types asked for, because no gateway saw that end coming."""
        if self.state is not State.RETAINED or self.retention_ended or not (self.retained_until and self.deleted_at):
            return False
        asked = max(filter(None, map(parse_duration, self.retention.values())), default=timedelta())
        return self.retained_until > self.deleted_at + asked

    def encode(self) -> str:
        return msgspec.json.encode(_flattened(msgspec.to_builtins(self, order="deterministic"))).decode()


def _flattened(fields: dict[str, Any]) -> dict[str, Any]:
    if "legalHolds" in fields:
        fields["legalHolds"] = [*map(_flattened, fields["legalHolds"])]
    unknown: dict[str, Any] = fields.pop("unknown", None) or {}
    return fields | {key: value for key, value in unknown.items() if key not in fields}


def _decode(text: bytes) -> Record:
    """Keeps the fields that this release does not know. `version` rises when a reader must understand one."""
    with suppress(msgspec.ValidationError):
        if b'"unknown"' not in text:
            return decode(text, Record)
    fields = _set_apart(decode(text, dict[str, Any]), Record)
    holds = msgspec.convert(fields.get("legalHolds", []), list[dict[str, Any]])
    return msgspec.convert(fields | {"legalHolds": [_set_apart(hold, LegalHold) for hold in holds]}, Record)


def _set_apart(fields: dict[str, Any], kind: type[msgspec.Struct]) -> dict[str, Any]:
    known = {field.encode_name for field in msgspec.structs.fields(kind)} - {"unknown"}
    unknown = {key: value for key, value in fields.items() if key not in known}
    return {key: value for key, value in fields.items() if key in known} | ({"unknown": unknown} if unknown else {})


def as_living(record: Record) -> Record:
    """The record without what a deletion adds to it."""
    places = ("cluster", "shard", "parent", "parent_shard", "name", "uid", "type", "child_shards")
    protection = ("holders", "stages", "inherited_by_children", "retention", "legal_holds")
    kept = ("version", "changed_at", "unknown", *places, *protection)
    return Record(**{name: getattr(record, name) for name in kept})


def sign(key: bytes, text: str) -> str:
    return hmac.new(key, text.encode(), hashlib.sha256).hexdigest()


def is_signed(annotations: Mapping[str, str], key: bytes) -> bool:
    text, signature = annotations.get(RECORD_ANNOTATION), annotations.get(SIGNATURE_ANNOTATION)
    return bool(text and signature and hmac.compare_digest(sign(key, text).encode(), signature.encode()))


class UnreadableRecordError(ValueError):
    """The record is damaged or forged, or a later release wrote it."""


# The cache's latest record of each cluster. The Workspace and the LogicalCluster nearly always have equal ones, and
# then one object serves both.
RecordPool = dict[str, Record]


def parse_record(
    annotations: Mapping[str, str], cluster: str, key: bytes | None = None, pool: RecordPool | None = None
) -> Record | None:
    """A record counts only for the cluster that it names, so one that was copied with a manifest is ignored.

    With a key, it must also have that key's signature.
    """
    text = annotations.get(RECORD_ANNOTATION)
    if text is None:
        return None
    if key and not is_signed(annotations, key):
        raise UnreadableRecordError(f"annotation {RECORD_ANNOTATION} does not have the gateway's signature")
    try:
        record = _decode(text.encode())
    except (msgspec.DecodeError, UnicodeError) as error:
        raise UnreadableRecordError(f"annotation {RECORD_ANNOTATION} cannot be read: {str(error)[:200]}") from None
    if record.version != VERSION:
        raise UnreadableRecordError(f"annotation {RECORD_ANNOTATION} has version {record.version}, not {VERSION}")
    times = (record.changed_at, record.since, record.deleted_at, record.retained_until, *record.turns.values())
    if any(moment and moment.tzinfo is None for moment in times):
        raise UnreadableRecordError(f"annotation {RECORD_ANNOTATION} has a time without a zone")
    if record.cluster != cluster:
        return None
    if pool is None or len(text) > _MAX_COMPACTED or record.manifest is not None:
        return record
    known = pool.get(cluster)
    if known is not None and known == record:
        return known
    record = _compact(record, known or record)
    if known is None or known.changed_at <= record.changed_at:  # the copy is written later, and will catch up
        pool[record.cluster] = record
    return record


def _compact(record: Record, earlier: Record) -> Record:
    """An equal record in less memory: most of its parts are the same in thousands of others, or in its last version."""
    return replace(
        record,
        cluster=earlier.cluster,
        name=reuse(record.name, earlier.name),
        uid=reuse(record.uid, earlier.uid),
        shard=shared(record.shard),
        parent=shared(record.parent),
        parent_shard=shared(record.parent_shard),
        turns=record.turns or _NO_TURNS,
        **_common_parts(
            record.type,
            record.child_shards,
            record.holders,
            record.inherited_by_children,
            tuple(record.stages.items()),
            tuple(record.retention.items()),
        ),
    )


@lru_cache(maxsize=1024)
def _common_parts(
    reference: TypeReference | None,
    child_shards: tuple[str, ...],
    holders: tuple[str, ...],
    inherited: tuple[str, ...],
    stages: tuple[tuple[str, int], ...],
    retention: tuple[tuple[str, str], ...],
) -> dict[str, Any]:
    parts = {"type": reference, "child_shards": child_shards, "holders": holders, "inherited_by_children": inherited}
    return parts | {"stages": dict(stages), "retention": dict(retention)}
