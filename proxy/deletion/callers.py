"""Adds to the history what only a request can tell: who deleted a workspace, and who released it during its sweep.

kcp stores neither. So these are written just after the fact, and a replica that is killed meanwhile leaves them out.
"""

from datetime import datetime, timedelta
from typing import NamedTuple

from cachetools import TTLCache
from msgspec.structs import replace

from proxy.api import kcp
from proxy.api.history import MAX_NAME, Deletion, Step
from proxy.api.logicalcluster import Cluster
from proxy.api.ownership import WorkspacePair
from proxy.api.tenancy import WorkspaceInfo, WorkspaceType
from proxy.client.backoff import Backoff
from proxy.client.workqueue import WorkQueue
from proxy.deletion.environment import Environment
from proxy.deletion.history_writer import HistoryWriter
from proxy.deletion.policy.history_entries import Act, outline
from routing.apierrors import StatusError

_MAX_KEPT = 20_000
_KEPT_SECONDS = 300  # by when the watch has brought a deletion, and kcp has answered its DELETE
_MAX_REQUESTS = 4  # for one Workspace
_ROUNDING = timedelta(seconds=3)  # a deletionTimestamp and the Date header have whole seconds
_ADMISSION = timedelta(seconds=5)  # for which other webhooks may delay a DELETE that ours has allowed


class _SentDelete(NamedTuple):
    user: str
    relayed: bool
    start: datetime
    end: datetime


class Callers:
    """It is an EventHandler of the cache. A DELETE counts only if the Workspace was deleted while it was under way."""

    def __init__(self, environment: Environment, history: HistoryWriter) -> None:
        self._environment, self._lookup, self._history = environment, environment.lookup, history
        self._requests: TTLCache[str, list[_SentDelete]] = TTLCache(_MAX_KEPT, _KEPT_SECONDS)  # by the Workspace's UID
        self._deleted: TTLCache[str, Deletion] = TTLCache(_MAX_KEPT, _KEPT_SECONDS)
        self._queue: WorkQueue[Deletion] = WorkQueue(Backoff(0.1, 30.0), lambda deletion: deletion.parent)
        self._waiting: set[Deletion] = set()

    def now(self, parent: str) -> datetime:
        """By the clock that writes the deletionTimestamp of the Workspaces in this cluster."""
        shards = self._lookup.shards.values()
        return self._environment.times(next((s for s in shards if parent in s.index.clusters), None)).now

    def relayed(self, workspace: WorkspaceInfo, user: str, sent: datetime) -> None:
        """kcp has accepted the DELETE."""
        self._note(workspace.uid, _SentDelete(user, True, sent, self.now(workspace.parent) + _ROUNDING))

    def reviewed(self, meta: kcp.Meta, user: str) -> None:
        """The webhook has allowed the DELETE, which something else may yet refuse."""
        known = self._lookup.workspaces.children(meta.cluster).get(meta.name)
        if known and known.uid == meta.uid and user and not (known.deleted or meta.deletion_timestamp):
            self._note(known.uid, _SentDelete(user[:MAX_NAME], False, now := self.now(known.parent), now + _ADMISSION))

    def released(self, pair: WorkspacePair, act: Act) -> None:
        if deletion := outline(pair, self._lookup.path_of(pair.parent)):
            self._store_later(replace(deletion, steps=(Step(self.now(pair.parent), *act),)))

    def _note(self, uid: str, request: _SentDelete) -> None:
        """The oldest review makes way, so forged ones can push out a real one only by naming several users."""
        others = [known for known in self._requests.get(uid, ()) if known[:2] != request[:2]]
        self._requests[uid] = sorted([*others, request], key=lambda known: known.relayed)[-_MAX_REQUESTS:]
        self._match(uid)

    def workspace_changed(self, old: WorkspaceInfo | None, new: WorkspaceInfo | None) -> None:
        if old and new and new.deleted and old.uid == new.uid and not old.deleted:
            deletion = outline(WorkspacePair(new), self._lookup.path_of(new.parent))
            if deletion and not deletion.with_parent:
                self._deleted[new.uid] = deletion
                self._match(new.uid)

    def cluster_changed(self, old: Cluster | None, new: Cluster | None) -> None:
        pass

    def type_changed(self, old: WorkspaceType | None, new: WorkspaceType | None) -> None:
        pass

    def _match(self, uid: str) -> None:
        if deletion := self._deleted.get(uid):
            timely = [
                one for one in self._requests.pop(uid, ()) if one.start - _ROUNDING <= deletion.deleted_at <= one.end
            ]
            relayed, reviewed = (tuple(one.user for one in timely if one.relayed is kind) for kind in (True, False))
            if timely:
                self._store_later(replace(deletion, relayed=relayed, reviewed=reviewed))

    def _store_later(self, deletion: Deletion) -> None:
        if len(self._waiting) < _MAX_KEPT:
            self._waiting.add(deletion)
            self._queue.add(deletion)

    async def run(self) -> None:
        while True:
            deletion = await self._queue.get()
            try:
                await self._history.store(deletion)
            except StatusError as error:
                self._queue.add_rate_limited(deletion, error)
            else:
                self._queue.forget(deletion)
                self._waiting.discard(deletion)
            self._queue.done(deletion)
