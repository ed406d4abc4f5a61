"""What there is to tell about a step that has been taken. No I/O."""

from collections.abc import Iterator
from typing import NamedTuple

from proxy.api.kcp import INACTIVE_PHASE
from proxy.api.logicalcluster import Cluster
from proxy.api.records import DELETION_FINALIZER, OWN_FINALIZERS, Record, State
from proxy.api.summary import NOT_FROZEN, names, summary
from proxy.deletion.policy.facts import Facts
from proxy.deletion.policy.steps import (
    CreateWorkspace,
    DeleteCluster,
    DeleteWorkspace,
    Step,
    UpdateCopy,
    UpdateStatus,
    UpdateWorkspace,
)

LOST = "missed"  # the step of the released metric and alert
POSTPONED = "postpone"


class Notice(NamedTuple):
    step: str  # for the log, the audit log and the metric
    message: str
    terminators: tuple[str, ...] = ()
    event_reason: str = ""  # with one, it is also an Event on the Workspace
    warning: bool = False


def notices(facts: Facts, step: Step) -> Iterator[Notice]:
    workspace, cluster = facts.workspace, facts.cluster
    if isinstance(step, UpdateCopy) and cluster and cluster.phase == INACTIVE_PHASE and _begins_freeze(cluster, step):
        yield Notice("not-frozen", NOT_FROZEN, (), "NotFrozen", warning=True)
    match step:
        case UpdateWorkspace() if workspace:
            yield from _about_record(facts.record, step.record)
            protected = any(name in step.finalizers for name in OWN_FINALIZERS)
            if (
                protected
                and workspace.cluster
                and (not workspace.has_own_finalizer or _follows_scheduling(facts, step))
            ):
                yield Notice("protect", "the Workspace has the gateway's finalizer")
            elif not protected and workspace.has_own_finalizer and not (step.record and step.record.keeps_content):
                yield Notice("lift", "the gateway's finalizers are removed")
        case UpdateCopy() if workspace is None:
            yield from _about_record(facts.record, step.record)
        case UpdateStatus() if cluster and (back := _put_back(facts, cluster, step)):
            text = f"{names(back)} left status.terminators without a release through the gateway, and was put back."
            yield Notice("restore", text, back, "TerminatorRestored", warning=True)
        case DeleteWorkspace():
            yield Notice("cascade", "Deleted because its parent is deleted.", (), "DeletedWithParent")
        case DeleteCluster():
            yield Notice("lift", "the Workspace is gone, so the gateway has deleted the LogicalCluster")
        case CreateWorkspace():
            yield Notice("undelete", f"Undeleted as {step.record.name}.", (), "Undeleted")


def _begins_freeze(cluster: Cluster, step: UpdateCopy) -> bool:
    return bool(step.record and step.record.frozen) and not (cluster.record and cluster.record.frozen)


def _follows_scheduling(facts: Facts, step: UpdateWorkspace) -> bool:
    """A finalizer that came before the cluster is reported with the first record, which names the cluster."""
    first = facts.record is None and step.record is not None and step.record.state is State.LIVING
    return first and facts.workspace is not None and DELETION_FINALIZER in facts.workspace.finalizers


def _put_back(facts: Facts, cluster: Cluster, step: UpdateStatus) -> tuple[str, ...]:
    """A holder that is inherited from an ancestor joins the list for the first time in the same way."""
    added = set(step.terminators) - set(cluster.terminators)
    inherited = {name for a in facts.ancestors if a for name in a.inherited_by_children} - set(cluster.spec_terminators)
    return tuple(sorted(added - inherited.difference(cluster.record.holders if cluster.record else ())))


def _about_record(old: Record | None, new: Record | None) -> Iterator[Notice]:
    if new is None or new == old:
        return
    entered = new.state if old is None or old.state is not new.state else None
    if entered is State.LOST:
        owed = f" It was not held for {names(new.holders)}." if new.holders else " It was not held for its retention."
        yield Notice(LOST, summary(new) + owed, new.holders, "ContentLost", warning=True)
    if new.state is State.RETAINED and (entered or (old and summary(old) != summary(new))):
        yield Notice("retain", summary(new), (), "Retained", warning=bool(new.problems))
    if new.postponed and (old is None or old.retained_until != new.retained_until):
        yield Notice(POSTPONED, summary(new), (), "RetentionPostponed", warning=True)
    if skipped := tuple(name for name in new.skipped if not old or name not in old.skipped):
        text = f"{names(skipped)} passed its deadline, and was skipped as its vwgate/on-deadline asks."
        yield Notice("skip", text, skipped, "TerminatorSkipped", warning=True)
    begun = tuple(name for name in new.turns if not old or name not in old.turns)
    if begun or entered is State.HELD:
        yield Notice("begin", summary(new), begun, "ContentHeld", warning=bool(new.problems))
    if late := tuple(name for name in new.overdue if not old or name not in old.overdue):
        yield Notice("overdue", f"{names(late)} is past its deadline.", late, "TerminatorOverdue", warning=True)
    if entered is State.WAITING_FOR_CHILDREN:
        yield Notice("wait", summary(new), (), "WaitingForChildren")
