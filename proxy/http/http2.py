"""One HTTP/2 connection. libnghttp2 speaks the protocol; this moves its bytes, and gives each stream a task.

The front-proxy's one connection carries every tenant, so what one request does may end its stream and never the
connection.
"""

import asyncio
import time
from contextlib import suppress
from typing import Any, cast

import ngh2
import structlog
from aiohttp.tcp_helpers import tcp_keepalive, tcp_nodelay

from proxy.http.http2_stream import WINDOW, Http2Stream
from proxy.http.listener import HEAD_SECONDS, MAX_HEAD, Tally

# Go's client takes 4 MiB a stream and 1 GiB a connection, so this many unread streams still leave room for one more.
MAX_STREAMS = 250
# libnghttp2 ends a connection at a single header of over 64 KiB. Told this limit, the front-proxy sends none.
MAX_HEADER_LIST = 64 * 1024
_TOLERATED_HEADER_LIST = 2 * MAX_HEADER_LIST  # a client that ignores the limit gets 431 up to this, and is then cut off
# Compressed, a few bytes can stand for a whole header list. So input is taken in slices, and its cost is counted.
_SLICE = 16 * 1024
_MAX_ANONYMOUS_BYTES = MAX_STREAMS * MAX_HEADER_LIST
_GOODBYE_SECONDS = 1.0
_CONFIGURATION = ngh2.Configuration(
    auto_window_update=False,
    max_inbound_header_list_size=_TOLERATED_HEADER_LIST,
    max_inbound_header_count=_TOLERATED_HEADER_LIST,
    max_send_header_block_length=MAX_HEAD,
    stream_reset_rate_limit=(1000, 33),  # at once, and then a second; beyond that the client must connect again
)

log = structlog.get_logger()


class Http2Connection(asyncio.Protocol):
    """To the listener it is one of aiohttp's connections, which has `close` and `shutdown`."""

    transport: asyncio.Transport
    _task_handler = None

    def __init__(self, tally: Tally) -> None:
        self.tally = tally
        self.loop = asyncio.get_running_loop()
        self.session = ngh2.Connection(ngh2.Role.SERVER, _CONFIGURATION)
        self.draining: set[Http2Stream] = set()
        self._streams: dict[int, Http2Stream] = {}
        self._tasks: set[asyncio.Task[None]] = set()
        self._last_request = time.monotonic()
        self._paused_at: float | None = None  # since when the client has not read
        self._anonymous_bytes = 0
        self._flush_due = self._closing = self._ended = False
        self._lost = asyncio.Event()

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self.transport = cast(asyncio.Transport, transport)
        tcp_nodelay(self.transport, True)
        tcp_keepalive(self.transport)
        self.peername = transport.get_extra_info("peername")
        self.tally.listener.connection_made(cast(Any, self), self.transport)
        self.session.initiate_connection(
            {
                ngh2.Setting.MAX_CONCURRENT_STREAMS: MAX_STREAMS,
                ngh2.Setting.MAX_HEADER_LIST_SIZE: MAX_HEADER_LIST,
                ngh2.Setting.INITIAL_WINDOW_SIZE: WINDOW,
            }
        )
        # It is renewed when half is used up. So only a stream's own window can hold up its body.
        self.session.set_local_window_size(2 * MAX_STREAMS * WINDOW)
        self._timer = self.loop.call_later(HEAD_SECONDS / 4, self._sweep)
        self._flush()

    def data_received(self, data: bytes) -> None:
        for start in range(0, len(data), _SLICE):
            if self._ended:
                return
            try:
                self.session.receive_data(data[start : start + _SLICE])
                self._dispatch()
            except (ngh2.NGH2Error, ValueError) as error:
                self._abort(str(error))
        if self.tally.arrival:
            self._count_anonymous(len(data))
        self.flush_soon()

    def connection_lost(self, exc: Exception | None) -> None:
        self._end()
        self._timer.cancel()
        self.tally.end()
        self._lost.set()
        if not self._tasks:
            self.tally.listener.connection_lost(cast(Any, self))

    def pause_writing(self) -> None:
        self._paused_at = time.monotonic()
        self.transport.pause_reading()  # or each new request would add an answer to the buffer

    def resume_writing(self) -> None:
        self._paused_at = None
        self.transport.resume_reading()
        self.flush_soon()

    def flush_soon(self) -> None:
        """All that one turn of the event loop sends goes out in one write."""
        if not self._flush_due:
            self._flush_due = True
            self.loop.call_soon(self._flush)

    def close(self) -> None:
        """Asks the client to send no more requests. Those that are on their way still count, until it has answered."""
        if not (self._closing or self._ended):
            self._closing = True
            self.session.send_shutdown_notice()
            self._flush()
            if not self._ended:
                self.session.ping()
                self._flush()
                self.loop.call_later(_GOODBYE_SECONDS, self._go_away)

    async def shutdown(self, timeout: float | None) -> None:
        self.close()
        with suppress(TimeoutError):
            async with asyncio.timeout(timeout):
                await self._lost.wait()
        self._abort("the gateway is shutting down")
        if self._tasks:  # a write may have to finish without its client
            await asyncio.wait(self._tasks, timeout=timeout)

    def _dispatch(self) -> None:
        for event in self.session.events():
            if self._ended:
                return
            match event:
                case ngh2.RequestReceived():
                    self._open(event)
                case ngh2.StreamClosed(stream_id) if stream := self._streams.pop(stream_id, None):
                    self._last_request = time.monotonic()
                    stream.closed()
                case ngh2.DataReceived(stream_id, data, ends):
                    self._streams[stream_id].feed(data, ends=ends)
                case ngh2.TrailersReceived(stream_id):
                    self._streams[stream_id].feed(b"", ends=True)
                case ngh2.PingAcknowledged() if self._closing:
                    self._go_away()
                case ngh2.ConnectionClosed():
                    self._end()
                    # Closed at once, the socket would answer the client's last frames with a reset, which can cost it
                    # the end of an answer.
                    self.loop.call_later(_GOODBYE_SECONDS, self.transport.close)

    def _open(self, event: ngh2.RequestReceived) -> None:
        size = sum([len(name) + len(value) + 32 for name, value in event.headers])  # as RFC 9113 counts
        stream = self._streams[event.stream_id] = Http2Stream(self, event, too_large=size > MAX_HEADER_LIST)
        self._tasks.add(stream.task)
        stream.task.add_done_callback(self._finished)
        if self.tally.arrival:
            self._count_anonymous(size)

    def _finished(self, task: asyncio.Task[None]) -> None:
        self._tasks.remove(task)
        if self._lost.is_set() and not self._tasks:
            self.tally.listener.connection_lost(cast(Any, self))

    def _count_anonymous(self, size: int) -> None:
        self._anonymous_bytes += size
        self.tally.weigh(_TOLERATED_HEADER_LIST + self._anonymous_bytes)  # a list that is half read cannot be seen
        if self._anonymous_bytes > _MAX_ANONYMOUS_BYTES:
            self._abort("too many requests have come, and none has authenticated")

    def _flush(self) -> None:
        self._flush_due = False
        if self._ended or self.transport.is_closing():
            return
        try:
            while not self._paused_at and (data := self.session.data_to_send(WINDOW)):
                self.transport.write(data)
            self._dispatch()
        except ngh2.NGH2Error as error:
            self._abort(str(error))
        for stream in self.draining:
            stream.wake_if_drained()

    def _go_away(self) -> None:
        if not self._ended:
            self.session.send_goaway()
            self.flush_soon()

    def _sweep(self) -> None:
        """Ends what has no handler to end it: an idle connection, and finished answers that nobody reads."""
        self._timer = self.loop.call_later(HEAD_SECONDS / 4, self._sweep)
        overdue = time.monotonic() - HEAD_SECONDS
        if self._paused_at and self._paused_at < overdue:
            self._abort("the client does not read")
        elif not self._streams and self._last_request < overdue:
            self.close()
        for stream in self._streams.values():
            if stream.finished_at and stream.finished_at < overdue:
                stream.abort()

    def _abort(self, why: str) -> None:
        if not self._ended:
            log.debug("an HTTP/2 connection was cut off", why=why)
        self._end()
        self.transport.abort()

    def _end(self) -> None:
        self._ended = True
        while self._streams:
            self._streams.popitem()[1].lost()
