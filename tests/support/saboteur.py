"""A proxy between a gateway and a real backend, which records what passes and injects faults."""

import asyncio
import ssl
import threading
from collections import namedtuple

import aiohttp
from aiohttp import web
from multidict import CIMultiDict
from yarl import URL

from vwgate.sandbox.processes import free_port

Seen = namedtuple("Seen", "method target headers body")
_HOP_BY_HOP = ("host", "connection", "content-length", "transfer-encoding")


class Saboteur:
    """`faults` maps a piece of a target to an async function that may answer in the backend's place."""

    def __init__(self, box, backend=None, base_path=""):
        self.port = free_port()
        self.url = f"https://127.0.0.1:{self.port}{base_path}"
        self.seen, self.faults, self.open = [], {}, {}
        self._box, self._backend, self._base_path = box, backend or box.shards[0], base_path
        self._stalled = set()
        self._loop = asyncio.new_event_loop()
        threading.Thread(target=self._loop.run_forever, daemon=True).start()
        self._do(self._start())

    def sent(self, piece):
        return [seen for seen in self.seen if piece in seen.target]

    def answer(self, piece, status, **options):
        async def fault(_request):
            return web.Response(status=status, **options)

        self.faults[piece] = fault

    def answer_bytes(self, piece, text):
        """An answer that no HTTP library would write. The connection closes after it."""

        async def fault(request):
            request.transport.write(text.encode())
            request.transport.close()
            return web.Response()

        self.faults[piece] = fault

    def stall(self):
        """Every connection that is open now goes silent without closing."""
        self._stalled = set(self._server.connections)

    def cut(self):
        """Returns the connections that it has cut."""
        return self._do(self._cut())

    def close(self):
        self._do(self._stop())
        self._loop.call_soon_threadsafe(self._loop.stop)

    def _do(self, job):
        return asyncio.run_coroutine_threadsafe(job, self._loop).result()

    async def _start(self):
        tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        tls.load_cert_chain(self._box.directory / "tls.crt", self._box.directory / "tls.key")
        limits = {"max_field_size": 2**20, "max_headers": 4096, "auto_decompress": False}
        self._session = aiohttp.ClientSession(
            connector=aiohttp.TCPConnector(ssl=ssl.create_default_context(cafile=self._box.ca), limit=0),
            timeout=aiohttp.ClientTimeout(),
            skip_auto_headers=("Accept", "Accept-Encoding", "Content-Type", "User-Agent"),
            **limits,
        )
        self._server = web.Server(self._handle, handler_cancellation=True, access_log=None, **limits)
        self._listener = await self._loop.create_server(self._server, "127.0.0.1", self.port, ssl=tls)

    async def _cut(self):
        for connection in (connections := self._server.connections):
            connection.transport and connection.transport.abort()
        await asyncio.sleep(0)  # the sockets close in the loop's next turn
        return connections

    async def _stop(self):
        self._listener.close()
        await self._server.shutdown(0.01)
        await self._session.close()

    async def _handle(self, request):
        seen = Seen(request.method, request.raw_path, CIMultiDict(request.headers), await request.content.read())
        self.seen.append(seen)
        self.open[id(request)] = seen
        try:
            await self._unless_stalled(request)
            for piece, fault in [*self.faults.items()]:
                if piece in request.raw_path and (response := await fault(request)) is not None:
                    return response
            if not request.raw_path.startswith(self._base_path + "/"):
                return web.Response(status=404)
            return await self.forward(request, seen)
        except (aiohttp.ClientError, ConnectionError):
            request.transport and request.transport.abort()
            return web.Response(status=502)
        finally:
            del self.open[id(request)]

    async def _unless_stalled(self, request):
        if request.protocol in self._stalled:
            await asyncio.Event().wait()

    async def forward(self, request, seen):
        url = URL(self._backend + seen.target.removeprefix(self._base_path), encoded=True)
        sending = self._session.request(
            seen.method, url, headers=_onward(seen.headers), data=seen.body or None, allow_redirects=False
        )
        async with sending as answer:
            response = web.StreamResponse(status=answer.status, headers=_onward(answer.headers))
            await response.prepare(request)
            async for data in answer.content.iter_any():
                await self._unless_stalled(request)
                await response.write(data)
        await self._unless_stalled(request)
        return response


def _onward(headers):
    return CIMultiDict((name, value) for name, value in headers.items() if name.lower() not in _HOP_BY_HOP)
