"""The parts of tests/unit/released.yaml that only a running gateway shows: metrics, JSON output and stored names."""

import json
from types import SimpleNamespace

import pytest
from prometheus_client.parser import text_string_to_metric_families

from tests.support.kcp import CONFIGMAPS, TENANCY, listed, ok, refusal, release, unique, vwgate
from tests.support.released import RELEASED, changes, fields
from vwgate.sandbox.admin import wait_for

STORED = RELEASED["stored"]


@pytest.fixture(scope="module")
def held(box, master, controller):
    name = unique()
    metadata = {"name": name, "annotations": {STORED["hold annotation"]: "true"}}
    document = {"apiVersion": "tenancy.kcp.io/v1alpha1", "kind": "WorkspaceType", "metadata": metadata}
    box.admin.create("root", f"{TENANCY}/workspacetypes", document | {"spec": {"terminator": True}})
    box.admin.grant("user-1", terminator := f"root:{name}")
    cluster = box.admin.create_workspace(name, terminator)
    box.admin.delete_workspace(name)
    wait_for(lambda: listed(controller, terminator), "the hold")
    yield SimpleNamespace(name=name, terminator=terminator, cluster=cluster)
    release(master, terminator, cluster)


@pytest.fixture(scope="module")
def approved(box, shard):
    """A guarded ConfigMap in root whose deletion has been proposed and approved."""
    name = unique()
    box.admin.create("root", CONFIGMAPS, {"metadata": {"name": name, "labels": {STORED["guard label"]: "approval"}}})
    path = f"/clusters/root{CONFIGMAPS}/{name}"
    refusal(box.client("admin").delete(path), 403)
    vwgate(box.gateway_kubeconfig, "propose", "configmap", name, "--reason=unused")
    vwgate(box.gateway_kubeconfig, "approve", "configmap", name, "--context=shard-base")
    yield SimpleNamespace(name=name, path=path)
    ok(shard.client.delete(path))


@pytest.mark.parametrize("command", RELEASED["json fields"])
def test_json_output_keeps_its_fields(box, held, approved, command):
    words, code = {
        "why": ([held.cluster], 0),
        "preview": (["configmap", approved.name], 0),
        "doctor": (["--context=user-2", f"--terminator={held.terminator}"], 1),  # only a failure has a remedy
    }.get(command, ([], 0))
    output = json.loads(vwgate(box.gateway_kubeconfig, command, *words, "-o", "json", code=code))
    assert changes(RELEASED["json fields"][command], fields(output)) == []


def test_metrics_keep_their_names_types_and_labels(master, shard, held, new_type):
    terminator = new_type()
    release(master, terminator, shard.terminating(terminator))
    current = {
        sample.name: {"type": family.type, "labels": set(sample.labels)}
        for family in text_string_to_metric_families(master.get("/metrics").text)
        for sample in family.samples
    }
    assert changes(RELEASED["metrics"], current) == []


def test_a_hold_is_stored_under_the_same_names(box, shard, held):
    assert STORED["hold finalizer"] in box.admin.workspace(held.name)["metadata"]["finalizers"]
    expected = STORED["hold condition"]
    [condition] = [c for c in shard.get(held.cluster)["status"]["conditions"] if c["type"] == expected["type"]]
    condition["message"] = condition["message"].replace(held.terminator, "TERMINATOR")
    assert changes(expected, condition) == []


def test_an_approval_is_stored_under_the_same_names(shard, approved):
    annotations = ok(shard.client.get(approved.path))["metadata"]["annotations"]
    current = {key: fields(json.loads(text)) for key, text in annotations.items() if key.startswith("vwgate/deletion")}
    assert changes(STORED["approval annotations"], current) == []
