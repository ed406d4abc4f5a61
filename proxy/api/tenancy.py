"""What the gateway keeps of Workspaces and WorkspaceTypes."""

from functools import lru_cache
from typing import Any

import msgspec

from authz.content_rules import Rule
from proxy.api import kcp
from routing.lifecycle import TERMINATING, Lifecycle

HOLD_ANNOTATION = "vwgate/hold-content"
HOLD_FINALIZER = "vwgate/hold"


class WorkspaceInfo(msgspec.Struct, frozen=True, gc=False):
    parent: str
    name: str
    version: int
    cluster: str  # empty until it is scheduled, and for a mount
    finalizers: tuple[str, ...]
    deleted: str  # its deletionTimestamp

    @property
    def path(self) -> str:
        return kcp.tenancy_path(self.parent, "workspaces", self.name)


class _WorkspaceSpec(msgspec.Struct):
    cluster: str = ""
    mount: Any = None


class _Workspace(kcp.Object):
    spec: _WorkspaceSpec = msgspec.field(default_factory=_WorkspaceSpec)


def parse_workspace(raw: bytes) -> WorkspaceInfo:
    found = msgspec.json.decode(raw, type=_Workspace)
    meta = found.metadata
    # kcp lets only its own controllers set spec.cluster, except on a mount, where a tenant could name any cluster.
    cluster = "" if found.spec.mount is not None else found.spec.cluster
    return WorkspaceInfo(
        meta.cluster, meta.name, meta.version, cluster, shared(meta.finalizers), meta.deletion_timestamp or ""
    )


class WorkspaceType(msgspec.Struct, frozen=True):
    entry: str  # the terminator or initializer that it contributes
    hold_annotation: str | None
    terminator_rules: tuple[Rule, ...]
    initializer_rules: tuple[Rule, ...]

    @property
    def holds(self) -> bool:
        return self.hold_annotation == "true"

    @property
    def misspelt(self) -> bool:
        return self.hold_annotation not in (None, "true", "false")

    def rules(self, lifecycle: Lifecycle) -> tuple[Rule, ...]:
        return self.terminator_rules if lifecycle is TERMINATING else self.initializer_rules


class _TypeSpec(msgspec.Struct, rename="camel"):
    terminator_permissions: tuple[Rule, ...] = ()
    initializer_permissions: tuple[Rule, ...] = ()


class _Type(kcp.Object):
    spec: _TypeSpec = msgspec.field(default_factory=_TypeSpec)


def parse_type(raw: bytes) -> WorkspaceType:
    found = msgspec.json.decode(raw, type=_Type)
    return WorkspaceType(
        f"{found.metadata.cluster}:{found.metadata.name}",
        found.metadata.annotations.get(HOLD_ANNOTATION),
        found.spec.terminator_permissions,
        found.spec.initializer_permissions,
    )


@lru_cache(maxsize=1024)
def shared(names: tuple[str, ...]) -> tuple[str, ...]:
    """One copy of a list that thousands of records repeat."""
    return names
