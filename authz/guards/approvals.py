"""Proposals and approvals, which are annotations on the object to delete, and the rules for who may write them."""

from collections.abc import Mapping
from datetime import datetime
from typing import Annotated, NamedTuple, TypeVar

import msgspec

from authz.guards.graph import APPROVAL, GUARD_LABEL, IF_USED, PlannedObject
from routing.apierrors import StatusError, excerpt

PROPOSAL_ANNOTATION = "vwgate/deletion-proposal"
APPROVAL_ANNOTATION = "vwgate/deletion-approval"
APPROVE_VERB = "approve-deletion"

Timestamp = Annotated[datetime, msgspec.Meta(tz=True)]


class Proposal(msgspec.Struct, frozen=True):
    by: str
    uid: str
    at: Timestamp
    reason: str = ""


class Approval(msgspec.Struct, frozen=True):
    by: str
    uid: str
    covers: frozenset[str]  # the UIDs of the guarded objects that the approver saw
    expires: Timestamp


Record = TypeVar("Record", Proposal, Approval)


def _read(annotations: Mapping[str, str], key: str, kind: type[Record], uid: str) -> Record | None:
    """None if the annotation is missing or invalid, or has the UID of an earlier object of the same name."""
    try:
        record = msgspec.json.decode(annotations.get(key, ""), type=kind)
    except (msgspec.DecodeError, RecursionError):
        return None
    return record if record.uid == uid and record.by else None


def proposal_on(annotations: Mapping[str, str], uid: str) -> Proposal | None:
    return _read(annotations, PROPOSAL_ANNOTATION, Proposal, uid)


def approval_on(annotations: Mapping[str, str], uid: str) -> Approval | None:
    return _read(annotations, APPROVAL_ANNOTATION, Approval, uid)


def lacking_approval(target: PlannedObject, guarded_uid: str, deleter: str, now: float) -> str | None:
    """Why the target's approval does not let this user delete the guarded object, or None if it does."""
    proposal, approval = proposal_on(target.annotations, target.uid), approval_on(target.annotations, target.uid)
    if proposal is None:
        return "nobody has proposed it"
    if approval is None or approval.by == proposal.by:
        return "no second person has approved it"
    if approval.expires.timestamp() <= now:
        return "its approval has expired"
    if approval.by == deleter:
        return "the one who approves cannot also carry it out"
    return None if guarded_uid in approval.covers else "its approval does not cover all that it would take"


class ObjectState(NamedTuple):
    """An object before or after a write."""

    planned: PlannedObject
    owners: frozenset[str]  # the UIDs in its ownerReferences


def check_write(old: ObjectState | None, new: ObjectState, user: str, now: float) -> bool:
    """Refuses a write that forges a proposal or an approval, or that removes an approval guard without approval.

    Returns True if the write adds an approval. The caller must then check that the user has APPROVE_VERB.
    """
    after = new.planned
    guard_before, before = (old.planned.guard, old.planned.annotations) if old else (None, {})
    if after.guard not in (None, IF_USED, APPROVAL, guard_before):
        raise misspelt(after.guard, "this object")
    # The garbage collector deletes an object whose owner is gone, so adding an owner also gets around the guard.
    evades_guard = old and guard_before == APPROVAL and (after.guard != APPROVAL or new.owners - old.owners)
    if old and evades_guard and (why := lacking_approval(old.planned, after.uid, user, now)):
        raise StatusError(
            403,
            f"to remove an approval guard, or to give its object a new owner, is as good as a deletion, and {why}; "
            "run vwgate propose on the object, and have someone else run vwgate approve",
        )

    def written(key: str) -> bool:
        return key in after.annotations and after.annotations[key] != before.get(key)

    proposal, approval = proposal_on(after.annotations, after.uid), approval_on(after.annotations, after.uid)
    if written(PROPOSAL_ANNOTATION) and (
        not proposal or proposal.by != user or APPROVAL_ANNOTATION in after.annotations
    ):
        raise StatusError(403, "a proposal must name you and this object, and start unapproved; use vwgate propose")
    if not written(APPROVAL_ANNOTATION):
        return False
    if not approval or approval.by != user or not proposal:
        raise StatusError(403, "an approval must name you and this object, and follow a proposal; use vwgate approve")
    if proposal.by == user:
        raise StatusError(403, "you proposed this deletion, so someone else must approve it")
    return True


def misspelt(value: str | None, where: str) -> StatusError:
    return StatusError(422, f"label {GUARD_LABEL} on {where} is {excerpt(value)}; set it to {IF_USED} or {APPROVAL}")
