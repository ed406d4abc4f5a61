"""Nothing that one tenant stores can end the gateway, stop a watch, or keep another tenant from its hold."""

import asyncio
import json
import os
import sys

import pytest

from tests.support.guards import IF_USED, crd
from tests.support.kcp import CONFIGMAPS, MERGE, refusal, unique, vwgate
from tests.support.replicas import Replica
from tests.support.side_by_side import side_by_side
from tests.support.tenancy import DELETION, KCPS, cluster_url, eventually, metric, type_url
from vwgate.sandbox.admin import Admin

CRDS = "/apis/apiextensions.k8s.io/v1/customresourcedefinitions"
JSON = {"Content-Type": "application/json"}
DEEP = "<deep>"
# Past what Python 3.11 and 3.12 can decode. Only on 3.11 can the stand-in itself raise that limit.
DEPTHS = [1100, 9985] if os.environ.get("VWGATE_KCP") or sys.version_info < (3, 12) else [1100]
ANNOTATION_BYTES = 256 * 1024


def nested(document, depth, key="a"):
    """As JSON, with DEEP replaced by an object that Python could not encode."""
    return json.dumps(document).replace(f'"{DEEP}"', f'{{"{key}":' * depth + "{}" + "}" * depth)


def accepted(response, depth):
    assert response.is_success, response.text[:1000]
    assert "}" * depth in response.text
    return response.text


def replace(client, url):
    """kcp may write the object between the two requests."""
    while (response := client.put(url, content=client.get(url).content, headers=JSON)).status_code == 409:
        pass
    return response


def delete(client, url):
    """kcp can take long to serve a deep CRD's kind. Until it has, the gateway cannot tell if that kind has guards."""
    return eventually(
        lambda: "cannot be read" not in (response := client.delete(url)).text[:300] and response, "a list"
    )


@pytest.fixture(scope="module")
def tenant(tenancy):
    """A workspace with a guard, so that a CRD's delete in it is planned."""
    workspace = tenancy.create().fill()
    guarded = {"metadata": {"name": "guarded", "labels": IF_USED}}
    Admin(tenancy.direct(workspace.cluster)).create(workspace.cluster, CONFIGMAPS, guarded)
    yield workspace
    workspace.delete()


@side_by_side
@pytest.mark.parametrize("depth", DEPTHS)
def test_a_deeply_nested_crd_is_relayed_and_ends_no_gateway(box, tenancy, tenant, depth):
    definition, client, prefix = crd(plural := f"{unique()}s"), box.client("admin"), f"/clusters/{tenant.cluster}"
    definition["spec"]["versions"][0]["schema"]["openAPIV3Schema"]["example"] = DEEP
    url = f"{prefix}{CRDS}/{plural}.example.com"
    accepted(client.post(prefix + CRDS, content=nested(definition, depth), headers=JSON), depth)
    eventually(lambda: '"Established"' in accepted(client.get(url), depth), "the CRD")

    with Replica(box, "--no-holds") as replica:
        eventually(lambda: replica.master.get("/healthz/holds").is_success, "the watches")
        for gateway in (client, replica.client("admin")):
            accepted(gateway.patch(url, json={"metadata": {"labels": {unique(): "x"}}}, headers=MERGE), depth)
            accepted(replace(gateway, url), depth)
            accepted(delete(gateway, f"{url}?dryRun=All"), depth)
        other = tenancy.held(holder := tenancy.holder())
        accepted(delete(client, url), depth)
        other.await_turn(holder, replica.master)
    other.finish(holder)


@side_by_side
def test_deep_managed_fields_stop_no_hold(box, tenancy):
    depth = DEPTHS[0]  # at the other, each write takes the API server many seconds
    workspace = tenancy.protected(holder := tenancy.holder())
    for url, group in [
        (type_url(holder), "tenancy.kcp.io"),
        (workspace.url, "tenancy.kcp.io"),
        (cluster_url(workspace.cluster), "core.kcp.io"),
    ]:
        fields = {"manager": "deep", "operation": "Update", "apiVersion": f"{group}/v1alpha1", "fieldsType": "FieldsV1"}
        patch = {"metadata": {"labels": {"deep": "x"}, "managedFields": [fields | {"fieldsV1": DEEP}]}}
        accepted(box.client("admin").patch(url, content=nested(patch, depth, "f:a"), headers=MERGE), depth)
    accepted(box.client("admin").delete(workspace.url), depth)
    try:
        workspace.finish(holder)
    finally:
        tenancy.direct("root").delete(type_url(holder))  # other tests list the types in root


def filler(document):
    annotations = document["metadata"]["annotations"]
    return {"filler": "x" * (ANNOTATION_BYTES - len("filler") - sum(map(len, [*annotations, *annotations.values()])))}


@side_by_side
@pytest.mark.parametrize("full", ["Workspace", "LogicalCluster"])
def test_a_workspace_with_no_room_for_its_record_is_kept_until_there_is(tenancy, full):
    terminator = tenancy.new_type(terminator=True)
    workspace = tenancy.create(terminator)

    def annotate(annotations):
        if full == "Workspace":
            workspace.patch(annotations=annotations)
        else:
            workspace.patch_cluster(metadata={"annotations": annotations})

    annotate(filler(workspace.get() if full == "Workspace" else workspace.get_cluster()))
    tenancy.annotate(terminator, "true")
    eventually(lambda: workspace.finalizers >= {KCPS, DELETION}, "the finalizer")
    workspace.delete()
    eventually(lambda: any("keeps failing" in entry["event"] for entry in workspace.logs("warning")), "the warning")
    assert metric(tenancy.master, "vwgate_failing_holds") > 0
    tenancy.outwait_a_lift()
    workspace.assert_intact()
    annotate({"filler": None})
    workspace.finish(terminator)


def test_workspaces_with_hundreds_of_terminators_keep_no_other_tenant_waiting(box, tenancy, saboteur):
    """No read of the crowd's types is answered, so the other tenant's deletion cannot have waited for one."""
    holder, names = tenancy.holder(), [f"root:crowd{number}" for number in range(700)]
    crowd = [tenancy.protected(holder) for _ in range(8)]
    saboteur.faults["workspacetypes/crowd"] = lambda _: asyncio.Event().wait()
    with tenancy.gateway_stopped(), Replica(box, backend=saboteur.url) as replica:
        for workspace in crowd:
            workspace.patch_cluster(status={"terminators": [holder, *names]})
            workspace.delete()
        eventually(lambda: len(saboteur.sent("workspacetypes/crowd")) >= len(crowd), "the reads of their types")
        other = tenancy.protected(holder)
        other.delete()
        other.release(holder, replica.master)
        eventually(lambda: other.swept, "the lift")
        assert [workspace.swept for workspace in crowd] == [False] * len(crowd)
        for workspace in crowd[1:] if box.kcp else crowd:  # each step of one that keeps them takes 700 reads
            workspace.patch_cluster(status={"terminators": [holder]})
    for workspace in crowd:
        workspace.assert_held(holder)
        workspace.release(holder)
    if box.kcp:
        crowd[0].await_turn(names[-1], tenancy.master)
        crowd[0].patch_cluster(status={"terminators": []})


def test_holds_go_on_while_a_tenants_cluster_is_inactive(box, tenancy):
    holder, late, master = tenancy.holder(), tenancy.new_type(terminator=True), tenancy.master
    # kcp makes no workspace on that shard meanwhile.
    before, after, plain = tenancy.protected(holder), tenancy.protected(holder), tenancy.create(late)
    inactive = tenancy.create()
    eventually(lambda: master.get("/healthz/holds").is_success, "the watches")
    inactive.patch_cluster(metadata={"annotations": {"core.kcp.io/inactive": "true"}})
    try:
        eventually(lambda: master.get("/healthz/holds").status_code == 503, "the check to fail")
        assert metric(master, "vwgate_inactive_clusters") == 1
        before.delete()
        tenancy.annotate(late, "true")
        before.assert_held(holder)
        plain.await_protection()

        with tenancy.gateway_stopped():
            after.delete()
        for workspace in (before, after):
            workspace.assert_held(holder)
            workspace.release(holder)
        eventually(lambda: before.finalizers == after.finalizers == {KCPS}, "the lifts")
        assert "doctor" in refusal(master.get("/healthz/holds"), 503)
        assert "could delete a guarded object" in refusal(master.delete(f"{inactive.url}?dryRun=All"), 503)
        assert metric(master, "vwgate_watch_age_seconds", resource="workspaces") > 10
        report = vwgate(box.admin_kubeconfig, "doctor", "--context=shard-base", code=1)
    finally:
        inactive.patch_cluster(metadata={"annotations": {"core.kcp.io/inactive": None}})
        eventually(lambda: master.get("/healthz/holds").is_success, "the watches to come back")
    plain.delete()
    plain.finish(late)
    for workspace in (before, after):
        workspace.finish()
    assert inactive.cluster in report or inactive.name in report
