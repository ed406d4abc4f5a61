"""Decides which workspaces to look at, and in what order: protection first, and tenants in turn."""

import asyncio
import time
from collections import OrderedDict
from collections.abc import Collection

import structlog

from proxy.api import kcp
from proxy.api.decoding import decode
from proxy.api.durations import now
from proxy.api.logicalcluster import Cluster
from proxy.api.records import DELETION_FINALIZER, POLICY_BINDING, POLICY_LABEL, Record, State
from proxy.api.tenancy import WorkspaceInfo, WorkspaceType, shared
from proxy.client.backoff import Backoff, retry_after
from proxy.client.reflector import Collection as WatchedCollection
from proxy.client.reflector import Reflector
from proxy.client.store import KeyedStore
from proxy.client.workqueue import WorkQueue
from proxy.deletion.evidence import WorkspacePair, cached_objects
from proxy.deletion.reconciler import Reconciler
from routing.apierrors import StatusError
from routing.lifecycle import TERMINATING, Audience

_URGENT, _NORMAL = 1, 0
_WORKERS = 16
_URGENT_WORKERS = 4  # besides those, so that protection never waits for a worker
_WORKERS_PER_TENANT = 8
_BACKOFF = Backoff(0.05, 15.0)
_FAILING_AFTER = 5
_CACHE_LAG_SECONDS = 2.0

log = structlog.get_logger()


class HoldController:
    """It is an EventHandler of the cache. A key is a cluster's name, or WorkspaceInfo.key."""

    def __init__(self, reconciler: Reconciler, ready: asyncio.Event) -> None:
        self.failing: dict[str, int] = {}  # the code of the error that was last logged for each key
        self._reconciler = reconciler
        self._environment = reconciler.environment
        self._lookup = lookup = reconciler.environment.lookup
        self._ready = ready
        self._queue: WorkQueue[str] = WorkQueue(_BACKOFF, self._tenant_of, _WORKERS_PER_TENANT)
        self._urgent: set[str] = set()
        self._throttled: set[str] = set()  # kcp has asked these to wait, so no event may bring them forward
        self._types_of: dict[str, tuple[str, ...]] = {}
        self._users_of: dict[str, dict[str, None]] = {}  # by type; ordered sets
        self._seen: OrderedDict[str, tuple[tuple[int, int], float]] = OrderedDict()  # versions that the cache may lack
        self._bindings: KeyedStore[str] = KeyedStore(str, lambda *_: self._policies_changed.set())
        self._policies_changed = asyncio.Event()
        bindings = WatchedCollection(kcp.POLICY_BINDINGS, POLICY_LABEL, metadata_only=True, watch_seconds=60)
        self._policies = Reflector(lookup.root.backend, bindings, _name_of, self._bindings)

    async def run(self) -> None:
        async with asyncio.TaskGroup() as tasks:
            tasks.create_task(self._policies.run())
            tasks.create_task(self._reconciler.reporter.run())
            await self._ready.wait()
            for number in range(_WORKERS + _URGENT_WORKERS):
                tasks.create_task(self._work(_URGENT if number < _URGENT_WORKERS else _NORMAL))
            await self._policies.synced.wait()
            while True:
                self._policies_changed.clear()
                self._environment.protect_all = POLICY_BINDING in self._bindings.items
                for count, workspace in enumerate([*self._lookup.workspaces], 1):
                    self._enqueue(workspace.key)
                    if count % 500 == 0:
                        await asyncio.sleep(0)
                await self._policies_changed.wait()

    def cluster_changed(self, old: Cluster | None, new: Cluster | None) -> None:
        cluster = new or old
        assert cluster is not None
        if new and new.unreadable and not (old and old.unreadable):
            log.error("a LogicalCluster cannot be read in full", cluster=new.name, error=new.unreadable)
        workspace, record = self._lookup.workspaces.get(cluster.name), cluster.record
        if workspace or record or cluster.name in self._types_of or self._has_deadline(cluster):
            self._enqueue(cluster.name)
        if workspace is None:
            self._record_changed(cluster.name, old.record if old else None, new.record if new else None)
        if (workspace is None or workspace.deleted) and (subject := workspace or record):
            self._enqueue_parent(subject.parent)

    def workspace_changed(self, old: WorkspaceInfo | None, new: WorkspaceInfo | None) -> None:
        if new and new.unreadable and not (old and old.unreadable):
            log.error("a Workspace keeps its hold until its record is mended", path=new.path, error=new.unreadable)
        for workspace in filter(None, (old, new)):
            self._enqueue(workspace.key)
        self._enqueue_parent(workspace.parent)
        self._record_changed(workspace.key, old.record if old else None, new.record if new else None)

    def type_changed(self, old: WorkspaceType | None, new: WorkspaceType | None) -> None:
        known = new or old
        assert known is not None
        self._environment.history.record(known.entry, old)
        for problem in sorted(set(new.problems() if new else ()) - set(old.problems() if old else ())):
            log.warning(problem, type=known.entry)
        if old is None or new is None or old.policy != new.policy:
            keys = [*self._users_of.get(known.entry, ())]
            for shard in self._lookup.shards.values() if known.deadline is not None else ():
                keys += shard.index.visible.get(Audience(TERMINATING, known.entry), ())
            for key in keys:
                self._enqueue(key)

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
        if not _is_exposed(self._lookup.workspaces.get(key)):
            return _NORMAL
        self._urgent.add(key)
        return _URGENT

    async def _work(self, min_priority: int) -> None:
        while True:
            key = await self._queue.get(min_priority)
            try:
                await self._process(key)
            except Exception as error:  # one workspace's trouble must never end the controller
                if not isinstance(error, StatusError):
                    log.exception("a hold step failed unexpectedly", cluster=key)
                self._retry(key, error)
            finally:
                self._queue.done(key)
            await asyncio.sleep(0)  # most keys need no I/O, and requests must not wait for a long queue

    async def _process(self, key: str) -> None:
        urgent = key in self._urgent
        self._urgent.discard(key)
        if key in self._throttled and self._queue.is_delayed(key):
            return
        self._throttled.discard(key)
        objects = cached_objects(self._lookup, key)
        if self._cache_is_behind(key, objects):
            self._queue.add_after(key, _CACHE_LAG_SECONDS)
            return
        outcome = await self._reconciler.reconcile(objects, protect_only=urgent)
        self._depend(key, outcome.types)
        if outcome.unfinished:
            self._queue.add(key, _NORMAL)
        else:
            if self._queue.failures(key):  # otherwise this would only drop a delayed add that may still be needed
                self._queue.forget(key)
            self.failing.pop(key, None)
            if outcome.look_again:
                self._queue.add_after(key, (outcome.look_again - now()).total_seconds() + 0.01)
        if outcome.used_kcp:
            # The cache led to a step, so it is looked at again even if kcp's own answer showed that none was needed.
            self._seen[key] = _versions(outcome.objects), time.monotonic() + _CACHE_LAG_SECONDS
            self._seen.move_to_end(key)
            self._queue.add_after(key, _BACKOFF.longest)

    def _cache_is_behind(self, key: str, objects: WorkspacePair) -> bool:
        """The events of the controller's own writes arrive one by one, and each would cost a read or a conflict."""
        while self._seen and next(iter(self._seen.values()))[1] < time.monotonic():
            self._seen.popitem(last=False)
        seen = self._seen[key][0] if key in self._seen else (0, 0)
        return any(0 < cached < latest for cached, latest in zip(_versions(objects), seen, strict=True))

    def _retry(self, key: str, error: Exception) -> None:
        self._queue.add_rate_limited(key, error, self._priority(key))
        if retry_after(error):
            self._throttled.add(key)
        code = error.code if isinstance(error, StatusError) else 0
        if self._queue.failures(key) >= _FAILING_AFTER and self.failing.get(key) != code:
            self.failing[key] = code
            log.warning("a hold step keeps failing; the workspace stays as it is", cluster=key, error=str(error)[:1000])

    def _depend(self, key: str, types: Collection[str]) -> None:
        entries = shared(tuple(types))
        if entries == self._types_of.get(key, ()):
            return
        for entry in self._types_of.pop(key, ()):
            del self._users_of[entry][key]
            if not self._users_of[entry]:
                del self._users_of[entry]
        if entries:
            self._types_of[key] = entries
            for entry in entries:
                self._users_of.setdefault(entry, {})[key] = None


def _is_exposed(workspace: WorkspaceInfo | None) -> bool:
    """Whether a deletion at this moment would be swept at once."""
    if workspace is None or workspace.deleted:
        return False
    return not (DELETION_FINALIZER in workspace.finalizers and workspace.kcp_waits)


def _versions(objects: WorkspacePair) -> tuple[int, int]:
    return objects.workspace.version if objects.workspace else 0, objects.cluster.version if objects.cluster else 0


def _name_of(raw: bytes) -> str:
    return decode(raw, kcp.Object).metadata.name
