"""Plans that span workspaces, and plans on a backend that fails."""

from contextlib import ExitStack

from aiohttp import web

from tests.support.guards import APPROVAL, IF_USED, WEBHOOKS, crd, grant, install_webhook, may
from tests.support.kcp import CONFIGMAPS, LC, MERGE, TENANCY, ok, refusal, unique, vwgate
from tests.support.replicas import Replica
from vwgate.sandbox.admin import wait_for
from vwgate.sandbox.standin.bootstrap import CRDS


def test_a_tenant_s_tree(box, shard, new_type, tmp_path):
    (tmp_path / "secret").write_text((secret := unique() * 3) + "\n")
    name, admin = unique(), box.admin
    terminator = new_type(extend={"with": [{"path": "root", "name": "universal"}]})  # so that it may have children
    top = admin.create_workspace(name, terminator)
    child = admin.create_workspace("child", parent=top)
    grandchild = admin.create_workspace("grandchild", parent=child)
    admin.create(top, CONFIGMAPS, {"metadata": {"name": "ledger"}})
    root, url = box.client("admin", f"{box.shards[0]}/clusters/root"), f"/clusters/root{TENANCY}/workspaces/{name}"
    for user in ("user-1", "user-2"):
        grant(root, user, may("delete", on="workspaces", group="tenancy.kcp.io") | {"resourceNames": [name]})
    ok(shard.client.patch(url, json={"metadata": {"labels": IF_USED}}, headers=MERGE))

    with ExitStack() as stack:
        replica = stack.enter_context(
            Replica(
                box,
                "--no-holds",
                "--cascade-group=team-2",
                f"--webhook-secret-file={tmp_path}/secret",
                "--log-level=debug",
            )
        )
        assert "only the API server" in refusal(replica.master.post("/vwgate/admission", json={}), 403)
        refusal(replica.master.post(f"/vwgate/admission/{secret}x", json={}), 401)
        made_up = {"name": name, "uid": "guessed", "labels": IF_USED, "annotations": {"kcp.io/cluster": "root"}}
        workspaces = {"group": "tenancy.kcp.io", "version": "v1alpha1", "resource": "workspaces"}
        review = {
            "uid": "1",
            "operation": "DELETE",
            "resource": workspaces,
            "userInfo": {},
            "oldObject": {"metadata": made_up},
        }
        answer = ok(replica.master.post(f"/vwgate/admission/{secret}", json={"request": review}))
        assert answer["response"] == {"uid": "1", "allowed": True}

        def refused_both_ways(user, code):
            assert "admission webhook" not in refusal(replica.client(user).delete(url), code)
            assert "admission webhook" in refusal(box.client(user, box.shards[0]).delete(url), code)

        install_webhook(box, root, replica, secret, ["workspaces"])
        stack.callback(root.delete, f"{WEBHOOKS}/vwgate-guards")
        wait_for(lambda: shard.client.delete(f"{url}?dryRun=All").status_code == 409, "the webhook")
        refused_both_ways("user-1", 409)
        refusal(replica.master.delete(f"/clusters/{top}{LC}/cluster"), 409)
        ok(replica.client("user-2").delete(f"{url}?dryRun=All"))

        ok(
            shard.client.patch(
                f"/clusters/{child}{TENANCY}/workspaces/grandchild",
                json={"metadata": {"labels": APPROVAL}},
                headers=MERGE,
            )
        )
        refused_both_ways("user-2", 403)
        tree = vwgate(box.gateway_kubeconfig, "preview", "workspace", name)
        for line in (
            "workspaces.tenancy.kcp.io/grandchild",
            "guard approval refuses",
            "guard if-used refuses",
            f"terminator {terminator}",
        ):
            assert line in tree
        assert "deletionTimestamp" not in admin.workspace(name)["metadata"]
        ok(shard.client.get(f"/clusters/{top}{CONFIGMAPS}/ledger"))

        vwgate(box.gateway_kubeconfig, "propose", "workspace", name)
        vwgate(box.gateway_kubeconfig, "approve", "workspace", name, "--context=shard-base")
        ok(replica.client("user-2").delete(url))
        wait_for(lambda: not shard.get(child) and not shard.get(grandchild), "the tree to drain", 120)
    assert secret not in replica.child.log.read_text()


def test_where_no_guard_is_a_delete_costs_one_read_and_is_never_refused(box, replica, saboteur):
    cluster = box.admin.create_workspace(unique())
    maps = f"/clusters/{cluster}{CONFIGMAPS}"

    def cost():
        name = box.admin.create(cluster, CONFIGMAPS, {"metadata": {"name": unique()}})["metadata"]["name"]
        saboteur.seen.clear()
        ok(replica.master.delete(f"{maps}/{name}"))
        return [seen.method for seen in saboteur.sent(f"/clusters/{cluster}/")]

    wait_for(lambda: cost() == ["GET", "DELETE"], "the index of guard labels to be complete")

    async def fail_reads(request):
        return None if request.method == "DELETE" else web.Response(status=500)

    saboteur.faults[cluster] = fail_reads
    assert cost() == ["GET", "DELETE"]


def test_a_plan_that_cannot_be_completed_refuses(box, shard, replica, saboteur):
    name = unique()
    box.admin.create("root", "/api/v1/namespaces", {"metadata": {"name": name, "labels": IF_USED}})
    saboteur.answer("/clusters/root/api/v1/secrets", 500)
    assert "secrets" in refusal(replica.master.delete(f"/clusters/root/api/v1/namespaces/{name}"), 503)
    assert [seen.method for seen in saboteur.sent(name)] == ["GET"]
    ok(
        shard.client.patch(
            f"/clusters/root/api/v1/namespaces/{name}", json={"metadata": {"labels": None}}, headers=MERGE
        )
    )


def test_a_kind_that_discovery_does_not_list_yet_is_still_planned(box, shard, replica, saboteur):
    plural, prefix = unique() + "s", "/clusters/root"
    box.admin.create("root", CRDS, crd(plural, labels=IF_USED))
    instance = {"apiVersion": "example.com/v1", "kind": plural[:-1].capitalize(), "metadata": {"name": "one"}}
    box.admin.create("root", f"/apis/example.com/v1/{plural}", instance)

    async def lag(request):
        return web.json_response({"resources": []}) if request.path.endswith("/v1") else None

    saboteur.faults["/apis/example.com/v1"] = lag
    assert "/one" in refusal(replica.master.delete(f"{prefix}{CRDS}/{plural}.example.com"), 409)
    ok(shard.client.delete(f"{prefix}{CRDS}/{plural}.example.com"))


def test_a_guard_binds_in_another_virtual_workspace_too(box, shard, replica, saboteur):
    name = unique()
    box.admin.create("root", CONFIGMAPS, {"metadata": {"name": name, "labels": APPROVAL}})
    refusal(replica.master.delete(f"/services/apiexport/root/clusters/clusters/root{CONFIGMAPS}:hash/{name}"), 403)
    assert {seen.method for seen in saboteur.sent(name)} == {"GET"}
    ok(shard.client.delete(f"/clusters/root{CONFIGMAPS}/{name}"))
