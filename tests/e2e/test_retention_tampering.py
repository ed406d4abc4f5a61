"""Neither a workspace's owner nor its parent's admin can shorten a retention or clear a legal hold.

user-1 owns the workspaces, and user-2 may do anything in their parent. They try at the gateway, and then directly at
kcp with `vwgate policies` installed.
"""

import json
from contextlib import ExitStack, contextmanager
from types import SimpleNamespace

import pytest

from tests.support.kcp import APPLY, JSON_PATCH, MERGE, kubectl_command, ok, refusal, run, unique, vwgate
from tests.support.shards import on
from tests.support.workspaces import UNIVERSAL, Workspace, type_url
from vwgate.sandbox.admin import wait_for

RECORD, OURS, KCPS = "vwgate/record", "vwgate/deletion", "core.kcp.io/logicalcluster"
WORKSPACE = {"apiVersion": "tenancy.kcp.io/v1alpha1", "kind": "Workspace"}


def kubectl(box, *words, **options):
    return run(kubectl_command(box, "admin", "/clusters/root", *words), **options)


def await_policies(client, parent, in_force):
    probe = WORKSPACE | {"metadata": {"name": unique(), "annotations": {"vwgate/status": "x"}}, "spec": {}}

    def refused():
        return "vwgate-workspaces" in client.post(parent.collection, json=probe, params={"dryRun": "All"}).text

    wait_for(lambda: refused() is in_force, "kcp to notice the policies")


@contextmanager
def policies(platform):
    box, manifest = platform.box, vwgate("/no/such/file", "policies")
    bystander = platform.root.child(platform.new_type())
    kubectl(box, "apply", "-f", "-", input=manifest)
    try:
        yield
    finally:
        kubectl(box, "delete", "-f", "-", input=manifest)
        await_policies(platform.admin, platform.root, False)
        wait_for(lambda: OURS not in bystander.object()["metadata"]["finalizers"], "the gateway to let go")


def owned(parent, entry):
    """A child that user-1 has created."""
    platform, name = parent.platform, unique()
    spec = {"type": {"path": "root", "name": entry.removeprefix("root:")}}
    document = WORKSPACE | {"metadata": {"name": name}, "spec": spec | (on("root") if platform.box.shards[1:] else {})}
    wait_for(lambda: platform.clients["user-1"].post(parent.collection, json=document).is_success, "its creation")
    url = f"{parent.collection}/{name}"
    wait_for(lambda: ok(platform.admin.get(url)).get("status", {}).get("phase") == "Ready", "it to be ready")
    return Workspace(platform, parent, name, ok(platform.admin.get(url))["spec"]["cluster"], parent.depth + 1)


@pytest.fixture(scope="module", params=["at-the-gateway", "at-kcp"])
def scene(request, platform):
    box, at_kcp = platform.box, request.param == "at-kcp"
    retaining, bare = platform.new_type(retain_for="1h"), platform.new_type()
    parent = platform.root.child(UNIVERSAL)
    platform.allow("user-1", parent.cluster, "create", "workspaces")
    platform.allow("user-1", "root", "use", "workspacetypes", *(e.removeprefix("root:") for e in (retaining, bare)))
    platform.allow("user-2", parent.cluster, "*", "*")
    targets = {"living": owned(parent, retaining), "retained": owned(parent, retaining), "held": owned(parent, bare)}
    targets["living"].await_record(lambda record: record.retention, "its retention")
    targets["retained"].await_record(lambda record: record.retention, "its retention")
    targets["retained"].retain()
    targets["retained"].await_frozen()
    ok(targets["held"].set_hold())

    server = (box.front_proxy or box.shards[0]) if at_kcp else box.gateway
    with ExitStack() as stack:
        owner, boss, admin = (stack.enter_context(box.client(user, server)) for user in ("user-1", "user-2", "admin"))
        if at_kcp:
            stack.enter_context(policies(platform))
            await_policies(boss, parent, True)
        yield SimpleNamespace(parent=parent, targets=targets, owner=owner, boss=boss, admin=admin, type=retaining)


def protection(workspace):
    record, finalizers = workspace.record(), workspace.object()["metadata"]["finalizers"]
    return record.retention, record.retained_until, record.legal_holds, record.purged, {OURS, KCPS} <= {*finalizers}


def forged(document):
    record = json.loads(document["metadata"]["annotations"][RECORD])
    kept = {key: value for key, value in record.items() if key not in ("retention", "retainedUntil", "legalHolds")}
    return json.dumps(kept | {"purged": True, "changedAt": "2999-01-01T00:00:00Z"})


def merge(subresource="", **fields):
    def attempt(client, url, document):
        metadata = {key: value(document) if callable(value) else value for key, value in fields.items()}
        return client.patch(url + subresource, json={"metadata": metadata}, headers=MERGE)

    return attempt


def json_patch(client, url, _document):
    return client.patch(url, json=[{"op": "remove", "path": "/metadata/finalizers"}], headers=JSON_PATCH)


def replace(client, url, document):
    metadata = {key: value for key, value in document["metadata"].items() if key != "finalizers"}
    return client.put(url, json=document | {"metadata": metadata})


def apply(client, url, document):
    metadata = {"name": document["metadata"]["name"], "annotations": {RECORD: forged(document)}}
    query = {"fieldManager": "mine", "force": "true"}
    return client.patch(url, content=json.dumps(WORKSPACE | {"metadata": metadata}), headers=APPLY, params=query)


def with_forged_record(document):
    return {RECORD: forged(document)}


@pytest.mark.parametrize(
    ("attempt", "code"),
    [
        pytest.param(merge(labels={"team": "a"}), 200, id="adds-a-label"),
        pytest.param(merge(annotations={"vwgate/retain-for": "0"}), 200, id="annotates-the-workspace-like-a-type"),
        pytest.param(merge(finalizers=None), 403, id="removes-all-finalizers"),
        pytest.param(merge(finalizers=[KCPS]), 403, id="removes-our-finalizer"),
        pytest.param(merge(finalizers=[OURS]), 403, id="removes-kcps-finalizer"),
        pytest.param(json_patch, 403, id="json-patch"),
        pytest.param(replace, 403, id="replace"),
        pytest.param(apply, 403, id="apply"),
        pytest.param(merge(annotations={RECORD: None}), 403, id="removes-the-record"),
        pytest.param(merge(annotations=with_forged_record), 403, id="forges-the-record"),
        pytest.param(merge("/status", finalizers=None), None, id="finalizers-through-status"),
        pytest.param(merge("/status", annotations=with_forged_record), None, id="record-through-status"),
    ],
)
def test_the_parents_admin_edits_the_workspace(platform, scene, attempt, code):
    """kcp refuses tenants the subresource status. The stand-in allows it, and ignores metadata there."""
    code = code or (403 if platform.box.kcp else 200)
    for key, workspace in scene.targets.items():
        before = protection(workspace)

        def answered(workspace=workspace):
            answer = attempt(scene.boss, workspace.url, workspace.object())
            return answer.status_code != 409 and [answer]

        [answer] = wait_for(answered, "a write without a conflict")
        assert (answer.status_code, protection(workspace)) == (code, before), (key, answer.text)


@pytest.mark.parametrize("user", ["user-1", "user-2"])
def test_neither_has_the_verbs_or_can_edit_the_type(scene, user):
    refusal(scene.targets["retained"].purge(user), 403)
    refusal(scene.targets["held"].clear_hold(user=user), 403)
    client = scene.owner if user == "user-1" else scene.boss
    refusal(merge(annotations={"vwgate/retain-for": "1s"})(client, type_url(scene.type), None), 403)
    refusal(client.delete(type_url(scene.type)), 403)


def test_the_owner_cannot_thaw_its_cluster_or_edit_a_hold_away(scene):
    retained, held = scene.targets["retained"], scene.targets["held"]
    refusal(
        scene.owner.patch(f"{retained.cluster_url}/status", json={"status": {"phase": "Ready"}}, headers=MERGE), 403
    )
    refusal(scene.owner.delete(retained.cluster_url), 403)

    before = protection(held)
    for annotations in (with_forged_record, {RECORD: None}):
        ok(merge(annotations=annotations)(scene.owner, held.cluster_url, held.logical_cluster()))
        wait_for(
            lambda: "legalHolds" in held.logical_cluster()["metadata"]["annotations"].get(RECORD, ""), "the copy again"
        )
        assert protection(held) == before


def test_the_gateway_refuses_the_owner_a_delete_of_the_cluster_itself(platform, scene):
    owner, url = platform.clients["user-1"], scene.targets["held"].cluster_url
    owner.patch(url, json={"spec": {"directlyDeletable": True}}, headers=MERGE)
    assert "delete its Workspace instead" in refusal(owner.delete(url), 403)
    assert "delete its Workspace instead" in refusal(owner.delete(url.removesuffix("/cluster")), 403)


def test_no_way_of_deleting_gets_past_them(scene):
    """It comes last, since it deletes the scene."""
    living, retained, held = workspaces = [*scene.targets.values()]
    end = retained.record().retained_until
    for policy in ("Background", "Orphan", "Foreground") if scene.parent.platform.box.kcp else ("Background",):
        for workspace in (retained, held):
            ok(scene.boss.request("DELETE", workspace.url, json={"gracePeriodSeconds": 0, "propagationPolicy": policy}))
    ok(scene.boss.delete(scene.parent.collection))
    living.await_state("Retained")
    ok(scene.admin.delete(scene.parent.url))
    assert scene.parent.await_state("Retained").under_legal_hold
    scene.parent.platform.outwait_a_sweep()

    assert [one.path for one in (scene.parent, *workspaces) if one.is_swept() or not one.is_frozen()] == []
    assert (retained.record().retained_until, len(held.record().legal_holds)) == (end, 1)
    for workspace in (scene.parent, *workspaces):
        ok(workspace.undelete())
        workspace.await_back()
