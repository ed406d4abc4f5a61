"""What the facts about a workspace say of its deletion, for the history. No I/O."""

from collections.abc import Iterable, Iterator
from datetime import datetime
from typing import NamedTuple

from msgspec.structs import replace

from proxy.api import history
from proxy.api.history import GATEWAY_USER, Deletion, Outcome
from proxy.api.ownership import WorkspacePair
from proxy.api.records import OWN_FINALIZERS, LegalHold, Record, State
from proxy.deletion.policy.facts import Facts
from proxy.deletion.policy.steps import CreateWorkspace, DeleteCluster, Step, UpdateCopy, UpdateWorkspace


class Act(NamedTuple):
    """What a caller does to a deletion."""

    step: str
    by: str
    reason: str = ""
    terminator: str = ""


_HOLD_SET_AGAIN = Act("legal-hold-set", "")


def outline(pair: WorkspacePair, parent_path: str) -> Deletion | None:
    """Which deletion this is. None if the workspace is not deleted, or never had both a Workspace and a cluster."""
    workspace, cluster, record = pair.workspace, pair.cluster, pair.record
    place = workspace or record
    if not (place and place.cluster and place.uid):
        return None
    stamp = (workspace.deleted if workspace else "") or (cluster.deleted if cluster else "")
    moment = datetime.fromisoformat(stamp) if stamp else None
    if record and (moment or record.state is not State.LIVING):
        moment = record.deleted_at or moment or record.since
    if moment is None:
        return None
    return Deletion(
        path=f"{parent_path}:{place.name}",
        cluster=place.cluster,
        type=":".join(filter(None, place.type or ())),
        deleted_at=moment,
        uid=place.uid,
        parent=place.parent,
        with_parent=bool(record and record.with_parent),
    )


def lets_go(facts: Facts, step: Step | None) -> bool:
    """Whether the record may be gone after this step: with kcp's sweep, or since an undelete starts a new one."""
    if isinstance(step, UpdateWorkspace):
        protected = facts.workspace is not None and facts.workspace.has_own_finalizer
        return protected and set(OWN_FINALIZERS).isdisjoint(step.finalizers)
    return isinstance(step, DeleteCluster | CreateWorkspace)


def record_at(facts: Facts, step: Step | None) -> Record | None:
    """A write may fail, so the stored record counts. But no sweep is undone, and it may leave nothing to write to."""
    return step.record if facts.swept and isinstance(step, UpdateWorkspace | UpdateCopy) else facts.record


def deletion_of(
    facts: Facts, parent_path: str, acts: Iterable[history.Step], step: Step | None = None
) -> Deletion | None:
    """As it stands when `step` is taken. `acts` are those in the record."""
    deletion = outline(WorkspacePair(facts.workspace, facts.cluster), parent_path)
    if deletion is None or facts.unreadable:
        return None
    record, lifts = record_at(facts, step), lets_go(facts, step)
    outcome = {State.UNDELETING: Outcome.UNDELETED, State.LOST: Outcome.LOST}.get(record.state) if record else None
    if record is None or record.state is State.RELEASED:
        sweep_seen = facts.swept if record else bool(facts.cluster and facts.cluster.deleted)
        if not (lifts or sweep_seen):
            return None  # another replica may have stored its lift
        outcome = Outcome.SWEPT
    steps = [*acts, *(_in_record(facts, record) if record else ())]
    if lifts and outcome is not Outcome.UNDELETED:
        steps.append(history.Step(facts.now, "lift", GATEWAY_USER))
    changed_at = record.changed_at if record else datetime.min.replace(tzinfo=deletion.deleted_at.tzinfo)
    return replace(deletion, outcome=outcome, changed_at=changed_at, steps=tuple(steps))


def is_due(facts: Facts, deletion: Deletion) -> bool:
    """Whether to store it before any lift: it has ended, or has steps that the record will not tell by then."""
    return bool(deletion.outcome or (facts.record and (facts.record.under_legal_hold or facts.record.skipped)))


def steps_of(act: Act, old: Record | None, new: Record, now: datetime) -> list[history.Step]:
    """With the legal holds that the act takes out of the record."""
    own = [] if act is _HOLD_SET_AGAIN else [history.Step(now, *act)]  # the new hold is in the record
    return [*map(_hold_step, _holds_taken_out(old, new)), *own]


def hold_set_again(old: Record | None, new: Record) -> Act | None:
    """A legal hold replaces an earlier one with its reason, which must not be forgotten."""
    return _HOLD_SET_AGAIN if _holds_taken_out(old, new) else None


def _holds_taken_out(old: Record | None, new: Record) -> list[LegalHold]:
    return [hold for hold in (old.legal_holds if old else ()) if hold not in new.legal_holds]


def _in_record(facts: Facts, record: Record) -> Iterator[history.Step]:
    """A release is among the acts too, with its user, unless it went to a replica without --history."""
    for relative in (record, *facts.ancestors, *(descendant.record for descendant in facts.descendants)):
        yield from map(_hold_step, relative.legal_holds if relative else ())
    for name in record.released:
        if name in record.skipped:
            yield history.Step(record.changed_at, "skip", GATEWAY_USER, "it passed its deadline", name)
        else:
            yield history.Step(record.changed_at, "release", terminator=name)


def _hold_step(hold: LegalHold) -> history.Step:
    return history.Step(hold.at, "legal-hold-set", hold.by, hold.reason)
