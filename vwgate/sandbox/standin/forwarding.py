"""Sends a request on to a kube-apiserver with the caller's own credentials, and streams the answer back."""

import re
from collections.abc import AsyncIterator

import aiohttp
from aiohttp import web
from multidict import CIMultiDict
from yarl import URL

from vwgate.sandbox.standin.rest import RestClient

_HOP_BY_HOP = ("host", "connection", "content-length", "transfer-encoding", "keep-alive", "expect")
_NAMESPACE = re.compile(rb'("name": ?"cluster"),\s*"namespace": ?"[^"]*"')


async def forward(
    request: web.BaseRequest, server: RestClient, path: str, body: bytes, *, hide_namespace: bool = False
) -> web.StreamResponse:
    """A shard's LogicalClusters have a namespace and kcp's do not. `hide_namespace` takes it out of the answer."""
    dropped = (*_HOP_BY_HOP, "accept-encoding") if hide_namespace else _HOP_BY_HOP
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
            async for data in _without_namespace(answer.content) if hide_namespace else answer.content.iter_any():
                await response.write(data)
        except (aiohttp.ClientError, ConnectionError):
            if request.transport:
                request.transport.abort()
    return response


async def _without_namespace(content: aiohttp.StreamReader) -> AsyncIterator[bytes]:
    """Whole documents only, so that a match is never split between two reads."""
    pending = bytearray()
    async for data in content.iter_any():
        pending += data
        if (end := pending.rfind(b"}\n", max(len(pending) - len(data) - 1, 0))) >= 0:
            yield _NAMESPACE.sub(rb"\1", pending[: end + 2])
            del pending[: end + 2]
    yield _NAMESPACE.sub(rb"\1", pending)
