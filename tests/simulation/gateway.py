"""One replica: the real cache and hold controller, with a fake network between them and kcp."""

import asyncio
import math
import time
from collections import deque
from contextlib import nullcontext
from datetime import UTC, datetime, timedelta

from proxy.api.tenancy import TenancyIdentity, parse_type
from proxy.cache.lookup import Lookup
from proxy.cache.shard import Shard
from proxy.cache.subscriptions import Subscriptions
from proxy.cache.tree import WorkspaceTree
from proxy.client.clock import ServerClock
from proxy.deletion.editor import RecordEditor
from proxy.deletion.environment import Environment
from proxy.deletion.history_writer import HistoryWriter
from proxy.deletion.hold_controller import HoldController
from proxy.deletion.policy.notices import Notice
from proxy.deletion.reconciler import Reconciler
from proxy.deletion.type_history import TypeHistory
from proxy.deletion.writer import Writer
from routing.apierrors import unavailable
from tests.simulation.fake_kcp import CLUSTERS, SHARDS, TYPES, WORKSPACES, decode, encode, merge, plain_404

LIFT_DELAY = timedelta(seconds=30)
HISTORY_TTL = timedelta(days=400)
IDENTITY = TenancyIdentity(":identity", b"key")
RECORD, SIGNATURE = "vwgate/record", "vwgate/record-signature"


class Network:
    """The faults that both replicas share."""

    def __init__(self, chance):
        self.chance = chance
        self.down = set()  # shards
        self.misdirected = set()  # shards whose URL leads to a plain-text 404, while their open watches go on
        self.crash_rate = 0.0  # at each write
        self.crash_at = None  # or at this many writes from now
        self.early_crashes = 0.0  # the share of them that come before the write reaches kcp
        self.writes_left = math.inf  # after which kcp refuses the gateways' writes, so a step stays half taken
        self.refused = ""  # a resource that kcp takes no writes of, as under a quota
        self.slow = ""  # a resource whose requests take up to four seconds
        self.stall_rate = 0.0  # at each event
        self.notices = []
        self.requests = []  # each with its time, shard, method and target
        self.intercept = None  # an async function that may delay or refuse a request
        self.signatures = {}  # of the records that were sent to a Workspace, by their text


class FakeBackend:
    def __init__(self, replica, shard):
        self.name, self._replica, self._shard = shard, replica, shard
        self.clock = ServerClock()

    async def call(self, method, target, document=None, **_):
        replica, network = self._replica, self._replica.network
        roll = network.chance.random()
        network.requests.append((time.monotonic(), self._shard, method, target))
        await asyncio.sleep(4 * roll**2 if network.slow and network.slow in target else roll * 0.02)
        if network.intercept:
            await network.intercept(method, target)
        if self._shard in network.down or not replica.running:
            raise unavailable(f"cannot reach {self._shard}")
        if self._shard in network.misdirected:
            raise plain_404()
        self.clock.observe(replica.kcp.now())
        crashes = False
        if method != "GET" and "dryRun" not in target:
            if network.writes_left <= 0 or (network.refused and network.refused in target):
                raise unavailable(f"{self._shard} takes no writes")
            network.writes_left -= 1
            network.crash_at = None if network.crash_at is None else network.crash_at - 1
            crashes = network.crash_at == 0 or network.chance.random() < network.crash_rate
        try:
            if crashes and roll < network.early_crashes:
                return b""
            with replica.kcp.acting(replica):
                document = replica.as_sent(decode(encode(document))) if WORKSPACES in target else document
                answer = encode(replica.kcp.serve(self._shard, method, target, document))
            return replica.as_heard(answer) if WORKSPACES in target else answer
        finally:
            if crashes:  # the replica never hears what became of the write
                network.crash_at = None
                replica.crash()
                raise unavailable("the replica has crashed")

    async def stream(self, *_):
        """The watch of the admission policies, which do not change during a history."""
        return nullcontext(self)

    async def read(self):
        await asyncio.sleep(60)


class Replica:
    """A crash ends it for good. `crashed` is called with it, so that its successor can be started.

    A `released` one stands for a release that signs only the copy. It is today's controller, on a network that drops
    the signatures which it writes to Workspaces, and that shows it each Workspace's record as signed.
    """

    def __init__(
        self, kcp, network, crashed=lambda replica: None, *, paused=False, released=False, skew=0.0, history=False
    ):
        self.paused, self.released, self.skew = paused, released, skew
        self._listed_at = {}  # by shard
        self.kcp, self.network, self.running, self._crashed = kcp, network, True, crashed
        self._loop = asyncio.get_running_loop()
        self._subscriptions, self._tree, self._shards = Subscriptions(), WorkspaceTree(), {}
        self.pool = {}
        self.lag = {}  # of every event, by resource
        self._events = {}  # by shard and resource; each stream keeps its order, and they overtake each other
        self.lookup = Lookup(self._add("root"), self._shards, self._tree)
        environment = Environment(self.lookup, TypeHistory(LIFT_DELAY.total_seconds()), paused, self._local_time)
        writer, ready = Writer(self.lookup, IDENTITY.signing_key), asyncio.Event()
        self.history = (
            HistoryWriter(environment, IDENTITY.signing_key, HISTORY_TTL.total_seconds()) if history else None
        )
        self.editor = RecordEditor(environment, writer, self.history)
        self.controller = HoldController(Reconciler(environment, writer, self, self.history), ready)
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

    def _local_time(self):
        return datetime.fromtimestamp(time.time() + self.skew, UTC)

    def hear_the_date(self):
        for shard in self._shards.values():
            shard.backend.clock.observe(self.kcp.now())

    def has_watched_for(self, shards):
        """Seconds for which it has had all of these without a break."""
        return time.monotonic() - max(self._listed_at.get(name, time.monotonic()) for name in shards)

    def as_sent(self, document):
        annotations = (document or {}).get("metadata", {}).get("annotations", {})
        if SIGNATURE in annotations:
            self.network.signatures[annotations.get(RECORD)] = annotations[SIGNATURE]
            if self.released:
                del annotations[SIGNATURE]
        return document

    def as_heard(self, raw):
        if not self.released:
            return raw
        found = decode(raw)
        if "items" in found:
            return encode(found | {"items": [decode(self.as_heard(encode(item))) for item in found["items"]]})
        signature = self.network.signatures.get(found["metadata"].get("annotations", {}).get(RECORD))
        return encode(merge(found, {"metadata": {"annotations": {SIGNATURE: signature}}}))

    def report(self, objects, notice):
        subject = objects.workspace or objects.record
        cluster = objects.cluster.name if objects.cluster else subject.cluster if subject else ""
        self.network.notices.append((cluster, notice))

    def report_type(self, known, problem):
        self.network.notices.append((known.entry, Notice("", problem)))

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
        self._shards[name] = shard = Shard(
            name, FakeBackend(self, name), IDENTITY, self._subscriptions, self.pool, self._tree
        )
        return shard

    def _disconnect(self, name):
        for resource in (CLUSTERS, WORKSPACES, TYPES):
            self._events.pop((name, resource), None)

    def _list(self, shard):
        listed = {r: [*map(encode, self.kcp.on_shard(shard.name, r))] for r in (CLUSTERS, WORKSPACES, TYPES)}
        self._events |= {(shard.name, resource): deque() for resource in listed}
        self._listed_at[shard.name] = shard.cluster_reflector.fresh_since = time.monotonic()
        shard.backend.clock.observe(self.kcp.now())
        listed[WORKSPACES] = map(self.as_heard, listed[WORKSPACES])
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
                delay = max(delay, self.lag.get(resource, 0))
                self._loop.call_later(delay, self._deliver, shard, resource, events)

    def _deliver(self, name, resource, events):
        if not self.running or self._events.get((name, resource)) is not events:
            return
        shard, (raw, version, gone) = self._shards[name], events.popleft()
        if resource == CLUSTERS:
            shard.index.apply(shard.cluster_reflector._parse(raw), version, deleted=gone)
        elif resource == WORKSPACES:
            shard.workspaces.apply(shard.workspace_reflector._parse(self.as_heard(raw)), str(version), deleted=gone)
        else:
            shard.types.apply(parse_type(raw), deleted=gone)
        if events:
            self._loop.call_later(self.network.chance.random() * 0.01, self._deliver, name, resource, events)
