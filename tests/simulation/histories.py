"""Random histories. `python -m tests.simulation.histories [FIRST] [COUNT]` runs them on every core."""

import asyncio
import math
import sys
from concurrent.futures import ProcessPoolExecutor
from contextlib import contextmanager
from unittest import mock

from proxy.client import reflector
from proxy.deletion import hold_controller
from tests.simulation.fake_kcp import KCP_FINALIZER, OWN, SHARDS
from tests.simulation.promises import TypePromise
from tests.simulation.scenario import Scenario
from tests.support import clock


class History(Scenario):
    def __init__(self, seed):
        super().__init__(seed, policies=seed % 4 == 0)
        self.transcript = []

    async def play(self):
        chance = self.chance
        self._plant()
        self.start()
        await self.calm()
        self.network.crash_rate, self.network.stall_rate = chance.choice((0, 0.05, 0.2)), chance.choice((0, 0.03, 0.1))
        acts = [act for act, weight in _WEIGHTS.items() for _ in range(weight) if self._permits(act)]
        for _ in range(chance.randint(4, 14)):
            act, workspace = chance.choice(acts), self._pick()
            self.transcript.append(f"{clock.elapsed():.2f} {act.__name__} {workspace.cluster}")
            await act(self, workspace)
            await asyncio.sleep(chance.choice((0, 0.01, 0.05, 0.3, 2, 20, 50)))
        await self._finish()
        self.stop()
        return self.faults

    def _permits(self, act):
        return not (self.kcp.policies and act in _REFUSED_BY_POLICIES)

    def _pick(self):
        deleted = [one for one in self.workspaces.values() if one.deletion() and not one.swept]
        return self.chance.choice(deleted if deleted and self.chance.random() < 0.6 else [*self.workspaces.values()])

    def _plant(self):
        self._new_type("root")
        for _ in range(self.chance.randint(1, 4)):
            workspace = self._new_workspace(self.chance.choice([None, *self.workspaces.values()]))
            if self.chance.random() < 0.4:
                self._new_type(workspace.cluster)

    def _new_type(self, home):
        chance, holds = self.chance, self.chance.random() < 0.8
        promise = TypePromise(home, f"t{len(self.types)}", holds, chance.choice((0, 0, 40, 100)), chance.choice((0, 5)))
        promise.skipped_after = chance.choice((math.inf, math.inf, math.inf, 60))
        promise.includes_children = holds and chance.random() < 0.15
        promise.bases = tuple(t for t in self.types[:1] if chance.random() < 0.4 and t.lifted_at == math.inf)
        self.add_type(promise)

    def _new_workspace(self, parent):
        types = [t for t in self.types if ("workspacetypes", t.home, t.name) in self.kcp.objects]
        usable = [t for t in types if all(one.lifted_at == math.inf for one in (t, *t.bases))]
        return self.add_workspace(parent, self.chance.choice([*usable, *usable, None]), self.chance.choice(SHARDS))

    async def _finish(self):
        """Once every fault has ended and all have released, every deletion ends, and nothing else has changed."""
        self.network.crash_rate = self.network.stall_rate = 0
        await self.calm()
        for workspace in self.workspaces.values():
            if self.record(workspace).get("legalHolds"):
                await self.clear_legal_hold(workspace)
        doomed = [one for one in self.workspaces.values() if one.deletion()]
        for _ in range(60):
            await self.release_what_is_seen()
            await asyncio.sleep(10)
            if not any(self.kcp.cluster(one.cluster) or self.stored(one)[0] for one in doomed):
                break
        for one in self.workspaces.values():
            cluster, keys = self.kcp.cluster(one.cluster), self.kcp.workspaces_of(one.cluster)
            if one in doomed and (cluster or keys) and (keys or one.known_to_gateway):
                self.faults.append(f"the deletion of {one.cluster} never ended: {self.record(one)}")
            elif one not in doomed and not (len(keys) == 1 and cluster and cluster["status"]["phase"] == "Ready"):
                self.faults.append(f"{one.cluster} should live, and has {keys} and {cluster}")
        await asyncio.sleep(100)
        writes = self.kcp.writes
        await asyncio.sleep(100)
        if self.kcp.writes != writes:
            self.faults.append("the replicas never stop writing")

    # The acts. Each is a row of the faults that holds must survive, or an ordinary use.

    async def user_deletes(self, workspace):
        self.delete(workspace)

    async def user_creates(self, workspace):
        if not workspace.deletion():
            self._new_workspace(workspace)

    async def terminators_work(self, _):
        await self.release_what_is_seen(0.7)

    async def user_undeletes(self, workspace):
        if await self.undelete(workspace) and self.chance.random() < 0.5:
            self.take_name_when_free(workspace)

    def take_name_when_free(self, workspace):
        key, loop = self.stored(workspace)[0], asyncio.get_running_loop()

        def take():
            if key not in self.kcp.objects and not (workspace.parent and workspace.parent.deletion()):
                self.add_workspace(workspace.parent, None, "root", name=key[2])

        for step in range(8 if key else 0):
            loop.call_later(step * 0.02, take)

    async def user_purges(self, workspace):
        await self.purge(workspace)

    async def counsel_sets_a_hold(self, workspace):
        """The command returns once the hold is in force on the workspace's relatives."""
        await self.set_legal_hold(workspace)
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
            self.annotate_type(promise, {"vwgate/hold-content": None, "vwgate/retain-for": None})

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

    async def tenant_forges_the_record(self, workspace):
        if self.stored(workspace)[0] and self.record(workspace).get("state") != "Undeleting":
            self.forge_record(workspace)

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

    async def replica_crashes(self, _):
        if self.replicas:
            self.chance.choice(self.replicas).crash()

    async def no_gateway_runs(self, _):
        self.stop()

    async def faults_end(self, _):
        self.heal()


_WEIGHTS = {
    History.user_deletes: 8,
    History.user_creates: 2,
    History.terminators_work: 4,
    History.user_undeletes: 4,
    History.user_purges: 1,
    History.counsel_sets_a_hold: 2,
    History.counsel_clears_a_hold: 1,
    History.annotation_is_misspelt: 1,
    History.type_is_absent_for_a_moment: 2,
    History.owner_lifts_a_type: 1,
    History.finalizers_are_emptied: 2,
    History.kcp_s_finalizer_is_removed: 1,
    History.tenant_empties_terminators: 2,
    History.tenant_forges_the_record: 1,
    History.earlier_release_acts: 1,
    History.shard_goes_down: 1,
    History.shard_object_is_missing: 1,
    History.shard_url_is_wrong: 1,
    History.replica_crashes: 1,
    History.no_gateway_runs: 1,
    History.faults_end: 2,
}
_REFUSED_BY_POLICIES = (
    History.finalizers_are_emptied,
    History.kcp_s_finalizer_is_removed,
    History.annotation_is_misspelt,
)


class _Log:
    """Keeps the errors that the controller would survive and log."""

    def __init__(self):
        self.crashes = []

    def exception(self, *_, **__):
        self.crashes.append(f"the controller raised {sys.exception()!r}")

    def warning(self, *_, **__):
        """Expected under faults."""

    error = warning


@contextmanager
def quiet_controller():
    """With few workers, since each costs time on every wake-up. It gives the list of unexpected errors."""
    log = _Log()
    with (
        mock.patch.multiple(hold_controller, log=log, _WORKERS=2, _URGENT_WORKERS=1),
        mock.patch.object(reflector, "log", log),
    ):
        yield log.crashes


def failure_of(seed):
    """Nothing, or what went wrong in this history and what led to it."""
    history = None

    async def play():
        nonlocal history
        history = History(seed)
        return await history.play()

    with quiet_controller() as crashes:
        faults = [*clock.run(play()), *crashes]
    return "\n  ".join([f"seed {seed}: {faults[0]}", *history.transcript]) if faults else ""


def main(first=0, count=10_000):
    with ProcessPoolExecutor() as pool:
        failures = [*filter(None, pool.map(failure_of, range(first, first + count), chunksize=50))]
    print(*failures[:10], f"{count} histories, {len(failures)} failed", sep="\n")
    return bool(failures)


if __name__ == "__main__":
    sys.exit(main(*map(int, sys.argv[1:])))
