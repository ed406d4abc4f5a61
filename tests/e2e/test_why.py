"""Each thing that can keep kcp from deleting a workspace is named by `why`, and the command beside it works."""

import pytest

from tests.support.commands import invoke, paste, why_nodes
from tests.support.kcp import CONFIGMAPS, TENANCY, entry, unique
from vwgate.sandbox.admin import wait_for
from vwgate.sandbox.processes import free_port

NAMESPACES = "/api/v1/namespaces"
WEBHOOKS = "/apis/admissionregistration.k8s.io/v1/validatingwebhookconfigurations"
PIN = {"name": "pinned", "finalizers": ["example.com/pin"]}


def named(box, name, text, *flags):
    """The first line of the tree that has the text, once there is one."""

    def find():
        return next((node for node in why_nodes(box.admin_kubeconfig, name, *flags) if text in node["text"]), None)

    return wait_for(find, text)


def refuse_deletes(box, cluster, group, resource):
    """With a webhook that is down."""
    hook = {
        "name": "veto.example.com",
        "clientConfig": {"url": f"https://127.0.0.1:{free_port()}"},
        "rules": [{"operations": ["DELETE"], "apiGroups": [group], "apiVersions": ["*"], "resources": [resource]}],
        "admissionReviewVersions": ["v1"],
        "sideEffects": "None",
    }
    box.admin.create(cluster, WEBHOOKS, {"metadata": {"name": "veto"}, "webhooks": [hook]})


def test_finalizers_that_a_list_of_metadata_misses(box, master, new_type):
    name, holder = unique(), new_type(hold=True)
    cluster = box.admin.create_workspace(name, holder)
    box.admin.create(cluster, NAMESPACES, {"metadata": {"name": "pin"}, "spec": {"finalizers": ["example.com/spec"]}})
    box.admin.create(cluster, f"{NAMESPACES}/default/events", {"metadata": PIN, "involvedObject": {}})
    box.admin.delete_workspace(name)
    token = box.tokens["admin"]
    flags = ("--context=user-2", f"--token={token}")
    for text in (
        "example.com/spec in spec.finalizers of namespaces/pin",
        "example.com/pin on events/pinned",
        "hold: content",
    ):
        paste(box, named(box, cluster, text, *flags)["command"], TOKEN=token)
    box.admin.wait_until_gone(name, timeout=120)


def test_a_terminator_that_no_endpoint_can_name(box, shard):
    cluster = shard.terminating("root:org:path", keeper := entry())
    paste(box, named(box, cluster, "terminator root:org:path", "--context=shard-base")["command"])
    assert shard.get(cluster)["status"]["terminators"] == [keeper]


@pytest.mark.real_kcp
def test_kcp_s_own_conditions_are_shown(box):
    name = unique()
    cluster = box.admin.create_workspace(name)
    box.admin.create(cluster, CONFIGMAPS, {"metadata": PIN})
    box.admin.delete_workspace(name)
    named(box, cluster, "kcp says of logicalclusters.core.kcp.io/cluster: WorkspaceContentDeleted=False")
    assert "example.com/pin" in named(box, cluster, "namespaces/default: NamespaceFinalizersRemaining")["text"]
    paste(box, named(box, cluster, "example.com/pin on configmaps/pinned")["command"])
    box.admin.wait_until_gone(name, timeout=120)


@pytest.mark.real_kcp
def test_an_apibinding_says_what_it_waits_for(box):
    name = unique()
    cluster = box.admin.create_workspace(name)
    box.admin.create(
        cluster,
        f"{TENANCY}/workspacetypes",
        {"apiVersion": "tenancy.kcp.io/v1alpha1", "kind": "WorkspaceType", "metadata": PIN},
    )
    box.admin.delete_workspace(name)
    named(box, cluster, "BindingResourceDeleteSuccess=False")
    paste(box, named(box, cluster, "example.com/pin on workspacetypes")["command"])
    box.admin.wait_until_gone(name, timeout=120)


@pytest.mark.real_kcp
def test_a_webhook_that_keeps_kcp_from_deleting_the_cluster(box, master):
    name = unique()
    cluster = box.admin.create_workspace(name)
    refuse_deletes(box, cluster, "core.kcp.io", "logicalclusters")
    dry_run = f"/clusters/{cluster}/apis/core.kcp.io/v1alpha1/logicalclusters/cluster?dryRun=All"
    wait_for(lambda: "veto" in master.delete(dry_run).text, "the webhook to count", 20)
    box.admin.delete_workspace(name)
    named(box, cluster, "kcp has yet to delete the LogicalCluster")
    paste(box, named(box, cluster, "/veto may be refusing")["command"])
    box.admin.wait_until_gone(name, timeout=120)


@pytest.mark.real_kcp
def test_a_workspace_that_kcp_cannot_schedule(box):
    name, nowhere = unique(), {"selector": {"matchLabels": {"region": "nowhere"}}}
    document = {"apiVersion": "tenancy.kcp.io/v1alpha1", "kind": "Workspace", "metadata": {"name": name}}
    box.admin.create("root", f"{TENANCY}/workspaces", document | {"spec": {"location": nowhere}})
    wait_for(
        lambda: "Unschedulable" in invoke(box.admin_kubeconfig, "why", f"root:{name}", code=None).stdout, "the cause"
    )
    invoke(box.admin_kubeconfig, "why", f"root:{name}", "--exit-code", code=1)
    box.admin.delete_workspace(name)
