"""Streams a request to the backend as a chosen user, and the answer back, byte for byte."""

from collections.abc import AsyncIterator, Awaitable, Callable, Sequence

from aiohttp import web
from multidict import CIMultiDict

from authz.users import User
from proxy.client.backend import Backend, Body
from proxy.client.connection import Response
from proxy.handlers import tunnel
from proxy.http.call import Call, Inspector
from proxy.http.listener import WholeResponse
from routing.apierrors import StatusError, unavailable

# Only these headers are relayed. A list of headers to drop could miss one that kcp takes for an identity.
_REQUEST_HEADERS = frozenset(
    {
        "accept",
        "accept-encoding",
        "accept-language",
        "cache-control",
        "content-encoding",
        "content-type",
        "if-match",
        "if-modified-since",
        "if-none-match",
        "if-range",
        "if-unmodified-since",
        "kubectl-command",
        "kubectl-session",
        "range",
        "traceparent",
        "tracestate",
        "user-agent",
    }
)
_DROPPED = frozenset(
    {
        *(b"connection", b"keep-alive", b"proxy-authenticate", b"trailer", b"transfer-encoding", b"upgrade"),
        *(b"audit-id", b"server"),  # the gateway gives its own
        b"set-cookie",
    }
)
_DROPPED_AND_LENGTH = _DROPPED | {b"content-length"}

# Gives the inspector for a request to a cluster as a user, if it needs one.
Screen = Callable[[Call, Backend, str, User], Awaitable[Inspector | None]]


async def send(
    call: Call, backend: Backend, cluster: str, user: User, inspectors: Sequence[Inspector] = ()
) -> Response:
    request = call.request
    headers = [(name, value) for name, value in request.headers.items() if name.lower() in _REQUEST_HEADERS]
    headers.append(("Audit-Id", call.context.id))
    if request.remote:
        headers.append(("X-Forwarded-For", request.remote))
    if upgrade := call.context.upgrade:
        headers += tunnel.handshake_headers(call)

    body: Body
    # Usually the whole body has arrived with the headers.
    if request.content.is_eof():
        body = await call.body() if request.body_exists else b""
        for inspect in inspectors:
            await inspect(body)
    else:
        body = _inspected(call.chunks(), inspectors) if inspectors else call.chunks()
    call.context.acted_as = user
    route = call.route
    response = await backend.relay(user, route.method, route.target(cluster), headers, body, upgrade)
    if response.status == 301 and route.method in ("GET", "HEAD") and "openapi" in route.segments:
        # The schema has changed since the client learned its hash. kcp's Location lacks the cluster, so it is of no
        # use, and it is never read. Without a hash, the same path gives the current schema.
        response.close()
        return await backend.relay(user, route.method, route.target(cluster).partition("?")[0], headers)
    return response


async def _inspected(chunks: AsyncIterator[bytes], inspectors: Sequence[Inspector]) -> AsyncIterator[bytes]:
    seen = []
    async for chunk in chunks:
        seen.append(chunk)
        yield chunk
    for inspect in inspectors:
        await inspect(b"".join(seen))


async def answer(call: Call, backend: Backend, response: Response) -> web.StreamResponse:
    with response:
        if response.status == 401:
            raise unavailable(f"{backend.name} refused the gateway's own credential; its operator must renew it")
        if 300 <= response.status < 400 and response.status != 304:
            raise StatusError(502, f"{backend.name} answered with a redirect, which is not followed; ask it directly")
        if response.complete:
            return _whole(response, bodiless=call.route.method == "HEAD" or response.status in (204, 304))
        headers = CIMultiDict(
            (name.decode(), value.decode(errors="replace"))
            for name, value in response.headers
            if name.lower() not in _DROPPED
        )
        if response.status == 101:
            return await tunnel.join(call, response, headers)
        try:
            await call.start(response.status, headers)
            while data := await response.read():
                await call.write(data)
        except ConnectionError:
            call.context.abort()  # so that the client cannot take a part for the whole
    assert call.stream is not None
    return call.stream


def _whole(response: Response, *, bodiless: bool) -> WholeResponse:
    """llhttp has refused any header that holds a line break, so the lines can go on as they came."""
    dropped = _DROPPED if bodiless else _DROPPED_AND_LENGTH
    fields = [field for field in response.headers if field[0].lower() not in dropped]
    if bodiless:
        return WholeResponse(response.status, fields, b"")
    body = response.take()
    return WholeResponse(response.status, [*fields, (b"Content-Length", b"%d" % len(body))], body)
