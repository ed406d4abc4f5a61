"""Three shards. They are real if VWGATE_KCP has a front-proxy and a cache server beside it."""

import json
import random
import sys
from contextlib import ExitStack, closing, contextmanager
from pathlib import Path
from types import SimpleNamespace

import pytest
import trustme
from aiohttp import web

from tests.support.guards import APPROVAL
from tests.support.informer import Informer
from tests.support.kcp import (
    CONFIGMAPS,
    LC,
    LIFT_DELAY,
    MERGE,
    TENANCY,
    Shard,
    Watch,
    at,
    entry,
    listed,
    name_of,
    ok,
    refusal,
    release,
    unique,
    vwgate,
)
from tests.support.replicas import Replica
from tests.support.saboteur import Saboteur
from tests.support.shards import on, sharded_sandbox
from tests.support.side_by_side import side_by_side
from tests.support.tenancy import DELETION, Tenancy, cluster_url
from vwgate.errors import UserError
from vwgate.sandbox import Sandbox
from vwgate.sandbox.admin import wait_for
from vwgate.sandbox.processes import Child

NAMES = ("root", "shard-1", "shard-2")
SHARDS = "/clusters/root/apis/core.kcp.io/v1alpha1/shards"
EXAMPLES = Path(__file__).parents[2] / "examples"
DELAY = f"--hold-lift-delay={LIFT_DELAY}s"


def reaching(box, shard, url):
    return f"--shard-kubeconfig={shard}={box.kubeconfig('shard-admin', url)}"


@pytest.fixture(scope="module")
def fleet(tmp_path_factory):
    """The replica reaches shard-2 through a saboteur, by a kubeconfig of its own."""
    with sharded_sandbox(tmp_path_factory.mktemp("shards"), shards=3, serve_flags=[DELAY]) as box:
        saboteur = Saboteur(box, box.shards[2])
        with Replica(box, DELAY, reaching(box, "shard-2", saboteur.url)) as replica:
            shards = [Shard(box.client("shard-admin", url)) for url in box.shards]
            yield SimpleNamespace(
                box=box, master=box.client("shard-admin"), replica=replica, saboteur=saboteur, shards=shards
            )
        saboteur.close()


@pytest.fixture(scope="module")
def tenancy(fleet):
    return Tenancy(fleet.box)


def test_one_url_merges_all_shards_and_each_published_url_has_its_own(fleet):
    a = fleet.box.admin.create_type(unique(), terminator=True)
    clusters = [shard.terminating(a) for shard in fleet.shards]
    assert listed(fleet.master, a) == set(clusters)
    status = ok(fleet.master.get(f"/clusters/root{TENANCY}/workspacetypes/{a[5:]}"))["status"]
    urls = [published["url"] for published in status["virtualWorkspaces"] if published["type"] == "terminating"]
    answers = [ok(fleet.master.get(f"{url}/clusters/*{LC}")) for url in urls]
    assert [[name_of(item) for item in answer["items"]] for answer in answers] == [[cluster] for cluster in clusters]
    assert all(answer["metadata"]["resourceVersion"].isdigit() for answer in answers)
    refusal(fleet.master.get(f"/shards/root{at(a, clusters[1])}{LC}/cluster"), 404)
    refusal(fleet.master.get(f"/shards/absent{at(a)}{LC}"), 404)
    refusal(fleet.master.get(f"/clusters/*{LC}"), 400)
    for cluster in clusters:
        assert name_of(ok(fleet.master.get(f"/clusters/{cluster}{LC}/cluster"))) == cluster
        release(fleet.master, a, cluster)


def test_pages_and_watches_go_on_at_another_replica(fleet):
    a = entry()
    clusters = [shard.terminating(a) for shard in fleet.shards]
    first = ok(fleet.master.get(at(a) + LC, params={"limit": 2}))
    new = fleet.shards[1].terminating(a)
    rest = ok(fleet.replica.master.get(at(a) + LC, params={"limit": 2, "continue": first["metadata"]["continue"]}))
    assert [name_of(item) for item in first["items"] + rest["items"]] == sorted(clusters)
    with Watch(
        fleet.replica.master,
        at(a) + LC,
        resourceVersion=first["metadata"]["resourceVersion"],
        allowWatchBookmarks="true",
    ) as watch:
        events = watch.until(lambda event: event["type"] == "BOOKMARK")
        assert [name_of(event["object"]) for event in events if event["type"] == "ADDED"] == [new]
        release(fleet.master, a, new)
        deleted = watch.until(lambda event: event["type"] == "DELETED")[-1]
        assert (
            watch.until(lambda event: event["type"] == "BOOKMARK")[-1]["object"]["metadata"]["resourceVersion"].count(
                "~"
            )
            == 3
        )
    with Watch(fleet.master, at(a) + LC, resourceVersion=deleted["object"]["metadata"]["resourceVersion"]) as watch:
        assert [event["object"]["code"] for event in watch.rest()] == [410]


def test_a_shard_that_is_down_is_named_and_stops_no_other(fleet):
    a, client = entry(), fleet.replica.master
    up, down = fleet.shards[1].terminating(a), fleet.shards[2].terminating(a)
    with Watch(client, at(a) + LC) as watch:
        fleet.saboteur.answer("/", 503)
        fleet.saboteur.cut()
        try:
            assert "shard-2" in refusal(client.get(at(a) + LC), 503)
            assert "shard-2" in vwgate(fleet.box.kubeconfig("shard-admin", fleet.replica.url), "status", code=1)
            assert "shard-2" in vwgate(fleet.box.kubeconfig("shard-admin", fleet.replica.url), "doctor", code=1)
            refusal(client.get(f"{at(a, down)}{LC}/cluster"), 503)
            assert listed(client, a, resourceVersion="0") == {up, down}
            assert len(ok(client.get(at(a, up) + LC))["items"]) == 1
            release(client, a, up)
            assert name_of(watch.until(lambda event: event["type"] == "DELETED")[-1]["object"]) == up
        finally:
            fleet.saboteur.faults.clear()
    assert listed(client, a) == {down}


def test_shards_come_and_go_and_no_credential_goes_where_the_ca_does_not_vouch(fleet, tmp_path):
    issued = trustme.CA().issue_cert("127.0.0.1")
    issued.cert_chain_pems[0].write_to_path(tmp_path / "tls.crt")
    issued.private_key_pem.write_to_path(tmp_path / "tls.key")
    impostor = Saboteur(SimpleNamespace(directory=tmp_path, ca=fleet.box.ca), fleet.box.shards[1])
    url, shard = at(entry()) + LC, {"apiVersion": "core.kcp.io/v1alpha1", "kind": "Shard", "metadata": {"name": "new"}}
    with Watch(fleet.master, url) as watch:
        ok(fleet.master.post(SHARDS, json=shard | {"spec": {"baseURL": impostor.url}}))
        try:
            wait_for(lambda: "not signed by a CA that is trusted" in fleet.master.get(url).text, "the new shard")
            assert '"new"' in refusal(fleet.master.get(f"{url}?resourceVersion=0"), 503)
            ok(
                fleet.master.patch(
                    f"{SHARDS}/new", json={"spec": {"baseURL": impostor.url.replace("https", "http")}}, headers=MERGE
                )
            )
            wait_for(lambda: "--shard-kubeconfig" in fleet.master.get(url).text, "the new URL")
        finally:
            ok(fleet.master.delete(f"{SHARDS}/new"))
            impostor.close()
        assert [event["object"]["code"] for event in watch.rest()] == [410]
    assert impostor.seen == []
    ok(fleet.master.get(url))


def test_a_client_that_hops_between_replicas_through_outages_converges(fleet):
    a, chance, waiting, deleted = entry(), random.Random(8), set(), set()
    with Informer([fleet.master, fleet.replica.master], a) as informer:
        for _ in range(40):
            roll = chance.random()
            if roll < 0.55:
                cluster = chance.choice(fleet.shards).terminating(a)
                waiting.add(cluster), deleted.add(cluster)
            elif roll < 0.85 and (seen := sorted(waiting & informer.view)):
                release(fleet.master, a, cluster := chance.choice(seen))
                waiting.remove(cluster)
            elif roll >= 0.85:
                fleet.saboteur.faults.clear() if fleet.saboteur.faults else fleet.saboteur.answer("/", 503)
                fleet.saboteur.cut()
        fleet.saboteur.faults.clear()
        wait_for(lambda: informer.view == waiting, "the view to converge")
    assert informer.ever_seen == deleted


def test_the_python_example_drains_all_shards_with_type_workspace_and_cluster_apart(fleet, tmp_path):
    box = fleet.box
    box.admin.grant("user-1", box.admin.create_type("archive", hold=True, terminator=True))
    home = box.admin.create_workspace("home", **on("shard-1"))
    box.admin.grant("user-1", far := box.admin.create_type("far", cluster=home, hold=True, terminator=True))
    box.admin.create_type(
        "both", extend={"with": [{"path": "root", "name": "archive"}, {"path": "root:home", "name": "far"}]}
    )
    clusters = {name: box.admin.create_workspace(name, "root:both", parent=home, **on(name)) for name in NAMES}
    for shard, (name, cluster) in zip(fleet.shards, clusters.items(), strict=True):
        assert shard.get(cluster)
        box.admin.create(f"root:home:{name}", CONFIGMAPS, {"metadata": {"name": "ledger"}, "data": {"on": name}})
        box.admin.delete_workspace(name, parent=home)
    controller = box.client("user-1")
    wait_for(lambda: listed(controller, far) == set(clusters.values()), "the holds")
    rows = json.loads(vwgate(box.admin_kubeconfig, "status", "--context=shard-base", "-o", "json"))["items"]
    assert {row["shard"]: row["cluster"] for row in rows if far in row["contentHeldFor"]} == clusters
    assert far in vwgate(box.admin_kubeconfig, "why", "root:home:shard-2")

    with ExitStack() as stack:
        command = ("env", f"KUBECONFIG={box.kubeconfig('user-1')}", sys.executable, EXAMPLES / "archive.py")
        stack.callback(Child("archive", command, tmp_path, cwd=tmp_path).stop)
        wait_for(lambda: not listed(controller, "root:archive"), "the example to release all")
    for name, cluster in clusters.items():
        assert json.loads((tmp_path / "archive" / cluster / "default/configmaps/ledger").read_text())["data"] == {
            "on": name
        }
        release(controller, far, cluster)
    for name in NAMES:
        box.admin.wait_until_gone(name, parent=home)


@pytest.fixture(scope="module")
def apart(tenancy):
    """An org on shard-1, with two types. The last test that uses it deletes it."""
    org = tenancy.create(**on("shard-1"))
    holder, later = tenancy.holder(inside=org.cluster), tenancy.new_type(inside=org.cluster, terminator=True)
    return SimpleNamespace(org=org, holder=holder, later=later)


@side_by_side
@pytest.mark.parametrize(
    ("suffix", "shard"),
    [
        pytest.param("/clusters/root", 1, id="ends-in-a-cluster"),
        pytest.param("", 0, id="leads-to-the-root-shard"),
        pytest.param("", 2, id="leads-to-another-shard"),
    ],
)
def test_a_mistake_in_a_shards_kubeconfig_lifts_nothing(fleet, tenancy, apart, suffix, shard):
    box, in_root = fleet.box, tenancy.holder()
    held = {
        in_root: tenancy.held(in_root, **on("shard-1")),
        apart.holder: tenancy.held(apart.holder, **on("shard-2")),
    }
    living = tenancy.protected(in_root, **on("shard-1"))
    with Replica(box, "--hold-lift-delay=1s", reaching(box, "shard-1", box.shards[shard] + suffix)) as replica:
        tenancy.outwait_a_lift()
        if suffix:
            held[in_root].await_turn(in_root, replica.master)
        else:
            wait_for(lambda: "correct its kubeconfig" in replica.child.log.read_text(), "the warning")
    # The tests beside this one release their own workspaces meanwhile, and this replica may rightly lift those.
    own = {workspace.cluster for workspace in (*held.values(), living)}
    logs = replica.logs()
    assert [e for e in logs if e["level"] == "critical" or (e.get("step") == "lift" and e["cluster"] in own)] == []
    living.delete()
    for holder, workspace in [*held.items(), (in_root, living)]:
        workspace.assert_held(holder)
        workspace.release(holder)


@side_by_side
def test_a_workspace_on_another_shard_that_is_forced_away_is_released_and_deleted(tenancy, apart):
    workspace = tenancy.held(apart.holder, **on("shard-2"))
    workspace.patch(finalizers=None)
    tenancy.outwait_a_lift()
    workspace.finish(apart.holder)


@contextmanager
def only_the_replica_without_shard_2(fleet, tenancy):
    """A real shard is stopped. The stand-in's shards are one process, so there the way to it is cut."""
    box = fleet.box
    with tenancy.gateway_stopped(), ExitStack() as stack:
        if box.kcp:
            box.children["shard-2"].stop()
            stack.callback(box.await_backend)
            stack.callback(box.children["shard-2"].start)
        else:
            fleet.saboteur.answer("/", 503)
            fleet.saboteur.cut()
            stack.callback(fleet.saboteur.faults.clear)
        yield


def test_an_org_waits_for_a_child_on_a_shard_that_is_down_and_other_shards_go_on(fleet, tenancy, apart):
    org, replica = apart.org, fleet.replica
    team = tenancy.create(parent=org.cluster, **on("root"))
    both = tenancy.new_type(apart.holder, apart.later, inside=org.cluster)
    child = tenancy.protected(both, parent=team.cluster, **on("shard-2"))
    held, other = tenancy.held(holder := tenancy.holder(), **on("shard-2")), tenancy.holder()
    for ancestor in (org, team):
        ancestor.await_protection()

    with only_the_replica_without_shard_2(fleet, tenancy):
        org.delete()
        replica.child.stop()  # so that it knows nothing of that shard
        replica.child.start()
        replica.await_ready()
        elsewhere = tenancy.protected(other, **on("shard-1"))
        elsewhere.delete()
        elsewhere.release(other, replica.master)
        tenancy.outwait_a_lift()
        for ancestor in (org, team):
            ancestor.assert_intact()
        assert DELETION in held.finalizers & child.finalizers

    for workspace, terminator in [(held, holder), (child, apart.holder)]:
        workspace.assert_held(terminator)
        workspace.release(terminator)
    child.await_turn(apart.later)
    for ancestor in (org, team):
        ancestor.assert_intact()
    child.release(apart.later)
    for workspace in (elsewhere, held, child, team, org):
        workspace.finish()


@pytest.fixture(scope="module")
def guarded(fleet, tenancy):
    """A project with a guarded ConfigMap, its team and its org, each on another shard, and an org without guards."""
    org, bystander = tenancy.create(**on("shard-1")), tenancy.create(**on("shard-1"))
    team = tenancy.create(parent=org.cluster, **on("shard-2"))
    project = tenancy.create(parent=team.cluster, **on("root"))
    fleet.box.admin.create(project.cluster, CONFIGMAPS, {"metadata": {"name": "ledger", "labels": APPROVAL}})
    return SimpleNamespace(org=org, team=team, project=project, bystander=bystander)


def try_delete(replica, url):
    return replica.master.delete(f"{url}?dryRun=All")


def test_a_guard_binds_across_shards_and_a_shard_that_was_never_read_hides_none(fleet, guarded):
    box, org = fleet.box, guarded.org
    with closing(Saboteur(box, box.shards[2])) as saboteur:
        saboteur.answer("/", 503)
        with Replica(box, "--no-holds", reaching(box, "shard-2", saboteur.url)) as replica:
            for url in (org.url, guarded.team.url, cluster_url(org.cluster)):
                assert "shard 'shard-2' cannot be read" in refusal(try_delete(replica, url), 503)
            ok(try_delete(replica, guarded.bystander.url))

            saboteur.faults.clear()
            saboteur.answer("/clusters/*/apis/tenancy.kcp.io/", 429)  # it is back, but its Workspaces are not known
            wait_for(lambda: replica.master.get(guarded.project.url).is_success, "the shard to answer")
            for workspace in (org, guarded.project):
                assert "shard 'shard-2' cannot be read" in refusal(try_delete(replica, workspace.url), 503)

            saboteur.faults.clear()
            wait_for(lambda: try_delete(replica, org.url).status_code != 503, "the replica to read the shard")
            for workspace in (org, guarded.team, guarded.project):
                assert "only with approval" in refusal(try_delete(replica, workspace.url), 403)

            saboteur.answer("/", 503)
            saboteur.cut()
            assert "only with approval" in refusal(try_delete(replica, org.url), 403)


def test_a_shard_without_its_shard_object_hides_no_guard_and_an_override_passes(fleet, guarded):
    box, org = fleet.box, guarded.org
    shards = ok(fleet.master.get(SHARDS))
    shards["items"] = [shard for shard in shards["items"] if shard["metadata"]["name"] != "shard-2"]

    async def without_shard_2(request):
        return None if "watch" in request.query else web.json_response(shards)

    with closing(Saboteur(box)) as saboteur:
        saboteur.faults[SHARDS] = without_shard_2
        with Replica(box, "--no-holds", backend=saboteur.url) as replica:
            ok(try_delete(replica, guarded.bystander.url))
            for url in (org.url, cluster_url(org.cluster)):
                assert "shard 'shard-2' cannot be read" in refusal(try_delete(replica, url), 503)
            kubeconfig = box.kubeconfig("shard-admin", f"{replica.url}/clusters/root")
            vwgate(kubeconfig, "override", f"workspace/{org.name}", "--reason=the shard is lost")
            ok(try_delete(replica, org.url))


@pytest.mark.real_kcp
def test_the_front_proxy_leads_to_the_gateway_and_a_real_shard_can_be_restarted(fleet):
    box = fleet.box
    assert box.front_proxy, "put kcp-front-proxy and cache-server beside VWGATE_KCP"
    assert json.loads((box.directory / "sandbox.json").read_text())["front_proxy"] == box.front_proxy
    box.admin.grant("user-1", a := box.admin.create_type(unique(), terminator=True))
    cluster, controller = fleet.shards[1].terminating(a), box.client("user-1", box.front_proxy)
    wait_for(lambda: listed(controller, a) == {cluster}, "the cluster")
    assert len(ok(controller.get(f"/shards/shard-1{at(a)}{LC}"))["items"]) == 1
    refusal(box.client("user-2", box.front_proxy).get(at(a) + LC), 403)

    box.children["shard-1"].stop()
    try:
        assert "shard-1" in refusal(controller.get(at(a) + LC), 503)
    finally:
        box.children["shard-1"].start()
        box.await_backend()
    wait_for(lambda: controller.get(at(a) + LC).is_success, "the gateway to reach the shard")
    release(controller, a, cluster)
    wait_for(lambda: fleet.shards[1].get(cluster) is None, "the cluster to go")


def test_several_real_shards_need_the_programs_beside_kcp(tmp_path):
    for name in ("kcp", "cache-server"):
        (tmp_path / name).touch(mode=0o700)
    with pytest.raises(UserError, match=f"need kcp-front-proxy in {tmp_path}"):
        Sandbox(tmp_path / "box", kcp=tmp_path / "kcp", shards=2)
