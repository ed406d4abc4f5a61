"""When a Workspace gets the gateway's finalizers, and when they are lifted. No I/O."""

from proxy.api.records import DELETION_FINALIZER, HOLD_FINALIZER, KCP_FINALIZER, OWN_FINALIZERS, Record, State
from proxy.api.tenancy import WorkspaceInfo
from proxy.deletion.policy.facts import Evidence, Facts
from proxy.deletion.policy.retention import legal_hold_at_or_above, own_retention
from proxy.deletion.policy.steps import NextStep, UpdateWorkspace
from proxy.deletion.policy.transitions import deletes_children


def needs_protection(facts: Facts, wanted: Record | None) -> bool:
    return bool(facts.protect_all or (wanted and wanted.keeps_content) or _will_keep(facts))


def _will_keep(facts: Facts) -> bool:
    """Whether it speaks for no cluster yet, and must be kept once it does. The finalizer then comes before content."""
    workspace = facts.workspace
    if workspace is None or workspace.cluster:
        return False
    # With one finalizer alone, ours or after our DELETE, kcp would delete the cluster that it names.
    if facts.disputed and (workspace.has_own_finalizer or deletes_children(facts, None)):
        return True
    if workspace.mount:
        return False
    holds = any(facts.types[entry].holds for entry in facts.lineage.entries)
    return holds or bool(own_retention(facts, {})) or legal_hold_at_or_above(facts, None)


def protected(workspace: WorkspaceInfo, *more: str) -> tuple[str, ...]:
    """kcp does not put its own finalizer back, and without that it does not wait for ours."""
    names_a_cluster = workspace.claim or workspace.choice
    needed = (*([KCP_FINALIZER] if names_a_cluster else ()), *more, DELETION_FINALIZER)
    return (*workspace.finalizers, *(name for name in needed if name not in workspace.finalizers))


def protect(facts: Facts, record: Record | None, wanted: Record | None) -> NextStep | None:
    """Only a living Workspace can get a finalizer."""
    workspace = facts.workspace
    if workspace is None or workspace.deleted:
        return None
    finalizers = protected(workspace, *([HOLD_FINALIZER] if _version_1_holders(facts, wanted) else ()))
    return NextStep(UpdateWorkspace(finalizers, record)) if finalizers != workspace.finalizers else None


def lift(facts: Facts, workspace: WorkspaceInfo, record: Record | None) -> NextStep | None:
    remaining = tuple(name for name in workspace.finalizers if name not in OWN_FINALIZERS)
    lifted = remaining == workspace.finalizers and (record == workspace.record or not workspace.cluster)
    if lifted or _stays_protected(facts, workspace, record):
        return None
    if facts.disputed:
        return _lift_disputed(workspace, remaining)
    sweep_has_begun = facts.cluster is not None and facts.cluster.deleted
    return NextStep(UpdateWorkspace(remaining, record), Evidence.OBJECTS if sweep_has_begun else Evidence.ALL)


def _stays_protected(facts: Facts, workspace: WorkspaceInfo, record: Record | None) -> bool:
    if (record and record.keeps_content) or (facts.paused and not facts.swept):
        return True
    if not facts.living:
        return False
    policies_may_exist = facts.protect_all is not False
    may_come_back = facts.swept and bool(workspace.claim)  # the cache trails, or its shard is restored
    will_get_a_record = record is None and (_will_keep(facts) or deletes_children(facts, None))
    return policies_may_exist or may_come_back or will_get_a_record


def _lift_disputed(workspace: WorkspaceInfo, remaining: tuple[str, ...]) -> NextStep | None:
    """kcp deletes the cluster that a deleted Workspace names, unless all its finalizers go in one write.

    One that kcp has scheduled has a cluster of its own somewhere, so it stays until someone has mended it.
    """
    never_had_a_cluster = workspace.mount or not workspace.claim
    if workspace.deleted and never_had_a_cluster and set(remaining) <= {KCP_FINALIZER}:
        return NextStep(UpdateWorkspace((), None), Evidence.OBJECTS)
    return None


def _version_1_holders(facts: Facts, record: Record | None) -> set[str]:
    """Those that a version 1 replica counts. Agreeing with it keeps the two from undoing each other's writes."""
    types = ((name, facts.types[name].current) for name in (record.holders if record and record.keeps_content else ()))
    return {name for name, known in types if known and known.hold_annotation == "true"}


def drop_version_1(facts: Facts, workspace: WorkspaceInfo, record: Record | None) -> NextStep | None:
    """Without its finalizer, a version 1 replica leaves the cluster alone. The other finalizer goes on holding."""
    has_all_three = {*OWN_FINALIZERS, KCP_FINALIZER} <= set(workspace.finalizers)
    if not (has_all_three and record and record.keeps_content):
        return None
    version_1_agrees = record.state is State.LIVING or _version_1_holders(facts, record) == record.turns.keys()
    if record.holders and version_1_agrees:
        return None
    return NextStep(UpdateWorkspace(tuple(name for name in workspace.finalizers if name != HOLD_FINALIZER), record))
