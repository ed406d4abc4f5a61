"""A small JSON client for one kube-apiserver, and the errors that the stand-in gets and gives."""

import json
from collections.abc import AsyncIterator
from http import HTTPStatus
from typing import Any

import aiohttp

Doc = dict[str, Any]

JSON = "application/json"
MERGE_PATCH = "application/merge-patch+json"
_CALL_TIMEOUT = aiohttp.ClientTimeout(total=60)
_REASONS = {500: "InternalError", 504: "Timeout"}


class ApiError(Exception):
    def __init__(self, code: int, message: str, **details: str) -> None:
        super().__init__(message)
        self.code = code
        self.details = details

    def status(self) -> Doc:
        return {
            "apiVersion": "v1",
            "kind": "Status",
            "metadata": {},
            "status": "Failure",
            "code": self.code,
            "reason": _REASONS.get(self.code) or HTTPStatus(self.code).phrase.replace(" ", ""),
            "message": str(self),
            "details": self.details,
        }


def not_found(resource: str, group: str, name: str) -> ApiError:
    return ApiError(404, f'{resource}.{group} "{name}" not found', name=name, group=group, kind=resource)


def metadata_accept(kind: str) -> str:
    """Asks for PartialObjectMetadata or PartialObjectMetadataList."""
    return f"{JSON};as={kind};g=meta.k8s.io;v=v1"


class RestClient:
    """Every failure, a lost connection included, is an ApiError."""

    def __init__(self, session: aiohttp.ClientSession, url: str, token: str) -> None:
        self.session = session
        self.url = url
        self._authorization = {"Authorization": f"Bearer {token}"}

    async def call(
        self, method: str, path: str, body: Doc | bytes | None = None, *, content_type: str = JSON, accept: str = JSON
    ) -> Doc:
        """An answer that is not JSON, such as that of /readyz, gives an empty document."""
        data = json.dumps(body).encode() if isinstance(body, dict) else body
        headers = self._authorization | {"Accept": accept, "Content-Type": content_type}
        try:
            sending = self.session.request(method, self.url + path, data=data, headers=headers, timeout=_CALL_TIMEOUT)
            async with sending as response:
                await _require_success(response)
                answer = await response.read()
        except (aiohttp.ClientError, TimeoutError) as error:
            raise ApiError(503, f"{self.url} did not answer: {error!r}") from None
        return _parse(answer) if response.content_type == JSON else {}

    async def find(self, path: str) -> Doc | None:
        try:
            return await self.call("GET", path)
        except ApiError as error:
            if error.code != 404:
                raise
            return None

    async def create(self, collection: str, document: Doc) -> None:
        """An object that exists already is left as it is."""
        try:
            await self.call("POST", collection, document)
        except ApiError as error:
            if error.code != 409:
                raise

    async def delete(self, path: str) -> bool:
        """Returns whether the object existed."""
        try:
            await self.call("DELETE", path)
        except ApiError as error:
            if error.code != 404:
                raise
            return False
        return True

    async def update(self, path: str, seen: Doc, part: str, fields: Doc) -> bool:
        """Patches fields of metadata, spec or status if they differ, and returns whether it did.

        It fails with 409 if the object has changed since it was seen.
        """
        if not _differs(seen.get(part, {}), fields):
            return False
        patch: Doc = {"metadata": {"resourceVersion": seen["metadata"]["resourceVersion"]}}
        patch[part] = patch.get(part, {}) | fields
        await self.call("PATCH", f"{path}/status" if part == "status" else path, patch, content_type=MERGE_PATCH)
        return True

    async def watch(self, path: str, accept: str) -> AsyncIterator[Doc]:
        try:
            async with self.session.get(self.url + path, headers=self._authorization | {"Accept": accept}) as response:
                await _require_success(response)
                unfinished = b""
                async for data in response.content.iter_any():
                    *lines, unfinished = (unfinished + data).split(b"\n")
                    for line in lines:
                        yield _parse(line)
        except aiohttp.ClientError as error:
            raise ApiError(503, f"the watch of {self.url} broke: {error!r}") from None


async def _require_success(response: aiohttp.ClientResponse) -> None:
    if not response.ok:
        raise ApiError(response.status, await response.text())


def _parse(data: bytes) -> Doc:
    document: Doc = json.loads(data)
    return document


def _differs(current: Any, patch: Any) -> bool:
    """Whether a merge patch would change a value."""
    if isinstance(patch, dict):
        return any(_differs((current or {}).get(key), value) for key, value in patch.items())
    return bool(current != patch)
