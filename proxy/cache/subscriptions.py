"""Who wants to hear of changes in the cache: open watches, and the deletion controller."""

import asyncio
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Protocol

from proxy.api.logicalcluster import Cluster
from proxy.api.tenancy import WorkspaceInfo, WorkspaceType
from routing.lifecycle import Audience


class EventHandler(Protocol):
    """Each method gets the old and the new object, of which one may be None. It must not block."""

    def cluster_changed(self, old: Cluster | None, new: Cluster | None) -> None: ...

    def workspace_changed(self, old: WorkspaceInfo | None, new: WorkspaceInfo | None) -> None: ...

    def type_changed(self, old: WorkspaceType | None, new: WorkspaceType | None) -> None: ...


class Subscriptions:
    def __init__(self) -> None:
        self.handlers: list[EventHandler] = []
        self._watchers: dict[Audience, set[asyncio.Event]] = {}

    @contextmanager
    def watching(self, audience: Audience) -> Iterator[asyncio.Event]:
        """An event that is set whenever the audience may have something to see."""
        woken = asyncio.Event()
        self._watchers.setdefault(audience, set()).add(woken)
        try:
            yield woken
        finally:
            self._watchers[audience].remove(woken)
            if not self._watchers[audience]:
                del self._watchers[audience]

    def wake(self, audiences: Iterable[Audience] | None) -> None:
        """None stands for every watcher."""
        for audience in self._watchers if audiences is None else audiences:
            for woken in self._watchers.get(audience, ()):
                woken.set()

    def cluster_changed(self, old: Cluster | None, new: Cluster | None) -> None:
        for handler in self.handlers:
            handler.cluster_changed(old, new)

    def workspace_changed(self, old: WorkspaceInfo | None, new: WorkspaceInfo | None) -> None:
        for handler in self.handlers:
            handler.workspace_changed(old, new)

    def type_changed(self, old: WorkspaceType | None, new: WorkspaceType | None) -> None:
        for handler in self.handlers:
            handler.type_changed(old, new)
