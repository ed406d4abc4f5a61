"""Where one workspace stands, as `status` and `why` report it. The gateway and the commands share this. No I/O."""

from collections.abc import Mapping, Sequence
from datetime import datetime
from enum import StrEnum
from typing import Literal, NamedTuple

import msgspec

from proxy.api import kcp
from proxy.api.durations import seconds_since, timestamp
from proxy.api.records import HOLD_FINALIZER, KCP_FINALIZER, OWN_FINALIZERS, Record, State
from proxy.api.tenancy import WorkspaceType
from proxy.client.subject import Subject, clipped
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

    def readable(self, entry: str) -> str:
        return self.type_paths.get(entry, entry)


class Surroundings(NamedTuple):
    path: str
    ancestors: Sequence[tuple[str, Record]] = ()  # the records above it and their paths, the parent's first
    types: Mapping[str, WorkspaceType] = {}
    type_paths: Mapping[str, str] = {}


_KEPT = (Progress.RETAINED, Progress.HELD)
_SWEPT = (Progress.SWEEPING, Progress.LOST)


def progress_of(subject: Subject) -> Progress:
    workspace, cluster, record = subject.workspace, subject.cluster, subject.record
    if not subject.is_deleted:
        initializing = cluster is not None and cluster.phase == INITIALIZING.phase
        return Progress.INITIALIZING if initializing else Progress.LIVING
    if subject.is_swept:
        return Progress.LOST if record and _was_owed(record) else Progress.SWEEPING
    if subject.unreadable:
        return Progress.UNREADABLE
    if record and record.state is not State.LIVING:
        return Progress(record.state.value)
    if _version_1_holders(subject):
        return Progress.HELD
    return Progress.PENDING if workspace is None or workspace.has_own_finalizer else Progress.RELEASED


def _was_owed(record: Record) -> bool:
    """Whether a sweep is a loss, even if no gateway has written that down yet."""
    if not record.keeps_content:
        return record.state is State.LOST
    retains = record.retention and not (record.retention_ended or record.purged or record.with_parent)
    return bool(record.holders or record.legal_holds or record.under_legal_hold or retains)


def _version_1_holders(subject: Subject) -> list[str]:
    protected = subject.workspace is None or HOLD_FINALIZER in subject.workspace.finalizers
    return subject.holders_in_condition if protected and subject.record is None else []


def row_of(subject: Subject, around: Surroundings, now: datetime) -> Row:
    workspace, cluster, record = subject.workspace, subject.cluster, subject.record
    state, deleted = progress_of(subject), subject.is_deleted
    since = subject.deleted_at if deleted else subject.particulars.created
    phase = cluster.phase if cluster else ""
    finalizers = [*(workspace.finalizers if workspace else ()), *subject.particulars.finalizers] if deleted else []
    turns = _turns(subject, state, around, now)
    holds = _legal_holds([*([(around.path, record)] if record else ()), *around.ancestors])
    retention = record.retention if record and state is not Progress.SWEEPING else {}
    under_legal_hold = state not in _SWEPT and bool(holds or (record and record.under_legal_hold))
    problems = [*filter(None, [subject.unreadable]), *(record.problems if record else ())]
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
        can_undelete=state is Progress.RETAINED and _can_undelete(record, around, now),
        purged=bool(record and record.purged),
        legal_holds=holds,
        under_legal_hold=under_legal_hold,
        frozen=phase == kcp.FROZEN_PHASE if cluster else bool(record and record.frozen),
        deleted_ancestor=_deleted_ancestor(around),
        forced_away=subject.is_forced_away,
        inactive=bool(cluster and cluster.inactive),
        unverified=workspace is None and record is not None and not subject.verified,
        problems=[*dict.fromkeys(clipped(problem, 512) for problem in problems)][:20],
        conditions=[condition._asdict() for condition in subject.particulars.conditions],
        type_paths={entry: path for entry, path in around.type_paths.items() if path != entry},
    )


def _turns(subject: Subject, state: Progress, around: Surroundings, now: datetime) -> list[Turn]:
    record, cluster = subject.record, subject.cluster
    holders = set(record.holders if record else _version_1_holders(subject))
    begun: Mapping[str, str] = {}
    if state is Progress.SWEEPING and cluster and not cluster.deleted:  # no endpoint shows it yet
        holders = set()
    elif state in _SWEPT:
        holders, begun = set(), dict.fromkeys(subject.terminators, cluster.deleted if cluster else "")
    elif state is Progress.HELD and record:
        begun = {name: timestamp(since) for name, since in record.turns.items()}
    elif state is Progress.HELD:
        begun = dict.fromkeys(holders, subject.deleted_at)

    turns, overdue = [], set(record.overdue if record else ())
    for name in subject.terminators:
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


def _can_undelete(record: Record | None, around: Surroundings, now: datetime) -> bool:
    if record is None or record.retention_ended or record.purged or _deleted_ancestor(around):
        return False
    return record.under_legal_hold or record.retained_until is None or now < record.retained_until
