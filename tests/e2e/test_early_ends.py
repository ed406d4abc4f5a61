"""What must not end a retention early: a wrong clock, an outage, a typo, or a type that a tenant chose."""

from datetime import timedelta

from proxy.api.durations import now
from tests.support.kcp import TENANCY, ok, refusal, unique
from tests.support.replicas import Replica
from tests.support.tenancy import Tenancy, metric
from tests.support.workspaces import UNIVERSAL
from vwgate.sandbox.admin import wait_for

DAY = 86400


def retained(parent, entry):
    workspace = parent.child(entry)
    workspace.await_record(lambda record: record.retention, "its retention")
    workspace.retain()
    return workspace


def test_a_replica_whose_clock_is_40_days_ahead_ends_nothing_and_says_so(platform, tmp_path, monkeypatch):
    month, brief = platform.new_type(retain_for="30d"), platform.new_type(retain_for="2s")
    workspace = retained(platform.root, month)
    end = workspace.record().retained_until
    ahead = f"import time\nreal = time.time\ntime.time = lambda: real() + {40 * DAY}\n"
    (tmp_path / "sitecustomize.py").write_text(ahead)
    with monkeypatch.context() as environment:
        environment.setenv("PYTHONPATH", str(tmp_path))
        replica = Replica(platform.box)
    with replica, Tenancy(platform.box).gateway_stopped():
        assert abs(metric(replica.master, "vwgate_clock_skew_seconds", shard="root") - 40 * DAY) < 60
        with platform.through(replica):
            sentinel = retained(platform.root, brief)
            sentinel.await_swept()
            assert (workspace.record().state, workspace.record().retained_until) == ("Retained", end)
            ok(workspace.undelete())
            assert workspace.record().changed_at < now() + timedelta(minutes=1)


def test_an_end_that_passed_while_no_gateway_ran_is_postponed(platform):
    workspace = retained(platform.root, platform.new_type(retain_for="20s"))
    end = workspace.record().retained_until
    with Tenancy(platform.box).gateway_stopped():
        wait_for(lambda: now() > end + timedelta(seconds=1), "its end")
    assert workspace.await_record(lambda record: record.postponed, "a new end").retained_until > end + timedelta(0, 20)
    wait_for(lambda: platform.metric("vwgate_postponed_retentions"), "the metric")
    ok(workspace.undelete())
    assert workspace.await_event("RetentionPostponed")["type"] == "Warning"


def test_a_type_retains_each_descendant_that_is_deleted_by_itself(platform):
    entry = platform.new_type(UNIVERSAL, retain_children_for="1h")
    tenant = platform.root.child(entry)
    team = tenant.child(UNIVERSAL)
    project = retained(team, platform.new_type())
    assert project.record().retained_until == project.deletion_time() + timedelta(hours=1)
    assert project.record().retention == {entry: "1h"}
    ok(project.undelete())
    tenant.delete()
    project.await_swept()


def test_a_refused_undelete_says_that_nothing_retained_it(platform):
    workspace = platform.root.child(platform.new_holder())
    workspace.await_record(lambda record: record.holders, "its holder")
    workspace.delete()
    workspace.await_state("Held")
    message = refusal(workspace.undelete(), 409)
    assert ("vwgate/retain-children-for" in message, "past retention" in message) == (True, False)


def test_deleting_a_collection_warns_only_if_it_has_a_retained_workspace(platform):
    parent = platform.root.child(UNIVERSAL)
    plain, kept = parent.child(platform.new_type()), parent.child(platform.new_type(retain_for="1h"))
    kept.await_record(lambda record: record.retention, "its retention")
    only_plain = platform.admin.delete(parent.collection, params={"fieldSelector": f"metadata.name={plain.name}"})
    assert (only_plain.status_code, only_plain.headers.get("Warning")) == (200, None)
    assert f"{kept.path} is retained until" in platform.admin.delete(parent.collection).headers["Warning"]


def test_whoever_may_purge_for_the_platform_can_though_the_type_is_frozen_with_its_tree(platform):
    own = platform.new_type(UNIVERSAL, retain_for="1h")
    tenants = [platform.root.child(entry) for entry in (own, UNIVERSAL)]
    for tenant in tenants:
        inner = platform.box.admin.create_type(
            unique(), cluster=tenant.cluster, annotations={"vwgate/retain-for": "2h"}
        )
        tenant.child(inner).await_record(lambda record: record.retention, "its retention")
        tenant.retain()
        tenant.await_frozen()
        refusal(tenant.purge("user-2"), 403)
    platform.allow("user-2", "root", "purge", "workspacetypes", own.removeprefix("root:"))
    ok(tenants[0].purge("user-2"))
    refusal(tenants[1].purge("user-2"), 403)
    ok(tenants[1].purge("admin"))


def test_an_unknown_annotation_gets_an_event_on_its_type(platform):
    name = platform.box.admin.create_type(unique(), annotations={"vwgate/retain_for": "7d"}).removeprefix("root:")
    url, query = "/clusters/root/api/v1/namespaces/default/events", {"fieldSelector": f"involvedObject.name={name}"}
    [event, *_] = wait_for(lambda: ok(platform.master.get(url, params=query))["items"], "the Event")
    ok(platform.master.delete(f"/clusters/root{TENANCY}/workspacetypes/{name}"))
    assert (event["involvedObject"]["kind"], "did you mean vwgate/retain-for?" in event["message"]) == (
        "WorkspaceType",
        True,
    )


def test_a_legal_hold_on_root_is_refused_for_the_true_reason(platform):
    assert "each of its children" in refusal(platform.root.set_hold(), 409)
