"""The order in which holders get a workspace, their deadlines, and holders that get its children too."""

from datetime import timedelta

import pytest

from tests.support.kcp import CONFIGMAPS, LC, MERGE, at, kubectl_command, listed, ok, refusal, release, run
from tests.support.workspaces import UNIVERSAL
from vwgate.sandbox.admin import wait_for


def await_turn(workspace, terminators, *expected):
    """Waits until exactly these of the terminators see the workspace."""
    controller = workspace.platform.clients["user-1"]

    def seeing():
        return {name for name in terminators if workspace.cluster in listed(controller, name)}

    wait_for(lambda: seeing() >= set(expected), f"the turn of {expected}")
    assert seeing() == set(expected)


def finish(workspace, terminator):
    release(workspace.platform.clients["user-1"], terminator, workspace.cluster)


def test_holders_run_by_stage_and_side_by_side_within_one(platform):
    controller = platform.clients["user-1"]
    last, left, right = platform.new_holder(stage="10"), platform.new_holder(stage="9"), platform.new_holder(stage="9")
    default, first = platform.new_holder(), platform.new_holder(stage="-1")
    plain = platform.new_type(terminator=True, stage="-5")  # without a hold it runs after the sweep all the same
    everyone = (plain, last, left, right, default, first)
    workspace = platform.root.child(platform.new_type(*everyone))
    workspace.delete()

    await_turn(workspace, everyone, first)
    early = {"status": {"terminators": [name for name in everyone if name != last]}}
    refusal(controller.patch(f"{at(last, workspace.cluster)}{LC}/cluster/status", json=early, headers=MERGE), 404)
    refusal(controller.get(at(last, workspace.cluster) + CONFIGMAPS), 403)
    described = run(kubectl_command(platform.box, "admin", "/clusters/root", "describe", "workspace", workspace.name))
    assert f"Waiting for {first} to release. Still to come: " in described

    for done, turn in ((first, [default]), (default, [left, right]), (right, [left]), (left, [last]), (last, [plain])):
        assert not workspace.is_swept()
        finish(workspace, done)
        await_turn(workspace, everyone, *turn)
        assert workspace.await_audit("released", done)["user"]["username"] == "user-1"
    finish(workspace, plain)
    workspace.await_swept()


def test_a_stage_that_cannot_be_read_gives_nobody_a_turn_until_it_is_corrected(platform):
    both = good, bad = platform.new_holder(stage="1"), platform.new_holder(stage="first")
    workspace = platform.root.child(platform.new_type(*both))
    workspace.delete()
    assert "vwgate/stage" in workspace.await_state("Held").problems[0]
    await_turn(workspace, both)
    assert workspace.await_event("ContentHeld")["type"] == "Warning"
    platform.annotate(bad, stage="2")
    await_turn(workspace, both, good)


@pytest.fixture(scope="module")
def late(platform):
    """A deleted workspace for each row, with a terminator that never answers."""
    policies = {
        "alert": {"deadline": "2s"},
        "release": {"deadline": "2s", "on_deadline": "release"},
        "bad-action": {"deadline": "2s", "on_deadline": "Release"},
        "bad-deadline": {"deadline": "2", "on_deadline": "release"},
        "in-time": {"deadline": "1h", "on_deadline": "release"},
    }
    rows = {}
    for holds in ("true", "false"):
        for key, policy in policies.items():
            entry = platform.new_type(terminator=True, hold_content=holds, **policy)
            rows[key, holds] = platform.root.child(entry), entry
    for workspace, _ in rows.values():
        workspace.delete()
    return rows


holders_and_others = pytest.mark.parametrize("holds", ["true", "false"], ids=["holder", "not-a-holder"])


@holders_and_others
@pytest.mark.parametrize("key", ["alert", "bad-action"])
def test_a_missed_deadline_is_reported_until_the_release(platform, late, key, holds):
    workspace, entry = late[key, holds]
    condition = wait_for(lambda: workspace.conditions().get("TerminatorOverdue"), "the condition")
    assert (condition["status"], condition["message"]) == ("True", f"Overdue: {entry}")
    event = workspace.await_event("TerminatorOverdue")
    assert (event["type"], entry in event["message"]) == ("Warning", True)
    wait_for(lambda: platform.metric("vwgate_overdue_workspaces", name=entry) == 1, "the metric")
    await_turn(workspace, [entry], entry)
    finish(workspace, entry)
    wait_for(lambda: platform.metric("vwgate_overdue_workspaces", name=entry) == 0, "the metric to fall")


@holders_and_others
def test_on_deadline_release_skips_the_terminator_and_records_that(platform, late, holds):
    workspace, entry = late["release", holds]
    assert entry in workspace.await_event("TerminatorSkipped")["message"]
    notes = workspace.await_audit("hold", "skip")["annotations"]
    assert (notes["vwgate/holders"], "deadline" in notes["vwgate/reason"]) == (entry, True)
    assert platform.metric("vwgate_hold_steps_total", step="skip") >= 1
    workspace.await_gone()


@holders_and_others
@pytest.mark.parametrize("key", ["bad-deadline", "in-time"])
def test_nobody_else_is_skipped(late, key, holds):
    late["release", holds][0].await_gone()
    workspace, entry = late[key, holds]
    await_turn(workspace, [entry], entry)
    assert "TerminatorOverdue" not in workspace.conditions()


def test_a_deadline_counts_from_the_start_of_the_turn(platform):
    both = first, second = platform.new_holder(), platform.new_holder(stage="1", deadline="2s")
    workspace = platform.root.child(platform.new_type(*both))
    workspace.delete()
    await_turn(workspace, both, first)
    platform.outwait_a_sweep("3s")
    assert workspace.record().overdue == ()
    finish(workspace, first)
    record = workspace.await_record(lambda record: record.overdue == (second,), "the deadline")
    assert record.changed_at >= record.turns[second] + timedelta(seconds=2) >= record.deleted_at + timedelta(seconds=4)


def test_include_children_gives_a_holder_every_descendant_under_its_own_rules(platform):
    controller = platform.clients["user-1"]
    both = including, _ = platform.new_holder(include_children="true"), platform.new_holder()
    org = platform.root.child(platform.new_type(UNIVERSAL, *both))
    team = org.child()
    app, single = team.child(platform.new_type()), org.child(platform.new_type())
    platform.box.admin.create(team.cluster, CONFIGMAPS, {"metadata": {"name": "ledger"}, "data": {"balance": "42"}})

    single.delete()  # while its parent lives
    await_turn(single, both, including)
    finish(single, including)
    single.await_swept()

    org.delete()
    await_turn(org, both, *both)
    await_turn(team, both)
    for terminator in both:
        finish(org, terminator)
    await_turn(team, both, including)
    inside = at(including, team.cluster)
    ledger = wait_for(
        lambda: (answer := controller.get(f"{inside}{CONFIGMAPS}/ledger")).is_success and answer, "access"
    )
    assert ok(ledger)["data"] == {"balance": "42"}
    refusal(controller.get(f"{inside}/api/v1/secrets"), 403)
    finish(team, including)
    await_turn(app, both, including)
    assert [one.path for one in (org, team, app) if one.is_swept()] == []
    finish(app, including)
    org.await_swept()
