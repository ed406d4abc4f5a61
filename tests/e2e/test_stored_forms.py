"""What the last release stored still opens and finishes: the finalizer vwgate/hold and the condition ContentHeld."""

from types import SimpleNamespace

import pytest

from tests.support.kcp import LC, at, ok, refusal
from tests.support.side_by_side import side_by_side
from tests.support.tenancy import HOLD, KCPS, eventually


def begin_hold(workspace, *holders):
    condition = {"type": "ContentHeld", "status": "True", "reason": "WaitingForTerminators"}
    condition |= {"message": f"Content is kept for: {', '.join(holders)}", "lastTransitionTime": "2026-01-01T00:00:00Z"}
    conditions = [*workspace.get_cluster()["status"].get("conditions", ()), condition]
    workspace.patch_cluster("shard-admin", status={"phase": "Terminating", "conditions": conditions})


@pytest.fixture(scope="module")
def stored(box, tenancy):
    """Workspaces with two holders, as a gateway of the last release left them at each step of a deletion."""
    first, second = tenancy.holder(), tenancy.holder()
    both = tenancy.new_type(first, second)
    with tenancy.gateway_stopped():
        parent = tenancy.create()
        steps = ("living", "deleted", "held", "one_released", "not_yet_noticed", "both_released")
        found = {step: tenancy.create(both) for step in steps} | {"child": tenancy.create(both, parent=parent.cluster)}
        for step, workspace in found.items():
            if box.kcp:
                workspace.fill()
            workspace.patch(finalizers=[KCPS, HOLD])
            if step not in ("living", "child"):
                workspace.delete()
            if step in steps[2:]:
                begin_hold(workspace, first, second)
        for step, left in {"one_released": [second], "not_yet_noticed": [second], "both_released": []}.items():
            found[step].patch_cluster("shard-admin", status={"terminators": left})
        status = found["one_released"].get_cluster()["status"]
        for condition in status["conditions"]:
            condition["message"] = condition.get("message", "").replace(f"{first}, ", "")
        found["one_released"].patch_cluster("shard-admin", status={"conditions": status["conditions"]})
    return SimpleNamespace(first=first, second=second, parent=parent, **found)


@side_by_side
def test_a_living_workspace_gets_a_record_and_is_held_later(tenancy, stored):
    stored.living.await_protection()
    stored.living.delete()
    tenancy.outwait_a_lift()
    stored.living.finish(stored.first, stored.second)


@side_by_side
@pytest.mark.parametrize("step", ["deleted", "held"])
def test_a_deleted_workspace_is_held_for_both(tenancy, stored, step):
    tenancy.outwait_a_lift()
    getattr(stored, step).finish(stored.first, stored.second)


@side_by_side
@pytest.mark.parametrize("step", ["one_released", "not_yet_noticed"])
def test_a_holder_that_has_released_is_not_asked_again(tenancy, stored, step):
    workspace = getattr(stored, step)
    tenancy.outwait_a_lift()
    workspace.assert_held(stored.second)
    shown = ok(tenancy.controller.get(f"{at(stored.second, workspace.cluster)}{LC}/cluster"))
    assert shown["status"]["terminators"] == [stored.second]
    refusal(tenancy.controller.get(f"{at(stored.first, workspace.cluster)}{LC}/cluster"), 404)
    workspace.finish(stored.second)


@side_by_side
def test_a_hold_that_all_have_released_is_lifted(stored):
    stored.both_released.finish()


@side_by_side
def test_the_parent_of_a_protected_workspace_becomes_protected(stored):
    stored.parent.await_protection()
    stored.parent.delete()
    eventually(lambda: stored.parent.condition == ("True", "WaitingForChildren"), "the parent to wait")
    stored.child.finish(stored.first, stored.second)
    stored.parent.finish()
