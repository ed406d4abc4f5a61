"""The controller on fakes and virtual time, in the situations that need an exact order of events."""

import asyncio
import itertools
import time
from contextlib import asynccontextmanager
from datetime import datetime

import pytest

from proxy.client.backend import BackendError
from proxy.deletion.evidence import LocatedPair, cached_objects
from proxy.deletion.expectations import Expectations
from tests.simulation.fake_kcp import CLUSTERS, KCP_FINALIZER, NAMESAKE, WORKSPACES
from tests.simulation.promises import TypePromise
from tests.simulation.scenario import Scenario
from tests.support import clock
from tests.support.clock import on_virtual_time


@asynccontextmanager
async def scenario(seed=0, **type_settings):
    """With one holding type in root. At its end, nothing may have been swept or shown early."""
    world = Scenario(seed)
    world.holding = world.add_type(TypePromise("root", "archive", holds=True, **type_settings))
    yield world
    world.stop()
    assert world.faults == []


async def until(condition, seconds=120):
    """Returns how long that took."""
    started = clock.elapsed()
    async with asyncio.timeout(seconds):
        while not condition():
            await asyncio.sleep(0.01)
    return clock.elapsed() - started


def finalizers(world, workspace):
    return world.stored(workspace)[1]["metadata"]["finalizers"]


def seen_by(world, workspace):
    return [[name for _, name in replica.lookup.cluster(workspace.cluster).audiences] for replica in world.replicas]


def steps(world, workspace):
    return [notice.step for cluster, notice in world.network.notices if cluster == workspace.cluster]


def condition(world, workspace):
    conditions = world.kcp.cluster(workspace.cluster)["status"]["conditions"]
    return next((c["status"], c["reason"]) for c in conditions if c["type"] == "ContentHeld")


async def held(world, shard="root", parent=None):
    workspace = world.add_workspace(parent, world.holding, shard)
    await world.calm()
    world.delete(workspace)
    await until(lambda: world.record(workspace).get("state") in ("Held", "Retained"))
    await asyncio.sleep(1)
    return workspace


async def only_replica(world):
    world.stop()
    world.start(1)
    await asyncio.sleep(1)
    return world.replicas[0]


@on_virtual_time
async def test_a_deletion_takes_each_step_once_with_two_replicas():
    async with scenario() as world:
        workspace = await held(world)
        assert seen_by(world, workspace) == [["root:archive"]] * 2
        await world.release_what_is_seen()
        await until(lambda: not world.stored(workspace)[0])
        assert steps(world, workspace) == ["protect", "begin", "lift"]


@on_virtual_time
async def test_the_controller_leaves_a_release_s_status_write_to_it_and_makes_the_write_if_that_never_comes():
    async with scenario() as world:
        workspace, replica = await held(world), await only_replica(world)
        workspace.released.add("root:archive")
        await replica.editor.release(cached_objects(replica.lookup, workspace.cluster), "root:archive")
        world.network.requests.clear()
        await asyncio.sleep(1)
        assert world.network.requests == []
        assert await until(lambda: workspace.swept) < 2


@on_virtual_time
async def test_a_release_that_fails_does_not_keep_the_controller_waiting():
    async with scenario() as world:
        workspace, replica = await held(world), await only_replica(world)

        async def refuse(method, _):
            if method == "PATCH":
                raise BackendError(500, "failed calling webhook")

        world.network.intercept = refuse
        with pytest.raises(BackendError):
            await replica.editor.release(cached_objects(replica.lookup, workspace.cluster), "root:archive")
        world.network.intercept = None
        world.kcp.patch(world.stored(workspace)[0], {"metadata": {"annotations": {"vwgate/record": None}}})
        assert await until(lambda: world.record(workspace)) < 0.5


@on_virtual_time
async def test_a_missing_shard_object_lifts_nothing():
    async with scenario() as world:
        workspace = await held(world, "beta")
        world.kcp.registered.remove("beta")
        world.stop()
        world.start()
        await asyncio.sleep(300)
        assert "vwgate/deletion" in finalizers(world, workspace)
        assert all(workspace.cluster in replica.controller.failing for replica in world.replicas)


@on_virtual_time
async def test_a_parent_s_missing_shard_does_not_make_a_living_child_look_removed():
    async with scenario() as world:
        child = world.add_workspace(world.add_workspace(None, None, "beta"), world.holding, "root")
        await world.calm()
        world.kcp.registered.remove("beta")
        world.stop()
        world.start()
        await asyncio.sleep(300)
        assert world.kcp.cluster(child.cluster)["status"]["phase"] == "Ready"
        assert seen_by(world, child) == [[], []]


@on_virtual_time
async def test_a_held_cluster_is_visible_where_the_workspace_s_deletion_has_not_arrived():
    async with scenario() as world:
        workspace = world.add_workspace(None, world.holding, "root")
        await world.calm()
        late = world.replicas[0]
        late.lag[WORKSPACES] = 60
        world.delete(workspace)
        await until(lambda: seen_by(world, workspace) == [["root:archive"]] * 2, 2)
        assert not late.lookup.workspaces.get(workspace.cluster).deleted


@on_virtual_time
async def test_a_shard_that_is_down_from_the_start_costs_the_others_nothing():
    async with scenario() as world:
        stranded = [world.add_workspace(None, world.holding, "beta") for _ in range(400)]
        await world.calm()
        world.stop()
        for workspace in stranded[:200]:
            world.delete(workspace)
        world.network.down.add("beta")
        world.network.requests.clear()
        world.start(1)
        workspace = world.add_workspace(None, world.holding, "root")
        assert await until(lambda: "vwgate/deletion" in finalizers(world, workspace)) < 0.5
        world.delete(workspace)
        assert await until(lambda: seen_by(world, workspace) == [["root:archive"]]) < 1
        await world.release_what_is_seen()
        assert await until(lambda: workspace.swept) < 1
        assert [request for request in world.network.requests if request[1] == "beta"] == []


@on_virtual_time
async def test_a_tenant_whose_webhook_hangs_delays_no_other():
    async with scenario() as world:
        org = world.add_workspace(None, None, "root")
        many = [world.add_workspace(org, world.holding, "root") for _ in range(60)]
        other = world.add_workspace(None, world.holding, "root")
        await world.calm()
        slow = {workspace.cluster for workspace in many}

        async def hang(method, target):
            if method == "PATCH" and CLUSTERS in target and target.split("/")[2] in slow:
                await asyncio.sleep(10)
                raise BackendError(500, "failed calling webhook")

        world.network.intercept = hang
        for workspace in many:
            world.delete(workspace)
        await asyncio.sleep(2)
        sibling = world.add_workspace(org, world.holding, "root")
        assert await until(lambda: "vwgate/deletion" in finalizers(world, sibling)) < 0.2
        world.delete(other)
        assert await until(lambda: seen_by(world, other) == [["root:archive"]] * 2) < 1


@on_virtual_time
async def test_retry_after_is_honoured_for_each_key_whatever_events_arrive():
    async with scenario() as world:
        workspace = world.add_workspace(None, world.holding, "root")
        world.start(1)

        async def throttle(method, _):
            if method == "PATCH":
                raise BackendError(429, "too many requests", {"retryAfterSeconds": 10})

        world.network.intercept = throttle
        for number in range(100):
            world.patch_workspace(workspace, {"labels": {"number": str(number)}})
            await asyncio.sleep(0.5)
        times = [at for at, _, method, _ in world.network.requests if method == "PATCH"]
        assert len(times) >= 4
        assert min(later - earlier for earlier, later in itertools.pairwise(times)) >= 10
        world.network.intercept = None
        await until(lambda: "vwgate/deletion" in finalizers(world, workspace), 20)


@on_virtual_time
async def test_an_idle_gateway_asks_kcp_nothing_about_a_retained_workspace():
    async with scenario(retains=86400) as world:
        workspace = await held(world)
        await asyncio.sleep(60)
        world.network.requests.clear()
        await asyncio.sleep(86300)
        assert world.network.requests == []
        await until(lambda: seen_by(world, workspace) == [["root:archive"]] * 2, 60)


@pytest.mark.parametrize("text", ["{", '{"version": 3, "fromTheFuture": true}', "[" * 5000])
@on_virtual_time
async def test_a_record_that_cannot_be_read_keeps_its_hold_until_it_is_removed(text):
    async with scenario() as world:
        workspace = await held(world)
        world.patch_workspace(workspace, {"annotations": {"vwgate/record": text}})
        await world.release_what_is_seen()
        await asyncio.sleep(300)
        assert not workspace.swept
        world.patch_workspace(workspace, {"annotations": {"vwgate/record": None}})
        await until(lambda: world.record(workspace).get("holders") == ["root:archive"])


@on_virtual_time
async def test_a_workspace_with_no_room_for_the_record_still_gets_its_finalizers():
    async with scenario() as world:
        patch = world.kcp.patch

        def full(key, change):
            if key[0] == WORKSPACES and "annotations" in change.get("metadata", ()):
                raise BackendError(422, "metadata.annotations: Too long")
            return patch(key, change)

        world.kcp.patch = full
        workspace = await deleted_when_calm(world)
        await asyncio.sleep(300)
        assert (workspace.swept, "vwgate/deletion" in finalizers(world, workspace)) == (False, True)


async def deleted_when_calm(world):
    workspace = world.add_workspace(None, world.holding, "root")
    await world.calm()
    world.delete(workspace)
    return workspace


@pytest.mark.parametrize("left", [[KCP_FINALIZER], ["vwgate/hold", "vwgate/deletion"]], ids=["kcp-s", "ours"])
@on_virtual_time
async def test_a_loss_is_reported_once_and_nothing_says_held(left):
    async with scenario() as world:
        workspace = await held(world)
        world.patch_workspace(workspace, {"finalizers": left})
        await asyncio.sleep(300)
        assert world.faults.pop().startswith(f"{workspace.cluster} was swept")
        assert steps(world, workspace).count("missed") == 1
        assert condition(world, workspace) == ("False", "Lost")


@on_virtual_time
async def test_what_version_1_stored_goes_on_where_it_stood():
    async with scenario() as world:
        billing = world.add_type(TypePromise("root", "billing", holds=True, bases=(world.holding,)))
        workspace = world.add_workspace(None, billing, "root")
        world.patch_workspace(workspace, {"finalizers": [KCP_FINALIZER, "vwgate/hold"]})
        world.delete(workspace)
        claim = {"type": "ContentHeld", "status": "True", "message": "Content is kept for: root:archive, root:billing"}
        status = {"phase": "Terminating", "terminators": ["root:billing"], "conditions": [claim]}
        world.patch_cluster(workspace, {"status": status})
        workspace.known_to_gateway, workspace.released = True, {"root:archive"}
        await world.calm()
        assert seen_by(world, workspace) == [["root:billing"]] * 2
        await world.release_what_is_seen()
        await until(lambda: not world.stored(workspace)[0])


@on_virtual_time
async def test_a_deadline_that_passed_while_no_gateway_ran_skips_nobody_at_once():
    async with scenario(skipped_after=300) as world:
        workspace = await held(world)
        world.stop()
        await asyncio.sleep(1000)
        world.heal()
        assert await until(lambda: world.record(workspace).get("overdue")) < 1
        assert 298 < await until(lambda: workspace.swept, 400) < 302
        assert "skip" in steps(world, workspace)


@pytest.mark.parametrize("name_taken", [False, True], ids=["name-free", "name-taken"])
@pytest.mark.parametrize("write", range(1, 10))
@on_virtual_time
async def test_another_replica_finishes_an_undelete_after_a_crash_at_each_write(write, name_taken):
    async with scenario(retains=3600) as world:
        workspace = await held(world)
        key = world.stored(workspace)[0]
        world.restarts = False
        world.replicas[0].crash()
        world.network.crash_at = write

        def take_the_name(_shard, resource, _raw, _version, gone):
            if name_taken and gone and resource == WORKSPACES:
                asyncio.get_running_loop().call_soon(world.add_workspace, None, None, "root", key[2])

        world.kcp.streams.append(take_the_name)
        assert await world.undelete(workspace)
        await asyncio.sleep(5)
        assert (world.replicas == []) is (write <= 8 + name_taken), "each write of an undelete has its row"
        await world.calm()
        [(_, _, name)] = world.kcp.workspaces_of(workspace.cluster)
        stored, cluster = world.stored(workspace)[1], world.kcp.cluster(workspace.cluster)
        assert (name == key[2]) is not name_taken
        assert "deletionTimestamp" not in stored["metadata"]
        assert (cluster["status"]["phase"], cluster["spec"]["owner"]["uid"]) == ("Ready", stored["metadata"]["uid"])


def test_of_an_undelete_and_the_end_of_retention_exactly_one_wins():
    async def race(seed):
        async with scenario(seed, retains=10) as world:
            workspace = await held(world)
            end = datetime.fromisoformat(world.record(workspace)["retainedUntil"]).timestamp()
            await asyncio.sleep(end - time.time() - seed / 400)
            undeleted = await world.undelete(workspace)
            await asyncio.sleep(5)
            assert seen_by(world, workspace) == [[] if undeleted else ["root:archive"]] * 2
            assert ("deletionTimestamp" not in world.stored(workspace)[1]["metadata"]) is undeleted
            return undeleted

    assert {clock.run(race(seed)) for seed in range(40)} == {True, False}


@on_virtual_time
async def test_a_living_workspace_whose_cluster_was_deleted_is_reported_once_and_can_go():
    async with scenario() as world:
        workspace = world.add_workspace(None, world.holding, "root")
        await world.calm()
        world.kcp.delete((CLUSTERS, workspace.cluster, "cluster"))
        assert world.faults.pop().startswith(f"{workspace.cluster} was swept")
        await asyncio.sleep(5)
        await world.release_what_is_seen()
        await asyncio.sleep(100)
        assert steps(world, workspace) == ["protect", "missed"]  # a restore of its shard may bring the cluster back
        world.delete(workspace)
        await until(lambda: not world.stored(workspace)[0])
        await asyncio.sleep(1)  # for kcp's answer to the lift
        assert steps(world, workspace) == ["protect", "missed", "lift"]


@on_virtual_time
async def test_a_cluster_with_countless_terminators_keeps_its_hold_and_all_its_entries():
    async with scenario() as world:
        workspace = world.add_workspace(None, world.holding, "root")
        entries = [*(f"root:t{number}" for number in range(50_000)), "root:archive"]
        world.patch_cluster(workspace, {"status": {"terminators": entries}})
        await world.calm()
        world.delete(workspace)
        await asyncio.sleep(300)
        known = world.replicas[0].lookup.cluster(workspace.cluster)
        assert (len(known.terminators), "2048" in known.unreadable) == (2048, True)
        assert world.kcp.cluster(workspace.cluster)["status"]["terminators"] == entries
        world.patch_cluster(workspace, {"status": {"terminators": []}})
        await until(lambda: seen_by(world, workspace) == [["root:archive"]] * 2)


@on_virtual_time
async def test_a_workspace_that_was_removed_by_force_keeps_its_path():
    async with scenario() as world:
        workspace = await held(world)
        name = world.stored(workspace)[0][2]
        world.patch_workspace(workspace, {"finalizers": []})
        await asyncio.sleep(1)
        lookup = world.replicas[0].lookup
        assert [await lookup.resolve(f"root:{one}") for one in (name, "other")] == [workspace.cluster, None]


@on_virtual_time
async def test_many_types_in_one_cluster_cost_one_list():
    async with scenario() as world:
        bases = tuple(world.add_type(TypePromise("root", f"t{number}", holds=number > 40)) for number in range(50))
        workspace = world.add_workspace(None, world.add_type(TypePromise("root", "all", bases=bases)), "root")
        world.patch_cluster(workspace, {"spec": {"terminators": [f"root:absent{number}" for number in range(50)]}})
        await world.calm()
        world.network.requests.clear()
        world.delete(workspace)
        await until(lambda: seen_by(world, workspace) == [[base.entry for base in bases[41:]]] * 2)
        assert len(world.network.requests) < 50


@pytest.mark.parametrize(
    ("settings", "protected"),
    [
        pytest.param({"holds": True}, True, id="holds"),
        pytest.param({"holds": False, "retains": 60}, True, id="retains"),
        pytest.param({"holds": False}, False, id="neither"),
    ],
)
@on_virtual_time
async def test_a_workspace_gets_the_finalizer_before_kcp_schedules_it_and_can_still_be_deleted(settings, protected):
    async with scenario() as world:
        world.add_type(TypePromise("root", "other", **settings))
        await world.calm()
        key, spec = (WORKSPACES, "root", "new"), {"cluster": "", "type": {"path": "root", "name": "other"}}
        world.kcp.create(key, {"metadata": {"finalizers": []}, "spec": spec})
        await asyncio.sleep(300)
        assert world.kcp.objects[key]["metadata"]["finalizers"] == (["vwgate/deletion"] if protected else [])
        world.kcp.delete(key)
        await until(lambda: key not in world.kcp.objects)


@on_virtual_time
async def test_protection_that_came_before_the_cluster_is_reported_once_with_that_cluster():
    async with scenario() as world:
        await world.calm()
        key, spec = (WORKSPACES, "root", "new"), {"cluster": "", "type": {"path": "root", "name": "archive"}}
        world.kcp.create(key, {"metadata": {"finalizers": [KCP_FINALIZER]}, "spec": spec})
        await until(lambda: "vwgate/deletion" in world.kcp.objects[key]["metadata"]["finalizers"])
        world.kcp.schedule(key, "late", "root", ["root:archive"])
        await asyncio.sleep(300)
        assert [(cluster, notice.step) for cluster, notice in world.network.notices] == [("late", "protect")]


@on_virtual_time
async def test_an_inactive_cluster_is_reported_as_not_frozen_and_is_frozen_once_it_is_active():
    async with scenario(retains=3600) as world:
        workspace = world.add_workspace(None, world.holding, "root")
        await world.calm()
        world.patch_cluster(workspace, {"status": {"phase": "Inactive"}})
        world.delete(workspace)
        await until(lambda: "not-frozen" in steps(world, workspace))
        assert "It is not frozen" in world.stored(workspace)[1]["metadata"]["annotations"]["vwgate/status"]
        world.patch_cluster(workspace, {"status": {"phase": "Ready"}})
        await until(lambda: world.kcp.cluster(workspace.cluster)["status"]["phase"] == "Unavailable")


@on_virtual_time
async def test_a_loss_is_reported_though_the_answer_to_its_write_never_comes():
    async with scenario() as world:
        workspace, _ = await held(world), await only_replica(world)
        serve = world.kcp.serve

        def unanswered(shard, method, target, document):
            answer = serve(shard, method, target, document)
            if method == "PATCH" and WORKSPACES in target:
                raise BackendError(504, "timed out")
            return answer

        world.kcp.serve = unanswered
        world.kcp.delete((CLUSTERS, workspace.cluster, "cluster"))
        await until(lambda: "missed" in steps(world, workspace))
        assert world.faults.pop().startswith(f"{workspace.cluster} was swept")


@on_virtual_time
async def test_expectations_that_nobody_asks_about_do_not_pile_up():
    expectations = Expectations()
    for number in range(100):
        expectations.expect(str(number), LocatedPair())
        await asyncio.sleep(1)
    assert len(expectations._by_key) <= 3


@pytest.mark.parametrize("workspace_lag", [0, 3], ids=["in-step", "the-cluster-s-event-first"])
@pytest.mark.parametrize("set_back", [False, True], ids=["wiped", "set-back"])
@on_virtual_time
async def test_a_legal_hold_outlasts_a_tenant_who_takes_it_from_both_objects_at_once(set_back, workspace_lag):
    async with scenario() as world:
        workspace = world.add_workspace(None, world.holding, "root")
        await world.calm()
        earlier = world.stored(workspace)[1]["metadata"]["annotations"]
        annotations = {key: earlier[key] if set_back else None for key in ("vwgate/record", "vwgate/record-signature")}
        await world.set_legal_hold(workspace)
        await world.calm()
        for replica in world.replicas:
            replica.lag[WORKSPACES] = workspace_lag
        world.patch_cluster(workspace, {"metadata": {"annotations": annotations}, "spec": {"owner": None}})
        world.patch_workspace(workspace, {"annotations": annotations})
        await asyncio.sleep(60)
        assert [hold["reason"] for hold in world.record(workspace).get("legalHolds", ())] == ["case"]
        assert world.kcp.cluster(workspace.cluster)["spec"]["owner"]["uid"] == world.record(workspace)["uid"]


@on_virtual_time
async def test_a_signature_for_a_namesake_does_not_follow_a_pretended_move_to_the_older_cluster():
    async with scenario() as world:
        world.add_type(TypePromise("root", "universal", retains=60))
        victim = world.add_workspace(None, None, "beta")
        await asyncio.sleep(5)
        hidden = world.kcp.objects.pop(key := world.stored(victim)[0])  # as if it were on the shard that is missing
        world.kcp.registered.remove("beta")
        impostor = world.tenants.namesake(None, victim)
        world.start(1)
        await until(lambda: "vwgate/record-signature" in world.kcp.objects[impostor]["metadata"]["annotations"])
        world.stop()
        world.kcp.objects[key] = hidden
        moving = {"metadata": {"annotations": {"internal.kcp.io/migrating": "true"}}}
        world.kcp.patch((CLUSTERS, victim.cluster, NAMESAKE), moving)
        await world.calm()
        assert world.kcp.cluster(victim.cluster)["spec"]["owner"]["uid"] == hidden["metadata"]["uid"]
        assert world.record(victim)["uid"] == hidden["metadata"]["uid"]
