"""Scripts for replicas with --history. The writes that their names speak of are those of the history."""

import asyncio

from tests.simulation.fake_kcp import CLUSTERS, CONFIG_MAPS, OWN, WORKSPACES
from tests.simulation.promises import DAY
from tests.simulation.scripts import _deleted, _kcp_sweeps_it_for_a_mount, _living, _watches_fall_behind
from tests.simulation.tenants import FORGERIES, forged


async def writes_are_refused_at_a_lift(world):
    await _deleted(world, retains=10)
    world.network.refused = CONFIG_MAPS


async def writes_are_refused_at_an_undelete(world):
    workspace = await _deleted(world, retains=DAY)
    world.network.refused = CONFIG_MAPS
    await world.undelete(workspace)


async def writes_are_refused_after_a_forced_removal(world):
    world.patch_workspace(await _deleted(world, retains=10), {"finalizers": []})
    world.network.refused = CONFIG_MAPS


async def a_pause_begins_during_a_write(world):
    async def delay(_, target):
        if CONFIG_MAPS in target:
            asyncio.get_running_loop().call_later(1, world.pause)
            await asyncio.sleep(3)

    await _deleted(world, retains=10)
    world.network.intercept = delay


async def each_write_is_slow(world):
    async def delay(_, target):
        await asyncio.sleep(3 if CONFIG_MAPS in target else 0)

    world.network.intercept = delay
    workspace = await _deleted(world, retains=10)
    await asyncio.sleep(60)
    if not workspace.swept:
        world.faults.append(f"the deletion of {workspace.cluster} never ended")


async def a_legal_hold_is_set_again_at_once(world):
    workspace = await _deleted(world, retains=100)
    _watches_fall_behind(world)
    for _ in range(3):
        await world.set_legal_hold(workspace)
        await asyncio.sleep(1)
    await world.clear_legal_hold(workspace)


async def a_plain_workspace_is_deleted(world):
    workspace = world.add_workspace(None, None, "beta")
    await world.calm()
    world.delete(workspace)
    await world.calm()
    if not world.oracle.ledger.entries():
        world.faults.append(f"{workspace.cluster} has left no entry")


async def a_replica_is_killed_at_a_purge(world):
    workspace = await _deleted(world, retains=DAY)
    world.network.crash_at = 1
    await world.purge(workspace)


async def a_workspace_is_deleted_again_after_an_undelete(world):
    workspace = await _deleted(world, retains=100)
    await world.undelete_at_rest(workspace)
    await world.calm()
    world.delete(workspace)


async def acts_come_while_watches_are_behind(world):
    """More than the record holds, and no controller looks at it in between."""
    workspace = await _deleted(world, retains=DAY)
    _watches_fall_behind(world)
    for _ in range(12):
        await world.set_legal_hold(workspace)
        await world.clear_legal_hold(workspace)
    await world.purge(workspace)


async def requests_are_refused(world):
    workspace = await _deleted(world, retains=DAY)
    await world.clear_legal_hold(workspace)
    await world.set_legal_hold(workspace)
    await world.purge(workspace)
    await world.undelete(workspace)


async def a_tenant_replays_another_s_record(world):
    victim, own = await _deleted(world, retains=DAY), await _deleted(world, holds=True)
    await world.purge(victim)
    text, signature = victim.seen[-1]
    for record in ((text, signature), (forged(text, FORGERIES[1]), signature)):
        world.tenants.replace_record(own, WORKSPACES, *record)
        world.tenants.delete(world.tenants.mount(None, victim, record, [OWN[1]]))
        await asyncio.sleep(20)
    await world.release_what_is_seen()


async def _kcp_sweeps_it_for_a_namesake(world, victim):
    world.tenants.delete(world.tenants.namesake(None, victim))
    await asyncio.sleep(1)


async def a_child_outlives_its_parent(world):
    parent = await _living(world, retains=10)
    child = await _deleted(world, parent, retains=100)
    world.patch_workspace(child, {"finalizers": []})
    await _kcp_sweeps_it_for_a_mount(world, parent)
    world.delete(parent)


async def a_namesake_outlives_the_cluster(world):
    victim = await _deleted(world, retains=DAY)
    _watches_fall_behind(world)
    await _kcp_sweeps_it_for_a_namesake(world, victim)
    await world.undelete(victim)
    await world.calm()
    world.tenants.clean_up()


async def a_namesake_goes_while_watches_are_behind(world):
    victim = await _deleted(world, retains=DAY)
    world.stop()
    await _kcp_sweeps_it_for_a_namesake(world, victim)
    await world.calm()
    for replica in world.replicas:
        replica.lag[CLUSTERS] = 30
    world.tenants.clean_up()


async def a_legal_hold_is_cleared_before_a_loss_is_seen(world):
    workspace = world.add_workspace(None, None, "root")
    await world.calm()
    await world.set_legal_hold(workspace)
    world.stop()
    await _kcp_sweeps_it_for_a_mount(world, workspace)
    await world.calm()
    await world.clear_legal_hold(workspace)
    world.delete(workspace)


async def a_legal_hold_is_cleared_after_the_lift(world):
    workspace = await _deleted(world, holds=True)
    await world.set_legal_hold(workspace)
    await _kcp_sweeps_it_for_a_mount(world, workspace)
    _watches_fall_behind(world)
    await world.clear_legal_hold(workspace)
    world.stop()
    world.kcp.patch((CLUSTERS, workspace.cluster, "cluster"), {"status": {"terminators": []}})


async def a_terminator_releases_again_after_a_restore(world):
    workspace = await _deleted(world, shard="beta", holds=True)
    snapshot = world.snapshot()
    await world.release_what_is_seen()
    for _ in range(4):  # so that the next is another user's
        await world.purge(workspace)
    await world.calm()
    await world.restore(snapshot, ("beta",))
    await world.calm()
    await world.release_what_is_seen()


async def a_restore_takes_the_entry_of_a_deletion_under_way(world):
    workspace = await _living(world, await _living(world, shard="beta"))  # its terminator makes the sweep last
    snapshot = world.snapshot()
    world.delete(workspace)
    await world.calm()
    await world.restore(snapshot, ("root",))
    await world.calm()
    if not world.oracle.ledger.entries():
        world.faults.append(f"{workspace.cluster} has no entry any more")
