"""Short histories, each of which needs one rule. A seed would lead elsewhere after any change to the product."""

import asyncio

from routing.apierrors import unavailable
from tests.simulation.fake_kcp import CLUSTERS, KCP_FINALIZER, OWN, WORKSPACES
from tests.simulation.oracle import signed_record
from tests.simulation.promises import DAY, TypePromise
from tests.simulation.tenants import FORGERIES, annotated, forged


async def _living(world, parent=None, shard="root", **settings):
    """A workspace that the gateway has seen, of a new type with these settings."""
    type_ = world.add_type(TypePromise("root", f"t{len(world.types)}", **settings))
    workspace = world.add_workspace(parent, type_, shard)
    await world.calm()
    return workspace


async def _deleted(world, parent=None, shard="root", **settings):
    workspace = await _living(world, parent, shard, **settings)
    world.delete(workspace)
    await asyncio.sleep(1)
    return workspace


async def _kcp_sweeps_it_for_a_mount(world, victim):
    world.tenants.delete(world.tenants.mount(None, victim, finalizers=[KCP_FINALIZER]))
    await asyncio.sleep(1)


def _watches_fall_behind(world):
    for replica in world.replicas:
        replica.lag |= {CLUSTERS: 20, WORKSPACES: 20}


async def a_shard_is_missing_at_a_start(world):
    await _deleted(world, shard="beta", holds=True)
    world.kcp.registered.remove("beta")
    world.stop()
    world.start()


async def a_workspace_s_shard_is_down_at_a_start(world):
    await _deleted(world, await _living(world, shard="beta"), retains=DAY)
    await asyncio.sleep(60)
    world.stop()
    world.network.down.add("beta")
    world.start()


async def a_shard_s_url_is_wrong(world):
    workspace = await _living(world, shard="beta", holds=True)
    world.network.misdirected.add("beta")
    world.delete(workspace)


async def a_tenant_empties_its_terminators(world):
    workspace = await _deleted(world, holds=True)
    world.patch_cluster(workspace, {"status": {"terminators": []}})


async def a_held_workspace_s_parent_is_deleted(world):
    parent = await _living(world)
    await _living(world, parent, holds=True)
    world.delete(parent)


async def a_type_is_absent_for_a_moment(world):
    workspace = await _deleted(world, holds=True)
    await asyncio.sleep(60)
    world.delete_type(workspace.types[0])
    await asyncio.sleep(5)
    world.restore_type(workspace.types[0])


async def a_type_goes_with_its_workspace(world):
    home = await _living(world)
    workspace = world.add_workspace(None, world.add_type(TypePromise(home.cluster, "archive", holds=True)), "root")
    await world.calm()
    world.delete(workspace)
    world.delete(home)


async def kcp_s_finalizer_is_removed(world):
    workspace = await _living(world, holds=True)
    world.patch_workspace(workspace, {"finalizers": [*OWN]})
    await world.calm()
    world.delete(workspace)


async def a_held_workspace_is_removed_by_force(world):
    world.patch_workspace(await _deleted(world, holds=True), {"finalizers": []})


async def a_child_of_a_legal_hold_is_deleted(world):
    parent = await _living(world)
    await world.set_legal_hold(parent)
    await _deleted(world, parent)


async def a_parent_of_a_legal_hold_is_deleted(world):
    parent = await _living(world, holds=True)
    await world.set_legal_hold(await _living(world, parent))
    await world.calm()
    world.delete(parent)


async def a_legal_hold_is_set_while_watches_are_behind(world):
    parent = await _living(world, holds=True, retains=10)
    child = await _living(world, parent)
    world.delete(parent)
    await asyncio.sleep(1)
    _watches_fall_behind(world)
    await world.set_legal_hold(child)


async def a_retained_workspace_is_undeleted(world):
    await world.undelete_at_rest(await _deleted(world, retains=DAY))


async def a_frozen_legal_hold_is_undeleted(world):
    workspace = await _deleted(world, retains=DAY)
    await world.set_legal_hold(workspace, freeze=True)
    await world.undelete_at_rest(workspace)


async def a_tenant_wipes_the_copy_during_an_undelete(world):
    workspace = await _deleted(world, retains=DAY)

    def wipe(_shard, resource, _raw, _version, gone):
        if resource == WORKSPACES and gone:
            asyncio.get_running_loop().call_soon(world.patch_cluster, workspace, annotated(None, None))

    world.kcp.streams.append(wipe)
    await world.undelete_at_rest(workspace)
    await world.calm()
    if not world.stored(workspace)[0]:
        world.faults.append(f"{workspace.cluster} has lost its Workspace")


async def _forge(world, resource):
    workspace = await _living(world, holds=True)
    world.delete(workspace)
    await asyncio.sleep(1)
    text, signature = workspace.seen[-1]
    world.tenants.replace_record(workspace, resource, forged(text, FORGERIES[1]), signature)


async def a_tenant_forges_the_copy(world):
    await _forge(world, CLUSTERS)


async def a_tenant_forges_the_record(world):
    await _forge(world, WORKSPACES)


async def an_old_manifest_sets_the_record_back(world):
    workspace = await _living(world, retains=10)
    old = workspace.seen[-1]
    await world.set_legal_hold(workspace)
    await world.calm()
    world.stop()  # a replica that watches would remember the hold
    world.tenants.replace_record(workspace, WORKSPACES, *old)
    world.delete(workspace)


async def a_mount_names_another_s_cluster(world):
    victim = await _living(world)
    await world.set_legal_hold(victim)
    await world.calm()
    record = signed_record(world.stored(victim)[1])
    mount = world.tenants.mount(None, victim, record, (KCP_FINALIZER, OWN[1]))
    await asyncio.sleep(60)
    world.tenants.delete(mount)


async def a_mount_s_parent_is_deleted(world):
    victim, parent = await _living(world), await _living(world, retains=10)
    world.tenants.mount(parent, victim, finalizers=[KCP_FINALIZER])
    world.delete(parent)


async def a_mount_names_its_own_parent(world):
    parent = await _living(world, retains=DAY)
    world.tenants.mount(parent, parent, signed_record(world.stored(parent)[1]))
    world.delete(parent)
    await world.undelete_at_rest(parent)


async def a_workspace_chooses_another_s_cluster(world):
    victim, parent = await _deleted(world, retains=DAY), await _living(world, holds=True)
    world.patch_workspace(victim, {"finalizers": []})
    world.tenants.namesake(parent, victim)


async def a_lost_cluster_is_restored_while_no_gateway_runs(world):
    workspace = await _living(world, shard="beta", holds=True)
    snapshot = world.snapshot()
    await _kcp_sweeps_it_for_a_mount(world, workspace)
    world.stop()
    await world.restore(snapshot, ("beta",))
    world.delete(workspace)
    await asyncio.sleep(1)


async def replicas_are_ahead(world):
    workspace = await _living(world, retains=30 * DAY)
    for replica in world.replicas:
        replica.skew = 40 * DAY
    world.delete(workspace)
    await asyncio.sleep(DAY)  # for which an end that seems to have passed unseen is postponed


async def kcp_is_ahead(world):
    workspace = await _deleted(world, retains=30 * DAY)
    world.set_kcp_s_clock(40 * DAY)
    await asyncio.sleep(10)
    world.patch_workspace(workspace, {"labels": {"looked": "at"}})
    await asyncio.sleep(DAY)


async def etcd_is_restored_after_an_undelete(world):
    workspace = await _deleted(world, retains=200)
    snapshot = world.snapshot()
    await world.undelete(workspace)
    await asyncio.sleep(300)
    await world.restore(snapshot)
    await asyncio.sleep(100)
    await world.undelete_at_rest(workspace)


async def a_restore_takes_a_new_workspace(world):
    type_, snapshot = world.add_type(TypePromise("root", "bin", retains=10)), world.snapshot()
    world.add_workspace(None, type_, "beta")
    await world.calm()
    await world.restore(snapshot, ["root"])


async def a_child_is_deleted_by_itself(world):
    await _deleted(world, await _living(world, retains_children=DAY))


async def a_retention_runs_out_during_a_pause(world):
    workspace = await _deleted(world, retains=10)
    world.pause()
    await world.undelete_at_rest(workspace)


async def a_pause_begins_while_watches_are_behind(world):
    await _deleted(world, retains=10)
    _watches_fall_behind(world)
    world.pause()


async def replicas_start_paused(world):
    workspace = await _living(world, holds=True)
    world.stop()
    world.start(paused=True)
    world.delete(workspace)


async def a_stage_ends_during_a_pause(world):
    first = world.add_type(TypePromise("root", "first", holds=True))
    await _deleted(world, holds=True, stage=5, bases=(first,))
    world.pause()
    await asyncio.sleep(2)
    await world.release_what_is_seen()


async def a_deadline_passes_during_a_pause(world):
    workspace = await _deleted(world, holds=True, skipped_after=20)
    swept = world.add_workspace(None, workspace.types[0], "root")
    world.delete(swept)  # before a gateway has protected it, so its terminator waits for no turn
    world.pause()


async def the_last_holder_releases_during_a_pause(world):
    await _deleted(world, holds=True)
    world.pause()
    await asyncio.sleep(2)
    await world.release_what_is_seen()


async def _pause_before(world, is_the_write):
    """kcp refuses that write until the pause is in force."""

    async def refuse(method, target):
        if is_the_write(method, target):
            raise unavailable("kcp is busy")

    world.network.intercept = refuse
    await asyncio.sleep(20)
    world.pause()
    await asyncio.sleep(2)
    world.network.intercept = None


async def a_pause_begins_before_a_child_is_deleted(world):
    parent = await _living(world, retains=10)
    await _living(world, parent)
    world.delete(parent)
    await _pause_before(world, lambda method, _: method == "DELETE")


async def a_pause_begins_before_a_lift(world):
    workspace = await _deleted(world, retains=10)
    await _pause_before(world, lambda method, _: method == "PATCH" and workspace.record["state"] == "Released")


async def a_pause_begins_before_a_cluster_is_deleted(world):
    world.patch_workspace(await _deleted(world, retains=10), {"finalizers": []})
    await _pause_before(world, lambda method, _: method == "DELETE")


async def a_purge_is_asked_for_during_a_pause(world):
    workspace = await _deleted(world, retains=DAY)
    world.pause()
    await asyncio.sleep(2)
    await world.purge(workspace)


async def a_workspace_is_deleted_during_a_pause(world):
    workspace = await _living(world, holds=True)
    world.pause()
    await asyncio.sleep(5)
    world.delete(workspace)
    await world.undelete_at_rest(workspace)


async def a_held_workspace_s_parent_is_swept_by_kcp(world):
    top = world.add_workspace(None, None, "root")
    middle = world.add_workspace(top, None, "root")
    await _living(world, middle, holds=True)
    await _kcp_sweeps_it_for_a_mount(world, middle)
    for workspace in (middle, top):
        world.delete(workspace)
        await world.calm()
    for _ in range(2):
        await world.release_what_is_seen()
        await asyncio.sleep(5)
    if not top.swept:
        world.faults.append(f"the deletion of {top.cluster} never ended")
