"""Where one workspace stands, as `status` and `why` report it. The gateway and the commands share this. No I/O."""

from collections.abc import Mapping, Sequence
from datetime import datetime
from enum import StrEnum
from typing import Literal, NamedTuple

import msgspec

from proxy.api import kcp
from proxy.api.durations import seconds_since, timestamp
from proxy.api.records import HOLD_FINALIZER, KCP_FINALIZER, OWN_FINALIZERS, Record, State
from proxy.api.summary import NOT_FROZEN
from proxy.api.tenancy import WorkspaceInfo, WorkspaceType
from proxy.reports.observed_pair import ObservedPair, clipped
from routing.apierrors import excerpt
from routing.lifecycle import INITIALIZING, TERMINATING

_SWEEP_FINALIZER = "core.kcp.io/logicalcluster-deletion"
# kcp and the gateway remove these by themselves, once the holds, the terminators and the sweep are done.
MANAGED_FINALIZERS = (KCP_FINALIZER, _SWEEP_FINALIZER, "kcp.io/has-terminators", *OWN_FINALIZERS)


class Progress(StrEnum):
    """The record's state, corrected by what kcp has done. A record can trail the facts, or be missing."""

    LIVING = "Living"
    INITIALIZING = "Initializing"
    PENDING = "Pending"  # deleted and protected, and no gateway has acted on that yet
    UNREADABLE = "Unreadable"
    RETAINED = "Retained"
    UNDELETING = "Undeleting"
    HELD = "Held"
    WAITING_FOR_CHILDREN = "WaitingForChildren"
    RELEASED = "Released"  # the gateway does not hold it, and kcp has not begun to sweep it
    SWEEPING = "Sweeping"
    LOST = "Lost"


class Turn(msgspec.Struct, rename="camel"):
    """One terminator's place in the order."""

    name: str
    path: str
    holds: bool
    turn: Literal["now", "later", "atSweep"]
    since: str = ""
    stage: int | None = None
    deadline: str = ""
    on_deadline: str = ""
    overdue: bool = False


class RetainingType(msgspec.Struct, rename="camel"):
    name: str
    path: str
    retain_for: str


class CoveringHold(msgspec.Struct):
    """A legal hold, and the workspace that it is on."""

    path: str
    cluster: str
    reason: str
    by: str
    at: str
    freeze: bool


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

    state: Progress
    turns: list[Turn]
    released: list[str]
    skipped: list[str]
    retained_until: str
    retained_by: list[RetainingType]
    can_undelete: bool
    purged: bool
    legal_holds: list[CoveringHold]  # on it and above it
    under_legal_hold: bool  # also for a hold below it, once it is deleted
    frozen: bool
    deleted_ancestor: str  # the path of the nearest
    forced_away: bool
    inactive: bool
    unverified: bool  # this rests on a copy of the record that the workspace's own admin could have forged
    problems: list[str]
    conditions: list[dict[str, str]]
    type_paths: dict[str, str]

    postponed: bool = False  # its retention ended while no gateway watched, so retained_until is a later end
    unconfirmed: str = ""  # which cluster its Workspace claims in vain, and the remedy
    place: str = ""  # its parent's cluster and its name there, if only its Workspace says which cluster it has

    @property
    def address(self) -> str:
        """What to call it in a command. A Workspace's word alone could lead to another tenant's cluster."""
        return self.place or self.cluster

    def readable(self, entry: str) -> str:
        return self.type_paths.get(entry, entry)


class Surroundings(NamedTuple):
    path: str
    ancestors: Sequence[tuple[str, Record]] = ()  # the records above it and their paths, the parent's first
    types: Mapping[str, WorkspaceType] = {}
    type_paths: Mapping[str, str] = {}


_KEPT = (Progress.RETAINED, Progress.HELD)
_SWEPT = (Progress.SWEEPING, Progress.LOST)


def progress_of(pair: ObservedPair) -> Progress:
    workspace, cluster, record = pair.workspace, pair.cluster, pair.record
    if not pair.is_deleted:
        initializing = cluster is not None and cluster.phase == INITIALIZING.phase
        return Progress.INITIALIZING if initializing else Progress.LIVING
    if pair.is_swept:
        return Progress.LOST if record and _was_owed(record) else Progress.SWEEPING
    if pair.unreadable:
        return Progress.UNREADABLE
    if record and record.state is not State.LIVING:
        return Progress(record.state.value)
    if _version_1_holders(pair):
        return Progress.HELD
    return Progress.PENDING if workspace is None or workspace.has_own_finalizer else Progress.RELEASED


def _was_owed(record: Record) -> bool:
    """Whether a sweep is a loss, even if no gateway has written that down yet."""
    if not record.keeps_content:
        return record.state is State.LOST
    retains = record.retention and not (record.retention_ended or record.purged or record.with_parent)
    return bool(record.holders or record.legal_holds or record.under_legal_hold or retains)


def _version_1_holders(pair: ObservedPair) -> list[str]:
    protected = pair.workspace is None or HOLD_FINALIZER in pair.workspace.finalizers
    return pair.holders_in_condition if protected and pair.record is None else []


def row_of(pair: ObservedPair, around: Surroundings, now: datetime) -> Row:
    workspace, cluster, record = pair.workspace, pair.cluster, pair.record
    state, deleted = progress_of(pair), pair.is_deleted
    since = pair.deleted_at if deleted else pair.particulars.created
    phase = cluster.phase if cluster else ""
    finalizers = [*(workspace.finalizers if workspace else ()), *pair.particulars.finalizers] if deleted else []
    turns = _turns(pair, state, around, now)
    holds = _legal_holds([*([(around.path, record)] if record else ()), *around.ancestors])
    retention = record.retention if record and state is not Progress.SWEEPING else {}
    under_legal_hold = state not in _SWEPT and bool(holds or (record and record.under_legal_hold))
    problems = [*filter(None, [pair.unreadable]), *(record.problems if record else ())]
    if record and record.frozen and phase == kcp.INACTIVE_PHASE:
        problems.append(NOT_FROZEN)
    problems += (problem for known in around.types.values() for problem in known.problems())
    return Row(
        path=around.path,
        cluster=cluster.name if cluster else workspace.cluster if workspace else "",
        shard=(cluster.shard if cluster else "") or (workspace.shard if workspace else ""),
        phase=phase if phase == "Deleting" or not deleted else TERMINATING.phase,
        since=since,
        age_seconds=int(seconds_since(since)),
        terminators=[turn.name for turn in turns] if deleted else [],
        initializers=[*cluster.initializers] if cluster and not deleted else [],
        content_held_for=[turn.name for turn in turns if turn.holds] if state in _KEPT else [],
        finalizers=[clipped(name) for name in finalizers if name not in MANAGED_FINALIZERS],
        sweeping=bool(cluster and cluster.deleted) and _SWEEP_FINALIZER in finalizers,
        state=state,
        turns=turns,
        released=[*record.released] if record else [],
        skipped=[*record.skipped] if record else [],
        retained_until=timestamp(record.retained_until) if record and record.retained_until else "",
        retained_by=[
            RetainingType(name, around.type_paths.get(name, name), value) for name, value in retention.items()
        ],
        can_undelete=state is Progress.RETAINED and _can_undelete(record, around),
        purged=bool(record and record.purged),
        legal_holds=holds,
        under_legal_hold=under_legal_hold,
        frozen=phase == kcp.FROZEN_PHASE if cluster else bool(record and record.frozen),
        deleted_ancestor=_deleted_ancestor(around),
        forced_away=pair.is_forced_away,
        inactive=bool(cluster and cluster.inactive),
        unverified=workspace is None and record is not None and not pair.verified,
        problems=[*dict.fromkeys(clipped(problem, 512) for problem in problems)][:20],
        conditions=[condition._asdict() for condition in pair.particulars.conditions],
        type_paths={entry: path for entry, path in around.type_paths.items() if path != entry},
        postponed=state is Progress.RETAINED and bool(record and record.postponed),
        unconfirmed=_unconfirmed(workspace) if workspace and pair.is_unconfirmed else "",
        place=":".join(pair.place) if workspace and not cluster else "",
    )


def _turns(pair: ObservedPair, state: Progress, around: Surroundings, now: datetime) -> list[Turn]:
    record, cluster = pair.record, pair.cluster
    holders = set(record.holders if record else _version_1_holders(pair))
    begun: Mapping[str, str] = {}
    if state is Progress.SWEEPING and cluster and not cluster.deleted:  # no endpoint shows it yet
        holders = set()
    elif state in _SWEPT:
        holders, begun = set(), dict.fromkeys(pair.terminators, cluster.deleted if cluster else "")
    elif state is Progress.HELD and record:
        begun = {name: timestamp(since) for name, since in record.turns.items()}
    elif state is Progress.HELD:
        begun = dict.fromkeys(holders, pair.deleted_at)

    turns, overdue = [], set(record.overdue if record else ())
    for name in pair.terminators:
        turn = Turn(name, around.type_paths.get(name, name), name in holders, "later" if name in holders else "atSweep")
        if name in begun:
            turn.turn, turn.since, turn.overdue = "now", begun[name], name in overdue
        if record and turn.holds:  # for a user who may not read the type
            turn.stage = record.stages.get(name, 0)
        if known := around.types.get(name):
            turn.stage = known.stage if turn.holds else None
            if known.deadline is not None and turn.since:
                due = datetime.fromisoformat(turn.since) + known.deadline
                turn.deadline, turn.overdue = timestamp(due), turn.overdue or due <= now
                turn.on_deadline = "release" if known.releases_at_deadline else "alert"
        turns.append(turn)
    return turns


def _legal_holds(records: Sequence[tuple[str, Record]]) -> list[CoveringHold]:
    return [
        CoveringHold(path, record.cluster, clipped(hold.reason, 512), clipped(hold.by), timestamp(hold.at), hold.freeze)
        for path, record in records
        for hold in record.legal_holds
    ]


def _deleted_ancestor(around: Surroundings) -> str:
    deleted = (path for path, record in around.ancestors if record.state not in (State.LIVING, State.UNDELETING))
    return next(deleted, "")


def _can_undelete(record: Record | None, around: Surroundings) -> bool:
    """The time does not tell, since a pause or a postponement keeps a retention from ending."""
    return not (record is None or record.retention_ended or record.purged or _deleted_ancestor(around))


def _unconfirmed(workspace: WorkspaceInfo) -> str:
    claim = f"its Workspace claims the cluster {excerpt(workspace.claim or workspace.choice)}"
    removal = "remove all of the Workspace's finalizers in one write, and only then delete it"
    if workspace.mount:
        return f"{claim}, although it is a mount and has none; as system:masters, {removal}"
    return (
        f"{claim}, which does not name it as its owner; as system:masters, if that cluster is truly its own, set "
        f"spec.owner.uid of the LogicalCluster to {workspace.uid}, and otherwise {removal}"
    )
