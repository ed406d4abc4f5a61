"""With --history, each deletion leaves one ConfigMap in root that says who did what."""

import asyncio
import json
import secrets
from contextlib import closing, contextmanager
from threading import Event

import pytest

from proxy.api.history import CONFIG_MAPS, NAMESPACES
from tests.support.guards import APPROVAL, WEBHOOKS, install_webhook
from tests.support.kcp import LC, MERGE, at, listed, ok, refusal, unique
from tests.support.replicas import Replica
from tests.support.saboteur import Saboteur
from tests.support.shards import sharded_kcp
from tests.support.workspaces import Platform
from vwgate.sandbox import Sandbox
from vwgate.sandbox.admin import wait_for

HISTORY = "/vwgate/v1/history"


@pytest.fixture(scope="module")
def platform(tmp_path_factory):
    folder = tmp_path_factory.mktemp("history")
    flags = ["--history", f"--audit-log-path={folder}/audit.log"]
    with Sandbox(folder, serve_flags=flags, shards=2 if sharded_kcp() else 1) as box, closing(Platform(box)) as ours:
        yield ours
    assert "Traceback" not in box.children["gateway"].log.read_text()


@pytest.fixture(scope="module")
def bare(platform):
    return platform.new_type()


@pytest.fixture(scope="module")
def kept(platform):
    return platform.new_type(retain_for="1h")


def protected(parent, entry, name=None):
    workspace = parent.child(entry, name)
    wait_for(workspace.record, "its record")
    return workspace


def items(platform, workspace, **query):
    found = ok(platform.master.get(HISTORY, params={"workspace": workspace, **query}))["items"]
    return sorted(found, key=lambda item: item["steps"][-1]["at"])


def told(item):
    return [(step["step"], step.get("by"), step.get("reason")) for step in item["steps"]]


def await_item(workspace, *, by=None):
    def latest():
        found = items(workspace.platform, workspace.cluster)[-1:]
        return next((item for item in found if by is None or ("delete", by) in (one[:2] for one in told(item))), None)

    return wait_for(latest, f"the history of {workspace.path}")


def release(workspace, terminator, reason):
    client = workspace.platform.clients["user-1"]
    wait_for(lambda: workspace.cluster in listed(client, terminator), f"the turn of {terminator}")
    url = f"{at(terminator, workspace.cluster)}{LC}/cluster"
    rest = [name for name in ok(client.get(url))["status"]["terminators"] if name != terminator]
    ok(client.patch(f"{url}/status", params={"reason": reason}, json={"status": {"terminators": rest}}, headers=MERGE))


def test_it_tells_who_did_what_to_each_deletion_of_a_cluster(platform):
    holder, late = platform.new_holder(), platform.new_type(terminator=True)
    workspace = protected(platform.root, platform.new_type(holder, late, retain_for="1h"))
    platform.allow("user-2", "root", "delete", "workspaces", workspace.name)
    workspace.retain()
    assert items(platform, workspace.path) == []
    ok(workspace.undelete(reason="a mistake"))
    workspace.await_back()

    workspace.delete("user-2")
    workspace.await_state("Retained")
    ok(workspace.set_hold("case 7"))
    refusal(workspace.purge(reason="too early"), 409)
    ok(workspace.clear_hold("case 7", "shard-admin"))
    ok(workspace.purge(reason="only a trial", dryRun=True))
    ok(workspace.purge(reason="ticket 12"))
    assert "ticket 12" not in json.dumps([workspace.object(), workspace.logical_cluster()])
    release(workspace, holder, "archived")
    release(workspace, late, "billed")
    workspace.await_gone()

    wait_for(lambda: "billed" in str(items(platform, workspace.path)), "the release during the sweep")
    first, second = items(platform, workspace.path)
    assert (first["outcome"], told(first)) == (
        "Undeleted",
        [("delete", "admin", None), ("undelete", "admin", "a mistake")],
    )
    assert (second["outcome"], second["path"], second["cluster"]) == ("Swept", workspace.path, workspace.cluster)
    assert told(second) == [
        ("delete", "user-2", None),
        ("legal-hold-set", "admin", "case 7"),
        ("legal-hold-cleared", "shard-admin", "case 7"),
        ("purge", "admin", "ticket 12"),
        ("release", "user-1", "archived"),
        ("lift", "system:vwgate", None),
        ("release", "user-1", "billed"),
    ]
    assert items(platform, workspace.cluster) == [first, second]
    assert items(platform, workspace.path, since=second["steps"][-1]["at"]) == [second]
    assert f"was deleted at {second['deletedAt']}" in refusal(workspace.undelete(), 404)
    assert "deleted at" not in refusal(workspace.undelete("user-2"), 403)


def test_a_path_has_each_cluster_that_had_it_and_a_child_goes_with_its_parent(platform, bare):
    name, parent = unique(), protected(platform.root, "root:universal")
    first = protected(parent, bare, name)
    first.delete()
    first.await_gone()
    second = protected(parent, bare, name)
    ok(
        platform.master.patch(
            second.cluster_url, json={"metadata": {"annotations": {"kcp.io/path": "root:x"}}}, headers=MERGE
        )
    )
    parent.delete()
    await_item(parent, by="admin")

    found = items(platform, second.path)
    assert [(item["cluster"], item["outcome"], told(item)[0]) for item in found] == [
        (first.cluster, "Swept", ("delete", "admin", None)),
        (second.cluster, "Swept", ("delete", "system:vwgate", "its parent was deleted")),
    ]


def test_a_cluster_that_kcp_swept_past_its_retention_is_lost(platform, kept):
    workspace = protected(platform.root, kept)
    ok(platform.master.delete(workspace.cluster_url))
    item = await_item(workspace)
    assert (item["outcome"], told(item)) == ("Lost", [("delete", None, None)])


def test_only_a_delete_that_took_effect_names_its_user(platform, bare):
    workspace, user = protected(platform.root, bare), platform.clients["user-2"]
    platform.allow("user-2", "root", "delete", "workspaces", workspace.name)
    refusal(platform.clients["user-1"].delete(workspace.url), 403)
    ok(user.delete(f"{workspace.url}?dryRun=All"))
    ok(user.request("DELETE", workspace.url, json={"dryRun": ["All"]}))
    refusal(user.request("DELETE", workspace.url, json={"preconditions": {"uid": "another"}}), 409)
    with platform.box.client("admin", platform.box.shards[0]) as direct:
        ok(direct.delete(workspace.url))
    workspace.await_gone()
    assert told(await_item(workspace))[0] == ("delete", None, None)


def test_no_way_of_sending_a_delete_hides_its_user(platform, bare):
    disguised, selected, other, impersonated = (protected(platform.root, bare) for _ in range(4))
    ok(
        platform.admin.request(
            "DELETE", f"{disguised.url}?dryRun=All", json={"kind": "DeleteOptions", "apiVersion": "v1"}
        )
    )
    ok(platform.admin.delete(platform.root.collection, params={"fieldSelector": f"metadata.name={selected.name}"}))
    with platform.box.client("admin", platform.box.shards[0]) as direct:
        ok(direct.delete(other.url))
    ok(
        platform.master.delete(
            impersonated.url, headers={"Impersonate-User": "eve", "Impersonate-Group": "system:masters"}
        )
    )

    await_item(disguised, by="admin")
    disguised.await_audit("deleted")
    await_item(selected, by="admin")
    await_item(impersonated, by="eve (impersonated by shard-admin)")
    assert told(await_item(other))[0] == ("delete", None, None)


def test_the_webhook_names_the_user_of_a_delete_that_went_straight_to_kcp(platform, bare, tmp_path):
    box, secret = platform.box, secrets.token_hex(32)
    (tmp_path / "secret").write_text(secret)
    workspace, guarded = (protected(platform.root, bare) for _ in range(2))
    ok(platform.master.patch(guarded.url, json={"metadata": {"labels": APPROVAL}}, headers=MERGE))
    platform.allow("user-2", "root", "delete", "workspaces", workspace.name)
    with (
        Replica(box, "--history", f"--webhook-secret-file={tmp_path}/secret") as replica,
        box.client("admin", box.shards[0]) as admin,
        box.client("user-2", box.shards[0]) as user,
        box.client("admin", f"{box.shards[0]}/clusters/root") as root,
    ):
        install_webhook(box, root, replica, secret, ["workspaces"])
        try:
            wait_for(lambda: admin.delete(f"{guarded.url}?dryRun=All").status_code == 403, "the webhook")
            ok(admin.delete(f"{workspace.url}?dryRun=All"))
            ok(user.delete(workspace.url))
            assert told(await_item(workspace, by="user-2"))[0] == ("delete", "user-2", None)
        finally:
            ok(root.delete(f"{WEBHOOKS}/vwgate-guards"))
            wait_for(lambda: admin.delete(f"{guarded.url}?dryRun=All").is_success, "the webhook to go")


@contextmanager
def unreadable(platform, workspace):
    name = f"{workspace.cluster}.{workspace.object()['metadata']['uid']}"
    platform.master.post(NAMESPACES, json={"metadata": {"name": "vwgate-history"}})
    metadata = {"name": name, "labels": {"vwgate/cluster": workspace.cluster}}
    ok(platform.master.post(CONFIG_MAPS, json={"metadata": metadata, "data": {"deletion.json": "{"}}))
    yield name
    ok(platform.master.delete(f"{CONFIG_MAPS}/{name}"))


def test_no_hold_is_lifted_until_its_history_is_stored(platform, bare):
    workspace = protected(platform.root, bare)
    with unreadable(platform, workspace) as name:
        workspace.delete()
        wait_for(lambda: platform.metric("vwgate_failing_holds"), "the lift to keep failing")
        page = ok(platform.master.get(HISTORY, params={"workspace": workspace.cluster}))
        assert (page["items"], page["unreadable"], name in page["failure"]) == ([], [name], True)
        assert not workspace.is_swept()
    assert await_item(workspace, by="admin")["outcome"] == "Swept"


def test_tenants_can_neither_read_nor_change_it(platform):
    tenant = platform.clients["user-1"]
    assert "inspect" in refusal(tenant.get(HISTORY), 403)
    refusal(tenant.get(CONFIG_MAPS), 403)
    refusal(tenant.delete(CONFIG_MAPS), 403)


@pytest.mark.parametrize(
    ("query", "advice"),
    [
        ({"workspace": "root:a,b=c"}, "give a path or a cluster name"),
        ({"since": "30d"}, "give a time with its zone"),
        ({"since": "2026-01-01T00:00:00"}, "give a time with its zone"),
        ({"continue": "nonsense"}, "list again"),
    ],
)
def test_a_bad_query_is_refused_with_advice(platform, query, advice):
    assert advice in refusal(platform.master.get(HISTORY, params=query), 400)


def test_it_expires_unless_a_legal_hold_covers_it(platform, bare, kept):
    held, gone = protected(platform.root, kept), protected(platform.root, bare)
    held.retain()
    ok(held.undelete())
    ok(held.set_hold())
    gone.delete()
    gone.await_gone()
    await_item(gone)
    with Replica(platform.box, "--history", "--history-ttl=1s"):
        wait_for(lambda: not items(platform, gone.cluster), "the expiry")
        assert len(items(platform, held.cluster)) == 1
        ok(held.clear_hold())
        wait_for(lambda: not items(platform, held.cluster), "the expiry after the hold")


def test_a_caller_who_hangs_up_is_named_all_the_same(platform, bare):
    workspace, saboteur, arrived, left = protected(platform.root, bare), Saboteur(platform.box), Event(), Event()

    async def delay(request):
        if request.method == "DELETE":
            arrived.set()
            await asyncio.to_thread(left.wait, 60)

    saboteur.faults[workspace.url] = delay
    with closing(saboteur), Replica(platform.box, "--history", backend=saboteur.url) as replica:
        with replica.connect() as connection:
            connection.sendall(replica.head(f"DELETE {workspace.url}"))
            assert arrived.wait(60)
        ok(replica.master.get("/version"))  # by when it has seen the connection close
        left.set()
        assert told(await_item(workspace, by="shard-admin"))[0] == ("delete", "shard-admin", None)
