"""Joins a client's connection to the backend's, once the backend has agreed to a WebSocket or SPDY upgrade."""

import asyncio
import math

from aiohttp import web
from multidict import CIMultiDict

from authz.authentication import offered_protocols
from proxy.client.connection import Response
from proxy.http.call import Call

_HANDSHAKE = frozenset(
    {"origin", "sec-websocket-extensions", "sec-websocket-key", "sec-websocket-version", "x-stream-protocol-version"}
)


def handshake_headers(call: Call) -> list[tuple[str, str]]:
    headers = call.request.headers
    relayed = [(name, value) for name, value in headers.items() if name.lower() in _HANDSHAKE]
    if protocols := offered_protocols(headers):
        relayed.append(("Sec-WebSocket-Protocol", ", ".join(protocols)))
    return [("Connection", "Upgrade"), ("Upgrade", call.context.upgrade), *relayed]


class _Switched(web.StreamResponse):
    """Its head is written to the connection by `join`, and after that the connection no longer speaks HTTP."""

    async def prepare(self, request: web.BaseRequest) -> None: ...

    async def write_eof(self, data: bytes = b"") -> None: ...


class _Pipe(asyncio.Protocol):
    """Stands in for a connection's protocol, and writes what arrives to the peer. A slow reader pauses the writer."""

    def __init__(self, own: asyncio.Transport, peer: asyncio.Transport, ended: asyncio.Event) -> None:
        self._peer, self._ended = peer, ended
        self._replaced = own.get_protocol()
        own.set_protocol(self)
        own.resume_reading()

    def data_received(self, data: bytes) -> None:
        if not self._peer.is_closing():
            self._peer.write(data)

    def pause_writing(self) -> None:
        if not self._peer.is_closing():
            self._peer.pause_reading()

    def resume_writing(self) -> None:
        if not self._peer.is_closing():
            self._peer.resume_reading()

    def connection_lost(self, exc: Exception | None) -> None:
        self._ended.set()
        self._replaced.connection_lost(exc)


async def join(call: Call, response: Response, headers: CIMultiDict[str]) -> web.StreamResponse:
    """Returns when either side closes. The supervisor ends a tunnel as it ends a watch."""
    client = call.request.transport
    backend, early = response.detach()
    ended = asyncio.Event()
    try:
        call.context.stream = stream = _Switched(status=101, headers=headers)
        call.context.stamp(stream)
        stream.headers.update({"Connection": "Upgrade", "Upgrade": call.context.upgrade})
        if client is None or client.is_closing():
            return stream
        lines = "".join(f"{name}: {value}\r\n" for name, value in stream.headers.items())
        _Pipe(client, backend, ended)
        client.write(f"HTTP/1.1 101 Switching Protocols\r\n{lines}\r\n".encode() + early)
        call.is_watch, call.deadline = True, math.inf
        call.on_tunnel()
        if not backend.is_closing():
            _Pipe(backend, client, ended)
            await ended.wait()
        return stream
    finally:
        # Each first sends what it has been given.
        backend.close()
        if client:
            client.close()
