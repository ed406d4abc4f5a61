"""One request on its way through the chain: what is known about it, its body, and its streamed answer."""

import math
import random
import time
from collections.abc import AsyncIterator, Awaitable, Callable, Mapping

from aiohttp import web

from authz.documents import MAX_BODY
from authz.users import User
from routing.apierrors import StatusError
from routing.route import Route

STALL_SECONDS = 10.0  # for which a watcher may leave its events unread
JSON = {"Content-Type": "application/json", "Cache-Control": "no-cache, private"}

Check = Callable[[], Awaitable[None]]


class Call:
    route: Route  # the chain sets these two as it learns them
    user: User

    def __init__(self, request: web.BaseRequest, timeout: float) -> None:
        self.request = request
        self.timeout = timeout
        self.id = f"{random.getrandbits(128):032x}"
        self.started = time.monotonic()
        self.acted_as: User | None = None
        self.notes: dict[str, str] = {}  # for the audit log
        self.stream: web.StreamResponse | None = None
        # The supervisor ends a call that passes its deadline, or whose checks stop passing.
        self.deadline = math.inf
        self.content_check: Check | None = None

    @property
    def is_watch(self) -> bool:
        return self.route.info.verb == "watch"

    @property
    def loggable_path(self) -> str:
        """Without the query, which could hold a token, and without the webhook's secret."""
        return "".join(self.request.raw_path.partition("?")[0].partition("/vwgate/admission")[:2])

    async def chunks(self) -> AsyncIterator[bytes]:
        if self.request.headers.get("Expect", "").lower() == "100-continue":
            await self.request.writer.write(b"HTTP/1.1 100 Continue\r\n\r\n")
            self.request.writer.output_size = 0
        size = 0
        try:
            async for chunk in self.request.content.iter_any():
                check_size(size := size + len(chunk))
                yield chunk
        except (web.RequestPayloadError, ConnectionError):
            raise StatusError(400, "the body is cut short or badly framed; send it again") from None

    async def body(self) -> bytes:
        return b"".join([chunk async for chunk in self.chunks()])

    async def start(self, status: int, headers: Mapping[str, str]) -> None:
        """Sends the headers at once, since a quiet watch has nothing to push them out."""
        self.stream = web.StreamResponse(status=status, headers=headers)
        self.stamp(self.stream)
        await self.stream.prepare(self.request)
        self._rest()

    async def write(self, data: bytes) -> None:
        assert self.stream is not None
        self.deadline = time.monotonic() + (STALL_SECONDS if self.is_watch else self.timeout)
        await self.stream.write(data)
        self._rest()

    def stamp(self, response: web.StreamResponse) -> None:
        response.headers.update((("Audit-Id", self.id), ("Server", "vwgate")))

    def abort(self) -> None:
        if self.request.transport is not None:
            self.request.transport.abort()

    def _rest(self) -> None:
        self.deadline = math.inf if self.is_watch else time.monotonic() + self.timeout


def check_size(size: int) -> None:
    if size > MAX_BODY:
        raise StatusError(413, f"a request body may have {MAX_BODY} bytes; send a smaller one")


Handler = Callable[[Call], Awaitable[web.StreamResponse]]
# Sees the whole body before the backend can act on it, and refuses by raising.
Inspector = Callable[[bytes], Awaitable[None]]
