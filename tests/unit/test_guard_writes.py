"""Who may write a guard, a proposal, an approval or an override, and when each of those counts."""

import json
from datetime import UTC, datetime

import pytest

from authz.guards.approvals import ObjectState, check_write, lacking_approval, override_by
from authz.guards.graph import PlannedObject
from authz.users import User
from routing.apierrors import StatusError

END = datetime(2026, 1, 1, tzinfo=UTC)
NOW = END.timestamp() - 1


def record(kind, by, uid="u", **fields):
    return {f"vwgate/deletion-{kind}": json.dumps({"by": by, "uid": uid, **fields})}


def proposal(by="ann", **fields):
    return record("proposal", by, at=END.isoformat(), **fields)


def approval(by="bob", covers=("u",), **fields):
    return record("approval", by, covers=covers, expires=END.isoformat(), **fields)


def override(by="ann", reason="why", **fields):
    return record("override", by, expires=END.isoformat(), reason=reason, **fields)


def state(annotations=None, guard=None, owners="", doomed=False):
    labels = {} if guard is None else {"vwgate/guard": guard}
    planned = PlannedObject("c", "things", "", "thing", "u", labels, annotations or {})
    return ObjectState(planned, frozenset((owner,) for owner in owners), doomed)


APPROVED = proposal() | approval()
GUARDED = state(guard="approval", owners="ab")
APPROVE, OVERRIDE = {"approve-deletion"}, {"override-guards"}


def person(text):
    real, _, name = text.rpartition(" as ")
    return User(name, impersonator=User(real) if real else None)


def outcome(old, new, user, now=NOW):
    try:
        return check_write(old, new, person(user), now)
    except StatusError as error:
        return error.code


@pytest.mark.parametrize(
    ("old", "new", "user", "expected"),
    [
        pytest.param(None, state(guard="if-used"), "ann", set(), id="creates-a-guard"),
        pytest.param(state(), state(guard="approval"), "ann", set(), id="adds-a-guard"),
        pytest.param(None, state(guard="Approval"), "ann", 422, id="creates-a-misspelt-guard"),
        pytest.param(state(), state(guard=""), "ann", 422, id="adds-an-empty-guard"),
        pytest.param(state(guard="typo"), state(guard="typo"), "ann", set(), id="leaves-a-misspelt-guard"),
        pytest.param(state(guard="if-used"), state(), "ann", set(), id="removes-if-used"),
        pytest.param(GUARDED, GUARDED, "ann", set(), id="keeps-the-guard"),
        pytest.param(GUARDED, state(owners="ab"), "ann", 403, id="removes-approval"),
        pytest.param(GUARDED, state(guard="if-used", owners="ab"), "ann", 403, id="weakens-approval"),
        pytest.param(GUARDED, state(APPROVED, owners="ab"), "bob", 403, id="removes-and-approves-at-once"),
        pytest.param(state(APPROVED, "approval"), state(APPROVED), "ann", set(), id="removes-when-approved"),
        pytest.param(state(APPROVED, "approval"), state(APPROVED), "bob", 403, id="the-approver-removes"),
        pytest.param(GUARDED, state(guard="approval", owners="abc"), "ann", 403, id="adds-an-owner"),
        pytest.param(GUARDED, state(guard="approval", owners="a"), "ann", set(), id="removes-an-owner"),
        pytest.param(GUARDED, state(None, "approval", "a", True), "ann", 403, id="removes-the-owner-that-stays"),
        pytest.param(GUARDED._replace(doomed=True), state(None, "approval", "a", True), "ann", set(), id="was-doomed"),
        pytest.param(state(), state(proposal()), "ann", set(), id="proposes"),
        pytest.param(state(), state(proposal()), "bob", 403, id="proposes-for-another"),
        pytest.param(state(), state(proposal(uid="other")), "ann", 403, id="proposes-for-another-object"),
        pytest.param(state(APPROVED), state(proposal("cat") | approval()), "cat", 403, id="keeps-an-old-approval"),
        pytest.param(state(APPROVED), state(APPROVED), "cat", set(), id="leaves-both"),
        pytest.param(state(APPROVED), state(), "cat", set(), id="rejects"),
        pytest.param(state(proposal()), state(APPROVED), "bob", APPROVE, id="approves"),
        pytest.param(state(proposal()), state(APPROVED), "cat", 403, id="approves-for-another"),
        pytest.param(state(proposal()), state(proposal() | approval("ann")), "ann", 403, id="approves-their-own"),
        pytest.param(
            state(proposal()), state(proposal() | approval(uid="x")), "bob", 403, id="approves-another-object"
        ),
        pytest.param(state(), state(approval()), "bob", 403, id="approves-without-a-proposal"),
        pytest.param(None, state(approval()), "bob", 403, id="creates-with-an-approval"),
        pytest.param(None, state(proposal()), "bob", 403, id="creates-with-another-s-proposal"),
        pytest.param(state(), state(override()), "ann", OVERRIDE, id="overrides"),
        pytest.param(state(), state(override()), "bob", 403, id="overrides-for-another"),
        pytest.param(state(), state(override(reason=" ")), "ann", 403, id="overrides-without-a-reason"),
        pytest.param(None, state(override()), "ann", 403, id="creates-with-an-override"),
        pytest.param(state(proposal()), state(APPROVED | override("bob")), "bob", APPROVE | OVERRIDE, id="both-verbs"),
    ],
)
def test_check_write(old, new, user, expected):
    assert outcome(old, new, user) == expected


@pytest.mark.parametrize(
    ("before", "written", "user", "expected"),
    [
        pytest.param({}, proposal(impersonator="eve"), "eve as ann", set(), id="a-proposal-names-both"),
        pytest.param({}, proposal(), "eve as ann", 403, id="a-proposal-hides-the-caller"),
        pytest.param({}, proposal(impersonator="cat"), "eve as ann", 403, id="a-proposal-names-another-caller"),
        pytest.param({}, proposal(impersonator="eve"), "ann", set(), id="the-webhook-is-not-told-the-caller"),
        pytest.param(proposal(), approval(impersonator="eve"), "eve as bob", APPROVE, id="an-approval-names-both"),
        pytest.param(proposal(), approval(), "ann as bob", 403, id="an-approval-hides-the-caller"),
        pytest.param(proposal(), approval(impersonator="ann"), "ann as bob", 403, id="the-proposer-as-another"),
        pytest.param(proposal(), approval("ann", impersonator="bob"), "bob as ann", 403, id="another-as-the-proposer"),
        pytest.param(proposal(impersonator="bob"), approval(), "bob", 403, id="the-real-proposer"),
        pytest.param(proposal(impersonator="eve"), approval(impersonator="eve"), "eve as bob", 403, id="as-two-others"),
    ],
)
def test_nobody_is_two_people(before, written, user, expected):
    assert outcome(state(before), state(before | written), user) == expected


@pytest.mark.parametrize(
    ("deleter", "allowed"),
    [("ann", True), ("ann as cat", True), ("eve", False), ("eve as cat", False), ("bob as cat", False)],
)
def test_neither_user_of_an_approval_carries_it_out(deleter, allowed):
    approved = state(proposal() | approval(impersonator="eve")).planned
    assert (lacking_approval(approved, "u", person(deleter), NOW) is None) is allowed


def test_an_expired_approval_does_not_lift_the_guard():
    assert outcome(state(APPROVED, "approval"), state(APPROVED), "ann", END.timestamp()) == 403


@pytest.mark.parametrize(
    ("annotations", "deleter", "now", "why"),
    [
        pytest.param(APPROVED, "ann", NOW, None, id="the-proposer"),
        pytest.param(APPROVED, "cat", NOW, None, id="a-third-person"),
        pytest.param(APPROVED, "bob", NOW, "the one who approves cannot also carry it out", id="the-approver"),
        pytest.param(APPROVED, "ann", NOW + 1, "its approval has expired", id="at-its-end"),
        pytest.param(approval(), "ann", NOW, "nobody has proposed it", id="no-proposal"),
        pytest.param(proposal("") | approval(), "ann", NOW, "nobody has proposed it", id="proposed-by-nobody"),
        pytest.param(proposal(), "ann", NOW, "no second person has approved it", id="no-approval"),
        pytest.param(
            proposal() | approval(covers=["x"]),
            "ann",
            NOW,
            "its approval does not cover all that it would take",
            id="not-covered",
        ),
    ],
)
def test_whom_an_approval_lets_delete(annotations, deleter, now, why):
    assert lacking_approval(state(annotations).planned, "u", person(deleter), now) == why


@pytest.mark.parametrize(
    ("user", "uid", "now", "counts"),
    [
        pytest.param("ann", "u", NOW, True, id="their-own"),
        pytest.param("bob", "u", NOW, False, id="another-s"),
        pytest.param("ann", "later", NOW, False, id="of-an-earlier-object"),
        pytest.param("ann", "u", NOW + 1, False, id="at-its-end"),
    ],
)
def test_when_an_override_counts(user, uid, now, counts):
    assert (override_by(user, override(), uid, now) is not None) is counts
