"""Decides which workspaces to look at, and in what order: protection first, expiries last, tenants in turn."""

import asyncio
from collections.abc import Collection
from datetime import datetime

import structlog

from proxy.api import kcp
from proxy.api.decoding import decode
from proxy.api.durations import now
from proxy.api.logicalcluster import Cluster
from proxy.api.records import DELETION_FINALIZER, POLICY_BINDING, POLICY_LABEL, Record, State
from proxy.api.sharing import shared
from proxy.api.tenancy import WorkspaceInfo, WorkspaceType
from proxy.cache.slices import slices
from proxy.client.backoff import Backoff, retry_after
from proxy.client.reflector import Collection as WatchedCollection
from proxy.client.reflector import Reflector
from proxy.client.store import KeyedStore
from proxy.client.workqueue import WorkQueue
from proxy.deletion.evidence import cached_objects
from proxy.deletion.expectations import EXPECTATION_SECONDS
from proxy.deletion.reconciler import Reconciler
from routing.apierrors import StatusError
from routing.lifecycle import TERMINATING, Audience

_URGENT, _NORMAL, _EXPIRED = 1, 0, -1
_WORKERS = 16
_URGENT_WORKERS = 4  # besides those, so that protection never waits for a worker
_WORKERS_PER_TENANT = 8
# Thousands of retentions can end in one second, and each takes about ten requests. They have workers of their own.
_EXPIRIES_PER_SECOND = 20
_EXPIRY_WORKERS = 12
_BACKOFF = Backoff(0.05, 15.0)
_FAILING_AFTER = 5

log = structlog.get_logger()


class HoldController:
    """It is an EventHandler of the cache. A key is a cluster's name, or WorkspaceInfo.key."""

    def __init__(self, reconciler: Reconciler, ready: asyncio.Event) -> None:
        self.failing: dict[str, int] = {}  # the code of the error that was last logged for each key
        self._reconciler = reconciler
        self._environment = reconciler.environment
        self._lookup = lookup = reconciler.environment.lookup
        self._ready = ready
        self._started = False  # until then events are ignored, since it starts with a look at everything
        self._type_changes = 0
        self._changed_types: WorkQueue[str] = WorkQueue(_BACKOFF)
        self._queue: WorkQueue[str] = WorkQueue(_BACKOFF, self._tenant_of, _WORKERS_PER_TENANT)
        self._urgent: set[str] = set()
        self._throttled: set[str] = set()  # kcp has asked these to wait, so no event may bring them forward
        self._types_of: dict[str, tuple[str, ...]] = {}
        self._users_of: dict[str, dict[str, None]] = {}  # by type; ordered sets
        self._bindings: KeyedStore[str] = KeyedStore(str, lambda *_: self._switched.set())
        self._switched = asyncio.Event()  # something has changed that bears on every workspace
        bindings = WatchedCollection(kcp.POLICY_BINDINGS, POLICY_LABEL, metadata_only=True, watch_seconds=60)
        self._policies = Reflector(lookup.root.backend, bindings, _name_of, self._bindings)

    async def run(self) -> None:
        async with asyncio.TaskGroup() as tasks:
            tasks.create_task(self._policies.run())
            tasks.create_task(self._reconciler.reporter.run())
            await self._ready.wait()
            self._started = True
            for number in range(_WORKERS + _URGENT_WORKERS):
                tasks.create_task(self._work(_URGENT if number < _URGENT_WORKERS else _NORMAL))
            tasks.create_task(self._work_on_expiries(tasks))
            tasks.create_task(self._enqueue_users_of_changed_types())
            tasks.create_task(self._switch_once_synced())
            while True:
                self._switched.clear()
                known = self._policies.synced.is_set()
                policies = POLICY_BINDING in self._bindings.items if known else None
                self._environment.protect_all = True if self._reconciler.history else policies
                await self._enqueue_workspaces()
                await self._enqueue_clusters_without_workspace()
                await self._switched.wait()

    async def _switch_once_synced(self) -> None:
        if not self._policies.synced.is_set():
            await self._policies.synced.wait()
            self._switched.set()

    async def _enqueue_workspaces(self) -> None:
        for shard in [*self._lookup.shards.values()]:
            async for keys in slices(shard.workspaces.by_key):
                for key in keys:
                    self._enqueue(key)

    async def _enqueue_clusters_without_workspace(self) -> None:
        for shard in [*self._lookup.shards.values()]:
            async for clusters in slices(shard.index.clusters.values()):
                for cluster in clusters:
                    if not self._lookup.workspaces.get(cluster.name) and (
                        cluster.record or self._has_deadline(cluster)
                    ):
                        self._enqueue(cluster.name)

    async def _enqueue_users_of_changed_types(self) -> None:
        while True:
            entry = await self._changed_types.get()
            users, known = [*self._users_of.get(entry, ())], self._lookup.known_type(entry)
            for shard in self._lookup.shards.values() if known and known.deadline is not None else ():
                users += shard.index.visible.get(Audience(TERMINATING, entry), ())
            async for keys in slices(users):
                for key in keys:
                    self._enqueue(key)
            self._changed_types.done(entry)

    def cluster_changed(self, old: Cluster | None, new: Cluster | None) -> None:
        cluster = new or old
        assert cluster is not None
        if new and new.unreadable and not (old and old.unreadable):
            log.error("a LogicalCluster cannot be read in full", cluster=new.name, error=new.unreadable)
        if not self._started:
            return
        if bool(old and old.pause) != bool(new and new.pause):
            self._switched.set()
        workspace, record = self._lookup.workspaces.get(cluster.name), cluster.record
        for claimant in self._lookup.workspaces.claimants(cluster.name):
            self._enqueue(claimant.key)
        if workspace or record or cluster.name in self._types_of or self._has_deadline(cluster):
            self._enqueue(cluster.name)
        if workspace is None:
            self._record_changed(cluster.name, old.record if old else None, new.record if new else None)
        if (workspace is None or workspace.deleted) and (subject := workspace or record):
            self._enqueue_parent(subject.parent)

    def workspace_changed(self, old: WorkspaceInfo | None, new: WorkspaceInfo | None) -> None:
        if new and new.unreadable and not (old and old.unreadable):
            log.error("a Workspace keeps its hold until its record is mended", path=new.path, error=new.unreadable)
        if not self._started:
            return
        for workspace in filter(None, (old, new)):
            self._enqueue(workspace.key)
        self._enqueue_parent(workspace.parent)
        self._record_changed(workspace.key, old.record if old else None, new.record if new else None)
        if new and new.cluster and not (old and old.cluster):  # only now do those below have it as an ancestor
            for descendant in self._lookup.descendants(new.cluster):
                self._enqueue(descendant)

    def type_changed(self, old: WorkspaceType | None, new: WorkspaceType | None) -> None:
        known = new or old
        assert known is not None
        self._environment.type_history.record(known.entry, old)
        for problem in sorted(set(new.problems() if new else ()) - set(old.problems() if old else ())):
            self._reconciler.reporter.report_type(known, problem)
        if new and new.retain_children_annotation is not None and not self._environment.children_are_retained:
            self._environment.children_are_retained = True
            self._switched.set()
        if self._started and (old is None or new is None or old.policy != new.policy):
            self._type_changes += 1
            self._changed_types.add(known.entry)

    def _has_deadline(self, cluster: Cluster) -> bool:
        """That is all there is to watch on a cluster that has no Workspace."""
        types = map(self._lookup.known_type, cluster.terminators if cluster.deleted else ())
        return any(known and known.deadline is not None for known in types)

    def _record_changed(self, key: str, old: Record | None, new: Record | None) -> None:
        """These fields bear on all workspaces below, and legal holds also on all above."""
        before, after = (
            (r.state, r.legal_holds, r.inherited_by_children) if r else (State.LIVING, (), ()) for r in (old, new)
        )
        if before != after:
            for descendant in self._lookup.descendants(key):
                self._enqueue(descendant)
        if before[1] != after[1]:
            for ancestor in self._lookup.ancestors(key):
                self._enqueue(ancestor)

    def _tenant_of(self, key: str) -> str:
        """The workspace directly under root. A tenant cannot get more turns by making more workspaces."""
        return [key, *(name for name in self._lookup.ancestors(key) if name != kcp.ROOT)][-1]

    def _enqueue_parent(self, parent: str) -> None:
        """A look at a parent costs time for each child, so one with many children is looked at less often."""
        if parent and parent != kcp.ROOT:
            delay = len(self._lookup.workspaces.children(parent)) / 1000
            if delay < 0.05 or _is_exposed(self._lookup.workspaces.get(parent)):
                self._enqueue(parent)
            elif parent not in self._throttled:
                self._queue.add_after(parent, delay)

    def _enqueue(self, key: str) -> None:
        if key not in self._throttled:
            self._queue.add(key, self._priority(key))

    def _priority(self, key: str) -> int:
        workspace = self._lookup.workspaces.get(key)
        if not _is_exposed(workspace):
            return _EXPIRED if workspace and workspace.deleted and _has_expired(workspace.record, now()) else _NORMAL
        self._urgent.add(key)
        return _URGENT

    async def _work(self, min_priority: int) -> None:
        while True:
            await self._handle(await self._queue.get(min_priority))
            await asyncio.sleep(0)  # most keys need no I/O, and requests must not wait for a long queue

    async def _work_on_expiries(self, tasks: asyncio.TaskGroup) -> None:
        workers = asyncio.Semaphore(_EXPIRY_WORKERS)
        while True:
            await workers.acquire()
            key = await self._queue.get(max_priority=_EXPIRED)
            tasks.create_task(self._handle(key)).add_done_callback(lambda _: workers.release())
            await asyncio.sleep(1 / _EXPIRIES_PER_SECOND)

    async def _handle(self, key: str) -> None:
        try:
            await self._process(key)
        except Exception as error:  # one workspace's trouble must never end the controller
            if not isinstance(error, StatusError):
                log.exception("a hold step failed unexpectedly", cluster=key)
            self._retry(key, error)
        finally:
            self._queue.done(key)

    async def _process(self, key: str) -> None:
        urgent = key in self._urgent
        self._urgent.discard(key)
        if key in self._throttled and self._queue.is_delayed(key):
            return
        self._throttled.discard(key)
        objects = cached_objects(self._lookup, key)
        if not self._environment.expectations.satisfied(key, objects):
            self._queue.add_after(key, EXPECTATION_SECONDS)
            return
        type_changes = self._type_changes
        outcome = await self._reconciler.reconcile(objects, protect_only=urgent)
        if self._depend(key, outcome.types) and self._type_changes != type_changes:
            self._enqueue(key)  # one of its types may have changed before it was known to be one
        if outcome.unfinished:
            self._queue.add(key, _NORMAL)
        else:
            if self._queue.failures(key):  # otherwise this would only drop a delayed add that may still be needed
                self._queue.forget(key)
            self.failing.pop(key, None)
            if outcome.look_again:
                priority = _EXPIRED if _has_expired(outcome.objects.record, outcome.look_again) else _NORMAL
                delay = self._environment.seconds_until(outcome.look_again, outcome.objects.home(self._lookup))
                self._queue.add_after(key, delay + 0.01, priority)
        if outcome.used_kcp:
            # The cache led to a step, so it is looked at again even if kcp's own answer showed that none was needed.
            self._environment.expectations.expect(key, outcome.objects)
            self._queue.add_after(key, _BACKOFF.longest)

    def _retry(self, key: str, error: Exception) -> None:
        self._queue.add_rate_limited(key, error, self._priority(key))
        if retry_after(error):
            self._throttled.add(key)
        code = error.code if isinstance(error, StatusError) else 0
        patience = 2 * _FAILING_AFTER if code == 409 else _FAILING_AFTER  # kcp writes a new Workspace often
        if self._queue.failures(key) >= patience and self.failing.get(key) != code:
            self.failing[key] = code
            log.warning("a hold step keeps failing; the workspace stays as it is", cluster=key, error=str(error)[:1000])

    def _depend(self, key: str, types: Collection[str]) -> bool:
        """Returns whether they differ from those of the last look."""
        entries = shared(tuple(types))
        if entries == self._types_of.get(key, ()):
            return False
        for entry in self._types_of.pop(key, ()):
            del self._users_of[entry][key]
            if not self._users_of[entry]:
                del self._users_of[entry]
        if entries:
            self._types_of[key] = entries
            for entry in entries:
                self._users_of.setdefault(entry, {})[key] = None
        return True


def _is_exposed(workspace: WorkspaceInfo | None) -> bool:
    """Whether a deletion at this moment would be swept at once."""
    if workspace is None or workspace.deleted:
        return False
    return not (DELETION_FINALIZER in workspace.finalizers and workspace.kcp_waits)


def _has_expired(record: Record | None, moment: datetime) -> bool:
    """Whether it is still retained, and only the passing of time has ended that."""
    if record is None or record.state is not State.RETAINED or record.purged or record.under_legal_hold:
        return False
    return record.retained_until is not None and record.retained_until <= moment


def _name_of(raw: bytes) -> str:
    return decode(raw, kcp.Object).metadata.name
