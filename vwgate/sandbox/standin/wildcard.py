"""One collection across all of a shard's workspaces, which kcp serves at /clusters/*."""

import asyncio
import json
import time
from collections import deque
from collections.abc import AsyncIterator, Callable
from itertools import islice

from vwgate.sandbox.standin.informer import Informer, ListWatch
from vwgate.sandbox.standin.rest import ApiError, Doc, RestClient
from vwgate.sandbox.standin.wellknown import CLUSTER_ANNOTATION


class WildcardCache:
    """Objects keep their own resourceVersions. Lists and bookmarks carry a count of events, far above any of those."""

    def __init__(self, source: ListWatch, handler: Callable[[str, Doc], None] | None = None) -> None:
        self.informers: dict[str, Informer] = {}  # by cluster
        self._source = source
        self._handler = handler
        self._version = time.time_ns() // 1000
        self._history: deque[bytes] = deque(maxlen=10_000)
        self._wake = asyncio.Event()
        self._interruptions = 0

    def add(self, cluster: str, client: RestClient) -> Informer:
        """The caller runs the informer."""

        def record(event_type: str, document: Doc) -> None:
            document["metadata"].setdefault("annotations", {})[CLUSTER_ANNOTATION] = cluster
            self._history.append(_event(event_type, document))
            self._version += 1
            self._wake.set()
            if self._handler:
                self._handler(cluster, document)

        self.informers[cluster] = Informer(client, self._source, record)
        return self.informers[cluster]

    def remove(self, cluster: str) -> None:
        if informer := self.informers.pop(cluster, None):
            informer.replace([])

    def get(self, cluster: str, name: str) -> Doc | None:
        return self.informers[cluster].items.get(("", name)) if cluster in self.informers else None

    def listed(self) -> Doc:
        items = [item for informer in self.informers.values() for item in informer.items.values()]
        return {"apiVersion": "v1", "kind": "List", "metadata": {"resourceVersion": str(self._version)}, "items": items}

    def end_watches(self) -> None:
        self._interruptions += 1
        self._wake.set()

    async def watch(self, version: int) -> AsyncIterator[bytes]:
        """A watch from version 0 begins with the objects that exist."""
        interruptions = self._interruptions
        if not version:
            version = self._version
            yield b"".join(_event("ADDED", item) for item in self.listed()["items"])
        while 0 <= (behind := self._version - version) <= len(self._history):
            version = self._version
            missed = reversed([*islice(reversed(self._history), behind)])
            yield b"".join((*missed, _event("BOOKMARK", {"metadata": {"resourceVersion": str(version)}})))
            while version == self._version and interruptions == self._interruptions:
                self._wake.clear()
                await self._wake.wait()
            if interruptions != self._interruptions:
                return
        yield _event("ERROR", ApiError(410, f"too old resource version: {version}").status() | {"reason": "Expired"})


def _event(event_type: str, document: Doc) -> bytes:
    return json.dumps({"type": event_type, "object": document}).encode() + b"\n"
