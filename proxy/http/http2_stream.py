"""One HTTP/2 stream as an aiohttp request, so that the filter chain cannot tell which protocol it serves."""

import asyncio
import time
from typing import TYPE_CHECKING, Any, cast

import ngh2
import structlog
from aiohttp import EMPTY_PAYLOAD, HttpVersion, StreamReader, hdrs, web
from aiohttp.http_parser import SINGLETON_HEADERS, RawRequestMessage
from multidict import CIMultiDict, CIMultiDictProxy
from yarl import URL

from proxy.http.listener import WholeResponse, error_response
from routing.apierrors import StatusError

if TYPE_CHECKING:
    from proxy.http.http2 import Http2Connection

WINDOW = 256 * 1024  # of a body, this much may arrive before the handler reads it
_HIGH_WATER = 64 * 1024  # with more of an answer unsent, the handler waits
_VERSION = HttpVersion(2, 0)
_SINGLE = frozenset(map(str.encode, SINGLETON_HEADERS))
_NO_URL = URL()  # the router parses the raw path, once

log = structlog.get_logger()


class Http2Stream:
    """aiohttp's request, body and response use it as their protocol, their transport and their writer."""

    ssl_context = sockname = None
    connected = True
    length: int | None = None
    output_size = 0

    def __init__(self, connection: "Http2Connection", event: ngh2.RequestReceived, *, too_large: bool) -> None:
        self.tally, self.peername = connection.tally, connection.peername
        self.finished_at: float | None = None
        self._connection, self._session, self._id = connection, connection.session, event.stream_id
        self._body = EMPTY_PAYLOAD if event.end_stream else StreamReader(cast(Any, self), WINDOW, loop=connection.loop)
        self._unread = 0
        self._drained: asyncio.Event | None = None
        self.task = connection.loop.create_task(self._serve(event.headers, too_large))

    async def _serve(self, fields: tuple[tuple[bytes, bytes], ...], too_large: bool) -> None:
        try:
            message = _parse(fields)
            this, listener = cast(Any, self), self.tally.listener
            request = web.BaseRequest(message, self._body, this, this, self.task, self._connection.loop)
            if refusal := _objection(message, too_large):
                response: web.StreamResponse = error_response(refusal)
            else:
                if (b"expect", b"100-continue") in fields:
                    self._session.send_informational_response(self._id, [(b":status", b"100")])
                    self._connection.flush_soon()
                response = await listener.request_handler(request)
            if response.keep_alive is False:
                self._connection.close()
            if isinstance(response, WholeResponse):
                self._start(b"%d" % response.status, response.headers, response.fields)
                await self.write_eof(response.body)
            else:
                await response.prepare(request)
                await response.write_eof()
        except Exception as error:  # one request's trouble must never end its connection
            if not isinstance(error, ConnectionError):
                log.exception("an HTTP/2 stream failed")
            self.abort()

    # Called by the connection.

    def feed(self, data: bytes, *, ends: bool) -> None:
        self._unread += len(data)
        if self.finished_at or not self.connected:
            self.resume_reading()  # some clients read no refusal before they have sent the whole body
            return
        self._body.feed_data(data)
        if ends:
            self._body.feed_eof()

    def closed(self) -> None:
        self.resume_reading()
        self.lost()

    def lost(self) -> None:
        self.connected, self._unread, self._body = False, 0, EMPTY_PAYLOAD
        if not self.finished_at:
            self.task.cancel()  # so that a handler never outlives its client

    def wake_if_drained(self) -> None:
        if self._drained and not self._is_full():
            self._drained.set()

    # As the body's protocol. Flow control holds the client back, and reading lets it go on.

    def pause_reading(self) -> None:
        pass

    def resume_reading(self, resume_parser: bool = True) -> None:
        if self._unread:
            self._session.acknowledge_received_data(self._unread, self._id)
            self._unread = 0
            self._connection.flush_soon()

    # As the request's transport.

    @property
    def transport(self) -> "Http2Stream":
        return self

    def get_extra_info(self, name: str, default: Any = None) -> Any:
        return self._connection.transport.get_extra_info(name, default)

    def abort(self) -> None:
        if self.connected:
            self.connected = False
            self._session.reset_stream(self._id, ngh2.ErrorCode.INTERNAL_ERROR)
            self._connection.flush_soon()

    # As the response's writer.

    def enable_chunking(self) -> None:
        pass

    async def write_headers(self, status_line: str, headers: CIMultiDict[str]) -> None:
        headers.popall(hdrs.TRANSFER_ENCODING, None)
        self._start(status_line.split()[1].encode(), headers, [])

    def send_headers(self) -> None:
        self._connection.flush_soon()

    async def write(self, chunk: bytes) -> None:
        self._send(chunk, ends=False)
        if self._is_full():
            self._drained = asyncio.Event()
            self._connection.draining.add(self)
            try:
                await self._drained.wait()
            finally:
                self._connection.draining.remove(self)

    async def write_eof(self, chunk: bytes = b"") -> None:
        self._send(chunk, ends=True)
        self.finished_at = time.monotonic()
        self.resume_reading()

    def _start(self, status: bytes, headers: CIMultiDict[str], more: list[tuple[bytes, bytes]]) -> None:
        self._require_open()
        fields = [(name.encode(), value.encode()) for name, value in headers.items()]
        self._session.send_response(self._id, [(b":status", status), *fields, *more])

    def _send(self, chunk: bytes, *, ends: bool) -> None:
        self._require_open()
        self._session.send_data(self._id, chunk, end_stream=ends)
        self._connection.flush_soon()

    def _require_open(self) -> None:
        if not self.connected:
            raise ConnectionResetError("the stream has been reset")

    def _is_full(self) -> bool:
        return self._session.queued_body_size(self._id) > _HIGH_WATER


def _parse(fields: tuple[tuple[bytes, bytes], ...]) -> RawRequestMessage:
    """libnghttp2 has refused names, values and lengths that HTTP/1.1 could not carry."""
    headers = CIMultiDict([(name.decode(), value.decode("utf-8", "surrogateescape")) for name, value in fields])
    method, path = headers.pop(":method"), headers.pop(":path", "")
    for name in (":scheme", ":authority", "expect"):
        headers.popall(name, None)
    return RawRequestMessage(
        method, path, _VERSION, CIMultiDictProxy(headers), fields, False, None, False, False, _NO_URL
    )


def _objection(message: RawRequestMessage, too_large: bool) -> StatusError | None:
    """What aiohttp's parser refuses over HTTP/1.1, since the gateway and kcp could read it differently."""
    if too_large:
        return StatusError(431, "over HTTP/2 a request may have 64 KiB of headers; send fewer, or use HTTP/1.1")
    single = [name for name, _ in message.raw_headers if name in _SINGLE]
    if message.method not in hdrs.METH_ALL or len(single) > len(set(single)):
        return StatusError(400, "the request has an unknown method, or repeats a header that may come once")
    return None
