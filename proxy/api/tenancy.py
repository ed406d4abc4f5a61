"""What the gateway keeps of Workspaces and WorkspaceTypes."""

import re
from collections.abc import Iterator
from datetime import timedelta
from difflib import get_close_matches
from functools import lru_cache
from typing import Any, NamedTuple

import msgspec

from authz.content_rules import Rule
from proxy.api import kcp
from proxy.api.decoding import decode
from proxy.api.durations import parse_duration
from proxy.api.records import (
    DELETION_FINALIZER,
    HOLD_FINALIZER,
    KCP_FINALIZER,
    Record,
    RecordPool,
    TypeReference,
    UnreadableRecordError,
    is_signed,
    parse_record,
)
from proxy.api.sharing import reuse, shared
from routing.apierrors import excerpt
from routing.lifecycle import TERMINATING, Lifecycle
from routing.route import is_cluster

HOLD_ANNOTATION = "vwgate/hold-content"
INCLUDE_CHILDREN_ANNOTATION = "vwgate/include-children"
RETAIN_ANNOTATION = "vwgate/retain-for"
RETAIN_CHILDREN_ANNOTATION = "vwgate/retain-children-for"
STAGE_ANNOTATION = "vwgate/stage"
DEADLINE_ANNOTATION = "vwgate/deadline"
ON_DEADLINE_ANNOTATION = "vwgate/on-deadline"
RESTORED_ANNOTATION = "vwgate/restored-from"  # on a Workspace: the cluster whose archive filled it
_TYPE_ANNOTATIONS = (
    *(HOLD_ANNOTATION, INCLUDE_CHILDREN_ANNOTATION, RETAIN_ANNOTATION, RETAIN_CHILDREN_ANNOTATION),
    *(STAGE_ANNOTATION, DEADLINE_ANNOTATION, ON_DEADLINE_ANNOTATION, "vwgate/lift-holds"),
    *("vwgate/deletion-proposal", "vwgate/deletion-approval", "vwgate/deletion-override"),  # a type can be guarded
)

# Of one cluster's terminators, or of the types that one type extends. A tenant can store far more, and the time that
# it would take to work through those would be taken from everyone.
MAX_ENTRIES = 2048

_INTEGER = re.compile(r"[+-]?[0-9]{1,9}")
_MAX_UNKNOWN = 5
_MAX_VALUE = 100  # no readable value is this long, so a longer one need not be kept whole


class TenancyIdentity(NamedTuple):
    """What the gateway takes from the identity of the APIExport tenancy.kcp.io."""

    suffix: str  # that a wildcard list of Workspaces or WorkspaceTypes needs
    signing_key: bytes


def is_cluster_name(text: str) -> bool:
    """Only such a claim may be looked up. kcp would follow a path to a mount's URL, with the gateway's credential."""
    return is_cluster(text) and kcp.is_name(text)


class WorkspaceInfo(msgspec.Struct, frozen=True, gc=False):
    parent: str
    name: str
    version: int
    cluster: str  # that it speaks for; empty until it is scheduled, for a mount, and for a claim that nothing proves
    finalizers: tuple[str, ...]
    deleted: str  # its deletionTimestamp
    uid: str = ""
    type: TypeReference | None = None
    shard: str = ""  # of its cluster, as kcp has noted it
    terminators: tuple[str, ...] = ()  # kcp's copy from the cluster, which the workspace's own admin cannot edit
    record: Record | None = None  # which the gateway signed for this Workspace
    unreadable: str = ""  # why its record cannot be read
    ready: bool = False  # kcp has scheduled it, and it waits for nothing but initializers
    has_owners: bool = False  # so the garbage collector may delete it
    # What kcp acts on. Without the admission policies, a tenant can make both name any cluster.
    claim: str = ""  # spec.cluster, which nobody can change once it is set
    choice: str = ""  # the annotation that kcp goes by while it schedules the Workspace
    mount: bool = False  # since its creation, so it has never had a cluster
    spec_as_created: bool = False  # only system:masters can create a Workspace that has spec.cluster
    unsigned: Record | None = None  # which an earlier release or a tenant wrote
    remembered: bool = False  # `record` is from an earlier version of the Workspace, and must be written again
    restored_from: str = ""  # a tenant can write it, so it may only keep more archives

    @property
    def leads_to(self) -> str:
        """The cluster at its path. Callers go there with their own rights, so as at kcp a claim is enough."""
        return self.claim if is_cluster_name(self.claim) and not self.mount else ""

    @property
    def path(self) -> str:
        return kcp.tenancy_path(self.parent, "workspaces", self.name)

    @property
    def key(self) -> str:
        """Its cluster's name, or while it has none, something that cannot be one."""
        return self.cluster or f"{self.parent}/{self.name}"

    @property
    def has_own_finalizer(self) -> bool:
        return DELETION_FINALIZER in self.finalizers or HOLD_FINALIZER in self.finalizers

    @property
    def kcp_waits(self) -> bool:
        """kcp leaves a deleted Workspace's cluster alone only while it has kcp's own finalizer and another."""
        return KCP_FINALIZER in self.finalizers and len(set(self.finalizers)) > 1


class _Reference(msgspec.Struct):
    name: str = ""
    path: str = ""


class _WorkspaceSpec(msgspec.Struct):
    cluster: str = ""
    mount: Any = None
    type: _Reference | None = None


class _WorkspaceStatus(msgspec.Struct):
    phase: str = ""
    initializers: tuple[str, ...] | None = None
    terminators: tuple[str, ...] | None = None


class _WorkspaceMeta(kcp.Meta):
    owner_references: tuple[msgspec.Raw, ...] | None = None
    generation: int = 0


class _WorkspaceObject(kcp.Object):
    metadata: _WorkspaceMeta
    spec: _WorkspaceSpec = msgspec.field(default_factory=_WorkspaceSpec)
    status: _WorkspaceStatus = msgspec.field(default_factory=_WorkspaceStatus)


def parse_workspace(raw: bytes, key: bytes | None = None, pool: RecordPool | None = None) -> WorkspaceInfo:
    """Without the gateway's signature, its `cluster` is only a claim. `ownership.confirmed` checks that.

    A command has no `key`, and takes the record as it is.
    """
    found = decode(raw, _WorkspaceObject)
    meta, spec = found.metadata, found.spec
    mount = spec.mount is not None and spec.type is None  # kcp lets a tenant add spec.mount, and not remove a type
    record, unreadable = None, ""
    try:
        record = None if mount else parse_record(meta.annotations, spec.cluster, pool=pool)
    except UnreadableRecordError as error:
        unreadable = str(error)
    signed = record is not None and (key is None or (record.uid == meta.uid and is_signed(meta.annotations, key)))
    claim = record.cluster if record else spec.cluster[:253]
    return WorkspaceInfo(
        reuse(shared(meta.cluster), record.parent if record else None),
        reuse(meta.name, record.name if record else None),
        meta.version,
        "" if mount else claim,
        shared(meta.finalizers),
        meta.deletion_timestamp or "",
        reuse(meta.uid, record.uid if record else None),
        _reference(spec.type.path or meta.cluster, spec.type.name) if spec.type else None,
        shared(meta.annotations.get(kcp.SHARD_ANNOTATION, "")[:253]),
        shared((found.status.terminators or ())[:MAX_ENTRIES]),
        record if signed else None,
        unreadable,
        found.status.phase == "Ready" or bool(found.status.initializers),
        has_owners=bool(meta.owner_references),
        claim=claim,
        choice=reuse(meta.annotations.get(kcp.CLUSTER_CHOICE_ANNOTATION, "")[:253], claim),
        mount=mount,
        spec_as_created=0 < meta.generation <= 1 + bool(meta.deletion_timestamp),  # a deletion raises it too
        unsigned=None if signed else record,
        restored_from=meta.annotations.get(RESTORED_ANNOTATION, "")[:253],
    )


class WorkspaceType(msgspec.Struct, frozen=True):
    """The annotations are kept as they were written, since one that cannot be read must still have an effect."""

    entry: str  # the terminator or initializer that it contributes
    version: int = 0
    extends: tuple[TypeReference, ...] = ()
    hold_annotation: str | None = None
    retain_annotation: str | None = None
    stage_annotation: str = "0"
    deadline_annotation: str | None = None
    on_deadline_annotation: str = "alert"
    include_children_annotation: str = "false"
    terminator_rules: tuple[Rule, ...] = ()
    initializer_rules: tuple[Rule, ...] = ()
    retain_children_annotation: str | None = None
    unknown_annotations: tuple[str, ...] = ()
    uid: str = ""

    @property
    def holds(self) -> bool:
        return self.hold_annotation not in (None, "false")

    @property
    def includes_children(self) -> bool:
        return self.holds and self.include_children_annotation != "false"

    @property
    def policy(self) -> "WorkspaceType":
        """Only what bears on deletions, for comparing two versions."""
        return msgspec.structs.replace(self, version=0, uid="", terminator_rules=(), initializer_rules=())

    @property
    def stage(self) -> int | None:
        """None if it cannot be read."""
        return int(self.stage_annotation) if _INTEGER.fullmatch(self.stage_annotation) else None

    @property
    def deadline(self) -> timedelta | None:
        """None if it has none, or one that cannot be read."""
        return parse_duration(self.deadline_annotation or "")

    @property
    def releases_at_deadline(self) -> bool:
        return self.on_deadline_annotation == "release"

    def problems(self) -> Iterator[str]:
        yield from self.unreadable_annotations()
        for key in self.unknown_annotations:
            advice = "".join(f"; did you mean {close}?" for close in get_close_matches(key, _TYPE_ANNOTATIONS, 1, 0.8))
            yield f"WorkspaceType {self.entry} has the unknown annotation {excerpt(key)}, which has no effect{advice}"

    def unreadable_annotations(self) -> Iterator[str]:
        """Each with its effect and its remedy."""
        duration = "write a duration such as 2h or 7d"
        checks = (
            (HOLD_ANNOTATION, self.hold_annotation, self.hold_annotation in ("true", "false"),
             'it holds all the same; write "true" or "false"'),
            (INCLUDE_CHILDREN_ANNOTATION, self.include_children_annotation,
             self.include_children_annotation in ("true", "false"),
             'it includes them all the same; write "true" or "false"'),
            (RETAIN_ANNOTATION, self.retain_annotation, parse_duration(self.retain_annotation or "") is not None,
             f"deleted workspaces stay retained; {duration}"),
            (RETAIN_CHILDREN_ANNOTATION, self.retain_children_annotation,
             parse_duration(self.retain_children_annotation or "") is not None,
             f"workspaces that are deleted below it stay retained; {duration}"),
            (STAGE_ANNOTATION, self.stage_annotation, self.stage is not None,
             "no further holder gets its turn; write an integer"),
            (DEADLINE_ANNOTATION, self.deadline_annotation, self.deadline is not None,
             f"the terminator has no deadline; {duration}"),
            (ON_DEADLINE_ANNOTATION, self.on_deadline_annotation, self.on_deadline_annotation in ("alert", "release"),
             "the terminator is never skipped; write alert or release"),
        )  # fmt: skip
        for key, value, readable, effect in checks:
            if value is not None and not readable:
                yield f"WorkspaceType {self.entry} has {key}: {excerpt(value)}, so {effect}"

    def rules(self, lifecycle: Lifecycle) -> tuple[Rule, ...]:
        return self.terminator_rules if lifecycle is TERMINATING else self.initializer_rules


class _Extend(msgspec.Struct):
    bases: tuple[_Reference, ...] | None = msgspec.field(default=None, name="with")


class _TypeSpec(msgspec.Struct, rename="camel"):
    extend: _Extend | None = None
    terminator_permissions: msgspec.Raw = msgspec.Raw(b"[]")
    initializer_permissions: msgspec.Raw = msgspec.Raw(b"[]")


class _TypeObject(kcp.Object):
    spec: _TypeSpec = msgspec.field(default_factory=_TypeSpec)


def parse_type(raw: bytes) -> WorkspaceType:
    found = decode(raw, _TypeObject)
    meta, spec = found.metadata, found.spec
    values = {key: value[:_MAX_VALUE] for key, value in meta.annotations.items() if key.startswith("vwgate/")}
    bases = (spec.extend.bases if spec.extend else None) or ()
    return WorkspaceType(
        f"{meta.cluster}:{meta.name}",
        meta.version,
        tuple(_reference(base.path or meta.cluster, base.name) for base in bases[: MAX_ENTRIES + 1]),
        values.get(HOLD_ANNOTATION),
        values.get(RETAIN_ANNOTATION),
        values.get(STAGE_ANNOTATION, "0"),
        values.get(DEADLINE_ANNOTATION),
        values.get(ON_DEADLINE_ANNOTATION, "alert"),
        values.get(INCLUDE_CHILDREN_ANNOTATION, "false"),
        _parse_rules(spec.terminator_permissions),
        _parse_rules(spec.initializer_permissions),
        values.get(RETAIN_CHILDREN_ANNOTATION),
        tuple(sorted(values.keys() - _TYPE_ANNOTATIONS)[:_MAX_UNKNOWN]),
        meta.uid,
    )


def _parse_rules(raw: msgspec.Raw) -> tuple[Rule, ...]:
    """Rules that cannot be read allow nothing. Having no rules at all would mean acting as the owner."""
    try:
        return decode(bytes(raw), tuple[Rule, ...])
    except msgspec.ValidationError:
        return (Rule(),)


_reference = lru_cache(maxsize=1024)(TypeReference)
