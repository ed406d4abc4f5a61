"""A hold from its start to its end, and what is said when there was none."""

import json

import pytest

from tests.support.kcp import CONFIGMAPS, LC, MERGE, Watch, at, await_event, listed, name_of, ok, refusal, vwgate
from tests.support.side_by_side import side_by_side
from tests.support.tenancy import DELETION, HOLD, KCPS, READ, STATUS, eventually, metric
from vwgate.sandbox.admin import Admin


@side_by_side
def test_without_a_hold_the_content_is_lost_while_the_terminator_still_waits(tenancy):
    terminator = tenancy.new_type(terminator=True, terminatorPermissions=READ)
    workspace = tenancy.create(terminator).fill()
    assert workspace.finalizers == {KCPS}
    workspace.delete()
    ledger = f"{at(terminator, workspace.cluster)}{CONFIGMAPS}/ledger"
    eventually(lambda: tenancy.controller.get(ledger).status_code == 404, "the sweep")
    workspace.release(terminator)
    workspace.finish()


@side_by_side
def test_a_controller_that_starts_late_reads_everything(tenancy):
    by_owner, by_rules = tenancy.holder(), tenancy.holder(terminatorPermissions=READ)
    workspace = tenancy.create(tenancy.new_type(by_owner, by_rules)).fill()
    workspace.await_protection()
    workspace.delete()
    unheld = tenancy.create().fill()
    unheld.delete()
    unheld.await_gone()
    tenancy.outwait_a_lift()
    workspace.finish(by_owner, by_rules)


@side_by_side
def test_holders_come_first_and_see_an_ordinary_terminating_cluster(tenancy):
    holder, later, controller = tenancy.holder(), tenancy.new_type(terminator=True), tenancy.controller
    workspace = tenancy.protected(tenancy.new_type(later, holder))
    before = ok(controller.get(at(holder) + LC))["metadata"]["resourceVersion"]
    workspace.delete()
    added = await_event(controller, at(holder) + LC, "ADDED", before)
    assert added["status"]["phase"] == "Terminating"
    assert added["metadata"]["deletionTimestamp"] == workspace.get()["metadata"]["deletionTimestamp"]
    assert not workspace.swept
    assert listed(controller, later) == set()
    refusal(controller.patch(f"{at(later, workspace.cluster)}{LC}/cluster/status", json={}, headers=MERGE), 404)
    workspace.release(holder)
    await_event(controller, at(holder) + LC, "DELETED", added["metadata"]["resourceVersion"])
    workspace.release(later)
    workspace.finish()


@side_by_side
def test_a_workspace_that_is_deleted_while_it_initializes_is_held(box, tenancy):
    holder = tenancy.holder()
    workspace = tenancy.create(tenancy.new_type(holder, tenancy.new_type(initializer=True)))
    if box.kcp:
        Admin(tenancy.direct("root")).create(workspace.cluster, "/api/v1/namespaces", {"metadata": {"name": "kept"}})
    workspace.await_protection()
    workspace.delete()
    tenancy.outwait_a_lift()
    workspace.assert_held(holder)
    if box.kcp:
        kept = ok(tenancy.controller.get(at(holder, workspace.cluster) + "/api/v1/namespaces/kept"))
        assert kept["status"]["phase"] == "Active"
    workspace.finish(holder)


@side_by_side
@pytest.mark.parametrize("ending", ["annotation-removed", "annotation-false", "type-deleted"])
def test_the_annotation_reaches_workspaces_that_exist_and_ending_it_lifts_their_holds(tenancy, ending):
    terminator = tenancy.new_type(terminator=True)
    living, deleted = tenancy.create(terminator), tenancy.create(terminator)
    tenancy.annotate(terminator, "true")
    for workspace in (living, deleted):
        workspace.await_protection()
    deleted.delete()
    deleted.assert_held(terminator)
    if ending == "type-deleted":
        tenancy.delete_type(terminator)
    else:
        tenancy.annotate(terminator, "false" if ending == "annotation-false" else None)
    eventually(lambda: living.finalizers == {KCPS} and deleted.swept, "the lifts")
    assert living.record == {}
    deleted.release(terminator)
    deleted.finish()


def assert_no_command_says_held(box, workspace, waiting):
    rows = json.loads(vwgate(box.admin_kubeconfig, "status", "--context=shard-base", "-o", "json"))["items"]
    assert [row["contentHeldFor"] for row in rows if row["cluster"] == workspace.cluster] == [[]]
    why = vwgate(box.admin_kubeconfig, "why", f"root:{workspace.name}")
    assert waiting in why
    assert "content is kept" not in why.lower()
    assert "nothing blocks" not in why


@side_by_side
def test_the_answer_to_a_release_no_longer_names_that_holder_in_its_condition(tenancy):
    first, second = tenancy.holder(), tenancy.holder()
    workspace = tenancy.protected(tenancy.new_type(first, second))
    workspace.delete()
    workspace.await_turn(first)
    url, patch = f"{at(first, workspace.cluster)}{LC}/cluster/status", {"status": {"terminators": [second]}}
    status = ok(tenancy.controller.patch(url, json=patch, headers=MERGE))["status"]
    messages = [condition["message"] for condition in status["conditions"] if condition["type"] == "ContentHeld"]
    assert (status["terminators"], messages) == ([second], [f"Content is kept for: {second}"])
    workspace.finish(second)


@side_by_side
def test_once_the_last_holder_has_released_nothing_says_that_the_content_is_held(box, tenancy):
    holder, later = tenancy.holder(), tenancy.new_type(terminator=True)
    workspace = tenancy.protected(tenancy.new_type(later, holder))
    workspace.delete()
    workspace.assert_held(holder)
    assert workspace.condition == ("True", "WaitingForTerminators")
    assert "content is held" in workspace.get()["metadata"]["annotations"][STATUS]
    workspace.release(holder)
    workspace.await_turn(later)
    assert workspace.condition == ("False", "Released")
    assert "released" in workspace.get()["metadata"]["annotations"][STATUS]
    assert_no_command_says_held(box, workspace, later)
    workspace.release(later)
    workspace.finish()


def deleted_before_its_type_held(tenancy):
    terminator = tenancy.new_type(terminator=True)
    workspace = tenancy.create(terminator)
    workspace.delete()
    eventually(lambda: workspace.swept, "the sweep")
    tenancy.annotate(terminator, "true")
    return workspace, terminator


def only_kcps_finalizer_is_left(tenancy):
    workspace = tenancy.held(holder := tenancy.holder())
    workspace.patch(finalizers=[KCPS])
    return workspace, holder


def only_our_finalizers_are_left(tenancy):
    workspace = tenancy.held(holder := tenancy.holder())
    workspace.patch(finalizers=[HOLD, DELETION])
    return workspace, holder


def its_logicalcluster_is_deleted(tenancy):
    workspace = tenancy.held(holder := tenancy.holder())
    workspace.delete_cluster()
    return workspace, holder


@side_by_side
@pytest.mark.parametrize(
    "cause",
    [
        deleted_before_its_type_held,
        only_kcps_finalizer_is_left,
        only_our_finalizers_are_left,
        its_logicalcluster_is_deleted,
    ],
)
def test_a_loss_is_never_quiet(box, tenancy, cause):
    before = metric(tenancy.master, "vwgate_content_lost_total")
    workspace, holder = cause(tenancy)
    eventually(lambda: workspace.condition == ("False", "Lost"), "the condition")
    eventually(lambda: workspace.events().get("ContentLost") == "Warning", "the Event")
    assert metric(tenancy.master, "vwgate_content_lost_total") > before
    if cause is not only_our_finalizers_are_left:  # without kcp's, the Workspace goes at once
        assert "before it was released" in workspace.get()["metadata"]["annotations"][STATUS]
    if cause is only_kcps_finalizer_is_left:
        assert_no_command_says_held(box, workspace, holder)
    workspace.release(holder)
    workspace.await_gone()
    assert [entry["holders"] for entry in workspace.logs("critical")] == [[holder]]


@side_by_side
def test_nothing_that_a_tenant_writes_makes_a_living_workspace_visible(tenancy):
    holder, master = tenancy.holder(), tenancy.master
    deleted, living = tenancy.held(holder), tenancy.protected(holder)
    model = deleted.get_cluster()
    copied = {key: value for key, value in model["metadata"]["annotations"].items() if key.startswith("vwgate/")}
    claim = [condition for condition in model["status"]["conditions"] if condition["type"] == "ContentHeld"]
    assert claim
    assert copied
    deleted.release(holder)
    eventually(lambda: not listed(master, holder), "the release")
    with Watch(master, at(holder) + LC, timeoutSeconds=4) as watch:
        # These are made as system:masters, which may write all that a tenant may and more.
        annotations = copied | {"kcp.io/path": model["metadata"]["annotations"]["kcp.io/path"]}
        living.patch_cluster("shard-admin", spec={"owner": model["spec"]["owner"]})
        living.patch_cluster("shard-admin", metadata={"annotations": annotations})
        living.patch_cluster("shard-admin", status={"phase": "Terminating", "conditions": claim})
        assert watch.rest() == []
    assert listed(master, holder) == set()
    refusal(master.get(f"{at(holder, living.cluster)}{LC}/cluster"), 404)
    refusal(master.get(at(holder, living.cluster) + CONFIGMAPS), 403)
    before = ok(master.get(at(holder) + LC))["metadata"]["resourceVersion"]
    living.delete()  # nor does the forgery get in the way of the real hold
    assert name_of(await_event(master, at(holder) + LC, "ADDED", before)) == living.cluster
    living.finish(holder)
