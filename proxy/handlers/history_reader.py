"""Reads the history of deletions from root, a page for each request. Any replica can, with or without --history."""

from contextlib import suppress
from dataclasses import dataclass
from datetime import datetime
from urllib.parse import urlencode

import msgspec

from proxy.api import history, kcp
from proxy.api.decoding import decode
from proxy.api.durations import timestamp
from proxy.api.history import ConfigMap, Deletion, HistoryItem, HistoryPage, Outcome, UnreadableHistoryError
from proxy.cache.lookup import Lookup
from proxy.client import pager
from proxy.client.backend import BackendError
from proxy.deletion.evidence import cached_objects, reachable
from proxy.deletion.history_writer import HistoryWriter
from routing.apierrors import StatusError, excerpt
from routing.route import is_cluster
from routing.targets import Query, first

_PAGE = 500
_MAX_LABEL = 63


@dataclass(frozen=True)
class HistoryReader:
    lookup: Lookup
    writer: HistoryWriter | None

    async def page(self, query: Query) -> HistoryPage:
        since = _since(first(query, "since"))
        found, unreadable, token = await self._read(first(query, "workspace"), first(query, "continue"))
        recent = (deletion for deletion in found if since is None or deletion.last_step_at >= since)
        items = [*filter(None, map(self._item, recent))]
        failure = self.writer.failure if self.writer else ""
        return HistoryPage(
            items=items, token=token, unreadable=unreadable, recording=bool(self.writer), failure=failure
        )

    async def when_gone(self, workspace: str, parent: str) -> str:
        """For a caller who has rights in `parent`, whose path may have been another tenant's before."""
        found: list[Deletion] = []
        with suppress(StatusError):
            found, _, _ = await self._read(workspace, "")
        items = (self._item(deletion) for deletion in found if deletion.parent == parent)
        ends = [
            (item.steps[-1].at, item) for item in items if item and item.steps and item.outcome != Outcome.UNDELETED
        ]
        if not ends:
            return ""
        end, item = max(ends, key=lambda pair: pair[0])
        return f"it was deleted at {timestamp(item.deleted_at)}, and has been gone since {timestamp(end)}"

    async def _read(self, workspace: str, token: str) -> tuple[list[Deletion], list[str], str]:
        query = {"limit": _PAGE, "continue": token, "labelSelector": self._selector(workspace)}
        try:
            raw = await reachable(self.lookup.root).backend.call("GET", f"{history.CONFIG_MAPS}?{urlencode(query)}")
        except BackendError as error:
            if token and error.code in (400, 410):
                raise StatusError(error.code, "the continue token is not valid, or has expired; list again") from None
            raise
        page, found, unreadable = decode(raw, pager.Page[ConfigMap]), [], []
        for stored in page.items or ():
            try:
                found.append(history.parse_deletion(stored))
            except UnreadableHistoryError:
                unreadable.append(stored.metadata.name)
        return found, unreadable, page.metadata.token

    def _selector(self, workspace: str) -> str:
        if not workspace:
            return history.CLUSTER_LABEL
        if not is_cluster(workspace):
            raise StatusError(400, f"{excerpt(workspace)} is no workspace; give a path or a cluster name")
        cluster, names = kcp.split_path(workspace)
        if not names and len(cluster) <= _MAX_LABEL and ":" not in cluster:
            return f"{history.CLUSTER_LABEL}={cluster}"
        return f"{history.PATH_LABEL}={history.path_hash(':'.join([self.lookup.path_of(cluster), *names]))}"

    def _item(self, deletion: Deletion) -> HistoryItem | None:
        """None while it is under way. An outcome is stored before the write that brings it about, which may fail."""
        pair = cached_objects(self.lookup, deletion.cluster)
        if pair.cluster and not pair.cluster.deleted:
            outcome = None if pair.record and pair.record.uid == deletion.uid else deletion.outcome
        else:  # with no outcome, it went while no gateway was watching
            gone = self.lookup.fresh and not (pair.cluster or pair.workspace)
            outcome = deletion.outcome or (Outcome.LOST if gone else None)
        item = msgspec.convert(msgspec.to_builtins(deletion), HistoryItem)
        return msgspec.structs.replace(item, outcome=outcome) if outcome else None


def _since(text: str) -> datetime | None:
    try:
        moment = msgspec.convert(text, datetime) if text else None
        if moment is None or moment.tzinfo:
            return moment
    except msgspec.ValidationError:
        pass
    raise StatusError(400, f"since is {excerpt(text)}; give a time with its zone, as in 2026-01-31T12:00:00Z")
