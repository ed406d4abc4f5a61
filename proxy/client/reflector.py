"""List, then watch: keeps a store equal to one collection on the server."""

import asyncio
import time
from array import array
from collections import Counter
from collections.abc import AsyncIterator, Awaitable, Callable, Hashable, Iterable
from dataclasses import dataclass, replace
from typing import Generic, TypeVar
from urllib.parse import urlencode

import msgspec
import structlog

from proxy.api import kcp
from proxy.api.decoding import decode
from proxy.client import pager
from proxy.client.backend import Backend, BackendError, refusal
from proxy.client.backoff import Backoff
from proxy.client.connection import Response
from proxy.client.store import Store
from proxy.client.timeouts import RequestTimeout
from routing.apierrors import StatusError, excerpt
from routing.positions import is_plain

_PER_TURN = 50  # objects for each turn of the event loop; parsing them takes about 3 ms
_GRACE_SECONDS = 2.0
_HEALTHY_SECONDS = 1.0  # a watch that has worked for this long ends a series of failures
_TURNED_AWAY = (401, 403, 429)  # the server runs, and has only refused this client
_RESTORE_SECONDS = 10.0  # no server is stopped, restored from a backup and started again in less
# For a server that is down, or an API that is not served yet. Asking costs the server nothing, and it may be back soon.
_BACKOFF_WHILE_ABSENT = Backoff(0.05, 2.0)

T = TypeVar("T")
log = structlog.get_logger()


@dataclass(frozen=True)
class Collection:
    path: str
    selector: str = ""
    metadata_only: bool = False
    # Each watch is this short. A healthy server ends it on time, so a longer silence shows a half-open connection.
    watch_seconds: int = 5
    longest_backoff: float | None = None  # after the server's refusals; by default, as long as a watch
    find_path: Callable[[Backend], Awaitable[str]] | None = None  # for one that can move; asked before each list


class _WatchEvent(msgspec.Struct):
    type: str
    object: msgspec.Raw


class _Code(msgspec.Struct):
    code: int = 500


class Identity(msgspec.Struct, rename="camel"):
    """What can be read of any object."""

    resource_version: str = "0"
    uid: str = ""
    name: str = ""
    annotations: kcp.ClusterAnnotation | None = None

    @property
    def cluster(self) -> str:
        return self.annotations.cluster if self.annotations else ""


class _Identified(msgspec.Struct):
    metadata: Identity


class Reflector(Generic[T]):
    """An object that `parse` cannot read is counted in `unreadable`, and the rest go on. The store keeps its last
    readable state, if it had one, until it is deleted. `key_of` gives the key under which the store has that.

    `failed` is told of each failed list or watch, and may end `run` by raising.
    """

    def __init__(
        self,
        backend: Backend,
        collection: Collection,
        parse: Callable[[bytes], T],
        store: Store[T],
        *,
        key_of: Callable[[Identity], Hashable] = lambda found: found.uid,
        failed: Callable[[StatusError], None] = lambda _: None,
    ) -> None:
        self.version = "0"
        self.synced = asyncio.Event()  # a list has succeeded
        self.settled = asyncio.Event()  # the first list has succeeded or failed
        self.failure: StatusError | None = None
        self.heard = self.fresh_since = float("-inf")
        self.unreadable: set[str] = set()  # UIDs
        self._backend = backend
        self._collection = collection
        self._parse = parse
        self._store = store
        self._failed = failed
        self._key_of = key_of
        self._query = {"labelSelector": collection.selector} if collection.selector else {}
        self._silence = collection.watch_seconds + _GRACE_SECONDS
        self._backoff = Backoff(0.05, collection.longest_backoff or collection.watch_seconds)

    @property
    def fresh(self) -> bool:
        return self.failure is None and time.monotonic() - self.heard < self._silence

    async def run(self) -> None:
        must_list = True
        failures: Counter[int] = Counter()  # by code, so that a long outage does not delay the list after its 410
        while True:
            watch_started = float("inf")
            try:
                if must_list or (self.failure and await self._went_back()):
                    await self._list()
                    must_list = False
                watch_started = time.monotonic()
                await self._watch()
                failures.clear()
            except (StatusError, OSError, ValueError) as error:
                if self.heard - watch_started > _HEALTHY_SECONDS:
                    failures.clear()
                failure = self._as_failure(error)
                failures[failure.code] += 1
                answered = isinstance(failure, BackendError)
                must_list |= not self._may_resume(error, failure)
                routine = failure.code == 410 or (failure.code == 404 and self._collection.metadata_only)
                if not routine and (self.failure is None or self.failure.code != failure.code):
                    log.warning("watch failed", path=self._collection.path, error=failure.message)
                self.failure = failure
                self.settled.set()
                self._failed(failure)
                backoff = self._backoff if answered and failure.code != 404 else _BACKOFF_WHILE_ABSENT
                await asyncio.sleep(backoff.delay(failures[failure.code], failure))

    async def revision(self) -> int:
        """A shard's revision at this moment."""
        answer = await self._backend.call("GET", f"{self._collection.path}?limit=1", accept=kcp.METADATA_LIST)
        return decode(answer, pager.Page[msgspec.Raw]).version

    def _may_resume(self, error: Exception, failure: StatusError) -> bool:
        """A server that was away may have been restored from a backup, and once its revision has caught up it resumes
        a watch of the old history without a word. Only a list shows that. A server that is merely slow is spared one.
        """
        late = isinstance(error, TimeoutError) and time.monotonic() - self.heard < _RESTORE_SECONDS
        return late or failure.code in _TURNED_AWAY

    async def _went_back(self) -> bool:
        """A server that was restored from a backup accepts a watch from the future, and then sends nothing."""
        if not is_plain(self.version):
            return False  # a gateway's version for several shards; the gateway answers 410 in that case
        try:
            return await self.revision() < int(self.version)
        except ValueError:
            return True  # its lists have another kind of version now

    def _as_failure(self, error: Exception) -> StatusError:
        if isinstance(error, OSError):
            return self._backend.unreachable(error)
        if isinstance(error, StatusError):
            return error
        return BackendError(503, f"{self._backend.name} sent something that is not a Kubernetes list or watch: {error}")

    async def _list(self) -> None:
        """It compares a few objects at a time, so the store's one step at the end is as short as the difference."""
        if self._collection.find_path:
            self._collection = replace(self._collection, path=await self._collection.find_path(self._backend))
        store, changed, version = self._store, [], "0"
        hashes = array("q")  # of the keys, which would take ten times the memory
        unreadable: set[str] = set()
        accept = kcp.METADATA_LIST if self._collection.metadata_only else "application/json"
        async for page in pager.pages(
            self._backend, self._collection.path, msgspec.Raw, accept=accept, limit=250, **self._query
        ):
            async for raw in _paced(map(bytes, page.items or ())):
                if (item := self._read(raw, decode(raw, _Identified).metadata, unreadable)) is not None:
                    hashes.append(hash(store.key(item)))
                    if not store.has(item):
                        changed.append(item)
            version = page.metadata.resource_version
        listed = {one async for one in _paced(hashes)}
        gone = [item async for item in _paced([*store.values()]) if hash(store.key(item)) not in listed]
        self.version, self.unreadable = version, unreadable
        self._hear()
        self.synced.set()
        store.replace(changed, version, among=gone)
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
        async with RequestTimeout(self._silence) as silence:
            with await self._backend.stream(f"{self._collection.path}?{urlencode(query)}", accept) as response:
                async for lines in batches(response):
                    silence.reschedule(asyncio.get_running_loop().time() + self._silence)
                    for line in lines:
                        self._handle(decode(line, _WatchEvent))
                    self._hear()
        if time.monotonic() - started > self._collection.watch_seconds + _RESTORE_SECONDS:
            raise BackendError(410, "the watch's end came so late that the server may have been restored since")
        if time.monotonic() - started > _HEALTHY_SECONDS:
            self._hear()
        elif version == self.version:
            raise BackendError(503, f"{self._backend.name} ended the watch at once")

    def _handle(self, event: _WatchEvent) -> None:
        raw = bytes(event.object)
        if event.type == "ERROR":
            raise refusal(decode(raw, _Code).code, raw)
        identity = decode(raw, _Identified).metadata
        version = identity.resource_version
        if event.type == "BOOKMARK" and is_plain(version) and is_plain(self.version):
            version = max(version, self.version, key=int)
        self.version = version
        item = None if event.type == "BOOKMARK" else self._read(raw, identity, self.unreadable)
        if event.type == "DELETED":
            self.unreadable.discard(identity.uid)
        if item is None or identity.uid in self.unreadable:
            self._store.advance(version)
        else:
            self._store.apply(item, version, deleted=event.type == "DELETED")

    def _read(self, raw: bytes, identity: Identity, unreadable: set[str]) -> T | None:
        try:
            item = self._parse(raw)
        except Exception as error:  # noqa: BLE001  whatever one tenant's object does to `parse`, the others go on
            if identity.uid not in self.unreadable:
                where = {"path": self._collection.path, "name": identity.name[:253], "uid": identity.uid}
                log.error("an object cannot be read", **where, error=excerpt(error))
            unreadable.add(identity.uid)
            return self._store.get(self._key_of(identity))
        unreadable.discard(identity.uid)
        return item

    def _hear(self) -> None:
        if not self.fresh:
            self.fresh_since = time.monotonic()
        self.heard, self.failure = time.monotonic(), None


async def _paced(items: Iterable[T]) -> AsyncIterator[T]:
    for number, item in enumerate(items, 1):
        yield item
        if number % _PER_TURN == 0:
            await asyncio.sleep(0)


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
