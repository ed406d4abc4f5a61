"""Nothing that a legal hold covers is destroyed until the last hold is cleared."""

import json
from datetime import timedelta

import pytest

from tests.support.kcp import LC, MERGE, at, listed, ok, refusal, release, vwgate
from tests.support.workspaces import sleep_until
from vwgate.sandbox.admin import wait_for


@pytest.fixture(scope="module")
def bare(platform):
    """A type with no retention and no terminator."""
    return platform.new_type()


def test_a_hold_covers_descendants_and_makes_ancestors_wait(platform, bare):
    org = platform.root.child()
    team, sibling = org.child(), org.child(bare)
    app = team.child(bare)
    tree = (org, team, sibling, app)

    ok(team.set_hold(freeze=True))
    assert [one.is_frozen() for one in tree] == [False, True, False, True]
    ok(team.set_hold())  # the same reason replaces the hold
    assert [one.is_frozen() for one in tree] == [False] * 4

    assert "until a legal hold is cleared" in app.delete().headers["Warning"]
    assert app.await_state("Retained").under_legal_hold
    assert "no legal hold of its own" in refusal(app.clear_hold(), 404)
    assert "legal hold" in refusal(app.purge(), 409)
    ok(app.undelete())
    app.await_back()

    assert "until a legal hold is cleared" in org.delete().headers["Warning"]
    for one in tree:
        one.await_frozen()
    assert "legal hold" in refusal(org.purge(), 409)
    platform.outwait_a_sweep()
    assert [one.path for one in tree if one.is_swept()] == []

    ok(team.clear_hold())
    for one in reversed(tree):
        one.await_swept()


def test_the_deletion_waits_for_the_last_of_several_holds(platform):
    def legal_hold(*words):
        return vwgate(platform.box.gateway_kubeconfig, "legal-hold", *words)

    workspace = platform.root.child(platform.new_type(retain_for="1s"))
    legal_hold("set", workspace.path, "--reason=case 1", "--freeze", "--yes")
    ok(workspace.set_hold("case 2"))
    assert workspace.is_frozen()
    holds = [hold for hold in json.loads(legal_hold("list", "-o", "json"))["items"] if hold["path"] == workspace.path]
    assert [(hold["reason"], hold["by"], hold["freeze"]) for hold in holds] == [
        ("case 1", "admin", True),
        ("case 2", "admin", False),
    ]

    sleep_until(workspace.retain().retained_until + timedelta(seconds=1))
    ok(workspace.undelete())  # past its retention, since no terminator has run
    assert (len(workspace.record().legal_holds), workspace.is_frozen()) == (2, True)

    sleep_until(workspace.retain().retained_until + timedelta(seconds=1))
    assert "case 2" in refusal(workspace.clear_hold("case 3"), 404)
    assert "has 1 more" in legal_hold("clear", workspace.path, "--reason=case 1", "--yes")
    assert (workspace.record().state, workspace.is_swept()) == ("Retained", False)
    ok(workspace.clear_hold("case 2"))
    workspace.await_swept()
    assert workspace.await_audit("legal-hold-set")["annotations"]["vwgate/reason"] == "case 1"
    assert workspace.await_audit("legal-hold-cleared")["user"]["username"] == "admin"


def test_clearing_a_freeze_thaws_and_leaves_an_ordinary_workspace(platform, bare):
    workspace = platform.root.child(bare)
    ok(workspace.set_hold(freeze=True))
    assert workspace.is_frozen()
    ok(workspace.clear_hold())
    workspace.await_back()
    assert "Warning" not in workspace.delete().headers
    workspace.await_swept()


def test_a_hold_set_during_a_terminators_turn_stops_it_and_its_deadline(platform):
    controller, holder = platform.clients["user-1"], platform.new_holder()
    workspace = platform.root.child(holder)
    workspace.delete()
    wait_for(lambda: listed(controller, holder), "its turn")
    ok(workspace.set_hold())
    platform.annotate(holder, deadline="1s", on_deadline="release")
    assert (listed(controller, holder), workspace.is_frozen()) == (set(), True)
    patch = {"status": {"terminators": []}}
    assert not controller.patch(
        f"{at(holder, workspace.cluster)}{LC}/cluster/status", json=patch, headers=MERGE
    ).is_success
    assert "terminators may have run" in refusal(workspace.undelete(), 409)
    platform.outwait_a_sweep()
    assert (workspace.record().holders, workspace.is_swept()) == ((holder,), False)

    platform.annotate(holder, deadline=None, on_deadline=None)
    ok(workspace.clear_hold())
    wait_for(lambda: listed(controller, holder), "its turn to come again")
    release(controller, holder, workspace.cluster)
    workspace.await_swept()


def test_a_hold_that_cannot_work_is_refused(platform):
    workspace = platform.root.child(platform.new_type(terminator=True))
    assert "needs a reason" in refusal(workspace.set_hold(" "), 422)
    assert "shorter" in refusal(workspace.set_hold("x" * 513), 422)
    refusal(workspace.set_hold(freeze="yes"), 400)
    workspace.delete()
    workspace.await_swept()
    assert "nothing is left to hold" in refusal(workspace.set_hold(), 409)
