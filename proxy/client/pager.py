"""Reading a list from the API server, a page at a time."""

import asyncio
from collections.abc import AsyncIterator
from typing import Generic, TypeVar
from urllib.parse import urlencode

import msgspec

from proxy.api.decoding import prune
from proxy.api.kcp import TENANCY_EXPORT
from proxy.client.backend import Backend, BackendError
from routing.apierrors import unavailable

_PAGE_SECONDS = 60.0

T = TypeVar("T")


class _ListMeta(msgspec.Struct, rename="camel"):
    resource_version: str = "0"
    token: str = msgspec.field(default="", name="continue")


class Page(msgspec.Struct, Generic[T]):
    metadata: _ListMeta
    items: list[T] | None = None

    @property
    def version(self) -> int:
        return int(self.metadata.resource_version)


async def pages(
    backend: Backend, path: str, item: type[T], *, accept: str = "application/json", limit: int = 500, **query: str
) -> AsyncIterator[Page[T]]:
    """A most-recent list. Pages keep each step from using much memory or blocking the event loop for long."""
    while True:
        target = f"{path}?{urlencode({'limit': limit, **query})}"
        answer = await backend.call("GET", target, accept=accept, timeout=_PAGE_SECONDS)
        try:
            page = await _decode_page(answer, Page[item])  # type: ignore[valid-type]
        except (msgspec.DecodeError, UnicodeDecodeError) as error:
            raise unavailable(
                f"{backend.name} did not answer with a Kubernetes list ({error}); check its URL"
            ) from None
        yield page
        if not page.metadata.token:
            return
        query["continue"] = page.metadata.token


async def items(
    backend: Backend, path: str, item: type[T], *, accept: str = "application/json", **query: str
) -> list[T]:
    return [
        found
        async for page in pages(backend, path, item, accept=accept, limit=500, **query)
        for found in page.items or ()
    ]


async def _decode_page(answer: bytes, kind: type[Page[T]]) -> Page[T]:
    try:
        return msgspec.json.decode(answer, type=kind)
    except RecursionError:  # pruning a whole page is slow, so it is done off the event loop
        return msgspec.json.decode(await asyncio.to_thread(prune, answer), type=kind)


async def tenancy_identity(root: Backend) -> str:
    """The suffix that a wildcard list of Workspaces or WorkspaceTypes needs. It keeps out tenants' look-alike APIs."""
    export = await root.read(TENANCY_EXPORT)
    if identity := export.get("status", {}).get("identityHash"):
        return f":{identity}"
    raise BackendError(503, "APIExport tenancy.kcp.io has no identity yet; wait until kcp is ready")
