"""One replica: the real cache and hold controller, with a fake network between them and kcp."""

import asyncio
import math
import time
from collections import deque
from contextlib import nullcontext
from datetime import timedelta

from proxy.api.tenancy import TenancyIdentity, parse_type
from proxy.cache.lookup import Lookup
from proxy.cache.shard import Shard
from proxy.cache.subscriptions import Subscriptions
from proxy.cache.tree import WorkspaceTree
from proxy.deletion.editor import RecordEditor
from proxy.deletion.gatherer import Environment
from proxy.deletion.hold_controller import HoldController
from proxy.deletion.reconciler import Reconciler
from proxy.deletion.type_history import TypeHistory
from proxy.deletion.writer import Writer
from routing.apierrors import unavailable
from tests.simulation.fake_kcp import CLUSTERS, SHARDS, TYPES, WORKSPACES, encode, plain_404

LIFT_DELAY = timedelta(seconds=30)
IDENTITY = TenancyIdentity(":identity", b"key")


class Network:
    """The faults that both replicas share."""

    def __init__(self, chance):
        self.chance = chance
        self.down = set()  # shards
        self.misdirected = set()  # shards whose URL leads to a plain-text 404, while their open watches go on
        self.crash_rate = 0.0  # at each write
        self.crash_at = None  # or at this many writes from now
        self.stall_rate = 0.0  # at each event
        self.notices = []
        self.requests = []  # each with its time, shard, method and target
        self.intercept = None  # an async function that may delay or refuse a request


class FakeBackend:
    def __init__(self, replica, shard):
        self.name, self._replica, self._shard = shard, replica, shard

    async def call(self, method, target, document=None, **_):
        replica, network = self._replica, self._replica.network
        roll = network.chance.random()
        network.requests.append((time.monotonic(), self._shard, method, target))
        await asyncio.sleep(roll * 0.02)
        if network.intercept:
            await network.intercept(method, target)
        if self._shard in network.down or not replica.running:
            raise unavailable(f"cannot reach {self._shard}")
        if self._shard in network.misdirected:
            raise plain_404()
        crashes = False
        if method != "GET" and "dryRun" not in target:
            network.crash_at = None if network.crash_at is None else network.crash_at - 1
            crashes = network.crash_at == 0 or network.chance.random() < network.crash_rate
        try:
            return encode(replica.kcp.serve(self._shard, method, target, document))
        finally:
            if crashes:  # the write has been applied, and the replica never hears of it
                network.crash_at = None
                replica.crash()
                raise unavailable("the replica has crashed")

    async def stream(self, *_):
        """The watch of the admission policies, which do not change during a history."""
        return nullcontext(self)

    async def read(self):
        await asyncio.sleep(60)


class Replica:
    """A crash ends it for good. `crashed` is called with it, so that its successor can be started."""

    def __init__(self, kcp, network, crashed=lambda replica: None):
        self.kcp, self.network, self.running, self._crashed = kcp, network, True, crashed
        self._loop = asyncio.get_running_loop()
        self._subscriptions, self._tree, self._shards = Subscriptions(), WorkspaceTree(), {}
        self.pool = {}
        self.lag = {}  # of every event, by resource
        self._events = {}  # by shard and resource; each stream keeps its order, and they overtake each other
        self.lookup = Lookup(self._add("root"), self._shards, self._tree)
        environment = Environment(self.lookup, TypeHistory(LIFT_DELAY.total_seconds()))
        writer, ready = Writer(self.lookup, IDENTITY.signing_key), asyncio.Event()
        self.editor = RecordEditor(environment, writer)
        self.controller = HoldController(Reconciler(environment, writer, self), ready)
        self._subscriptions.handlers.append(self.controller)
        kcp.streams.append(self._send)
        self.reconnect()
        ready.set()
        self.task = self._loop.create_task(self.controller.run())

    def crash(self):
        if self.running:
            self.running = False
            self.kcp.streams.remove(self._send)
            self.task.cancel()
            self._crashed(self)

    def report(self, objects, notice):
        self.network.notices.append((objects.cluster.name if objects.cluster else "", notice))

    async def run(self):
        """The reporter's loop. This one sends no Events."""

    def reconnect(self):
        """Follows the Shard objects, and lists each shard that has come back."""
        for name in SHARDS:
            if name not in self.kcp.registered:
                self._disconnect(name)
                self._shards.pop(name, None), self._tree.shards.pop(name, None)
                continue
            shard = self._shards.get(name) or self._add(name)
            if name in self.network.down:
                self._disconnect(name)
                shard.cluster_reflector.heard = -math.inf
            elif (name, CLUSTERS) not in self._events:
                self._list(shard)

    def _add(self, name):
        self._shards[name] = shard = Shard(name, FakeBackend(self, name), IDENTITY, self._subscriptions, self.pool)
        self._tree.shards[name] = shard.workspaces
        return shard

    def _disconnect(self, name):
        for resource in (CLUSTERS, WORKSPACES, TYPES):
            self._events.pop((name, resource), None)

    def _list(self, shard):
        listed = {r: [*map(encode, self.kcp.on_shard(shard.name, r))] for r in (CLUSTERS, WORKSPACES, TYPES)}
        self._events |= {(shard.name, resource): deque() for resource in listed}
        shard.cluster_reflector.heard = math.inf
        shard.cluster_reflector.synced.set()
        shard.index.replace([*map(shard.cluster_reflector._parse, listed[CLUSTERS])], self.kcp.revision[shard.name])
        shard.workspaces.replace([*map(shard.workspace_reflector._parse, listed[WORKSPACES])])
        shard.types.replace([*map(parse_type, listed[TYPES])])
        shard.mark_tenancy_known()

    def _send(self, shard, resource, *event):
        if (events := self._events.get((shard, resource))) is not None:
            events.append(event)
            if len(events) == 1:
                roll = self.network.chance.random()
                delay = self.network.chance.uniform(1, 45) if roll < self.network.stall_rate else roll * 0.05
                delay += self.lag.get(resource, 0)
                self._loop.call_later(delay, self._deliver, shard, resource, events)

    def _deliver(self, name, resource, events):
        if not self.running or self._events.get((name, resource)) is not events:
            return
        shard, (raw, version, gone) = self._shards[name], events.popleft()
        if resource == CLUSTERS:
            shard.index.apply(shard.cluster_reflector._parse(raw), version, deleted=gone)
        elif resource == WORKSPACES:
            shard.workspaces.apply(shard.workspace_reflector._parse(raw), deleted=gone)
        else:
            shard.types.apply(parse_type(raw), deleted=gone)
        if events:
            self._loop.call_later(self.network.chance.random() * 0.01, self._deliver, name, resource, events)
