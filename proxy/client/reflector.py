"""List, then watch: keeps a store equal to one collection on the server."""

import asyncio
import time
from collections import Counter
from collections.abc import AsyncIterator, Callable
from dataclasses import dataclass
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

_GRACE_SECONDS = 2.0
_HEALTHY_SECONDS = 1.0  # a watch that has worked for this long ends a series of failures
_NEEDS_LIST = (400, 404, 410, 504)  # after these, a watch cannot go on from its resourceVersion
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


class _WatchEvent(msgspec.Struct):
    type: str
    object: msgspec.Raw


class _Code(msgspec.Struct):
    code: int = 500


class _Identity(msgspec.Struct, rename="camel"):
    resource_version: str = "0"
    uid: str = ""
    name: str = ""

    @property
    def key(self) -> int:
        """Stands for the UID, in half the memory. It has 64 bits, and no client can choose a UID."""
        return hash(self.uid)


class _Identified(msgspec.Struct):
    metadata: _Identity


class Reflector(Generic[T]):
    """An object that `parse` cannot read is counted in `unreadable`, and the rest go on. The store keeps its last
    readable state, if it had one, until it is deleted.

    `failed` is told of each failed list or watch, and may end `run` by raising.
    """

    def __init__(
        self,
        backend: Backend,
        collection: Collection,
        parse: Callable[[bytes], T],
        store: Store[T],
        *,
        failed: Callable[[StatusError], None] = lambda _: None,
    ) -> None:
        self.version = "0"
        self.synced = asyncio.Event()  # a list has succeeded
        self.settled = asyncio.Event()  # the first list has succeeded or failed
        self.failure: StatusError | None = None
        self.heard = float("-inf")
        self.unreadable: set[str] = set()  # UIDs
        self._backend = backend
        self._collection = collection
        self._parse = parse
        self._store = store
        self._failed = failed
        self._last_read: dict[int, T] = {}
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
                # A new watch would get an event that cannot be decoded again, and a list gets past it.
                must_list |= isinstance(error, ValueError) or (answered and failure.code in _NEEDS_LIST)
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
        items: list[T] = []
        version = "0"
        last_read: dict[int, T] = {}
        unreadable: set[str] = set()
        accept = kcp.METADATA_LIST if self._collection.metadata_only else "application/json"
        async for page in pager.pages(
            self._backend, self._collection.path, msgspec.Raw, accept=accept, limit=250, **self._query
        ):
            for raw in map(bytes, page.items or ()):
                identity = decode(raw, _Identified).metadata
                if (item := self._read(raw, identity, unreadable)) is not None:
                    # Keeping the old copy of what has not changed keeps a new list from doubling the memory.
                    known = self._last_read.get(identity.key)
                    items.append(known if known is not None and known == item else item)
                    last_read[identity.key] = items[-1]
            version = page.metadata.resource_version
        self.version, self._last_read, self.unreadable = version, last_read, unreadable
        self._hear()
        self.synced.set()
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
        async with RequestTimeout(self._silence) as silence:
            with await self._backend.stream(f"{self._collection.path}?{urlencode(query)}", accept) as response:
                async for lines in batches(response):
                    silence.reschedule(asyncio.get_running_loop().time() + self._silence)
                    for line in lines:
                        self._handle(decode(line, _WatchEvent))
                    self._hear()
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
            self._last_read.pop(identity.key, None)
        elif item is not None:
            self._last_read[identity.key] = item
        if item is None or identity.uid in self.unreadable:
            self._store.advance(version)
        else:
            self._store.apply(item, version, deleted=event.type == "DELETED")

    def _read(self, raw: bytes, identity: _Identity, unreadable: set[str]) -> T | None:
        try:
            item = self._parse(raw)
        except Exception as error:  # noqa: BLE001  whatever one tenant's object does to `parse`, the others go on
            if identity.uid not in self.unreadable:
                where = {"path": self._collection.path, "name": identity.name[:253], "uid": identity.uid}
                log.error("an object cannot be read", **where, error=excerpt(error))
            unreadable.add(identity.uid)
            return self._last_read.get(identity.key) if identity.uid else None
        unreadable.discard(identity.uid)
        return item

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
