"""One collection across all of a shard's workspaces, which kcp serves at /clusters/*."""

import asyncio
import time
from collections import deque
from collections.abc import AsyncIterator, Callable
from itertools import islice

import msgspec

from proxy.api import kcp
from proxy.cache.views import transition
from proxy.client.backend import Backend
from proxy.client.reflector import Collection, Reflector
from proxy.client.store import KeyedStore
from proxy.handlers.rendering import error_frame, frame
from routing.apierrors import expired
from vwgate.sandbox.standin.manifests import Doc

_encode = msgspec.json.encode


class Merged:
    """Objects keep their own versions. Lists and bookmarks carry a count of events, far above any of those."""

    def __init__(self, collection: Collection, changed: Callable[[str, Doc], None] | None = None) -> None:
        self.tables: dict[str, KeyedStore[Doc]] = {}
        self.following: dict[str, Reflector[Doc]] = {}
        self._collection = collection
        self._changed = changed
        self._version = time.time_ns() // 1000
        self._frames: deque[bytes] = deque(maxlen=10_000)
        self._grown = asyncio.Event()

    def reflector(self, cluster: str, server: Backend) -> Reflector[Doc]:
        def digest(raw: bytes) -> Doc:
            document: Doc = msgspec.json.decode(raw)
            document["metadata"].setdefault("annotations", {})[kcp.CLUSTER_ANNOTATION] = cluster
            return document

        def changed(old: Doc | None, new: Doc | None) -> None:
            document = new or old or {}
            self._frames.append(frame(transition(bool(old), bool(new)) or "", _encode(document)))
            self._version += 1
            self._grown.set()
            if self._changed:
                self._changed(cluster, document)

        self.tables[cluster] = KeyedStore(
            lambda d: (d["metadata"].get("namespace", ""), d["metadata"]["name"]), changed
        )
        self.following[cluster] = Reflector(server, self._collection, digest, self.tables[cluster])
        return self.following[cluster]

    def forget(self, cluster: str) -> None:
        if self.following.pop(cluster, None):
            self.tables.pop(cluster).replace([])

    def get(self, cluster: str, name: str) -> Doc | None:
        return self.tables[cluster].items.get(("", name)) if cluster in self.tables else None

    def listed(self) -> bytes:
        items = [item for table in self.tables.values() for item in table.items.values()]
        metadata = {"resourceVersion": str(self._version)}
        return _encode({"apiVersion": "v1", "kind": "List", "metadata": metadata, "items": items})

    async def watch(self, version: int) -> AsyncIterator[bytes]:
        while 0 <= (behind := self._version - version) <= len(self._frames):
            version = self._version
            bookmark = frame("BOOKMARK", _encode({"metadata": {"resourceVersion": str(version)}}))
            yield b"".join((*reversed([*islice(reversed(self._frames), behind)]), bookmark))
            while version == self._version:
                self._grown.clear()
                await self._grown.wait()
        yield error_frame(expired("the stand-in does not have it"))
