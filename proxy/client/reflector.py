"""List, then watch: keeps a store equal to one collection on the server."""

import asyncio
import time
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
from routing.apierrors import StatusError, excerpt
from routing.positions import is_plain

_GRACE_SECONDS = 2.0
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


class _WatchEvent(msgspec.Struct):
    type: str
    object: msgspec.Raw


class _Code(msgspec.Struct):
    code: int = 500


class _Identity(msgspec.Struct, rename="camel"):
    resource_version: str = "0"
    uid: str = ""
    name: str = ""


class _Identified(msgspec.Struct):
    metadata: _Identity


class Reflector(Generic[T]):
    """An object that `parse` cannot read is left out of the store and counted in `unreadable`. The rest go on."""

    def __init__(self, backend: Backend, collection: Collection, parse: Callable[[bytes], T], store: Store[T]) -> None:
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
        self._query = {"labelSelector": collection.selector} if collection.selector else {}
        self._silence = collection.watch_seconds + _GRACE_SECONDS
        self._backoff = Backoff(0.05, collection.watch_seconds)

    @property
    def fresh(self) -> bool:
        return self.failure is None and time.monotonic() - self.heard < self._silence

    async def run(self) -> None:
        must_list, failures = True, 0
        while True:
            try:
                if must_list or (self.failure and await self._went_back()):
                    await self._list()
                    must_list = False
                await self._watch()
                failures = 0
            except (StatusError, OSError, ValueError) as error:
                failure, failures = self._as_failure(error), failures + 1
                answered = isinstance(failure, BackendError)
                must_list |= answered and failure.code in _NEEDS_LIST
                routine = failure.code == 410 or (failure.code == 404 and self._collection.metadata_only)
                if self.failure is None and not routine:
                    log.warning("watch failed", path=self._collection.path, error=failure.message)
                self.failure = failure
                self.settled.set()
                backoff = self._backoff if answered and failure.code != 404 else _BACKOFF_WHILE_ABSENT
                await asyncio.sleep(backoff.delay(failures, failure))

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
        self.unreadable.clear()
        accept = kcp.METADATA_LIST if self._collection.metadata_only else "application/json"
        async for page in pager.pages(
            self._backend, self._collection.path, msgspec.Raw, accept=accept, limit=250, **self._query
        ):
            items += (item for raw in page.items or () if (item := self._read(bytes(raw))) is not None)
            version = page.metadata.resource_version
        self.version = version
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
        async with asyncio.timeout(self._silence) as silence:
            with await self._backend.stream(f"{self._collection.path}?{urlencode(query)}", accept) as response:
                async for lines in batches(response):
                    silence.reschedule(asyncio.get_running_loop().time() + self._silence)
                    for line in lines:
                        self._handle(decode(line, _WatchEvent))
                    self._hear()
        if time.monotonic() - started > 1:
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
        self.unreadable.discard(identity.uid)
        item = None if event.type == "BOOKMARK" else self._read(raw)
        if item is None:
            self._store.advance(version)
        else:
            self._store.apply(item, version, deleted=event.type == "DELETED")
        if event.type == "DELETED":
            self.unreadable.discard(identity.uid)

    def _read(self, raw: bytes) -> T | None:
        try:
            return self._parse(raw)
        except Exception as error:  # noqa: BLE001  whatever one tenant's object does to `parse`, the others go on
            identity = decode(raw, _Identified).metadata
            self.unreadable.add(identity.uid)
            where = {"path": self._collection.path, "name": identity.name[:253], "uid": identity.uid}
            log.error("an object cannot be read, and is left out", **where, error=excerpt(error))
            return None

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
