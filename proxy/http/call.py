"""One request on its way through the chain: what is known about it, its body, and its streamed answer."""

import asyncio
import json
import math
import random
import time
from collections.abc import AsyncIterator, Awaitable, Callable, Coroutine, Mapping
from typing import Any, TypeVar

from aiohttp import web

from authz.documents import MAX_BODY
from authz.users import User
from routing.apierrors import StatusError
from routing.route import Route

# A watch whose client reads nothing for this long is closed.
STALL_SECONDS = 10.0
JSON = {"Content-Type": "application/json", "Cache-Control": "no-cache, private"}

T = TypeVar("T")
Check = Callable[[], Awaitable[None]]


class RequestContext:
    """What the logs record about a request. The chain learns its route and user in turn, and may refuse it before."""

    def __init__(self, request: web.BaseRequest) -> None:
        self.request = request
        self.id = f"{random.getrandbits(128):032x}"
        self.started = time.monotonic()
        self.route: Route | None = None
        self.user: User | None = None
        self.upgrade = ""  # the protocol that the client asks to switch to, if this route can
        self.acted_as: User | None = None
        self.notes: dict[str, str] = {}  # the audit event's annotations
        self.on_success: Callable[[], None] | None = None  # for a relayed DELETE, which kcp may yet refuse
        self.warning = ""  # for the client, if the request succeeds
        self.stream: web.StreamResponse | None = None  # the answer, once its headers have been sent

    @property
    def is_watch(self) -> bool:
        return self.route is not None and self.route.info.verb == "watch"

    @property
    def loggable_path(self) -> str:
        """Without the query, which could hold a token, and without the webhook's secret."""
        return "".join(self.request.raw_path.partition("?")[0].partition("/vwgate/admission")[:2])

    def stamp(self, response: web.StreamResponse) -> None:
        response.headers.update((("Audit-Id", self.id), ("Server", "vwgate")))
        if self.warning and response.status < 300:
            response.headers.add("Warning", f"299 - {json.dumps(self.warning)}")

    def abort(self) -> None:
        if self.request.transport is not None:
            self.request.transport.abort()


class Call:
    """A request whose route has been parsed and whose user is known. Handlers get this."""

    on_tunnel: Callable[[], None]  # only for an upgrade; it frees the place that the handshake took

    def __init__(self, context: RequestContext, route: Route, user: User, timeout: float) -> None:
        self.context = context
        self.request = context.request
        self.started = context.started
        self.route = route
        self.user = user
        self.timeout = timeout
        self.is_watch = context.is_watch
        # The supervisor ends a call that passes its deadline, or whose checks stop passing.
        self.deadline = math.inf
        self.content_check: Check | None = None

    @property
    def stream(self) -> web.StreamResponse | None:
        return self.context.stream

    async def uninterrupted(self, job: Coroutine[Any, Any, T]) -> T:
        """Finishes the job even if the client leaves meanwhile, so that a write and its audit note are never parted."""
        task, cancelled = asyncio.get_running_loop().create_task(job), None
        while not task.done():
            try:
                await asyncio.wait([task])
            except asyncio.CancelledError as error:
                cancelled = error
        if cancelled:
            raise cancelled from task.exception()
        return task.result()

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
        """Sends the headers now. A quiet watch may have no event that would send them for a long time."""
        self.context.stream = stream = web.StreamResponse(status=status, headers=headers)
        self.context.stamp(stream)
        await stream.prepare(self.request)
        self._set_idle_deadline()

    async def write(self, data: bytes) -> None:
        assert self.stream is not None
        self.deadline = time.monotonic() + (STALL_SECONDS if self.is_watch else self.timeout)
        await self.stream.write(data)
        self._set_idle_deadline()

    def _set_idle_deadline(self) -> None:
        self.deadline = math.inf if self.is_watch else time.monotonic() + self.timeout


def check_size(size: int) -> None:
    if size > MAX_BODY:
        raise StatusError(413, f"a request body may have {MAX_BODY} bytes; send a smaller one")


Handler = Callable[[Call], Awaitable[web.StreamResponse]]
# Gets a request's whole body before kcp can act on it, and refuses the request by raising.
Inspector = Callable[[bytes], Awaitable[None]]
