"""Which deletions are retained and for how long, and what tenants and operators see of that."""

from datetime import UTC, datetime, timedelta

from proxy.api.durations import timestamp
from tests.support.kcp import CONFIGMAPS, LIFT_DELAY, MERGE, kubectl_command, ok, refusal, run
from tests.support.workspaces import UNIVERSAL
from vwgate.sandbox.admin import wait_for

HOUR = timedelta(hours=1)


def test_an_existing_workspace_is_retained_through_extends_and_its_end_is_fixed(platform):
    base = platform.new_type()
    workspace = platform.root.child(platform.new_type(platform.new_type(base)))
    platform.annotate(base, retain_for="1h")
    workspace.await_record(lambda record: record.retention == {base: "1h"}, "its retention")
    end = workspace.retain().retained_until
    assert end == workspace.deletion_time() + HOUR

    for value in ("2h", "1s", None):
        platform.annotate(base, retain_for=value)
        platform.outwait_a_sweep("1s" if value else f"{LIFT_DELAY + 1}s")
        assert (workspace.record().state, workspace.record().retained_until) == ("Retained", end)


def test_a_retention_ends_by_itself(platform):
    workspace = platform.root.child(platform.new_type(retain_for="2s"))
    deleted = datetime.fromisoformat(workspace.delete().json()["metadata"]["deletionTimestamp"])
    workspace.await_swept()
    assert datetime.now(UTC) >= deleted + timedelta(seconds=2)


def test_the_longest_in_the_subtree_counts_and_a_child_deleted_earlier_keeps_its_own_end(platform):
    org = platform.root.child(platform.new_type(UNIVERSAL, retain_for="1h"))
    longer, earlier, brief = (org.child(platform.new_type(retain_for=value)) for value in ("2h", "1d", "4s"))
    own_end = earlier.retain().retained_until
    brief.delete()
    assert org.retain().retained_until == org.deletion_time() + 2 * HOUR
    assert "undelete that one first" in refusal(earlier.undelete("shard-admin"), 409)
    brief.await_swept()  # at its own end, although its parent is frozen

    ok(org.undelete())
    org.await_back()
    longer.await_back()
    assert (earlier.record().state, earlier.record().retained_until, earlier.is_frozen()) == ("Retained", own_end, True)

    org.retain()
    ok(org.purge(reason="contract ended"))
    longer.await_swept()
    org.await_state("WaitingForChildren")
    assert (earlier.record().retained_until, earlier.is_swept(), org.is_swept()) == (own_end, False, False)
    ok(earlier.purge())
    org.await_swept()
    event = org.await_audit("purged")
    assert (event["user"]["username"], event["annotations"]["vwgate/reason"]) == ("admin", "contract ended")


def test_a_duration_that_cannot_be_read_retains_until_it_is_corrected(platform):
    entry = platform.new_type(platform.new_type(retain_for="1s"), retain_for="a week")
    workspace = platform.root.child(entry)
    assert "is corrected" in workspace.delete().headers["Warning"]
    platform.outwait_a_sweep()
    assert workspace.await_state("Retained").retained_until is None
    assert "a week" in workspace.object()["metadata"]["annotations"]["vwgate/status"]
    platform.annotate(entry, retain_for="7d")
    end = workspace.await_record(lambda record: record.retained_until, "an end").retained_until
    assert end == workspace.deletion_time() + timedelta(days=7)


def test_kubectl_and_the_audit_log_tell_who_deleted_it_and_until_when_it_stays(platform):
    def kubectl(*words):
        return run(kubectl_command(platform.box, "admin", "/clusters/root", *words))

    assert "Warning" not in platform.root.child(platform.new_type()).delete().headers
    workspace = platform.root.child(platform.new_type(retain_for="1h"))
    platform.allow("user-2", "root", "delete", "workspaces", workspace.name)
    warning = workspace.delete("user-2").headers["Warning"]
    assert f"{workspace.path} is retained until 20" in warning
    assert "--wait=false" in warning

    end = timestamp(workspace.await_state("Retained").retained_until)
    assert end in workspace.delete().headers["Warning"]
    workspace.await_event("Retained")
    fields, _, events = kubectl("describe", "workspace", workspace.name).partition("\nEvents:")
    assert f"Deleted, and retained until {end}" in fields
    assert f"Deleted, and retained until {end}" in events

    assert workspace.await_audit("deleted")["user"]["username"] == "user-2"
    notes = workspace.await_audit("hold", "retain")["annotations"]
    assert notes["vwgate/deleted-at"] == timestamp(workspace.deletion_time())


def test_the_metrics_tell_retained_from_stuck(platform):
    """Other tests' deletions may still be moving, so only states that last are counted."""

    def count(state):
        return platform.metric("vwgate_deletions", state=state)

    workspace = platform.root.child(platform.new_type(UNIVERSAL, retain_for="1h"))
    stuck = {"metadata": {"name": "stuck", "finalizers": ["example.com/bucket"]}}
    platform.box.admin.create(workspace.cluster, CONFIGMAPS, stuck)
    retained, legal = count("retained"), count("legal_hold")
    workspace.retain()
    wait_for(lambda: count("retained") == retained + 1, "it to count as retained")
    ok(workspace.set_hold())
    wait_for(lambda: (count("retained"), count("legal_hold")) == (retained, legal + 1), "it to count as held")
    ok(workspace.clear_hold())
    ok(workspace.purge())

    workspace.await_swept()
    wait_for(lambda: platform.metric("vwgate_oldest_deletion_seconds", state="finalizing") >= 3, "its age to grow")
    url = f"/clusters/{workspace.cluster}{CONFIGMAPS}/stuck"
    wait_for(lambda: "deletionTimestamp" in ok(platform.master.get(url))["metadata"], "the sweep to reach it")
    assert (count("retained"), count("legal_hold")) == (retained, legal)
    finalizing = count("finalizing")
    assert finalizing >= 1
    ok(platform.master.patch(url, json={"metadata": {"finalizers": None}}, headers=MERGE))
    wait_for(lambda: count("finalizing") < finalizing, "it to stop counting", 180)
