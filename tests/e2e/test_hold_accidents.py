"""Ordinary mistakes, and all that a workspace's own admin can write. None of them ends a hold."""

import json
import time

import pytest

from tests.support.kcp import kubectl_command, run, unique
from tests.support.side_by_side import side_by_side
from tests.support.tenancy import (
    DELETION,
    KCPS,
    RECORD,
    SIGNATURE,
    STATUS,
    eventually,
    manifest,
    metric,
)

MOMENT = 0.3  # how long an accident lasts, in seconds


def misspelt(tenancy, holder):
    tenancy.annotate(holder, "True")
    log = tenancy.box.children["gateway"].log
    eventually(lambda: f"WorkspaceType {holder} has vwgate/hold-content" in log.read_text(), "the warning")


def emptied(tenancy, holder):
    tenancy.annotate(holder, "")


def absent_for_a_moment(tenancy, holder):
    tenancy.annotate(holder, None)
    time.sleep(MOMENT)
    tenancy.annotate(holder, "true")


def false_for_a_moment(tenancy, holder):
    tenancy.annotate(holder, "false")
    time.sleep(MOMENT)
    tenancy.annotate(holder, "true")


def deleted_and_created_again(tenancy, holder):
    tenancy.delete_type(holder)
    time.sleep(MOMENT)
    tenancy.holder(name=holder.removeprefix("root:"))


@side_by_side
@pytest.mark.parametrize(
    "accident", [misspelt, emptied, absent_for_a_moment, false_for_a_moment, deleted_and_created_again]
)
def test_a_types_accident_lifts_nothing(tenancy, accident):
    holder = tenancy.holder()
    living, held = tenancy.protected(holder), tenancy.held(holder)
    tenancy.outwait_a_lift()  # a new record would keep the hold by its age alone
    accident(tenancy, holder)
    living.delete()
    tenancy.outwait_a_lift()
    for workspace in (held, living):
        workspace.assert_held(holder)
        workspace.release(holder)
    for workspace in (held, living):
        workspace.finish()


def kubectl(box, verb, document):
    """At kcp, where the gateway cannot refuse it."""
    command = kubectl_command(box, "admin", "", verb, f"--server={box.shards[0]}/clusters/root", "--validate=false")
    run([*command, "-f", "-"], input=json.dumps(document))


def stripped(workspace):
    """What is left of a Workspace after kubectl replace with a manifest that knows nothing of the gateway."""
    stored = workspace.get()
    annotations = {k: v for k, v in stored["metadata"]["annotations"].items() if not k.startswith("vwgate/")}
    return stored | {"metadata": {"name": workspace.name, "annotations": annotations}}


@side_by_side
@pytest.mark.parametrize("verb", ["apply", "replace"])
def test_finalizers_that_kubectl_removes_come_back_with_kcps_own(box, tenancy, verb):
    holder, name = tenancy.holder(), unique()
    document = manifest(name, holder) | {"metadata": {"name": name, "finalizers": []}}
    kubectl(box, "apply", document)
    workspace = tenancy.scheduled(name)
    workspace.await_protection()
    kubectl(box, verb, document if verb == "apply" else stripped(workspace))
    eventually(lambda: [entry["step"] for entry in workspace.logs("info")].count("protect") == 2, "a new protection")
    workspace.await_protection()
    workspace.delete()
    tenancy.outwait_a_lift()
    workspace.finish(holder)


@side_by_side
@pytest.mark.parametrize("how", ["patch", "replace"])
def test_a_held_workspace_that_is_forced_away_is_read_released_and_then_deleted(box, tenancy, how):
    first, second = tenancy.holder(), tenancy.holder()
    workspace = tenancy.protected(tenancy.new_type(first, second))
    workspace.delete()
    workspace.await_turn(first)
    if how == "patch":
        workspace.patch(finalizers=None)
    else:
        kubectl(box, "replace", stripped(workspace))
    assert workspace.get() is None
    workspace.assert_held(first)
    workspace.release(first)
    tenancy.outwait_a_lift()
    workspace.finish(second)


def empties_status_terminators(workspace):
    before = metric(workspace.tenancy.master, "vwgate_hold_steps_total", step="restore")
    workspace.patch_cluster(status={"terminators": []})
    eventually(lambda: workspace.events().get("TerminatorRestored") == "Warning", "the Event")
    assert metric(workspace.tenancy.master, "vwgate_hold_steps_total", step="restore") > before
    assert "restore" in [entry.get("step") for entry in workspace.logs("warning")]


def empties_both_lists(workspace):
    workspace.patch_cluster(spec={"terminators": []})
    empties_status_terminators(workspace)


def forges_a_release(workspace):
    record = workspace.record
    forged = record | {"state": "Released", "holders": [], "turns": {}, "released": record["holders"]}
    forged["changedAt"] = "2999-01-01T00:00:00Z"
    workspace.patch_cluster(metadata={"annotations": {RECORD: json.dumps(forged)}})
    eventually(lambda: any("signature" in entry["error"] for entry in workspace.logs("error")), "the report")


def removes_the_record_and_the_terminators(workspace):
    workspace.patch_cluster(
        metadata={"annotations": {RECORD: None, SIGNATURE: None}, "labels": {"vwgate/parent": None}}
    )
    workspace.patch_cluster(spec={"terminators": []})
    workspace.patch_cluster(status={"terminators": [], "conditions": []})


def removes_the_workspaces_record(workspace):
    workspace.patch(annotations={RECORD: None, STATUS: None})


@side_by_side
@pytest.mark.parametrize("when", ["living", "held"])
@pytest.mark.parametrize(
    "edit",
    [
        empties_status_terminators,
        empties_both_lists,
        forges_a_release,
        removes_the_record_and_the_terminators,
        removes_the_workspaces_record,
    ],
)
def test_what_the_owner_edits_at_kcp_is_put_back(tenancy, edit, when):
    holder = tenancy.holder()
    workspace = tenancy.held(holder) if when == "held" else tenancy.protected(holder)
    edit(workspace)

    def restored():
        cluster = workspace.get_cluster()
        copy = json.loads(cluster["metadata"]["annotations"].get(RECORD, "null"))
        return copy == workspace.record and cluster["status"].get("terminators") == [holder]

    eventually(restored, "the record and the terminator")
    if when == "living":
        workspace.delete()
    tenancy.outwait_a_lift()
    assert workspace.record["holders"] == [holder]
    workspace.finish(holder)


@side_by_side
def test_a_signed_record_from_before_the_deletion_does_not_hide_the_hold(tenancy):
    workspace = tenancy.protected(holder := tenancy.holder())
    annotations = workspace.get_cluster()["metadata"]["annotations"]
    workspace.delete()
    workspace.await_turn(holder)
    workspace.patch_cluster(metadata={"annotations": {key: annotations[key] for key in (RECORD, SIGNATURE)}})
    tenancy.outwait_a_lift()
    workspace.finish(holder)


@side_by_side
def test_a_damaged_record_on_a_workspace_keeps_its_hold_until_it_is_removed(tenancy):
    workspace = tenancy.held(holder := tenancy.holder())
    workspace.patch(annotations={RECORD: '{"version":'})
    eventually(lambda: metric(tenancy.master, "vwgate_unreadable_objects"), "the metric")
    tenancy.outwait_a_lift()
    assert workspace.finalizers >= {KCPS, DELETION}
    workspace.assert_held(holder)
    workspace.patch(annotations={RECORD: None})
    workspace.finish(holder)
