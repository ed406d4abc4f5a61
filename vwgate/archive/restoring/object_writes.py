"""The requests with which a restore reads and writes the objects of one workspace."""

import asyncio
from collections import defaultdict
from collections.abc import Awaitable, Callable, Mapping, Sequence
from functools import partial
from typing import Any
from urllib.parse import quote

import msgspec

from authz.patches import APPLY, JSON_PATCH, MERGE
from proxy.api import kcp
from proxy.api.objects import BINDINGS, Resource
from proxy.client import pager
from proxy.client.backend import Backend, BackendError
from proxy.client.refusals import ignoring
from proxy.client.retry import is_temporary, poll, with_retries
from vwgate.archive.kinds import Doc
from vwgate.archive.restoring import rewriting
from vwgate.archive.restoring.field_managers import (
    OWN_MANAGER,
    FieldManager,
    applier_name,
    managers_to_write,
    writer_name,
)
from vwgate.archive.restoring.rewriting import Draft, meta_of

OUTAGE = (401, 429, 502, 503, 504)

_JSON = "application/json"
_WRITE_SECONDS = 60.0
_SERVED_SECONDS = 10.0  # for the server's caches to learn of an API that it has called ready


async def read_or_none(backend: Backend, target: str) -> bytes | None:
    try:
        return await with_retries(partial(backend.call, "GET", target))
    except BackendError as error:
        if error.code != 404:
            raise
        return None


async def write_once(
    write: Callable[[], Awaitable[bytes]], read: Callable[[], Awaitable[bytes | None]], also: tuple[int, ...] = ()
) -> tuple[bytes, bool]:
    """The object after a write that was repeated until it had an answer, and whether the write may have made it.

    An attempt whose answer was lost may have succeeded, and the next is then refused. Admission can refuse it before
    the name is found to be taken, so any refusal is checked against the object.
    """
    unanswered = False

    def retriable(error: Exception) -> bool:
        nonlocal unanswered
        unanswered |= getattr(error, "code", 0) >= 500
        return is_temporary(error, also)

    try:
        return await with_retries(write, retriable), True
    except BackendError as error:
        if error.code not in OUTAGE and (live := await read()):
            return live, unanswered
        raise


class ObjectWrites:
    def __init__(self, backend: Backend, cluster: str, timeout: float) -> None:
        self._backend = backend
        self._prefix = kcp.prefix_of(cluster)
        self._timeout = timeout
        self._probes: defaultdict[Resource, asyncio.Lock] = defaultdict(asyncio.Lock)
        self._unserved: dict[Resource, str] = {}  # why, or nothing for one that is served

    def target(self, resource: Resource, namespace: str = "", name: str = "") -> str:
        return self._prefix + resource.path(namespace, name)

    async def get(self, target: str) -> bytes | None:
        return await read_or_none(self._backend, target)

    async def bindings(self, resource: Resource) -> dict[tuple[str, str], str]:
        """Their names, by their exports."""
        listed = await with_retries(partial(pager.items, self._backend, self.target(resource), msgspec.Raw))
        return {rewriting.export_of(raw): meta_of(raw).name for raw in map(bytes, listed)}

    async def create(self, resource: Resource, draft: Draft, owners: list[Doc]) -> tuple[bytes, bool]:
        """The live object, and whether this made it."""
        await self._await_resource(resource)
        body, target = draft.body(owners), self.target(resource, draft.meta.namespace, draft.meta.name)
        applier, read = applier_name(draft.managers, body), partial(self.get, target)

        async def post() -> bytes:
            # No stored object has version 1, so this apply can only create. It saves the write for the managers.
            with ignoring(400, 403, 404, 415, 422, 500):
                if applier:
                    return await self._send("PATCH", target, draft.body(owners, "1"), APPLY, applier)
            collection = self.target(resource, draft.meta.namespace)
            return await self._send("POST", collection, body, _JSON, writer_name(draft.managers))

        if str(resource) != BINDINGS:
            return await write_once(post, read)
        try:
            return await write_once(post, read, also=(403,))  # until kcp's cache has the export
        except BackendError as error:
            if error.code == 403 and (missing := await self._missing_export(resource, body)):
                raise BackendError(403, missing) from None
            raise

    async def replace(self, resource: Resource, target: str, draft: Draft) -> bytes:
        """Only if the object is still at the draft's resourceVersion."""
        try:
            return await with_retries(partial(self._send, "PUT", target, draft.whole(), _JSON, OWN_MANAGER))
        except BackendError as error:
            if error.code != 409:
                raise
        live = await self.get(target)
        drafts = (rewriting.draft_of(resource, raw, {}) for raw in (draft.whole(), live or draft.whole()))
        if live and not rewriting.differences(*drafts):  # as after an attempt whose answer was lost
            return live
        raise BackendError(409, "someone changed it during the restore; look at it, and run this again to overwrite it")

    async def set_status(self, target: str, status: bytes | None, by: str, version: str = "") -> bytes | None:
        """Replaces it whole, since a merge would keep the schema's defaults. None if it is an ordinary field."""
        steps: list[dict[str, Any]] = [{"op": "add", "path": "/status", "value": msgspec.Raw(status or b"{}")}]
        steps += [{"op": "remove", "path": "/status"}] * (status is None)
        steps += [{"op": "replace", "path": "/metadata/resourceVersion", "value": version}] * bool(version)
        patch = msgspec.json.encode(steps)
        try:
            return await with_retries(partial(self._send, "PATCH", f"{target}/status", patch, JSON_PATCH, by))
        except BackendError as error:
            if error.code != 404:
                raise BackendError(error.code, f"its status: {error.message}") from None
            return None

    async def set_managers(
        self, target: str, live: bytes, archived: Sequence[FieldManager], owners: Mapping[str, str]
    ) -> None:
        def change(meta: rewriting.StoredMeta) -> dict[str, Any]:
            managers = managers_to_write(archived, meta.managed_fields or (), owners)
            return {} if managers is None else {"managedFields": managers or [{}]}  # an empty list would be ignored

        await self.edit_metadata(target, live, change)

    async def edit_metadata(
        self, target: str, live: bytes | None, change: Callable[[rewriting.StoredMeta], dict[str, Any]]
    ) -> bytes:
        """Writes what `change` makes of the latest metadata, and starts again if someone else was quicker."""

        async def attempt() -> bytes:
            nonlocal live
            latest, live = live or await self._backend.call("GET", target), None
            if not (changed := change(meta := meta_of(latest))):
                return latest
            patch = msgspec.json.encode({"metadata": changed | {"resourceVersion": meta.resource_version}})
            return await self._send("PATCH", target, patch, MERGE, OWN_MANAGER)

        return await with_retries(attempt, partial(is_temporary, also=(409,)))

    async def await_api(self, resource: Resource, target: str) -> bytes:
        serving = partial(rewriting.is_serving, resource)
        live: bytes = await poll(partial(self._backend.call, "GET", target), serving, self._timeout)
        if not serving(live):
            raise BackendError(408, f"it was not ready after {self._timeout:g} s; its conditions say why")
        return live

    async def _await_resource(self, resource: Resource) -> None:
        """Waits once for each resource, so that one that is not served does not cost a wait for each object."""
        async with self._probes[resource]:
            if resource not in self._unserved:
                target = f"{self.target(resource)}?limit=1"
                request = partial(self._backend.call, "GET", target, accept=kcp.METADATA_LIST)
                try:
                    await poll(request, bool, min(_SERVED_SECONDS, self._timeout))
                    self._unserved[resource] = ""
                except BackendError as error:
                    if error.code in OUTAGE:
                        raise
                    self._unserved[resource] = f"cannot use {resource} in version {resource.version}: {error}"
        if why := self._unserved[resource]:
            raise BackendError(404, why)

    async def _missing_export(self, bindings: Resource, binding: bytes) -> str:
        """kcp says "no permission to bind" also of an export that does not exist."""
        path, name = rewriting.export_of(binding)
        exports = bindings._replace(plural="apiexports")
        try:
            if await self.get((kcp.prefix_of(path) or self._prefix) + exports.path(name=name)):
                return ""
            unseen = ""
        except BackendError as error:
            if error.code != 403:  # which is also the answer for a workspace that does not exist
                raise
            unseen = ", or you may neither see nor bind it"
        return f"its APIExport {path}:{name} is missing{unseen}; restore its provider first, and run this again"

    def _send(self, method: str, target: str, body: bytes, content_type: str, manager: str) -> Awaitable[bytes]:
        target = f"{target}?fieldManager={quote(manager, safe='')}"
        return self._backend.call(method, target, body, content_type=content_type, timeout=_WRITE_SECONDS)
