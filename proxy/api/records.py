"""The record that the gateway keeps on each protected Workspace, and copies to its LogicalCluster.

The Workspace's record is the authority, since it is in the parent. The copy tells every replica which terminators may
see the cluster, and takes over if the Workspace is removed by force. The workspace's own admin can write to the
LogicalCluster, so the copy is signed. docs/records.md describes the format.
"""

import hashlib
import hmac
from collections.abc import Mapping
from datetime import datetime
from enum import StrEnum
from typing import Any, NamedTuple

import msgspec

from proxy.api.decoding import decode

VERSION = 2  # version 1 was the finalizer vwgate/hold and the condition ContentHeld alone

RECORD_ANNOTATION = "vwgate/record"
SIGNATURE_ANNOTATION = "vwgate/record-signature"  # on a LogicalCluster
PARENT_LABEL = "vwgate/parent"  # on a LogicalCluster, so that those without a Workspace can be listed
STATUS_ANNOTATION = "vwgate/status"  # on a Workspace: the record in a sentence, for kubectl describe

POLICY_LABEL = "vwgate/policy"
POLICY_BINDING = "vwgate-workspaces"  # while it exists in root, every Workspace is protected

DELETION_FINALIZER = "vwgate/deletion"
HOLD_FINALIZER = "vwgate/hold"  # the only one that a version 1 replica knows, and removes by its own rules
OWN_FINALIZERS = (HOLD_FINALIZER, DELETION_FINALIZER)
KCP_FINALIZER = "core.kcp.io/logicalcluster"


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


class Record(msgspec.Struct, frozen=True, kw_only=True, rename="camel", omit_defaults=True, forbid_unknown_fields=True):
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

    manifest: dict[str, Any] | None = None  # only in the copy, during an undelete: the Workspace to create again

    @property
    def keeps_content(self) -> bool:
        return self.state not in (State.RELEASED, State.LOST)

    def encode(self) -> str:
        return msgspec.json.encode(self, order="deterministic").decode()


def sign(key: bytes, text: str) -> str:
    return hmac.new(key, text.encode(), hashlib.sha256).hexdigest()


class UnreadableRecordError(ValueError):
    """The record is damaged or forged, or a later release wrote it."""


def parse_record(annotations: Mapping[str, str], cluster: str, key: bytes | None = None) -> Record | None:
    """A record counts only for the cluster that it names, so one that was copied with a manifest is ignored.

    With a key, it must also have that key's signature.
    """
    text = annotations.get(RECORD_ANNOTATION)
    if text is None:
        return None
    if key and not hmac.compare_digest(sign(key, text).encode(), annotations.get(SIGNATURE_ANNOTATION, "").encode()):
        raise UnreadableRecordError(f"annotation {RECORD_ANNOTATION} does not have the gateway's signature")
    try:
        record = decode(text.encode(), Record)
    except (msgspec.DecodeError, UnicodeError) as error:
        raise UnreadableRecordError(f"annotation {RECORD_ANNOTATION} cannot be read: {str(error)[:200]}") from None
    if record.version != VERSION:
        raise UnreadableRecordError(f"annotation {RECORD_ANNOTATION} has version {record.version}, not {VERSION}")
    times = (record.changed_at, record.since, record.deleted_at, record.retained_until, *record.turns.values())
    if any(moment and moment.tzinfo is None for moment in times):
        raise UnreadableRecordError(f"annotation {RECORD_ANNOTATION} has a time without a zone")
    return record if record.cluster == cluster else None
