"""Sends a request on to a kube-apiserver with the caller's own credentials, and streams the answer back."""

import json
import re
from collections.abc import AsyncIterator, Callable

import aiohttp
from aiohttp import web
from multidict import CIMultiDict
from yarl import URL

from vwgate.sandbox.standin.rest import RestClient
from vwgate.sandbox.standin.wellknown import ROOT

_HOP_BY_HOP = ("host", "connection", "content-length", "transfer-encoding", "keep-alive", "expect")
_NAMESPACE = re.compile(rb'("name": ?"cluster"),\s*"namespace": ?"[^"]*"')

Edit = Callable[[aiohttp.StreamReader], AsyncIterator[bytes]]


async def forward(
    request: web.BaseRequest, server: RestClient, path: str, body: bytes, edit: Edit | None = None
) -> web.StreamResponse:
    """`edit` turns the answer's body into what kcp would send."""
    dropped = (*_HOP_BY_HOP, "accept-encoding") if edit else _HOP_BY_HOP
    headers = CIMultiDict((name, value) for name, value in request.headers.items() if name.lower() not in dropped)
    _, mark, query = request.raw_path.partition("?")
    url = URL(server.url + path + mark + query, encoded=True)
    sending = server.session.request(request.method, url, headers=headers, data=body or None, allow_redirects=False)
    async with sending as answer:
        headers = CIMultiDict(
            (name, value) for name, value in answer.headers.items() if name.lower() not in _HOP_BY_HOP
        )
        response = web.StreamResponse(status=answer.status, headers=headers)
        await response.prepare(request)
        try:
            async for data in edit(answer.content) if edit else answer.content.iter_any():
                await response.write(data)
        except (aiohttp.ClientError, ConnectionError):
            if request.transport:
                request.transport.abort()
    return response


async def with_account_cluster(content: aiohttp.StreamReader) -> AsyncIterator[bytes]:
    """kcp adds a service account's cluster to its extras. This is for the answer to a review in root."""
    answer = await content.read()
    if answer.startswith(b"{") and isinstance(status := (review := json.loads(answer)).get("status"), dict):
        user = status.get("user") or status.get("userInfo") or {}
        if user.get("username", "").startswith("system:serviceaccount:"):
            user.setdefault("extra", {}).setdefault("authentication.kcp.io/cluster-name", [ROOT])
            answer = json.dumps(review).encode()
    yield answer


async def without_namespace(content: aiohttp.StreamReader) -> AsyncIterator[bytes]:
    """A shard's LogicalClusters have a namespace and kcp's do not.

    Whole documents only, so that a match is never split between two reads.
    """
    pending = bytearray()
    async for data in content.iter_any():
        pending += data
        if (end := pending.rfind(b"}\n", max(len(pending) - len(data) - 1, 0))) >= 0:
            yield _NAMESPACE.sub(rb"\1", pending[: end + 2])
            del pending[: end + 2]
    yield _NAMESPACE.sub(rb"\1", pending)
