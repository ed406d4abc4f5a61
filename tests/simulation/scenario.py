"""A kcp with two replicas, the things that people do to it, and the faults that befall it."""

import asyncio
import itertools
import random
import time
from contextlib import suppress
from dataclasses import replace
from functools import partial

from proxy.api.durations import now
from proxy.api.kcp import cluster_path
from proxy.api.logicalcluster import parse_cluster
from proxy.api.records import LegalHold
from proxy.cache.lookup import visible_cluster
from proxy.client.backend import BackendError
from proxy.deletion import requests
from proxy.deletion.evidence import cached_objects
from proxy.deletion.facts import Evidence
from routing.apierrors import StatusError
from tests.simulation.fake_kcp import CLUSTERS, KCP_FINALIZER, OWN, TYPES, WORKSPACES, FakeKcp, decode, encode
from tests.simulation.gateway import IDENTITY, Network, Replica
from tests.simulation.promises import WorkspacePromise

RELATIVES = Evidence.ANCESTORS | Evidence.DESCENDANTS


class Scenario:
    def __init__(self, seed, *, policies=False):
        random.seed(seed)  # for the jitter of the product's backoff
        self.chance = random.Random(seed)
        self.kcp, self.network = FakeKcp(self.chance, policies=policies), Network(self.chance)
        self.types, self.workspaces, self.faults = [], {}, []
        self.replicas, self.restarts = [], True
        self._names = itertools.count()
        self._stored_types = {}
        self.kcp.on_sweep = self._check_sweep
        self.kcp.streams.append(self._check_visibility)

    def start(self, count=2):
        while len(self.replicas) < count:
            self.replicas.append(Replica(self.kcp, self.network, self._crashed))

    def _crashed(self, replica):
        self.replicas.remove(replica)
        if self.restarts:
            asyncio.get_running_loop().call_later(self.chance.uniform(0, 5), self._restart)

    def _restart(self):
        if self.restarts and "root" not in self.network.down:
            self.start(min(len(self.replicas) + 1, 2))

    def _check_sweep(self, cluster):
        workspace = self.workspaces[cluster]
        if why := workspace.wrong_to_sweep():
            self.faults.append(f"{cluster} was swept, but {why}")
        workspace.swept = True

    def _check_visibility(self, _shard, resource, raw, _version, _gone):
        if resource == CLUSTERS and b"turns" in raw:
            cluster = parse_cluster(raw, IDENTITY.signing_key)
            for audience in () if cluster.deleted else cluster.audiences:
                if why := self.workspaces[cluster.name].wrong_to_show(audience.name):
                    self.faults.append(f"{cluster.name} was shown to {audience.name}, but {why}")

    # What operators and tenants do.

    def add_type(self, promise):
        annotations = {"vwgate/stage": str(promise.stage)}
        annotations |= {"vwgate/hold-content": "true"} if promise.holds else {}
        annotations |= {"vwgate/retain-for": f"{promise.retains}s"} if promise.retains else {}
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
        self.kcp.add_cluster(cluster, shard, terminators)
        reference = {"path": type_.home, "name": type_.name} if type_ else {"path": "root", "name": "universal"}
        document = {
            "metadata": {"finalizers": [KCP_FINALIZER], "annotations": {"core.kcp.io/shard": shard}},
            "spec": {"cluster": cluster, "type": reference},
            "status": {"phase": "Ready", "terminators": terminators},
        }
        self.workspaces[cluster] = promise = WorkspacePromise(cluster, parent, types)
        if parent:
            parent.children.append(promise)
        self.kcp.create((WORKSPACES, parent.cluster if parent else "root", name or cluster), document)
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
                workspace.deleted_at, workspace.purged = time.time(), False
                known = [one for one in workspace.going_with_it() if one.known_to_gateway]
                # One that goes with an ancestor has been retained with that.
                cascading = workspace.parent and workspace.parent.deletion()
                workspace.retained = [] if cascading else [t for one in known for t in one.types]
                for above in workspace.ancestors():  # within one second, kcp's timestamps do not say which came first
                    if above.deleted_at and time.time() - above.deleted_at < 1:
                        remaining = [t for one in above.going_with_it() for t in one.types]
                        above.retained = [t for t in above.retained if t in remaining]

    def patch_workspace(self, workspace, metadata):
        key, _ = self.stored(workspace)
        if key:
            self.kcp.patch(key, {"metadata": metadata})

    def patch_cluster(self, workspace, patch):
        """As its own admin, whom kcp refuses while it is frozen."""
        found = self.kcp.cluster(workspace.cluster)
        if found and found["status"]["phase"] != "Unavailable" and not workspace.swept:
            self.kcp.patch((CLUSTERS, workspace.cluster, "cluster"), patch)

    def forge_record(self, workspace):
        found = self.kcp.cluster(workspace.cluster)
        if found and (text := found["metadata"]["annotations"].get("vwgate/record")):
            forged = decode(text) | {"state": "Released", "holders": [], "changedAt": "2100-01-01T00:00:00Z"}
            self.patch_cluster(workspace, {"metadata": {"annotations": {"vwgate/record": encode(forged).decode()}}})

    def version_1_step(self):
        """What a replica of the earlier release does to the finalizer that it knows."""
        for key, found in [*self.kcp.objects.items()]:
            if key[0] == WORKSPACES and (cluster := self.kcp.cluster(found["spec"]["cluster"])):
                types = (
                    self.kcp.objects.get((TYPES, *t.split(":")), {}) for t in cluster["status"].get("terminators", ())
                )
                holds = any(
                    t.get("metadata", {}).get("annotations", {}).get("vwgate/hold-content") == "true" for t in types
                )
                rest = [name for name in found["metadata"].get("finalizers", ()) if name != OWN[0]]
                if not holds and OWN[0] in found["metadata"].get("finalizers", ()):
                    self.kcp.patch(key, {"metadata": {"finalizers": rest}})

    # What is asked of a gateway. A request that fails may have been stored all the same, so each looks afterwards.

    async def ask(self, workspace, change, evidence=RELATIVES):
        if self.replicas:
            replica = self.chance.choice(self.replicas)
            with suppress(StatusError):
                await replica.editor.edit(cached_objects(replica.lookup, workspace.cluster), change, evidence)

    def record(self, workspace):
        found = self.stored(workspace)[1] or self.kcp.cluster(workspace.cluster) or {"metadata": {"annotations": {}}}
        return decode(found["metadata"]["annotations"].get("vwgate/record", "{}"))

    async def release_what_is_seen(self, rate=1.0):
        """Terminators go by a replica's cache, however stale that is."""
        for workspace in [*self.workspaces.values()]:
            cluster = self.chance.choice(self.replicas).lookup.cluster(workspace.cluster) if self.replicas else None
            for audience in cluster.audiences if cluster else ():
                if self.chance.random() >= rate:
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
            replica = self.chance.choice(self.replicas)
            with suppress(StatusError):
                found = await visible_cluster(replica.lookup.shards, workspace.cluster, audience, cached=False)
                if found and not found.cluster.deleted:
                    known = replace(cached_objects(replica.lookup, workspace.cluster), **found._asdict())
                    await replica.editor.release(known, audience.name)
                    rest = [other for other in found.cluster.terminators if other != audience.name]
                    patch = {
                        "metadata": {"resourceVersion": str(found.cluster.version)},
                        "status": {"terminators": rest},
                    }
                    await found.shard.backend.call("PATCH", cluster_path(workspace.cluster, "status"), patch)

    async def undelete(self, workspace):
        await self.ask(workspace, partial(requests.undelete, url="https://kcp"))
        if self.record(workspace).get("state") == "Undeleting":
            workspace.deleted_at = None
            return True
        return False

    async def purge(self, workspace):
        workspace.purged = True
        await self.ask(workspace, requests.purge)
        workspace.purged = self.record(workspace).get("purged", False)

    async def set_legal_hold(self, workspace):
        hold = LegalHold("case", "counsel", now(), freeze=self.chance.random() < 0.3)
        await self.ask(workspace, partial(requests.set_legal_hold, hold=hold), Evidence.NONE)
        if self.record(workspace).get("legalHolds") and not workspace.swept:
            workspace.legal_hold_since = workspace.legal_hold_since or time.time()

    async def clear_legal_hold(self, workspace):
        since, workspace.legal_hold_since = workspace.legal_hold_since, None
        await self.ask(workspace, partial(requests.clear_legal_holds, reason=""), Evidence.NONE)
        workspace.legal_hold_since = since if self.record(workspace).get("legalHolds") else None

    # Faults.

    def reconnect(self):
        for replica in self.replicas:
            replica.reconnect()

    def heal(self):
        self.network.down.clear()
        self.network.misdirected.clear()
        self.kcp.registered |= {"beta"}
        self.restarts = True
        self.reconnect()
        self.start()

    async def calm(self):
        """Long enough, without faults, for every stalled watch and every backoff to end."""
        network = self.network
        rates, network.crash_rate, network.stall_rate = (network.crash_rate, network.stall_rate), 0, 0
        self.heal()
        await asyncio.sleep(65)
        network.crash_rate, network.stall_rate = rates
        for workspace in self.workspaces.values():
            workspace.known_to_gateway |= workspace.deletion() is None

    def stop(self):
        self.restarts = False
        for replica in [*self.replicas]:
            replica.crash()
