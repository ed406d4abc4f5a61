"""One HTTP/1.1 connection to a backend. llhttp parses; this only moves bytes, and changes none of them."""

import asyncio
from collections.abc import Callable
from typing import Self, cast

import httptools

# With this many bytes of a body unread, the connection stops reading from the server.
_HIGH_WATER = 256 * 1024
_MAX_HEAD = 1024 * 1024
_FRAMING = (b"content-length", b"transfer-encoding")


class HTTPConnection(asyncio.Protocol):
    transport: asyncio.Transport

    def __init__(self) -> None:
        self.response: Response | None = None
        self.loop = asyncio.get_running_loop()
        self.closed = False
        self.idle_since = 0.0
        self._writable = asyncio.Event()
        self._writable.set()

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self.transport = cast(asyncio.Transport, transport)

    def data_received(self, data: bytes) -> None:
        if self.response is None:
            # These bytes answer no request, and the next request must not get them as its answer.
            self.abort()
        else:
            self.response.feed(data)

    def connection_lost(self, exc: Exception | None) -> None:
        self.closed = True
        self._writable.set()
        if self.response is not None:
            self.response.feed_end(clean=exc is None)

    def pause_writing(self) -> None:
        self._writable.clear()

    def resume_writing(self) -> None:
        self._writable.set()

    async def write(self, data: bytes) -> None:
        if not self.closed:
            self.transport.write(data)
            await self._writable.wait()

    def abort(self) -> None:
        if not self.closed:
            self.closed = True
            self.transport.abort()


class Response:
    """The answer to one request. Leaving its `with` block frees the connection, or closes it if bytes are still due."""

    def __init__(
        self, connection: HTTPConnection, keep: Callable[[HTTPConnection], None], *, head_only: bool, upgrade: str = ""
    ) -> None:
        self.status = 0
        self.headers: list[tuple[bytes, bytes]] = []
        self.complete = False
        # llhttp cannot be told that a HEAD's body will not come. A refused upgrade leaves the server in doubt.
        self.reusable = not (head_only or upgrade)
        self.received = 0
        self._connection = connection
        self._keep = keep
        self._head_only = head_only
        self._upgrade = upgrade
        self._parser: httptools.HttpResponseParser | None = httptools.HttpResponseParser(self)
        self._chunks: list[bytes] = []
        self._buffered = 0
        self._failure = ""
        self._waiter: asyncio.Future[None] | None = None
        connection.response = self

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        if self._parser is None:
            return
        # This also breaks the reference cycles between the response, its parser and its connection.
        self._parser = self._connection.response = None
        if self.complete and self.reusable and not self._connection.closed:
            self.take()
            self._keep(self._connection)
        else:
            self._connection.abort()

    def detach(self) -> tuple[asyncio.Transport, bytes]:
        """After a 101: the connection, which is paused and now the caller's to close, and what has come through it."""
        self._parser = self._connection.response = None
        return self._connection.transport, b"".join(self._chunks)

    async def read(self) -> bytes:
        """What has arrived of the body, or nothing at its end. A body that is cut short raises ConnectionError."""
        while not self._chunks and not self.complete:
            await self.progress()
        return self.take()

    async def read_all(self) -> bytes:
        parts = []
        while part := await self.read():
            parts.append(part)
        return b"".join(parts)

    def take(self) -> bytes:
        """What has arrived of the body, which may be nothing yet."""
        data = b"".join(self._chunks)
        if self._buffered > _HIGH_WATER and not self._connection.closed:
            self._connection.transport.resume_reading()
        self._chunks.clear()
        self._buffered = 0
        return data

    def progress(self) -> asyncio.Future[None]:
        """Done when more has arrived. If nothing more will, this raises ConnectionError."""
        if self._failure:
            raise ConnectionError(self._failure)
        self._waiter = self._connection.loop.create_future()
        return self._waiter

    def _wake(self) -> None:
        if self._waiter is not None and not self._waiter.done():
            self._waiter.set_result(None)

    def _fail(self, why: str) -> None:
        self._failure = self._failure or why
        self._connection.abort()

    # What follows is called by the connection and by the parser.

    def feed(self, data: bytes) -> None:
        assert self._parser is not None
        self.received += len(data)
        if self.status == 101:  # TLS may hand over what it had decrypted before the pause
            self._chunks.append(data)
            return
        try:
            self._parser.feed_data(data)
        except httptools.HttpParserUpgrade as switch:
            self._switch(data[switch.args[0] :])
        except httptools.HttpParserError:
            self._fail("its answer is not plain HTTP")
        if not self.status and self.received > _MAX_HEAD:
            self._fail("its answer's headers do not end")
        self._wake()

    def _switch(self, rest: bytes) -> None:
        assert self._parser is not None
        agreed = [value.decode("latin-1").lower() for name, value in self.headers if name.lower() == b"upgrade"]
        if self._upgrade and agreed == [self._upgrade.lower()] and self._parser.get_status_code() == 101:
            self.status, self.complete, self._chunks = 101, False, [rest]
            self._connection.transport.pause_reading()
        else:
            self._fail("its answer is not plain HTTP")

    def feed_end(self, *, clean: bool) -> None:
        framed = any(name.lower() in _FRAMING for name, _ in self.headers)
        if self.status >= 200 and clean and not self._failure and not framed:
            self.complete = True  # such a body ends with its connection
        self._failure = self._failure or "it closed the connection"
        self._wake()

    def on_message_begin(self) -> None:
        if self.status:
            raise ConnectionError("a second answer to one request")
        self.headers.clear()  # those of an interim 1xx answer

    def on_header(self, name: bytes, value: bytes) -> None:
        if not self.status:  # trailers are dropped
            self.headers.append((name, value))

    def on_headers_complete(self) -> None:
        assert self._parser is not None
        if (status := self._parser.get_status_code()) >= 200:
            self.status = status
            self.reusable &= self._parser.should_keep_alive()
            self.complete = self._head_only

    def on_body(self, data: bytes) -> None:
        self._chunks.append(data)
        self._buffered += len(data)
        if self._buffered > _HIGH_WATER >= self._buffered - len(data):
            self._connection.transport.pause_reading()

    def on_message_complete(self) -> None:
        self.complete = bool(self.status)
