"""Each row gives the record after a request, or the status code and some words of the refusal."""

from functools import partial

import pytest
from msgspec.structs import replace

from proxy.api.records import DELETION_FINALIZER, KCP_FINALIZER, State
from proxy.deletion.policy import requests
from proxy.deletion.policy.facts import Descendant, Lineage
from routing.apierrors import StatusError
from tests.support.facts import (
    FREEZING_HOLD,
    HOLD,
    A,
    B,
    at,
    cluster,
    facts,
    held,
    living,
    past_retention,
    retained,
    times,
    workspace,
)

LEGAL, ENDED = living(legal_holds=(HOLD,)), retained(retained_until=at(-10))
UNDELETING, RELEASED = retained(state=State.UNDELETING), past_retention(State.RELEASED)
UNDELETING_LATE = replace(UNDELETING, retained_until=at(-10))
KCP_DOES_NOT_WAIT = facts(retained(), workspace=workspace(retained(), finalizers=(DELETION_FINALIZER,)))
SWEPT = facts(retained(), cluster=cluster(retained(), deleted="2027"))


def check(request, given, expected):
    if isinstance(expected, tuple):
        with pytest.raises(StatusError, match=expected[1]) as refusal:
            request(given)
        assert refusal.value.code == expected[0]
    else:
        assert request(given) == expected


@pytest.mark.parametrize(
    ("given", "expected"),
    [
        pytest.param(facts(held()), held(holders=(), turns={}, released=(A,)), id="its-turn"),
        pytest.param(facts(replace(RELEASED, released=(A,))), replace(RELEASED, released=(A,)), id="again"),
        pytest.param(facts(held(turns={B: at(0)})), (409, "not the turn"), id="another-s-turn"),
        pytest.param(facts(held(state=State.RETAINED)), (409, "not the turn"), id="retained"),
        pytest.param(facts(), (409, "not the turn"), id="no-record"),
        pytest.param(facts(held(legal_holds=(HOLD,))), (409, "legal hold"), id="a-legal-hold"),
    ],
)
def test_release(given, expected):
    check(partial(requests.release, terminator=A), given, expected)


@pytest.mark.parametrize(
    ("given", "expected"),
    [
        pytest.param(facts(retained(problems=("x",)), ancestors=(None, living())), UNDELETING, id="retained"),
        pytest.param(facts(UNDELETING), UNDELETING, id="again"),
        pytest.param(
            facts(retained(legal_holds=(FREEZING_HOLD,))),
            replace(UNDELETING, legal_holds=(FREEZING_HOLD,), frozen=True),
            id="stays-frozen",
        ),
        pytest.param(facts(ENDED), (409, "its retention ended at 2027-01-01T11:59:50Z"), id="ended"),
        pytest.param(facts(ENDED, times=times(watched_since=0)), UNDELETING_LATE, id="ended-unseen"),
        pytest.param(facts(ENDED, paused=True), UNDELETING_LATE, id="ended-during-a-pause"),
        pytest.param(
            facts(replace(ENDED, legal_holds=(HOLD,))),
            replace(UNDELETING_LATE, legal_holds=(HOLD,)),
            id="ended-under-a-legal-hold",
        ),
        pytest.param(
            facts(retained(retention_ended=True), paused=True), (409, "past retention"), id="holders-had-begun"
        ),
        pytest.param(facts(retained(purged=True), paused=True), (409, "it was purged"), id="purged"),
        pytest.param(facts(held()), (409, "no retention, and its terminators may have run"), id="held"),
        pytest.param(facts(retained(), ancestors=(retained(),)), (409, "undelete that one first"), id="deleted-above"),
        pytest.param(
            facts(living(), ancestors=(living(),)), (409, "not deleted, so it cannot be undeleted$"), id="living"
        ),
        pytest.param(
            facts(living(), ancestors=(retained(),)), (409, "a workspace above it is"), id="living-in-a-deleted-one"
        ),
        pytest.param(facts(deleted=True), (409, "it is not retained, so"), id="no-record"),
        pytest.param(facts(living(), deleted=True), (503, "try again"), id="not-taken-up"),
        pytest.param(SWEPT, (409, "sweeping.*past retention"), id="swept"),
        pytest.param(facts(deleted=True, cluster=None), (409, "sweeping.*not retained"), id="swept-with-no-retention"),
        pytest.param(KCP_DOES_NOT_WAIT, (409, "sweeping"), id="about-to-be-swept"),
    ],
)
def test_undelete(given, expected):
    check(partial(requests.undelete, url="https://kcp"), given, expected)


def test_a_workspace_that_was_removed_by_force_is_made_from_its_record():
    assert requests.undelete(facts(retained(), workspace=None), "https://kcp").manifest == {
        "apiVersion": "tenancy.kcp.io/v1alpha1",
        "kind": "Workspace",
        "metadata": {
            "name": "n",
            "annotations": {"core.kcp.io/shard": "beta"},
            "finalizers": [KCP_FINALIZER, DELETION_FINALIZER],
        },
        "spec": {"cluster": "c", "URL": "https://kcp", "type": {"path": "root", "name": "a"}},
    }


@pytest.mark.parametrize(
    ("given", "expected"),
    [
        pytest.param(facts(retained()), retained(purged=True), id="retained"),
        pytest.param(facts(retained(), paused=True), (409, "paused"), id="paused"),
        pytest.param(facts(retained(legal_holds=(HOLD,))), (409, "legal hold"), id="a-legal-hold"),
        pytest.param(
            facts(retained(), descendants=(Descendant(LEGAL, Lineage(), True),)),
            (409, "legal hold"),
            id="a-legal-hold-below",
        ),
        pytest.param(facts(UNDELETING), (409, "being undeleted"), id="being-undeleted"),
        pytest.param(facts(held()), (409, "terminators may have run"), id="held"),
        pytest.param(facts(living()), (409, "cannot be purged"), id="living"),
    ],
)
def test_purge(given, expected):
    check(requests.purge, given, expected)


def holds(count):
    return tuple(replace(HOLD, reason=str(number)) for number in range(count))


@pytest.mark.parametrize(
    ("given", "expected"),
    [
        pytest.param(facts(workspace=workspace(finalizers=())), replace(LEGAL, changed_at=at(0)), id="unprotected"),
        pytest.param(
            facts(living(legal_holds=(replace(HOLD, by="x"), FREEZING_HOLD))),
            living(legal_holds=(FREEZING_HOLD, HOLD)),
            id="replaces-its-namesake",
        ),
        pytest.param(facts(living(legal_holds=holds(15))), living(legal_holds=(*holds(15), HOLD)), id="the-sixteenth"),
        pytest.param(facts(living(legal_holds=holds(16))), (422, "16"), id="one-too-many"),
        pytest.param(facts(RELEASED), replace(RELEASED, legal_holds=(HOLD,)), id="not-yet-lifted"),
        pytest.param(
            facts(RELEASED, workspace=workspace(RELEASED, finalizers=(KCP_FINALIZER, "x"))),
            (409, "released"),
            id="lifted",
        ),
        pytest.param(
            facts(held(), workspace=workspace(held(), finalizers=(KCP_FINALIZER, "x"))),
            held(legal_holds=(HOLD,)),
            id="another-s-finalizer",
        ),
        pytest.param(facts(held(), workspace=None), held(legal_holds=(HOLD,)), id="removed-by-force"),
        pytest.param(facts(UNDELETING), (409, "being undeleted"), id="being-undeleted"),
        pytest.param(SWEPT, (409, "sweeping"), id="swept"),
        pytest.param(KCP_DOES_NOT_WAIT, (409, "sweeping"), id="about-to-be-swept"),
    ],
)
def test_set_a_legal_hold(given, expected):
    check(partial(requests.set_legal_hold, hold=HOLD), given, expected)


@pytest.mark.parametrize(
    ("record", "reason", "expected"),
    [
        pytest.param(living(legal_holds=(HOLD, FREEZING_HOLD)), "", living(), id="all"),
        pytest.param(living(legal_holds=(HOLD, FREEZING_HOLD)), "raid", LEGAL, id="one"),
        pytest.param(LEGAL, "raid", (404, "raid.*it has: .case."), id="another-reason"),
        pytest.param(living(), "", (404, "no legal hold of its own"), id="none"),
        pytest.param(None, "", (404, "no legal hold of its own"), id="no-record"),
    ],
)
def test_clear_legal_holds(record, reason, expected):
    check(partial(requests.clear_legal_holds, reason=reason), facts(record), expected)
