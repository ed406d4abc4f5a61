"""Random histories. `python -m tests.simulation.histories [FIRST] [COUNT]` runs them on every core."""

import asyncio
import math
import sys
from concurrent.futures import ProcessPoolExecutor
from contextlib import contextmanager
from unittest import mock

from proxy.client import reflector
from proxy.deletion import hold_controller
from tests.simulation.acts import REFUSED_BY_POLICIES, WEIGHTS, WITH_HISTORY, Acts
from tests.simulation.promises import DAY, TypePromise
from tests.support import clock


class History(Acts):
    """It draws from the common acts and from those of one or two themes, so that rare acts meet each other."""

    async def play(self):
        chance = self.chance
        self._plant()
        self.start(released="upgrade" in self.themes)
        await self.calm()
        self._snapshot = self.snapshot()
        if chance.random() < 0.5:  # most acts are about a deleted workspace
            self.transcript.append(f"user_deletes {(first := self._pick()).cluster}")
            self.delete(first)
            await asyncio.sleep(1)
            self._snapshot = chance.choice((self._snapshot, self.snapshot()))
        self.network.crash_rate, self.network.stall_rate = chance.choice((0, 0.05, 0.2)), chance.choice((0, 0.03, 0.1))
        weights = [pair for theme in ("common", *self.themes) for pair in WEIGHTS[theme].items()]
        weights += WITH_HISTORY.items() if self.history else ()
        acts = [act for act, weight in weights for _ in range(weight) if self._permits(act)]
        for _ in range(chance.randint(4, 12)):
            act, workspace = chance.choice(acts), self._pick()
            self.transcript.append(f"{clock.elapsed():.2f} {act.__name__} {workspace.cluster}")
            await act(self, workspace)
            await asyncio.sleep(chance.choice((0, 0.01, 0.05, 0.3, 2, 20, 50)))
        await self._finish()
        self.stop()
        return self.faults

    def _permits(self, act):
        return not (self.kcp.policies and act in REFUSED_BY_POLICIES)

    def _plant(self):
        self._new_type("root")
        for _ in range(self.chance.randint(1, 4)):
            workspace = self._new_workspace(self.chance.choice([None, *self.workspaces.values()]))
            if self.chance.random() < 0.4:
                self._new_type(workspace.cluster)

    def _new_type(self, home):
        chance, holds = self.chance, self.chance.random() < 0.8
        promise = TypePromise(
            home, f"t{len(self.types)}", holds, chance.choice((0, 0, 40, 100, 300)), chance.choice((0, 5))
        )
        promise.skipped_after = chance.choice((math.inf, math.inf, math.inf, 60))
        promise.includes_children = holds and chance.random() < 0.15
        promise.retains_children = chance.choice((0, 0, 0, 0, 150))
        promise.bases = tuple(t for t in self.types[:1] if chance.random() < 0.4 and t.lifted_at == math.inf)
        self.add_type(promise)

    async def _finish(self):
        """Once every fault has ended and all have released, every deletion ends, and nothing else has changed."""
        self.network.crash_rate = self.network.stall_rate = 0
        await self.calm()
        await self._operator_cleans_up()
        doomed = [one for one in self.workspaces.values() if one.deletion()]
        for round_ in range(1, 200):
            for one in doomed if round_ % 20 == 0 else ():
                if not (one.swept or self.stored(one)[0]):  # it may be kept for a day
                    await self.purge(one)
            await self.release_what_is_seen()
            await asyncio.sleep(10)
            if not any(self.kcp.cluster(one.cluster) or self.stored(one)[0] for one in doomed):
                break
        for one in self.workspaces.values():
            cluster, keys = self.kcp.cluster(one.cluster), self.kcp.workspaces_of(one.cluster)
            if one in doomed and (cluster or keys) and not any(map(self._looks_undeleted, (one, one.deletion()))):
                self.faults.append(f"the deletion of {one.cluster} never ended: {self.record(one)}")
            elif one not in doomed and not (len(keys) == 1 and cluster and cluster["status"]["phase"] == "Ready"):
                self.faults.append(f"{one.cluster} should live, and has {keys} and {cluster}")
        await asyncio.sleep(100)
        writes = self.kcp.writes
        await asyncio.sleep(100)
        if self.kcp.writes != writes:
            self.faults.append("the replicas never stop writing")
        self.oracle.ledger.check_at_rest()

    def _looks_undeleted(self, one):
        """A restore has brought back a cluster with neither Workspace nor record, like one that never had them."""
        return self.kcp.cluster(one.cluster) and not (self.kcp.workspaces_of(one.cluster) or one.known_to_gateway)

    async def _operator_cleans_up(self):
        self.resume()
        self.tenants.clean_up()
        self.set_kcp_s_clock(0)
        if self._kcp_was_ahead or any(one.paused or one.released or one.skew for one in self.replicas):
            self.stop()
            await asyncio.sleep(41 * DAY if self._kcp_was_ahead else 0)  # its timestamps are still to come
        await self.calm()
        for workspace in self.workspaces.values():
            if workspace.lost:
                self.delete(workspace)
            if self.record(workspace).get("legalHolds"):
                await self.clear_legal_hold(workspace)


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
