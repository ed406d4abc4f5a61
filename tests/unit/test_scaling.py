"""What grows with the number of workspaces, in counts and in bytes. bench/many_workspaces.py has the times."""

import asyncio
import gc
import time
import tracemalloc
from collections import Counter
from concurrent.futures import ProcessPoolExecutor
from contextlib import contextmanager
from datetime import datetime
from multiprocessing import get_context

import msgspec
import pytest

from bench.forest import Forest, cluster_name
from proxy.api.sharing import shared
from proxy.cache import index, slices
from proxy.cache.lookup import Lookup
from proxy.cache.shard import Shard
from proxy.cache.subscriptions import Subscriptions
from proxy.cache.tree import WorkspaceTree
from proxy.client.backend import Backend
from proxy.deletion import hold_controller
from proxy.deletion.hold_controller import HoldController
from proxy.deletion.reconciler import Reconciler
from proxy.telemetry import gauges
from tests.simulation.fake_kcp import encode
from tests.simulation.gateway import IDENTITY
from tests.simulation.promises import TypePromise
from tests.support.clock import on_virtual_time
from tests.support.objects import record
from tests.support.wire import CollectionServer
from tests.unit.test_hold_controller import finalizers, held, scenario, until


@pytest.fixture
def looks(monkeypatch):
    """How often the controller has looked at each cluster."""
    counts, reconcile = Counter(), Reconciler.reconcile

    def counted(self, objects, **options):
        counts[objects.cluster.name if objects.cluster else ""] += 1
        return reconcile(self, objects, **options)

    monkeypatch.setattr(Reconciler, "reconcile", counted)
    return counts


@contextmanager
def calls_in_each_turn(monkeypatch, owner, name):
    """Counts the calls of a function by the turn of the event loop."""
    loop, calls, function = asyncio.get_running_loop(), Counter(), getattr(owner, name)
    turn, run_once = 0, loop._run_once

    def next_turn():
        nonlocal turn
        turn += 1
        run_once()

    def counted(*args):
        calls[turn] += 1
        return function(*args)

    with monkeypatch.context() as patch:
        patch.setattr(loop, "_run_once", next_turn)
        patch.setattr(owner, name, counted)
        yield calls


async def plant(world, trees, type_):
    """Each tree has an org and 9 projects. It returns the projects, once one replica has nothing left to do."""
    orgs = [world.add_workspace(None, None, "root") for _ in range(trees)]
    projects = [world.add_workspace(org, type_, "root") for org in orgs for _ in range(9)]
    world.start(1)
    await asyncio.sleep(65)
    for workspace in (*orgs, *projects):
        workspace.known_to_gateway = True
    return projects


def cached_forest(size):
    forest, tree = Forest(size, IDENTITY.signing_key), WorkspaceTree()
    shard = Shard("root", Backend("root", None), IDENTITY, Subscriptions(), {}, tree)
    lookup = Lookup(shard, {"root": shard}, tree)
    shard.index.replace([shard.cluster_reflector._parse(encode(forest.cluster(n))) for n in range(size)], size)
    shard.workspaces.replace([shard.workspace_reflector._parse(encode(forest.workspace(n))) for n in range(size)])
    return lookup


@pytest.mark.parametrize("trees", [2, 12])
@on_virtual_time
async def test_a_start_looks_at_each_workspace_a_few_times_and_asks_kcp_about_none(trees, looks):
    async with scenario(retains=3600) as world:
        for project in (await plant(world, trees, world.holding))[::9]:
            world.delete(project)
        await asyncio.sleep(65)
        world.stop()
        looks.clear()
        world.network.requests.clear()
        world.start(1)
        await asyncio.sleep(600)
        assert looks.keys() == world.workspaces.keys()
        assert max(looks.values()) <= 3
        assert [target for *_, target in world.network.requests if "policybindings" not in target] == []


@on_virtual_time
async def test_a_change_to_a_type_touches_only_its_workspaces_and_their_parents(looks):
    async with scenario() as world:
        await plant(world, 5, world.holding)
        rare = world.add_type(TypePromise("root", "rare", holds=True))
        own = await plant(world, 1, rare)
        looks.clear()
        world.annotate_type(rare, {"vwgate/retain-for": "1h"})
        await asyncio.sleep(120)
        assert [world.record(one)["retention"] for one in own] == [{"root:rare": "1h"}] * 9
        assert looks.keys() == {one.cluster for one in (*own, own[0].parent)}


@on_virtual_time
async def test_the_workspaces_of_a_changed_type_are_queued_a_slice_at_a_time(monkeypatch):
    monkeypatch.setattr(slices, "SLICE", 10)
    async with scenario() as world:
        projects = await plant(world, 5, world.holding)
        with calls_in_each_turn(monkeypatch, HoldController, "_enqueue") as calls:
            world.annotate_type(world.holding, {"vwgate/deadline": "1h"})
            await asyncio.sleep(1)
        assert calls.total() >= len(projects)
        assert max(calls.values()) <= 10


@pytest.mark.parametrize("resource", ["logicalclusters", "workspaces"])
@on_virtual_time
async def test_a_new_list_looks_at_a_few_objects_in_each_turn_and_changes_only_what_differs(monkeypatch, resource):
    size, server, forest = 2000, CollectionServer(), Forest(2000, IDENTITY.signing_key)
    make = forest.cluster if resource == "logicalclusters" else forest.workspace
    server.objects, server.revision = {number: msgspec.to_builtins(make(number)) for number in range(size)}, size
    shard = Shard("root", server.backend, IDENTITY._replace(suffix=""), Subscriptions(), {}, WorkspaceTree())
    stored = shard.index.clusters if resource == "logicalclusters" else shard.workspaces.by_key
    owner, compare = (index, "_same") if resource == "logicalclusters" else (WorkspaceTree, "confirmed")
    async with asyncio.TaskGroup() as tasks:
        running = tasks.create_task(shard.reflectors[resource].run())
        await asyncio.sleep(1)
        before = dict(stored)
        with calls_in_each_turn(monkeypatch, owner, compare) as calls:
            server.crash()
            server.delete(7)
            server.down = False
            await asyncio.sleep(1)
        running.cancel()
    assert calls.total() >= size - 1
    assert max(calls.values()) <= 50
    assert [key for key in before if stored.get(key) is not before[key]] == [cluster_name(7)]


@pytest.mark.parametrize("resource", ["logicalclusters", "workspaces", "workspacetypes"])
@on_virtual_time
async def test_a_shard_keeps_an_unreadable_objects_last_state_until_it_is_deleted(resource):
    server, forest = CollectionServer(), Forest(1, IDENTITY.signing_key)
    documents = {"logicalclusters": forest.cluster(0), "workspaces": forest.workspace(0)}
    document = msgspec.to_builtins(documents.get(resource) or forest.type("project"))
    shard = Shard("root", server.backend, IDENTITY._replace(suffix=""), Subscriptions(), {}, WorkspaceTree())
    reflector = shard.reflectors[resource]
    server.put("it", **document)
    async with asyncio.TaskGroup() as tasks:
        running = tasks.create_task(reflector.run())
        await asyncio.sleep(1)
        (before,) = reflector._store.values()
        server.put("it", **document | {"spec": "not an object"})
        server.crash()
        server.down = False
        await asyncio.sleep(1)
        assert ([*reflector._store.values()], len(reflector.unreadable), len(server.lists())) == ([before], 1, 2)
        server.delete("it")
        await asyncio.sleep(1)
        assert ([*reflector._store.values()], reflector.unreadable) == ([], set())
        running.cancel()


@on_virtual_time
async def test_retentions_that_end_together_are_paced_and_keep_nothing_else_waiting():
    async with scenario(retains=100) as world:
        *projects, purged = await plant(world, 7, world.holding)
        for project in projects:
            world.delete(project)
        await asyncio.sleep(20)
        world.delete(purged)
        [end] = {datetime.fromisoformat(world.record(one)["retainedUntil"]).timestamp() for one in projects}
        await asyncio.sleep(end - time.time())

        await asyncio.sleep(0.5)
        newcomer = world.add_workspace(None, world.holding, "root")
        assert await until(lambda: "vwgate/deletion" in finalizers(world, newcomer)) < 0.2
        await world.purge(purged)
        assert await until(lambda: world.record(purged)["state"] == "Held") < 0.5

        await asyncio.sleep(end + 2 - time.time())
        ended = [world.record(one)["state"] for one in projects].count("Held")
        assert 0 < ended <= 2 * hold_controller._EXPIRIES_PER_SECOND < len(projects)
        await asyncio.sleep(20)
        assert {world.record(one)["state"] for one in projects} == {"Held"}


@on_virtual_time
async def test_a_slow_kcp_is_asked_about_only_a_few_ended_retentions_at_once():
    async with scenario(retains=100) as world:
        projects, waiting = await plant(world, 3, world.holding), []
        for project in projects:
            world.delete(project)
        await asyncio.sleep(90)

        async def stall(_, target):
            waiting.append(target)
            await asyncio.sleep(60)

        world.network.intercept = stall
        await asyncio.sleep(30)
        assert len(waiting) == hold_controller._EXPIRY_WORKERS < len(projects)


@on_virtual_time
async def test_protection_does_not_wait_for_workers_that_deletions_have_taken():
    async with scenario() as world:
        projects = await plant(world, 5, world.holding)
        waiting = []

        async def stall_reads(method, target):
            if method == "GET":
                waiting.append(target)
                await asyncio.sleep(30)

        world.network.intercept = stall_reads
        for project in projects:
            world.delete(project)
        await asyncio.sleep(2)
        assert len(waiting) == hold_controller._WORKERS
        newcomer = world.add_workspace(projects[0].parent, world.holding, "root")
        assert await until(lambda: "vwgate/deletion" in finalizers(world, newcomer)) < 0.2


def cost_of_a_workspace():
    cached_forest(100)  # what is built only once does not count
    gc.collect()
    tracked = len(gc.get_objects())
    tracemalloc.start()
    try:
        lookup = cached_forest(1000)
        gc.collect()
        used, _ = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    count = len(lookup.root.index.clusters)
    return used / count, (len(gc.get_objects()) - tracked) / count


def test_a_cached_workspace_takes_few_bytes_and_gives_the_garbage_collector_little_to_visit():
    """In a new process: a cache that other tests have filled may grow its table, which would count whole."""
    with ProcessPoolExecutor(1, get_context("spawn")) as pool:
        used, tracked = pool.submit(cost_of_a_workspace).result()
    assert used < 1500
    assert tracked < 1


@on_virtual_time
async def test_a_workspace_and_its_cluster_share_one_record_until_they_are_gone():
    async with scenario() as world:
        workspace = await held(world, "beta")
        replica, name = world.replicas[0], workspace.cluster
        assert replica.lookup.workspaces.get(name).record is replica.lookup.cluster(name).record is replica.pool[name]
        await world.release_what_is_seen()
        await asyncio.sleep(60)
        assert replica.pool == {}


@on_virtual_time
async def test_a_scrape_counts_every_deletion_a_slice_at_a_time(monkeypatch):
    monkeypatch.setattr(slices, "SLICE", 10)
    with calls_in_each_turn(monkeypatch, gauges, "deletion_state") as calls:
        await asyncio.sleep(0)
        metrics = {metric.name: metric for metric in await gauges.CacheMetrics(cached_forest(500)).read()}
    assert {s.labels["state"]: s.value for s in metrics["vwgate_deletions"].samples if s.value} == {"retained": 50}
    assert [*calls.values()] == [10] * 5


@pytest.mark.parametrize(
    ("make", "kept"),
    [
        pytest.param(lambda text: text * 10, True, id="a-short-name"),
        pytest.param(lambda text: text * 2000, False, id="a-long-name"),
        pytest.param(lambda text: (text,) * 3, True, id="a-few-names"),
        pytest.param(lambda text: (text,) * 17, False, id="many-names"),
        pytest.param(lambda text: (text * 2000,), False, id="a-long-name-in-a-list"),
    ],
)
def test_only_short_values_are_shared(make, kept):
    assert (shared(make("a")) is shared(make("a"))) is kept


@pytest.mark.parametrize(
    ("padding", "kept"), [pytest.param(10, True, id="small"), pytest.param(9000, False, id="large")]
)
def test_only_small_clusters_share_their_labels_and_audiences(padding, kept):
    one, other = (record(name, labels={"team": "a"}, annotations={"note": "x" * padding}) for name in ("c1", "c2"))
    assert one.shown.labels == other.shown.labels != record(labels={"team": "b"}).shown.labels
    assert (one.shown.labels is other.shown.labels, one.audiences is other.audiences) == (kept, kept)
