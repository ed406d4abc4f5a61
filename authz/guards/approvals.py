"""Proposals, approvals and overrides, which are annotations on the object to delete, and who may write them."""

from collections.abc import Mapping
from datetime import datetime
from typing import Annotated, NamedTuple, TypeVar

import msgspec

from authz.guards.graph import APPROVAL, GUARD_LABEL, IF_USED, PlannedObject
from authz.users import User
from routing.apierrors import StatusError, excerpt

PROPOSAL_ANNOTATION = "vwgate/deletion-proposal"
APPROVAL_ANNOTATION = "vwgate/deletion-approval"
OVERRIDE_ANNOTATION = "vwgate/deletion-override"
APPROVE_VERB = "approve-deletion"
OVERRIDE_VERB = "override-guards"
MAX_OVERRIDE_REASON = 512

Timestamp = Annotated[datetime, msgspec.Meta(tz=True)]


class Proposal(msgspec.Struct, frozen=True):
    by: str
    uid: str
    at: Timestamp
    reason: str = ""
    impersonator: str = ""  # who really wrote it, if not `by`


class Approval(msgspec.Struct, frozen=True):
    by: str
    uid: str
    covers: frozenset[str]  # the UIDs of the guarded objects that the approver saw
    expires: Timestamp
    impersonator: str = ""


class Override(msgspec.Struct, frozen=True):
    by: str
    uid: str
    expires: Timestamp
    reason: Annotated[str, msgspec.Meta(pattern=r"\S", max_length=MAX_OVERRIDE_REASON)]


Record = TypeVar("Record", Proposal, Approval, Override)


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


def override_by(user: str, annotations: Mapping[str, str], uid: str, now: float) -> Override | None:
    """This user's own override, while it lasts. It counts only if the user has OVERRIDE_VERB."""
    override = _read(annotations, OVERRIDE_ANNOTATION, Override, uid)
    return override if override and override.by == user and override.expires.timestamp() > now else None


def same_person(one: Proposal | Approval | User, other: Proposal | Approval) -> bool:
    """What is done under impersonation counts for both users, so that nobody can be two people."""
    names = (one.name, one.real.name) if isinstance(one, User) else (one.by, one.impersonator)
    return any(name and name in (other.by, other.impersonator) for name in names)


def _signed_by(user: User, record: Proposal | Approval) -> bool:
    """Without an impersonator, the record may still name one: kcp does not tell its webhook who really calls."""
    return record.by == user.name and (not user.impersonator or record.impersonator == user.impersonator.name)


def lacking_approval(target: PlannedObject, guarded_uid: str, deleter: User, now: float) -> str | None:
    """Why the target's approval does not let this user delete the guarded object, or None if it does."""
    proposal, approval = proposal_on(target.annotations, target.uid), approval_on(target.annotations, target.uid)
    if proposal is None:
        return "nobody has proposed it"
    if approval is None or same_person(approval, proposal):
        return "no second person has approved it"
    if approval.expires.timestamp() <= now:
        return "its approval has expired"
    if same_person(deleter, approval):
        return "the one who approves cannot also carry it out"
    return None if guarded_uid in approval.covers else "its approval does not cover all that it would take"


class ObjectState(NamedTuple):
    """An object before or after a write."""

    planned: PlannedObject
    owners: frozenset[tuple[str, ...]]  # how it names its owners, and the service account whose token it is
    doomed: bool = False  # none of the owners that it has now is going to stay


def check_write(old: ObjectState | None, new: ObjectState, user: User, now: float) -> set[str]:
    """Refuses a write that forges one of the annotations, or that removes an approval guard without approval.

    Returns the RBAC verbs that the write needs. The caller must check that the user has them.
    """
    after = new.planned
    guard_before, before = (old.planned.guard, old.planned.annotations) if old else (None, {})
    if after.guard not in (None, IF_USED, APPROVAL, guard_before):
        raise misspelt(after.guard, "this object")
    # The garbage collector deletes an object whose owner is gone, so adding an owner also gets around the guard.
    evades_guard = (
        old
        and guard_before == APPROVAL
        and (after.guard != APPROVAL or new.owners - old.owners or (new.doomed and not old.doomed))
    )
    if old and evades_guard and (why := lacking_approval(old.planned, after.uid, user, now)):
        raise StatusError(
            403,
            "to remove an approval guard, to give its object a new owner, or to take away the last owner that stays, "
            f"is as good as a deletion, and {why}; "
            "run vwgate propose on the object, and have someone else run vwgate approve",
        )

    def written(key: str) -> bool:
        return key in after.annotations and after.annotations[key] != before.get(key)

    proposal, approval = proposal_on(after.annotations, after.uid), approval_on(after.annotations, after.uid)
    override = _read(after.annotations, OVERRIDE_ANNOTATION, Override, after.uid)
    if not (old or proposal or approval or override):
        return set()  # an undelete or a restore brings back an earlier object's records, which count for nothing
    if written(PROPOSAL_ANNOTATION) and (
        not proposal or not _signed_by(user, proposal) or APPROVAL_ANNOTATION in after.annotations
    ):
        raise StatusError(403, "a proposal must name you and this object, and start unapproved; use vwgate propose")
    verbs = set()
    if written(OVERRIDE_ANNOTATION):
        if not (old and override and override.by == user.name):
            raise StatusError(403, "an override must name you and this object, and give a reason; use vwgate override")
        verbs.add(OVERRIDE_VERB)
    if not written(APPROVAL_ANNOTATION):
        return verbs
    if not approval or not _signed_by(user, approval) or not proposal:
        raise StatusError(403, "an approval must name you and this object, and follow a proposal; use vwgate approve")
    if same_person(approval, proposal):
        raise StatusError(403, "you proposed this deletion, so someone else must approve it")
    return verbs | {APPROVE_VERB}


def misspelt(value: str | None, where: str) -> StatusError:
    return StatusError(422, f"label {GUARD_LABEL} on {where} is {excerpt(value)}; set it to {IF_USED} or {APPROVAL}")
