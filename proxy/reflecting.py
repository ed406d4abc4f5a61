"""List-then-watch: keeps a store equal to one collection on the backend."""

import asyncio
import time
from collections.abc import AsyncIterator, Callable, Hashable
from dataclasses import dataclass
from typing import Generic, Protocol, TypeVar
from urllib.parse import urlencode

import msgspec
import structlog

from proxy import kcp
from proxy.backend import Backend, BackendError, refusal
from proxy.connection import Response
from routing.errors import StatusError

_GRACE_SECONDS = 2.0
_MAX_BACKOFF = 2.0

T = TypeVar("T")
log = structlog.get_logger()


class Store(Protocol[T]):
    def replace(self, items: list[T], version: int) -> None: ...

    def apply(self, item: T, version: int, *, deleted: bool) -> None: ...

    def advance(self, version: int) -> None: ...


@dataclass(frozen=True)
class Collection:
    path: str
    selector: str = ""
    metadata_only: bool = False
    # Each watch is this short. A healthy server ends it on time, so a longer silence shows a half-open connection.
    watch_seconds: int = 5


class _Event(msgspec.Struct):
    type: str
    object: msgspec.Raw


class _Code(msgspec.Struct):
    code: int = 500


class Reflector(Generic[T]):
    def __init__(self, backend: Backend, collection: Collection, digest: Callable[[bytes], T], store: Store[T]) -> None:
        self.version = 0
        self.synced = False
        self.settled = asyncio.Event()  # the first list has succeeded or failed
        self.failure: StatusError | None = None
        self.heard = float("-inf")
        self._backend = backend
        self._collection = collection
        self._digest = digest
        self._store = store
        self._query = {"labelSelector": collection.selector} if collection.selector else {}
        self._silence = collection.watch_seconds + _GRACE_SECONDS

    @property
    def fresh(self) -> bool:
        return self.failure is None and time.monotonic() - self.heard < self._silence

    async def run(self) -> None:
        must_list, backoff = True, 0.0
        while True:
            try:
                # A server that was restored from a backup accepts a watch from the future and says nothing.
                if must_list or (self.failure and await self.revision() < self.version):
                    await self._list()
                    must_list = False
                await self._watch()
                backoff = 0.0
            except (StatusError, OSError, ValueError) as error:
                failure = self._failure(error)
                must_list |= isinstance(failure, BackendError) and failure.code in (404, 410, 504)
                routine = failure.code == 410 or (failure.code == 404 and self._collection.metadata_only)
                if self.failure is None and not routine:
                    log.warning("watch failed", path=self._collection.path, error=failure.message)
                self.failure = failure
                self.settled.set()
                await asyncio.sleep(backoff)
                backoff = min(backoff * 2 + 0.1, _MAX_BACKOFF)

    async def revision(self) -> int:
        """The backend's revision at this moment."""
        answer = await self._backend.call("GET", f"{self._collection.path}?limit=1", accept=kcp.METADATA_LIST)
        return msgspec.json.decode(answer, type=kcp.Page[msgspec.Raw]).version

    def _failure(self, error: Exception) -> StatusError:
        if isinstance(error, OSError):
            return self._backend.unreachable(error)
        if isinstance(error, StatusError):
            return error
        return BackendError(503, f"{self._backend.name} sent something that is not a Kubernetes list or watch: {error}")

    async def _list(self) -> None:
        items, version = [], 0
        accept = kcp.METADATA_LIST if self._collection.metadata_only else "application/json"
        async for page in kcp.pages(
            self._backend, self._collection.path, msgspec.Raw, accept=accept, limit=250, **self._query
        ):
            items += [self._digest(bytes(raw)) for raw in page.items or ()]
            version = page.version
        self.version, self.synced = version, True
        self._hear()
        self._store.replace(items, version)
        self.settled.set()

    async def _watch(self) -> None:
        query = {
            "watch": "true",
            "resourceVersion": self.version,
            "allowWatchBookmarks": "true",
            "timeoutSeconds": self._collection.watch_seconds,
            **self._query,
        }
        accept = kcp.METADATA if self._collection.metadata_only else "application/json"
        started, version = time.monotonic(), self.version
        async with asyncio.timeout(self._silence) as silence:
            with await self._backend.stream(f"{self._collection.path}?{urlencode(query)}", accept) as response:
                async for lines in batches(response):
                    silence.reschedule(asyncio.get_running_loop().time() + self._silence)
                    for line in lines:
                        self._handle(msgspec.json.decode(line, type=_Event))
                    self._hear()
        if time.monotonic() - started > 1:
            self._hear()
        elif version == self.version:
            raise BackendError(503, f"{self._backend.name} ended the watch at once")

    def _handle(self, event: _Event) -> None:
        raw = bytes(event.object)
        if event.type == "ERROR":
            raise refusal(msgspec.json.decode(raw, type=_Code).code, raw)
        version = msgspec.json.decode(raw, type=kcp.Object).metadata.version
        if event.type == "BOOKMARK":
            self.version = max(self.version, version)
            self._store.advance(self.version)
        else:
            self.version = version
            self._store.apply(self._digest(raw), version, deleted=event.type == "DELETED")

    def _hear(self) -> None:
        self.heard, self.failure = time.monotonic(), None


async def batches(response: Response) -> AsyncIterator[list[bytes]]:
    """The whole lines of each read. A line may be of any length."""
    partial = bytearray()
    while data := await response.read():
        *lines, rest = data.split(b"\n")
        if lines:
            lines[0] = bytes(partial) + lines[0]
            partial.clear()
            yield [line for line in lines if line.strip()]
        partial += rest


class Table(Generic[T]):
    """A store that is a dictionary, and reports each change as the old and the new item."""

    def __init__(self, key: Callable[[T], Hashable], changed: Callable[[T | None, T | None], None]) -> None:
        self.items: dict[Hashable, T] = {}
        self._key = key
        self._changed = changed

    def replace(self, items: list[T], version: int) -> None:
        listed = {self._key(item): item for item in items}
        for key in self.items.keys() - listed.keys():
            self._changed(self.items.pop(key), None)
        for item in items:
            self.apply(item, version, deleted=False)

    def apply(self, item: T, version: int, *, deleted: bool) -> None:
        key, new = self._key(item), None if deleted else item
        old = self.items.pop(key, None)
        if not deleted:
            self.items[key] = item
        if old != new:
            self._changed(old, new)

    def advance(self, version: int) -> None:
        """A table keeps no history, so a bookmark changes nothing in it."""
