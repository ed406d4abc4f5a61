"""A kcp with two replicas, the things that people do to it, and the faults that befall it."""

import asyncio
import itertools
import math
import random
import time
from contextlib import contextmanager, suppress
from dataclasses import replace
from functools import partial

from proxy.api.durations import now, timestamp
from proxy.api.kcp import cluster_path
from proxy.api.records import LegalHold
from proxy.cache.lookup import visible_cluster
from proxy.client.backend import BackendError
from proxy.deletion.evidence import cached_objects
from proxy.deletion.policy import requests
from proxy.deletion.policy.facts import Evidence
from proxy.deletion.policy.history_entries import Act
from routing.apierrors import StatusError
from tests.simulation.fake_kcp import CLUSTERS, OWN, SHARDS, TYPES, WORKSPACES, FakeKcp, decode, encode
from tests.simulation.gateway import Network, Replica
from tests.simulation.ledger import Request
from tests.simulation.oracle import Oracle
from tests.simulation.promises import WorkspacePromise
from tests.simulation.tenants import Tenants

RELATIVES = Evidence.ANCESTORS | Evidence.DESCENDANTS


class Scenario:
    def __init__(self, seed, *, policies=False, history=False):
        random.seed(seed)  # for the jitter of the product's backoff
        # Three sources of chance, so that one more request from the product does not change what the users do.
        self.chance, network, kcp = (random.Random(f"{name} {seed}") for name in ("users", "network", "kcp"))
        self.kcp, self.network = FakeKcp(kcp, policies=policies), Network(network)
        self.history, self.oracle = history, Oracle(self.kcp, history=history)
        self.tenants = Tenants(self.kcp, self.oracle)
        self.types, self.workspaces, self.faults = [], self.oracle.workspaces, self.oracle.faults
        self.replicas, self.restarts = [], True
        self._names, self._requests = itertools.count(), itertools.count()
        self._stored_types = {}

    def start(self, count=2, **settings):
        while len(self.replicas) < count:
            self.replicas.append(Replica(self.kcp, self.network, self._crashed, history=self.history, **settings))

    def _crashed(self, replica):
        self.replicas.remove(replica)
        if self.restarts:
            asyncio.get_running_loop().call_later(self.network.chance.uniform(0, 5), self._restart)

    def _restart(self):
        if self.restarts and "root" not in self.network.down:
            self.start(min(len(self.replicas) + 1, 2))

    # What operators and tenants do.

    def add_type(self, promise):
        annotations = {"vwgate/stage": str(promise.stage)}
        annotations |= {"vwgate/hold-content": "true"} if promise.holds else {}
        annotations |= {"vwgate/retain-for": f"{promise.retains}s"} if promise.retains else {}
        annotations |= (
            {"vwgate/retain-children-for": f"{promise.retains_children}s"} if promise.retains_children else {}
        )
        annotations |= {"vwgate/include-children": "true"} if promise.includes_children else {}
        if promise.skipped_after < float("inf"):
            annotations |= {"vwgate/deadline": f"{promise.skipped_after}s", "vwgate/on-deadline": "release"}
        bases = [{"path": base.home, "name": base.name} for base in promise.bases]
        self._stored_types[promise.entry] = {
            "metadata": {"annotations": annotations},
            "spec": {"extend": {"with": bases}},
        }
        self.types.append(promise)
        self.restore_type(promise)
        return promise

    def restore_type(self, promise):
        key, home = (TYPES, promise.home, promise.name), self.kcp.cluster(promise.home)
        if key in self.kcp.objects:
            self.kcp.patch(key, self._stored_types[promise.entry])
        elif home and "deletionTimestamp" not in home["metadata"]:
            self.kcp.create(key, self._stored_types[promise.entry])

    def annotate_type(self, promise, annotations):
        with suppress(BackendError):
            self.kcp.patch((TYPES, promise.home, promise.name), {"metadata": {"annotations": annotations}})

    def delete_type(self, promise):
        with suppress(BackendError):
            self.kcp.delete((TYPES, promise.home, promise.name))

    def add_workspace(self, parent, type_, shard, name=None):
        cluster, types = f"c{next(self._names)}", [*type_.bases, type_] if type_ else []
        terminators = [t.entry for t in types if t.holds or not t.retains]
        reference = {"path": type_.home, "name": type_.name} if type_ else {"path": "root", "name": "universal"}
        self.workspaces[cluster] = promise = WorkspacePromise(cluster, parent, types, self.oracle.now)
        if parent:
            parent.children += (promise,)
        key = (WORKSPACES, parent.cluster if parent else "root", name or cluster)
        self.kcp.create(key, {"spec": {"type": reference}, "status": {"phase": "Scheduling"}})
        self.kcp.schedule(key, cluster, shard, terminators)
        promise.known_to_gateway = self.kcp.policies
        return promise

    def stored(self, workspace):
        """The key and the object of its Workspace, if it has one."""
        return next(((key, self.kcp.objects[key]) for key in self.kcp.workspaces_of(workspace.cluster)), (None, None))

    def delete(self, workspace):
        key, found = self.stored(workspace)
        if found and "deletionTimestamp" not in found["metadata"]:
            with suppress(BackendError):
                self.kcp.delete(key)
                workspace.delete()

    def patch_workspace(self, workspace, metadata):
        key, _ = self.stored(workspace)
        if key:
            self.kcp.patch(key, {"metadata": metadata})

    def patch_cluster(self, workspace, patch):
        """As its own admin, whom kcp refuses while it is frozen."""
        self.tenants.patch_cluster(workspace, patch)

    def version_1_step(self):
        """What a replica of the earlier release does to the finalizer that it knows."""
        for key, found in [*self.kcp.objects.items()]:
            if key[0] == WORKSPACES and (cluster := self.kcp.cluster(found["spec"].get("cluster"))):
                types = (
                    self.kcp.objects.get((TYPES, *t.split(":")), {}) for t in cluster["status"].get("terminators", ())
                )
                holds = any(
                    t.get("metadata", {}).get("annotations", {}).get("vwgate/hold-content") == "true" for t in types
                )
                rest = [name for name in found["metadata"].get("finalizers", ()) if name != OWN[0]]
                if not holds and OWN[0] in found["metadata"].get("finalizers", ()):
                    self.kcp.patch(key, {"metadata": {"finalizers": rest}})

    def pause(self):
        pause = {"reason": "an incident", "by": "operator", "at": timestamp(now())}
        self._store_pause(encode(pause).decode())
        self.oracle.paused_since = min(self.oracle.paused_since, time.time())

    def resume(self):
        self._store_pause(None)
        self.oracle.paused_since = math.inf

    def _store_pause(self, text):
        self.kcp.patch((CLUSTERS, "system:shard", "cluster"), {"metadata": {"annotations": {"vwgate/pause": text}}})

    def set_kcp_s_clock(self, skew):
        for workspace in self.workspaces.values():
            workspace.forget_what_has_ended()
        self.kcp.skew = skew
        for replica in self.replicas:  # each watch is answered within five seconds
            asyncio.get_running_loop().call_later(self.network.chance.uniform(0, 5), replica.hear_the_date)

    def snapshot(self):
        return self.kcp.snapshot(), self.oracle.snapshot(), time.time()

    async def restore(self, snapshot, shards=SHARDS, *, bump_revision=False):
        """The shards stop, and come back with what they had then. The replicas go on running."""
        self.network.down.update(shards)
        self.reconnect()
        await asyncio.sleep(3)
        before = dict(self.kcp.objects)
        self.kcp.restore(snapshot[0], shards, bump_revision=bump_revision)
        self.oracle.ledger.restore(snapshot[2], before)
        self.oracle.restore(snapshot[1], shards)
        self.network.down.difference_update(shards)
        self.reconnect()

    # What is asked of a gateway. A request that fails may have been stored all the same, so each looks afterwards.

    def _request(self, step, terminator=""):
        """A user makes several in a row, so that two can be alike in all but their time."""
        return Request(step, f"user-{next(self._requests) // 4}", terminator)

    def _act(self, request):
        """A legal hold that is set has its user in the record."""
        return None if request.step == "legal-hold-set" else Act(request.step, request.by, "", request.terminator)

    async def ask(self, workspace, request, change, evidence=RELATIVES):
        """Returns the replica, if that has said yes."""
        if self.replicas:
            replica = self.network.chance.choice(self.replicas)
            known = cached_objects(replica.lookup, workspace.cluster)
            with suppress(StatusError), self.oracle.ledger.asking(request):
                await replica.editor.edit(known, change, evidence, act=self._act(request))
                return replica
        return None

    def record(self, workspace):
        found = self.stored(workspace)[1] or self.kcp.cluster(workspace.cluster) or {"metadata": {"annotations": {}}}
        return decode(found["metadata"]["annotations"].get("vwgate/record", "{}"))

    async def release_what_is_seen(self, rate=1.0):
        """Terminators go by a replica's cache, however stale that is."""
        for workspace in [*self.workspaces.values()]:
            cluster = (
                self.network.chance.choice(self.replicas).lookup.cluster(workspace.cluster) if self.replicas else None
            )
            for audience in cluster.audiences if cluster else ():
                if self.network.chance.random() >= rate:
                    continue
                if not cluster.deleted:
                    workspace.released.add(audience.name)
                    await self._release_hold(workspace, audience)
                elif found := self.kcp.cluster(workspace.cluster):
                    rest = [other for other in found["status"].get("terminators", ()) if other != audience.name]
                    self.kcp.patch((CLUSTERS, workspace.cluster, "cluster"), {"status": {"terminators": rest}})

    async def _release_hold(self, workspace, audience):
        """As the handler of status writes does: the cluster is read from kcp, and the Workspace is the cached one."""
        if self.replicas:
            replica = self.network.chance.choice(self.replicas)
            with suppress(StatusError):
                found = await visible_cluster(replica.lookup.shards, workspace.cluster, audience, cached=False)
                if found and not found.cluster.deleted:
                    known = replace(cached_objects(replica.lookup, workspace.cluster), **found._asdict())
                    with self.oracle.ledger.asking(request := self._request("release", audience.name)):
                        await replica.editor.release(known, audience.name, self._act(request))
                    rest = [other for other in found.cluster.terminators if other != audience.name]
                    patch = {
                        "metadata": {"resourceVersion": str(found.cluster.version)},
                        "status": {"terminators": rest},
                    }
                    await found.shard.backend.call("PATCH", cluster_path(workspace.cluster, "status"), patch)

    async def undelete(self, workspace):
        await self.ask(workspace, self._request("undelete"), partial(requests.undelete, url="https://kcp"))
        return workspace.record.get("state") == "Undeleting"

    async def purge(self, workspace):
        before, workspace.purged = workspace.purged, True
        replica = await self.ask(workspace, self._request("purge"), requests.purge)
        if replica and self.oracle.is_paused(replica):
            self.faults.append(f"{workspace.cluster} was purged during a pause")
        workspace.purged = before or workspace.record.get("purged", False)

    async def set_legal_hold(self, workspace, *, freeze=False):
        workspace.may_be_frozen |= freeze
        workspace.hold_freezes &= freeze
        request = self._request("legal-hold-set")
        hold = LegalHold("case", request.by, now(), freeze=freeze)
        await self.ask(workspace, request, partial(requests.set_legal_hold, hold=hold), Evidence.NONE)
        if (holds := workspace.record.get("legalHolds")) and not workspace.swept:
            workspace.legal_hold_since = workspace.legal_hold_since or time.time()
            workspace.hold_freezes = holds[0].get("freeze", False)

    async def clear_legal_hold(self, workspace):
        since, workspace.legal_hold_since = workspace.legal_hold_since, None
        change = partial(requests.clear_legal_holds, reason="")
        await self.ask(workspace, self._request("legal-hold-cleared"), change, Evidence.NONE)
        workspace.legal_hold_since = since if workspace.record.get("legalHolds") and not workspace.swept else None

    async def undelete_at_rest(self, workspace):
        """With no fault in the way, it must succeed for as long as the workspace is retained."""
        with self._no_faults():
            await self.calm()
            owed = self.oracle.can_be_undeleted(workspace)
            if not await self.undelete(workspace) and owed:
                self.faults.append(f"{workspace.cluster} is retained, and could not be undeleted")

    # Faults.

    def reconnect(self):
        for replica in self.replicas:
            replica.reconnect()

    def heal(self):
        self.network.writes_left = math.inf
        self.network.refused, self.network.slow = "", ""
        self.network.down.clear()
        self.network.misdirected.clear()
        self.kcp.registered |= {"beta"}
        self.restarts = True
        for replica in self.replicas:
            replica.lag.clear()
        self.reconnect()
        self.start()

    @contextmanager
    def _no_faults(self):
        network = self.network
        rates, network.crash_rate, network.stall_rate = (network.crash_rate, network.stall_rate), 0, 0
        yield
        network.crash_rate, network.stall_rate = rates

    async def calm(self):
        """Long enough, without faults, for every stalled watch and every backoff to end."""
        with self._no_faults():
            self.heal()
            await asyncio.sleep(65)
        self.oracle.check_at_rest()
        for workspace in self.workspaces.values():
            workspace.known_to_gateway |= workspace.deletion() is None and self.oracle.cluster_agrees(workspace)

    def stop(self):
        self.restarts = False
        for replica in [*self.replicas]:
            replica.crash()
