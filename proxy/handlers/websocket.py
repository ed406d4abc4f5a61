"""A watch of LogicalClusters over a WebSocket. The gateway serves it itself, so the same filter applies."""

import asyncio
import math
from contextlib import suppress
from typing import Any

from aiohttp import web

from authz.authentication import offered_protocols
from proxy.http.call import Call
from routing.apierrors import StatusError

_MAX_MESSAGE = 64 * 1024  # from the client, whose messages mean nothing


class EventSocket(web.WebSocketResponse):
    """Sends each line that is written to it as one text message, as Kubernetes sends each event."""

    _listening: asyncio.Task[None] | None = None

    def __init__(self, call: Call) -> None:
        protocols = offered_protocols(call.request.headers)
        super().__init__(protocols=protocols, compress=False, max_msg_size=_MAX_MESSAGE, timeout=1)

    async def open(self, call: Call) -> None:
        if not self.can_prepare(call.request):
            raise StatusError(400, "the WebSocket handshake is not valid; send a Sec-WebSocket-Key, and version 13")
        call.context.stream = self
        call.context.stamp(self)
        await self.prepare(call.request)
        call.deadline = math.inf
        self._listening = asyncio.get_running_loop().create_task(self._listen())

    async def _listen(self) -> None:
        """Reading is what answers a ping or a close."""
        with suppress(ConnectionError):
            async for _ in self:
                await asyncio.sleep(0)

    def stop_listening(self) -> None:
        if self._listening:
            self._listening.cancel()

    async def write(self, data: Any) -> None:
        for line in bytes(data).splitlines(keepends=True):
            await self.send_frame(line, web.WSMsgType.TEXT)
