import asyncio
import json
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.support.kcp import APPLY, JSON_PATCH, LC, MERGE, at, entry, listed, ok, refusal, release
from tests.support.replicas import Replica
from vwgate.sandbox.admin import wait_for

TYPE = {"apiVersion": "core.kcp.io/v1alpha1", "kind": "LogicalCluster", "metadata": {"name": "cluster"}}


def status_url(terminator, cluster):
    return f"{at(terminator, cluster)}{LC}/cluster/status"


@pytest.mark.parametrize("way", ["merge", "json", "apply", "put"])
def test_each_way_to_release(master, shard, way):
    a, b = entry(), entry()
    cluster = shard.terminating(a, b)
    url, rest = status_url(a, cluster), {"status": {"terminators": [b]}}
    if way == "put":
        current = ok(master.get(url))
        current["status"]["terminators"], current["spec"], current["metadata"]["resourceVersion"] = [b], {}, ""
        response = master.put(url, json=current)
    elif way == "json":
        response = master.patch(url, json=[{"op": "remove", "path": "/status/terminators/0"}], headers=JSON_PATCH)
    elif way == "apply":
        response = master.patch(f"{url}?fieldManager=test", json=TYPE | rest, headers=APPLY)
    else:
        response = master.patch(url, json=rest | {"spec": {"terminators": []}}, headers=MERGE)
    assert ok(response)["status"]["terminators"] == [b]
    stored = shard.get(cluster)
    assert (stored["status"]["terminators"], stored["spec"]["terminators"]) == ([b], [a, b])
    refusal(master.patch(url, json=rest, headers=MERGE), 404)
    assert (listed(master, a), listed(master, b)) == (set(), {cluster})


def test_the_last_release_lets_the_cluster_go(master, shard):
    a = entry()
    cluster = shard.terminating(a)
    release(master, a, cluster)
    assert wait_for(lambda: shard.get(cluster) is None, "the cluster to go")


@pytest.fixture(scope="module")
def quiet(shard):
    a, b = entry(), entry()
    cluster = shard.terminating(a, b)
    return a, b, cluster, shard.swept(cluster)


@pytest.mark.parametrize(
    ("query", "body", "headers", "code"),
    [
        pytest.param("", '{"status":{"terminators":[]}}', MERGE, 422, id="removes-both"),
        pytest.param("", '{"status":{"terminators":["B"],"phase":"Ready"}}', MERGE, 422, id="changes-the-phase-too"),
        pytest.param("", '{"metadata":{"resourceVersion":"2"},"status":{"terminators":["B"]}}', MERGE, 409, id="stale"),
        pytest.param("?dryRun=All", '{"status":{"terminators":["B"]}}', MERGE, 200, id="dry-run"),
        pytest.param("?dryRun=true", '{"status":{"terminators":["B"]}}', MERGE, 422, id="misspelt-dry-run"),
        pytest.param("", '{"metadata":{"labels":{"a":"b"},"finalizers":null}}', MERGE, 200, id="outside-the-status"),
        pytest.param("", json.dumps(TYPE), APPLY, 422, id="apply-without-a-manager"),
        pytest.param("", "{", MERGE, 400, id="broken"),
        pytest.param("", " " * (3 * 2**20 + 1), MERGE, 413, id="too-large"),
    ],
)
def test_nothing_is_written(master, shard, quiet, query, body, headers, code):
    a, b, cluster, before = quiet
    response = master.patch(status_url(a, cluster) + query, content=body.replace('"B"', f'"{b}"'), headers=headers)
    assert response.status_code == code, response.text
    assert shard.get(cluster) == before


def test_a_living_cluster_cannot_be_released(master, shard):
    a = entry()
    cluster = shard.create(a)
    refusal(master.patch(status_url(a, cluster), json={"status": {"terminators": []}}, headers=MERGE), 404)
    assert shard.get(cluster)["status"]["terminators"] == [a]


def test_three_that_release_at_once_all_succeed_and_no_entry_comes_back(replica, saboteur, shard):
    *names, keeper = (entry() for _ in range(4))
    cluster = shard.terminating(*names, keeper)

    async def hold_until_all_three_were_checked(_request):
        while len(saboteur.sent("/status")) < 3:
            await asyncio.sleep(0.01)

    def patch(name):
        rest = [other for other in (*names, keeper) if other != name]
        return ok(
            replica.master.patch(status_url(name, cluster), json={"status": {"terminators": rest}}, headers=MERGE)
        )

    saboteur.faults["/status"] = hold_until_all_three_were_checked
    with ThreadPoolExecutor(3) as threads:
        answers = [*threads.map(patch, names)]
    assert sorted(len(answer["status"]["terminators"]) for answer in answers) == [1, 2, 3]
    assert shard.get(cluster)["status"]["terminators"] == [keeper]


def test_a_stale_list_sent_after_a_peer_s_release_is_refused(master, shard):
    a, b = entry(), entry()
    cluster = shard.terminating(a, b)
    release(master, a, cluster)
    refusal(master.patch(status_url(b, cluster), json={"status": {"terminators": [a]}}, headers=MERGE), 422)
    assert shard.get(cluster)["status"]["terminators"] == [b]


def test_conditions_need_their_flag(box, master, shard, quiet):
    a, _, cluster, before = quiet
    own = {"type": "Archived", "status": "True", "lastTransitionTime": "2026-01-01T00:00:00Z"}
    conditions = [*before["status"].get("conditions", []), own]
    url, patch = status_url(a, cluster), {"status": {"conditions": conditions}}
    assert "--allow-status-conditions" in refusal(master.patch(url, json=patch, headers=MERGE), 422)
    with Replica(box, "--no-holds", "--allow-status-conditions") as lenient:
        unfit = {"status": {"conditions": [*conditions[:-1], {"type": "Archived"}]}}
        assert "lastTransitionTime" in refusal(lenient.master.patch(url, json=unfit, headers=MERGE), 422)
        ok(lenient.master.patch(url, json=patch, headers=MERGE))
    assert own in shard.get(cluster)["status"]["conditions"]
