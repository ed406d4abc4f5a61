"""aiohttp's server, with kube-apiserver's limits on a request's head and a Status for every protocol error."""

import asyncio
from dataclasses import dataclass
from itertools import chain
from typing import Any, cast

import msgspec
import structlog
from aiohttp import EMPTY_PAYLOAD, HttpVersion11, StreamReader, web
from aiohttp.http_exceptions import LineTooLong

from proxy.http.anonymous import AnonymousConnections, Arrival
from proxy.http.call import JSON
from routing.apierrors import StatusError

MAX_HEAD = 1024 * 1024
MAX_HEADERS = 2048
HEAD_SECONDS = 32.0  # aiohttp closes a connection that has not sent a whole head within its keep-alive time
# If the connection closed while the client is still sending, the client could get a reset in place of the refusal.
_LINGER_SECONDS = 2.0

log = structlog.get_logger()


def error_response(error: StatusError) -> web.Response:
    retry = error.details.get("retryAfterSeconds")
    headers = JSON | ({"Retry-After": str(retry)} if retry else {})
    return web.Response(status=error.code, body=msgspec.json.encode(error.status()), headers=headers)


def _head_too_large() -> StatusError:
    return StatusError(431, f"a request may have {MAX_HEADERS} headers of {MAX_HEAD} bytes in all; send fewer")


class WholeResponse(web.StreamResponse):
    """An answer whose headers are bytes already. It goes out in one write, at a fraction of Response's cost."""

    def __init__(self, status: int, fields: list[tuple[bytes, bytes]], body: bytes) -> None:
        """`fields` must include Content-Length if there is a body. Headers that are set later are sent too."""
        super().__init__(status=status)
        self.fields, self.body = fields, body

    async def prepare(self, request: web.BaseRequest) -> None:
        head = f"HTTP/1.1 {self._status} {self._reason}\r\n"
        for name, value in self._headers.items():
            head += f"{name}: {value}\r\n"
        self._keep_alive = self._keep_alive is None and request.keep_alive and request.version == HttpVersion11
        if not self._keep_alive:
            head += "Connection: close\r\n"
        lines = b"".join([b"%b: %b\r\n" % field for field in self.fields])
        await request.writer.write_eof(b"%b%b\r\n%b" % (head.encode(), lines, self.body))

    async def write_eof(self, data: bytes = b"") -> None:
        """`prepare` has sent everything."""


class Listener(web.Server):
    authenticated = 0  # of the open connections

    def __call__(
        self, anonymous: AnonymousConnections | None = None, arrival: Arrival | None = None
    ) -> web.RequestHandler:
        handler = _RequestHandler(
            self,
            loop=asyncio.get_running_loop(),
            access_log=None,  # type: ignore[arg-type]
            auto_decompress=False,
            keepalive_timeout=HEAD_SECONDS,
            max_line_size=64 * 1024,
            max_field_size=MAX_HEAD,
            max_headers=MAX_HEADERS,
            lingering_time=_LINGER_SECONDS,
        )
        handler.tally = Tally(self, anonymous, arrival)
        return handler


@dataclass(slots=True)
class Tally:
    """Counts one connection: as anonymous until a request on it has authenticated, and then as authenticated."""

    listener: Listener
    anonymous: AnonymousConnections | None
    arrival: Arrival | None
    authenticated: bool = False

    def weigh(self, buffered: int) -> None:
        if self.anonymous is not None and self.arrival:
            self.anonymous.weigh(self.arrival, buffered)

    def authenticate(self) -> None:
        if self.arrival:
            self.end()
            self.authenticated = True
            self.listener.authenticated += 1

    def end(self) -> None:
        if self.anonymous is not None and self.arrival:
            self.anonymous.discard(self.arrival)
        self.listener.authenticated -= self.authenticated
        self.arrival, self.authenticated = None, False


def mark_authenticated(request: web.BaseRequest) -> None:
    """From now on its connection is not closed to make room for others."""
    cast(_RequestHandler, request.protocol).tally.authenticate()


class _RequestHandler(web.RequestHandler):
    tally: Tally
    _unanswered_bytes = 0
    _head_bytes = 0
    _body: StreamReader = EMPTY_PAYLOAD  # of the last request that has arrived
    _stall: asyncio.TimerHandle | None = None

    def connection_lost(self, exc: BaseException | None) -> None:
        self.tally.end()
        if self._stall:
            self._stall.cancel()
        super().connection_lost(exc)

    def data_received(self, data: bytes) -> None:
        """Limits the size of all headers together, where aiohttp limits only each one.

        Bytes that neither complete a request's head nor belong to a body must be headers or trailers, so those are
        counted.
        """
        if self._close:
            return
        if self.tally.arrival:
            idle = self._waiter is not None and not (self._messages or self._head_bytes)
            self._unanswered_bytes = len(data) + (0 if idle else self._unanswered_bytes)
            self.tally.weigh(self._unanswered_bytes)
        heads, body_bytes = self._request_count, self._body.total_bytes
        super().data_received(data)
        if self._request_count != heads:
            self._head_bytes, self._body = 0, self._messages[-1][1]
        elif self._body.total_bytes != body_bytes:
            self._head_bytes = 0
        else:
            self._head_bytes += len(data)
            if self._head_bytes > MAX_HEAD:
                self._refuse_head()

    def _refuse_head(self) -> None:
        if self.transport is None:
            return
        # These are trailers or a pipelined request. An earlier answer is due first, so no 431 can be sent.
        if self._waiter is None or self._messages:
            self.transport.abort()
            return
        body = msgspec.json.encode(_head_too_large().status())
        self.transport.write(
            b"HTTP/1.1 431 Request Header Fields Too Large\r\nConnection: close\r\n"
            b"Content-Type: application/json\r\nContent-Length: %d\r\n\r\n%b" % (len(body), body)
        )
        # This stops the parsing, and leaves the connection open.
        self.close()
        self._loop.call_later(_LINGER_SECONDS, self.force_close)

    def pause_writing(self) -> None:
        super().pause_writing()
        self._stall = self._loop.call_later(HEAD_SECONDS, self._end_stall)

    def resume_writing(self) -> None:
        super().resume_writing()
        if self._stall:
            self._stall.cancel()

    def _end_stall(self) -> None:
        """Cuts off a client that does not read a finished answer, for which aiohttp would wait for ever.

        An answer that is still being written is left alone, because its handler has a deadline of its own.
        """
        if self.transport is None:
            return
        if self._current_request is None:
            self.transport.abort()
        else:
            self._stall = self._loop.call_later(HEAD_SECONDS, self._end_stall)

    def handle_error(
        self, request: web.BaseRequest, status: int = 500, exc: BaseException | None = None, message: str | None = None
    ) -> web.StreamResponse:
        """aiohttp's own message quotes the offending line, which may hold a token, so it is neither sent nor logged."""
        if isinstance(exc, LineTooLong) or "Too many headers" in (message or ""):
            error = _head_too_large()
        else:
            error = StatusError(400, "the request is not valid HTTP/1.1; check its request line, headers and framing")
        response = error_response(error)
        response.force_close()
        return response

    def log_exception(self, *args: Any, **kw: Any) -> None:
        log.warning("a connection failed", error=type(kw.get("exc_info")).__name__)


def check_head(request: web.BaseRequest) -> None:
    if sum(map(len, chain.from_iterable(request.raw_headers))) > MAX_HEAD:
        raise _head_too_large()
