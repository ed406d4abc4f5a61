"""All that the policy may know about one workspace at one moment."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from datetime import datetime, timedelta
from enum import Enum, Flag, auto
from typing import Any, NamedTuple

from proxy.api.logicalcluster import Cluster
from proxy.api.ownership import current_record
from proxy.api.records import Record
from proxy.api.tenancy import WorkspaceInfo, WorkspaceType


class Evidence(Flag):
    """The facts that must have been read from kcp just now, and not from the cache, before a step is taken."""

    NONE = 0
    OBJECTS = auto()  # the LogicalCluster, and after it the Workspace
    TYPES = auto()
    DESCENDANTS = auto()
    ANCESTORS = auto()
    PAUSE = auto()
    ALL = OBJECTS | TYPES | DESCENDANTS | ANCESTORS | PAUSE


class Presence(Enum):
    PRESENT = auto()
    REMOVED = auto()  # its workspace lives, and does not have it
    SWEPT = auto()  # it went with its workspace, which says nothing about its owner's wishes
    UNKNOWN = auto()  # its shard has not been read


class TypeFacts(NamedTuple):
    presence: Presence
    current: WorkspaceType | None = None
    recent: tuple[WorkspaceType, ...] = ()  # earlier versions that held or retained within the lift delay
    settles_in: float = 0.0  # seconds until it has been unchanged for the lift delay

    @property
    def versions(self) -> tuple[WorkspaceType, ...]:
        return (self.current, *self.recent) if self.current else self.recent

    @property
    def holds(self) -> bool:
        return any(version.holds for version in self.versions)

    @property
    def settled(self) -> bool:
        """Whether what it now says, or its absence, is its owner's wish and no passing accident."""
        return self.presence in (Presence.PRESENT, Presence.REMOVED) and self.settles_in <= 0


class Lineage(NamedTuple):
    """A workspace's type, and all that this extends."""

    entries: tuple[str, ...] = ()
    complete: bool = True  # each of them was found
    unknown: bool = False  # one of them may be on a shard that has not been read, or they are too many


class ChildFacts(NamedTuple):
    shard: str  # of its cluster
    protected: bool
    finished: bool  # it is deleted, and neither the gateway nor a terminator has more to do for it


class Descendant(NamedTuple):
    record: Record | None
    lineage: Lineage
    goes_with_it: bool  # neither it nor a workspace in between was deleted earlier


class Times(NamedTuple):
    now: datetime  # by kcp's clock; for what begins now
    reached: datetime  # by both kcp's clock and this replica's; for whether an end has come
    watched_since: datetime  # this replica has seen the workspace's shards without a break from then on


@dataclass(frozen=True, kw_only=True, slots=True)
class Facts:
    times: Times
    workspace: WorkspaceInfo | None
    cluster: Cluster | None
    shard: str = ""  # on which the cluster is
    parent_shard: str = ""  # on which the Workspace is
    manifest: dict[str, Any] | None = None  # what an undelete would create; known with Evidence.OBJECTS
    seen_to_go: bool = False  # a watch brought the removal of its Workspace, so no restore of etcd took that
    name_taken: bool = False  # another Workspace has the name in the record
    disputed: bool = False  # with the Workspace, kcp would delete a cluster that is not known to be its own

    types: Mapping[str, TypeFacts] = field(default_factory=dict)  # every type that is named in these facts
    lineage: Lineage = field(default_factory=Lineage)
    lineage_above: Lineage = field(default_factory=Lineage)  # of all its ancestors together
    ancestors: tuple[Record | None, ...] = ()  # the parent's first
    children: tuple[ChildFacts, ...] = ()
    descendants: tuple[Descendant, ...] = ()  # gathered only once the workspace is deleted

    protect_all: bool | None = False  # for the admission policies or the history; None while that is not known
    lift_delay: timedelta = timedelta(seconds=30)
    paused: bool = False

    @property
    def now(self) -> datetime:
        return self.times.now

    @property
    def record(self) -> Record | None:
        return current_record(self.workspace, self.cluster)

    @property
    def living(self) -> bool:
        return self.workspace is not None and not self.workspace.deleted

    @property
    def swept(self) -> bool:
        """kcp has begun its sweep, or there is no cluster to sweep."""
        return self.cluster is None or bool(self.cluster.deleted)

    @property
    def unreadable(self) -> bool:
        return bool(self.workspace and self.workspace.unreadable) or bool(self.cluster and self.cluster.oversized)

    @property
    def types_in_doubt(self) -> bool:
        unread = any(known.presence is Presence.UNKNOWN for known in self.types.values())
        return unread or self.lineage.unknown or self.lineage_above.unknown


def terminators_of(workspace: WorkspaceInfo | None, cluster: Cluster | None) -> list[str]:
    """From every list that has them, since the workspace's own admin can empty those on the LogicalCluster."""
    record = current_record(workspace, cluster)
    names = [*(record.holders if record else ()), *(cluster.terminators if cluster else ())]
    if not (cluster and cluster.deleted):
        names += (*(cluster.spec_terminators if cluster else ()), *(workspace.terminators if workspace else ()))
    released = set(record.released) if record else set()
    return [name for name in dict.fromkeys(names) if name not in released]
