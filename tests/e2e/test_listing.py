import asyncio
import threading

import pytest
import yaml

from tests.support.kcp import LC, MERGE, TABLE, at, entry, listed, name_of, ok, refusal, release
from tests.support.replicas import Replica
from vwgate.sandbox.admin import wait_for


@pytest.fixture(scope="module")
def world(shard):
    a, b = entry(), entry()
    clusters = {
        "a": shard.terminating(a, labels={"tier": "gold"}),
        "b": shard.terminating(b),
        "both": shard.terminating(a, b),
        "living": shard.create(a),
    }
    return a, b, clusters


@pytest.mark.parametrize("query", [{}, {"resourceVersion": "0"}, {"fieldSelector": "metadata.name=cluster"}], ids=str)
def test_each_terminator_sees_only_what_waits_for_it(master, world, query):
    a, b, clusters = world
    assert listed(master, a, **query) == {clusters["a"], clusters["both"]}
    assert listed(master, b, **query) == {clusters["b"], clusters["both"]}


def test_selectors(master, world):
    a, _, clusters = world
    assert listed(master, a, labelSelector="tier=gold") == {clusters["a"]}
    assert listed(master, a, labelSelector="!tier") == {clusters["both"]}
    assert listed(master, a, fieldSelector="metadata.name=other") == set()


@pytest.mark.parametrize(("which", "visible"), [("a", True), ("b", False), ("living", False), ("absent", False)])
def test_one_cluster(master, world, which, visible):
    a, _, clusters = world
    cluster = clusters.get(which, which)
    assert [name_of(item) for item in ok(master.get(at(a, cluster) + LC))["items"]] == [cluster] * visible
    for suffix in ("/cluster", "/cluster/status", "/cluster?resourceVersion=0"):
        response = master.get(at(a, cluster) + LC + suffix)
        assert name_of(ok(response)) == cluster if visible else refusal(response, 404)


def test_an_object_is_served_as_the_backend_has_it(master, shard, world):
    a, _, clusters = world
    stored = shard.swept(clusters["a"])
    assert ok(master.get(at(a) + LC + "?labelSelector=tier"))["items"] == [stored]


def test_other_verbs_and_resources(master, world):
    a, _, clusters = world
    url = at(a, clusters["a"]) + LC
    assert "--subresource=status" in refusal(master.patch(f"{url}/cluster", json={}, headers=MERGE), 405)
    for response in (master.delete(f"{url}/cluster"), master.delete(url), master.post(url, json={})):
        refusal(response, 405)
    refusal(master.get(at(a) + "/api/v1/secrets"), 404)
    refusal(master.get(f"{url}/other"), 404)
    refusal(master.get(url, headers={"Accept": "application/vnd.kubernetes.protobuf"}), 406)


def test_table_and_metadata_are_filtered_too(master, world):
    a, b, clusters = world
    table = ok(master.get(at(a) + LC, headers=TABLE))
    names = [column["name"] for column in table["columnDefinitions"]]
    rows = {name_of(row["object"]): dict(zip(names, row["cells"], strict=True)) for row in table["rows"]}
    assert {cluster: (row["Cluster"], row["Phase"], row["Terminators"]) for cluster, row in rows.items()} == {
        clusters["a"]: (clusters["a"], "Terminating", a),
        clusters["both"]: (clusters["both"], "Terminating", f"{a},{b}"),
    }
    partial = ok(
        master.get(at(b) + LC, headers={"Accept": "application/json;as=PartialObjectMetadataList;g=meta.k8s.io;v=v1"})
    )
    assert {name_of(item): sorted(item) for item in partial["items"]} == {
        clusters[which]: ["apiVersion", "kind", "metadata"] for which in ("b", "both")
    }


def test_pages_are_full_and_all_of_one_moment(master, shard):
    a = entry()
    clusters = sorted(shard.terminating(a, labels={"odd": str(n % 2)}) for n in range(5))
    first = ok(master.get(at(a) + LC, params={"limit": 2}))
    assert first["metadata"]["remainingItemCount"] == 3
    release(master, a, clusters[-1])
    shard.terminating(a)
    pages = [first]
    while token := pages[-1]["metadata"]["continue"]:
        pages.append(ok(master.get(at(a) + LC, params={"limit": 2, "continue": token})))
    assert [[name_of(item) for item in page["items"]] for page in pages] == [clusters[:2], clusters[2:4], clusters[4:]]
    version = first["metadata"]["resourceVersion"]
    assert {page["metadata"]["resourceVersion"] for page in pages} == {version}
    assert listed(master, a, resourceVersion=version, resourceVersionMatch="Exact") == set(clusters)


def test_a_large_list_is_compressed_on_request(master, shard):
    a = entry()
    for _ in range(2):
        shard.patch(shard.terminating(a), {"metadata": {"annotations": {"padding": "x" * 200_000}}})
    zipped, plain = (master.get(at(a) + LC, headers={"Accept-Encoding": coding}) for coding in ("gzip", "identity"))
    assert (zipped.headers["Content-Encoding"], plain.headers.get("Content-Encoding")) == ("gzip", None)
    assert len(zipped.json()["items"]) == len(plain.json()["items"]) == 2


@pytest.fixture(scope="module")
def marking(box, spied):
    with Replica(box, "--no-holds", "--no-guards", "--list-marker", backend=spied[1].url) as replica:
        yield replica


@pytest.mark.parametrize("gateway", ["replica", "marking"])
def test_most_recent_is_most_recent_while_the_index_lags(request, gateway, saboteur, shard):
    replica, a = request.getfixturevalue(gateway), entry()
    stays, goes = shard.create(a), shard.terminating(a, entry())
    assert listed(replica.master, a) == {goes}

    seen_stale = threading.Event()

    async def lag(request):
        if "watch=true" in request.raw_path:
            await asyncio.to_thread(seen_stale.wait, 30)
            await asyncio.sleep(1)

    saboteur.faults["logicalclusters"] = lag
    for change, expected in (
        (lambda: shard.delete(stays), {goes, stays}),
        (
            lambda: shard.patch(
                goes, {"status": {"terminators": shard.get(goes)["status"]["terminators"][1:]}}, "/status"
            ),
            {stays},
        ),
    ):
        before = listed(replica.master, a, resourceVersion="0")
        seen_stale.clear()
        saboteur.cut()
        change()
        assert listed(replica.master, a, resourceVersion="0") == before
        seen_stale.set()
        assert listed(replica.master, a) == expected


def test_with_the_marker_a_list_reads_no_clusters_and_a_refused_write_is_no_proof(marking, saboteur, shard):
    a = entry()
    cluster = shard.terminating(a)
    assert listed(marking.master, a) == {cluster}
    assert saboteur.sent("labelSelector=terminator") == []
    saboteur.answer("shard/apis/core.kcp.io", 403)
    assert "--list-marker" in refusal(marking.master.get(at(a) + LC), 503)


def test_a_marker_whose_connection_has_just_closed_is_written_again(marking, saboteur, shard):
    a = entry()
    cluster = shard.terminating(a)
    assert listed(marking.master, a) == {cluster}

    async def close_once(request):
        if request.method == "PATCH":
            saboteur.faults.clear()
            raise ConnectionResetError

    saboteur.faults["shard/apis/core.kcp.io"] = close_once
    assert listed(marking.master, a) == {cluster}
    assert not saboteur.faults


def test_not_older_than_waits_for_a_version_from_the_backend(master, shard):
    a = entry()
    cluster = shard.terminating(a)
    version = shard.label(cluster, new="yes")["metadata"]["resourceVersion"]
    answer = ok(master.get(at(a) + LC, params={"resourceVersion": version, "resourceVersionMatch": "NotOlderThan"}))
    assert int(answer["metadata"]["resourceVersion"]) >= int(version)
    assert answer["items"][0]["metadata"]["labels"]["new"] == "yes"


def test_lists_from_cache_do_not_ask_the_backend(box, replica, saboteur, world):
    a, _, clusters = world
    with Replica(box, "--no-holds", "--lists-from-cache", backend=saboteur.url) as cached:
        saboteur.answer("logicalclusters?limit", 500)
        assert listed(cached.master, a) == {clusters["a"], clusters["both"]}
        refusal(replica.master.get(at(a) + LC), 503)  # without the flag, the same list does meet the fault


def test_a_readable_path_is_found_by_its_workspace_and_cannot_be_claimed(box, master, shard, new_type):
    a = new_type()
    name = a.removeprefix("root:")
    cluster = box.admin.create_workspace(name, a)
    shard.patch(shard.terminating(a), {"metadata": {"annotations": {"kcp.io/path": f"root:{name}"}}})
    box.admin.delete_workspace(name)
    wait_for(lambda: cluster in listed(master, a), "the deletion")
    assert name_of(ok(master.get(at(a, f"root%3A{name}") + f"{LC}/cluster"))) == cluster
    refusal(master.get(at(a, "root:absent") + f"{LC}/cluster"), 404)


def test_the_initializing_side(box, controller, new_type):
    both = new_type(initializer=True)
    name = both.removeprefix("root:")
    cluster = box.admin.create_workspace(name, both)
    everywhere, one = (at(both, where, "initializingworkspaces") + LC for where in ("*", cluster))
    assert '"initialize"' in refusal(box.client("user-2").get(everywhere), 403)
    box.admin.grant("user-1", both, initializer=True)
    assert [name_of(item) for item in ok(controller.get(everywhere))["items"]] == [cluster]
    assert listed(controller, both) == set()

    refusal(controller.patch(f"{one}/cluster/status", json={"status": {"terminators": None}}, headers=MERGE), 422)
    ok(controller.patch(f"{one}/cluster/status", json={"status": {"initializers": None}}, headers=MERGE))
    assert ok(controller.get(everywhere))["items"] == []
    wait_for(lambda: box.admin.workspace(name)["status"]["phase"] == "Ready", "Ready")


def test_discovery_is_in_kcp_s_form(master):
    prefix = at(entry())
    assert ok(master.get(f"{prefix}/api"))["versions"] == ["v1"]
    assert [group["name"] for group in ok(master.get(f"{prefix}/apis"))["groups"]] == ["core.kcp.io"]
    clusters, status = ok(master.get(f"{prefix}/apis/core.kcp.io/v1alpha1"))["resources"]
    assert (clusters["verbs"], clusters["storageVersionHash"]) == (["get", "list", "watch"], "l84hS/aun10=")
    assert (status["name"], status["verbs"]) == ("logicalclusters/status", None)


def test_the_published_urls_are_the_gateway_s(box, master, new_type):
    a = new_type()
    path = f"/clusters/root/apis/tenancy.kcp.io/v1alpha1/workspacetypes/{a.removeprefix('root:')}"
    urls = wait_for(lambda: ok(master.get(path)).get("status", {}).get("virtualWorkspaces"), "the URLs")
    assert box.virtual_url(a) in [published["url"] for published in urls]


@pytest.mark.parametrize("form", ["", ";as=Table;g=meta.k8s.io;v=v1"], ids=["whole", "table"])
def test_yaml_is_the_same_answer(master, shard, form):
    terminator, accept = entry(), {"Accept": f"application/yaml{form}"}
    assert not any(map(yaml.safe_load(master.get(at(terminator) + LC, headers=accept).text).get, ("items", "rows")))
    cluster = shard.terminating(terminator, labels={"a": "y", "b": "1e3"})
    swept, one = shard.swept(cluster), f"{at(terminator, cluster)}{LC}/cluster"
    for response in (
        master.get(at(terminator) + LC, headers=accept),
        master.get(one, headers=accept),
        master.patch(f"{one}/status", json={}, headers=accept | MERGE),
    ):
        assert response.headers["Content-Type"] == "application/yaml"
        document = yaml.safe_load(response.text)
        [found] = [row["object"] for row in document["rows"]] if form else document.get("items", [document])
        assert (found["metadata"]["labels"], found.get("spec")) == (
            swept["metadata"]["labels"],
            None if form else swept["spec"],
        )
    refusal(master.get(at(terminator) + LC, params={"watch": "1"}, headers=accept), 406)
