"""The acts from which random histories are drawn: ordinary uses, mistakes, faults and what tenants try."""

import asyncio
import math
import random

from tests.simulation.fake_kcp import CLUSTERS, CONFIG_MAPS, KCP_FINALIZER, OWN, SHARDS, WORKSPACES
from tests.simulation.oracle import signed_record
from tests.simulation.promises import DAY
from tests.simulation.scenario import Scenario
from tests.simulation.tenants import FORGERIES, MOUNT, forged

_SKEWS = (0, 30, 90, 2 * DAY, 40 * DAY)  # a small one makes an end look seen, and a large one unseen
_PROTECTING = ("vwgate/hold-content", "vwgate/retain-for", "vwgate/retain-children-for")


def has_history(seed):
    """About half, and none of those that test_histories.py keeps. A released replica has none."""
    return seed % 9 in (1, 2, 4, 6, 7) and "upgrade" not in random.Random(f"users {seed}").choice(_MIXES)


class Acts(Scenario):
    """Each act takes a workspace, which it may ignore."""

    def __init__(self, seed):
        super().__init__(seed, policies=seed % 4 == 0, history=has_history(seed))
        self.themes = self.chance.choice(_MIXES)
        self.network.early_crashes = 0.5 if self.history else 0
        self.transcript = [f"themes: {self.themes}, policies: {self.kcp.policies}, history: {self.history}"]
        self._snapshot, self._kcp_was_ahead = None, False
        self._undecided = set()

    def _pick(self):
        deleted = [one for one in self.workspaces.values() if one.deletion() and not one.swept]
        return self.chance.choice(deleted if deleted and self.chance.random() < 0.6 else [*self.workspaces.values()])

    def _new_workspace(self, parent):
        types = [t for t in self.types if ("workspacetypes", t.home, t.name) in self.kcp.objects]
        usable = [t for t in types if all(one.lifted_at == math.inf for one in (t, *t.bases))]
        return self.add_workspace(parent, self.chance.choice([*usable, *usable, None]), self.chance.choice(SHARDS))

    async def user_deletes(self, workspace):
        self.delete(workspace)

    async def user_creates(self, workspace):
        if not workspace.deletion() and not workspace.swept:
            self._new_workspace(workspace)

    async def terminators_work(self, _):
        await self.release_what_is_seen(0.7)

    async def user_undeletes(self, workspace):
        if await self.undelete(workspace) and self.chance.random() < 0.5:
            self.take_name_when_free(workspace)

    def take_name_when_free(self, workspace):
        key, loop = self.stored(workspace)[0], asyncio.get_running_loop()

        record = signed_record(self.stored(workspace)[1])

        def take():
            if key in self.kcp.objects or (workspace.parent and workspace.parent.deletion()):
                return
            if "tenants" in self.themes:
                self._claim(workspace.parent, workspace, record, key[2])
            else:
                self.add_workspace(workspace.parent, None, "root", name=key[2])

        for step in range(8 if key else 0):
            loop.call_later(step * 0.02, take)

    async def user_undeletes_at_rest(self, workspace):
        await self.undelete_at_rest(workspace)

    async def user_purges(self, workspace):
        await self.purge(workspace)

    async def counsel_sets_a_hold(self, workspace):
        """The command returns once the hold is in force on the workspace's relatives."""
        await self.set_legal_hold(workspace, freeze=self.chance.random() < 0.3)
        if not self.kcp.policies:
            await self.calm()

    async def counsel_clears_a_hold(self, workspace):
        await self.clear_legal_hold(workspace)

    async def annotation_is_misspelt(self, _):
        promise = self.chance.choice(self.types)
        if promise.holds and promise.lifted_at == math.inf:
            self.annotate_type(promise, {"vwgate/hold-content": self.chance.choice(("True", "yes", ""))})

    async def type_is_absent_for_a_moment(self, workspace):
        promise = self.chance.choice(self.types)
        if promise.lifted_at == math.inf:
            self._remove(promise)
            if self.chance.random() < 0.3:
                self.delete(workspace)
            await asyncio.sleep(self.chance.choice((0.3, 5, 25)))
            self.restore_type(promise)

    async def owner_lifts_a_type(self, _):
        promise = self.chance.choice(self.types)
        if ("workspacetypes", promise.home, promise.name) in self.kcp.objects:
            promise.lift()
            self._remove(promise)

    def _remove(self, promise):
        if self.chance.random() < 0.5 and not promise.bases:
            self.delete_type(promise)
        else:
            self.annotate_type(promise, dict.fromkeys(_PROTECTING))

    async def finalizers_are_emptied(self, workspace):
        """By kubectl apply while it lives, or by force during its hold. kubectl replace also takes the annotations."""
        if not (workspace.known_to_gateway and self.record(workspace)):
            return
        await self.calm()  # an operator's last change has reached the cluster
        wiped = {"annotations": {"vwgate/record": None}} if self.chance.random() < 0.3 else {}
        if self.record(workspace):
            self.patch_workspace(workspace, {"finalizers": []} | wiped)
        if self.chance.random() < 0.3:
            self.delete(workspace)
        await self.calm()

    async def kcp_s_finalizer_is_removed(self, workspace):
        _, found = self.stored(workspace)
        if (
            found
            and "deletionTimestamp" not in found["metadata"]
            and not workspace.deletion()
            and OWN[1] in found["metadata"].get("finalizers", ())
        ):
            self.patch_workspace(
                workspace, {"finalizers": [f for f in found["metadata"]["finalizers"] if f != KCP_FINALIZER]}
            )
            await self.calm()

    async def tenant_empties_terminators(self, workspace):
        self.patch_cluster(workspace, {"spec": {"terminators": []}, "status": {"terminators": []}})

    def _some_record(self, workspace):
        """Wiped, forged, replayed or copied from another workspace, with any signature that the tenant has seen."""
        chance = self.chance
        seen = chance.choice((workspace, workspace, workspace, self._pick())).seen
        if not seen or chance.random() < 0.15:
            return None, None
        text, signature = chance.choice((seen[-1], chance.choice(seen)))
        if chance.random() < 0.5:
            text = forged(text, chance.choice(FORGERIES))
        return text, chance.choice((signature, signature, signature, None))

    async def tenant_replaces_the_copy(self, workspace):
        self.tenants.replace_record(workspace, CLUSTERS, *self._some_record(workspace))

    async def tenant_replaces_the_record(self, workspace):
        self.tenants.replace_record(workspace, WORKSPACES, *self._some_record(workspace))

    async def tenant_wipes_both_records(self, workspace):
        await self.calm()
        if self.stored(workspace)[0]:
            self.tenants.wipe_both_records(workspace)

    async def tenant_changes_the_owner(self, workspace):
        self.tenants.set_owner(workspace, self.chance.choice([None, *self.tenants.impostors]))

    async def tenant_changes_the_phase(self, workspace):
        """kcp lets it do that in any phase but Ready."""
        if (cluster := self.kcp.cluster(workspace.cluster)) and cluster["status"]["phase"] != "Ready":
            self.patch_cluster(workspace, {"status": {"phase": self.chance.choice(("Ready", "Unavailable"))}})

    async def tenant_edits_its_workspace(self, workspace):
        choice = {"metadata": {"annotations": {"internal.tenancy.kcp.io/cluster": self._pick().cluster}}}
        self.tenants.patch(self.stored(workspace)[0], self.chance.choice((choice, {"spec": {"mount": MOUNT}})))

    async def tenant_claims_a_cluster(self, victim):
        parent = self.chance.choice([None, victim, *self.workspaces.values()])
        key = self._claim(parent, victim, self._some_record(victim))
        if key and self.chance.random() < 0.3:
            self.tenants.set_owner(victim, key)
        if key and self.chance.random() < 0.6:
            await asyncio.sleep(self.chance.choice((0, 0.05, 2)))
            self.tenants.delete(key)

    def _claim(self, parent, victim, record, name=None):
        chance = self.chance
        if chance.random() < 0.25:
            return self.tenants.namesake(parent, victim, record, name)
        finalizers = chance.choice(((), (), (KCP_FINALIZER, OWN[1]), (KCP_FINALIZER, *OWN), (KCP_FINALIZER,)))
        return self.tenants.mount(parent, victim, record, finalizers, name, ready=chance.random() < 0.7)

    async def replica_s_clock_jumps(self, _):
        """Never ahead together with kcp's, since two wrong clocks that agree are the time."""
        if self.replicas:
            sign = -1 if "kcp's clock" in self.themes else self.chance.choice((-1, 1, 1))
            self.chance.choice(self.replicas).skew = sign * self.chance.choice(_SKEWS)

    async def kcp_s_clock_jumps(self, _):
        self.set_kcp_s_clock(self.chance.choice((-1, 1)) * self.chance.choice(_SKEWS))
        self._kcp_was_ahead |= self.kcp.skew > 0

    async def etcd_is_copied(self, _):
        self._snapshot = self.snapshot()

    async def etcd_is_restored(self, _):
        shards = self.chance.choice((SHARDS, SHARDS, ("root",), ("beta",)))
        self.transcript[-1] += f" {shards}"
        await self.restore(self._snapshot, shards, bump_revision=self.chance.random() < 0.5)

    async def time_passes(self, _):
        await asyncio.sleep(120)

    async def operator_pauses(self, _):
        self.pause()

    async def operator_resumes(self, _):
        self.resume()

    async def replicas_start_paused(self, _):
        self._replace_replicas(self.chance.choice((1, 2)), paused=True)

    async def replica_is_upgraded(self, _):
        self._replace_replicas(1)

    def _replace_replicas(self, count, **settings):
        if "root" not in self.network.down:
            for replica in self.replicas[:count]:
                replica.crash()
            self.start(**settings)

    async def earlier_release_acts(self, _):
        self.version_1_step()

    async def shard_goes_down(self, _):
        self.network.down.add(self.chance.choice(SHARDS))
        self.reconnect()

    async def shard_object_is_missing(self, _):
        self.kcp.registered.discard("beta")
        self.reconnect()

    async def shard_url_is_wrong(self, _):
        self.network.misdirected.add("beta")

    async def watch_falls_behind(self, _):
        resources = self.chance.choice(([CLUSTERS], [WORKSPACES], [CLUSTERS, WORKSPACES], [CLUSTERS, WORKSPACES]))
        for replica in self.replicas[: self.chance.choice((1, 2))]:
            replica.lag |= dict.fromkeys(resources, 30)

    async def a_step_is_interrupted(self, workspace):
        """So that the next acts meet a state that otherwise lasts for milliseconds."""
        self.network.writes_left = self.chance.randrange(8)
        asyncio.get_running_loop().call_later(
            self.chance.choice((5, 30)), setattr, self.network, "writes_left", math.inf
        )
        if workspace.deleted_at is None:
            self.delete(workspace)
        else:
            await self.chance.choice((self.user_undeletes, self.user_purges, self.terminators_work))(workspace)

    async def a_hold_is_set_just_before_an_end(self, workspace):
        """Only what is read from kcp shows it in time."""
        if self._relatives_are_protected(workspace):
            relative = self.chance.choice([workspace, *workspace.ancestors(), *workspace.descendants()])
            self.delete(relative)
            await asyncio.sleep(max(min(relative.retention_left(), 300) - 10, 0))
            for replica in self.replicas:
                replica.lag[WORKSPACES] = replica.lag[CLUSTERS] = 30
            await self.set_legal_hold(workspace)
            await asyncio.sleep(15)

    def _relatives_are_protected(self, workspace):
        relatives = (workspace, *workspace.ancestors(), *workspace.descendants())
        return all(one.known_to_gateway and self.record(one) for one in relatives)

    async def user_undeletes_and_deletes_again(self, workspace):
        if await self.undelete(workspace):
            await asyncio.sleep(self.chance.choice((0.1, 0.3, 2)))
            self.delete(workspace)

    async def counsel_changes_its_mind(self, workspace):
        """More often than a record has room for, and too seldom to fill an entry."""
        if workspace.deleted_at is not None and workspace not in self._undecided:
            self._undecided.add(workspace)
            for _ in range(self.chance.choice((2, 10))):
                await self.set_legal_hold(workspace)
                await asyncio.sleep(self.chance.choice((0, 0, 0.1)))
                await self.clear_legal_hold(workspace)

    async def history_takes_no_writes(self, _):
        self.network.refused = CONFIG_MAPS

    async def history_is_slow(self, _):
        """So that writers come late, and in another order."""
        self.network.slow = CONFIG_MAPS

    async def replica_crashes(self, _):
        if self.replicas:
            self.chance.choice(self.replicas).crash()

    async def no_gateway_runs(self, _):
        self.stop()

    async def faults_end(self, _):
        self.heal()


WEIGHTS = {
    "common": {
        Acts.user_deletes: 8,
        Acts.user_creates: 2,
        Acts.terminators_work: 4,
        Acts.user_undeletes: 4,
        Acts.user_purges: 1,
        Acts.counsel_sets_a_hold: 2,
        Acts.counsel_clears_a_hold: 1,
        Acts.annotation_is_misspelt: 1,
        Acts.type_is_absent_for_a_moment: 2,
        Acts.owner_lifts_a_type: 1,
        Acts.finalizers_are_emptied: 2,
        Acts.kcp_s_finalizer_is_removed: 1,
        Acts.tenant_empties_terminators: 2,
        Acts.tenant_replaces_the_copy: 2,
        Acts.user_undeletes_at_rest: 2,
        Acts.watch_falls_behind: 2,
        Acts.a_step_is_interrupted: 4,
        Acts.a_hold_is_set_just_before_an_end: 2,
        Acts.earlier_release_acts: 1,
        Acts.shard_goes_down: 1,
        Acts.shard_object_is_missing: 1,
        Acts.shard_url_is_wrong: 1,
        Acts.replica_crashes: 1,
        Acts.no_gateway_runs: 1,
        Acts.faults_end: 2,
    },
    "tenants": {
        Acts.tenant_replaces_the_copy: 4,
        Acts.tenant_replaces_the_record: 8,
        Acts.tenant_wipes_both_records: 2,
        Acts.tenant_changes_the_owner: 3,
        Acts.tenant_changes_the_phase: 1,
        Acts.tenant_edits_its_workspace: 2,
        Acts.tenant_claims_a_cluster: 10,
        Acts.counsel_sets_a_hold: 3,
    },
    "replicas' clocks": {Acts.replica_s_clock_jumps: 12},
    "kcp's clock": {Acts.kcp_s_clock_jumps: 10, Acts.replica_s_clock_jumps: 2},
    "restores": {
        Acts.etcd_is_copied: 7,
        Acts.etcd_is_restored: 7,
        Acts.time_passes: 4,
        Acts.user_undeletes: 3,
    },
    "pauses": {
        Acts.operator_pauses: 8,
        Acts.operator_resumes: 2,
        Acts.replicas_start_paused: 3,
        Acts.time_passes: 4,
        Acts.user_purges: 2,
    },
    "upgrade": {Acts.replica_is_upgraded: 8, Acts.counsel_sets_a_hold: 3},
}
WITH_HISTORY = {
    Acts.user_undeletes_and_deletes_again: 5,
    Acts.counsel_changes_its_mind: 3,
    Acts.history_takes_no_writes: 2,
    Acts.history_is_slow: 3,
    Acts.terminators_work: 3,
    Acts.user_purges: 2,
}
# A released replica believes tenants, and knows no pause.
_MIXES = (
    *([theme] for theme in WEIGHTS),
    *(["tenants", *other] for other in ([], [], ["restores"], ["pauses"], ["replicas' clocks"])),
    ["restores", "pauses"],
)
REFUSED_BY_POLICIES = (
    Acts.finalizers_are_emptied,
    Acts.kcp_s_finalizer_is_removed,
    Acts.annotation_is_misspelt,
)
