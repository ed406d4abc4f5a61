"""Who learns a guard's verdict, who may override it, and what the operator can see of all workspaces' guards."""

import json
from contextlib import ExitStack

import pytest
import yaml

from tests.support.commands import invoke
from tests.support.guards import APPROVAL, DEPLOY, IF_USED, WEBHOOKS, crd, grant, install_webhook, may, owned_by
from tests.support.kcp import CONFIGMAPS, LC, MERGE, RBAC, TENANCY, ok, refusal, unique, vwgate
from tests.support.replicas import Replica
from vwgate.sandbox.admin import wait_for
from vwgate.sandbox.standin.bootstrap import CRDS

NAMESPACES = "/api/v1/namespaces"


class Tenant:
    """A workspace with a guarded ConfigMap, whose owner has no guard."""

    def __init__(self, box):
        self.name = unique()
        self.cluster = box.admin.create_workspace(self.name)
        self.url, self.prefix = f"/clusters/root{TENANCY}/workspaces/{self.name}", f"/clusters/{self.cluster}"
        self.direct = box.client("shard-admin", box.shards[0] + self.prefix)
        self.owner = box.admin.create(self.cluster, CONFIGMAPS, {"metadata": {"name": "owner"}})
        metadata = {"name": "ledger", "labels": APPROVAL, "ownerReferences": owned_by(self.owner)}
        box.admin.create(self.cluster, CONFIGMAPS, {"metadata": metadata})


@pytest.fixture(scope="module")
def tenant(box, shard):
    yield (tenant := Tenant(box))
    shard.client.delete(tenant.url)


def test_a_stranger_gets_kcp_s_own_refusal_and_causes_no_plan(box, tenant, replica, saboteur):
    box.admin.create(tenant.cluster, NAMESPACES, {"metadata": {"name": "busy", "labels": IF_USED}})
    box.admin.create(tenant.cluster, f"{NAMESPACES}/busy/configmaps", {"metadata": {"name": "one"}})
    stranger, at_kcp = replica.client("user-2"), box.client("user-2", box.shards[0])
    inside = [f"{NAMESPACES}/busy", f"{CONFIGMAPS}/owner", f"{CONFIGMAPS}/ledger", CONFIGMAPS]
    bases = ("", "/services/apiexport/x/y", "/services/apiexport/root/tenancy.kcp.io")
    wait_for(lambda: replica.master.delete(f"{tenant.url}?dryRun=All").status_code == 403, "the guard")
    for url in [tenant.url, *(base + tenant.prefix + path for base in bases for path in inside)]:
        saboteur.seen.clear()
        answer, expected = stranger.delete(url), at_kcp.delete(url)
        assert answer.status_code == expected.status_code >= 400, url
        assert "guard" not in answer.text
        assert "approv" not in answer.text
        reads = [seen for seen in saboteur.sent(tenant.prefix) if seen.method == "GET"]
        assert len(reads) <= (url.startswith(tenant.prefix) and not url.endswith("configmaps")), url
    ok(tenant.direct.patch(f"{NAMESPACES}/busy", json={"metadata": {"labels": None}}, headers=MERGE))


def test_a_delete_costs_what_the_guards_near_it_need(box, tenant, replica, saboteur):
    def cost(namespace):
        maps = f"{NAMESPACES}/{namespace}/configmaps"
        name = box.admin.create(tenant.cluster, maps, {"metadata": {"name": unique()}})["metadata"]["name"]
        saboteur.seen.clear()
        ok(replica.client("admin").delete(f"{tenant.prefix}{maps}/{name}"))
        return [seen.method for seen in saboteur.sent(tenant.prefix)]

    wait_for(lambda: cost("elsewhere") == ["GET", "DELETE"], "a delete in another namespace to need no plan")
    wait_for(lambda: cost("default") == ["GET", "DELETE", "GET", "DELETE"], "a plan that reads one owner")


def test_proposals_of_all_workspaces(box, tenant):
    proposer = box.kubeconfig("admin", box.gateway + tenant.prefix)
    invoke(proposer, "propose", "cm/ledger", "-n", "default", f"--reason={(reason := unique())}")

    def listed(user, *flags):
        answer = json.loads(
            invoke(box.kubeconfig(user, f"{box.gateway}/clusters/root"), "proposals", *flags, "--output=json").stdout
        )
        return [(one["cluster"], one["path"], one["object"]) for one in answer["items"] if one["reason"] == reason]

    expected = [(tenant.cluster, f"root:{tenant.name}", "configmaps/ledger in default")]
    assert (listed("shard-admin", "--all-workspaces"), listed("shard-admin"), listed("user-2", "-A")) == (
        expected,
        [],
        [],
    )
    # Who may not list across workspaces finds those of the workspaces that they can reach.
    role = grant(tenant.direct, "user-2", may("list", on="configmaps"))
    reader = box.kubeconfig("user-2", box.gateway + tenant.prefix)
    assert tenant.cluster in wait_for(lambda: invoke(reader, "proposals", "-A").stdout, "the grant")
    ok(tenant.direct.delete(f"{RBAC}/clusterrolebindings/{role}"))


def test_the_webhook_s_secret_tells_a_stranger_nothing_and_doctor_sees_what_it_covers(box, tenant, tmp_path):
    (tmp_path / "secret").write_text(secret := unique() * 3)
    kubeconfig, root = (
        box.kubeconfig("admin", box.gateway + tenant.prefix),
        box.client("admin", f"{box.shards[0]}/clusters/root"),
    )

    def findings():
        report = json.loads(invoke(kubeconfig, "doctor", "--output=json", code=None).stdout)["items"]
        return {one.get("remedy", "").rpartition(" ")[2] or one["result"] for one in report if one["check"] == "guards"}

    with ExitStack() as stack:
        replica = stack.enter_context(Replica(box, "--no-holds", f"--webhook-secret-file={tmp_path}/secret"))

        def ask(plural="configmaps", **claimed):
            metadata = ok(tenant.direct.get(f"{CONFIGMAPS}/owner"))["metadata"] | claimed
            metadata["annotations"] = {"kcp.io/cluster": tenant.cluster} | claimed.get("annotations", {})
            review = {"uid": "1", "operation": "DELETE", "oldObject": {"metadata": metadata}}
            review |= {"resource": {"version": "v1", "resource": plural}, "userInfo": {"groups": ["system:masters"]}}
            return ok(replica.master.post(f"/vwgate/admission/{secret}", json={"request": review}))["response"]

        wait_for(lambda: not ask()["allowed"], "the guard")
        assert "ledger" not in ask()["status"]["message"]
        guesses = [{"uid": "guessed"}, {"resourceVersion": "1"}, {"name": "absent"}, {"name": "../secrets"}]
        guesses += [
            {"annotations": {"kcp.io/cluster": unique("cluste")}},
            {"plural": "watch", "name": "secrets", "namespace": ""},
        ]
        assert [ask(**guess) for guess in guesses] == [{"uid": "1", "allowed": True}] * len(guesses)

        lingering = {"metadata": {"name": "lingering", "finalizers": ["example.com/linger"]}}
        box.admin.create(tenant.cluster, CONFIGMAPS, lingering)
        ok(tenant.direct.delete(f"{CONFIGMAPS}/lingering"))
        assert findings() == {"root", tenant.cluster}
        install_webhook(box, tenant.direct, replica, secret, ["configmaps", "namespaces", "events"])
        stack.callback(tenant.direct.delete, f"{WEBHOOKS}/vwgate-guards")
        assert findings() == {"root"}
        install_webhook(box, root, replica, secret, ["workspaces"])
        stack.callback(root.delete, f"{WEBHOOKS}/vwgate-guards")
        assert findings() == {"ok"}

        # With the gateway down, the deletes that fail are those for which the webhook is called.
        plain = box.admin.create(tenant.cluster, CONFIGMAPS, {"metadata": {"name": "plain"}})
        events = f"{NAMESPACES}/default/events"
        event = {"metadata": {"name": "one"}, "involvedObject": owned_by(plain)[0] | {"namespace": "default"}}
        box.admin.create(tenant.cluster, events, event)
        replica.child.stop()
        wait_for(lambda: tenant.direct.delete(f"{CONFIGMAPS}/plain?dryRun=All").status_code == 500, "the webhook")
        ok(tenant.direct.delete(f"{events}/one"))
        ok(tenant.direct.delete(f"{CONFIGMAPS}/lingering"))
        ok(tenant.direct.patch(f"{CONFIGMAPS}/lingering", json={"metadata": {"finalizers": None}}, headers=MERGE))


def test_someone_with_the_verb_in_root_overrides_a_tenant_s_guard(box):
    tenant = Tenant(box)
    root, operator = box.client("admin", f"{box.shards[0]}/clusters/root"), box.client("user-1")
    kubeconfig, reason = box.kubeconfig("user-1", f"{box.gateway}/clusters/root"), unique("contract ended ")
    roles = {role["metadata"]["name"]: role for role in yaml.safe_load_all((DEPLOY / "roles.yaml").read_text())}
    rules = roles["vwgate-override-guards"]["rules"]
    this_workspace = may("get", "patch", "delete", on="workspaces", group="tenancy.kcp.io")
    grant(root, "user-1", this_workspace | {"resourceNames": [tenant.name]})
    grant(tenant.direct, "user-1", *rules)
    wait_for(lambda: "only with approval" in operator.delete(f"{tenant.url}?dryRun=All").text, "the grant")
    override = ("override", f"workspace/{tenant.name}", f"--reason={reason}")
    assert '"override-guards" on workspaces.tenancy.kcp.io in root' in invoke(kubeconfig, *override, code=1).output

    role = grant(root, "user-1", *rules)
    try:
        wait_for(lambda: invoke(kubeconfig, *override, code=None).exit_code == 0, "the verb")
        refusal(box.client("shard-admin").delete(tenant.url), 403)
        ok(operator.delete(tenant.url))
    finally:
        ok(root.delete(f"{RBAC}/clusterrolebindings/{role}"))

    def audited():
        return [line for line in (box.directory / "audit.log").read_text().splitlines() if reason in line]

    [event] = map(json.loads, wait_for(audited, "the audit event"))
    assert (event["verb"], event["user"]["username"], event["objectRef"]["name"]) == ("delete", "user-1", tenant.name)
    assert "only with approval" in event["annotations"]["vwgate/guards-overridden"]


@pytest.mark.real_kcp
def test_a_guard_on_a_bound_kind_binds_its_provider_and_its_binding(box, shard, replica):
    provider, consumer = (box.admin.create_workspace(unique()) for _ in range(2))
    apis, spec = "/apis/apis.kcp.io/v1alpha1", crd("sprockets", "Namespaced")["spec"]
    spec["names"] |= {"singular": "sprocket", "listKind": "SprocketList"}
    spec["versions"][0]["schema"] = spec["versions"][0]["schema"]["openAPIV3Schema"]
    for cluster, kind, name, content in [
        (provider, "APIResourceSchema", "v1.sprockets.example.com", spec),
        (provider, "APIExport", "parts", {"latestResourceSchemas": ["v1.sprockets.example.com"]}),
        (consumer, "APIBinding", "parts", {"reference": {"export": {"path": provider, "name": "parts"}}}),
    ]:
        document = {"apiVersion": "apis.kcp.io/v1alpha1", "kind": kind, "metadata": {"name": name}, "spec": content}
        box.admin.create(cluster, f"{apis}/{kind.lower()}s", document)
    sprockets, prefix = "/apis/example.com/v1/namespaces/shop/sprockets", f"/clusters/{consumer}"
    guarded = {"apiVersion": "example.com/v1", "kind": "Sprocket", "metadata": {"name": "one", "labels": APPROVAL}}
    box.admin.create(consumer, sprockets, guarded)
    grant(
        box.client("admin", f"{box.shards[0]}/clusters/{provider}"),
        "user-1",
        may("*", on="apiexports/content", group="apis.kcp.io"),
    )
    as_provider = f"/services/apiexport/{provider}/parts{prefix}{sprockets}/one"
    wait_for(lambda: box.client("user-1").get(as_provider).is_success, "the virtual workspace")

    assert "only with approval" in refusal(box.client("user-1").delete(as_provider), 403)
    assert "approval" not in refusal(box.client("user-2").delete(as_provider), 403)
    # The replica did not relay the write, so it has the guard from its watch.
    for above in (f"{apis}/apibindings/parts", f"{NAMESPACES}/shop"):
        url = f"{prefix}{above}?dryRun=All"
        wait_for(lambda url=url: "sprockets.example.com/one" in replica.master.delete(url).text, "the refusal")
    box.admin.create(consumer, NAMESPACES, {"metadata": {"name": "empty"}})
    ok(replica.master.delete(f"{prefix}{NAMESPACES}/empty"))
    report = invoke(box.kubeconfig("admin", box.gateway + prefix), "doctor", code=None).stdout
    assert f"guards-webhook.yaml in cluster {provider}" in report
    everywhere = invoke(box.kubeconfig("shard-admin", box.gateway), "doctor", code=None).stdout
    assert "guards-webhook.yaml in cluster root" in everywhere
    assert "lists could not be read" not in everywhere
    ok(shard.client.delete(f"{prefix}{sprockets}/one"))


def test_no_claim_disowning_or_unserved_owner_gets_past_a_guard(box, request):
    tenant, other = Tenant(box), box.admin.create_workspace(unique())
    # The other tests expect doctor to find nothing of this one.
    request.addfinalizer(lambda: tenant.direct.delete(f"{CONFIGMAPS}?labelSelector=vwgate/guard"))
    gateway, mounts = box.client("shard-admin", box.gateway), f"/clusters/{other}{TENANCY}/workspaces"

    def delete(url):
        return gateway.delete(f"{url}?dryRun=All")

    mount = {"mount": {"ref": {"apiVersion": "v1", "kind": "ConfigMap", "name": "none", "namespace": "default"}}}
    document = {"apiVersion": "tenancy.kcp.io/v1alpha1", "kind": "Workspace", "metadata": {"name": "m"}, "spec": mount}
    box.admin.create(other, f"{TENANCY}/workspaces", document)
    with box.client("shard-admin", box.shards[0]) as at_kcp:
        ok(at_kcp.patch(f"{mounts}/m", json={"spec": {"cluster": tenant.cluster}}, headers=MERGE))
    wait_for(lambda: delete(f"{mounts}/m").status_code == 409, "the gateway to see the claim")
    assert "ledger" not in vwgate(box.gateway_kubeconfig, "preview", "workspace/m", f"--workspace={other}")

    assert "ledger" in refusal(delete(tenant.url), 403)
    ok(tenant.direct.patch(f"{LC}/cluster", json={"spec": {"owner": {"uid": "another"}}}, headers=MERGE))
    wait_for(lambda: delete(tenant.url).status_code != 403, "the gateway to see the new owner")
    assert "spec.owner.uid" in refusal(delete(tenant.url), 409)

    definition, url = crd(plural := f"{unique()}s"), f"{CRDS}/{plural}.example.com"
    box.admin.create(tenant.cluster, CRDS, definition)
    instance = {"apiVersion": "example.com/v1", "kind": plural[:-1].capitalize(), "metadata": {"name": "owner"}}
    owner = box.admin.create(tenant.cluster, f"/apis/example.com/v1/{plural}", instance)
    metadata = {"name": "owned", "labels": APPROVAL, "ownerReferences": owned_by(owner)}
    box.admin.create(tenant.cluster, CONFIGMAPS, {"metadata": metadata})
    wait_for(lambda: delete(tenant.prefix + url).status_code == 403, "the gateway to see the guard")
    versions = definition["spec"]["versions"]
    ok(tenant.direct.patch(url, json={"spec": {"versions": [versions[0] | {"served": False}]}}, headers=MERGE))
    request.addfinalizer(lambda: tenant.direct.patch(url, json={"spec": {"versions": versions}}, headers=MERGE))
    wait_for(lambda: tenant.direct.get(f"/apis/example.com/v1/{plural}").status_code == 404, "the kind to go")
    assert "owned" in refusal(delete(tenant.prefix + url), 403)
    for user in ("admin", "shard-admin"):  # the first looks in this workspace, and the second on all shards
        report = invoke(box.kubeconfig(user, box.gateway + tenant.prefix), "doctor", "--output=json", code=None)
        [warning] = [one for one in json.loads(report.stdout)["items"] if "cannot be listed" in one["detail"]]
        assert (warning["result"], f"{plural}.example.com" in warning["detail"]) == ("warn", True)
