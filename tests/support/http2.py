"""An HTTP/2 client that does only what a test tells it, on another library than the gateway's."""

import asyncio
from contextlib import asynccontextmanager
from dataclasses import dataclass, field

from h2 import events
from h2.config import H2Configuration
from h2.connection import H2Connection, H2ConnectionStateMachine


@dataclass
class Answer:
    id: int
    reads: bool  # whether it gives the window back
    headers: dict = field(default_factory=dict)
    interim: list = field(default_factory=list)
    body: bytearray = field(default_factory=bytearray)
    ended: bool = False
    reset: int | None = None

    @property
    def status(self):
        return int(self.headers.get(b":status", 0))


class _Unchecked(H2ConnectionStateMachine):
    """h2 takes a GOAWAY for the connection's end, though its open streams may go on."""

    def process_input(self, _input):
        return []


class Client(asyncio.Protocol):
    def __init__(self):
        self.h2 = H2Connection(H2Configuration(validate_outbound_headers=False, normalize_outbound_headers=False))
        self.h2.state_machine = _Unchecked()
        self.answers, self.goaways, self.closed = {}, [], False
        self._changed = asyncio.Event()

    def connection_made(self, transport):
        self.transport = transport
        self.h2.initiate_connection()
        self.h2.increment_flow_control_window(2**30)
        self.flush()

    def connection_lost(self, _error):
        self.closed = True
        self._changed.set()

    def data_received(self, data):
        for event in self.h2.receive_data(data):
            answer = self.answers.get(getattr(event, "stream_id", None))
            match event:
                case events.ResponseReceived():
                    answer.headers = dict(event.headers)
                case events.InformationalResponseReceived():
                    answer.interim.append(dict(event.headers)[b":status"])
                case events.DataReceived():
                    answer.body += event.data
                    if answer.reads:
                        self.h2.acknowledge_received_data(event.flow_controlled_length, answer.id)
                case events.StreamEnded():
                    answer.ended = True
                case events.StreamReset():
                    answer.reset = event.error_code
                case events.ConnectionTerminated():
                    self.goaways.append(event)
        self.flush()
        self._changed.set()

    def flush(self):
        if not self.transport.is_closing():
            self.transport.write(self.h2.data_to_send())

    def start(self, path, headers=(), *, method="GET", ends=True, reads=True):
        answer = Answer(self.h2.get_next_available_stream_id(), reads)
        self.answers[answer.id] = answer
        head = [(":method", method), (":scheme", "https"), (":authority", "gateway"), (":path", path), *headers]
        self.h2.send_headers(answer.id, head, end_stream=ends)
        self.flush()
        return answer

    async def upload(self, answer, body, *, ends=True):
        while body:
            await self.until(lambda: self.h2.local_flow_control_window(answer.id))
            size = min(self.h2.local_flow_control_window(answer.id), 16384)
            self.h2.send_data(answer.id, body[:size])
            body = body[size:]
            self.flush()
        if ends:
            self.h2.end_stream(answer.id)
            self.flush()

    def cancel(self, answer):
        self.h2.reset_stream(answer.id, 8)
        self.flush()

    async def until(self, condition):
        async with asyncio.timeout(60):
            while not condition():
                assert not self.closed, "the connection has ended"
                self._changed.clear()
                await self._changed.wait()

    async def finish(self, answer):
        await self.until(lambda: answer.ended or answer.reset is not None)
        return answer

    async def ask(self, path, headers=(), **options):
        return await self.finish(self.start(path, headers, **options))


@asynccontextmanager
async def connected(port, tls):
    tls.set_alpn_protocols(["h2"])
    transport, client = await asyncio.get_running_loop().create_connection(Client, "127.0.0.1", port, ssl=tls)
    try:
        assert transport.get_extra_info("ssl_object").selected_alpn_protocol() == "h2"
        await client.until(lambda: client.h2.remote_settings.max_header_list_size)
        yield client
    finally:
        transport.abort()
