"""Clients that share no code with kubectl or with us, each in a held workspace through its terminator's URL."""

import json
from itertools import islice
from types import SimpleNamespace

import kr8s.asyncio
import pytest
from kr8s.asyncio.objects import ConfigMap
from kubernetes import client, config, dynamic, watch

from tests.support.kcp import CONFIGMAPS, RBAC, at, listed, name_of, run, unique
from vwgate.sandbox.admin import wait_for
from vwgate.sandbox.binaries import find_binary

CORE = ("core.kcp.io", "v1alpha1", "logicalclusters")
RULES = [{"apiGroups": ["*"], "resources": ["*"], "verbs": ["*"]}]


@pytest.fixture(scope="module")
def held(box, master, new_type):
    """Each client has a terminator of its own, and `last` keeps the workspace held when they have released it."""
    types = {
        "python": new_type(hold=True),
        "kr8s": new_type(hold=True, terminatorPermissions=RULES),
        "helm": new_type(hold=True, terminatorPermissions=RULES),
        "last": new_type(hold=True),
    }
    extended = [{"path": "root", "name": terminator.removeprefix("root:")} for terminator in types.values()]
    name = unique()
    cluster = box.admin.create_workspace(name, box.admin.create_type(name, extend={"with": extended}))
    box.admin.create(cluster, CONFIGMAPS, {"metadata": {"name": "ledger"}, "data": {"balance": "42"}})
    box.admin.create(cluster, f"{RBAC}/clusterroles", {"metadata": {"name": "CORP\\pat"}})
    box.admin.delete_workspace(name)
    wait_for(lambda: all(listed(master, terminator) for terminator in types.values()), "the hold")

    def kubeconfig(terminator, cluster=cluster):
        return str(box.kubeconfig("user-1", box.gateway + at(terminator, cluster)))

    return SimpleNamespace(**types, cluster=cluster, kubeconfig=kubeconfig)


def test_the_official_python_client(held, master, tmp_path):
    with config.new_client_from_config(held.kubeconfig(held.python, "*")) as api:
        found = client.CustomObjectsApi(api).list_cluster_custom_object(*CORE)["items"]
        assert [name_of(item) for item in found] == [held.cluster]
        resources = dynamic.DynamicClient(api, cache_file=tmp_path / "everywhere").resources
        assert [name_of(item) for item in resources.get(kind="LogicalCluster").get().items] == [held.cluster]

    with config.new_client_from_config(held.kubeconfig(held.python)) as api:
        core = client.CoreV1Api(api)
        assert core.read_namespaced_config_map("ledger", "default").data == {"balance": "42"}
        core.create_namespaced_config_map("default", {"metadata": {"name": "python"}})
        assert core.patch_namespaced_config_map("python", "default", {"data": {"a": "b"}}).data == {"a": "b"}
        events = watch.Watch().stream(core.list_namespaced_config_map, "default", field_selector="metadata.name=python")
        assert next(events)["type"] == "ADDED"
        core.delete_namespaced_config_map("python", "default")
        assert [event["type"] for event in islice(events, 1)] == ["DELETED"]
        events.close()
        assert client.RbacAuthorizationV1Api(api).read_cluster_role("CORP\\pat").metadata.name == "CORP\\pat"

        maps = dynamic.DynamicClient(api, cache_file=tmp_path / "cache").resources.get(
            api_version="v1", kind="ConfigMap"
        )
        assert maps.get("ledger", "default").data.balance == "42"

        objects = client.CustomObjectsApi(api)
        current = objects.get_cluster_custom_object(*CORE, "cluster")
        current["status"]["terminators"].remove(held.python)
        objects.patch_cluster_custom_object_status(
            *CORE, "cluster", {"status": {"terminators": current["status"]["terminators"]}}
        )
    wait_for(lambda: not listed(master, held.python), "the release")


async def test_kr8s(held, master):
    everywhere = await kr8s.asyncio.api(kubeconfig=held.kubeconfig(held.kr8s, "*"))
    assert [name_of(item.raw) async for item in everywhere.get("logicalclusters")] == [held.cluster]

    api = await kr8s.asyncio.api(kubeconfig=held.kubeconfig(held.kr8s))
    assert (await ConfigMap.get("ledger", "default", api=api)).data == {"balance": "42"}
    note = await ConfigMap({"metadata": {"name": "kr8s", "namespace": "default"}}, api=api)
    await note.create()
    await note.patch({"data": {"a": "b"}})
    events = api.watch("configmaps", namespace="default", field_selector="metadata.name=kr8s")
    kind, seen = await anext(events)
    assert (kind, seen.data) == ("ADDED", {"a": "b"})
    await note.delete()
    assert (await anext(events))[0] == "DELETED"
    await events.aclose()

    [cluster] = [item async for item in api.get("logicalclusters")]
    rest = [name for name in cluster.status.terminators if name != held.kr8s]
    await cluster.patch({"status": {"terminators": rest}}, subresource="status")
    wait_for(lambda: not listed(master, held.kr8s), "the release")


def test_helm(held, controller, tmp_path):
    (tmp_path / "chart/templates").mkdir(parents=True)
    (tmp_path / "chart/Chart.yaml").write_text("{apiVersion: v2, name: invoice, version: 1.0.0}")
    (tmp_path / "chart/templates/invoice.yaml").write_text(
        "apiVersion: v1\nkind: ConfigMap\nmetadata: {name: invoice}\ndata:\n"
        '  due: {{ (lookup "v1" "ConfigMap" "default" "ledger").data.balance }}{{ .Values.unit }}\n'
    )
    folders = {f"HELM_{kind}_HOME": tmp_path for kind in ("CACHE", "CONFIG", "DATA")} | {"KUBECACHEDIR": tmp_path}
    invoice = f"{at(held.helm, held.cluster)}{CONFIGMAPS}/invoice"

    def helm(*words):
        command = [find_binary("helm", "kubernetes-helm"), f"--kubeconfig={held.kubeconfig(held.helm)}", *words]
        return run(command, env=folders)

    helm("install", "bill", tmp_path / "chart", "--set=unit=EUR", "--wait", "--timeout=60s")
    assert controller.get(invoice).json()["data"] == {"due": "42EUR"}
    helm("upgrade", "bill", tmp_path / "chart", "--set=unit=CHF")
    assert controller.get(invoice).json()["data"] == {"due": "42CHF"}
    assert [(one["name"], one["revision"]) for one in json.loads(helm("list", "--output=json"))] == [("bill", "2")]
    helm("uninstall", "bill", "--wait", "--timeout=60s")
    assert controller.get(invoice).status_code == 404
