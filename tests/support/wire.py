"""An HTTP server in memory, so that the real Backend can be tested on virtual time."""

import asyncio
import json
from urllib.parse import parse_qsl, unquote

import httptools

from proxy.client.backend import Backend
from proxy.client.credentials import Credential
from tests.support import clock


class Wire(asyncio.Transport):
    """One connection. It is the client's transport, and parses what the client writes."""

    def __init__(self, server, protocol):
        super().__init__()
        self.closed = self.paused = False
        self._server, self._protocol = server, protocol
        self._parser = httptools.HttpRequestParser(self)
        self._answering = None

    def write(self, data):
        self._parser.feed_data(data)

    def is_closing(self):
        return self.closed

    def pause_reading(self):
        self.paused = True

    def resume_reading(self):
        self.paused = False

    def abort(self, error=None):
        if not self.closed:
            self.closed = True
            asyncio.get_running_loop().call_soon(self._protocol.connection_lost, error)
            if self._answering:
                self._answering.cancel()

    def deliver(self, data):
        if not self.closed:
            self._protocol.data_received(data)

    def on_message_begin(self):
        self._exchange = Exchange(self)

    def on_url(self, url):
        path, _, query = url.decode().partition("?")
        self._exchange.path, self._exchange.query = unquote(path), dict(parse_qsl(query))

    def on_header(self, name, value):
        self._exchange.headers[name.decode()] = value.decode()

    def on_body(self, data):
        self._exchange.body += data

    def on_message_complete(self):
        self._exchange.method = self._parser.get_method().decode()
        self._server.requests.append(self._exchange)
        self._answering = asyncio.get_running_loop().create_task(self._server.answer(self._exchange))


class Exchange:
    """One request, and the ways to answer it. A request that is given no answer hangs."""

    def __init__(self, wire):
        self.wire, self.time = wire, clock.elapsed()
        self.method = self.path = ""
        self.query, self.headers, self.body = {}, {}, b""

    def reply(self, code, document=b"", retry_after=None):
        body = _encode(document)
        extra = "" if retry_after is None else f"Retry-After: {retry_after}\r\n"
        self.wire.deliver(f"HTTP/1.1 {code} X\r\n{extra}Content-Length: {len(body)}\r\n\r\n".encode() + body)

    def refuse(self, code, retry_after=None):
        self.reply(code, {"kind": "Status", "code": code, "message": f"refused with {code}"}, retry_after)

    def start(self):
        self.wire.deliver(b"HTTP/1.1 200 OK\r\nTransfer-Encoding: chunked\r\n\r\n")

    def chunk(self, data):
        self.wire.deliver(b"%x\r\n%b\r\n" % (len(data), data))

    def event(self, kind, document):
        self.chunk(b'{"type":"%b","object":%b}\n' % (kind.encode(), _encode(document)))

    def end(self):
        self.chunk(b"")

    def reset(self):
        self.wire.abort(ConnectionResetError("reset"))


class MemoryServer:
    """Takes every connection that the running loop opens. `answer` is an async function of an Exchange."""

    def __init__(self, answer):
        self.answer = answer
        self.requests, self.wires, self.dials = [], [], []
        self.down = False
        self.credential, self.refusals = Credential("http://kcp.invalid", None), 0
        self.backend = Backend("kcp", self)
        asyncio.get_running_loop().create_connection = self._connect

    async def current(self):
        return self.credential

    def refused(self):
        self.refusals += 1

    def crash(self):
        self.down = True
        for wire in self.wires:
            wire.abort(ConnectionResetError("reset"))

    async def _connect(self, factory, *_address, **_options):
        self.dials.append(clock.elapsed())
        if self.down:
            raise ConnectionRefusedError("connection refused")
        protocol = factory()
        self.wires.append(wire := Wire(self, protocol))
        protocol.connection_made(wire)
        return wire, protocol


class CollectionServer(MemoryServer):
    """Lists and watches one collection, as an API server does. `fault` may answer a request first, and return True."""

    def __init__(self):
        super().__init__(self._answer)
        self.objects, self.history = {}, []
        self.revision, self.compacted = 1, 0
        self.fault = lambda exchange: False
        self.spell = str  # how a revision is written in lists and bookmarks
        self.watches = set()

    def put(self, name, **fields):
        self.revision += 1
        metadata = {"name": name, "uid": name, **fields.pop("metadata", {}), "resourceVersion": str(self.revision)}
        kind = "MODIFIED" if name in self.objects else "ADDED"
        self.objects[name] = {"metadata": metadata, **fields}
        self._announce(kind, self.objects[name])

    def delete(self, name):
        self.revision += 1
        last = self.objects.pop(name)
        self._announce("DELETED", last | {"metadata": last["metadata"] | {"resourceVersion": str(self.revision)}})

    def lists(self):
        return [request for request in self.requests if request.query.get("limit", "1") != "1"]

    async def other(self, exchange):
        """Whatever is neither a list nor a watch."""
        exchange.refuse(404)

    def _announce(self, kind, document):
        self.history.append((self.revision, kind, document))
        for watch in self.watches:
            watch.event(kind, document)

    async def _answer(self, exchange):
        if self.fault(exchange):
            return
        if "watch" in exchange.query:
            await self._watch(exchange)
        elif exchange.method == "GET" and exchange.path.endswith("s"):
            start = int(exchange.query.get("continue", 0))
            end = start + int(exchange.query.get("limit", len(self.objects)))
            metadata = {"resourceVersion": self.spell(self.revision)}
            metadata["continue"] = str(end) if end < len(self.objects) else ""
            exchange.reply(200, {"metadata": metadata, "items": [*self.objects.values()][start:end]})
        else:
            await self.other(exchange)

    async def _watch(self, exchange):
        version = exchange.query["resourceVersion"]
        since = int(version.rpartition("~")[2])
        exchange.start()
        if since < self.compacted or version != self.spell(since):
            exchange.event("ERROR", {"kind": "Status", "code": 410, "message": "too old resource version"})
            exchange.end()
            return
        for revision, kind, document in self.history:
            if revision > since:
                exchange.event(kind, document)
        self.watches.add(exchange)
        try:
            await asyncio.sleep(int(exchange.query["timeoutSeconds"]))
        finally:
            self.watches.discard(exchange)
        exchange.event("BOOKMARK", {"metadata": {"resourceVersion": self.spell(self.revision)}})
        exchange.end()


DEEP = "<an array that nests 10,000 deep>"  # Python cannot encode the real thing


def _encode(document):
    if isinstance(document, bytes):
        return document
    return json.dumps(document).replace(f'"{DEEP}"', "[" * 10_000 + "]" * 10_000).encode()
