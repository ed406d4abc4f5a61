"""A record in words: the sentence on the Workspace, and the conditions on the LogicalCluster."""

from collections.abc import Collection, Iterable
from typing import Any

from msgspec.structs import replace

from authz.status_rule import HELD_CONDITION, OVERDUE_CONDITION, OWN_CONDITIONS
from proxy.api.durations import now, timestamp
from proxy.api.logicalcluster import Condition
from proxy.api.records import Record, State

_HELD_FOR = "Content is kept for: "  # a version 1 replica reads the holders from the names that follow
_MAX_NAMES = 20
NOT_FROZEN = (
    "It is not frozen while its LogicalCluster has the annotation core.kcp.io/inactive, so its admin can still delete "
    "that object. Remove the annotation."
)


def summary(record: Record, *, inactive: bool = False) -> str:
    """What the workspace waits for, and until when."""
    sentences = [_state_sentence(replace(record, frozen=False) if inactive else record)]
    if inactive and record.frozen:
        sentences.append(NOT_FROZEN)
    if record.overdue:
        sentences.append(f"Past their deadlines: {names(record.overdue)}.")
    sentences += (f"{problem}." for problem in record.problems)
    return " ".join(filter(None, sentences))


def conditions(record: Record) -> tuple[Condition, ...]:
    if record.state in (State.LIVING, State.UNDELETING):
        return ()
    if record.state is State.HELD and record.turns:
        held = Condition(HELD_CONDITION, "True", "WaitingForTerminators", _HELD_FOR + ", ".join(sorted(record.turns)))
    else:
        # Without commas, since a version 1 replica would take what lies between two of them for a holder.
        message = _state_sentence(record).replace(",", "")
        held = Condition(HELD_CONDITION, str(record.keeps_content), record.state.value, message)
    if record.overdue:
        return held, Condition(OVERDUE_CONDITION, "True", "DeadlineExceeded", f"Overdue: {names(record.overdue)}")
    return (held,)


def with_own_conditions(stored: list[dict[str, Any]], own: Iterable[Condition]) -> list[dict[str, Any]]:
    """A status's conditions, with the gateway's replaced by these."""
    since = {(c.get("type"), c.get("status")): c.get("lastTransitionTime") for c in stored}
    return [c for c in stored if c.get("type") not in OWN_CONDITIONS] + [
        condition._asdict() | {"lastTransitionTime": since.get(condition[:2]) or timestamp(now())} for condition in own
    ]


def names(entries: Collection[str]) -> str:
    listed = ", ".join(sorted(entries)[:_MAX_NAMES])
    return listed if len(entries) <= _MAX_NAMES else f"{listed} and {len(entries) - _MAX_NAMES} more"


def _state_sentence(record: Record) -> str:
    match record.state:
        case State.LIVING:
            return "Frozen: kcp refuses all requests in this workspace." if record.frozen else ""
        case State.RETAINED:
            return _retention_sentence(record)
        case State.UNDELETING:
            return "Being undeleted."
        case State.HELD:
            turn = f"Waiting for {names(record.turns)} to release." if record.turns else "No holder has its turn."
            later = set(record.holders) - record.turns.keys()
            return f"Deleted, and its content is held. {turn}" + (f" Still to come: {names(later)}." if later else "")
        case State.WAITING_FOR_CHILDREN:
            return "Deleted. Its content is kept until its child workspaces have been cleaned up."
        case State.RELEASED:
            return "Deleted and released. kcp sweeps its content."
        case State.LOST:
            return "kcp swept its content before it was released."


def _retention_sentence(record: Record) -> str:
    if record.under_legal_hold:
        until = "until a legal hold is cleared"
    elif record.retained_until:
        until = f"until {timestamp(record.retained_until)}"
    elif record.retention:
        until = "until its type's vwgate/retain-for is corrected"
    else:
        until = "until deletions are resumed"
    way_back = "" if record.retention_ended else " Until then, vwgate undelete brings it back."
    postponed = " Its end was postponed because no gateway saw it coming." if record.postponed else ""
    return f"Deleted, and retained {until}.{postponed}{way_back}"
