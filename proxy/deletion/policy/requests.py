"""What a release, an undelete, a purge and a legal hold do to a record. Each refuses by raising. No I/O."""

from msgspec.structs import replace

from proxy.api.durations import timestamp
from proxy.api.records import LegalHold, Record, State
from proxy.deletion.policy import retention
from proxy.deletion.policy.facts import Facts
from proxy.deletion.policy.manifests import manifest_from_record
from proxy.deletion.policy.transitions import at_sweep, located_record, with_release
from routing.apierrors import StatusError, excerpt, unavailable

MAX_LEGAL_HOLDS = 16
_NO_RETENTION = "none of its types has vwgate/retain-for, and no type above it has vwgate/retain-children-for"


def release(facts: Facts, terminator: str) -> Record:
    record = facts.record
    if record and terminator in record.released:
        return record
    if not (record and record.state is State.HELD and terminator in record.turns):
        raise _conflict(f"it is not the turn of {terminator} now; read the LogicalCluster again")
    if retention.under_legal_hold(facts, record):
        raise _conflict("the workspace is under a legal hold; release it once that has been cleared")
    return with_release(record, terminator)


def undelete(facts: Facts, url: str) -> Record:
    """`url` is for a Workspace that was removed by force, whose own spec.URL went with it."""
    if facts.record and facts.record.state is State.UNDELETING:
        return facts.record
    record = _retained(facts, "undeleted")
    in_time = retention.within_retention(facts, record) or retention.postponed_end(facts, record)
    kept_longer = facts.paused or retention.under_legal_hold(facts, record)
    if record.retention_ended or record.purged or not (in_time or kept_longer):
        raise _past_retention(record)
    if any(a and a.state is not State.LIVING for a in facts.ancestors):
        raise _conflict("a workspace above it is deleted too; undelete that one first")
    manifest = None if facts.workspace else manifest_from_record(record, url)
    # It stays frozen: for a moment the copy will be the only record, and the workspace's admin could remove that.
    return replace(record, state=State.UNDELETING, manifest=manifest, problems=())


def purge(facts: Facts) -> Record:
    record = _retained(facts, "purged")
    if facts.paused:
        raise _conflict("deletions are paused, so it cannot be purged; see vwgate status")
    if retention.under_legal_hold(facts, record):
        raise _conflict("it is under a legal hold, which purge does not end; see vwgate legal-hold list")
    return replace(record, purged=True)


def set_legal_hold(facts: Facts, hold: LegalHold) -> Record:
    """A second hold with the same reason replaces the first."""
    workspace, cluster = facts.workspace, facts.cluster
    if cluster is None or cluster.deleted or (workspace and workspace.deleted and not workspace.kcp_waits):
        raise _conflict("kcp is sweeping its content already, so nothing is left to hold")
    record = _stable(located_record(facts))
    if workspace and workspace.deleted and not (workspace.has_own_finalizer or record.keeps_content):
        raise _conflict("it has been released, and the gateway can no longer keep kcp from sweeping it")
    holds = (*(other for other in record.legal_holds if other.reason != hold.reason), hold)
    if len(holds) > MAX_LEGAL_HOLDS:
        raise StatusError(422, f"a workspace may have {MAX_LEGAL_HOLDS} legal holds; clear one, or reuse its reason")
    return replace(record, legal_holds=holds)


def clear_legal_holds(facts: Facts, reason: str) -> Record:
    """The hold with this reason, or without one, all that are on this workspace."""
    record = facts.record
    if not (record and record.legal_holds):
        raise StatusError(404, "it has no legal hold of its own; vwgate legal-hold list shows where they are")
    remaining = tuple(hold for hold in record.legal_holds if reason and hold.reason != reason)
    if remaining == record.legal_holds:
        reasons = ", ".join(excerpt(hold.reason) for hold in remaining)
        raise StatusError(404, f"it has no legal hold with the reason {excerpt(reason)}; it has: {reasons}")
    record = replace(_stable(record), legal_holds=remaining)
    # Without the hold, nothing would show any more that kcp swept it too early.
    return at_sweep(record, State.LOST) if facts.swept and record.keeps_content else record


def _retained(facts: Facts, verb: str) -> Record:
    workspace, cluster, record = facts.workspace, facts.cluster, facts.record
    if facts.living:
        above = any(a and a.state is not State.LIVING for a in facts.ancestors)
        advice = "; a workspace above it is, so name that one" if above else ""
        raise _conflict(f"it is not deleted, so it cannot be {verb}{advice}")
    if cluster is None or cluster.deleted or (workspace and not workspace.kcp_waits):
        was_retained = record is not None and record.retained_until is not None
        why = "it is past retention" if was_retained else f"it was not retained, since {_NO_RETENTION}"
        raise _conflict(f"kcp is sweeping its content, so it cannot be {verb}: {why}")
    if record is None:
        raise _conflict(f"it is not retained, so it cannot be {verb}: {_NO_RETENTION}")
    if record.state is State.LIVING:
        raise unavailable("the gateway has not taken up its deletion yet; try again shortly")
    if _stable(record).state is not State.RETAINED:
        raise _past_retention(record)
    return record


def _stable(record: Record) -> Record:
    if record.state is State.UNDELETING:
        raise _conflict("it is being undeleted; try again in a moment")
    return record


def _past_retention(record: Record) -> StatusError:
    if record.purged:
        why = "it was purged"
    elif record.retained_until:
        why = f"its retention ended at {timestamp(record.retained_until)}"
    else:
        return _conflict(f"it has no retention, and its terminators may have run: {_NO_RETENTION}")
    return _conflict(f"it is past retention: {why}, and its terminators may have run")


def _conflict(message: str) -> StatusError:
    return StatusError(409, message)
