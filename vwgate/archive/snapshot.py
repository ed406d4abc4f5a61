"""Reading every object of a workspace as it was at one revision of its shard."""

import asyncio
from collections.abc import AsyncIterator, Callable, Mapping
from functools import partial
from urllib.parse import urlencode

import msgspec

from proxy.api.decoding import decode
from proxy.api.objects import BINDINGS, Resource
from proxy.client.backend import Backend, BackendError
from proxy.client.retry import with_retries
from proxy.client.served_kinds import bound_resources, discover
from proxy.client.tasks import for_each, together
from proxy.client.timeouts import RequestTimeout
from routing.apierrors import StatusError
from routing.requestinfo import CRDS
from vwgate.archive import kinds
from vwgate.archive.layout import MAX_OBJECT_BYTES
from vwgate.archive.raw_json import elements_of, fields_of
from vwgate.errors import UserError

_LISTS_AT_ONCE = 3
_PAGE_SECONDS = 60.0
_PAGE_BYTES = 3 * 2**19
_MAX_PAGE_BYTES = 8 * 2**20
_FIRST_LIMIT, _MAX_LIMIT = 100, 1000


class StaleRevisionError(UserError):
    """The revision was compacted, or one of its APIs has been removed since. A later revision may be readable."""


def next_limit(objects: int, size: int) -> int:
    """How many objects to ask for, after a page of so many that had this size."""
    return max(1, min(_MAX_LIMIT, _PAGE_BYTES * objects // size))


async def current_revision(backend: Backend, prefix: str) -> str:
    answer = await with_retries(partial(backend.read, f"{prefix}/api/v1/namespaces?limit=1"))
    return str(answer["metadata"]["resourceVersion"])


class Snapshot:
    def __init__(self, backend: Backend, prefix: str, revision: str) -> None:
        self._backend = backend
        self._prefix = prefix
        self._revision = revision

    async def read(
        self,
        take: Callable[[Resource, list[bytes]], None],
        *,
        only: Callable[[Resource], bool] = lambda _: True,
        discovered: Mapping[str, list[Resource]] | None = None,
    ) -> None:
        """Calls `take` with each page, one at a time and in a thread, while the next pages are fetched.

        CRDs and APIBindings are read whatever `only` says.
        """
        discovered = discovered or await self._discover()
        resources = {name: versions[0] for name, versions in discovered.items()}
        for definer in [resources.pop(name) for name in (CRDS, BINDINGS) if name in resources]:
            async for page in self.pages(definer):
                await asyncio.to_thread(take, definer, page)
                for raw in page:
                    resources |= {str(found): found for found in kinds.defined_by(definer, raw, discovered)}
        pages: asyncio.Queue[tuple[Resource, list[bytes]] | None] = asyncio.Queue(1)

        async def fetch(resource: Resource) -> None:
            async for page in self.pages(resource):
                await pages.put((resource, page))

        async def fetch_all() -> None:
            await for_each(filter(only, filter(kinds.is_stored, resources.values())), fetch, _LISTS_AT_ONCE)
            await pages.put(None)

        async def take_all() -> None:
            while fetched := await pages.get():
                await asyncio.to_thread(take, *fetched)

        await together(fetch_all(), take_all())

    async def _discover(self) -> dict[str, list[Resource]]:
        async def discover_all() -> dict[str, list[Resource]]:
            found = await discover(self._backend, self._prefix, {"list"})
            bound = await bound_resources(self._backend, self._prefix, found.resources) if found.unread else {}
            # kcp asks another server about these groups. Whatever this workspace stores of them, its definitions show.
            elsewhere = {one.group for provided in bound.values() for one in provided if not kinds.is_stored(one)}
            for version, error in found.unread.items():
                if version.rpartition("/")[0] not in elsewhere:
                    raise BackendError(error.code, f"cannot read the API group {version}: {error}") from error
            return found.versions

        discovered = await with_retries(discover_all)
        kinds.require_complete(discovered)
        return discovered

    async def pages(self, resource: Resource, accept: str = "application/json") -> AsyncIterator[list[bytes]]:
        """Each is of a bounded size, however large the objects are. Without a revision, the list is most recent."""
        exact = {"resourceVersion": self._revision, "resourceVersionMatch": "Exact"}
        position, limit = exact if self._revision else {}, _FIRST_LIMIT
        while True:
            target = f"{self._prefix}{resource.path()}?{urlencode({**position, 'limit': limit})}"
            try:
                body = await with_retries(
                    partial(self._fetch, target, accept, MAX_OBJECT_BYTES if limit == 1 else _MAX_PAGE_BYTES)
                )
                if body is None and limit > 1:
                    limit = max(1, limit // 8)
                    continue
                if body is None:
                    raise UserError(f"one of the {resource} is larger than an archive allows")
                size, fields = len(body), fields_of(body)
                meta = decode(fields.get("metadata", b"{}"))
                objects = elements_of(fields.get("rows") or fields.get("items", b""))
                if "rows" in fields:  # of a Table
                    objects = [fields_of(row).get("object", b"") for row in objects]
            except (StatusError, msgspec.DecodeError) as error:
                stale = isinstance(error, BackendError) and error.code in (404, 410)
                raise (StaleRevisionError if stale else UserError)(f"cannot list {resource}: {error}") from error
            del body, fields
            # A resource that is not stored, such as componentstatuses, has no version at all.
            if self._revision and meta.get("resourceVersion", self._revision) != self._revision:
                raise UserError(f"{resource} cannot be listed at revision {self._revision}, as an archive needs")
            if objects:
                yield objects
            if not meta.get("continue"):
                return
            position, limit = {"continue": meta["continue"]}, next_limit(len(objects), size)

    async def _fetch(self, target: str, accept: str, most: int) -> bytes | None:
        """None if the answer has more than `most` bytes."""
        parts, size = [], 0
        try:
            async with RequestTimeout(_PAGE_SECONDS):
                with await self._backend.stream(target, accept) as response:
                    while part := await response.read():
                        parts.append(part)
                        if (size := size + len(part)) > most:
                            return None
        except OSError as error:
            raise self._backend.unreachable(error) from error
        return b"".join(parts)
