"""The rules of kcp that the stand-in plays. Each test passes on both, and asks the shard, not the gateway."""

import hashlib
from contextlib import suppress
from types import SimpleNamespace

import httpx
import pytest

from tests.support.kcp import CONFIGMAPS, LC, MERGE, TENANCY, Watch, name_of, ok, refusal, run, unique
from vwgate.sandbox.admin import Admin, wait_for
from vwgate.sandbox.binaries import find_binary

WORKSPACES = f"/clusters/root{TENANCY}/workspaces"
ADMISSION = "/clusters/root/apis/admissionregistration.k8s.io/v1"
METADATA = {"Accept": "application/json;as=PartialObjectMetadataList;g=meta.k8s.io;v=v1"}
KCPS, OTHER = "core.kcp.io/logicalcluster", "example.com/other"
PHASE = "tenancy.kcp.io/phase"


@pytest.fixture(scope="module")
def owner(box):
    """It creates each workspace here, and is not in system:masters."""
    return Admin(box.client("admin", box.shards[0]))


@pytest.fixture(scope="module")
def terminator(owner):
    return owner.create_type(unique(), terminator=True)


@pytest.fixture(scope="module")
def new_workspace(owner):
    def create(type_name="root:universal"):
        cluster = owner.create_workspace(name := unique(), type_name)
        prefix = f"/clusters/{cluster}"
        return SimpleNamespace(name=name, cluster=cluster, path=f"{WORKSPACES}/{name}", prefix=prefix)

    return create


@pytest.fixture(scope="module")
def entered(owner, new_workspace):
    """The one workspace with content, since on the stand-in each of those costs a kube-apiserver."""
    workspace = new_workspace()
    owner.create(workspace.cluster, CONFIGMAPS, {"metadata": {"name": "kept"}})
    return workspace


def patch_metadata(client, path, **metadata):
    return ok(client.patch(path, json={"metadata": metadata}, headers=MERGE))


def phase_of(document):
    """None while the label trails the status."""
    phase = document["status"]["phase"]
    return phase if document["metadata"].get("labels", {}).get(PHASE) == phase else None


def is_deleted(cluster):
    return cluster is None or "deletionTimestamp" in cluster["metadata"]


def test_a_scheduled_workspace_and_its_cluster_point_to_each_other(owner, shard, new_workspace, terminator):
    new = new_workspace(terminator)
    wait_for(lambda: phase_of(owner.workspace(new.name)) == "Ready", "the label")
    workspace, cluster = owner.workspace(new.name), shard.get(new.cluster)
    assert workspace["metadata"]["finalizers"] == [KCPS]
    assert workspace["metadata"]["annotations"]["core.kcp.io/shard"] == "root"
    assert workspace["spec"]["URL"].endswith(f"/clusters/root:{new.name}")
    assert workspace["status"]["terminators"] == [terminator]
    assert cluster["spec"]["owner"]["uid"] == workspace["metadata"]["uid"]
    assert cluster["metadata"]["annotations"]["internal.tenancy.kcp.io/type"] == terminator


@pytest.mark.parametrize(
    ("finalizers", "deletes"),
    [
        pytest.param([KCPS], True, id="kcps-alone"),
        pytest.param([OTHER], True, id="another-alone"),
        pytest.param([KCPS, OTHER], False, id="both"),
    ],
)
def test_a_cluster_is_deleted_unless_its_workspace_has_both_finalizers(
    owner, shard, new_workspace, terminator, finalizers, deletes
):
    new = new_workspace(terminator)
    patch_metadata(owner.client, new.path, finalizers=finalizers)
    owner.delete_workspace(new.name)
    wait_for(lambda: phase_of(owner.workspace(new.name)) == "Terminating", "the phase")
    assert owner.workspace(new.name)["metadata"]["finalizers"] == finalizers
    assert is_deleted(shard.get(new.cluster)) is deletes


def test_a_workspace_goes_after_its_cluster_but_only_if_it_was_deleted(owner, shard, new_workspace):
    deleted, living, waiting, vanished = (new_workspace() for _ in range(4))
    patch_metadata(owner.client, vanished.path, finalizers=None)
    patch_metadata(owner.client, waiting.path, finalizers=[KCPS, OTHER])
    for workspace in (vanished, waiting):
        owner.delete_workspace(workspace.name)
    wait_for(lambda: phase_of(owner.workspace(waiting.name)) == "Deleting", "the phase")
    for workspace in (living, waiting):
        shard.delete(workspace.cluster)
    wait_for(lambda: is_deleted(shard.get(waiting.cluster)), "the deletion")
    owner.delete_workspace(deleted.name)
    owner.wait_until_gone(deleted.name)
    assert shard.get(deleted.cluster) is None
    wait_for(lambda: not shard.get(living.cluster) and not shard.get(waiting.cluster), "the clusters to go")

    assert owner.workspace(vanished.name) is None
    assert not is_deleted(shard.get(vanished.cluster))
    assert not is_deleted(owner.workspace(living.name))
    assert owner.workspace(waiting.name)["metadata"]["finalizers"] == [KCPS, OTHER]
    patch_metadata(owner.client, waiting.path, finalizers=[KCPS])
    owner.wait_until_gone(waiting.name)


@pytest.mark.parametrize("field", ["annotations", "labels"])
def test_no_key_is_reserved_for_masters(owner, shard, entered, field):
    """kcp's ReservedMetadata admission plugin would protect keys that end in kcp.io, but it is off."""
    keys = ("example.kcp.io/x", "example/x.kcp.io")
    for path in (entered.path, f"{entered.prefix}{LC}/cluster"):
        patch_metadata(shard.client, path, **{field: dict.fromkeys(keys, "masters")})
        changed = patch_metadata(owner.client, path, **{field: dict.fromkeys(keys, "owner")})
        assert [changed["metadata"][field][key] for key in keys] == ["owner", "owner"]
        removed = patch_metadata(owner.client, path, **{field: dict.fromkeys(keys)})
        assert not set(keys) & set(removed["metadata"][field])


def test_the_owner_can_rewrite_its_terminators_and_conditions(owner, new_workspace, terminator):
    path = f"{new_workspace(terminator).prefix}{LC}/cluster"
    assert not ok(owner.client.patch(path, json={"spec": {"terminators": []}}, headers=MERGE))["spec"].get(
        "terminators"
    )
    condition = {"type": "Mine", "status": "True", "lastTransitionTime": "2026-01-01T00:00:00Z"}
    patch = {"status": {"terminators": ["root:mine"], "conditions": [condition]}}
    status = ok(owner.client.patch(f"{path}/status", json=patch, headers=MERGE))["status"]
    assert (status["terminators"], status["conditions"]) == (["root:mine"], [condition])


def test_a_404_names_the_object_only_where_its_api_is_served(shard, new_workspace):
    empty = new_workspace().prefix
    for path, name in {
        f"/clusters/absent{LC}/cluster": "cluster",
        f"/clusters/root:absent{LC}/cluster": "root:absent",
        f"{WORKSPACES}/absent": "absent",
        f"/clusters/root{TENANCY}/workspacetypes/absent": "absent",
        f"{empty}{TENANCY}/workspaces/absent": "absent",
    }.items():
        refusal(response := shard.client.get(path), 404)
        assert response.json()["details"]["name"] == name
    assert ok(shard.client.get(f"{empty}{TENANCY}/workspaces"))["items"] == []
    for path in (
        f"/clusters/root/clusters/root{LC}/cluster",
        f"/clusters/root/clusters/*{LC}",
        f"/clusters/absent{TENANCY}/workspaces/absent",
    ):
        response = shard.client.get(path)
        assert (response.status_code, response.text) == (404, "404 page not found\n")


def test_phase_unavailable_refuses_all_but_masters(owner, shard, entered):
    def may_read(group):
        spec = {"user": "admin", "groups": [group], "resourceAttributes": {"verb": "list", "resource": "configmaps"}}
        reviews = f"{entered.prefix}/apis/authorization.k8s.io/v1/subjectaccessreviews"
        return ok(shard.client.post(reviews, json={"spec": spec}))["status"]["allowed"]

    content = f"{entered.prefix}{CONFIGMAPS}/kept"
    shard.patch(entered.cluster, {"status": {"phase": "Unavailable"}}, "/status")
    try:
        wait_for(lambda: phase_of(shard.get(entered.cluster)) == "Unavailable", "the label")
        refusal(owner.client.get(content), 403)
        refusal(owner.client.get(f"{entered.prefix}{LC}/cluster"), 403)
        ok(shard.client.get(content))
        assert (may_read("system:kcp:admin"), may_read("system:masters")) == (False, True)
        assert owner.workspace(entered.name)["status"]["phase"] == "Ready"
    finally:
        shard.patch(entered.cluster, {"status": {"phase": "Ready"}}, "/status")
    wait_for(lambda: owner.client.get(content).is_success, "the thaw")
    assert may_read("system:kcp:admin")


def test_masters_can_give_a_cluster_a_new_workspace(owner, shard, new_workspace, terminator):
    new = new_workspace(terminator)
    old = patch_metadata(owner.client, new.path, finalizers=[KCPS, OTHER])
    owner.delete_workspace(new.name)
    patch_metadata(shard.client, new.path, finalizers=None)
    owner.wait_until_gone(new.name)
    again = {key: old[key] for key in ("apiVersion", "kind", "spec")}
    again["metadata"] = {key: old["metadata"][key] for key in ("name", "annotations", "labels", "finalizers")}
    assert "spec.cluster" in refusal(owner.client.post(WORKSPACES, json=again), 403).lower()
    uid = ok(shard.client.post(WORKSPACES, json=again))["metadata"]["uid"]
    shard.patch(new.cluster, {"spec": {"owner": {"uid": uid}}})
    wait_for(lambda: phase_of(owner.workspace(new.name)) == "Ready", "the new Workspace")
    assert owner.workspace(new.name)["spec"] == old["spec"]
    assert name_of(ok(owner.client.get(f"/clusters/root:{new.name}{LC}/cluster"))) == new.cluster

    patch_metadata(owner.client, new.path, finalizers=[KCPS])
    owner.delete_workspace(new.name)
    wait_for(lambda: is_deleted(shard.get(new.cluster)), "the second deletion")


def test_clusters_are_listed_as_metadata_by_a_terminators_label(shard):
    cluster = shard.create(entry := f"root:{unique()}")
    digest = hashlib.sha224(entry.encode()).hexdigest()
    selector = f"{f'terminator.internal.kcp.io/{digest}'[:63]}={digest}"
    [item] = ok(shard.client.get(f"/clusters/*{LC}", params={"labelSelector": selector}, headers=METADATA))["items"]
    assert (name_of(item), item["kind"]) == (cluster, "PartialObjectMetadata")
    assert "namespace" not in item["metadata"]


def test_a_policy_in_root_applies_to_tenancy_objects_everywhere(owner, shard, entered, new_workspace):
    name = unique()
    rule = {"apiGroups": ["*"], "apiVersions": ["*"], "operations": ["CREATE"], "resourceNames": [name]}
    specs = {
        "validatingadmissionpolicies": {
            "matchConstraints": {"resourceRules": [rule | {"resources": ["workspaces", "workspacetypes", "secrets"]}]},
            "validations": [{"expression": "false", "message": "not that name"}],
        },
        "validatingadmissionpolicybindings": {"policyName": name, "validationActions": ["Deny"]},
    }

    def refuses(workspace, kind):
        body = {"apiVersion": "tenancy.kcp.io/v1alpha1", "kind": kind, "metadata": {"name": name}, "spec": {}}
        response = owner.client.post(f"{workspace.prefix}{TENANCY}/{kind.lower()}s?dryRun=All", json=body)
        return "not that name" in response.text

    for resource, spec in specs.items():
        ok(shard.client.post(f"{ADMISSION}/{resource}", json={"metadata": {"name": name}, "spec": spec}))
    try:
        wait_for(lambda: refuses(entered, "Workspace") and refuses(entered, "WorkspaceType"), "the policy")
        owner.create(entered.cluster, "/api/v1/namespaces/default/secrets", {"metadata": {"name": name}})
        later = new_workspace()
        assert refuses(later, "Workspace")
        owner.delete_workspace(later.name)
    finally:
        for resource in specs:
            ok(shard.client.delete(f"{ADMISSION}/{resource}/{name}"))
    wait_for(lambda: not refuses(entered, "Workspace"), "the policy to end")


def test_kubectl_describe_shows_a_workspaces_events(box, owner, entered):
    about = {"apiVersion": "tenancy.kcp.io/v1alpha1", "kind": "Workspace", "name": entered.name}
    about["uid"] = owner.workspace(entered.name)["metadata"]["uid"]
    event = {"metadata": {"name": unique()}, "involvedObject": about, "reason": "Tested", "message": "it shows"}
    owner.create("root", "/api/v1/namespaces/default/events", event)
    kubeconfig = box.kubeconfig("admin", f"{box.shards[0]}/clusters/root")
    kubectl = (find_binary("kubectl"), f"--kubeconfig={kubeconfig}", f"--cache-dir={box.directory}/cache")
    assert "it shows" in run([*kubectl, "describe", "workspace", entered.name])


def test_an_inactive_cluster_is_closed_and_stops_its_shards_wildcard_requests(owner, shard, entered):
    export = ok(shard.client.get("/clusters/root/apis/apis.kcp.io/v1alpha1/apiexports/tenancy.kcp.io"))
    everywhere = f"/clusters/*{TENANCY}/workspaces:{export['status']['identityHash']}"
    version = ok(shard.client.get(everywhere))["metadata"]["resourceVersion"]
    path, content = f"{entered.prefix}{LC}/cluster", f"{entered.prefix}{CONFIGMAPS}/kept"
    try:
        with Watch(shard.client, everywhere, resourceVersion=version) as watch:
            patch_metadata(owner.client, path, annotations={"core.kcp.io/inactive": "true"})
            watch.rest()
        wait_for(lambda: phase_of(ok(owner.client.get(path))) == "Inactive", "the phase")
        assert "inactive" in refusal(shard.client.get(content), 403)
        wait_for(lambda: status_code(shard.client, everywhere) == 504, "a list to be cancelled")
        with Watch(shard.client, everywhere, resourceVersion=version) as watch:
            watch.rest(timeout=5)
        inactive = ok(shard.client.get(f"/clusters/*{LC}", params={"labelSelector": f"{PHASE}=Inactive"}))
        assert [name_of(item) for item in inactive["items"]] == [entered.cluster]
    finally:
        patch_metadata(owner.client, path, annotations={"core.kcp.io/inactive": None})
    wait_for(lambda: phase_of(shard.get(entered.cluster)) == "Ready", "the phase")
    ok(shard.client.get(everywhere))
    ok(owner.client.get(content))


def status_code(client, path):
    """kcp sometimes drops the connection of a request that it has cancelled."""
    with suppress(httpx.RemoteProtocolError):
        return client.get(path).status_code
    return None
