"""A Workspace that names another tenant's cluster. user-2 is that tenant, and no admission policy is installed."""

import json
from contextlib import closing
from datetime import datetime, timedelta
from types import SimpleNamespace

import pytest

from proxy.api.durations import now
from tests.support.kcp import MERGE, ok, refusal, unique
from tests.support.shards import on, sharded_sandbox
from tests.support.workspaces import UNIVERSAL, Platform, Workspace
from vwgate.sandbox.admin import wait_for

RECORD, SIGNATURE, CHOICE = "vwgate/record", "vwgate/record-signature", "internal.tenancy.kcp.io/cluster"
MOUNT = {"mount": {"ref": {"apiVersion": "v1", "kind": "ConfigMap", "name": "none", "namespace": "default"}}}


@pytest.fixture(scope="module")
def scene(platform):
    box = platform.box
    home, retaining = platform.root.child(UNIVERSAL), platform.new_type(retain_for="1h")
    platform.allow("user-2", home.cluster, "*", "*")
    victim = platform.root.child(platform.new_type())
    ok(victim.set_hold())
    with box.client("user-2", box.front_proxy or box.shards[0]) as at_kcp:
        yield SimpleNamespace(home=home, victim=victim, retaining=retaining, at_kcp=at_kcp, platform=platform)


def create(client, home, spec, annotations):
    name = unique()
    document = {"apiVersion": "tenancy.kcp.io/v1alpha1", "kind": "Workspace", "spec": spec}
    answer = client.post(home.collection, json=document | {"metadata": {"name": name, "annotations": annotations}})
    return answer, Workspace(home.platform, home, name, "", home.depth + 1)


def copied(victim, **changes):
    annotations = victim.object()["metadata"]["annotations"]
    text = json.dumps(json.loads(annotations[RECORD]) | changes) if changes else annotations[RECORD]
    return {RECORD: text, SIGNATURE: annotations.get(SIGNATURE, "")}


def await_the_controller(scene):
    """It has dealt with the earlier events in that parent by the time that it has frozen a later child."""
    sentinel = scene.home.child(scene.retaining)
    sentinel.await_record(lambda record: record.retention, "its retention")
    sentinel.retain()
    sentinel.await_frozen()


def state_of(workspace):
    found = workspace.logical_cluster()
    metadata = found["metadata"]
    return metadata["annotations"][RECORD], metadata.get("deletionTimestamp"), found["spec"], found["status"]["phase"]


@pytest.mark.parametrize(
    "changes",
    [
        pytest.param({}, id="copied-record"),
        pytest.param({"legalHolds": [], "changedAt": "2100-01-01T00:00:00Z"}, id="forged-record"),
    ],
)
def test_a_mount_that_names_another_tenant_s_cluster_changes_nothing_there(scene, changes):
    victim, client = scene.victim, scene.at_kcp
    before = state_of(victim)
    answer, mount = create(client, scene.home, MOUNT, copied(victim, **changes))
    ok(answer)
    ok(client.patch(mount.url, json={"spec": {"cluster": victim.cluster}}, headers=MERGE))
    await_the_controller(scene)
    assert state_of(victim) == before
    refusal(mount.clear_hold(), 404)
    assert sum(scene.platform.metric("vwgate_unconfirmed_workspaces", shard=s) for s in scene.platform.box.shard_names)

    ok(client.delete(mount.url))
    await_the_controller(scene)
    assert (state_of(victim), mount.object(), len(victim.record().legal_holds)) == (before, None, 1)


@pytest.mark.real_kcp
def test_a_namesake_on_another_shard_does_not_stand_for_the_victim(tmp_path):
    """kcp takes the annotation for the name of the cluster to create, and looks for it on the chosen shard alone."""
    with sharded_sandbox(tmp_path) as box, closing(Platform(box)) as platform:
        home, retaining = platform.root.child(UNIVERSAL), platform.new_type(retain_for="1h")
        victim = platform.root.child(UNIVERSAL)  # on shard-1
        below = victim.child(retaining)
        below.await_record(lambda record: record.retention, "its retention")
        victim.await_record(lambda record: record.child_shards, "its protection")
        before = [state_of(victim), state_of(below)]
        made = datetime.fromisoformat(victim.logical_cluster()["metadata"]["creationTimestamp"])
        wait_for(lambda: now() > made + timedelta(seconds=2), "a later second")

        spec = {"type": {"path": "root", "name": retaining.removeprefix("root:")}} | on("root")
        with box.client("admin", box.front_proxy) as at_kcp:
            answer, namesake = create(at_kcp, home, spec, {CHOICE: victim.cluster})
            ok(answer)
            wait_for(lambda: namesake.object()["spec"].get("cluster") == victim.cluster, "kcp to schedule it")
            wait_for(lambda: "vwgate/deletion" in namesake.object()["metadata"]["finalizers"], "its finalizer")
            ok(at_kcp.delete(namesake.url))
        await_the_controller(SimpleNamespace(home=home, retaining=retaining))
        assert [state_of(victim), state_of(below)] == before
        refusal(namesake.purge(), 404)


def test_the_gateway_relays_no_write_that_claims_a_cluster(scene):
    client, victim = scene.platform.clients["user-2"], scene.victim
    assert CHOICE in refusal(create(client, scene.home, MOUNT, {CHOICE: victim.cluster})[0], 403)
    answer, mount = create(client, scene.home, MOUNT, {})
    ok(answer)
    for patch in ({"spec": {"cluster": victim.cluster}}, {"metadata": {"annotations": {CHOICE: victim.cluster}}}):
        assert "only kcp may" in refusal(client.patch(mount.url, json=patch, headers=MERGE), 403)
    disown = {"spec": {"owner": {"uid": "another"}}}
    assert "spec.owner" in refusal(scene.platform.admin.patch(scene.home.cluster_url, json=disown, headers=MERGE), 403)


def test_a_tenant_cannot_forge_or_disown_its_way_out_of_a_legal_hold(scene):
    own, client = scene.home.child(scene.platform.new_type()), scene.at_kcp
    ok(own.set_hold())
    forged = copied(own, legalHolds=[], changedAt="2100-01-01T00:00:00Z")
    ok(client.patch(own.url, json={"metadata": {"annotations": forged}}, headers=MERGE))
    own.await_record(lambda record: record.legal_holds, "its legal hold again")

    disown = {"metadata": {"annotations": {RECORD: None}}, "spec": {"owner": {"uid": "another"}}}
    ok(scene.platform.master.patch(own.cluster_url, json=disown, headers=MERGE))
    uid = own.object()["metadata"]["uid"]
    wait_for(lambda: own.logical_cluster()["spec"]["owner"]["uid"] == uid, "its owner again")
    assert own.retain().under_legal_hold
