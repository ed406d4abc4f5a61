"""An undelete is several writes. Wherever a gateway dies among them, another finishes it."""

import asyncio
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing, contextmanager
from dataclasses import replace
from datetime import timedelta

import pytest

from tests.support.kcp import MERGE, ok, refusal
from tests.support.replicas import Replica
from tests.support.saboteur import Saboteur
from tests.support.workspaces import sleep_until
from vwgate.sandbox.admin import wait_for

WRITES = 8  # of one undelete
WRITES_IF_TAKEN = 9
WRITES_TO_REMOVE = 4  # after which the old Workspace is gone


class Gate:
    """Lets so many writes of each workspace's undelete reach kcp, and holds back the next."""

    def __init__(self, platform):
        self.platform = platform
        self.limits, self.clusters, self.passed = {}, {}, Counter()  # all by a Workspace's name
        self.stopped, self.to_take, self.takers = set(), set(), {}

    def limit(self, workspace, writes):
        self.limits[workspace.name], self.clusters[workspace.name] = writes, workspace.cluster

    def undelete(self, workspace, client):
        """On a busy machine a watch may end late. The replica then doubts its cache, and answers 503 for a moment."""
        wait_for(lambda: workspace.undelete(client).status_code != 503 or workspace.name in self.stopped, "an answer")

    def fault_for(self, saboteur):
        async def fault(request):
            seen = saboteur.open[id(request)]
            text = seen.target + seen.body.decode()
            name = next((name for name, cluster in [*self.clusters.items()] if cluster in text or name in text), None)
            if seen.method == "GET" or "dryRun" in seen.target or "/events" in seen.target or name is None:
                return None
            if not self.passed[name] and "Undeleting" not in text:
                return None  # it still belongs to the deletion
            if seen.method == "POST" and name in self.to_take:
                self.to_take.remove(name)
                self.takers[name] = await asyncio.to_thread(self._take, name)
            while self.passed[name] >= self.limits[name]:
                self.stopped.add(name)
                await asyncio.sleep(0.05)
            self.passed[name] += 1
            response = await saboteur.forward(request, seen)
            self.passed[name] -= response.status >= 400  # a conflict changes nothing
            return response

        return fault

    def _take(self, name):
        document = {
            "apiVersion": "tenancy.kcp.io/v1alpha1",
            "kind": "Workspace",
            "metadata": {"name": name},
            "spec": {},
        }
        with self.platform.box.client("admin", self.platform.box.shards[0]) as client:
            return ok(client.post(self.platform.root.collection, json=document))["metadata"]["uid"]


@contextmanager
def gated_replica(platform):
    box, gate = platform.box, Gate(platform)
    with ExitStack() as stack:
        root, *others = saboteurs = [stack.enter_context(closing(Saboteur(box, url))) for url in box.shards]
        for saboteur in saboteurs:
            saboteur.faults["/clusters/"] = gate.fault_for(saboteur)
        flags = [
            f"--shard-kubeconfig={name}={box.kubeconfig('shard-admin', saboteur.url)}"
            for name, saboteur in zip(box.shard_names[1:], others, strict=True)
        ]
        yield stack.enter_context(Replica(box, *flags, backend=root.url)), gate


@contextmanager
def gateway_stopped(box):
    box.children["gateway"].stop()
    try:
        yield
    finally:
        box.children["gateway"].start()
        box.await_gateway()


@pytest.fixture(scope="module")
def crashed(platform):
    """One replica undeletes a workspace for each row, gets that row's number of writes through, and is killed.

    The sandbox's own gateway is down meanwhile, and is the replica that takes over.
    """
    long = platform.new_type(retain_for="1h")
    brief = platform.new_type(retain_for="30s" if platform.box.kcp else "12s")  # enough to begin an undelete in
    keys = [("free", writes) for writes in range(1, WRITES + 1)]
    keys += [("taken", writes) for writes in range(WRITES_TO_REMOVE, WRITES_IF_TAKEN + 1)]
    expiring = [("expires", 0), ("expires", 1), ("expires", WRITES_TO_REMOVE)]
    with ThreadPoolExecutor(len(keys) + len(expiring)) as threads:
        made = threads.map(platform.root.child, [long] * len(keys) + [brief] * len(expiring))
        rows = dict(zip(keys + expiring, made, strict=True))
        for key in keys:
            rows[key].delete()
        for key in keys:
            rows[key].await_frozen()

        with gated_replica(platform) as (replica, gate), ExitStack() as stack:
            end = max(threads.map(lambda key: rows[key].retain().retained_until, expiring))
            stack.enter_context(gateway_stopped(platform.box))
            stack.callback(replica.child.stop)
            for batch in (expiring, keys[:WRITES], keys[WRITES:]):
                for kind, writes in batch:
                    gate.limit(rows[kind, writes], writes)
                    if kind == "taken":
                        gate.to_take.add(rows[kind, writes].name)
                asked = {rows[key].name: threads.submit(gate.undelete, rows[key], replica.master) for key in batch}
                wait_for(lambda: all(n in gate.stopped or call.done() for n, call in asked.items()), "the writes")  # noqa: B023
            replica.child.stop()
            sleep_until(end + timedelta(seconds=1))
    return rows, gate


def await_back_after_the_outage(workspace):
    """It answers under its path at once. kcp has backed off from its Workspace, and looks again when that is edited."""
    admin = workspace.platform.admin
    workspace.await_frozen(False)
    wait_for(lambda: workspace.cluster in admin.get(workspace.url_by_path).text, "its path to lead to it")
    ok(admin.patch(workspace.url, json={"metadata": {"annotations": {"example.com/retry": "1"}}}, headers=MERGE))
    workspace.await_back()


def test_the_rows_cover_every_write(crashed):
    rows, gate = crashed
    finished = {key for key, workspace in rows.items() if workspace.name not in gate.stopped}
    assert finished == {("free", WRITES), ("taken", WRITES_IF_TAKEN)}


@pytest.mark.parametrize("writes", range(1, WRITES + 1))
def test_another_replica_finishes_it(crashed, writes):
    workspace = crashed[0]["free", writes]
    await_back_after_the_outage(workspace)
    assert workspace.await_state("Living").retention


@pytest.mark.parametrize("writes", range(WRITES_TO_REMOVE, WRITES_IF_TAKEN + 1))
def test_it_gets_another_name_if_its_own_was_taken(platform, crashed, writes):
    rows, gate = crashed
    workspace = rows["taken", writes]
    name, url = workspace.name, workspace.url

    def claimants():
        items = ok(platform.admin.get(platform.root.collection))["items"]
        living = (item for item in items if "deletionTimestamp" not in item["metadata"])
        return [item["metadata"]["name"] for item in living if item["spec"].get("cluster") == workspace.cluster]

    [found] = wait_for(claimants, "its new Workspace")
    await_back_after_the_outage(replace(workspace, name=found))
    assert claimants() == [found]
    assert found.startswith(f"{name}-restored-")
    assert ok(platform.admin.get(url))["metadata"]["uid"] == gate.takers[name]
    cluster = wait_for(lambda: ok(platform.admin.get(url))["spec"].get("cluster"), "the other's cluster")
    wait_for(lambda: cluster in platform.admin.get(workspace.url_by_path).text, "the old path to lead to the other")


@pytest.mark.parametrize("writes", [0, 1, WRITES_TO_REMOVE])
def test_the_first_write_decides_when_the_retention_ends_during_the_outage(crashed, writes):
    workspace = crashed[0]["expires", writes]
    if writes:
        await_back_after_the_outage(workspace)
    else:
        workspace.await_swept()
    assert workspace.is_swept() is not bool(writes)


def test_an_undelete_that_races_with_the_end_of_retention_wins_or_loses_whole(platform):
    """Two replicas run. One undelete is slower than the retention for certain, and the others aim at its very end."""
    entry = platform.new_type(platform.new_holder(), retain_for="4s")
    offsets = [-2, -0.2, -0.1, -0.05, -0.02, -0.01, 0, 0.1]

    def race(workspace, offset, client):
        workspace.delete()
        end = workspace.await_record(lambda record: record.retained_until, "its end").retained_until
        if workspace is slow:
            gate.limit(slow, 0)
        sleep_until(end + timedelta(seconds=offset))
        return workspace.undelete(client)

    with gated_replica(platform) as (replica, gate), ThreadPoolExecutor(len(offsets) + 1) as threads:
        slow, *others = threads.map(platform.root.child, [entry] * (len(offsets) + 1))
        overtaken = threads.submit(race, slow, -2, replica.master)
        clients = [replica.master, platform.master] * (len(offsets) // 2)
        answers = threads.map(race, others, offsets, clients)
        slow.await_state("Held")
        gate.limit(slow, 100)
        assert "past retention" in refusal(overtaken.result(), 409)
        outcomes = [*zip(others, answers, strict=True)]
        platform.outwait_a_sweep("1s")

    for workspace, answer in outcomes:
        if answer.is_success:
            workspace.await_back()
            assert workspace.record().state == "Living"
        else:
            assert "past retention" in refusal(answer, 409)
            assert workspace.await_state("Held").retention_ended
            assert workspace.object()["spec"]["cluster"] == workspace.cluster
